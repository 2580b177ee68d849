"""Puts a cache into a loop nest: declares it, fills it, and points the reads at it."""

from collections.abc import Sequence
from dataclasses import replace

from labkit.errors import ScheduleError
from labkit.ir import algebra as alg
from labkit.ir import effects, proofs
from labkit.ir import stmt as st
from labkit.ir.expr import ONE, Expr, Load, Var, find, is_op, load
from labkit.ir.printer import show
from labkit.ir.stmt import Block, Declare, Section
from labkit.ir.symbol import Symbol, fresh, label_of
from labkit.lowering import regions
from labkit.lowering.realize import KernelContext, realize
from labkit.lowering.regions import Region
from labkit.scheduling.loops import Loops
from labkit.scheduling.plan import Cache, Stage, main_axes
from labkit.scheduling.stages import element

_MOST_UNROLLED_FILL = 32


def reads_of(block: Block, name: str) -> list[Load]:
    return list(dict.fromkeys(at for at in effects.accesses(block) if at.buffer.name == name))


def _choose_region(
    context: KernelContext, reads: list[Load], inner: list[Var], producer: Stage | None, exact: bool
) -> Region:
    labels = [axis.name for axis in producer.definition.axes] if producer else range(len(reads[0].args))
    if producer and producer.loops.history:  # its steps name its own axes, so the tile must have them
        return regions.box(reads, inner, list(map(str, labels)))
    whole = regions.box(reads, inner, [f"t{label}" for label in labels])
    if len(reads) > 1 or any(at.reads for at in reads[0].args):
        return whole
    by_loops = regions.gathered(reads[0], inner, context.hints)
    return by_loops if exact or by_loops.size <= whole.size else whole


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
    if cache.kind == "compute":
        context.taken.discard(cache.name)
    buffer = context.buffer(cache.name, shape, dtype, cache.scope or "private").but(swizzled=cache.swizzle)
    context.caches.add(buffer)
    table: dict[Expr, Expr] = {}
    for read, slot in region.slots.items():
        table[read] = new = load(buffer, *(slot[n] for n in kept))
        tests = alg.conjuncts(proofs.bounds_test(read.args, read.buffer.shape))
        context.zero_unless[new] = {*tests, *context.zero_unless.get(read, ())}
    rewritten = st.map_exprs(block, lambda e: alg.replace(e, table) if e.reads else e)
    return load(buffer, *(region.axes[n] for n in kept)), rewritten


def _deal_to_items(context: KernelContext, loops: Loops) -> Loops:
    """Deals the passes of a fill to the work-items of the group."""
    spatial = tuple(loop.name for loop in loops if not loop.reduces and loop.mode != "vector")
    plain = [replace(loop, mode="serial") if loop.name in spatial else loop for loop in loops]
    loops = replace(loops, loops=tuple(sorted(plain, key=lambda loop: loop.name not in spatial)))
    if not spatial:
        return replace(loops, guards=(*loops.guards, alg.less(context.item, 1)))
    slot, turn, item = (fresh(name, loops.names) for name in ("slot", "turn", "item"))
    loops = loops.fuse(spatial, slot).split(slot, context.items, turn, item)
    loops = loops.swap([loops[item]], [], [context.item])
    return loops.mark(turn, "unroll") if loops[turn].var.extent.hi <= _MOST_UNROLLED_FILL else loops


def _fill_loops(
    context: KernelContext, cache: Cache, axes: Sequence[Var], body: Expr, producer: Stage | None
) -> Loops:
    loops = Loops.over(axes, main_axes(body), owner=cache.name)
    if producer:
        loops = loops.replaying(producer.loops)
    if cache.vector > 1 and axes and not (producer and producer.loops.history):
        last, lane = axes[-1], fresh("lane", loops.names)
        width = int(min(cache.vector, max(last.extent.hi, 1)))
        loops = loops.split(last.name, width, fresh(f"{last.name}o", loops.names), lane).mark(lane, "vector")
    for loop in loops:
        if loop.axis:  # it is the loop of the enclosing stage that has this axis
            outer = next(bound.var for bound in context.grid if bound.axis == loop.axis)
            loops = loops.swap([loop], [replace(loop, var=outer)], [outer])
    if cache.scope == "local" and context.items > 1:
        return _deal_to_items(context, loops)
    if alg.product(axis.extent for axis in axes).hi <= _MOST_UNROLLED_FILL * cache.vector:
        for loop in loops:
            if loop.is_plain and not loop.reduces:
                loops = loops.mark(loop.name, "unroll")
    return loops


def insert(
    context: KernelContext, cache: Cache, source: str, block: Block, producer: Stage | None, exact: bool
) -> Block:
    """`block`, the body of the cache's loop, with the cache in front of it."""
    reads = reads_of(block, source)
    if not reads:
        return block
    if any(other is not read and other.buffer is read.buffer for read in reads for other in find(read, Load)):
        raise ScheduleError(
            f"{cache.tensor} is indexed by its own elements, so it cannot be cached. Remove that step."
        )
    inner = st.work_items(context.grid) if cache.scope == "local" else []
    inner += dict.fromkeys(loop.var for loop in st.loops_in(block))
    region = _choose_region(context, reads, inner, producer, exact)
    for axis in region.axes:
        if alg.fixed(axis.extent) is None:
            raise ScheduleError(
                f"{cache.name} would need {show(axis.extent)} elements, which is known only at run time. "
                f"Split the loops that read {cache.tensor}, and place the cache outside the inner parts only."
            )
    tensor = reads[0].buffer
    to, block = lay_out(context, cache, region, tensor.dtype, block)
    # The enclosing loops take other names for now, so that a producer's own axes do not hide them.
    outer = {var for at in region.source for var in find(at, Var) if var not in region.axes}
    aside = {var: Var(Symbol(var.name, key="enclosing"), var.extent) for var in outer}
    indices = [alg.substitute(at, {var.name: new for var, new in aside.items()}) for at in region.source]
    named = [Var(label_of(axis.name), axis.extent) for axis in region.axes]
    body: Expr = load(tensor, *indices)
    if producer:
        body = element(producer.definition, indices, [axis.name for axis in named])
    loops = _fill_loops(context, cache, named, body, producer)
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
    valid = proofs.bounds_test(indices, tensor.shape)
    fill = realize(context, replace(loops, values=values), to, body, valid)
    comment = _comment(context, cache, region, any(loop.axis for loop in loops))
    return (Declare(to.buffer, cache.steps), Section(comment, fill, cache.steps), *block)


def _comment(context: KernelContext, cache: Cache, region: Region, together: bool) -> str:
    tile = " x ".join(show(axis.extent) for axis in region.axes if axis.extent is not ONE)
    who = "the group" if (cache.scope == "local" or together) and context.items > 1 else "each item"
    step, verb = ("compute_at", "computes") if cache.kind == "compute" else ("cache_read", "loads")
    return f"{step}({cache.tensor}): {who} {verb} {f'a tile of {tile}' if tile else 'one element'}"


def _is_zero_outside(context: KernelContext, term: Expr, guard: Expr) -> bool:
    if is_op(term, "multiply", "cast"):
        return all(_is_zero_outside(context, arg, guard) for arg in term.args)
    return isinstance(term, Load) and guard in context.zero_unless.get(term, ())


def relax_guards(context: KernelContext, block: Block) -> Block:
    """Drops the guards that caches have made idle, so that an edge tile runs the interior's inner loop.

    Caches hold zeros past a tensor's edge. An accumulator's spare elements are never written out, and
    a product of such zeros adds nothing to a sum.
    """

    def relax(stmt: st.Stmt) -> Block:
        if not isinstance(stmt, st.If) or len(stmt.body) != 1:
            return (stmt,)
        (update,) = stmt.body
        if not isinstance(update, st.Store) or update.to.buffer not in context.accumulators:
            return (stmt,)
        value = update.value
        kept = alg.conjuncts(stmt.test)
        for guard in list(kept):
            others = [other for other in kept if other is not guard]
            adds_zero = is_op(value, "accumulate") and _is_zero_outside(context, value.args[-1], guard)
            harmless = adds_zero or not guard.vars & context.accumulators[update.to.buffer]
            if harmless and proofs.always_safe(value, others):
                kept = others
        return st.when(alg.all_of(kept), stmt.body)

    return st.transform(block, relax)
