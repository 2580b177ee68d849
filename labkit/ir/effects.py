"""What each statement reads and writes. Barriers, pipelines and a kernel's parameters follow from this."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import repeat
from operator import itemgetter
from typing import Any, assert_never

import numpy as np

from labkit.ir import stmt as st
from labkit.ir.expr import ZERO, Buffer, Expr, Load, const, is_op, load, loads

# Where a kernel reports a fault. Its name is part of the format of an export.
STATUS = load(Buffer("#status", (const(4),), "int32", "global"), ZERO)
_TOGETHER = ("multiply_add", "sync_warp", "release_slot")


def of(stmt: st.Stmt) -> list[tuple[st.Use, Load]]:
    """The places that a statement touches, leaving out those of the statements inside it."""
    places: tuple[tuple[st.Use, Load], ...] = ()
    match stmt:
        case st.Store():
            places, values = (("write", stmt.to),), (stmt.value, *stmt.to.args)
        case st.Atomic():
            places, values = (("update", stmt.to),), (stmt.value, *stmt.to.args)
        case st.For() | st.If() | st.Let() | st.Evaluate() | st.Jump():
            values = st.own_exprs(stmt)
        case st.Declare(value=Expr() as value):
            places, values = (("write", Load(stmt.buffer, (), value.lanes)),), (value,)
        case st.Section() | st.Declare() | st.Repeat() | st.Barrier():
            return []
        case st.Intrinsic():
            places = stmt.places
            values = (*stmt.values, *(index for _, at in places for index in at.args))
        case _:
            assert_never(stmt)
    found: list[tuple[st.Use, Load]] = []
    checks = False
    for e in values:
        if e.reads:
            found += zip(repeat("read"), loads(e))
            checks |= e.checks
    return [*found, *places, ("write", STATUS)] if checks else [*found, *places]


touches = st.gathering(of)


def accesses(block: st.Block) -> Iterator[Load]:
    return map(itemgetter(1), touches(block))


def reads(block: st.Block) -> set[Buffer]:
    return {at.buffer for use, at in touches(block) if use != "write"}


def constants(module: st.Module) -> list[Buffer]:
    """The buffers in constant memory that are read, as lowering has typed them."""
    found = accesses(module.everything) if module.constants else ()
    return list({at.buffer: None for at in found if module.is_constant(at.buffer)})


def tables(module: st.Module) -> dict[Buffer, np.ndarray[Any, Any]]:
    held = ((buffer, module.constants[buffer.name]) for buffer in constants(module))
    return {buffer: np.frombuffer(data, buffer.dtype) for buffer, data in held if data is not None}


def writes(block: st.Block) -> set[Buffer]:
    return {at.buffer for use, at in touches(block) if use != "read"}


def by_address(block: st.Block) -> set[Load]:
    calls = (stmt for stmt in st.statements(block) if isinstance(stmt, st.Intrinsic))
    return {at for stmt in calls for _, at in stmt.places} | {stmt.to for stmt in atomics(block)}


def atomics(block: st.Block) -> list[st.Atomic]:
    return [stmt for stmt in st.statements(block) if isinstance(stmt, st.Atomic)]


def is_shuffle(stmt: st.Stmt) -> bool:
    return isinstance(stmt, st.Let) and is_op(stmt.value, "shuffle_xor")


def synchronizes(block: st.Block) -> bool:
    """Whether the work-items must go through it together."""
    return any(
        stmt.name in _TOGETHER
        if isinstance(stmt, st.Intrinsic)
        else isinstance(stmt, st.Barrier) or is_shuffle(stmt)
        for stmt in st.statements(block)
    )
