"""Expression nodes.

Nodes are interned, so equal expressions are one object: comparing is `is`, and caches are cheap.
Each node knows its loop variables and, if it is an index, its range. Nothing here recurses, so
depth is no limit.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal, TypeVar

import numpy as np

from labkit.ir.dtypes import INDEX, itemsize, numpy_type

T = TypeVar("T")
Scope = Literal["global", "local", "private", "texture"]
# How a vector travels to and from an array of scalars. A vector and words must start on their own size.
MovedAs = Literal["elements", "vector", "words", "unaligned vector"]
INF = math.inf
_INHERITED = ("reduces", "spans", "checks", "calls")
_NONE: frozenset[str] = frozenset()


class _Entry(weakref.ref[Any]):
    __slots__ = ("key",)
    key: tuple[Any, ...]


# As a WeakValueDictionary, whose methods would cost more than the rest of making a node.
_NODES: dict[tuple[Any, ...], _Entry] = {}
_CHANGING = threading.RLock()


def _forget(entry: _Entry) -> None:
    with _CHANGING:
        if _NODES.get(entry.key) is entry:
            del _NODES[entry.key]


class _Interned(type):
    __match_args__: tuple[str, ...]

    def __call__(cls, *fields: Any) -> Any:
        if missing := len(cls.__match_args__) - len(fields):
            fields += cls.__init__.__defaults__[-missing:]  # type: ignore[misc]
        # Floats are keyed by their bits, which tells -0.0 from 0.0 and one NaN from another.
        first = fields[0]
        key = (cls, first.tobytes(), fields[1:]) if isinstance(first, np.generic) else (cls, fields)
        if (entry := _NODES.get(key)) and (node := entry()):
            return node
        made: Any = object.__new__(cls)  # type: ignore[arg-type]
        made.__dict__.update(zip(cls.__match_args__, fields, strict=True))
        made.__post_init__()
        new = _Entry(made, _forget)
        new.key = key
        with _CHANGING:
            if node := _NODES.setdefault(key, new)():
                return node
            _NODES[key] = new
        return made


class _Node(metaclass=_Interned):
    def __post_init__(self) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, or a node that another process has sent, is interned too."""
        return type(self), tuple(getattr(self, name) for name in self.__match_args__)  # type: ignore[attr-defined]


class Expr(_Node):
    dtype: str
    lanes: int = 1
    args: tuple[Expr, ...]
    vars: frozenset[str] = _NONE  # free loop variables
    reads: bool = False  # whether it depends on memory
    reduces: bool = False  # whether it holds a reduction
    spans: bool = (
        False  # whether it holds a scan or a scatter, whose elements cannot be worked out one by one
    )
    checks: bool = False  # whether it holds a `checked` index or run
    calls: bool = False  # whether it holds a call
    chooses: bool = False  # whether it holds a `where`
    depth: int = 0
    lo: float = -INF
    hi: float = INF
    # What `walk` and `loads` found. They leave out the node itself, which would make a cycle.
    _below: tuple[Expr, ...] | None = None
    _loads_below: tuple[Load, ...] | None = None

    def _derive(self, **known: Any) -> None:
        names, reads, depth = _NONE, False, -1
        own = self.__dict__
        for arg in known["args"] if "args" in known else self.args:
            if arg.vars:
                names = names | arg.vars if names else arg.vars
            if arg.depth > depth:
                depth = arg.depth
            if arg.chooses:
                own["chooses"] = True
            if arg.reads:
                reads = True
                if arg.reduces or arg.checks or arg.calls or arg.spans:
                    own.update((fact, True) for fact in _INHERITED if getattr(arg, fact))
        own["vars"], own["reads"], own["depth"] = names, reads, depth + 1
        own.update(known)

    @property
    def may_fail(self) -> bool:
        """Whether evaluating it may set the error flag."""
        return self.checks or self.calls

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        """The same node over other operands, with no simplification."""
        return self


@dataclass(frozen=True, eq=False)
class Const(Expr):
    """An int if the type is INDEX, else a numpy scalar."""

    value: Any
    dtype: str = field()

    def __post_init__(self) -> None:
        bounds = {"lo": self.value, "hi": self.value} if self.dtype == INDEX else {}
        self._derive(args=(), **bounds)


@dataclass(frozen=True, eq=False)
class Var(Expr):
    """A loop variable, which runs from 0 to `extent` - 1."""

    name: str
    extent: Expr

    def __post_init__(self) -> None:
        self._derive(args=(), dtype=INDEX, vars=frozenset([self.name]), lo=0, hi=max(self.extent.hi - 1, 0))


@dataclass(frozen=True, eq=False)
class Name(Expr):
    """A value that a `Let` or a function's parameter has named."""

    name: str
    dtype: str = field()
    lanes: int = 1

    def __post_init__(self) -> None:
        self._derive(args=(), reads=True)


@dataclass(frozen=True, eq=False)
class Param(Expr):
    """A run-time argument: a size if the type is INDEX, else a scalar."""

    name: str
    dtype: str = field()

    def __post_init__(self) -> None:
        self._derive(args=(), lo=0 if self.dtype == INDEX else -INF)


@dataclass(frozen=True, eq=False)
class Sum(Expr):
    """A linear index: the sum of `args` times `factors`, plus `offset`."""

    args: tuple[Expr, ...] = field()
    factors: tuple[int, ...]
    offset: int

    def __post_init__(self) -> None:
        lo: float = self.offset
        hi: float = self.offset
        for term, factor in zip(self.args, self.factors, strict=True):
            lo += factor * (term.lo if factor > 0 else term.hi)
            hi += factor * (term.hi if factor > 0 else term.lo)
        self._derive(dtype=INDEX, lo=lo, hi=hi)

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Sum(args, self.factors, self.offset)


@dataclass(frozen=True, eq=False)
class Op(Expr):
    """One of `operations.ALL`."""

    op: str
    args: tuple[Expr, ...] = field()
    dtype: str = field()
    lanes: int = 1

    def __post_init__(self) -> None:
        lo, hi = _range(self.op, self.args) if self.dtype == INDEX else (-INF, INF)
        self._derive(lo=lo, hi=hi)
        if self.op == "where":
            self.__dict__["chooses"] = True
        elif self.op in ("checked", "checked_run"):
            # It may set the error flag, so it must stay under its guards, as a read does.
            self.__dict__.update(reads=True, checks=True)

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Op(self.op, args, self.dtype, self.lanes)


@dataclass(frozen=True, eq=False)
class Call(Expr):
    function: str
    args: tuple[Expr, ...] = field()
    dtype: str = field()

    def __post_init__(self) -> None:
        self._derive(reads=True, calls=True)

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Call(self.function, args, self.dtype)


@dataclass(frozen=True, eq=False)
class Buffer(_Node):
    """Storage. Each element has `lanes` lanes."""

    name: str
    shape: tuple[Expr, ...]
    dtype: str
    scope: Scope
    lanes: int = 1
    swizzled: bool = False  # whether the 16-byte pieces of each row are shuffled

    def but(self, **changes: Any) -> Buffer:
        return Buffer(*{**self.__dict__, **changes}.values())

    @property
    def is_variable(self) -> bool:
        return self.scope == "private" and not self.shape

    @property
    def nbytes(self) -> float:
        """Infinite if a size is known only at run time."""
        extents = [extent.hi for extent in self.shape]
        return 0 if 0 in extents else math.prod(extents) * self.lanes * itemsize(self.dtype)


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """`lanes` elements that are adjacent along the last axis."""

    buffer: Buffer
    args: tuple[Expr, ...] = field()
    lanes: int = 1
    moved_as: MovedAs = "elements"

    def __post_init__(self) -> None:
        self._derive(dtype=self.buffer.dtype, reads=True)

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Load(self.buffer, args, self.lanes, self.moved_as)


@dataclass(frozen=True, eq=False)
class Reducer(_Node):
    """An associative way to combine two values or tuples, in terms of `reducers.operands`. `init` changes nothing."""

    name: str
    init: Expr
    combined: Expr
    commutes: bool

    @property
    def label(self) -> str:
        return {"add": "sum", "maximum": "max", "minimum": "min"}.get(self.name, self.name)


@dataclass(frozen=True, eq=False)
class Reduce(Expr):
    """`body`, combined over every value of `axes`, in order.

    If it is `ragged`, the body is a `where` that ends an axis early, often by far.
    """

    reducer: Reducer
    body: Expr
    axes: tuple[Var, ...]
    ragged: bool = False

    def __post_init__(self) -> None:
        free = self.body.vars - {axis.name for axis in self.axes}
        self._derive(args=(self.body,), dtype=self.body.dtype, vars=free, reads=True, reduces=True)

    @property
    def op(self) -> str:
        return self.reducer.name

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Reduce(self.reducer, args[0], self.axes, self.ragged)


def _range(op: str, args: tuple[Expr, ...]) -> tuple[float, float]:
    if len(args) < 2:
        return -INF, INF
    a, b = args[-2:]
    match op:
        case "multiply":
            corners = [x * y if x and y else 0 for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
            return min(corners), max(corners)
        case "floor_divide" if b.lo == b.hi and b.lo > 0:
            return (a.lo // b.lo if a.lo > -INF else -INF), (a.hi // b.lo if a.hi < INF else INF)
        case "floor_divide" if a.lo >= 0 and b.lo >= 0:
            return 0, a.hi
        case "remainder" | "checked" if b.lo >= 0:
            return 0, max(b.hi - 1, 0)
        case "checked_run":
            return 0, max(b.hi, 0)
        case "minimum":
            return min(a.lo, b.lo), min(a.hi, b.hi)
        case "maximum":
            return max(a.lo, b.lo), max(a.hi, b.hi)
        case "where":
            return min(a.lo, b.lo), max(a.hi, b.hi)
        case "right_shift" if min(a.lo, b.lo) >= 0:
            return 0, a.hi
        case "left_shift" if min(a.lo, b.lo) >= 0 and max(a.hi, b.hi) < INF:
            return a.lo, int(a.hi) << int(b.hi)
        case "bitwise_and" if min(a.lo, b.lo) >= 0:
            return 0, min(a.hi, b.hi)
        case "bitwise_xor" if min(a.lo, b.lo) >= 0 and max(a.hi, b.hi) < INF:
            return 0, (1 << int(max(a.hi, b.hi)).bit_length()) - 1
    return -INF, INF


def const(value: Any, dtype: str = INDEX) -> Const:
    return Const(int(value) if dtype == INDEX else numpy_type(dtype).type(value), dtype)


def load(buffer: Buffer, *indices: Expr) -> Load:
    return Load(buffer, indices)


ZERO, ONE = const(0), const(1)
TRUE, FALSE = const(True, "bool"), const(False, "bool")


def identity(op: str, dtype: str) -> Const:
    """The value that a sum, a maximum or a minimum starts from."""
    if op == "add":
        return const(0, dtype)
    kind = numpy_type(dtype)
    if kind.kind in "iu":
        return const(np.iinfo(kind).min if op == "maximum" else np.iinfo(kind).max, dtype)
    return const(op == "minimum" if kind.kind == "b" else -INF if op == "maximum" else INF, dtype)


def walk(root: Expr, enter: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Each distinct node, operands first. A node that fails `enter` is left out with all below it."""
    if enter is None and root._below is not None:
        return [*root._below, root]
    order: list[Expr] = []
    if enter and not enter(root):
        return order
    seen = {root}
    stack = [(root, iter(root.args))]
    while stack:
        node, rest = stack[-1]
        for arg in rest:
            if arg not in seen and (enter is None or enter(arg)):
                seen.add(arg)
                if arg.args:
                    stack.append((arg, iter(arg.args)))
                    break
                order.append(arg)
        else:
            order.append(node)
            stack.pop()
    if enter is None:
        root.__dict__["_below"] = tuple(order[:-1])
    return order


_MAY_HOLD: dict[type, Callable[[Expr], bool]] = {
    Load: attrgetter("reads"),
    Call: attrgetter("calls"),
    Reduce: attrgetter("reduces"),
}


def find(root: Expr, kind: type[T]) -> Iterator[T]:
    return iter([node for node in walk(root, _MAY_HOLD.get(kind)) if isinstance(node, kind)])


def loads(root: Expr) -> tuple[Load, ...]:
    """As `find`, and remembered, since every pass asks."""
    below = root._loads_below
    if below is None:
        nodes = walk(root, _MAY_HOLD[Load])[:-1]
        below = root.__dict__["_loads_below"] = tuple([node for node in nodes if isinstance(node, Load)])
    return (*below, root) if isinstance(root, Load) else below


def is_op(node: Expr, *ops: str) -> bool:
    return isinstance(node, Op) and node.op in ops
