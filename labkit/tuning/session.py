"""One problem on one device with one set of inputs: prepares settings, measures them, and remembers."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from labkit.codegen.program import Program
from labkit.errors import LabkitError
from labkit.problems.base import DEFAULTS, Problem, Trying
from labkit.problems.handwritten import Handwritten
from labkit.runtime.binding import NeedsWideIndices, bind
from labkit.runtime.checking import Case, digest
from labkit.runtime.devices import Device
from labkit.runtime.measurement import Measurement
from labkit.runtime.worker import SHARED, TIMEOUT, Abandoned, device_lock
from labkit.scheduling.knobs import Setting, describe, settle
from labkit.tuning.archive import Archive, standing_fault
from labkit.tuning.store import Key, Record, program_key, store
from labkit.tuning.verdicts import CHECK, is_decisive, is_remembered, is_verdict

_MOST_DOUBTFUL = 3  # after this many settings that the check cannot judge, no more are measured


@dataclass(frozen=True)
class Job:
    setting: Setting
    program: Program
    case: Case
    key: Key

    @property
    def case_id(self) -> tuple[str, str]:
        """Tells the data apart. The settings of a hand-written kernel share a key, but maybe not their data."""
        return self.case.key, self.case.variant

    def apart(self, why: str) -> Job:
        """The same work, stored where its time is not ranked with the problem's. Its verdict still counts."""
        return replace(self, key=replace(self.key, problem=f"{self.key.problem} {why}"))

    def with_cold_caches(self) -> Job:
        job = self.apart("cold")
        return replace(job, key=replace(job.key, inputs=f"{job.key.inputs} cold"))


def refusal(setting: Setting, error: Exception) -> Measurement:
    text = str(error) if isinstance(error, LabkitError) else f"{type(error).__name__}: {error}"
    return Measurement("refused", error=text, knobs=setting)


class Session:
    def __init__(self, problem: Problem, device: Device, trying: Trying) -> None:
        self.problem = problem
        self.device = device
        self.trying = trying
        self.target = device._target
        self.knobs = problem.knobs(self.target)
        self.archive = Archive(problem, device)
        self._digests: dict[tuple[str, str], str] = {}
        self._numpy_seconds: dict[tuple[str, str], float | None] = {}

    def job(self, setting: Setting) -> Job:
        """Raises if the setting is impossible, or the inputs do not fit."""
        program = self.problem.program(setting, self.target)
        case = self.problem.case(setting, self.target, self.trying)
        try:
            bind(program, case.values, self.target)
        except NeedsWideIndices:
            program = self.problem.program(setting, self.target, wide=True)
        recipe = self.archive.recipe_key(setting, program)
        key = Key(self.archive.identity, case.key, self.device._model, program_key(program), recipe)
        return Job(setting, program, case, key)

    def data(self, job: Job) -> str:
        if job.case_id not in self._digests:
            self._digests[job.case_id] = digest(job.case.values)
        return self._digests[job.case_id]

    def stored(self, job: Job, timeout: float = TIMEOUT) -> Record | None:
        """What measuring would tell, if that is known, and no later check of the same data disputes it."""
        later = None
        for found in store().of_data(job.key, self.data(job)):
            if found.check != CHECK:
                continue
            if found.key == job.key and (is_verdict(found) or timeout <= found.timeout):
                return None if later and later.ok != found.ok else found
            later = later or (found if is_decisive(found) else None)
        return None

    def record(self, job: Job, result: Measurement, timeout: float = TIMEOUT) -> Record:
        case = job.case
        rtol, atol = (None if x is None else float(x) for x in (self.trying.rtol, self.trying.atol))
        return store().add(
            job.key,
            self.problem.name,
            replace(
                result, knobs=job.setting, device=self.device._model, flops=case.flops, nbytes=case.nbytes
            ),
            data=self.data(job),
            shapes={name: list(x.shape) for name, x in case.values.items() if getattr(x, "ndim", 0)},
            rtol=rtol,
            atol=atol,
            timeout=float(timeout),
        )

    def prepare(self, job: Job, stopped: Callable[[], bool]) -> None:
        """Works out the reference, while the worker starts."""
        SHARED.warm_up()
        job.case.prepare(stopped)

    def measure(
        self,
        job: Job,
        timeout: float = TIMEOUT,
        cold: bool = False,
        stopped: Callable[[], bool] = bool,
        **timing: Any,
    ) -> Record:
        """A cold-cache time is not comparable with the others, so it is stored apart."""
        self.prepare(job, stopped)  # before the device's lock is taken
        if stopped():
            raise Abandoned
        result = SHARED.measure(self.device, job.case, job.program, timeout, cold=cold, **timing)
        return self.record(job.with_cold_caches() if cold else job, result, timeout)

    def recall_or_measure(
        self, job: Job, timeout: float = TIMEOUT, cold: bool = False, stopped: Callable[[], bool] = bool
    ) -> Record:
        known = self.stored(job.with_cold_caches() if cold else job, timeout)
        return known or self.measure(job, timeout, cold, stopped)

    def history(self, job: Job, recent: int = 100, fastest: int = 20) -> Iterator[Record]:
        """Verdicts that still hold, on the inputs of `job`: the best, then the most recent first."""
        key = job.key
        rows = store().fastest(key.problem, key.device, key.inputs, 5 * fastest)[:fastest]
        rows += store().recent(key.problem, key.device, recent)
        for found in {row.key: row for row in rows if is_verdict(row)}.values():
            if found.key.inputs == key.inputs and self.archive.is_current(found):
                others = store().of_data(found.key, found.data)
                newest = next((x for x in others if x.check == CHECK and is_decisive(x)), found)
                if newest.made <= found.made or newest.ok == found.ok:
                    yield found

    def numpy_seconds(self, job: Job, stopped: Callable[[], bool] = bool) -> float | None:
        """The best of a few runs of the same work in numpy; None if that is too much work."""
        baseline = job.case.baseline
        if baseline and job.case_id not in self._numpy_seconds and not stopped():
            times: list[float] = []
            with device_lock(replace(self.device, kind="cpu")):
                while len(times) < 5 and sum(times) < 0.3:
                    started = time.perf_counter()
                    if stopped():
                        return None
                    if baseline() is False:
                        break
                    times.append(time.perf_counter() - started)
            self._numpy_seconds[job.case_id] = min(times, default=None)
        return self._numpy_seconds.get(job.case_id)


def _checks_of(archive: Archive, setting: Setting, earlier: Record | None) -> list[Record]:
    """The checks of a setting, newest first, after one more if none of them speaks for today's kernel."""
    problem, checks = archive.problem, archive.checks(setting)
    # The check of a hand-written kernel is the user's, and may have been added or corrected since.
    user_checks = isinstance(problem, Handwritten) and bool(problem.expect is not None or problem.verify)
    if any(map(is_verdict, checks)) and not user_checks:
        return checks
    last = checks[0] if checks else earlier
    session = Session(problem, archive.device, Trying.of(None, last.rtol, last.atol) if last else DEFAULTS)
    with contextlib.suppress(
        Exception
    ):  # with no inputs of its own, or a failing `expect`, it stays unchecked
        job = session.job(setting)
        same_data = [found for found in checks if found.data == session.data(job)]
        if same_data or not any(map(is_decisive, checks)):
            if not any(found.key.inputs == job.key.inputs and is_remembered(found) for found in checks):
                session.measure(job.apart("checked"))
    return archive.checks(setting)


def _best_not_wrong(archive: Archive, candidates: Iterable[tuple[Setting, Record | None]]) -> Setting | None:
    """The first that is known to be right; else the first that is not known to be wrong."""
    doubtful: list[Setting] = []
    for setting, earlier in candidates:
        if len(doubtful) < _MOST_DOUBTFUL:
            checks = _checks_of(archive, setting, earlier)
        elif earlier and earlier.check == CHECK and earlier.status == "ok":
            checks = archive.checks(setting)
        else:
            continue
        if standing_fault(checks) or not archive.can_compile(setting):
            continue
        if any(found.status == "ok" for found in checks):
            return setting
        if "wrong" not in archive.old_faults(setting):
            doubtful.append(setting)
    return next(iter(doubtful), None)


def best_stored(problem: Problem, device: Device) -> Setting | None:
    """The best setting that is known to be right, and never a wrong one. None leaves it to the defaults."""
    archive = Archive(problem, device)
    if all(len(knob.values) == 1 for knob in archive.knobs.values()):
        return None
    if best := _best_not_wrong(archive, ((found.knobs, found) for found in archive.contenders())):
        return best
    default = settle(archive.knobs)
    if standing_fault(archive.checks(default)) or archive.old_faults(default):
        # The fault may have been that of a tolerance or an `expect` which is no longer asked for.
        with contextlib.suppress(Exception):
            session = Session(problem, device, DEFAULTS)
            session.recall_or_measure(session.job(default).apart("checked"))
    checks = archive.checks(default)
    fault = standing_fault(checks)
    suspect = "wrong" in archive.old_faults(default) and not any(found.status == "ok" for found in checks)
    if not fault and not suspect:
        return None
    nearby = (default | change for change in problem.nearby(default, device._target))
    if best := _best_not_wrong(archive, ((setting, None) for setting in nearby)):
        return best
    for found in archive.contenders():
        # Everything failed once, and this has passed since: what a corrected `expect` with new data leaves.
        failure = standing_fault(archive.checks(found.knobs))
        if failure and found.status == "ok" and found.made > failure.made:
            warnings.warn(
                f"{problem.name}({describe(found.knobs)}) passed its latest check, but like every setting "
                f"tried it failed an earlier one, on other inputs: {failure.error}",
                stacklevel=4,
            )
            return found.knobs
    if not fault:
        return None
    raise LabkitError(
        f"every setting of {problem.name} that was tried is known to be wrong. With {describe(default)}: "
        f"{fault.error} Correct the kernel or its check, or pass knobs= to build a setting all the same."
    )
