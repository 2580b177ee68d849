"""Function objects against hand-written kernels, the cost of a call, and Vulkan against OpenCL.

`python benchmarks/calls.py tiled` runs only the tiled matmul.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
from common import checked_timer, default_device, header, host_seconds, in_turns, random_array, row
from matmul import problem

import labkit as lk
from labkit.runtime.direct import driver_for


@dataclass
class Axpy:
    alpha: np.float32
    x: Any
    y: Any

    def __call__(self, i: int) -> None:
        self.y[i] += self.alpha * self.x[i]


@dataclass
class Orbit:
    steps: np.int32
    x: Any
    y: Any

    def __call__(self, i: int) -> None:
        z = self.y[i]
        for _ in range(self.steps):
            z = z * z * 0.25 + self.x[i] * 0.5
        self.y[i] = z


BY_HAND = {
    Axpy: """
__kernel void axpy(float alpha, __global const float *restrict x, __global float *restrict y, int n) {
    const int i = get_global_id(0);
    if (i < n) y[i] += alpha * x[i];
}""",
    # Rounds as Python does, like the function object, so that both do the same arithmetic.
    Orbit: """
#pragma OPENCL FP_CONTRACT OFF
__kernel void orbit(int steps, __global const float *restrict x, __global float *restrict y, int n) {
    const int i = get_global_id(0);
    if (i >= n) return;
    float z = y[i];
    for (int s = 0; s < steps; s++) z = z * z * 0.25f + x[i] * 0.5f;
    y[i] = z;
}""",
}


@dataclass
class TiledProduct:
    tile: int
    a: Any
    b: Any
    c: Any

    def __call__(self, i: int, j: int) -> None:
        y, x = lk.local_id(0), lk.local_id(1)
        a_tile = lk.local((self.tile, self.tile), "float32")
        b_tile = lk.local((self.tile, self.tile), "float32")
        total = np.float32(0)
        for start in range(0, self.a.shape[1], self.tile):
            a_tile[y, x] = self.a[i, start + x]
            b_tile[y, x] = self.b[start + y, j]
            lk.barrier()
            for k in range(self.tile):
                total += a_tile[y, k] * b_tile[k, x]
            lk.barrier()
        self.c[i, j] = total


TILED_BY_HAND = """
__attribute__((reqd_work_group_size(TILE, TILE, 1)))
__kernel void product(__global const float *restrict a, __global const float *restrict b,
        __global float *restrict c, int n) {
    __local float a_tile[TILE][TILE], b_tile[TILE][TILE];
    const int i = get_global_id(1), j = get_global_id(0), y = get_local_id(1), x = get_local_id(0);
    float total = 0;
    for (int start = 0; start < n; start += TILE) {
        a_tile[y][x] = a[i * n + start + x];
        b_tile[y][x] = b[(start + y) * n + j];
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int k = 0; k < TILE; k++) total += a_tile[y][k] * b_tile[k][x];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    c[i * n + j] = total;
}"""


def by_hand(*description: Any) -> Any:
    """With its arguments matched to its parameters, as a timer needs them."""
    hand = lk.build(lk.opencl(*description))
    driver = driver_for(hand.device)
    hand._program = driver.resolve(driver.build(hand._program), hand._program)
    return hand


def tiled(gpu: bool) -> None:
    """A function object rounds each product, as Python does. By hand, the compiler may fuse it with the sum."""
    n = 4096 if gpu else 512
    a, b, c = (random_array((n, n), "float32", seed) for seed in range(3))
    expected = a @ b
    header(f"Tiled matmul, {n} cubed", "labkit, ms", "By hand, ms", "Ratio", "By hand, unfused, ms", "Ratio")
    for tile in (16, 32):
        ours = lk.parallel_for((n, n), TiledProduct(tile, a, b, c.copy()), group=(tile, tile))
        peers = (
            by_hand(
                f"#define TILE {tile}\n{pragma}{TILED_BY_HAND}",
                dict(a=a, b=b, c=c, n=n),
                (n, n),
                (tile, tile),
            )
            for pragma in ("", "#pragma OPENCL FP_CONTRACT OFF")
        )
        own, fused, unfused = in_turns(
            checked_timer(ours, ours._arguments((), {"c": c}), expected, 1e-2),
            *(checked_timer(hand, hand._arguments((), {}), expected, 1e-2) for hand in peers),
            rounds=7,
        )
        row(f"{tile} x {tile} tiles", own * 1e3, fused * 1e3, fused / own, unfused * 1e3, unfused / own)


def function_objects(gpu: bool) -> None:
    header("Function object", "labkit, ms", "By hand, ms", "Ratio")
    for kind, first, n in (
        (Axpy, np.float32(2), 1 << (26 if gpu else 24)),
        (Orbit, np.int32(200), 1 << (22 if gpu else 16)),
    ):
        x, y = random_array((n,), "float32"), random_array((n,), "float32", 1)
        result = y.copy()
        ours = lk.parallel_for(n, kind(first, x, result))
        values = ours._arguments((), {"y": y})
        hand = by_hand(BY_HAND[kind], {"first": first, "x": x, "y": y, "n": n}, (n,), (256,))
        times = in_turns(
            checked_timer(ours, values, result, 1e-5),
            checked_timer(hand, hand._arguments((), {}), result, 1e-5),
            rounds=7,
        )
        row(kind.__name__, times[0] * 1e3, times[1] * 1e3, times[1] / times[0])


def launch_cost(device: Any) -> None:
    queue, calls, n = driver_for(device).queue, 2000, 256
    x, y = (cla.to_device(queue, random_array((n,), "float32")) for _ in range(2))
    X, alpha = lk.tensor("x", n), np.float32(2)
    scale = lk.scalar("alpha")
    expression = lk.build(lk.compute("y", n, lambda i: scale * X[i]))
    function_object = lk.parallel_for(n, Axpy(alpha, x, y))
    bare, typed = (cl.Kernel(cl.Program(queue.context, BY_HAND[Axpy]).build(), "axpy") for _ in range(2))
    typed.set_scalar_arg_dtypes([np.float32, None, None, np.int32])

    def timer(call: Any) -> Any:
        def many() -> None:
            for _ in range(calls):
                call()
            queue.finish()

        return lambda: host_seconds(many, 3) / calls

    peer, typed_peer, *ours = in_turns(
        timer(lambda: bare(queue, (n,), (n,), alpha, x.data, y.data, np.int32(n))),
        timer(lambda: typed(queue, (n,), (n,), alpha, x.data, y.data, n)),
        timer(lambda: expression(x, alpha, y=y)),
        timer(function_object),
    )
    header(
        "Repeated call on device arrays",
        "labkit, µs",
        "pyopencl, µs",
        "Cost",
        "With typed scalars, µs",
        "Cost",
    )
    for label, seconds in zip(("expression", "function object"), ours, strict=True):
        row(label, seconds * 1e6, peer * 1e6, seconds / peer, typed_peer * 1e6, seconds / typed_peer)


def vulkan() -> None:
    x, data = lk.tensor("x", 1 << 26), random_array((1 << 26,), "float32")
    C, operands = problem(4096, 4096, 4096)
    header("Work", "Vulkan, ms", "OpenCL, ms", "Ratio")
    for label, out, values, expected, atol in (
        ("copy, 256 MiB", lk.compute("y", x.shape, lambda i: x[i]), {"x": data}, data, None),
        ("matmul, 4096 cubed", C, operands, operands["A"] @ operands["B"], 1e-2),
    ):
        ours, peer = in_turns(
            *(checked_timer(lk.build(out, device), values, expected, atol) for device in ("vulkan", None))
        )
        row(label, ours * 1e3, peer * 1e3, peer / ours)


def main() -> None:
    device = default_device()
    tiled(device.kind == "gpu")
    if "tiled" in sys.argv[1:]:
        return
    function_objects(device.kind == "gpu")
    launch_cost(device)
    if any(d.api == "Vulkan" and d.kind == "gpu" for d in lk.devices()):
        vulkan()


if __name__ == "__main__":
    main()
