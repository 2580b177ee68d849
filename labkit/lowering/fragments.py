"""Which lane of a warp or a warpgroup holds which element of a tile on the tensor cores, as the PTX manual fixes it.

A warp holds blocks of 16 x 8. Of each, a lane has two neighbours in one row, and the two that are 8 rows below.
"""

from dataclasses import dataclass, field
from typing import NoReturn

from labkit.errors import ScheduleError
from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.expr import ZERO, Buffer, Expr, Load, Var, load
from labkit.ir.matrices import BLOCK, WARP, Instruction
from labkit.ir.stmt import Block, For
from labkit.ir.symbol import Symbol, label_of

ROW_LANES = 4  # neighbours that share a row
LOWER, PAIR = Var(Symbol("lower"), alg.index(2)), Var(Symbol("pair"), alg.index(2))


def refuse(reason: str) -> NoReturn:
    raise ScheduleError(f"tensor_core cannot apply: {reason}")


def unrolled(loops: list[Var], body: Block) -> Block:
    for var in reversed(loops):
        body = (For(var, body, "unroll"),) if var.hi else st.assign(body, {var.name: ZERO})
    return body


def blocks(var: Var, size: int) -> Var:
    return Var(Symbol(f"{label_of(var.name)}{size}"), alg.floordiv(var.extent, size))


@dataclass
class Fragments:
    """The private arrays whose elements are spread over the lanes. Each has a row, or a row and a column, last."""

    instruction: Instruction
    lane: Var
    held: dict[Buffer, Buffer] = field(default_factory=dict)
    by_row: set[Buffer] = field(default_factory=set)

    def rows(self, i: Var) -> Var:
        return blocks(i, self.instruction.rows)

    def first_row(self, i: Var) -> Expr:
        """Of this lane's warp, in the present block."""
        return alg.add(
            alg.mul(self.rows(i), self.instruction.rows), alg.mul(alg.floordiv(self.lane, WARP), BLOCK)
        )

    def row(self, i: Var) -> Expr:
        return alg.add(
            self.first_row(i), alg.mul(LOWER, 8), alg.floordiv(alg.mod(self.lane, WARP), ROW_LANES)
        )

    def column(self, block: Expr) -> Expr:
        return alg.add(alg.mul(block, 8), alg.mul(alg.mod(self.lane, ROW_LANES), 2), PAIR)

    def note(self, at: Load, i: Var, j: Var | None) -> None:
        """Spreads an array that is written at `at`, if the loops on the tensor cores move through it."""
        old = at.buffer
        if old.scope == "private" and at.args[-2:] == (i, j) and j:
            self.held[old] = old.but(
                shape=(*old.shape[:-2], self.rows(i).extent, blocks(j, 8).extent, alg.index(4))
            )
        elif old.scope == "private" and at.args[-1:] == (i,):
            self.held[old] = old.but(shape=(*old.shape[:-1], self.rows(i).extent, LOWER.extent))
            self.by_row.add(old)
        elif old.scope == "private" and at.args:
            self.mismatch(old)

    def mismatch(self, buffer: Buffer) -> NoReturn:
        refuse(
            f"the lanes hold {buffer.name} by rows and columns, and it is needed in another shape. Give its loops on "
            "the tensor cores the extents of its reader's, and no other order."
        )

    def block(self, at: Load, i: Var, j: Var, column_block: Expr, element: Expr = ZERO) -> Load:
        """This lane's `element` of a block."""
        if at.args[-2:] != (i, j) or at.buffer.shape[-2:] != (i.extent, j.extent) or at.buffer in self.by_row:
            self.mismatch(at.buffer)
        return load(self.held[at.buffer], *at.args[:-2], self.rows(i), column_block, element)

    def own(self, body: Block, i: Var, j: Var | None, column_block: Expr) -> tuple[Block, dict[str, Expr]]:
        """A body for one element of this lane's, and what the loops have become."""

        def place(at: Load) -> Load:
            if at.buffer in self.by_row and at.args[-1] is i:
                return load(self.held[at.buffer], *at.args[:-1], self.rows(i), LOWER)
            if at.buffer in self.held:
                return self.block(at, i, j or i, column_block, alg.add(alg.mul(LOWER, 2), PAIR))
            return at

        values = {i.name: self.row(i)} | ({j.name: self.column(column_block)} if j else {})
        return st.assign(st.map_accesses(body, place), values), values
