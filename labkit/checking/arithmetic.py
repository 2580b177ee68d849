"""Three kinds of arithmetic for the reference: numpy's own, with error bounds, and with errors put in."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from labkit.checking.accuracy import ULPS, drift, grid, is_exact, library_error, ulps
from labkit.checking.plan import SHORT_SUM
from labkit.ir.dtypes import float_limits, is_float, is_half, numpy_type, wide
from labkit.ir.expr import Const, Op, Reduce
from labkit.ir.operations import COMPARISONS, on_host
from labkit.ir.target import Language


class Addends(NamedTuple):
    """A sum that a kernel may add in any order: its terms, their magnitudes and errors, and their grid."""

    terms: float
    size: Any
    error: Any
    spacing: Any


@dataclass(slots=True)
class Bounded:
    """Values, and how far a right kernel may be from each. None is exact, and infinity is anything."""

    value: Any
    error: Any = None
    addends: Addends | None = None


class Piece(NamedTuple):
    """Part of a reduction: the factors of its terms, whose first `rank` axes are reduced.

    Each term stands for `repeats` equal ones, along the axes that no factor depends on.
    """

    factors: list[Bounded]
    rank: int
    repeats: int


Pieces = Callable[[], Iterable[Piece]]
_UNDERFLOWING = ("cast", "multiply", "divide", "exp", "exp2")


def _spanned_by_one(factors: Sequence[Any]) -> bool:
    """False for a contraction such as matmul, whose terms are far more than the elements of any factor."""
    return np.broadcast_shapes(*(f.shape for f in factors)) in [f.shape for f in factors]


def _fold(op: str, factors: Sequence[Any], piece: Piece) -> Any:
    """Reduces the product of the factors over a piece's own axes."""
    if len(factors) == 1:
        total = getattr(np, op).reduce(factors[0], tuple(range(piece.rank)), dtype=factors[0].dtype)
    else:
        shape = np.broadcast_shapes(*(factor.shape for factor in factors))
        operands = [
            x for f in factors for x in (f.squeeze(), [n for n, size in enumerate(f.shape) if size != 1])
        ]
        kept = [n for n in range(piece.rank, len(shape)) if shape[n] != 1]
        total = np.einsum(*operands, kept, optimize=not _spanned_by_one(factors))
        total = np.asarray(total).reshape(shape[piece.rank :])
    return total * total.dtype.type(piece.repeats) if op == "add" and piece.repeats > 1 else total


def _compute(node: Op, *operands: Any) -> Any:
    if node.op == "cast":
        return operands[0].astype(numpy_type(node.dtype))
    if node.op == "view":
        return operands[0].view(numpy_type(node.dtype))
    if node.op == "power" and not is_float(node.dtype):
        return np.asarray(operands[0] ** np.maximum(operands[1], 0))
    if node.op == "power" and isinstance(node.args[1], Const):
        return np.asarray(operands[0] ** operands[1].item(), operands[0].dtype)
    return np.asarray(on_host(node.op)(*operands))


def gap(a: Any, b: Any) -> Any:
    """The distance between values. Two NaNs have none, and a NaN is infinitely far from a number."""
    distance = np.abs(wide(a) - wide(b))
    if np.isnan(distance).any():
        alike = (a == b) | ((a != a) & (b != b))
        distance = np.where(np.isnan(distance), np.where(alike, 0, np.inf), distance)
    return distance


def _total(errors: Iterable[Any]) -> Any:
    present = [error for error in errors if error is not None]
    return reduce(np.add, present) if present else None


def or_zero(error: Any) -> Any:
    return np.float32(0) if error is None else error


def _nan_as_infinite(error: Any) -> Any:
    return np.nan_to_num(error, nan=np.inf, posinf=np.inf)


def _ends(x: Bounded) -> list[Any]:
    """The least and the greatest that a value may be; or the value alone, if it is exact."""
    if x.error is None:
        return [x.value]
    return [(x.value + e).astype(x.value.dtype) for e in (-x.error, x.error)]


def _underflow(node: Op, args: Sequence[Bounded], result: Any) -> Any:
    """A value that rounds to zero may as well round to the least float16; or, in other types, be a subnormal."""
    if node.op not in _UNDERFLOWING or not is_float(result.dtype) or not (lost := result == 0).any():
        return None
    for n, arg in enumerate(args):
        is_scale = node.op == "multiply" or (node.op in ("cast", "divide") and n == 0)
        lost = lost & ((arg.value != 0) | (or_zero(arg.error) > 0) if is_scale else np.isfinite(arg.value))
    limits = float_limits(result.dtype)
    least = limits.smallest_subnormal if result.dtype == np.float16 else limits.tiny
    return lost * wide(np.asarray(least)) if lost.any() else None


class Plain:
    """What numpy does, in the declared types."""

    def input(self, data: Any) -> Bounded:
        return Bounded(data)

    def settled(self, made: Bounded) -> Bounded:
        """A result whose error was worked out elsewhere."""
        return made

    def operate(self, node: Op, args: Sequence[Bounded]) -> Bounded:
        return Bounded(_compute(node, *(arg.value for arg in args)))

    def reduce(self, node: Reduce, count: int, pieces: Pieces) -> Bounded:
        totals = (_fold(node.op, [factor.value for factor in piece.factors], piece) for piece in pieces())
        return Bounded(np.asarray(reduce(getattr(np, node.op), totals)))


@dataclass
class Bounds(Plain):
    """Carries the worst that rounding can do through each operation.

    With `exact`, it looks for operations that round nothing. With `strict`, an overflow or a NaN is a result
    like any other; without, nothing is asked of what depends on one. `any_data` is for data that may be
    arranged to make a sum go badly.
    """

    language: Language
    exact: bool = False
    strict: bool = False
    any_data: bool = False

    def input(self, data: Any) -> Bounded:
        """Arithmetic may take a subnormal for zero, and WGSL promises nothing of NaN and infinity."""
        if not is_float(data.dtype) or not data.size:
            return Bounded(data)
        word = np.dtype(f"u{data.itemsize}")  # compared as integers, since numpy is slow at float16
        tiny, infinity = np.array([float_limits(data.dtype).tiny, np.inf], data.dtype).view(word)

        def unsure(values: Any) -> Any:
            size = np.abs(values).view(word)
            subnormal = size - word.type(1) < tiny - 1
            return subnormal if self.language.strict_floats else subnormal | (size >= infinity)

        if not any(unsure(part).any() for part in np.array_split(data.reshape(-1), 1 + (data.size >> 18))):
            return Bounded(data)
        return Bounded(data, np.where(unsure(data), _nan_as_infinite(np.abs(wide(data))), 0))

    def operate(self, node: Op, args: Sequence[Bounded]) -> Bounded:
        result = _compute(node, *(arg.value for arg in args))
        if node.op == "view":
            return self._viewed(node, args[0], result)
        if node.op in ("add", "subtract") and is_float(result.dtype):
            return self._finish(self._add(result, *args), args)
        carried = self._carried(node, args, result) if any(arg.error is not None for arg in args) else None
        own = self._own(node, args, result, carried is None)
        made = Bounded(result, _total([carried, own, own if own is None else _underflow(node, args, result)]))
        return made if node.op == "where" else self._finish(made, args)

    def _viewed(self, node: Op, x: Bounded, result: Any) -> Bounded:
        """A float's bits count its ulps. Arithmetic promises neither the bits of a NaN nor the sign of a zero."""
        error, own = or_zero(x.error), self.input(result).error
        unknown = error > 0
        if is_float(x.value.dtype):
            size = np.abs(wide(x.value))
            computed = x.error is not None or isinstance(node.args[0], Op | Reduce)
            if not is_float(result.dtype):
                unknown &= ~(error < size / 2)
                own = np.where(error > 0, 4 * error / size / float(float_limits(x.value.dtype).eps), 0)
            unknown = unknown | np.isnan(size) | (computed & (size == 0))
        error = np.where(unknown, np.inf, or_zero(own))
        return Bounded(result, error if error.any() else None)

    def _finish(self, made: Bounded, args: Sequence[Bounded]) -> Bounded:
        """Settles the errors of what is not finite, and of what depends on something unknown."""
        error = made.error
        if error is None:
            return made
        if np.isfinite(error).all() and np.isfinite(made.value).all():
            return Bounded(made.value, None, made.addends) if self.exact and not error.any() else made
        unknown = reduce(np.logical_or, (np.isinf(or_zero(arg.error)) for arg in args), np.False_)
        inherited = reduce(np.logical_or, (~np.isfinite(arg.value) for arg in args), np.False_)
        rounded = reduce(np.logical_or, (or_zero(arg.error) > 0 for arg in args), np.False_)
        # A NaN made of rounded operands, such as the root of nearly nothing, may as well be a number.
        sure = inherited | (self.strict & ~(rounded & np.isnan(made.value)))
        error = np.where(np.isfinite(made.value), error, np.where(sure, np.float32(0), np.inf))
        error = np.where(unknown, np.inf, np.where(np.isnan(error), np.where(inherited, 0, np.inf), error))
        return Bounded(made.value, np.minimum(error, 1) if made.value.dtype == bool else error)

    def _one_term(self, x: Bounded) -> Addends:
        return Addends(1, np.abs(wide(x.value)), x.error, grid(x.value) if self.exact else 0)

    def _add(self, result: Any, *sides: Bounded) -> Bounded:
        """A row of additions is one sum, whose terms a kernel may take in another order."""
        a, b = (side.addends or self._one_term(side) for side in sides)
        spacing = np.minimum(a.spacing, b.spacing)
        both = Addends(a.terms + b.terms, a.size + b.size, _total([a.error, b.error]), spacing)
        limits = float_limits(result.dtype)
        own = both.size * (float(limits.eps) * min(both.terms - 1, 2 * math.sqrt(both.terms)))
        if both.terms == 2:
            own = own * (result != 0)
        if is_half(result.dtype):
            own = np.maximum(own, ulps(result))
        if self.exact:
            own = own * ~(is_exact(both.size, both.spacing, result.dtype) & (or_zero(both.error) == 0))
        return Bounded(result, _total([both.error, own]), both)

    def _own(self, node: Op, args: Sequence[Bounded], result: Any, exact_operands: bool) -> Any:
        """The error that an operation adds."""
        values = [arg.value for arg in args]
        if not is_float(result.dtype):
            if node.op == "cast" and result.dtype.kind in "iu" and is_float(values[0].dtype):
                limits, whole = np.iinfo(result.dtype), np.trunc(values[0]).astype(np.float64)
                defined = (whole >= limits.min) & (whole < limits.max + 1.0)
            else:
                defined = values[1] >= 0 if node.op == "power" else np.True_
            return None if defined.all() else np.where(defined, np.float32(0), np.inf)
        if node.op == "cast":
            if np.can_cast(values[0].dtype, result.dtype) and values[0].dtype.str[1:] not in ("i8", "u8"):
                return None
            kept = (result.astype(values[0].dtype) == values[0]) & (or_zero(args[0].error) == 0)
            normal = (np.abs(wide(result)) >= float(float_limits(result.dtype).tiny)) | (result == 0)
            return ulps(result) * ~(kept & normal)
        squares = node.op == "power" and isinstance(node.args[1], Const) and node.args[1].value == 2
        if node.op == "multiply" or squares:
            if not self.exact:
                return ulps(result)
            spacing = grid(values[0]) * grid(values[0 if squares else 1])
            rounded = not exact_operands and sum(or_zero(arg.error) for arg in args) > 0
            return ulps(result) * (~is_exact(np.abs(result), spacing, result.dtype) | rounded)
        if node.op == "arctan2" and not self.strict:  # the sign of a zero picks the branch
            return np.where(values[0] == 0, np.inf, library_error(node.op, values, result, self.language))
        return library_error(node.op, values, result, self.language) if node.op in ULPS else None

    def _carried(self, node: Op, args: Sequence[Bounded], result: Any) -> Any:
        """What the errors of the operands do to the result."""
        values, errors = [arg.value for arg in args], [or_zero(arg.error) for arg in args]
        floats = is_float(values[0].dtype)
        match node.op:
            case "where":
                chosen = np.where(values[0], *errors[1:])
                if args[0].error is None or not errors[0].any():
                    return chosen
                return np.where(errors[0], gap(*values[1:]) + errors[1] + errors[2], chosen)
            case "negative" | "absolute" | "sin" | "cos":
                return errors[0]
            case "cast" if is_float(result.dtype):
                return errors[0]
            case "cast" if result.dtype.kind == "b":
                return wide((np.abs(wide(values[0])) <= errors[0]) & (errors[0] > 0))
            case "multiply" if floats:
                a, b = (np.abs(wide(value)) for value in values)
                return a * errors[1] + (b + errors[1]) * errors[0]
            case "divide":
                room = np.maximum(np.abs(wide(values[1])) - errors[1], 0)
                return (errors[0] + np.abs(wide(result)) * errors[1]) / room
            case op if op in COMPARISONS:
                return wide((gap(*values) <= sum(errors)) & (sum(errors) > 0))
        if not floats:
            if result.dtype.kind == "b":
                return wide(sum(errors) > 0)
            widens = node.op == "cast" and np.can_cast(values[0].dtype, result.dtype)
            if widens or node.op in ("add", "subtract", "maximum", "minimum"):
                return sum(errors)
            return np.where(sum(errors) > 0, np.inf, np.float32(0))
        corners = itertools.product(*map(_ends, args))
        error = reduce(np.maximum, (gap(_compute(node, *corner), result) for corner in corners))
        # The ends say nothing of a pole or a jump between them.
        if node.op in ("remainder", "floor_divide"):
            shift = errors[0] + errors[1] * (1 + np.abs(values[0] / values[1]))
            error = np.where(shift >= np.abs(values[1]) / 2, np.inf, error)
        elif node.op in ("tan", "arctan2", "power"):
            reach = np.cos(values[0]) if node.op == "tan" else values[0]
            never_jumps = node.op == "power" and (values[1] >= 0)
            error = np.where((errors[0] > np.abs(reach)) & ~np.asarray(never_jumps), np.inf, error)
        return np.where(np.isinf(sum(errors)), np.inf, error)

    def reduce(self, node: Reduce, count: int, pieces: Pieces) -> Bounded:
        if node.op == "add":
            return self._sum(numpy_type(node.dtype), count, pieces)
        ends = []
        for piece in pieces():
            (term,) = piece.factors
            best = low = high = _fold(node.op, [term.value], piece)
            if term.error is not None:
                unknown = np.isinf(term.error)
                low = _fold(node.op, [np.where(unknown, -np.inf, term.value - term.error)], piece)
                high = _fold(node.op, [np.where(unknown, np.inf, term.value + term.error)], piece)
            ends.append((best, low, high))
        pick = getattr(np, node.op)
        best, low, high = (np.asarray(reduce(pick, parts)) for parts in zip(*ends, strict=True))
        error = np.maximum(gap(low, best), gap(high, best))
        return Bounded(best, error if error.any() else None)

    def _sum(self, kind: np.dtype[Any], count: int, pieces: Pieces) -> Bounded:
        total: Any = None
        size: Any = None
        carried: Any = None
        spacing, contraction, special = np.inf, False, False
        for piece in pieces():
            values = [factor.value for factor in piece.factors]
            sizes = [np.abs(wide(value)) for value in values]
            for n, factor in enumerate(piece.factors):
                if factor.error is not None:
                    others = [*sizes[:n], *sizes[n + 1 :]]
                    shape = np.broadcast_shapes(factor.error.shape, values[n].shape)
                    error = np.broadcast_to(factor.error, shape)
                    carried = _total([carried, _fold("add", [error, *others], piece)])
                    sizes[n] = sizes[n] + factor.error
            if is_float(kind):
                size = _total([size, _fold("add", sizes, piece).astype(np.float64)])
                spacing = min(spacing, math.prod(grid(value).min() for value in values)) if self.exact else 0
                contraction |= not _spanned_by_one(values)
                special |= not np.isfinite(size).all() and not all(np.isfinite(v).all() for v in values)
                values = [value.astype(np.float64, copy=False) for value in values]
            total = _total([total, _fold("add", values, piece)])
        result = np.asarray(total).astype(kind)
        if not is_float(kind):
            return Bounded(result, None if carried is None else _nan_as_infinite(carried))
        limits = float_limits(kind)
        largest = (size + np.abs(total)) / 2  # no partial sum passes that of the terms of one sign
        # Each addition loses at most half an ulp of that; and in float64, so do the reference's own.
        own = (count / (1 + (kind == np.float32)) + 8) * limits.eps * largest
        if count > SHORT_SUM and not self.any_data:
            if contraction or kind != np.float32:
                bias = count * limits.eps * np.abs(total)
            else:
                bias = 2 * np.abs(sum(self._drift(piece, largest) for piece in pieces())).sum(0)
            own = np.minimum(own, 2 * math.sqrt(count) * limits.eps * largest + bias)
        if self.exact:
            own = own * ~(is_exact(largest, spacing, kind) & (or_zero(carried) == 0))
        error = own + or_zero(carried)
        if not (fits := largest + error <= limits.max).all():  # whether it overflows depends on the order
            sure = special and ~np.isfinite(total) & ~np.isposinf(or_zero(carried)) & self.strict
            return Bounded(result, np.where(fits, error, np.where(sure, 0, np.inf)).astype(kind))
        error = error.astype(kind)
        # What is added to a sum may instead be what it starts from.
        addends = Addends(count, np.abs(result), error, grid(result) if self.exact else 0)
        return Bounded(result, error if error.any() else None, addends)

    def _drift(self, piece: Piece, largest: Any) -> Any:
        terms = reduce(np.multiply, (factor.value for factor in piece.factors))
        return piece.repeats * drift(terms, largest, tuple(range(piece.rank)))


@dataclass
class Perturbed(Bounds):
    """Moves each float by `scale` times the error of the operation that made it, and carries no bounds.

    The signs are drawn from `seed`; without one they are all alike, as when equal elements round alike.
    """

    scale: float = 1
    seed: int | None = None

    def __post_init__(self) -> None:
        self._random = np.random.default_rng(self.seed)
        self.met_unknown = False  # a value that a device may make anything of, which no change stands for

    def settled(self, made: Bounded) -> Bounded:
        if made.error is not None and (np.isinf(made.error).any() or np.isnan(made.value).any()):
            self.met_unknown = True
        if made.error is None or not is_float(made.value.dtype):
            return Bounded(made.value)
        shape = np.broadcast_shapes(made.value.shape, made.error.shape)
        signs = 1 if self.seed is None else 3 * self._random.random(shape, np.float32) - 1.5
        return Bounded(np.asarray(made.value + self.scale * signs * made.error).astype(made.value.dtype))

    def input(self, data: Any) -> Bounded:
        return self.settled(super().input(data))

    def operate(self, node: Op, args: Sequence[Bounded]) -> Bounded:
        return self.settled(super().operate(node, args))

    def reduce(self, node: Reduce, count: int, pieces: Pieces) -> Bounded:
        return self.settled(super().reduce(node, count, pieces))
