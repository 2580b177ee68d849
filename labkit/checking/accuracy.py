"""How far one float operation may be from exact, on a device that meets its language's specification."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from labkit.ir.dtypes import dtype_info, float_limits, is_half, wide
from labkit.ir.target import Language

# OpenCL's full profile, in ulps. WGSL allows at least as much, and `_wgsl` adds the rest.
ULPS = {
    "divide": 2.5, "sqrt": 3, "exp": 3, "exp2": 3, "log": 3, "log2": 3, "log10": 3, "sin": 4, "cos": 4, "tan": 5,
    "sinh": 4, "cosh": 4, "tanh": 5, "arcsin": 4, "arccos": 4, "arctan": 5, "arctan2": 6, "power": 16,
    "floor_divide": 2, "remainder": 1, "rsqrt": 2, "expm1": 3, "log1p": 2, "erf": 16,
}  # fmt: skip
ROUGH_IN_WGSL = ("sin", "cos", "tan", "sinh", "tanh", "arcsin", "arccos", "arctan", "arctan2")
_NUMPY_ULPS = 4  # the reference is not exact either
_EPS = dtype_info("float32").eps


def ulps(result: Any, count: float = 1) -> Any:
    """Either neighbour of an exact value may be chosen, and a subnormal may be flushed to zero."""
    limits, size = float_limits(result.dtype), np.abs(wide(result))
    error = size * (count * float(limits.eps))
    if (subnormal := size < float(limits.tiny)).any():
        error = np.where(subnormal & (size > 0), float(limits.tiny), error)
    return error


def _wgsl(op: str, args: Sequence[Any], size: Any) -> Any:
    """What the accuracy table of WGSL allows in float32, beyond a few ulps of a result of this `size`."""
    x = np.abs(args[0])
    # The table ends at ±π. Beyond that, reducing the argument is taken to cost a few ulps of it.
    of_sine = 2.0**-11 + 4 * _EPS * x if op in ("sin", "cos", "tan") else 0
    match op:
        case "sin" | "cos":
            return of_sine
        case "tan":
            return (1 + size) * of_sine / np.maximum(np.abs(np.cos(x)) - of_sine, 0)
        case "arctan":
            return 4096 * _EPS * size
        case "arctan2":
            return np.where((x == 0) | (args[1] == 0), np.inf, 4096 * _EPS * size)
        case "arcsin" | "arccos":
            return 4096 * _EPS * size + 6.81e-5 + 4 * _EPS / np.sqrt(np.maximum(1 - x * x, _EPS))
        case "exp" | "exp2":
            return 2 * x * _EPS * size
        case "sinh" | "cosh":  # made of exp, which overflows first
            return np.where(x > 88, np.inf, (4 + 2 * x) * _EPS * np.cosh(x))
        case "tanh":  # sinh over cosh, which may overflow
            return np.where(x > 88, np.inf, np.maximum(1e-5, (10 + 4 * x) * _EPS))
        case "log" | "log2" | "log10":
            return 2.0**-21
        case "log1p":  # labkit's own, as is expm1: a series near 0, and beyond it the log of a rounded sum
            return 4 * _EPS * size
        case "expm1":
            return np.where(x > 0.5, (3 + 2 * x) * _EPS * np.exp(args[0]), 0)
        case "sqrt":  # one over the inverse root
            return 2 * _EPS * size
        case "power":  # exp2(y * log2(x))
            exponent = np.abs(args[1]) * (2.0**-21 + 6 * _EPS * np.abs(np.log2(x)))
            return np.where(size == 0, 0, exponent * size)
    return 0


def library_error(op: str, args: Sequence[Any], result: Any, language: Language) -> Any:
    """The error of one of the functions in `ULPS`. A 16-bit float is computed as float32, and then rounded."""
    error = ulps(result, 1 if is_half(result.dtype) else ULPS[op] + _NUMPY_ULPS)
    if not language.strict_floats and result.dtype != np.float64:
        error = error + _wgsl(op, [wide(arg) for arg in args], np.abs(wide(result)))
    return error


def grid(values: Any) -> Any:
    """The largest power of two that divides each float. Infinite for zero."""
    bits = float_limits(values.dtype).nmant + 1
    fraction, exponent = np.frexp(wide(values))
    digits = np.ldexp(fraction, bits).astype(np.int64)
    return np.where(values == 0, np.inf, np.ldexp((digits & -digits).astype(np.float64), exponent - bits))


def is_exact(size: Any, spacing: Any, dtype: Any) -> Any:
    """Whether a type holds every multiple of `spacing` up to `size`, as normal numbers."""
    limits = float_limits(dtype)
    tiny, most = wide(limits.tiny), wide(limits.max)
    return (size < spacing * 2.0 ** (limits.nmant + 1)) & (spacing >= tiny) & (size <= most)


def drift(terms: Any, largest: Any, axes: tuple[int, ...]) -> Any:
    """What is really lost when `terms` are added to partial sums as large as `largest`, or a half or a quarter.

    Each is rounded to the spacing of floats there. That mostly cancels; but not if the terms repeat, or if
    they are small beside the sum. The two signs are kept apart, since an order may add them apart.
    """
    spacing = np.spacing(np.asarray(largest, terms.dtype))
    negative, lost = terms < 0, []
    for step in (spacing, spacing / 2, spacing / 4):
        rest = np.rint(terms / step) * step - terms
        below = (rest * negative).sum(axes, dtype=np.float64)
        lost += [below, rest.sum(axes, dtype=np.float64) - below]
    return np.array(lost)
