"""Turns a scan's loops into statements. A running total is carried from pass to pass."""

from dataclasses import replace
from functools import partial

from labkit.ir import algebra as alg
from labkit.ir.expr import ZERO, Expr, Load, Name, Reducer, load
from labkit.ir.reducers import combine
from labkit.ir.stmt import Block, Declare, Section, Store, when
from labkit.ir.symbol import Symbol
from labkit.lowering.context import KernelContext, in_order, nest
from labkit.lowering.realize import lanes_last
from labkit.lowering.serial import placed, store
from labkit.lowering.teams import Team
from labkit.scheduling.loops import Loop, Loops
from labkit.scheduling.plan import scan_in

_MOST_UNROLLED = 64


def _rows(loops: list[Loop]) -> list[Loop]:
    return [loop for loop in loops if not loop.scans]


def _tile(
    context: KernelContext, name: str, reducer: Reducer, loops: list[Loop], term: Expr
) -> tuple[Block, Load, Load]:
    """A work-item's own terms, scanned in its registers. Gives the statements, the tile, and its total."""
    tile, total = (
        context.held(f"{name}_own", term.dtype, loops),
        context.held(f"{name}_total", term.dtype, _rows(loops)),
    )
    block = (Declare(tile.buffer), *nest(loops, store(context, tile, term)), Declare(total.buffer))
    if not any(loop.scans for loop in loops):
        return (*block, *nest(loops, (Store(total, tile),))), tile, total
    in_turn = [
        replace(x, mode="unroll" if x.var.hi < _MOST_UNROLLED else "serial")
        if x.scans and x.mode == "vector"
        else x
        for x in loops
    ]
    start = nest(_rows(loops), (Store(total, reducer.init),))
    running = nest(in_turn, (Store(total, combine(reducer, total, tile)), Store(tile, total)))
    return (*block, Section("each item scans its own", (*start, *running))), tile, total


def scan(context: KernelContext, loops: Loops, to: Load, body: Expr) -> Block:
    """What runs side by side makes a tile. That is scanned on its own, and joined to the total of those before."""
    node = scan_in(body)
    assert node
    loops = lanes_last(loops) if any(loop.scans for loop in loops) else loops
    mark = Name(Symbol("scanned"), node.dtype)
    place, joined, name = partial(placed, context, loops), partial(combine, node.reducer), to.buffer.name
    term = place(alg.substitute(node.term, {node.axis.name: node.position}))
    result, to = place(alg.replace(body, {node: mark})), load(to.buffer, *map(loops.placed, to.args))
    order, inside = in_order(loops), alg.all_of(loops.guards)
    across = next((loop for loop in loops if loop.scans and loop.axis), None)
    first = next((n for n, loop in enumerate(order) if loop.scans or loop.mode == "vector"), len(order))
    later = loops.loops[loops.loops.index(across) :] if across else ()
    tiled = (n for n, loop in enumerate(order) if loop.scans and (loop in later or loop.mode == "vector"))
    cut = next(tiled, len(order) - bool(across and order and order[-1].mode == "vector"))

    def write(total: Expr) -> Block:
        return when(inside, store(context, to, alg.replace(result, {mark: total})))

    carry = context.held(f"{name}_running", node.dtype, _rows(order[first:]))
    start = alg.where(inside, place(node.start), node.reducer.init)
    start = alg.substitute(start, {loop.var.name: ZERO for loop in loops if loop.scans})
    begin = (Declare(carry.buffer), *nest(_rows(order[first:]), (Store(carry, start),)))
    if not across and cut == len(order):
        step = when(inside, store(context, carry, joined(carry, term)))
        return nest(order[:first], (*begin, *nest(order[first:], (*step, *write(carry)))))
    own, rows = order[cut:], _rows(order[cut:])
    turn, tile, total = _tile(context, name, node.reducer, own, alg.where(inside, term, node.reducer.init))
    carries = any(loop.scans and loop.var.hi for loop in order[first:cut])
    has_start = carries or node.start is not node.reducer.init or not across
    offset = carry
    if across:
        shared, offset = Team(context, name, node.reducer, rows, across).scan(total)
        turn += (*shared, *nest(rows, (Store(offset, joined(carry, offset)),)) * has_start)
    turn += nest(own, write(joined(offset, tile)))
    turn += nest(rows, (Store(carry, joined(carry, total)),)) * carries
    return nest(order[:first], (*begin * has_start, *nest(order[first:cut], turn)))
