"""What the recipes take computing and storing to cost, in instructions on one element."""

from __future__ import annotations

import math
from collections.abc import Iterable

from labkit.ir.expr import Const, Expr, Load, Op, Reduce, walk
from labkit.ir.operations import ROOTS, TRANSCENDENTAL
from labkit.ir.reducers import typical_passes
from labkit.ir.target import Target
from labkit.lowering.passes.arithmetic import SMALL_POWERS
from labkit.recipes.base import typical_extent

STORING = 32  # to write an element and read it back
HIDDEN = 8  # what a kernel that waits for memory can do for each element meanwhile
_DIVISIONS = ("divide", "floor_divide", "remainder", *ROOTS)
_FUNCTIONS = {*TRANSCENDENTAL, "power"}


def launching(target: Target) -> float:
    return 1e7 if target.gpu else 1e5


def points(extents: Iterable[Expr]) -> int:
    return math.prod(map(typical_extent, extents))


def _operation(node: Op, target: Target) -> float:
    if (
        node.op == "power"
        and isinstance(exponent := node.args[1], Const)
        and abs(exponent.value) in SMALL_POWERS
    ):
        return 1 if exponent.value in (1, 2) else 6
    if node.op in ("tuple", "member"):
        return 0
    return 4 if node.op in _DIVISIONS else (10 if target.gpu else 48) if node.op in _FUNCTIONS else 1


def arithmetic(body: Expr, target: Target, reads: float = 1) -> float:
    """Of one element. Each read counts as `reads`."""
    total = 0.0
    for node in walk(body):
        if isinstance(node, Reduce):
            total += (math.prod(typical_passes(node, typical_extent).values()) - 1) * (
                arithmetic(node.body, target, reads) + 1
            )
        elif isinstance(node, Op):
            total += _operation(node, target)
        elif isinstance(node, Load):
            total += reads
    return total
