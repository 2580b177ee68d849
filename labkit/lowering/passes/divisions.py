"""Leaves an index division as C's own where nothing is negative, and calls a helper elsewhere."""

from dataclasses import replace

from labkit.ir import proofs
from labkit.ir import stmt as st
from labkit.ir.dtypes import INDEX
from labkit.ir.expr import Call, Expr, Op, is_op, walk
from labkit.ir.target import Target
from labkit.lowering.helpers import helper


def _may_be_negative(node: Expr) -> bool:
    divides = is_op(node, "floor_divide", "remainder") and node.dtype == INDEX
    return divides and not all(proofs.never_negative(arg) for arg in node.args)


def run(module: st.Module, target: Target) -> st.Module:
    nodes = (node for e in set(st.exprs(module.everything)) for node in walk(e))
    found = {node for node in nodes if isinstance(node, Op) and _may_be_negative(node)}
    if not found:
        return module
    helpers = {op: helper(op, INDEX) for op in sorted({node.op for node in found})}
    calls: dict[Expr, str] = {node: helpers[node.op].name for node in found}

    def visit(e: Expr) -> Expr:
        done: dict[Expr, Expr] = {}
        for node in walk(e):
            args = tuple(done[arg] for arg in node.args)
            done[node] = Call(calls[node], args, INDEX) if node in calls else node.with_args(args)
        return done[e]

    module = module.map_exprs(visit)
    return replace(module, functions=(*helpers.values(), *module.functions))
