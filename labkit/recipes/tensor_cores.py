"""A product of 16-bit floats on NVIDIA: swizzled tiles pass through local memory to the tensor cores."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal

from labkit.ir import algebra as alg
from labkit.ir.matrices import INSTRUCTIONS, WARP, Instruction, InstructionName, registers_each
from labkit.ir.target import KIB, Target
from labkit.lowering.ring import LONGEST_SIDE
from labkit.recipes import contraction, layouts
from labkit.recipes.base import Pattern, StageSteps, knob_around, stride_of
from labkit.recipes.reuse import Contraction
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
from labkit.scheduling.knobs import Knob, knob

_STAGED_BYTES = 2 * KIB  # of each warp's results, on their way out
_BULK_TERMS = 2**32
_PACE = {256: 1, 192: 0.97, 128: 0.87}  # of wgmma, in a tile of 128 rows and so many columns

INSTRUCTION_HELP = (
    "The tensor cores' instruction. wgmma reads local memory itself; auto takes it where it fits."
)
_FETCH_HELP = "How a later tile reaches local memory. auto uses bulk copies beside wgmma, and else cp.async."


def _instruction(tiling: Tiling, rows: int, columns: int, target: Target) -> Instruction:
    """wgmma, if a warpgroup can take a share of this size, and has the registers for it."""
    wgmma = INSTRUCTIONS["wgmma"]
    columns = min(columns or wgmma.most_columns, tiling.columns)
    items = wgmma.lanes * (tiling.rows // rows + 1) * -(-tiling.columns // columns)
    room = min(tiling.registers or 255, registers_each(items))
    whole = (
        rows % wgmma.rows == 0
        and (columns in (16, 32) or columns % 64 == 0)
        and tiling.columns % columns == 0
    )
    fits = items <= target.max_items and wgmma.registers(rows // wgmma.rows * columns) <= room
    return wgmma if target.wgmma and whole and fits and columns <= wgmma.most_columns else INSTRUCTIONS["mma"]


def _bind_packed(steps: StageSteps, batch: list[str], io: str, jo: str, band: int) -> list[str]:
    """A packed copy follows the loops, so they are not fused. Gives those over rows of tiles."""
    if band == 1 or batch or not steps.is_fixed(io) or steps.extent(io) % band:
        steps.bind({**dict.fromkeys(batch, "group.z"), io: "group.y", jo: "group.x"})
        return [io]
    outer, inner = steps.split(io, band, "band", "io")
    steps.bind({outer: "group.z", jo: "group.y", inner: "group.x"})
    return [outer, inner]


def _sizes(steps: StageSteps, c: Contraction, target: Target) -> tuple[int, int, int, int, int]:
    """Rows, columns, depth, stages and parts."""
    if skinny := skinny_tile(steps, c, 16, 128):
        rows, columns, parts = fitting_tile(steps, c, target, skinny, 4)
        return rows, columns, 64, 2, parts
    if target.most_local_bytes < 160 * KIB:
        rows, columns, parts = fitting_tile(steps, c, target, [(128, 128), (128, 64), (64, 64)], 2)
        return rows, columns, 32, 3, parts
    sizes = [(128, 256) if target.wgmma else (256, 128), (128, 128), (64, 128), (64, 64)]
    rows, columns, parts = fitting_tile(steps, c, target, sizes, 1, waves=1)
    if target.wgmma and rows == 128 and parts == 1:

        def cost(columns: int) -> float:
            tiles = (
                steps.extent(*c.batch)
                * -(-steps.extent(*c.rows) // rows)
                * -(-steps.extent(*c.columns) // columns)
            )
            return -(-tiles // target.compute_units) * columns / _PACE[columns]

        columns = min(_PACE, key=cost)
    stages = (target.most_local_bytes - 9 * _STAGED_BYTES * target.bulk_copies) // ((rows + columns) * 64 * 2)
    return rows, columns, 64, min(stages, 4), parts


def pattern(s: Schedule, name: str, c: Contraction, members: frozenset[str], target: Target) -> Pattern:
    steps = StageSteps(s, name)
    rows, columns, depth, stages, parts = _sizes(steps, c, target)
    skinny = bool(skinny_tile(steps, c, 16, 128))
    large = depth == 64 and not skinny
    fills = [layouts.lanes(steps, operand, 8, aligned=True)[0] for operand in c.operands]

    def apply(
        steps: StageSteps,
        c: Contraction,
        warp_rows: int,
        warp_columns: int,
        band: int,
        fetch: str,
        results: Literal["local", "private"],
        instruction: InstructionName | Literal["auto"] = "auto",
        persistent: bool = False,
        **shared: Any,
    ) -> None:
        tiling = Tiling(**shared)
        warp_rows = min(warp_rows, tiling.rows)
        used = (
            _instruction(tiling, warp_rows, warp_columns, target)
            if instruction == "auto"
            else INSTRUCTIONS[instruction]
        )
        packs = any(tiling.packs(operand, c) for operand in c.operands)
        boxes = (
            layouts.in_boxes(steps, c, tiling.depth)
            and not members
            and not packs
            and max(tiling.rows, tiling.columns) <= LONGEST_SIDE
        )
        # Describing the arrays takes a microsecond or two, which only a longer kernel wins back.
        pays = (
            used.reads_local and target.bulk_copies and steps.extent(*steps.stage.loops.names) > _BULK_TERMS
        )
        bulk = fetch == "bulk" or (fetch == "auto" and pays and boxes and large)
        tiling = replace(tiling, fetch="bulk" if bulk else "registers" if fetch == "registers" else "auto")
        batch, i, j, k = contraction.as_matrices(steps, c, c.rows, c.columns)
        io, ii = steps.split(i, tiling.rows, "io", "ii")
        z, ii = steps.split(ii, warp_rows, "z", "ii")
        jo, ji = steps.split(j, tiling.columns, "jo", "ji")
        y, ji = steps.split(ji, min(warp_columns or max(used.most_columns, 64), tiling.columns), "y", "ji")
        ko, ki = steps.split(k, tiling.depth, "ko", "ki")
        steps.reorder(*batch, io, jo, z, y, ko, ii, ji, ki)
        if packs:
            rows_of_tiles = _bind_packed(steps, batch, io, jo, band)
        else:
            warps = steps.extent(z, y) * used.lanes // WARP
            nbytes = tiling.stages * (tiling.rows + tiling.columns) * tiling.depth * 2 + warps * _STAGED_BYTES
            resident = (
                2 if 2 * nbytes <= target.most_local_bytes and tiling.rows * tiling.columns <= 128 * 64 else 1
            )
            stays = persistent and bulk and tiling.stages > 1
            bind_fused(steps, [*batch, io, jo], band, target.compute_units * resident * stays)
        steps.bind({z: "local.z", y: "local.y"})
        steps.accumulate(y, results)
        for operand, lanes in zip(c.operands, fills, strict=True):
            if tiling.packs(operand, c):
                within = [z, ii, ki] if operand in c.along(c.rows) else [ki, y, ji]
                contraction.pack(steps, operand, [*batch, *rows_of_tiles, jo, ko, *within], lanes := 8)
            steps.cache(operand.name, "local", ko, lanes, operand.name in members)
            steps.s = steps.s.swizzle_cache(operand.name)
        steps.s = steps.s.tensor_core(steps.full(ii), steps.full(ji), steps.full(ki), used.name)
        overlap(steps, ko, tiling, used.lanes * steps.extent(y) * (steps.extent(z) + bulk))

    warps = [min(size, 32) if skinny else size // 2 for size in (rows, columns)]
    warps = [64, 0] if large and target.wgmma else [min(size, 64) for size in warps]
    result = steps.accesses()[0]
    in_lines = large and stride_of(result, c.columns[-1]) == 1 and alg.multiple_of(result.buffer.shape[-1], 8)
    knobs: dict[str, Knob] = {
        "rows": knob_around(rows, [64, 128, 256], ROWS_HELP),
        "columns": knob_around(columns, [64, 128, *[192] * target.wgmma, 256], COLUMNS_HELP),
        "depth": knob_around(depth, [16, 32, 64], DEPTH_HELP),
        "warp_rows": knob_around(warps[0], [32, 64, 128], "Rows for each warp, or warpgroup"),
        "warp_columns": knob_around(
            warps[1], [0, 32, 64, 128], "Columns for each warp or warpgroup. 0 is as many as it holds well."
        ),
        "stages": knob_around(stages, [1, 2, 3, 4, 5], STAGES_HELP),
        "unroll": knob(False, True, default=not large, help=UNROLL_HELP),
        "barrier": knob("full", "split", help=BARRIER_HELP),
        "band": knob_around(
            16 if large else 8, [1, 4, 8, 16], "Rows of tiles that run side by side. They share the L2 cache."
        ),
        "fetch": knob("auto", "registers", *["async", "bulk"] * target.bulk_copies, help=_FETCH_HELP),
        "results": knob(
            "private",
            "local",
            default="local" if in_lines else "private",
            help="How results are written. private: 4 bytes an item. local: through local memory, 16 bytes an item.",
        ),
        "registers": knob_around(0, [128, 168, 255], REGISTERS_HELP),
    }
    if target.wgmma:
        knobs = {"instruction": knob("auto", *INSTRUCTIONS, help=INSTRUCTION_HELP), **knobs}
    if target.bulk_copies:
        knobs["persistent"] = knob(
            True,
            False,
            help="A group takes tile after tile. With bulk copies, it fetches one while it writes another.",
        )
    knobs |= pack_knob(steps, c, members, min(fills) < 8 and not skinny)
    return contraction.with_parts(c, target, knobs, apply, parts)
