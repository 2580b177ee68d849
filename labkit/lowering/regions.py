"""Works out which tile of a tensor some reads need, and how a cache of it is indexed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from labkit.ir import algebra as alg
from labkit.ir import proofs
from labkit.ir.evaluate import evaluate
from labkit.ir.expr import INF, ZERO, Buffer, Expr, Load, Var, is_op
from labkit.ir.stmt import Hint
from labkit.ir.symbol import Symbol, fresh, label_of, owner_of

_Edge = Literal["clamp", "wrap", None]
# Reads share a tile unless it would hold this many times what they read, and this many elements more.
_MOST_WASTE, _ANYWAY = 4, 1024


@dataclass(frozen=True)
class Region:
    """`source` is the tensor's element at the cache's `axes`; `slots` is where each read finds its own."""

    axes: tuple[Var, ...]
    source: tuple[Expr, ...]
    slots: Mapping[Load, tuple[Expr, ...]]
    hints: tuple[Hint, ...] = ()  # in terms of the cache's axes
    zeros: bool = True  # whether it holds zeros for what lies past the tensor's edges
    ends: Mapping[Expr, tuple[int, Expr]] = field(default_factory=dict)  # and past these, by their tests

    @property
    def size(self) -> float:
        return math.prod(max(axis.extent.hi, 1) for axis in self.axes)

    def holds(self, indices: Sequence[Expr], tensor: Buffer) -> Expr:
        """Whether it has the tensor's element there, and not a zero."""
        before_ends = (alg.less(indices[n], end) for n, end in self.ends.values())
        return alg.all_of([proofs.bounds_test(indices, tensor.shape), *before_ends])


class _Span(NamedTuple):
    """One axis of a `Region`."""

    axis: Var
    source: Expr
    slots: Sequence[Expr]
    zeros: bool


def _tile_axis(label: str, extent: Expr) -> Var:
    return Var(Symbol(label, key="tile"), extent)


def unwrapped(at: Expr, extent: Expr) -> tuple[Expr, _Edge]:
    """An index without what keeps it inside its axis, and what that was."""
    if is_op(at, "remainder") and at.args[1] is extent and extent.lo > 0:
        back = 2 * alg.terms_of(at.args[0])[1] > extent.hi  # (i - 1) % n is kept as (i + n - 1) % n
        return alg.sub(at.args[0], extent if back else 0), "wrap"
    edge: _Edge = None
    while is_op(at, "minimum", "maximum"):
        limit = ZERO if is_op(at, "maximum") else alg.sub(extent, 1)
        if limit not in at.args:
            break
        at, edge = at.args[0] if at.args[1] is limit else at.args[1], "clamp"
    return at, edge


def _parts(at: Expr, inner: set[str]) -> tuple[Expr, Expr] | None:
    """What stays the same as the inner loops run, and what moves. None if they cannot be told apart."""
    terms, offset = alg.terms_of(at)
    moving = alg.linear(((term, f) for term, f in terms.items() if term.vars & inner), offset)
    if at.reads or not moving.vars <= inner or moving.hi - moving.lo == INF:
        return None
    return alg.linear((term, f) for term, f in terms.items() if not term.vars & inner), moving


def _span(label: str, indices: Sequence[Expr], extent: Expr, inner: set[str], strided: bool) -> _Span:
    """A tile holds what lies past an edge as the reads see it, so that they need not clamp or wrap."""
    bare, edges = zip(*(unwrapped(at, extent) for at in indices), strict=True)
    parts = [found for at in bare if (found := _parts(at, inner))]
    if len(parts) < len(bare) or len({start for start, _ in parts}) > 1 or {"wrap", "clamp"} <= set(edges):
        axis = _tile_axis(label, extent)
        return _Span(axis, axis, indices, True)
    lo, hi = int(min(moving.lo for _, moving in parts)), int(max(moving.hi for _, moving in parts))
    moves = (alg.terms_of(alg.sub(moving, lo)) for _, moving in parts if strided)
    step = math.gcd(*(n for terms, offset in moves for n in (*terms.values(), offset))) or 1
    start, axis = alg.add(parts[0][0], lo), _tile_axis(label, alg.index((hi - lo) // step + 1))
    source = alg.add(start, alg.mul(axis, step))
    if "wrap" in edges:
        source = alg.mod(source, extent)
    elif "clamp" in edges:
        source = alg.minimum(alg.maximum(source, 0), alg.sub(extent, 1))
    return _Span(axis, source, [alg.floordiv(alg.sub(at, start), step) for at in bare], not any(edges))


def box(
    reads: Sequence[Load], inner: Sequence[Var], labels: Sequence[str] = (), strided: bool = False
) -> Region:
    """The smallest rectangle around the reads: right for any, and best where they overlap.

    One that is `strided` leaves out the elements that even steps pass over.
    """
    moving, shape = {var.name for var in inner}, reads[0].buffer.shape
    spans = [
        _span(labels[n] if labels else f"t{n}", [read.args[n] for read in reads], extent, moving, strided)
        for n, extent in enumerate(shape)
    ]
    slots = {read: tuple(span.slots[n] for span in spans) for n, read in enumerate(reads)}
    axes, source = tuple(span.axis for span in spans), tuple(span.source for span in spans)
    return Region(axes, source, slots, zeros=all(span.zeros for span in spans))


def as_box(region: Region) -> tuple[list[Expr], tuple[int, ...]] | None:
    """Its first element, and its extent along each axis of the tensor; if it is a plain piece of that."""
    left, extents = [axis for axis in region.axes if axis.hi], []
    names = {axis.name for axis in left}
    for at in region.source:
        own = left.pop(0) if left and at.vars & names else None
        if at.reads or (own and (at.vars & names != {own.name} or alg.slope(at, own.name) != 1)):
            return None
        if not own and at.vars & names:
            return None
        extents.append(int(own.extent.hi) if own else 1)
    first = [alg.substitute(at, {axis.name: ZERO for axis in region.axes}) for at in region.source]
    return (first, tuple(extents)) if region.zeros and not left and not region.ends else None


def neighbours(reads: Sequence[Load], inner: Sequence[Var]) -> list[list[Load]]:
    """Sorts reads into those that lie close enough to share a tile."""
    if len(reads) == 1:
        return [list(reads)]
    moving = {var.name for var in inner}
    alike: dict[object, list[Load]] = {}
    for read in reads:
        parts = (
            _parts(unwrapped(at, n)[0], moving) for at, n in zip(read.args, read.buffer.shape, strict=True)
        )
        alike.setdefault((read.buffer, *(found and found[0] for found in parts)), []).append(read)
    groups = []
    for group in alike.values():
        apart = sum(box([read], inner).size for read in group)
        is_sparse = box(group, inner).size > _MOST_WASTE * apart + _ANYWAY
        groups += [[read] for read in group] if is_sparse else [group]
    return groups


def _runs(loops: list[Var], hints: Sequence[Hint]) -> list[tuple[str, list[Var]]]:
    """Groups the loops that were split from one axis and still count through it without gaps."""
    left, runs = list(loops), []
    for name, value in sorted(hints, key=lambda hint: -len(alg.terms_of(hint[1])[0].keys() & set(loops))):
        terms = alg.terms_of(value)[0]
        run: list[Var] = []
        for var in sorted((var for var in left if var in terms), key=lambda var: terms[var]):
            if not run or terms[var] != terms[run[0]] * run[0].extent.hi:
                run = []
                runs.append((label_of(name), run))
            run.insert(0, var)
            left.remove(var)
    return runs + [(label_of(var.name), [var]) for var in left]


def gathered(read: Load, inner: Sequence[Var], hints: Sequence[Hint] | None) -> Region:
    """An element for each pass of the loops that the read depends on, whatever the index.

    With `hints`, axes follow the tensor's own order; without, the order of the loops.
    """
    loops = [var for var in inner if var.name in read.vars]
    runs = _runs(loops, hints or ())
    if hints is not None:
        address = alg.flat(read.args, read.buffer.shape)

        def stride(run: list[Var]) -> float:
            last = {var.name: max(int(evaluate(var.extent, {})) - 1, 0) for var in run}
            steps = math.prod(n + 1 for n in last.values()) - 1
            return float(abs(evaluate(address, last) - evaluate(address, {})) / max(steps, 1))

        runs.sort(key=lambda named: -stride(named[1]))
    axes: list[Var] = []
    values: dict[str, Expr] = {}
    for name, run in runs:
        extents = [var.extent for var in run]
        label = fresh(f"t{name}", {label_of(axis.name) for axis in axes})
        axes.append(_tile_axis(label, alg.product(extents)))
        values |= {var.name: part for var, part in zip(run, alg.unflat(axes[-1], extents), strict=True)}
    slot = tuple(alg.flat(run, [var.extent for var in run]) for _, run in runs)
    # The names in another tensor's tile only happen to use these loops.
    owners = {"", label_of(read.buffer.name), *(owner_of(var.name) for var in loops)}
    own = [(name, e) for name, e in hints or () if e.vars & values.keys() and owner_of(name) in owners]
    moved = tuple((name, alg.substitute(e, values)) for name, e in own)
    return Region(tuple(axes), tuple(alg.substitute(at, values) for at in read.args), {read: slot}, moved)
