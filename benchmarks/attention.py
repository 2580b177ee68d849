"""`ops.attention` at its defaults, beside torch on a GPU, or numpy on a CPU.

On a GPU the peers are torch's default choice, and for float16 its flash back end. A causal mask halves the work.
"""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import numpy as np
from common import (
    against_peer,
    checked_timer,
    default_device,
    geometric_mean,
    header,
    in_turns,
    random_array,
    row,
    to_numpy,
    to_torch,
    torch_seconds,
)

import labkit as lk


def with_numpy(q: Any, k: Any, v: Any, causal: bool) -> Any:
    scores = q * np.float32(q.shape[-1] ** -0.5) @ k.swapaxes(-1, -2)
    if causal:
        scores += np.triu(np.full(scores.shape[-2:], -np.inf, scores.dtype), 1)
    scores -= scores.max(-1, keepdims=True)
    np.exp(scores, out=scores)
    return scores @ v / scores.sum(-1, keepdims=True)


def with_torch(tensors: list[Any], causal: bool, flash: bool) -> Any:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    if not flash:
        return scaled_dot_product_attention(*tensors, is_causal=causal)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return scaled_dot_product_attention(*tensors, is_causal=causal)


def compare(dtype: str, heads: int, length: int, depth: int, causal: bool) -> list[float]:
    shape = 1, heads, length, depth
    values = {name: random_array(shape, dtype, seed) for seed, name in enumerate("qkv")}
    kernel = lk.build(lk.ops.attention(*(lk.tensor(name, shape, dtype) for name in values), causal))
    atol = 1e-3 if dtype == "float16" else 1e-5
    if kernel.device.kind == "gpu":
        tensors = list(map(to_torch, values.values()))
        ways = [
            partial(with_torch, tensors, causal, flash) for flash in (False, True)[: 1 + (dtype == "float16")]
        ]
        timers = (
            checked_timer(kernel, values, to_numpy(ways[0]()), atol),
            *(partial(torch_seconds, x) for x in ways),
        )
        ours, *peers = in_turns(*timers, pause=0.1)
    else:
        ours, *peers = against_peer(kernel, values, partial(with_numpy, causal=causal), None, atol)
    ratios = [peer / ours for peer in peers]
    work = 4e-9 * heads * length**2 * depth / (1 + causal)
    row(f"{dtype}, {heads} x {length} x {depth}{', causal' * causal}", work / ours, *ratios)
    return ratios


def main() -> None:
    gpu = default_device().kind == "gpu"
    header("Work", "labkit, GFLOP/s", "Against the default", "Against flash")
    for dtype, lengths in (
        {"float16": (2048, 8192), "float32": (2048,)}.items() if gpu else [("float32", (2048,))]
    ):
        cases = itertools.product(lengths, (64, 128), (False, True))
        ratios = [compare(dtype, 32 if gpu else 4, *case) for case in cases]
        row(f"{dtype}, geometric mean", "", *map(geometric_mean, zip(*ratios, strict=True)))


if __name__ == "__main__":
    main()
