"""Writes unrolled loops out for WGSL, which has no pragma. OpenCL keeps them, since they read better."""

from __future__ import annotations

from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.target import Target


def _expand(stmt: st.Stmt) -> st.Block:
    if not isinstance(stmt, st.For) or stmt.kind != "unroll":
        return (stmt,)
    passes = (st.assign(stmt.body, {stmt.var.name: alg.index(n)}) for n in range(int(stmt.var.extent.hi)))
    return (st.Section("", tuple(inner for body in passes for inner in body), stmt.steps),)


def run(module: st.Module, target: Target) -> st.Module:
    return (
        module.map_bodies(lambda body: st.transform(body, _expand)) if target.language == "wgsl" else module
    )
