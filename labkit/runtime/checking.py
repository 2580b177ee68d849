"""Compares results with what is expected of them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

_MAP_CELLS = 48


@dataclass(frozen=True)
class Expected:
    """`tolerance` is the largest error of each element; None asks for the same bits.

    `mask` marks the elements to compare, if not all.
    """

    values: Any
    tolerance: Any = None
    mask: Any = None

    def loosened(self, rtol: float | None, atol: float | None) -> Expected:
        """With the user's own tolerance, if they gave one."""
        if (rtol is None and atol is None) or self.values.dtype.kind == "b":
            return self
        return Expected(self.values, (atol or 0.0) + (rtol or 0.0) * np.abs(self.values), self.mask)

    def poison(self) -> Any:
        """Contents that are wrong in every element."""
        values = np.ascontiguousarray(self.values).reshape(self.values.shape)
        if values.dtype.kind in "fc":
            return np.where(np.isnan(values), 0, np.nan).astype(values.dtype)
        return np.invert(values)


def near(values: Any) -> Expected:
    """For results whose rounding cannot be traced: a few hundred ulps of each value, or of a typical one."""
    values = np.asarray(values)
    if values.dtype.kind not in "fc":
        return Expected(values, 0)
    size = np.abs(values).astype(np.float64)
    finite = size[np.isfinite(size) & (size > 0)]
    ulps = 4 if values.dtype == np.float16 else 512
    return Expected(
        values, ulps * float(np.finfo(values.dtype).eps) * (size + (np.median(finite) if finite.size else 0))
    )


@dataclass(eq=False)
class Case:
    """One problem's inputs, and how to get the results that they should give."""

    values: dict[str, Any]
    reference: Callable[[], dict[str, Expected]] = field(repr=False)
    salt: str = ""  # whatever else decides the verdict: the algorithm, the tolerances
    baseline: Callable[[], object] | None = None  # the same work in numpy
    flops: float | None = None
    nbytes: float | None = None

    @cached_property
    def expected(self) -> dict[str, Expected]:
        return self.reference()

    @cached_property
    def key(self) -> str:
        return digest(self.values, self.salt)

    def prepare(self, stopped: Callable[[], bool] = bool) -> None:
        """Works the reference out, if that is not done yet. Gives up, quietly, once `stopped()`."""
        _ = self.expected

    def portable(self) -> Case:
        """A copy that can be sent to another machine."""
        made = Case(self.values, self.expected.copy)
        made.key = self.key
        return made


def digest(values: Mapping[str, Any], salt: str = "") -> str:
    hashed = hashlib.sha256(salt.encode())
    for name in sorted(values):
        data = np.asarray(values[name], order="C")
        hashed.update(f"{name!r} {data.dtype} {data.shape}".encode())
        hashed.update(data.reshape(-1).view("uint8").data if data.dtype != object else repr(data).encode())
    return hashed.hexdigest()


def _bad(actual: Any, expected: Expected) -> Any:
    values = expected.values
    if expected.tolerance is None:
        raw = f"u{min(values.itemsize, 8)}"
        ours, theirs = (np.ascontiguousarray(a).reshape(-1).view(raw) for a in (actual, values))
        differs = ours != theirs
        return (differs.reshape(-1, 2).any(axis=1) if values.itemsize == 16 else differs).reshape(
            values.shape
        )
    if values.dtype.kind in "biu" and not np.any(expected.tolerance):
        return np.asarray(actual != values)
    with np.errstate(all="ignore"):
        wide = (
            np.float64 if values.dtype.kind in "biu" else np.float32 if values.itemsize < 4 else values.dtype
        )
        gap = np.abs(np.subtract(actual, values, dtype=wide))
        bad = np.asarray(~((gap <= expected.tolerance) & (gap < np.inf)))
        if bad.any():
            unknowable = np.isposinf(expected.tolerance) & np.isfinite(values)
            bad &= ~((actual == values) | (np.isnan(actual) & np.isnan(values)) | unknowable)
    return bad


def _error_map(bad: Any) -> list[list[int]]:
    """The percentage of bad elements in each cell of a coarse grid: last axis across, the rest down."""
    grid = bad.reshape(-1, bad.shape[-1] if bad.ndim else 1)
    counts, cells = grid, np.ones((1, 1))
    for axis, extent in enumerate(grid.shape):
        starts = np.unique(np.linspace(0, extent, _MAP_CELLS, endpoint=False).astype(int))
        counts = np.add.reduceat(counts, starts, axis, dtype=np.int64)
        cells = cells * np.expand_dims(np.diff([*starts, extent]), 1 - axis)
    shares: list[list[int]] = np.ceil(100 * counts / cells).astype(int).tolist()
    return shares


def mismatch(name: str, actual: Any, expected: Expected) -> dict[str, Any] | None:
    """The first bad element, and a map of them all; or None."""
    bad = _bad(actual, expected)
    if expected.mask is not None:
        bad = bad & expected.mask
    if not bad.any():
        return None
    index = tuple(int(n) for n in np.unravel_index(np.argmax(bad), bad.shape))
    return {
        "name": name,
        "index": list(index),
        "expected": str(expected.values[index]),
        "actual": str(actual[index]),
        "count": int(bad.sum()),
        "total": int(bad.size),
        "map": _error_map(bad),
    }


def describe(found: Mapping[str, Any]) -> str:
    return (
        f"{found['name']}{found['index']} is {found['actual']}, but should be {found['expected']}. "
        f"{found['count']:,} of {found['total']:,} elements are wrong."
    )
