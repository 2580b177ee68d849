"""The form of an exercise whose answer is OpenCL C. It is traced first, and runs unguarded only if it is sound."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from labkit.arguments import shown
from labkit.backends.driver import Device
from labkit.backends.opencl.build_log import own_place
from labkit.checking.verifying import call_by_name
from labkit.course import faults
from labkit.course.answers import GPU, Written
from labkit.course.blind_spots import blind_spot
from labkit.course.conditions import Condition, first_unmet
from labkit.course.forms import EVERY_GROUP, Case, Form, extents, heading, not_right
from labkit.course.picture import picture
from labkit.course.touches import touches
from labkit.course.verdict import Shortfall, Verdict
from labkit.errors import LabkitError, counted
from labkit.ir.program import Launch
from labkit.problems.base import DEFAULT_CHECK
from labkit.problems.edited import Editable
from labkit.problems.handwritten import Handwritten
from labkit.problems.sources import marked_name
from labkit.runtime.devices import opencl_device
from labkit.runtime.worker import SHARED_WORKER
from labkit.scheduling.knobs import Setting, settle
from labkit.tracing.recording import trace_of
from labkit.tracing.trace import Trace


def _groups(launch: Launch) -> str:
    if not launch.local_size:
        raise LabkitError("races and budgets depend on the groups. Give lk.opencl local_size=.")
    size: Any = launch.global_size
    grid = [n // items for n, items in zip(size, launch.local_size, strict=True)]
    groups = f"{extents(grid)} groups" if math.prod(grid) > 1 else "1 group"
    return f"{groups} of {extents(launch.local_size)}"


def _with_writer(fault: Shortfall, trace: Trace, name: str, index: list[int]) -> Shortfall:
    """Adds the work-item that wrote a wrong element, if any did."""
    for number, launch in reversed(list(enumerate(trace.launches))):
        shapes = [x.shape for x in launch.arrays.values() if x.name == name and len(x.shape) == len(index)]
        if not shapes:
            continue
        element = name, int(np.ravel_multi_index(index, shapes[0], mode="clip"))
        fault, made = replace(fault, element=element, launch=number), touches(launch)
        arrays = [n for n, array in launch.arrays.items() if array.name == name]
        made = made[np.isin(made["array"], arrays) & (made["element"] == element[1])]
        for last in reversed(made):
            if (probe := launch.probes[last["probe"]]).kind != "read":
                said = f"{fault.message} Work-item {launch.who(last['item'])} writes that one."
                return replace(fault, message=said, lines=(probe.line,), items=(int(last["item"]),))
    return fault


def _wrong_result(problem: Editable, setting: Setting, device: Device, trace: Trace) -> Shortfall | None:
    case = problem.case(setting, device._target, DEFAULT_CHECK)
    result = SHARED_WORKER.measure(device, case, problem.program(setting, device._target), repeats=1)
    if (fault := not_right(result)) and result.mismatch:
        return _with_writer(fault, trace, result.mismatch["name"], result.mismatch["index"])
    return fault


def _quoted(fault: Shortfall, source: str) -> str:
    """Its message, and its lines under the numbers that they have in the learner's text."""
    lines = source.split("\n")
    own = (f"line {(own_place(source, n) or ('', n))[1]}: {lines[n - 1].strip()}" for n in fault.lines)
    return "\n".join([fault.message, *own])


def _not_yet(answer: Written, fault: Shortfall, first: str = "") -> Verdict:
    said = first + heading(answer.case) + _quoted(fault, answer.trace.source)
    return Verdict(False, said, picture(answer.trace, fault, heading(answer.case)))


def _solved(answers: Sequence[Written]) -> Verdict:
    reads, writes = max(each.reads for each in answers), max(each.writes for each in answers)
    said = (
        f"It is right in {counted(len(answers), 'case')}, with no race. A work-item reads at most "
        f"{counted(reads, 'element')} of global memory, and writes at most {writes:,}."
    )
    return Verdict(True, said, picture(answers[0].trace, Shortfall(""), heading(answers[0].case)))


class Source(Form):
    """A case has the arguments of `make`, which gives its launch and its check, and is called anew each time."""

    def __init__(self, make: Callable[..., Any], cases: Sequence[Case]) -> None:
        self._make = make
        self.cases = cases
        problems = [self._problem(case) for case in cases]
        self.start = problems[0].text
        programs = (problem.program(settle(problem.knobs(GPU)), GPU) for problem in problems)
        self.given = "\n".join(
            f"{heading(case)}{', then '.join(map(_groups, program.launches))}."
            for case, program in zip(cases, programs, strict=True)
        )

    def _problem(self, case: Case) -> Handwritten:
        problem = call_by_name(self._make, case, "start")
        if not isinstance(problem, Handwritten):
            raise LabkitError(f"the function for start gave {shown(problem)}. Have it give lk.opencl(...).")
        if problem.expect is None and problem.verify is None:
            raise LabkitError("nothing says which results are right. Give lk.opencl expect= or verify=.")
        return problem

    def judge(self, answer: Any, conditions: Sequence[Condition]) -> Verdict:
        if not isinstance(answer, str):
            return Verdict(False, "Pass OpenCL C as a string, like this exercise's `start`.")
        device = opencl_device()
        right: list[Written] = []
        for case in self.cases:
            problem = self._problem(case).with_text(answer)
            setting = settle(problem.knobs(GPU))
            program = problem.program(setting, device._target)
            if fault := blind_spot(program.source, program.options):
                return Verdict(False, _quoted(fault, program.source))
            values = problem.values(setting, device._target, DEFAULT_CHECK)
            try:
                trace = trace_of(program, values, device, EVERY_GROUP)
            except LabkitError as error:
                place = rf"{re.escape(marked_name(problem.filename))}:(\d+)(?::\d+)?(?: <Spelling=[^>]*>)?"
                said = re.sub(place, r"line \1", str(error))
                if takes := re.match(r"(.*), but (args= has|nothing is given)", said):  # a teacher's to mend
                    return Verdict(False, f"{takes[1]}. Keep the parameters that it has in the start.")
                return Verdict(False, said if "does not compile" in said else heading(case) + said)
            written = Written(answer, case, trace)
            if fault := next(faults.faults(trace), None) or _wrong_result(problem, setting, device, trace):
                return _not_yet(written, fault)
            right.append(written)
        for written in right:
            if fault := first_unmet(conditions, written):
                return _not_yet(written, fault, "The results are right. ")
        return _solved(right)
