"""What the store holds about one problem on one device, and how much of it still applies."""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from labkit.backends.driver import Device
from labkit.errors import ignoring_refusals
from labkit.ir.program import Program
from labkit.measuring.store import Record, program_key, store
from labkit.measuring.verdicts import CHECK, is_decisive, is_fault
from labkit.problems.base import Problem
from labkit.problems.edited import Editable
from labkit.problems.expression import Expression, fingerprint
from labkit.problems.function_object import FunctionObject
from labkit.runtime.measurement import rank
from labkit.schedules import Schedule
from labkit.scheduling.knobs import Offer, Setting, settle

_MOST_ROWS = 500  # read at a time, however large the store


def standing_fault(checks: Sequence[Record]) -> Record | None:
    """The newest fault that no later check of the same data has cleared. `checks` are the newest first."""
    newest: dict[str, Record] = {}
    for found in filter(is_decisive, checks):
        newest.setdefault(found.data, found)
    return next(filter(is_fault, newest.values()), None)


class ProblemRecords:
    def __init__(self, problem: Problem, device: Device) -> None:
        self.problem = problem
        self.device = device
        self.target = device._target
        self.knobs = problem.knobs(self.target)

    @cached_property
    def identity(self) -> str:
        """Recipes for one algorithm are kept apart by their knobs, so that neither crowds the other out."""
        return " ".join([self.problem.identity(self.target), *sorted(self.knobs)])

    def recipe_key(self, setting: Setting, program: Program | None = None) -> str:
        """Covers what the user wrote and nothing that labkit makes of it, to tell an edit from an upgrade."""
        problem = self.problem
        parts: list[object] = [sorted(setting.items())]
        if isinstance(problem, Editable):
            program = program or problem.program(setting, self.target)
            source = re.sub(r"(?m)^#line .*\n", "", program.source)
            parts.append(program_key(replace(program, source=source, options=())))
        elif isinstance(problem, Expression) and callable(problem._given):
            parts.append(fingerprint(problem.algorithm(setting, self.target)))
            written = problem.written(setting)
            parts.append(str(written) if isinstance(written, Schedule) else "")
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def _program_key(self, setting: Setting) -> str | None:
        with ignoring_refusals():
            return program_key(self.problem.program(setting, self.target))
        return None

    def can_compile(self, setting: Setting) -> bool:
        return self._program_key(setting) is not None

    def is_own(self, record: Record, listed: bool = True) -> bool:
        """Whether it is of a setting on offer, with no edit since. The compiler may have changed.

        Unless it must be `listed`, a value that was typed in counts too.
        """
        setting = record.knobs
        same_knobs = setting.keys() == self.knobs.keys()
        if not same_knobs or (
            listed and any(setting[name] not in self.knobs[name].values for name in setting)
        ):
            return False
        if not record.key.recipe:  # the first check's rows have only a name and a program to go by
            return record.name == self.problem.name or record.key.program == self._program_key(setting)
        with ignoring_refusals():
            return record.key.recipe == self.recipe_key(setting)
        return False

    def is_current(self, record: Record, listed: bool = True) -> bool:
        """Whether its time and verdict are those of today's program and check."""
        if record.check != CHECK or not self.is_own(record, listed):
            return False
        return record.key.program == self._program_key(record.knobs)

    def checks_of_program(self, program: str) -> list[Record]:
        """What today's check has said of a program, on any inputs, the newest first."""
        return [x for x in store().of_program(program, self.device._model) if x.check == CHECK]

    def checks(self, setting: Setting) -> list[Record]:
        return self.checks_of_program(self._program_key(setting) or "")

    @cached_property
    def _failures(self) -> list[Record]:
        return [x for x in store().recent(self.identity, self.device._model, _MOST_ROWS) if is_fault(x)]

    def old_faults(self, setting: Setting) -> set[str]:
        """The statuses with which a setting failed an earlier check, or with an earlier compiler."""
        failures = (x for x in self._failures if x.knobs == setting)
        return {x.status for x in failures if self.is_own(x) and not self.is_current(x)}

    def _ranked(self, problem: str, inputs: str, winner: Record | None) -> Iterator[Record]:
        """A winner yields only to a time on the same inputs that can be compared with its own.

        That setting must have been checked since the study: otherwise the study has already passed it over.
        """
        rows = store().fastest(problem, self.device._model, inputs, _MOST_ROWS)
        # The first check's studies left no note of their winners.
        winner = winner or next((x for x in rows if not x.key.recipe and self.is_own(x)), None)
        if winner:
            same = (x for x in (winner, *rows) if x.knobs == winner.knobs and self.is_current(x))
            if bar := next(same, None):
                for found in itertools.takewhile(lambda x: rank(x) < rank(bar), rows):
                    checks = self.checks_of_program(found.key.program)
                    if any(x.made > winner.made for x in checks) and self.is_current(found):
                        yield found
            yield winner
        yield from filter(self.is_own, rows)

    def _carried_over(self) -> Iterator[Record]:
        """The best rows of the library's earlier recipes, with the knobs that today's still has."""
        if not isinstance(knobs := self.knobs, Offer):
            return
        model = self.device._model
        for problem in store().problems_from(self.problem.identity(self.target), model):
            names = problem.split()[1:]
            if problem == self.identity or not all(name in knobs or knobs.is_retired(name) for name in names):
                continue
            timed = (store().fastest(problem, model, on, _MOST_ROWS) for on in store().inputs(problem, model))
            for found in itertools.chain(store().winners(problem, model), *timed):
                made_by = found.key.recipe or found.name
                if made_by in (self.recipe_key(found.knobs), self.problem.name):
                    with ignoring_refusals():
                        kept = {name: value for name, value in found.knobs.items() if name in knobs}
                        setting = settle(knobs, kept)
                        yield replace(found, knobs=setting)

    def contenders(self) -> Iterator[Record]:
        """A timed row for each setting, the most promising first. Its time and verdict may be out of date.

        Times are ranked within one set of inputs: those tuned last, then those with the most settings timed.
        """
        winner = next(filter(self.is_own, store().winners(self.identity, self.device._model)), None)

        def others() -> Iterator[Record]:
            # Release 6aa8892 knew a function object by its translation, which only that compiler can make.
            by_name = isinstance(self.problem, FunctionObject)
            earlier = store().problems_called(self.problem.name, self.device._model) if by_name else []
            for problem in (self.identity, *earlier):
                for inputs in store().inputs(problem, self.device._model):
                    yield from self._ranked(problem, inputs, None)

        seen = set()
        first = self._ranked(self.identity, winner.key.inputs, winner) if winner else ()
        for found in itertools.chain(first, others(), self._carried_over()):
            if (setting := frozenset(found.knobs.items())) not in seen:
                seen.add(setting)
                yield found
