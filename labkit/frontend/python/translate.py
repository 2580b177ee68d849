"""Translates the body of a function object, and the helpers that it calls, from Python to the loop IR."""

from __future__ import annotations

import ast
import inspect
import linecache
import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from labkit.errors import LabkitError
from labkit.frontend.python import capture, ints
from labkit.frontend.python.arithmetic import Arithmetic, is_known_at_launch
from labkit.frontend.python.calls import call_known
from labkit.frontend.python.capture import Captures, Path
from labkit.frontend.python.ints import Bounded, span_of
from labkit.frontend.python.kinds import TAG, Number, Slots, cases_of, choose, lowered, mix, plain
from labkit.frontend.python.objects import Held, View, held, is_void, item_of, members_of, routine_at
from labkit.frontend.python.parameters import as_argument, as_local, as_parameter, passed, signature_of
from labkit.frontend.python.variables import RESULT, Learned, Locals
from labkit.frontend.values import Value, is_weak, node_of, value_of
from labkit.ir import algebra as alg
from labkit.ir import proofs
from labkit.ir import stmt as st
from labkit.ir.dtypes import INDEX
from labkit.ir.expr import Buffer, Call, Expr, Load, Name, Op, Param, Var, const, load
from labkit.ir.printer import show
from labkit.ir.symbol import Symbol, fresh

_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide", ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder", ast.Pow: "power", ast.LShift: "left_shift", ast.RShift: "right_shift",
    ast.BitAnd: "bitwise_and", ast.BitOr: "bitwise_or", ast.BitXor: "bitwise_xor", ast.USub: "negative",
    ast.Invert: "invert", ast.Lt: "less", ast.LtE: "less_equal", ast.Gt: "greater", ast.GtE: "greater_equal",
    ast.UAdd: "positive", ast.Eq: "equal", ast.NotEq: "not_equal",
}  # fmt: skip
_MOST_PASSES = 200


class Refusal(LabkitError):
    """An error that already names its line."""


@dataclass(frozen=True)
class Made:
    """A translated function. One that returns a tuple is made once for each member, and each slot of that."""

    name: str
    returns: Slots | None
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

    def __init__(
        self, unit: Unit, path: Path, learned: Learned, always: bool, member: int, slot: str
    ) -> None:
        self.unit = unit
        self.captures = unit.captures
        self.path = path
        self.member = member
        self.slot = slot  # of the result; "" for the first
        self.python = Arithmetic(self.captures.python_int, self.captures.python_float)
        self.code = self.captures.values[path].__code__
        self.tree = capture.syntax_of(self.code, self.code.co_filename)
        self.locals = Locals(self.tree, self.code.co_name, self.python, learned, lambda s: self.out.append(s))
        self.out: list[st.Stmt] = []
        self.facts: list[Expr] = []
        self.always = always  # whether every pass of the enclosing loops gets here
        self.loops: list[Var] = []
        self.writes = False
        self.members = 0
        self.returned = False
        self.requirements: dict[Expr, str] = {}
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

    def number(self, node: ast.expr) -> Number:
        x = self.expr(node)
        if not isinstance(x, Number) or is_void(x):
            raise LabkitError(f"`{ast.unparse(node)}` is not a number. Work on one element at a time")
        return x

    def truth(self, x: Number) -> Expr:
        return alg.canonical(self.python.to(x, "bool"))

    def test(self, node: ast.expr) -> Expr:
        return self.truth(self.number(node))

    def index(self, given: Any, buffer: Buffer, axis: int, node: ast.expr) -> Expr:
        need = f"{buffer.name} takes {len(buffer.shape)} integer indices; slices are not supported"
        if not isinstance(given, Number) or is_void(given) or axis >= len(buffer.shape):
            raise LabkitError(need)
        at, extent = ints.low_bits(lowered(node_of(self.python.integer(given, need)))), buffer.shape[axis]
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
        return Op("checked", (at, extent), INDEX)

    def subscript(self, node: ast.Subscript) -> Any:
        base = self.expr(node.value)
        is_text = isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str)
        key = ast.literal_eval(node.slice) if is_text else self.expr(node.slice)
        if isinstance(base, View):
            indices = list(base.indices)
            for given in key if isinstance(key, tuple) else (key,):
                indices.append(self.index(given, base.buffer, len(indices), node))
            whole = len(indices) == len(base.buffer.shape)
            return Value(load(base.buffer, *indices)) if whole else View(base.buffer, tuple(indices))
        return item_of(self.captures, base, Value(lowered(node_of(key))) if isinstance(key, Value) else key)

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
        return held(self.captures, self.captures.follow(base.path, "attr", node.attr))

    def name(self, name: str) -> Any:
        if (local := self.locals.read(name)) is not None:
            return local
        try:
            if name not in self.locals.stores:
                return held(self.captures, self.captures.follow(self.path, "free", name))
        except (AttributeError, ValueError):
            pass
        raise LabkitError(f"{name} has no value here")

    def binary(self, op: ast.AST, a: Number, b: Number) -> Number:
        if type(op) not in _OPERATORS:
            raise LabkitError(f"the operator {type(op).__name__} cannot be compiled")
        return self.python.operate(_OPERATORS[type(op)], a, b)

    def logical(self, either: bool, parts: Sequence[ast.expr]) -> Number:
        first = self.number(parts[0])
        if len(parts) == 1:
            return first
        test = self.truth(first)
        goes_on = alg.negate(test) if either else test
        with self.branch(goes_on):
            rest = self.logical(either, parts[1:])
        result = choose(test, first, rest) if either else choose(test, rest, first)
        if any(x.dtype != bool for _, x in cases_of(result)):
            return result
        both = alg.either(test, self.truth(rest)) if either else alg.all_of([test, self.truth(rest)])
        return mix((own, Value(both, is_weak(x))) for own, x in cases_of(result))

    def expr(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=bool() | int() | float() as value):
                return self.python.literal(value)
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
                return Value(alg.negate(self.test(node.operand)), weak=True)
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
                return self.python.literal(-value)
            case ast.UnaryOp():
                return self.python.operate(_OPERATORS[type(node.op)], self.number(node.operand))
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
                    return choose(test, a, self.number(node.orelse))
            case ast.Call():
                return self.call(node)
        raise LabkitError(f"`{ast.unparse(node)}` ({type(node).__name__}) cannot be compiled")

    def call(self, node: ast.Call) -> Any:
        callee, args = self.expr(node.func), [self.expr(arg) for arg in node.args]
        function = self.captures.values[callee.path] if isinstance(callee, Held) else None
        if function is len and len(args) == 1:
            (x,) = args
            if isinstance(x, View) and not x.buffer.shape:
                raise LabkitError(f"{x.buffer.name} has no dimensions, so it has no length")
            return (
                Value(x.buffer.shape[len(x.indices)])
                if isinstance(x, View)
                else value_of(len(members_of(self.captures, x)))
            )
        if function is not None and (path := routine_at(self.captures, callee.path)) is not None:
            keywords = {str(keyword.arg): self.expr(keyword.value) for keyword in node.keywords}
            made, value = call_routine(self.unit, path, args, keywords, self.always and not self.loops)
            self.writes |= made.writes
            if made.writes and getattr(self.statement, "value", None) is not node:
                raise LabkitError("a helper that writes an array must be called in a statement of its own")
            is_used = isinstance(self.statement, ast.Assign | ast.AugAssign | ast.AnnAssign)
            return self.locals.pinned(value, "result") if made.writes and is_used else value
        if (
            function is None
            or node.keywords
            or not all(isinstance(arg, Number) and not is_void(arg) for arg in args)
        ):
            raise LabkitError(
                f"`{ast.unparse(node.func)}` cannot be called like this in a kernel. Pass plain numbers"
            )
        return call_known(function, args, self.python)

    # Statements

    def may_be_masked_next(self, target: ast.Name, x: Any) -> bool:
        """In `h *= k; h &= mask` the product may pass 64 bits, so the two lines are translated as one."""
        alone = getattr(self.statement, "targets", None) == [target] or isinstance(
            self.statement, ast.AugAssign
        )
        return (
            alone
            and isinstance(x, Value)
            and ints.low_bits(node_of(x)) is not node_of(x)
            and any(self.locals.is_used_up_by(target.id, following) for following in self.siblings[1:2])
        )

    def assign(self, target: ast.expr, x: Any) -> None:
        if isinstance(target, ast.Name) and self.may_be_masked_next(target, x):
            return self.locals.hand_on(target.id, x)
        if isinstance(target, ast.Name):
            return self.locals.bind(target.id, x, self.locals.is_constant(target.id, self.siblings))
        if isinstance(target, ast.Tuple):
            members = members_of(self.captures, x)
            if len(members) != len(target.elts):
                raise LabkitError(f"{len(members)} values cannot be unpacked into {len(target.elts)}")
            direct = all(
                isinstance(t, ast.Name) and self.locals.is_constant(t.id, self.siblings) for t in target.elts
            )
            labels = [f"new_{t.id}" if isinstance(t, ast.Name) else "new" for t in target.elts]
            members = members if direct else tuple(map(self.locals.pinned, members, labels))
            for part, member in zip(target.elts, members, strict=True):
                self.assign(part, member)
            return None
        place = self.expr(target) if isinstance(target, ast.Subscript) else None
        if (
            not isinstance(place, Value)
            or not isinstance(to := node_of(place), Load)
            or not isinstance(x, Number)
            or is_void(x)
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
        return self.out.append(st.Store(to, alg.canonical(self.python.to(x, to.dtype))))

    def count(self, node: ast.For) -> None:
        call = node.iter
        callee = self.expr(call.func) if isinstance(call, ast.Call) else None
        if (
            not isinstance(call, ast.Call)
            or not isinstance(callee, Held)
            or self.captures.values[callee.path] is not range
        ):
            raise LabkitError("a `for` loop must run over range(...)")
        need = "range takes one to three integers, and gives one name"
        limits = [self.python.integer(self.number(arg), need) for arg in call.args]
        if not isinstance(node.target, ast.Name) or not 1 <= len(limits) <= 3 or call.keywords:
            raise LabkitError(need)
        limits = [value_of(0), *limits, value_of(1)] if len(limits) == 1 else [*limits, value_of(1)]
        limits = [
            self.locals.pinned(x, label) for x, label in zip(limits, ("start", "stop", "step"), strict=False)
        ]
        if span_of(limits[2]) == (0, 0):
            raise LabkitError("the step of a range must not be 0")
        name, constant = node.target.id, self.locals.is_constant(node.target.id, [node])
        with self.locals.repeated(node):
            (self.count_passes if _fits_an_index(*limits) else self.count_wide)(node, name, constant, limits)

    def count_wide(self, node: ast.For, name: str, constant: bool, limits: Sequence[Value]) -> None:
        """A range whose limits, or the distance between them, may pass 32 bits."""
        dtype = self.captures.python_int
        start, stop, step = (Value(self.python.to(self.python.to_int(x), dtype)) for x in limits)
        counter = load(Buffer(Symbol(f"next_{name}", key=next(self.locals.serial)), (), dtype, "private"))
        at, (least, most) = Value(counter), span_of(limits[2])
        up, down = at < stop, at > stop
        goes_on = up if least > 0 else down if most < 0 else (step > 0) & up | (step < 0) & down
        with self.branch() as body:
            body.append(st.If(alg.negate(node_of(goes_on)), (st.Jump("break"),)))
            self.locals.bind(name, Bounded(counter, ints.joined(*map(span_of, limits[:2]))), constant)
            after = at + step
            if max(-least, most) > 1:  # a step past the end of the type ends the range
                after = Value(alg.where(node_of((after < at) == (step < 0)), node_of(after), node_of(stop)))
            body.append(st.Store(counter, node_of(after)))
            self.block(node.body)
        self.out += [st.Declare(counter.buffer), st.Store(counter, node_of(start)), st.Repeat(tuple(body))]

    def count_passes(self, node: ast.For, name: str, constant: bool, limits: Sequence[Value]) -> None:
        start, stop, step = (alg.cast(node_of(x), INDEX) for x in limits)
        from_zero = start is alg.index(0) and step is alg.index(1)
        extent = (
            alg.mul(alg.floordiv(alg.sub(start, stop), step), -1)
            if step.lo < 1
            else alg.ceildiv(alg.sub(stop, start), step)
        )
        taken = {var.name for var in (*self.loops, *self.unit.ranges)} | self.locals.constants.keys()
        var = Var(fresh(name if from_zero and constant else f"{name}_count", taken), extent)
        leaves = any(isinstance(inner, ast.Break | ast.Continue | ast.Return) for inner in ast.walk(node))
        self.loops.append(var)
        with self.branch(always=not leaves and not extent.vars and not extent.reads) as body:
            span = ints.joined(*map(span_of, limits[:2]))
            span = (0, max(span[1] - 1, 0)) if from_zero else span
            self.locals.bind(name, Bounded(alg.add(start, alg.mul(var, step)), span), constant)
            self.block(node.body)
        self.loops.pop()
        self.out.append(st.For(var, tuple(body)))

    def give(self, x: Any) -> None:
        if is_void(x):
            self.out.append(st.Evaluate(node_of(x)))
            x = None
        is_tuple = isinstance(x, tuple) and x and all(isinstance(member, Number) for member in x)
        if x is not None and self.returned and self.members != (len(x) if is_tuple else 0):
            raise LabkitError("every `return` of a helper must give the same number of values")
        if is_tuple:
            self.members, x = len(x), x[self.member]
        if x is None:
            return self.out.append(
                st.Jump("return", self.result({}) if RESULT in self.locals.slots else None)
            )
        if not isinstance(x, Number):
            raise LabkitError("a helper may return a number, a tuple of numbers, or nothing")
        self.returned = True
        return self.out.append(st.Jump("return", self.result(self.locals.packed(RESULT, x))))

    def result(self, parts: dict[str, Expr]) -> Expr:
        """The slot of the result that this translation returns."""
        slots = self.locals.slots[RESULT].slots
        slot = self.slot if self.slot in slots else next(iter(slots))
        return parts.get(slot, const(0, slots[slot]))

    def stmt(self, node: ast.stmt) -> None:
        if getattr(node, "orelse", None) and not isinstance(node, ast.If):
            raise LabkitError("`else` on a loop cannot be compiled")
        match node:
            case ast.Assign(targets=targets):
                value = self.expr(node.value)
                value = self.locals.pinned(value, "value") if targets[1:] else value
                for target in targets:
                    self.assign(target, value)
            case ast.AnnAssign() if node.value:
                self.assign(node.target, self.expr(node.value))
            case ast.AugAssign():
                left = self.number(node.target)
                with self.branch(always=True) as effects:
                    right = self.number(node.value)
                left = self.locals.pinned(left, "before") if effects else left
                self.out += effects
                self.assign(node.target, self.binary(node.op, left, right))
            case ast.If():
                test = self.test(node.test)
                before = set(self.locals.possible)
                with self.branch(test) as body:
                    self.block(node.body)
                after_body, self.locals.possible = self.locals.possible, before
                with self.branch(alg.negate(test)) as otherwise:
                    self.block(node.orelse)
                self.locals.possible |= after_body
                self.out += st.when(test, tuple(body), tuple(otherwise))
                if isinstance(node.body[-1], ast.Return | ast.Continue | ast.Break):
                    self.facts = [
                        *self.facts,
                        *(fact for fact in alg.conjuncts(alg.negate(test)) if not fact.reads),
                    ]
            case ast.For():
                self.count(node)
            case ast.While():
                with self.locals.repeated(node), self.branch() as body:
                    test = self.test(node.test)
                    body += st.when(alg.negate(test), (st.Jump("break"),))
                    self.block(node.body)
                self.out.append(st.Repeat(tuple(body)))
            case ast.Return():
                nothing = node.value is None or (
                    isinstance(node.value, ast.Constant) and node.value.value is None
                )
                self.give(None if nothing or node.value is None else self.expr(node.value))
            case ast.Break() | ast.Continue():
                self.out.append(st.Jump("break" if isinstance(node, ast.Break) else "continue"))
            case ast.Expr(value=ast.Call() as call):
                result = self.expr(call)
                nodes = [plain(node_of(x)) for _, x in cases_of(result)] if isinstance(result, Number) else []
                self.out += [st.Evaluate(e) for e in nodes if isinstance(e, Call)][:1]
            case ast.Pass() | ast.Expr(value=ast.Constant()):
                pass
            case _:
                raise LabkitError(f"a `{type(node).__name__.lower()}` statement cannot be compiled")

    def block(self, body: Sequence[ast.stmt]) -> None:
        for n, node in enumerate(body):
            self.siblings, self.statement = body[n:], node
            self.python.line = node.lineno
            self.locals.start_statement()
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
            self.locals.stores[name] += 1
            self.locals.bind(name, as_local(x), self.locals.stores[name] == 1)
        tree = self.tree
        self.block(
            [ast.copy_location(ast.Return(tree.body), tree)] if isinstance(tree, ast.Lambda) else tree.body
        )
        body = self.locals.declared_in(self.out)
        if RESULT in self.locals.slots and not (body and isinstance(body[-1], st.Jump)):
            return (*body, st.Jump("return", self.result({})))
        return body


def _fits_an_index(start: Value, stop: Value, step: Value) -> bool:
    spans = [span_of(x) for x in (start, stop, step)]
    if spans[0] == (0, 0) and spans[2] == (1, 1) and ints.inside(spans[1], ints.limits("int32")):
        return True
    sizes = [max(-low, high) for low, high in spans]
    nodes = [node_of(x) for x in (start, stop, step)]
    at_launch = all(isinstance(e, Param) or (e.dtype == INDEX and is_known_at_launch(e)) for e in nodes)
    return max(sizes) <= 2**32 if at_launch else sum(sizes) < 2**31


def _translate(unit: Unit, path: Path, params: dict[str, Any], always: bool, member: int, slot: str) -> Made:
    learned = Learned()
    for _ in range(_MOST_PASSES):
        before = Learned(dict(learned.slots), set(learned.set_in_loop))
        function = _Function(unit, path, learned, always, member, slot)
        body = function.run(params)
        if learned == before:
            break
    else:
        raise Refusal(f"{function.where(function.tree)}: the types of its locals do not settle. Use fewer.")
    unit.requirements |= function.requirements
    parts = function.code.co_qualname.rpartition("<locals>.")[2].split(".")
    label = "_".join(part.strip("_<>") for part in parts) + (f"_{member}" if function.members else "")
    name, returns = unit.captures.unique(f"{label}_{slot}" if slot else label), learned.slots.get(RESULT)
    names = tuple(node for node in passed(params.values()) if isinstance(node, Name | Var))
    dtype = function.result({}).dtype if returns else None
    unit.functions[name] = st.Function(name, names, dtype, body, takes_object=True)
    return Made(name, returns, function.writes, function.members)


def call_routine(
    unit: Unit,
    path: Path,
    args: Sequence[Any],
    keywords: dict[str, Any],
    always: bool,
) -> tuple[Made, Any]:
    """Translates a function for these kinds of argument, if that is new. Gives it, and the call's value."""
    routine = unit.captures.values[path]
    if isinstance(routine, types.MethodType):
        by_name = bool(path) and unit.captures.values[path[:-1]] is routine.__self__
        args = [Held(path[:-1] if by_name else unit.captures.follow(path, "attr", "__self__")), *args]
    function = getattr(routine, "__func__", routine)
    try:
        signature = inspect.signature(function, follow_wrapped=False)
        given = signature.bind(*args, **keywords).arguments
    except TypeError as error:
        raise LabkitError(f"{function.__qualname__} cannot take these arguments: {error}") from None
    python = Arithmetic(unit.captures.python_int, unit.captures.python_float)
    for name, p in signature.parameters.items():
        if name not in given and p.default is not p.empty:
            given[name] = held(unit.captures, unit.captures.follow(path, "default", name))
    given = {name: as_argument(python, given.get(name, ())) for name in signature.parameters}
    params = {name: as_parameter(name, x) for name, x in given.items()}
    values = tuple(lowered(node) for node in passed(given.values()))

    def translated(number: int, slot: str = "") -> Made:
        key = (path, signature_of(tuple(params.values())), always, number, slot)
        if any(
            made is None and unit.captures.values[other[0]] == routine for other, made in unit.made.items()
        ):
            raise LabkitError(f"{function.__qualname__} calls itself, which a kernel cannot. Use a loop")
        if key not in unit.made:
            unit.made[key] = None
            unit.made[key] = _translate(unit, path, params, always, number, slot)
        made = unit.made[key]
        assert made
        return made

    def member(number: int) -> Number:
        first = translated(number)
        if not first.returns:
            return Value(Call(first.name, values, "void"))
        returns = first.returns
        if first.writes and TAG in returns.slots:
            return _result_of_writer(first, values)
        return returns.unpack(
            lambda slot: Call(
                translated(number, slot if returns.suffix(slot) else "").name, values, returns.slots[slot]
            )
        )

    made = translated(0)
    if made.members and made.writes:
        raise LabkitError(
            f"{function.__qualname__} writes an array, so it may return one number, not a tuple"
        )
    return made, tuple(map(member, range(made.members))) if made.members else member(0)


def _result_of_writer(made: Made, args: tuple[Expr, ...]) -> Value:
    """A helper that writes may be called only once, so the caller cannot ask which kind it returned."""
    assert made.returns
    dtype, *others = (slot for slot in made.returns.slots if slot != TAG)
    if others:
        raise LabkitError(
            f"{made.name} writes an array, and returns both {dtype} and {others[0]}. Convert each result to one type"
        )
    return Value(Call(made.name, args, dtype), all(weak for (_, weak), _ in made.returns.kinds))
