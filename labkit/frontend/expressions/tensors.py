"""Tensors, and the expressions that define them, kept as the user wrote them."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NoReturn

import numpy as np

from labkit.arguments import Count, Name, Takes, checked, checked_as, shown
from labkit.errors import LabkitError, listed
from labkit.frontend.expressions.bounds import check_access
from labkit.frontend.values import Value, convert, node_of, strong, value_of
from labkit.ir import algebra as alg
from labkit.ir import dtypes, proofs
from labkit.ir.dtypes import INDEX, is_complex
from labkit.ir.expr import ZERO, Const, Expr, Param, Reduce, Var, const, find, walk
from labkit.ir.printer import show

_declarations = itertools.count()
_MOST_AXES = 64  # numpy's

Extent = Annotated[Count | Value, Takes("a whole number of at least 0 or a size from lk.size")]
Shape = Annotated[
    Extent | Sequence[Extent],
    Takes("a whole number of at least 0 or a size from lk.size, or a list of those"),
]
Axes = Annotated[
    Value | Sequence[Value],
    Takes("an axis from lk.axis, or a list of them (lk.maximum and lk.minimum compare two values)"),
]


class Tensor:
    """An input, or a stage that is computed from other tensors. Index it to read an element."""

    _in_words = "a tensor from lk.tensor, lk.compute or lk.ops"

    def __init__(
        self,
        name: str,
        extents: tuple[Expr, ...],
        dtype: str,
        axes: tuple[Var, ...] = (),
        body: Expr | None = None,
        renamable: bool = False,
    ) -> None:
        self.name = name
        self._extents = extents
        self._dtype = dtype
        self._axes = axes
        self._renamable = renamable
        self._numpy: Callable[[Callable[[Tensor], Any]], Any] | None = None  # numpy's own routine, to time
        self._declared = next(_declarations)
        self._may_reduce_nothing = False  # whether a max of no elements is harmless, since nothing reads it
        self._scalars = tuple(find(body, DeclaredScalar)) if body else ()
        self._body = _undeclared(body) if body and self._scalars else body

    @property
    def shape(self) -> tuple[Any, ...]:
        """An int for each axis, or a symbolic size."""
        return tuple(n.value if isinstance(n, Const) else Value(n) for n in self._extents)

    @property
    def ndim(self) -> int:
        return len(self._extents)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self._dtype)

    def __getitem__(self, key: Any) -> Value:
        indices = key if isinstance(key, tuple) else (key,)
        if len(indices) != self.ndim:
            raise LabkitError(
                f"{self.name} has {self.ndim} axes but got {len(indices)} indices. Give one each."
            )
        nodes = []
        for given, extent in zip(indices, self._extents, strict=True):
            if isinstance(given, slice) or value_of(given).dtype.kind not in "iu":
                raise LabkitError(
                    f"{self.name} is indexed by {given!r}, which is not an integer. Index one element at a "
                    "time, divide with `//`, or convert with .astype('int32')."
                )
            node = node_of(given)
            if isinstance(node, Const):
                node = const(node.value) if node.value >= 0 else alg.add(extent, int(node.value))
            nodes.append(node)
        return Value(Read(self, tuple(nodes)))

    def __iter__(self) -> NoReturn:
        raise LabkitError(f"{self.name} is symbolic and cannot be iterated. Use lk.axis and lk.sum.")

    def _whole(self, other: object = None) -> NoReturn:
        raise LabkitError(f"operators work on elements, not tensors. Write {self.name}[i] inside lk.compute.")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __matmul__ = _whole
    __rtruediv__ = __floordiv__ = __mod__ = __pow__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _whole

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        head = f"{self.name}: {self._dtype}[{', '.join(map(show, self._extents))}]"
        if self._body is None:
            return head
        inner = [axis for node in find(self._body, Reduce) for axis in node.axes]
        axes = dict.fromkeys([*self._axes, *inner])
        loops = ", ".join(f"{axis.name} < {show(axis.extent)}" for axis in axes)
        at = ", ".join(axis.name for axis in self._axes)
        return f"{head}\n  loops: {loops}\n  {self.name}[{at}] = {show(alg.canonical(self._body))}"


# A tensor, an axis, a scalar or a size may stand for its name, and arrives as that string.
Named = Annotated[Any, Takes("a name", lambda x: isinstance(x, str | Tensor | Value), str)]


@dataclass(frozen=True, eq=False)
class Read(Expr):
    """An element of a tensor. It becomes a `Load` once every tensor has its final name."""

    tensor: Tensor
    args: tuple[Expr, ...] = field()

    def __post_init__(self) -> None:
        self._derive(dtype=self.tensor._dtype, reads=True)

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Read(self.tensor, args)

    def __str__(self) -> str:
        return self.tensor.name


@dataclass(frozen=True, eq=False)
class DeclaredScalar(Param):
    """A scalar with the moment of its declaration, which is its place among positional arguments."""

    moment: int


def _undeclared(root: Expr) -> Expr:
    """With plain parameters, so that two declarations of one scalar are one node."""
    plain: dict[Expr, Expr] = {node: Param(node.name, node.dtype) for node in find(root, DeclaredScalar)}
    return alg.replace(root, plain, simplify=False)


def _extent(value: int | Value, what: str) -> Expr:
    node = alg.canonical(_undeclared(node_of(value)))
    if node.dtype != INDEX or node.vars or node.reads:
        raise LabkitError(f"{what} is `{value}`, but it may depend only on numbers and lk.size.")
    if isinstance(node, Const) and not 0 <= node.value < 2**63:
        raise LabkitError(f"{what} is {shown(node.value)}, but it must be at least 0 and fit in 64 bits.")
    return node


def _extents(shape: Shape, name: str) -> tuple[Expr, ...]:
    extents = listed(shape)
    if len(extents) > _MOST_AXES:
        raise LabkitError(f"{name} would have {len(extents)} axes, and an array can have {_MOST_AXES}.")
    return tuple(_extent(extent, f"an extent of {name}") for extent in extents)


@checked
def tensor(name: Name, shape: Shape, dtype: Any = "float32") -> Tensor:
    """An input array. Each extent is an int, or is made from `size`."""
    return Tensor(name, _extents(shape, name), dtypes.named(dtype))


@checked
def scalar(name: Name, dtype: Any = "float32") -> Value:
    """A number that is passed when the kernel is called."""
    return Value(DeclaredScalar(name, dtypes.named(dtype), next(_declarations)))


@checked
def size(name: Name) -> Value:
    """An extent that is read off the arrays when the kernel is called."""
    return Value(Param(name, INDEX))


@checked
def axis(name: Name, extent: Extent) -> Value:
    """A loop to reduce over, from 0 to `extent` - 1."""
    return Value(Var(name, _extent(extent, f"the extent of {name}")))


def _loop_names(function: Callable[..., Any], rank: int, name: str) -> list[str]:
    try:
        signature = inspect.signature(function)
        signature.bind(*range(rank))
    except (TypeError, ValueError):
        raise LabkitError(f"{name} has {rank} axes, so it needs a function of {rank} indices.") from None
    names: list[str] = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            return names + [f"{parameter.name}{n}" for n in range(len(names), rank)]
        names.append(parameter.name)
    return names[:rank]


@checked
def compute(name: Name, shape: Shape, function: Callable[..., Any]) -> Tensor:
    """A stage whose element at (i, j, ...) is `function(i, j, ...)`. Its loops take those names."""
    extents = _extents(shape, name)
    return define(name, shape, _loop_names(function, len(extents), name), function)


def define(
    name: str, shape: Any, loops: Sequence[str], function: Callable[..., Any], renamable: bool = False
) -> Tensor:
    extents = _extents(shape, name)
    axes = tuple(Var(loop, extent) for loop, extent in zip(loops, extents, strict=True))
    body = strong(function(*map(Value, axes)))
    for node in find(body, Reduce):
        for clash in {axis.name for axis in node.axes} & set(loops):
            raise LabkitError(f"{name} has both a loop and a reduction axis called {clash!r}. Rename one.")
    for stray in sorted(body.vars - set(loops)):
        raise LabkitError(
            f"{name} uses the axis {stray!r} outside a reduction. Wrap it: lk.sum(..., {stray})."
        )
    bound = {*axes, *(axis for node in find(body, Reduce) for axis in node.axes)}
    for twin in {node for node in walk(body) if isinstance(node, Var)} - bound:
        raise LabkitError(f"{name} uses two different axes called {twin.name!r}. Rename one.")
    if ZERO not in extents:
        for read, facts in proofs.guarded(alg.canonical(body), lambda node: isinstance(node, Read)):
            assert isinstance(read, Read)
            for position, (at, extent) in enumerate(zip(read.args, read.tensor._extents, strict=True)):
                check_access(at, extent, facts, f"{name} reads axis {position} of {read.tensor.name}")
    return Tensor(name, extents, body.dtype, axes, body, renamable)


def _reduce(op: str, body: Expr, axes: tuple[Axes, ...]) -> Value:
    given = [a for group in axes for a in (group if isinstance(group, Sequence) else [group])]
    loops = tuple(node for a in given if isinstance(node := node_of(a), Var))
    if not loops or len({loop.name for loop in loops}) != len(given):
        raise LabkitError(
            "a reduction needs one or more distinct axes made by lk.axis, as in lk.sum(A[i, k], k). "
            "For the larger or smaller of two values, use lk.maximum or lk.minimum."
        )
    if is_complex(body.dtype):
        raise LabkitError("complex elements can be moved but not reduced. Use two real tensors.")
    if op != "add" and any(loop.extent is ZERO for loop in loops):
        raise LabkitError(f"the {op} of no elements has no value. Give the axis an extent of 1 or more.")
    return Value(Reduce(op, body, loops))


@checked_as("sum")
def reduce_sum(value: Any, *axes: Axes) -> Value:
    """The sum over the axes. As in numpy, small integers add as 64 bits, and float16 as float32."""
    term = Value(strong(value))
    result = str(np.zeros(0, term.dtype).sum().dtype)
    total = _reduce("add", convert(term, "float32" if result == "float16" else result), axes)
    return total.astype(result)


@checked_as("max")
def reduce_max(value: Any, *axes: Axes) -> Value:
    """The largest value over the axes."""
    return _reduce("maximum", strong(value), axes)


@checked_as("min")
def reduce_min(value: Any, *axes: Axes) -> Value:
    """The smallest value over the axes."""
    return _reduce("minimum", strong(value), axes)
