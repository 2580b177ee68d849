"""Reductions: of an element over loops, and of whole tensors over their axes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce, wraps
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from labkit.arguments import Name, Takes, checked, checked_as
from labkit.errors import LabkitError, listed
from labkit.frontend.expressions import ragged
from labkit.frontend.expressions.combiners import place_and_extreme, reducer_of, unpacked
from labkit.frontend.expressions.formulas import Formula
from labkit.frontend.expressions.shapes import (
    Extent,
    axis_of,
    broadcast,
    extent_of,
    is_size,
    matching,
    public,
    simplified,
    stretched,
)
from labkit.frontend.values import Value, convert, is_whole, maximum, node_of, operate, strong
from labkit.ir import algebra as alg
from labkit.ir import reducers
from labkit.ir.dtypes import dtype_info, is_complex, is_half, itemsize, kind_of
from labkit.ir.expr import ZERO, Expr, Reducer, Var

if TYPE_CHECKING:
    from labkit.frontend.expressions.tensors import Tensor

Axes = Annotated[
    Value | Sequence[Value],
    Takes("an axis from lk.axis, or a list of them (lk.maximum and lk.minimum compare two values)"),
]
AxisNumbers = int | Sequence[int] | None


@checked
def axis(name: Name, extent: Extent) -> Value:
    """A loop to reduce over, from 0 to `extent` - 1. Inside a stage, that may depend on its indices, or on data."""
    if isinstance(extent, Value) and not is_size(simplified(extent)):
        if extent.dtype.kind not in "iu":
            raise LabkitError(f'the extent of {name} is {extent.dtype}. Convert it with .astype("int32").')
        if name in node_of(extent).vars:
            raise LabkitError(f"the extent of {name} uses another loop called {name!r}. Rename one.")
        return Value(Var(name, node_of(extent)))
    return Value(Var(name, extent_of(extent, f"the extent of {name}")))


def _loops(axes: Sequence[Axes]) -> tuple[Var, ...]:
    given = [a for group in axes for a in (group if isinstance(group, Sequence) else [group])]
    loops = tuple(node for a in given if isinstance(node := node_of(a), Var))
    if not loops or len({loop.name for loop in loops}) != len(given):
        raise LabkitError(
            "a reduction needs one or more distinct axes made by lk.axis, as in lk.sum(A[i, k], k). "
            "For the larger or smaller of two values, use lk.maximum or lk.minimum."
        )
    return loops


def _real(term: Expr) -> Expr:
    if is_complex(term.dtype):
        raise LabkitError("complex elements can be moved but not reduced. Use two real tensors.")
    return term


def _over(reducer: Reducer, term: Expr, loops: Sequence[Var]) -> Expr:
    if reducer.name in ragged.NEED_A_TERM and any(loop.extent is ZERO for loop in loops):
        raise LabkitError(
            f"the {reducer.name} of no elements has no value. Give the axis an extent of 1 or more."
        )
    return ragged.reduction(reducer, term, loops)


def _reduce(op: str, term: Expr, axes: Sequence[Axes]) -> Value:
    loops = _loops(axes)
    return Value(_over(reducers.plain(op, _real(term).dtype), term, loops))


def _of_elements(name: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """`checked_as`, but a call that is written as numpy's would be is told the method to use."""

    def decorate(function: Callable[..., Value]) -> Callable[..., Value]:
        checking = checked_as(name)(function)

        @wraps(function)
        def refusing(*args: Any, **named: Any) -> Value:
            if args and is_whole(x := args[0]) and x.ndim:
                two = f" To compare two tensors, use lk.{name}imum." * (name in ("max", "min"))
                raise LabkitError(
                    f"lk.{name} reduces an element over loops, as in lk.{name}(A[i, k], k). For a whole "
                    f"tensor, write {x.name}.{name}() or {x.name}.{name}(axis).{two}"
                )
            return checking(*args, **named)

        return refusing

    return decorate


def _wide(dtype: Any) -> str:
    """The type in which a sum is kept."""
    return "float32" if is_half(np.dtype(dtype)) else str(np.dtype(dtype))


@_of_elements("sum")
def reduce_sum(value: Any, *axes: Axes) -> Value:
    """The sum over the axes. As in numpy, small integers add as 64 bits, and 16-bit floats as float32."""
    term = Value(strong(value))
    result = np.zeros(0, term.dtype).sum().dtype
    return _reduce("add", convert(term, _wide(result)), axes).astype(result)


@_of_elements("max")
def reduce_max(value: Any, *axes: Axes) -> Value:
    """The largest value over the axes."""
    return _reduce("maximum", strong(value), axes)


@_of_elements("min")
def reduce_min(value: Any, *axes: Axes) -> Value:
    """The smallest value over the axes."""
    return _reduce("minimum", strong(value), axes)


def _place_of(op: str, value: Any, axes: Sequence[Axes]) -> Value:
    loops, term = _loops(axes), _real(strong(value))
    if not all(is_size(loop.extent) for loop in loops[1:]):
        raise LabkitError(
            f"only the first axis of {op} may depend on indices or data. Reduce the others apart."
        )
    dtype = "int32" if term.dtype == "bool" else dtype_info(term.dtype).compute
    place, count = alg.flat(loops, [loop.extent for loop in loops]), math.prod(loop.hi + 1 for loop in loops)
    # A vector can choose between indices only by a test of values as wide as they are.
    index = "int64" if itemsize(dtype) == 8 or 2**31 <= count < math.inf else "int32"
    pair = alg.tuple_of([alg.cast(place, index), convert(Value(term), dtype)])
    return Value(alg.member(_over(place_and_extreme(op, index, dtype), pair, loops), 0)).astype("int64")


@_of_elements("argmax")
def argmax(value: Any, *axes: Axes) -> Value:
    """Where along the axis the value is largest: at the first NaN, or else at the first of equals."""
    return _place_of("argmax", value, axes)


@_of_elements("argmin")
def argmin(value: Any, *axes: Axes) -> Value:
    """Where along the axis the value is smallest: at the first NaN, or else at the first of equals."""
    return _place_of("argmin", value, axes)


@checked_as("reduce")
def reduce_with(
    combine: Callable[..., Any], values: Any, *axes: Axes, init: Any, commutative: bool = False
) -> Any:
    """`values`, one or a tuple, combined over the axes by an associative function. `init` must change nothing.

    The terms keep their order. Say that `combine` is `commutative`, and they need not, which is faster.
    """
    loops = _loops(axes)
    reducer, term = reducer_of("reduce", combine, values, init, commutative)
    return unpacked(_over(reducer, term, loops), isinstance(values, tuple | list))


def places(op: str, x: Tensor, along: int | None, keepdims: bool) -> Formula:
    """numpy's argmax or argmin."""
    found = reduced(op, argmax if op == "argmax" else argmin, x, along, keepdims)
    return replace(found, numpy=lambda array: getattr(np, op)(array(x), along, keepdims=keepdims))


def running(x: Tensor, along: int, element: Callable[[tuple[Value, ...], Value], Any], op: str) -> Formula:
    """`element` is given the indices of a term, and the loop over the terms up to its own place."""
    cut = axis_of(along, x.ndim, op)
    return Formula(
        op, x.shape, lambda *at: element((*at[:cut], k := axis("k", at[cut] + 1), *at[cut + 1 :]), k)
    )


def cumsum(x: Tensor, along: int | None) -> Formula:
    flat = x.ravel() if x.ndim != 1 and (along is None or not x.ndim) else x
    found = running(flat, along or 0, lambda at, k: reduce_sum(flat._at(at), k), "cumsum")
    return replace(found, numpy=lambda array: np.cumsum(array(flat), along or 0))


def dot(factors: Sequence[Value], axes: Sequence[Value], dtype: Any = None) -> Value:
    """A sum of products, in `dtype` or numpy's result type. 16-bit floats are multiplied and added as float32."""
    result = np.result_type(*(factor.dtype for factor in factors)) if dtype is None else dtype
    wide = _wide(result) if axes or factors[1:] else result
    term: Value = reduce(operator.mul, (factor.astype(wide) for factor in factors))
    return (_reduce("add", node_of(term), axes) if axes else term).astype(result)


def matmul(a: Tensor, b: Tensor) -> Formula:
    refusal = f"matmul cannot multiply shapes {a.shape} and {b.shape}: the inner extents must be equal."
    if not a.ndim or not b.ndim:
        raise LabkitError(f"{refusal} Multiply by a single number with `*`.")
    fits = matching(a.shape[-1], b.shape[-2:][0], refusal)
    refusal = f"matmul cannot broadcast the batches of shapes {a.shape} and {b.shape}."
    batches, batches_fit = broadcast([a.shape[:-2], b.shape[:-2]], refusal)
    rank = len(batches)
    extents = {f"b{n}" if rank > 1 else "b": extent for n, extent in enumerate(batches)}
    extents |= ({"i": a.shape[-2]} if a.ndim > 1 else {}) | ({"j": b.shape[-1]} if b.ndim > 1 else {})
    k = axis("k", a.shape[-1])

    def element(*at: Value) -> Value:
        row, column = [at[rank]] if a.ndim > 1 else [], [at[-1]] if b.ndim > 1 else []
        left, right = (stretched(x.shape[:-2], at[:rank]) for x in (a, b))
        return dot([a._at([*left, *row, k]), b._at([*right, k, *column])], [k])

    shape, loops = list(extents.values()), list(extents)

    def with_numpy(array: Any) -> Any:
        return (array(a) @ array(b)).astype(np.result_type(a.dtype, b.dtype), copy=False)

    return Formula("matmul", shape, element, loops, with_numpy, fits + batches_fit)


def reduced(
    op: str, combine: Callable[..., Value], x: Tensor, axes: AxisNumbers, keepdims: bool, *others: Tensor
) -> Formula:
    """`combine` is given an element of `x`, one of each of `others`, which have the result's shape, and the loops."""
    given = range(x.ndim) if axes is None else listed(axes)
    gone = sorted({axis_of(n, x.ndim, op) for n in given})
    if len(gone) < len(given):
        raise LabkitError(f"{op} got an axis twice in {axes}. List each once.")
    loops = {n: axis("k" if len(gone) == 1 else f"k{n}", x.shape[n]) for n in gone}
    kept = [n for n in range(x.ndim) if keepdims or n not in gone]

    def element(*at: Value) -> Value:
        by_axis = dict(zip(kept, at, strict=True)) | loops
        indices = [by_axis[n] for n in range(x.ndim)]
        terms = x._at(indices), *(other._at(at) for other in others)
        return combine(*terms, list(loops.values()) or [axis("k", 1)])

    return Formula(op, [1 if n in gone else x.shape[n] for n in kept], element)


def _averaged(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if kind_of(dtype) in "fc" else np.dtype("float64")


def _count(loops: Sequence[Value]) -> Any:
    return public(alg.product([node.extent for node in map(node_of, loops) if isinstance(node, Var)]))


def wide_mean(term: Value, loops: Sequence[Value]) -> Value:
    """The mean, before that of 16-bit floats is rounded back to their type."""
    return operate("divide", reduce_sum(term.astype(_wide(_averaged(term.dtype))), loops), _count(loops))


def mean(term: Value, loops: Sequence[Value]) -> Value:
    return wide_mean(term, loops).astype(_averaged(term.dtype))


def spread(root: bool, ddof: int, term: Value, centre: Value, loops: Sequence[Value]) -> Value:
    """The variance about `centre`, or its `root`."""
    gap = term.astype(centre.dtype) - centre
    variance = reduce_sum(gap * gap, loops) / maximum(_count(loops) - ddof, 0)
    return (operate("sqrt", variance) if root else variance).astype(_averaged(term.dtype))
