"""Decides which arrays each kernel takes, and how scalars and sizes reach it.

They are packed at their natural size, widest first so that nothing needs padding. They go directly
while they fit the device's limit, and all in one buffer beyond it.
"""

from dataclasses import replace

from labkit.errors import ScheduleError
from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.dtypes import INDEX, dtype_info, is_float, itemsize
from labkit.ir.program import Scalar
from labkit.ir.target import Target

_POINTER_BYTES = 8


def _stored(dtype: str, module: st.Module, target: Target) -> str:
    if dtype == INDEX:
        return "int64" if module.wide else "int32"
    if itemsize(dtype) >= target.language.narrowest_bytes:
        return dtype
    return "uint32" if is_float(dtype) else dtype_info(dtype).compute  # a 16-bit float travels as its bits


def _rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def packed(module: st.Module, target: Target) -> tuple[tuple[Scalar, ...], int]:
    """The place of each scalar, and the bytes of them all. A struct's size is a multiple of its alignment."""
    scalars, offset = [], 0
    for scalar in module.scalars:
        stored, is_size = _stored(scalar.param.dtype, module, target), scalar.dtype == INDEX
        given, bits = "int64" if is_size else scalar.dtype, scalar.bits.hex() if scalar.bits else None
        scalars.append(Scalar(scalar.param.name, given, stored, offset, itemsize(stored), is_size, bits))
        offset += itemsize(stored)
    alignment = 16 if module.route == "buffer" else scalars[0].size if scalars else 1
    return tuple(scalars), _rounded_up(offset, alignment)


def _with_arrays(kernel: st.KernelFunction, module: st.Module) -> st.KernelFunction:
    """A function object's struct holds every array, touched or not."""
    body = module.everything if module.struct else kernel.body
    written, touched = effects.writes(body), {at.buffer for at in effects.accesses(body)}
    taken = (array.buffer for array in module.arrays if module.struct or array.buffer in touched)
    return replace(kernel, arrays=tuple((buffer, buffer in written) for buffer in taken))


def run(module: st.Module, target: Target) -> st.Module:
    if (status := effects.STATUS.buffer) in effects.writes(module.everything):
        module = replace(module, arrays=(*module.arrays, st.ArrayArgument(status, "status", status.dtype)))
    ordered = sorted(module.scalars, key=lambda s: -itemsize(_stored(s.param.dtype, module, target)))
    asked, module = module.route, replace(module, scalars=tuple(ordered), route="direct")
    module = module.map_kernels(lambda kernel: _with_arrays(kernel, module))
    arrays = max((len(kernel.arrays) for kernel in module.kernels), default=0)
    scalars, direct = packed(module, target)
    most = target.max_buffers - len(effects.tables(module))
    if target.language.pointers:
        most = target.direct_bytes // _POINTER_BYTES - bool(scalars)
        pointer_bytes = _rounded_up(arrays * _POINTER_BYTES, scalars[0].size if scalars else 1)
        direct = pointer_bytes + sum(s.size for s in scalars)
    if arrays > most:
        raise ScheduleError(
            f"one kernel takes {arrays} arrays, too many for {target.name}. Compute it in stages."
        )
    if asked == "direct" and direct > target.direct_bytes:
        raise ScheduleError(
            f"the arguments take {direct} B, and {target.name} passes at most {target.direct_bytes} B directly. "
            "Use the route 'buffer' or 'auto'."
        )
    if scalars and (asked == "buffer" or direct > target.direct_bytes):
        module = replace(module, route="buffer")
        if (nbytes := packed(module, target)[1]) > target.constant_bytes:
            raise ScheduleError(
                f"the scalars take {nbytes} B, and a constant buffer on {target.name} holds "
                f"{target.constant_bytes} B. Put them in an array."
            )
    return module
