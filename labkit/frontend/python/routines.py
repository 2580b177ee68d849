"""Translates a function, and each helper that it calls, once for each kind of argument."""

from __future__ import annotations

import ast
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

from labkit.errors import LabkitError
from labkit.frontend.python.arithmetic import Arithmetic
from labkit.frontend.python.capture import Path
from labkit.frontend.python.frame import Frame, LocatedError, NeedsInlining, Routine, TranslationUnit
from labkit.frontend.python.kinds import TAG, Number, lowered
from labkit.frontend.python.objects import Captured, captured
from labkit.frontend.python.parameters import as_argument, as_parameter, passed, signature_of
from labkit.frontend.python.statements import body_of, result_of
from labkit.frontend.python.variables import RESULT, LocalTypes
from labkit.frontend.values import Value
from labkit.ir import stmt as st
from labkit.ir.expr import Call, Expr, Name, Var

_MOST_PASSES = 200


def _settled(new_frame: Callable[[LocalTypes], Frame], params: dict[str, Any]) -> tuple[Frame, st.Block]:
    """Passes over a function until the types of its locals no longer change."""
    learned = LocalTypes()
    for _ in range(_MOST_PASSES):
        before = LocalTypes(dict(learned.slots), set(learned.set_in_loop))
        frame = new_frame(learned)
        body = body_of(frame, params)
        if learned == before:
            return frame, body
    raise LocatedError(f"{frame.where(frame.tree)}: the types of its locals do not settle. Use fewer.")


def _translate(
    unit: TranslationUnit, path: Path, params: dict[str, Any], always: bool, member: int, slot: str
) -> Routine:
    function, body = _settled(lambda learned: Frame(unit, path, learned, always, member, slot), params)
    unit.requirements |= function.requirements
    parts = function.code.co_qualname.rpartition("<locals>.")[2].split(".")
    label = "_".join(part.strip("_<>") for part in parts) + (f"_{member}" if function.members else "")
    name, returns = (
        unit.captures.unique(f"{label}_{slot}" if slot else label),
        function.locals.slots.get(RESULT),
    )
    names = tuple(node for node in passed(params.values()) if isinstance(node, Name | Var))
    dtype = result_of(function, {}).dtype if returns else None
    hints = tuple(function.locals.hints)
    unit.functions[name] = st.Function(name, names, dtype, body, takes_object=True, hints=hints)
    return Routine(name, returns, function.writes, function.members)


def _bound(
    unit: TranslationUnit, path: Path, args: Sequence[Any], keywords: dict[str, Any]
) -> dict[str, Any]:
    """The value of each parameter of a call."""
    routine = unit.captures.values[path]
    if isinstance(routine, types.MethodType):
        by_name = bool(path) and unit.captures.values[path[:-1]] is routine.__self__
        args = [Captured(path[:-1] if by_name else unit.captures.follow(path, "attr", "__self__")), *args]
    function: Any = getattr(routine, "__func__", routine)
    try:
        signature = inspect.signature(function, follow_wrapped=False)
        given = signature.bind(*args, **keywords).arguments
    except TypeError as error:
        raise LabkitError(f"{function.__qualname__} cannot take these arguments: {error}") from None
    if routine in (unit.captures.values[other[0]] for other, made in unit.made.items() if made is None):
        raise LabkitError(f"{function.__qualname__} calls itself, which a kernel cannot. Use a loop")
    for name, p in signature.parameters.items():
        if name not in given and p.default is not p.empty:
            given[name] = captured(unit.captures, unit.captures.follow(path, "default", name))
    return {name: given.get(name, ()) for name in signature.parameters}


def inline(
    unit: TranslationUnit, caller: Frame | None, path: Path, args: Sequence[Any], keywords: dict[str, Any]
) -> tuple[Frame, st.Block]:
    """The statements of a function for these very arguments. The frame has its result."""

    def new_frame(learned: LocalTypes) -> Frame:
        frame = Frame(unit, path, learned, caller.always if caller else True)
        frame.inline_in(caller)
        return frame

    given = _bound(unit, path, args, keywords)
    unit.made[path,] = None
    frame, body = _settled(new_frame, given)
    unit.made[path,] = Routine(frame.code.co_name, None, frame.writes)
    return frame, body


def call_helper(
    frame: Frame, node: ast.Call, path: Path, args: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    """The value of a call. A helper is inlined if it needs the group, or its caller's own arrays."""
    try:
        made, value = call_routine(frame.unit, path, args, keywords, frame.always and not frame.loops)
    except NeedsInlining:
        frame.require_entry()
        helper, body = inline(frame.unit, frame, path, args, keywords)
        frame.out.append(st.Section(ast.unparse(node), body))
        frame.writes |= helper.writes
        frame.requirements |= helper.requirements
        frame.locals.hints += helper.locals.hints
        return helper.result
    frame.writes |= made.writes
    if made.writes and getattr(frame.statement, "value", None) is not node:
        raise LabkitError("a helper that writes an array must be called in a statement of its own")
    is_used = isinstance(frame.statement, ast.Assign | ast.AugAssign | ast.AnnAssign)
    return frame.locals.pinned(value, "result") if made.writes and is_used else value


def call_routine(
    unit: TranslationUnit, path: Path, args: Sequence[Any], keywords: dict[str, Any], always: bool
) -> tuple[Routine, Any]:
    """Translates a function for these kinds of argument, if that is new. Gives it, and the call's value."""
    python = Arithmetic(unit.captures.python_int, unit.captures.python_float)
    given = {name: as_argument(python, x) for name, x in _bound(unit, path, args, keywords).items()}
    params = {name: as_parameter(name, x) for name, x in given.items()}
    values = tuple(lowered(node) for node in passed(given.values()))

    def translated(number: int, slot: str = "") -> Routine:
        key = (path, signature_of(tuple(params.values())), always, number, slot)
        if key not in unit.made:
            unit.made[key] = None
            try:
                unit.made[key] = _translate(unit, path, params, always, number, slot)
            except NeedsInlining:
                del unit.made[key]
                raise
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

        def read(slot: str) -> Call:
            made = translated(number, slot if returns.suffix(slot) else "")
            return Call(made.name, values, returns.slots[slot])

        return returns.unpack(read)

    made = translated(0)
    if made.members and made.writes:
        raise LabkitError(
            f"{unit.captures.values[path].__qualname__} writes an array, so it may return one number, not a tuple"
        )
    return made, tuple(map(member, range(made.members))) if made.members else member(0)


def _result_of_writer(made: Routine, args: tuple[Expr, ...]) -> Value:
    """A helper that writes may be called only once, so the caller cannot ask which kind it returned."""
    assert made.returns
    dtype, *others = (slot for slot in made.returns.slots if slot != TAG)
    if others:
        raise LabkitError(
            f"{made.name} writes an array, and returns both {dtype} and {others[0]}. Convert each result to one type"
        )
    return Value(Call(made.name, args, dtype), all(weak for (_, weak), _ in made.returns.kinds))
