"""A contraction on a GPU: tiles of the operands pass through local memory, and blocks of results stay in registers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from labkit.ir.dtypes import itemsize
from labkit.ir.target import Target
from labkit.recipes import contraction, layouts, reduction
from labkit.recipes.base import Pattern, StageSteps, knob_around, power_above, power_below
from labkit.recipes.reuse import FEW, Contraction, Operand
from labkit.schedules import Schedule
from labkit.scheduling.knobs import Knob, knob
from labkit.scheduling.plan import BarrierKind, Fetch

_REGISTERS_A_GROUP = 65536
_MOST_UNROLLED = 4096  # instructions, which the instruction cache holds
_SKINNY = 32
_LEAST_PART = 256  # terms

_ROWS = "Rows of the result for each work-group"
_COLUMNS = "Columns of the result for each group"
_DEPTH = "Terms of the sum in each local tile. More take more local memory, and meet fewer barriers."
_STAGES = "Copies of each tile, for loading ahead. With 1, loading and computing take turns."
_BARRIER = "Stop at once, or arrive and wait later. Work that needs no local memory goes in between."
_PACK = "Inputs to lay out tile by tile first. An extra kernel does it, so that every load is wide."
_REGISTERS = "Most registers for an item; 0 is no cap. Fewer let more groups run at once, or spill."


@dataclass(frozen=True)
class _Tiling:
    """The knobs for a group's tiles. A recipe that does not offer one leaves it at its default."""

    rows: int
    columns: int
    depth: int
    stages: int
    barrier: BarrierKind
    unroll: bool = True
    fetch: Fetch = "auto"
    pack: str = "none"
    registers: int = 0

    def packs(self, operand: Operand, c: Contraction) -> bool:
        return self.pack == "both" or (self.pack == "a" and operand in c.along(c.rows))


def _tile(
    steps: StageSteps, c: Contraction, target: Target, sizes: list[tuple[int, int]], resident: int
) -> tuple[int, int, int]:
    """Rows, columns and parts: the largest of `sizes` that still gives nearly every compute unit a group.

    Before it takes the smallest, it cuts a long sum into as many parts as give each unit `resident` groups.
    """
    m, n = steps.extent(*c.rows), steps.extent(*c.columns)
    length = reduction.typical_length(steps, max(m, n))
    most = length // _LEAST_PART if length >= 4 * _LEAST_PART and len(c.terms) == 1 else 1
    fitting = [(rows, columns) for rows, columns in sizes if rows < 2 * m and columns < 2 * n] or sizes[-1:]
    groups = {size: steps.extent(*c.batch) * -(-m // size[0]) * -(-n // size[1]) for size in fitting}
    for size in fitting:
        wanted = (4 if max(size) > 64 else 0.9) * target.compute_units * 0.95
        if groups[size] >= wanted and (most == 1 or max(size) >= 64):
            return *size, 1
    for size in fitting:
        if groups[size] * most >= target.compute_units or size == fitting[-1]:
            return *size, max(min(resident * target.compute_units // groups[size], most), 1)
    raise AssertionError("the last size is always taken")


def _skinny(steps: StageSteps, c: Contraction, least: int, long: int) -> list[tuple[int, int]]:
    """A tile that takes a short side whole, if there is one."""
    m, n = steps.extent(*c.rows), steps.extent(*c.columns)
    if min(m, n) > _SKINNY or (max(m, n) <= _SKINNY and min(m, n) > FEW):
        return []
    short = max(min(m, n) if min(m, n) <= FEW else power_above(min(m, n)), least)
    long = max(min(long, power_above(max(m, n))), 32)
    return [(short, long) if m < n else (long, short)]


def _bind_tiles(steps: StageSteps, batch: list[str], io: str, jo: str, band: int) -> list[str]:
    """Groups that run together cover a band of rows, so they share operands in the L2 cache. Gives the row loops."""
    if band == 1 or batch or not steps.is_fixed(io) or steps.extent(io) % band:
        steps.bind({**dict.fromkeys(batch, "group.z"), io: "group.y", jo: "group.x"})
        return [io]
    outer, inner = steps.split(io, band, "band", "io")
    steps.bind({outer: "group.z", jo: "group.y", inner: "group.x"})
    return [outer, inner]


def _overlap(steps: StageSteps, ko: str, tiling: _Tiling, registers: int) -> None:
    if tiling.stages > 1:
        steps.s = steps.s.pipeline(
            steps.full(ko), tiling.stages, tiling.barrier, tiling.fetch, unroll=bool(tiling.unroll)
        )
    if registers:
        steps.s = steps.s.limit_registers(registers)


def _pack_knob(steps: StageSteps, c: Contraction, members: frozenset[str], packs: bool) -> dict[str, Knob]:
    if not all(contraction.can_pack(steps, operand, members) for operand in c.operands):
        return {}
    return {"pack": knob("none", "a", "both", default="both" if packs else "none", help=_PACK)}


def _blocks(steps: StageSteps, loop: str, tile: int, each: int, names: str) -> tuple[str, str, str, str]:
    """Loops over tiles, an item's blocks, items, and a block. A block has at most 4 neighbours."""
    letter, item, within = names.split()
    block = min(each, 4, tile)
    outer, inner = steps.split(loop, tile, f"{letter}o", f"{letter}i")
    blocks, inner = steps.split(inner, max(tile * block // each, block), f"{letter}b", f"{letter}i")
    return outer, blocks, *steps.split(inner, block, item, within)


def _on_cores(steps: StageSteps, c: Contraction, members: frozenset[str], target: Target) -> Pattern:
    cost = contraction.term_cost(c, target)
    width = max(4, *(itemsize(term.dtype) for term in c.terms))
    wide = width > 4 or target.max_items < 256 or cost > 8 or len(c.terms) > 1
    skinny = _skinny(steps, c, 1, 128)
    # In a sum over all pairs of bodies, no tile grows with the long side.
    pairs = skinny and not c.along(c.rows if skinny[0][0] > skinny[0][1] else c.columns)
    if pairs and max(steps.extent(*c.rows), steps.extent(*c.columns)) >= 8192:
        skinny = _skinny(steps, c, 1, 512)
    sizes = skinny or [(64, 128), (128, 64), (64, 64), (32, 32)][2 * wide :]
    *tile, parts = _tile(steps, c, target, sizes, 16 if pairs else 8 if skinny else 3)
    fills = [layouts.lanes(steps, operand, 4, aligned=True) for operand in c.operands]

    def apply(steps: StageSteps, c: Contraction, item_rows: int, item_columns: int, **shared: Any) -> None:
        tiling = _Tiling(**shared)
        batch, i, j, k = contraction.as_matrices(steps, c, c.rows, c.columns)
        io, ib, y, ii = _blocks(steps, i, tiling.rows, item_rows, "i y ii")
        jo, jb, x, jv = _blocks(steps, j, tiling.columns, item_columns, "j x jv")
        z, x = steps.split(x, min(8, steps.extent(x)), "z", "x")  # a warp of 8 x 4 items reads the least
        ko, ki = steps.split(k, tiling.depth, "ko", "ki")
        most = power_below(_MOST_UNROLLED / (steps.extent(ib, ii, jb, jv) * cost)) if not pairs else 8
        terms = list(steps.split(ki, most, "kb", "ki")) if tiling.depth > most else [ki]
        steps.reorder(*batch, io, jo, z, y, x, ko, *terms, ib, ii, jb, jv)
        _bind_tiles(steps, batch, io, jo, 1)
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
        for operand in sided:
            steps.cache(operand.name, "private", terms[-1], 4)
        for operand in (operand for operand in c.still if not operand.indirect):
            steps.cache(operand.name, "private", x, 1)
        most = max(_REGISTERS_A_GROUP // steps.extent(z, y, x) // 8 * 8, 16)
        _overlap(steps, ko, tiling, min(tiling.registers, most))

    held = sum(
        len(o.reads) * (size + 4)
        for side, size in zip((c.rows, c.columns), tile, strict=True)
        for o in c.along(side)
    )
    depth = 128 if pairs else min(16, power_below(target.local_bytes / (2 * held * width)))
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
        "rows": knob_around(tile[0], [32, 64, 128, 256], _ROWS),
        "columns": knob_around(tile[1], [32, 64, 128, 256], _COLUMNS),
        "depth": knob_around(min(depth, length), [8, 16, 32], _DEPTH),
        "item_rows": knob_around(each[0], [4, 8, 16], "Rows that each item keeps in registers"),
        "item_columns": knob_around(each[1], [4, 8, 16], "Columns each item keeps in registers"),
        "stages": knob_around(2 if plain else 1, [1, 2, 3, 4], _STAGES),
        "unroll": knob(
            False, True, help="Unroll the loop over a tile's copies. Their addresses become constants."
        ),
        "barrier": knob("full", "split", help=_BARRIER),
    }
    large = min(steps.extent(*c.rows), steps.extent(*c.columns)) >= 1000 and length > 64
    knobs |= _pack_knob(steps, c, members, large and min(lanes for lanes, _ in fills) < 4)
    if target.ptx:  # with no cap, ptxas saves registers by putting off the fetch of the next tile
        capped = max(tile) >= 64 and not wide and not skinny
        knobs["registers"] = knob_around(168 * capped, [0, 96, 128, 168, 255], _REGISTERS)
    return contraction.with_parts(c, target, knobs, apply, parts)


def _on_tensor_cores(steps: StageSteps, c: Contraction, members: frozenset[str], target: Target) -> Pattern:
    skinny = _skinny(steps, c, 16, 128)
    *tile, parts = _tile(steps, c, target, skinny or [(128, 128), (128, 64), (64, 64)], 4 if skinny else 2)
    fills = [layouts.lanes(steps, operand, 8, aligned=True)[0] for operand in c.operands]

    def apply(
        steps: StageSteps, c: Contraction, warp_rows: int, warp_columns: int, band: int, **shared: Any
    ) -> None:
        tiling = _Tiling(**shared)
        batch, i, j, k = contraction.as_matrices(steps, c, c.rows, c.columns)
        io, ii = steps.split(i, tiling.rows, "io", "ii")
        z, ii = steps.split(ii, min(warp_rows, tiling.rows), "z", "ii")
        jo, ji = steps.split(j, tiling.columns, "jo", "ji")
        y, ji = steps.split(ji, min(warp_columns, tiling.columns), "y", "ji")
        ko, ki = steps.split(k, tiling.depth, "ko", "ki")
        steps.reorder(*batch, io, jo, z, y, ko, ii, ji, ki)
        rows_of_tiles = _bind_tiles(steps, batch, io, jo, band)
        steps.bind({z: "local.z", y: "local.y"})
        steps.accumulate(y)
        for operand, lanes in zip(c.operands, fills, strict=True):
            if tiling.packs(operand, c):
                within = [z, ii, ki] if operand in c.along(c.rows) else [ki, y, ji]
                contraction.pack(steps, operand, [*batch, *rows_of_tiles, jo, ko, *within], lanes := 8)
            steps.cache(operand.name, "local", ko, lanes, operand.name in members)
            steps.s = steps.s.swizzle_cache(operand.name)
        steps.s = steps.s.tensor_core(*map(steps.full, (ii, ji, ki)))
        _overlap(steps, ko, tiling, tiling.registers)

    warps = [min(size, 32) if skinny else size // 2 for size in tile]
    knobs = {
        "rows": knob_around(tile[0], [64, 128, 256], _ROWS),
        "columns": knob_around(tile[1], [64, 128, 256], _COLUMNS),
        "depth": knob_around(64 if skinny else 32, [16, 32, 64], _DEPTH),
        "warp_rows": knob_around(warps[0], [32, 64, 128], "Rows of the result for each warp"),
        "warp_columns": knob_around(warps[1], [32, 64, 128], "Columns of the result for each warp"),
        "stages": knob_around(2 if skinny else 3, [1, 2, 3, 4, 5], _STAGES),
        "barrier": knob("full", "split", help=_BARRIER),
        "band": knob_around(8, [1, 4, 16], "Rows of tiles that run side by side. They share the L2 cache."),
        "fetch": knob("auto", "registers", help="How a later tile reaches local memory. auto uses cp.async."),
        "registers": knob_around(0, [128, 168, 255], _REGISTERS),
    }
    knobs |= _pack_knob(steps, c, members, min(fills) < 8 and not skinny)
    return contraction.with_parts(c, target, knobs, apply, parts)


def pattern(s: Schedule, name: str, c: Contraction, members: frozenset[str], target: Target) -> Pattern:
    recipe = _on_tensor_cores if layouts.on_tensor_cores(c, target) else _on_cores
    return recipe(StageSteps(s, name), c, members, target)
