"""Lets WGSL, whose indices have 32 bits, compute `(i * 2654435761) % n`.

An index that passes 32 bits on its way to a remainder, a comparison or a value is computed in int64.
"""

from dataclasses import replace

from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.dtypes import INDEX
from labkit.ir.expr import Const, Expr, Op, Param, Sum, const, is_op, walk
from labkit.ir.target import Target
from labkit.lowering.passes.index_width import INT_MAX, peak


def _is_arithmetic(node: Expr) -> bool:
    return node.dtype == INDEX and (isinstance(node, Sum) or is_op(node, *alg.INDEX_OPS, "where"))


def _in_int64(root: Expr) -> Expr:
    done: dict[Expr, Expr] = {}

    def wide(e: Expr) -> Expr:
        if e in done or e.dtype != INDEX:
            return done.get(e, e)
        if isinstance(e, Const):
            return const(e.value, "int64")
        return alg.cast(e.args[0] if is_op(e, "cast") else e, "int64")

    for node in walk(root, _is_arithmetic):
        args = [wide(arg) for arg in node.args]
        if isinstance(node, Sum):
            done[node] = const(node.offset, "int64")
            for arg, factor in zip(args, node.factors, strict=True):
                term = arg if factor == 1 else alg.apply("multiply", arg, const(factor, "int64"))
                done[node] = term if done[node] is const(0, "int64") else alg.apply("add", done[node], term)
        elif isinstance(node, Op):
            done[node] = Op(node.op, tuple(args), "int64")
    return wide(root)


def run(module: st.Module, target: Target) -> st.Module:
    if target.language.wide_indices or not target.int64:
        return module
    known: dict[Expr, Expr] = {}

    def is_large(e: Expr) -> bool:
        """For run-time sizes, the module comes back as wide if a call finds that it has to."""
        peak(e, known)
        bounds = (known[node] for node in walk(e, _is_arithmetic) or [e])
        return any((b.hi if module.wide and not isinstance(b, Param) else b.lo) > INT_MAX for b in bounds)

    def visit(node: Expr) -> Expr:
        if not isinstance(node, Op) or node.args[0].dtype != INDEX or node.op in ("checked", "checked_run"):
            return node
        divisor = node.args[-1]
        small = node.op == "remainder" and not is_large(divisor) and not is_op(divisor, "cast")
        if (node.dtype == INDEX and not small) or not any(map(is_large, node.args)):
            return node
        args = tuple(map(_in_int64, node.args))
        if node.op == "cast":
            return alg.cast(args[0], node.dtype)
        return alg.cast(Op(node.op, args, "int64" if small else node.dtype), node.dtype)

    new = module.map_exprs(lambda e: alg.rewrite(e, visit, simplify=False))
    return new if new == module else replace(new, wide=False)
