"""What an exercise can ask of an answer. Each goal is printed with the task, so nothing unstated is judged."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from labkit.analysis.accesses import Access
from labkit.compiler import Compiled
from labkit.errors import counted
from labkit.ir import algebra as alg
from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.dtypes import itemsize
from labkit.ir.evaluate import evaluate


@dataclass(frozen=True)
class Answer:
    """A student's kernel, compiled for a GPU. `sizes` has the arguments that a call decides."""

    compiled: Compiled
    accesses: list[Access]
    sizes: Mapping[str, Any]

    @property
    def module(self) -> st.Module:
        """With its barriers placed, and before any loop is copied or unrolled."""
        return self.compiled.trace["barriers"]


@dataclass(frozen=True)
class Goal:
    text: str
    faults: Callable[[Answer], Iterator[str]]  # how an answer falls short


def busy(groups: int) -> Goal:
    """Without it, one work-item that does everything would meet most other goals."""

    def faults(answer: Answer) -> Iterator[str]:
        work = Counter[str]()
        for access in answer.accesses:
            work[access.kernel] += access.count
        for kernel in answer.module.kernels:
            launched = evaluate(alg.product(kernel.extents(st.GROUP_AXES)), {}, answer.sizes)
            minor = 10 * work[kernel.name] < work.total()  # such as one that joins partial sums
            if not minor and (launched < groups or kernel.items < 32):
                shape = f"{counted(launched, 'work-group')} of {counted(kernel.items, 'work-item')}"
                yield f"{kernel.name} runs as {shape}, where at least {groups} of 32 are wanted."

    return Goal(f"Launch at least {groups} work-groups, of at least 32 work-items.", faults)


def wide(nbytes: int) -> Goal:
    def faults(answer: Answer) -> Iterator[str]:
        for kernel in answer.compiled.trace["vectorize"].kernels:
            widest = Counter[tuple[st.Use, str]]()  # a tail may be narrower
            for use, at in effects.touches(kernel.body):
                if at.buffer.scope == "global":
                    key = use, at.buffer.name
                    widest[key] = max(widest[key], at.lanes * itemsize(at.dtype))
            for (use, name), size in widest.items():
                if size < nbytes:
                    yield f"A {use} of {name} is {size} bytes wide."

    return Goal(f"Read and write {nbytes} bytes with one instruction.", faults)


def few_fetches(most: int) -> Goal:
    """It counts any array outside local memory, so a packed copy or a texture is no way round."""

    def faults(answer: Answer) -> Iterator[str]:
        fetches: dict[str, float] = {}
        for access in answer.accesses:
            if access.scope != "local" and access.kind == "read":
                fetches[access.name] = fetches.get(access.name, 0) + access.reuse
        for name, times in fetches.items():
            if times > most:
                yield f"Each element of {name} is fetched {times:.3g} times."

    return Goal(f"Fetch each element from global memory at most {most} times.", faults)


def _scattered(answer: Answer) -> Iterator[str]:
    for a in answer.accesses:
        if a.scope != "local" and a.transactions > a.ideal:
            yield f"A warp's {a.kind} of {a.name} touches {a.transactions} sectors, where {a.ideal} would do."


def _conflicts(answer: Answer) -> Iterator[str]:
    for a in answer.accesses:
        if a.scope == "local" and a.transactions > a.ideal:
            yield (
                f"A warp's {a.kind} of {a.name} meets a bank conflict: it takes {a.transactions} cycles, "
                f"where {a.ideal} would do."
            )


def _other_kernels(answer: Answer) -> Iterator[str]:
    if len(names := [kernel.name for kernel in answer.module.kernels]) > 1:
        yield f"There are {len(names)} kernels, with a stored array between them: {', '.join(names)}."


def _waits(block: st.Block) -> float:
    """How often a work-item stops at a barrier. The two halves of a split one are one stop."""
    total = 0.0
    for stmt in block:
        if isinstance(stmt, st.Barrier):
            total += stmt.kind != "arrive"
        elif isinstance(stmt, st.For | st.If | st.Section):
            total += _waits(stmt.body) * (stmt.var.extent.hi if isinstance(stmt, st.For) else 1)
    return total


def _extra_barriers(answer: Answer) -> Iterator[str]:
    def refills(loop: st.For) -> bool:
        filled = {buffer for buffer in effects.writes(loop.body) if buffer.scope == "local"}
        return len(filled & effects.reads(loop.body)) >= 2

    statements = st.statements(answer.module.everything)
    loops = [stmt for stmt in statements if isinstance(stmt, st.For) and refills(stmt)]
    if not loops:
        yield "No loop refills local tiles of both inputs as it goes."
    elif (waits := _waits(loops[-1].body)) != 1:
        yield f"A pass of the loop {loops[-1].var.name} has {counted(waits, 'barrier')}."


COALESCED = Goal(
    "Coalesce global memory: a warp must use all of each 32-byte sector that it touches.", _scattered
)
NO_BANK_CONFLICT = Goal("Leave no bank conflict in local memory.", _conflicts)
ONE_KERNEL = Goal("Use one kernel.", _other_kernels)
ONE_BARRIER = Goal(
    "Refill local tiles of both inputs in a loop, with one barrier in each pass.", _extra_barriers
)
