"""The recipe for reductions whose extent comes from data, such as the rows of a sparse matrix."""

from __future__ import annotations

import math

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

_LONG_HELP = "A row with more terms than this is taken by its whole group. 0 treats all rows alike."
_ROWS_HELP = "Rows that each work-group takes"
_GROUP = 256


def pattern(s: Schedule, name: str, target: Target) -> Pattern:
    steps = StageSteps(s, name)
    node = main_reductions(steps.stage.definition.body)[0]
    ends = guard_and_term(node)[0].vars
    columns = [loop for loop in steps.spatial if loop not in ends and steps.extent(loop) > 1]
    rows = [loop for loop in steps.spatial if loop not in columns]
    width, in_order = steps.extent(*columns), steps.stage.keeps_order

    def arranged(steps: StageSteps) -> list[str]:
        steps.reorder(*rows, *columns, *steps.reducing)
        return rows

    def on_cpu(steps: StageSteps, rows: int) -> None:
        if (loops := arranged(steps)) or columns:
            if columns:
                piece, lane = steps.split(
                    columns[-1], min(power_above(steps.extent(columns[-1])), 64), "piece", "lane"
                )
                steps.vectorize(lane)
            steps.chunk_per_group(loops or [*columns[:-1], piece], rows)

    def by_columns(steps: StageSteps, items: int) -> None:
        steps.item_per_pass([*arranged(steps), *columns], items)

    def by_rows(steps: StageSteps, items: int, long: int = 0, shuffle: bool = False) -> None:
        turn = next((loop for loop in steps.reducing if loop in ends), steps.reducing[-1])
        if items > 1:
            turn, item = steps.split(turn, items, "turn", "item")
            steps.reduce_across(item, shuffle=shuffle)
        together = max(min(_GROUP, target.max_items) // items, 1) if items == 1 or not in_order else 1
        if rows:
            reduction.spread_rows(steps, target, rows, together)
        if rows and long and together > 1 and steps.extent(turn) > 1:
            steps.s = steps.s.share_long(steps.full(turn), long)

    if not target.gpu:
        # Many small groups even out rows of unlike lengths.
        chunk = power_below(steps.extent(*rows) / (64 * target.compute_units))
        return Pattern({"rows": knob_around(chunk, [1, 16, 256, 4096], _ROWS_HELP)}, on_cpu)
    if width >= 8:
        return Pattern(
            {"items": knob_around(min(128, target.max_items), [32, 64, 128, 256], ITEMS_HELP)}, by_columns
        )
    rows, columns = steps.spatial, []
    length = (
        math.prod(typical_passes(node, typical_extent).values()) if steps.is_fixed(*steps.reducing) else 32
    )
    few = steps.extent(*rows) < 16 * target.compute_units
    items = (
        min(power_below(length / 4), _GROUP if few else target.warp) if not in_order or length >= 128 else 1
    )
    knobs = {"items": knob_around(items, [1, 2, 4, 8, 16, 32, 64], "Work-items that share each row")}
    if not in_order and rows:
        knobs["long"] = knob_around(
            max(64 * items, 4 * power_above(length)), [0, 64, 256, 1024, 4096], _LONG_HELP
        )
    return Pattern(knobs | reduction.shuffle_knob(target), by_rows)
