"""Statements, kernels and modules, and how to traverse them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from labkit.ir import algebra as alg
from labkit.ir.expr import FALSE, TRUE, Buffer, Expr, Load, Name, Param, Var, find
from labkit.ir.texture import Packing

Axis = Literal["group.x", "group.y", "group.z", "local.x", "local.y", "local.z"]
GROUP_AXES: tuple[Axis, ...] = get_args(Axis)[:3]
LOCAL_AXES: tuple[Axis, ...] = get_args(Axis)[3:]
Mode = Literal["serial", "unroll", "vector", "tensor_core"]  # how one work-item runs a loop's passes
Hint = tuple[str, Expr]  # a good name for an index
Route = Literal["auto", "direct", "buffer"]  # by which scalars reach a kernel


@dataclass(frozen=True)
class For:
    """`stop` ends the loop before its extent."""

    var: Var
    body: Block
    mode: Mode = "serial"
    steps: tuple[int, ...] = ()
    stop: Expr | None = None
    copies: int = 1  # of the body of a serial loop, as a hint to the driver's compiler


@dataclass(frozen=True)
class If:
    test: Expr
    body: Block
    otherwise: Block = ()


@dataclass(frozen=True)
class Section:
    """Statements with one purpose. `fills` names the cache that they fill."""

    comment: str
    body: Block
    steps: tuple[int, ...] = ()
    fills: str = ""


@dataclass(frozen=True)
class Store:
    """An `asynchronous` store need not land before the next `wait_copies`."""

    to: Load
    value: Expr
    asynchronous: bool = False


@dataclass(frozen=True)
class Let:
    name: Name
    value: Expr


@dataclass(frozen=True)
class Declare:
    buffer: Buffer
    steps: tuple[int, ...] = ()


@dataclass(frozen=True)
class Barrier:
    """`kind` is full, or one half of a split barrier: arrive or wait."""

    kind: str = "full"
    steps: tuple[int, ...] = ()


@dataclass(frozen=True)
class Intrinsic:
    """A call for its effect. Each `Load` among `places` is passed by address."""

    name: str
    places: tuple[Load, ...] = ()
    values: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class Loop:
    """Repeats until a `Jump` leaves it."""

    body: Block


@dataclass(frozen=True)
class Jump:
    """`kind` is break, continue or return; or "" to evaluate `value` and go on."""

    kind: str
    value: Expr | None = None


Stmt = For | If | Section | Store | Let | Declare | Barrier | Intrinsic | Loop | Jump
Block = tuple[Stmt, ...]


@dataclass(frozen=True)
class GridLoop:
    """A loop that the hardware runs."""

    var: Var
    axis: Axis
    steps: tuple[int, ...] = ()


@dataclass(frozen=True)
class Kernel:
    """`body` is what one work-item does."""

    name: str
    grid: tuple[GridLoop, ...]
    body: Block
    hints: tuple[Hint, ...] = ()
    comment: str = ""
    stage: str = ""

    def extents(self, axes: Iterable[Axis]) -> tuple[Expr, ...]:
        found = {bound.axis: bound.var.extent for bound in self.grid}
        return tuple(found.get(axis, alg.index(1)) for axis in axes)

    @property
    def group_shape(self) -> tuple[int, ...]:
        return tuple(int(extent.hi) for extent in self.extents(LOCAL_AXES))

    @property
    def items(self) -> int:
        x, y, z = self.group_shape
        return x * y * z


@dataclass(frozen=True)
class Function:
    """`takes_object` marks a function that reads the fields of a function object."""

    name: str
    params: tuple[Name | Var, ...]
    returns: str | None
    body: Block
    comment: str = ""
    takes_object: bool = False


@dataclass(frozen=True)
class Record:
    """The shape of a function object: each field is a record, or the name of an argument."""

    name: str
    fields: tuple[tuple[str, Record | Buffer | Param], ...]


@dataclass(frozen=True)
class Argument:
    """An array as its caller sees it. `role` is input, output, inout or temporary."""

    buffer: Buffer
    role: str
    dtype: str
    packing: Packing | None = None


@dataclass(frozen=True)
class Requirement:
    """A test of the scalars, made before a launch. Failing one with no `error` calls for 64-bit indices."""

    test: Expr
    error: str | None


@dataclass(frozen=True)
class Module:
    """Kernels that run in order, and all that they share."""

    arrays: tuple[Argument, ...]
    params: tuple[Param, ...]
    kernels: tuple[Kernel, ...]
    functions: tuple[Function, ...] = ()
    record: Record | None = None
    constants: Mapping[str, bytes] = field(default_factory=dict)  # params whose bits are fixed
    param_types: Mapping[str, str] = field(default_factory=dict)  # the caller's type, where it differs
    requirements: tuple[Requirement, ...] = ()
    swizzled: frozenset[str] = frozenset()
    pipelined: frozenset[str] = frozenset()  # caches whose barriers are already in place
    aligned: frozenset[Load] = frozenset()
    notes: tuple[str, ...] = ()
    route: Route = "auto"
    registers: int | None = None
    wide: bool = False  # 64-bit indices

    def map_bodies(self, change: Callable[[Block], Block]) -> Module:
        return replace(
            self,
            kernels=tuple(replace(kernel, body=change(kernel.body)) for kernel in self.kernels),
            functions=tuple(replace(function, body=change(function.body)) for function in self.functions),
        )

    def map_kernels(self, change: Callable[[Kernel], Kernel]) -> Module:
        return replace(self, kernels=tuple(map(change, self.kernels)))

    @property
    def everything(self) -> Block:
        parts: list[Kernel | Function] = [*self.functions, *self.kernels]
        return tuple(stmt for part in parts for stmt in part.body)


def when(test: Expr, body: Block, otherwise: Block = ()) -> Block:
    """An `If`, unless the outcome is known."""
    if test is TRUE or test is FALSE:
        return body if test is TRUE else otherwise
    return (If(test, body, otherwise),) if body or otherwise else ()


def statements(block: Block) -> Iterator[Stmt]:
    """Every statement, outermost first."""
    stack = list(reversed(block))
    while stack:
        stmt = stack.pop()
        yield stmt
        if isinstance(stmt, If):
            stack += reversed(stmt.otherwise)
        if isinstance(stmt, For | If | Section | Loop):
            stack += reversed(stmt.body)


def own_exprs(stmt: Stmt) -> tuple[Expr, ...]:
    match stmt:
        case Store():
            return stmt.to, stmt.value
        case For():
            return (stmt.stop or stmt.var.extent,)
        case If():
            return (stmt.test,)
        case Let() | Jump() if stmt.value is not None:
            return (stmt.value,)
        case Intrinsic():
            return *stmt.places, *stmt.values
    return ()


def exprs(block: Block) -> Iterator[Expr]:
    return (e for stmt in statements(block) for e in own_exprs(stmt))


def accesses(block: Block) -> Iterator[Load]:
    """Every place that is read or written."""
    return (place for e in exprs(block) for place in find(e, Load))


def reads(block: Block) -> set[Buffer]:
    found = ((*s.to.args, s.value) if isinstance(s, Store) else own_exprs(s) for s in statements(block))
    return {at.buffer for own in found for e in own for at in find(e, Load)}


def writes(block: Block) -> set[Buffer]:
    return {stmt.to.buffer for stmt in statements(block) if isinstance(stmt, Store)}


def synchronizes(block: Block) -> bool:
    return any(isinstance(stmt, Barrier) for stmt in statements(block))


def map_children(stmt: Stmt, change: Callable[[Block], Block]) -> Stmt:
    match stmt:
        case For():
            return For(stmt.var, change(stmt.body), stmt.mode, stmt.steps, stmt.stop, stmt.copies)
        case If():
            return If(stmt.test, change(stmt.body), change(stmt.otherwise))
        case Section():
            return Section(stmt.comment, change(stmt.body), stmt.steps, stmt.fills)
        case Loop():
            return Loop(change(stmt.body))
    return stmt


def transform(block: Block, change: Callable[[Stmt], Block]) -> Block:
    """Replaces each statement with any number, innermost first."""

    def visit(inner: Block) -> Block:
        return tuple([new for stmt in inner for new in change(map_children(stmt, visit))])

    return visit(block)


def _place(e: Expr) -> Load:
    assert isinstance(e, Load)
    return e


def map_own_exprs(stmt: Stmt, change: Callable[[Expr], Expr]) -> Block:
    match stmt:
        case Store():
            return (Store(_place(change(stmt.to)), change(stmt.value), stmt.asynchronous),)
        case For():
            stop = change(stmt.stop or stmt.var.extent)
            return (stmt if stop is (stmt.stop or stmt.var.extent) else replace(stmt, stop=stop),)
        case If():
            return when(change(stmt.test), stmt.body, stmt.otherwise)
        case Let() | Jump() if stmt.value is not None:
            return (replace(stmt, value=change(stmt.value)),)
        case Intrinsic():
            places = tuple(_place(change(place)) for place in stmt.places)
            return (Intrinsic(stmt.name, places, tuple(map(change, stmt.values))),)
    return (stmt,)


def map_exprs(block: Block, change: Callable[[Expr], Expr]) -> Block:
    return transform(block, lambda stmt: map_own_exprs(stmt, change))


def map_accesses(block: Block, change: Callable[[Load], Expr]) -> Block:
    def visit(node: Expr) -> Expr:
        return change(node) if isinstance(node, Load) else node

    return map_exprs(block, lambda e: alg.rewrite(e, visit, lambda node: node.reads))


def map_buffers(block: Block, new: Mapping[Buffer, Buffer], change: Callable[[Load], Expr]) -> Block:
    """Redeclares the buffers in `new`, and passes each access to one of them through `change`."""

    def redeclare(stmt: Stmt) -> Block:
        if isinstance(stmt, Declare) and stmt.buffer in new:
            return (Declare(new[stmt.buffer], stmt.steps),)
        return (stmt,)

    return transform(map_accesses(block, lambda at: change(at) if at.buffer in new else at), redeclare)


def assign(block: Block, values: Mapping[str, Expr]) -> Block:
    """Gives loop variables other values throughout."""
    return map_exprs(block, lambda e: alg.substitute(e, values))
