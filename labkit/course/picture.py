"""Draws who touched what: for each array, a row for each work-item and a column for each element.

Text and rules have the page's own colour, and the marks differ in shape as well as in hue.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

import numpy as np

from labkit.course.touches import touches
from labkit.course.verdict import WRONG, Shortfall
from labkit.errors import counted
from labkit.tracing.trace import LaunchTrace, Trace, TracedArray

_CELL, _TOP = 14, 26
_ROWS, _MOST_ROWS, _MOST_COLUMNS, _MOST_OUTSIDE = 24, 48, 72, 8
_READ, _WRITE, _UPDATE = "#3b8fe8", "#e08a1e", "#a56ee8"
_MARKS = {  # in the order of painting
    "write": f'<path d="M2 2h10v10h-10z" fill="{_WRITE}"/>',
    "update": f'<path d="M7 1l6 6l-6 6l-6-6z" fill="{_UPDATE}"/>',
    "read": f'<circle cx="7" cy="7" r="3.7" fill="{_READ}" stroke="white" stroke-width="0.8"/>',
    "fault": f'<path d="M0 0h14v14h-14z" fill="none" stroke="{WRONG}" stroke-width="2"/>',
}
_KEY = {"read": "read", "write": "write", "update": "atomic", "fault": "at fault"}


def _text(x: float, y: float, words: object, anchor: str = "middle", colour: str = "currentColor") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(str(words))}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str, opacity: float) -> str:
    return f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{colour}" opacity="{opacity}"/>'


def _rows(launch: LaunchTrace, blamed: Sequence[int]) -> list[int]:
    """Whole groups if they fit: those at fault, then the first, then the last, which has the ragged edge."""
    groups = dict.fromkeys(item // launch.items for item in blamed)
    for group in (0, len(launch.groups) - 1, *range(len(launch.groups))):
        if not groups or (len(groups) + 1) * launch.items <= _ROWS:
            groups[group] = None
    items = (group * launch.items + n for group in groups for n in range(launch.items))
    return sorted(list(dict.fromkeys([*blamed, *items]))[:_MOST_ROWS])


def _columns(size: int, touched: Any, blamed: Sequence[int]) -> list[int]:
    """All of a short array, or else what was touched; and the nearest misses on either side."""
    at = np.unique(touched)
    outside = sorted(at[(at < 0) | (at >= size)].tolist(), key=lambda n: max(-n, n - size))
    inside = range(size) if size <= _MOST_COLUMNS else at[(at >= 0) & (at < size)].tolist()
    return sorted({*blamed, *inside[:_MOST_COLUMNS], *outside[:_MOST_OUTSIDE]})


class _Chart:
    """Of one array. `made` are the touches of it by the work-items in `rows`."""

    def __init__(
        self,
        trace: Trace,
        launch: LaunchTrace,
        array: TracedArray,
        rows: list[int],
        made: Any,
        fault: Shortfall,
    ) -> None:
        self.trace, self.launch, self.array = trace, launch, array
        self.rows, self.made, self.fault = rows, made, fault
        self.size = math.prod(array.shape)
        self.blamed = [fault.element[1]] if fault.element and fault.element[0] == array.name else []
        self.columns = _columns(self.size, made["element"], self.blamed)
        self.left = 8 + 6 * max(len(launch.who(item)) for item in rows)
        self.width, self.height = _CELL * len(self.columns), _CELL * len(rows)

    def _index(self, element: int) -> list[int]:
        inside = 0 <= element < self.size and self.array.shape
        return [int(n) for n in np.unravel_index(element, self.array.shape)] if inside else [element]

    def _down(self) -> Iterator[str]:
        for n, item in enumerate(self.rows):
            y, blamed = _TOP + n * _CELL, item in self.fault.items
            yield _box(
                self.left, y, self.width, _CELL, WRONG if blamed else "currentColor", 0.16 if blamed else 0.04
            )
            starts_group = not n or item // self.launch.items != self.rows[n - 1] // self.launch.items
            yield _box(self.left, y, self.width, 1, "currentColor", 0.5 if starts_group else 0.1)
            yield _text(
                self.left - 4, y + 11, self.launch.who(item), "end", WRONG if blamed else "currentColor"
            )

    def _across(self) -> Iterator[str]:
        before, free = None, 0.0
        for n, element in enumerate(self.columns):
            x, (*outer, last) = self.left + n * _CELL, self._index(element)
            wrong = element in self.blamed or not 0 <= element < self.size
            if wrong:
                yield _box(x, _TOP, _CELL, self.height, WRONG, 0.16)
            yield _box(x, _TOP, 1, self.height, "currentColor", 0.5 if outer != before else 0.1)
            if outer and outer != before:
                yield _text(x + 1, 9, "".join(f"[{index}]" for index in outer), "start")
            before, half = outer, 2.5 * len(str(last))
            if x + _CELL / 2 - half >= free:  # a long number takes its neighbour's room
                label = _text(x + _CELL / 2, _TOP - 4, last, colour=WRONG if wrong else "currentColor")
                yield f'<g font-size="8">{label}</g>'
                free = x + _CELL / 2 + half

    def _marks(self) -> Iterator[str]:
        cells = defaultdict(set)
        shown = self.made[np.isin(self.made["element"], self.columns)]
        for item, element, probe in set(shown[["item", "element", "probe"]].tolist()):
            cells[item, element].add((self.launch.probes[probe].line, self.launch.probes[probe].kind))
        for (item, element), uses in sorted(cells.items()):
            kinds: set[str] = {kind for _, kind in uses}
            if not 0 <= element < self.size or (item in self.fault.items and element in self.blamed):
                kinds.add("fault")
            name = self.array.name + "".join(f"[{n}]" for n in self._index(element))
            does = ", ".join(f"{kind}s {name} on line {self.trace.place(n)[1]}" for n, kind in sorted(uses))
            x, y = self.left + self.columns.index(element) * _CELL, _TOP + self.rows.index(item) * _CELL
            yield f'<g transform="translate({x + 0.5} {y + 0.5})">'
            yield f"<title>{escape(f'Work-item {self.launch.who(item)} {does}')}</title>"
            yield from (mark for kind, mark in _MARKS.items() if kind in kinds)
            yield "</g>"

    def html(self) -> str:
        array = self.array
        about = f"{array.space}, {' x '.join(map(str, array.shape)) or 1}"
        part = ", in part" * (sum(0 <= n < self.size for n in self.columns) < self.size)
        size = f'width="{self.left + self.width + 8}" height="{_TOP + self.height + 2}"'
        return (
            f'<div style="overflow-x:auto"><b>{escape(array.name)}</b> <small>{about}{part}</small><br>'
            f'<svg {size} role="img" aria-label="Who touched {escape(array.name)}" font-size="10" '
            f'style="max-width:none">{"".join([*self._down(), *self._across(), *self._marks()])}</svg></div>'
        )


def picture(trace: Trace, fault: Shortfall, heading: str) -> str:
    """Of the launch that `fault` is in, as HTML."""
    if not trace.launches:
        return ""
    launch = trace.launches[fault.launch]
    rows, made = _rows(launch, fault.items), touches(launch)
    made = made[np.isin(made["item"], rows)]
    charts = (
        _Chart(trace, launch, array, rows, made[made["array"] == number], fault).html()
        for number, array in launch.arrays.items()
    )
    key = (
        f'<span style="white-space:nowrap"><svg width="14" height="14" style="vertical-align:-2px">{_MARKS[kind]}'
        f"</svg> {words}</span>"
        for kind, words in _KEY.items()
    )
    launched = len(launch.counts)
    whose = f"{len(rows)} of " * (len(rows) < launched) + f"the {counted(launched, 'work-item')}"
    caption = f"{heading}Rows are {whose} of {launch.kernel}, and columns are elements."
    flowing = "display:flex;flex-wrap:wrap;margin-top:8px;gap:6px"
    return (
        f'<div style="{flowing} 14px;font-size:90%"><span>{escape(caption)}</span>{"".join(key)}</div>'
        f'<div style="{flowing} 18px">{"".join(charts)}</div>'
    )
