"""A piece of the reference's work: the values that its loops take, and reads at them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from labkit.checking.arithmetic import Bounded
from labkit.ir.dtypes import INDEX
from labkit.ir.expr import Expr, Op, Sum

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Linear:
    """An index that is `first` plus a step along each of some axes, which count from -1, the last.

    A read at such indices is a view, as a numpy user would write it.
    """

    first: int
    steps: Mapping[int, int]

    def plus(self, other: Linear, times: int) -> Linear:
        steps = {n: self.steps.get(n, 0) + times * other.steps.get(n, 0) for n in {*self.steps, *other.steps}}
        return Linear(self.first + times * other.first, steps)

    def array(self, shape: Shape) -> Any:
        along = (step * np.arange(shape[n]).reshape(-1, *[1] * (-1 - n)) for n, step in self.steps.items())
        return np.asarray(sum(along, self.first), np.int64)


Index = Linear | Bounded
Loops = Mapping[str, Index]


def linear(node: Expr, args: Sequence[Index]) -> Linear | None:
    """The value of an index expression, if it is linear in the loops."""
    lines = [arg for arg in args if isinstance(arg, Linear)]
    if node.dtype != INDEX or len(lines) < len(args):
        return None
    total = Linear(0, {})
    match node:
        case Sum():
            for line, factor in zip(lines, node.factors, strict=True):
                total = total.plus(line, factor)
            return total.plus(Linear(node.offset, {}), 1)
        case Op(op="add" | "subtract"):
            return lines[0].plus(lines[1], 1 if node.op == "add" else -1)
        case Op(op="multiply") if not (lines[0].steps and lines[1].steps):
            line, constant = lines if lines[0].steps else lines[::-1]
            return total.plus(line, constant.first)
    return None


def view(data: Any, lines: Sequence[Linear], shape: Shape) -> Any:
    """The elements at linear indices, without a copy; or None if one is out of range."""
    extents, strides = [1] * len(shape), [0] * len(shape)
    for line, extent, stride in zip(lines, data.shape, data.strides, strict=True):
        reach = [step * (shape[n] - 1) for n, step in line.steps.items()]
        lowest = line.first + sum(min(r, 0) for r in reach)
        highest = line.first + sum(max(r, 0) for r in reach)
        if lowest < 0 or highest >= extent:
            return None
        for n, step in line.steps.items():
            extents[n] = shape[n]
            strides[n] += step * stride
    corner = data[(*(slice(line.first, None) for line in lines), ...)]
    return np.lib.stride_tricks.as_strided(corner, extents, strides, writeable=False)


def bounded(x: Index, shape: Shape) -> Bounded:
    return Bounded(x.array(shape)) if isinstance(x, Linear) else x


def axes_of(x: Index) -> set[int]:
    if isinstance(x, Linear):
        return set(x.steps)
    return {n for n in range(-x.value.ndim, 0) if x.value.shape[n] > 1}


def cuts_of(extents: Sequence[int], steps: Sequence[int]) -> Iterator[tuple[range, ...]]:
    axes = zip(extents, steps, strict=True)
    return itertools.product(*([range(n, min(n + step, e)) for n in range(0, e, step)] for e, step in axes))
