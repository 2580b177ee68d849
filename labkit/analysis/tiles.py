"""Which elements of each tensor one work-group, one work-item and one vector touch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from labkit.analysis.accesses import SIZE, AccessSite, extent_of, sites
from labkit.compiler import Compiled
from labkit.ir import algebra as alg
from labkit.ir.evaluate import evaluate
from labkit.ir.stmt import GROUP_AXES, KernelFunction

GROUP, ITEM, VECTOR = 1, 2, 3
_MOST_POINTS, _MOST_CELLS = 1 << 20, 192


@dataclass(frozen=True)
class Footprint:
    """`cells` covers the window `rows` x `columns` of the last two axes, with the finest level that touches
    each.
    """

    name: str
    shape: tuple[int, ...]
    rows: range
    columns: range
    cells: Any


def main_kernel(compiled: Compiled) -> KernelFunction | None:
    return next(reversed(compiled.trace["nest"].kernels), None)


def group_counts(kernel: KernelFunction) -> dict[str, int]:
    return {bound.var.name: extent_of(bound.var) for bound in kernel.grid if bound.axis in GROUP_AXES}


def _touched(site: AccessSite, kernel: KernelFunction, group: dict[str, int], level: int) -> tuple[Any, Any]:
    tests = alg.all_of(test for test in site.tests if not test.reads)
    free = [loop.var for loop in site.loops if level < VECTOR or loop.mode == "vector"]
    free += [bound.var for bound in kernel.grid if bound.axis not in GROUP_AXES and level == GROUP]
    free = [var for var in free if var.name in site.at.vars]
    spans = {var.name: np.arange(min(extent_of(var), _MOST_POINTS)) for var in free}
    # Thin the longest loop out: the picture is coarser anyway.
    while math.prod(map(len, spans.values())) > _MOST_POINTS:
        longest = max(spans, key=lambda name: len(spans[name]))
        spans[longest] = spans[longest][::2]
    values = {**group, **dict(zip(spans, np.ix_(*spans.values()), strict=True))}
    indices = [evaluate(at, values, SIZE) for at in site.at.args[-2:]]
    rows, columns, active = np.broadcast_arrays(*[0, 0, *indices][-2:], evaluate(tests, values, SIZE))
    return rows[active], columns[active]


def _window(touched: Any, extent: int) -> range:
    """The whole axis if the tile shows there, else the tile with some room around it."""
    low, high = int(touched.min()), int(touched.max()) + 1
    room = max(2 * (high - low), 16)
    if extent <= 2 * room + high - low:
        return range(extent)
    return range(max(low - room, 0), min(high + room, extent))


def footprints(compiled: Compiled, group: dict[str, int]) -> list[Footprint]:
    """For the last kernel, the given group, and its first work-item."""
    kernel, found = main_kernel(compiled), []
    if kernel is None:
        return []
    functions = {function.name: function for function in compiled.trace["nest"].functions}
    own = [site for site in sites(kernel.body, functions) if site.at.buffer.scope in ("global", "texture")]
    for buffer in dict.fromkeys(site.at.buffer for site in own):
        shape = tuple(int(evaluate(extent, {}, SIZE)) for extent in buffer.shape)
        points = {}
        for level in (GROUP, ITEM, VECTOR):
            touched = [_touched(site, kernel, group, level) for site in own if site.at.buffer is buffer]
            points[level] = [np.concatenate(axis) for axis in zip(*touched, strict=True)]
        if not points[GROUP][0].size:
            continue
        windows = list(map(_window, points[GROUP], (1, 1, *shape)[-2:]))
        cells = np.zeros([max(min(len(window), _MOST_CELLS), 1) for window in windows], np.uint8)
        for level, axes in points.items():
            scaled = [
                ((axis - w.start) * n // max(len(w), 1)).clip(0, n - 1)
                for axis, w, n in zip(axes, windows, cells.shape, strict=True)
            ]
            cells[tuple(scaled)] = level
        found.append(Footprint(buffer.name, shape, windows[0], windows[1], cells))
    return found
