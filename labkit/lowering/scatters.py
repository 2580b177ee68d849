"""Turns a scatter's loops into statements: atomics wherever two work-items may meet, and private copies."""

from collections.abc import Sequence
from typing import cast

from labkit.ir import algebra as alg
from labkit.ir.dtypes import INDEX
from labkit.ir.expr import TRUE, Buffer, Expr, Load, Name, Var, load
from labkit.ir.reducers import Scatter, combine
from labkit.ir.stmt import LOCAL_AXES, Atomic, AtomicOp, Block, Declare, Let, Section, Store, when
from labkit.ir.symbol import Symbol
from labkit.lowering.context import KernelContext, in_order, loops_around, nest
from labkit.lowering.fills import fill_loops
from labkit.lowering.serial import placed, reduced
from labkit.scheduling.loops import Loop, Loops
from labkit.scheduling.plan import Cache


def _may_meet(node: Scatter, loops: Loops, parallel: Sequence[Loop]) -> bool:
    """Passes cannot meet if they differ along an axis that is one of the result's own."""
    apart = {at.name for at in node.at if isinstance(at, Var)}
    mixed = {name for axis in node.axes if axis.name not in apart for name in loops.values[axis.name].vars}
    return any(loop.var.hi and loop.var.name in mixed for loop in parallel)


def _update(node: Scatter, to: Load, value: Expr, atomic: bool) -> Block:
    if atomic:
        return (Atomic(cast(AtomicOp, node.reducer.name), to, value),)
    return (Store(to, combine(node.reducer, to, value)),)


def scatter(context: KernelContext, loops: Loops, result: Buffer, node: Scatter, copy: Cache | None) -> Block:
    both = alg.tuple_of([placed(context, loops, e) for e in (node.value, *node.at)])
    before, both = reduced(context, both)
    value, *at = both.args
    # Lanes that meet would lose all updates but one.
    for lanes in (loop for loop in loops if loop.mode == "vector" and _may_meet(node, loops, [loop])):
        loops = loops.changed(lanes.name, {"mode": "unroll" if lanes.var.hi < 64 else "serial"})
    order, bound, inside = in_order(loops), [loop for loop in loops if loop.axis], alg.all_of(loops.guards)
    if at[0].checks and not any(loop.mode == "vector" for loop in order):
        place = Name(Symbol("place", key=result.name), INDEX)
        before, at[0] = (*before, Let(place, at[0])), place
    if copy is None:
        update = _update(node, load(result, *at), value, _may_meet(node, loops, bound))
        return nest(order, when(inside, (*before, *update)))
    shared = copy.scope == "local"
    own = context.buffer(copy.name, result.shape, result.dtype, "local" if shared else "private")
    items = [loop for loop in bound if loop.axis in LOCAL_AXES and shared]
    update = _update(node, load(own, *at), value, _may_meet(node, loops, items))
    axes = [Var(f"bin{n}" if result.shape[1:] else "bin", extent) for n, extent in enumerate(result.shape)]
    every = fill_loops(context, copy, own.name, axes, TRUE, None, ())
    element = [every.values[axis.name] for axis in axes]
    context.hints += every.hints
    held, init = load(own, *element), node.reducer.init
    merge = _update(node, load(result, *element), held, any(loop.var.hi for loop in bound))

    def over_the_copy(what: str, body: Block) -> Section:
        who = "the group" if shared and context.items > 1 else "each item"
        made = nest(in_order(every), when(alg.all_of(every.guards), body))
        return Section(f"cache_write({copy.tensor}): {who} {what}", made, copy.steps)

    depth = len(loops_around(loops, str(copy.at)))
    body = (
        Declare(own, copy.steps),
        over_the_copy("starts a copy of its own", (Store(held, init),)),
        *nest(order[depth:], when(inside, (*before, *update))),
        over_the_copy("merges its copy into the result", when(alg.compare("not_equal", held, init), merge)),
    )
    return nest(order[:depth], body)
