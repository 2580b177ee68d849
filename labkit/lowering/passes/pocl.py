"""Avoids the two shapes of a kernel with barriers that PoCL 3.0 compiles wrongly."""

from dataclasses import replace
from itertools import takewhile

from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.stmt import LOCAL_AXES
from labkit.ir.target import Target


def _start_at_x(kernel: st.KernelFunction) -> st.KernelFunction:
    """It may run the first work-item twice between two barriers if a group is 1 wide and several high."""
    if kernel.group_shape[0] > 1:
        return kernel
    items = sorted((b for b in kernel.grid if b.axis in LOCAL_AXES), key=lambda b: (not b.var.hi, b.axis))
    moved = [replace(bound, axis=axis) for bound, axis in zip(items, LOCAL_AXES, strict=False)]
    return replace(kernel, grid=(*(bound for bound in kernel.grid if bound not in items), *moved))


def _ends_in_a_branch(body: st.Block) -> bool:
    tail = takewhile(lambda stmt: not isinstance(stmt, st.Barrier), reversed([*st.statements(body)]))
    return any(isinstance(s, st.If) or any(e.chooses and e.reads for e in st.own_exprs(s)) for s in tail)


def _rejoin(stmt: st.Stmt) -> st.Block:
    """If the two sides of a branch leave a loop by two ways, it sends every work-item the way of the first."""
    if (
        not isinstance(stmt, st.For)
        or not effects.synchronizes(stmt.body)
        or not _ends_in_a_branch(stmt.body)
    ):
        return (stmt,)
    meet = st.Section("PoCL needs the work-items to meet again after a branch.", (st.Barrier(),))
    return (replace(stmt, body=(*stmt.body, meet)),)


def run(module: st.Module, target: Target) -> st.Module:
    def visit(kernel: st.KernelFunction) -> st.KernelFunction:
        if not effects.synchronizes(kernel.body):
            return kernel
        return _start_at_x(
            replace(kernel, body=st.transform(kernel.body, _rejoin)) if target.pocl else kernel
        )

    return module if target.gpu else module.map_kernels(visit)
