"""Evaluates tensor expressions with numpy, as the user wrote them, so that a check owes nothing to the compiler.

It works in pieces of a bounded size, and can be stopped between any two.
"""

from __future__ import annotations

import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from labkit.checking.arithmetic import Bounded, Piece, Plain, or_zero
from labkit.checking.plan import ReferencePlan, factors_of, nodes_of, shrunk
from labkit.frontend.expressions.graph import Read
from labkit.frontend.expressions.tensors import Tensor
from labkit.frontend.values import node_of
from labkit.ir.dtypes import INDEX, numpy_type
from labkit.ir.expr import Const, Expr, Op, Param, Reduce, Sum, Var
from labkit.runtime.stopping import STOP, Stopped

_PIECE = 1 << 18  # points; small enough to stay in a cache
_SHORT_AXIS = 8  # numpy is slow when its innermost loop is shorter
_MOST_THREADS = 8
Shape = tuple[int, ...]
Samples = Mapping[Tensor, tuple[Any, ...]]  # for some outputs, the indices to compute along each axis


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


def _linear(node: Expr, args: Sequence[Index]) -> Linear | None:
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


def _view(data: Any, lines: Sequence[Linear], shape: Shape) -> Any:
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


def _bounded(x: Index, shape: Shape) -> Bounded:
    return Bounded(x.array(shape)) if isinstance(x, Linear) else x


def _mapped(x: Bounded, change: Callable[[Any], Any]) -> Bounded:
    return Bounded(change(x.value), None if x.error is None else change(x.error))


def _axes_of(x: Index) -> set[int]:
    if isinstance(x, Linear):
        return set(x.steps)
    return {n for n in range(-x.value.ndim, 0) if x.value.shape[n] > 1}


def _cuts(extents: Sequence[int], steps: Sequence[int]) -> Iterator[tuple[range, ...]]:
    axes = zip(extents, steps, strict=True)
    return itertools.product(*([range(n, min(n + step, e)) for n in range(0, e, step)] for e, step in axes))


@lru_cache(maxsize=4096)
def _uses(root: Expr) -> Counter[Expr]:
    return Counter(arg for node in nodes_of(root) if not isinstance(node, Reduce) for arg in node.args)


class Evaluator:
    def __init__(
        self, plan: ReferencePlan, values: Mapping[str, Any], arithmetic: Plain, piece: int = _PIECE
    ) -> None:
        self._plan = plan
        self._values = values
        self._arithmetic = arithmetic
        self._piece = piece
        self._stop: Callable[[], bool] = STOP.get()
        self._stored: dict[Tensor, Bounded] = {}

    def outputs(
        self, samples: Samples, threads: bool = True, routines: bool = False
    ) -> dict[Tensor, Bounded]:
        """With `routines`, an operator that has a numpy routine of its own is computed by that."""
        plan = self._plan
        for tensor, name in plan.algorithm.names.items():
            if tensor not in plan.bodies:
                given = self._values[name] if tensor._table is None else tensor._table
                self._stored[tensor] = self._arithmetic.input(np.asarray(given, tensor.dtype))
        needs = {stage: plan.stored_reads(stage) for stage in plan.bodies if stage not in plan.inlined}
        last_reader = {tensor: stage for stage, tensors in needs.items() for tensor in tensors}
        for stage, tensors in needs.items():
            sources = (read.tensor for read in plan.reads[stage])
            if routines and stage._numpy and plan.inlined.isdisjoint(sources):
                made = np.asarray(stage._numpy(self._argument))
                # A view is free on the way, but a result is a new array, as a kernel's is.
                shared = any(np.may_share_memory(made, self._stored[t].value) for t in tensors)
                self._stored[stage] = Bounded(
                    made.copy() if shared and stage in plan.algorithm.outputs else made
                )
            else:
                self._stored[stage] = self._stage(stage, samples.get(stage), threads)
            for tensor in tensors:
                if last_reader[tensor] is stage and tensor not in plan.algorithm.outputs:
                    del self._stored[tensor]
        return {output: self._stored[output] for output in plan.algorithm.outputs}

    def _argument(self, x: Any) -> Any:
        """A tensor's array, or an extent's number."""
        return self._stored[x].value if isinstance(x, Tensor) else self._plan.extent(node_of(x))

    def _stage(self, stage: Tensor, sample: tuple[Any, ...] | None, threads: bool) -> Bounded:
        body, whole = self._plan.bodies[stage], self._plan.shapes[stage]
        shape = whole if sample is None else tuple(map(len, sample))
        if 0 in shape:
            return Bounded(np.empty(shape, stage.dtype))
        names = [axis.name for axis in stage._axes]
        lengths, spans = dict(zip(names, shape, strict=True)), self._plan.spans(body, {})
        steps = shrunk(lengths, names, spans, self._piece)
        if steps != lengths and shape[-1] < _SHORT_AXIS:
            steps = shrunk(lengths | {names[-1]: 1}, names, spans, self._piece)

        def part(cut: tuple[range, ...]) -> Bounded:
            loops: dict[str, Index] = {}
            for n, (name, span) in enumerate(zip(names, cut, strict=True), -len(cut)):
                if sample is None or shape[n] == whole[n]:
                    loops[name] = Linear(span.start, {n: 1})
                else:
                    loops[name] = Bounded(sample[n][span.start : span.stop].reshape(-1, *[1] * (-1 - n)))
            with np.errstate(all="ignore"):
                return self._expr(body, loops, tuple(map(len, cut)))

        cuts = list(_cuts(shape, list(steps.values())))
        if len(cuts) == 1:
            made = part(cuts[0])
            own = made.value.shape == shape and made.value.flags.owndata
            value = made.value if own else np.array(np.broadcast_to(made.value, shape), order="C")
            return Bounded(value, None if made.error is None else np.broadcast_to(made.error, shape))
        values = np.empty(shape, stage.dtype)
        # The pages of `errors` cost nothing until they are written.
        errors = np.zeros(shape, f"f{max(min(stage.dtype.itemsize, 8), 4)}")

        def fill(cut: tuple[range, ...]) -> bool:
            made, place = part(cut), tuple(slice(span.start, span.stop) for span in cut)
            values[place] = made.value
            if made.error is not None:
                errors[place] = made.error
            return made.error is not None

        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS) if threads else 1) as pool:
            try:
                inexact = list(pool.map(fill, cuts))
            except BaseException:
                self._stop = lambda: True
                raise
        return Bounded(values, errors if any(inexact) else None)

    def _expr(self, root: Expr, loops: Loops, shape: Shape) -> Bounded:
        """`shape` is that of the piece. Every value broadcasts to it."""
        if self._stop():
            raise Stopped
        done: dict[Expr, Index] = {}
        uses = _uses(root)
        left = uses.copy()
        for node in nodes_of(root):
            operands = () if isinstance(node, Reduce) else node.args
            made = done[node] = self._node(node, [done[arg] for arg in operands], loops, shape)
            if uses[node] > 1 and isinstance(made, Bounded):
                made.addends = None  # it is needed as it is, so it is no part of a longer sum
            for arg in operands:
                left[arg] -= 1
                if not left[arg]:
                    del done[arg]
        return _bounded(done[root], shape)

    def _node(self, node: Expr, args: list[Index], loops: Loops, shape: Shape) -> Index:
        match node:
            case Const() | Param():
                value = node.value if isinstance(node, Const) else self._values[node.name]
                if node.dtype == INDEX:
                    return Linear(int(value), {})
                return Bounded(np.asarray(value, numpy_type(node.dtype)))
            case Var():
                return loops[node.name]
            case Read():
                return self._read(node.tensor, args, shape)
            case Reduce():
                return self._reduce(node, loops, shape)
        if line := _linear(node, args):
            return line
        operands = [_bounded(arg, shape) for arg in args]
        if isinstance(node, Sum):
            terms = (arg.value * factor for arg, factor in zip(operands, node.factors, strict=True))
            return Bounded(np.asarray(sum(terms) + node.offset))
        assert isinstance(node, Op)
        return self._arithmetic.operate(node, operands)

    def _read(self, tensor: Tensor, indices: list[Index], shape: Shape) -> Bounded:
        extents = self._plan.shapes[tensor]
        if 0 in extents:
            return Bounded(np.zeros((), tensor.dtype))
        lines = [index for index in indices if isinstance(index, Linear)]
        stand_in = np.broadcast_to(np.int8(0), extents)
        linear = len(lines) == len(indices) and _view(stand_in, lines, shape) is not None
        unsure = []
        if not linear:  # an index is out of range only in a branch that `where` will discard
            arrays = [_bounded(index, shape) for index in indices]
            unsure = [index.error > 0 for index in arrays if index.error is not None]
            axes = zip(arrays, extents, strict=True)
            at = tuple(np.clip(a.value.astype(np.int64), -n, n - 1) % n for a, n in axes)
            indices = [Bounded(np.asarray(index)) for index in at]
        if tensor in self._plan.inlined:
            loops = {axis.name: index for axis, index in zip(tensor._axes, indices, strict=True)}
            made = self._expr(self._plan.bodies[tensor], loops, shape)
        elif linear:
            made = _mapped(self._stored[tensor], lambda data: _view(data, lines, shape))
        else:
            made = _mapped(self._stored[tensor], lambda data: np.asarray(data[at]))
        for mask in unsure:
            made = Bounded(made.value, np.where(mask, np.inf, or_zero(made.error)))
        return made

    def _reduce(self, node: Reduce, outer: Loops, shape: Shape) -> Bounded:
        """Its axes go in front of the piece's own, so that what is already computed broadcasts along them."""
        extents = [self._plan.extent(axis.extent) for axis in node.axes]
        if 0 in extents:
            return Bounded(np.zeros((), numpy_type(node.dtype)))
        rank, factors = len(extents) + len(shape), factors_of(node)
        places = {axis.name: n for n, axis in enumerate(node.axes, -rank)}
        spans = [
            (1, {n for name in f.vars for n in ([places[name]] if name in places else _axes_of(outer[name]))})
            for f in factors
        ]
        steps = shrunk(dict(enumerate([*extents, *shape], -rank)), places.values(), spans, self._piece)
        cuts = list(_cuts(extents, [steps[n] for n in places.values()]))

        def piece(cut: tuple[range, ...]) -> Piece:
            axes = zip(places.items(), cut, strict=True)
            own = {name: Linear(span.start, {n: 1}) for (name, n), span in axes}
            inner = (*map(len, cut), *shape)
            made = (self._expr(factor, {**outer, **own}, inner) for factor in factors)
            parts = [_mapped(part, lambda x: x.reshape((1,) * (rank - x.ndim) + x.shape)) for part in made]
            spanned = np.broadcast_shapes(*(part.value.shape for part in parts))
            repeats = math.prod(len(span) for span, n in zip(cut, spanned, strict=False) if n == 1)
            return Piece(parts, len(cut), repeats)

        only = [piece(cuts[0])] if len(cuts) == 1 else []
        return self._arithmetic.reduce(node, math.prod(extents), lambda: only or map(piece, cuts))
