"""Removes loops of one pass or none."""

from labkit.ir import stmt as st
from labkit.ir.expr import ONE, ZERO
from labkit.ir.target import Target


def run(module: st.Module, target: Target) -> st.Module:
    def visit(stmt: st.Stmt) -> st.Block:
        if not isinstance(stmt, st.For) or stmt.var.extent not in (ZERO, ONE):
            return (stmt,)
        if any(isinstance(inner, st.Jump) for inner in st.statements(stmt.body)):
            return (stmt,)
        return st.assign(stmt.body, {stmt.var.name: ZERO}) if stmt.var.extent is ONE else ()

    return module.transform(visit)
