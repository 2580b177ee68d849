"""`Exercise`: a task, its conditions and its hints, and the verdict on an answer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from html import escape
from typing import Annotated, Any

import numpy as np

from labkit.arguments import CallError, Function, Name, Takes, checked, checked_as
from labkit.course.conditions import conditions_in
from labkit.course.forms import Body, Case, Form, Steps
from labkit.course.source_form import Source
from labkit.course.verdict import Verdict, as_html
from labkit.errors import LabkitError
from labkit.frontend.expressions.tensors import Tensor
from labkit.problems.base import Problem
from labkit.schedules import Schedule, schedule

# By statement, and not on the exercise, which a cell makes anew each time that it is run.
_HINTS_SHOWN = Counter[str]()

Sentence = Annotated[str, Takes("a string that is not blank", str.strip)]
_Array = Annotated[np.ndarray, Takes("an array of numbers", lambda x: x.ndim and x.dtype.kind in "biuf")]
_Arrays = Annotated[Mapping[Name, _Array], Takes("a dict of arrays", len)]
Start = Annotated[
    Tensor | Schedule | _Arrays | Problem | Function,
    Takes("a tensor or a schedule, a dict of numpy arrays, or lk.opencl(...) or a function that gives it"),
]
Conditions = Annotated[Mapping[Sentence, Any] | None, Takes("a dict, as in {'reads': 2, 'coalesced': True}")]
Cases = Annotated[
    Sequence[Mapping[Name, Any]] | None,
    Takes("a list of dicts, as in [{'n': 8}, {'n': 21}]", lambda cases: cases != ()),
]


def _form(start: Start, expect: Function | None, cases: Sequence[Case]) -> Form:
    if isinstance(start, Mapping):
        if expect is None:
            raise LabkitError("an exercise on arrays needs expect=, as in expect=lambda x: {'y': 2 * x}.")
        return Body(start, expect, cases)
    if expect is not None:
        raise LabkitError(
            "expect= is for a start that is a dict of arrays. Leave it out: a schedule is checked against its "
            "expression, and lk.opencl takes its own."
        )
    if isinstance(start, Tensor | Schedule):
        return Steps(schedule(start) if isinstance(start, Tensor) else start, repr(start), cases)
    if isinstance(start, Problem) and any(cases):
        raise LabkitError("lk.opencl(...) is one case. With cases=, pass a function of a case that gives it.")
    return Source((lambda: start) if isinstance(start, Problem) else start, cases)


class Exercise:
    """A task for a schedule, a function object or OpenCL C. docs/exercises.md describes each argument."""

    @checked_as("Exercise")
    def __init__(
        self,
        statement: Sentence,
        start: Start,
        conditions: Conditions = None,
        hints: Sequence[Sentence] = (),
        *,
        cases: Cases = None,
        expect: Function | None = None,
        solution: str | Schedule | None = None,
    ) -> None:
        self._statement = statement
        self._conditions = conditions_in(conditions or {})
        self._hints = hints
        self._solution = solution
        self._form = _form(start, expect, cases or [{}])
        self.start = self._form.start
        self.inputs = dict(self._form.cases[0]) if isinstance(self._form, Steps) else {}

    def __repr__(self) -> str:
        conditions = [f"- {condition.text}" for condition in self._conditions]
        return "\n".join([self._statement, *conditions, "", self._form.given])

    def _repr_html_(self) -> str:
        conditions = "".join(f"<li>{escape(condition.text)}</li>" for condition in self._conditions)
        return as_html(
            f'<div style="white-space:pre-wrap">{escape(self._statement)}</div>'
            f'<ul style="margin:6px 0">{conditions}</ul><pre style="margin:0">{escape(self._form.given)}</pre>'
        )

    @checked
    def check(self, answer: Any) -> Verdict:
        """A verdict that is true if the answer is right and meets every condition; else it names a shortfall."""
        try:
            return self._form.judge(answer, self._conditions)
        except CallError:  # the exercise is at fault, and not the answer
            raise
        except LabkitError as error:
            return Verdict(False, str(error))

    @checked
    def hint(self) -> None:
        """Prints one more hint each time."""
        _HINTS_SHOWN[self._statement] += 1
        for n, hint in enumerate(self._hints[: _HINTS_SHOWN[self._statement]], 1):
            print(f"Hint {n} of {len(self._hints)}: {hint}")
        if not self._hints:
            print("This exercise has no hints.")

    @checked
    def solution(self) -> Any:
        """One answer: a schedule, which prints as Python, or text."""
        if self._solution is None:
            raise LabkitError("this exercise was set without solution=. Try hint().")
        return self._solution
