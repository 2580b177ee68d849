"""The library's recipe for any expression: partition it into kernels, then give each the pattern for what it reuses."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any, Literal

from labkit.errors import ScheduleError
from labkit.ir.reducers import Scatter, ends_by_data
from labkit.ir.target import Target
from labkit.recipes import (
    attention,
    elementwise,
    layouts,
    panels,
    reduction,
    rows,
    scans,
    scatters,
    sparse,
    tensor_cores,
    tiles,
    windows,
)
from labkit.recipes.attention import Attention
from labkit.recipes.base import Pattern
from labkit.recipes.partition import Kernel, Partition, Place, partition
from labkit.recipes.retired import retired_knobs
from labkit.recipes.reuse import Contraction, Window
from labkit.recipes.rows import Rows
from labkit.schedules import Schedule, schedule
from labkit.scheduling.knobs import Knob, Offer, Setting, knob, strict
from labkit.scheduling.plan import main_reductions

# What a kernel falls back on: a pattern with no tiles and nothing inside it, or the default mapping.
_Plainer = Literal["streaming", "default"]

_OFF_AT_ZERO = ("stages", "parts")  # knobs whose lists turn them off at 1
_MOST_FUSION_KNOBS = 3
_STORAGE_HELP = "Keep the arrays in buffers, or in images. A texel holds four channels, and is read whole."
_FUSION_HELP = {
    "inline": "again wherever it is read",
    "inside": "a tile or a row at a time, in its reader's kernel",
    "store": "once, by a kernel of its own",
}


def _pattern(s: Schedule, name: str, kernel: Kernel, target: Target) -> Pattern:
    match kernel.shape:
        case Contraction() as c:
            tiled = tiles.pattern if target.gpu else panels.pattern
            return (tensor_cores.pattern if layouts.on_tensor_cores(c, target) else tiled)(
                s, name, c, kernel.members, target
            )
        case Attention() as fused:
            return attention.pattern(s, name, fused, target)
        case Rows() as found:
            return rows.pattern(s, name, found, target)
        case Window() as window:
            return windows.pattern(s, name, window, kernel.members, target)
    body = s.plan.stages[name].definition.body
    reduces = main_reductions(body)
    if body.spans:
        return (scatters.pattern if isinstance(body, Scatter) else scans.pattern)(s, name, target)
    if any(map(ends_by_data, reduces)):
        return sparse.pattern(s, name, target)
    return (reduction.pattern if reduces else elementwise.pattern)(s, name, target)


def _image_like(s: Schedule, target: Target) -> list[str]:
    """The arrays that the buffer/texture switch moves: activations of four or five axes."""
    plan = s.plan
    if not target.max_image[0] or any(
        stage.definition.body.reduces or stage.definition.body.spans for stage in plan.stages.values()
    ):
        return []
    floats = {name: b for name, b in plan.buffers.items() if b.dtype in ("float32", "float16")}
    return [name for name, b in floats.items() if len(b.shape) in (4, 5) and not plan.is_constant(name)]


class LibraryRecipe:
    """The knobs of the last scan or scatter, or else of the last kernel, have plain names.

    Others carry their stage's.
    """

    def __init__(self, outputs: Any, target: Target) -> None:
        self._outputs, self._target = outputs, target
        self._kernels = lru_cache(maxsize=8)(self._kernels_uncached)
        usual, patterns = self._kernels(())
        self._labels: dict[str, dict[str, str]] = {}
        knobs: dict[str, Knob] = {}
        bodies = {name: usual.start.plan.stages[name].definition.body for name in patterns}
        for n, name in enumerate(sorted(patterns, key=lambda name: not bodies[name].spans)):
            pattern = patterns[name]
            prefix = "" if n == 0 else f"{name}_" if name.isidentifier() else f"stage{n}_"
            self._labels[name] = {own: prefix + own for own in pattern.knobs}
            knobs |= {prefix + own: strict(k, own in _OFF_AT_ZERO) for own, k in pattern.knobs.items()}
        self._fusion: dict[str, str] = {}
        for name, places in list(usual.choices().items())[:_MOST_FUSION_KNOBS]:
            label = f"{name}_fusion" if name.isidentifier() else f"stage{usual.number(name)}_fusion"
            self._fusion[label] = name
            ways = " ".join(f"{place}: {words}." for place, words in _FUSION_HELP.items() if place in places)
            knobs[label] = strict(
                knob(places, help=f"Where {name if len(name) < 20 else 'it'} is computed. {ways}")
            )
        if _image_like(usual.start, target):
            knobs["storage"] = strict(knob("buffer", "texture", help=_STORAGE_HELP))
        self.knobs = Offer(knobs, retired_knobs(usual.start.plan.algorithm))

    def _kernels_uncached(self, asked: tuple[tuple[str, Place], ...]) -> tuple[Partition, dict[str, Pattern]]:
        made = partition(self._outputs, self._target, dict(asked))
        return made, {name: _pattern(made.start, name, k, self._target) for name, k in made.kernels.items()}

    def _moved(self, setting: Setting) -> Setting:
        return {name: value for name, value in setting.items() if value != self.knobs[name].default}

    def _partitioned(self, moved: Setting) -> tuple[Partition, dict[str, Pattern]]:
        return self._kernels(tuple((name, moved[x]) for x, name in self._fusion.items() if x in moved))

    def schedule(self, setting: Setting, plainer: Mapping[str, _Plainer] | None = None) -> Schedule:
        """A knob that has not been moved follows the others, where a choice of fusion changes a kernel."""
        moved = self._moved(setting)
        made, patterns = self._partitioned(moved)
        s = made.start
        if moved.get("storage") == "texture":
            for name in _image_like(s, self._target):
                s = s.texture(name)
            return s
        for name, pattern in patterns.items():
            match (plainer or {}).get(name):
                case None:
                    labels = self._labels.get(name, {})
                    s = pattern.applied(s, name, {own: moved[x] for own, x in labels.items() if x in moved})
                case "streaming":
                    for stage in (name, *sorted(made.kernels[name].members)):
                        s = _pattern(s, stage, Kernel(), self._target).applied(s, stage, {})
        return s

    def fallback(self, setting: Setting, fits: Callable[[Schedule], bool]) -> Schedule | None:
        """For a setting that is refused: the same, with as few as may be of its untouched kernels made plainer."""
        moved = self._moved(setting)
        patterns = self._partitioned(moved)[1]
        untouched = [
            name for name in patterns if moved.keys().isdisjoint(self._labels.get(name, {}).values())
        ]

        def attempt(names: Collection[str], how: _Plainer) -> Schedule | None:
            try:
                s = self.schedule(setting, dict.fromkeys(names, how))
            except ScheduleError:
                return None
            return s if fits(s) else None

        def fewest(plain: list[str], doubted: list[str], how: _Plainer) -> list[str]:
            """Restores all the doubted kernels that can be, by halves."""
            rest = [name for name in plain if name not in doubted]
            if attempt(rest, how):
                return rest
            half = len(doubted) // 2
            return fewest(fewest(plain, doubted[:half], how), doubted[half:], how) if half else plain

        hows: tuple[_Plainer, ...] = ("streaming", "default") if untouched else ()
        for how in hows:
            if attempt(untouched, how):
                return attempt(fewest(untouched, untouched, how), how)
        unfused = schedule(self._outputs)
        return unfused if not moved and fits(unfused) else None
