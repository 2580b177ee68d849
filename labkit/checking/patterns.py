"""The kinds of data that a check is run on, besides ordinary data. Each shows faults that the others hide."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from labkit.ir.dtypes import is_half, is_integer

Feature = Literal["extreme", "long sum", "pole"]  # a maximum or minimum; many terms; a division or the like
POSITIVE, NEGATIVE = (f"{sign} values with extremes at the edges" for sign in ("positive", "negative"))
_PERIOD = 1_048_573  # a larger array repeats; the number is prime, so no tile or row lines up with it


@dataclass(frozen=True)
class PatternArray:
    """One array of a pattern, as a recipe. A worker makes it again, so it is neither kept nor sent.

    `terms` is the length of the longest sum, and `constants` are the numbers that the expression mentions.
    """

    pattern: str
    name: str
    shape: tuple[int, ...]
    dtype: str
    terms: int = 1
    constants: tuple[float, ...] = ()
    seed: int = 0

    def __call__(self) -> Any:
        kind, size = np.dtype(self.dtype), math.prod(self.shape)
        rng = np.random.default_rng([zlib.crc32(f"{self.pattern} {self.name}".encode()), self.seed])
        pattern = PATTERNS[self.pattern]
        with np.errstate(all="ignore"):
            drawn = _as(kind, pattern.draw(self, rng, min(size, _PERIOD)))
        array = np.resize(drawn, self.shape) if size > _PERIOD else drawn.reshape(self.shape)
        if pattern.edges and size:
            _mark_edges(array, rng, pattern.edges)
        return array


def _as(kind: np.dtype[Any], values: Any) -> Any:
    """Numbers in a type. An unsigned one counts negative numbers down from its top."""
    if values.dtype == kind:
        return values
    if kind.kind == "b":
        return values > 0
    if kind.kind in "iu":
        reach = np.nextafter(float(np.iinfo(kind).max), 0) if kind.itemsize == 8 else np.iinfo(kind).max
        return np.clip(np.rint(values), -reach - 1, min(reach, 2.0**63 - 1024)).astype(np.int64).astype(kind)
    return values.astype(kind) + 1j * values[::-1].astype(kind) if kind.kind == "c" else values.astype(kind)


def _signs(rng: np.random.Generator, count: int) -> Any:
    return 2 * rng.integers(0, 2, count, np.int8) - 1


def _whole_numbers(data: PatternArray, rng: np.random.Generator, count: int) -> Any:
    """Small enough that sums of them, and of their products, are exact in any order. None is zero if that can be."""
    most = min(max(math.isqrt(2**23 // max(data.terms, 1)), 1), 7)
    values = rng.integers(1, most + 1, count, np.int8) * _signs(rng, count)
    return values * (rng.random(count) * data.terms <= 2**24) if data.terms > 2**24 else values


def _ties(data: PatternArray, rng: np.random.Generator, count: int) -> Any:
    """Few values, so that comparisons meet equal operands."""
    near = (-1, 0, 1) if is_integer(data.dtype) else (0,)
    mentioned = [sign * c + step for c in data.constants for sign in (1, -1) for step in near]
    return rng.choice([0, 0, 0.5, -0.5, 1, -1, 2, -2, 3, *mentioned], count)


def _wide_range(data: PatternArray, rng: np.random.Generator, count: int) -> Any:
    kind = np.dtype(data.dtype)
    if kind.kind in "iu":
        limits = np.iinfo(kind)
        anywhere = rng.integers(limits.min, limits.max, count, kind, endpoint=True)
        values = anywhere >> (rng.integers(0, limits.bits, count, kind) * rng.integers(0, 2, count, kind))
        ends = rng.choice(np.array([limits.min, limits.max], kind), count)
        return np.where(rng.random(count) < min(1 / 16, 0.25 / max(data.terms, 1)), ends, values)
    reach = 5 if is_half(kind) else 10
    sizes = np.exp2(rng.uniform(-reach, reach, count))
    if mentioned := [abs(c) for c in data.constants if c]:  # both sides of each, however large or small
        near = rng.random(count) < 0.25
        sizes = np.where(near, rng.choice(mentioned, count) * np.exp2(rng.uniform(-2, 2, count)), sizes)
    return sizes * _signs(rng, count)


def _small(data: PatternArray, rng: np.random.Generator, count: int) -> Any:
    """A layer of weights like these neither shrinks nor magnifies what goes through it."""
    if np.dtype(data.dtype).kind in "biu":
        return rng.integers(0, 4, count) * (rng.random(count) < 0.25)
    return rng.uniform(-1, 1, count) * min(math.sqrt(3 / max(data.terms, 1)), 1 / 8)


def _one_sign(sign: int) -> Callable[[PatternArray, np.random.Generator, int], Any]:
    def draw(data: PatternArray, rng: np.random.Generator, count: int) -> Any:
        return sign * rng.uniform(*_ranges(np.dtype(data.dtype))[1], count)

    return draw


def _large(sign: int) -> Callable[[PatternArray, np.random.Generator, int], Any]:
    """Beyond the numbers that people start a maximum from, but for those such as -1e9 that stand for infinity."""

    def draw(data: PatternArray, rng: np.random.Generator, count: int) -> Any:
        least = {1: 2**6, 2: 2**14}.get(np.dtype(data.dtype).itemsize, 2**22)
        return sign * least * rng.uniform(1, 1.9, count)

    return draw


def _ranges(kind: np.dtype[Any]) -> list[tuple[float, float]]:
    """The magnitudes at the first edges, inside, at the last edges, and of the last element."""
    scale = 1 / 16 if is_half(kind) else 1
    return [(low * scale, high * scale) for low, high in ((1, 4), (8, 16), (32, 64), (70, 80))]


def ends(array: Any, end: int) -> list[tuple[Any, ...]]:
    """The index of the elements at `end`, 0 or -1, of each axis that has more than one."""
    return [(*[slice(None)] * axis, end, ...) for axis, extent in enumerate(array.shape) if extent > 1]


def _mark_edges(array: Any, rng: np.random.Generator, sign: int) -> None:
    """Makes the start of each axis the smallest in magnitude, and its end the largest."""
    first, _, last, very_last = _ranges(array.dtype)
    places = [(place, span) for end, span in ((0, first), (-1, last)) for place in ends(array, end)]
    for place, span in [*places, ((*[-1] * array.ndim, ...), very_last)]:
        shape = array[place].shape
        values = sign * rng.uniform(*span, math.prod(shape))
        array[place] = _as(array.dtype, -values if array.dtype == bool else values).reshape(shape)


@dataclass(frozen=True)
class InputPattern:
    """`exact` data is made for arithmetic to round nothing. `edges` is the sign of the extremes there.

    A pattern that `needs` a feature is used only for expressions that have it.
    """

    draw: Callable[[PatternArray, np.random.Generator, int], Any]
    exact: bool = False
    edges: int = 0
    needs: Feature | None = None


# The most telling come first, since a large problem may not get them all.
PATTERNS = {
    "whole numbers": InputPattern(_whole_numbers, exact=True),
    "a wide range": InputPattern(_wide_range),
    POSITIVE: InputPattern(_one_sign(1), edges=1),
    NEGATIVE: InputPattern(_one_sign(-1), edges=-1),
    "small values": InputPattern(_small),
    "zeros and ties": InputPattern(_ties, exact=True),
    "negative values with positive edges": InputPattern(_one_sign(-1), edges=1, needs="long sum"),
    "large negative values": InputPattern(_large(-1), needs="extreme"),
    "large positive values": InputPattern(_large(1), needs="extreme"),
    "zeros": InputPattern(lambda data, rng, count: np.zeros(count), exact=True, needs="pole"),
}
