"""The three forms that an answer can have: a schedule, a function object, and OpenCL C."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Number
from typing import Any

import numpy as np

from labkit.api import build, problem_of
from labkit.arguments import shown
from labkit.backends.opencl.build_log import own_place
from labkit.checking.expectation import case_for
from labkit.checking.sanitizer import portable
from labkit.checking.verifying import call_by_name
from labkit.compiler import Compiled, compile_schedule
from labkit.course import faults
from labkit.course.answers import GPU, Generated, Written
from labkit.course.blind_spots import blind_spot
from labkit.course.conditions import Condition, first_unmet
from labkit.course.picture import picture
from labkit.course.touches import touches
from labkit.course.verdict import Shortfall, Verdict
from labkit.errors import LabkitError, choices, counted
from labkit.kernel import Kernel
from labkit.problems.base import DEFAULT_CHECK, CheckOptions
from labkit.problems.edited import Editable
from labkit.problems.expression import fingerprint
from labkit.problems.function_object import FunctionObject
from labkit.problems.handwritten import Handwritten
from labkit.runtime.cases import Expected
from labkit.runtime.comparison import describe, mismatch
from labkit.runtime.devices import opencl_device
from labkit.runtime.measurement import Measurement
from labkit.runtime.worker import SHARED_WORKER
from labkit.schedules import Schedule
from labkit.scheduling.knobs import Setting, settle
from labkit.tracing.recording import Wanted, trace_of
from labkit.tracing.trace import Trace

Case = Mapping[str, Any]
_EVERY_GROUP = Wanted(every=True)
_RIGHT = Verdict(True, "The result is right, and the analysis for an NVIDIA GPU agrees.")


def _label(case: Case) -> str:
    return ", ".join(f"{name} = {value}" for name, value in case.items() if isinstance(value, Number | str))


def _heading(case: Case) -> str:
    return f"With {_label(case)}: " if _label(case) else ""


def _shape(shape: Sequence[int]) -> str:
    return " x ".join(f"{n:,}" for n in shape)


def _wrong(result: Measurement) -> Shortfall | None:
    return None if result.status == "ok" else Shortfall(result.error or "The result could not be checked.")


def _trace(compiled: Compiled, values: Mapping[str, Any]) -> Trace:
    return trace_of(compiled.program, values, opencl_device(), _EVERY_GROUP)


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
            if fault := fault or _wrong(build(answer).measure(inputs=case, repeats=1)):
                return Verdict(False, _heading(case) + fault.message)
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
        held = (f"{name} has {_shape(x.shape)} elements of {x.dtype}" for name, x in arrays.items())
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
        if fault := _wrong(kernel.measure(repeats=1)):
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


class Source(Form):
    """OpenCL C. A case has the arguments of `make`, which gives its launch and its check, and is called anew."""

    def __init__(self, make: Callable[..., Any], cases: Sequence[Case]) -> None:
        self._make = make
        self.cases = cases
        problems = [self._problem(case) for case in cases]
        self.start = problems[0].text
        self.given = "\n".join(map(self._launches, cases, problems))

    def _problem(self, case: Case) -> Handwritten:
        problem = call_by_name(self._make, case, "start")
        if not isinstance(problem, Handwritten):
            raise LabkitError(f"the function for start gave {shown(problem)}. Have it give lk.opencl(...).")
        if problem.expect is None and problem.verify is None:
            raise LabkitError("nothing says which results are right. Give lk.opencl expect= or verify=.")
        return problem

    @staticmethod
    def _launches(case: Case, problem: Handwritten) -> str:
        said = []
        for launch in problem.program(settle(problem.knobs(GPU)), GPU).launches:
            size: Any = launch.global_size
            if not launch.local_size:
                raise LabkitError("races and budgets depend on the groups. Give lk.opencl local_size=.")
            grid = [n // items for n, items in zip(size, launch.local_size, strict=True)]
            said.append(f"{_shape(grid)} group{'s' * (math.prod(grid) > 1)} of {_shape(launch.local_size)}")
        return f"{_heading(case)}{', then '.join(said)}."

    @staticmethod
    def _wrong_result(problem: Editable, setting: Setting, trace: Trace) -> Shortfall | None:
        """With whoever wrote the first wrong element."""
        device = opencl_device()
        case, program = (
            problem.case(setting, device._target, DEFAULT_CHECK),
            problem.program(setting, device._target),
        )
        result = SHARED_WORKER.measure(device, case, program, repeats=1)
        if not (fault := _wrong(result)) or not result.mismatch:
            return fault
        for number, launch in reversed(list(enumerate(trace.launches))):
            element = faults.flat_index(launch, result.mismatch["name"], result.mismatch["index"])
            made = touches(launch)
            arrays = [n for n, array in launch.arrays.items() if element and array.name == element[0]]
            there = np.isin(made["array"], arrays) & (made["element"] == (element[1] if element else -1))
            for last in made[there & launch.field("kind", made["probe"], ("write", "update"))][-1:]:
                said = f"{fault.message} Work-item {launch.who(last['item'])} writes that one."
                return Shortfall(
                    said, (launch.probes[last["probe"]].line,), (int(last["item"]),), element, number
                )
        return Shortfall(fault.message, element=element if trace.launches else None)

    def _soundness(self, text: str, case: Case) -> tuple[str, Trace | None, Shortfall | None]:
        """The source that is built, its trace, and what is wrong with it. Only a sound one runs unguarded."""
        problem, device = self._problem(case).with_text(text), opencl_device()
        setting = settle(problem.knobs(GPU))
        program = problem.program(setting, device._target)
        if fault := blind_spot(program.source, program.options):
            return program.source, None, fault
        try:
            trace = trace_of(
                program, problem.values(setting, device._target, DEFAULT_CHECK), device, _EVERY_GROUP
            )
        except LabkitError as error:
            said = re.sub(rf"{re.escape(problem.filename)}:(\d+)(?::\d+)?", r"line \1", str(error))
            return program.source, None, Shortfall(said)
        fault = next(faults.faults(trace), None) or self._wrong_result(problem, setting, trace)
        return program.source, trace, fault

    @staticmethod
    def _not_yet(message: str, source: str, trace: Trace | None, fault: Shortfall, case: Case) -> Verdict:
        lines = source.split("\n")
        quoted = (f"line {(own_place(source, n) or ('', n))[1]}: {lines[n - 1].strip()}" for n in fault.lines)
        drawn = picture(trace, fault, _heading(case)) if trace else ""
        return Verdict(False, "\n".join([message, *quoted]), drawn)

    def judge(self, answer: Any, conditions: Sequence[Condition]) -> Verdict:
        if not isinstance(answer, str):
            return Verdict(False, "Pass OpenCL C as a string, like this exercise's `start`.")
        sound = []
        for case in self.cases:
            source, trace, fault = self._soundness(answer, case)
            if fault:
                return self._not_yet(_heading(case) + fault.message, source, trace, fault, case)
            assert trace
            sound.append(Written(answer, case, trace))
        for each in sound:
            if fault := first_unmet(conditions, each):
                said = f"The results are right. {_heading(each.case)}{fault.message}"
                return self._not_yet(said, each.trace.source, each.trace, fault, each.case)
        reads, writes = max(each.reads for each in sound), max(each.writes for each in sound)
        said = (
            f"It is right in {counted(len(sound), 'case')}, with no race. A work-item reads at most "
            f"{counted(reads, 'element')} of global memory, and writes at most {writes:,}."
        )
        return Verdict(True, said, picture(sound[0].trace, Shortfall(""), _heading(sound[0].case)))
