"""Drops the tests that caches have made idle, so that an edge tile runs the interior's inner loop.

Caches hold zeros past a tensor's edge. An accumulator's spare elements are never written out, and a product of such
zeros adds nothing to a sum.
"""

from collections.abc import Iterator

from labkit.ir import algebra as alg
from labkit.ir import proofs
from labkit.ir import stmt as st
from labkit.ir.expr import Expr, Load, is_op, loads
from labkit.ir.printer import show
from labkit.lowering.context import KernelContext


def _is_zero_outside(context: KernelContext, term: Expr, guard: Expr) -> bool:
    if is_op(term, "multiply", "cast"):
        return all(_is_zero_outside(context, arg, guard) for arg in term.args)
    return isinstance(term, Load) and guard in context.zero_unless.get(term, ())


def _guards_of(block: st.Block, read: Load, around: frozenset[Expr]) -> Iterator[frozenset[Expr]]:
    for stmt in block:
        if any(read in loads(e) for e in st.own_exprs(stmt)):
            yield around if isinstance(stmt, st.Store) and is_op(stmt.value, "accumulate") else frozenset()
        tests = alg.conjuncts(stmt.test) if isinstance(stmt, st.If) else ()
        yield from _guards_of(st.children(stmt), read, around.union(tests))


def early_edges(context: KernelContext, block: st.Block, read: Load) -> dict[Expr, tuple[int, Expr]]:
    """Where sums stop short of a tensor's edge, as over a slice: their tests, each with an axis and its end.

    Only tensor cores need zeros there, since they can skip no term.
    """
    if not context.instruction or not (uses := list(_guards_of(block, read, frozenset()))):
        return {}
    known = set(alg.conjuncts(proofs.bounds_test(read.args, read.buffer.shape)))
    known.update(*context.accumulators.values())
    found = {}
    for test in sorted(frozenset.intersection(*uses) - known, key=show):
        for n, at in enumerate(read.args if is_op(test, "less") and alg.compares_indices(test) else ()):
            end = alg.add(at, alg.sub(test.args[1], test.args[0]))
            if at.vars and not end.vars and not end.reads:
                found[test] = n, end
    return found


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
