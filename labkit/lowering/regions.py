"""Works out which tile of a tensor some reads need, and how a cache of it is indexed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from labkit.ir import algebra as alg
from labkit.ir.evaluate import evaluate
from labkit.ir.expr import INF, ZERO, Expr, Load, Var, is_op
from labkit.ir.stmt import Hint
from labkit.ir.symbol import Symbol, fresh, label_of, owner_of


@dataclass(frozen=True)
class Region:
    """`source` is the tensor's element at the cache's `axes`; `slots` is where each read finds its own."""

    axes: tuple[Var, ...]
    source: tuple[Expr, ...]
    slots: Mapping[Load, tuple[Expr, ...]]
    hints: tuple[Hint, ...] = ()  # in terms of the cache's axes

    @property
    def size(self) -> float:
        return math.prod(max(axis.extent.hi, 1) for axis in self.axes)


def _tile_axis(label: str, extent: Expr) -> Var:
    return Var(Symbol(label, key="tile"), extent)


def _unclamped(at: Expr, extent: Expr) -> Expr:
    """An index without the clamps that keep it inside its axis."""
    while is_op(at, "minimum", "maximum"):
        edge = ZERO if is_op(at, "maximum") else alg.sub(extent, 1)
        if edge not in at.args:
            break
        at = at.args[0] if at.args[1] is edge else at.args[1]
    return at


def _span(indices: Sequence[Expr], extent: Expr, inner: set[str]) -> tuple[Expr, Expr]:
    """The start and length of the range that some indices cover as the inner loops run."""
    starts, lo, hi = set(), INF, -INF
    for at in indices:
        terms, offset = alg.terms_of(_unclamped(at, extent))
        moving = alg.linear(((term, f) for term, f in terms.items() if term.vars & inner), offset)
        if at.reads or not moving.vars <= inner:
            return ZERO, extent
        starts.add(alg.linear((term, f) for term, f in terms.items() if not term.vars & inner))
        lo, hi = min(lo, moving.lo), max(hi, moving.hi)
    if len(starts) > 1 or hi - lo == INF:
        return ZERO, extent
    start = alg.add(starts.pop(), int(lo))
    if any(_unclamped(at, extent) is not at for at in indices):
        start = alg.minimum(alg.maximum(start, 0), alg.sub(extent, 1))
    return start, alg.index(int(hi - lo) + 1)


def box(reads: Sequence[Load], inner: Sequence[Var], labels: Sequence[str]) -> Region:
    """The smallest rectangle around the reads: right for any, and best where they overlap."""
    moving = {var.name for var in inner}
    shape = reads[0].buffer.shape
    spans = [_span([read.args[n] for read in reads], extent, moving) for n, extent in enumerate(shape)]
    starts = [start for start, _ in spans]
    axes = tuple(_tile_axis(label, length) for label, (_, length) in zip(labels, spans, strict=True))
    slots = {read: tuple(map(alg.sub, read.args, starts)) for read in reads}
    named = zip(labels, starts, strict=True)
    clamped = tuple((f"{label}_start", at) for label, at in named if is_op(at, "minimum", "maximum"))
    return Region(axes, tuple(map(alg.add, starts, axes)), slots, clamped)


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
    owners = {"", read.buffer.name, *(owner_of(var.name) for var in loops)}
    own = [(name, e) for name, e in hints or () if e.vars & values.keys() and owner_of(name) in owners]
    moved = tuple((name, alg.substitute(e, values)) for name, e in own)
    return Region(tuple(axes), tuple(alg.substitute(at, values) for at in read.args), {read: slot}, moved)
