"""Chooses the stages that the library's recipe inlines."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from labkit.frontend.expressions.algorithm import Definition
from labkit.ir import proofs
from labkit.ir.expr import Buffer, Expr, Load, Op, Reduce, find, walk
from labkit.recipes import contraction
from labkit.schedules import Schedule, schedule
from labkit.scheduling.plan import Stage
from labkit.scheduling.stages import absorb, element

# Of guarded or indirect reads, one inside another. Lowering is quadratic in it, and C compilers refuse 256.
_DEEPEST = 32


class _Reader:
    """A stage that is kept. Its body is rebuilt only when a choice needs it, since that costs its whole size."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.waiting: dict[Buffer, Definition] = {}
        self.seen: set[Expr] = set()

    def updated(self) -> Stage:
        if self.waiting:
            self.stage = absorb(self.stage, self.waiting)
            self.waiting = {}
        return self.stage

    def new_loads(self, part: Expr) -> list[Load]:
        nodes = walk(part, lambda node: node.reads and node not in self.seen)
        self.seen.update(nodes)
        return [node for node in nodes if isinstance(node, Load)]

    def inline(self, producer: Definition, at: Load) -> Expr:
        """Gives what takes the place of the load."""
        part = element(producer, at.args, self.stage.loops.names)
        self.waiting[producer.buffer] = producer
        if part.reduces:
            self.updated()  # it may gain loops
        return part

    def is_contraction(self) -> bool:
        return self.stage.definition.body.reduces and contraction.recognise(self.updated()) is not None


def _only_moves(body: Expr) -> bool:
    values = (node for node in walk(body) if node.dtype not in ("index", "bool"))
    computes = (isinstance(node, Reduce) or (isinstance(node, Op) and node.op != "where") for node in values)
    return len(list(find(body, Load))) <= 1 and not any(computes)


def _nests(body: Expr) -> bool:
    reads = proofs.guarded(body, lambda node: isinstance(node, Load))
    return any(conditions or any(index.reads for index in at.args) for at, conditions in reads)


def _computed_once(body: Expr, reader: Stage, at: Load) -> bool:
    """Whether the reader would compute each element of a producer just once, by its only load."""
    axes = reader.definition.axes
    if body.reduces:  # the reader becomes the reduction's epilogue
        return set(at.args) >= {axis for axis in axes if axis.hi} and not reader.definition.body.reduces
    windowed = reader.loops.loops[len(axes) :] and any(len(index.vars) > 1 for index in at.args)
    return {loop.name for loop in reader.loops if loop.var.hi} <= at.vars and not windowed


def _worth_inlining(body: Expr, uses: list[tuple[_Reader, Load]]) -> bool:
    if len(uses) == 1 and _computed_once(body, uses[0][0].stage, uses[0][1]):
        return True
    # A contraction computes the tiles of its operands as it loads them.
    return bool(uses) and _only_moves(body) and not any(reader.is_contraction() for reader, _ in uses)


def fused(outputs: Any) -> Schedule:
    """The plain schedule, with the stages inlined that cost less to compute in place than to store."""
    s = schedule(outputs)
    stored = set(s.plan.algorithm.output_names)
    uses: defaultdict[str, list[tuple[_Reader, Load]]] = defaultdict(list)
    depth: defaultdict[str, int] = defaultdict(int)
    chosen = []
    for name, stage in reversed(list(s.plan.stages.items())):
        definition = stage.definition
        if name not in stored and depth[name] < _DEEPEST and _worth_inlining(definition.body, uses[name]):
            chosen.append(name)
            parts = [(reader, reader.inline(definition, at)) for reader, at in uses[name]]
        else:
            depth[name] = 0
            parts = [(_Reader(stage), definition.body)]
        for reader, part in parts:
            for at in reader.new_loads(part):
                uses[at.buffer.name].append((reader, at))
        inner = depth[name] + _nests(definition.body)
        depth |= {read: max(depth[read], inner) for read in stage.reads}
    return s.inline(*chosen) if chosen else s
