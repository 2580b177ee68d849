"""The tuner's search beside Optuna's samplers alone, replayed from spaces that `tuning.py record` has measured.

searches.py FILE [FILE ...]

Optuna's Gaussian process needs torch.
"""

from __future__ import annotations

import contextlib
import json
import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from common import header, row

import labkit as lk
from labkit.tuning import search

SEEDS, MOST_TRIALS, BUILD_SECONDS = 25, 150, 0.25


class Finished(Exception):
    """A setting is within 5% of the best, or the trials are used up."""


class Replay:
    """Answers from a recording. A setting that is asked for again, or was refused, costs no build."""

    def __init__(self, path: str) -> None:
        trials = json.loads(Path(path).read_text())["trials"]
        self.space = {name: sorted({trial["knobs"][name] for trial in trials}) for name in trials[0]["knobs"]}
        self.times = {tuple(trial["knobs"].values()): trial["seconds"] for trial in trials}
        self.goal = 1.05 * min(filter(None, self.times.values()))
        self.slowest = max(filter(None, self.times.values()))
        self.asked: list[tuple[int, ...]] = []

    def measure(self, setting: dict[str, int]) -> float | None:
        self.asked.append(point := tuple(setting.values()))
        if (self.times.get(point) or math.inf) <= self.goal or len(self.asked) == MOST_TRIALS:
            raise Finished
        return self.times.get(point)

    def cost(self, method: Callable[[Replay, int], None], seed: int) -> tuple[int, float, bool]:
        """Builds, seconds with the search's own, and whether it got there."""
        self.asked, started = [], time.perf_counter()
        with contextlib.suppress(Finished):
            method(self, seed)
        builds = len(self.times.keys() & set(self.asked))
        return builds, builds * BUILD_SECONDS + time.perf_counter() - started, len(self.asked) < MOST_TRIALS


def own(replay: Replay, seed: int) -> None:
    knobs = {name: lk.knob(values) for name, values in replay.space.items()}
    chooser = search.Search(knobs, lambda _: True, None, seed)
    while True:
        chooser.tell(setting := chooser.ask(), replay.measure(setting))


def with_optuna(sampler: str, replay: Replay, seed: int) -> None:
    import optuna

    def objective(trial: Any) -> float:
        setting = {name: v[trial.suggest_int(name, 0, len(v) - 1)] for name, v in replay.space.items()}
        return math.log(replay.measure(setting) or replay.slowest)

    optuna.logging.set_verbosity(optuna.logging.CRITICAL)
    options = {"multivariate": True} if sampler == "TPESampler" else {}
    chooser = getattr(optuna.samplers, sampler)(seed=seed, n_startup_trials=4, **options)
    optuna.create_study(sampler=chooser).optimize(objective)


METHODS = {
    "labkit": own,
    "Optuna, TPE": partial(with_optuna, "TPESampler"),
    "Optuna, Gaussian process": partial(with_optuna, "GPSampler"),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for replay in map(Replay, sys.argv[1:]):
        near = sum(seconds <= replay.goal for seconds in filter(None, replay.times.values()))
        print(f"\n{len(replay.times)} settings, {near} within 5% of the best. Medians of {SEEDS} seeds.")
        header("Search", "Builds", "Seconds", f"Seeds that got there in {MOST_TRIALS} trials")
        for name, method in METHODS.items():
            builds, seconds, reached = zip(*(replay.cost(method, seed) for seed in range(SEEDS)), strict=True)
            row(name, statistics.median(builds), statistics.median(seconds), sum(reached))
