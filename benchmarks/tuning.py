"""`lk.tune` beside Kernel Tuner: the same kernel, space, device and repeats, both checking results.

tuning.py rate                trials a minute, with cold caches
tuning.py record FILE [conv]  measures over 1,000 settings of a hand-written matmul, or of the library's conv2d
tuning.py replay FILE [N]     time to come within 5% of the matmul's best, from those measurements, over N seeds

`lk.tune` gives a candidate that is far behind just one run. That is turned off here, so both sides run each
candidate as often. In `rate`, these still differ: labkit builds on every core and Kernel Tuner on one; labkit
starts its workers, checks each candidate on several sets of inputs, and times its finalists again.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import math
import os
import random
import statistics
import sys
import time
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pyopencl as cl
from common import default_device, header, random_array, row, scratch_folder

import labkit as lk
from labkit.backends.opencl.target import opencl_devices
from labkit.tuning.search import Search
from labkit.tuning.tuner import Tuner

os.environ |= {"POCL_CACHE_DIR": scratch_folder(), "CUDA_CACHE_DISABLE": "1", "PYOPENCL_NO_CACHE": "1"}
warnings.simplefilter("ignore")
REPEATS, BUILD_SECONDS = 7, 0.25
SOURCE = """
__kernel void product(__global float *c, __global const float *a, __global const float *b, int n) {
    __local float as[DEPTH][block_size_y * ROWS + PAD], bs[DEPTH][block_size_x * COLUMNS];
    const int x = get_local_id(0), y = get_local_id(1), item = y * block_size_x + x;
    const int top = get_group_id(1) * block_size_y * ROWS, left = get_group_id(0) * block_size_x * COLUMNS;
    float sums[ROWS][COLUMNS] = {{0}};
    for (int k0 = 0; k0 < n; k0 += DEPTH) {
        for (int e = item; e < DEPTH * block_size_y * ROWS; e += block_size_x * block_size_y)
            as[e % DEPTH][e / DEPTH] = a[(top + e / DEPTH) * n + k0 + e % DEPTH];
        for (int e = item; e < DEPTH * block_size_x * COLUMNS; e += block_size_x * block_size_y)
            bs[e / (block_size_x * COLUMNS)][e % (block_size_x * COLUMNS)] =
                b[(k0 + e / (block_size_x * COLUMNS)) * n + left + e % (block_size_x * COLUMNS)];
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int k = 0; k < DEPTH; k++)
            for (int i = 0; i < ROWS; i++)
                for (int j = 0; j < COLUMNS; j++)
                    sums[i][j] += as[k][y * ROWS + i] * bs[k][x + j * block_size_x];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    for (int i = 0; i < ROWS; i++)
        for (int j = 0; j < COLUMNS; j++)
            c[(top + y * ROWS + i) * n + left + x + j * block_size_x] = sums[i][j];
}"""
SPACE = {
    "block_size_x": [4, 8, 16, 32],
    "block_size_y": [2, 4, 8, 16],
    "ROWS": [1, 2, 4, 8],
    "COLUMNS": [1, 2, 4, 8],
}
SPACE |= {"DEPTH": [4, 8, 16], "PAD": [0, 4]}
CONVOLUTION = lk.ops.conv2d(lk.tensor("x", (8, 32, 28, 28)), lk.tensor("w", (128, 32, 3, 3)), pad=1)
STRATEGIES = [
    "random_sample",
    "genetic_algorithm",
    "simulated_annealing",
    "pso",
    "greedy_ils",
    "greedy_mls",
    "diff_evo",
    "dual_annealing",
    "bayes_opt",
]


def problem(n: int, space: dict[str, list[int]]) -> tuple[Any, dict[str, Any], Any]:
    args = {
        "c": np.zeros((n, n), np.float32),
        "a": random_array((n, n), "float32"),
        "b": random_array((n, n), "float32", 1),
        "n": np.int32(n),
    }
    answer = args["a"] @ args["b"]
    sizes = (
        (lambda ROWS, COLUMNS: (n // COLUMNS, n // ROWS)),
        (lambda block_size_x, block_size_y: (block_size_x, block_size_y)),
    )
    return lk.opencl(SOURCE, args, *sizes, knobs=space, expect={"c": answer}), args, answer


def rate() -> None:
    from kernel_tuner import tune_kernel

    device = default_device()
    gpu = device.kind == "gpu"
    space = (
        SPACE
        | {"block_size_x": [8, 16], "block_size_y": [8, 16]}
        | ({} if gpu else {"ROWS": [2, 4], "COLUMNS": [2, 4], "PAD": [0]})
    )
    n, count = 1024 if gpu else 256, math.prod(map(len, space.values()))
    ours, args, answer = problem(n, space)
    started = time.perf_counter()
    with mock.patch.object(Tuner, "_cutoff", return_value=None):
        trials = lk.tune(ours, repeats=REPEATS, atol=1e-3).trials
    assert sum(m.ok and m.runs >= REPEATS for m in trials) == count
    mine, started = time.perf_counter() - started, time.perf_counter()
    handle = opencl_devices()[device]
    place = {
        "platform": cl.get_platforms().index(handle.platform),
        "device": handle.platform.get_devices().index(handle),
    }
    grid = {"grid_div_x": ["block_size_x", "COLUMNS"], "grid_div_y": ["block_size_y", "ROWS"]}
    results, _ = tune_kernel(
        "product", SOURCE, (n, n), list(args.values()), space, answer=[answer, None, None, None], atol=1e-3,
        iterations=REPEATS, lang="OpenCL", quiet=True, **place, **grid,
    )  # fmt: skip
    peer = time.perf_counter() - started
    header("Work", "labkit", "Kernel Tuner", "Ratio")
    row(f"Trials a minute, {count} settings", 60 * count / mine, 60 * len(results) / peer, peer / mine)


def convolution(
    rows: int = lk.knob(32, 64, 128, 256),
    columns: int = lk.knob(32, 64, 128, 256),
    depth: int = lk.knob(8, 16, 32),
    item_rows: int = lk.knob(4, 8),
    item_columns: int = lk.knob(4, 8),
    stages: int = lk.knob(1, 2, 3),
    registers: int = lk.knob(0, 128),
) -> Any:
    """Some of the knobs that the library offers on an NVIDIA GPU."""
    return lk.build(CONVOLUTION, knobs=locals()).schedule


def record(path: str, space: str = "matmul") -> None:
    n = 1024 if default_device().kind == "gpu" else 256
    tuned = convolution if space == "conv" else problem(n, SPACE)[0]
    study = lk.tune(tuned, trials=10_000, repeats=REPEATS, atol=1e-2)
    study.export(path)
    print(study)


def replay(path: str, count: str = "5") -> None:
    """Each trial costs one build, its runs, and the search's own time. Neither side builds in parallel here."""
    from kernel_tuner import tune_kernel

    times = {tuple(t["knobs"].values()): t["seconds"] for t in json.loads(Path(path).read_text())["trials"]}
    goal = 1.05 * min(filter(None, times.values()))

    def trial_seconds(key: tuple[int, ...]) -> float:
        return BUILD_SECONDS + (times.get(key) or 0) * (1 + REPEATS)

    def ours(seed: int) -> float:
        search, cost, best, started = (
            Search({n: lk.knob(v) for n, v in SPACE.items()}, lambda _: True, None, seed),
            0.0,
            math.inf,
            time.perf_counter(),
        )
        while best > goal:
            setting = search.ask()
            key = tuple(setting.values())
            search.tell(setting, seconds := times.get(key))
            cost += trial_seconds(key)
            best = min(best, seconds or math.inf)
        return cost + time.perf_counter() - started

    cache = {
        "device_name": "replay",
        "kernel_name": "product",
        "problem_size": [1, 1],
        "tune_params_keys": list(SPACE),
        "tune_params": SPACE,
        "objective": "time",
    }
    idle = dict.fromkeys(
        ("compile_time", "verification_time", "benchmark_time", "strategy_time", "framework_time"), 0
    )
    cache["cache"] = {
        ",".join(map(str, key)): dict(zip(SPACE, key, strict=True))
        | idle
        | {"time": 1e3 * (times.get(key) or 1e3)}
        for key in itertools.product(*SPACE.values())
    }
    (cache_path := Path(scratch_folder(), "cache.json")).write_text(json.dumps(cache))

    def theirs(strategy: str, seed: int) -> float:
        random.seed(seed), np.random.seed(seed)
        options = {"max_fevals": 400 if strategy != "bayes_opt" else 120}
        with contextlib.redirect_stdout(io.StringIO()):
            results, _ = tune_kernel(
                "product",
                SOURCE,
                (1, 1),
                [],
                SPACE,
                lang="OpenCL",
                cache=str(cache_path),
                simulation_mode=True,
                strategy=strategy,
                strategy_options=options,
                quiet=True,
            )
        cost = 0.0
        for key, result in {tuple(result[name] for name in SPACE): result for result in results}.items():
            cost += trial_seconds(key) + result.get("strategy_time", 0) / 1e3
            if (times.get(key) or math.inf) <= goal:
                return cost
        return math.inf

    seeds = range(int(count))
    print(
        f"{len(times)} settings, {sum(bool(t) and t <= goal for t in times.values())} within 5% of the best."
    )
    header("Search", f"Seconds, median of {len(seeds)} seeds")
    row("labkit", mine := statistics.median(map(ours, seeds)))
    peers = {}
    for strategy in STRATEGIES:
        peers[strategy] = statistics.median(theirs(strategy, seed) for seed in seeds)
        row(f"Kernel Tuner, {strategy}", peers[strategy])
    row("labkit against the best of those", mine / min(peers.values()))


if __name__ == "__main__":
    {"rate": rate, "record": record, "replay": replay}[(sys.argv[1:] or ["rate"])[0]](*sys.argv[2:])
