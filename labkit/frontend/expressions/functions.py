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


def _unary(op: str) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        return lifted(op, x)

    function.__name__ = function.__qualname__ = op
    function.__doc__ = f"numpy's `{op}`, of an element or a whole tensor."
    return function


absolute, exp, log, sqrt = _unary("absolute"), _unary("exp"), _unary("log"), _unary("sqrt")
tanh, sin, cos = _unary("tanh"), _unary("sin"), _unary("cos")
