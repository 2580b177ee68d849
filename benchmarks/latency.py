"""The loop from a knob to a checked time: source beside loopy, timing beside bare pyopencl, memory, and the
store.

latency.py source    stops after the rows on source
"""

from __future__ import annotations

import itertools
import os
import random
import sqlite3
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyopencl as cl
from common import default_device, header, row, scratch_folder

import labkit as lk
from labkit.analysis.explanation import Explanation
from labkit.backends.opencl.target import opencl_devices
from labkit.compiler import compile_schedule
from labkit.measuring.store import store
from labkit.runtime.worker import SHARED_WORKER

os.environ |= {
    "POCL_CACHE_DIR": scratch_folder(),
    "CUDA_CACHE_DISABLE": "1",
    "PYOPENCL_NO_CACHE": "1",
    "LOOPY_NO_CACHE": "1",
}
M, N, K = 512, 640, 384
A, B, k = lk.tensor("A", (M, K)), lk.tensor("B", (K, N)), lk.axis("k", K)
C = lk.compute("C", (M, N), lambda i, j: lk.sum(A[i, k] * B[k, j], k))
SETTINGS = list(itertools.product((4, 8, 16), (4, 8, 16, 32)))
LIBRARY_SETTINGS = [
    {"rows": rows, "columns": columns, "depth": depth}
    for rows, columns, depth in itertools.product((32, 64, 128), (32, 64, 128), (8, 16))
]


def tiled(tile: int = lk.knob(4, 8, 16, 2), depth: int = lk.knob(4, 8, 16, 32, 2)) -> Any:
    s = (
        lk.schedule(C)
        .split("i", tile)
        .split("j", tile)
        .split("k", depth)
        .reorder("io", "jo", "ii", "ji", "ko", "ki")
    )
    s = s.bind(io="group.y", jo="group.x", ii="local.y", ji="local.x")
    return s.cache_read("A", "local", at="ko").cache_read("B", "local", at="ko")


def median_seconds(work: Callable[..., object], cases: Iterable[tuple[Any, ...]]) -> float:
    times = []
    for case in cases:
        started = time.perf_counter()
        work(*case)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def loopy_product(m: int, n: int, k: int) -> Any:
    import loopy as lp

    domain = f"{{[i, j, k]: 0 <= i < {m} and 0 <= j < {n} and 0 <= k < {k}}}"
    kernel = lp.make_kernel(domain, "C[i, j] = sum(k, A[i, k] * B[k, j])")
    return lp.add_and_infer_dtypes(kernel, {"A,B": np.float32})


def loopy_source(kernel: Any, rows: int, columns: int, depth: int, block: int = 1) -> str:
    """The schedule of `tiled`. With `block`, each item keeps that many rows and columns in registers."""
    import loopy as lp

    kernel, swept = lp.split_iname(kernel, "k", depth), {}
    for name, axis, tile, number in (("A", "i", rows, 1), ("B", "j", columns, 0)):
        tags = {"outer_tag": f"g.{number}", "inner_tag": f"l.{number}" if block == 1 else None}
        kernel, swept[name] = lp.split_iname(kernel, axis, tile, **tags), [f"{axis}_inner"]
        if block > 1:
            kernel = lp.split_iname(
                kernel, f"{axis}_inner", block, outer_tag=f"l.{number}", inner_tag="ilp.seq"
            )
            swept[name] = [f"{axis}_inner_outer", f"{axis}_inner_inner"]
    for name, loops in (("A", [*swept["A"], "k_inner"]), ("B", ["k_inner", *swept["B"]])):
        kernel = lp.add_prefetch(
            kernel, name, loops, fetch_outer_inames="i_outer,j_outer,k_outer", default_tag="l.auto"
        )
    return str(lp.generate_code_v2(kernel).device_code())


def to_source(device: Any) -> None:
    """Each setting is new to the process, and the sides take turns.

    Only `tiled` is the same schedule on both sides. Even beside loopy's blocks in registers, the library's
    matmul for NVIDIA does more: it has private caches, vectors and a pipeline.
    """
    warnings.simplefilter("ignore")
    small, large = loopy_product(M, N, K), loopy_product(4096, 4096, 4096)
    product = lk.ops.matmul(lk.tensor("A", (4096, 4096)), lk.tensor("B", (4096, 4096)))

    def turn(tile: int, depth: int, knobs: dict[str, int]) -> list[float]:
        works = (
            lambda: lk.source(tiled(tile, depth), device),
            lambda: loopy_source(small, tile, tile, depth),
            lambda: lk.source(product, "nvidia", knobs=knobs),
            lambda: loopy_source(large, **knobs, block=8),
        )
        return [median_seconds(work, [()]) for work in works]

    chosen = random.Random(0).sample(LIBRARY_SETTINGS, len(SETTINGS))
    times = [turn(*setting, knobs) for setting, knobs in zip(SETTINGS, chosen, strict=True)]
    ours, plain, library, blocked = map(statistics.median, zip(*times, strict=True))
    for label, mine, peer in (
        ("two local caches, ms; loopy, the same", ours, plain),
        ("the library's matmul, ms; loopy, two local caches", library, plain),
        ("the library's matmul, ms; loopy, with blocks in registers too", library, blocked),
    ):
        row(f"New knob value to source, {label}", mine * 1e3, peer * 1e3, f"{peer / mine:.1f} x faster")
    analysis = median_seconds(Explanation, [(compile_schedule(tiled(*s), device._target),) for s in SETTINGS])
    row("Analysis, ms; source generation", analysis * 1e3, ours * 1e3, f"{analysis / ours:.2f} x")


def to_timing(device: Any) -> None:
    panel = lk.lab(tiled, knobs={"tile": 2, "depth": 2})
    panel.wait()
    queue = cl.CommandQueue(cl.Context([opencl_devices()[device]]))
    buffers = [
        cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.ones(n, np.float32))
        for n in (M * K, K * N, M * N)
    ]

    def ours(tile: int, depth: int) -> None:
        panel.set(tile=tile, depth=depth)
        while panel.measurement is None:
            time.sleep(0.001)

    def bare(tile: int) -> None:
        # The extra name keeps the driver from finding our build in its cache.
        kernel = cl.Kernel(
            cl.Program(queue.context, panel.source.replace("compute_C", "bare")).build(), "bare"
        )
        for _ in range(panel.measurement.runs + 1):
            kernel(queue, (N, M), (tile, tile), *buffers).wait()

    pairs = []
    for setting in SETTINGS:
        first = median_seconds(ours, [setting])
        panel.wait()
        pairs.append((first, median_seconds(bare, [setting[:1]])))
    mine, peer = (statistics.median(times) for times in zip(*pairs, strict=True))
    row("New knob value to checked timing, ms; pyopencl", mine * 1e3, peer * 1e3, f"{mine / peer:.2f} x")
    builds = SHARED_WORKER._process.builds
    again = median_seconds(ours, SETTINGS)
    panel.wait()
    row("A setting already seen, ms", again * 1e3, "", f"{SHARED_WORKER._process.builds - builds} builds")


def worker_memory() -> None:
    import psutil

    SHARED_WORKER.close()
    x, sizes = lk.tensor("x", 1 << 18), []
    y = lk.schedule(lk.compute("y", x.shape, lambda i: x[i] + 1))
    for n in range(300):
        lk.build(y.split("i", n + 2)).measure(repeats=1)
        sizes.append(psutil.Process(SHARED_WORKER.pid).memory_info().rss / 2**20)
    row(
        "Worker memory, MiB: the most in 300 settings; after 30",
        max(sizes),
        sizes[29],
        f"{max(sizes) / sizes[29]:.2f} x",
    )


def opening() -> None:
    def open_panel() -> None:
        panel = lk.lab(tiled)
        while panel.measurement is None:
            time.sleep(0.001)
        panel.close()

    def timed() -> float:
        return statistics.median(time.sleep(0.3) or median_seconds(open_panel, [()]) for _ in range(9))

    os.environ["LABKIT_HOME"] = scratch_folder()
    lk.lab(tiled).wait()
    few = timed()
    with sqlite3.connect(store().path) as db:
        db.execute("""WITH RECURSIVE counter(n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM counter WHERE n < 100000)
            INSERT INTO trials SELECT NULL, made, name, problem, inputs, device, n, 1, seconds + n * 1e-9,
            measurement FROM counter, (SELECT * FROM trials LIMIT 1)""")
    many = timed()
    row("Opening a panel, ms: 100,000 stored trials; one", many * 1e3, few * 1e3, f"{many / few:.2f} x")


def main() -> None:
    device = default_device()
    header("Work; its peer", "labkit", "Peer", "Ratio")
    to_source(device)
    if sys.argv[1:] == ["source"]:
        return
    to_timing(device)
    opening()
    worker_memory()


if __name__ == "__main__":
    main()
