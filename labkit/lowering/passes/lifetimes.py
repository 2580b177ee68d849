"""Lets local arrays that are never alive together share memory, where side by side they would pass the usual limit.

An array is alive from the first of the kernel's outermost statements that touches it, to the last.
"""

from collections.abc import Iterator
from dataclasses import replace

from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.expr import INF, Buffer
from labkit.ir.matrices import LINE_BYTES, PATTERN_BYTES
from labkit.ir.symbol import label_of
from labkit.ir.target import Target
from labkit.ir.verifier import barrier_fault
from labkit.lowering import limits

_HANDOVER = "Local memory changes hands: {} takes the place of an array that is done with."


def _offsets(lives: dict[Buffer, range]) -> dict[Buffer, int]:
    """The largest first, each as low as it can lie."""
    found: dict[Buffer, int] = {}
    for buffer in sorted(lives, key=lambda buffer: -buffer.nbytes):
        at, unit = 0, PATTERN_BYTES if buffer.swizzled else LINE_BYTES
        for other in sorted(found, key=found.__getitem__):
            together = lives[other].start < lives[buffer].stop and lives[buffer].start < lives[other].stop
            if together and found[other] < at + buffer.nbytes:
                at = max(at, -(-(found[other] + int(other.nbytes)) // unit) * unit)
        found[buffer] = at
    return found


def _heirs(lives: dict[Buffer, range], offsets: dict[Buffer, int]) -> Iterator[Buffer]:
    for buffer, at in offsets.items():
        earlier = (other for other in lives if lives[other].stop <= lives[buffer].start)
        if any(
            offsets[other] < at + buffer.nbytes and at < offsets[other] + other.nbytes for other in earlier
        ):
            yield buffer


def _share(kernel: st.KernelFunction, target: Target) -> st.KernelFunction:
    apart = limits.local_bytes(kernel, target)
    if kernel.own_barriers or not target.local_bytes < apart < INF:
        return kernel
    lives: dict[Buffer, range] = {}
    for n, stmt in enumerate(kernel.body):
        for buffer in (at.buffer for at in effects.accesses((stmt,))):
            if buffer.scope == "local" and buffer.shape:
                lives[buffer] = range(lives[buffer].start if buffer in lives else n, n + 1)
    for call in st.calls(
        kernel.body, "copy_bulk", "await_empty", "describe_array"
    ):  # the producer runs ahead
        lives |= {at.buffer: range(len(kernel.body)) for _, at in call.places if at.buffer in lives}
    offsets = _offsets(lives)
    heirs = {lives[buffer].start: buffer for buffer in _heirs(lives, offsets)}
    body: st.Block = ()
    for n, stmt in enumerate(kernel.body):
        body += (
            (st.Section(_HANDOVER.format(label_of(heirs[n].name)), (st.Barrier(),)), stmt)
            if n in heirs
            else (stmt,)
        )

    def placed(stmt: st.Stmt) -> st.Block:
        return (replace(stmt, offset=offsets.get(stmt.buffer)) if isinstance(stmt, st.Declare) else stmt,)

    shared = replace(kernel, body=st.transform(body, placed))
    gains = heirs and limits.local_bytes(shared, target) < apart
    return shared if gains and not barrier_fault(shared) else kernel  # as between the halves of a split one


def run(module: st.Module, target: Target) -> st.Module:
    return module.map_kernels(lambda kernel: _share(kernel, target)) if target.language.pointers else module
