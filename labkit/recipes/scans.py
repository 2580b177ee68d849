"""Recipes for scans: along rows, down columns, and in parts where rows or columns are too few."""

from __future__ import annotations

from typing import Any

from labkit.ir import algebra as alg
from labkit.ir.target import Target
from labkit.recipes import reduction
from labkit.recipes.base import Pattern, StageSteps, knob_around, power_above, power_below, widest
from labkit.schedules import Schedule
from labkit.scheduling.plan import scan_in

_PART_HELP = (
    "Elements that one group scans. Two earlier kernels find where each part starts. 0 keeps it whole."
)
_RUNS_HELP = "Vectors that each work-item scans. The group then combines their totals."
_RUN = 8  # rows that a work-item has on their way at once
_CPU_COLUMNS = 1024  # side by side, so that a core reads whole pages


def _along(steps: StageSteps) -> str:
    return next(loop.name for loop in steps.loops if loop.scans)


def _rows(steps: StageSteps) -> list[str]:
    return [loop.name for loop in steps.loops if not loop.scans and not loop.axis]


def _in_parts(steps: StageSteps, target: Target, part: int) -> None:
    loop, _ = steps.split(_along(steps), part, "part", "k")
    steps.reorder(loop, *(other for other in steps.spatial if other != loop))
    before = steps.s.plan.stages
    steps.s = steps.s.scan_across(steps.full(loop), "group.y")
    totals, carry = (name for name in steps.s.plan.stages if name not in before)
    steps.s = reduction.pattern(steps.s, totals, target).applied(steps.s, totals, {"parts": 1})
    steps.s = pattern(steps.s, carry, target).applied(steps.s, carry, {"part": 0})


def _with_parts(steps: StageSteps, target: Target, whole: Pattern, wanted: int, least: int) -> Pattern:
    """Adds the knob that cuts each scan into about `wanted` parts, of at least `least` elements."""
    along = _along(steps)
    length = steps.extent(along)
    length = (
        length
        if steps.is_fixed(along)
        else max(length, reduction.TYPICAL_ELEMENTS // steps.extent(*_rows(steps)))
    )
    if length < 256:
        return whole
    part = max(power_below(length / max(wanted, 1)), least)
    sizes = [n for n in (0, 64, 256, 1024, 4096, 16384, 65536) if n < length]

    def apply(steps: StageSteps, part: int, **setting: Any) -> None:
        if part:
            _in_parts(steps, target, part)
        whole.apply(steps, **setting)

    return Pattern(whole.knobs | {"part": knob_around(part * (part * 4 <= length), sizes, _PART_HELP)}, apply)


def _along_rows(steps: StageSteps, target: Target, lanes: int) -> Pattern:
    def apply(steps: StageSteps, vector: int, items: int = 1, runs: int = 1, shuffle: bool = False) -> None:
        steps.reorder(*(rows := _rows(steps)), turn := _along(steps))
        turn, lane = steps.split(turn, vector, "turn", "lane") if vector > 1 else (turn, "")
        if items > 1:
            turn, run = steps.split(turn, runs, "turn", "run") if runs > 1 else (turn, "")
            _, item = steps.split(turn, items, "turn", "item")
            steps.s = steps.s.scan_across(steps.full(item), shuffle=shuffle)
            steps.unroll(*filter(None, [run]))
        if lane:
            steps.vectorize(lane)
        if rows:
            together = reduction.rows_in_group(target, items, steps.extent(*rows))
            reduction.spread_rows(steps, target, rows, together)

    along, count, units = _along(steps), steps.extent(*_rows(steps)), target.compute_units
    if not target.gpu:
        whole = Pattern(reduction.sharing_knobs(target, 1, 1, along_rows=True), apply)
        return _with_parts(steps, target, whole, 4 * units // count if count < units else 1, 1 << 16)
    vector = lanes if count == 1 or alg.multiple_of(steps.stage.loops[along].var.extent, lanes) else 1
    items = min(power_above(steps.extent(along) / vector), 256, target.max_items)
    knobs = reduction.sharing_knobs(target, items, vector, along_rows=True)
    whole = Pattern(knobs | {"runs": knob_around(1, [1, 2, 4], _RUNS_HELP)}, apply)
    return _with_parts(
        steps, target, whole, 128 * units // count if count < 2 * units else 1, 16 * items * vector
    )


def _down_columns(steps: StageSteps, target: Target, lanes: int) -> Pattern:
    last = next(loop for loop in reversed(_rows(steps)) if steps.stage.loops[loop].var.hi)
    count, units = steps.extent(*_rows(steps)), target.compute_units

    def sharers(vector: int, items: int) -> int:
        """The items of a group that share each column, where there are too few columns to fill it."""
        return power_below(min(items * vector / steps.extent(last), steps.extent(_along(steps)) / _RUN / 4))

    def apply(inner: StageSteps, vector: int, items: int = 1) -> None:
        outer = [loop for loop in _rows(inner) if loop != last]
        piece, lane = inner.split(last, min(vector, inner.extent(last)), "piece", "lane")
        turn, run = inner.split(_along(inner), _RUN if target.gpu else 1, "turn", "run")
        inner.reorder(*outer, piece, turn, run, lane)
        inner.unroll(run)
        inner.vectorize(lane)
        if target.gpu and (team := sharers(vector, items)) > 1:
            _, sharer = inner.split(turn, team, "turn", "sharer")
            inner.s = inner.s.scan_across(inner.full(sharer), "local.y")
            items = min(items // team, inner.extent(piece))
            inner.item_per_pass([*outer, piece], items)
        else:
            reduction.spread_results(inner, target, [*outer, piece], items)

    if not target.gpu:
        vector = min(_CPU_COLUMNS, max(power_above(count / units), lanes))
        whole = Pattern(reduction.sharing_knobs(target, 1, vector, along_rows=False), apply)
        return _with_parts(steps, target, whole, 4 * units if count < units * lanes else 1, 4096)
    vector = lanes if alg.multiple_of(steps.stage.loops[last].var.extent, lanes) else 1
    items = min(128, target.max_items)
    whole = Pattern(reduction.sharing_knobs(target, items, vector, along_rows=False), apply)
    team = sharers(vector, items)
    return _with_parts(steps, target, whole, 512 * units * vector // (count * team), 8 * _RUN * team)


def pattern(s: Schedule, name: str, target: Target) -> Pattern:
    steps = StageSteps(s, name)
    node = scan_in(steps.stage.definition.body)
    assert node
    later = steps.loops[steps.spatial.index(_along(steps)) + 1 :]
    way = _down_columns if any(loop.var.hi for loop in later) else _along_rows
    return way(steps, target, max(target.vector_bytes // max(widest(node.dtype), 4), 1))
