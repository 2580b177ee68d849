"""Ends the loops of a ragged reduction where its terms do, and not at the bound on its axis."""

from collections.abc import Sequence

from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.dtypes import INDEX
from labkit.ir.expr import TRUE, ZERO, Expr, Name, load
from labkit.ir.stmt import Block, Declare, For, Let, Store, when
from labkit.ir.symbol import Symbol
from labkit.lowering.context import KernelContext, nest
from labkit.scheduling.loops import Loop

_IN_FLIGHT = 4  # passes of a loop that data ends, which a GPU's compiler would otherwise take one at a time


def _least(e: Expr, names: set[str]) -> Expr | None:
    """The least that an index is while some loops run."""
    terms, offset = alg.terms_of(e)
    moving = alg.linear((term, factor) for term, factor in terms.items() if term.vars & names)
    if not moving.vars <= names or moving.reads or moving.lo == -float("inf"):
        return None
    return alg.add(alg.sub(e, moving), int(moving.lo))


def _stop(loop: Loop, test: Expr, others: set[str]) -> Expr | None:
    """The first pass from which the test fails, whatever the `others` are."""
    slope = alg.slope(test.args[0], loop.var.name) or 0
    rest = _least(alg.substitute(test.args[0], {loop.var.name: ZERO}), others) if slope > 0 else None
    if rest is None:
        return None
    room = alg.add(alg.sub(test.args[1], rest), slope - 1)
    stop = alg.floordiv(room if slope == 1 else alg.maximum(room, 0), slope)
    # An extent from the data has been tested against its axis, all of which the outermost loop covers.
    covers = test.reads and slope == max(alg.terms_of(test.args[0])[0].values())
    return stop if covers else alg.minimum(stop, loop.var.extent)


def _outside(test: Expr, loops: Sequence[Loop]) -> Expr:
    return alg.all_of(part for part in alg.conjuncts(test) if all(x.var.name not in part.vars for x in loops))


def _length(context: KernelContext, count: Expr, valid: Expr, loops: Sequence[Loop]) -> tuple[Block, Expr]:
    """Reads an extent from the data once. If it differs from pass to pass of `loops`, gives the greatest."""
    if not (own := [loop for loop in loops if loop.var.name in count.vars]):
        name = Name(Symbol("count", key=context.buffer("count", (), INDEX, "private").name), INDEX)
        return (Let(name, alg.where(_outside(valid, loops), count, ZERO)),), name
    own = [Loop(loop.name, loop.var, False) for loop in loops if loop.var.name in count.vars | valid.vars]
    longest = load(context.buffer("longest", (), INDEX, "private"))
    search = nest(own, when(valid, (Store(longest, alg.maximum(longest, count)),)))
    return (Declare(longest.buffer), Store(longest, ZERO), *search), longest


def guarded_nest(
    context: KernelContext,
    loops: Sequence[Loop],
    guards: Expr,
    body: Block,
    end: Expr,
    valid: Expr = TRUE,
    inside: Sequence[Loop] = (),
) -> Block:
    """`body` in its loops, where `guards` hold. No term counts beyond `end`, or unless its result is `valid`.

    `inside` are loops that the body has. Where it can, a loop stops at one pass for the whole group, so that it
    may hold barriers.
    """
    before: Block = ()
    limits = [test for test in alg.conjuncts(end) if alg.compares_indices(test)]
    spatial = [loop for loop in (*loops, *inside) if not loop.reduces]
    for n, test in enumerate(limits):
        for count in (term for term in alg.terms_of(test.args[0])[0] if term.reads):
            reading, length = _length(context, count, valid, spatial)
            before += reading
            limits[n] = alg.replace(limits[n], {count: length})
            if isinstance(length, Name):  # it is 0 for a result that is not valid
                settled = alg.conjuncts(_outside(valid, spatial))
                guards = alg.all_of(part for part in alg.conjuncts(guards) if part not in settled)
                guards = alg.replace(guards, {count: length})
    if not limits:
        return nest(loops, when(guards, body))
    others = {var.name for var in st.work_items(context.grid)} | {loop.var.name for loop in inside}
    stops: dict[Loop, Expr] = {}
    copies: dict[Loop, int] = {}
    for loop in reversed(loops):
        for test in limits if loop.reduces and loop.mode == "serial" and loop.var.hi else ():
            # An item that reads its extent from the data may as well stop at its own last term.
            alone = (
                test.reads
                and not inside
                and not any(x.var.name in test.vars for x in loops[loops.index(loop) + 1 :])
            )
            if stop := _stop(loop, test, set() if alone else others):
                stops[loop] = alg.minimum(stop, stops.get(loop, stop))
                ahead = alone and context.target and context.target.gpu and loop.var.hi >= 4 * _IN_FLIGHT
                copies[loop] = _IN_FLIGHT if ahead else 1
                guards = alg.all_of(part for part in alg.conjuncts(guards) if not (alone and part is test))
        others.add(loop.var.name)
    body = when(guards, body)
    for loop in reversed(loops):
        body = (For(loop.var, body, loop.mode, loop.steps, stops.get(loop), copies.get(loop, 1)),)
    return (*before, *body)
