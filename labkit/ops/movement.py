"""Operators that only move elements, for any rank."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from functools import reduce
from typing import Annotated, Any, Literal

import numpy as np

from labkit.arguments import Count, Name, Takes, checked, shown
from labkit.errors import LabkitError, listed
from labkit.frontend.expressions import tensors, views
from labkit.frontend.expressions.shapes import Shape, axis_of, unravel
from labkit.frontend.expressions.tensors import Tensor
from labkit.frontend.values import Value, maximum, minimum, value_of, where
from labkit.ir import dtypes
from labkit.ops.shapes import known, stage

Mode = Literal["constant", "edge", "reflect", "symmetric"]
Widths = Annotated[
    Count | Sequence[Count | Sequence[Count]],
    Takes("a whole number of at least 0, (before, after), or such a pair for each axis"),
]


def _is_scalar(x: Any) -> bool:
    return isinstance(x, numbers.Number | Value) or (
        isinstance(x, np.generic | np.ndarray | Tensor) and not x.ndim
    )


Filler = Annotated[Any, Takes("a number or an lk.scalar", _is_scalar)]


def _element(value: Any, dtype: Any) -> Any:
    """A pad or fill value, converted as numpy would, so that one of the right type keeps its bits."""
    if isinstance(value, Value | Tensor):
        return value_of(value).astype(dtype)
    try:
        return value_of(np.full((), value, dtype))
    except (OverflowError, TypeError, ValueError):
        raise LabkitError(f"{shown(value)} is not a value of {dtype}. Pass one number that fits.") from None


@checked
def fill(shape: Shape, value: Filler, dtype: Any = "float32", *, name: Name | None = None) -> Tensor:
    """numpy's `full`. The value may be an `lk.scalar`."""
    element = _element(value, dtypes.named(dtype))
    return stage("fill", name, listed(shape), lambda *_: element)


@checked
def permute(x: Tensor, axes: Sequence[int] | None = None, *, name: Name | None = None) -> Tensor:
    """numpy's `transpose`."""
    return tensors.stage(views.transpose("permute", x, axes), name)


@checked
def flatten(x: Tensor, axis: int = 1, *, name: Name | None = None) -> Tensor:
    """ONNX's `Flatten`: the axes before `axis` become rows, and the rest columns."""
    cut = axis_of(axis, x.ndim, "flatten", end=1)
    head, tail = x.shape[:cut], x.shape[cut:]

    def element(i: Value, j: Value) -> Any:
        return x[(*unravel(i, head), *unravel(j, tail))]

    def with_numpy(array: Any) -> Any:
        return array(x).reshape(math.prod(array(x).shape[:cut]), math.prod(array(x).shape[cut:])).copy()

    return stage("flatten", name, (math.prod(head), math.prod(tail)), element, numpy=with_numpy)


@checked
def tile(x: Tensor, reps: Count | Sequence[Count], *, name: Name | None = None) -> Tensor:
    """numpy's `tile`."""
    times = listed(reps)
    rank = max(x.ndim, len(times))
    shape = (1,) * (rank - x.ndim) + x.shape
    tiled = [extent * n for extent, n in zip(shape, [1] * (rank - len(times)) + times, strict=True)]

    def element(*at: Value) -> Any:
        own = at[rank - x.ndim :]
        return x[tuple(unravel(i, (0, extent))[1] for i, extent in zip(own, x.shape, strict=True))]

    return stage("tile", name, tiled, element, numpy=lambda array: np.tile(array(x), times))


def _folded(at: Value, extent: Any, mode: str) -> Any:
    """Where an index beyond the edge finds its element."""
    if mode == "edge":
        return minimum(maximum(at, 0), extent - 1)
    period = 2 * known(extent, f"pad with mode={mode!r}") - (2 if mode == "reflect" else 0)
    turn = at % max(period, 1)
    return where(turn < extent, turn, period - turn - (mode == "symmetric") * 1)


@checked
def pad(
    x: Tensor, widths: Widths, mode: Mode = "constant", value: Filler = 0, *, name: Name | None = None
) -> Tensor:
    """numpy's `pad`, with the modes constant, edge, reflect and symmetric."""
    try:
        sides = np.broadcast_to(np.array(widths), (x.ndim, 2)).tolist()
    except ValueError:
        raise LabkitError(
            f"pad needs (before, after) for each of {x.name}'s {x.ndim} axes, not {widths!r}."
        ) from None
    padded = [n for n, two in enumerate(sides) if any(two)]
    if mode != "constant" and any(isinstance(x.shape[n], int) and not x.shape[n] for n in padded):
        raise LabkitError(
            f"an empty axis has no edge to repeat, so mode={mode!r} cannot pad it. Use 'constant'."
        )
    filler = _element(value, x.dtype)

    def element(*at: Value) -> Value:
        inner = [i - before for i, (before, _) in zip(at, sides, strict=True)]
        tests = (test for n in padded for test in (inner[n] >= 0, inner[n] < x.shape[n]))
        inside = reduce(lambda a, b: a & b, tests, value_of(True))
        if mode == "constant":
            return where(inside, x[tuple(inner)], filler)
        outer = [_folded(i, x.shape[n], mode) if n in padded else i for n, i in enumerate(inner)]
        return where(inside, x[tuple(inner)], x[tuple(outer)])  # the first read is the one that vectorizes

    def with_numpy(array: Any) -> Any:
        options: dict[str, Any] = {"constant_values": value} if mode == "constant" else {}
        return np.pad(array(x), sides, mode, **options)

    shape = [extent + sum(two) for extent, two in zip(x.shape, sides, strict=True)]
    numpy = None if isinstance(value, Value | Tensor) or not x.ndim else with_numpy
    return stage("pad", name, shape, element, numpy=numpy)


@checked
def gather(x: Tensor, indices: Tensor, axis: int = 0, *, name: Name | None = None) -> Tensor:
    """numpy's `take`. A negative index counts from the end, and one out of range raises an error."""
    cut = axis_of(axis, x.ndim, "gather")
    if indices.dtype.kind not in "iu":
        raise LabkitError(f"gather needs integer indices, but {indices.name} is {indices.dtype}.")
    end = cut + indices.ndim

    def element(*at: Value) -> Any:
        return x[(*at[:cut], indices[at[cut:end]], *at[end:])]

    shape = (*x.shape[:cut], *indices.shape, *x.shape[cut + 1 :])
    return stage("gather", name, shape, element, numpy=lambda array: np.take(array(x), array(indices), cut))


@checked
def strided_slice(
    x: Tensor,
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int] | None = None,
    begin_mask: int = 0,
    end_mask: int = 0,
    shrink_axis_mask: int = 0,
    *,
    name: Name | None = None,
) -> Tensor:
    """TensorFlow's `strided_slice`. Bit n of a mask applies to axis n."""
    strides = [1] * len(begin) if strides is None else strides
    if not len(begin) == len(end) == len(strides) <= x.ndim:
        raise LabkitError(f"begin, end and strides need the same length, at most {x.ndim}.")
    picks: list[range | int] = []
    for n, (first, last, step) in enumerate(zip(begin, end, strides, strict=True)):
        every = range(known(x.shape[n], "strided_slice"))
        if not step:
            raise LabkitError("a stride cannot be 0.")
        if not shrink_axis_mask >> n & 1:
            start = None if begin_mask >> n & 1 else first
            stop = None if end_mask >> n & 1 else last
            picks.append(every[start:stop:step])
        elif -len(every) <= first < len(every):
            picks.append(every[first])
        else:
            raise LabkitError(
                f"index {first} is out of range for axis {n} of {x.name}, which has {len(every)} elements."
            )

    def element(*at: Value) -> Any:
        rest = iter(at)
        return x[(*(p if isinstance(p, int) else p.start + next(rest) * p.step for p in picks), *rest)]

    shape = [*(len(p) for p in picks if isinstance(p, range)), *x.shape[len(picks) :]]
    return stage("strided_slice", name, shape, element)
