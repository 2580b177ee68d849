"""Removes what translation made in case it was needed: tags that nothing reads, and helpers that nothing calls."""

from __future__ import annotations

from collections.abc import Mapping

from labkit.frontend.python.ints import guard_function
from labkit.frontend.python.kinds import TAG_SUFFIX
from labkit.ir import stmt as st
from labkit.ir.expr import Call, Expr, Load, Name, find, walk


def _tag_set_by(stmt: st.Stmt) -> str | None:
    match stmt:
        case st.Let(name=Name(name=name)):
            pass
        case st.Store(to=Load(buffer=buffer)) | st.Declare(buffer=buffer) if buffer.scope == "private":
            name = buffer.name
        case _:
            return None
    return name if name.endswith(TAG_SUFFIX) else None


def without_unread_tags(body: st.Block) -> st.Block:
    reads: dict[str | None, set[str]] = {None: set()}
    for stmt in st.statements(body):
        nodes = (node for e in st.own_exprs(stmt) for node in walk(e, lambda node: node.reads))
        names = (
            n.name if isinstance(n, Name) else n.buffer.name for n in nodes if isinstance(n, Name | Load)
        )
        reads.setdefault(_tag_set_by(stmt), set()).update(names)
    needed: set[str | None] = {None}
    while more := set[str | None]().union(*(reads.get(name, ()) for name in needed)) - needed:
        needed |= more
    return st.transform(body, lambda stmt: (stmt,) if _tag_set_by(stmt) in needed else ())


def functions_called(entry: Expr, made: Mapping[str, st.Function]) -> tuple[st.Function, ...]:
    """Each comes after those that it calls."""
    guards: dict[str, st.Function] = {}
    called: set[str] = set()
    waiting = [entry]
    while waiting:
        for call in find(waiting.pop(), Call):
            if call.function not in made:
                guards[call.function] = guard_function(call)
            elif call.function not in called:
                called.add(call.function)
                waiting += st.exprs(made[call.function].body)
    return (*guards.values(), *(function for name, function in made.items() if name in called))
