"""Decides which float products may be fused with an addition: those of a sum. numpy rounds any other first."""

from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.dtypes import INDEX, is_float
from labkit.ir.expr import Expr, is_op, walk
from labkit.ir.target import Target


def _has_values(node: Expr) -> bool:
    return node.dtype != INDEX or node.reads


def _on_floats(node: Expr, *ops: str) -> bool:
    return is_op(node, *ops) and is_float(node.dtype)


def run(module: st.Module, target: Target) -> st.Module:
    roots = set(st.exprs(module.everything))
    nodes = {node for e in roots for node in walk(e, _has_values)}
    outside_sums = roots.union(*(node.args for node in nodes if not is_op(node, "accumulate")))
    multiplies = any(_on_floats(node, "multiply") for node in outside_sums)
    adds = any(_on_floats(node, "add", "subtract") for node in nodes)
    if not (target.language.strict_floats and multiplies and adds):
        return module  # the driver's compiler may fuse whatever it finds

    def visit(node: Expr) -> Expr:
        if _on_floats(node, "multiply"):
            return alg.apply("rounded_multiply", *node.args)
        if _on_floats(node, "accumulate") and is_op(node.args[1], "rounded_multiply"):
            # PoCL's fma() is a slow library call.
            return alg.apply("fma" if target.gpu else "contracted", *node.args[1].args, node.args[0])
        return node

    return module.map_exprs(lambda e: alg.rewrite(e, visit, _has_values, simplify=False))
