"""What a body handles besides numbers: the arrays, objects and functions that it captures."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any, TypeGuard

from labkit.errors import LabkitError
from labkit.frontend.python import capture
from labkit.frontend.python.arithmetic import Arithmetic
from labkit.frontend.python.capture import Captures, Path
from labkit.frontend.python.ints import SMALL, Ranged
from labkit.frontend.python.kinds import Number
from labkit.frontend.values import Value, node_of
from labkit.ir import dtypes
from labkit.ir.expr import Buffer, Const, Expr


@dataclass(frozen=True)
class Captured:
    """A captured object, tuple, list, dict, string, function or module."""

    path: Path


@dataclass(frozen=True)
class Subarray:
    """A captured, local or private array, with its leading indices if some are given."""

    buffer: Buffer
    indices: tuple[Expr, ...] = ()


def is_void(x: Any) -> bool:
    """Whether `x` is the call of a helper that returns nothing."""
    return isinstance(x, Value) and node_of(x).dtype == "void"


def is_number(x: Any) -> TypeGuard[Number]:
    return isinstance(x, Number) and not is_void(x)


def captured(captures: Captures, path: Path) -> Any:
    """What a captured value is to the body."""
    x = captures.values[path]
    if not capture.is_array(x) and not isinstance(x, capture.NUMBERS):
        return Captured(path)
    if getattr(getattr(x, "dtype", None), "kind", "") == "c":
        raise LabkitError("complex numbers have no arithmetic here. Use two real arrays")
    if captures.is_constant(path):
        return Arithmetic(captures.python_int, captures.python_float).literal(
            x.default if isinstance(x, capture.Tunable) else x
        )
    part = captures.part(path)
    if isinstance(part, Buffer):
        return Subarray(part)
    if type(x) is int and abs(x) <= SMALL:
        return Ranged(part, (-SMALL, SMALL))
    return Value(part, type(x) in (bool, int, float))


def dtype_of(captures: Captures, x: Any) -> str:
    """The type that a string, a numpy type or an array's `dtype` names."""
    if isinstance(x, Number | Subarray | tuple):
        raise LabkitError("a type is wanted here, such as 'float32', np.int32 or x.dtype")
    return dtypes.named(captures.values[x.path] if isinstance(x, Captured) else x)


def members_of(captures: Captures, x: Any) -> tuple[Any, ...]:
    if isinstance(x, tuple):
        return x
    if isinstance(x, Captured) and isinstance(items := captures.values[x.path], tuple | list):
        return tuple(captured(captures, captures.follow(x.path, "item", n)) for n in range(len(items)))
    raise LabkitError("only a tuple or a list can be unpacked or indexed here. Use an array")


def item_of(captures: Captures, x: Any, key: Any) -> Any:
    """`x[key]`, for a tuple, a list or a dict. The key is a string, or a number that must be constant."""
    if isinstance(key, Captured) and isinstance(text := captures.values[key.path], str):
        key = text
    elif isinstance(key, Value) and isinstance(node := node_of(key), Const) and key.dtype.kind in "biu":
        key = int(node.value)
    if isinstance(x, Captured) and isinstance(entries := captures.values[x.path], dict):
        if not isinstance(key, str | int) or key not in entries:
            raise LabkitError(
                f"this dict takes a constant key, such as {', '.join(map(repr, list(entries)[:4]))}. "
                "For a computed one, use an array"
            )
        return captured(captures, captures.follow(x.path, "item", key))
    members = members_of(captures, x)
    if not isinstance(key, int) or not -len(members) <= key < len(members):
        raise LabkitError(
            f"this tuple takes a constant index below {len(members)}. For a computed one, use an array"
        )
    return members[key]


def routine_at(captures: Captures, path: Path) -> Path | None:
    """The Python function that runs when the value at `path` is called."""
    x = captures.values[path]
    if capture.is_routine(x):
        return None if x.__module__ and x.__module__.partition(".")[0] in ("numpy", "labkit") else path
    call = inspect.getattr_static(type(x), "__call__", None)
    is_object = not isinstance(x, type) and capture.is_routine(call)
    return captures.follow(path, "attr", "__call__") if is_object else None
