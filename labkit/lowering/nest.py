"""Builds the loop IR that a schedule describes: a kernel for each stage that is stored."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

from labkit.errors import ScheduleError
from labkit.ir import algebra as alg
from labkit.ir import effects, proofs
from labkit.ir import stmt as st
from labkit.ir.expr import ZERO, Buffer, Load, Var, load
from labkit.ir.stmt import GROUP_AXES, ArrayArgument, Block, For, GridLoop, KernelFunction, Module, Stmt
from labkit.ir.symbol import fresh
from labkit.ir.target import Target
from labkit.lowering import caches, regions
from labkit.lowering.pipeline import overlap
from labkit.lowering.realize import KernelContext, loops_around, realize
from labkit.scheduling import legality
from labkit.scheduling.loops import Loop, Loops
from labkit.scheduling.plan import Cache, Pipeline, Plan, Stage

WARP = 32
GROUP_ITEMS = 256  # where no step says


def _grid(loops: Loops) -> tuple[GridLoop, ...]:
    grid = [GridLoop(loop.var, loop.axis, loop.steps) for loop in loops if loop.axis]
    if loops.on_tensor_cores:
        grid.append(GridLoop(Var(fresh("lane", loops.names), alg.index(WARP)), "local.x"))
    return tuple(sorted(grid, key=lambda bound: bound.axis not in GROUP_AXES))


def _packing_loops(axes: list[Var], vector: int, target: Target | None) -> Loops:
    """The loops of the kernel that fills a global cache."""
    loops = Loops.over(axes)
    if vector > 1 and axes:
        loops = loops.split(axes[-1].name, vector, "piece", "lane").mark("lane", "vector")
    names = [loop.name for loop in loops if loop.is_plain]
    if target is None or not names:
        return loops
    if target.gpu:
        loops = loops.fuse(names, "flat").split("flat", min(GROUP_ITEMS, target.max_items), "group", "item")
        return loops.bind("group", "group.x").bind("item", "local.x")
    groups = itertools.accumulate((loop.var.extent for loop in loops), alg.mul)
    cut = next((n for n, count in enumerate(groups, 1) if count.hi >= 8), None)
    return loops.fuse(names[:cut], "group").bind("group", "group.x")


def _at_loop(block: Block, var: Var, change: Callable[[For], Block]) -> Block:
    def visit(stmt: Stmt) -> Block:
        return change(stmt) if isinstance(stmt, For) and stmt.var is var else (stmt,)

    return st.transform(block, visit)


class _Builder:
    def __init__(self, plan: Plan, target: Target | None) -> None:
        self.plan, self.target = plan, target
        self.taken = {*plan.buffers, *(param.name for param in plan.algorithm.params)}
        self.stored = {
            name: buffer.but(scope="texture") if name in plan.textures else buffer
            for name, buffer in plan.buffers.items()
            if name not in plan.attached
        }
        self.kernels: list[KernelFunction] = []
        self.temporaries: list[Buffer] = []

    def to_storage(self, block: Block) -> Block:
        def place(at: Load) -> Load:
            is_image = at.buffer.scope == "global" and at.buffer.name in self.plan.textures
            return load(self.stored[at.buffer.name], *at.args) if is_image else at

        return st.map_accesses(block, place) if self.plan.textures else block

    def add_kernel(self, name: str, context: KernelContext, body: Block, comment: str) -> None:
        self.temporaries += context.temporaries
        body = self.to_storage(body)
        self.kernels.append(KernelFunction(name, context.grid, body, tuple(context.hints), comment))

    def pack(self, context: KernelContext, cache: Cache, stage: Stage, body: Block) -> tuple[Block, str]:
        """Adds the kernel that fills a global cache. Gives `body` reading from it, and its name."""
        reads = caches.reads_of(body, cache.tensor)
        if not reads:
            return body, cache.tensor
        if len(reads) > 1 or any(at.reads for at in reads[0].args):
            raise ScheduleError(
                f"packing needs {stage.name} to read {cache.tensor} at one plain index. Use a local cache."
            )
        order = [loop.var for loop in stage.loops] + [loop.var for loop in st.loops_in(body)]
        region = regions.gathered(reads[0], list(dict.fromkeys(order)), None)
        tensor = reads[0].buffer
        to, body = caches.lay_out(context, cache, region, tensor.dtype, body)
        # The copy is written in the order in which it is stored.
        axes = sorted(region.axes, key=lambda axis: to.args.index(axis) if axis in to.args else -1)
        loops = _packing_loops(axes, cache.vector, self.target)
        own = KernelContext(_grid(loops), self.taken, loops.hints)
        valid = proofs.bounds_test(region.source, tensor.shape)
        fill = realize(own, loops, to, load(tensor, *region.source), valid)
        comment = f"cache_read({cache.tensor}): a copy in the order in which {stage.name} reads it."
        name = fresh(f"pack_{cache.tensor}", [kernel.name for kernel in self.kernels])
        self.add_kernel(name, own, (st.Section("", fill, cache.steps),), comment)
        self.temporaries.append(to.buffer)
        return body, to.buffer.name

    def rank(self, cache: Cache, loops: Loops) -> tuple[int, bool, int, bool]:
        """Highest first: consumers come before producers, and inner caches before the outer ones that feed them."""
        depth = len(loops_around(loops, str(cache.at)))
        return self.plan.position[cache.tensor], cache.kind == "read", depth, cache.scope == "private"

    def place(self, context: KernelContext, cache: Cache, stage: Stage, source: str, body: Block) -> Block:
        producer = self.plan.stages[cache.tensor] if cache.kind == "compute" else None
        exact = stage.loops.on_tensor_cores
        around = loops_around(stage.loops, str(cache.at))

        def fill(block: Block) -> Block:
            return caches.insert(context, cache, source, block, producer, exact)

        if not around:
            return fill(body)
        return _at_loop(body, around[-1].var, lambda loop: (replace(loop, body=fill(loop.body)),))

    def pipeline(self, context: KernelContext, pipeline: Pipeline, loop: Loop, body: Block) -> Block:
        async_copies = bool(self.target and self.target.ampere)
        overlapped = _at_loop(body, loop.var, lambda found: overlap(context, pipeline, found, async_copies))
        if overlapped == body:
            raise ScheduleError(
                f"pipeline({loop.name!r}) has nothing to fetch ahead: no cache is filled from global memory "
                f"in that loop. Add cache_read(..., at={loop.name!r})."
            )
        return overlapped

    def build(self, stage: Stage) -> None:
        definition, loops = stage.definition, stage.loops
        legality.whole_stage(self.plan, stage)
        context = KernelContext(_grid(loops), self.taken, loops.hints)
        wanted = [replace(c, scope=self.plan.scope_of(c)) for c in self.plan.caches_in(stage.name)]
        written = next((cache for cache in wanted if cache.kind == "write"), None)
        to = load(self.stored[stage.name] if self.target else definition.buffer, *definition.axes)
        body = realize(context, loops, to, definition.body, cache=written)
        sources = {cache.tensor: cache.tensor for cache in wanted}
        for cache in wanted:
            if cache.scope == "global":
                body, sources[cache.tensor] = self.pack(context, cache, stage, body)
        placed = [cache for cache in wanted if cache.kind != "write" and cache.at]
        for cache in reversed(sorted(placed, key=lambda cache: self.rank(cache, loops))):
            body = self.place(context, cache, stage, sources[cache.tensor], body)
        body = caches.relax_guards(context, body)
        for pipeline in self.plan.pipelines:
            if pipeline.stage == stage.name:
                body = self.pipeline(context, pipeline, loops[pipeline.loop], body)
        for name in self.plan.attached & {b.name for b in effects.reads(body) if b.scope == "global"}:
            raise ScheduleError(
                f"{stage.name} reads {name} outside the loop where it is computed. Move compute_at to a loop "
                f"around every reader, or leave {name} as a kernel of its own."
            )
        self.add_kernel(f"compute_{stage.name}", context, body, _share_of_an_item(stage))


def _share_of_an_item(stage: Stage) -> str:
    loops = stage.loops
    count = alg.fixed(alg.product(loop.var.extent for loop in loops if not loop.axis and not loop.reduces))
    ragged = any(loop.var.name in guard.vars for guard in loops.guards for loop in loops if not loop.reduces)
    elements = "one element" if count == 1 else f"{'up to ' * ragged}{count} elements"
    amount = "its part" if count is None else elements
    team = math.prod(loop.extent or 1 for loop in loops if loop.reduces and loop.axis)
    who = "warp" if loops.on_tensor_cores else f"set of {team} items" if team > 1 else "item"
    return f"Each {who} computes {amount} of {stage.name}."


def loop_nest(plan: Plan, target: Target | None = None) -> Module:
    """The IR of a plan as it stands. With no target, it is only for reading."""
    builder = _Builder(plan, target)
    for stage in plan.roots:
        if ZERO not in stage.definition.buffer.shape:
            builder.build(stage)
    inputs, outputs = [buffer.name for buffer in plan.algorithm.inputs], plan.algorithm.output_names
    roles: dict[str, st.Role] = {**dict.fromkeys(inputs, "input"), **dict.fromkeys(outputs, "output")}
    stored = [builder.stored[name] for name in dict.fromkeys([*roles, *builder.stored])]
    arrays = tuple(
        ArrayArgument(b, roles.get(b.name, "temporary"), b.dtype, plan.textures.get(b.name))
        for b in (*stored, *builder.temporaries)
    )
    return Module(
        arrays,
        tuple(st.ScalarArgument(param, param.dtype) for param in plan.algorithm.params),
        tuple(builder.kernels),
        requirements=plan.algorithm.requirements,
        route=plan.route,
        registers=plan.registers,
    )
