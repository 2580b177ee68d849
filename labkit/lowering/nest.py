"""Builds the loop IR that a schedule describes: a kernel for each stage that is stored."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from labkit.errors import ScheduleError
from labkit.frontend.expressions.algorithm import fresh
from labkit.ir import algebra as alg
from labkit.ir import proofs
from labkit.ir import stmt as st
from labkit.ir.expr import ZERO, Buffer, Load, Var, load
from labkit.ir.stmt import GROUP_AXES, LOCAL_AXES, Argument, Block, Bound, For, Kernel, Module, Stmt
from labkit.ir.target import Target
from labkit.lowering import caches, regions
from labkit.lowering.pipeline import overlap
from labkit.lowering.realize import Context, outside, realize
from labkit.recipes.defaults import packing_loops
from labkit.schedules import Schedule
from labkit.scheduling.loops import Loop, Loops
from labkit.scheduling.plan import Cache, Pipeline, Plan, Stage

WARP = 32


def _grid(loops: Loops) -> tuple[Bound, ...]:
    grid = [Bound(loop.var, loop.kind, loop.steps) for loop in loops.loops if loop.bound]
    if any(loop.kind == "tensor_core" for loop in loops.loops):
        if any(bound.axis == "local.x" for bound in grid):
            raise ScheduleError(
                "tensor_core needs local.x for the 32 lanes of a warp. Bind warps to local.y and local.z."
            )
        grid.append(Bound(Var(fresh("lane", loops.names), alg.index(WARP)), "local.x"))
    return tuple(sorted(grid, key=lambda bound: bound.axis not in GROUP_AXES))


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
        self.kernels: list[Kernel] = []
        self.temporaries: list[Buffer] = []
        self.swizzled: set[str] = set()
        self.pipelined: set[str] = set()

    def to_storage(self, block: Block) -> Block:
        if not self.plan.textures:
            return block
        return st.map_accesses(
            block, lambda at: load(self.stored[at.buffer.name], *at.args) if self.is_image(at) else at
        )

    def is_image(self, at: Load) -> bool:
        return at.buffer.scope == "global" and at.buffer.name in self.plan.textures

    def add_kernel(self, name: str, context: Context, body: Block, comment: str, stage: str = "") -> None:
        for at in st.accesses(body):
            if at.buffer.scope == "global" and at.buffer.name in self.plan.attached:
                raise ScheduleError(
                    f"{name} reads {at.buffer.name} outside the loop where it is computed. Move compute_at "
                    "to a "
                    f"loop around every reader, or leave {at.buffer.name} as a kernel of its own."
                )
        self.temporaries += context.temporaries
        self.kernels.append(
            Kernel(
                f"compute_{name}" if stage else name,
                context.grid,
                self.to_storage(body),
                tuple(context.hints),
                comment,
                stage,
            )
        )

    def pack(self, context: Context, cache: Cache, stage: Stage, body: Block) -> tuple[Block, str]:
        """Adds the kernel that fills a global cache. Gives `body` reading from it, and its name."""
        reads = caches.reads_of(body, cache.tensor)
        if not reads:
            return body, cache.tensor
        if len(reads) > 1 or any(at.reads for at in reads[0].args):
            raise ScheduleError(
                f"packing needs {stage.name} to read {cache.tensor} at one plain index. Use a local cache."
            )
        order = list(dict.fromkeys([*(loop.var for loop in stage.loops.loops), *caches.loops_in(body)]))
        region = regions.gathered(reads[0], order, None)
        tensor = reads[0].buffer
        to, body = caches.lay_out(context, cache, region, tensor.dtype, body)
        # The copy is written in the order in which it is stored.
        axes = sorted(region.axes, key=lambda axis: to.args.index(axis) if axis in to.args else -1)
        loops = packing_loops(axes, cache.vector, self.target)
        own = Context(_grid(loops), self.taken)
        fill = realize(
            own, loops, to, load(tensor, *region.source), proofs.bounds_test(region.source, tensor.shape)
        )
        comment = f"cache_read({cache.tensor}): a copy in the order in which {stage.name} reads it."
        self.add_kernel(
            fresh(f"pack_{cache.tensor}", [kernel.name for kernel in self.kernels]),
            own,
            (st.Section("", fill, cache.steps),),
            comment,
        )
        self.temporaries.append(to.buffer)
        return body, to.buffer.name

    def scoped(self, cache: Cache, stage: Stage) -> Cache:
        if cache.scope is not None or cache.at is None:
            return cache
        inside = stage.loops.loops[stage.loops.names.index(cache.at) + 1 :]
        shared = any(loop.kind in LOCAL_AXES or loop.kind == "tensor_core" for loop in inside)
        together = any(loop.bound for loop in self.plan.stages[cache.tensor].loops.loops)
        return replace(cache, scope="local" if shared and not together else "private")

    def place(self, context: Context, cache: Cache, stage: Stage, source: str, body: Block) -> Block:
        producer = self.plan.stages[cache.tensor] if cache.kind == "compute" else None
        exact = any(loop.kind == "tensor_core" for loop in stage.loops.loops)
        around = outside(stage.loops, str(cache.at))
        before = set(context.caches)

        def fill(block: Block) -> Block:
            return caches.insert(context, cache, source, block, producer, exact)

        body = (
            _at_loop(body, around[-1].var, lambda loop: (replace(loop, body=fill(loop.body)),))
            if around
            else fill(body)
        )
        if cache.swizzle:
            self.swizzled |= context.caches - before
        return body

    def pipeline(self, context: Context, pipeline: Pipeline, loop: Loop, body: Block) -> Block:
        if loop.kind not in ("serial", "unroll"):
            raise ScheduleError(
                f"{loop.name} runs in parallel, so it has no later pass to fetch. Pipeline a serial loop."
            )
        before = len(context.pipelined)
        async_copies = bool(self.target and self.target.ampere)
        body = _at_loop(body, loop.var, lambda found: overlap(context, pipeline, found, async_copies))
        if len(context.pipelined) == before:
            raise ScheduleError(
                f"pipeline({loop.name!r}) has nothing to fetch ahead: no cache is filled from global memory "
                f"in that loop. Add cache_read(..., at={loop.name!r})."
            )
        self.pipelined |= context.pipelined
        return body

    def reads(self, stage: Stage) -> set[str]:
        """What the stage reads, itself or through the stages that are computed inside it."""
        found: set[str] = set()
        stack = list(stage.reads)
        while stack:
            if (name := stack.pop()) not in found:
                found.add(name)
                stack += self.plan.stages[name].reads if name in self.plan.attached else []
        return found

    def build(self, stage: Stage) -> None:
        definition, loops = stage.definition, stage.loops
        context = Context(_grid(loops), self.taken)
        wanted = [self.scoped(cache, stage) for cache in self.plan.caches_in(stage.name)]
        read = self.reads(stage)
        for cache in wanted:
            if cache.kind != "write" and cache.tensor not in read:
                raise ScheduleError(
                    f"{stage.name} does not read {cache.tensor}. Place it at a loop of a stage that does."
                )
        written = next((cache for cache in wanted if cache.kind == "write"), None)
        to = load(self.stored[stage.name] if self.target else definition.buffer, *definition.axes)
        body = realize(context, loops, to, definition.body, cache=written)
        sources = {name: name for name in read}
        for cache in wanted:
            if cache.scope == "global":
                body, sources[cache.tensor] = self.pack(context, cache, stage, body)
        # Consumers come before producers, and inner caches before the outer ones that feed them.
        placed = [cache for cache in wanted if cache.kind != "write" and cache.at]
        placed.sort(
            key=lambda c: (
                self.plan.position[c.tensor],
                c.kind == "read",
                len(outside(loops, str(c.at))),
                c.scope == "private",
            )
        )
        for cache in reversed(placed):
            body = self.place(context, cache, stage, sources[cache.tensor], body)
        body = caches.relax_guards(context, body)
        for pipeline in self.plan.pipelines:
            if pipeline.stage == stage.name:
                body = self.pipeline(context, pipeline, loops[pipeline.loop], body)
        each = alg.product(loop.var.extent for loop in loops.loops if not loop.bound and not loop.reduces)
        who = "warp" if any(loop.kind == "tensor_core" for loop in loops.loops) else "item"
        count = alg.fixed(each)
        amount = "its part" if count is None else "one element" if count == 1 else f"{count} elements"
        self.add_kernel(
            stage.name, context, body, f"Each {who} computes {amount} of {stage.name}.", stage.name
        )


def loop_nest(s: Schedule, target: Target | None = None) -> Module:
    """The IR of a schedule as it stands. To run it, `complete` it and give the target."""
    plan = s._plan
    builder = _Builder(plan, target)
    for stage in plan.roots:
        if ZERO not in stage.definition.buffer.shape:
            builder.build(stage)
    inputs, outputs = [buffer.name for buffer in plan.algorithm.inputs], plan.algorithm.output_names
    roles = dict.fromkeys(inputs, "input") | dict.fromkeys(outputs, "output")
    arrays = [
        builder.stored[name] for name in (*roles, *(name for name in builder.stored if name not in roles))
    ]
    return Module(
        tuple(
            Argument(
                buffer, roles.get(buffer.name, "temporary"), buffer.dtype, plan.textures.get(buffer.name)
            )
            for buffer in (*arrays, *builder.temporaries)
        ),
        plan.algorithm.params,
        tuple(builder.kernels),
        requirements=plan.algorithm.requirements,
        swizzled=frozenset(builder.swizzled),
        pipelined=frozenset(builder.pipelined),
        route=plan.route,
        registers=plan.registers,
    )
