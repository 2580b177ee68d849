"""Recipes for scans: along rows, down columns, and in parts where rows or columns are too few."""

from __future__ import annotations

from labkit.ir import algebra as alg
from labkit.ir.target import Target
from labkit.recipes import reduction
from labkit.recipes.base import Pattern, StageSteps, knob_around, power_above, power_below, widest
from labkit.schedules import Schedule
from labkit.scheduling.plan import scan_in

_PART_HELP = (
    "Elements that one group scans. Two earlier kernels find where each part starts. 0 keeps it whole."
)
_RUNS_HELP = "Vectors that each work-item scans on its own, before the group combines their totals"
_CPU_COLUMNS = 1024  # side by side, so that a core reads whole pages


def _along(steps: StageSteps) -> str:
    return next(loop.name for loop in steps.loops if loop.scans)


def _in_parts(steps: StageSteps, target: Target, part: int) -> None:
    loop, _ = steps.split(_along(steps), part, "part", "k")
    steps.reorder(loop, *(other for other in steps.spatial if other != loop))
    before = steps.s.plan.stages
    steps.s = steps.s.scan_across(steps.full(loop), "group.y")
    totals, carry = (name for name in steps.s.plan.stages if name not in before)
    steps.s = reduction.pattern(steps.s, totals, target).applied(steps.s, totals, {"parts": 1})
    steps.s = pattern(steps.s, carry, target).applied(steps.s, carry, {"part": 0})


def _rows(steps: StageSteps) -> list[str]:
    return [loop.name for loop in steps.loops if not loop.scans and not loop.axis]


def _along_rows(steps: StageSteps, target: Target, vector: int, items: int, runs: int, shuffle: bool) -> None:
    steps.reorder(*(rows := _rows(steps)), turn := _along(steps))
    if items > 1:
        turn, own = steps.split(turn, items * runs * vector, "turn", "tile")
        item, own = steps.split(own, runs * vector, "item", "own")
        run, lane = steps.split(own, vector, "run", "lane")
        steps.s = steps.s.scan_across(steps.full(item), shuffle=shuffle)
        steps.unroll(run)
        steps.vectorize(lane)
    elif vector > 1:
        steps.vectorize(steps.split(turn, vector, "turn", "lane")[1])
    if rows:
        reduction.spread_rows(
            steps, target, rows, reduction.rows_in_group(target, items, steps.extent(*rows))
        )


def _down_columns(steps: StageSteps, target: Target, vector: int, items: int) -> None:
    *outer, last = sorted(_rows(steps), key=lambda loop: steps.extent(loop) > 1)
    piece, lane = steps.split(last, min(vector, steps.extent(last)), "piece", "lane")
    turn, run = steps.split(_along(steps), 8 if target.gpu else 1, "turn", "run")
    steps.reorder(*outer, piece, turn, run, lane)
    steps.unroll(run)
    steps.vectorize(lane)
    reduction.spread_results(steps, target, [*outer, piece], items)


def pattern(s: Schedule, name: str, target: Target) -> Pattern:
    steps = StageSteps(s, name)
    node, along = scan_in(steps.stage.definition.body), _along(steps)
    assert node
    later = [loop for loop in steps.loops[steps.spatial.index(along) + 1 :] if loop.var.hi]
    count = steps.extent(*_rows(steps))
    length = steps.extent(along) if steps.is_fixed(along) or count > 1 else 1 << 24
    lanes = max(target.vector_bytes // max(widest(node.dtype), 4), 1)
    even = alg.multiple_of((later[-1] if later else steps.stage.loops[along]).var.extent, lanes)
    if later:
        vector = (
            (lanes if even else 1)
            if target.gpu
            else min(_CPU_COLUMNS, power_above(count / target.compute_units))
        )
        knobs = reduction.sharing_knobs(target, min(128, target.max_items), vector, along_rows=False)
        wanted = (
            target.compute_units * (1024 if target.gpu else lanes) * (vector if target.gpu else 1) // count
        )
        least = 64
    else:
        vector = lanes if target.gpu and (even or count == 1) and length >= 16 else 1
        items = (
            min(
                power_above(length / vector / 2),
                256 if count > 1 or length > 1 << 16 else 512,
                target.max_items,
            )
            if target.gpu and length >= 16
            else 1
        )
        knobs = reduction.sharing_knobs(target, items, vector, along_rows=True)
        if target.gpu:
            knobs["runs"] = knob_around(2, [1, 2, 4], _RUNS_HELP)
        wanted = (
            target.compute_units
            * (128 if target.gpu else 4)
            // count
            * (count < target.compute_units * (2 if target.gpu else 1))
        )
        least = 8 * items * vector if target.gpu else 1 << 16
    if length >= 256:
        part = max(power_below(length / max(wanted, 1)), least)
        sizes = [n for n in (0, 64, 256, 1024, 4096, 16384, 65536) if n < length]
        knobs["part"] = knob_around(part if part * 4 <= length else 0, sizes, _PART_HELP)

    def apply(
        steps: StageSteps, vector: int, items: int = 1, runs: int = 1, part: int = 0, shuffle: bool = False
    ) -> None:
        if part:
            _in_parts(steps, target, part)
        if later:
            _down_columns(steps, target, vector, items)
        else:
            _along_rows(steps, target, vector, items, runs, shuffle)

    return Pattern(knobs, apply)
