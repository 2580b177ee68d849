"""The table of matrix instructions, and the layout of the tiles that they read."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from labkit.ir.dtypes import itemsize
from labkit.ir.expr import Buffer
from labkit.ir.target import Target

InstructionName = Literal["mma", "wgmma"]
WARP = 32
BLOCK = 16  # terms of one instruction, and rows of the result that one warp holds
PIECE_BYTES, LINE_BYTES = 16, 128  # what a swizzle moves, and what the banks hold side by side
PATTERN_BYTES = 8 * LINE_BYTES  # Hopper swizzles by address, and its pattern repeats after this many


@dataclass(frozen=True)
class Instruction:
    """`lanes` work-items multiply 16-bit floats together, and add in float32.

    One that `reads_local` takes its operands from swizzled tiles, and runs on while the items do something else.
    """

    name: InstructionName
    lanes: int
    most_columns: int
    reads_local: bool
    team: str  # what its work-items are called
    hardware: str

    @property
    def rows(self) -> int:
        return self.lanes // WARP * BLOCK

    def registers(self, columns: int) -> int:
        """The fewest that a work-item can do with: its sums, and those that the assembler wants beside them."""
        return self.rows * columns // self.lanes + 26

    def works_on(self, target: Target) -> bool:
        return {"mma": target.ampere, "wgmma": target.wgmma}[self.name]


INSTRUCTIONS: dict[InstructionName, Instruction] = {
    "mma": Instruction("mma", 32, 8, False, "warp", "sm_80 or later"),
    "wgmma": Instruction("wgmma", 128, 256, True, "warpgroup", "sm_90a"),
}


def registers_each(items: int) -> int:
    """That the work-items of one group can have. They are given out in eights."""
    return min(65536 // items // 8 * 8, 255)


def panel_width(buffer: Buffer) -> int:
    """A swizzled tile is stored as panels of this many columns, one after the other."""
    size = itemsize(buffer.dtype)
    return math.gcd(int(buffer.shape[-1].hi) * size, LINE_BYTES) // size
