"""Proofs about indices, from the ranges of loops and the conditions around an access."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from labkit.ir import algebra as alg
from labkit.ir.dtypes import is_float
from labkit.ir.expr import ZERO, Expr, Load, Var, is_op
from labkit.ir.operations import COMPARISONS


def operand_facts(node: Expr) -> list[list[Expr]]:
    """For each operand, the conditions under which the node uses it."""
    if is_op(node, "where"):
        return [[], alg.conjuncts(node.args[0]), alg.conjuncts(alg.negate(node.args[0]))]
    return [[] for _ in node.args]


def guarded(root: Expr, wanted: Callable[[Expr], bool]) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
    """Each wanted node that reads memory, with the `where` conditions that lead to it."""
    stack: list[tuple[Expr, tuple[Expr, ...]]] = [(root, ())]
    seen: dict[Expr, list[frozenset[Expr]]] = {}
    while stack:
        node, conditions = stack.pop()
        known = frozenset(conditions)
        if not node.reads or any(earlier <= known for earlier in seen.get(node, ())):
            continue
        seen.setdefault(node, []).append(known)
        if wanted(node):
            yield node, conditions
        operands = zip(node.args, operand_facts(node), strict=True)
        stack += reversed([(arg, (*conditions, *facts)) for arg, facts in operands])


def lowest(e: Expr) -> Expr:
    """A lower bound that holds for every value of the loops, in terms of sizes where it can be."""
    for term, factor in alg.terms_of(e)[0].items():
        if not term.vars and not term.reads:
            continue
        if factor > 0 and term.lo > float("-inf"):
            bound = alg.index(int(term.lo))
        elif factor < 0 and isinstance(term, Var):
            bound = alg.sub(term.extent, 1)
        elif factor < 0 and is_op(term, "remainder", "checked") and term.args[1].lo >= 0:
            bound = alg.sub(term.args[1], 1)
        elif factor < 0 and term.hi < float("inf"):
            bound = alg.index(int(term.hi))
        else:
            continue
        return lowest(alg.add(e, alg.mul(alg.sub(bound, term), factor)))
    return e


def never_negative(e: Expr, facts: Sequence[Expr] = ()) -> bool:
    if e.lo >= 0 or lowest(e).lo >= 0:
        return True
    for fact in facts:
        if alg.compares_indices(fact):
            slack = alg.sub(alg.sub(fact.args[1], 1), fact.args[0])
            if lowest(alg.sub(e, slack)).lo >= 0:
                return True
    for term, factor in alg.terms_of(e)[0].items():
        if is_op(term, "minimum", "maximum", "where"):
            cases = [alg.add(e, alg.mul(alg.sub(arg, term), factor)) for arg in term.args[-2:]]
            if is_op(term, "where"):
                pairs = zip(cases, operand_facts(term)[1:], strict=True)
                return all(never_negative(case, [*facts, *known]) for case, known in pairs)
            one_is_enough = is_op(term, "maximum") == (factor > 0)
            return (any if one_is_enough else all)(never_negative(case, facts) for case in cases)
        if is_op(term, "floor_divide") and factor == -1 and alg.fixed(term.args[1]):
            # y - x // c >= 0 exactly when (y + 1) * c - 1 - x >= 0.
            scaled = alg.mul(alg.add(e, term, 1), term.args[1])
            return never_negative(alg.sub(scaled, alg.add(term.args[0], 1)), facts)
    return False


def within(at: Expr, extent: Expr, facts: Sequence[Expr] = ()) -> bool:
    return never_negative(at, facts) and never_negative(alg.sub(alg.sub(extent, 1), at), facts)


def bounds_test(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """The condition that an element exists, without the parts that always hold."""
    tests = []
    for at, extent in zip(indices, shape, strict=True):
        if not never_negative(at):
            tests.append(alg.negate(alg.less(at, ZERO)))
        if not never_negative(alg.sub(alg.sub(extent, 1), at)):
            tests.append(alg.less(at, extent))
    return alg.all_of(tests)


def always_safe(e: Expr, given: Sequence[Expr] = ()) -> bool:
    """Whether `e` stays inside its buffers for every value of the loops that meets `given`."""
    for node, facts in guarded(
        e, lambda node: isinstance(node, Load) or is_op(node, "checked", "checked_run")
    ):
        if not isinstance(node, Load):
            return False
        axes = zip(node.args, node.buffer.shape, strict=True)
        if not all(within(at, extent, [*given, *facts]) for at, extent in axes):
            return False
    return True


def guards_reads(choice: Expr) -> bool:
    """Whether a `where` may be what keeps the reads in its branches in range."""
    test = choice.args[0]
    on_floats = is_op(test, *COMPARISONS) and is_float(test.args[0].dtype)
    return not (on_floats and test.reads) or choice.checks
