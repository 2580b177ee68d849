"""Avoids the shapes of a kernel with barriers that PoCL 3.0 compiles wrongly."""

from dataclasses import replace
from itertools import count, groupby

from labkit.ir import algebra as alg
from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.expr import ZERO, Buffer, Expr, Load, Name
from labkit.ir.stmt import LOCAL_AXES
from labkit.ir.symbol import Symbol
from labkit.ir.target import Target
from labkit.ir.uniformity import reached_by_some

_MEET = "PoCL needs the work-items to meet again after this branch."


def _start_at_x(kernel: st.KernelFunction) -> st.KernelFunction:
    """It may run the first work-item twice between two barriers if a group is 1 wide and several high."""
    if kernel.group_shape[0] > 1:
        return kernel
    items = sorted((b for b in kernel.grid if b.axis in LOCAL_AXES), key=lambda b: (not b.var.hi, b.axis))
    moved = [replace(bound, axis=axis) for bound, axis in zip(items, LOCAL_AXES, strict=False)]
    return replace(kernel, grid=(*(bound for bound in kernel.grid if bound not in items), *moved))


def _with_meetings(stmt: st.Stmt) -> st.Block:
    if isinstance(stmt, st.Section):
        return (replace(stmt, body=tuple(new for old in stmt.body for new in _with_meetings(old))),)
    inner = st.statements((stmt,)) if isinstance(stmt, st.If) else ()
    loops = any(isinstance(s, st.Repeat) or (isinstance(s, st.For) and s.mode != "unroll") for s in inner)
    return (stmt, st.Section(_MEET, (st.Barrier(),))) if loops else (stmt,)


def _rejoin(stmt: st.Stmt) -> st.Block:
    """In a loop with a barrier, it may send every work-item the first one's way after a branch that holds a loop."""
    if isinstance(stmt, st.For | st.Repeat) and effects.synchronizes(stmt.body):
        return (replace(stmt, body=tuple(new for old in stmt.body for new in _with_meetings(old))),)
    return (stmt,)


def _as_variables(block: st.Block) -> tuple[st.Block, st.Block]:
    """Declarations of all that a block defines, and the rest of it. It can then be cut into several scopes."""
    declared: list[st.Stmt] = []
    variables: dict[Expr, Expr] = {}

    def visit(stmt: st.Stmt) -> st.Block:
        match stmt:
            case st.Section():
                return (replace(stmt, body=tuple(new for old in stmt.body for new in visit(old))),)
            case st.Declare():
                declared.append(stmt)
                return ()
            case st.Let(name=name) | st.Atomic(old=Name() as name):
                at = variables[name] = Load(
                    Buffer(name.name, (), name.dtype, "private", name.lanes), (), name.lanes
                )
                declared.append(st.Declare(at.buffer))
                if isinstance(stmt, st.Let):
                    return (st.Store(at, stmt.value),)
                old = Name(Symbol("old", key=name.name), name.dtype)
                return replace(stmt, old=old), st.Store(at, old)
        return (stmt,)

    rest = tuple(new for old in block for new in visit(old))
    return tuple(declared), st.map_exprs(rest, lambda e: alg.replace(e, variables, simplify=False))


def _only_if(test: Expr, block: st.Block) -> st.Block:
    """Every barrier outside a loop is passed, and all else is done only if `test` holds."""
    out: list[st.Stmt] = []
    for synchronizes, run in groupby(block, lambda stmt: effects.synchronizes((stmt,))):
        for stmt in run if synchronizes else st.when(test, tuple(run)):
            match stmt:
                case st.Section():
                    stmt = replace(stmt, body=_only_if(test, stmt.body))
                case st.For():
                    stmt = replace(stmt, stop=alg.where(test, st.own_exprs(stmt)[0], ZERO))
                case st.Repeat():
                    stmt = st.Repeat((st.If(alg.negate(test), (st.Jump("break"),)), *stmt.body))
            out.append(stmt)
    return tuple(out)


def _without_branches_round_barriers(body: st.Block) -> st.Block:
    """Where such a branch ends, it may send every work-item the first one's way at an `if` nearby."""
    serial = count()

    def visit(stmt: st.Stmt) -> st.Block:
        if not isinstance(stmt, st.If) or not effects.synchronizes((stmt,)):
            return (stmt,)
        taken = Name(Symbol("taken", key=next(serial)), "bool")
        out: st.Block = (st.Let(taken, stmt.test),)
        for test, side in ((taken, stmt.body), (alg.negate(taken), stmt.otherwise)):
            declared, rest = _as_variables(side)
            out += declared + _only_if(test, rest)
        return (st.Section("PoCL needs the barriers of this branch outside it.", out),)

    return st.transform(body, visit)


def _rejoined(kernel: st.KernelFunction) -> st.KernelFunction:
    """After a `continue` that only some work-items take, they cannot meet."""
    body = _without_branches_round_barriers(kernel.body) if kernel.own_barriers else kernel.body
    kernel = replace(kernel, body=st.transform(body, _rejoin))
    apart = reached_by_some(kernel) if kernel.own_barriers else ()

    def reached(stmt: st.Stmt) -> st.Block:
        is_meeting = isinstance(stmt, st.Section) and stmt.comment == _MEET
        return () if is_meeting and id(stmt) in apart else (stmt,)

    return replace(kernel, body=st.transform(kernel.body, reached))


def run(module: st.Module, target: Target) -> st.Module:
    def visit(kernel: st.KernelFunction) -> st.KernelFunction:
        if not effects.synchronizes(kernel.body):
            return kernel
        return _start_at_x(_rejoined(kernel) if target.pocl else kernel)

    return module if target.gpu else module.map_kernels(visit)
