"""An exercise: its task, its hints, and the verdict on an answer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from labkit.analysis.accesses import summary
from labkit.api import build
from labkit.arguments import checked
from labkit.backends.opencl.target import NAMED
from labkit.compiler import compile_schedule
from labkit.course.goals import Answer, Goal
from labkit.errors import LabkitError
from labkit.frontend.expressions.tensors import Tensor
from labkit.problems.expression import fingerprint
from labkit.schedules import Schedule, schedule

_GPU = NAMED["nvidia"]
# By task, and not on the exercise, which a cell makes anew each time that it is run.
_HINTS_SHOWN = Counter[str]()


@dataclass(frozen=True)
class Verdict:
    passed: bool
    message: str

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"{'Solved.' if self.passed else 'Not yet.'} {self.message}"


class Exercise:
    """`start` is the schedule to add steps to. `check` takes yours."""

    def __init__(
        self,
        task: str,
        output: Tensor,
        goals: Sequence[Goal],
        hints: Sequence[str],
        solve: Callable[[Schedule], Schedule],
    ) -> None:
        self.start = schedule(output)
        self._task = task
        self._output = output
        self._goals = goals
        self._hints = hints
        self._solve = solve

    def __repr__(self) -> str:
        goals = [f"- {goal.text}" for goal in self._goals]
        return "\n".join([self._task, *goals, "", repr(self._output)])

    @checked
    def check(self, answer: Any) -> Verdict:
        wanted = fingerprint(schedule(self._output).plan.algorithm)
        if not isinstance(answer, Schedule) or fingerprint(answer.plan.algorithm) != wanted:
            return Verdict(False, "Pass a schedule made from this exercise's `start`.")
        try:
            compiled = compile_schedule(answer, _GPU)
            judged = Answer(compiled, summary(compiled))
            if fault := next((fault for goal in self._goals for fault in goal.faults(judged)), None):
                return Verdict(False, fault)
            result = build(answer).measure(repeats=1)
        except LabkitError as error:
            return Verdict(False, str(error))
        if result.status != "ok":
            return Verdict(False, result.error or "The result could not be checked.")
        return Verdict(True, "The result is right, and the analysis for an NVIDIA GPU agrees.")

    @checked
    def hint(self) -> None:
        """Prints one more hint each time."""
        _HINTS_SHOWN[self._task] += 1
        for n, hint in enumerate(self._hints[: _HINTS_SHOWN[self._task]], 1):
            print(f"Hint {n} of {len(self._hints)}: {hint}")

    @checked
    def solution(self) -> Schedule:
        """One answer. It prints as Python."""
        return self._solve(schedule(self._output))
