"""Operators that compute: products, reductions, softmax and blur."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Annotated, Any

import numpy as np

from labkit.arguments import Name, at_least, checked
from labkit.errors import LabkitError
from labkit.frontend.expressions import reductions, tensors
from labkit.frontend.expressions.functions import exp
from labkit.frontend.expressions.reductions import AxisNumbers
from labkit.frontend.expressions.shapes import axis_of, same
from labkit.frontend.expressions.tensors import Tensor
from labkit.frontend.values import Value, maximum, minimum
from labkit.ir.dtypes import is_float
from labkit.ops.shapes import stage

# Each tap of a blur is a term of the source.
Radius = Annotated[int, at_least(0, 1024)]


@checked
def matmul(a: Tensor, b: Tensor, *, name: Name | None = None) -> Tensor:
    """numpy's `matmul`: batches broadcast, and either side may be a vector."""
    return tensors.stage(reductions.matmul(a, b), name)


def _reduction(
    op: str, combine: Callable[..., Value], x: Tensor, axis: Any, keepdims: bool, name: str | None
) -> Tensor:
    return tensors.stage(reductions.reduced(op, combine, x, axis, keepdims), name)


@checked
def sum(x: Tensor, axis: AxisNumbers = None, keepdims: bool = False, *, name: Name | None = None) -> Tensor:
    """numpy's `sum`."""
    return _reduction("sum", reductions.reduce_sum, x, axis, keepdims, name)


@checked
def max(x: Tensor, axis: AxisNumbers = None, keepdims: bool = False, *, name: Name | None = None) -> Tensor:
    """numpy's `max`."""
    return _reduction("max", reductions.reduce_max, x, axis, keepdims, name)


@checked
def min(x: Tensor, axis: AxisNumbers = None, keepdims: bool = False, *, name: Name | None = None) -> Tensor:
    """numpy's `min`."""
    return _reduction("min", reductions.reduce_min, x, axis, keepdims, name)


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

    top = _reduction("softmax_max", reductions.reduce_max, x, cut, False, name and f"{name}_max")
    top._may_reduce_nothing = True
    powers = stage(
        "softmax_exp", name and f"{name}_exp", x.shape, lambda *at: exp(x[at].astype(wide) - top[row(at)])
    )
    total = _reduction("softmax_sum", reductions.reduce_sum, powers, cut, False, name and f"{name}_sum")
    return stage("softmax", name, x.shape, lambda *at: (powers[at] / total[row(at)]).astype(x.dtype))


@checked
def blur(x: Tensor, radius: Radius = 1, *, name: Name | None = None) -> Tensor:
    """A binomial blur of the last two axes, with edges repeated: the stage <name>_x across, then down."""
    if x.ndim < 2 or not is_float(x.dtype):
        raise LabkitError(
            f"blur needs floats with two axes or more, but {x.name} is {x.dtype} with shape {x.shape}."
        )
    taps = 2 * radius

    def along(source: Tensor, axis: int) -> Callable[..., Value]:
        def tap(at: tuple[Value, ...], n: int) -> Any:
            moved = minimum(maximum(at[axis] + (n - radius), 0), x.shape[axis] - 1)
            weight: float = math.comb(taps, n) / 2**taps
            return source[(*at[:axis], moved, *at[axis + 1 :])] * weight

        return lambda *at: reduce(lambda a, b: a + b, (tap(at, n) for n in range(taps + 1)))

    across = stage("blur_x", name and f"{name}_x", x.shape, along(x, x.ndim - 1))
    return stage("blur", name, x.shape, along(across, x.ndim - 2))
