"""Chooses which settings to try: all of a small space, and in a large one, those near the best so far.

scikit-learn's Gaussian process ranks them. Every fourth pick is Optuna's TPE sampler's, which looks further afield.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from labkit.scheduling.knobs import Knob, Setting

MOST_EXHAUSTIVE = 200
_RANDOM_STARTS, _NEIGHBOURS, _MOST_FITTED = 4, 200, 100
_LENGTH_SCALE = 1.83  # where each knob runs from 0 to 1
_MOST_MISSES = 20_000


def _gaussian_process(known: Any, logs: Any, new: Any) -> Any:
    """The mean and the deviation that it predicts. Fitting the length scale to so few trials does worse."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    model = GaussianProcessRegressor(kernels.RBF(_LENGTH_SCALE), alpha=0.01, optimizer=None, normalize_y=True)
    return model.fit(known, logs).predict(new, return_std=True)


class Search:
    """Never repeats a setting, never offers one that `allows` rejects, and never lists a large space."""

    def __init__(
        self, knobs: Mapping[str, Knob], allows: Callable[[Setting], bool], trials: int | None, seed: int
    ) -> None:
        self.knobs, self.allows, self.random = knobs, allows, random.Random(seed)
        self.size = math.prod(len(knob.values) for knob in knobs.values())
        self.exhaustive = self.size <= (MOST_EXHAUSTIVE if trials is None else trials)
        self.seen: set[tuple[int, ...]] = set()
        self.times: dict[tuple[int, ...], float] = {}
        self.lengths = [len(knob.values) for knob in knobs.values()]
        self._seed, self._turn = seed, 0
        self._study: Any = None
        self._sweep: Iterator[tuple[int, ...]] = itertools.product(*map(range, self.lengths))
        self._told: set[tuple[int, ...]] = set()

    def _point(self, setting: Setting) -> tuple[int, ...]:
        return tuple(knob.values.index(setting[name]) for name, knob in self.knobs.items())

    def _setting(self, point: tuple[int, ...]) -> Setting:
        return {name: knob.values[n] for (name, knob), n in zip(self.knobs.items(), point, strict=True)}

    def has_seen(self, setting: Setting) -> bool:
        return self._point(setting) in self.seen

    def reserve(self, setting: Setting) -> None:
        """Keeps a setting that came from elsewhere from being offered."""
        self.seen.add(self._point(setting))

    def tell(self, setting: Setting, seconds: float | None) -> None:
        self.seen.add(point := self._point(setting))
        self.times[point] = math.inf if seconds is None else seconds

    def _from_optuna(self) -> Iterator[tuple[int, ...]]:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        if self._study is None:
            sampler = optuna.samplers.TPESampler(seed=self._seed, n_startup_trials=0, multivariate=True)
            self._study = optuna.create_study(sampler=sampler)
        study = self._study
        # Numbers are ordered, so that a good tile size speaks for its neighbours.
        space: dict[str, Any] = {
            name: optuna.distributions.CategoricalDistribution(range(n))
            if isinstance(knob.default, str)
            else optuna.distributions.IntDistribution(0, n - 1)
            for (name, knob), n in zip(self.knobs.items(), self.lengths, strict=True)
        }
        for point in sorted(self.times.keys() - self._told):
            value = math.log(min(max(self.times[point], 1e-12), 1e6))
            params = dict(zip(space, point, strict=True))
            study.add_trial(optuna.trial.create_trial(params=params, distributions=space, value=value))
            self._told.add(point)
        for _ in range(3):
            trial = study.ask(space)
            study.tell(trial, state=optuna.trial.TrialState.FAIL)  # its time comes back through `tell`
            yield tuple(trial.params[name] for name in space)

    def _neighbours(self) -> Iterator[tuple[int, ...]]:
        """Settings a knob or two from the best few, in the order that a fit of log time favours."""
        ranked = sorted(self.times, key=self.times.__getitem__)[:_MOST_FITTED]
        near = set()
        for _ in range(_NEIGHBOURS):
            point = list(self.random.choice(ranked[:3]))
            for axis in self.random.choices(range(len(point)), k=self.random.choice((1, 2, 2, 3))):
                stride = self.random.choice((1, 1, 2, max(self.lengths[axis] // 4, 1)))
                moved = point[axis] + self.random.choice((-stride, stride))
                point[axis] = min(max(moved, 0), self.lengths[axis] - 1)
            near.add(tuple(point))
        fresh = sorted(near - self.seen)
        if not fresh:
            return
        scale = np.maximum(np.array(self.lengths) - 1, 2)
        logs = np.log(np.clip([self.times[point] for point in ranked], 1e-12, None))
        logs = np.minimum(logs, logs[np.isfinite(logs)].max())  # a failure counts as the slowest time
        mean, deviation = _gaussian_process(np.array(ranked) / scale, logs, np.array(fresh) / scale)
        yield from (fresh[n] for n in np.argsort(mean - deviation / 2))

    def _candidates(self) -> Iterator[tuple[int, ...]]:
        yield self._point({name: knob.default for name, knob in self.knobs.items()})
        if not self.exhaustive:
            if sum(seconds < math.inf for seconds in self.times.values()) >= _RANDOM_STARTS:
                self._turn += 1
                yield from self._from_optuna() if self._turn % 4 == 0 else ()
                yield from self._neighbours()
            for _ in range(min(_MOST_MISSES, self.size)):
                yield tuple(map(self.random.randrange, self.lengths))
        if self.exhaustive or self.size <= _MOST_MISSES:
            for point in self._sweep:  # noqa: UP028 (`yield from` would close the sweep along with this generator)
                yield point

    def ask(self) -> Setting | None:
        """None once nothing new can be found."""
        for point in self._candidates():
            if point not in self.seen and self.allows(setting := self._setting(point)):
                self.seen.add(point)
                return setting
        return None
