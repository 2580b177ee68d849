"""Operators that compute: products, reductions, softmax, convolution and blur."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Annotated, Any

import numpy as np

from labkit.arguments import Name, at_least, checked
from labkit.errors import LabkitError, listed
from labkit.frontend.expressions import tensors
from labkit.frontend.expressions.tensors import Tensor
from labkit.frontend.values import Value, exp, maximum, minimum, node_of
from labkit.ir.dtypes import is_float
from labkit.ir.expr import Reduce, Var
from labkit.ops import movement
from labkit.ops.images import Layout, LayoutName, window_positions
from labkit.ops.shapes import Margins, Window, axis_of, margins, of_rank, pair, same, stage

# Each tap of a blur is a term of the source.
Radius = Annotated[int, at_least(0, 1024)]
AxisNumbers = int | Sequence[int] | None


def _dot(a: Value, b: Value, axes: Sequence[Value]) -> Value:
    """A sum of products in numpy's result type. float16 is multiplied and added as float32."""
    result = np.result_type(a.dtype, b.dtype)
    wide = np.dtype("float32") if result == np.float16 else result
    loops = tuple(node for node in map(node_of, axes) if isinstance(node, Var))
    return Value(Reduce("add", node_of(a.astype(wide) * b.astype(wide)), loops)).astype(result)


@checked
def matmul(a: Tensor, b: Tensor, *, name: Name | None = None) -> Tensor:
    """numpy's `matmul`: batches broadcast, and either side may be a vector."""
    if not a.ndim or not b.ndim or not same(a.shape[-1], b.shape[-2:][0]):
        raise LabkitError(
            f"matmul cannot multiply shapes {a.shape} and {b.shape}: the inner extents must be equal."
        )
    rank = builtins.max(a.ndim, b.ndim, 2) - 2
    batches = [(1,) * (rank - len(x.shape[:-2])) + x.shape[:-2] for x in (a, b)]
    if not all(same(m, n) or same(m, 1) or same(n, 1) for m, n in zip(*batches, strict=True)):
        raise LabkitError(f"matmul cannot broadcast the batches of shapes {a.shape} and {b.shape}.")
    batch_shape = [q if same(p, 1) else p for p, q in zip(*batches, strict=True)]
    extents = {f"b{n}" if rank > 1 else "b": extent for n, extent in enumerate(batch_shape)}
    extents |= ({"i": a.shape[-2]} if a.ndim > 1 else {}) | ({"j": b.shape[-1]} if b.ndim > 1 else {})
    k = tensors.axis("k", a.shape[-1])

    def batch(x: Tensor, at: tuple[Value, ...]) -> list[Any]:
        own = x.shape[:-2]
        indices = at[rank - len(own) : rank]
        return [0 if same(extent, 1) else i for extent, i in zip(own, indices, strict=True)]

    def element(*at: Value) -> Value:
        row, column = [at[rank]] if a.ndim > 1 else [], [at[-1]] if b.ndim > 1 else []
        return _dot(a[(*batch(a, at), *row, k)], b[(*batch(b, at), k, *column)], [k])

    shape, loops = list(extents.values()), list(extents)
    return stage("matmul", name, shape, element, loops, lambda array: np.asarray(array(a) @ array(b)))


def _reduction(
    op: str, combine: Callable[..., Value], x: Tensor, axis: Any, keepdims: bool, name: str | None
) -> Tensor:
    given = range(x.ndim) if axis is None else listed(axis)
    gone = sorted({axis_of(n, x.ndim, op) for n in given})
    if len(gone) < len(given):
        raise LabkitError(f"{op} got an axis twice in {axis}.")
    loops = {n: tensors.axis("k" if len(gone) == 1 else f"k{n}", x.shape[n]) for n in gone}
    kept = [n for n in range(x.ndim) if keepdims or n not in gone]

    def element(*at: Value) -> Value:
        indices = dict(zip(kept, at, strict=True)) | loops
        term = x[tuple(indices[n] for n in range(x.ndim))]
        return combine(term, list(loops.values()) or tensors.axis("k", 1))

    return stage(op, name, [1 if n in gone else x.shape[n] for n in kept], element)


@checked
def sum(x: Tensor, axis: AxisNumbers = None, keepdims: bool = False, *, name: Name | None = None) -> Tensor:
    """numpy's `sum`."""
    return _reduction("sum", tensors.reduce_sum, x, axis, keepdims, name)


@checked
def max(x: Tensor, axis: AxisNumbers = None, keepdims: bool = False, *, name: Name | None = None) -> Tensor:
    """numpy's `max`."""
    return _reduction("max", tensors.reduce_max, x, axis, keepdims, name)


@checked
def min(x: Tensor, axis: AxisNumbers = None, keepdims: bool = False, *, name: Name | None = None) -> Tensor:
    """numpy's `min`."""
    return _reduction("min", tensors.reduce_min, x, axis, keepdims, name)


@checked
def softmax(x: Tensor, axis: int = -1, *, name: Name | None = None) -> Tensor:
    """ONNX's `Softmax`. Its stages are <name>_max, <name>_exp and <name>_sum."""
    cut = axis_of(axis, x.ndim, "softmax")
    if not is_float(x.dtype):
        raise LabkitError(f"softmax needs floats, but {x.name} is {x.dtype}. Convert it with .astype.")
    if same(x.shape[cut], 0):
        return stage("softmax", name, x.shape, lambda *at: x[at])
    wide = np.promote_types(x.dtype, "float32")

    def row(at: tuple[Value, ...]) -> tuple[Value, ...]:
        return at[:cut] + at[cut + 1 :]

    top = _reduction("softmax_max", tensors.reduce_max, x, cut, False, name and f"{name}_max")
    top._may_reduce_nothing = True
    powers = stage(
        "softmax_exp", name and f"{name}_exp", x.shape, lambda *at: exp(x[at].astype(wide) - top[row(at)])
    )
    total = _reduction("softmax_sum", tensors.reduce_sum, powers, cut, False, name and f"{name}_sum")
    return stage("softmax", name, x.shape, lambda *at: (powers[at] / total[row(at)]).astype(x.dtype))


@checked
def conv2d(
    x: Tensor,
    w: Tensor,
    stride: Window = 1,
    pad: Margins = 0,
    dilation: Window = 1,
    layout: LayoutName = "NCHW",
    *,
    name: Name | None = None,
) -> Tensor:
    """ONNX's `Conv`, without groups or bias. Weights are (out, in, height, width) in either layout."""
    way = Layout(layout)
    batch, channels, *size = way.nchw(of_rank(x, "conv2d", 4).shape)
    filters, depth, *kernel = of_rank(w, "conv2d", 4).shape
    if not same(channels, depth):
        raise LabkitError(
            f"{x.name} has {channels} channels in {layout}, but {w.name} expects {depth}. Weights are (out, "
            "in, height, width)."
        )
    rows, columns = window_positions(tuple(size), tuple(kernel), stride, pad, dilation, "conv2d")
    (sh, sw), (dh, dw) = pair(stride), pair(dilation)
    above, beside = margins(pad)
    if any(above + beside):
        x = movement.pad(x, way.order((0, 0), (0, 0), above, beside), name=name and f"{name}_pad")
    k, dy, dx = tensors.axis("k", depth), tensors.axis("dy", kernel[0]), tensors.axis("dx", kernel[1])

    def element(n: Value, c: Value, h: Value, z: Value) -> Value:
        return _dot(x[way.order(n, k, h * sh + dy * dh, z * sw + dx * dw)], w[c, k, dy, dx], [k, dy, dx])

    return way.stage("conv2d", name, (batch, filters, rows, columns), element)


@checked
def blur(x: Tensor, radius: Radius = 1, *, name: Name | None = None) -> Tensor:
    """A binomial blur of the last two axes, with edges repeated: the stage <name>_x across, then down."""
    if x.ndim < 2 or not is_float(x.dtype):
        raise LabkitError(
            f"blur needs floats with two axes or more, but {x.name} is {x.dtype} with shape {x.shape}."
        )
    taps = 2 * radius

    def along(source: Tensor, axis: int) -> Callable[..., Value]:
        def tap(at: tuple[Value, ...], n: int) -> Value:
            moved = minimum(maximum(at[axis] + (n - radius), 0), x.shape[axis] - 1)
            weight: float = math.comb(taps, n) / 2**taps
            return source[(*at[:axis], moved, *at[axis + 1 :])] * weight

        return lambda *at: reduce(lambda a, b: a + b, (tap(at, n) for n in range(taps + 1)))

    across = stage("blur_x", name and f"{name}_x", x.shape, along(x, x.ndim - 1))
    return stage("blur", name, x.shape, along(across, x.ndim - 2))
