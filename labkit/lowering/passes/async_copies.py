"""Turns the asynchronous stores of a pipeline into cp.async. One that does not suit it stays a plain store."""

from dataclasses import replace
from functools import partial

from labkit.ir import stmt as st
from labkit.ir.dtypes import itemsize
from labkit.ir.expr import Load, is_op
from labkit.ir.target import Target
from labkit.lowering.passes.alignment import is_aligned


def _lower(module: st.Module, stmt: st.Stmt) -> st.Block:
    if not isinstance(stmt, st.Store) or not stmt.asynchronous:
        return (stmt,)
    to, value = stmt.to, stmt.value
    if is_op(value, "where") and value.args[0].lanes == 1:
        test, a, b = value.args
        return st.when(test, *(_lower(module, replace(stmt, value=side)) for side in (a, b)))
    size = to.lanes * itemsize(to.dtype)
    if isinstance(value, Load) and value.buffer.scope == "global" and size in (4, 8, 16):
        if is_aligned(to) and is_aligned(value) and not module.is_constant(value.buffer):
            return (st.TileCopy("copy_async", (("write", to), ("read", value)), shape=(to.lanes,)),)
    return (st.Store(to, value),)


def run(module: st.Module, target: Target) -> st.Module:
    return module.transform(partial(_lower, module))
