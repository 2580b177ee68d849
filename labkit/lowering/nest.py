"""Builds the loop IR that a schedule describes: a kernel for each stage that is stored."""

import itertools
import math
from dataclasses import replace

from labkit.errors import ScheduleError
from labkit.ir import algebra as alg
from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.expr import ZERO, Buffer, Load, Var, load
from labkit.ir.reducers import Scatter
from labkit.ir.stmt import GROUP_AXES, ArrayArgument, Block, GridLoop, KernelFunction, Module
from labkit.ir.symbol import fresh
from labkit.ir.target import Target
from labkit.lowering import caches, regions
from labkit.lowering.context import KernelContext
from labkit.lowering.idle_guards import early_edges
from labkit.lowering.long_rows import long_rows_shared
from labkit.lowering.realize import realize
from labkit.lowering.scans import scan
from labkit.lowering.scatters import scatter
from labkit.scheduling import legality
from labkit.scheduling.loops import Loops
from labkit.scheduling.plan import Cache, Plan, Stage

GROUP_ITEMS = 256  # where no step says
_CPU_RUN = 16384  # elements that outweigh the start of a group


def _grid(loops: Loops) -> tuple[GridLoop, ...]:
    grid = [GridLoop(loop.var, loop.axis, loop.steps) for loop in loops if loop.axis]
    if loops.instruction:
        grid.append(GridLoop(Var(fresh("lane", loops.names), alg.index(loops.instruction.lanes)), "local.x"))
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

    def add_kernel(
        self, name: str, context: KernelContext, body: Block, comment: str, via_local: bool = False
    ) -> None:
        self.temporaries += context.temporaries
        body = self.to_storage(body)
        kernel = KernelFunction(name, context.grid, body, tuple(context.hints), comment)
        self.kernels.append(replace(kernel, instruction=context.instruction, results_via_local=via_local))

    def pack(self, context: KernelContext, cache: Cache, stage: Stage, body: Block) -> Block:
        """Adds the kernel that fills a global cache. Gives `body` reading from it."""
        reads = caches.reads_of(context, body, cache)
        if not reads:
            return body
        if len(reads) > 1 or any(at.reads for at in reads[0].args):
            raise ScheduleError(
                f"packing needs {stage.name} to read {cache.access or cache.tensor} at one plain index. Use a "
                "local cache."
            )
        order = [loop.var for loop in stage.loops] + [loop.var for loop in st.loops_in(body)]
        region = regions.gathered(reads[0], list(dict.fromkeys(order)), None)
        region = replace(region, ends=early_edges(context, body, reads[0]))
        tensor, names = context.origins.get(reads[0].buffer, (reads[0].buffer, ()))
        to, body = caches.lay_out(context, cache, region, tensor.dtype, body)
        context.origins[to.buffer] = tensor, names
        # The copy is written in the order in which it is stored.
        axes = sorted(region.axes, key=lambda axis: to.args.index(axis) if axis in to.args else -1)
        loops = _packing_loops(axes, cache.vector, self.target)
        own = KernelContext(_grid(loops), self.taken, loops.hints)
        valid = region.holds(region.source, tensor)
        fill = realize(own, loops, to, load(tensor, *region.source), valid)
        comment = f"cache_read({cache.tensor}): a copy in the order in which {stage.name} reads it."
        name = fresh(f"pack_{cache.tensor}", [kernel.name for kernel in self.kernels])
        self.add_kernel(name, own, (st.Section("", fill, cache.steps),), comment)
        self.temporaries.append(to.buffer)
        return body

    def begin(self, stage: Stage, to: Load) -> None:
        """Adds the kernel that gives a scatter its first values."""
        loops = Loops.over(stage.definition.axes)
        if self.target and loops:
            items = min(GROUP_ITEMS, self.target.max_items) if self.target.gpu else _CPU_RUN
            items = int(min(items, alg.product(to.buffer.shape).hi))
            loops = (
                loops.fuse(loops.names, "flat").split("flat", items, "group", "item").bind("group", "group.x")
            )
            loops = loops.bind("item", "local.x") if self.target.gpu else loops
        own = KernelContext(_grid(loops), self.taken, loops.hints)
        body = realize(own, loops, to, stage.definition.body.args[0])
        self.check_stored(stage, body)
        self.add_kernel(
            f"start_{stage.name}", own, body, f"{stage.name} as it is before any value is scattered."
        )

    def check_stored(self, stage: Stage, body: Block) -> None:
        for name in self.plan.attached & {b.name for b in effects.reads(body) if b.scope == "global"}:
            raise ScheduleError(
                f"{stage.name} reads {name} outside the loop where it is computed. Move compute_at to a loop "
                f"around every reader, or leave {name} as a kernel of its own."
            )

    def build(self, stage: Stage) -> None:
        definition, loops = stage.definition, stage.loops
        for name in self.plan.inside(stage.name):
            legality.whole_stage(self.plan, self.plan.stages[name], stage)
        context = KernelContext(
            _grid(loops), self.taken, loops.hints, self.target, instruction=loops.instruction
        )
        placer = caches.Placer(self.plan, stage, context)
        to = load(self.stored[stage.name] if self.target else definition.buffer, *definition.axes)
        value, written = placer.marked(stage).body, placer.write_cache(stage)
        if via_local := bool(loops.instruction and written and written.scope == "local"):
            written = written and replace(written, scope="private")
        if isinstance(value, Scatter):
            self.begin(stage, to)
            if any(axis.extent is ZERO for axis in value.axes):
                return
            body = scatter(context, loops, to.buffer, value, written)
        elif value.spans:
            body = scan(context, loops, to, value)
        elif turn := next((loop for loop in loops if loop.shared_over), None):
            body = long_rows_shared(context, loops, turn, to, value)
        else:
            body = realize(context, loops, to, value, cache=written)
        for cache in placer.caches_in(stage):
            if cache.scope == "global":
                body = self.pack(context, cache, stage, body)
        body = placer.unmarked(placer.furnish(stage, loops, body))
        self.check_stored(stage, body)
        self.add_kernel(f"compute_{stage.name}", context, body, _share_of_an_item(stage), via_local)


def _share_of_an_item(stage: Stage) -> str:
    loops = stage.loops
    count = alg.fixed(alg.product(loop.var.extent for loop in loops if not loop.axis and not loop.reduces))
    ragged = any(loop.var.name in guard.vars for guard in loops.guards for loop in loops if not loop.reduces)
    elements = "one element" if count == 1 else f"{'up to ' * ragged}{count} elements"
    amount = "its part" if count is None else elements
    if isinstance(stage.definition.body, Scatter):
        return f"Each item scatters {amount.replace('element', 'value')} into {stage.name}."
    team = math.prod(loop.extent or 1 for loop in loops if loop.reduces and loop.axis)
    who = loops.instruction.team if loops.instruction else f"set of {team} items" if team > 1 else "item"
    return f"Each {who} computes {amount} of {stage.name}."


def loop_nest(plan: Plan, target: Target | None = None) -> Module:
    """The IR of a plan as it stands. With no target, it is only for reading."""
    builder = _Builder(plan, target)
    for stage in plan.roots:
        if ZERO not in stage.definition.buffer.shape:
            builder.build(stage)
    inputs, outputs = [buffer.name for buffer in plan.algorithm.inputs], plan.algorithm.output_names
    roles: dict[str, st.Role] = {**dict.fromkeys(inputs, "input"), **dict.fromkeys(outputs, "output")}
    tables = {buffer.name: data for buffer, data in plan.algorithm.tables.items()}
    stored = [builder.stored[name] for name in dict.fromkeys([*roles, *builder.stored]) if name not in tables]
    arrays = tuple(
        ArrayArgument(b, roles.get(b.name, "temporary"), b.dtype, plan.textures.get(b.name))
        for b in (*stored, *builder.temporaries)
    )
    return Module(
        arrays,
        tuple(st.ScalarArgument(param, param.dtype) for param in plan.algorithm.params),
        tuple(builder.kernels),
        requirements=plan.algorithm.to_schedule.requirements,
        route=plan.route,
        registers=plan.registers,
        constants={**dict.fromkeys(plan.constants), **tables},
    )
