"""Extents and shapes, of numbers and run-time sizes: comparing, broadcasting and dividing them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, NamedTuple

from labkit.arguments import Count, Takes, shown
from labkit.errors import LabkitError, listed
from labkit.frontend.expressions.graph import undeclared
from labkit.frontend.values import Value, node_of
from labkit.ir import algebra as alg
from labkit.ir.dtypes import INDEX
from labkit.ir.expr import FALSE, TRUE, ZERO, Const, Expr, Param, Sum, find, is_op
from labkit.ir.printer import show
from labkit.ir.stmt import Requirement

_MOST_AXES = 64  # numpy's

Extent = Annotated[Count | Value, Takes("a whole number of at least 0 or a size from lk.size")]
Shape = Annotated[
    Extent | Sequence[Extent],
    Takes("a whole number of at least 0 or a size from lk.size, or a list of those"),
]


def simplified(value: int | Value) -> Expr:
    return alg.canonical(undeclared(node_of(value)))


def is_size(node: Expr) -> bool:
    """Whether it is made only of numbers and run-time sizes."""
    return node.dtype == INDEX and not node.vars and not node.reads


def extent_of(value: int | Value, what: str) -> Expr:
    node = simplified(value)
    if not is_size(node):
        raise LabkitError(f"{what} is `{value}`, but it may depend only on numbers and lk.size.")
    if isinstance(node, Const) and not 0 <= node.value < 2**63:
        raise LabkitError(f"{what} is {shown(node.value)}, but it must be at least 0 and fit in 64 bits.")
    return node


def extents_of(shape: Shape, name: str) -> tuple[Expr, ...]:
    extents = listed(shape)
    if len(extents) > _MOST_AXES:
        raise LabkitError(f"{name} would have {len(extents)} axes, and an array can have {_MOST_AXES}.")
    return tuple(extent_of(extent, f"an extent of {name}") for extent in extents)


def public(extent: Expr) -> Any:
    """An extent as `Tensor.shape` has it: an int, or a symbolic size."""
    return extent.value if isinstance(extent, Const) else Value(extent)


def axis_of(axis: int, rank: int, op: str, end: int = 0) -> int:
    """An axis counted from the start. `end` is 1 where the position after the last axis is allowed."""
    if not -rank <= axis < rank + end:
        raise LabkitError(
            f"{op} got axis {axis}, but the tensor has {rank} axes. Use {-rank} to {rank - 1 + end}."
        )
    return axis + rank if axis < 0 else axis


class Factors(NamedTuple):
    """A product of extents, in a form that does not depend on their order."""

    number: int
    sizes: Counter[Expr]

    @staticmethod
    def of(extents: Iterable[int | Value]) -> Factors:
        number, sizes, stack = 1, Counter[Expr](), [simplified(extent) for extent in extents][::-1]
        while stack:
            node = stack.pop()
            if isinstance(node, Const):
                number *= node.value
            elif is_op(node, "multiply"):
                stack += reversed(node.args)
            elif isinstance(node, Sum) and (common := math.gcd(*node.factors, node.offset)) > 1:
                number *= common
                terms = zip(node.args, (factor // common for factor in node.factors), strict=True)
                stack.append(alg.linear(terms, node.offset // common))
            else:
                sizes[node] += 1
        return Factors(number, sizes if number else Counter())

    def without(self, other: Factors) -> Expr:
        """The product, less the factors that it shares with `other`."""
        number = self.number // math.gcd(self.number, other.number)
        return alg.product([*(self.sizes - other.sizes).elements(), number])


def same(a: Any, b: Any) -> bool:
    """Whether two extents are equal whatever the sizes are."""
    return alg.sub(simplified(a), simplified(b)) is ZERO or Factors.of([a]) == Factors.of([b])


def require(test: Expr, refusal: str) -> list[Requirement]:
    """Refuses now if the test is known to fail. One that depends on run-time sizes is left for each call."""
    if test is FALSE:
        raise LabkitError(refusal)
    return [] if test is TRUE else [Requirement(test, refusal)]


def matching(a: Any, b: Any, refusal: str) -> list[Requirement]:
    """Two extents must be equal. The call decides if they come from the same sizes, as n // 2 and (n + 1) // 2."""
    if same(a, b):
        return []
    one, other = simplified(a), simplified(b)
    if set(find(one, Param)) != set(find(other, Param)):
        raise LabkitError(f"{refusal} To make `{show(one)}` match `{show(other)}`, declare both alike.")
    return require(alg.equal(one, other), refusal)


def broadcast(shapes: Sequence[Sequence[Any]], refusal: str) -> tuple[list[Any], list[Requirement]]:
    """numpy's rule. A run-time size does not stretch, even if it turns out to be 1."""
    extents, requirements = [], []
    for n in range(-max(map(len, shapes), default=0), 0):
        first, *others = [s[n] for s in shapes if len(s) >= -n and not same(s[n], 1)] or [1]
        extents.append(first)
        requirements += [test for other in others for test in matching(first, other, refusal)]
    return extents, requirements


def stretched(shape: Sequence[Any], at: Sequence[Value]) -> list[Any]:
    """The indices into an operand of this shape, for the element `at` of a broadcast result."""
    own = at[len(at) - len(shape) :]
    return [0 if same(extent, 1) else i for extent, i in zip(shape, own, strict=True)]


def unravel(position: Any, shape: Sequence[Any]) -> list[Any]:
    """Row-major indices. An empty axis is never indexed, so it may divide as 1."""
    indices = []
    for extent in reversed(shape[1:]):
        divisor = (extent or 1) if isinstance(extent, int) else extent
        indices.append(position % divisor)
        position = position // divisor
    return [position, *reversed(indices)] if shape else []
