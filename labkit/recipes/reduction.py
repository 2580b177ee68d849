"""Recipes for reductions: along rows, down columns, over a whole array, and fused with their consumer."""

from __future__ import annotations

from labkit.ir.dtypes import itemsize
from labkit.ir.expr import Load, find
from labkit.ir.target import Target
from labkit.recipes.base import ITEMS_HELP, Pattern, StageSteps, knob_around, power_above, power_below
from labkit.schedules import Schedule
from labkit.scheduling.knobs import Knob
from labkit.scheduling.plan import main_reductions

_LONG = 64  # a shorter reduction is not worth sharing out
_MOST_MEMBERS = 32  # of a fused row: each is placed by a pass over the whole kernel
_MOST_COPIES = 32  # a GPU computes a member again for each column that reads it, and these multiply


def _share_row(steps: StageSteps, target: Target, items: int, vector: int) -> None:
    """The lanes of a vector, and on a GPU the items of a group, each take a share of the reduction."""
    piece, lane = steps.split(steps.fuse(steps.reducing, "k"), vector, "piece", "lane")
    if target.gpu and items > 1:
        turn, item = steps.split(piece, items, "turn", "item")
        steps.reduce_across(item)
        if steps.is_fixed(turn) and steps.extent(turn) <= 16:
            steps.unroll(turn)
    steps.vectorize(lane)


def _finish(steps: StageSteps, target: Target, along_rows: bool, items: int, vector: int) -> None:
    spatial = steps.spatial
    if along_rows:
        items = min(items, power_above(steps.extent(*steps.reducing)))
        _share_row(steps, target, items, vector)
    elif spatial:
        vector = min(vector, power_above(steps.extent(spatial[-1])))
        rest, lane = steps.split(spatial[-1], vector, "piece", "lane")
        spatial = [*spatial[:-1], rest]
        steps.reorder(*steps.reducing, lane)
        steps.vectorize(lane)
        if steps.extent(*steps.reducing) <= 32:
            steps.unroll(*filter(steps.is_fixed, steps.reducing))
    if not spatial:
        return
    if not target.gpu:
        steps.chunk_per_group(spatial, power_below(steps.extent(*spatial) // (16 * target.compute_units)))
    elif along_rows and items > 1:
        steps.bind({steps.fuse(spatial, "row"): "group.x"})
    else:
        steps.item_per_pass(spatial, min(items, power_above(steps.extent(*spatial))))


def _row_defaults(target: Target, length: int, width: int) -> tuple[int, int]:
    """Default items and lanes for a row of `length` elements."""
    lanes = max(target.vector_bytes // width, 1)
    if not target.gpu:
        return 1, min(4 * lanes, 64, power_below(length))
    lanes = min(lanes, 4) if length % min(lanes, 4) == 0 else 1
    return min(max(power_below(length // (4 * lanes)), 32), 256, target.max_items), lanes


def _sharing_knobs(target: Target, items: int, vector: int, along_rows: bool) -> dict[str, Knob]:
    lanes = "Elements of a row taken at a time" if along_rows else "Results that one item works on at once"
    knobs = {"vector": knob_around(vector, [1, 2, 4, 8, 16], lanes)}
    if target.gpu:
        group = "Work-items that share each row" if along_rows else ITEMS_HELP
        knobs["items"] = knob_around(items, [32, 64, 128, 256, 512], group)
    return knobs


def pattern(s: Schedule, name: str, target: Target) -> Pattern:
    steps = StageSteps(s, name)
    length, outputs = steps.extent(*steps.reducing), steps.extent(*steps.spatial)
    found = main_reductions(steps.stage.definition.body)
    reads = [at for at in steps.accesses()[1:] if at.vars & set(steps.reducing)]
    source = max(reads, key=lambda at: len(at.vars), default=None)
    width = max(itemsize(node.dtype) for node in found)
    along_rows = length >= _LONG and (
        outputs == 1 or source is None or steps.stride(source, steps.reducing[-1]) == 1
    )
    if along_rows:
        items, vector = _row_defaults(target, length, width)
        busy = outputs
    else:
        items = min(128, target.max_items) if target.gpu else 1
        last = steps.extent(*steps.spatial[-1:])
        vector = max(target.vector_bytes // width, 1) * (1 if target.gpu else 4 if length < _LONG else 128)
        # A CPU sums whole pages.
        vector = min(vector, power_above(last)) if not target.gpu or last % vector == 0 else 1
        busy = -(-outputs // (items * vector))
    # With too few results to fill the device, the reduction is cut into parts that a second kernel joins.
    wanted = (8 if target.gpu else 2) * target.compute_units
    can_part = len(found) == 1 and length >= 4 * _LONG and steps.is_fixed(*steps.reducing)
    least = 16 * items * vector if along_rows else _LONG
    parts = power_below(min(wanted // busy, length // least)) if can_part else 1

    def apply(steps: StageSteps, vector: int, items: int = 1, parts: int = 1) -> None:
        if parts > 1:
            stride = items * vector if along_rows else 1
            each = -(-length // (parts * stride)) * stride
            part, _ = steps.split(steps.fuse(steps.reducing, "k"), each, "part", "k")
            steps.s = steps.s.partial(steps.full(part))
            names = list(steps.s.plan.stages)
            first = StageSteps(steps.s, names[names.index(name) - 1])
            _finish(first, target, along_rows, items, vector)
            steps.s = first.s
            _finish(steps, target, outputs < _LONG, items, 1)
        else:
            _finish(steps, target, along_rows, items, vector)

    knobs = _sharing_knobs(target, items, vector, along_rows)
    if can_part:
        meaning = (
            "Pieces that each reduction is cut into. They run side by side, and a second kernel joins them."
        )
        knobs["parts"] = knob_around(parts, [1, 4, 16, 64, 256, 1024], meaning)
    return Pattern(knobs, apply)


def row_members(s: Schedule, name: str) -> list[str]:
    """The stages that can run inside the loop over `name`'s rows, as softmax's do. Consumers come first."""
    plan = s.plan
    stage = plan.stages[name]
    shape = stage.definition.buffer.shape
    if not shape or not _LONG <= shape[-1].hi <= 32768 or main_reductions(stage.definition.body):
        return []
    members, waiting = [name], set(stage.reads)
    rows = len(shape) - 1
    copies = 1
    while waiting and len(members) <= _MOST_MEMBERS:
        latest = max(waiting, key=plan.position.__getitem__)
        waiting.remove(latest)
        if latest not in plan.stages:
            break  # only inputs are left
        other, readers = plan.stages[latest], plan.readers[latest]
        if latest in plan.algorithm.output_names or any(reader.name not in members for reader in readers):
            continue
        own, found = other.definition.buffer.shape, main_reductions(other.definition.body)
        if found:
            fits = own == shape[:-1] and [axis.extent for axis in found[0].axes] == [shape[-1]]
        else:
            fits = own == shape
        reads = [
            (at, reader.definition.axes)
            for reader in readers
            for at in find(reader.definition.body, Load)
            if at.buffer.name == latest
        ]
        if not fits or any(at.args[:rows] != axes[:rows] for at, axes in reads):
            continue
        copies *= len({at.args[rows:] for at, _ in reads})
        if copies > _MOST_COPIES:
            break
        members.append(latest)
        waiting.update(other.reads)
    reduces = any(main_reductions(plan.stages[member].definition.body) for member in members)
    return members[1:] if reduces and len(shape) > 1 else []


def fused_rows(s: Schedule, name: str, members: list[str], target: Target) -> Pattern:
    stages = s.plan.stages
    shape = stages[name].definition.buffer.shape
    width = max(itemsize(stages[member].definition.buffer.dtype) for member in members)
    items, vector = _row_defaults(target, int(shape[-1].hi), max(width, 4))
    # A guarded turn waits for its own read, so a ragged row takes about 3.
    if target.gpu and shape[-1].hi % (items * vector):
        items = min(max(items, power_above(shape[-1].hi / (3 * vector))), 512, target.max_items)
    between = [member for member in members if not main_reductions(stages[member].definition.body)]
    # A CPU keeps a row of each stage between. A GPU computes it again, which costs less than the memory.
    keeps = not target.gpu and shape[-1].hi * width * len(between) <= target.private_bytes // 2

    def apply(steps: StageSteps, vector: int, items: int = 1) -> None:
        if between and not keeps:
            steps.s = steps.s.inline(*between)
        *rows, column = steps.spatial
        piece, lane = steps.split(column, min(vector, 16), "piece", "lane")
        if target.gpu:
            turn, item = steps.split(piece, items, "turn", "item")
            row = steps.fuse(rows, "row")
            steps.bind({row: "group.x", item: "local.x"})
            if steps.extent(turn) <= 16:
                steps.unroll(turn)
        else:
            row = steps.chunk_per_group(rows, power_below(steps.extent(*rows) // (16 * target.compute_units)))
        steps.vectorize(lane)
        for member in members:
            if member not in between:
                inner = StageSteps(steps.s, member)
                _share_row(inner, target, items, vector)
                steps.s = inner.s
            if member not in between or keeps:
                lanes = min(vector, 16) if member in between else 1
                steps.cache(member, "private", row, lanes, computed=True)

    return Pattern(_sharing_knobs(target, items, vector, along_rows=True), apply)
