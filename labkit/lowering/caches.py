"""Puts a stage's caches into its loop nest: declares each, fills it, and points the reads at it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from labkit.errors import ScheduleError
from labkit.frontend.expressions.algorithm import Definition
from labkit.ir import algebra as alg
from labkit.ir import effects, proofs
from labkit.ir import stmt as st
from labkit.ir.expr import ONE, Buffer, Expr, Load, Var, find, is_op, load, loads
from labkit.ir.printer import show
from labkit.ir.reducers import guard_and_term
from labkit.ir.stmt import Block, Declare, For, Section
from labkit.ir.symbol import Symbol, label_of
from labkit.lowering import idle_guards, regions
from labkit.lowering.context import KernelContext, loops_around
from labkit.lowering.fills import fill_loops
from labkit.lowering.pipeline import overlap
from labkit.lowering.realize import realize
from labkit.lowering.regions import Region
from labkit.lowering.ring import through_ring
from labkit.scheduling.accesses import selects
from labkit.scheduling.loops import Loops
from labkit.scheduling.plan import Cache, Plan, Stage, softmax_in
from labkit.scheduling.stages import element


def reads_of(context: KernelContext, block: Block, cache: Cache) -> list[Load]:
    """Those that the cache is to serve."""

    def wanted(at: Load) -> bool:
        tensor, names = context.origins.get(at.buffer, (at.buffer, ()))
        return tensor.name == cache.tensor and tensor.scope == "global" and cache.access in (None, *names)

    return list(dict.fromkeys(filter(wanted, effects.accesses(block))))


def lay_out(
    context: KernelContext, cache: Cache, region: Region, dtype: str, block: Block
) -> tuple[Load, Block]:
    """Makes the cache's buffer. Gives its element at the region's axes, and `block` reading from it."""
    kept = [n for n, axis in enumerate(region.axes) if axis.extent is not ONE]
    if cache.order is not None:
        if cache.order and sorted(cache.order) != list(range(len(kept))):
            raise ScheduleError(
                f"{cache.name} has {len(kept)} axes, so order= must list 0 to {len(kept) - 1}, once each."
            )
        kept = [kept[n] for n in cache.order] if cache.order else kept[::-1]
    shape = [region.axes[n].extent for n in kept]
    if shape:
        shape[-1] = alg.add(shape[-1], cache.pad)
    buffer = context.buffer(cache.name, shape, dtype, cache.scope or "private").but(swizzled=cache.swizzle)
    context.caches.add(buffer)
    table: dict[Expr, Expr] = {}
    for read, slot in region.slots.items():
        table[read] = new = load(buffer, *(slot[n] for n in kept))
        tests = *alg.conjuncts(proofs.bounds_test(read.args, read.buffer.shape)), *region.ends
        context.zero_unless[new] = {*tests, *context.zero_unless.get(read, ())} if region.zeros else set()
    rewritten = st.map_exprs(block, lambda e: alg.replace(e, table) if e.reads else e)
    return load(buffer, *(region.axes[n] for n in kept)), rewritten


def _only_scores(stage: Stage, tensor: str) -> bool:
    """Whether a softmax reads it for its scores alone. That tests their edges itself, so a tile needs no zeros."""
    joint = softmax_in(stage.definition.body)
    reads = [at for at in find(stage.definition.body, Load) if at.buffer.name == tensor]
    if not joint or len(reads) != 1 or not is_op(term := guard_and_term(joint)[1], "tuple"):
        return False
    return [reads[0] in loads(part) for part in term.args] == [True, *[False] * len(term.args[1:])]


def _at_loop(block: Block, var: Var, change: Callable[[For], Block]) -> Block:
    def visit(stmt: st.Stmt) -> Block:
        return change(stmt) if isinstance(stmt, For) and stmt.var is var else (stmt,)

    return st.transform(block, visit)


@dataclass
class Placer:
    """Places the caches of one kernel: its own stage's, and those of the stages that are computed inside it."""

    plan: Plan
    root: Stage
    context: KernelContext

    def caches_in(self, stage: Stage) -> list[Cache]:
        return [replace(c, scope=self.plan.scope_of(c)) for c in self.plan.caches_in(stage.name)]

    def write_cache(self, stage: Stage) -> Cache | None:
        return next((cache for cache in self.caches_in(stage) if cache.kind == "write"), None)

    def marked(self, stage: Stage) -> Definition:
        """With a stand-in for the tensor in each read that a step has named, so that it can be found later."""
        hosts = self.plan.inside(self.root.name)
        named = dict.fromkeys(c.access for c in self.plan.caches if c.access and c.stage in hosts)

        def mark(at: Expr) -> Expr:
            if not isinstance(at, Load) or not (names := tuple(text for text in named if selects(text, at))):
                return at
            stand_in = at.buffer.but(name=Symbol(at.buffer.name, key=names))
            self.context.origins[stand_in] = at.buffer, names
            return load(stand_in, *at.args)

        body = stage.definition.body
        return replace(stage.definition, body=alg.rewrite(body, mark, lambda e: e.reads) if named else body)

    def unmarked(self, block: Block) -> Block:
        tensors = {b: origin for b, (origin, _) in self.context.origins.items() if isinstance(b.name, Symbol)}
        return (
            st.map_buffers(block, tensors, lambda at: load(tensors[at.buffer], *at.args))
            if tensors
            else block
        )

    def furnish(self, stage: Stage, loops: Loops, body: Block) -> Block:
        """`body`, which runs `loops`, with the stage's tiles and pipelines."""

        def rank(cache: Cache) -> tuple[int, bool, int, bool]:
            """Highest first: consumers come before producers, and inner caches before the outer ones that feed them."""
            depth = len(loops_around(loops, str(cache.at)))
            return self.plan.position[cache.tensor], cache.kind == "read", depth, cache.scope == "private"

        for cache in reversed(
            sorted((c for c in self.caches_in(stage) if c.kind != "write" and c.at), key=rank)
        ):
            body = self.place(cache, loops, body)
        body = idle_guards.drop(self.context, body)
        for pipeline in (p for p in self.plan.pipelines if p.stage == stage.name):
            var = loops[loops.renamed.get(pipeline.loop, pipeline.loop)].var
            if pipeline.fetch != "bulk":
                overlapped = _at_loop(body, var, partial(overlap, self.context, pipeline))
            elif stage is self.root:
                overlapped = through_ring(self.context, pipeline, var, body)
            else:
                raise ScheduleError(
                    f"fetch='bulk' serves a loop of the kernel's own stage, and {stage.name} is computed inside "
                    f"{self.root.name}. Use fetch='auto' there."
                )
            if overlapped == body:
                raise ScheduleError(
                    f"pipeline({pipeline.loop!r}) has nothing to fetch ahead: no cache is filled from global memory "
                    f"in that loop. Add cache_read(..., at={pipeline.loop!r})."
                )
            body = overlapped
        return body

    def place(self, cache: Cache, loops: Loops, body: Block) -> Block:
        around = loops_around(loops, str(cache.at))
        if not around:
            return self.insert(cache, body, None)
        var = around[-1].var
        return _at_loop(body, var, lambda loop: (replace(loop, body=self.insert(cache, loop.body, var)),))

    def insert(self, cache: Cache, block: Block, loop: Var | None) -> Block:
        """`block`, the body of `loop`, after a tile for each set of reads that lie together."""
        reads = reads_of(self.context, block, cache)
        if not reads:
            return block
        if any(other is not read and other in reads for read in reads for other in find(read, Load)):
            raise ScheduleError(
                f"{cache.tensor} is indexed by its own elements, so it cannot be cached. Remove that step."
            )
        inner = st.work_items(self.context.grid) if cache.scope == "local" else []
        inner += dict.fromkeys(loop.var for loop in st.loops_in(block))
        groups = regions.neighbours(reads, inner)
        if loop and cache.kind == "read":  # a tile that would be the same in every pass gains nothing here
            groups = [group for group in groups if any(loop.name in at.vars for at in group)] or groups
        if cache.kind == "compute":
            self.context.taken.discard(cache.name)
        fills: Block = ()
        is_scores = cache.kind == "compute" and _only_scores(self.plan.stages[cache.stage], cache.tensor)
        as_stored = cache.kind == "read" and cache.order is None and not cache.pad
        may_be_bulk = as_stored and any(pipeline.fetch == "bulk" for pipeline in self.plan.pipelines)
        for group in groups:
            region = self.region(cache, group, inner)
            if is_scores:
                region = replace(region, zeros=False)
            elif len(group) == 1 and region.zeros:
                region = replace(region, ends=idle_guards.early_edges(self.context, block, group[0]))
            to, block = lay_out(self.context, cache, region, group[0].dtype, block)
            if may_be_bulk and (box := regions.as_box(region)):
                self.context.boxes[to.buffer] = load(group[0].buffer, *box[0]), box[1]
            fills += (
                Declare(to.buffer, cache.steps),
                self.fill(cache, region, group[0].buffer, to, is_scores),
            )
        return (*fills, *block)

    def own_steps(self, cache: Cache) -> Loops | None:
        """The loops of a computed stage, if any step names them."""
        if cache.kind != "compute":
            return None
        loops = self.plan.stages[cache.tensor].loops
        return loops if loops.history or self.plan.caches_in(cache.tensor) else None

    def region(self, cache: Cache, reads: list[Load], inner: list[Var]) -> Region:
        axes = self.plan.stages[cache.tensor].definition.axes if cache.kind == "compute" else ()
        if self.own_steps(cache) is not None:  # its steps name its own axes, so the tile must have them
            region = regions.box(reads, inner, [axis.name for axis in axes], strided=True)
        else:
            region = regions.box(reads, inner, [f"t{axis.name}" for axis in axes])
            if len(reads) == 1 and not any(at.reads for at in reads[0].args):
                by_loops = regions.gathered(reads[0], inner, self.context.hints)
                if self.root.loops.instruction or by_loops.size <= region.size:
                    region = by_loops
        for axis in region.axes:
            if alg.fixed(axis.extent) is None:
                raise ScheduleError(
                    f"{cache.name} would need {show(axis.extent)} elements, which is known only at run time. "
                    f"Split the loops that read {cache.tensor}, and place the cache outside the inner parts only."
                )
        return region

    def fill(self, cache: Cache, region: Region, tensor: Buffer, to: Load, is_scores: bool) -> Section:
        context = self.context
        producer = self.plan.stages[cache.tensor] if cache.kind == "compute" else None
        # The enclosing loops take other names for now, so that a producer's own axes do not hide them.
        outer = {var for at in region.source for var in find(at, Var) if var not in region.axes}
        aside = {var: Var(Symbol(var.name, key="enclosing"), var.extent) for var in outer}
        indices = [alg.substitute(at, {var.name: new for var, new in aside.items()}) for at in region.source]
        named = [Var(label_of(axis.name), axis.extent) for axis in region.axes]
        body: Expr = load(tensor, *indices)
        if producer:
            body = element(self.marked(producer), indices, [axis.name for axis in named])
        shared_at = [c.at for c in self.caches_in(producer) if c.scope == "local"] if producer else []
        loops = fill_loops(context, cache, to.buffer.name, named, body, self.own_steps(cache), shared_at)
        if any(loop.axis and loop.var in outer for loop in loops):
            raise ScheduleError(
                f"work-items that reduce {cache.tensor} together must all need the same elements of it."
            )
        own = {axis.name: loops.values[label_of(axis.name)] for axis in region.axes}
        values = {**loops.values, **own, **{new.name: var for var, new in aside.items()}}
        axes = producer.definition.axes if producer else ()
        places = [*region.hints, *zip((axis.name for axis in axes), region.source, strict=False)]
        context.hints += loops.hints
        context.hints += [(Symbol(name, cache.tensor), alg.substitute(at, own)) for name, at in places]
        valid = region.holds(indices, tensor)
        if is_scores:
            context.scores[to.buffer] = set(alg.conjuncts(alg.substitute(valid, values)))
        written = self.write_cache(producer) if producer else None
        fill = realize(context, replace(loops, values=values), to, body, valid, written)
        if producer and (self.plan.caches_in(producer.name) or self.plan.pipelines):
            fill = self.furnish(producer, loops, fill)
        return Section(_comment(context, cache, region, loops), fill, cache.steps)


def _comment(context: KernelContext, cache: Cache, region: Region, loops: Loops) -> str:
    together = any(loop.axis for loop in loops)
    tile = " x ".join(show(axis.extent) for axis in region.axes if axis.extent is not ONE)
    who = "the group" if (cache.scope == "local" or together) and context.items > 1 else "each item"
    who = f"each {context.instruction.team}" if context.instruction and loops.instruction else who
    step, verb = ("compute_at", "computes") if cache.kind == "compute" else ("cache_read", "loads")
    return f"{step}({cache.access or cache.tensor}): {who} {verb} {f'a tile of {tile}' if tile else 'one element'}"
