"""Chooses the launches, the work-groups and the passes to trace. None of them grows with the data."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

_GROUPS, _SMALL_LAUNCH = 16, 4096  # a launch of no more work-items than that is traced whole
_MOST_WORDS = 1 << 24  # in the rows of the log
_MOST_LAUNCHES = 8  # of one kernel
_ASSUMED_ITEMS = 256
# Of one loop: for all the work-items; and for each, on a CPU and on a GPU, where one alone is far slower.
_LOOP_PASSES, _OWN_PASSES_ON_CPU, _OWN_PASSES_ON_GPU = 1 << 26, 1 << 22, 1 << 17


def assumed_group(size: Sequence[int], most_items: int) -> tuple[int, ...]:
    """For a launch that leaves it to the driver: as long a row as divides the range, then rows."""
    group: list[int] = []
    for extent in size:
        room = min(_ASSUMED_ITEMS, most_items) // math.prod(group)
        group.append(max(n for n in range(1, room + 1) if extent % n == 0))
    return tuple(group)


def launches(kernels: Sequence[str]) -> dict[int, float]:
    """By number, each with how many it stands for."""
    numbers = defaultdict(list)
    for number, kernel in enumerate(kernels):
        numbers[kernel].append(number)
    found: dict[int, float] = {}
    for own in numbers.values():
        chosen = np.linspace(0, len(own) - 1, min(len(own), _MOST_LAUNCHES)).round().astype(int)
        found |= {own[n]: len(own) / len(chosen) for n in chosen}
    return found


def _along(extent: int, count: int) -> dict[int, float]:
    """Both ends, since edges differ; and pairs in between, since neighbours race. Each has the groups it stands for."""
    if extent <= count:
        return dict.fromkeys(range(extent), 1.0)
    pairs = max((count - 2) // 2, 1)
    starts = (int((n + 0.5) * (extent - 2) / pairs) for n in range(pairs))
    inner = {max(start, 1) + n for start in starts for n in range(min(count - 2, 2))} - {extent - 1}
    return {0: 1.0, **{n: (extent - 2) / len(inner) for n in sorted(inner)}, extent - 1: 1.0}


def groups(grid: Sequence[int], items: int, words: int, every: bool) -> tuple[Any, Any]:
    """A row of ids for each, with the first dimension fastest; and their weights."""
    room = _MOST_WORDS // (items * words)
    if math.prod(grid) <= (room if every else min(max(_GROUPS, _SMALL_LAUNCH // items), room)):
        axes = [_along(extent, extent) for extent in grid]
    else:
        long = max(sum(extent > 1 for extent in grid), 1)
        count = max(int(min(_GROUPS, room) ** (1 / long) + 0.01), 3)
        axes = [_along(extent, count) for extent in grid]
    chosen = [own[::-1] for own in itertools.product(*(axis.items() for axis in reversed(axes)))]
    ids = np.array([[n for n, _ in own] for own in chosen], np.int64)
    return ids, np.array([math.prod(weight for _, weight in own) for own in chosen])


def most_passes(items: int, gpu: bool) -> int:
    """After which a loop is stopped. One that waits for a group that is not traced would never end."""
    return min(_LOOP_PASSES // items, _OWN_PASSES_ON_GPU if gpu else _OWN_PASSES_ON_CPU)


def room(counts: Any, most_records: int) -> Any:
    """The records for each work-item and probe: its count, up to the highest limit that fits."""
    low, high = 2, int(counts.max(initial=2))
    values, often = np.unique(counts, return_counts=True)
    while low < high:
        limit = (low + high + 1) // 2
        low, high = (limit, high) if np.minimum(values, limit) @ often <= most_records else (low, limit - 1)
    return np.minimum(counts, low)
