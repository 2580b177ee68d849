"""Gives each finding a knob value or steps to try: only such as were applied, analysed again, and found better."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice, takewhile
from typing import TypeVar

from labkit.analysis.compiled_facts import Feedback, facts_of
from labkit.analysis.explanation import Analysis, Explanation
from labkit.analysis.finding import Finding
from labkit.analysis.indices import Sizes
from labkit.analysis.remedies import remedies
from labkit.compiler import Compiled, compile_schedule
from labkit.errors import ignoring_refusals
from labkit.ir.target import Target
from labkit.problems.base import Problem
from labkit.problems.expression import Expression, fingerprint
from labkit.problems.function_object import FunctionObject
from labkit.schedules import Schedule, history
from labkit.scheduling.knobs import Setting

Change = TypeVar("Change")
_LEAST_GAIN = 1.1  # in the estimate as a whole
_MOST_LEFT = 0.7  # of the finding's own cost
_MOST_SOURCE = 60_000  # characters compiled for knobs, and as many for steps, which bounds the time
# Changes that brought these on were estimated to gain, and ran 2 to 3 times slower. So none may.
_UNDERRATED = ("too few groups", "barriers")


class _Compilation(Analysis):
    def __init__(self, compiled: Compiled, sizes: Sizes, feedback: Feedback = None) -> None:
        super().__init__(facts_of(compiled, sizes, feedback))
        self.compiled = compiled


def _worst(analysis: Analysis, cause: str) -> float:
    return max((found.slowdown for found in analysis.findings if found.cause == cause), default=1)


def _cures(found: Finding, before: Analysis, after: Analysis) -> bool:
    cost = before.slowdown(found) - 1
    eased = cost > 0 and after.slowdown(found) - 1 <= _MOST_LEFT * cost
    safe = all(_worst(after, cause) <= _LEAST_GAIN * _worst(before, cause) for cause in _UNDERRATED)
    return eased and safe and after.cycles * _LEAST_GAIN <= before.cycles


def _users_schedule(problem: Problem, setting: Setting, own: Target) -> Schedule | None:
    """None if it is the library's, to which there is nowhere to add a step."""
    given = problem._given if isinstance(problem, Expression) else None
    made = given(**setting) if callable(given) else given
    return made if isinstance(made, Schedule) else None


class _Adviser:
    def __init__(
        self,
        problem: Problem,
        setting: Setting,
        own: Target,
        target: Target,
        sizes: Sizes,
        stopped: Callable[[], bool],
    ) -> None:
        self.problem, self.setting, self.own, self.target = problem, setting, own, target
        self.sizes, self.stopped = sizes, stopped
        self.compiled = problem.retargeted(setting, own, target)
        self.tries = _MOST_SOURCE // max(len(self.compiled.program.source), 1)

    def analysed(
        self, changes: Iterable[Change], apply: Callable[[Change, Target], Compiled]
    ) -> Iterator[tuple[Change, _Compilation]]:
        """Those that the target accepts."""
        for change in takewhile(lambda _: not self.stopped(), changes):
            after = None
            with ignoring_refusals():
                after = _Compilation(apply(change, self.target), self.sizes)
            if after:
                yield change, after

    def best(
        self,
        found: Finding,
        before: Analysis,
        tried: Iterable[tuple[Change, Analysis]],
        apply: Callable[[Change, Target], Compiled],
    ) -> Change | None:
        """It must also run on the device that times it, which need not be the target that is explained."""
        for change, after in sorted(tried, key=lambda pair: pair[1].cycles):
            if _cures(found, before, after) and not self.stopped():
                with ignoring_refusals():
                    if self.own != self.target:
                        apply(change, self.own)
                    return change
        return None

    def keeps_algorithm(self, change: Setting) -> bool:
        """A knob that chooses another algorithm, such as another type, is no way to make this one faster."""
        if not isinstance(self.problem, Expression):
            return True
        algorithms = (self.problem.algorithm(self.setting | own, self.own) for own in ({}, change))
        return len(set(map(fingerprint, algorithms))) == 1

    def with_knobs(self, change: Setting, target: Target) -> Compiled:
        return self.problem.retargeted(self.setting | change, self.own, target)

    def with_steps(
        self, s: Schedule, before: Analysis, found: Finding
    ) -> Iterator[tuple[Schedule, Analysis]]:
        """Each remedy; and if it brings a bank conflict of its own, the same with a remedy for that."""
        for longer, after in self.analysed(remedies(s, self.compiled, before, found), compile_schedule):
            yield longer, after
            for new in after.worst():
                if new.cause == "bank conflict" and before.slowdown(new) == 1:
                    yield from self.analysed(
                        islice(remedies(longer, after.compiled, after, new), 1), compile_schedule
                    )

    def with_advice(self, findings: list[Finding], before: Analysis) -> Iterator[Finding]:
        nearby = self.problem.nearby(self.setting, self.own)[: self.tries]
        by_knobs = [pair for pair in self.analysed(nearby, self.with_knobs) if self.keeps_algorithm(pair[0])]
        s = _users_schedule(self.problem, self.setting, self.own)
        for found in findings:
            if knobs := self.best(found, before, by_knobs, self.with_knobs):
                found = replace(found, knobs=knobs)
            elif s is not None:
                by_steps = islice(self.with_steps(s, before, found), -(-self.tries // len(findings)))
                if longer := self.best(found, before, by_steps, compile_schedule):
                    steps = "".join(str(step) for step, _ in history(longer)[len(history(s)) :])
                    found = replace(found, steps=steps, advice=f"{found.advice} Add {steps}")
            yield found


def advise(
    problem: Problem,
    setting: Setting,
    own: Target,
    target: Target,
    sizes: Sizes = None,
    feedback: Feedback = None,
    stopped: Callable[[], bool] = bool,
) -> Explanation:
    """Explains, for `target`, what `setting` means on `own`. Once `stopped`, it tries nothing more."""
    if sizes is None and isinstance(problem, FunctionObject):
        sizes = problem.arguments(own)
    adviser = _Adviser(problem, setting, own, target, sizes, stopped)
    analysis = _Compilation(adviser.compiled, sizes, feedback)
    explained = Explanation(analysis, target.name)
    if explained.findings:
        # No driver reports on a change, so it is set against an estimate that had no report either.
        before = _Compilation(adviser.compiled, sizes) if feedback else analysis
        explained.findings = list(adviser.with_advice(explained.findings, before))
    return explained
