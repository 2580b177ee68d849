"""`Form`: what an answer is written in. Here are the two that labkit compiles: a schedule and a function object."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Number
from typing import Any

import numpy as np

from labkit.api import build, problem_of
from labkit.arguments import shown
from labkit.checking.expectation import case_for
from labkit.checking.sanitizer import portable
from labkit.compiler import Compiled, compile_schedule
from labkit.course.answers import GPU, Generated
from labkit.course.conditions import Condition, first_unmet
from labkit.course.verdict import Shortfall, Verdict
from labkit.errors import LabkitError, choices
from labkit.kernel import Kernel
from labkit.problems.base import CheckOptions
from labkit.problems.expression import fingerprint
from labkit.problems.function_object import FunctionObject
from labkit.runtime.cases import Expected
from labkit.runtime.comparison import describe, mismatch
from labkit.runtime.devices import opencl_device
from labkit.runtime.measurement import Measurement
from labkit.schedules import Schedule
from labkit.tracing.recording import Wanted, trace_of
from labkit.tracing.trace import Trace

Case = Mapping[str, Any]
EVERY_GROUP = Wanted(every=True)
_RIGHT = Verdict(True, "The result is right, and the analysis for an NVIDIA GPU agrees.")


def _label(case: Case) -> str:
    return ", ".join(f"{name} = {value}" for name, value in case.items() if isinstance(value, Number | str))


def heading(case: Case) -> str:
    return f"With {_label(case)}: " if _label(case) else ""


def extents(shape: Sequence[int]) -> str:
    return " x ".join(f"{n:,}" for n in shape)


def not_right(result: Measurement) -> Shortfall | None:
    return None if result.status == "ok" else Shortfall(result.error or "The result could not be checked.")


def _trace(compiled: Compiled, values: Mapping[str, Any]) -> Trace:
    return trace_of(compiled.program, values, opencl_device(), EVERY_GROUP)


class Form(ABC):
    """`given` describes what the learner has to work with."""

    start: Any
    given: str
    cases: Sequence[Case]

    @abstractmethod
    def judge(self, answer: Any, conditions: Sequence[Condition]) -> Verdict:
        """A refusal of the answer may be raised."""


class Steps(Form):
    """A schedule. A case has the `inputs=` of a measurement."""

    def __init__(self, start: Schedule, given: str, cases: Sequence[Case]) -> None:
        self.start = start
        self.given = "\n".join([given, *(f"It is judged with {x}." for x in map(_label, cases) if x)])
        self.cases = cases

    def judge(self, answer: Any, conditions: Sequence[Condition]) -> Verdict:
        wanted = fingerprint(self.start.plan.algorithm)
        if not isinstance(answer, Schedule) or fingerprint(answer.plan.algorithm) != wanted:
            return Verdict(False, "Pass a schedule made from this exercise's `start`.")
        compiled = compile_schedule(answer, GPU)
        for case in self.cases:

            def record(case: Case = case) -> Trace:
                values = problem_of(answer).values({}, portable(GPU), CheckOptions.of(case, None, None))
                return _trace(compile_schedule(answer, portable(GPU)), values)

            fault = first_unmet(conditions, Generated(compiled, case, case, record))
            if fault := fault or not_right(build(answer).measure(inputs=case, repeats=1)):
                return Verdict(False, heading(case) + fault.message)
        return _RIGHT


class Body(Form):
    """The kernel of a `parallel_for` over some arrays. A case has other contents for them."""

    def __init__(self, arrays: Mapping[str, Any], expect: Callable[..., Any], cases: Sequence[Case]) -> None:
        for name, contents in (pair for case in cases for pair in case.items()):
            if name not in arrays:
                raise LabkitError(f"a case names {shown(name)}, which start lacks. {choices(name, arrays)}")
            if not isinstance(contents, np.ndarray) or contents.shape != arrays[name].shape:
                raise LabkitError(
                    f"a case gives {name} {shown(contents)}. A function object keeps its arrays, so give it one "
                    f"of shape {arrays[name].shape}."
                )
        self._arrays = {name: array.copy() for name, array in arrays.items()}
        self.start = tuple(self._arrays.values())
        self.cases = [
            {name: case.get(name, x).astype(x.dtype) for name, x in arrays.items()} for case in cases
        ]
        checks = (case_for(dict(case), {}, expect, (), None, None, None).check for case in self.cases)
        self._expected = [check.sets[0].expected for check in checks]
        if not all(self._expected):
            raise LabkitError("expect gives no array. Have it give a dict, as in {'y': 2 * x}.")
        held = (f"{name} has {extents(x.shape)} elements of {x.dtype}" for name, x in arrays.items())
        self.given = f"{', and '.join(held)}."

    @contextmanager
    def _holding(self, case: Case) -> Iterator[None]:
        before = {name: array.copy() for name, array in self._arrays.items()}
        try:
            for name, array in self._arrays.items():
                array[...] = case[name]
            yield
        finally:
            for name, array in self._arrays.items():
                array[...] = before[name]

    def _wrong_result(self, kernel: Kernel, expected: Mapping[str, Expected]) -> Shortfall | None:
        """The check finds races, and keeps a crash in the worker. Only `expect` can say what was asked for."""
        if fault := not_right(kernel.measure(repeats=1)):
            return fault
        kernel()
        found = (mismatch(name, self._arrays[name], wanted) for name, wanted in expected.items())
        return next((Shortfall(describe(each)) for each in found if each), None)

    def judge(self, answer: Any, conditions: Sequence[Condition]) -> Verdict:
        if not isinstance(answer, Kernel) or not isinstance(answer._problem, FunctionObject):
            return Verdict(False, "Pass the kernel that lk.parallel_for gives.")
        problem, own, knobs = answer._problem, answer.device._target, answer.knobs

        def record() -> Trace:
            return _trace(problem.retargeted(knobs, own, portable(GPU)), problem.arguments(own))

        for case, expected in zip(self.cases, self._expected, strict=True):
            with self._holding(case):
                judged = Generated(problem.retargeted(knobs, own, GPU), case, problem.arguments(own), record)
                if fault := first_unmet(conditions, judged) or self._wrong_result(answer, expected):
                    return Verdict(False, fault.message)
        return _RIGHT
