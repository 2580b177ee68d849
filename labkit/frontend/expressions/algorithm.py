"""Gathers the stages behind some outputs, names them, and makes every access safe."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from typing import Any

from labkit.arguments import shown
from labkit.errors import LabkitError
from labkit.frontend.expressions import ragged
from labkit.frontend.expressions.bounds import check_access
from labkit.frontend.expressions.graph import Read, names_of, params_of, tensors_behind
from labkit.frontend.expressions.size_tests import moved_out
from labkit.frontend.expressions.tensors import Tensor
from labkit.ir import algebra as alg
from labkit.ir import proofs
from labkit.ir.dtypes import INDEX
from labkit.ir.expr import FALSE, TRUE, ZERO, Buffer, Expr, Load, Op, Param, Reduce, Var, is_op, walk
from labkit.ir.printer import show
from labkit.ir.stmt import Requirement


@dataclass(frozen=True)
class Definition:
    buffer: Buffer
    axes: tuple[Var, ...]
    body: Expr


@dataclass(frozen=True, eq=False)
class Algorithm:
    """What to compute. `stages` lists producers first; `order` is that of positional arguments."""

    outputs: tuple[Tensor, ...]
    names: dict[Tensor, str]
    inputs: tuple[Buffer, ...]
    tables: dict[Buffer, bytes]
    params: tuple[Param, ...]
    stages: tuple[Definition, ...]
    order: tuple[str, ...]
    requirements: tuple[Requirement, ...]

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(self.names[output] for output in self.outputs)

    @cached_property
    def to_schedule(self) -> Algorithm:
        """With the indices that sizes decide tested before the launch. Stored results go by the algorithm itself."""
        moved = [(stage, *moved_out(stage.buffer.name, stage.axes, stage.body)) for stage in self.stages]
        stages = tuple(replace(stage, body=body) for stage, body, _ in moved)
        tests = (test for _, _, own in moved for test in own)
        return replace(self, stages=stages, requirements=(*self.requirements, *tests))

    @property
    def output_buffers(self) -> list[Buffer]:
        return [stage.buffer for stage in self.stages if stage.buffer.name in self.output_names]


def algorithm_of(outputs: Any) -> Algorithm:
    listed = tuple(outputs) if isinstance(outputs, list | tuple) else (outputs,)
    if not listed or not all(isinstance(output, Tensor) for output in listed):
        raise LabkitError(
            f"expected a tensor from lk.compute or lk.ops, or a list of them, not {shown(outputs)}."
        )
    for output in listed:
        if output._body is None:
            raise LabkitError(f"{output.name} is an input, so there is nothing to compute. Use lk.compute.")
    if len(set(listed)) < len(listed):
        raise LabkitError("an output is listed twice. List each once.")
    return _algorithm(listed)


@lru_cache(maxsize=64)
def _algorithm(outputs: tuple[Tensor, ...]) -> Algorithm:
    tensors = tensors_behind(outputs)
    params = params_of(tensors)
    taken: set[str] = set()
    for name in [*(t.name for t in tensors if not t._renamable), *(param.name for param in params)]:
        if name in taken:
            raise LabkitError(f"two different tensors, scalars or sizes are called {name!r}. Rename one.")
        taken.add(name)
    names = names_of(tensors)
    buffers = {t: Buffer(names[t], t._extents, t._dtype, "global") for t in tensors}
    inputs = sorted((t for t in tensors if t._body is None and t._table is None), key=lambda t: t._declared)
    scalars = sorted((scalar for t in tensors for scalar in t._scalars), key=lambda scalar: scalar.moment)
    declared = {t.name: t._declared for t in inputs} | {scalar.name: scalar.moment for scalar in scalars}
    stages = [Definition(buffers[t], t._axes, _safe_body(t, t._body, buffers)) for t in tensors if t._body]
    input_buffers = tuple(buffers[t] for t in inputs)
    tables = {buffers[t]: t._table.tobytes() for t in tensors if t._table is not None}
    order = tuple(sorted(declared, key=declared.__getitem__))
    requirements = tuple(test for t in tensors for test in (*t._requirements, *_not_empty(t, names[t])))
    return Algorithm(outputs, names, input_buffers, tables, tuple(params), tuple(stages), order, requirements)


def _of_sizes(node: Expr) -> bool:
    return node.dtype == INDEX or (node.dtype == "bool" and isinstance(node, Op))


def _not_empty(tensor: Tensor, name: str) -> Iterator[Requirement]:
    """A test that each max and min has an element, unless a `where` on the sizes keeps it from running."""

    def is_extreme(node: Expr) -> bool:
        return isinstance(node, Reduce) and node.op in ragged.NEED_A_TERM

    if tensor._body is None or tensor._may_reduce_nothing or not any(map(is_extreme, walk(tensor._body))):
        return
    for node, facts in proofs.guarded(alg.canonical(tensor._body), is_extreme):
        assert isinstance(node, Reduce)
        on_sizes = (fact for fact in facts if not fact.vars and all(map(_of_sizes, walk(fact))))
        skipped = reduce(alg.either, [FALSE, *map(alg.negate, on_sizes)])
        count = alg.product(axis.extent for axis in node.axes)
        if node.dtype.startswith("int32,") and count.hi >= 2**31:
            refusal = f"{name} takes the {node.op} of 2**31 elements or more. Declare a fixed shape."
            yield Requirement(alg.less(count, 2**31), refusal)
        for axis in () if node.ragged else node.axes:
            if (test := alg.either(skipped, alg.less(0, axis.extent))) is not TRUE:
                yield Requirement(
                    test,
                    f"{name} takes the {node.op} of no elements, which has no value. Pass arrays for which "
                    f"`{show(axis.extent)}` is 1 or more.",
                )


def _safe_body(tensor: Tensor, raw: Expr, buffers: dict[Tensor, Buffer]) -> Expr:
    """The body over buffers, with a run-time test on each index that is not known to be in range."""
    if ZERO in tensor._extents:
        return alg.zero(raw.dtype)
    body = alg.canonical(ragged.resolved(raw, tensor._axes))
    doubtful: set[tuple[Expr, int]] = set()
    for read, facts in proofs.guarded(body, lambda node: isinstance(node, Read)):
        assert isinstance(read, Read)
        for position, at, extent in read.unproved():
            if not is_op(at, "vouched") and not check_access(
                at, extent, facts, f"{tensor.name} reads {read.tensor.name}"
            ):
                doubtful.add((read, position))
    done: dict[Expr, Expr] = {}
    for node in walk(body):
        args = [done[arg] for arg in node.args]
        if isinstance(node, Read):
            for position, extent in enumerate(node.tensor._extents):
                if (node, position) in doubtful:
                    args[position] = Op("checked", (args[position], extent), INDEX)
            done[node] = Load(buffers[node.tensor], tuple(alg.cast(arg, INDEX) for arg in args))
        else:
            done[node] = args[0] if is_op(node, "vouched") else node.with_args(tuple(args))
    return done[body]
