"""Translates the expressions of a function object."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from labkit.errors import LabkitError
from labkit.frontend.python import ints, objects
from labkit.frontend.python.calls import call_known
from labkit.frontend.python.claims import Claim
from labkit.frontend.python.frame import Frame
from labkit.frontend.python.kinds import Number, cases_of, choose, lowered, mix
from labkit.frontend.python.objects import Captured, Subarray, captured, is_number, item_of, members_of
from labkit.frontend.values import Value, is_weak, node_of, value_of
from labkit.ir import algebra as alg
from labkit.ir import proofs
from labkit.ir.dtypes import INDEX
from labkit.ir.expr import Buffer, Expr, Op, Param, Var, load
from labkit.ir.printer import show

_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide", ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder", ast.Pow: "power", ast.LShift: "left_shift", ast.RShift: "right_shift",
    ast.BitAnd: "bitwise_and", ast.BitOr: "bitwise_or", ast.BitXor: "bitwise_xor", ast.USub: "negative",
    ast.Invert: "invert", ast.Lt: "less", ast.LtE: "less_equal", ast.Gt: "greater", ast.GtE: "greater_equal",
    ast.UAdd: "positive", ast.Eq: "equal", ast.NotEq: "not_equal",
}  # fmt: skip


def number(frame: Frame, node: ast.expr) -> Number:
    x = evaluated(frame, node)
    if not is_number(x):
        raise LabkitError(f"`{ast.unparse(node)}` is not a number. Work on one element at a time")
    return x


def truth(frame: Frame, x: Number) -> Expr:
    return alg.canonical(frame.python.to(x, "bool"))


def condition(frame: Frame, node: ast.expr) -> Expr:
    return truth(frame, number(frame, node))


def _subscript(frame: Frame, node: ast.Subscript) -> Any:
    base = evaluated(frame, node.value)
    is_text = isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str)
    key = ast.literal_eval(node.slice) if is_text else evaluated(frame, node.slice)
    if isinstance(base, Subarray):
        indices = list(base.indices)
        for given in key if isinstance(key, tuple) else (key,):
            indices.append(_index(frame, given, base.buffer, len(indices), node))
        whole = len(indices) == len(base.buffer.shape)
        return Value(load(base.buffer, *indices)) if whole else Subarray(base.buffer, tuple(indices))
    return item_of(frame.captures, base, Value(lowered(node_of(key))) if isinstance(key, Value) else key)


def _attribute(frame: Frame, node: ast.Attribute) -> Any:
    base = evaluated(frame, node.value)
    if isinstance(base, Subarray) and node.attr in ("shape", "size", "ndim"):
        shape = base.buffer.shape[len(base.indices) :]
        if node.attr == "shape":
            return tuple(map(Value, shape))
        return Value(alg.product(shape)) if node.attr == "size" else value_of(len(shape))
    if not isinstance(base, Captured) or not hasattr(frame.captures.values[base.path], node.attr):
        raise LabkitError(f"`{ast.unparse(node.value)}` has no field {node.attr} that a kernel can read")
    return captured(frame.captures, frame.captures.follow(base.path, "attr", node.attr))


def _name(frame: Frame, name: str) -> Any:
    if (local := frame.locals.read(name)) is not None:
        return local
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


def _logical(frame: Frame, either: bool, parts: Sequence[ast.expr]) -> Number:
    first = number(frame, parts[0])
    if len(parts) == 1:
        return first
    test = truth(frame, first)
    goes_on = alg.negate(test) if either else test
    with frame.branch(goes_on):
        rest = _logical(frame, either, parts[1:])
    result = choose(test, first, rest) if either else choose(test, rest, first)
    if any(x.dtype != bool for _, x in cases_of(result)):
        return result
    both = alg.either(test, truth(frame, rest)) if either else alg.all_of([test, truth(frame, rest)])
    return mix((own, Value(both, is_weak(x))) for own, x in cases_of(result))


def evaluated(frame: Frame, node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=bool() | int() | float() as value):
            return frame.python.literal(value)
        case ast.Name():
            return _name(frame, node.id)
        case ast.Attribute():
            return _attribute(frame, node)
        case ast.Subscript():
            return _subscript(frame, node)
        case ast.Tuple():
            return tuple(map(partial(evaluated, frame), node.elts))
        case ast.BinOp():
            return binary(frame, node.op, number(frame, node.left), number(frame, node.right))
        case ast.UnaryOp(op=ast.Not()):
            return Value(alg.negate(condition(frame, node.operand)), weak=True)
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
            return frame.python.literal(-value)
        case ast.UnaryOp():
            return frame.python.operate(_OPERATORS[type(node.op)], number(frame, node.operand))
        case ast.Compare(ops=[op], comparators=[right]):
            return binary(frame, op, number(frame, node.left), number(frame, right))
        case ast.Compare():
            pairs = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
            return _logical(frame, False, [ast.Compare(a, [op], [b]) for a, op, b in pairs])
        case ast.BoolOp():
            return _logical(frame, isinstance(node.op, ast.Or), node.values)
        case ast.IfExp():
            test = condition(frame, node.test)
            with frame.branch(test):
                a = number(frame, node.body)
            with frame.branch(alg.negate(test)):
                return choose(test, a, number(frame, node.orelse))
        case ast.Call():
            return _call(frame, node)
    raise LabkitError(f"`{ast.unparse(node)}` ({type(node).__name__}) cannot be compiled")


def _call(frame: Frame, node: ast.Call) -> Any:
    callee, args = evaluated(frame, node.func), [evaluated(frame, arg) for arg in node.args]
    function = frame.captures.values[callee.path] if isinstance(callee, Captured) else None
    if function is len and len(args) == 1:
        (x,) = args
        if not isinstance(x, Subarray):
            return value_of(len(members_of(frame.captures, x)))
        if not x.buffer.shape:
            raise LabkitError(f"{x.buffer.name} has no dimensions, so it has no length")
        return Value(x.buffer.shape[len(x.indices)])
    if function is not None and (path := objects.routine_at(frame.captures, callee.path)) is not None:
        keywords = {str(keyword.arg): evaluated(frame, keyword.value) for keyword in node.keywords}
        made, value = frame.unit.call(frame.unit, path, args, keywords, frame.always and not frame.loops)
        frame.writes |= made.writes
        if made.writes and getattr(frame.statement, "value", None) is not node:
            raise LabkitError("a helper that writes an array must be called in a statement of its own")
        is_used = isinstance(frame.statement, ast.Assign | ast.AugAssign | ast.AnnAssign)
        return frame.locals.pinned(value, "result") if made.writes and is_used else value
    if function is None or node.keywords or not all(map(is_number, args)):
        raise LabkitError(
            f"`{ast.unparse(node.func)}` cannot be called like this in a kernel. Pass plain numbers"
        )
    return call_known(function, args, frame.python)


def _index(frame: Frame, given: Any, buffer: Buffer, axis: int, node: ast.expr) -> Expr:
    need = f"{buffer.name} takes {len(buffer.shape)} integer indices; slices are not supported"
    if not is_number(given) or axis >= len(buffer.shape):
        raise LabkitError(need)
    at, extent = ints.low_bits(lowered(node_of(frame.python.integer(given, need)))), buffer.shape[axis]
    if at.dtype == INDEX and not at.reads:
        if proofs.within(at, extent, frame.facts):
            return at
        last = alg.mul(proofs.lowest(alg.mul(at, -1)), -1)
        exact = all(isinstance(term, Var | Param) for term in alg.terms_of(at)[0])
        loops = [*frame.loops, *frame.unit.ranges]
        if frame.always and exact and proofs.never_negative(at) and not last.vars and not last.reads:
            # Every run reaches the last index, so it is tested once, before launch.
            fits = reduce(alg.either, (alg.less(var.extent, 1) for var in loops), alg.less(last, extent))
            frame.requirements[fits] = (
                f"{frame.where(node)} would pass the end of {buffer.name}: `{show(at)}` reaches "
                f"{show(last)}, beyond {show(extent)}. Shorten the range, or test the index with `if`."
            )
            return at
    claim = Claim(frame.locals.spelled_out(at), extent, tuple(frame.facts))
    return alg.cast(at, INDEX) if frame.unit.claims.decide(claim) else Op("checked", (at, extent), INDEX)
