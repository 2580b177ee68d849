"""Leaves out the accesses that a driver's compiler removes.

It moves an access out of the loops that do not change it and have no barrier, and loads an address once where unrolled
loops or later statements repeat it. Reading an image is a call, which not every driver will move.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from labkit.analysis.sites import Loop, Place, Site
from labkit.ir import algebra as alg
from labkit.ir.expr import ZERO, Buffer, Expr, Name, find


@dataclass(frozen=True)
class Executed:
    """Each time that `place` is reached, the site makes `times` accesses, in runs of `adjacent` vectors."""

    site: Site
    place: Place
    times: int
    adjacent: int = 1


def _varies_unseen(site: Site) -> bool:
    return any(next(find(index, Name), None) for index in site.at.args if index.reads)


def _can_leave(site: Site, neighbours: Sequence[Site]) -> bool:
    """Whether a register can stand in for it during a loop. `neighbours` are the loop's accesses to its array."""
    if all(other.kind == "read" for other in neighbours):
        return True
    return site.at.buffer.scope == "global" and all(other.at is site.at for other in neighbours)


def _lifted(site: Site, inside: dict[tuple[Loop, Buffer], list[Site]]) -> tuple[Place, list[Loop]]:
    """Where it runs, and the unrolled loops that then only add constants to its indices."""
    loops, tests, unrolled = list(site.place.loops), site.place.tests, []
    for loop in reversed(site.place.loops):
        name = loop.var.name
        if loop.mode not in ("serial", "unroll") or loop.has_barrier:
            break
        if not _can_leave(site, inside[loop, site.at.buffer]):
            break
        others = [limit for other in loops if other is not loop for limit in other.limits]
        tested = any(
            name in test.vars or (test.reads and loop.mode == "serial") for test in (*tests, *others)
        )
        if loop.mode == "serial":
            if tested or name in site.at.vars:
                break
            tests += tuple(alg.substitute(limit, {name: ZERO}) for limit in loop.limits)
        elif tested or loop.limits or any(alg.slope(index, name) is None for index in site.at.args):
            continue
        else:
            unrolled.append(loop)
        if loop.passes:
            loops.remove(loop)
    return Place(tuple(loops), tests), unrolled


def _offsets(site: Site, unrolled: Sequence[Loop]) -> tuple[tuple[Expr, ...], set[tuple[int, ...]]]:
    """Its indices without their constants, and the constants that the unrolled loops give them."""
    names = {loop.var.name: ZERO for loop in unrolled}
    parts = [alg.terms_of(alg.substitute(index, names)) for index in site.at.args]
    offsets = {tuple(offset for _, offset in parts)}
    for loop in unrolled:
        slopes = [alg.slope(index, loop.var.name) or 0 for index in site.at.args]
        offsets = {
            tuple(at + n * slope for at, slope in zip(offset, slopes, strict=True))
            for offset in offsets
            for n in range(loop.passes if any(slopes) else 1)
        }
    return tuple(alg.linear(terms.items()) for terms, _ in parts), offsets


def remaining(sites: Sequence[Site]) -> list[Executed]:
    inside: dict[tuple[Loop, Buffer], list[Site]] = defaultdict(list)
    for site in sites:
        for loop in site.place.loops:
            inside[loop, site.at.buffer].append(site)
    loaded: dict[object, list[tuple[Place, set[tuple[int, ...]]]]] = defaultdict(list)
    found = []
    for site in sites:
        if _varies_unseen(site) or site.kind == "update" or site.at.buffer.scope == "texture":
            found.append(Executed(site, site.place, 1))
            continue
        place, unrolled = _lifted(site, inside)
        base, offsets = _offsets(site, unrolled)
        if site.kind == "read":
            earlier = loaded[site.at.buffer, site.at.lanes, site.version, base]
            for before, held in earlier:
                if _always_precedes(before, place):
                    offsets -= held
            earlier.append((place, offsets))
        steps = ((loop, alg.slope(site.at.args[-1], loop.var.name)) for loop in unrolled if site.at.lanes > 1)
        adjacent = next((loop.passes for loop, step in steps if step == site.at.lanes), 1)
        found.append(Executed(site, place, len(offsets), adjacent))
    return [one for one in found if one.times]


def _always_precedes(earlier: Place, later: Place) -> bool:
    """Two tests on data may look alike and differ, so they count only within one place."""
    if earlier.loops != later.loops:
        return False
    return earlier is later or all(test in later.tests and not test.reads for test in earlier.tests)
