"""The charts that change with every result. They are HTML: it fills any box, and takes no time from a timing."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from labkit.ui.markup import Html, tag

_MOST_TICKS = 7


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: Mapping[float, str]
    scale: Callable[[float], float] = float

    def percent(self, value: float) -> float:
        low, high = self.scale(self.low), self.scale(self.high)
        return round(100 * (self.scale(value) - low) / (high - low), 2)


def log_axis(title: str, values: Sequence[float], name: Callable[[float], str]) -> Axis:
    low, high = min(values) / 1.7, max(values) * 1.7
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        ticks = [tick for power in powers for step in steps if low <= (tick := step * 10.0**power) <= high]
        if len(ticks) <= _MOST_TICKS:
            break
    return Axis(
        title, low, high, {x: name(x) for x in ticks[:: -(-len(ticks) // _MOST_TICKS) or 1]}, math.log
    )


def count_axis(title: str, first: int, last: int) -> Axis:
    last = max(last, first + 5)
    ticks = range(first, last + 1, -(-(last - first + 1) // _MOST_TICKS))
    return Axis(title, first - 0.5, last + 0.5, {n: str(n) for n in ticks})


@dataclass(frozen=True)
class Point:
    """`style` is one or more of the chart's keys, joined by dots. With `does`, it is a button."""

    x: float
    y: float
    style: str
    label: str
    does: Mapping[str, Any] | None = None


def chart(
    description: str,
    across: Axis,
    up: Axis,
    points: Iterable[Point],
    keys: Mapping[str, str],
    lines: Mapping[str, Sequence[tuple[float, float]]] | None = None,
) -> Html:
    """`keys` gives the meaning of each style, and `lines` a style's corners."""
    marks = [
        tag("div.rule", tag("span", name), style=f"bottom:{up.percent(y)}%") for y, name in up.ticks.items()
    ]
    marks += [tag("div.tick", name, style=f"left:{across.percent(x)}%") for x, name in across.ticks.items()]
    paths = (
        tag(
            f"polyline.{style}",
            points=" ".join(f"{across.percent(x)},{100 - up.percent(y):.2f}" for x, y in corners),
        )
        for style, corners in (lines or {}).items()
    )
    dots = (
        tag(
            f"{'button' if p.does else 'span'}.dot.{p.style}",
            style=f"left:{across.percent(p.x)}%;bottom:{up.percent(p.y)}%",
            title=p.label,
            aria_label=p.label,
            **(p.does or {"role": "img"}),
        )
        for p in points
    )
    drawn = tag("svg", paths, viewBox="0 0 100 100", preserveAspectRatio="none")
    key = tag("div.key", (tag("span", tag(f"span.dot.{style}"), meaning) for style, meaning in keys.items()))
    area = tag("div.area", tag("div", marks), drawn, tag("div", dots))
    parts = tag("div.up", up.title), area, tag("div.across", across.title), key
    return tag("div.chart", parts, role="group", aria_label=description)
