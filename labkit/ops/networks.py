"""Layers of neural networks: convolution, pooling and normalization."""

from __future__ import annotations

import math
from typing import Annotated, Any

import numpy as np

from labkit.arguments import Name, Positive, Takes, checked
from labkit.errors import LabkitError
from labkit.frontend.expressions import reductions, tensors
from labkit.frontend.expressions.formulas import Formula
from labkit.frontend.expressions.functions import rsqrt
from labkit.frontend.expressions.reductions import dot
from labkit.frontend.expressions.shapes import axis_of, matching, same, stretched
from labkit.frontend.expressions.tensors import Tensor
from labkit.frontend.values import Value, node_of, value_of
from labkit.ir.dtypes import dtype_info, is_complex, is_float
from labkit.ir.stmt import Requirement
from labkit.ops import movement
from labkit.ops.images import Layout, LayoutName, window_positions, windows_of
from labkit.ops.shapes import Margins, Window, known, margins, of_rank, pair


def _is_epsilon(eps: Any) -> bool:
    if isinstance(eps, Value):
        return not node_of(eps).vars
    number = eps.item() if isinstance(eps, np.generic) else eps
    return type(number) in (int, float) and 0 <= number < 2**63


Epsilon = Annotated[Any, Takes("a number, 0 or more, or an lk.scalar", _is_epsilon)]


def _padded(x: Tensor, way: Layout, pad: Margins, value: Any, name: str | None) -> Tensor:
    above, beside = margins(pad)
    if not any(above + beside):
        return x
    return movement.pad(x, way.order((0, 0), (0, 0), above, beside), value=value, name=name and f"{name}_pad")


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
    groups: Positive = 1,
) -> Tensor:
    """ONNX's `Conv`, without bias. Weights are (out, in // groups, height, width) in either layout."""
    way = Layout(layout)
    batch, channels, *size = way.nchw(of_rank(x, "conv2d", 4).shape)
    filters, depth, *kernel = of_rank(w, "conv2d", 4).shape
    if not same(channels, depth * groups):
        each = f" in each of {groups} groups" * (groups > 1)
        raise LabkitError(
            f"{x.name} has {channels} channels in {layout}, but {w.name} expects {depth}{each}. Weights are "
            f"(out, in{' // groups' * (groups > 1)}, height, width). With groups=, a filter sees only its "
            "group's channels."
        )
    if groups > 1 and known(filters, "conv2d with groups") % groups:
        raise LabkitError(
            f"{w.name} has {filters} filters, which {groups} groups cannot share equally. Give it a multiple of "
            f"{groups}."
        )
    rows, columns = window_positions(tuple(size), tuple(kernel), stride, pad, dilation, "conv2d")
    (sh, sw), (dh, dw) = pair(stride), pair(dilation)
    x = _padded(x, way, pad, 0, name)
    k, dy, dx = map(reductions.axis, ("k", "dy", "dx"), (depth, *kernel))

    def element(n: Value, c: Value, h: Value, z: Value) -> Value:
        own = c // max(filters // groups, 1) * depth + k if groups > 1 else k
        return dot([x[way.order(n, own, h * sh + dy * dh, z * sw + dx * dw)], w[c, k, dy, dx]], [k, dy, dx])

    def with_numpy(array: Any) -> Any:
        dtype = np.result_type(x.dtype, w.dtype)
        images, weights = (array(t).astype(dtype_info(dtype).compute, copy=False) for t in (x, w))
        windows = windows_of(way.view(images), weights.shape[2:], stride, dilation)
        count, _, *positions = windows.shape[:4]
        windows = windows.reshape(count, groups, weights.shape[1], *windows.shape[2:])
        weights = weights.reshape(groups, filters // groups, *weights.shape[1:])
        made = np.einsum("ngkhwyx,gckyx->ngchw", windows, weights, optimize=True)
        return made.reshape(count, filters, *positions).transpose(way.order(*range(4))).astype(dtype, "C")

    shape = batch, filters, rows, columns
    return way.stage("conv2d", name, shape, element, with_numpy if groups > 1 else None)


def _least(dtype: np.dtype[Any]) -> Any:
    return -math.inf if is_float(dtype) else False if dtype.kind == "b" else np.iinfo(dtype).min


@checked
def max_pool(
    x: Tensor,
    kernel: Window,
    stride: Window,
    pad: Margins = 0,
    dilation: Window = 1,
    layout: LayoutName = "NCHW",
    *,
    name: Name | None = None,
) -> Tensor:
    """ONNX's `MaxPool`. A window that does not fit is left out, and padding is never the largest."""
    way, sides = Layout(layout), pair(kernel)
    batch, channels, *size = way.nchw(of_rank(x, "max_pool", 4).shape)
    if is_complex(x.dtype.name):
        raise LabkitError(f"max_pool needs real numbers, but {x.name} is {x.dtype}. Use two real tensors.")
    rows, columns = window_positions(tuple(size), sides, stride, pad, dilation, "max_pool")
    (sh, sw), (dh, dw) = pair(stride), pair(dilation)
    most = [(side - 1) * gap for side, gap in zip(sides, (dh, dw), strict=True)]
    if any(max(margin) > limit for margin, limit in zip(margins(pad), most, strict=True)):
        raise LabkitError(
            f"with pad={pad}, a window of max_pool would hold only padding. Pad by at most {tuple(most)}."
        )
    x = _padded(x, way, pad, _least(x.dtype), name)
    dy, dx = map(reductions.axis, ("dy", "dx"), sides)

    def element(n: Value, c: Value, h: Value, z: Value) -> Value:
        return reductions.reduce_max(x[way.order(n, c, h * sh + dy * dh, z * sw + dx * dw)], dy, dx)

    def with_numpy(array: Any) -> Any:
        """Tap by tap, since numpy is slow to reduce over short axes."""
        windows = windows_of(way.view(array(x)), sides, stride, dilation).transpose(
            4, 5, *way.order(*range(4))
        )
        largest = windows[0, 0].copy()
        for tap in list(np.ndindex(sides))[1:]:
            np.maximum(largest, windows[tap], out=largest)
        return largest

    return way.stage("max_pool", name, (batch, channels, rows, columns), element, with_numpy)


def _fitting(part: Tensor, role: str, x: Tensor) -> list[Requirement]:
    """`part` must broadcast to the shape of `x`."""
    refusal = (
        f"layer_norm's {role} {part.name} has shape {part.shape}, which does not broadcast to the {x.shape} of "
        f"{x.name}. Give it the shape of the axes that are normalized."
    )
    if part.ndim > x.ndim:
        raise LabkitError(refusal)
    pairs = zip(part.shape[::-1], x.shape[::-1], strict=False)
    return [test for own, wanted in pairs if not same(own, 1) for test in matching(own, wanted, refusal)]


@checked
def layer_norm(
    x: Tensor,
    gain: Tensor,
    bias: Tensor | None,
    eps: Epsilon = 1e-5,
    *,
    axis: int = -1,
    name: Name | None = None,
) -> Tensor:
    """ONNX's `LayerNormalization`, over the axes from `axis` on. Its stages are <name>_mean and <name>_scale.

    16-bit floats are worked on as float32, and rounded once.
    """
    parts = {"gain": gain} | ({} if bias is None else {"bias": bias})
    for part in (x, *parts.values()):
        if not is_float(part.dtype):
            raise LabkitError(
                f"layer_norm needs floats, but {part.name} is {part.dtype}. Convert it with .astype."
            )
    if not x.ndim:
        raise LabkitError(
            f"layer_norm needs an axis to normalize, and {x.name} has none. Use {x.name}[None]."
        )
    cut, wide = axis_of(axis, x.ndim, "layer_norm"), dtype_info(x.dtype).compute
    fits = [test for role, part in parts.items() for test in _fitting(part, role, x)]
    axes = tuple(range(cut, x.ndim))

    def mean_of(term: Value, loops: list[Value]) -> Value:
        return reductions.mean(term.astype(wide), loops)

    def scale_of(term: Value, centre: Value, loops: list[Value]) -> Value:
        variance = reductions.spread(False, 0, term.astype(wide), centre, loops)
        scale: Value = rsqrt(variance + value_of(eps).astype(wide))
        return scale

    mean = tensors.stage(
        reductions.reduced("layer_norm_mean", mean_of, x, axes, False), name and f"{name}_mean"
    )
    spread = reductions.reduced("layer_norm_scale", scale_of, x, axes, False, mean)
    scale = tensors.stage(spread, name and f"{name}_scale")

    def element(*at: Value) -> Value:
        factor, *shift = (part._at(stretched(part.shape, at)).astype(wide) for part in parts.values())
        scaled = (x._at(at).astype(wide) - mean._at(at[:cut])) * scale._at(at[:cut]) * factor
        return (scaled + shift[0] if shift else scaled).astype(x.dtype)

    def with_numpy(array: Any) -> Any:
        made = np.subtract(array(x), np.expand_dims(array(mean), axes), dtype=wide)
        made *= np.expand_dims(array(scale), axes)
        for op, part in zip((np.multiply, np.add), parts.values(), strict=False):
            op(made, array(part).astype(wide, copy=False), out=made)
        return made.astype(x.dtype, copy=False)

    return tensors.stage(Formula("layer_norm", x.shape, element, None, with_numpy, fits), name)
