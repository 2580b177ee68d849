"""Lowers the halves of a split barrier to what the target has: Intel's extension, mbarrier, or a full barrier."""

from dataclasses import replace

from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.expr import Buffer, load
from labkit.ir.stmt import Barrier, Block, Declare, Intrinsic, Section
from labkit.ir.symbol import Symbol
from labkit.ir.target import Target

_COUNTER = load(Buffer(Symbol("arrivals"), (), "uint64", "local"))
_TICKET = load(Buffer(Symbol("ticket"), (), "uint64", "private"))
_MBARRIER = {
    "arrive": Intrinsic("barrier_arrive", (("update", _COUNTER), ("write", _TICKET))),
    "wait": Intrinsic("barrier_wait", (("read", _COUNTER), ("read", _TICKET))),
}


def _lower(kernel: st.KernelFunction, target: Target) -> st.KernelFunction:
    def visit(stmt: st.Stmt) -> Block:
        if not isinstance(stmt, Barrier) or stmt.kind == "full":
            return (stmt,)
        if target.ampere:
            return (Section("", (_MBARRIER[stmt.kind],), stmt.steps),)
        full = Barrier(fences_global=stmt.fences_global)
        comment = "This target has no split barrier, so the wait is a full one."
        return (Section(comment, (full,), stmt.steps),) if stmt.kind == "wait" else ()

    body = st.transform(kernel.body, visit)
    if target.ampere and body != kernel.body:
        start = Intrinsic("barrier_init", (("write", _COUNTER),), (alg.index(kernel.items),))
        first = st.when(alg.less(st.item_number(kernel.grid), 1), (start,))
        body = (Declare(_COUNTER.buffer), Declare(_TICKET.buffer), *first, Barrier(), *body)
    return replace(kernel, body=body)


def run(module: st.Module, target: Target) -> st.Module:
    return module if target.intel_split_barrier else module.map_kernels(lambda kernel: _lower(kernel, target))
