"""Decides how the reference goes through an algorithm: what it stores, in what pieces, and at what cost."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, TypeVar

from labkit.frontend.expressions.algorithm import Algorithm
from labkit.frontend.expressions.graph import Read
from labkit.frontend.expressions.ragged import is_prefix, parts_of
from labkit.frontend.expressions.tensors import Tensor
from labkit.ir.dtypes import HALVES, INDEX, is_float
from labkit.ir.evaluate import evaluate
from labkit.ir.expr import Expr, Op, Reduce, Reducer, Var, is_op, walk
from labkit.ir.reducers import PLAIN, Scatter, typical_passes

T = TypeVar("T")
Lengths = Mapping[str, int]  # of the loops, by name
Leader = tuple[Tensor, int]  # an output, and one of its axes
HAS_LOOPS = Reduce | Scatter
_ALWAYS_STORED_BYTES = 64 << 20
_DEEPEST = 24  # stages that are computed where they are read, one inside another
_BLAS_DEPTH = 512
_LEAST_SAMPLE = 16
_COSTLY = 1.0  # seconds. Below it, earlier stages are worked out whole, which keeps the samples large
SHORT_SUM = 1024  # terms; up to here, the worst case of a sum is small enough to use as it is
# Rough seconds for one element of one numpy operation, for a multiply-add in the BLAS, and for a call.
_ELEMENT_SECONDS, _BLAS_SECONDS, _CALL_SECONDS = 7e-10, 1e-11, 4e-6
_WITH_BOUND = 4  # how much more an operation costs than a read, when it carries an error bound


@lru_cache(maxsize=4096)
def nodes_of(root: Expr) -> tuple[Expr, ...]:
    """Operands first, without going into reductions."""
    plain = walk(root, lambda node: not isinstance(node, HAS_LOOPS))
    inner = {arg: None for node in plain for arg in node.args if isinstance(arg, HAS_LOOPS)}
    return *inner, *(plain or [root])


def uncut(stage: Tensor) -> set[str]:
    """The axes along which a stage is worked out whole: a scatter's, and that of a running total."""
    nodes = nodes_of(stage._body) if stage._body else ()
    if isinstance(stage._body, Scatter):
        return {axis.name for axis in stage._axes}
    return {name for n in nodes if isinstance(n, Reduce) and is_prefix(n) for name in parts_of(n)[1].vars}


def factors_of(node: Reduce) -> list[Expr]:
    """The factors of a sum of products; or just the body."""
    found, stack = list[Expr](), [node.body]
    while stack and len(found) + len(stack) < 8:
        part = stack.pop()
        if node.op == "add" and is_op(part, "multiply"):
            stack += part.args
        else:
            found.append(part)
    return [node.body] if stack else found


def is_contraction(node: Reduce) -> bool:
    return all(factor.vars != node.body.vars for factor in factors_of(node))


def shrunk(
    lengths: Mapping[Any, int], free: Iterable[Any], spans: Sequence[tuple[int, Any]], limit: int
) -> Any:
    """Halves the longest of the `free` axes until no span, a weight and some axes, has over `limit` points."""
    steps, free = dict(lengths), list(free)
    while True:
        open_spans = [
            (weight * math.prod(steps[n] for n in axes), cuttable)
            for weight, axes in spans
            if (cuttable := [n for n in free if n in axes and steps[n] > 1])
        ]
        points, cuttable = max(open_spans, key=lambda span: span[0], default=(0, []))
        if points <= limit:
            return steps
        longest = max(cuttable, key=steps.__getitem__)
        steps[longest] = -(-steps[longest] // 2)


class ReferencePlan:
    """A stage is `inlined`, and computed where it is read, if it is too large to store.

    With `fuse`, so is one that is read once, element for element. A sample of its reader then needs only a
    sample of it.
    """

    def __init__(self, algorithm: Algorithm, sizes: Mapping[str, Any], fuse: bool) -> None:
        self.algorithm = algorithm
        self.extent: Callable[[Expr], int] = cache(lambda e: max(int(evaluate(e, {}, sizes)), 0))
        self.bodies = {tensor: tensor._body for tensor in algorithm.names if tensor._body is not None}
        self.shapes = {tensor: tuple(map(self.extent, tensor._extents)) for tensor in algorithm.names}
        walked = {stage: walk(body) for stage, body in self.bodies.items()}
        self.nodes = list({node: None for nodes in walked.values() for node in nodes})
        self.reads = {stage: [n for n in nodes if isinstance(n, Read)] for stage, nodes in walked.items()}
        ends = [t for t in algorithm.names if t not in self.bodies or t in algorithm.outputs]
        self.most_elements = max(math.prod(self.shapes[tensor]) for tensor in ends)
        self.uses = Counter(read.tensor for reads in self.reads.values() for read in reads)
        self.inlined = self._to_inline(max(_ALWAYS_STORED_BYTES, 2 * max(map(self.nbytes, ends))), fuse)
        self._cost = cache(self._cost_afresh)

    def nbytes(self, tensor: Tensor) -> int:
        return math.prod(self.shapes[tensor]) * tensor.dtype.itemsize

    def _to_inline(self, most_bytes: int, fuse: bool) -> set[Tensor]:
        depths: dict[Tensor, int] = {}
        for stage, body in reversed(self.bodies.items()):
            loops = {axis.name for axis, n in zip(stage._axes, self.shapes[stage], strict=True) if n > 1}
            depth = depths.get(stage, 0) + 1
            for read in self.reads[stage]:
                tensor = read.tensor
                if tensor in self.bodies and tensor not in self.algorithm.outputs and not uncut(tensor):
                    alone = self.uses[tensor] == 1 and read in nodes_of(body) and read.vars >= loops
                    smaller = math.prod(self.shapes[tensor]) < math.prod(self.shapes[stage]) / 2
                    fused = fuse and alone and not smaller and depth < _DEEPEST
                    if fused or self.nbytes(tensor) > most_bytes:
                        depths[tensor] = max(depth, depths.get(tensor, 0))
        return set(depths)

    def stored_reads(self, stage: Tensor) -> set[Tensor]:
        """The arrays that computing a stage reads, directly or through inlined stages."""
        seen, stack = set[Tensor](), [stage]
        while stack:
            fresh = {read.tensor for read in self.reads[stack.pop()]} - seen
            seen |= fresh
            stack += fresh & self.inlined
        return seen - self.inlined

    def _sampleable(self) -> list[Tensor]:
        return [x for x in self.algorithm.outputs if not self.uses[x] and not isinstance(x._body, Scatter)]

    @cached_property
    def _leaders(self) -> dict[Tensor, list[Leader | None]]:
        """For each axis of a stage, the output's axis that alone indexes it, as a row does its maximum."""
        asked: dict[tuple[Tensor, int], set[Leader | None]] = defaultdict(set)
        found, sampleable = {}, self._sampleable()
        for stage in reversed(self.bodies) if self.seconds({}) > _COSTLY else ():
            own: dict[tuple[str, int], Leader | None] = {}
            for n, (axis, extent) in enumerate(zip(stage._axes, self.shapes[stage], strict=True)):
                if stage in self.algorithm.outputs:
                    asked[stage, n] = {(stage, n) if stage in sampleable else None}
                agreed = len(asked[stage, n]) == 1 and axis.name not in uncut(stage)
                own[axis.name, extent] = asked[stage, n].pop() if agreed else None
            found[stage] = list(own.values())
            for read in self.reads[stage]:
                for n, (index, extent) in enumerate(zip(read.args, self.shapes[read.tensor], strict=True)):
                    asked[read.tensor, n].add(
                        own.get((index.name, extent)) if isinstance(index, Var) else None
                    )
        return found

    def needed(self, stage: Tensor, samples: Mapping[Tensor, Sequence[T]]) -> list[T | None]:
        """Along each axis of a stage, the entry of the outputs' samples that is enough; or None, for all of it."""
        if stage in samples:
            return list(samples[stage])
        leaders = self._leaders.get(stage) if samples else None
        return [
            samples[x[0]][x[1]] if x and x[0] in samples else None for x in leaders or [None] * stage.ndim
        ]

    def spans(self, root: Expr, inner: Lengths) -> list[tuple[int, frozenset[str]]]:
        """For each array that evaluating `root` makes: its points along reduced axes, and its other loops."""
        found = [(math.prod(inner[name] for name in root.vars & inner.keys()), root.vars - inner.keys())]
        for node in nodes_of(root):
            if isinstance(node, Reduce):
                most = _BLAS_DEPTH if is_contraction(node) else 1 << 62
                own = {name: min(n, most) for name, n in typical_passes(node, self.extent).items()}
                for factor in () if is_prefix(node) else factors_of(node):
                    found += self.spans(factor, {**inner, **own})
        return found

    def _combining(self, reducer: Reducer) -> int:
        """Passes over an element."""
        return 2 * _WITH_BOUND * sum(isinstance(node, Op) for node in walk(reducer.combined)) + 8

    def _cost_of(self, root: Expr, lengths: Lengths, plain: bool, half: bool) -> float:
        def points(node: Expr) -> int:
            return math.prod(lengths[name] for name in node.vars)

        seconds = 0.0
        for node in nodes_of(root):
            seconds += _CALL_SECONDS
            if isinstance(node, Scatter) or (isinstance(node, Reduce) and is_prefix(node)):
                inner = {**lengths, **{axis.name: self.extent(axis.extent) for axis in node.axes}}
                parts = node.args if isinstance(node, Scatter) else [parts_of(node)[2]]
                terms = max(math.prod(inner[name] for name in part.vars) for part in parts)
                seconds += (
                    (terms * self._combining(node.reducer) + points(node) * 24)
                    * _ELEMENT_SECONDS
                    / (1 + 7 * plain)
                )
                seconds += sum(self._cost_of(part, inner, plain, half) for part in parts)
            elif isinstance(node, Reduce):
                inner = {**lengths, **typical_passes(node, self.extent)}
                blas = is_contraction(node) and is_float(node.dtype) and not (plain and half)
                terms = math.prod(inner[name] for name in node.body.vars)
                seconds += terms * (_BLAS_SECONDS if blas else _ELEMENT_SECONDS)
                seconds += terms * _ELEMENT_SECONDS * self._combining(node.reducer) * (node.op not in PLAIN)
                long = math.prod(inner[axis.name] for axis in node.axes) > SHORT_SUM
                if long and node.op == "add" and node.dtype == "float32" and not (plain or blas):
                    seconds += 6 * terms * _ELEMENT_SECONDS  # to measure what it loses
                seconds += sum(self._cost_of(factor, inner, plain, half) for factor in factors_of(node))
            elif isinstance(node, Read) and node.tensor in self.inlined:
                counts = tuple(map(points, node.args))
                seconds += self._cost(node.tensor, counts, plain) * points(node) / max(math.prod(counts), 1)
            elif isinstance(node, Read) or (isinstance(node, Op) and node.dtype != INDEX):
                passes = _WITH_BOUND if isinstance(node, Op) and is_float(node.dtype) and not plain else 1
                seconds += passes * points(node) * _ELEMENT_SECONDS * (4 if node.dtype in HALVES else 1)
        return seconds

    def _cost_afresh(self, stage: Tensor, counts: tuple[int, ...], plain: bool) -> float:
        lengths = {axis.name: count for axis, count in zip(stage._axes, counts, strict=True)}
        return self._cost_of(self.bodies[stage], lengths, plain, stage.dtype == "float16")

    def seconds(self, counts: Mapping[Tensor, tuple[int, ...]], plain: bool = False) -> float:
        """An estimate for one core. `counts` are the shapes of any samples.

        With `plain` it is for numpy's own arithmetic: no bounds, and float16 not widened for the BLAS.
        """
        total = 0.0
        for stage in (stage for stage in self.bodies if stage not in self.inlined):
            axes = zip(self.needed(stage, counts), self.shapes[stage], strict=True)
            total += self._cost(stage, tuple(whole if n is None else n for n, whole in axes), plain)
        return total

    def sampled(self, seconds: float, most: float = math.inf) -> dict[Tensor, tuple[int, ...]]:
        """How many indices to take along each axis of the outputs, to come near a cost, and to `most` elements.

        An output that is taken whole is left out.
        """
        counts = {output: self.shapes[output] for output in self._sampleable()}
        while True:
            fewer = {output: _halved(shape) for output, shape in counts.items()}
            now = self.seconds(counts)
            helps = now > seconds and self.seconds(fewer) < 0.9 * now
            if not helps and all(math.prod(shape) <= most for shape in counts.values()):
                return {output: shape for output, shape in counts.items() if shape != self.shapes[output]}
            counts = fewer


def _halved(shape: tuple[int, ...]) -> tuple[int, ...]:
    if math.prod(shape) <= _LEAST_SAMPLE:
        return shape
    longest = shape.index(max(shape))
    return tuple(-(-n // 2) if axis == longest else n for axis, n in enumerate(shape))
