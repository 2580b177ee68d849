"""What the rules of advice know about one launch, and a coarse model of the cycles that it needs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from labkit.analysis.accesses import Access
from labkit.analysis.finding import Finding
from labkit.analysis.warps import SECTOR_BYTES
from labkit.ir.target import Target
from labkit.tracing.trace import Place

# Bytes that one GPU compute unit gets each cycle from memory, and from its caches; and its float operations.
_MEMORY_RATE, _CACHE_RATE, _ARITHMETIC_RATE = 16, 64, 256
_TENSOR_CORE_RATE = 2048
_CPU_IMAGE_CYCLES, _CPU_GROUP_CYCLES = 16, 16  # each is a call, where a load takes one
OPERATIONS_A_CYCLE = 4  # of whole warps


@dataclass(frozen=True)
class Atomics:
    """Those of one place in the source. `share` of them go to one element: that is `known`, or the best case."""

    access: Access
    updates: int
    share: float
    known: bool


@dataclass(frozen=True)
class Idling:
    """What warps spend on branches beyond what they would if those who take one sat together.

    `at_work` is the share of lanes that take the branch which costs the most.
    """

    cycles: float
    at_work: float
    places: tuple[Place, ...] = ()


@dataclass(frozen=True)
class Lengths:
    """Of a loop that data ends: the passes of a work-item, of the slowest in its warp, and of the slowest of all."""

    mean: float
    of_a_warp: float
    longest: int
    warps: float


@dataclass(frozen=True)
class RaggedLoop:
    """It has no `lengths` if the data is not at hand."""

    differs_in_a_warp: bool
    lengths: Lengths | None
    places: tuple[Place, ...] = ()


@dataclass(frozen=True)
class Sum:
    """The one that takes the most steps. `held` is the bytes of a private array that it is kept in, if any."""

    name: str
    lanes: int
    element_bytes: int
    held: int
    unrolled: bool
    multiply_adds: int  # of all the kernel's sums


class KernelFacts(ABC):
    """They come from the IR, or from a trace. `feedback` is the driver's own report, if there is one."""

    name: str
    target: Target
    feedback: Mapping[str, int]
    times: float = 1  # the launches that it stands for
    items: int  # of a group
    groups: int
    accesses: list[Access]
    open_ended: bool  # whether a loop's passes could not be counted
    flops: Counter[str]  # by type
    operations: int
    matrix_flops: int = 0
    sums: bool  # whether a loop adds up terms
    main_sum: Sum | None = None
    synchronizes: bool
    chose_layout: bool = False  # whether the kernel's author is taken to decide how its arrays are laid out
    doubles_given: bool  # whether any input is float64
    float64_advice: str
    most_registers: int | None = None
    private_bytes: Sequence[int]  # of each array
    local_bytes: Sequence[int]

    @abstractmethod
    def atomics(self) -> Iterator[Atomics]: ...
    @abstractmethod
    def idling(self) -> Idling: ...
    @abstractmethod
    def ragged(self) -> Iterator[RaggedLoop]: ...

    def elements_used(self, name: str) -> int:
        """The reads of an image's elements that are asked for, before they become whole texels; 0 if unknown."""
        return 0

    def worded(self, found: Finding) -> Finding:
        """With what can be added for this kind of kernel."""
        return found

    @cached_property
    def far(self) -> list[Access]:
        return [access for access in self.accesses if access.scope == "global"]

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

    def wasted_cycles(self, access: Access) -> float:
        return self.cycles(access, access.transactions) - self.cycles(access)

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
