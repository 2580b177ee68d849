"""Turns the indices of an element into its place in storage: an offset, a texel, or a swizzled column."""

from dataclasses import replace

from labkit.errors import ScheduleError
from labkit.ir import algebra as alg
from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.dtypes import itemsize
from labkit.ir.expr import ONE, ZERO, Buffer, Expr, Load, load
from labkit.ir.matrices import LINE_BYTES, PIECE_BYTES, panel_width
from labkit.ir.target import Target


def _in_panels(buffer: Buffer) -> Buffer:
    if len(buffer.shape) < 2 or buffer.shape[-1].hi * itemsize(buffer.dtype) % PIECE_BYTES:
        raise ScheduleError(
            f"swizzling needs rows of 16, 32, 48, ... bytes, and {buffer.name} has none such. Use pad_cache "
            "instead."
        )
    *outer, rows, columns = buffer.shape
    panels = alg.floordiv(columns, width := panel_width(buffer))
    return buffer if panels is ONE else buffer.but(shape=(*outer, panels, rows, alg.index(width)))


def _swizzled(at: Load) -> Load:
    """XORs the number of a 16-byte piece with its row, so 8 rows of one column cover all 32 banks."""
    stored, piece, width = _in_panels(at.buffer), PIECE_BYTES // itemsize(at.dtype), panel_width(at.buffer)
    *outer, row, column = at.args
    pieces = width // piece
    number = alg.mod(alg.floordiv(column, piece), pieces)
    mask = alg.mod(alg.floordiv(row, LINE_BYTES // PIECE_BYTES // pieces), pieces)
    mixed = number if mask is ZERO else alg.apply("bitwise_xor", number, mask)
    panel = [] if stored is at.buffer else [alg.floordiv(column, width)]
    return load(stored, *outer, *panel, row, alg.add(alg.mul(mixed, piece), alg.mod(column, piece)))


def _redeclared(stmt: st.Stmt) -> st.Block:
    if isinstance(stmt, st.Declare) and stmt.buffer.swizzled:
        return (replace(stmt, buffer=_in_panels(stmt.buffer)),)
    return (stmt,)


def run(module: st.Module, target: Target) -> st.Module:
    packings = {array.buffer.name: array.packing for array in module.arrays}

    def place(at: Load) -> Expr:
        buffer = at.buffer
        if buffer.scope == "global":
            return load(buffer, alg.flat(at.args, buffer.shape))
        if buffer.scope == "texture" and (packing := packings[buffer.name]):
            return load(buffer, *packing.locate(at.args, buffer.shape))
        return _swizzled(at) if buffer.swizzled else at

    module = module.map_bodies(lambda body: st.map_accesses(body, place))
    swizzles = any(at.buffer.swizzled for at in effects.accesses(module.everything))
    return module.transform(_redeclared) if swizzles else module
