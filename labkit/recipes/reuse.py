"""Reads off a stage's index maps which of its reads serve many results, and so are worth a tile."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from labkit.ir import algebra as alg
from labkit.ir.expr import Buffer, Expr, Load, Var, find
from labkit.ir.printer import show
from labkit.ir.reducers import ends_by_data, guard_and_term
from labkit.lowering.regions import unwrapped
from labkit.recipes.base import typical_extent
from labkit.scheduling.plan import Stage, main_reductions, softmax_in

FEW = 4  # results along a side that one work-item takes whole
_WIDEST_STENCIL = 64


@dataclass(frozen=True)
class Operand:
    """Reads of one tensor that move with the same loops. `name` is what `cache_read` knows them by."""

    name: str
    reads: tuple[Load, ...]
    vars: frozenset[str]  # the loops that they move with

    @property
    def buffer(self) -> Buffer:
        return self.reads[0].buffer

    @property
    def indirect(self) -> bool:
        return any(index.reads for at in self.reads for index in at.args)


@dataclass(frozen=True)
class Contraction:
    """A reduction whose operands each miss the rows, the columns or both. All have the batch."""

    batch: list[str]
    rows: list[str]
    columns: list[str]
    operands: list[Operand]  # those that move as the reduction goes on
    still: list[Operand]
    terms: list[Expr]

    def along(self, side: Iterable[str]) -> list[Operand]:
        return [operand for operand in self.operands if not operand.vars.isdisjoint(side)]


@dataclass(frozen=True)
class Window:
    """Neighbouring results read overlapping parts of `operands`. `reach` is how far, along each of their loops."""

    operands: list[Operand]
    reach: dict[str, int]
    steps: dict[str, int]
    taps: list[str]  # the reduction's loops that move through a window


def _extents(stage: Stage) -> dict[str, int]:
    return {loop.name: typical_extent(loop.var.extent) for loop in stage.loops}


def _spatial(stage: Stage) -> list[str]:
    return [loop.name for loop in stage.loops if not loop.reduces]


def operands(stage: Stage, parts: Iterable[Expr]) -> list[Operand]:
    long = {name for name, extent in _extents(stage).items() if extent > FEW}
    reducing = set(stage.loops.names) - set(_spatial(stage))
    everything = list(find(stage.definition.body, Load))
    groups: dict[object, list[Load]] = {}
    for at in dict.fromkeys(at for part in parts for at in find(part, Load)):
        key = at.buffer, at.vars.isdisjoint(reducing), *(index.vars & long for index in at.args)
        groups.setdefault(key, []).append(at)

    def name(reads: list[Load]) -> str:
        buffer = reads[0].buffer
        if len(reads) == sum(at.buffer is buffer for at in everything):
            return buffer.name
        positions = (set(indices) for indices in zip(*(at.args for at in reads), strict=True))
        alike = (
            min(map(show, p)) if len({index.vars or index for index in p}) == 1 else ":" for p in positions
        )
        return f"{buffer.name}[{', '.join(alike)}]"

    def loops(reads: list[Load]) -> frozenset[str]:
        indices = (index for at in reads for index in at.args)
        return frozenset(name for index in indices for name in alg.substitute(index, split).vars)

    split = {axis: value for axis, value in stage.loops.values.items() if axis not in stage.loops.names}
    return [Operand(name(reads), tuple(reads), loops(reads)) for reads in groups.values()]


def has_own_kernel(stage: Stage) -> bool:
    """Whether it has a pattern that shares its kernel with no stage that is run row by row."""
    body = stage.definition.body
    return body.spans or bool(softmax_in(body)) or any(map(ends_by_data, main_reductions(body)))


def is_irregular(stage: Stage) -> bool:
    """Whether its terms come in an order, or a number, that tiles and windows cannot take."""
    return stage.keeps_order or has_own_kernel(stage)


def contraction(stage: Stage) -> Contraction | None:
    found = main_reductions(stage.definition.body)
    terms = [guard_and_term(node)[1] for node in found]
    if not found or is_irregular(stage) or any(term.dtype == "bool" for term in terms):
        return None
    spatial, extents = _spatial(stage), _extents(stage)
    reducing = {axis.name for axis in found[0].axes}
    every = operands(stage, terms)
    moving = [operand for operand in every if operand.vars & reducing]
    # The axes that the same operands have make one side.
    sides: dict[tuple[bool, ...], list[str]] = {}
    for axis in reversed(spatial):
        has = tuple(axis in operand.vars for operand in moving)
        if extents[axis] > 1 and not all(has):
            sides.setdefault(has, []).insert(0, axis)

    def size(side: list[str]) -> int:
        return math.prod(extents[axis] for axis in side)

    largest = sorted(sides.values(), key=size)[-2:]
    columns, rows = [*(side for side in sides.values() if side in largest), [], []][:2]
    if not columns or any(operand.vars & set(rows) and operand.vars & set(columns) for operand in moving):
        return None
    reuse = [math.prod(size(side) for side in (rows, columns) if o.vars.isdisjoint(side)) for o in moving]
    if min(reuse) < FEW:
        return None
    batch = [axis for axis in spatial if axis not in (*rows, *columns)]
    return Contraction(batch, rows, columns, moving, [o for o in every if o not in moving], terms)


def _overlap(indices: list[Expr], extents: dict[str, int], spatial: list[str]) -> tuple[str, int, int] | None:
    """The loop that slides a window along one axis of a tensor, how far the window reaches, and its step."""
    sliding = {name for index in indices for name in index.vars if name in spatial}
    if len(sliding) != 1:
        return None
    (loop,) = sliding
    step, ends = alg.slope(indices[0], loop) or 0, []
    for index in indices:
        terms, offset = alg.terms_of(index)
        if not step or alg.slope(index, loop) != step or not all(isinstance(term, Var) for term in terms):
            return None
        moves = [
            f * (typical_extent(t.extent) - 1)
            for t, f in terms.items()
            if isinstance(t, Var) and t.name != loop
        ]
        ends += [offset + sum(min(move, 0) for move in moves), offset + sum(max(move, 0) for move in moves)]
    reach = max(ends) - min(ends) + 1
    scattered = len({alg.terms_of(index)[1] for index in indices}) > 1 and reach > _WIDEST_STENCIL
    return (loop, reach, abs(step)) if reach > abs(step) and extents[loop] > FEW and not scattered else None


def window(stage: Stage) -> Window | None:
    body, spatial, extents = stage.definition.body, _spatial(stage), _extents(stage)
    if is_irregular(stage):
        return None
    found = Window([], {}, {}, [])
    for operand in operands(stage, [node.body for node in main_reductions(body)] or [body]):
        overlaps = []
        for n, extent in enumerate(operand.buffer.shape):
            indices = [unwrapped(at.args[n], extent)[0] for at in operand.reads]
            if not operand.indirect and (overlap := _overlap(indices, extents, spatial)):
                overlaps.append(overlap)
                found.taps.extend(name for name in extents if name not in spatial and name in indices[0].vars)
        for loop, reach, step in overlaps:
            found.reach[loop] = max(found.reach.get(loop, 0), reach)
            found.steps[loop] = max(found.steps.get(loop, 0), step)
        found.operands.extend([operand] * bool(overlaps))
    return found if found.operands else None
