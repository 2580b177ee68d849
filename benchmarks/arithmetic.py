"""Softmax, sums and convolution, beside numpy on a CPU or torch on a GPU; and split barriers in a reduction.

On a CPU, each side is a whole call that allocates its result.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from common import against_peer, checked_timer, default_device, header, in_turns, random_array, row
from matmul import problem

import labkit as lk


def numpy_softmax(x: Any) -> Any:
    powers = np.exp(x - x.max(1, keepdims=True))
    powers /= powers.sum(1, keepdims=True)
    return powers


def numpy_conv(x: Any, w: Any) -> Any:
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1))), (3, 3), (2, 3)
    )
    return np.ascontiguousarray(np.einsum("nchwyx,ocyx->nohw", windows, w, optimize=True))


def torch_conv(x: Any, w: Any) -> Any:
    import torch

    torch.backends.cudnn.benchmark = True
    return torch.nn.functional.conv2d(x, w, padding=1)


def staged_row_sum(x: Any, barrier: str) -> Any:
    """Each item sums one row, from tiles that the group loads together."""
    s = (
        lk.schedule(lk.ops.sum(x, 1))
        .split("i", 64)
        .split("k", 64)
        .bind(io="group.x", ii="local.x")
        .unroll("ki")
    )
    return s.cache_read("x", "local", at="ko", vector=4).pad_cache("x", 1).pipeline("ko", barrier=barrier)


def main() -> None:
    gpu = default_device().kind == "gpu"
    x, values = lk.tensor("x", (8192, 4096)), {"x": random_array((8192, 4096), "float32")}
    header("Work", "labkit, ms", "Peer, ms", "Ratio")
    for label, out, with_numpy, with_torch, atol in (
        ("softmax", lk.ops.softmax(x), numpy_softmax, lambda x: x.softmax(1), 1e-8),
        ("row sum", lk.ops.sum(x, 1), lambda x: x.sum(1), lambda x: x.sum(1), 1e-3),
        ("column sum", lk.ops.sum(x, 0), lambda x: x.sum(0), lambda x: x.sum(0), 2e-3),
        ("whole sum", lk.ops.sum(x), lambda x: x.sum(), lambda x: x.sum(), 0.1),
    ):
        ours, peer = against_peer(lk.build(out), values, with_numpy, with_torch, atol)
        row(f"{label}, 8192 x 4096", ours * 1e3, peer * 1e3, peer / ours)
    timers = [
        checked_timer(lk.build(staged_row_sum(x, kind)), values, values["x"].sum(1), 1e-2)
        for kind in ("split", "full")
    ]
    split, full = in_turns(*timers)
    row("staged row sum, device time: split barriers against full", split * 1e3, full * 1e3, full / split)

    shapes = {"x": (32, 64, 56, 56), "w": (64, 64, 3, 3)}
    conv = lk.ops.conv2d(*(lk.tensor(name, shape) for name, shape in shapes.items()), pad=1)
    ours, peer = against_peer(
        lk.build(conv),
        {n: random_array(s, "float32") for n, s in shapes.items()},
        numpy_conv,
        torch_conv,
        1e-3,
    )
    row("conv2d 3 x 3, 64 to 64, 56 x 56, batch 32", ours * 1e3, peer * 1e3, peer / ours)
    n = 4096 if gpu else 1536
    C, operands = problem(n, n, n)
    own = 2 * n**3 / against_peer(lk.build(C), operands, operator.matmul, operator.matmul, 1e-2)[0]
    rate = 2 * 32 * 64 * 56 * 56 * 64 * 9 / ours
    print(
        f"\nconv2d: {rate / 1e9:.0f} GFLOP/s, {rate / own:.2f} of our own {n} cubed matmul ({own / 1e9:.0f})."
    )


if __name__ == "__main__":
    main()
