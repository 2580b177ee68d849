"""Chooses the patterns of data that an expression is checked on, from what it computes."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from labkit.checking.inputs import index_limits, index_makers, run_data
from labkit.checking.patterns import NEGATIVE, PATTERNS, POSITIVE, Feature, PatternArray
from labkit.checking.plan import HAS_LOOPS, SHORT_SUM, ReferencePlan
from labkit.frontend.expressions.ragged import NEED_A_TERM
from labkit.ir.dtypes import INDEX, is_float
from labkit.ir.expr import Const, Reduce, is_op
from labkit.ir.reducers import ends_by_data, typical_passes

_FEW_RESULTS, _FEW_BYTES, _EXTRA_SETS = 64, (64 << 10, 8 << 20), 10


def _terms(plan: ReferencePlan, *ops: str) -> int:
    """The length of the longest such reduction; 0 without one."""
    reductions = (node for node in plan.nodes if isinstance(node, HAS_LOOPS) and node.reducer.name in ops)
    return max(
        (
            math.prod(map(plan.extent, (axis.extent for axis in node.axes)))
            if not (isinstance(node, Reduce) and ends_by_data(node))
            else 16 * math.prod(typical_passes(node, plan.extent).values())
            for node in reductions
        ),
        default=0,
    )


def _patterns(plan: ReferencePlan) -> list[str]:
    divides = any(
        is_op(node, "divide", "log", "rsqrt", "power") and is_float(node.dtype) for node in plan.nodes
    )
    picks = _terms(plan, *NEED_A_TERM, "reduce") > 0
    long = _terms(plan, "add", "reduce") > SHORT_SUM
    has: dict[Feature | None, bool] = {None: True, "extreme": picks, "long sum": long, "pole": divides}
    # A maximum shows a fault only if the fault meets its one largest element, so few results get more sets.
    results = sum(math.prod(plan.shapes[output]) for output in plan.algorithm.outputs)
    few = results < _FEW_RESULTS and max(map(plan.nbytes, plan.algorithm.names)) <= _FEW_BYTES[picks]
    extra = [("whole numbers", "a wide range", "small values")[n % 3] for n in range(_EXTRA_SETS * few)]
    return [name for name, pattern in PATTERNS.items() if has[pattern.needs]] + extra


def _edge_indices(shape: tuple[int, ...], dtype: str, below: int, wraps: bool) -> Any:
    """Indices in range, with the first and the last among them, counted from either end if it `wraps`."""
    if np.dtype(dtype).kind not in "iu" or below < 1:
        return np.zeros(shape, dtype)
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    low, high = max(-below * wraps, limits.min), min(below - 1, limits.max)
    ends = np.resize([low, high, 0, max(-1, low)], shape)
    at_end = rng.random(shape) < 0.5
    return np.where(at_end, ends, rng.integers(low, high, shape, endpoint=True)).astype(dtype)


def other_inputs(
    plan: ReferencePlan, values: Mapping[str, Any], given: Collection[str], computes: bool
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each label, and the arguments that it replaces. Indices stay in range, and the user's scalars stay."""
    algorithm = plan.algorithm
    makers, indices = index_makers(algorithm)
    limits = index_limits(algorithm, values)
    wraps = not any(is_op(node, "checked_run") for node in plan.nodes)
    terms = max(_terms(plan, "add", "reduce", *NEED_A_TERM), 1)
    literals = (node for node in plan.nodes if isinstance(node, Const))
    numbers = (node.value for node in literals if node.dtype != INDEX and "complex" not in node.dtype)
    constants = tuple(sorted({float(number) for number in numbers if np.isfinite(number)}))[:64]
    shapes = {b.name: (np.shape(values[b.name]), b.dtype) for b in algorithm.inputs}
    arrays = [name for name in shapes if name not in makers]
    scalars = [p for p in algorithm.params if p.dtype != INDEX and p.name not in {*given, *makers}]
    lopsided = run_data(algorithm, values, limits, lopsided=True)
    if pointers := {name: x for name, x in lopsided.items() if name not in given}:
        yield "one long row", pointers
    for seed, pattern in enumerate(_patterns(plan) if computes else ["a wide range", "zeros and ties"]):
        changes: dict[str, Any] = {
            name: PatternArray(pattern, name, *shapes[name], terms, constants, seed) for name in arrays
        }
        # Large scalars would only make everything overflow.
        if not (PATTERNS[pattern].edges or PATTERNS[pattern].needs):
            mild = "small values" if pattern == "a wide range" and len(scalars) > 2 else pattern
            for p in scalars:
                changes[p.name] = PatternArray(mild, p.name, (), p.dtype, terms, constants, seed)()[()]
        for name in indices & shapes.keys() - set(given) if pattern == "zeros and ties" else ():
            changes[name] = _edge_indices(*shapes[name], limits[name], wraps)
        if changes:
            yield pattern, changes
    if len(arrays) > 1 and _terms(plan, "maximum", "minimum"):  # a product is negative only with mixed signs
        signs = {name: POSITIVE if number else NEGATIVE for number, name in enumerate(arrays)}
        changes = {name: PatternArray(pattern, name, *shapes[name]) for name, pattern in signs.items()}
        yield "one negative array beside positive ones", changes
