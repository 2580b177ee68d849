"""How an N-d tensor lies in a 2-d image of four-channel texels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from labkit.ir import algebra as alg
from labkit.ir.expr import Expr


@dataclass(frozen=True)
class Packing:
    """Four neighbours along `axis` share a texel. Axes before `cut` make rows, the rest columns."""

    axis: int
    cut: int

    def _by_fours(self, shape: Sequence[Expr]) -> list[Expr]:
        return [alg.ceildiv(n, 4) if axis == self.axis else n for axis, n in enumerate(shape)]

    def image(self, shape: Sequence[Expr]) -> tuple[Expr, Expr]:
        """Height and width in texels."""
        blocks = self._by_fours(shape)
        return alg.product(blocks[: self.cut]), alg.product(blocks[self.cut :])

    def locate(self, indices: Sequence[Expr], shape: Sequence[Expr]) -> tuple[Expr, Expr, Expr]:
        """Row, column and lane of an element."""
        blocks = self._by_fours(shape)
        at = [alg.floordiv(i, 4) if axis == self.axis else i for axis, i in enumerate(indices)]
        row = alg.flat(at[: self.cut], blocks[: self.cut])
        column = alg.flat(at[self.cut :], blocks[self.cut :])
        return row, column, alg.mod(indices[self.axis], 4)
