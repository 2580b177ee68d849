"""The built-in, `math` and numpy functions that a function object may call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from labkit.errors import LabkitError
from labkit.frontend.values import MATH, UFUNCS, Value, convert, is_weak, operate, where

_FROM_MATH: dict[Any, str] = {getattr(math, op.replace("arc", "a")): op for op in MATH}
_FROM_MATH |= {math.fabs: "absolute", math.pow: "power", math.isnan: "isnan"}


def call_known(function: Any, args: Sequence[Value], python_int: str, python_float: str) -> Value:
    def as_float(x: Value) -> Value:
        """float32 stays float32, where Python would widen it: the check allows for that rounding."""
        dtype = (
            "float32"
            if x.dtype in (np.float16, np.float32)
            else "float64"
            if x.dtype == np.float64
            else python_float
        )
        return Value(convert(x, dtype), weak=True)

    name = getattr(function, "__name__", repr(function))
    if function in (min, max) and len(args) > 1:
        return reduce(lambda a, b: where(b < a if function is min else b > a, b, a), args)
    if isinstance(function, np.ufunc) and name in UFUNCS and len(args) == function.nin:
        return operate(name, *args)
    if function in _FROM_MATH and len(args) == getattr(np, _FROM_MATH[function]).nin:
        result = operate(_FROM_MATH[function], *map(as_float, args))
        return Value(convert(result, python_int), weak=True) if name in ("floor", "ceil", "trunc") else result
    if function is math.hypot and args:
        return operate("sqrt", reduce(lambda a, b: a + b, (x * x for x in map(as_float, args))))
    if len(args) == 1:
        (x,) = args
        if function is abs:
            return operate("absolute", x)
        if function is float:
            return as_float(x)
        if function is int:
            return x if is_weak(x) and x.dtype.kind == "i" else Value(convert(x, python_int), weak=True)
        if function is bool or (isinstance(function, type) and issubclass(function, np.generic)):
            return x.astype(function)
    raise LabkitError(
        f"{name}() with {len(args)} argument(s) cannot be compiled. Use your own functions, those of math, "
        "numpy's scalar types and common ufuncs, abs, min, max, len, int or float"
    )
