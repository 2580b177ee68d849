"""Puts a barrier wherever one work-item may touch local memory that another has touched."""

from __future__ import annotations

from dataclasses import dataclass, replace

from labkit.ir import stmt as st
from labkit.ir.stmt import Barrier, Block, For, Section
from labkit.ir.target import Target


@dataclass(frozen=True)
class _Touched:
    """The shared buffers read and written since the last barrier."""

    read: frozenset[str] = frozenset()
    written: frozenset[str] = frozenset()

    def __or__(self, other: _Touched) -> _Touched:
        return _Touched(self.read | other.read, self.written | other.written)

    def clashes(self, later: _Touched) -> frozenset[str]:
        return self.written & (later.read | later.written) | self.read & later.written


def _insert(kernel: st.Kernel, handled: frozenset[str]) -> st.Kernel:
    everything = list(st.statements(kernel.body))
    steps = {
        s.buffer.name: s.steps for s in everything if isinstance(s, st.Declare) and s.buffer.scope == "local"
    }
    shared = frozenset(s.fills for s in everything if isinstance(s, Section) and s.fills in steps) - handled
    if kernel.items == 1 or not shared:
        return kernel

    def has_phases(stmt: For | Section) -> bool:
        inner = st.statements(stmt.body)
        return any(isinstance(s, Barrier) or (isinstance(s, Section) and s.fills in shared) for s in inner)

    def visit(block: Block, before: _Touched) -> tuple[Block, _Touched]:
        out: Block = ()
        for stmt in block:
            if isinstance(stmt, Barrier):
                before = _Touched() if stmt.kind == "full" else before
            elif isinstance(stmt, For | Section) and has_phases(stmt):
                body, after = visit(stmt.body, before)
                while isinstance(stmt, For) and before | after != before:  # the end of a pass meets the next
                    before |= after
                    body, after = visit(stmt.body, before)
                may_skip = isinstance(stmt, For) and stmt.var.extent.lo < 1
                stmt, before = replace(stmt, body=body), before if may_skip else after
            else:
                read = shared & {at.buffer.name for at in st.accesses((stmt,))}
                written = shared & {buffer.name for buffer in st.writes((stmt,))}
                now = _Touched(read - written, written)
                if cause := before.clashes(now):
                    out, before = (*out, Barrier("full", steps[min(cause)])), _Touched()
                before |= now
            out += (stmt,)
        return out, before

    return replace(kernel, body=visit(kernel.body, _Touched())[0])


def run(module: st.Module, target: Target) -> st.Module:
    return module.map_kernels(lambda kernel: _insert(kernel, module.pipelined))
