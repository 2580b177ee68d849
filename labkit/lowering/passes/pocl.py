"""Avoids the two shapes of a kernel with barriers that PoCL 3.0 compiles wrongly."""

from dataclasses import replace

from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.stmt import LOCAL_AXES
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


def _rejoined(kernel: st.KernelFunction) -> st.KernelFunction:
    """After a `continue` that only some work-items take, they cannot meet."""
    kernel = replace(kernel, body=st.transform(kernel.body, _rejoin))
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
