"""What operators share: windows and margins, and the making of a stage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from labkit.arguments import Count, Positive, Takes
from labkit.errors import LabkitError, listed
from labkit.frontend.expressions import tensors
from labkit.frontend.expressions.formulas import Formula
from labkit.frontend.expressions.tensors import Tensor


def _is_pair(value: int | Sequence[Any]) -> bool:
    return isinstance(value, int) or len(value) == 2


def _are_margins(value: int | Sequence[Any]) -> bool:
    return _is_pair(value) or [type(part) for part in listed(value)] == [int] * 4


Window = Annotated[
    Positive | Sequence[Positive], Takes("a whole number of at least 1, or (height, width)", _is_pair)
]
Sides = Annotated[Count | Sequence[Count], Takes("a whole number of at least 0, or two", _is_pair)]
Margins = Annotated[
    Count | Sequence[Sides],
    Takes("a whole number of at least 0, (height, width) or ((top, bottom), (left, right))", _are_margins),
]


def of_rank(x: Tensor, op: str, rank: int) -> Tensor:
    if x.ndim != rank:
        raise LabkitError(f"{op} needs {rank} axes, but {x.name} has shape {x.shape}.")
    return x


def pair(value: int | Sequence[int]) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[1])


def margins(value: Margins) -> tuple[tuple[int, int], tuple[int, int]]:
    """((top, bottom), (left, right)), from a number, (height, width), those pairs, or ONNX's four numbers."""
    parts = [value] * 2 if isinstance(value, int) else listed(value)
    down, across = (parts[0::2], parts[1::2]) if len(parts) == 4 else parts
    return pair(down), pair(across)


def known(extent: Any, op: str) -> int:
    if not isinstance(extent, int):
        raise LabkitError(f"{op} needs this extent to be a number, but it is the run-time size `{extent}`.")
    return extent


def stage(
    op: str,
    name: str | None,
    shape: Sequence[Any],
    function: Callable[..., Any],
    loops: Sequence[str] | None = None,
    numpy: Callable[..., Any] | None = None,
) -> Tensor:
    return tensors.stage(Formula(op, shape, function, loops, numpy), name)
