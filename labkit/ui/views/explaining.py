"""What the views ask about a kernel. The IR answers for a generated one, and a trace for hand-written source."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from labkit.analysis import tiles, traced_accesses
from labkit.analysis.accesses import Access, summary
from labkit.analysis.finding import Finding
from labkit.analysis.traffic import Traffic, executed
from labkit.compiler import Compiled
from labkit.ir.target import Target
from labkit.problems.advising import advise
from labkit.problems.base import CheckOptions
from labkit.problems.edited import Editable
from labkit.problems.traced import Traced
from labkit.runtime.devices import opencl_device
from labkit.runtime.stopping import STOP
from labkit.tracing.recording import Wanted
from labkit.ui.snapshot import Subject

_TILE_RECORDS = 1 << 20


class FromIR:
    coverage = ""

    def __init__(self, subject: Subject, inputs: CheckOptions, target: Target) -> None:
        self._subject, self._inputs, self.target = subject, inputs, target

    @cached_property
    def _sizes(self) -> Mapping[str, Any] | None:
        """The arguments that the kernel is timed with, if its sizes or its indices may depend on them."""
        problem, setting, own = self._subject.problem, self._subject.setting, self._subject.target
        program = problem.program(setting, own)
        if program.scalars or self._inputs.inputs or any(array.role == "status" for array in program.arrays):
            return problem.values(setting, own, self._inputs)
        return None

    @cached_property
    def _compiled(self) -> Compiled:
        return self._subject.problem.retargeted(self._subject.setting, self._subject.target, self.target)

    def findings(self, feedback: Mapping[str, Mapping[str, int]]) -> list[Finding]:
        asked = self._subject.problem, self._subject.setting, self._subject.target, self.target
        return advise(*asked, self._sizes, feedback, STOP.get()).findings

    def accesses(self) -> list[Access]:
        return summary(self._compiled, self._sizes)

    def traffic(self) -> Traffic:
        return executed(self._compiled, self._sizes)

    def kernels(self) -> list[str]:
        return tiles.kernels(self._compiled)

    def group_counts(self, kernel: int) -> list[tuple[str, int]]:
        return tiles.group_counts(self._compiled, kernel, self._sizes)

    def footprints(self, kernel: int, group: Sequence[int]) -> list[tiles.Footprint]:
        return tiles.footprints(self._compiled, kernel, group, self._sizes)


@lru_cache(maxsize=4)
def _traced(subject: Subject, inputs: CheckOptions) -> Traced:
    return Traced(
        subject.problem, subject.setting, opencl_device(subject.device if subject.runs else None), inputs
    )


class FromTrace:
    def __init__(self, subject: Subject, inputs: CheckOptions, target: Target) -> None:
        self._traced, self.target = _traced(replace(subject, cold=False), inputs), target

    @property
    def coverage(self) -> str:
        return self._traced.trace.coverage()

    def findings(self, feedback: Mapping[str, Mapping[str, int]]) -> list[Finding]:
        """The trace has the driver's report itself."""
        return self._traced.explanation(self.target).findings

    def accesses(self) -> list[Access]:
        return self._traced.explanation(self.target).accesses

    def traffic(self) -> Traffic:
        return self._traced.traffic()

    def kernels(self) -> list[str]:
        names = [name for name, _ in self._traced.trace.launched]
        return names if len(set(names)) == len(names) else [f"{n}. {name}" for n, name in enumerate(names, 1)]

    def group_counts(self, kernel: int) -> list[tuple[str, int]]:
        grid = self._traced.trace.launched[kernel][1]
        return [(f"get_group_id({d})", count) for d, count in enumerate(grid)]

    def footprints(self, kernel: int, group: Sequence[int]) -> list[tiles.Footprint]:
        launches = self._traced.recorded(Wanted(_TILE_RECORDS, only=(kernel, tuple(group)))).launches
        return [found for launch in launches for found in traced_accesses.footprints(launch)]


def explaining(subject: Subject, inputs: CheckOptions, target: Target) -> FromIR | FromTrace:
    return (FromTrace if isinstance(subject.problem, Editable) else FromIR)(subject, inputs, target)
