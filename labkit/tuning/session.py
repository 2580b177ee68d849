"""One problem on one device with one set of inputs: prepares settings, measures them, and remembers."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from labkit.codegen.program import Program
from labkit.errors import LabkitError
from labkit.problems.base import Problem, Trying
from labkit.runtime.binding import NeedsWideIndices, bind
from labkit.runtime.checking import Case
from labkit.runtime.devices import Device
from labkit.runtime.measurement import Measurement
from labkit.runtime.worker import SHARED, TIMEOUT, device_lock
from labkit.scheduling.knobs import Setting
from labkit.tuning.store import Key, program_key, store


@dataclass(frozen=True)
class Job:
    setting: Setting
    program: Program
    case: Case
    key: Key


def refusal(setting: Setting, error: Exception) -> Measurement:
    text = str(error) if isinstance(error, LabkitError) else f"{type(error).__name__}: {error}"
    return Measurement("refused", error=text, knobs=setting)


def _same_program(problem: Problem, device: Device, key: Key, setting: Setting) -> bool:
    """Whether a stored setting still gives the program that was timed. An edit never inherits a time."""
    knobs = problem.knobs(device._target)
    if setting.keys() != knobs.keys() or any(
        setting[name] not in knob.values for name, knob in knobs.items()
    ):
        return False
    try:
        return program_key(problem.program(setting, device._target)) == key.program
    except Exception:  # the recipe is the user's code, and may fail in any way
        return False


def identity_of(problem: Problem, device: Device) -> str:
    """Recipes for one algorithm are kept apart by their knobs, so that one's times do not crowd out another's."""
    return " ".join([problem.identity(device._target), *sorted(problem.knobs(device._target))])


def best_stored(problem: Problem, device: Device) -> Setting | None:
    """The fastest setting on the inputs that were measured last."""
    if not problem.knobs(device._target):
        return None
    identity = identity_of(problem, device)
    for inputs in dict.fromkeys(key.inputs for key, _ in store().recent(identity, device._model, 20)):
        for key, found in store().fastest(identity, device._model, inputs, 20):
            if _same_program(problem, device, key, found.knobs):
                return found.knobs
    return None


class Session:
    def __init__(self, problem: Problem, device: Device, trying: Trying) -> None:
        self.problem, self.device, self.trying = problem, device, trying
        self.target = device._target
        self.knobs = problem.knobs(self.target)
        self._numpy_seconds: dict[str, float] = {}

    @cached_property
    def identity(self) -> str:
        return identity_of(self.problem, self.device)

    def job(self, setting: Setting) -> Job:
        """Raises if the setting is impossible, or the inputs do not fit."""
        program = self.problem.program(setting, self.target)
        case = self.problem.case(setting, self.target, self.trying)
        try:
            bind(program, case.values, self.target)
        except NeedsWideIndices:
            program = self.problem.program(setting, self.target, wide=True)
        return Job(
            setting, program, case, Key(self.identity, case.key, self.device._model, program_key(program))
        )

    def stored(self, job: Job) -> Measurement | None:
        found = store().get(job.key)
        return found and replace(found, knobs=job.setting)

    def label(self, job: Job, result: Measurement) -> Measurement:
        return replace(
            result, knobs=job.setting, device=self.device._model, flops=job.case.flops, nbytes=job.case.nbytes
        )

    def record(self, job: Job, result: Measurement) -> Measurement:
        result = self.label(job, result)
        store().add(job.key, self.problem.name, result)
        return result

    def measure(self, job: Job, timeout: float = TIMEOUT, cold: bool = False, **timing: Any) -> Measurement:
        """A cold-cache time is not comparable with the others, so it is stored apart."""
        result = SHARED.measure(self.device, job.case, job.program, timeout, cold=cold, **timing)
        return self.record(self.cooled(job) if cold else job, result)

    def cooled(self, job: Job) -> Job:
        return replace(
            job, key=replace(job.key, problem=f"{job.key.problem} cold", inputs=f"{job.key.inputs} cold")
        )

    def history(self, job: Job, recent: int = 100, fastest: int = 20) -> Iterator[Measurement]:
        """Earlier measurements with the inputs of `job`: the fastest, then the most recent first."""
        rows = store().fastest(self.identity, job.key.device, job.key.inputs, fastest)
        rows += store().recent(self.identity, job.key.device, recent)
        for key, found in dict(rows).items():
            if key.inputs == job.key.inputs and _same_program(self.problem, self.device, key, found.knobs):
                yield found

    def numpy_seconds(self, case: Case) -> float | None:
        """The best of a few runs of the same work in numpy."""
        if case.baseline and case.key not in self._numpy_seconds:
            times: list[float] = []
            with device_lock(replace(self.device, kind="cpu")):
                while len(times) < 5 and sum(times) < 0.3:
                    started = time.perf_counter()
                    case.baseline()
                    times.append(time.perf_counter() - started)
            self._numpy_seconds[case.key] = min(times)
        return self._numpy_seconds.get(case.key)
