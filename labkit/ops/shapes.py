"""What operators share: axes, windows and margins, and the making of a stage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from labkit.arguments import Count, Positive, Takes
from labkit.errors import LabkitError, listed
from labkit.frontend.expressions.tensors import Tensor, define
from labkit.frontend.values import node_of
from labkit.ir import algebra as alg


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


def axis_of(axis: int, rank: int, op: str, end: int = 0) -> int:
    """An axis counted from the start. `end` is 1 where the position after the last axis is allowed."""
    if not -rank <= axis < rank + end:
        raise LabkitError(
            f"{op} got axis {axis}, but the tensor has {rank} axes. Use {-rank} to {rank - 1 + end}."
        )
    return axis + rank if axis < 0 else axis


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


def same(a: Any, b: Any) -> bool:
    return alg.canonical(node_of(a)) is alg.canonical(node_of(b))


def unravel(position: Any, shape: Sequence[Any]) -> list[Any]:
    """Row-major indices. An empty axis is never indexed, so it may divide as 1."""
    indices = []
    for extent in reversed(shape[1:]):
        divisor = (extent or 1) if isinstance(extent, int) else extent
        indices.append(position % divisor)
        position = position // divisor
    return [position, *reversed(indices)] if shape else []


def stage(
    op: str,
    name: str | None,
    shape: Sequence[Any],
    function: Callable[..., Any],
    loops: Sequence[str] | None = None,
    numpy: Callable[..., Any] | None = None,
) -> Tensor:
    """Without a name of the user's, the stage takes the operator's, with a number if that is taken."""
    loops = loops or ("ij"[: len(shape)] if len(shape) <= 2 else [f"i{n}" for n in range(len(shape))])
    made = define(op if name is None else name, tuple(shape), list(loops), function, renamable=name is None)
    made._numpy = numpy
    return made
