"""Decides where each stage is computed: wherever it is read, inside its reader's loops, or in a kernel of its own."""

from __future__ import annotations

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from labkit.frontend.expressions.algorithm import Definition
from labkit.ir import algebra as alg
from labkit.ir import proofs
from labkit.ir.dtypes import HALVES
from labkit.ir.expr import INF, Buffer, Expr, Load, Var, find, is_op, walk
from labkit.ir.reducers import Scatter
from labkit.ir.target import Target
from labkit.recipes import attention, costs, layouts, reuse, rows
from labkit.recipes.attention import Attention
from labkit.recipes.base import typical_extent
from labkit.recipes.reuse import Contraction, Window
from labkit.recipes.rows import Rows
from labkit.schedules import Schedule, schedule
from labkit.scheduling.plan import Stage, is_plain_scan, is_short, main_reductions, softmax_in
from labkit.scheduling.softmax import in_one_pass
from labkit.scheduling.stages import absorb, element, misplaced_reductions

Place = Literal["inline", "inside", "store"]

# Of guarded or indirect reads, one inside another. Lowering is quadratic in it, and C compilers refuse 256.
_DEEPEST = 32
_MOST_COPIES = 32  # of a stage's arithmetic in the source
_BLOATED = 16  # times the largest input or output: a stage that the writer never meant to be stored
_TILE = 128  # results that share a computed tile of a contraction's operand, whose arithmetic costs threefold there
_FAR = 16  # times the cost of the best place: not worth offering


@dataclass(frozen=True)
class Kernel:
    """A stored stage, what it reuses, and the stages that are computed inside it."""

    shape: Attention | Contraction | Window | Rows | None = None
    members: frozenset[str] = frozenset()


@dataclass
class Partition:
    start: Schedule  # with the stages made and inlined
    kernels: dict[str, Kernel] = field(default_factory=dict)  # consumers first
    options: dict[str, dict[Place, float]] = field(default_factory=dict)  # the cost of each place
    places: dict[str, Place] = field(default_factory=dict)
    scores: set[str] = field(default_factory=set)  # the stages that a softmax could take in one pass

    def number(self, stage: str) -> int:
        return list(self.options).index(stage) + 1

    def choices(self) -> dict[str, list[Place]]:
        """The stages whose place is a trade, each with its own place first. The closest calls come first."""
        found, closeness = {}, {}
        for name, options in self.options.items():
            own, store = self.places[name], options["store"]
            fused = {
                p: cost for p, cost in options.items() if p != "store" and (p == own or cost <= _FAR * store)
            }
            if fused and min(fused.values()) > 0 and store < INF:
                found[name] = list(dict.fromkeys([own, *fused, "store"]))
                closeness[name] = abs(math.log(min(fused.values()) / store)) * (name not in self.scores)
        return {name: found[name] for name in sorted(found, key=closeness.__getitem__)}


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
        if part.reduces or part.spans:
            self.updated()  # it may gain loops
        return part

    def in_reduction(self, at: Load) -> bool:
        return not at.vars <= {axis.name for axis in self.stage.definition.axes}

    def evaluations(self, at: Load) -> int:
        if (own := self.stage.definition).body.spans:
            starts = isinstance(own.body, Scatter) and not self.in_reduction(at)
            return costs.points(
                own.buffer.shape if starts else (loop.var.extent for loop in self.stage.loops)
            )
        loops = {loop.var for loop in self.stage.loops if not loop.reduces or self.in_reduction(at)}
        return costs.points(var.extent for var in {*loops, *find(at, Var)})

    def takes_as_epilogue(self, producer: Definition, at: Load) -> bool:
        """Whether the producer's reduction would become this stage's own, with no element computed twice."""
        own = self.stage.definition
        plain = all(alg.slope(index, name) is not None for index in at.args for name in index.vars)
        if (
            own.body.reduces
            or own.body.spans
            or not plain
            or not {axis.name for axis in own.axes if axis.hi} <= at.vars
        ):
            return False
        if self.evaluations(at) > costs.points(producer.buffer.shape):
            return False
        joined = absorb(self.updated(), {producer.buffer: producer}).definition
        if softmax_in(producer.body) and not all(
            isinstance(index, Var) or not index.vars for index in at.args
        ):
            return False  # its pattern needs an axis of queries and one of values
        if joined.body.spans:
            return is_plain_scan(joined)
        return bool(main_reductions(joined.body)) and not misplaced_reductions(joined)


def _is_view(definition: Definition, target: Target) -> bool:
    """Whether reading it is just reading another array at even steps. Tensor cores widen 16 bits for nothing."""
    at = definition.body.args[0] if is_op(definition.body, "member") else definition.body
    if target.ampere and is_op(at, "cast") and at.args[0].dtype in HALVES and at.dtype == "float32":
        at = at.args[0]
    if not isinstance(at, Load) or any(index.reads for index in at.args):
        return not at.reads and not at.vars
    address = alg.flat(at.args, [alg.index(typical_extent(n)) for n in at.buffer.shape])
    return all(alg.slope(address, name) is not None for name in address.vars)


def _nests(body: Expr) -> bool:
    reads = proofs.guarded(body, lambda node: isinstance(node, Load))
    return any(conditions or any(index.reads for index in at.args) for at, conditions in reads)


class _Partitioner:
    def __init__(self, s: Schedule, target: Target, asked: Mapping[str, Place]) -> None:
        self.target, self.asked = target, asked
        self.result = Partition(s)
        algorithm = s.plan.algorithm
        self.outputs = set(algorithm.output_names)
        ends = (*algorithm.inputs, *algorithm.output_buffers)
        self.largest = max(costs.points(buffer.shape) for buffer in ends)
        self.work: dict[str, float] = {}

    def weigh(self) -> None:
        """The arithmetic of each stage, with that of the stages which only it reads, and reads once."""
        plan = self.result.start.plan
        for name, stage in plan.stages.items():
            reads = Counter(at.buffer.name for at in find(stage.definition.body, Load))
            own = (x for x, n in reads.items() if x in self.work and n == len(plan.readers[x]) == 1)
            behind = sum(self.work[read] for read in own if not plan.stages[read].definition.body.reduces)
            self.work[name] = costs.arithmetic(stage.definition.body, self.target) + behind

    def storing(self, buffer: Buffer) -> float:
        size = costs.points(buffer.shape)
        if self.target.max_buffer_bytes < buffer.nbytes < INF:
            return INF
        return size * costs.STORING * (8 if size > _BLOATED * self.largest else 1) + costs.launching(
            self.target
        )

    def inlining(self, definition: Definition, uses: list[tuple[_Reader, Load]]) -> float:
        """What it costs beyond computing each element once."""
        if _is_view(definition, self.target):
            return 0
        if len(uses) > _MOST_COPIES:
            return INF
        again = sum(reader.evaluations(at) for reader, at in uses) - costs.points(definition.buffer.shape)
        if definition.body.spans:
            free = len(uses) == 1 and not isinstance(definition.body, Scatter)
            return 1 if free and uses[0][0].takes_as_epilogue(definition, uses[0][1]) else INF
        if definition.body.reduces:
            if len(uses) == 1 and uses[0][0].takes_as_epilogue(definition, uses[0][1]):
                return 1  # it takes the reader's loops
            short = all(map(is_short, main_reductions(definition.body)))
            if not short or (again > 0 and not all(reader.in_reduction(at) for reader, at in uses)):
                return INF
        elif again > 0 and not self.target.gpu and definition.body.chooses and _nests(definition.body):
            # Vectors would take its tests lane by lane at every tap of a window. A tile takes them once.
            stages = [reader.updated() for reader, at in uses if reader.in_reduction(at)]
            if any(reuse.window(stage) and not reuse.contraction(stage) for stage in stages):
                return INF
        idle = sum(reader.evaluations(at) for reader, at in uses if not reader.in_reduction(at))
        return max(again * self.work[definition.buffer.name] - idle * costs.HIDDEN, float(again > 0))

    def takes(self, name: str, place: Place, cost: float) -> bool:
        """Notes a place that a stage could have, and says whether it is to have it."""
        options = self.result.options[name]
        if cost < INF:
            options[place] = cost
        asked = self.asked.get(name)
        chosen = cost < INF and asked == place if asked else cost <= options["store"]
        if chosen:
            self.result.places[name] = place
        return chosen

    def in_one_pass(self) -> None:
        """Makes a softmax between two contractions online, so that its scores need never be stored."""
        stages = self.result.start.plan.stages
        if not any(
            node.op == "maximum" for x in stages.values() for node in main_reductions(x.definition.body)
        ):
            return
        for name in reversed(list(stages)):
            s = self.result.start
            after = in_one_pass(s.plan, s.plan.stages[name]) if name in s.plan.stages else None
            if after and (fused := attention.attention(after, after.stages[name])):
                scores = after.buffers[fused.scores]
                self.result.scores.add(scores.name)
                self.result.options[scores.name] = {"store": (storing := self.storing(scores))}
                self.result.places[scores.name] = "store"
                if self.takes(scores.name, "inside", min(storing, sys.maxsize) * (0.5 if fused.pays else 2)):
                    self.result.start = s.online_softmax(name)

    def inline(self, kept: set[str]) -> None:
        self.weigh()
        s, kept = self.result.start, kept | self.result.scores
        uses: defaultdict[str, list[tuple[_Reader, Load]]] = defaultdict(list)
        depth: defaultdict[str, int] = defaultdict(int)
        chosen = []
        for name, stage in reversed(list(s.plan.stages.items())):
            definition = stage.definition
            if name not in kept:
                self.result.options[name] = {"store": self.storing(definition.buffer)}
                self.result.places[name] = "store"
            free = name not in kept and depth[name] < _DEEPEST
            if free and self.takes(name, "inline", self.inlining(definition, uses[name])):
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
        self.result.start = s.inline(*chosen) if chosen else s

    def as_tile(self, operand: reuse.Operand, reader: str, times: float) -> bool:
        """Whether an operand is computed as its tiles are filled, which is `times` times over."""
        plan, name = self.result.start.plan, operand.buffer.name
        alone = operand.name == name and [stage.name for stage in plan.readers[name]] == [reader]
        if name not in self.result.options or not alone or operand.indirect:
            return False
        body = plan.stages[name].definition.body
        if body.spans or not all(map(is_short, main_reductions(body))):
            return False
        again = (times - 1) * costs.points(operand.buffer.shape)
        return self.takes(name, "inside", max(again, 1) * costs.arithmetic(body, self.target))

    def kernel(self, stage: Stage) -> Kernel:
        plan = self.result.start.plan
        if fused := attention.attention(plan, stage):
            return Kernel(fused, frozenset([fused.scores]))
        if reuse.has_own_kernel(stage):
            return Kernel()
        if found := reuse.contraction(stage):
            members = set()
            for operand in found.operands if self.target.gpu else layouts.panels(stage, found):
                # A window reads each element many times, and a padded copy is cheaper than as many tests.
                windowed = any(len(index.vars) > 1 for at in operand.reads for index in at.args)
                missed = (x.var.extent for x in stage.loops if not x.reduces and x.name not in operand.vars)
                times = costs.points(missed) / _TILE * 3 - 2 if self.target.gpu else 1
                if not windowed and self.as_tile(operand, stage.name, times):
                    members.add(operand.buffer.name)
            return Kernel(found, frozenset(members))

        def allowed(name: str) -> bool:
            return name in self.result.options and self.asked.get(name) != "store"

        if shared := rows.shared(plan, stage, self.target, allowed):
            for name in shared.members:
                self.result.options[name]["inside"] = self.result.options[name]["store"] / 2
                self.result.places[name] = "inside"
            return Kernel(shared, frozenset(shared.members))
        if window := reuse.window(stage):
            tiles = (o.buffer.name for o in window.operands if self.as_tile(o, stage.name, 1.5))
            return Kernel(window, frozenset(tiles))
        return Kernel()


def partition(outputs: Any, target: Target, asked: Mapping[str, Place]) -> Partition:
    """Gives each stage its cheapest place, or the one that is `asked` for it."""
    s = schedule(outputs)
    for name, stage in s.plan.stages.items():
        s = s.hoist(name) if misplaced_reductions(stage.definition) else s
    partitioner = _Partitioner(s, target, asked)
    result = partitioner.result
    partitioner.in_one_pass()
    partitioner.inline(partitioner.outputs)
    fused = result.start
    result.start = layouts.repacked(fused, target)
    if result.start is not fused:  # a copy can take in the stage that it copies
        partitioner.inline(partitioner.outputs | (result.start.plan.stages.keys() - fused.plan.stages.keys()))
    result.start = layouts.in_groups(result.start, target)
    inside: set[str] = set()
    for name, stage in reversed(list(result.start.plan.stages.items())):
        if name not in inside and all(loop.var.extent.hi for loop in stage.loops):
            result.kernels[name] = partitioner.kernel(stage)
            inside |= result.kernels[name].members
    return result
