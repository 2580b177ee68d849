"""What work-items cost each other: atomics on one element, and warps whose lanes do not keep together.

Where data decides, these look at the inputs, if they are at hand.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from labkit.analysis.facts import OPERATIONS_A_CYCLE, Lengths
from labkit.analysis.sites import Loop, Place, Site, Sites
from labkit.ir import algebra as alg
from labkit.ir.evaluate import evaluate
from labkit.ir.expr import Expr, Load, Name, walk
from labkit.ir.stmt import GROUP_AXES, LOCAL_AXES

_MOST_ITEMS, _MOST_PASSES = 1 << 20, 8  # that are looked at


class Crowds:
    def __init__(self, sites: Sites, warp: int) -> None:
        self.sites, self.warp = sites, warp
        by_axis = {loop.mode: loop for loop in sites.grid}
        self._items = [by_axis[axis] for axis in reversed(LOCAL_AXES) if axis in by_axis]
        self._groups = [loop for loop in sites.grid if loop.mode in GROUP_AXES]
        self.items = math.prod(loop.passes for loop in self._items)
        self.groups = math.prod(loop.passes for loop in self._groups)

    def _grid(self, most: int) -> dict[str, Any]:
        """A row for each of some groups, and a column for each work-item."""
        count = min(self.groups, most)
        groups = ((np.arange(count) + 0.5) * self.groups / max(count, 1)).astype(np.int64)[:, None]
        found: dict[str, Any] = {}
        for loops, numbers in ((self._groups, groups), (self._items, np.arange(self.items)[None])):
            for loop in reversed(loops):  # np.unravel_index is wrong on a long column, in numpy 2.4
                numbers, found[loop.var.name] = np.divmod(numbers, max(loop.passes, 1))
        return found

    def is_known(self, e: Expr) -> bool:
        data = (node for node in walk(e) if isinstance(node, Load | Name))
        return all(isinstance(node, Load) and node.buffer.name in self.sites.arrays for node in data)

    def _evaluated(self, place: Place, e: Expr, at: dict[str, Any]) -> list[Any]:
        """`e`, and whether its place is reached."""
        known = alg.all_of(filter(self.is_known, place.conditions))
        return [evaluate(x, at, arrays=self.sites.arrays) for x in (e, known)]

    def _where_it_runs(self, place: Place, e: Expr, at: dict[str, Any], rows: int) -> tuple[Any, Any]:
        """`e` for each work-item, and which of them get there."""
        value, active = self._evaluated(place, e, at)
        return np.broadcast_to(value, (rows, self.items)), np.broadcast_to(active, (rows, self.items))

    def _by_warp(self, values: Any) -> Any:
        return np.pad(values, ((0, 0), (0, -self.items % self.warp))).reshape(len(values), -1, self.warp)

    def busiest(self, site: Site, elements: int) -> tuple[float, bool]:
        """The share of a site's updates that go to one element, and whether that is known or the best case."""
        address = (
            site.at.args[0]
            if site.at.buffer.scope == "global"
            else alg.flat(site.at.args, site.at.buffer.shape)
        )
        if not self.is_known(address):
            return 1 / elements, False
        rows, rng = min(self.groups, 64), np.random.default_rng(0)
        own = [loop for loop in site.place.loops if loop not in self.sites.grid]
        turns = max(4096 // (rows * self.items), 1)
        at = {
            name: np.repeat(x, turns, 0) if len(x) == rows > 1 else x for name, x in self._grid(rows).items()
        }
        at |= {loop.var.name: rng.integers(0, max(loop.passes, 1), (rows * turns, 1)) for loop in own}
        places, active = self._where_it_runs(site.place, address, at, rows * turns)
        counts = np.unique(places[active], return_counts=True)[1]
        # A few meetings in a small sample are chance.
        return max((counts.max() - 1) / counts.sum() if counts.max(initial=0) > 8 else 0, 1 / elements), True

    def idle_cycles(self) -> tuple[float, float]:
        """What warps spend on branches beyond what they would if those who take one sat together.

        Gives that, and the share of lanes at work in the branch that costs the most.
        """
        costs: Counter[Place] = Counter(
            site.place for site in self.sites.accesses if site.at.buffer.scope == "local"
        )
        for (place, _), count in self.sites.flops.items():
            costs[place] += count / OPERATIONS_A_CYCLE  # type: ignore[assignment]
        names = {loop.var.name for loop in self._items}
        found = [(0.0, 1.0)]
        for place, cost in costs.items():
            tests = [test for test in place.conditions if self.is_known(test)]
            if self.items <= self.warp or not any(test.vars & names for test in tests):
                continue
            rows, used = min(self.groups, 16 if any(t.reads for t in tests) else 1), alg.all_of(tests).vars
            own = [loop for loop in place.loops if loop.var.name in used and loop not in self.sites.grid]
            passes = (range(0, loop.passes, -(-loop.passes // _MOST_PASSES) or 1) for loop in own)
            grid, lanes, warps, fewest = self._grid(rows), 0, 0, 0
            for numbers in itertools.islice(itertools.product(*passes), _MOST_PASSES**2):
                at = grid | {loop.var.name: n for loop, n in zip(own, numbers, strict=True)}
                active = self._where_it_runs(place, alg.index(0), at, rows)[1]
                lanes += int(active.sum())
                warps += int(self._by_warp(active).any(2).sum())
                fewest += int((-(-active.sum(1) // self.warp)).sum())
            if warps > fewest:
                found.append((place.runs()[0] / lanes * (warps - fewest) * cost, lanes / warps / self.warp))
        return sum(cycles for cycles, _ in found), max(found)[1]

    def ragged(self) -> Iterator[tuple[Loop, Place]]:
        """The outermost loops whose extent comes from an input."""
        for loop, place in self.sites.by_data:
            if loop.stop and not place.open_ended and any(isinstance(n, Load) for n in walk(loop.stop)):
                yield loop, place

    def _leaders(self, loop: Loop) -> Any:
        """Of the work-items of a group that read their extent from one place, the first."""
        assert loop.stop
        indices = [at for node in walk(loop.stop) if isinstance(node, Load) for at in node.args]
        places = [np.broadcast_to(evaluate(at, self._grid(1)), (1, self.items))[0] for at in indices]
        return np.sort(np.unique(places or [[0]], axis=1, return_index=True)[1])

    def differs_in_a_warp(self, loop: Loop) -> bool:
        return bool((self._leaders(loop) < self.warp).sum() > 1)

    def _longest(self, loop: Loop, place: Place) -> int:
        """One row can decide this, and a sample would miss it."""
        assert loop.stop
        leaders = self._leaders(loop)
        grid = self._grid(max(4 * _MOST_ITEMS // len(leaders), 1))
        at = {name: x[:, leaders] if x.shape[1] > 1 else x for name, x in grid.items()}
        stops, active = self._evaluated(place, loop.stop, at)
        return int(np.where(active, stops, 0).max())

    def lengths(self, loop: Loop, place: Place) -> Lengths | None:
        if not loop.stop or not self.is_known(loop.stop) or not self.groups:
            return None
        rows = min(self.groups, max(_MOST_ITEMS // self.items, 1))
        stops, active = self._where_it_runs(place, loop.stop, self._grid(rows), rows)
        if not (passes := np.where(active, np.maximum(stops, 0), 0)).any():
            return None
        slowest = self._by_warp(passes).max(2)
        longest = max(int(passes.max()), self._longest(loop, place) if rows < self.groups else 0)
        return Lengths(passes.mean(), slowest.mean(), longest, slowest.size * self.groups / rows)
