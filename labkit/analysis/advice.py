"""Ranks the reasons why a kernel is slower than it could be.

Each reason gets an estimated slowdown, from a coarse model of one compute unit: it is for ranking, not
prediction.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from labkit.analysis.accesses import SECTOR_BYTES, Access, extent_of
from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.dtypes import itemsize
from labkit.ir.expr import is_op
from labkit.ir.stmt import GROUP_AXES, KernelFunction
from labkit.ir.target import Target
from labkit.lowering.limits import declared

_WORTH_SAYING, _MOST_FINDINGS = 1.15, 3
# Bytes that one GPU compute unit gets each cycle from memory, and from its caches; and its multiply-adds.
_MEMORY_RATE, _CACHE_RATE, _ARITHMETIC_RATE = 16, 64, 128
_ITEMS_TO_HIDE_LATENCY, _MOST_REGISTERS, _SPARE_REGISTERS, _LINE_BYTES = 256, 255, 24, 64


@dataclass(frozen=True)
class Finding:
    cause: str
    evidence: str
    advice: str
    slowdown: float  # an estimate

    def __str__(self) -> str:
        return f"{self.cause} (estimated {self.slowdown:.1f} x slower): {self.evidence} {self.advice}"


def _passes(loops: Iterable[st.For]) -> int:
    return math.prod(extent_of(loop.var) for loop in loops)


@dataclass(frozen=True)
class KernelFacts:
    """What the rules know about one kernel. `feedback` is the driver's own report, if it has been built."""

    kernel: KernelFunction
    accesses: Sequence[Access]
    target: Target
    registers: int | None
    feedback: Mapping[str, int]

    @cached_property
    def groups(self) -> int:
        return math.prod(extent_of(bound.var) for bound in self.kernel.grid if bound.axis in GROUP_AXES)

    @cached_property
    def far(self) -> list[Access]:
        return [access for access in self.accesses if access.scope == "global" and access.count]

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
        return self.groups * self.kernel.items * sum(_passes(loops) for _, loops in self.updates)

    def cycles(self, access: Access, transactions: int) -> float:
        cached = access.kind == "read" and access.reuse > 2
        per = 1 if access.scope == "local" else SECTOR_BYTES / (_CACHE_RATE if cached else _MEMORY_RATE)
        return access.requests * max(transactions * per, 1)

    @cached_property
    def least_cycles(self) -> float:
        memory = sum(self.cycles(a, a.ideal) for a in self.accesses if a.scope != "local")
        local = sum(self.cycles(a, a.ideal) for a in self.accesses if a.scope == "local")
        return max(memory, local, self.multiply_adds / _ARITHMETIC_RATE, 1)


def _few_groups(facts: KernelFacts) -> Iterator[Finding]:
    units, groups, items = facts.target.compute_units, facts.groups, facts.kernel.items
    waiting = math.sqrt(units * _ITEMS_TO_HIDE_LATENCY / max(groups * items, 1)) if facts.target.gpu else 1
    if sum(access.count for access in facts.far) > 1 << 15:
        evidence = f"The launch has {groups:,} work-groups of {items} for {units} compute units."
        advice = "Use smaller tiles, bind more loops to groups, or split a sum with .partial."
        yield Finding("too few groups", evidence, advice, max(units / max(groups, 1), waiting))


def _wasted_transactions(facts: KernelFacts) -> Iterator[Finding]:
    base = facts.least_cycles
    for scope in ("global", "local"):
        wasteful = [a for a in facts.accesses if a.scope == scope and a.waste > 1.3]
        own = [a for a in wasteful if a.transactions > a.ideal + (scope == "global")]
        extra = [facts.cycles(a, a.transactions) - facts.cycles(a, a.ideal) for a in own]
        if not own:
            continue
        worst = own[extra.index(max(extra))]
        gap = abs(worst.addresses[1] - worst.addresses[0])
        if scope == "global":
            evidence = (
                f"Neighbouring work-items {worst.kind} {worst.name} at addresses {gap:,} bytes apart, so a "
                f"request moves {worst.transactions} sectors of 32 B where {worst.ideal} would do."
            )
            advice = (
                f"Bind the loop that runs along {worst.name}'s last axis to local.x, or turn a tile in "
                "local memory with cache_read."
            )
            yield Finding("coalescing", evidence, advice, 1 + sum(extra) / base)
        else:
            evidence = (
                f"Work-items {worst.kind} {worst.name} at addresses {gap:,} bytes apart: a "
                f"{worst.waste:.0f}-way conflict in its 32 banks."
            )
            advice = f"Add .pad_cache({worst.name!r}, 1), or swizzle_cache."
            yield Finding("bank conflict", evidence, advice, 1 + sum(extra) / base)


def _spills(facts: KernelFacts) -> Iterator[Finding]:
    cap = facts.registers or _MOST_REGISTERS
    arrays = [b for b in declared(facts.kernel, "private") if b.shape]
    advice = "Give each work-item a smaller tile, unroll the loops over it, or raise limit_registers."
    if "spill_bytes" in facts.feedback:
        if spilled := max(facts.feedback["spill_bytes"], facts.feedback.get("stack_bytes", 0)):
            evidence = f"The driver keeps {spilled} B of each work-item in memory, not in registers."
            yield Finding("spills", evidence, advice, 1.2 + spilled / 128)
    elif (need := int(sum(b.nbytes for b in arrays)) // 4 + _SPARE_REGISTERS) > cap:
        evidence = (
            f"Private arrays and indices need an estimated {need} registers, and a work-item may have {cap}."
        )
        yield Finding("spills", evidence, advice, 1.2 + 8 * (need - cap) / need)


def _narrow_on_gpu(facts: KernelFacts) -> Iterator[Finding]:
    streamed = [a for a in facts.far if a.reuse <= 2 and a.waste <= 1.3]
    share = sum(facts.cycles(a, a.ideal) for a in streamed) / facts.least_cycles
    in_flight = sum(a.in_flight for a in streamed if a.kind == "read") or sum(a.in_flight for a in streamed)
    if streamed and in_flight < 16:
        evidence = (
            f"Each work-item has only {in_flight} B on their way from memory at a time; it takes about 16 "
            "to keep it busy."
        )
        advice = "Split the innermost loop and vectorize it."
        yield Finding("vector width", evidence, advice, 1 + min(share, 1) * ((16 / in_flight) ** 0.5 - 1))
    items, warp = facts.kernel.items, facts.target.warp
    if items < warp and facts.groups > 1:
        evidence = f"A group of {items} leaves {warp - items} of a warp's {warp} lanes idle."
        yield Finding("small groups", evidence, "Bind a loop of 64 to 256 passes to local.x.", warp / items)


def _rereads(facts: KernelFacts) -> Iterator[Finding]:
    reads = [a for a in facts.far if a.kind == "read" and a.reuse >= 8]
    for_each_sum = sum(a.instructions for a in reads) / max(facts.multiply_adds, 1)
    if reads and facts.multiply_adds and for_each_sum > 0.2:
        worst = max(reads, key=lambda a: a.instructions)
        evidence = (
            f"Each element of {worst.name} is read from global memory {worst.reuse:,.0f} times: "
            f"{for_each_sum:.2g} reads for each multiply-add."
        )
        keep = ", share tiles with cache_read(..., 'local')," if facts.target.gpu else ""
        advice = f"Tile the loops{keep} and hold a block of results with cache_write."
        yield Finding("reuse", evidence, advice, 1 + 2 * for_each_sum)


def _on_cpu(facts: KernelFacts) -> Iterator[Finding]:
    width, total = facts.target.vector_bytes, sum(a.instructions for a in facts.accesses) or 1
    strided = [a for a in facts.far if (a.stride or 0) >= _LINE_BYTES and a.in_flight < _LINE_BYTES // 2]
    jumping = [a for a in strided if a.count / a.shared / a.reuse * a.element_bytes > 1 << 15]
    if jumping:
        worst = max(jumping, key=lambda a: a.count)
        evidence = (
            f"The innermost loop jumps {worst.stride:,} bytes at a time through {worst.name}, using "
            f"{worst.in_flight} B of each 64 B cache line."
        )
        advice = (
            "Reorder so that the innermost loop runs along its last axis, or copy a tile with "
            "cache_read(..., 'private')."
        )
        yield Finding("stride", evidence, advice, 1 + 8 * sum(a.instructions for a in jumping) / total)
    if facts.updates:
        store, loops = max(facts.updates, key=lambda update: _passes(update[1]))
        size = itemsize(store.to.dtype)
        lanes = _passes(loop for loop in loops if loop.mode == "vector")
        held = int(store.to.buffer.nbytes) if store.to.buffer.scope == "private" else 0
        registers = (32 if width >= 64 else 16) * width
        elements = sum(a.count / a.shared / max(a.reuse, 1) for a in facts.far)
        if held and lanes * size < width:
            evidence = f"The sum is taken {lanes} at a time, and this CPU's vectors hold {width // size}."
            advice = "Split a loop by that width and vectorize it."
            yield Finding("vector width", evidence, advice, (width / size / lanes) ** 0.7)
        elif held > registers and any(loop.mode == "unroll" for loop in loops):
            name = store.to.buffer.name
            evidence = f"{name} takes {held} B, and the vector registers hold about {registers} B."
            advice = "Use a smaller block of results."
            yield Finding("spills", evidence, advice, 1 + min(held / registers - 0.8, 1.5))
        elif 0 < held < 4 * width and facts.multiply_adds > 8 * elements:
            sums = max(held // width, 1)
            evidence = (
                f"Only {sums} sums are in progress, and each addition waits about 4 cycles for the last."
            )
            advice = "Unroll a loop over the results, so that 8 or more sums overlap."
            yield Finding("latency", evidence, advice, 4 * width / max(held, width))
    if effects.synchronizes(facts.kernel.body):
        evidence = (
            f"A CPU runs the group's {facts.kernel.items} work-items as a loop, and saves each one's state "
            "at every barrier."
        )
        yield Finding("barriers", evidence, "Use groups of one work-item, with private caches.", 1.5)


def findings(kernels: Sequence[KernelFacts]) -> list[Finding]:
    """The worst few, each cause once. A small kernel's faults count for less than a large one's."""
    best: dict[str, Finding] = {}
    total = sum(facts.least_cycles for facts in kernels)
    for facts in kernels:
        rules = (_wasted_transactions, _spills, _narrow_on_gpu) if facts.target.gpu else (_on_cpu,)
        for found in (found for rule in (*rules, _few_groups, _rereads) for found in rule(facts)):
            slowdown = 1 + (found.slowdown - 1) * facts.least_cycles / total
            if slowdown >= max(_WORTH_SAYING, best[found.cause].slowdown if found.cause in best else 0):
                best[found.cause] = replace(found, slowdown=slowdown)
    return sorted(best.values(), key=lambda found: -found.slowdown)[:_MOST_FINDINGS]
