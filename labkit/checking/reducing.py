"""Evaluates the nodes that have loops of their own, a piece at a time: reductions of every kind, and scatters."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from labkit.checking import folds
from labkit.checking.arithmetic import Bounded, Piece, Plain
from labkit.checking.folds import assembled, mapped
from labkit.checking.pieces import Linear, Loops, Shape, axes_of, bounded, cuts_of
from labkit.checking.plan import ReferencePlan, factors_of, shrunk
from labkit.frontend.expressions import ragged
from labkit.ir.dtypes import numpy_type
from labkit.ir.expr import Expr, Reduce
from labkit.ir.reducers import PLAIN, Scatter, operands


def _filled(x: Bounded, shape: Sequence[int]) -> Bounded:
    return mapped(x, lambda data: np.broadcast_to(data, shape))


def _ranked(x: Bounded, lead: Sequence[int], rank: int) -> Bounded:
    """With its `lead` axes in full, and merged into one. `rank` more follow them."""
    shape = np.broadcast_shapes(x.value.shape, np.shape(x.error), (*lead, *[1] * rank))
    return mapped(_filled(x, shape), lambda data: data.reshape(math.prod(lead), *shape[len(lead) :]))


@dataclass
class Reducing:
    """A node's axes go in front of the piece's own, so that what is already computed broadcasts along them."""

    plan: ReferencePlan
    arithmetic: Plain
    points: int  # in a piece
    evaluate: Callable[[Expr, Loops, Shape], Bounded]

    def reduce(self, node: Reduce, outer: Loops, shape: Shape) -> Bounded:
        extents = [self.plan.extent(axis.extent) for axis in node.axes]
        if not node.ragged:
            return self._dense(node, extents, outer, shape)
        axis, given, _ = ragged.parts_of(node)
        counted, place = self.evaluate(given, outer, shape), node.axes.index(axis)
        counts = np.clip(counted.value.astype(np.int64), 0, extents[place])
        if ragged.is_prefix(node):
            return self._prefixes(node, counts, outer, shape)
        if not given.reads:
            extents[place] = int(counts.max())
            return self._dense(node, extents, outer, shape)
        # Results of about one length go together, so that a long one does not lengthen all.
        loops = {name: bounded(outer[name], shape) for name in node.vars}
        own = np.broadcast_shapes(counts.shape, *(x.value.shape for x in loops.values())) or (1,)
        counts = np.broadcast_to(counts, own)
        bits = np.frexp(counts)[1]

        def alike(chosen: np.ndarray) -> tuple[np.ndarray, Bounded]:
            extents[place] = int(counts[chosen].max())
            inner = {name: mapped(_filled(x, own), lambda data: data[chosen]) for name, x in loops.items()}
            return chosen, self._dense(node, extents, inner, (int(chosen.sum()),))

        made = assembled(own, numpy_type(node.dtype), (alike(bits == n) for n in np.unique(bits)))
        if counted.error is not None:
            made.error = (
                np.zeros(own, folds.error_type(made.value.dtype)) if made.error is None else made.error
            )
            made.error[np.broadcast_to(counted.error > 0, own)] = np.inf
        return made if shape else mapped(made, lambda data: data.reshape(()))

    def _combined(self, node: Reduce, earlier: Bounded, later: Bounded) -> Bounded:
        names = (name.name for name in operands(node.dtype))
        return self.evaluate(node.reducer.combined, dict(zip(names, (earlier, later), strict=True)), ())

    def _dense(self, node: Reduce, extents: Sequence[int], outer: Loops, shape: Shape) -> Bounded:
        if 0 in extents:
            return self.evaluate(node.reducer.init, {}, ())
        rank, factors = len(extents) + len(shape), factors_of(node)
        places = {axis.name: n for n, axis in enumerate(node.axes, -rank)}
        spans = [
            (1, {n for name in f.vars for n in ([places[name]] if name in places else axes_of(outer[name]))})
            for f in factors
        ]
        steps = shrunk(dict(enumerate([*extents, *shape], -rank)), places.values(), spans, self.points)
        lengths = [steps[n] for n in places.values()]
        if not node.reducer.commutes:  # each piece must be one run of terms
            last = max((n for n, length in enumerate(lengths) if length < extents[n]), default=0)
            lengths[:last] = [1] * last
        cuts = list(cuts_of(extents, lengths))

        def piece(cut: tuple[range, ...]) -> Piece:
            axes = zip(places.items(), cut, strict=True)
            own = {name: Linear(span.start, {n: 1}) for (name, n), span in axes}
            inner = (*map(len, cut), *shape)
            made = (self.evaluate(factor, {**outer, **own}, inner) for factor in factors)
            parts = [mapped(part, lambda x: x.reshape((1,) * (rank - x.ndim) + x.shape)) for part in made]
            spanned = np.broadcast_shapes(*(part.value.shape for part in parts))
            repeats = math.prod(len(span) for span, n in zip(cut, spanned, strict=False) if n == 1)
            return Piece(parts, len(cut), repeats)

        if node.op in PLAIN:
            only = [piece(cuts[0])] if len(cuts) == 1 else []
            return self.arithmetic.reduce(node, math.prod(extents), lambda: only or map(piece, cuts))
        combine, products = partial(self._combined, node), folds.Products(self.arithmetic, node)
        terms = (_ranked(piece(cut).factors[0], list(map(len, cut)), len(shape)) for cut in cuts)
        totals = (folds.in_pairs(combine, products.seen(x)) for x in terms)
        total = products.widened(_ranked(reduce(combine, totals), [1], len(shape)))
        return self._regrouped(node, mapped(total, lambda data: data[0, ...]), math.prod(extents))

    def _regrouped(self, node: Reduce, made: Bounded, count: int) -> Bounded:
        return made if node.op in ragged.NEED_A_TERM else folds.in_any_order(self.arithmetic, made, count)

    def _prefixes(self, node: Reduce, counts: np.ndarray, outer: Loops, shape: Shape) -> Bounded:
        """One sweep over the terms, which keeps the totals that are wanted."""
        axis, _, term = ragged.parts_of(node)
        ordered, rank = np.sort(counts, None, kind="stable"), len(shape)
        wanted = ordered[np.diff(ordered, prepend=-1) > 0]  # np.unique is far slower
        across = math.prod(
            shape[n] for n in {n for name in term.vars - {axis.name} for n in axes_of(outer[name])}
        )
        cuts = [cut for (cut,) in cuts_of([int(wanted[-1])], [max(self.points // across, 1)])]

        def chunks() -> Iterator[Bounded]:
            for cut in cuts:
                loops = {**outer, axis.name: Linear(cut.start, {-1 - rank: 1})}
                yield _ranked(self.evaluate(term, loops, (len(cut), *shape)), [len(cut)], rank)

        adds, products = node.op == "add", folds.Products(self.arithmetic, node)
        totals = (
            folds.running_sums(self.arithmetic, chunks())
            if adds
            else map(
                products.widened, folds.running(partial(self._combined, node), map(products.seen, chunks()))
            )
        )
        parts = [(slice(int(wanted[0] == 0)), self.evaluate(node.reducer.init, {}, ()))]
        for cut, made in zip(cuts, totals, strict=True):
            span = slice(*np.searchsorted(wanted, [cut.start + 1, cut.stop + 1]))
            parts.append((span, mapped(made, partial(np.take, indices=wanted[span] - cut.start - 1, axis=0))))
        rest = np.broadcast_shapes((1,) * rank, *(part.value.shape[1:] for _, part in parts))
        table = assembled((len(wanted), *rest), numpy_type(node.dtype), parts)
        at = np.searchsorted(wanted, counts).reshape((1,) * (1 + rank - counts.ndim) + counts.shape)
        found = mapped(table, lambda data: np.take_along_axis(data, at, 0)[0, ...])
        return found if adds else self._regrouped(node, found, int(wanted[-1]))

    def scatter(self, node: Scatter, outer: Loops, shape: Shape) -> Bounded:
        """The piece is the whole stage."""
        start = _filled(self.evaluate(node.start, outer, shape), shape)
        extents = [self.plan.extent(axis.extent) for axis in node.axes]
        if 0 in extents:
            return start
        rank = len(extents) - len(shape) + 1
        loops = {axis.name: Linear(0, {n: 1}) for n, axis in enumerate(node.axes, -len(extents))}
        at, values = (self.evaluate(e, loops, tuple(extents)) for e in (node.at[0], node.value))
        at = mapped(_ranked(at, extents[:rank], len(shape) - 1), np.ravel)
        values = _ranked(_filled(values, extents), extents[:rank], len(shape) - 1)
        return folds.scattered(self.arithmetic, node.reducer.name, start, at, values)
