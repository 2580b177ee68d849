"""Decides whether an index stays inside its tensor: proved, refuted, or left to run time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from labkit.errors import LabkitError
from labkit.ir import algebra as alg
from labkit.ir import proofs
from labkit.ir.dtypes import INDEX
from labkit.ir.evaluate import evaluate
from labkit.ir.expr import FALSE, ZERO, Expr, Param, Var, walk
from labkit.ir.printer import show

_MOST_POINTS = 1 << 22


def _uses_arguments(e: Expr) -> bool:
    return e.reads or any(isinstance(node, Param) for node in walk(e))


def _relevant(at: Expr, facts: Sequence[Expr]) -> list[Expr]:
    """The conditions that restrict the loops of `at`, directly or through one another."""
    names, kept = set(at.vars), list[Expr]()
    while more := [f for f in facts if f not in kept and (not f.vars or f.vars & names)]:
        kept += more
        names.update(*(fact.vars for fact in more))
    return kept


@lru_cache(maxsize=1024)
def _verdict(at: Expr, extent: Expr, facts: tuple[Expr, ...]) -> bool | str:
    """True if safe, False if only run time can tell, or the value of a bad index."""
    if FALSE in facts:
        return True
    if at.dtype != INDEX and _uses_arguments(at):
        return False
    if at.dtype == INDEX and proofs.within(at, extent, facts):
        return True
    kept = _relevant(at, facts)
    loops = list({node: None for e in (at, *kept) for node in walk(e) if isinstance(node, Var)})
    if any(loop.extent is ZERO for loop in loops):
        return True
    parts = [at, extent, *kept, *(loop.extent for loop in loops)]
    if not any(map(_uses_arguments, parts)) and math.prod(loop.hi + 1 for loop in loops) <= _MOST_POINTS:
        grid = np.ix_(*(np.arange(int(loop.hi) + 1) for loop in loops))
        points = {loop.name: values for loop, values in zip(loops, grid, strict=True)}
        values, active = np.broadcast_arrays(evaluate(at, points), evaluate(alg.all_of(kept), points))
        bad = values[active & ((values < 0) | (values >= extent.hi))]
        if at.dtype != INDEX:
            return False  # computed in array arithmetic, where a negative index counts from the end
        return str(bad[0]) if bad.size else True
    if not kept and at.dtype == INDEX and not any(term.args for term in alg.terms_of(at)[0]):
        low, high = proofs.lowest(at), alg.mul(proofs.lowest(alg.mul(at, -1)), -1)
        if low.hi < 0 or alg.sub(high, extent).lo >= 0:
            return show(low if low.hi < 0 else high)
    return False


def check_access(at: Expr, extent: Expr, facts: tuple[Expr, ...], what: str) -> bool:
    """Whether the index is always in range. Raises if it is known to leave the range."""
    verdict = _verdict(at, extent, facts)
    if isinstance(verdict, str):
        raise LabkitError(
            f"{what} at `{show(at)}`, which reaches {verdict}; the axis runs from 0 to "
            f"{show(alg.sub(extent, 1))}. Shrink the output, or guard the read with lk.where."
        )
    return verdict
