"""What a trace costs; and on a GPU, whether its first finding names what makes a hand-written kernel slow.

A pair counts if the slow one really is slower, and the first finding names the cause.
"""

from __future__ import annotations

import time
from typing import Any

import numpy as np
from common import default_device, header, row
from pairs import TRANSPOSE, pairs

import labkit as lk


def seconds(work: Any) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def cost() -> None:
    """Each size has a source of its own, which no cache of a driver has seen."""
    header("Transpose", "MiB of arguments", "First `measure`, s", "First `explain` after it, s", "Again, s")
    for side in (64, 256, 1024, 4096, 8192):
        x = np.ones((side, side), "float32")
        source = TRANSPOSE.replace("] = tile[c]", f"] = {time.time_ns() % 10**6} + tile[c]")
        problem = lk.opencl(
            source, {"x": x, "y": x.copy(), "n": side}, (side, side // 4), (32, 8), {"SLOW": [1]}
        )
        kernel = lk.build(problem)
        times = [
            seconds(kernel.measure),
            *(seconds(lambda k=kernel: lk.explain(k, "nvidia")) for _ in range(2)),
        ]
        if side > 64:  # the first starts the worker
            row(f"{side}²", 2 * x.nbytes / 2**20, *times)


def causes(device: Any) -> None:
    header("Cause", "Pair", "Measured slowdown", "First finding", "Estimated slowdown")
    right = []
    for cause, label, problem in pairs():
        slow, fast = (lk.build(problem, knobs={"SLOW": n}).measure().seconds for n in (1, 0))
        first = next(iter(lk.explain(problem, device, knobs={"SLOW": 1}).findings), None)
        right.append(bool(first and first.cause == cause and slow > 1.1 * fast))
        row(cause, label, slow / fast, first and first.cause, first and first.slowdown)
    print(f"\nThe first finding names the cause in {sum(right)} of {len(right)}.\n")


def main() -> None:
    device = default_device()
    if device.kind == "gpu":
        causes(device)
    cost()


if __name__ == "__main__":
    main()
