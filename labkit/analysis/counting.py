"""Counts the passes of some loops that meet some conditions, in time that does not grow with the loops."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from labkit.ir import algebra as alg
from labkit.ir.evaluate import evaluate
from labkit.ir.expr import Expr, is_op

_MOST_POINTS = 1 << 14
_MOST_OPPOSITES = 3  # each doubles the work


def _solvable(extents: Mapping[str, int], tests: Sequence[Expr]) -> dict[str, list[Expr]]:
    """The long loops whose range the tests simply cut, each with its tests. No test has two of them."""
    found: dict[str, list[Expr]] = {}
    for name in sorted(extents, key=lambda name: -extents[name]):
        own = [test for test in tests if name in test.vars]
        cuts = all(alg.compares_indices(t) and alg.slope(t.args[0], name) for t in own)
        if cuts and not any(t.vars & found.keys() for t in own):
            found[name] = own
    return found


@lru_cache(maxsize=1024)
def _linked(loops: tuple[tuple[str, int], ...], tests: tuple[Expr, ...]) -> tuple[int, bool]:
    """Solves for the long loops at each point of the short ones; at a sample, if those are too many."""
    extents = dict(loops)
    solved = _solvable(extents, tests)
    rest = {name: extent for name, extent in loops if name not in solved}
    points = math.prod(rest.values())
    if points <= _MOST_POINTS:
        values = list(np.indices(tuple(rest.values())).reshape(len(rest), points))
    else:
        rng = np.random.default_rng(0)
        values = [rng.integers(0, extent, _MOST_POINTS) for extent in rest.values()]
    at = dict(zip(rest, values, strict=True))
    passes: Any = np.ones(min(points, _MOST_POINTS), np.int64)
    passes = passes * evaluate(alg.all_of(test for test in tests if not test.vars & solved.keys()), at)
    for name, own in solved.items():
        first: Any = 0
        stop: Any = extents[name]
        for test in own:
            slope = alg.slope(test.args[0], name) or 1
            room = evaluate(alg.sub(test.args[1], test.args[0]), at)
            if slope > 0:
                stop = np.minimum(stop, -(-room // slope))
            else:
                first = np.maximum(first, room // slope + 1)
        passes = passes * np.maximum(stop - first, 0)
    return int(passes.sum()) * points // max(len(passes), 1), points <= _MOST_POINTS


def count(loops: Mapping[str, int], tests: Sequence[Expr]) -> tuple[int, bool]:
    """The count, and whether it is exact. A test on data counts as true."""
    opposites = [t for t in tests if is_op(t, "invert") and is_op(t.args[0], "bitwise_and") and not t.reads]
    if 0 < len(opposites) <= _MOST_OPPOSITES:  # an edge is the whole, less the interior
        rest = [test for test in tests if test is not opposites[0]]
        whole, whole_is_exact = count(loops, rest)
        interior, interior_is_exact = count(loops, [*rest, *alg.conjuncts(opposites[0].args[0])])
        return max(whole - interior, 0), whole_is_exact and interior_is_exact
    exact = not any(test.reads for test in tests)
    groups: list[tuple[frozenset[str], list[Expr]]] = []
    for test in (test for test in tests if not test.reads):
        linked = [group for group in groups if group[0] & test.vars]
        groups = [group for group in groups if group not in linked]
        variables = test.vars.union(*(names for names, _ in linked))
        groups.append((variables, [test, *(t for _, own in linked for t in own)]))
    total = math.prod(n for name, n in loops.items() if not any(name in names for names, _ in groups))
    for names, own in groups:
        found, certain = _linked(tuple((name, loops[name]) for name in sorted(names)), tuple(own))
        total, exact = total * found, exact and certain
    return total, exact
