"""Translates the calls of `groups`: arrays of the kernel's own, ids, barriers and atomics."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from labkit.errors import LabkitError
from labkit.frontend.python import groups
from labkit.frontend.python.frame import Frame, NeedsConstants, span_in_source
from labkit.frontend.python.indexing import subscripted
from labkit.frontend.python.kinds import cases_of, lowered
from labkit.frontend.python.objects import Captured, Subarray, dtype_of, is_number, members_of
from labkit.frontend.values import Value, node_of
from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.dtypes import is_complex, is_float
from labkit.ir.evaluate import evaluate
from labkit.ir.expr import Buffer, Load, Name, Param, Var, find
from labkit.ir.symbol import Symbol, label_of


def _constant(frame: Frame, x: Any, need: str) -> int:
    """A captured int, or an array's size, that it depends on is then written into the source."""
    if not isinstance(x, Value) or x.dtype.kind not in "iu":
        raise LabkitError(need)
    node = frame.locals.spelled_out(lowered(node_of(x)))
    if node.reads or node.vars:
        raise LabkitError(need)
    if params := set(find(node, Param)):
        parts = frame.captures.parts.items()
        raise NeedsConstants({path for path, part in parts if params & {part, *getattr(part, "shape", ())}})
    return int(evaluate(node, {}))


def _name_given(frame: Frame, node: ast.Call, otherwise: str) -> str:
    """That which the statement assigns the call's value to."""
    statement = frame.statement
    target = getattr(statement, "targets", [getattr(statement, "target", None)])[0]
    value = getattr(statement, "value", None)
    pairs = zip([target, *getattr(target, "elts", ())], [value, *getattr(value, "elts", ())], strict=False)
    return next((to.id for to, given in pairs if given is node and isinstance(to, ast.Name)), otherwise)


def _require_group(frame: Frame, name: str) -> tuple[tuple[Var, Var], ...]:
    if not frame.unit.group:
        raise LabkitError(f"lk.{name} needs work-groups. Pass their shape, as in parallel_for(..., group=64)")
    return frame.unit.group


def _array(
    scope: Literal["local", "private"], frame: Frame, node: ast.Call, shape: Any, dtype: Any
) -> Subarray:
    if scope == "local":
        _require_group(frame, scope)
    need = (
        f"the shape of a {scope} array must be known when the kernel is built. Use whole numbers: constants, "
        "knobs, captured ints and the sizes of captured arrays"
    )
    is_list = isinstance(shape, Captured) and isinstance(frame.captures.values[shape.path], tuple | list)
    given = members_of(frame.captures, shape) if is_list or isinstance(shape, tuple) else (shape,)
    extents = tuple(_constant(frame, extent, need) for extent in given)
    if min(extents, default=0) < 1:
        raise LabkitError(f"a {scope} array needs sizes of at least 1, and this shape is {extents}")
    if is_complex(kind := dtype_of(frame.captures, dtype)):
        raise LabkitError("complex numbers have no arithmetic here. Use two real arrays")
    label = _name_given(frame, node, f"{scope}_array")
    frame.unit.sources.arrays[frame.code, span_in_source(node)[1]] = label
    buffer = Buffer(Symbol(label, key=next(frame.locals.serial)), tuple(map(alg.index, extents)), kind, scope)
    frame.out.append(st.Declare(buffer))
    return Subarray(buffer)


def _id(name: str, frame: Frame, node: ast.Call, d: Any = None) -> Value:
    group = _require_group(frame, name)
    need = f"lk.{name} takes a constant dimension below {len(group)}, counted as the body's indices are"
    number = 0 if d is None else _constant(frame, d, need)
    if not 0 <= number < len(group):
        raise LabkitError(need)
    return Value(group[number][name == "local_id"])


def _barrier(kind: Literal["full", "arrive", "wait"], frame: Frame, node: ast.Call) -> None:
    _require_group(frame, "barrier" if kind == "full" else kind)
    frame.out.append(barrier := st.Barrier(kind))
    frame.unit.barriers.append((barrier, frame.where(node)))


def _atomic(
    op: st.AtomicOp, frame: Frame, node: ast.Call, array: Any, index: Any, value: Any
) -> Value | None:
    if not isinstance(array, Subarray) or not is_number(value):
        raise LabkitError(
            f"an atomic takes an array, an index and a number, as in lk.atomic_{op[:3]}(total, 0, x[i])"
        )
    buffer, label = array.buffer, label_of(array.buffer.name)
    if buffer.scope == "private":
        raise LabkitError(f"{label} is this work-item's own, so it needs no atomic. Assign to it")
    if buffer.dtype not in st.ATOMIC_TYPES:
        raise LabkitError(
            f"{label} is {buffer.dtype}, and atomics take {', '.join(st.ATOMIC_TYPES)}. Use one of those"
        )
    if not is_float(buffer.dtype) and any(is_float(x.dtype) for _, x in cases_of(value)):
        raise LabkitError(f"{label} holds integers, and this value is a float. Convert it with int()")
    place = subscripted(frame, array, index, node)
    if isinstance(place, Subarray) or not isinstance(to := node_of(place), Load):
        raise LabkitError(f"{label} takes {len(buffer.shape)} integer indices. Pass them as a tuple")
    frame.writes |= buffer.scope == "global"
    is_used = not (isinstance(frame.statement, ast.Expr) and frame.statement.value is node)
    old = Name(Symbol(_name_given(frame, node, "old"), key=next(frame.locals.serial)), to.dtype)
    frame.out.append(
        st.Atomic(op, to, alg.canonical(frame.python.to(value, to.dtype)), old if is_used else None)
    )
    return Value(old) if is_used else None


ATOMICS: dict[Any, Callable[..., Any]] = {
    groups.atomic_add: partial(_atomic, "add"),
    groups.atomic_min: partial(_atomic, "minimum"),
    groups.atomic_max: partial(_atomic, "maximum"),
}
GROUP_CALLS: dict[Any, Callable[..., Any]] = {
    groups.local: partial(_array, "local"),
    groups.private: partial(_array, "private"),
    groups.local_id: partial(_id, "local_id"),
    groups.group_id: partial(_id, "group_id"),
    groups.barrier: partial(_barrier, "full"),
    groups.arrive: partial(_barrier, "arrive"),
    groups.wait: partial(_barrier, "wait"),
    **ATOMICS,
}


def call_group(
    frame: Frame, node: ast.Call, function: Any, args: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    frame.require_entry()
    signature = inspect.signature(function)
    try:
        given = signature.bind(*args, **keywords).arguments
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "no arguments"
        raise LabkitError(f"lk.{function.__name__}: {error}. It takes {takes}") from None
    return GROUP_CALLS[function](frame, node, **given)
