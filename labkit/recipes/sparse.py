"""The recipe for reductions whose extent comes from data, such as the rows of a sparse matrix."""

from __future__ import annotations

import math

from labkit.ir.expr import Reduce
from labkit.ir.reducers import guard_and_term, typical_passes
from labkit.ir.target import Target
from labkit.recipes import reduction
from labkit.recipes.base import (
    ITEMS_HELP,
    Pattern,
    StageSteps,
    knob_around,
    power_above,
    power_below,
    typical_extent,
)
from labkit.schedules import Schedule
from labkit.scheduling.plan import main_reductions

_LONG_HELP = "Terms that make a row long. The whole group takes such a row. 0 treats all rows alike."
_ROWS_HELP = "Rows that each work-group takes"
_TYPICAL_ROW = 32  # where only a call tells
_GROUP = 512  # work-items; the longest row has only these


def _on_cpu(steps: StageSteps, target: Target, outer: list[str], columns: list[str]) -> Pattern:
    def apply(steps: StageSteps, rows: int) -> None:
        steps.reorder(*outer, *columns, *steps.reducing)
        loops = outer
        if columns:
            piece, lane = steps.split(
                columns[-1], min(power_above(steps.extent(columns[-1])), 64), "piece", "lane"
            )
            steps.vectorize(lane)
            loops = outer or [*columns[:-1], piece]
        if loops:
            steps.chunk_per_group(loops, rows)

    chunk = power_below(
        steps.extent(*outer) / (64 * target.compute_units)
    )  # many groups even out unlike rows
    return Pattern({"rows": knob_around(chunk, [1, 16, 256, 4096], _ROWS_HELP)}, apply)


def _by_columns(target: Target, loops: list[str]) -> Pattern:
    """Neighbouring work-items have one row, so they keep together."""

    def apply(steps: StageSteps, items: int) -> None:
        steps.reorder(*loops, *steps.reducing)
        steps.item_per_pass(loops, items)

    return Pattern({"items": knob_around(min(128, target.max_items), [32, 64, 128, 256], ITEMS_HELP)}, apply)


def _by_rows(steps: StageSteps, target: Target, node: Reduce) -> Pattern:
    rows, in_order, ends = steps.spatial, steps.stage.keeps_order, guard_and_term(node)[0].vars

    def apply(steps: StageSteps, items: int, group: int, long: int = 0, shuffle: bool = False) -> None:
        turn = next((loop for loop in steps.reducing if loop in ends), steps.reducing[-1])
        if items > 1:
            turn, item = steps.split(turn, items, "turn", "item")
            steps.reduce_across(item, shuffle=shuffle)
        # Items that keep the order meet in every turn, so the whole group must have one row.
        together = (
            1 if in_order and items > 1 else max(min(group // items, power_above(steps.extent(*rows))), 1)
        )
        if rows:
            reduction.spread_rows(steps, target, rows, together)
        if long and together > 1 and steps.extent(turn) > 1:
            steps.s = steps.s.share_long(steps.full(turn), long)

    fixed = steps.is_fixed(*steps.reducing)
    length = math.prod(typical_passes(node, typical_extent).values()) if fixed else _TYPICAL_ROW
    most = 256 if steps.extent(*rows) < 16 * target.compute_units else target.warp // 2
    items = 1 if in_order and length < 128 else min(power_below(length / 2), most)
    knobs = {
        "items": knob_around(items, [1, 2, 4, 8, 16, 32, 64], "Work-items that share each row"),
        "group": knob_around(min(_GROUP, target.max_items), [64, 128, 256, 512, 1024], ITEMS_HELP),
    }
    if rows and not in_order:
        long = max(32 * items, 4 * power_above(length))
        knobs["long"] = knob_around(long, [0, 64, 256, 1024, 4096], _LONG_HELP)
    return Pattern(knobs | reduction.shuffle_knob(target), apply)


def pattern(s: Schedule, name: str, target: Target) -> Pattern:
    steps = StageSteps(s, name)
    node = main_reductions(steps.stage.definition.body)[0]
    ends = guard_and_term(node)[0].vars
    columns = [loop for loop in steps.spatial if loop not in ends and steps.extent(loop) > 1]
    rows = [loop for loop in steps.spatial if loop not in columns]
    if not target.gpu:
        return _on_cpu(steps, target, rows, columns)
    return (
        _by_columns(target, [*rows, *columns])
        if steps.extent(*columns) >= 8
        else _by_rows(steps, target, node)
    )
