"""Finds what only some work-items of a group reach, in a kernel whose author placed the barriers.

A read of local or global memory at one index gives every work-item the same value, unless the kernel has a race.
"""

from __future__ import annotations

from collections.abc import Iterator

from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.expr import Load, Var, walk

_Varying = set[object]  # names, private buffers, and loop variables by their names


class _Divergence:
    def __init__(self) -> None:
        self.apart: set[int] = set()
        self.ever: _Varying = set()  # at any point of the loop in hand

    def block(self, block: st.Block, varying: _Varying, together: bool) -> set[str]:
        """Updates `varying`. Gives the kinds of jump out of the block that only some work-items take."""
        jumps: set[str] = set()
        for stmt in block:
            jumps |= self.statement(stmt, varying, together and not jumps)
            self.ever |= varying
        return jumps

    def statement(self, stmt: st.Stmt, varying: _Varying, together: bool) -> set[str]:
        if not together:
            self.apart.add(id(stmt))
        sets_all = isinstance(stmt, st.Store) and stmt.to.buffer.is_variable
        nodes = (node for e in st.own_exprs(stmt)[sets_all:] for node in walk(e))
        sources = (n.buffer if isinstance(n, Load) else n.name if isinstance(n, Var) else n for n in nodes)
        same = varying.isdisjoint(sources)
        match stmt:
            case st.Let() if not same:
                varying.add(stmt.name)
            case st.Atomic() if stmt.old:
                varying.add(stmt.old)
            case st.Store(to=Load(buffer=buffer)) | st.Declare(buffer=buffer) if buffer.scope == "private":
                if same and (together or isinstance(stmt, st.Declare)):
                    varying.discard(buffer)
                else:
                    varying.add(buffer)
            case st.Jump() if not together:
                return {stmt.kind}
            case st.Section():
                return self.block(stmt.body, varying, together)
            case st.If():
                other = set(varying)
                jumps = self.block(stmt.body, varying, together and same)
                jumps |= self.block(stmt.otherwise, other, together and same)
                varying |= other
                return jumps
            case st.For() | st.Repeat():
                return self.loop(stmt.body, varying, together and same)
        return set()

    def loop(self, body: st.Block, varying: _Varying, together: bool) -> set[str]:
        outer, self.ever = self.ever, set(varying)
        while True:
            jumps = self.block(body, set(varying), together)
            stays_together = together and jumps <= {"continue"}
            if self.ever <= varying and stays_together == together:
                self.ever |= outer
                return jumps & {"return"}
            varying |= self.ever
            together = stays_together


def reached_by_some(kernel: st.KernelFunction) -> set[int]:
    """The `id` of each statement that the work-items of a group may not all reach together."""
    found = _Divergence()
    found.block(kernel.body, {var.name for var in st.work_items(kernel.grid) if var.hi}, True)
    return found.apart


def _unpaired(body: st.Block) -> Iterator[st.Barrier]:
    """On every path, each arrive must be followed by a wait, with no other barrier between."""
    found: list[st.Barrier] = []
    by_id: dict[int, st.Barrier] = {}  # a path is at the id of its arrive that has had no wait yet, or at 0

    def visit(block: st.Block, now: set[int], jumps: dict[str, set[int]]) -> set[int]:
        for stmt in block:
            match stmt:
                case st.Barrier():
                    if now - {0} if stmt.kind != "wait" else 0 in now:
                        found.append(stmt)
                    by_id[id(stmt)] = stmt
                    now = {id(stmt) if stmt.kind == "arrive" else 0} if now else now
                case st.Jump():
                    jumps[stmt.kind] |= now
                    return set()
                case st.Section():
                    now = visit(stmt.body, now, jumps)
                case st.If():
                    now = visit(stmt.body, now, jumps) | visit(stmt.otherwise, now, jumps)
                case st.For() | st.Repeat() if effects.synchronizes(stmt.body):
                    own: dict[str, set[int]] = jumps | {"break": set(), "continue": set()}
                    while not (again := visit(stmt.body, now, own) | own["continue"]) <= now:
                        now = now | again
                    now = own["break"] | (now if isinstance(stmt, st.For) else set())
        return now

    ends: dict[str, set[int]] = {"return": set()}
    left = visit(body, {0}, ends) | ends["return"]
    yield from found
    yield from (stmt for key, stmt in by_id.items() if key in left)


def unsafe_barrier(kernel: st.KernelFunction) -> tuple[st.Stmt, str] | None:
    """The first barrier or shuffle that is "divergent", or else the first half of a barrier that is "unpaired"."""
    apart = reached_by_some(kernel)
    for stmt in st.statements(kernel.body):
        if id(stmt) in apart and (isinstance(stmt, st.Barrier) or effects.is_shuffle(stmt)):
            return stmt, "divergent"
    return next(((stmt, "unpaired") for stmt in _unpaired(kernel.body)), None)
