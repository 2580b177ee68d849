"""Axes whose extent depends on other loops, or on data.

Such an axis runs to a bound that sizes decide, and its terms count only below the true extent. Lowering ends
the loop there.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from labkit.frontend.expressions.graph import Read
from labkit.frontend.expressions.shapes import is_size
from labkit.frontend.values import Value, node_of
from labkit.ir import algebra as alg
from labkit.ir import proofs
from labkit.ir.dtypes import INDEX, is_integer
from labkit.ir.expr import ZERO, Expr, Op, Reduce, Reducer, Var, const, find, is_op, walk
from labkit.ir.reducers import MOST_PASSES, Scan
from labkit.ir.symbol import Symbol

NEED_A_TERM = ("maximum", "minimum", "argmax", "argmin")


def _highest(e: Expr) -> Expr | None:
    """A bound on an index, in terms of sizes."""
    if is_size(e):
        return e
    if is_op(e, "minimum", "maximum", "floor_divide") and not e.reads:
        found = [bound for bound in map(_highest, e.args) if bound]
        if len(found) == 2 and (not is_op(e, "floor_divide") or (is_size(e.args[1]) and e.args[1].lo >= 0)):
            return alg.rebuild(e, tuple(found))
    bound = alg.mul(proofs.lowest(alg.mul(e, -1)), -1)
    return bound if is_size(bound) else None


def _start(at: Expr, axis: Var) -> Expr | None:
    """The `s` of an index that is `s + axis`."""
    if at is axis:
        return ZERO
    if is_op(at, "cast") and (at.args[0].dtype == INDEX or np.can_cast(at.args[0].dtype, at.dtype)):
        return _start(at.args[0], axis) if is_integer(at.args[0].dtype) else None
    moving = [n for n, arg in enumerate(at.args) if axis.name in arg.vars]
    if not (is_op(at, "add") and len(moving) == 1) and not (is_op(at, "subtract") and moving == [0]):
        return None
    if (start := _start(at.args[moving[0]], axis)) is None:
        return None
    other = Value(at.args[1 - moving[0]])
    if is_op(at, "subtract"):
        return node_of(Value(start) - other)
    return node_of(other if start is ZERO else Value(start) + other)


def runs(term: Expr, axis: Var) -> Iterator[tuple[Read, int, Expr]]:
    """The reads that always go along an array with the axis: each with that position, and where it starts."""
    inner = {own.name for node in find(term, Reduce) for own in node.axes}
    for read, conditions in proofs.guarded(term, lambda node: isinstance(node, Read)):
        assert isinstance(read, Read)
        for position, at in enumerate(() if conditions else read.args):
            if (start := _start(at, axis)) is not None and not start.vars & inner:
                yield read, position, start


def _bound(term: Expr, axis: Var) -> Expr:
    if axis.extent.dtype == INDEX and (bound := _highest(alg.canonical(axis.extent))):
        return alg.maximum(bound, 0) if alg.fixed(bound) else bound
    lengths = [read.tensor._extents[position] for read, position, _ in runs(term, axis)]
    most = min(np.iinfo(Value(axis.extent).dtype).max, MOST_PASSES)
    return min(lengths, key=lambda length: length.hi, default=const(most))


def reduction(reducer: Reducer, term: Expr, axes: Sequence[Var]) -> Reduce:
    """A `Reduce` has one such axis at most, which depends on none of its others. More make one inside another."""
    loose = [axis for axis in axes if not is_size(axis.extent)]
    if not loose:
        return Reduce(reducer, term, tuple(axes))
    axis = loose[-1]
    if loose[1:] or any(other.name in axis.extent.vars for other in axes):
        cut = axes.index(axis) or 1
        return reduction(reducer, reduction(reducer, term, axes[cut:]), axes[:cut])
    bounded = Var(axis.name, _bound(term, axis))
    below = Op("less", (bounded, alg.cast(axis.extent, INDEX)), "bool")
    body = Op("where", (below, alg.replace(term, {axis: bounded}, simplify=False), reducer.init), term.dtype)
    return Reduce(reducer, body, tuple(bounded if own is axis else own for own in axes), True)


def parts_of(node: Reduce) -> tuple[Var, Expr, Expr]:
    """The axis, its true extent and the term, of a ragged reduction as it was written."""
    (axis, extent), term = node.body.args[0].args, node.body.args[1]
    assert isinstance(axis, Var)
    return axis, extent.args[0] if is_op(extent, "cast") else extent, term


def is_prefix(node: Reduce) -> bool:
    """Whether its extent moves with loops that its terms do not, so that one running total serves them all."""
    if not node.ragged or node.axes[1:]:
        return False
    _, extent, term = parts_of(node)
    return bool(extent.vars) and not extent.reads and not extent.vars & term.vars


def _as_scan(node: Reduce, axes: Sequence[Var]) -> Scan | None:
    axis, extent, term = parts_of(node)
    for own in axes if is_prefix(node) else ():
        lag = alg.fixed(alg.sub(alg.add(own, 1), alg.canonical(extent)))
        if lag == 0 or (lag and lag > 0 and node.op not in NEED_A_TERM):
            k = Var(Symbol(own.name, key="scanned"), own.extent)
            term = alg.substitute(term, {axis.name: alg.sub(k, lag)})
            term = alg.where(alg.less(lag - 1, k), term, node.reducer.init)
            return Scan(node.reducer, term, k, own, node.reducer.init)
    return None


def _tested(node: Reduce) -> Expr:
    """With one test of its extent in place of a test of each index that runs along an array."""
    axis, count, term = parts_of(node)
    by_data = count.dtype != INDEX or _highest(alg.canonical(count)) is None
    needs_one = node.op in NEED_A_TERM
    if not by_data and (not needs_one or proofs.never_negative(alg.sub(alg.canonical(count), 1))):
        return node
    found = list(runs(term, axis)) if by_data else []
    spans = dict.fromkeys((start, read.tensor._extents[n]) for read, n, start in found)
    for start, length in spans or [(ZERO, axis.extent)]:
        count = Op("checked_run", (start, count, const(needs_one, "bool"), length), INDEX)
    vouched: dict[tuple[Expr, int], Expr] = {
        (read, n): Op("vouched", (alg.add(alg.cast(s, INDEX), axis),), INDEX) for read, n, s in found
    }
    done: dict[Expr, Expr] = {}
    for part in walk(term):
        done[part] = part.with_args(
            tuple(vouched.get((part, n)) or done[arg] for n, arg in enumerate(part.args))
        )
    return node.with_args((Op("where", (alg.less(axis, count), done[term], node.reducer.init), term.dtype),))


def resolved(body: Expr, axes: Sequence[Var]) -> Expr:
    """A stage's body, with its one running total as a `Scan`, and tests on the extents that need them."""
    if not any(node.ragged for node in find(body, Reduce)):
        return body
    node, conditions = next(proofs.guarded(body, lambda node: isinstance(node, Reduce)))
    assert isinstance(node, Reduce)
    alone = not conditions and not alg.replace(body, {node: node.reducer.init}, simplify=False).reduces
    if alone and node.ragged and (scan := _as_scan(node, axes)):
        body = alg.replace(body, {node: scan}, simplify=False)
    return alg.rewrite(
        body, lambda e: _tested(e) if isinstance(e, Reduce) and e.ragged else e, lambda e: e.reduces, False
    )
