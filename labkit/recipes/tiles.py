"""A contraction on a GPU: tiles of the operands pass through local memory, and blocks of results stay in registers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from labkit.ir.dtypes import itemsize
from labkit.ir.matrices import WARP
from labkit.ir.target import Target
from labkit.lowering.ring import LONGEST_SIDE
from labkit.recipes import contraction, layouts
from labkit.recipes.base import Pattern, StageSteps, knob_around, power_below
from labkit.recipes.reuse import FEW, Contraction
from labkit.recipes.tiling import (
    BARRIER_HELP,
    COLUMNS_HELP,
    DEPTH_HELP,
    REGISTERS_HELP,
    ROWS_HELP,
    STAGES_HELP,
    UNROLL_HELP,
    Tiling,
    bind_fused,
    fitting_tile,
    overlap,
    pack_knob,
    skinny_tile,
)
from labkit.schedules import Schedule
from labkit.scheduling.knobs import knob

_BAND = 8
_MOST_UNROLLED = 4096  # instructions, which the instruction cache holds


def _blocks(steps: StageSteps, loop: str, tile: int, each: int, names: str) -> tuple[str, str, str, str]:
    """Loops over tiles, an item's blocks, items, and a block. A block has at most 4 neighbours."""
    letter, item, within = names.split()
    block = min(each, 4, tile)
    outer, inner = steps.split(loop, tile, f"{letter}o", f"{letter}i")
    blocks, inner = steps.split(inner, max(tile * block // each, block), f"{letter}b", f"{letter}i")
    return outer, blocks, *steps.split(inner, block, item, within)


def pattern(s: Schedule, name: str, c: Contraction, members: frozenset[str], target: Target) -> Pattern:
    steps = StageSteps(s, name)
    cost = contraction.term_cost(c, target)
    width = max(4, *(itemsize(term.dtype) for term in c.terms))
    wide = width > 4 or target.max_items < 256 or cost > 8 or len(c.terms) > 1
    skinny = skinny_tile(steps, c, 1, 128)
    # In a sum over all pairs of bodies, no tile grows with the long side.
    pairs = skinny and not c.along(c.rows if skinny[0][0] > skinny[0][1] else c.columns)
    if pairs and max(steps.extent(*c.rows), steps.extent(*c.columns)) >= 8192:
        skinny = skinny_tile(steps, c, 1, 512)
    sizes = skinny or [(64, 128), (128, 64), (64, 64), (32, 32)][2 * wide :]
    *tile, parts = fitting_tile(steps, c, target, sizes, 16 if pairs else 8 if skinny else 3)
    fills = [layouts.lanes(steps, operand, 4, aligned=True) for operand in c.operands]
    # The copy engine cannot transpose, so both operands must lie along the results.
    in_bulk = (
        layouts.suits_bulk_copies(steps, c, target)
        and not members
        and not any(along_k for _, along_k in fills)
    )
    tile = [128, 128] if in_bulk else tile

    def apply(steps: StageSteps, c: Contraction, item_rows: int, item_columns: int, **shared: Any) -> None:
        tiling = Tiling(**shared)
        batch, i, j, k = contraction.as_matrices(steps, c, c.rows, c.columns)
        io, ib, y, ii = _blocks(steps, i, tiling.rows, item_rows, "i y ii")
        jo, jb, x, jv = _blocks(steps, j, tiling.columns, item_columns, "j x jv")
        z, x = steps.split(x, min(8, steps.extent(x)), "z", "x")  # a warp of 8 x 4 items reads the least
        ko, ki = steps.split(k, tiling.depth, "ko", "ki")
        most = power_below(_MOST_UNROLLED / (steps.extent(ib, ii, jb, jv) * cost)) if not pairs else 8
        terms = list(steps.split(ki, most, "kb", "ki")) if tiling.depth > most else [ki]
        steps.reorder(*batch, io, jo, z, y, x, ko, *terms, ib, ii, jb, jv)
        items = steps.extent(z, y, x)
        fits = (
            items % WARP == 0
            and 2 * items <= target.max_items
            and max(tiling.rows, tiling.columns) <= LONGEST_SIDE
        )
        if bulk := in_bulk and fits and tiling.pack == "none" and tiling.stages > 1:
            tiling, items = replace(tiling, fetch="bulk"), items + steps.extent(y, x)
            bind_fused(steps, [*batch, io, jo], _BAND, target.compute_units)
        else:
            steps.bind({**dict.fromkeys(batch, "group.z"), io: "group.y", jo: "group.x"})
        steps.bind({z: "local.z", y: "local.y", x: "local.x"})
        cached = not any(operand.indirect for operand in c.operands)  # or every pass has guards
        steps.unroll(*terms[-1:] * cached, ib, ii, jb)
        # A vector and a lane left over would each compute what all the lanes share.
        (steps.unroll if steps.extent(jv) == 3 else steps.vectorize)(jv)
        steps.accumulate(x)
        sided = [o for o in (*c.along(c.rows), *c.along(c.columns)) if not o.indirect and not pairs]
        for operand, (lanes, along_k) in zip(c.operands, fills, strict=True):
            if tiling.packs(operand, c):
                contraction.pack(steps, operand, [*batch, io, jo, ko, *terms, ib, jb, z, y, x, ii, jv], 4)
                lanes, along_k = 4, False
            if not operand.indirect:
                steps.cache(operand.name, "local", ko, lanes, computed=operand.name in members)
            if along_k and operand in sided:
                steps.s = steps.s.transpose_cache(operand.name).pad_cache(operand.name, 4)
        for operand in () if bulk else sided:
            steps.cache(operand.name, "private", terms[-1], 4)
        for operand in (operand for operand in c.still if not operand.indirect):
            steps.cache(operand.name, "private", x, 1)
        overlap(steps, ko, tiling, items)

    held = sum(
        len(o.reads) * (size + 4)
        for side, size in zip((c.rows, c.columns), tile, strict=True)
        for o in c.along(side)
    )
    depth = 128 if pairs else 32 if in_bulk else min(16, power_below(target.local_bytes / (2 * held * width)))
    length = steps.extent(*steps.reducing)
    if skinny:
        each = [
            min(size, 8)
            if size == min(tile)
            else max(size // 128, 1)
            if pairs
            else 4
            if min(tile) > FEW
            else 2
            for size in tile
        ]
    else:
        each = [8 if tile[0] >= 64 and not wide else 4, 8 if max(tile) > 64 else 4]
    plain = not pairs and length > depth and not all(operand.indirect for operand in c.operands)
    knobs = {
        "rows": knob_around(tile[0], [32, 64, 128, 256], ROWS_HELP),
        "columns": knob_around(tile[1], [32, 64, 128, 256], COLUMNS_HELP),
        "depth": knob_around(min(depth, length), [8, 16, 32], DEPTH_HELP),
        "item_rows": knob_around(each[0], [4, 8, 16], "Rows that each item keeps in registers"),
        "item_columns": knob_around(each[1], [4, 8, 16], "Columns each item keeps in registers"),
        "stages": knob_around(5 if in_bulk else 2 if plain else 1, [1, 2, 3, 4], STAGES_HELP),
        "unroll": knob(False, True, help=UNROLL_HELP),
        "barrier": knob("full", "split", help=BARRIER_HELP),
    }
    large = min(steps.extent(*c.rows), steps.extent(*c.columns)) >= 1000 and length > 64
    knobs |= pack_knob(steps, c, members, large and min(lanes for lanes, _ in fills) < 4)
    if target.ptx:  # with no cap, ptxas saves registers by putting off the fetch of the next tile
        capped = max(tile) >= 64 and not wide and not skinny and not in_bulk
        knobs["registers"] = knob_around(168 * capped, [0, 96, 128, 168, 255], REGISTERS_HELP)
    return contraction.with_parts(c, target, knobs, apply, parts)
