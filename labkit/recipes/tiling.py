"""What the recipes for contractions on a GPU share: the size of a tile, and the knobs for filling it."""

from __future__ import annotations

from dataclasses import dataclass

from labkit.ir.matrices import registers_each
from labkit.ir.target import Target
from labkit.recipes import contraction, reduction
from labkit.recipes.base import StageSteps, power_above
from labkit.recipes.reuse import FEW, Contraction, Operand
from labkit.scheduling.knobs import Knob, knob
from labkit.scheduling.plan import BarrierKind, Fetch

_SKINNY = 32
_LEAST_PART = 256  # terms

ROWS_HELP = "Rows of the result for each work-group"
COLUMNS_HELP = "Columns of the result for each group"
DEPTH_HELP = "Terms of the sum in each local tile. More take more local memory, and meet fewer barriers."
STAGES_HELP = "Copies of each tile, for loading ahead. With 1, loading and computing take turns."
UNROLL_HELP = "Unroll the loop over a tile's copies. Their addresses become constants."
BARRIER_HELP = "Stop at once, or arrive and wait later. Work that needs no local memory goes in between."
_PACK = "Inputs to lay out tile by tile first. An extra kernel does it, so that every load is wide."
REGISTERS_HELP = "Most registers for an item; 0 is no cap. Fewer let more groups run at once, or spill."


@dataclass(frozen=True)
class Tiling:
    """The knobs for a group's tiles. A recipe that does not offer one leaves it at its default."""

    rows: int
    columns: int
    depth: int
    stages: int
    barrier: BarrierKind
    unroll: bool
    fetch: Fetch = "auto"
    pack: str = "none"
    registers: int = 0

    def packs(self, operand: Operand, c: Contraction) -> bool:
        return self.pack == "both" or (self.pack == "a" and operand in c.along(c.rows))


def fitting_tile(
    steps: StageSteps,
    c: Contraction,
    target: Target,
    sizes: list[tuple[int, int]],
    resident: int,
    waves: int = 4,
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
        wanted = (waves if max(size) > 64 else 0.9) * target.compute_units * 0.95
        if groups[size] >= wanted and (most == 1 or max(size) >= 64):
            return *size, 1
    for size in fitting:
        if groups[size] * most >= target.compute_units or size == fitting[-1]:
            return *size, max(min(resident * target.compute_units // groups[size], most), 1)
    raise AssertionError("the last size is always taken")


def skinny_tile(steps: StageSteps, c: Contraction, least: int, long: int) -> list[tuple[int, int]]:
    """A tile that takes a short side whole, if there is one."""
    m, n = steps.extent(*c.rows), steps.extent(*c.columns)
    if min(m, n) > _SKINNY or (max(m, n) <= _SKINNY and min(m, n) > FEW):
        return []
    short = max(min(m, n) if min(m, n) <= FEW else power_above(min(m, n)), least)
    long = max(min(long, power_above(max(m, n))), 32)
    return [(short, long) if m < n else (long, short)]


def bind_fused(steps: StageSteps, loops: list[str], band: int, at_once: int) -> None:
    """No more groups than run `at_once`, if that is given, each of which takes as many tiles."""
    tile = steps.fuse(loops, "tile", band)
    if at_once and steps.extent(tile) > at_once:
        rounds = -(-steps.extent(tile) // at_once)
        groups = -(-steps.extent(tile) // rounds) if steps.is_fixed(tile) else at_once
        tile = steps.split(tile, groups, "round", "group")[1]
    steps.bind({tile: "group.x"})


def overlap(steps: StageSteps, ko: str, tiling: Tiling, items: int) -> None:
    if tiling.stages > 1:
        steps.s = steps.s.pipeline(
            steps.full(ko), tiling.stages, tiling.barrier, tiling.fetch, unroll=bool(tiling.unroll)
        )
    if tiling.registers:
        steps.s = steps.s.limit_registers(min(tiling.registers, max(registers_each(items), 16)))


def pack_knob(steps: StageSteps, c: Contraction, members: frozenset[str], packs: bool) -> dict[str, Knob]:
    if not all(contraction.can_pack(steps, operand, members) for operand in c.operands):
        return {}
    return {"pack": knob("none", "a", "both", default="both" if packs else "none", help=_PACK)}
