"""Which elements of each tensor one work-group, its first work-item and one access touch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from labkit.analysis.indices import Sizes
from labkit.analysis.sites import Loop, Place, Site, Sites
from labkit.compiler import Compiled
from labkit.ir import algebra as alg
from labkit.ir.dtypes import itemsize
from labkit.ir.evaluate import evaluate
from labkit.ir.expr import Var, load
from labkit.ir.stmt import GROUP_AXES, LOCAL_AXES
from labkit.ir.symbol import Symbol, label_of

GROUP, ITEM, ACCESS = 1, 2, 3
_MOST_POINTS = 1 << 19
_MARGIN = 1  # untouched elements that are shown around a tile
_MOST_SHOWN, _HEAD, _TAIL = 66, 25, 5  # of a longer axis, only the start and the end are shown
_LINE = 32  # a tile of one row is folded into lines of this many


@dataclass(frozen=True)
class Footprint:
    """`ranges` bounds what each level touches, along every axis. A level that touches nothing is left out.

    `cells` has the finest level that touches each element, 0 for none, or -1 past the tensor's end. Its
    `rows` and `columns` are indices along the two `axes`; where they jump, the middle of a long axis is left
    out. With one axis, it is folded into lines, and an element's index is its row plus its column.
    """

    name: str
    shape: tuple[int, ...]
    kinds: tuple[str, ...]  # of "read", "write" and "update"
    scattered: bool  # data decides where some of its accesses land, and those are left out
    ranges: dict[int, tuple[range, ...]]
    whole: frozenset[int]  # the levels that are seen to touch every element in their ranges
    axes: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    cells: Any


def kernels(compiled: Compiled) -> list[str]:
    return [label_of(kernel.name) for kernel in compiled.trace["nest"].kernels]


def _sites(compiled: Compiled, kernel: int, sizes: Sizes) -> Sites:
    module = compiled.trace["nest"]
    return Sites(module, module.kernels[kernel], sizes)


def _groups(sites: Sites) -> list[Loop]:
    return [loop for loop in sites.grid if loop.mode in GROUP_AXES]


def group_counts(compiled: Compiled, kernel: int, sizes: Sizes = None) -> list[tuple[str, int]]:
    """Each loop that runs across work-groups, with its passes."""
    return [(label_of(loop.var.name), loop.passes) for loop in _groups(_sites(compiled, kernel, sizes))]


def _by_element(site: Site) -> Site:
    """A row of a bulk copy is one access, which this spells out as a loop."""
    if site.at.lanes == 1:
        return site
    lane = Loop(Var(Symbol("lane", key="copied"), alg.index(site.at.lanes)), site.at.lanes, "vector")
    *rows, column = *site.at.args[:-1], alg.add(site.at.args[-1], lane.var)
    place = Place((*site.place.loops, lane), site.place.tests).under(
        alg.less(column, site.at.buffer.shape[-1])
    )
    return replace(site, at=load(site.at.buffer, *rows, column), place=place)


def _touched(site: Site, fixed: dict[str, Any]) -> Any:
    """A row of indices for each element, in the order of the loops. Very long loops lose their middles."""
    known = alg.all_of(test for test in site.place.conditions if not test.reads)
    free = (loop for loop in site.place.loops if loop.var.name not in fixed)
    passes = {loop.var.name: loop.passes for loop in free if loop.var.name in site.at.vars | known.vars}
    kept = dict(passes)
    while math.prod(kept.values()) > _MOST_POINTS:
        longest = max(kept, key=lambda name: kept[name] ** (1 if name in site.at.vars else 3))
        kept[longest] = (kept[longest] + 1) // 2
    spans = [np.r_[: n - n // 2, passes[name] - n // 2 : passes[name]] for name, n in kept.items()]
    values = fixed | dict(zip(kept, np.ix_(*spans), strict=True))
    indices = [evaluate(index, values) for index in site.at.args] or [0]
    active = np.broadcast_to(evaluate(known, values), tuple(kept.values()))
    active = active & all(loop.passes for loop in site.place.loops)
    return np.stack([np.broadcast_to(index, active.shape)[active] for index in indices], axis=-1)


def _first_access(site: Site, touched: Any, vector_bytes: int) -> Any:
    """The first element, and those that follow it in one vector."""
    lanes = next((loop for loop in site.place.loops if loop.mode == "vector"), None)
    if lanes is None:
        return touched[:1]
    start = touched[: min(lanes.passes, max(vector_bytes // itemsize(site.at.dtype), 4))]
    steps = np.abs(start - start[0])
    along = steps.max(axis=1) if site.at.buffer.scope == "texture" else steps[:, -1]
    adjacent = (
        (along == np.arange(len(start))) & (steps.sum(axis=1) == along) & (lanes.var.name in site.at.vars)
    )
    return start[: max(int(np.cumprod(adjacent).sum()), 1)]


def _fills(points: Any, spans: Sequence[range]) -> bool:
    shape = [len(span) for span in spans]
    if math.prod(shape) > len(points):
        return False
    seen = np.zeros(shape, bool)
    seen[tuple((points - [span.start for span in spans]).T)] = True
    return bool(seen.all())


def _shown(span: range, extent: int) -> list[int]:
    wider = range(max(span.start - _MARGIN, 0), min(span.stop + _MARGIN, extent))
    return list(wider) if len(wider) <= _MOST_SHOWN else [*wider[:_HEAD], *wider[-_TAIL:]]


def footprint(
    name: str, shape: tuple[int, ...], kinds: tuple[str, ...], scattered: bool, points: dict[int, Any]
) -> Footprint:
    """`points` has, for each level, a row of indices for each element that it touches."""
    ranges = {level: tuple(map(range, at.min(axis=0), at.max(axis=0) + 1)) for level, at in points.items()}
    if not points:
        return Footprint(
            name, shape, kinds, scattered, {}, frozenset(), (), (), (), np.zeros((0, 0), np.int8)
        )
    spans, extents = ranges[GROUP], shape or (1,)
    whole = frozenset(level for level, at in points.items() if _fills(at, ranges[level]))
    longest = sorted((n for n, span in enumerate(spans) if len(span) > 1), key=lambda n: len(spans[n]))
    axes = tuple(sorted(longest[-2:])) or (len(spans) - 1,)
    if len(axes) == 2:
        rows, columns = (_shown(spans[axis], extents[axis]) for axis in axes)
        places = {level: (at[:, axes[0]], at[:, axes[1]]) for level, at in points.items()}
        cells = np.zeros((len(rows), len(columns)), np.int8)
    else:
        span = spans[axes[0]]
        lines = range(span.start, span.stop, _LINE)
        rows = list(lines) if len(lines) <= _LINE else [*lines[: _HEAD // 2], *lines[-_TAIL // 2 :]]
        columns = list(range(min(len(span), _LINE)))
        offsets = {level: (at[:, axes[0]] - span.start) % _LINE for level, at in points.items()}
        places = {level: (at[:, axes[0]] - offsets[level], offsets[level]) for level, at in points.items()}
        cells = -(np.add.outer(rows, columns) >= extents[axes[0]]).astype(np.int8)
    for level, (down, across) in places.items():
        seen = np.isin(down, rows) & np.isin(across, columns)
        cells[np.searchsorted(rows, down[seen]), np.searchsorted(columns, across[seen])] = level
    return Footprint(name, shape, kinds, scattered, ranges, whole, axes, tuple(rows), tuple(columns), cells)


def _is_scattered(site: Site) -> bool:
    endless = (loop.var.name for loop in site.place.loops if loop.var.extent.reads)
    return any(index.reads for index in site.at.args) or not site.at.vars.isdisjoint(endless)


def footprints(compiled: Compiled, kernel: int, group: Sequence[int], sizes: Sizes = None) -> list[Footprint]:
    """`group` has a pass of each loop of `group_counts`. One that is missing is 0; one too large is the last."""
    sites = _sites(compiled, kernel, sizes)
    chosen = zip(_groups(sites), (*group, 0, 0, 0), strict=False)
    in_group = {loop.var.name: max(min(n, loop.passes - 1), 0) for loop, n in chosen}
    in_item = in_group | {loop.var.name: 0 for loop in sites.grid if loop.mode in LOCAL_AXES}
    far = [_by_element(site) for site in sites.accesses if site.at.buffer.scope != "local"]
    found = []
    for buffer in dict.fromkeys(site.at.buffer for site in far):
        own = [site for site in far if site.at.buffer is buffer]
        known = [site for site in own if not _is_scattered(site)]
        by_item = [(site, at) for site in known if len(at := _touched(site, in_item))]
        parts = {
            GROUP: [at for site in known if len(at := _touched(site, in_group))],
            ITEM: [at for _, at in by_item],
            ACCESS: [_first_access(site, at, compiled.target.vector_bytes) for site, at in by_item[:1]],
        }
        parts[GROUP] += parts[ITEM]
        points = {level: np.concatenate(rows) for level, rows in parts.items() if rows}
        if points or len(known) < len(own):
            shape = tuple(map(sites.indices.extent, buffer.shape))
            kinds = tuple(dict.fromkeys(site.kind for site in own))
            found.append(footprint(label_of(buffer.name), shape, kinds, len(known) < len(own), points))
    return found
