"""Translates the expressions of a function object."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from labkit.errors import LabkitError
from labkit.frontend.python import objects
from labkit.frontend.python.calls import call_known
from labkit.frontend.python.claims import most
from labkit.frontend.python.frame import Frame, span_in_source
from labkit.frontend.python.group_calls import ATOMICS, GROUP_CALLS, call_group
from labkit.frontend.python.indexing import subscripted
from labkit.frontend.python.ints import Ranged
from labkit.frontend.python.kinds import Number, cases_of, choose, each, lowered, mix
from labkit.frontend.python.objects import (
    Captured,
    Subarray,
    captured,
    dtype_of,
    is_number,
    item_of,
    members_of,
)
from labkit.frontend.values import Value, is_weak, node_of, value_of
from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.expr import Expr

_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide", ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder", ast.Pow: "power", ast.LShift: "left_shift", ast.RShift: "right_shift",
    ast.BitAnd: "bitwise_and", ast.BitOr: "bitwise_or", ast.BitXor: "bitwise_xor", ast.USub: "negative",
    ast.Invert: "invert", ast.Lt: "less", ast.LtE: "less_equal", ast.Gt: "greater", ast.GtE: "greater_equal",
    ast.UAdd: "positive", ast.Eq: "equal", ast.NotEq: "not_equal",
}  # fmt: skip


def _as_number(x: Any, node: ast.expr) -> Number:
    if not is_number(x):
        raise LabkitError(f"`{ast.unparse(node)}` is not a number. Work on one element at a time")
    return x


def number(frame: Frame, node: ast.expr) -> Number:
    return _as_number(evaluated(frame, node), node)


def in_order(frame: Frame, nodes: Sequence[ast.expr], *earlier: Any) -> list[Any]:
    """`earlier`, then the value of each node. What a later one does, as an atomic, does not change them."""
    values = list(earlier)
    for node in nodes:
        with frame.branch(always=True) as effects:
            x = evaluated(frame, node)
        if effects:
            values = [frame.locals.pinned(value, "before") for value in values]
        frame.out += effects
        values.append(x)
    return values


def numbers(frame: Frame, nodes: Sequence[ast.expr]) -> list[Number]:
    return list(map(_as_number, in_order(frame, nodes), nodes))


def truth(frame: Frame, x: Number) -> Expr:
    return alg.canonical(frame.python.to(x, "bool"))


def condition(frame: Frame, node: ast.expr) -> Expr:
    return truth(frame, number(frame, node))


def _subscript(frame: Frame, node: ast.Subscript) -> Any:
    base, key = in_order(frame, [node.value, node.slice])
    if isinstance(base, Subarray):
        return subscripted(frame, base, key, node)
    return item_of(frame.captures, base, Value(lowered(node_of(key))) if isinstance(key, Value) else key)


def _attribute(frame: Frame, node: ast.Attribute) -> Any:
    base = evaluated(frame, node.value)
    if isinstance(base, Subarray) and node.attr in ("shape", "size", "ndim"):
        shape = base.buffer.shape[len(base.indices) :]
        if node.attr == "shape":
            return tuple(map(Value, shape))
        return Value(alg.product(shape)) if node.attr == "size" else value_of(len(shape))
    if isinstance(base, Subarray) and node.attr == "dtype":
        return base.buffer.dtype
    if not isinstance(base, Captured) or not hasattr(frame.captures.values[base.path], node.attr):
        raise LabkitError(f"`{ast.unparse(node.value)}` has no field {node.attr} that a kernel can read")
    return captured(frame.captures, frame.captures.follow(base.path, "attr", node.attr))


def _name(frame: Frame, name: str) -> Any:
    if (local := frame.locals.read(name)) is not None:
        var = frame.locals.as_var(node_of(local)) if isinstance(local, Value) else None
        return Ranged(node_of(local), (0, most(var, frame.facts))) if var else local
    try:
        if name not in frame.locals.stores:
            return captured(frame.captures, frame.captures.follow(frame.path, "free", name))
    except (AttributeError, ValueError):
        pass
    raise LabkitError(f"{name} has no value here")


def binary(frame: Frame, op: ast.AST, a: Number, b: Number) -> Number:
    if type(op) not in _OPERATORS:
        raise LabkitError(f"the operator {type(op).__name__} cannot be compiled")
    return frame.python.operate(_OPERATORS[type(op)], a, b)


def _by_branch(frame: Frame, test: Expr, *sides: tuple[list[st.Stmt], Number]) -> Number:
    """A choice between two values, of which one takes statements that must run only if it is chosen."""
    name, blocks = frame.locals.temporary("chosen"), []
    for effects, x in sides:
        with frame.branch() as stores:
            frame.locals.bind(name, x, False)
        blocks.append((*effects, *stores))
    frame.out += st.when(test, *blocks)
    return frame.locals.on_any_path(name)


def _logical(frame: Frame, either: bool, parts: Sequence[ast.expr]) -> Number:
    first = number(frame, parts[0])
    if len(parts) == 1:
        return first
    test = truth(frame, first)
    goes_on = alg.negate(test) if either else test
    with frame.branch(goes_on) as effects:
        rest = _logical(frame, either, parts[1:])
    if effects:
        return _by_branch(frame, goes_on, (effects, rest), ([], first))
    result = choose(test, first, rest) if either else choose(test, rest, first)
    if any(x.dtype != bool for _, x in cases_of(result)):
        return result
    both = alg.either(test, truth(frame, rest)) if either else alg.all_of([test, truth(frame, rest)])
    return mix((own, Value(both, is_weak(x))) for own, x in cases_of(result))


def evaluated(frame: Frame, node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=bool() | int() | float() as value):
            return frame.python.literal(value)
        case ast.Constant(value=str() as text):  # a key, or a type
            return text
        case ast.Name():
            return _name(frame, node.id)
        case ast.Attribute():
            return _attribute(frame, node)
        case ast.Subscript():
            return _subscript(frame, node)
        case ast.Tuple():
            return tuple(in_order(frame, node.elts))
        case ast.BinOp():
            return binary(frame, node.op, *numbers(frame, [node.left, node.right]))
        case ast.UnaryOp(op=ast.Not()):
            return Value(alg.negate(condition(frame, node.operand)), weak=True)
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
            return frame.python.literal(-value)
        case ast.UnaryOp():
            return frame.python.operate(_OPERATORS[type(node.op)], number(frame, node.operand))
        case ast.Compare(ops=[op], comparators=[right]):
            return binary(frame, op, *numbers(frame, [node.left, right]))
        case ast.Compare():
            pairs = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
            return _logical(frame, False, [ast.Compare(a, [op], [b]) for a, op, b in pairs])
        case ast.BoolOp():
            return _logical(frame, isinstance(node.op, ast.Or), node.values)
        case ast.IfExp():
            test = condition(frame, node.test)
            with frame.branch(test) as for_a:
                a = number(frame, node.body)
            with frame.branch(alg.negate(test)) as for_b:
                b = number(frame, node.orelse)
            return _by_branch(frame, test, (for_a, a), (for_b, b)) if for_a or for_b else choose(test, a, b)
        case ast.Call():
            return _call(frame, node)
    raise LabkitError(f"`{ast.unparse(node)}` ({type(node).__name__}) cannot be compiled")


def _skip(frame: Frame, node: ast.Call) -> None:
    """`print` and `breakpoint` run only in the check."""
    for inner in ast.walk(node):
        name = ast.unparse(inner.func).rpartition(".")[2] if isinstance(inner, ast.Call) else ""
        if name in (function.__name__ for function in ATOMICS):
            raise LabkitError("a kernel leaves this line out, with its atomic. Assign that to a name first")
    frame.unit.sources.skipped[frame.code].add(span_in_source(node))


def _call(frame: Frame, node: ast.Call) -> Any:
    """A chain of comparisons, and `+=`, come to an operand twice. What it does is done once."""
    if node in frame.emitted:
        return frame.emitted[node]
    count = len(frame.out)
    value = _called(frame, node)
    stands_alone = isinstance(frame.statement, ast.Expr | ast.Return) and frame.statement.value is node
    if value is None and not stands_alone:
        raise LabkitError(f"`{ast.unparse(node)}` gives no value, so it must be a statement of its own")
    if len(frame.out) > count:
        frame.emitted[node] = value
    return value


def _view(frame: Frame, node: ast.Call, x: Number, args: Sequence[Any]) -> Number:
    if len(args) != 1 or node.keywords or any(is_weak(value) for _, value in cases_of(x)):
        raise LabkitError(
            "view takes one type, and is a method of numpy's scalars, as in x[i].view(np.uint32)"
        )
    dtype = dtype_of(frame.captures, args[0])
    return each(frame.python.line, lambda value: value.view(dtype), x)


def _called(frame: Frame, node: ast.Call) -> Any:
    if isinstance(node.func, ast.Attribute) and node.func.attr == "view":
        owner = evaluated(frame, node.func.value)
        if is_number(owner):
            return _view(frame, node, owner, in_order(frame, node.args))
    callee = evaluated(frame, node.func)
    function = frame.captures.values[callee.path] if isinstance(callee, Captured) else None
    if function is print or function is breakpoint:
        return _skip(frame, node)
    given = in_order(frame, [*node.args, *(keyword.value for keyword in node.keywords)])
    args = given[: len(node.args)]
    keywords = {str(keyword.arg): x for keyword, x in zip(node.keywords, given[len(args) :], strict=True)}
    if isinstance(function, FunctionType) and function in GROUP_CALLS:
        return call_group(frame, node, function, args, keywords)
    if function is len and len(args) == 1:
        (x,) = args
        if not isinstance(x, Subarray):
            return value_of(len(members_of(frame.captures, x)))
        if not x.buffer.shape:
            raise LabkitError(f"{x.buffer.name} has no dimensions, so it has no length")
        return Value(x.buffer.shape[len(x.indices)])
    if function is not None and (path := objects.routine_at(frame.captures, callee.path)) is not None:
        return frame.unit.call(frame, node, path, args, keywords)
    if function is None or node.keywords or not all(map(is_number, args)):
        raise LabkitError(
            f"`{ast.unparse(node.func)}` cannot be called like this in a kernel. Pass plain numbers"
        )
    return call_known(function, args, frame.python)
