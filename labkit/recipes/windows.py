"""Filters, pooling and stencils: a tile with a halo feeds blocks of results that share their reads in registers."""

from __future__ import annotations

import math

from labkit.ir import algebra as alg
from labkit.ir.dtypes import itemsize
from labkit.ir.expr import Op, find, load
from labkit.ir.target import Target
from labkit.lowering import regions
from labkit.recipes import costs
from labkit.recipes.base import VECTOR_HELP, Pattern, StageSteps, knob_around, power_above, power_below
from labkit.recipes.reuse import FEW, Operand, Window
from labkit.schedules import Schedule
from labkit.scheduling.knobs import knob
from labkit.scheduling.plan import main_reductions

_MOST_UNROLLED = 2048  # instructions
_TAPS_AT_A_TIME = 16
_SHORT_ROW = 64
_HALO = (
    "Where a tile waits with its halo. local is loaded by the group; private, by each item for its own block."
)


def _axes(steps: StageSteps, window: Window) -> tuple[list[str], str | None, str, list[str]]:
    """The loops over planes, rows and columns, and the short ones that lie inside a column, such as colours."""
    loops, near = steps.spatial, list[str]()
    while loops[1:] and steps.is_fixed(loops[-1]) and steps.extent(loops[-1], *near) <= FEW:
        near.insert(0, loops.pop())
    column = loops.pop()
    row = next((loop for loop in reversed(loops) if loop in window.reach), None)
    return [loop for loop in loops if loop != row], row, column, near


def _is_plain(steps: StageSteps, operand: Operand) -> bool:
    """Whether it is read with no test or clamp at its edges."""
    tests = (op for op in find(steps.stage.definition.body, Op) if op.op == "where" and not op.args[0].reads)
    return not any(tests) and not any(any(find(at, Op)) for at in operand.reads)


def _row_length(steps: StageSteps, operand: Operand, loops: list[str]) -> int:
    """Of the tile that some loops read."""
    own = steps.stage.loops
    reads = [
        load(at.buffer, *(alg.substitute(index, own.values) for index in at.args)) for at in operand.reads
    ]
    length = regions.box(reads, [own[name].var for name in loops]).axes[-1].extent
    return alg.fixed(length) or 0


def _taps(
    steps: StageSteps, window: Window, longest: int, budget: float
) -> tuple[list[str], list[str], list[str]]:
    """The reduction's loops: those outside a tile, those inside that stay loops, and those that are unrolled."""
    outside = [loop for loop in steps.reducing if loop not in window.taps]
    inside = []
    for loop in (loop for loop in steps.reducing if loop in window.taps):
        if not steps.is_fixed(loop) or steps.extent(loop) > longest:
            passes = -(-steps.extent(loop) // longest)
            each = longest if not steps.is_fixed(loop) else -(-steps.extent(loop) // (8 * passes)) * 8
            far, loop = steps.split(loop, each, f"{loop}o", f"{loop}i")
            outside.append(far)
        inside.append(loop)
    if inside and steps.extent(inside[-1]) > min(2 * _TAPS_AT_A_TIME, max(budget, _TAPS_AT_A_TIME)):
        inside[-1:] = steps.split(inside[-1], _TAPS_AT_A_TIME, f"{inside[-1]}b", f"{inside[-1]}u")
        return outside, inside[:-1], inside[-1:]
    cut = next(
        n for n in range(len(inside) + 1) if steps.extent(*inside[n:]) <= budget or not inside[n + 1 :]
    )
    return outside, inside[:cut], inside[cut:]


def pattern(s: Schedule, name: str, window: Window, members: frozenset[str], target: Target) -> Pattern:
    steps = StageSteps(s, name)
    _, row, column, near = _axes(steps, window)
    width = max(4, *(itemsize(operand.buffer.dtype) for operand in window.operands))
    cost = costs.arithmetic(steps.stage.definition.body, target, reads=0) / steps.extent(*steps.reducing)
    longest = 512 if len(window.taps) < 2 and not row else 32

    def blocks(
        steps: StageSteps, rows: int, columns: int, item_rows: int, item_columns: int
    ) -> list[list[str]]:
        """Gives the loops over tiles, over a tile's blocks, over a block's results, and the three of `_taps`."""
        planes, row, column, near = _axes(steps, window)
        io, ii = steps.split(row or steps.unit("row"), rows, "io", "ii")
        y, ii = steps.split(ii, min(item_rows, rows), "y", "ii")
        jo, ji = steps.split(column, columns, "jo", "ji")
        x, jv = steps.split(ji, min(item_columns, columns), "x", "jv")
        budget = _MOST_UNROLLED / (steps.extent(ii, jv, *near) * max(cost / 2, 1)) * (1 if target.gpu else 2)
        outside, serial, unrolled = _taps(steps, window, longest, budget)
        order = [*outside, *serial, *unrolled[:-1], ii, *unrolled[-1:], *near]
        steps.reorder(*planes, io, jo, y, x, *order, jv)
        tile = steps.fuse([*planes, io, jo], "tile")
        steps.bind({tile: "group.x"})
        steps.unroll(*unrolled, ii, *near)
        steps.vectorize(jv)
        return [[tile], [y, x], [ii, jv], outside, serial, unrolled]

    def on_gpu(steps: StageSteps, halo: str, **sizes: int) -> None:
        (tile,), (y, x), (ii, jv), outside, serial, unrolled = blocks(steps, **sizes)
        steps.bind({y: "local.y", x: "local.x"})
        for operand in window.operands:
            computed = operand.name in members
            if halo == "local":
                steps.cache(operand.name, "local", outside[-1] if outside else tile, 1, computed)
                if not near and column in window.reach and steps.extent(jv) % 4 == 0:
                    # Each item reads its part of a row as whole vectors.
                    length = _row_length(steps, operand, [x, jv, *serial, *unrolled])
                    steps.s = steps.s.pad_cache(operand.name, -length % 4)
                    steps.cache(operand.name, "private", ii, 4)
            elif computed or not _is_plain(steps, operand):
                lanes = 1 if column in window.reach else steps.extent(jv)
                steps.cache(operand.name, "private", [x, *outside, *serial][-1], lanes, computed)

    def on_cpu(steps: StageSteps, vector: int, **sizes: int) -> None:
        # A tile holds what lies past the end of a row, so the last vector need not go lane by lane. With a
        # stride, or a choice at each tap, PoCL would take half a minute to compile those lanes.
        chooses = any(node.op != "add" for node in main_reductions(steps.stage.definition.body))
        whole = alg.multiple_of(steps.stage.loops[column].var.extent, vector)
        padded = (chooses or window.steps.get(column, 1) > 1) and not whole
        (tile,), _, _, outside, _, _ = blocks(steps, item_columns=vector, **sizes)
        for operand in window.operands:
            if (computed := operand.name in members) or padded or not _is_plain(steps, operand):
                steps.cache(operand.name, "private", outside[-1] if outside else tile, 8, computed)

    def footprint(rows: int, columns: int) -> int:
        extents = {loop: 1 for loop in window.reach} | {str(row): rows, column: columns}
        spans = (
            (n - 1) * window.steps.get(loop, 1) + min(window.reach.get(loop, 1), longest * 2)
            for loop, n in extents.items()
        )
        return math.prod(spans) * steps.extent(*near) * width * len(window.operands)

    height = steps.extent(row) if row else 1
    # Small windows are served as well by the L1 cache, unless they are of a stage that is dear to compute.
    area = math.prod(
        window.reach[loop] / window.steps[loop] for loop in window.reach if loop in (row, column)
    )
    dear = any(costs.arithmetic(s.plan.stages[name].definition.body, target) > 16 for name in members)
    shares = column in window.reach and (area > 9 or dear)
    each = min(4, power_below(height)) if cost <= 32 and not near else min(2, height)
    if target.gpu:
        lanes = 1 if window.steps.get(column, 1) > 1 else 4 if row else 8
        if not shares and column in window.reach:  # an item's own reads and writes should be whole vectors
            lanes = min(lanes, 2 if alg.multiple_of(steps.stage.loops[column].var.extent, 2) else 1)
        widest = (128 if lanes > 1 else 64) if row else 256 * min(lanes, 4)
        columns = min(widest, max(power_above(steps.extent(column)), lanes))
        rows = min(max(min(256, target.max_items) * lanes // columns, 1) * each, -(-height // each) * each)
        while footprint(rows, columns) > target.local_bytes // 2 and (rows > each or columns > 8):
            rows, columns = (-(-rows // (2 * each)) * each, columns) if rows > each else (rows, columns // 2)
        columns = min(columns, target.max_items * lanes)
    else:
        lanes = min(2 * target.vector_bytes // width * (4 // each), power_above(steps.extent(column)))
        rows, columns = (
            min(32, -(-height // each) * each),
            min(512 if row else 8192, power_above(steps.extent(column))),
        )
        length = steps.extent(column)
        if steps.reducing and steps.is_fixed(column) and length % lanes and length <= _SHORT_ROW:
            # It becomes a few vectors of falling width, with no ragged end.
            columns = lanes = length
            each = min(each, 2) if lanes > 32 else each
            rows = -(-height // (-(-height // rows) * each)) * each
        while footprint(rows, columns) > target.private_bytes // 4 and columns > lanes:
            columns //= 2
    knobs = {
        "rows": knob_around(rows, [8, 16, 32, 64] * bool(row), "Rows of the result in each tile"),
        "columns": knob_around(columns, [32, 64, 128, 256, 512], "Columns of the result in each tile"),
        "item_rows": knob_around(each, [1, 2, 4, 8] * bool(row), "Rows that share their reads in registers"),
    }
    if not target.gpu:
        return Pattern(knobs | {"vector": knob_around(lanes, [8, 16, 32], VECTOR_HELP)}, on_cpu)
    knobs["item_columns"] = knob_around(lanes, [1, 2, 4, 8], "Columns that share reads in registers")
    knobs["halo"] = knob("local", "private", default="local" if shares else "private", help=_HALO)
    return Pattern(knobs, on_gpu)
