"""A contraction on a CPU: a panel is packed once, and stays in the L2 cache while blocks of registers pass down it."""

from __future__ import annotations

from labkit.ir.dtypes import itemsize
from labkit.ir.target import Target
from labkit.recipes import contraction, layouts, reduction
from labkit.recipes.base import VECTOR_HELP, Pattern, StageSteps, knob_around, power_below
from labkit.recipes.reuse import Contraction
from labkit.schedules import Schedule

_PART = 2048  # terms, so that the operands of a part stay in the cache while each panel takes its turn
_FEW_ROWS = 64
_RUN = 1024  # columns
_STREAMS = 8  # rows that a core fetches ahead in at once, and whose lines fit one set of its L1 cache


def _sides(steps: StageSteps, c: Contraction) -> tuple[list[str], list[str]]:
    columns = layouts.vector_side(steps.stage, c)
    return c.rows if columns is c.columns else c.columns, columns


def _parts(steps: StageSteps, c: Contraction) -> int:
    """Several, if their results take much less room than the operands."""
    height, width = steps.extent(*c.rows), steps.extent(*c.columns)
    length = reduction.typical_length(steps, max(height, width))
    worth = len(c.terms) == 1 and length >= 8 * _PART and 8 * min(height, width) <= _PART and c.along(c.rows)
    return min(length // _PART, 256) if worth and 8 * max(height, width) <= length else 1


def pattern(s: Schedule, name: str, c: Contraction, members: frozenset[str], target: Target) -> Pattern:
    steps = StageSteps(s, name)
    height, width = (steps.extent(*side) for side in _sides(steps, c))
    cost = contraction.term_cost(c, target)
    lanes = min(max(target.vector_bytes // max(itemsize(term.dtype) for term in c.terms), 2), 16)
    columns = min(4 if target.vector_bytes >= 64 else 2, -(-width // lanes))
    # With few rows, the time goes into reading the other side. So a few of its rows are read side by side, in long
    # runs, and a wide tile of results stays in the cache instead.
    in_runs = height <= _FEW_ROWS and steps.is_fixed(*_sides(steps, c)[0]) and width >= _RUN
    in_runs &= not any(layouts.lanes(steps, o, 16, aligned=False)[1] for o in layouts.panels(steps.stage, c))
    room = min(max(target.local_bytes // 2, 128 << 10), target.private_bytes // 2)
    run = min(2 * _RUN, room // (height * sum(itemsize(term.dtype) for term in c.terms)))
    groups = -(-width // (max(run, 1) * target.compute_units)) * target.compute_units
    side_by_side = -(-width // (groups * columns * lanes)) if in_runs else 1
    # Only a bare product needs no register beside its totals and its operands.
    bare = cost <= 1 and len(c.terms) == 1
    if columns == 2 and bare and not in_runs and (width >= 24 * lanes or width % (3 * lanes) == 0):
        columns = 3  # the rows are read a third less often
    term_bytes = sum(len(o.reads) * itemsize(o.buffer.dtype) for o in layouts.panels(steps.stage, c))
    deepest = power_below(room // (columns * lanes * max(term_bytes, 1)))
    if side_by_side > 1:
        deepest = min(deepest, _STREAMS)
    fills = [layouts.lanes(steps, operand, 16, aligned=False) for operand in c.operands]
    # A block of rows reads a few elements from each line of an operand that lies across them.
    across = [
        not along_k
        and width > 4 * columns * lanes
        and height > 16
        and contraction.can_pack(steps, o, members)
        for o, (_, along_k) in zip(c.operands, fills, strict=True)
    ]

    def apply(
        steps: StageSteps, c: Contraction, rows: int, vectors: int, vector: int, depth: int, unroll: int
    ) -> None:
        row_axes, column_axes = _sides(steps, c)
        panels = layouts.panels(steps.stage, c)
        batch, i, j, k = contraction.as_matrices(steps, c, row_axes, column_axes)
        jo, ji = steps.split(j, vectors * vector, "jo", "ji")
        jo, *blocks = steps.split(jo, side_by_side, "jo", "jb") if side_by_side > 1 else [jo]
        ji, jv = steps.split(ji, vector, "ji", "jv")
        io, ii = steps.split(i, rows, "io", "ii")
        strips = min(-(-4 * target.compute_units // steps.extent(*batch, jo)), max(steps.extent(io) // 16, 1))
        each = -(-steps.extent(io) // strips) if steps.is_fixed(io) else 128
        strip, io = steps.split(io, each, "strip", "io")
        passes = -(-steps.extent(k) // depth)
        depth = -(-steps.extent(k) // passes) if steps.is_fixed(k) else min(depth, 512)
        ko, ki = steps.split(k, depth, "ko", "ki")
        ki, ku = steps.split(ki, unroll if steps.extent(ki) % unroll == 0 else 1, "ki", "ku")
        one_panel = steps.extent(ko) == 1 and steps.is_fixed(ko)
        outer = [io, ko] if one_panel and not blocks else [ko, *blocks, io]
        packed_at = blocks[0] if blocks else strip if one_panel else ko
        steps.reorder(*batch, jo, strip, *outer, ki, ku, ii, ji, jv)
        steps.bind({jo: "group.y", strip: "group.x", **dict.fromkeys(batch, "group.z")})
        steps.unroll(ku, ii, ji)
        steps.vectorize(jv)
        steps.accumulate(strip if blocks else io)
        for operand, (fill, along_k), packs in zip(c.operands, fills, across, strict=True):
            if operand in panels:
                steps.cache(operand.name, "private", packed_at, min(fill, vector), operand.name in members)
                steps.s = steps.s.transpose_cache(operand.name) if along_k else steps.s
            elif blocks and operand in c.along(row_axes) and not operand.indirect:
                steps.cache(operand.name, "private", ko, 1, operand.name in members)
            elif packs and operand in c.along(row_axes):
                contraction.pack(steps, operand, [*batch, strip, *outer, ki, ku, ii], min(rows, 16))
        for operand in (o for o in c.still if not o.indirect and o.vars & set(column_axes)):
            steps.cache(operand.name, "private", io, 1)
            if not operand.reads[0].args[-1].vars & set(column_axes):
                steps.s = steps.s.transpose_cache(operand.name)

    # Six rows fit in 32 registers if the term is cheap, and in 16 only for a narrow block of products.
    six_fit = cost <= 2 if target.vector_bytes >= 64 else cost <= 1 and columns != 3
    tallest = 6 if six_fit and (height % 6 == 0 or height > 128) else 4
    unroll = _STREAMS if side_by_side > 1 and cost <= 8 else 2 if cost <= 1 else 1
    knobs = {
        "rows": knob_around(
            min(height, max(tallest // len(c.terms), 1)),
            [1, 2, 4, 6, 8, 12],
            "Height of the register block, in rows",
        ),
        "vectors": knob_around(columns, [1, 2, 3, 4], "Width of the register block, in vectors"),
        "vector": knob_around(lanes, [4, 8, 16], VECTOR_HELP),
        "depth": knob_around(
            deepest,
            [4, 8, 16, 32] if side_by_side > 1 else [128, 256, 512, 1024],
            "Terms of the sum in each packed panel. It should fit the L2 cache.",
        ),
        "unroll": knob_around(unroll, [1, 2, 4], "Terms of the sum in one pass of the loop"),
    }
    return contraction.with_parts(c, target, knobs, apply, _parts(steps, c))
