"""Finds the loops of machine code, and estimates which is the hottest. Nothing is profiled."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import scipy  # loads scipy.sparse, which takes a moment, on first use

from labkit.assembly.code import Instruction, Listing, Routine

PASSES = 8  # that every loop is taken to make
_INTEGER_WEIGHT = 0.25  # most of that arithmetic is on indices
_WARP = 32  # work-items that share a matrix instruction


@dataclass(frozen=True)
class Region:
    """A loop, without the loops in it; or, at `depth` 0, all of a routine that is in no loop."""

    routine: Routine
    members: tuple[int, ...]
    depth: int
    label: str = ""  # at which it is entered, or else its first

    @property
    def instructions(self) -> list[Instruction]:
        return [self.routine.instructions[n] for n in self.members]


def _edges(code: Sequence[Instruction], at: dict[str, int]) -> Iterator[tuple[int, int]]:
    """Within functions. A switch may go to any code of its function that nothing else leads to."""
    function = list(accumulate(int(each.starts_function) for each in code))
    ends = ("jump", "switch", "end")
    cases = [n for n in range(1, len(code)) if code[n - 1].flow in ends and not code[n].label]
    for n, each in enumerate(code):
        if each.flow not in ends and n + 1 < len(code):
            yield n, n + 1
        if each.flow in ("branch", "jump") and each.target in at:
            yield n, at[each.target]
        if each.flow == "switch":
            yield from ((n, case) for case in cases if function[case] == function[n])


def _nest(graph: Any, nodes: Any, depth: int) -> Iterator[tuple[list[int], int, int]]:
    """The own members, depth and entry of a region, then of each loop in it. `nodes[0]` is its entry.

    A loop is a strongly connected component. Without the edges to its entry, those that remain are its inner loops.
    """
    edges = graph[nodes][:, nodes].tocoo()
    kept = (edges.col != 0) | (depth == 0)
    sources, targets = edges.row[kept], edges.col[kept]
    inner = scipy.sparse.csr_array((edges.data[kept], (sources, targets)), shape=edges.shape)
    _, component = scipy.sparse.csgraph.connected_components(inner, connection="strong")
    within = component[sources] == component[targets]
    looping = np.unique(component[sources[within]])
    yield sorted(nodes[~np.isin(component, looping)].tolist()), depth, int(nodes[0])
    for number in looping:
        members = np.flatnonzero(component == number)
        entered = targets[~within & (component[targets] == number)]
        entry = entered.min() if entered.size else members[0]
        yield from _nest(graph, nodes[[entry, *members[members != entry]]], depth + 1)


def _regions(routine: Routine) -> Iterator[Region]:
    """A function's loops are as deep as its deepest call. Its other code belongs to the regions that call it."""
    code = routine.instructions
    at = {each.label: n for n, each in enumerate(code) if each.label}
    sources, targets = np.array(sorted(set(_edges(code, at))), np.int32).reshape(-1, 2).T
    graph = scipy.sparse.csr_array((np.ones(len(sources)), (sources, targets)), shape=(len(code), len(code)))

    def of_function(entry: int, callers: frozenset[int]) -> Iterator[tuple[list[int], int, int]]:
        reached = scipy.sparse.csgraph.breadth_first_order(graph, entry, return_predecessors=False)
        for members, depth, head in _nest(graph, np.array([entry, *sorted(reached[1:])]), 0):
            called = {at.get(code[n].target, entry) for n in members if code[n].flow == "call"}
            for callee in sorted(called - callers - {entry}):
                for theirs, deeper, their_head in of_function(callee, callers | {entry}):
                    if deeper:
                        yield theirs, depth + deeper, their_head
                    else:
                        members = [*members, *theirs]
            yield members, depth, head

    by_depth = sorted(of_function(0, frozenset()), key=lambda found: found[1])
    deepest = {(head, depth > 0): (members, depth) for members, depth, head in by_depth}
    for (head, _), (members, depth) in deepest.items():
        label = next(filter(None, (code[n].label for n in (head, *members))), "")
        yield Region(routine, tuple(dict.fromkeys(members)), depth, label)


def _work(each: Instruction) -> float:
    """The operations that an instruction does, and the words that it moves."""
    computed = 0.0
    if done := each.arithmetic:
        computed = math.prod(done.shape) / _WARP if done.shape else done.lanes
        computed *= (2 if done.multiply_add else 1) * (1 if done.floating else _INTEGER_WEIGHT)
    moved = sum(max(bits / 32, 1) for bits in (each.loads, each.stores) if bits is not None)
    return computed + (0 if each.spill else moved)


def ranked(listing: Listing) -> list[Region]:
    """The hottest first. In each kernel, a loop that does any work comes before the code outside loops."""

    def heat(region: Region) -> float:
        return sum(map(_work, region.instructions)) * math.pow(PASSES, region.depth) * region.routine.starts

    keyed = []
    for routine in listing.routines:
        regions = [(heat(region), region) for region in _regions(routine) if region.members]
        hottest_loop = max((own for own, region in regions if region.depth), default=0) or math.inf
        keyed += [(min(own, hottest_loop), region.depth, region) for own, region in regions]
    return [region for *_, region in sorted(keyed, key=lambda found: found[:2], reverse=True)]
