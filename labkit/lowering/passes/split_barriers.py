"""Verifies split barriers, then lowers them to what the target has."""

from __future__ import annotations

from dataclasses import replace

from labkit.errors import ScheduleError
from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.expr import Buffer, Expr, load
from labkit.ir.stmt import LOCAL_AXES, Barrier, Block, Declare, Intrinsic
from labkit.ir.symbol import Symbol
from labkit.ir.target import Target

NOTES = {
    "intel": "Split barriers use cl_intel_split_work_group_barrier.",
    "mbarrier": "Split barriers use mbarrier, through inline PTX.",
    "full": "This target has no split barrier, so each wait is a full barrier.",
}


def verify(kernel: st.Kernel, guarded: frozenset[str]) -> None:
    """Arrive and wait alternate, the whole group reaches each, and `guarded` is left alone between them."""
    items = {bound.var.name for bound in kernel.grid if bound.axis in LOCAL_AXES}

    def require(holds: bool, rule: str) -> None:
        if not holds:
            raise ScheduleError(f"the barriers of {kernel.name} are unsafe: {rule}. Use barrier='full'.")

    def same_for_all(e: Expr) -> bool:
        return not e.reads and not e.vars & items

    def visit(block: Block, arrived: bool, together: bool) -> bool:
        for stmt in block:
            if arrived:
                touched = {
                    at.buffer.name for e in st.own_exprs(stmt) for at in st.accesses((st.Jump("", e),))
                }
                require(
                    not touched & guarded,
                    f"{min(touched & guarded, default='')} is used between arrive and wait",
                )
            match stmt:
                case Barrier(kind=kind):
                    require(together, "only some work-items reach one")
                    require(arrived == (kind == "wait"), "arrive and wait do not alternate")
                    arrived = kind == "arrive"
                case st.Section():
                    arrived = visit(stmt.body, arrived, together)
                case st.For() | st.If() | st.Loop():
                    uniform = (
                        together and not isinstance(stmt, st.Loop) and same_for_all(st.own_exprs(stmt)[0])
                    )
                    for body in (stmt.body, *([stmt.otherwise] if isinstance(stmt, st.If) else [])):
                        require(visit(body, arrived, uniform) == arrived, "arrive and wait do not alternate")
        return arrived

    require(not visit(kernel.body, False, True), "an arrive has no wait")


def _is_half(stmt: st.Stmt) -> bool:
    return isinstance(stmt, Barrier) and stmt.kind != "full"


def _lower(kernel: st.Kernel, how: str) -> st.Kernel:
    counter = load(Buffer(Symbol("arrivals"), (), "uint64", "local", 1))
    ticket = load(Buffer(Symbol("ticket"), (), "uint64", "private", 1))

    def visit(stmt: st.Stmt) -> Block:
        if not isinstance(stmt, Barrier) or not _is_half(stmt) or how == "intel":
            return (stmt,)
        if how == "full":
            return (Barrier("full", stmt.steps),) if stmt.kind == "wait" else ()
        return (st.Section("", (Intrinsic(f"barrier_{stmt.kind}", (counter, ticket)),), stmt.steps),)

    body = st.transform(kernel.body, visit)
    if how == "mbarrier":
        first = alg.less(alg.add(*(bound.var for bound in kernel.grid if bound.axis in LOCAL_AXES)), 1)
        start = st.when(first, (Intrinsic("barrier_init", (counter,), (alg.index(kernel.items),)),))
        body = (Declare(counter.buffer), Declare(ticket.buffer), *start, Barrier(), *body)
    return replace(kernel, body=body)


def run(module: st.Module, target: Target) -> st.Module:
    split = [kernel for kernel in module.kernels if any(map(_is_half, st.statements(kernel.body)))]
    if not split:
        return module
    for kernel in split:
        shared = {
            s.buffer.name
            for s in st.statements(kernel.body)
            if isinstance(s, Declare) and s.buffer.scope == "local"
        }
        verify(kernel, module.pipelined & shared)
    how = "intel" if target.intel_split_barrier else "mbarrier" if target.ampere else "full"
    module = module.map_kernels(lambda kernel: _lower(kernel, how) if kernel in split else kernel)
    return replace(module, notes=(*module.notes, NOTES[how]))
