"""The check of a function object: its results against those of its twin in Python."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from labkit.checking.doubts import doubt_of, magnitudes, users_tolerance
from labkit.checking.twin import NOBODY, MakeTwin, PythonTwin
from labkit.checking.untraced import near
from labkit.errors import LabkitError
from labkit.ir import dtypes
from labkit.ir.dtypes import is_float
from labkit.runtime.cases import Check, Expected
from labkit.runtime.comparison import describe, report, same_bits, wrong_elements
from labkit.runtime.measurement import Measurement

_SAMPLE, _RUN = 4096, 4  # calls, taken in runs of neighbours
_SAMPLE_SECONDS, _ALL_SECONDS = 1.5, 3.0
_NUDGES, _MOST_NUDGED = 12, 256
_TWINS = threading.Lock()  # a tuner's threads review their results side by side


@dataclass
class PythonMeaning:
    """`written` maps each array that the body writes to whether it starts as poison, not being read.

    `precision` is the coarsest float type that goes into a result, and `slack` how many times less accurate than
    OpenCL's the device's library functions may be. With `fuses`, the device may round a product and a sum as one.
    """

    name: str
    shape: tuple[int, ...]
    make: MakeTwin
    values: Mapping[str, Any]
    written: Mapping[str, bool]
    precision: str
    slack: float
    fuses: bool
    rtol: float | None
    atol: float | None

    def check(self) -> Check:
        """Python runs a sample; and then the rest, if that will not take long."""
        twin = self._twin = PythonTwin(self.name, self.shape, self.make, self.values, self.written)
        total, started = twin.total, time.monotonic()
        runs = -(-total // _RUN)
        firsts = np.random.default_rng(0).choice(runs, min(runs, _SAMPLE // _RUN), replace=False) * _RUN
        ends = [n for step in range(min(total, 32)) for n in (step, total - 1 - step)]
        spread = [n for first in firsts.tolist() for n in range(first, min(first + _RUN, total))]
        twin.run(ends + spread, _SAMPLE_SECONDS)
        if (time.monotonic() - started) * total < _ALL_SECONDS * len(twin.done):
            twin.run(range(total), 2 * _ALL_SECONDS)
        self._searched = False
        return Check(review=self._review, reviewed={name: self._expected(name) for name in self.written})

    def _expected(self, name: str) -> Expected:
        array = self._twin.arrays[name]
        values, written = array.values.copy(), array.writers != NOBODY
        tolerance = np.where(written | self._twin.finished, np.float32(0), np.inf)
        if (self.rtol is not None or self.atol is not None) and values.dtype != bool:
            tolerance[written] = users_tolerance(values[written], self.rtol, self.atol)
        elif is_float(values.dtype):
            coarsest = min(values.dtype, np.dtype(self.precision), key=lambda kind: kind.itemsize)
            tolerance = tolerance.astype(np.promote_types(values.dtype, np.float32))
            slack = 1 if dtypes.is_half(coarsest) else self.slack
            tolerance[written] = near(values[written], coarsest) * slack
        return Expected(values, tolerance)

    def _follow_up(self, name: str, actual: Any) -> bool:
        """Runs the calls that may own elements which the kernel left alone. Gives whether it found out who does."""
        twin, writers = self._twin, self._twin.arrays[name].writers
        if twin.finished:
            return True
        left = np.argwhere(same_bits(actual, self.values[name]) & (writers == NOBODY))
        if not len(left):
            return True
        known = np.argwhere(writers != NOBODY)[:: max(int((writers != NOBODY).sum()) // _SAMPLE, 1)]
        if len(known) > 4 * actual.ndim:  # an element's index is mostly linear in its call's
            owners = np.transpose(np.unravel_index(writers[tuple(known.T)], self.shape))
            fit = np.linalg.lstsq(np.c_[known, np.ones(len(known))], owners)[0]
            if np.abs(np.c_[known, np.ones(len(known))] @ fit - owners).max() < 0.75:
                left = np.random.default_rng(0).permutation(left)[:_SAMPLE]
                guesses = np.rint(np.c_[left, np.ones(len(left))] @ fit).astype(np.int64)
                calls = np.ravel_multi_index(tuple(guesses.T), self.shape, mode="clip")
                twin.run(calls.tolist(), _SAMPLE_SECONDS)
                return True
        if not self._searched:
            self._searched = True
            twin.run(range(twin.total), 2 * _ALL_SECONDS)
        return twin.finished

    def _nudged(self, seed: int) -> dict[str, Any]:
        rng = np.random.default_rng(seed)
        step = self.slack * dtypes.dtype_info(self.precision).eps * 2 ** (seed % 4)

        def moved(value: Any) -> Any:
            if not is_float(np.asarray(value).dtype):
                return value
            made = value * (1 + step * rng.choice([-1, 1], np.shape(value)))
            return made.astype(value.dtype) if isinstance(value, np.ndarray) else type(value)(made)

        return {name: moved(value) for name, value in self.values.items()}

    def _unexcused(self, name: str, bad: Any, actual: Any, expected: Expected) -> Any:
        """Leaves out elements that Python itself gets otherwise when the inputs move by a few ulps."""
        writers = self._twin.arrays[name].writers
        calls = np.unique(writers[bad])
        rare = bad.sum() <= max((writers != NOBODY).sum() // 4, 4)
        if NOBODY in calls or not rare or self.rtol is not None or self.atol is not None:
            return bad
        calls = calls[:: -(-len(calls) // _MOST_NUDGED)]
        tried = bad & np.isin(writers, calls)
        wanted, moves = expected.values[tried].astype(np.float64), 0.0
        for seed in range(_NUDGES):
            twin = PythonTwin(self.name, self.shape, self.make, self._nudged(seed), self.written)
            try:
                twin.run(calls.tolist(), _SAMPLE_SECONDS)
            except LabkitError:
                continue
            moves = np.fmax(moves, magnitudes(twin.arrays[name].values[tried] - wanted))
        unexcused = np.zeros_like(bad)
        lost = self.written[name] & same_bits(actual[tried], self.values[name][tried])
        unexcused[tried] = ~(magnitudes(actual[tried] - wanted) <= 16 * moves) | lost
        return bad if unexcused.sum() > tried.sum() / 2 else unexcused

    def _judge(self, verdict: Measurement, results: dict[str, Any]) -> Measurement:
        twin, told = self._twin, False
        doubts: list[str] = []
        notes: list[str] = []
        traced = {name: self._follow_up(name, results[name]) for name in self.written}
        if twin.race:
            return Measurement("wrong", error=twin.race)
        for name, poisoned in self.written.items():
            actual, expected = results[name], self._expected(name)
            written = twin.arrays[name].writers != NOBODY
            kept = same_bits(actual, self.values[name])
            bad = wrong_elements(actual, expected) & (written | ~kept)
            unexcused = self._unexcused(name, bad, actual, expected) if bad.any() else bad
            if found := report(name, unexcused, actual, expected):
                first = tuple(found["index"])
                found["total"] = actual.size if twin.finished else int(written.sum())
                if not written[first]:
                    error = f"the kernel wrote {name}{found['index']}, which Python does not."
                    return Measurement("wrong", error=error, mismatch=found)
                if not self.fuses or (bad & kept).any() or found["count"] > written.sum() / 100:
                    error = describe(found, poisoned and kept[first])
                    return Measurement("wrong", error=error, mismatch=found)
                doubts.append(
                    f"{found['count']:,} elements of {name} differ from Python's, from {name}{found['index']}. "
                    "WGSL may fuse and approximate float arithmetic, and a branch can magnify that. Compare on "
                    "an OpenCL device."
                )
            own = Expected(expected.values[written], expected.tolerance[written])
            told |= bool(wrong_elements(self.values[name][written], own).any())
            doubts += filter(None, [doubt_of(name, own)])
            if bad.any() and not found:
                notes.append(
                    f"{bad.sum():,} elements of {name} differ by no more than rounding moves them in Python."
                )
            if poisoned and (unwritten := int((kept & ~written).sum())):
                notes.append(f"{unwritten:,} elements of {name} are not written.")
                if not traced[name] and actual.itemsize > 2:
                    doubts.append(
                        f"{unwritten:,} elements of {name} were not written, and Python is too slow to "
                        "tell whether they should be. Check a smaller range."
                    )
        if not told and twin.total:
            doubts.append(
                "the body changes nothing in these arrays, so an empty kernel would pass too. "
                "Pass others with inputs=."
            )
        share = "all" if twin.finished else f"a sample of {len(twin.done):,} of the"
        summary = f"Compared {' and '.join(self.written)} with Python's, for {share} {twin.total:,} calls."
        status, doubt = ("inconclusive", doubts[0]) if doubts else ("ok", None)
        return replace(verdict, status=status, error=doubt, compared=" ".join([summary, *notes]))

    def _review(self, verdict: Measurement, results: dict[str, Any]) -> Measurement:
        try:
            with _TWINS, np.errstate(all="ignore"):
                return self._judge(verdict, results)
        except LabkitError as error:
            return Measurement("refused", error=str(error))
