"""What can be expected of an array when atomics may come in any order: whatever several orders in Python agree on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from labkit.checking.doubts import finite_magnitudes
from labkit.checking.recording import NOBODY, Memory
from labkit.ir.dtypes import is_float
from labkit.runtime.cases import Expected
from labkit.runtime.comparison import same_bits, wrong_elements

_MARGIN = 16  # times the most that another order moved a sum
_ROUNDING = 1 / 256  # of the largest value; an order that moves a sum further does more than round it


@dataclass(frozen=True)
class Agreement:
    """The orders agree on each of the "elements"; on the "values" in `region`, but not their places; or on "nothing".

    `region` is a mask. `count` is how many elements are written, if they agree on that.
    """

    on: Literal["elements", "values", "nothing"]
    expected: Expected
    region: Any = None
    count: int | None = None

    def aligned(self, actual: Any) -> Any:
        """With the values in the region moved to the places where Python has those of the same rank."""
        moved, own = actual.copy(), actual[self.region]
        ranked = np.empty_like(own)
        ranked[_ranking(self.expected.values[self.region])] = own[_ranking(own)]
        moved[self.region] = ranked
        return moved

    def fault(self, name: str, actual: Any, before: Any, poisoned: bool) -> str:
        """Why these results come from no order; or nothing. For arrays whose elements are not agreed on."""
        if self.on == "values" and wrong_elements(self.aligned(actual), self.expected).any():
            return (
                f"the order of atomics decides where each value goes in {name}, but the kernel does not write the "
                "values that Python does, in any order."
            )
        changed = int((~same_bits(actual, before)).sum())
        if poisoned and actual.itemsize > 2 and self.count not in (None, changed):
            return f"the kernel wrote {changed:,} elements of {name}, and Python writes {self.count:,} in any order."
        return ""


def _ranking(values: Any) -> Any:
    return np.argsort(values.astype(np.float64) if is_float(values.dtype) else values, kind="stable")


def agreement(
    expected: Expected, runs: Sequence[Memory], finished: bool, sums: bool, widen: bool
) -> Agreement:
    """`expected` is from the first of the `runs`. With `sums`, atomics add floats, and may `widen` its tolerance."""
    values, others = expected.values, [run.values for run in runs[1:]]
    if not others:
        return Agreement("elements", expected)
    written = [run.writers != NOBODY for run in runs]
    same_places = all(np.array_equal(written[0], own) for own in written[1:])
    if sums and is_float(values.dtype) and same_places:
        moves = np.max([finite_magnitudes(other.astype(np.float64) - values) for other in others], axis=0)
        widened = Expected(values, expected.tolerance + _MARGIN * moves)
        rounded = moves.max(initial=0) <= _ROUNDING * finite_magnitudes(values[written[0]]).max(initial=0)
        if rounded and not any(wrong_elements(other, widened).any() for other in others):
            return Agreement("elements", widened if widen else expected)
    if same_places and not any(wrong_elements(other, expected).any() for other in others):
        return Agreement("elements", expected)
    if same_places or finished:
        found = Agreement("values", expected, written[0] if same_places else np.ones(values.shape, bool))
        if not any(wrong_elements(found.aligned(other), expected).any() for other in others):
            return found
    counts = {int(own.sum()) for own in written}
    return Agreement("nothing", expected, count=counts.pop() if finished and len(counts) == 1 else None)
