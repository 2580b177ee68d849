"""Drops the tests that caches have made idle, so that an edge tile runs the interior's inner loop.

Caches hold zeros past a tensor's edge. An accumulator's spare elements are never written out, and a product of such
zeros adds nothing to a sum.
"""

from labkit.ir import algebra as alg
from labkit.ir import proofs
from labkit.ir import stmt as st
from labkit.ir.expr import Expr, Load, is_op
from labkit.lowering.context import KernelContext


def _is_zero_outside(context: KernelContext, term: Expr, guard: Expr) -> bool:
    if is_op(term, "multiply", "cast"):
        return all(_is_zero_outside(context, arg, guard) for arg in term.args)
    return isinstance(term, Load) and guard in context.zero_unless.get(term, ())


def drop(context: KernelContext, block: st.Block) -> st.Block:
    def choice(node: Expr) -> Expr:
        if not is_op(node, "where") or not isinstance(at := node.args[1], Load):
            return node
        idle = set(alg.conjuncts(node.args[0])) <= context.zero_unless.get(at, set())
        return at if idle and node.args[2] is alg.zero(at.dtype) and proofs.always_safe(at) else node

    def spare_choice(store: st.Store) -> st.Store:
        test, chosen, otherwise = store.value.args
        kept = alg.conjuncts(test)
        for part in [part for part in kept if part in context.scores[store.to.buffer]]:
            others = [other for other in kept if other is not part]
            kept = others if proofs.always_safe(chosen, others) else kept
        return st.Store(store.to, alg.where(alg.all_of(kept), chosen, otherwise))

    def guard(stmt: st.Stmt) -> st.Block:
        if isinstance(stmt, st.Store) and stmt.to.buffer in context.scores and is_op(stmt.value, "where"):
            return (spare_choice(stmt),)
        if not isinstance(stmt, st.If) or len(stmt.body) != 1:
            return (stmt,)
        (update,) = stmt.body
        if not isinstance(update, st.Store) or update.to.buffer not in context.accumulators:
            return (stmt,)
        value = update.value
        kept = alg.conjuncts(stmt.test)
        for test in list(kept):
            others = [other for other in kept if other is not test]
            adds_zero = is_op(value, "accumulate") and _is_zero_outside(context, value.args[-1], test)
            spare = test in context.accumulators[update.to.buffer]
            if (adds_zero or spare) and proofs.always_safe(value, others):
                kept = others
        return st.when(alg.all_of(kept), stmt.body)

    if any(context.zero_unless.values()):
        block = st.map_exprs(block, lambda e: alg.rewrite(e, choice, lambda node: node.reads, simplify=False))
    return st.transform(block, guard)
