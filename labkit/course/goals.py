"""What an exercise can ask of an answer. Each goal is printed with the task, so nothing unstated is judged."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from labkit.analysis.accesses import Access
from labkit.analysis.compiled_facts import facts_of
from labkit.analysis.facts import KernelFacts
from labkit.compiler import Compiled
from labkit.errors import counted
from labkit.ir import algebra as alg
from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.dtypes import itemsize
from labkit.ir.evaluate import evaluate
from labkit.ir.symbol import label_of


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

    @cached_property
    def facts(self) -> list[KernelFacts]:
        return facts_of(self.compiled, self.sizes)


@dataclass(frozen=True)
class Goal:
    text: str
    faults: Callable[[Answer], Iterator[str]]  # how an answer falls short


def busy(groups: int) -> Goal:
    """Without it, one work-item that does everything would meet most other goals."""

    def faults(answer: Answer) -> Iterator[str]:
        work = Counter[str]()
        for access in answer.accesses:
            work[access.kernel] += access.count * (access.scope != "local")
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


def coalesced(*names: str) -> Goal:
    """For an answer that also has small arrays of its own, whose order does not matter."""

    def faults(answer: Answer) -> Iterator[str]:
        return _scattered(replace(answer, accesses=[a for a in answer.accesses if a.name in names]))

    return Goal(
        f"Coalesce {' and '.join(names)}: a warp must use all of each sector that it touches.", faults
    )


def wide_reads(name: str, nbytes: int) -> Goal:
    def faults(answer: Answer) -> Iterator[str]:
        for a in answer.accesses:
            if (a.name, a.kind) == (name, "read") and a.width < nbytes:
                yield f"A read of {name} is {a.width} bytes wide."

    return Goal(f"Read {nbytes} bytes of {name} with one instruction.", faults)


def few_atomics(most: int) -> Goal:
    def faults(answer: Answer) -> Iterator[str]:
        for a in answer.accesses:
            if (a.scope, a.kind) == ("global", "update") and a.reuse > most:
                yield f"The elements of {a.name} get {a.reuse:,.0f} atomic updates each, on average."

    return Goal(f"Make at most {most} atomic updates for each element in global memory.", faults)


def few_barriers(most: int) -> Goal:
    def faults(answer: Answer) -> Iterator[str]:
        for kernel in answer.module.kernels:
            if (waits := _waits(kernel.body)) > most:
                yield f"A work-item of {label_of(kernel.name)} stops at {counted(waits, 'barrier')}."

    return Goal(f"Stop a work-item at no more than {counted(most, 'barrier')} in each kernel.", faults)


def few_items(most: int) -> Goal:
    """Without it, a whole group for every row would balance any rows."""

    def faults(answer: Answer) -> Iterator[str]:
        if (launched := sum(facts.groups * facts.items for facts in answer.facts)) > most:
            yield f"There are {launched:,} work-items, and most would have no term to add."

    return Goal(f"Launch at most {most:,} work-items.", faults)


def short_loops(most: int) -> Goal:
    def faults(answer: Answer) -> Iterator[str]:
        for facts in answer.facts:
            for loop in facts.ragged():
                if (found := loop.lengths) and found.longest > most:
                    yield f"One work-item makes {found.longest:,} passes, where the mean is {found.mean:.2g}."

    return Goal(f"Give no work-item over {most} passes along a row, unless its whole group helps.", faults)


def long_rows_only(terms: int) -> Goal:
    """A group takes its long rows one after another, so calling every row long is no balance."""

    def faults(answer: Answer) -> Iterator[str]:
        assert answer.compiled.schedule
        for stage in answer.compiled.schedule.plan.stages.values():
            for over in (loop.shared_over for loop in stage.loops):
                if over and over < terms:
                    yield f"A whole group takes a row of only {over + 1} terms, which leaves most of it idle."

    return Goal(f"Give a whole group only rows of more than {terms} terms.", faults)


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
