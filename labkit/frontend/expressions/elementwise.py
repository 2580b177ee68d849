"""A function of elements, applied to whole tensors with numpy's broadcasting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from labkit.frontend.expressions.formulas import Formula
from labkit.frontend.expressions.shapes import broadcast, stretched
from labkit.frontend.values import Value, is_whole

# A stage is named as Python's `operator` module names its operator. Any other has its function's name.
_SHORT_NAMES = {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "floor_divide": "floordiv", "remainder": "mod"},
    **{"power": "pow", "negative": "neg", "absolute": "abs", "left_shift": "lshift", "right_shift": "rshift"},
    **{"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "equal": "eq", "not_equal": "ne"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"},
}


def mapped(op: str, function: Callable[..., Value], operands: Sequence[Any]) -> Formula:
    tensors = list(filter(is_whole, operands))
    described = " and ".join(f"{x.name} of shape {x.shape}" for x in tensors)
    shape, fits = broadcast(
        [x.shape for x in tensors],
        f"{op} cannot broadcast {described}. Counting from the last axis, extents must be equal or 1. Add an "
        "axis where one is missing, as in x[:, None] or x.sum(1, keepdims=True).",
    )

    def element(*at: Value) -> Value:
        return function(*(x._at(stretched(x.shape, at)) if is_whole(x) else x for x in operands))

    return Formula(_SHORT_NAMES.get(op, op), shape, element, requirements=fits)
