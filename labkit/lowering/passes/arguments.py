"""Decides how scalars and sizes reach a kernel, for every front end and both languages.

They are packed at their natural size, widest first so that nothing needs padding. They go directly
while they fit the device's limit, and all in one buffer beyond it.
"""

from __future__ import annotations

from dataclasses import dataclass

from labkit.backends.names import Symbols
from labkit.errors import ScheduleError
from labkit.ir.dtypes import INDEX, itemsize
from labkit.ir.expr import Param
from labkit.ir.program import Scalar
from labkit.ir.stmt import Module
from labkit.ir.target import Target

POINTER_BYTES = 8
# WGSL has nothing under 32 bits. float16 travels as its bits in both languages.
_WIDENED = {"int8": "int32", "int16": "int32", "uint8": "uint32", "uint16": "uint32", "float16": "uint32"}


@dataclass(frozen=True)
class Layout:
    params: tuple[Param, ...]
    scalars: tuple[Scalar, ...]
    route: str
    nbytes: int


def lay_out(module: Module, target: Target, symbols: Symbols, buffers: int) -> Layout:
    """`buffers` is the most arrays that any one kernel takes."""

    def stored(param: Param) -> str:
        dtype = ("int64" if module.wide else "int32") if param.dtype == INDEX else param.dtype
        return _WIDENED.get(dtype, dtype) if target.language.narrowest_bytes > 1 else dtype

    params = sorted(module.params, key=lambda param: -itemsize(stored(param)))
    scalars, offset = [], 0
    for param in params:
        dtype, bits = stored(param), module.constants.get(param.name)
        given = module.param_types.get(param.name, "int64" if param.dtype == INDEX else param.dtype)
        symbols.declare("param", param.name)
        scalars.append(
            Scalar(
                param.name,
                given,
                dtype,
                offset,
                itemsize(dtype),
                param.dtype == INDEX,
                bits.hex() if bits else None,
            )
        )
        offset += itemsize(dtype)
    widest = scalars[0].size if scalars else 1
    if not target.language.pointers:
        direct = -(-offset // widest) * widest  # a struct's size is a multiple of its alignment
        too_many = buffers > target.max_buffers
    else:
        direct = -(-buffers * POINTER_BYTES // widest) * widest + offset
        too_many = (buffers + bool(scalars)) * POINTER_BYTES > target.direct_bytes
    if too_many:
        raise ScheduleError(
            f"one kernel takes {buffers} arrays, too many for {target.name}. Compute it in stages."
        )
    fits = direct <= target.direct_bytes
    route = "direct" if not scalars or (fits and module.route != "buffer") else "buffer"
    if module.route == "direct" and not fits:
        raise ScheduleError(
            f"the arguments take {direct} B, and {target.name} passes at most {target.direct_bytes} B "
            "directly. "
            "Use the route 'buffer' or 'auto'."
        )
    nbytes = -(-offset // 16) * 16 if route == "buffer" else -(-offset // widest) * widest
    if route == "buffer" and nbytes > target.constant_bytes:
        raise ScheduleError(
            f"the scalars take {nbytes} B, and a constant buffer on {target.name} holds "
            f"{target.constant_bytes} B. "
            "Put them in an array."
        )
    return Layout(tuple(params), tuple(scalars), route, nbytes)
