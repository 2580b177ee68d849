"""Runs one search for each model of device, side by side, until they end or are interrupted."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from typing import Any

from labkit.errors import ScheduleError
from labkit.problems.base import Problem, Trying
from labkit.runtime.devices import Device
from labkit.tuning.pools import DaskPool, LocalPool, Pool
from labkit.tuning.session import Job, Session
from labkit.tuning.tuner import Budget, Tuner


def local_pool(tuner: Tuner, job: Job) -> Pool:
    most = min(tuner.search.size, tuner.budget.trials or tuner.search.size)
    return LocalPool(
        tuner.session.device, most, sum(getattr(value, "nbytes", 0) for value in job.case.values.values())
    )


def _in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def _dask_pool(client: Any, workers: dict[str, Device], job: Job) -> Pool:
    return DaskPool(client, workers)


def run_studies(
    problem: Problem, models: Iterable[dict[str, Device]], trying: Trying, budget: Budget, client: Any
) -> list[Tuner]:
    """Each of `models` maps the address of a worker to its device."""
    stop, runs, bars = threading.Event(), [], {}
    for workers in models:
        tuner = Tuner(Session(problem, next(iter(workers.values())), trying), budget, stop=stop)
        if _in_notebook():
            bars[id(tuner)] = tuner.report = import_module("labkit.ui.progress").shown().update
        runs.append((tuner, partial(_dask_pool, client, workers) if client else partial(local_pool, tuner)))
    with ThreadPoolExecutor(len(runs)) as threads:
        others = [threads.submit(tuner.run, pool) for tuner, pool in runs[1:]]
        try:
            runs[0][0].run(runs[0][1])
            for other in others:
                other.result()
        except KeyboardInterrupt:
            pass
        except ConnectionError as error:
            warnings.warn(f"Tuning stopped early: {error}.", stacklevel=2)
        finally:
            stop.set()
    for tuner, _ in runs:
        if id(tuner) in bars:
            bars[id(tuner)](tuner, finished=True)
        if not tuner.trials and tuner.dropped:
            raise ScheduleError(f"no setting can run. The first refusal: {tuner.dropped[0].error}")
    return [tuner for tuner, _ in runs]
