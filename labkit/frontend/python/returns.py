"""Takes each `return` out of a function that is inlined, leaving branches and breaks in its place."""

from __future__ import annotations

from labkit.ir import algebra as alg
from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.expr import FALSE, TRUE, Load


def _returns(block: st.Block) -> bool:
    return any(isinstance(stmt, st.Jump) and stmt.kind == "return" for stmt in st.statements(block))


def _always_returns(block: st.Block) -> bool:
    last = block[-1] if block else None
    if isinstance(last, st.If):
        return _always_returns(last.body) and _always_returns(last.otherwise)
    return isinstance(last, st.Jump) and last.kind == "return"


def _branch(stmt: st.If, body: st.Block, otherwise: st.Block) -> st.Block:
    return st.when(stmt.test, body, otherwise) if body else st.when(alg.negate(stmt.test), otherwise)


def _rewritten(block: st.Block, flag: Load, in_loop: bool, followed: bool) -> st.Block:
    """`followed` says whether something after the block must be skipped, which only `flag` can do."""
    first = next((n for n, stmt in enumerate(block) if _returns((stmt,))), None)
    if first is None:
        return block
    before, stmt, rest = block[:first], block[first], block[first + 1 :]

    def visit(inner: st.Block, more: st.Block = ()) -> st.Block:
        return _rewritten(inner, flag, in_loop, followed or bool(more))

    if isinstance(stmt, st.Jump):
        return (*before, *[st.Store(flag, TRUE)] * followed, *[st.Jump("break")] * in_loop)
    if not isinstance(stmt, st.If):
        loop = st.map_children(
            stmt, _rewritten, flag, True, followed or bool(rest) or _has_inner_return(stmt)
        )
        if in_loop:
            return (*before, loop, st.If(flag, (st.Jump("break"),)), *visit(rest))
        return (*before, loop, *st.when(alg.negate(flag), visit(rest)))
    if in_loop:
        return (*before, *_branch(stmt, visit(stmt.body), visit(stmt.otherwise)), *visit(rest))
    if _always_returns(stmt.body):
        return (*before, *_branch(stmt, visit(stmt.body), visit(stmt.otherwise + rest)))
    if _always_returns(stmt.otherwise):
        return (*before, *_branch(stmt, visit(stmt.body + rest), visit(stmt.otherwise)))
    branch = _branch(stmt, visit(stmt.body, rest), visit(stmt.otherwise, rest))
    return (*before, *branch, *st.when(alg.negate(flag), visit(rest)))


def _has_inner_return(loop: st.Stmt) -> bool:
    inner = st.statements(st.children(loop))
    return any(_returns((stmt,)) for stmt in inner if isinstance(stmt, st.For | st.Repeat))


def without_returns(block: st.Block, flag: Load) -> st.Block:
    """`flag` is a variable that is free to say whether the function has returned."""
    body = _rewritten(block, flag, False, False)
    is_used = flag in effects.accesses(body)
    return (st.Declare(flag.buffer), st.Store(flag, FALSE), *body) if is_used else body
