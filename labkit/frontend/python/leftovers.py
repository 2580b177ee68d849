"""Removes what translation made in case it was needed: tags that nothing reads, and helpers that nothing calls."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping

from labkit.frontend.python.ints import Guard, guard_function
from labkit.ir import stmt as st
from labkit.ir.expr import Buffer, Call, Expr, Load, Name, find, walk


def without_unread(body: st.Block, tags: Container[str]) -> st.Block:
    def tag_set_by(stmt: st.Stmt) -> str | None:
        match stmt:
            case st.Let(name=Name(name=name)) | st.Store(to=Load(buffer=Buffer(name=name))):
                return name if name in tags else None
            case st.Declare(buffer=Buffer(name=name)) if name in tags:
                return name
        return None

    reads: dict[str | None, set[str]] = {None: set()}
    for stmt in st.statements(body):
        nodes = (node for e in st.own_exprs(stmt) for node in walk(e, lambda node: node.reads))
        variables = (node for node in nodes if isinstance(node, Name | Load))
        names = (node.name if isinstance(node, Name) else node.buffer.name for node in variables)
        reads.setdefault(tag_set_by(stmt), set()).update(names)
    needed: set[str | None] = {None}
    while more := set[str | None]().union(*(reads.get(name, ()) for name in needed)) - needed:
        needed |= more
    return st.transform(body, lambda stmt: (stmt,) if tag_set_by(stmt) in needed else ())


def functions_called(roots: Iterable[Expr], made: Mapping[str, st.Function]) -> tuple[st.Function, ...]:
    """Each comes after those that it calls."""
    guards: dict[str, st.Function] = {}
    called: set[str] = set()
    waiting = list(roots)
    while waiting:
        for call in find(waiting.pop(), Call):
            if isinstance(call, Guard):
                guards[call.function] = guard_function(call)
            elif call.function not in called:
                called.add(call.function)
                waiting += st.exprs(made[call.function].body)
    return (*guards.values(), *(function for name, function in made.items() if name in called))
