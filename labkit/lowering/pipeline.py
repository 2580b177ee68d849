"""Software pipelining: a loop fills the caches of a later pass while it computes the present one."""

from collections.abc import Collection
from dataclasses import replace

from labkit.ir import algebra as alg
from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.dtypes import itemsize
from labkit.ir.expr import ONE, ZERO, Buffer, Expr, Load, is_op, load
from labkit.ir.matrices import Instruction
from labkit.ir.stmt import Barrier, Block, Declare, For, If, Intrinsic, Section, Store
from labkit.lowering.context import KernelContext
from labkit.lowering.products import pin
from labkit.scheduling.plan import Pipeline

_AFTER_THE_WAIT = ". It follows the wait, since others may still be reading its slot"


def _single_store(fill: Section) -> tuple[list[For], Store] | None:
    """The loops and the store of a fill that is one plain nest."""
    inside = list(st.statements(fill.body))
    stores = [stmt for stmt in inside if not isinstance(stmt, For | If)]
    if len(stores) != 1 or not isinstance(stores[0], Store):
        return None
    return [stmt for stmt in inside if isinstance(stmt, For)], stores[0]


def _suits_async_copy(loops: list[For], store: Store) -> bool:
    """cp.async moves 4, 8 or 16 adjacent bytes from global memory, unchanged."""
    source = store.value.args[1] if is_op(store.value, "where") else store.value
    if not isinstance(source, Load) or source.buffer.scope != "global" or not store.to.args:
        return False
    if not loops or loops[-1].mode != "vector":
        return itemsize(source.dtype) >= 4
    lane = loops[-1].var
    places = [alg.flat(at.args, at.buffer.shape) for at in (store.to, source)]
    return itemsize(source.dtype) * lane.extent.hi in (4, 8, 16) and all(
        alg.slope(at, lane.name) == 1 and alg.multiple_of(alg.sub(at, lane), int(lane.extent.hi))
        for at in places
    )


def _with_store(block: Block, new: Store) -> Block:
    return st.transform(block, lambda stmt: (new if isinstance(stmt, Store) else stmt,))


def _runs_early(fill: Section, loop: For) -> bool:
    """Whether a fill needs nothing that the loop or the rest of the group makes."""
    read = effects.reads(fill.body)
    made = effects.writes(loop.body) - effects.writes(fill.body)
    return not read & made and all(buffer.scope != "local" for buffer in read)


def taken_apart(
    context: KernelContext, loop: For
) -> tuple[dict[Buffer, Section], dict[Buffer, Declare], Block]:
    """The fills that can run ahead, their buffers' declarations, and the rest of the body."""
    declared = {stmt.buffer: stmt for stmt in loop.body if isinstance(stmt, Declare)}
    fills = {
        buffer: stmt
        for stmt in loop.body
        if isinstance(stmt, Section) and _runs_early(stmt, loop)
        for buffer in effects.writes(stmt.body) & context.caches & declared.keys()
    }
    moved = [*fills.values(), *(declared[buffer] for buffer in fills)]
    return fills, declared, tuple(stmt for stmt in loop.body if not any(stmt is other for other in moved))


def left_running(context: KernelContext, rest: Block, tiles: Collection[Buffer]) -> tuple[Block, Block]:
    """A pass that is one product of `tiles` on wgmma need not finish before the next starts.

    Gives the wait for the pass before, and what ends the last; or nothing.
    """
    inside = [
        stmt for stmt in st.statements(rest) if not (isinstance(stmt, For) and stmt.mode == "tensor_core")
    ]
    match context.instruction, inside:
        case Instruction(reads_local=True), [Store(to=to)] if effects.reads(rest) <= {to.buffer, *tiles}:
            before, last = (Intrinsic("wait_products", (), (running,)) for running in (ONE, ZERO))
            return (before,), (last, pin(to.buffer))
    return (), ()


def overlap(context: KernelContext, pipeline: Pipeline, loop: For) -> Block:
    """The statements that replace the loop. They hold every barrier that its caches need."""
    var, depth, steps = loop.var, pipeline.stages, pipeline.steps
    passes = loop.stop or var.extent
    fills, declared, rest = taken_apart(context, loop)
    if not fills:
        return (loop,)
    async_copies = bool(context.target and context.target.ampere)
    lagging, drain = left_running(context, rest, fills) if depth > 3 else ((), ())
    lead = depth - 1 - bool(lagging)  # a product that is still running holds a slot
    deep: dict[Buffer, Buffer] = {b: b.but(shape=(alg.index(depth), *b.shape)) for b in fills}

    def at_pass(block: Block, number: Expr) -> Block:
        slotted = st.map_buffers(block, deep, lambda at: load(deep[at.buffer], alg.mod(var, depth), *at.args))
        return slotted if number is var else st.assign(slotted, {var.name: number})

    first: Block = ()  # each of these is written for pass `var`, and moved to its own pass below
    fetch: Block = ()
    issue: Block = ()
    land: Block = ()
    registers: Block = ()
    for buffer, fill in fills.items():
        simple = _single_store(fill) if buffer.scope == "local" else None
        if simple and async_copies and pipeline.fetch == "auto" and _suits_async_copy(*simple):
            fill = replace(fill, body=_with_store(fill.body, replace(simple[1], asynchronous=True)))
            issue += (fill,)
        elif simple and alg.product(x.var.extent for x in simple[0]).hi <= 256:
            kept = [x.var for x in simple[0]]
            shape = [var.extent for var in kept]
            held = load(context.buffer(f"{buffer.name}_next", shape, buffer.dtype, "private"), *kept)
            registers += (Declare(held.buffer, steps),)
            fetch += (Section("", _with_store(fill.body, Store(held, simple[1].value)), fill.steps),)
            land += (Section("", _with_store(fill.body, Store(simple[1].to, held)), fill.steps),)
        else:
            issue += (fill,)
        first += (fill,)

    copying = any(isinstance(stmt, Store) and stmt.asynchronous for stmt in st.statements(issue))
    commit: Block = (Intrinsic("commit_copies"),) if copying else ()
    settle: Block = (Intrinsic("wait_copies", (), (alg.index(lead - 1),)),) if copying else ()
    shared = any(buffer.scope == "local" for buffer in fills) and context.items > 1
    split = shared and pipeline.barrier == "split"
    done: Block = (*settle, Barrier("arrive" if split else "full", steps)) if shared else settle
    wait: Block = (Barrier("wait", steps),) if split else ()
    ahead = alg.add(var, lead)
    context.hints += [("slot", alg.mod(var, depth)), ("next_slot", alg.mod(ahead, depth))]

    def later(comment: str, block: Block) -> Block:
        guarded = st.when(alg.less(ahead, passes), at_pass(block, ahead))
        return (Section(f"pipeline: {comment}", guarded, steps),) if guarded else ()

    start: Block = ()
    for number in map(alg.index, range(lead)):
        start += (*st.when(alg.less(number, passes), at_pass(first, number)), *commit)
    body = (
        *registers,
        *later("fetch a later tile into registers", fetch),
        *wait,
        *later("start on a later tile" + (_AFTER_THE_WAIT if split else ""), issue),
        *commit,
        *at_pass(rest, var),
        *lagging,
        *later("move the fetched tile into its slot", land),
        *done,
    )
    comment = f"pipeline({pipeline.loop}): fill {lead} of {depth} slots before the loop"
    return (
        *(Declare(deep[buffer], declared[buffer].steps + steps) for buffer in fills),
        Section(comment, start, steps),
        *done,
        replace(loop, body=body, steps=loop.steps + steps, copies=depth if pipeline.unroll else 1),
        *wait,
        *drain,
    )
