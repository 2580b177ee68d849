"""Writes unrolled loops out for WGSL, which has no pragma. OpenCL keeps them, since they read better.

Each index that is tested at run time is a branch, and a driver's compiler takes minutes over thousands of
them in a row. A loop that would unroll to so many stays a loop.
"""

from dataclasses import replace

from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.expr import is_op, walk
from labkit.ir.target import Target

_MOST_INDEX_TESTS = 64


def _index_tests(block: st.Block) -> float:
    total = 0.0
    for stmt in block:
        nodes = (node for e in st.own_exprs(stmt) for node in walk(e, lambda n: n.reads))
        total += sum(is_op(node, "checked") for node in nodes)
        copies = stmt.var.extent.hi if isinstance(stmt, st.For) and stmt.mode == "unroll" else 1
        total += copies * _index_tests(st.children(stmt))
    return total


def _roll_up(stmt: st.Stmt) -> st.Block:
    if isinstance(stmt, st.For) and stmt.mode == "unroll" and _index_tests((stmt,)) > _MOST_INDEX_TESTS:
        return (replace(stmt, mode="serial"),)
    return (stmt,)


def _expand(stmt: st.Stmt) -> st.Block:
    if not isinstance(stmt, st.For) or stmt.mode != "unroll":
        return (stmt,)
    passes = (st.assign(stmt.body, {stmt.var.name: alg.index(n)}) for n in range(int(stmt.var.extent.hi)))
    return (st.Section("", tuple(inner for body in passes for inner in body), stmt.steps),)


def run(module: st.Module, target: Target) -> st.Module:
    if any(e.checks for e in st.exprs(module.everything)):
        module = module.transform(_roll_up)
    return module if target.language.unroll_pragma else module.transform(_expand)
