"""`share_long`: a group lists its long rows, and takes each of them with all its work-items."""

from dataclasses import replace

from labkit.ir import algebra as alg
from labkit.ir.dtypes import INDEX
from labkit.ir.expr import ONE, ZERO, Expr, Load, Name, Var, const, load
from labkit.ir.reducers import guard_and_term
from labkit.ir.stmt import LOCAL_AXES, Atomic, Block, Declare, For, Let, Section, Stmt, Store, transform, when
from labkit.ir.symbol import Symbol
from labkit.lowering.context import KernelContext
from labkit.lowering.realize import realize
from labkit.lowering.serial import placed
from labkit.scheduling.loops import Loop, Loops
from labkit.scheduling.plan import main_reductions

_IN_FLIGHT = 16  # passes


def _by_all(loops: Loops, turn: Loop, rows: Loop, slot: Expr) -> Loops:
    """The loops for one row, with the items that would have had the other rows sharing `turn` instead."""
    loops = loops.swap([rows], [], [slot])
    loops = loops.split(turn.name, int(rows.var.extent.hi), turn.name, rows.name, turn.steps)
    bound = replace(loops[rows.name], var=rows.var, axis=rows.axis, shuffles=True)
    return loops.swap([loops[rows.name]], [bound], [rows.var])


def _further_ahead(stmt: Stmt) -> Block:
    """One group alone is limited by how long memory takes to answer, so it asks for more at once."""
    return (replace(stmt, copies=_IN_FLIGHT) if isinstance(stmt, For) and stmt.copies > 1 else stmt,)


def long_rows_shared(context: KernelContext, loops: Loops, turn: Loop, to: Load, body: Expr) -> Block:
    (rows,) = (loop for loop in loops if loop.axis in LOCAL_AXES and not loop.reduces)
    guard = guard_and_term(main_reductions(body)[0])[0]
    (count,) = (term for term in alg.terms_of(alg.conjuncts(guard)[-1].args[0])[0] if term.reads)
    length = Name(Symbol("row_length"), INDEX)
    is_long, steps = alg.less(turn.shared_over, length), turn.steps
    reducing = {loop.var.name for loop in loops if loop.reduces}
    exists = [test for test in loops.guards if not test.vars & reducing]
    leads = [alg.less(loop.value, 1) for loop in loops if loop.reduces and loop.axis]
    listed = load(context.buffer("long_count", (), "int32", "local"))
    slots = context.buffer("long_rows", (rows.var.extent,), "int32", "local")
    place, slot = Name(Symbol("place"), "int32"), Name(Symbol(rows.name, key="long"), INDEX)
    entry = (
        Atomic("add", listed, const(1, "int32"), place),
        Store(load(slots, alg.cast(place, INDEX)), alg.cast(rows.var, "int32")),
    )
    listing = (
        *when(alg.less(context.item, ONE), (Store(listed, const(0, "int32")),)),
        *when(alg.all_of([*leads, is_long]), entry),
    )
    number, total = Var(Symbol("long_row"), rows.var.extent), Name(Symbol("long_total"), INDEX)
    one: Block = (
        Let(slot, alg.cast(load(slots, number), INDEX)),
        *realize(context, _by_all(loops, turn, rows, slot), to, body),
    )
    one = transform(one, _further_ahead)
    every = Let(total, alg.cast(listed, INDEX)), For(number, one, stop=total)
    short = realize(
        context,
        replace(loops, guards=(*loops.guards, alg.negate(is_long))),
        to,
        alg.replace(body, {count: length}),
    )
    return (
        Let(length, alg.where(alg.all_of(exists), placed(context, loops, count), ZERO)),
        *(Declare(buffer, steps) for buffer in (listed.buffer, slots)),
        Section(
            f"share_long({turn.name}): list the rows of more than {turn.shared_over} terms", listing, steps
        ),
        Section("the whole group takes each of those", every, steps),
        Section("the other rows", short),
    )
