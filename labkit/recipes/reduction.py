"""Recipes for reductions that read each element once: along rows, down columns, and over a whole array."""

from __future__ import annotations

from labkit.ir import algebra as alg
from labkit.ir.expr import ONE, Load, find
from labkit.ir.reducers import PLAIN
from labkit.ir.target import Target
from labkit.recipes import costs
from labkit.recipes.base import (
    ITEMS_HELP,
    Pattern,
    StageSteps,
    knob_around,
    power_above,
    power_below,
    stride_of,
    typical_extent,
    widest,
)
from labkit.recipes.reuse import FEW
from labkit.schedules import Schedule
from labkit.scheduling.knobs import Knob, knob
from labkit.scheduling.plan import Stage, main_axes, main_reductions

PARTS_HELP = "Pieces that each reduction is cut into. They run side by side, and a second kernel joins them."
_SHUFFLE_HELP = "Combine results by shuffles. If not, all the work-items meet in local memory."
SHORT = (
    16  # a shorter reduction is not worth sharing among work-items, nor one of twice this among a CPU's lanes
)
_LONG = 64  # nor is a shorter part worth making
TYPICAL_ELEMENTS = 1 << 24
_GROUP = 128  # work-items
_ITEMS_A_UNIT = 512  # that keep a GPU's memory busy
_IN_REGISTERS = 32  # totals


def _source(stage: Stage) -> Load | None:
    """The read that brings in the most."""
    reducing = {axis.name for axis in main_axes(stage.definition.body)}
    reads = [at for at in find(stage.definition.body, Load) if at.vars & reducing]
    return max(
        reads,
        key=lambda at: costs.points(x.var.extent for x in stage.loops if x.name in at.vars),
        default=None,
    )


def runs_along_rows(stage: Stage, target: Target) -> bool:
    """Whether the reduction's neighbouring terms are neighbours in memory, and enough to be read together."""
    axes, source = main_axes(stage.definition.body), _source(stage)
    length = costs.points(axis.extent for axis in axes)
    if length < (SHORT if target.gpu else 2 * SHORT):
        one_run = len(axes) == 1 and source is not None and stride_of(source, axes[0].name) == 1
        return target.gpu and one_run and length >= 4
    if source is None or costs.points(stage.definition.buffer.shape) == 1:
        return True
    strides = {loop.name: stride_of(source, loop.name) for loop in stage.loops if loop.var.hi}
    adjacent = [name for name, stride in strides.items() if stride in (1, -1)]
    return not adjacent or any(stage.loops[name].reduces for name in adjacent)


def typical_length(steps: StageSteps, results: int) -> int:
    """A reduction whose length only a call tells is taken to be long, if it has few results."""
    length = steps.extent(*steps.reducing)
    return length if steps.is_fixed(*steps.reducing) else max(length, TYPICAL_ELEMENTS // results)


def _in_memory_order(steps: StageSteps) -> list[str]:
    source = None if steps.stage.keeps_order else _source(steps.stage)
    loops = sorted(steps.reducing, key=lambda loop: bool(source and stride_of(source, loop) in (1, -1)))
    steps.reorder(*loops)
    return loops


def share_row(steps: StageSteps, target: Target, items: int, vector: int, shuffle: bool) -> None:
    """The lanes of a vector, and on a GPU the items of a group, each take a share of the reduction."""
    *outer, last = _in_memory_order(steps)
    # Loops that do not run on from each other in memory stay apart, if the last has work for everyone.
    source = _source(steps.stage)
    if outer and source and steps.is_fixed(last) and steps.extent(last) < 4 * items * vector:
        outer, last = [], steps.fuse([*outer, last], "k")
    elif outer and (not source or stride_of(source, outer[-1]) == steps.extent(last)):
        outer, last = [], steps.fuse([*outer, last], "k")
    piece, lane = steps.split(last, vector, "piece", "lane")
    if target.gpu and items > 1:
        if steps.stage.keeps_order:  # the items meet in every turn, so each takes a longer run
            piece, run = steps.split(piece, 4, "piece", "run")
            steps.unroll(run)
        turn, item = steps.split(piece, items, "turn", "item")
        steps.reduce_across(item, shuffle=shuffle)
        steps.unroll_if_short(turn, most=16)
    steps.vectorize(lane)


def rows_in_group(target: Target, items: int, rows: int) -> int:
    most = min(_GROUP, target.max_items) // items
    return power_below(min(most, rows // (4 * target.compute_units))) if target.gpu else 1


def spread_rows(steps: StageSteps, target: Target, loops: list[str], together: int) -> str:
    """Gives rows to groups whose items share each. Gives the loop whose pass is one row."""
    if not target.gpu:
        return spread_results(steps, target, loops, 1)
    row = steps.fuse(loops, "row")
    if together == 1:
        steps.bind({row: "group.x"})
        return row
    group, row = steps.split(row, together, "group", "row")
    shared = any(loop.axis == "local.x" for loop in steps.loops)
    steps.bind({group: "group.x", row: "local.y" if shared else "local.x"})
    return row


def spread_results(steps: StageSteps, target: Target, loops: list[str], items: int) -> str:
    """Gives passes to work-items, or to cores. Gives the loop that is left of them."""
    if target.gpu:
        return steps.item_per_pass(loops, min(items, power_above(steps.extent(*loops))))
    # Rows that only a call counts may be few.
    passes = steps.extent(*loops) // (16 * target.compute_units) if steps.is_fixed(*loops) else 8
    return steps.chunk_per_group(loops, power_below(passes))


def row_defaults(steps: StageSteps, target: Target, width: int) -> tuple[int, int]:
    """Default items and lanes for a row."""
    length, rows = steps.extent(*steps.reducing), steps.extent(*steps.spatial)
    lanes = max(target.vector_bytes // width, 1)
    if not target.gpu:
        return 1, min(4 * lanes, 64, power_below(length / 4))
    lanes = next(n for n in (4, 2, 1) if n <= lanes and alg.multiple_of(steps.loops[-1].var.extent, n))
    if length < SHORT:
        return 1, lanes
    most = 1024 if 1 < rows < 8 * target.compute_units and steps.is_fixed(*steps.reducing) else 256
    # Long shares make for few rounds of combining, and the rows that only a call measures may be short.
    each = 8 if rows >= 8 * target.compute_units else 4
    items = power_above(length / (each * lanes)) if steps.is_fixed(*steps.reducing) or rows == 1 else _GROUP
    return min(max(items, 4 if lanes > 2 or length < 2 * SHORT else 8), most, target.max_items), lanes


def shuffle_knob(target: Target) -> dict[str, Knob]:
    return (
        {"shuffle": knob(False, True, default=True, help=_SHUFFLE_HELP)}
        if target.gpu and target.shuffle
        else {}
    )


def sharing_knobs(target: Target, items: int, vector: int, along_rows: bool) -> dict[str, Knob]:
    lanes = "Elements of a row taken at a time" if along_rows else "Results that one item works on at once"
    knobs = {"vector": knob_around(vector, [1, 2, 4, 8, 16], lanes)}
    if target.gpu:
        group = "Work-items that share each row" if along_rows else ITEMS_HELP
        knobs["items"] = knob_around(items, [32, 64, 128, 256, 512], group)
    return knobs | (shuffle_knob(target) if along_rows else {})


def _near(steps: StageSteps) -> list[str]:
    """Short loops whose passes all read the same part of the source, so one work-item should take them."""
    source, found = _source(steps.stage), list[str]()
    for loop in reversed(steps.spatial):
        if (
            source
            and loop not in source.vars
            and steps.is_fixed(loop)
            and 1 < steps.extent(loop, *found) <= FEW
        ):
            found.insert(0, loop)
    return found


def _takes_several_rows(steps: StageSteps, target: Target) -> bool:
    """A core fetches several long rows side by side faster than it does one."""
    if target.gpu or not steps.spatial or _near(steps) or steps.extent(*steps.reducing) < 4 * _LONG:
        return False
    return steps.extent(steps.spatial[-1]) >= 16 * FEW * target.compute_units


def _across_rows(
    steps: StageSteps, target: Target, near: list[str], items: int, vector: int, shuffle: bool
) -> None:
    if _takes_several_rows(steps, target):
        near = [steps.split(steps.spatial[-1], FEW, "rows", "row")[1]]
    spatial = [loop for loop in steps.spatial if loop not in near]
    items = min(items, power_above(steps.extent(*steps.reducing)))
    share_row(steps, target, items, vector, shuffle)
    *reducing, lane = steps.reducing
    steps.reorder(*spatial, *reducing, *near, lane)
    if spatial:
        spread_rows(steps, target, spatial, rows_in_group(target, items, steps.extent(*spatial)))
    steps.unroll(*near)


def _sharers(target: Target, pieces: int, length: int, items: int) -> int:
    """The items of a group that share each column, where the columns alone would leave a GPU idle."""
    if not target.gpu or pieces >= _ITEMS_A_UNIT * target.compute_units:
        return 1
    return power_below(min(items // min(pieces, target.warp), length // 4))


def _down_columns(steps: StageSteps, target: Target, near: list[str], items: int, vector: int) -> None:
    spatial = [loop for loop in steps.spatial if loop not in near] or [steps.unit("column")]
    last = next((loop for loop in reversed(spatial) if steps.extent(loop) > 1), spatial[-1])
    piece, lane = steps.split(last, min(vector, steps.extent(last)), "piece", "lane")
    spatial = [piece if loop == last else loop for loop in spatial]
    steps.reorder(*spatial, *steps.reducing, *near, lane)
    pieces, length = steps.extent(*spatial), steps.extent(*steps.reducing)
    if (sharers := _sharers(target, pieces, length, items)) > 1 and not steps.stage.keeps_order:
        turn, sharer = steps.split(steps.fuse(steps.reducing, "k"), sharers, "turn", "sharer")
        steps.reduce_across(sharer, "local.y")
        steps.unroll_if_short(turn, most=16)
        steps.item_per_pass(spatial, min(items // sharers, pieces))
    elif steps.extent(lane) > 2 * _IN_REGISTERS and not target.gpu:
        # Several rows go into each block of totals while it is in registers.
        block, lane = steps.split(lane, _IN_REGISTERS, "block", "lane")
        _, rows = steps.split(steps.reducing[-1], 8, "ko", "ki")
        steps.reorder(block, rows, *near, lane)
        steps.unroll(rows)
        steps.accumulate(spread_results(steps, target, spatial, items))
    else:
        plain = all(node.op in PLAIN for node in main_reductions(steps.stage.definition.body))
        steps.unroll_if_short(*steps.reducing, most=32 if plain or target.gpu else 2)
        spread_results(steps, target, spatial, items)
    steps.vectorize(lane)
    steps.unroll(*near)


def _finish(
    steps: StageSteps, target: Target, along_rows: bool, items: int, vector: int, shuffle: bool = False
) -> None:
    if along_rows or not steps.spatial:
        _across_rows(steps, target, _near(steps), items, vector, shuffle)
    else:
        _down_columns(steps, target, _near(steps), items, vector)


def in_parts(steps: StageSteps, target: Target, parts: int, granule: int, shuffle: bool = False) -> list[str]:
    """Cuts the reduction, and schedules the stage to join the parts. Gives the new stages, which make them.

    A part is a run of granules, or every so many if only a call can count them.
    """
    k = steps.fuse(steps.reducing, "k")
    if steps.is_fixed(k):
        part, _ = steps.split(k, -(-steps.extent(k) // (parts * granule)) * granule, "part", "k")
    elif steps.stage.keeps_order:
        part, _ = steps.split(k, -(-TYPICAL_ELEMENTS // (parts * granule)) * granule, "part", "k")
    else:
        part, _ = steps.split(steps.split(k, parts * granule, "turn", "k")[1], granule, "part", "k")
    before = steps.s.plan.stages
    steps.s = steps.s.partial(steps.full(part))
    results = steps.extent(*steps.spatial)
    items = min(1024 if results < 4096 and parts > 256 else 256, target.max_items) if target.gpu else 1
    _finish(steps, target, results == 1, items, 1 if target.gpu or results == 1 else 16, shuffle)
    return [name for name in steps.s.plan.stages if name not in before]


def pattern(s: Schedule, name: str, target: Target) -> Pattern:
    steps = StageSteps(s, name)
    spatial = [loop for loop in steps.spatial if loop not in _near(steps)]
    outputs = steps.extent(*spatial)
    length = typical_length(steps, outputs)
    width = max(widest(node.dtype) for node in main_reductions(steps.stage.definition.body))
    along_rows = runs_along_rows(steps.stage, target)
    if along_rows:
        items, vector = row_defaults(steps, target, width)
        totals = 2 if _takes_several_rows(steps, target) else power_above(steps.extent(*_near(steps)))
        vector = vector if target.gpu else max(vector // totals, 1)
        groups, least = outputs, 16 * vector * (items if target.gpu else 64)
    else:
        items = min(256, target.max_items) if target.gpu else 1
        last = next((loop for loop in reversed(spatial) if steps.extent(loop) > 1), None)
        extent = steps.stage.loops[last].var.extent if last else ONE
        vector = max(target.vector_bytes // width, 1) * (1 if target.gpu else 4 if length < _LONG else 512)
        # A CPU sums runs of several pages.
        vector = (
            min(vector, typical_extent(extent)) if not target.gpu or alg.multiple_of(extent, vector) else 1
        )
        sharers = _sharers(target, outputs // vector, length, items)
        groups, least = -(-outputs * sharers // (items * vector)), max(16 * sharers, _LONG)
    # With too few results to fill the device, the reduction is cut into parts that a second kernel joins.
    parts = power_below(min(8 * target.compute_units // groups, length // least))

    def apply(steps: StageSteps, vector: int, items: int = 1, parts: int = 1, shuffle: bool = False) -> None:
        if parts <= 1:
            _finish(steps, target, along_rows, items, vector, shuffle)
            return
        _in_memory_order(steps)
        granule = (items if target.gpu else 128) * vector if along_rows else 32
        for first in in_parts(steps, target, parts, granule, shuffle):
            with steps.of(first) as inner:
                _finish(inner, target, along_rows, items, vector, shuffle)

    knobs = sharing_knobs(target, items, vector, along_rows)
    if length >= 4 * _LONG:
        knobs["parts"] = knob_around(parts, [1, 4, 16, 64, 256, 1024], PARTS_HELP)
    return Pattern(knobs, apply)
