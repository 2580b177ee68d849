"""Checks the arguments of operators, and makes their stages."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from labkit.errors import LabkitError, listed, whole
from labkit.frontend.tensors import Tensor, define
from labkit.frontend.values import node_of
from labkit.ir import algebra as alg


def operand(x: Any, op: str, rank: int | None = None) -> Tensor:
    if not isinstance(x, Tensor):
        raise LabkitError(
            f"{op} takes tensors, not {type(x).__name__}. Declare one with lk.tensor, and pass the array to "
            "the kernel."
        )
    if rank is not None and x.ndim != rank:
        raise LabkitError(f"{op} needs {rank} axes, but {x.name} has shape {x.shape}.")
    return x


def axis_of(axis: Any, rank: int, op: str, end: int = 0) -> int:
    """An axis counted from the start. `end` is 1 where the position after the last axis is allowed."""
    number = whole(axis, f"the axis of {op}")
    if not -rank <= number < rank + end:
        raise LabkitError(
            f"{op} got axis {number}, but the tensor has {rank} axes. Use {-rank} to {rank - 1 + end}."
        )
    return number + rank if number < 0 else number


def pair(value: Any, what: str, least: int) -> tuple[int, int]:
    parts = listed(value) * (1 if np.ndim(value) else 2)
    if len(parts) != 2:
        raise LabkitError(f"{what} is a number or (height, width), not {value!r}.")
    return whole(parts[0], what, least), whole(parts[1], what, least)


def margins(value: Any, what: str) -> tuple[tuple[int, int], tuple[int, int]]:
    """((top, bottom), (left, right)), from a number, (height, width), those pairs, or ONNX's four numbers."""
    parts = value.tolist() if hasattr(value, "tolist") else value
    parts = list(parts) if isinstance(parts, Sequence) else [parts] * 2
    parts = [parts[0::2], parts[1::2]] if len(parts) == 4 else parts
    if len(parts) != 2:
        raise LabkitError(
            f"{what} is a number, (height, width) or ((top, bottom), (left, right)), not {value!r}."
        )
    return pair(parts[0], what, 0), pair(parts[1], what, 0)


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


def count(shape: Sequence[Any]) -> Any:
    return math.prod(shape)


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
