"""Translates the body of a function object, and the helpers that it calls, from Python to the loop IR."""

from __future__ import annotations

import ast
import inspect
import itertools
import linecache
import types
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from labkit.errors import LabkitError
from labkit.frontend import capture
from labkit.frontend.algorithm import fresh
from labkit.frontend.capture import Captures, Path
from labkit.frontend.python_calls import call_known
from labkit.frontend.values import Value, common_type, convert, is_weak, node_of, operate, value_of, where
from labkit.ir import algebra as alg
from labkit.ir import proofs
from labkit.ir import stmt as st
from labkit.ir.dtypes import INDEX
from labkit.ir.expr import Buffer, Call, Const, Expr, Load, Name, Op, Param, Var, const, load
from labkit.ir.printer import show

_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide", ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder", ast.Pow: "power", ast.LShift: "left_shift", ast.RShift: "right_shift",
    ast.BitAnd: "bitwise_and", ast.BitOr: "bitwise_or", ast.BitXor: "bitwise_xor", ast.USub: "negative",
    ast.Invert: "invert", ast.Lt: "less", ast.LtE: "less_equal", ast.Gt: "greater", ast.GtE: "greater_equal",
    ast.Eq: "equal", ast.NotEq: "not_equal",
}  # fmt: skip
Kind = tuple[str, bool]  # a dtype, and whether it is weak


class Refusal(LabkitError):
    """An error that already names its line."""


@dataclass(frozen=True)
class Held:
    """A captured object, tuple, function or module."""

    path: Path


@dataclass(frozen=True)
class View:
    """A captured array, with its leading indices if some are given."""

    buffer: Buffer
    indices: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class Made:
    """A translated function. One that returns a tuple is made once for each member."""

    name: str
    returns: Kind | None
    writes: bool
    members: int = 0


@dataclass
class Unit:
    """What the functions of one kernel share."""

    captures: Captures
    ranges: tuple[Var, ...]
    functions: dict[str, st.Function] = field(default_factory=dict)
    made: dict[tuple[Any, ...], Made | None] = field(default_factory=dict)  # None while in progress
    requirements: dict[Expr, str] = field(default_factory=dict)


class _Function:
    """One pass over a function. Passes repeat until the types of its locals settle."""

    def __init__(self, unit: Unit, path: Path, kinds: dict[str, Kind], always: bool, member: int) -> None:
        self.unit, self.captures, self.path, self.kinds, self.member = (
            unit,
            unit.captures,
            path,
            kinds,
            member,
        )
        self.code = self.captures.values[path].__code__
        self.tree = capture.syntax_of(self.code, self.code.co_filename)
        self.names: dict[str, Any] = {}
        self.out: list[st.Stmt] = []
        self.facts: list[Expr] = []
        self.always = always  # whether every pass of the enclosing loops gets here
        self.loops: list[Var] = []
        self.writes = False
        self.members = 0
        self.serial = itertools.count()
        self.requirements: dict[Expr, str] = {}
        self.uses = [node for node in ast.walk(self.tree) if isinstance(node, ast.Name)]
        self.stores = Counter(node.id for node in self.uses if isinstance(node.ctx, ast.Store))
        self.siblings: Sequence[ast.stmt] = ()
        self.statement: ast.AST = self.tree

    def where(self, node: Any) -> str:
        line = linecache.getline(self.code.co_filename, node.lineno).strip()
        return f"{self.code.co_qualname.rpartition('<locals>.')[2]}, line {node.lineno}: `{line}`"

    @contextmanager
    def branch(self, test: Expr | None = None, always: bool = False) -> Iterator[list[st.Stmt]]:
        saved = self.out, self.facts, self.always
        known = [part for part in alg.conjuncts(test) if not part.reads] if test else []
        self.out, self.facts, self.always = [], [*self.facts, *known], self.always and always
        yield self.out
        self.out, self.facts, self.always = saved

    # Values

    def held(self, path: Path) -> Any:
        x = self.captures.values[path]
        if not capture.is_array(x) and not isinstance(x, capture.NUMBERS):
            return Held(path)
        if path and isinstance(self.captures.values[path[:-1]], types.ModuleType):
            return self.literal(x)
        part = self.captures.part(path)
        if "complex" in part.dtype:
            raise LabkitError("complex numbers have no arithmetic here. Use two real arrays")
        return View(part) if isinstance(part, Buffer) else Value(part, type(x) in (int, float))

    def literal(self, x: Any) -> Value:
        return Value(const(x, self.captures.python_float), weak=True) if type(x) is float else value_of(x)

    def number(self, node: ast.expr) -> Value:
        x = self.expr(node)
        if not isinstance(x, Value) or node_of(x).dtype == "void":
            raise LabkitError(f"`{ast.unparse(node)}` is not a number. Work on one element at a time")
        return x

    def lowered(self, x: Value, dtype: str | None = None) -> Expr:
        return alg.canonical(convert(x, dtype) if dtype else node_of(x))

    def test(self, node: ast.expr) -> Expr:
        return self.lowered(self.number(node), "bool")

    def members_of(self, x: Any) -> tuple[Any, ...]:
        if isinstance(x, tuple):
            return x
        if isinstance(x, Held) and isinstance(items := self.captures.values[x.path], tuple | list):
            return tuple(self.held(self.captures.follow(x.path, "item", n)) for n in range(len(items)))
        raise LabkitError("only a tuple can be unpacked or iterated. Loop over range(len(...)) instead")

    def index(self, given: Any, buffer: Buffer, axis: int, node: ast.expr) -> Expr:
        if not isinstance(given, Value) or given.dtype.kind not in "iu" or axis >= len(buffer.shape):
            raise LabkitError(
                f"{buffer.name} takes {len(buffer.shape)} integer indices; slices are not supported"
            )
        at, extent = self.lowered(given), buffer.shape[axis]
        if at.dtype == INDEX and not at.reads:
            if proofs.within(at, extent, self.facts):
                return at
            last = alg.mul(proofs.lowest(alg.mul(at, -1)), -1)
            exact = all(isinstance(term, Var | Param) for term in alg.terms_of(at)[0])
            loops = [*self.loops, *self.unit.ranges]
            if self.always and exact and proofs.never_negative(at) and not last.vars and not last.reads:
                # Every run reaches the last index, so it is tested once, before launch.
                fits = reduce(alg.either, (alg.less(var.extent, 1) for var in loops), alg.less(last, extent))
                self.requirements[fits] = (
                    f"{self.where(node)} would pass the end of {buffer.name}: `{show(at)}` reaches "
                    f"{show(last)}, "
                    f"beyond {show(extent)}. Shorten the range, or test the index with `if`."
                )
                return at
        return Op("checked", (at, extent), INDEX, 1)

    def subscript(self, node: ast.Subscript) -> Any:
        base, key = self.expr(node.value), self.expr(node.slice)
        if isinstance(base, View):
            indices = list(base.indices)
            for given in key if isinstance(key, tuple) else (key,):
                indices.append(self.index(given, base.buffer, len(indices), node))
            whole = len(indices) == len(base.buffer.shape)
            return Value(load(base.buffer, *indices)) if whole else View(base.buffer, tuple(indices))
        members = self.members_of(base)
        number = alg.fixed(self.lowered(key)) if isinstance(key, Value) else None
        if number is None or not -len(members) <= number < len(members):
            raise LabkitError(
                f"this tuple takes a constant index below {len(members)}. For a computed one, use an array"
            )
        return members[number]

    def attribute(self, node: ast.Attribute) -> Any:
        base = self.expr(node.value)
        if isinstance(base, View) and node.attr in ("shape", "size", "ndim"):
            shape = base.buffer.shape[len(base.indices) :]
            return {
                "shape": tuple(map(Value, shape)),
                "size": Value(alg.product(shape)),
                "ndim": value_of(len(shape)),
            }[node.attr]
        if not isinstance(base, Held) or not hasattr(self.captures.values[base.path], node.attr):
            raise LabkitError(f"`{ast.unparse(node.value)}` has no field {node.attr} that a kernel can read")
        return self.held(self.captures.follow(base.path, "attr", node.attr))

    def name(self, name: str) -> Any:
        if name in self.names:
            return self.names[name]
        if name in self.kinds:
            return Value(self.variable(name), self.kinds[name][1])
        try:
            if name not in self.stores:
                return self.held(self.captures.follow(self.path, "free", name))
        except (AttributeError, ValueError):
            pass
        raise LabkitError(f"{name} has no value here")

    def binary(self, op: ast.AST, a: Value, b: Value) -> Value:
        if type(op) not in _OPERATORS:
            raise LabkitError(f"the operator {type(op).__name__} cannot be compiled")
        if isinstance(op, ast.Div) and is_weak(a) and is_weak(b) and a.dtype.kind == b.dtype.kind == "i":
            a = Value(convert(a, self.captures.python_float), weak=True)
        return operate(_OPERATORS[type(op)], a, b)

    def logical(self, either: bool, parts: Sequence[ast.expr]) -> Value:
        first = self.number(parts[0])
        if len(parts) == 1:
            return first
        test = self.lowered(first, "bool")
        with self.branch(alg.negate(test) if either else test):
            rest = self.logical(either, parts[1:])
        if first.dtype == rest.dtype == bool:
            return first | rest if either else first & rest
        return where(first, first, rest) if either else where(first, rest, first)

    def expr(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=bool() | int() | float() as value):
                return self.literal(value)
            case ast.Name():
                return self.name(node.id)
            case ast.Attribute():
                return self.attribute(node)
            case ast.Subscript():
                return self.subscript(node)
            case ast.Tuple():
                return tuple(map(self.expr, node.elts))
            case ast.BinOp():
                return self.binary(node.op, self.number(node.left), self.number(node.right))
            case ast.UnaryOp(op=ast.Not()):
                return Value(alg.negate(self.test(node.operand)))
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
                return self.literal(-value)
            case ast.UnaryOp():
                operand = self.number(node.operand)
                return (
                    operand if isinstance(node.op, ast.UAdd) else operate(_OPERATORS[type(node.op)], operand)
                )
            case ast.Compare(ops=[op], comparators=[right]):
                return self.binary(op, self.number(node.left), self.number(right))
            case ast.Compare():
                pairs = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
                return self.logical(False, [ast.Compare(a, [op], [b]) for a, op, b in pairs])
            case ast.BoolOp():
                return self.logical(isinstance(node.op, ast.Or), node.values)
            case ast.IfExp():
                test = self.test(node.test)
                with self.branch(test):
                    a = self.number(node.body)
                with self.branch(alg.negate(test)):
                    return where(Value(test), a, self.number(node.orelse))
            case ast.Call():
                return self.call(node)
        raise LabkitError(f"`{ast.unparse(node)}` ({type(node).__name__}) cannot be compiled")

    def call(self, node: ast.Call) -> Any:
        callee, args = self.expr(node.func), [self.expr(arg) for arg in node.args]
        function = self.captures.values[callee.path] if isinstance(callee, Held) else None
        if function is len and len(args) == 1:
            (x,) = args
            return (
                Value(x.buffer.shape[len(x.indices)])
                if isinstance(x, View)
                else value_of(len(self.members_of(x)))
            )
        if function is not None and (path := routine_at(self.captures, callee.path)) is not None:
            keywords = {str(keyword.arg): self.expr(keyword.value) for keyword in node.keywords}
            made, value = call_routine(
                self.unit, path, args, keywords, self.always and not self.loops, self.literal
            )
            self.writes |= made.writes
            if made.writes and getattr(self.statement, "value", None) is not node:
                raise LabkitError("a helper that writes an array must be called in a statement of its own")
            return value
        if function is None or node.keywords or not all(isinstance(arg, Value) for arg in args):
            raise LabkitError(
                f"`{ast.unparse(node.func)}` cannot be called like this in a kernel. Pass plain numbers"
            )
        return call_known(function, args, self.captures.python_int, self.captures.python_float)

    # Statements

    def variable(self, name: str) -> Load:
        return load(Buffer(f"{self.code.co_name}#{name}", (), self.kinds[name][0], "private", 1))

    def widen(self, name: str, x: Value) -> Expr:
        """`x` in the one type that holds everything assigned to `name`."""
        earlier = (
            [Value(Name(name, self.kinds[name][0], 1), self.kinds[name][1])] if name in self.kinds else []
        )
        dtype, weak = common_type(x, *earlier)
        self.kinds[name] = self.captures.python_int if dtype == INDEX else dtype, weak
        return self.lowered(x, self.kinds[name][0])

    def pinned(self, x: Any, name: str) -> Any:
        """`x` as it is now, whatever is stored later."""
        if isinstance(x, tuple):
            return tuple(self.pinned(member, f"{name}{n}") for n, member in enumerate(x))
        if isinstance(x, View):
            return View(x.buffer, tuple(node_of(self.pinned(Value(at), f"{name}_at")) for at in x.indices))
        if not isinstance(x, Value):
            return x
        value = self.lowered(x)
        if isinstance(value, Const | Name | Param) or (value.dtype == INDEX and not value.reads):
            return Value(value, is_weak(x))
        held = Name(f"{next(self.serial)}#{name}", value.dtype, 1)
        self.out.append(st.Let(held, value))
        return Value(held, is_weak(x))

    def is_constant(self, name: str, scope: Sequence[ast.AST]) -> bool:
        """Whether a name is set once, and used only inside `scope`."""
        inside = {id(node) for part in scope for node in ast.walk(part)}
        return self.stores[name] == 1 and all(id(use) in inside for use in self.uses if use.id == name)

    def bind(self, name: str, x: Any, constant: bool) -> None:
        if constant:
            self.names[name] = self.pinned(x, name)
        elif isinstance(x, Value):
            value = self.widen(name, x)
            self.out.append(st.Store(self.variable(name), value))
        else:
            raise LabkitError(f"{name} holds an array, tuple or object, so it may be assigned only once")

    def assign(self, target: ast.expr, x: Any) -> None:
        if isinstance(target, ast.Name):
            return self.bind(target.id, x, self.is_constant(target.id, self.siblings))
        if isinstance(target, ast.Tuple):
            members = self.members_of(x)
            if len(members) != len(target.elts):
                raise LabkitError(f"{len(members)} values cannot be unpacked into {len(target.elts)}")
            direct = all(
                isinstance(t, ast.Name) and self.is_constant(t.id, self.siblings) for t in target.elts
            )
            labels = [f"new_{t.id}" if isinstance(t, ast.Name) else "new" for t in target.elts]
            members = members if direct else tuple(map(self.pinned, members, labels))
            for part, member in zip(target.elts, members, strict=True):
                self.assign(part, member)
            return None
        place = self.expr(target) if isinstance(target, ast.Subscript) else None
        if (
            not isinstance(place, Value)
            or not isinstance(to := node_of(place), Load)
            or not isinstance(x, Value)
        ):
            raise LabkitError("only a local name or one element of an array can be assigned to")
        own = [var for var in self.unit.ranges if not any(var.name in at.vars for at in to.args)]
        if (
            self.always
            and own
            and self.path == routine_at(self.captures, ())
            and not any(at.reads for at in to.args)
        ):
            self.requirements[alg.less(own[0].extent, 2)] = (
                f"{self.where(target)} would race: every value of {own[0].name} writes the same element of "
                f"{to.buffer.name}. Give each its own element, or use lk.sum for a total."
            )
        self.writes = True
        return self.out.append(st.Store(to, self.lowered(x, to.dtype)))

    def count(self, node: ast.For) -> None:
        call = node.iter
        callee = self.expr(call.func) if isinstance(call, ast.Call) else None
        if (
            not isinstance(call, ast.Call)
            or not isinstance(callee, Held)
            or self.captures.values[callee.path] is not range
        ):
            raise LabkitError("a `for` loop must run over range(...)")
        limits = [self.number(arg) for arg in call.args]
        if (
            not isinstance(node.target, ast.Name)
            or not 1 <= len(limits) <= 3
            or any(x.dtype.kind not in "iu" for x in limits)
        ):
            raise LabkitError("range takes one to three integers, and gives one name")
        limits = [value_of(0), *limits, value_of(1)] if len(limits) == 1 else [*limits, value_of(1)]
        pairs = zip(limits, ("start", "stop", "step"), strict=False)
        start, stop, step = (alg.cast(node_of(self.pinned(x, label)), INDEX) for x, label in pairs)
        plain = start is alg.index(0) and step is alg.index(1)
        extent = (
            alg.mul(alg.floordiv(alg.sub(start, stop), step), -1)
            if step.lo < 1
            else alg.ceildiv(alg.sub(stop, start), step)
        )
        name, constant = node.target.id, self.is_constant(node.target.id, [node])
        taken = {var.name for var in (*self.loops, *self.unit.ranges)} | self.names.keys()
        var = Var(fresh(name if plain and constant else f"{name}_count", taken), extent)
        leaves = any(isinstance(inner, ast.Break | ast.Continue | ast.Return) for inner in ast.walk(node))
        self.loops.append(var)
        with self.branch(always=not leaves and not extent.vars and not extent.reads) as body:
            self.bind(name, Value(alg.add(start, alg.mul(var, step))), constant)
            self.block(node.body)
        self.loops.pop()
        self.out.append(st.For(var, tuple(body)))

    def give(self, x: Any) -> None:
        if isinstance(x, Value) and node_of(x).dtype == "void":
            self.out.append(st.Jump("", node_of(x)))
            x = None
        if isinstance(x, tuple) and all(isinstance(member, Value) for member in x):
            self.members, x = len(x), x[self.member]
        if x is not None and not isinstance(x, Value):
            raise LabkitError("a helper may return a number, a tuple of numbers, or nothing")
        self.out.append(st.Jump("return", None if x is None else self.widen("return", x)))

    def stmt(self, node: ast.stmt) -> None:
        if getattr(node, "orelse", None) and not isinstance(node, ast.If):
            raise LabkitError("`else` on a loop cannot be compiled")
        match node:
            case ast.Assign(targets=targets):
                value = self.expr(node.value)
                value = self.pinned(value, "value") if targets[1:] else value
                for target in targets:
                    self.assign(target, value)
            case ast.AnnAssign() if node.value:
                self.assign(node.target, self.expr(node.value))
            case ast.AugAssign():
                self.assign(
                    node.target, self.binary(node.op, self.number(node.target), self.number(node.value))
                )
            case ast.If():
                test = self.test(node.test)
                with self.branch(test) as body:
                    self.block(node.body)
                with self.branch(alg.negate(test)) as otherwise:
                    self.block(node.orelse)
                self.out += st.when(test, tuple(body), tuple(otherwise))
                if isinstance(node.body[-1], ast.Return | ast.Continue | ast.Break):
                    self.facts = [
                        *self.facts,
                        *(fact for fact in alg.conjuncts(alg.negate(test)) if not fact.reads),
                    ]
            case ast.For():
                self.count(node)
            case ast.While():
                with self.branch() as body:
                    test = self.test(node.test)
                    body += st.when(alg.negate(test), (st.Jump("break"),))
                    self.block(node.body)
                self.out.append(st.Loop(tuple(body)))
            case ast.Return():
                nothing = node.value is None or (
                    isinstance(node.value, ast.Constant) and node.value.value is None
                )
                self.give(None if nothing or node.value is None else self.expr(node.value))
            case ast.Break() | ast.Continue():
                self.out.append(st.Jump(type(node).__name__.lower()))
            case ast.Expr(value=ast.Call() as call):
                result = self.expr(call)
                self.out += (
                    [st.Jump("", node_of(result))]
                    if isinstance(result, Value) and isinstance(node_of(result), Call)
                    else []
                )
            case ast.Pass() | ast.Expr(value=ast.Constant()):
                pass
            case _:
                raise LabkitError(f"a `{type(node).__name__.lower()}` statement cannot be compiled")

    def block(self, body: Sequence[ast.stmt]) -> None:
        for n, node in enumerate(body):
            self.siblings, self.statement = body[n:], node
            try:
                self.stmt(node)
            except Refusal:
                raise
            except LabkitError as error:
                raise Refusal(f"{self.where(node)}: {str(error).rstrip('.')}.") from None
            if isinstance(node, ast.Return | ast.Break | ast.Continue):
                break
            self.always &= not any(isinstance(inner, ast.Return) for inner in ast.walk(node))

    def run(self, params: dict[str, Any]) -> st.Block:
        for name, x in params.items():
            self.stores[name] += 1
            self.bind(name, x, self.stores[name] == 1)
        tree = self.tree
        self.block(
            [ast.copy_location(ast.Return(tree.body), tree)] if isinstance(tree, ast.Lambda) else tree.body
        )
        variables = [self.variable(name) for name in self.kinds if name != "return"]
        first = {s.to.buffer: s for s in reversed(self.out) if isinstance(s, st.Store) and s.to in variables}
        body = list(self.out)
        for at in variables:  # declared where it is first set, if nothing before that touches it
            position = (
                next(n for n, s in enumerate(body) if at in st.accesses((s,)))
                if at in st.accesses(tuple(body))
                else 0
            )
            fresh_start = (
                [] if body and first.get(at.buffer) is body[position] else [st.Store(at, const(0, at.dtype))]
            )
            body[position:position] = [st.Declare(at.buffer), *fresh_start]
        if "return" in self.kinds and not (body and isinstance(body[-1], st.Jump)):
            body.append(st.Jump("return", const(0, self.kinds["return"][0])))
        return tuple(body)


def routine_at(captures: Captures, path: Path) -> Path | None:
    """The Python function that runs when the value at `path` is called."""
    x = captures.values[path]
    if capture.is_routine(x):
        return None if x.__module__ and x.__module__.partition(".")[0] in ("numpy", "labkit") else path
    is_object = not isinstance(x, type) and capture.is_routine(
        inspect.getattr_static(type(x), "__call__", None)
    )
    return captures.follow(path, "attr", "__call__") if is_object else None


def _translate(unit: Unit, path: Path, params: dict[str, Any], always: bool, member: int) -> Made:
    kinds: dict[str, Kind] = {}
    for _ in range(16):
        before = dict(kinds)
        function = _Function(unit, path, kinds, always, member)
        body = function.run(params)
        if kinds == before:
            break
    unit.requirements |= function.requirements
    parts = function.code.co_qualname.rpartition("<locals>.")[2].split(".")
    label = "_".join(part.strip("_<>") for part in parts) + (f"_{member}" if function.members else "")
    name, returns = unit.captures.unique(label), kinds.get("return")
    passed = tuple(
        node for node in map(node_of, _numbers(list(params.values()))) if isinstance(node, Name | Var)
    )
    unit.functions[name] = st.Function(name, passed, returns[0] if returns else None, body, takes_object=True)
    return Made(name, returns, function.writes, function.members)


def _numbers(values: Sequence[Any]) -> Iterator[Value]:
    for x in values:
        if isinstance(x, View):
            yield from map(Value, x.indices)
        else:
            yield from _numbers(x) if isinstance(x, tuple) else [x] * isinstance(x, Value)


def _parameter(name: str, x: Any) -> Any:
    """What an argument looks like from inside. Arrays and objects are fixed when the helper is translated."""
    if isinstance(x, tuple):
        return tuple(_parameter(f"{name}{n}", member) for n, member in enumerate(x))
    if isinstance(x, View):
        return View(x.buffer, tuple(Name(f"{name}_at{n}", INDEX, 1) for n in range(len(x.indices))))
    if not isinstance(x, Value):
        return x
    node = node_of(x)
    if isinstance(node, Var) and not node.extent.vars and not node.extent.reads:
        return Value(Var(name, node.extent))  # its range comes along, and with it the proofs about it
    return Value(Name(name, node.dtype, 1), is_weak(x))


def _signature(x: Any) -> object:
    return (
        tuple(map(_signature, x))
        if isinstance(x, tuple)
        else (node_of(x), is_weak(x))
        if isinstance(x, Value)
        else x
    )


def call_routine(
    unit: Unit,
    path: Path,
    args: Sequence[Any],
    keywords: dict[str, Any],
    always: bool,
    literal: Callable[[Any], Value],
) -> tuple[Made, Any]:
    """Translates a function for these kinds of argument, if that is new. Gives it, and the call's value."""
    routine = unit.captures.values[path]
    if isinstance(routine, types.MethodType):
        by_name = bool(path) and path[-1][0] == "attr" and unit.captures.values[path[:-1]] is routine.__self__
        args = [Held(path[:-1] if by_name else unit.captures.follow(path, "attr", "__self__")), *args]
    function = getattr(routine, "__func__", routine)
    try:
        signature = inspect.signature(function, follow_wrapped=False)
        given = signature.bind(*args, **keywords).arguments
    except TypeError as error:
        raise LabkitError(f"{function.__qualname__} cannot take these arguments: {error}") from None
    given = {
        name: given[name] if name in given else literal(p.default) for name, p in signature.parameters.items()
    }
    params = {name: _parameter(name, x) for name, x in given.items()}
    values = tuple(alg.canonical(node_of(x)) for x in _numbers(list(given.values())))

    def member(number: int) -> tuple[Made, Value]:
        key = (path, _signature(tuple(params.values())), always, number)
        if any(
            made is None and unit.captures.values[other[0]] == routine for other, made in unit.made.items()
        ):
            raise LabkitError(f"{function.__qualname__} calls itself, which a kernel cannot. Use a loop")
        if key not in unit.made:
            unit.made[key] = None
            unit.made[key] = _translate(unit, path, params, always, number)
        made = unit.made[key]
        assert made
        dtype, weak = made.returns or ("void", False)
        return made, Value(Call(made.name, values, dtype), weak)

    made, value = member(0)
    if made.members and made.writes:
        raise LabkitError(
            f"{function.__qualname__} writes an array, so it may return one number, not a tuple"
        )
    return made, tuple(member(n)[1] for n in range(made.members)) if made.members else value
