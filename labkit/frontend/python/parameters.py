"""How arguments reach a helper. Numbers are passed at run time; arrays and objects are fixed in translation."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from labkit.errors import LabkitError
from labkit.frontend.python.arithmetic import Arithmetic
from labkit.frontend.python.ints import span_of
from labkit.frontend.python.kinds import Mixed, Number, Slots, as_kind
from labkit.frontend.python.objects import Subarray, is_void
from labkit.frontend.values import Value, is_weak, node_of
from labkit.ir.dtypes import INDEX
from labkit.ir.expr import Expr, Name, Var


@dataclass(frozen=True)
class _Packed:
    """A parameter whose type depends on the path that the caller took."""

    slots: Slots
    names: tuple[Name, ...]


def as_argument(python: Arithmetic, x: Any) -> Any:
    if isinstance(x, tuple):
        return tuple(as_argument(python, member) for member in x)
    if isinstance(x, Mixed):
        return python.storable(x)
    return python.nameable(x) if isinstance(x, Value) else x


def as_parameter(name: str, x: Any) -> Any:
    """What an argument looks like from inside the helper."""
    if isinstance(x, tuple):
        return tuple(as_parameter(f"{name}{n}", member) for n, member in enumerate(x))
    if isinstance(x, Subarray):
        return Subarray(x.buffer, tuple(Name(f"{name}_at{n}", INDEX) for n in range(len(x.indices))))
    if not isinstance(x, Number):
        return x
    if is_void(x):
        raise LabkitError("a helper that returns nothing cannot give an argument")
    slots = Slots().including(x)
    if isinstance(x, Mixed):
        return _Packed(slots, tuple(Name(name + slots.suffix(s), dtype) for s, dtype in slots.slots.items()))
    node = node_of(x)
    if isinstance(node, Var) and not node.extent.vars and not node.extent.reads:
        return Value(Var(name, node.extent))  # its range comes along, and with it the proofs about it
    return as_kind(Name(name, node.dtype), *slots.kinds[0])


def as_local(parameter: Any) -> Any:
    if isinstance(parameter, _Packed):
        names = dict(zip(parameter.slots.slots, parameter.names, strict=True))
        return parameter.slots.unpack(names.__getitem__)
    return tuple(map(as_local, parameter)) if isinstance(parameter, tuple) else parameter


def passed(values: Iterable[Any]) -> Iterator[Expr]:
    """The parts of arguments, or of parameters, that are passed at run time."""
    for x in values:
        if isinstance(x, Subarray):
            yield from x.indices
        elif isinstance(x, tuple):
            yield from passed(x)
        elif isinstance(x, Mixed):
            yield from Slots().including(x).pack(x).values()
        elif isinstance(x, _Packed):
            yield from x.names
        elif isinstance(x, Value):
            yield node_of(x)


def signature_of(parameter: Any) -> object:
    """Equal for two calls that can share one translation."""
    if isinstance(parameter, tuple):
        return tuple(map(signature_of, parameter))
    if isinstance(parameter, Value):
        return node_of(parameter), is_weak(parameter), span_of(parameter)
    return parameter
