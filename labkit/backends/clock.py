"""Compares a device's clock with the host's. Apple Silicon's, for one, counts 125/3 ns as 1 ns."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

_PAUSES = (0.008, 0.013, 0.021, 0.047, 0.11, 0.23)
_GROSS = 1.25  # a clock that may be within this factor of the host's is left alone
_PRECISE = 1.02
_LEAST_PAUSES = 3  # that must agree before a clock is called wrong


@dataclass(frozen=True)
class _Reading:
    """The device's clock showed `start` and then `end`, between the host's `before` and `after`."""

    before: float
    start: float
    end: float
    after: float


def _read(stamp: Callable[[], tuple[float, float]]) -> _Reading:
    """The quickest of a few, since it says the most."""
    readings = [_Reading(time.perf_counter(), *stamp(), time.perf_counter()) for _ in range(3)]
    return min(readings, key=lambda reading: reading.after - reading.before)


def correction(stamp: Callable[[], tuple[float, float]]) -> float | None:
    """What the device's times must be multiplied by; None if its clock stands still.

    `stamp` runs a tiny command, and gives its start and end in the device's seconds. Two readings, a pause
    apart, bound the factor from both sides. A busy machine only widens the bounds, so it cannot make an
    honest clock look wrong.
    """
    low, high, still = 0.0, math.inf, 0
    last = _read(stamp)
    for count, pause in enumerate(_PAUSES, 1):
        time.sleep(pause)
        first, last = last, _read(stamp)
        passed = last.start - first.start
        still += passed == 0
        if still == count:
            if count == _LEAST_PAUSES:
                return None
            continue
        if still or passed < 0:
            return 1.0  # it is coarse, or it starts again for each command
        low = max(low, (last.before - first.after) / passed)
        high = min(high, (last.after - first.before) / passed)
        # A clock that stops while the device is idle seems slow, but the command would not fit in its time.
        stops = low * (last.end - last.start) > 2 * (last.after - last.before)
        if stops or low > high * _PRECISE:
            return 1.0  # no one factor describes it
        wrong = low > _GROSS or high < 1 / _GROSS
        if (count >= _LEAST_PAUSES and high < low * _PRECISE) if wrong else high < 2 * low:
            break
    return math.sqrt(low * high) if wrong else 1.0
