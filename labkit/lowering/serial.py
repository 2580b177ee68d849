"""The reductions that have no loops in the schedule: each is written out, or is a serial loop where it is needed."""

import itertools
from functools import partial, reduce

from labkit.ir import algebra as alg
from labkit.ir import proofs
from labkit.ir.dtypes import is_tuple
from labkit.ir.expr import TRUE, Expr, Load, Reduce, const, load
from labkit.ir.reducers import combine, guard_and_term
from labkit.ir.stmt import Block, Declare, Store, when
from labkit.lowering.context import KernelContext
from labkit.lowering.early_ends import guarded_nest
from labkit.scheduling.loops import Loop, Loops
from labkit.scheduling.plan import is_short
from labkit.scheduling.stages import rename_reductions


def _written_out(node: Expr) -> Expr:
    """A short reduction as plain arithmetic, which can be vectorized and cached."""
    if not isinstance(node, Reduce) or not is_short(node) or node.body.reduces or is_tuple(node.dtype):
        return node
    points = itertools.product(*(map(const, range(int(axis.extent.hi))) for axis in node.axes))
    names = [axis.name for axis in node.axes]
    terms = (alg.substitute(node.body, dict(zip(names, point, strict=True))) for point in points)
    return reduce(partial(combine, node.reducer), terms, node.reducer.init)


def placed(context: KernelContext, loops: Loops, e: Expr) -> Expr:
    """An expression of a stage's axes, in terms of its loops."""
    taken = {*loops.values, *(name for value in loops.values.values() for name in value.vars)}
    taken |= {loop.var.name for loop in loops} | {bound.var.name for bound in context.grid}
    return loops.placed(rename_reductions(alg.rewrite(e, _written_out, lambda node: node.reduces), taken))


def store(context: KernelContext, to: Load, value: Expr) -> Block:
    before, value = reduced(context, value)
    return (*before, Store(to, value))


def reduced(context: KernelContext, value: Expr) -> tuple[Block, Expr]:
    """A serial loop for each reduction that is left in a value, and the value in terms of their totals."""
    before: Block = ()
    while value.reduces:
        node, conditions = next(proofs.guarded(value, lambda node: isinstance(node, Reduce)))
        assert isinstance(node, Reduce)
        needed: Expr = alg.all_of(conditions)
        total = load(context.buffer("total", (), node.dtype, "private"))
        guard, term = guard_and_term(node) if node.ragged else (TRUE, node.body)
        update = store(context, total, combine(node.reducer, total, term))
        loop = guarded_nest(
            context, [Loop(axis.name, axis, True) for axis in node.axes], guard, update, guard
        )
        before += (Declare(total.buffer), Store(total, node.reducer.init), *when(needed, loop))
        value = _replace_under(value, node, total, conditions)
    return before, value


def _replace_under(value: Expr, old: Reduce, new: Expr, conditions: tuple[Expr, ...]) -> Expr:
    """Replaces `old` where `conditions` are known to hold."""
    # Each part is a node, with the conditions that are yet to be met on the way to it.
    done: dict[tuple[Expr, frozenset[Expr]], Expr] = {}
    stack = [start := (value, frozenset(conditions))]
    while stack:
        node, missing = stack.pop()
        if not (missing and node.reduces):
            done[node, missing] = alg.replace(node, {old: new}) if node.reduces else node
            continue
        operands = zip(node.args, proofs.operand_facts(node), strict=True)
        parts = [(arg, missing - set(facts)) for arg, facts in operands]
        if waiting := [part for part in parts if part not in done]:
            stack += [(node, missing), *waiting]
        else:
            done[node, missing] = node.with_args(tuple(done[part] for part in parts))
    return done[start]
