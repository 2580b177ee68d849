"""Turns the indices of an element into its place in storage: an offset, a texel, or a swizzled column."""

from labkit.errors import ScheduleError
from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.dtypes import itemsize
from labkit.ir.expr import Expr, Load, load
from labkit.ir.target import Target

_PIECE_BYTES, _BANK_BYTES = 16, 128


def _swizzled(at: Load) -> Load:
    """XORs the number of a 16-byte piece with its row, so 8 rows of one column cover all 32 banks."""
    piece = max(_PIECE_BYTES // itemsize(at.dtype), 1)
    pieces, rest = divmod(int(at.buffer.shape[-1].hi), piece) if len(at.args) > 1 else (0, 1)
    if rest or pieces & (pieces - 1):
        raise ScheduleError(
            f"swizzling needs rows of 16, 32, 64, ... bytes, and {at.buffer.name} has none such. Use "
            "pad_cache instead."
        )
    per_line = _BANK_BYTES // _PIECE_BYTES
    row, column = at.args[-2:]
    number, span = alg.floordiv(column, piece), min(pieces, per_line)
    mask = alg.mod(alg.floordiv(row, max(per_line // pieces, 1)), span)
    line_start = alg.mul(alg.floordiv(number, span), span)
    mixed = alg.add(line_start, alg.apply("bitwise_xor", alg.mod(number, span), mask))
    return load(at.buffer, *at.args[:-1], alg.add(alg.mul(mixed, piece), alg.mod(column, piece)))


def run(module: st.Module, target: Target) -> st.Module:
    packings = {array.buffer.name: array.packing for array in module.arrays}

    def place(at: Load) -> Expr:
        buffer = at.buffer
        if buffer.scope == "global":
            return load(buffer, alg.flat(at.args, buffer.shape))
        if buffer.scope == "texture" and (packing := packings[buffer.name]):
            return load(buffer, *packing.locate(at.args, buffer.shape))
        return _swizzled(at) if buffer.swizzled else at

    return module.map_bodies(lambda body: st.map_accesses(body, place))
