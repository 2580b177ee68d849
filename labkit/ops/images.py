"""Operators that move the elements of a batch of images, in NCHW or NHWC."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from labkit.arguments import Name, checked
from labkit.errors import LabkitError
from labkit.frontend.expressions.shapes import same, unravel
from labkit.frontend.expressions.tensors import Tensor
from labkit.frontend.values import Value, where
from labkit.ops.shapes import Margins, Sides, Window, known, margins, of_rank, pair, stage

LayoutName = Literal["NCHW", "NHWC"]


class Layout:
    """Lets an operator be written once, in (n, c, h, w), for either layout."""

    def __init__(self, layout: LayoutName) -> None:
        self.letters = layout.lower()

    def order(self, *nchw: Any) -> tuple[Any, ...]:
        return tuple(nchw["nchw".index(letter)] for letter in self.letters)

    def nchw(self, own: Any) -> tuple[Any, ...]:
        return tuple(own[self.letters.index(letter)] for letter in "nchw")

    def stage(
        self, op: str, name: str | None, shape: Sequence[Any], function: Callable[..., Any], numpy: Any = None
    ) -> Tensor:
        return stage(op, name, self.order(*shape), lambda *at: function(*self.nchw(at)), self.letters, numpy)

    def read_padded(self, x: Tensor, n: Any, c: Any, h: Value, w: Value) -> Value:
        height, width = self.nchw(x.shape)[2:]
        inside = (h >= 0) & (h < height) & (w >= 0) & (w < width)
        return where(inside, x[self.order(n, c, h, w)], np.zeros((), x.dtype))

    def shuffled(self, images: Any, split: tuple[int, ...], axes: str, result: str) -> Any:
        """numpy's way: view NCHW `images` with the named axes, regroup them as in `result`, and copy."""
        groups = self.order(*result.split())
        moved = images.reshape(split).transpose([axes.index(letter) for group in groups for letter in group])
        shape = [math.prod(split[axes.index(letter)] for letter in group) for group in groups]
        return np.ascontiguousarray(moved).reshape(shape)

    def view(self, array: Any) -> Any:
        return array.transpose(self.nchw(range(4)))


def _divided(extent: Any, by: int, what: str, op: str) -> int:
    if known(extent, op) % by:
        raise LabkitError(
            f"{op} needs {what} ({extent}) to be a multiple of {by}. Pad it, or change the block."
        )
    return int(extent // by)


@checked
def space_to_depth(
    x: Tensor, block: Window, layout: LayoutName = "NHWC", *, name: Name | None = None
) -> Tensor:
    """TensorFlow's `space_to_depth`: each block of pixels becomes channels."""
    op, way, (bh, bw) = "space_to_depth", Layout(layout), pair(block)
    batch, channels, height, width = way.nchw(of_rank(x, op, 4).shape)
    rows, columns = _divided(height, bh, "the height", op), _divided(width, bw, "the width", op)

    def element(n: Value, c: Value, h: Value, w: Value) -> Any:
        dy, dx, own = unravel(c, (bh, bw, channels))
        return x[way.order(n, own, h * bh + dy, w * bw + dx)]

    def with_numpy(array: Any) -> Any:
        images = way.view(array(x))
        return way.shuffled(images, (*images.shape[:2], rows, bh, columns, bw), "nchywx", "n yxc h w")

    return way.stage(op, name, (batch, channels * bh * bw, rows, columns), element, with_numpy)


@checked
def depth_to_space(
    x: Tensor, block: Window, layout: LayoutName = "NHWC", *, name: Name | None = None
) -> Tensor:
    """TensorFlow's `depth_to_space`, the inverse of `space_to_depth`."""
    op, way, (bh, bw) = "depth_to_space", Layout(layout), pair(block)
    batch, depth, height, width = way.nchw(of_rank(x, op, 4).shape)
    channels = _divided(depth, bh * bw, "the channels", op)

    def element(n: Value, c: Value, h: Value, w: Value) -> Any:
        return x[way.order(n, (h % bh * bw + w % bw) * channels + c, h // bh, w // bw)]

    def with_numpy(array: Any) -> Any:
        images = way.view(array(x))
        return way.shuffled(images, (len(images), bh, bw, channels, *images.shape[2:]), "nyxchw", "n c hy wx")

    return way.stage(op, name, (batch, channels, height * bh, width * bw), element, with_numpy)


@checked
def space_to_batch(
    x: Tensor, block: Window, pads: Margins = 0, layout: LayoutName = "NHWC", *, name: Name | None = None
) -> Tensor:
    """TensorFlow's `space_to_batch`. `pads` is ((top, bottom), (left, right)), filled with zeros."""
    op, way, (bh, bw) = "space_to_batch", Layout(layout), pair(block)
    above, beside = margins(pads)
    batch, channels, height, width = way.nchw(of_rank(x, op, 4).shape)
    rows = _divided(height + sum(above), bh, "the padded height", op)
    columns = _divided(width + sum(beside), bw, "the padded width", op)

    def element(n: Value, c: Value, h: Value, w: Value) -> Value:
        dy, dx, own = unravel(n, (bh, bw, batch))
        return way.read_padded(x, own, c, h * bh + dy - above[0], w * bw + dx - beside[0])

    def with_numpy(array: Any) -> Any:
        widths = way.order((0, 0), (0, 0), above, beside)
        images = way.view(np.pad(array(x), widths) if any(above + beside) else array(x))
        return way.shuffled(images, (*images.shape[:2], rows, bh, columns, bw), "nchywx", "yxn c h w")

    return way.stage(op, name, (batch * bh * bw, channels, rows, columns), element, with_numpy)


@checked
def batch_to_space(
    x: Tensor, block: Window, crops: Margins = 0, layout: LayoutName = "NHWC", *, name: Name | None = None
) -> Tensor:
    """TensorFlow's `batch_to_space`, the inverse of `space_to_batch`."""
    op, way, (bh, bw) = "batch_to_space", Layout(layout), pair(block)
    above, beside = margins(crops)
    images, channels, height, width = way.nchw(of_rank(x, op, 4).shape)
    batch = _divided(images, bh * bw, "the batch", op)
    rows, columns = known(height, op) * bh - sum(above), known(width, op) * bw - sum(beside)
    if min(rows, columns) < 0:
        raise LabkitError(
            f"crops {crops} remove more than the {height * bh} x {width * bw} pixels that there are."
        )

    def element(n: Value, c: Value, h: Value, w: Value) -> Any:
        y, z = h + above[0], w + beside[0]
        return x[way.order((y % bh * bw + z % bw) * batch + n, c, y // bh, z // bw)]

    def with_numpy(array: Any) -> Any:
        view = way.view(array(x))
        full = way.shuffled(view, (bh, bw, batch, *view.shape[1:]), "yxnchw", "n c hy wx")
        down, across = slice(above[0], above[0] + rows), slice(beside[0], beside[0] + columns)
        return np.ascontiguousarray(full[way.order(slice(None), slice(None), down, across)])

    return way.stage(op, name, (batch, channels, rows, columns), element, with_numpy)


def window_positions(
    size: tuple[Any, ...], kernel: tuple[Any, ...], stride: Window, pad: Margins, dilation: Window, op: str
) -> tuple[Any, ...]:
    """How many times a window fits down and across."""
    parts = zip(size, kernel, pair(stride), margins(pad), pair(dilation), strict=True)
    counts = tuple(
        (extent + sum(sides) - (k - 1) * gap - 1) // step + 1 for extent, k, step, sides, gap in parts
    )
    if any(isinstance(n, int) and n < 1 for n in counts):
        raise LabkitError(
            f"{op}'s window of {kernel}, dilated by {dilation}, is larger than the padded image of {size}."
        )
    return counts


def windows_of(images: Any, kernel: tuple[int, ...], stride: Window, dilation: Window) -> Any:
    """A view of NCHW `images` with the axes (n, c, row, column, dy, dx)."""
    (sh, sw), (dh, dw) = pair(stride), pair(dilation)
    spans = [(k - 1) * gap + 1 for k, gap in zip(kernel, (dh, dw), strict=True)]
    return np.lib.stride_tricks.sliding_window_view(images, spans, (2, 3))[:, :, ::sh, ::sw, ::dh, ::dw]


@checked
def im2col(
    x: Tensor,
    kernel: Window,
    stride: Window = 1,
    pad: Margins = 0,
    dilation: Window = 1,
    layout: LayoutName = "NCHW",
    *,
    name: Name | None = None,
) -> Tensor:
    """Every window as a row: (batch, positions, patch). A patch runs in the layout's own order."""
    way, (kh, kw) = Layout(layout), pair(kernel)
    batch, channels, *size = way.nchw(of_rank(x, "im2col", 4).shape)
    rows, columns = window_positions(tuple(size), (kh, kw), stride, pad, dilation, "im2col")
    (sh, sw), (dh, dw) = pair(stride), pair(dilation)
    above, beside = margins(pad)

    def element(n: Value, position: Value, patch: Value) -> Value:
        h, w = unravel(position, (rows, columns))
        _, c, dy, dx = way.nchw([0, *unravel(patch, way.order(0, channels, kh, kw)[1:])])
        return way.read_padded(x, n, c, h * sh + dy * dh - above[0], w * sw + dx * dw - beside[0])

    def with_numpy(array: Any) -> Any:
        images = way.view(np.pad(array(x), way.order((0, 0), (0, 0), above, beside)))
        moved = windows_of(images, (kh, kw), stride, dilation).transpose(0, 2, 3, *way.order(0, 1, 4, 5)[1:])
        positions = moved.shape[1] * moved.shape[2]
        return np.ascontiguousarray(moved).reshape(len(moved), positions, images.shape[1] * kh * kw)

    shape = batch, rows * columns, channels * kh * kw
    return stage("im2col", name, shape, element, ("n", "position", "patch"), with_numpy)


@checked
def col2im(x: Tensor, size: Sides, layout: LayoutName = "NCHW", *, name: Name | None = None) -> Tensor:
    """Puts a (batch, positions, channels) product back as images of `size`. Nothing is summed."""
    way, (height, width) = Layout(layout), pair(size)
    batch, positions, channels = of_rank(x, "col2im", 3).shape
    if not same(positions, height * width):
        raise LabkitError(
            f"{x.name} has {positions} positions, but an image of {height} x {width} has {height * width}."
        )
    shape = batch, channels, height, width
    return way.stage("col2im", name, shape, lambda n, c, h, w: x[n, h * width + w, c])
