"""Translates the statements of a function object."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from functools import partial
from typing import Any

from labkit.errors import LabkitError
from labkit.frontend.python import ints
from labkit.frontend.python.frame import Frame, LocatedError
from labkit.frontend.python.kinds import Number, cases_of, plain
from labkit.frontend.python.loops import for_range
from labkit.frontend.python.objects import is_number, is_void, members_of
from labkit.frontend.python.operands import binary, condition, evaluated, in_order, numbers
from labkit.frontend.python.parameters import as_local
from labkit.frontend.python.returns import without_returns
from labkit.frontend.python.variables import RESULT
from labkit.frontend.values import Value, node_of
from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.expr import Buffer, Call, Expr, Load, const, load
from labkit.ir.symbol import Symbol


def _may_be_masked_next(frame: Frame, target: ast.Name, x: Any) -> bool:
    """In `h *= k; h &= mask` the product may pass 64 bits, so the two lines are translated as one."""
    statement = frame.statement
    alone = getattr(statement, "targets", None) == [target] or isinstance(statement, ast.AugAssign)
    guarded = alone and isinstance(x, Value) and ints.low_bits(node_of(x)) is not node_of(x)
    return guarded and len(frame.siblings) > 1 and frame.locals.is_used_up_by(target.id, frame.siblings[1])


def _assign(frame: Frame, target: ast.expr, x: Any) -> None:
    if isinstance(target, ast.Name) and _may_be_masked_next(frame, target, x):
        return frame.locals.hand_on(target.id, x)
    if isinstance(target, ast.Name):
        return frame.locals.bind(target.id, x, frame.locals.is_constant(target.id, frame.siblings))
    if isinstance(target, ast.Tuple):
        members = members_of(frame.captures, x)
        if len(members) != len(target.elts):
            raise LabkitError(f"{len(members)} values cannot be unpacked into {len(target.elts)}")
        direct = all(
            isinstance(t, ast.Name) and frame.locals.is_constant(t.id, frame.siblings) for t in target.elts
        )
        labels = [f"new_{t.id}" if isinstance(t, ast.Name) else "new" for t in target.elts]
        members = members if direct else tuple(map(frame.locals.pinned, members, labels))
        for part, member in zip(target.elts, members, strict=True):
            _assign(frame, part, member)
        return None
    x, place = in_order(frame, [target], x) if isinstance(target, ast.Subscript) else (x, None)
    to = node_of(place) if isinstance(place, Value) else None
    if not isinstance(to, Load) or not is_number(x):
        raise LabkitError("only a local name or one element of an array can be assigned to")
    dimensions = zip(frame.unit.ranges, frame.unit.indices, strict=True)
    own = [var for var, index in dimensions if index.vars.isdisjoint(to.vars)]
    is_global = to.buffer.scope == "global"
    if (
        frame.always
        and own
        and is_global
        and frame.path == frame.unit.entry
        and not any(at.reads for at in to.args)
    ):
        frame.requirements[alg.less(own[0].extent, 2)] = (
            f"{frame.where(target)} would race: every value of {own[0].name} writes the same element of "
            f"{to.buffer.name}. Give each its own element, or use lk.atomic_add or lk.sum for a total."
        )
    frame.writes |= is_global
    return frame.out.append(st.Store(to, alg.canonical(frame.python.to(x, to.dtype))))


def _is_only_return(frame: Frame) -> bool:
    if isinstance(frame.tree, ast.Lambda):
        return True
    returns = [node for node in ast.walk(frame.tree) if isinstance(node, ast.Return)]
    return returns == frame.tree.body[-1:]


def _give_inlined(frame: Frame, x: Any) -> None:
    members = x if isinstance(x, tuple) else (x,)
    frame.returned, frame.members = True, len(x) if isinstance(x, tuple) else 0
    frame.result_names = frame.result_names or [frame.locals.temporary("result") for _ in members]
    for name, member in zip(frame.result_names, members, strict=True):
        frame.locals.bind(name, member, False)
    results = tuple(map(frame.locals.on_any_path, frame.result_names))
    frame.result = results if frame.members else results[0]
    frame.out.append(st.Jump("return"))


def _give(frame: Frame, x: Any) -> None:
    if is_void(x):
        frame.out.append(st.Evaluate(node_of(x)))
        x = None
    if frame.inlined and _is_only_return(frame):
        frame.result = frame.locals.pinned(x, "result")
        return None
    is_tuple = isinstance(x, tuple) and x and all(isinstance(member, Number) for member in x)
    if x is not None and frame.returned and frame.members != (len(x) if is_tuple else 0):
        raise LabkitError("every `return` of a helper must give the same number of values")
    if frame.inlined and (is_tuple or isinstance(x, Number)):
        return _give_inlined(frame, x)
    if is_tuple:
        frame.members, x = len(x), x[frame.member]
    if x is None:
        result = result_of(frame, {}) if RESULT in frame.locals.slots else None
        return frame.out.append(st.Jump("return", result))
    if not isinstance(x, Number):
        raise LabkitError("a helper may return a number, a tuple of numbers, or nothing")
    frame.returned = True
    return frame.out.append(st.Jump("return", result_of(frame, frame.locals.packed(RESULT, x))))


def result_of(frame: Frame, parts: dict[str, Expr]) -> Expr:
    """The slot of the result that this translation returns."""
    slots = frame.locals.slots[RESULT].slots
    slot = frame.slot if frame.slot in slots else next(iter(slots))
    return parts.get(slot, const(0, slots[slot]))


def _statement(frame: Frame, node: ast.stmt) -> None:
    if getattr(node, "orelse", None) and not isinstance(node, ast.If):
        raise LabkitError("`else` on a loop cannot be compiled")
    match node:
        case ast.Assign(targets=targets):
            value = evaluated(frame, node.value)
            value = frame.locals.pinned(value, "value") if targets[1:] else value
            for target in targets:
                _assign(frame, target, value)
        case ast.AnnAssign() if node.value:
            _assign(frame, node.target, evaluated(frame, node.value))
        case ast.AugAssign():
            _assign(frame, node.target, binary(frame, node.op, *numbers(frame, [node.target, node.value])))
        case ast.If():
            test = condition(frame, node.test)
            fails = alg.negate(frame.locals.spelled_out(test))  # before a branch changes what it reads
            before = set(frame.locals.possible)
            with frame.branch(test) as body:
                _block(frame, node.body)
            after_body, frame.locals.possible = frame.locals.possible, before
            with frame.branch(fails) as otherwise:
                _block(frame, node.orelse)
            frame.locals.possible |= after_body
            frame.out += st.when(test, tuple(body), tuple(otherwise))
            if isinstance(node.body[-1], ast.Return | ast.Continue | ast.Break):
                frame.assume(fails)
        case ast.For():
            for_range(frame, node, partial(_block, frame, node.body))
        case ast.While():
            with frame.locals.repeated(node), frame.branch() as body:
                test = condition(frame, node.test)
                body += st.when(alg.negate(test), (st.Jump("break"),))
                frame.assume(test)
                _block(frame, node.body)
            frame.out.append(st.Repeat(tuple(body)))
        case ast.Return(value=None | ast.Constant(value=None)):
            _give(frame, None)
        case ast.Return() if node.value:
            _give(frame, evaluated(frame, node.value))
        case ast.Break() | ast.Continue():
            frame.out.append(st.Jump("break" if isinstance(node, ast.Break) else "continue"))
        case ast.Expr(value=ast.Call() as call):
            result = evaluated(frame, call)
            nodes = [plain(node_of(x)) for _, x in cases_of(result)] if isinstance(result, Number) else []
            frame.out += [st.Evaluate(e) for e in nodes if isinstance(e, Call)][:1]
        case ast.Pass() | ast.Expr(value=ast.Constant()):
            pass
        case _:
            raise LabkitError(f"a `{type(node).__name__.lower()}` statement cannot be compiled")


def _block(frame: Frame, body: Sequence[ast.stmt]) -> None:
    for n, node in enumerate(body):
        frame.siblings, frame.statement = body[n:], node
        frame.python.line = node.lineno
        frame.locals.start_statement()
        try:
            _statement(frame, node)
        except LocatedError:
            raise
        except LabkitError as error:
            raise LocatedError(f"{frame.where(node)}: {str(error).rstrip('.')}.") from None
        if isinstance(node, ast.Return | ast.Break | ast.Continue):
            break
        frame.always &= not any(isinstance(inner, ast.Return) for inner in ast.walk(node))


def body_of(frame: Frame, params: dict[str, Any]) -> st.Block:
    for name, x in params.items():
        frame.locals.stores[name] += 1
        frame.locals.bind(name, as_local(x), frame.locals.stores[name] == 1)
    tree = frame.tree
    lines = [ast.copy_location(ast.Return(tree.body), tree)] if isinstance(tree, ast.Lambda) else tree.body
    _block(frame, lines)
    if frame.inlined:
        flag = Buffer(Symbol("returned", key=next(frame.locals.serial)), (), "bool", "private")
        return frame.locals.declared_in(without_returns(tuple(frame.out), load(flag)))
    body = frame.locals.without_unread_tags(frame.locals.declared_in(frame.out))
    if RESULT in frame.locals.slots and not (body and isinstance(body[-1], st.Jump)):
        return (*body, st.Jump("return", result_of(frame, {})))
    return body
