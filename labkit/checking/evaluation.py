"""Evaluates tensor expressions with numpy, as the user wrote them, so that a check owes nothing to the compiler.

It works in pieces of a bounded size, and can be stopped between any two.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import numpy as np

from labkit.checking.arithmetic import Bounded, Plain, or_zero
from labkit.checking.folds import as_tuple, error_type, mapped, member
from labkit.checking.pieces import Index, Linear, Loops, Shape, bounded, cuts_of, linear, view
from labkit.checking.plan import HAS_LOOPS, ReferencePlan, nodes_of, shrunk, uncut
from labkit.checking.reducing import Reducing
from labkit.frontend.expressions.graph import Read
from labkit.frontend.expressions.tensors import Tensor
from labkit.frontend.values import node_of
from labkit.ir.dtypes import INDEX, is_tuple, members, numpy_type
from labkit.ir.expr import Const, Expr, Name, Op, Param, Reduce, Sum, Var
from labkit.ir.reducers import Scatter
from labkit.runtime.stopping import STOP, Stopped

_PIECE = 1 << 18  # points; small enough to stay in a cache
_SHORT_AXIS = 8  # numpy is slow when its innermost loop is shorter
_MOST_THREADS = 8
Samples = Mapping[Tensor, tuple[Any, ...]]  # for some outputs, the indices to compute along each axis


@lru_cache(maxsize=4096)
def _uses(root: Expr) -> Counter[Expr]:
    return Counter(arg for node in nodes_of(root) if not isinstance(node, HAS_LOOPS) for arg in node.args)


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

    @property
    def _reducing(self) -> Reducing:
        return Reducing(self._plan, self._arithmetic, self._piece, self._expr)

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
            elif stage in samples:
                self._stored[stage] = self._stage(stage, samples[stage], threads)
            else:
                self._stored[stage] = self._where_needed(stage, plan.needed(stage, samples), threads)
            for tensor in tensors:
                if last_reader[tensor] is stage and tensor not in plan.algorithm.outputs:
                    del self._stored[tensor]
        return {output: self._stored[output] for output in plan.algorithm.outputs}

    def _argument(self, x: Any) -> Any:
        """A tensor's array, or an extent's number."""
        return self._stored[x].value if isinstance(x, Tensor) else self._plan.extent(node_of(x))

    def _where_needed(self, stage: Tensor, needed: list[Any], threads: bool) -> Bounded:
        """In its whole shape, with zeros where no sample reads it."""
        if all(at is None for at in needed):
            return self._stage(stage, None, threads)
        shape = self._plan.shapes[stage]
        sample = tuple(np.arange(n) if at is None else at for at, n in zip(needed, shape, strict=True))

        def spread(part: Any) -> Any:
            whole = np.zeros(shape, part.dtype)
            whole[np.ix_(*sample)] = part
            return whole

        return mapped(self._stage(stage, sample, threads), spread)

    def _stage(self, stage: Tensor, sample: tuple[Any, ...] | None, threads: bool) -> Bounded:
        body, whole = self._plan.bodies[stage], self._plan.shapes[stage]
        shape = whole if sample is None else tuple(map(len, sample))
        if 0 in shape:
            return Bounded(np.empty(shape, stage.dtype))
        names = [axis.name for axis in stage._axes]
        lengths, spans = dict(zip(names, shape, strict=True)), self._plan.spans(body, {})
        free = [name for name in names if name not in uncut(stage)]
        steps = shrunk(lengths, free, spans, self._piece)
        if steps != lengths and shape[-1] < _SHORT_AXIS and names[-1] in free:
            steps = shrunk(lengths | {names[-1]: 1}, free, spans, self._piece)

        def part(cut: tuple[range, ...]) -> Bounded:
            loops: dict[str, Index] = {}
            for n, (name, span) in enumerate(zip(names, cut, strict=True), -len(cut)):
                if sample is None or shape[n] == whole[n]:
                    loops[name] = Linear(span.start, {n: 1})
                else:
                    loops[name] = Bounded(sample[n][span.start : span.stop].reshape(-1, *[1] * (-1 - n)))
            with np.errstate(all="ignore"):
                return self._expr(body, loops, tuple(map(len, cut)))

        cuts = list(cuts_of(shape, list(steps.values())))
        if len(cuts) == 1:
            made = part(cuts[0])
            own = made.value.shape == shape and made.value.flags.owndata
            value = made.value if own else np.array(np.broadcast_to(made.value, shape), order="C")
            return Bounded(value, None if made.error is None else np.broadcast_to(made.error, shape))
        values = np.empty(shape, stage.dtype)
        # The pages of `errors` cost nothing until they are written.
        errors = np.zeros(shape, error_type(stage.dtype))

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
            operands = () if isinstance(node, HAS_LOOPS) else node.args
            made = done[node] = self._node(node, [done[arg] for arg in operands], loops, shape)
            if uses[node] > 1 and isinstance(made, Bounded):
                made.addends = None  # it is needed as it is, so it is no part of a longer sum
            for arg in operands:
                left[arg] -= 1
                if not left[arg]:
                    del done[arg]
        return bounded(done[root], shape)

    def _node(self, node: Expr, args: list[Index], loops: Loops, shape: Shape) -> Index:
        match node:
            case Const() | Param():
                value = node.value if isinstance(node, Const) else self._values[node.name]
                if node.dtype == INDEX:
                    return Linear(int(value), {})
                return Bounded(np.asarray(value, numpy_type(node.dtype)))
            case Var() | Name():
                return loops[node.name]
            case Read():
                return self._read(node.tensor, args, shape)
            case Reduce():
                return self._reducing.reduce(node, loops, shape)
            case Scatter():
                return self._reducing.scatter(node, loops, shape)
        if line := linear(node, args):
            return line
        operands = [bounded(arg, shape) for arg in args]
        if isinstance(node, Sum):
            terms = (arg.value * factor for arg, factor in zip(operands, node.factors, strict=True))
            return Bounded(np.asarray(sum(terms) + node.offset))
        assert isinstance(node, Op)
        match node.op:
            case "checked" | "checked_run":  # the kernel reports a bad index
                return mapped(operands[0 if node.op == "checked" else 1], np.int64)
            case "member":
                return member(operands[0], int(node.args[1].hi))
            case "tuple":
                return as_tuple(operands, node.dtype)
            case "where" if is_tuple(node.dtype):
                test, *sides = operands
                choices = (Op("where", node.args, dtype) for dtype in members(node.dtype))
                parts = [
                    self._arithmetic.operate(x, [test, *(member(side, n) for side in sides)])
                    for n, x in enumerate(choices)
                ]
                return as_tuple(parts, node.dtype)
        return self._arithmetic.operate(node, operands)

    def _read(self, tensor: Tensor, indices: list[Index], shape: Shape) -> Bounded:
        extents = self._plan.shapes[tensor]
        if 0 in extents:
            return Bounded(np.zeros((), tensor.dtype))
        lines = [index for index in indices if isinstance(index, Linear)]
        stand_in = np.broadcast_to(np.int8(0), extents)
        is_view = len(lines) == len(indices) and view(stand_in, lines, shape) is not None
        unsure = []
        if not is_view:  # an index is out of range only in a branch that `where` will discard
            arrays = [bounded(index, shape) for index in indices]
            unsure = [index.error > 0 for index in arrays if index.error is not None]
            axes = zip(arrays, extents, strict=True)
            at = tuple(np.clip(a.value.astype(np.int64), -n, n - 1) % n for a, n in axes)
            indices = [Bounded(np.asarray(index)) for index in at]
        if tensor in self._plan.inlined:
            loops = {axis.name: index for axis, index in zip(tensor._axes, indices, strict=True)}
            made = self._expr(self._plan.bodies[tensor], loops, shape)
        elif is_view:
            made = mapped(self._stored[tensor], lambda data: view(data, lines, shape))
        else:
            made = mapped(self._stored[tensor], lambda data: np.asarray(data[at]))
        for mask in unsure:
            made = Bounded(made.value, np.where(mask, np.inf, or_zero(made.error)))
        return made
