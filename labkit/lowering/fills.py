"""The loops that fill a tile, and how they are shared among the work-items of a group."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from labkit.ir import algebra as alg
from labkit.ir.expr import ONE, Expr, Var
from labkit.ir.stmt import LOCAL_AXES
from labkit.ir.symbol import Symbol, fresh
from labkit.lowering.context import KernelContext
from labkit.scheduling.loops import Loop, Loops
from labkit.scheduling.plan import Cache, main_axes

_MOST_UNROLLED_FILL = 32


def _deal_to_items(context: KernelContext, loops: Loops, shared_at: Collection[str | None]) -> Loops:
    """Deals the passes to the work-items, but for the loops down to one that holds a tile of the group's."""
    together = max((n + 1 for n, x in enumerate(loops) if x.name in shared_at and not x.reduces), default=0)
    spatial = tuple(x.name for x in loops.loops[together:] if not x.reduces and x.mode != "vector")
    plain = [replace(loop, mode="serial") if loop.name in spatial else loop for loop in loops]
    plain[together:] = sorted(plain[together:], key=lambda loop: loop.name not in spatial)
    loops = replace(loops, loops=tuple(plain))
    if not spatial:
        return replace(loops, guards=(*loops.guards, alg.less(context.item, 1)))
    slot, turn, item = (fresh(name, loops.names) for name in ("slot", "turn", "item"))
    loops = loops.fuse(spatial, slot).split(slot, context.items, turn, item)
    loops = loops.swap([loops[item]], [], [context.item])
    loops = loops.mark(turn, "unroll") if loops[turn].var.extent.hi <= _MOST_UNROLLED_FILL else loops
    return replace(loops, renamed=dict.fromkeys(spatial, turn))


def _as_bound(context: KernelContext, loops: Loops, shared: bool) -> Loops:
    """A bound loop takes the work-items that the kernel has along its axis, as many times over as it needs."""
    items = {bound.axis: bound.var for bound in context.grid if bound.axis in LOCAL_AXES}
    for loop in [loop for loop in loops if loop.axis]:
        item = items.pop(loop.axis, None) if loop.axis else None
        if item is None:
            loops = loops.swap([loop], [replace(loop, axis=None)], [loop.var])
        elif loop.reduces:
            loops = loops.swap([loop], [replace(loop, var=item)], [item])
        else:
            rounds = alg.ceildiv(loop.var.extent, item.extent)
            turn = Loop(loop.name, Var(Symbol(loop.name, loops.owner, "turn"), rounds), False, loop.steps)
            value = alg.add(alg.mul(turn.value, item.extent), item)
            loops = loops.swap([loop], [turn], [value])
            loops = replace(loops, guards=(*loops.guards, alg.less(value, loop.var.extent)))
    idle = [alg.less(item, ONE) for item in items.values() if shared]
    return replace(loops, guards=(*loops.guards, *idle))


def fill_loops(
    context: KernelContext,
    cache: Cache,
    owner: str,
    axes: Sequence[Var],
    body: Expr,
    steps: Loops | None,
    shared_at: Collection[str | None],
) -> Loops:
    """`steps` are the loops of a computed stage that has steps of its own, which the tile takes too."""
    loops = Loops.over(axes, main_axes(body), owner=owner)
    if steps is not None:
        loops = loops.replaying(steps)
    if cache.vector > 1 and axes and not (steps is not None and steps.history):
        last, lane = axes[-1], fresh("lane", loops.names)
        width = int(min(cache.vector, max(last.extent.hi, 1)))
        outer = fresh(f"{last.name}o", loops.names) if steps is None else last.name
        loops = loops.split(last.name, width, outer, lane).mark(lane, "vector")
    shared = cache.scope == "local" and context.items > 1
    if any(loop.axis for loop in loops):
        loops = _as_bound(context, loops, shared)
        if shared:
            return loops
    elif shared:
        return _deal_to_items(context, loops, shared_at)
    if alg.product(axis.extent for axis in axes).hi <= _MOST_UNROLLED_FILL * cache.vector:
        for loop in loops:
            if loop.is_plain and not loop.reduces:
                loops = loops.mark(loop.name, "unroll")
    return loops
