"""The tuning loop: ask, drop the impossible, measure, store, and time the finalists again."""

from __future__ import annotations

import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from labkit.errors import LabkitError, whole
from labkit.runtime.measurement import Measurement
from labkit.runtime.worker import TIMEOUT
from labkit.scheduling.knobs import Setting
from labkit.tuning.pools import Pool
from labkit.tuning.search import Search
from labkit.tuning.session import Job, Session, refusal

DEFAULT_SECONDS = 60.0
_SLOW = 3.0  # a candidate this many times slower than the best gets one run
_FINALISTS, _CLOSE, _ROUNDS = 4, 1.15, 3
_MOST_REFUSALS_IN_A_ROW = 2000


@dataclass(frozen=True)
class Budget:
    seconds: float | None = None
    trials: int | None = None
    timeout: float = TIMEOUT
    repeats: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("seconds", "timeout"):
            if (value := getattr(self, name)) is not None and not (
                isinstance(value, int | float) and value > 0
            ):
                raise LabkitError(f"{name}= must be a positive number of seconds, not {value!r}.")
        for name in ("trials", "repeats"):
            if getattr(self, name) is not None:
                whole(getattr(self, name), f"{name}=", 1)


@dataclass
class Tuner:
    """`trials` holds what has been measured so far, even after an interrupt."""

    session: Session
    budget: Budget
    report: Callable[[Tuner], object] = lambda _: None
    stop: threading.Event = field(default_factory=threading.Event)
    trials: list[Measurement] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    dropped: list[Measurement] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.search = Search(
            self.session.knobs, self.session.problem.allows, self.budget.trials, self.budget.seed
        )
        unbounded = self.budget.seconds is None and self.budget.trials is None and not self.search.exhaustive
        self.seconds = DEFAULT_SECONDS if unbounded else self.budget.seconds
        self.started = time.monotonic()
        self._programs: dict[object, list[Setting]] = {}

    @property
    def progress(self) -> float:
        shares = [len(self.search.times) / self.search.size]
        shares += [len(self.trials) / self.budget.trials] if self.budget.trials else []
        shares += [(time.monotonic() - self.started) / self.seconds] if self.seconds else []
        return min(max(shares), 1.0)

    def _ranked(self) -> list[int]:
        return sorted(
            (n for n, m in enumerate(self.trials) if m.ok), key=lambda n: self.trials[n].seconds or 0
        )

    def _cutoff(self) -> float | None:
        return min((_SLOW * m.seconds for m in self.trials if m.seconds), default=None)

    def _add(self, job: Job, result: Measurement) -> None:
        self.jobs.append(job)
        self.trials.append(result)
        for setting in self._programs.setdefault(job.key, [job.setting]):
            self.search.tell(setting, result.seconds)
        self.report(self)

    def _spent(self, pending: int) -> bool:
        out_of_time = self.seconds is not None and time.monotonic() - self.started > self.seconds
        out_of_trials = self.budget.trials is not None and len(self.trials) + pending >= self.budget.trials
        return (
            self.stop.is_set()
            or out_of_trials
            or (out_of_time and bool(self.trials or pending or self.dropped))
        )

    def _consider(self, setting: Setting) -> Job | None:
        """The job, if it needs measuring: it is possible, and no earlier trial had the same program."""
        try:
            job = self.session.job(setting)
        except Exception as error:  # the recipe is the user's code, and may fail in any way
            self.dropped.append(refusal(setting, error))
            self.search.tell(setting, None)
            return None
        if job.key in self._programs:
            self._programs[job.key].append(setting)
            self.search.tell(
                setting,
                next(
                    (m.seconds for j, m in zip(self.jobs, self.trials, strict=True) if j.key == job.key), None
                ),
            )
            return None
        self._programs[job.key] = [setting]
        stored = self.session.stored(job)
        if stored and stored.status != "timeout":  # the limit may be longer this time
            self._add(job, stored)
            return None
        return job

    def _batch(self, width: int) -> list[Job]:
        jobs: list[Job] = []
        before = len(self.dropped)
        while (
            len(jobs) < width
            and not self._spent(len(jobs))
            and len(self.dropped) - before < _MOST_REFUSALS_IN_A_ROW
        ):
            if (setting := self.search.ask()) is None:
                break
            jobs += filter(None, [self._consider(setting)])
        return jobs

    def _confirm(self, pool: Pool) -> None:
        """Times the leaders again, in turns, until the best is one whose time has been confirmed."""
        confirmed: set[int] = set()
        for _ in range(_ROUNDS):
            ranked = self._ranked()
            limit = _CLOSE * (self.trials[ranked[0]].seconds or 0) if ranked else 0
            finalists = [n for n in ranked[:_FINALISTS] if (self.trials[n].seconds or 0) <= limit]
            if len(finalists) < 2 or ranked[0] in confirmed or self.stop.is_set():
                return
            results: dict[int, list[Measurement]] = {n: [] for n in finalists}
            number = {id(self.jobs[n]): n for n in finalists}
            for _ in range(_ROUNDS):
                for start in range(0, len(finalists), pool.width):
                    jobs = [self.jobs[n] for n in finalists[start : start + pool.width]]
                    for job, result in pool.run(jobs, self.budget.timeout, self.budget.repeats, lambda: None):
                        results[number[id(job)]].append(result)
            for n, found in results.items():
                times = [m.seconds for m in found if m.seconds is not None]
                failed = next((m for m in found if not m.ok), None)
                merged = failed or replace(
                    found[-1], seconds=statistics.median(times), runs=sum(m.runs for m in found)
                )
                self.trials[n] = self.session.record(self.jobs[n], merged)
            confirmed.update(finalists)
            self.report(self)

    def run(self, open_pool: Callable[[Job], Pool]) -> None:
        pool: Pool | None = None
        try:
            while jobs := self._batch(pool.width if pool else 1):
                if pool is None:
                    pool = open_pool(jobs[0])
                    for earlier in self.session.history(
                        jobs[0], recent=0
                    ):  # tuning resumes from the best so far
                        if not self._spent(len(jobs)) and earlier.knobs not in [
                            s for group in self._programs.values() for s in group
                        ]:
                            self._consider(earlier.knobs)
                    jobs += self._batch(min(pool.width, (self.budget.trials or 10**9) - len(self.trials)) - 1)
                for job in jobs:
                    job.case.prepare(
                        self.stop.is_set
                    )  # worked out here, once, rather than in each of the pool's threads
                for job, result in pool.run(jobs, self.budget.timeout, self.budget.repeats, self._cutoff):
                    self._add(job, self.session.record(job, result))
            if pool:
                self._confirm(pool)
        finally:
            if pool:
                pool.close()
