"""What the rules of advice know about one kernel, and a coarse model of the cycles that it needs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from labkit.analysis.accesses import LOWERED, Access, of_kernel
from labkit.analysis.crowds import Crowds
from labkit.analysis.indices import Sizes
from labkit.analysis.sites import Sites
from labkit.analysis.warps import SECTOR_BYTES
from labkit.compiler import Compiled
from labkit.ir import stmt as st
from labkit.ir.expr import is_op
from labkit.ir.symbol import label_of

# Bytes that one GPU compute unit gets each cycle from memory, and from its caches; and its float operations.
_MEMORY_RATE, _CACHE_RATE, _ARITHMETIC_RATE = 16, 64, 256
_TENSOR_CORE_RATE = 2048
_CPU_IMAGE_CYCLES, _CPU_GROUP_CYCLES = 16, 16  # each is a call, where a load takes one


class KernelFacts:
    """`feedback` is the driver's own report, if the kernel has been built."""

    def __init__(self, compiled: Compiled, number: int, sizes: Sizes, feedback: Mapping[str, int]) -> None:
        self.target, self.feedback = compiled.target, feedback
        self.module = compiled.trace["barriers"]  # it still has the loops as they were scheduled
        self.kernel = self.module.kernels[number]
        self._sizes = sizes
        lowered = compiled.trace[LOWERED]
        self._sites = Sites(lowered, lowered.kernels[number], sizes)
        self.accesses = of_kernel(lowered, lowered.kernels[number], self._sites, self.target)
        self.far = [access for access in self.accesses if access.scope == "global"]
        self.open_ended = self._sites.open_ended
        self.crowds = Crowds(self._sites, self.target.warp)
        self.groups = self.crowds.groups

    def passes(self, loops: Iterable[st.For]) -> int:
        """A loop that data ends counts once, as it does for accesses."""
        known = (loop for loop in loops if not (loop.stop and loop.stop.reads))
        return math.prod(self._sites.indices.extent(loop.var.extent) for loop in known)

    @cached_property
    def updates(self) -> list[tuple[st.Store, list[st.For]]]:
        """Each step of a sum, with its loops."""

        def visit(block: st.Block, loops: list[st.For]) -> Iterator[tuple[st.Store, list[st.For]]]:
            for stmt in block:
                if isinstance(stmt, st.Store):
                    if is_op(stmt.value, "accumulate") and stmt.to.buffer.scope != "local":
                        yield stmt, loops
                elif isinstance(stmt, st.For | st.If | st.Section):
                    yield from visit(stmt.body, [*loops, stmt] if isinstance(stmt, st.For) else loops)

        return list(visit(self.kernel.body, []))

    @cached_property
    def multiply_adds(self) -> int:
        return self.groups * self.kernel.items * sum(self.passes(loops) for _, loops in self.updates)

    @cached_property
    def flops(self) -> Counter[str]:
        """By type. A loop that only data can end counts once."""
        found = Counter[str]()
        for (place, dtype), each in self._sites.flops.items():
            found[dtype] += place.runs()[0] * each
        return found

    @cached_property
    def operations(self) -> int:
        return max(self.flops.total(), 2 * self.multiply_adds)

    @cached_property
    def matrix_flops(self) -> int:
        return sum(place.runs()[0] * each for place, each in self._sites.matrix_flops.items())

    def elements_used(self, name: str) -> int:
        """The reads of an array that the loops ask for, before they become whole texels."""
        sites = Sites(self.module, self.kernel, self._sizes).accesses
        own = (site for site in sites if site.kind == "read" and label_of(site.at.buffer.name) == name)
        return sum(site.place.runs()[0] for site in own)

    def cycles(self, access: Access, transactions: int | None = None) -> float:
        """With its own `transactions`, or else the ideal number. A CPU has no warps."""
        if not self.target.gpu:
            return access.instructions * (_CPU_IMAGE_CYCLES if access.scope == "texture" else 1)
        if access.scope in ("local", "constant"):
            return access.requests * (transactions or access.ideal)
        # Memory gives each element once, and a cache serves every read.
        reads = (
            access.reuse if access.kind == "read" else max(access.reuse, 1) if access.kind == "update" else 1
        )
        per_byte = min(1 / _MEMORY_RATE, 1 / (_MEMORY_RATE * reads) + 1 / _CACHE_RATE)
        # It also serves a work-item that reads the rest of a sector itself, as with the channels of a pixel.
        shares_sectors = access.kind == "read" and access.gap <= min(
            self._in_flight[access.name], SECTOR_BYTES
        )
        needed = access.ideal * per_byte
        wasted = ((transactions or access.ideal) - access.ideal) * (
            1 / _CACHE_RATE if shares_sectors else per_byte
        )
        return access.requests * max((needed + wasted) * SECTOR_BYTES, 1)

    @cached_property
    def _in_flight(self) -> Counter[str]:
        found = Counter[str]()
        for access in self.far:
            found[access.name] += access.in_flight * (access.kind == "read")
        return found

    @cached_property
    def least_cycles(self) -> float:
        return self.cycles_of(self.accesses)

    def cycles_of(self, accesses: Sequence[Access]) -> float:
        """For these, with no waste, and the kernel's arithmetic."""
        memory = sum(self.cycles(a) for a in accesses if a.scope != "local")
        local = sum(self.cycles(a) for a in accesses if a.scope == "local")
        if not self.target.gpu:
            arithmetic = 2 * self.operations / self.target.vector_bytes
            return max(memory + local, arithmetic, 1) + self.groups * _CPU_GROUP_CYCLES
        arithmetic = self.operations / _ARITHMETIC_RATE + self.matrix_flops / _TENSOR_CORE_RATE
        return max(memory, local, arithmetic, 1)
