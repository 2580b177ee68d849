"""Counts the passes of some loops that meet some conditions, in time that does not grow with the loops."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from labkit.ir import algebra as alg
from labkit.ir.evaluate import evaluate
from labkit.ir.expr import Expr, Var

_MOST_POINTS = 1 << 13


@lru_cache(maxsize=4096)
def _below(terms: tuple[tuple[int, int], ...], limit: int) -> int | None:
    """How often a sum of factor * loop is under `limit`. None if the terms overlap too much to count quickly."""
    if not terms:
        return int(limit > 0)
    (factor, extent), rest = terms[0], terms[1:]
    reach = sum(f * (n - 1) for f, n in rest)
    always = min(
        max(-((reach - limit) // factor), 0), extent
    )  # passes in which the rest cannot reach the limit
    never = min(max(-(-limit // factor), 0), extent)
    parts = (
        [_below(rest, limit - factor * n) for n in range(always, never)] if never - always <= 16 else [None]
    )
    return (
        None if None in parts else always * math.prod(n for _, n in rest) + sum(part or 0 for part in parts)
    )


def _linear(tests: Sequence[Expr], extents: Mapping[str, int], size: int) -> int | None:
    """For tests that all bound one linear form, from above or below."""
    forms, low, high = set(), 0, math.inf
    for test in tests:
        terms, offset = alg.terms_of(test.args[0]) if alg.compares_indices(test) else ({test: 1}, 0)
        moving = {term: factor for term, factor in terms.items() if term.vars}
        if (
            not all(isinstance(term, Var) for term in moving)
            or len({factor > 0 for factor in moving.values()}) > 1
        ):
            return None
        limit = int(
            evaluate(test.args[1], {}, size)
            - offset
            - sum(f * evaluate(t, {}, size) for t, f in terms.items() if not t.vars)
        )
        forms.add(frozenset((abs(factor), next(iter(term.vars))) for term, factor in moving.items()))
        low, high = (low, min(high, limit)) if min(moving.values()) > 0 else (max(low, 1 - limit), high)
    if len(forms) > 1:
        return None
    form = tuple(sorted(((factor, extents[name]) for factor, name in forms.pop()), reverse=True))
    under = math.prod(extents.values()) if high == math.inf else _below(form, int(high))
    skipped = _below(form, low)
    return None if under is None or skipped is None else max(under - skipped, 0)


def count(loops: Mapping[str, int], tests: Sequence[Expr], size: int) -> tuple[int, bool]:
    """The count, and whether it is exact. A test on data counts as true; a tangle of tests is sampled."""
    exact = not any(test.reads for test in tests)
    groups: list[tuple[frozenset[str], list[Expr]]] = []
    for test in (test for test in tests if not test.reads):
        linked = [group for group in groups if group[0] & test.vars]
        groups = [group for group in groups if group not in linked]
        groups.append(
            (test.vars.union(*(names for names, _ in linked)), [test, *(t for _, own in linked for t in own)])
        )
    total = math.prod(n for name, n in loops.items() if not any(name in names for names, _ in groups))
    for names, own in groups:
        extents = {name: loops[name] for name in sorted(names)}
        points, found = math.prod(extents.values()), _linear(own, extents, size) if names else None
        if found is None:
            exact &= points <= _MOST_POINTS
            if points <= _MOST_POINTS:
                values = list(np.indices(tuple(extents.values())).reshape(len(extents), points))
            else:
                rng = np.random.default_rng(0)
                values = [rng.integers(0, n, _MOST_POINTS) for n in extents.values()]
            passed = evaluate(alg.all_of(own), dict(zip(extents, values, strict=True)), size)
            found = round(float(np.mean(passed)) * points) if points else 0
        total *= found
    return total, exact
