"""The rules that find why a kernel is slower than it could be.

Each reason gets an estimated slowdown, from a coarse model of one compute unit: it is for ranking, not
prediction. A rule's advice names an aim and never a step, since a step has to be tried first.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from labkit.analysis.accesses import Access, array_bytes
from labkit.analysis.facts import KernelFacts
from labkit.analysis.finding import Finding
from labkit.analysis.waiting import contention, divergence
from labkit.errors import counted

_ITEMS_TO_HIDE_LATENCY, _MOST_REGISTERS, _SPARE_REGISTERS, _LINE_BYTES = 256, 255, 24, 64
_SMALL_KERNEL = 1 << 15  # accesses. With fewer, the launch takes longer than the work
_NEAREST_CACHE_BYTES = 1 << 15
_TABLE_BYTES = 1 << 10  # an array this small, such as a filter's weights, costs nothing to read again


def _few_groups(facts: KernelFacts) -> Iterator[Finding]:
    units, groups, items = facts.target.compute_units, facts.groups, facts.items
    waiting = math.sqrt(units * _ITEMS_TO_HIDE_LATENCY / max(groups * items, 1)) if facts.target.gpu else 1
    if sum(access.count for access in facts.far) > _SMALL_KERNEL:
        evidence = (
            f"The launch has {counted(groups, 'work-group')} of {counted(items, 'work-item')} for "
            f"{counted(units, 'compute unit')}."
        )
        advice = "Share the work among more of them."
        yield Finding("too few groups", evidence, advice, max(units / max(groups, 1), waiting))


def _wasted_transactions(facts: KernelFacts) -> Iterator[Finding]:
    for scope in ("global", "local"):
        own = [a for a in facts.accesses if a.scope == scope and a.waste > 1.3]
        if scope == "global":  # a slice that moves each of its sectors only once can do no better
            own = [a for a in own if a.transactions > a.ideal + 1]
            own = [a for a in own if facts.chose_layout or a.open_ended or a.reuse * a.waste > 1.05]
        if not own:
            continue
        extra = list(map(facts.wasted_cycles, own))
        worst, slowdown = own[extra.index(max(extra))], 1 + sum(extra) / facts.least_cycles
        together = worst.gap <= worst.width
        apart = "at scattered addresses" if worst.is_scattered else f"at addresses {worst.gap:,} bytes apart"
        if scope == "global":
            where = "in short runs that lie apart" if together else apart
            evidence = (
                f"Neighbouring work-items {worst.kind} {worst.name} {where}, so a request moves "
                f"{worst.transactions} sectors of 32 B where {worst.ideal} would do."
            )
            advice = f"A warp should run along the last axis of {worst.name}."
            yield Finding("coalescing", evidence, advice, slowdown, worst.name, places=worst.places)
        else:
            where = "in runs that share banks" if together else apart
            evidence = (
                f"Work-items {worst.kind} {worst.name} {where}, so its 32 banks take {worst.transactions} "
                f"cycles for a request where {worst.ideal} would do."
            )
            advice = "The work-items of a warp should land in different banks."
            yield Finding("bank conflict", evidence, advice, slowdown, worst.name, places=worst.places)


def _scattered_constants(facts: KernelFacts) -> Iterator[Finding]:
    for a in facts.accesses:
        if a.scope == "constant" and a.waste > 1:
            evidence = f"A warp reads {a.name} at {a.transactions} addresses, and constant memory serves one at a time."
            advice = (
                f"The work-items of a warp should read one element of {a.name}, or it should be in a buffer."
            )
            slowdown = 1 + facts.wasted_cycles(a) / facts.least_cycles
            yield Finding("constant memory", evidence, advice, slowdown, a.name, places=a.places)


def _spills(facts: KernelFacts) -> Iterator[Finding]:
    cap = facts.most_registers or _MOST_REGISTERS
    advice = "Each work-item should hold less, and index what it holds only by unrolled loops."
    if "spill_bytes" in facts.feedback:
        if spilled := max(facts.feedback["spill_bytes"], facts.feedback.get("stack_bytes", 0)):
            evidence = f"The driver keeps {spilled} B of each work-item in memory, not in registers."
            yield Finding("spills", evidence, advice, 1.2 + spilled / 128)
    elif (need := sum(facts.private_bytes) // 4 + _SPARE_REGISTERS) > cap:
        evidence = (
            f"Private arrays and indices need an estimated {need} registers, and a work-item may have {cap}."
        )
        yield Finding("spills", evidence, advice, 1.2 + 8 * (need - cap) / need)


def _in_flight(accesses: Sequence[Access]) -> int:
    """The bytes that a work-item usually asks for at once. The code for an edge runs seldom, and adds little."""
    most_runs = max((a.count * a.element_bytes / a.in_flight for a in accesses), default=1)
    return round(sum(a.count * a.element_bytes for a in accesses) / most_runs)


def _narrow_on_gpu(facts: KernelFacts) -> Iterator[Finding]:
    def is_streamed(a: Access) -> bool:
        return a.scope == "global" and a.reuse <= 2 and a.waste <= 1.3 and bool(a.addresses)

    streamed = list(filter(is_streamed, facts.accesses))
    reads = [a for a in facts.accesses if a.scope != "local" and a.kind == "read"]
    in_flight = _in_flight(reads or streamed)
    is_large = sum(a.count for a in streamed) > _SMALL_KERNEL
    if is_large and in_flight < 16 and not facts.open_ended:
        evidence = (
            f"Each work-item has only {in_flight} B on the way from memory at a time; it takes about 16 "
            "to keep it busy."
        )
        advice = "Each work-item should move several elements at once."
        waits = (16 / max(in_flight, 1)) ** 0.5
        slower = facts.cycles_of(
            [replace(a, requests=a.requests * waits) if is_streamed(a) else a for a in facts.accesses]
        )
        places = max(streamed, key=lambda a: (a.kind == "read", a.count)).places
        yield Finding("vector width", evidence, advice, slower / facts.least_cycles, places=places)
    items, warp = facts.items, facts.target.warp
    if items < warp and facts.groups > 1:
        evidence = f"A group of {items} leaves {warp - items} of a warp's {warp} lanes idle."
        yield Finding("small groups", evidence, "A group should fill a warp at least.", warp / items)


def _doubles(facts: KernelFacts) -> Iterator[Finding]:
    if facts.flops["float64"] and not facts.doubles_given:
        evidence = (
            "It computes in float64, though no array that it is given has that type. A GPU does that at half "
            "the rate of float32 at best, and most at 1/32 or less."
        )
        share = facts.flops["float64"] / facts.flops.total()
        yield Finding("float64", evidence, facts.float64_advice, 1 + (1 if facts.open_ended else share**0.5))


def reread(accesses: Sequence[Access]) -> list[Access]:
    reads = (a for a in accesses if a.scope == "global" and a.kind == "read" and a.reuse >= 8 and a.addresses)
    return [a for a in reads if array_bytes(a) > _TABLE_BYTES]


def rewritten(accesses: Sequence[Access]) -> list[Access]:
    """The writes of a sum that is kept in global memory."""
    names = {a.name for a in reread(accesses)}
    return [a for a in accesses if a.kind == "write" and a.name in names and a.reuse >= 8]


def _cost_of_repeats(facts: KernelFacts, repeats: Mapping[Access, float]) -> float:
    """The slowdown from making some accesses so many times as often as is needed."""

    def needed(a: Access, times: float) -> Access:
        return replace(a, count=int(a.count / times), requests=a.requests / times, reuse=a.reuse / times)

    return facts.least_cycles / facts.cycles_of([needed(a, repeats.get(a, 1)) for a in facts.accesses])


def _rereads(facts: KernelFacts) -> Iterator[Finding]:
    reads = reread(facts.accesses)
    if facts.target.gpu:  # one load serves a whole warp that shares an address
        reads = [a for a in reads if a.gap or len(a.addresses) == 1]
    elif not facts.sums:  # the nearest cache serves a stencil
        reads = [a for a in reads if a.reuse >= 32]
    each = sum(a.instructions for a in reads) / max(facts.operations + facts.matrix_flops, 1)
    if facts.operations and each > 0.1:
        worst = max(reads, key=lambda a: a.reuse * math.prod(a.shape) / a.lanes)
        evidence = (
            f"Each element of {worst.name} is read from global memory {worst.reuse:,.0f} times, which makes "
            f"{counted(100 * each, 'load')} for every 100 operations."
        )
        held = "local memory or in registers" if facts.target.gpu else "registers"
        advice = f"What is loaded should be kept in {held}, and serve several results."
        repeats = {a: a.reuse for a in (*reads, *rewritten(facts.accesses))}
        slowdown = min(1 + 4 * each, _cost_of_repeats(facts, repeats))
        yield Finding("reuse", evidence, advice, slowdown, worst.name, places=worst.places)


def _texels(facts: KernelFacts) -> Iterator[Finding]:
    images = [a for a in facts.accesses if a.scope == "texture" and a.kind == "read" and a.reuse >= 2]
    for name, reuse in {a.name: a.reuse for a in images}.items():
        own = [a for a in images if a.name == name]
        used = facts.elements_used(name) / sum(a.count for a in own)
        if 0 < used <= 0.5:
            evidence = (
                f"Each texel of {name} is fetched {reuse:,.0f} times, and a fetch uses only {4 * used:.2g} "
                "of its 4 lanes."
            )
            advice = "A work-item should use the four elements that share a texel together."
            slowdown = _cost_of_repeats(facts, dict.fromkeys(own, min(1 / used, reuse)))
            yield Finding("texels", evidence, advice, slowdown, name)


def _strides(facts: KernelFacts) -> Iterator[Finding]:
    strided = [a for a in facts.far if (a.stride or 0) >= _LINE_BYTES and a.in_flight < _LINE_BYTES // 2]
    large = [a for a in strided if min(a.sweep, array_bytes(a)) > _NEAREST_CACHE_BYTES]
    # An array of which one element in each line is wanted can be read in no better order.
    if jumping := [a for a in large if a.reuse * _LINE_BYTES > 1.05 * a.element_bytes]:
        worst = max(jumping, key=lambda a: a.count)
        evidence = (
            f"The innermost loop jumps {worst.stride:,} bytes at a time through {worst.name}, using "
            f"{worst.in_flight} B of each 64 B cache line."
        )
        advice = (
            f"The innermost loop should run along the last axis of {worst.name}, or stay in a small tile."
        )
        share = sum(a.instructions for a in jumping) / sum(a.instructions for a in facts.accesses)
        yield Finding("stride", evidence, advice, 1 + 8 * share, worst.name, places=worst.places)


def _sums_on_cpu(facts: KernelFacts) -> Iterator[Finding]:
    if not (main := facts.main_sum):
        return
    width, size, lanes, held = facts.target.vector_bytes, main.element_bytes, main.lanes, main.held
    registers = (32 if width >= 64 else 16) * width
    elements = sum({a.name: math.prod(a.shape) for a in facts.far}.values())
    if held and lanes * size < width:
        evidence = f"The sum is taken {lanes} at a time, and this CPU's vectors hold {width // size}."
        advice = "A loop should run across the lanes of a vector."
        yield Finding("vector width", evidence, advice, (width / size / lanes) ** 0.7)
    elif held > registers and main.unrolled:
        evidence = f"{main.name} takes {held} B, and the vector registers hold about {registers} B."
        yield Finding(
            "spills",
            evidence,
            "The block of results should be smaller.",
            1 + min(held / registers - 0.8, 1.5),
        )
    elif 0 < held < 4 * width and main.multiply_adds > 8 * elements:
        sums = max(held // width, 1)
        evidence = (
            f"Only {counted(sums, 'sum')} {'is' if sums == 1 else 'are'} in progress, and each addition waits "
            "about 4 cycles for the last."
        )
        advice = "Each work-item should work on 8 or more sums at once."
        yield Finding("latency", evidence, advice, 4 * width / max(held, width))


def _barriers_on_cpu(facts: KernelFacts) -> Iterator[Finding]:
    if facts.items > 1 and facts.synchronizes:
        evidence = (
            f"A CPU runs the group's {facts.items} work-items as a loop, and saves each one's state "
            "at every barrier."
        )
        yield Finding(
            "barriers", evidence, "A CPU prefers groups of one work-item, with private caches.", 1.5
        )


def cycles(facts: KernelFacts, found: Sequence[Finding]) -> float:
    """An estimate for the whole kernel. Loads that are repeated are already among its least cycles."""
    # What a loop that data ends does in all is the same under every schedule, and is not counted.
    least = 1 if any(facts.ragged()) else facts.least_cycles
    return least * math.prod(f.slowdown for f in found if f.cause not in ("reuse", "texels"))


def findings(facts: KernelFacts) -> list[Finding]:
    """All that apply, however slight."""
    on_gpu = (_wasted_transactions, _scattered_constants, _spills, _narrow_on_gpu, _doubles, divergence)
    on_cpu = (_strides, _sums_on_cpu, _barriers_on_cpu)
    rules = (*(on_gpu if facts.target.gpu else on_cpu), _few_groups, _rereads, _texels, contention)
    return [facts.worded(found) for rule in rules for found in rule(facts) if found.slowdown > 1]
