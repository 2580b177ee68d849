"""What the recipes for contractions share: the view as matrices, packed operands, and a sum in parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from labkit.errors import ScheduleError
from labkit.ir import algebra as alg
from labkit.ir.target import Target
from labkit.recipes import costs, reduction, reuse
from labkit.recipes.base import Pattern, StageSteps, knob_around, stride_of
from labkit.recipes.reuse import Contraction, Operand
from labkit.scheduling.knobs import Knob


def term_cost(c: Contraction, target: Target) -> float:
    """Instructions for one term, beside its reads. A bare product takes 1."""
    converting = sum(alg.cast(at, c.terms[0].dtype) is not at for o in c.operands for at in o.reads)
    return max(sum(costs.arithmetic(term, target, reads=0) for term in c.terms) - converting, 1)


def as_matrices(
    steps: StageSteps, c: Contraction, rows: list[str], columns: list[str]
) -> tuple[list[str], str, str, str]:
    """Fuses the loops into a batch, if there is one, and rows, columns and the reduction."""
    rows, columns = rows or [steps.unit("row")], columns or [steps.unit("column")]
    reducing = in_memory_order(steps, c)
    steps.reorder(*c.batch, *rows, *columns, *reducing)
    batch = [steps.fuse(c.batch, "batch")] if c.batch else []
    return batch, steps.fuse(rows, "row"), steps.fuse(columns, "column"), steps.fuse(reducing, "k")


def in_memory_order(steps: StageSteps, c: Contraction) -> list[str]:
    return sorted(steps.reducing, key=lambda loop: all(stride_of(o.reads[0], loop) == 1 for o in c.operands))


def pack(steps: StageSteps, operand: Operand, order: Sequence[str], vector: int) -> None:
    """An earlier kernel lays an operand out tile by tile, with zeros past its edges."""
    used = {name for axis in operand.vars for name in steps.stage.loops.values[axis].vars}
    axes = [loop.name for loop in steps.loops if loop.var.name in used and loop.var.extent.hi != 1]
    steps.s = steps.s.cache_read(operand.name, "global", vector=vector)
    steps.s = steps.s.transpose_cache(operand.name, [axes.index(loop) for loop in order if loop in axes])


def can_pack(steps: StageSteps, operand: Operand, members: frozenset[str]) -> bool:
    """A packed copy serves one plain read of a stored tensor, in every stage that reads it."""
    plain = len(operand.reads) == 1 and not operand.indirect and operand.vars <= set(steps.stage.loops.values)
    return (
        plain and len(steps.s.plan.readers[operand.buffer.name]) == 1 and operand.buffer.name not in members
    )


def with_parts(
    c: Contraction, target: Target, knobs: dict[str, Knob], apply: Callable[..., None], parts: int
) -> Pattern:
    """Adds a knob that cuts the reduction, if `parts` is more than 1. `apply` takes the contraction too."""

    def in_parts(steps: StageSteps, parts: int = 1, **setting: Any) -> None:
        if parts <= 1:
            apply(steps, c, **setting)
            return
        steps.reorder(*in_memory_order(steps, c))
        (first,) = reduction.in_parts(steps, target, parts, setting["depth"])
        with steps.of(first) as inner:
            if not (own := reuse.contraction(inner.stage)) or len(own.operands) != len(c.operands):
                raise ScheduleError(f"the parts of {steps.name} would have nothing to tile. Use parts=1.")
            apply(inner, own, **setting)

    if parts > 1:
        knobs = knobs | {"parts": knob_around(parts, [1, 4, 16, 64, 256], reduction.PARTS_HELP)}
    return Pattern(knobs, in_parts)
