"""Matmul from `lk.build(C)` with nothing stored, beside numpy on a CPU, or cuBLAS and CLBlast on a GPU.

On a CPU, each side is a whole call that allocates its result. On a GPU, the argument "32" or "16" chooses the floats.
"""

from __future__ import annotations

import ctypes
import operator
import statistics
import sys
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
from labkit.runtime.direct import driver_for

REST = 0.1  # seconds


def problem(
    m: int, n: int, k: int, batch: tuple[int, ...] = (), dtype: str = "float32"
) -> tuple[Any, dict[str, Any]]:
    shapes = {"A": (*batch, m, k), "B": (*batch, k, n)}
    values = {name: random_array(shape, dtype, seed) for seed, (name, shape) in enumerate(shapes.items())}
    return lk.ops.matmul(*(lk.tensor(name, shape, dtype) for name, shape in shapes.items())), values


def compare(
    m: int, n: int, k: int, batch: tuple[int, ...] = (), dtype: str = "float32", **build: Any
) -> float:
    C, values = problem(m, n, k, batch, dtype)
    atol = {"float16": 0.25, "bfloat16": 2}.get(dtype, 2e-6 * k)
    ours, peer = against_peer(lk.build(C, **build), values, operator.matmul, operator.matmul, atol, REST)
    work = 2e-9 * m * n * k * int(np.prod(batch))
    row(
        f"{dtype} {' x '.join(map(str, (*batch, m, n, k)))} {build.get('knobs', '')}",
        work / ours,
        work / peer,
        peer / ours,
    )
    return peer / ours


def clblast(device: Any, n: int) -> None:
    try:
        library = ctypes.CDLL("libclblast.so.1")
    except OSError:
        return print("\nCLBlast is not installed (libclblast.so.1).")
    import pyopencl.array as cla

    C, values = problem(n, n, n)
    queue = driver_for(device).queue
    a, b = (cla.to_device(queue, value) for value in values.values())
    c, size, pointer = cla.zeros_like(a), ctypes.c_size_t, ctypes.c_void_p
    operands = [[pointer(x.data.int_ptr), size(0), size(n)] for x in (a, b, c)]
    row_major, as_stored = 101, 111

    def once() -> float:
        import pyopencl as cl

        start = cl.enqueue_marker(queue)
        shape, one, zero = [size(n)] * 3, ctypes.c_float(1), ctypes.c_float(0)
        args = [
            *shape,
            one,
            *operands[0],
            *operands[1],
            zero,
            *operands[2],
            ctypes.byref(pointer(queue.int_ptr)),
            None,
        ]
        if status := library.CLBlastSgemm(row_major, as_stored, as_stored, *args):
            raise SystemExit(f"CLBlast failed with status {status}")
        end = cl.enqueue_marker(queue)
        end.wait()
        return float(end.profile.end - start.profile.end) * 1e-9

    once()
    ours, peer = in_turns(
        checked_timer(lk.build(C), values, c.get(), 2e-6 * n),
        lambda: statistics.median(once() for _ in range(9)),
    )
    row(f"float32 {n} cubed, against CLBlast", 2e-9 * n**3 / ours, 2e-9 * n**3 / peer, peer / ours)


def fused() -> None:
    import torch

    P, values = problem(4096, 4096, 256)
    bias = lk.tensor("bias", 4096)
    out = lk.compute("out", P.shape, lambda i, j: lk.maximum(P[i, j] + bias[j], 0))
    values["bias"] = random_array((4096,), "float32")
    ours, peer = against_peer(lk.build(out), values, None, lambda a, b, c: torch.relu(a @ b + c), 1e-3)
    work = 2e-9 * 4096 * 4096 * 256
    row("float32 4096 x 4096 x 256 + bias + ReLU", work / ours, work / peer, peer / ours)


def with_gelu(n: int = 4096) -> None:
    """As in torch, the GELU of a float16 is worked out in float32."""
    import torch

    P, values = problem(n, n, n, dtype="float16")
    values["bias"] = random_array((n,), "float16")
    h = (P + lk.tensor("bias", n, "float16")).astype("float32")
    kernel = lk.build((0.5 * h * (1 + lk.erf(h * 0.5**0.5))).astype("float16"))

    def layer(a: Any, b: Any, bias: Any) -> Any:
        return torch.nn.functional.gelu(torch.addmm(bias, a, b))

    ways = [partial(way, *map(to_torch, values.values())) for way in (layer, torch.compile(layer))]
    timers = (
        checked_timer(kernel, values, to_numpy(ways[0]()), 0.25),
        *(partial(torch_seconds, x) for x in ways),
    )
    ours, *peers = in_turns(*timers, pause=REST)
    for name, peer in zip(("eager", "compiled"), peers, strict=True):
        row(
            f"float16 {n} cubed + bias + GELU, against {name} torch",
            2e-9 * n**3 / ours,
            2e-9 * n**3 / peer,
            peer / ours,
        )


def halves() -> None:
    for dtype in "float16", "bfloat16":
        for n in 4096, 8192:
            compare(n, n, n, dtype=dtype)
    shapes = [(1024,) * 3, (2048,) * 3, (8192, 768, 3072), (16, 8192, 8192), (512, 512, 512, (64,))]
    row(
        "geometric mean of those five", "", "", geometric_mean([compare(*x, dtype="float16") for x in shapes])
    )
    with_gelu()
    for knobs in {"persistent": False}, {"fetch": "async"}, {"results": "private"}:
        compare(4096, 4096, 4096, dtype="float16", knobs=knobs)
    older = {"instruction": "mma", "rows": 256, "columns": 128, "stages": 3}  # as for an A100
    compare(4096, 4096, 4096, dtype="float16", knobs=older)


def main() -> None:
    device = default_device()
    header("Work", "labkit, GFLOP/s", "Peer, GFLOP/s", "Ratio")
    if device.kind != "gpu":
        compare(1000, 1003, 997)
        row(
            "geometric mean, 512 to 2048",
            "",
            "",
            geometric_mean([compare(n, n, n) for n in (512, 1024, 1536, 2048)]),
        )
        return
    if sys.argv[1:] != ["32"]:
        halves()
    if sys.argv[1:] == ["16"]:
        return
    compare(4096, 4096, 4096)
    shapes = [(1024,) * 3, (2048,) * 3, (4097,) * 3, (8192, 512, 2048), (256, 256, 256, (64,))]
    row("geometric mean of those five", "", "", geometric_mean([compare(*shape) for shape in shapes]))
    fused()
    clblast(device, 4096)


if __name__ == "__main__":
    main()
