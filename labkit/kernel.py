"""`Kernel`: one setting of a problem, on one device."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from labkit.codegen.program import Program
from labkit.errors import LabkitError, ScheduleError
from labkit.problems.base import Problem, Trying
from labkit.problems.edited import Editable, Edited
from labkit.runtime.binding import NeedsWideIndices
from labkit.runtime.devices import Device
from labkit.runtime.direct import queue_of, runner_for
from labkit.runtime.measurement import Measurement
from labkit.runtime.worker import TIMEOUT
from labkit.scheduling.knobs import Setting, describe
from labkit.scheduling.schedule import Schedule
from labkit.tuning.export import export
from labkit.tuning.session import Session
from labkit.tuning.tuner import Budget


class Kernel:
    """Call it with arrays, in order of declaration or by name. An output may be passed by name too."""

    def __init__(self, problem: Problem, setting: Setting, device: Device) -> None:
        self._problem, self._setting, self.device = problem, setting, device
        try:
            self._program = problem.program(setting, device._target)
        except ScheduleError as error:
            raise problem.with_suggestion(error, setting, device._target) from None
        self._revision = problem.revision
        self._arguments = problem.binder(setting, device._target)

    @property
    def source(self) -> str:
        return self._program.source

    @property
    def knobs(self) -> dict[str, Any]:
        return dict(self._setting)

    @property
    def schedule(self) -> Schedule | None:
        """With the default mapping's steps added. None unless the kernel comes from a tensor expression."""
        return (
            None
            if isinstance(self._problem, Editable)
            else self._problem.compiled(self._setting, self.device._target).schedule
        )

    def __repr__(self) -> str:
        return f"<kernel {self._problem.name}({describe(self._setting)}) on {self.device.name}>"

    def _run(self, program: Program, values: dict[str, Any]) -> Any:
        return self._problem.result(runner_for(program, self.device, queue_of(values))(values))

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        values = self._arguments(args, named)
        if self._problem.revision is not self._revision:
            self._program = self._problem.program(self._setting, self.device._target)
            self._revision = self._problem.revision
        try:
            return self._run(self._program, values)
        except NeedsWideIndices:
            return self._run(self._problem.program(self._setting, self.device._target, wide=True), values)

    def measure(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        rtol: float | None = None,
        atol: float | None = None,
        timeout: float = TIMEOUT,
        repeats: int | None = None,
        cold: bool = False,
    ) -> Measurement:
        """Checks and times the kernel in a worker process. `cold` empties the caches before each run."""
        Budget(timeout=timeout, repeats=repeats)
        session = Session(self._problem.afresh(), self.device, Trying.of(inputs, rtol, atol))
        return session.measure(session.job(self._setting), timeout, cold, repeats=repeats)

    def edit(self, source: str) -> Kernel:
        """A hand-written kernel with this source, which keeps the launch, the arguments and the check."""
        if not isinstance(source, str):
            raise LabkitError("edit takes the new source as text. Start from kernel.source.")
        if isinstance(self._problem, Editable):
            return Kernel(self._problem.with_text(source), self._setting, self.device)
        return Kernel(
            Edited(self._problem, self._setting, self.device._target).with_text(source), {}, self.device
        )

    def export(
        self,
        folder: str | Path,
        inputs: Mapping[str, Any] | None = None,
        *,
        rtol: float | None = None,
        atol: float | None = None,
    ) -> Path:
        """Writes the source, its launch, test data, and a script that runs and checks it without labkit."""
        job = Session(self._problem.afresh(), self.device, Trying.of(inputs, rtol, atol)).job(self._setting)
        return export(Path(folder), job, self.device, self.schedule)
