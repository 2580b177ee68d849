"""The rules of advice about work-items that wait for each other: contention, divergence and imbalance."""

from __future__ import annotations

import math
from collections.abc import Iterator

from labkit.analysis.facts import KernelFacts
from labkit.analysis.finding import Finding
from labkit.analysis.warps import SECTOR_BYTES

_CPU_ATOMIC_CYCLES = 20
_WARPS_A_UNIT = 32  # that run side by side
_PASSES_IN_A_LAUNCH = 32  # a launch takes as long as these, of a loop that waits for memory
_FEW_UPDATES = 4096


def contention(facts: KernelFacts) -> Iterator[Finding]:
    """Memory takes the updates of one sector in turn. A group has its local memory to itself."""
    for atomics in (atomics for atomics in facts.atomics() if atomics.updates >= _FEW_UPDATES):
        own, updates, share = atomics.access, atomics.updates, atomics.share
        name, elements = own.name, max(math.prod(own.shape), 1)
        if not facts.target.gpu:
            waits: float = updates * _CPU_ATOMIC_CYCLES * (own.reuse >= 8)
        elif own.scope == "local":
            waits = updates * (share - 1 / facts.target.warp)
        else:
            in_a_sector = min(SECTOR_BYTES / own.element_bytes / elements, 1)
            waits = updates * max(share, in_a_sector) * facts.target.compute_units
        most = (
            "all go" if share > 0.99 else f"{'about' if atomics.known else 'at least'} {100 * share:.2g}% go"
        )
        evidence = f"There are {updates:,} atomic updates of {name}, and {most} to one element, where they take turns."
        if own.scope == "local":
            advice = "Work-items should first combine what they can, or update different elements."
        elif elements * own.element_bytes in (*facts.local_bytes, *facts.private_bytes):
            advice = "Each group should take more values, so that fewer copies are merged."
        else:
            advice = "Each group should update a copy of its own, and merge that once."
        yield Finding(
            "contention", evidence, advice, max(waits / facts.least_cycles, 1), name, places=own.places
        )


def divergence(facts: KernelFacts) -> Iterator[Finding]:
    idle = facts.idling()
    evidence = (
        f"A warp goes through a branch if any of its work-items does, and only {idle.at_work:.0%} of them do."
    )
    advice = "The work-items that take a branch should be neighbours."
    yield Finding("divergence", evidence, advice, 1 + idle.cycles / facts.least_cycles, places=idle.places)
    for loop in facts.ragged():
        differs = loop.differs_in_a_warp
        advice = "Fewer work-items should share each run."
        if differs:
            advice = (
                "The work-items of a warp should share one run of terms, or have runs of about one length."
            )
        if not (found := loop.lengths):
            if differs:
                evidence = (
                    "Data decides how long each work-item's loop is, and a warp takes as long as its longest."
                )
                yield Finding("divergence", evidence, advice, 1.3)
            continue
        evidence = (
            f"On these inputs a work-item's loop makes {found.mean:.3g} passes on average, but its warp waits for "
            f"the longest of its own, which makes {found.of_a_warp:.3g}."
        )
        yield Finding(
            "divergence", evidence, advice, math.sqrt(found.of_a_warp / found.mean), places=loop.places
        )
        even = max(found.mean * found.warps / (facts.target.compute_units * _WARPS_A_UNIT), 1)
        evidence = (
            f"On these inputs one work-item's loop makes {found.longest:,} passes, where an even share of the work "
            f"would be {even:,.0f}. The rest of the device waits for it."
        )
        if found.longest > 2 * found.of_a_warp:  # or else there are just too few groups
            advice = "More work-items should share a long run of terms."
            yield Finding(
                "imbalance",
                evidence,
                advice,
                found.longest / max(even, _PASSES_IN_A_LAUNCH),
                places=loop.places,
            )
