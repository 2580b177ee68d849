"""The reference's running totals, scatters and users' reducers, each with the error that any order may have."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from labkit.checking.accuracy import grid, is_exact
from labkit.checking.arithmetic import Bounded, Bounds, Plain, or_zero
from labkit.checking.plan import SHORT_SUM
from labkit.ir import algebra as alg
from labkit.ir.dtypes import float_limits, is_float, numpy_type
from labkit.ir.expr import Expr, Reduce, is_op, walk
from labkit.ir.reducers import operands

Combine = Callable[[Bounded, Bounded], Bounded]


def mapped(x: Bounded, change: Callable[[Any], Any]) -> Bounded:
    return Bounded(change(x.value), None if x.error is None else change(x.error))


def error_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.names:
        return np.dtype([(name, error_type(dtype[name])) for name in dtype.names])
    return np.dtype(f"f{max(min(dtype.itemsize, 8), 4)}")


def member(x: Bounded, n: int) -> Bounded:
    made = mapped(x, lambda data: np.asarray(data[f"f{n}"]))
    return made if made.error is None or made.error.any() else Bounded(made.value)


def assembled(shape: Sequence[int], dtype: np.dtype[Any], parts: Iterable[tuple[Any, Bounded]]) -> Bounded:
    """An array with each part at its place."""
    made = Bounded(np.empty(shape, dtype))
    for place, part in parts:
        made.value[place] = part.value
        if part.error is not None:
            made.error = np.zeros(shape, error_type(dtype)) if made.error is None else made.error
            made.error[place] = part.error
    return made


def as_tuple(parts: Sequence[Bounded], dtype: str) -> Bounded:
    """Tuples are numpy's structs, and so are their errors."""
    shape = np.broadcast_shapes(*(np.shape(x) for part in parts for x in (part.value, part.error)))
    return assembled(shape, numpy_type(dtype), ((f"f{n}", part) for n, part in enumerate(parts)))


def _rows(x: Bounded, *span: int | None) -> Bounded:
    return mapped(x, lambda data: data[slice(*span)])


def _joined(like: Bounded, count: int, *parts: tuple[slice, Bounded]) -> Bounded:
    return assembled((count, *like.value.shape[1:]), like.value.dtype, parts)


def in_pairs(combine: Combine, x: Bounded) -> Bounded:
    """The total along the first axis, which is kept."""
    while (count := len(x.value)) > 1:
        half = count // 2
        pairs = combine(_rows(x, 0, 2 * half, 2), _rows(x, 1, None, 2))
        x = _joined(x, count - half, (slice(half), pairs), (slice(half, None), _rows(x, 2 * half, None)))
    return x


def _scanned(combine: Combine, x: Bounded) -> Bounded:
    if (count := len(x.value)) == 1:
        return x
    pairs = combine(_rows(x, 0, count // 2 * 2, 2), _rows(x, 1, None, 2))
    odd = _scanned(combine, _joined(x, count // 2, (slice(None), pairs)))
    parts = [(slice(1), _rows(x, 1)), (slice(1, None, 2), odd)]
    if count > 2:
        parts.append((slice(2, None, 2), combine(_rows(odd, (count - 1) // 2), _rows(x, 2, None, 2))))
    return _joined(x, count, *parts)


def running(combine: Combine, chunks: Iterable[Bounded]) -> Iterator[Bounded]:
    """The totals so far, for each chunk of terms along the first axis."""
    last: Bounded | None = None
    for chunk in chunks:
        totals = _scanned(combine, chunk)
        yield (
            last := _joined(chunk, len(chunk.value), (slice(None), combine(_rows(last, -1, None), totals)))
            if last
            else totals
        )


def in_any_order(arithmetic: Plain, x: Bounded, count: int) -> Bounded:
    """From the error of a balanced tree to that of any grouping: a chain is n deep, and its errors mostly cancel."""
    if x.error is None or not isinstance(arithmetic, Bounds) or count < 4:
        return x
    depth = count if arithmetic.any_data else min(count, 8 * math.sqrt(count))
    error = np.array(x.error)
    for name in error.dtype.names or [...]:
        if is_float(x.value[name].dtype):
            error[name] *= depth / math.log2(count)
    return Bounded(x.value, error)


class Products:
    """A reducer's members that multiply. Some grouping of their terms may leave the range of floats on the way."""

    def __init__(self, arithmetic: Plain, node: Reduce) -> None:
        sides = operands(node.dtype)
        names: dict[Any, set[Expr]] = {
            name: {alg.member(side, n) if name != ... else side for side in sides}
            for n, name in enumerate(numpy_type(node.dtype).names or [...])
        }
        products = [
            set(e.args) for e in walk(node.reducer.combined) if is_op(e, "multiply") and is_float(e.dtype)
        ]
        # The base 2 logarithms of the largest and of the least product of any terms so far.
        self._ends: dict[Any, Any] = {
            name: 0 for name, pair in names.items() if pair in products and isinstance(arithmetic, Bounds)
        }

    def seen(self, terms: Bounded) -> Bounded:
        """Takes note of the next terms, which lie along the first axis."""
        for name, before in self._ends.items():
            size = np.abs(terms.value[name].astype(np.float64))
            bits = np.log2(np.where(size > 0, size, 1))
            so_far = np.cumsum([np.maximum(bits, 0), np.minimum(bits, 0)], 1)
            self._ends[name] = so_far + (before[:, -1:] if np.ndim(before) else 0)
        return terms

    def widened(self, totals: Bounded) -> Bounded:
        """`totals` are those up to each of the last terms seen."""
        if not self._ends:
            return totals
        shape, kind = totals.value.shape, totals.value.dtype
        error = (
            np.zeros(shape, error_type(kind))
            if totals.error is None
            else np.broadcast_to(totals.error, shape).copy()
        )
        for name, ends in self._ends.items():
            (most, least), limits = ends[:, -len(error) :], float_limits(kind if name == ... else kind[name])
            error[name] += np.where(least < limits.minexp, np.exp2(most + limits.minexp), 0)
            for other in kind.names or [...]:
                error[other] += np.where(most >= limits.maxexp - 1, np.inf, 0)
        return Bounded(totals.value, error)


def _sums(arithmetic: Plain, term: Bounded, add: Callable[[str, Any], Any], terms: Any) -> Bounded:
    """`add` sums a quantity that has one element for each term. `terms` counts those of each sum."""
    kind = term.value.dtype
    if not isinstance(arithmetic, Bounds):
        return Bounded(add("total", term.value))
    carried = add("error", np.broadcast_to(term.error, term.value.shape)) if term.error is not None else None
    if not is_float(kind):
        return Bounded(add("total", term.value), carried)
    exact = term.value.astype(np.float64)
    total, eps = add("total", exact), np.finfo(kind).eps
    largest = (
        add("size", np.abs(exact)) + np.abs(total)
    ) / 2  # no partial sum passes that of one sign's terms
    own = (terms + 8) * eps * largest
    if not arithmetic.any_data:
        likely = eps * (2 * np.sqrt(terms) * largest + terms * np.abs(total))
        own = np.where(terms > SHORT_SUM, np.minimum(own, likely), own)
    if arithmetic.exact and term.value.size:
        spacing = add("grid", grid(term.value).min())
        own = own * ~(is_exact(largest, spacing, kind) & (or_zero(carried) == 0))
    error = own + or_zero(carried)
    error = np.where(largest + error <= np.finfo(kind).max, error, np.inf).astype(kind)
    return arithmetic.settled(Bounded(total.astype(kind), error if error.any() else None))


def running_sums(arithmetic: Plain, chunks: Iterable[Bounded]) -> Iterator[Bounded]:
    so_far: dict[str, Any] = {}
    done = 0

    def add(key: str, terms: Any) -> Any:
        if key == "grid":
            so_far[key] = min(terms, so_far.get(key, terms))
            return so_far[key]
        totals = np.cumsum(terms, 0, terms.dtype)
        totals += so_far.get(key, 0)
        so_far[key] = totals[-1:].copy()
        return totals

    for chunk in chunks:
        counts = np.arange(done + 1, (done := done + len(chunk.value)) + 1).reshape(
            -1, *[1] * (chunk.value.ndim - 1)
        )
        inexact = chunk.error is None and "error" in so_far
        yield _sums(arithmetic, Bounded(chunk.value, np.float32(0)) if inexact else chunk, add, counts)


def scattered(arithmetic: Plain, op: str, start: Bounded, at: Bounded, values: Bounded) -> Bounded:
    """`start` has the result's shape. Each row of `values` joins the row that `at` names."""
    length = len(start.value)
    where = np.concatenate([np.arange(length), np.clip(at.value, -length, length - 1) % length])
    terms = _joined(start, len(where), (slice(length), start), (slice(length, None), values))

    def gathered(data: Any, how: Any = np.add, first: Any = 0, at: Any = where) -> Any:
        how.at(made := np.full(start.value.shape, first, data.dtype), at, data)
        return made

    if op == "add":
        counts = np.bincount(where).reshape(-1, *[1] * (start.value.ndim - 1))
        made = _sums(arithmetic, terms, lambda key, x: x if key == "grid" else gathered(x), counts)
    else:
        errors = None if terms.error is None else gathered(terms.error, np.maximum)
        made = Bounded(gathered(terms.value, getattr(np, op), start.value), errors)
    if at.error is None or not at.error.any():
        return made
    # A value whose index is in doubt may land in any row that near.
    unsure = at.error > 0
    size = np.abs(values.value[unsure].astype(np.float64)) if op == "add" else np.float64(np.inf)
    if (reach := at.error.max()) > 2:
        return Bounded(made.value, or_zero(made.error) + np.broadcast_to(np.sum(size), start.value.shape))
    steps = range(-math.ceil(reach), math.ceil(reach) + 1)
    spread = sum(gathered(size, at=(where[length:][unsure] + step) % length) for step in steps)
    return Bounded(made.value, or_zero(made.error) + spread)
