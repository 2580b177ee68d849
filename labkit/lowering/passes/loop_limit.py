"""Keeps lavapipe from cutting a loop short unnoticed.

It counts the passes of all of a work-item's loops together, and once they come to 65,535 it leaves every
loop after one pass. What is sure to get there is refused before launch. What only may get there ends with
a loop of two passes, and reports it if that makes just one.
"""

from collections.abc import Mapping
from dataclasses import replace

from labkit.errors import ScheduleError
from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.dtypes import is_float
from labkit.ir.effects import STATUS
from labkit.ir.expr import FALSE, INF, TRUE, ZERO, Call, Expr, is_op, walk
from labkit.ir.program import LOOPS_CUT, status_message
from labkit.ir.target import Target

_UNROLLED_BY_DRIVER = 32  # a loop this short may not be counted


def _fewest(block: st.Block) -> Expr:
    """Passes that the busiest work-item is sure to make, in terms of sizes."""
    total: Expr = ZERO
    for stmt in block:
        if isinstance(stmt, st.For):
            (stop,) = st.own_exprs(stmt)
            if not stop.vars and not stop.reads:
                inner = alg.add(_fewest(stmt.body), int(stop.hi > _UNROLLED_BY_DRIVER))
                total = alg.add(total, alg.mul(stop, inner))
        elif isinstance(stmt, st.Section) or (isinstance(stmt, st.If) and not stmt.test.reads):
            total = alg.add(total, _fewest(stmt.body))
    return total


def _repeats(stmt: st.Stmt) -> bool:
    """An atomic on floats is a loop too."""
    return isinstance(stmt, st.Repeat) or (isinstance(stmt, st.Atomic) and is_float(stmt.to.dtype))


def _most(block: st.Block, functions: Mapping[str, float]) -> float:
    """Work-items run side by side, so both sides of a branch count, as does a loop's last test."""
    total = 0.0
    for stmt in block:
        nodes = (node for e in st.own_exprs(stmt) for node in walk(e))
        if any(functions[n.function] if isinstance(n, Call) else is_op(n, "fmod") for n in nodes):
            return INF  # a call that loops may be printed more than once
        if isinstance(stmt, st.For):
            total += (max(st.own_exprs(stmt)[0].hi, 0) + 1) * (1 + _most(stmt.body, functions))
        else:
            total += INF if _repeats(stmt) else _most(st.children(stmt), functions)
    return total


def run(module: st.Module, target: Target) -> st.Module:
    if not (most := target.max_loop_passes):
        return module
    too_many = status_message(most, LOOPS_CUT)
    functions: dict[str, float] = {}
    for function in module.functions:
        functions[function.name] = _most(function.body, functions)
    requirements = list(module.requirements)

    def visit(kernel: st.KernelFunction) -> st.KernelFunction:
        if _most(kernel.body, functions) < most:
            return kernel
        fits = alg.less(_fewest(kernel.body), most)
        if fits is FALSE:
            raise ScheduleError(too_many)
        if fits is not TRUE:
            requirements.append(st.Requirement(fits, too_many))
        report = (alg.index(most), alg.index(LOOPS_CUT))
        probe = st.Intrinsic("report_cut_loops", (("update", STATUS),), report)
        return replace(kernel, body=(*kernel.body, probe))

    return replace(module.map_kernels(visit), requirements=tuple(requirements))
