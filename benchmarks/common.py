"""Timing and reporting that the benchmarks share. Importing this gives them an empty store."""

from __future__ import annotations

import atexit
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

import labkit as lk
from labkit.runtime.bench import DeviceData, LoadedProgram
from labkit.runtime.cases import Check, Expected, InputSet
from labkit.runtime.comparison import mismatch
from labkit.runtime.direct import driver_for
from labkit.runtime.trial import Trial


def scratch_folder() -> str:
    folder = tempfile.mkdtemp(prefix="labkit-benchmark-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


os.environ["LABKIT_HOME"] = scratch_folder()


def default_device() -> Any:
    device = lk.build(lk.ops.fill(1, 0)).device
    print(f"Device: {device}\n", flush=True)
    return device


def row(*cells: Any) -> None:
    print("| " + " | ".join(f"{c:.4g}" if isinstance(c, float) else str(c) for c in cells) + " |", flush=True)


def header(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))


def geometric_mean(ratios: Iterable[float]) -> float:
    return statistics.geometric_mean(ratios)


def random_array(shape: tuple[int, ...], dtype: str, seed: int = 0) -> Any:
    rng, kind = np.random.default_rng(seed), np.dtype(dtype)
    if kind.kind == "f" or kind.name == "bfloat16":
        return (rng.random(shape, np.float32) * 2 - 1).astype(kind, copy=False)
    count = int(np.prod(shape)) * kind.itemsize
    return rng.bit_generator.random_raw(-(-count // 8)).view(np.uint8)[:count].view(kind).reshape(shape)


def checked_timer(
    kernel: Any, values: Mapping[str, Any], expected: Any, atol: float | None = None
) -> Callable[[], float]:
    """Checks a kernel against a peer's result (bit for bit, without `atol`). Gives a function that times it.

    This is the worker's own procedure, run here so that large arrays need no second reference.
    """
    name = kernel._program.results[0].name
    bench = LoadedProgram(DeviceData(driver_for(kernel.device), values), kernel._program)
    trial = Trial(bench, Check((InputSet("", {name: Expected(expected, atol)}),)))
    verdict = trial.judge()
    if not verdict.ok:
        raise SystemExit(f"{kernel} is wrong: {verdict.error}")
    return lambda: float(trial.time(15 if kernel.device.kind == "gpu" else 5, None, False).seconds or 0)


def host_seconds(work: Callable[[], object], runs: int = 5) -> float:
    """The median wall time, after a warm-up."""
    work()
    times = []
    for _ in range(runs):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def torch_seconds(work: Callable[[], object], runs: int = 15) -> float:
    """The median time between CUDA events, after a warm-up. The queue is kept full, so Python's time is
    hidden.
    """
    import torch

    work()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
    torch.cuda._sleep(10_000_000)
    for start, end in events:
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1e3


def to_torch(x: Any) -> Any:
    import torch

    is_bfloat = x.dtype.name == "bfloat16"
    return (
        torch.from_numpy(x.view("int16")).view(torch.bfloat16) if is_bfloat else torch.from_numpy(x)
    ).cuda()


def to_numpy(x: Any) -> Any:
    is_bfloat = str(x.dtype) == "torch.bfloat16"
    return x.float().cpu().numpy().astype("bfloat16") if is_bfloat else x.cpu().numpy()


def in_turns(*timers: Callable[[], float], rounds: int = 3, pause: float = 0.0) -> list[float]:
    """The median of each timer over some rounds. `pause` lets a BLAS's threads stop spinning."""
    times: list[list[float]] = [[] for _ in timers]
    for _ in range(rounds):
        for found, timer in zip(times, timers, strict=True):
            time.sleep(pause)
            found.append(timer())
    return [statistics.median(found) for found in times]


def against_peer(
    kernel: Any,
    values: Mapping[str, Any],
    with_numpy: Any,
    with_torch: Any,
    atol: float | None = None,
    rest: float = 0,
) -> list[float]:
    """Our seconds and the peer's. Both peers take the arrays in order.

    On a CPU, both sides are whole calls by the wall clock, from numpy arrays to a new array. On a GPU, the
    peer is torch, and both are the device's own times, with the arrays already there. A `rest` before each
    turn keeps one side's heat from slowing the other.
    """
    if kernel.device.kind != "gpu":
        calls = partial(kernel, **values), partial(with_numpy, *values.values())
        found, expected = (np.asarray(call()) for call in calls)
        if found.shape != expected.shape or mismatch("result", found, Expected(expected, atol), False):
            raise SystemExit(f"{kernel} differs from numpy")
        del found, expected
        return in_turns(*(partial(host_seconds, call, 3) for call in calls), pause=0.2 if atol else 0)
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    tensors = list(map(to_torch, values.values()))
    ours = checked_timer(kernel, values, to_numpy(with_torch(*tensors)), atol)
    return in_turns(ours, lambda: torch_seconds(lambda: with_torch(*tensors)), pause=rest)
