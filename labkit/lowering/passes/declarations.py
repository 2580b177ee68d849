"""Declares a private variable where it gets its first value."""

from dataclasses import replace

from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.target import Target


def _merged(declare: st.Declare, block: st.Block) -> st.Block | None:
    """None unless the first statement that touches the variable sets all of it."""
    for n, stmt in enumerate(block):
        if any(at.buffer is declare.buffer for at in effects.accesses((stmt,))):
            if isinstance(stmt, st.Section) and (body := _merged(declare, stmt.body)):
                return (*block[:n], replace(stmt, body=body), *block[n + 1 :])
            sets = isinstance(stmt, st.Store) and stmt.to.buffer is declare.buffer and not stmt.to.args
            if isinstance(stmt, st.Store) and sets and declare.buffer not in effects.reads((stmt,)):
                return (*block[:n], replace(declare, value=stmt.value), *block[n + 1 :])
            break
    return None


def _visit(block: st.Block) -> st.Block:
    out: st.Block = ()
    for stmt in reversed(block):
        merged = _merged(stmt, out) if isinstance(stmt, st.Declare) and stmt.buffer.is_variable else None
        out = merged or (st.map_children(stmt, _visit), *out)
    return st.kept(block, out)


def run(module: st.Module, target: Target) -> st.Module:
    return module.map_bodies(_visit)
