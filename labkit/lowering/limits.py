"""Refuses what a target cannot run, with the need, the limit and a way out."""

from __future__ import annotations

from collections.abc import Sequence

from labkit.errors import ScheduleError, byte_size
from labkit.ir import stmt as st
from labkit.ir.dtypes import INDEX, itemsize
from labkit.ir.expr import INF, Buffer, Op, walk
from labkit.ir.printer import show
from labkit.ir.symbol import label_of
from labkit.ir.target import Target

MOST_UNROLLED_STATEMENTS = 16384
# A CPU keeps the private memory of a whole group on one thread's stack.
_MOST_PRIVATE_BYTES_A_GROUP = 2 << 20


def declared(kernel: st.Kernel, scope: str) -> list[Buffer]:
    found = (
        s.buffer for s in st.statements(kernel.body) if isinstance(s, st.Declare) and s.buffer.scope == scope
    )
    return list(dict.fromkeys(found))


def footprint(buffer: Buffer, target: Target) -> float:
    """Bytes taken in local or private memory, where a language may widen narrow elements."""
    widening = max(target.language.narrowest_bytes // itemsize(buffer.dtype), 1)
    return buffer.nbytes * widening


def _check_memory(buffers: Sequence[Buffer], scope: str, limit: float, target: Target) -> None:
    for buffer in buffers:
        if buffer.nbytes == INF:
            raise ScheduleError(
                f"the size of {buffer.name} is known only at run time. Split the loops inside it."
            )
    need = sum(footprint(buffer, target) for buffer in buffers)
    if need > limit:
        largest = sorted(buffers, key=lambda buffer: -buffer.nbytes)[:3]
        parts = [
            f"{label_of(b.name)} ({' x '.join(map(show, b.shape)) or 1}) takes "
            f"{byte_size(footprint(b, target))}"
            for b in largest
        ]
        raise ScheduleError(
            f"this schedule needs {byte_size(need)} of {scope}, and {target.name} has {byte_size(limit)}. "
            f"{'; '.join(parts)}. Use smaller tiles, or place the cache at an inner loop."
        )


def _unrolled_size(block: st.Block) -> float:
    total = 0.0
    for stmt in block:
        if isinstance(stmt, st.For | st.If | st.Section | st.Loop):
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
            f"{target.max_image[1]} x "
            f"{target.max_image[0]}. Choose another packing, or leave it in a buffer."
        )


def check_array(name: str, nbytes: float, target: Target) -> None:
    if nbytes > target.max_buffer_bytes:
        raise ScheduleError(
            f"{name} takes {byte_size(nbytes)}, and one array on {target.name} may take "
            f"{byte_size(target.max_buffer_bytes)}. Work on it in parts, or choose another device."
        )


def check_group(shape: Sequence[int], target: Target) -> None:
    items = 1
    for extent in shape:
        items *= extent
    too_long = any(extent > limit for extent, limit in zip(shape, target.max_item_sizes, strict=False))
    if items > target.max_items or too_long or not items:
        raise ScheduleError(
            f"a work-group of {' x '.join(map(str, shape))} has {items} work-items, and {target.name} allows "
            f"{target.max_items}, within {' x '.join(map(str, target.max_item_sizes))}. Use a smaller group."
        )


def check_resources(module: st.Module, target: Target) -> None:
    for array in module.arrays:
        if array.packing:
            height, width = array.packing.image(array.buffer.shape)
            check_image(array.buffer.name, height.lo, width.lo, target)
        elif array.buffer.nbytes < INF:
            check_array(array.buffer.name, array.buffer.nbytes, target)
    for kernel in module.kernels:
        check_group(kernel.group_shape, target)
        _check_memory(declared(kernel, "local"), "local memory", target.local_bytes, target)
        private = (
            target.private_bytes
            if target.gpu
            else min(target.private_bytes, _MOST_PRIVATE_BYTES_A_GROUP / kernel.items)
        )
        _check_memory(declared(kernel, "private"), "private memory for each work-item", private, target)
        if (size := _unrolled_size(kernel.body)) > MOST_UNROLLED_STATEMENTS:
            raise ScheduleError(
                f"unrolling makes {size:.0f} statements, and the limit is {MOST_UNROLLED_STATEMENTS}: the "
                "driver's compiler would take minutes. Unroll fewer or shorter loops."
            )


def types_used(module: st.Module) -> set[str]:
    nodes = {node for e in set(st.exprs(module.everything)) for node in walk(e)}
    found = {node.dtype for node in nodes} | {param.dtype for param in module.params}
    return (
        found | {node.op for node in nodes if isinstance(node, Op)} | ({"int64"} if module.wide else {INDEX})
    )


def check_types(used: set[str], target: Target) -> None:
    if "float64" in used and not target.float64:
        raise ScheduleError(
            f"{target.name} has no float64 arithmetic. Convert with .astype('float32'); as in numpy, int32 "
            "times float32, and any integer division with `/`, give float64."
        )
    if used & {"int64", "uint64"} and not target.int64:
        raise ScheduleError(
            f"{target.name} has no 64-bit integers (shader-int64). Convert with .astype('int32')."
        )
