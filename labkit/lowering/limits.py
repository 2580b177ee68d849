"""Refuses what a target cannot run, with the need, the limit and a way out."""

import math
from collections.abc import Collection, Sequence

from labkit.errors import ScheduleError, byte_size
from labkit.frontend.expressions.algorithm import Algorithm
from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.dtypes import itemsize
from labkit.ir.expr import INF, Buffer, Op, Scope, walk
from labkit.ir.matrices import registers_each
from labkit.ir.operations import TRANSCENDENTAL
from labkit.ir.printer import show
from labkit.ir.symbol import label_of
from labkit.ir.target import Target

MOST_UNROLLED_STATEMENTS = 16384
_MOST_CONSTANT_INPUTS = 7  # OpenCL promises 8 such arguments, and the scalars may take one
# A CPU keeps the private memory of a whole group on one thread's stack.
_MOST_PRIVATE_BYTES_A_GROUP = 2 << 20


def declared(kernel: st.KernelFunction, scope: Scope) -> list[Buffer]:
    return [stmt.buffer for stmt in st.declarations(kernel.body, scope)]


def footprint(buffer: Buffer, target: Target) -> float:
    """Bytes taken in local or private memory, where a language may widen narrow elements."""
    widening = max(target.language.narrowest_bytes // itemsize(buffer.dtype), 1)
    return buffer.nbytes * widening


def shared_bytes(kernel: st.KernelFunction) -> int:
    """Of the local memory that arrays use in turn."""
    placed = st.declarations(kernel.body, "local")
    return int(max((x.offset + x.buffer.nbytes for x in placed if x.offset is not None), default=0))


def local_bytes(kernel: st.KernelFunction, target: Target) -> float:
    apart = (x.buffer for x in st.declarations(kernel.body, "local") if x.offset is None)
    return shared_bytes(kernel) + sum(footprint(buffer, target) for buffer in apart)


def _check_memory(
    buffers: Sequence[Buffer], need: float, scope: str, limit: float, target: Target, by_hand: bool
) -> None:
    for buffer in buffers:
        if buffer.nbytes == INF:
            raise ScheduleError(
                f"the size of {buffer.name} is known only at run time. Split the loops inside it."
            )
    if need > limit:
        largest = sorted(buffers, key=lambda buffer: -buffer.nbytes)[:3]
        shapes = {b: " x ".join(map(show, b.shape)) or 1 for b in largest}
        parts = [f"{label_of(b.name)} ({shapes[b]}) takes {byte_size(footprint(b, target))}" for b in largest]
        fix = "Use smaller arrays." if by_hand else "Use smaller tiles, or place the cache at an inner loop."
        raise ScheduleError(
            f"this {'kernel' if by_hand else 'schedule'} needs {byte_size(need)} of {scope}, "
            f"and {target.name} has {byte_size(limit)}. "
            f"{'; '.join(parts)}. {fix}"
        )


def _unrolled_size(block: st.Block) -> float:
    total = 0.0
    for stmt in block:
        if isinstance(stmt, st.For | st.If | st.Section | st.Repeat):
            copies = stmt.var.extent.hi if isinstance(stmt, st.For) and stmt.mode == "unroll" else 1
            total += copies * _unrolled_size(stmt.body)
        else:
            total += 1
    return total


def check_image(name: str, height: float, width: float, target: Target) -> None:
    if not target.max_image[0]:
        raise ScheduleError(
            f"{target.name} has no images, so {name} cannot be a texture. Leave it in a buffer."
        )
    if height > target.max_image[0] or width > target.max_image[1]:
        raise ScheduleError(
            f"as a texture, {name} is {width} x {height} texels, and {target.name} allows "
            f"{target.max_image[1]} x {target.max_image[0]}. Leave it in a buffer, or see whether another "
            "packing fits."
        )


def check_array(name: str, nbytes: float, target: Target) -> None:
    if nbytes > target.max_buffer_bytes:
        raise ScheduleError(
            f"{name} takes {byte_size(nbytes)}, and one array on {target.name} may take "
            f"{byte_size(target.max_buffer_bytes)}. Work on it in parts, or choose another device."
        )


def _check_constants(buffers: Collection[Buffer], target: Target) -> None:
    if (need := sum(buffer.nbytes for buffer in buffers)) > target.constant_bytes:
        largest = max(buffers, key=lambda buffer: buffer.nbytes)
        raise ScheduleError(
            f"this kernel needs {byte_size(need)} of constant memory, and {target.name} has "
            f"{byte_size(target.constant_bytes)}. {largest.name} takes {byte_size(largest.nbytes)}: make it an "
            "ordinary input, from lk.tensor and with no 'constant' step."
        )


def check_ends(algorithm: Algorithm, target: Target) -> None:
    _check_constants(algorithm.tables, target)
    for buffer in (*algorithm.inputs, *algorithm.output_buffers):
        if buffer.nbytes < INF:
            check_array(buffer.name, buffer.nbytes, target)


def check_group(shape: Sequence[int], target: Target) -> None:
    items = math.prod(shape)
    too_long = any(extent > limit for extent, limit in zip(shape, target.max_item_sizes, strict=False))
    if items > target.max_items or too_long or not items:
        raise ScheduleError(
            f"a work-group of {' x '.join(map(str, shape))} has {items} work-items, and {target.name} allows "
            f"{target.max_items}, within {' x '.join(map(str, target.max_item_sizes))}. Use a smaller group."
        )


def check_local_arguments(nbytes: int, target: Target) -> None:
    if nbytes > target.local_bytes:
        raise ScheduleError(
            f"the __local arguments take {byte_size(nbytes)}, and {target.name} has "
            f"{byte_size(target.local_bytes)}."
        )


def check_registers(kernel: st.KernelFunction, cap: int | None) -> None:
    """One wgmma needs all its sums in registers at once. Any other code can spill."""
    if not (kernel.instruction and kernel.instruction.reads_local):
        return
    products = (stmt for stmt in st.statements(kernel.body) if isinstance(stmt, st.MatrixProduct))
    columns = max((product.columns for product in products), default=0)
    if (need := kernel.instruction.registers(columns)) > (
        room := min(cap or 255, registers_each(kernel.items))
    ):
        cause = f"the cap is {cap}" if room == cap else f"a group of {kernel.items} work-items leaves {room}"
        raise ScheduleError(
            f"wgmma on {columns} columns needs {need} registers for each work-item, and {cause}. Give a warpgroup "
            f"fewer columns, or {'lift the cap' if room == cap else 'the group fewer warpgroups'}."
        )


def check_resources(module: st.Module, target: Target) -> st.Module:
    _check_constants(effects.constants(module), target)
    if (passed := [*module.constants.values()].count(None)) > _MOST_CONSTANT_INPUTS:
        raise ScheduleError(
            f"{passed} inputs are in constant memory, and {_MOST_CONSTANT_INPUTS} may be. Leave the rest in buffers."
        )
    for array in module.arrays:
        if array.packing:
            height, width = array.packing.image(array.buffer.shape)
            check_image(array.buffer.name, height.lo, width.lo, target)
        elif array.buffer.nbytes < INF:
            check_array(array.buffer.name, array.buffer.nbytes, target)
    by_hand = module.struct is not None
    in_functions = [stmt.buffer for f in module.functions for stmt in st.declarations(f.body, "private")]
    for kernel in module.kernels:
        check_group(kernel.group_shape, target)
        check_registers(kernel, module.registers)
        need = local_bytes(kernel, target)
        _check_memory(
            declared(kernel, "local"), need, "local memory", target.most_local_bytes, target, by_hand
        )
        private = min(target.private_bytes, INF if target.gpu else _MOST_PRIVATE_BYTES_A_GROUP / kernel.items)
        own = [*declared(kernel, "private"), *(buffer for buffer in in_functions if buffer.shape)]
        need = sum(footprint(buffer, target) for buffer in own)
        _check_memory(own, need, "private memory for each work-item", private, target, by_hand)
        if (size := _unrolled_size(kernel.body)) > MOST_UNROLLED_STATEMENTS:
            raise ScheduleError(
                f"unrolling makes {size:.0f} statements, and the limit is {MOST_UNROLLED_STATEMENTS}: the "
                "driver's compiler would take minutes. Unroll fewer or shorter loops."
            )
    return module


def check_types(module: st.Module, target: Target) -> st.Module:
    nodes = {node for e in set(st.exprs(module.everything)) for node in walk(e)}
    used = {node.dtype for node in (*nodes, *module.params)} | ({"int64"} if module.wide else set())
    if "float64" in used and not target.float64:
        raise ScheduleError(
            f"{target.name} has no float64 arithmetic. Convert with .astype('float32'); as in numpy, int32 "
            "times float32, and any integer division with `/`, give float64."
        )
    if not target.atomic64 and any(itemsize(x.to.dtype) == 8 for x in effects.atomics(module.everything)):
        raise ScheduleError(f"{target.name} has no atomics on 64 bits. Use int32, uint32 or float32.")
    if used & {"int64", "uint64"} and not target.int64:
        raise ScheduleError(
            f"{target.name} has no 64-bit integers (shader-int64). Convert with .astype('int32')."
        )
    lacking = set() if target.language.float64_math else {*TRANSCENDENTAL, "power"}
    for op in sorted(lacking & {n.op for n in nodes if isinstance(n, Op) and n.dtype == "float64"}):
        raise ScheduleError(
            f"{target.language.name} has no float64 {op}. Convert with .astype('float32'), or use OpenCL."
        )
    if module.wide and not target.language.wide_indices:
        raise ScheduleError(
            f"{target.language.name} indexes with 32 bits, and this kernel needs more. Use an OpenCL device."
        )
    return module
