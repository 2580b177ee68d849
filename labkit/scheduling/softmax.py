"""Finds a sum that is weighted by exp(s - max(s)), and rewrites it as one reduction that finds the maximum too."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from labkit.frontend.expressions.algorithm import Definition
from labkit.ir import algebra as alg
from labkit.ir import reducers
from labkit.ir.dtypes import is_float, is_half, numpy_type
from labkit.ir.expr import TRUE, Const, Expr, Load, Reduce, Var, const, find, is_op, walk
from labkit.ir.reducers import guard_and_term
from labkit.scheduling.plan import Plan, Stage, main_reductions, softmax_in
from labkit.scheduling.stages import element

_DEEPEST = 8  # stages and products that are looked through


@dataclass(frozen=True)
class _Weighted:
    """A term as exp(`exponent` * `rate`), times `factors`, over `divisors`. On the way it is rounded to `rounded`."""

    exponent: Expr
    factors: tuple[Expr, ...] = ()
    divisors: tuple[Expr, ...] = ()
    rounded: str | None = None
    rate: float = 1


def _converts(e: Expr) -> bool:
    return is_op(e, "cast") and is_float(e.dtype) and is_float(e.args[0].dtype)


def _unwidened(e: Expr) -> Expr:
    while _converts(e) and np.can_cast(numpy_type(e.args[0].dtype), numpy_type(e.dtype)):
        e = e.args[0]
    return e


class _Matcher:
    def __init__(self, plan: Plan, stage: Stage, first: Reduce) -> None:
        self.plan, self.axes, self.dtype = plan, first.axes, first.dtype
        self.taken = {*stage.loops.names, *(axis.name for axis in first.axes)}
        self.keys = {axis.name for axis in first.axes}
        self.guard = guard_and_term(first)[0] if first.ragged else TRUE
        self.score: Expr | None = None
        self.rate = 1.0

    def definition(self, e: Expr) -> Definition | None:
        if not isinstance(e, Load) or e.buffer.name not in self.plan.stages or any(at.reads for at in e.args):
            return None
        found = self.plan.stages[e.buffer.name].definition
        return None if found.body.spans else found

    def peeled(self, e: Expr, reductions: bool = False) -> tuple[Expr, str | None]:
        """Without conversions between floats, and with a stage's body for its element; and the 16-bit type passed."""
        rounded = None
        for _ in range(_DEEPEST):
            rounded = e.dtype if is_half(e.dtype) else rounded
            if _converts(e):
                e = e.args[0]
            elif (own := self.definition(e)) and (reductions or not own.body.reduces):
                e = element(own, e.args, self.taken)
        return e, rounded

    def weightings(self, term: Expr, depth: int = 0) -> Iterator[_Weighted]:
        e, rounded = self.peeled(term)
        if is_op(e, "exp", "exp2"):
            exponent, rate = self.peeled(e.args[0])[0], 1 if is_op(e, "exp") else math.log(2)
            if is_op(exponent, "multiply", "divide"):
                divides = is_op(exponent, "divide")
                for x, by in (exponent.args, exponent.args[::-1])[: 2 - divides]:
                    if isinstance(by, Const) and 2**-20 < by.value < 2**20:
                        exponent, rate = x, rate / by.value if divides else rate * by.value
            yield _Weighted(exponent, rounded=rounded, rate=rate)
        elif is_op(e, "multiply", "divide") and depth < _DEEPEST and is_float(e.dtype):
            divides = is_op(e, "divide")
            for weight, other in (e.args, e.args[::-1])[: 2 - divides]:
                for found in self.weightings(weight, depth + 1):
                    factors = found.factors + (other,) * (not divides)
                    divisors = found.divisors + (other,) * divides
                    yield replace(found, factors=factors, divisors=divisors, rounded=rounded or found.rounded)

    def spelled_out(self, score: Expr) -> Expr:
        """With the scales, biases and masks that stages of their own apply to it."""

        def visit(e: Expr) -> Expr:
            own, plain = self.definition(e), all(isinstance(at, Var) or not at.vars for at in e.args)
            inlines = own and plain and not own.body.reduces and not e.vars.isdisjoint(self.keys)
            return element(own, e.args, self.taken) if own and inlines else e

        for _ in range(2 * _DEEPEST):
            score = alg.rewrite(score, visit, lambda e: e.reads)
        return _unwidened(score)

    def term_of(self, node: Expr, op: str) -> Expr | None:
        """Over our own axes, if it is that reduction of the same terms."""
        if not isinstance(node, Reduce) or node.op != op or not node.vars.isdisjoint(self.keys):
            return None
        if [axis.extent for axis in node.axes] != [axis.extent for axis in self.axes]:
            return None
        ours = {axis.name: own for axis, own in zip(node.axes, self.axes, strict=True)}
        guard, term = guard_and_term(node) if node.ragged else (TRUE, node.body)
        return alg.substitute(term, ours) if alg.substitute(guard, ours) is self.guard else None

    def is_top(self, node: Expr, score: Expr | None) -> bool:
        term = self.term_of(node, "maximum")
        return term is not None and self.spelled_out(term) is score

    def weighting(self, node: Expr) -> _Weighted | None:
        """Of a sum over the one score, which the first such sum sets."""
        term = self.term_of(node, "add")
        for found in self.weightings(term) if term and is_float(term.dtype) else ():
            difference = self.peeled(found.exponent)[0]
            if is_op(difference, "subtract") and not difference.args[0].vars.isdisjoint(self.keys):
                score = self.spelled_out(difference.args[0])
                agrees = self.score is None or (self.score is score and self.rate == found.rate)
                if agrees and self.is_top(self.peeled(difference.args[1], True)[0], score):
                    self.score, self.rate = score, found.rate
                    return found
        return None

    def parted(self, found: _Weighted) -> tuple[Expr, Expr]:
        """The value that a weight multiplies, and the factor that is the same for every term."""
        one = const(1, self.dtype)
        parts: tuple[list[Expr], list[Expr]] = [], []
        inverses = (alg.apply("divide", one, alg.cast(e, self.dtype)) for e in found.divisors)
        for e in (*(alg.cast(e, self.dtype) for e in found.factors), *inverses):
            parts[e.vars.isdisjoint(self.keys)].append(e)
        value, scale = (reduce(partial(alg.apply, "multiply"), own) if own else one for own in parts)
        return value, scale


class _Rewriter:
    """Puts members of the joint reduction in the place of the sums, and of the maximum and the total."""

    def __init__(self, matcher: _Matcher, sums: list[_Weighted]) -> None:
        self.matcher, dtype = matcher, matcher.dtype
        assert matcher.score
        one = const(1, dtype)
        self.values = list(dict.fromkeys([one, *(matcher.parted(found)[0] for found in sums)]))
        roundings = {found.rounded for found in sums}
        weights = len(roundings) == 1 and roundings.pop() or dtype
        reducer = reducers.softmax(dtype, len(self.values) - 1, weights, matcher.rate)
        term = alg.tuple_of([alg.cast(matcher.score, dtype), *self.values])
        self.joint = Reduce(
            reducer, alg.where(matcher.guard, term, reducer.init), matcher.axes, matcher.guard is not TRUE
        )
        self.done: dict[Expr, Expr] = {}

    def total(self, value: Expr, scale: Expr) -> Expr:
        """Where every score is -inf, the exponents that were written are NaN. A sum of no terms is 0 all the same."""
        zero, lowest, nan = (const(x, self.matcher.dtype) for x in (0, -np.inf, np.nan))
        some = alg.less(0, alg.product(axis.extent for axis in self.matcher.axes))
        is_empty = alg.compare("equal", alg.member(self.joint, 0), lowest)
        factor = scale if is_empty in walk(scale) else alg.where(is_empty, nan, scale)
        member = alg.member(self.joint, 1 + self.values.index(value))
        return alg.apply("multiply", member, alg.where(some, factor, zero))

    def resolved(self, e: Expr, depth: int = 0) -> Expr:
        if e not in self.done:
            table: dict[Expr, Expr] = {node: self.one(node, depth) for node in self.candidates(e)}
            self.done[e] = alg.replace(e, table)
        return self.done[e]

    def candidates(self, e: Expr) -> list[Expr]:
        outside = walk(e, lambda node: node.reads and not isinstance(node, Reduce))
        below = [arg for node in outside for arg in node.args if isinstance(arg, Reduce)] if outside else [e]
        return [*below, *(node for node in outside if isinstance(node, Load))]

    def one(self, node: Expr, depth: int) -> Expr:
        matcher = self.matcher
        if (own := matcher.definition(node)) and depth < _DEEPEST:
            made = self.resolved(element(own, node.args, matcher.taken), depth + 1)
            return made if main_reductions(made) == [self.joint] == list(find(made, Reduce))[-1:] else node
        if matcher.is_top(node, matcher.score):
            return alg.cast(alg.member(self.joint, 0), node.dtype)
        if node.dtype == matcher.dtype and (found := matcher.weighting(node)):
            value, scale = matcher.parted(found)
            if value in self.values:
                return self.total(value, self.resolved(scale, depth + 1))
        return node


def _without_unread(plan: Plan, stages: dict[str, Stage]) -> Plan:
    needed = set(plan.algorithm.output_names)
    for name, stage in reversed(stages.items()):
        needed.update(stage.reads if name in needed else ())
    return replace(plan, stages={name: stage for name, stage in stages.items() if name in needed})


def _reductions(plan: Plan, stage: Stage) -> list[Reduce]:
    """Its own; or those of a stage whose elements it only works on one by one, as when it divides by the total."""
    own = stage.definition
    needed, waiting = {axis for axis in own.axes if axis.hi}, [own.body]
    for body in itertools.islice(waiting, 2 * _DEEPEST):
        found = main_reductions(body)
        if any(node.op == "add" for node in found) or (found and body is own.body):
            return found
        for at in find(body, Load):
            one_by_one = needed <= set(at.args) and all(isinstance(x, Var) or not x.vars for x in at.args)
            if one_by_one and at.buffer.name in plan.stages and not body.spans:
                waiting.append(element(plan.stages[at.buffer.name].definition, at.args, stage.loops.names))
    return []


def in_one_pass(plan: Plan, stage: Stage) -> Plan | None:
    """None unless each of the stage's reductions is such a sum, or the maximum."""
    found = _reductions(plan, stage)
    sums = [node for node in found if node.op == "add" and is_float(node.dtype)]
    if not sums or stage.definition.body.spans:
        return None
    matcher = _Matcher(plan, stage, sums[0])
    weighted = [own for node in sums if node.dtype == matcher.dtype and (own := matcher.weighting(node))]
    if (
        len(weighted) + sum(matcher.is_top(node, matcher.score) for node in found) < len(found)
        or not weighted
    ):
        return None
    assert matcher.score
    if not np.can_cast(numpy_type(matcher.score.dtype), numpy_type(matcher.dtype)):
        return None
    body = _Rewriter(matcher, weighted).resolved(stage.definition.body)
    if not softmax_in(body):
        return None
    made = _without_unread(plan, {**plan.stages, stage.name: Stage.of(replace(stage.definition, body=body))})
    return made if stage.name in made.stages else None
