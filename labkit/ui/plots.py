"""The matplotlib figures. They have no background, and greys that read on both light and dark."""

from __future__ import annotations

import io
import itertools
import math
import statistics
import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from labkit.errors import LabkitError, choices
from labkit.runtime.measurement import Measurement

INK, BLUE, GREEN, RED, AMBER = "#858585", "#2f8fdd", "#2e9e4f", "#e5534b", "#f0a020"
_DRAWING = threading.RLock()  # matplotlib is not safe across threads


class Picture(Figure):
    """A figure that a notebook can show without pyplot."""

    def _repr_png_(self) -> bytes:
        return png(self)


def _figure(height: float, rows: int = 1, columns: int = 1, width: float = 5.2) -> tuple[Figure, list[Any]]:
    figure = Picture((width, height), dpi=130, layout="constrained", facecolor="none")
    FigureCanvasAgg(figure)
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for ax in axes:
        ax.set_facecolor("none")
        ax.tick_params(colors=INK, labelsize=8, which="both")
        ax.spines[["top", "right"]].set_visible(False)
        ax.spines[["left", "bottom"]].set_color(INK)
    return figure, axes


def _text(text: object) -> str:
    """A dollar sign would start mathtext."""
    return str(text).replace("$", r"\$")


def _label(ax: Any, title: str = "", x: str = "", y: str = "") -> None:
    ax.set_title(_text(title), color=INK, fontsize=9, loc="left")
    ax.set_xlabel(_text(x), color=INK, fontsize=8)
    ax.set_ylabel(_text(y), color=INK, fontsize=8)


def _time_axis(ax: Any, times: Sequence[float]) -> None:
    low, high = min(times, default=1e-3), max(times, default=1e-3)
    ax.set_yscale("log")
    ax.set_ylim(low / 2, high * 2)
    ax.yaxis.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5)))
    ax.yaxis.set_major_formatter(EngFormatter("s"))
    ax.yaxis.set_minor_formatter(NullFormatter())
    ax.grid(axis="y", color=INK, alpha=0.2)


def png(figure: Figure) -> bytes:
    with _DRAWING:
        data = io.BytesIO()
        figure.savefig(data, format="png", transparent=True)
        return data.getvalue()


def _doubt(m: Measurement) -> str:
    return f", {m.status}" if m.ok and m.status != "ok" else ""


def _colour(m: Measurement) -> str:
    return BLUE if m.status == "ok" else INK if m.ok else RED


def _contenders(trials: Sequence[Measurement]) -> list[Measurement]:
    """Those that are known to be right; or, if there are none, all that have a time."""
    timed = [m for m in trials if m.seconds]
    return [m for m in timed if m.status == "ok"] or timed


def error_map(mismatch: dict[str, Any]) -> Figure:
    figure, (ax,) = _figure(1.5)
    cells = np.array(mismatch["map"])
    palette = ListedColormap(["#2e9e4f40", AMBER, RED])
    ax.imshow(np.sign(cells) + (cells == 100), palette, vmin=0, vmax=2, aspect="auto")
    ax.set(xticks=[], yticks=[])
    _label(ax, f"{mismatch['name']}: red is all wrong, amber partly", "last axis", "other axes")
    return figure


def importance(trials: Sequence[Measurement]) -> dict[str, float]:
    """For each knob, the share of the variance in log time that its value explains, less what chance would."""
    timed = [(m.knobs, math.log(m.seconds)) for m in trials if m.seconds]
    total, shares = statistics.pvariance([t for _, t in timed]) if timed else 0, {}
    for name in timed[0][0] if timed else ():
        groups = defaultdict(list)
        for knobs, time in timed:
            groups[knobs[name]].append(time)
        within = sum(statistics.pvariance(group) * len(group) for group in groups.values())
        left = within / max(len(timed) - len(groups), 1)
        varies = total and len(groups) > 1
        shares[name] = max(1 - left * (len(timed) - 1) / len(timed) / total, 0) if varies else 0.0
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def _heat_map(ax: Any, timed: Sequence[Measurement], x: str, y: str) -> None:
    values = ({m.knobs[name] for m in timed} for name in (x, y))
    across, down = (sorted(own, key=lambda v: (isinstance(v, str), v)) for own in values)
    cells = np.full((len(down), len(across)), np.nan)
    for m in timed:
        at = down.index(m.knobs[y]), across.index(m.knobs[x])
        cells[at] = np.fmin(cells[at], m.seconds or np.nan)
    cells /= np.nanmin(cells)
    worst = max(np.nanmax(cells), 1.1)
    ax.imshow(cells, cmap="viridis_r", norm=LogNorm(1, worst), origin="lower", aspect="auto")
    for (row, column), ratio in np.ndenumerate(cells) if cells.size <= 64 else ():
        if ratio == ratio:
            colour = "k" if ratio**2 <= worst else "w"
            ax.text(column, row, f"{ratio:.1f}", ha="center", va="center", fontsize=7, color=colour)
    ax.set_xticks(range(len(across)), list(map(_text, across)))
    ax.set_yticks(range(len(down)), list(map(_text, down)))
    _label(ax, "Time, against the best", x, y)


def study_figure(
    trials: Sequence[Measurement], x: str | None = None, y: str | None = None, width: float = 9
) -> Figure:
    timed = _contenders(trials)
    shares = importance(timed)
    for name in (x, y):
        if name is not None and timed and name not in shares:
            raise LabkitError(f"there is no knob {name!r}. {choices(name, shares)}")
    figure, (curve, heat, bars) = _figure(2.6, 1, 3, width) if width > 6 else _figure(5.4, 3, 1, width)
    dots = [(n, m) for n, m in enumerate(trials, 1) if m.seconds]
    times = [m.seconds or 0 for _, m in dots]
    curve.scatter([n for n, _ in dots], times, s=10, c=[_colour(m) for _, m in dots], alpha=0.6)
    right = any(m.status == "ok" for m in timed)
    numbers = [n for n, m in dots if m.status == "ok" or not right]
    least = list(itertools.accumulate((m.seconds or 0 for m in timed), min))
    curve.step(numbers, least, where="post", color=GREEN if right else INK)
    curve.xaxis.set_major_locator(MaxNLocator(integer=True))
    _time_axis(curve, times)
    _label(curve, "Best so far" if right else "Fastest so far, unproven", "trial")
    ranked = [name for name in shares if name not in (x, y)]
    x, y = x or next(iter(ranked), y), y or next(iter(ranked[x is None :]), x or next(iter(ranked), None))
    if x and y and timed:
        _heat_map(heat, timed, x, y)
    bars.barh([_text(name) for name in shares][::-1], list(shares.values())[::-1], color=BLUE)
    bars.set_xlim(0, 1)
    _label(bars, "Which knobs matter", "share of the variation in time")
    return figure


def bars(results: dict[str, Measurement]) -> Figure:
    figure, (ax,) = _figure(0.8 + 0.34 * len(results), width=7)
    timed = [m for m in results.values() if m.ok]
    # Ways to do one job may count their operations differently, and still move the same bytes.
    one_job = len({m.nbytes for m in timed}) == 1 < len({m.flops for m in timed})
    computes = all(m.flops for m in timed) and not one_job
    rates = [(m.gflops if computes else m.gbps) or 0 for m in results.values()]
    colours = [_colour(m) for m in results.values()]
    drawn = ax.barh(list(map(_text, results))[::-1], rates[::-1], color=colours[::-1])
    notes = []
    for rate, m in zip(rates, results.values(), strict=True):
        problem = "cannot run here" if m.status == "refused" else m.status
        notes.append(f"{rate:{',.0f' if rate >= 100 else '.3g'}}{_doubt(m)}" if m.ok else problem)
    ax.bar_label(drawn, notes[::-1], padding=3, color=INK, fontsize=8)
    ax.margins(x=0.1)
    _label(ax, x="GFLOP/s" if computes else "GB/s")
    return figure
