"""The kernel of a body that runs in work-groups."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from labkit.frontend.python.frame import LocatedError, TranslationUnit
from labkit.ir import algebra as alg
from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.expr import Expr, Var
from labkit.ir.symbol import Symbol
from labkit.ir.uniformity import unsafe_barrier

_FAULTS = {
    "divergent": "only some work-items of a group may reach this barrier, and all must. An `if`, a loop or an "
    "earlier `return`, `break` or `continue` depends on the work-item. Move the barrier out of it, and test "
    "around the work instead.",
    "unpaired": "on every path, lk.arrive() must be followed by lk.wait(), with no other barrier between. Add the "
    "half that is missing, or use lk.barrier().",
}


def split(ranges: Sequence[Var], group: Sequence[int]) -> tuple[tuple[Var, Var], ...]:
    """For each dimension: the group's place in the range, and the work-item's in the group."""
    return tuple(
        (
            Var(Symbol(f"{var.name}_group"), alg.floordiv(var.extent, size)),
            Var(Symbol(f"{var.name}_local"), alg.index(size)),
        )
        for var, size in zip(ranges, group, strict=False)
    )


def _shares_global_memory(body: st.Block) -> bool:
    """Whether one work-item may touch a global element before a barrier, and another after it."""
    loops = (
        s for s in st.statements(body) if isinstance(s, st.For | st.Repeat) and effects.synchronizes(s.body)
    )
    repeated = tuple(loops)
    uses = Counter(at.buffer for at in effects.accesses(body + repeated))
    written = effects.writes(body) - {effects.STATUS.buffer}
    return any(uses[buffer] > 1 for buffer in written if buffer.scope == "global")


def kernel_of(
    unit: TranslationUnit, name: str, body: st.Block, hints: Sequence[st.Hint]
) -> st.KernelFunction:
    """The last dimension runs along x. An id takes the name that the body gives it."""
    labels = {e: label for label, e in reversed(hints)}
    named: dict[str, Expr] = {}
    grid = []
    for variables, axes in zip(zip(*unit.group, strict=True), (st.GROUP_AXES, st.LOCAL_AXES), strict=True):
        for var, axis in zip(variables, axes[len(variables) - 1 :: -1], strict=True):
            new = named[var.name] = Var(Symbol(labels[var], key=axis), var.extent) if var in labels else var
            grid.append(st.GridLoop(new, axis))
    hints = tuple((label, alg.substitute(e, named)) for label, e in hints)
    comment = f"Each item runs {name} once."
    kernel = st.KernelFunction(f"run_{name}", tuple(grid), body, hints, comment, own_barriers=True)
    kernel = replace(kernel, body=st.assign(body, named))
    if fault := unsafe_barrier(kernel):
        where = next(where for barrier, where in unit.barriers if barrier is fault[0])
        raise LocatedError(f"{where}: {_FAULTS[fault[1]]}")
    if not _shares_global_memory(kernel.body):
        return kernel

    def fenced(stmt: st.Stmt) -> st.Block:
        return (replace(stmt, fences_global=True) if isinstance(stmt, st.Barrier) else stmt,)

    return replace(kernel, body=st.transform(kernel.body, fenced))
