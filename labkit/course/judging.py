"""An exercise: its task, its hints, and the verdict on an answer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from labkit.analysis.accesses import summary
from labkit.api import build
from labkit.arguments import checked
from labkit.backends.opencl.target import NAMED
from labkit.compiler import Compiled, compile_schedule
from labkit.course.goals import Answer, Goal
from labkit.errors import LabkitError
from labkit.frontend.expressions.tensors import Tensor
from labkit.kernel import Kernel
from labkit.problems.expression import fingerprint
from labkit.problems.function_object import FunctionObject
from labkit.runtime.cases import Expected
from labkit.runtime.comparison import describe, mismatch
from labkit.runtime.measurement import Measurement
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


class _Task:
    def __init__(self, task: str, given: str, goals: Sequence[Goal], hints: Sequence[str]) -> None:
        self._task = task
        self._given = given
        self._goals = goals
        self._hints = hints

    def __repr__(self) -> str:
        goals = [f"- {goal.text}" for goal in self._goals]
        return "\n".join([self._task, *goals, "", self._given])

    def _verdict(
        self, compiled: Compiled, sizes: Mapping[str, Any], measure: Callable[[], Measurement]
    ) -> Verdict:
        judged = Answer(compiled, summary(compiled, sizes or None), sizes)
        if fault := next((fault for goal in self._goals for fault in goal.faults(judged)), None):
            return Verdict(False, fault)
        if (result := measure()).status != "ok":
            return Verdict(False, result.error or "The result could not be checked.")
        return Verdict(True, "The result is right, and the analysis for an NVIDIA GPU agrees.")

    @checked
    def hint(self) -> None:
        """Prints one more hint each time."""
        _HINTS_SHOWN[self._task] += 1
        for n, hint in enumerate(self._hints[: _HINTS_SHOWN[self._task]], 1):
            print(f"Hint {n} of {len(self._hints)}: {hint}")


class Exercise(_Task):
    """`start` is the schedule to add steps to. `check` takes yours. `inputs` has any arrays that it is judged on."""

    def __init__(
        self,
        task: str,
        output: Tensor,
        goals: Sequence[Goal],
        hints: Sequence[str],
        solve: Callable[[Schedule], Schedule],
        inputs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(task, repr(output), goals, hints)
        self.start = schedule(output)
        self.inputs = dict(inputs or {})
        self._output = output
        self._solve = solve

    @checked
    def check(self, answer: Any) -> Verdict:
        wanted = fingerprint(schedule(self._output).plan.algorithm)
        if not isinstance(answer, Schedule) or fingerprint(answer.plan.algorithm) != wanted:
            return Verdict(False, "Pass a schedule made from this exercise's `start`.")
        try:
            compiled = compile_schedule(answer, _GPU)
            return self._verdict(
                compiled, self.inputs, lambda: build(answer).measure(inputs=self.inputs, repeats=1)
            )
        except LabkitError as error:
            return Verdict(False, str(error))

    @checked
    def solution(self) -> Schedule:
        """One answer. It prints as Python."""
        return self._solve(schedule(self._output))


class BodyExercise(_Task):
    """`start` is an input array and an output array. `check` takes the kernel of a `parallel_for` over them."""

    def __init__(
        self,
        task: str,
        size: int,
        compute: Callable[[Any], Any],
        goals: Sequence[Goal],
        hints: Sequence[str],
        solution: str,
    ) -> None:
        self._random = np.random.default_rng(0)
        x = self._random.integers(100, size=size, dtype=np.int32)
        self.start = x, np.zeros_like(compute(x))
        super().__init__(
            task, f"x has {size:,} elements and y has {self.start[1].size:,}, of int32.", goals, hints
        )
        self._compute = compute
        self._solution = solution

    def _measured(self, kernel: Kernel) -> Measurement:
        """The check finds races. Only numpy can say whether the body does what was asked."""
        x, y = self.start
        if (result := kernel.measure(repeats=1)).status != "ok":
            return result
        x[:], y[:] = self._random.integers(100, size=x.size), -1
        expected = Expected(self._compute(x))
        kernel()
        found = mismatch("y", y, expected)
        return Measurement("wrong", error=describe(found)) if found else result

    @checked
    def check(self, answer: Any) -> Verdict:
        if not isinstance(answer, Kernel) or not isinstance(problem := answer._problem, FunctionObject):
            return Verdict(False, "Pass the kernel that lk.parallel_for gives.")
        try:
            own = answer.device._target
            compiled = problem.retargeted(answer.knobs, own, _GPU)
            return self._verdict(compiled, problem.arguments(own), lambda: self._measured(answer))
        except LabkitError as error:
            return Verdict(False, str(error))

    @checked
    def solution(self) -> str:
        """One answer, as Python."""
        return self._solution
