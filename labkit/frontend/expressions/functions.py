"""The public functions that take elements or whole tensors alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from labkit.frontend import values
from labkit.frontend.values import lifted


def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where the condition holds, else `b`. Of elements, only the chosen one reads memory."""
    return lifted("where", condition, a, b, function=values.where)


def maximum(a: Any, b: Any) -> Any:
    """The larger value; NaN if either is."""
    return lifted("maximum", a, b)


def minimum(a: Any, b: Any) -> Any:
    """The smaller value; NaN if either is."""
    return lifted("minimum", a, b)


def arctan2(y: Any, x: Any) -> Any:
    """numpy's `arctan2`: the angle of the point (x, y), of elements or whole tensors."""
    return lifted("arctan2", y, x)


def _unary(op: str, meaning: str = "") -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        return lifted(op, x)

    function.__name__ = function.__qualname__ = op
    function.__doc__ = (meaning or f"numpy's `{op}`") + ", of an element or a whole tensor."
    return function


absolute, exp, log, sqrt = _unary("absolute"), _unary("exp"), _unary("log"), _unary("sqrt")
tanh, sin, cos = _unary("tanh"), _unary("sin"), _unary("cos")
exp2, log2, expm1, log1p = _unary("exp2"), _unary("log2"), _unary("expm1"), _unary("log1p")
floor, ceil, rint = _unary("floor"), _unary("ceil"), _unary("rint")
erf, rsqrt = _unary("erf", "`math.erf`"), _unary("rsqrt", "One over the square root")
