"""The loop from a knob to a checked time: source beside loopy, timing beside bare pyopencl, memory, and the
store.
"""

from __future__ import annotations

import itertools
import os
import sqlite3
import statistics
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


def to_source(device: Any) -> None:
    warnings.simplefilter("ignore")
    import loopy as lp

    domain = f"{{[i, j, k]: 0 <= i < {M} and 0 <= j < {N} and 0 <= k < {K}}}"
    base = lp.add_and_infer_dtypes(
        lp.make_kernel(domain, "C[i, j] = sum(k, A[i, k] * B[k, j])"), {"A,B": np.float32}
    )

    def with_loopy(tile: int, depth: int) -> str:
        kernel = lp.split_iname(base, "i", tile, outer_tag="g.1", inner_tag="l.1")
        kernel = lp.split_iname(
            lp.split_iname(kernel, "j", tile, outer_tag="g.0", inner_tag="l.0"), "k", depth
        )
        for name, swept in (("A", ["i_inner", "k_inner"]), ("B", ["k_inner", "j_inner"])):
            kernel = lp.add_prefetch(
                kernel, name, swept, fetch_outer_inames="i_outer,j_outer,k_outer", default_tag="l.auto"
            )
        return str(lp.generate_code_v2(kernel).device_code())

    ours, peer = (
        median_seconds(lambda *s: lk.source(tiled(*s), device), SETTINGS),
        median_seconds(with_loopy, SETTINGS),
    )
    row("New knob value to source, ms; loopy", ours * 1e3, peer * 1e3, f"{peer / ours:.1f} x faster")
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
    to_timing(device)
    opening()
    worker_memory()


if __name__ == "__main__":
    main()
