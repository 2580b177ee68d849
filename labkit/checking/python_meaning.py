"""The check of a function object: its results against those of its twin in Python."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, get_args

import numpy as np

from labkit.checking.doubts import doubt_of, magnitudes, users_tolerance
from labkit.checking.orders import Agreement, agreement
from labkit.checking.printing import Printed
from labkit.checking.recording import NOBODY
from labkit.checking.twin import Body, Order, PythonTwin
from labkit.checking.untraced import near
from labkit.errors import LabkitError
from labkit.ir import dtypes
from labkit.ir.dtypes import is_float
from labkit.ir.stmt import Atomic
from labkit.runtime.cases import Check, Expected
from labkit.runtime.comparison import describe, report, same_bits, wrong_elements
from labkit.runtime.measurement import Measurement

_SAMPLE, _RUN = 4096, 4  # calls, taken in runs of neighbours
_SAMPLE_SECONDS, _ALL_SECONDS = 1.5, 3.0
_PRINTED_IN_ORDER = 64  # calls that come first, if the body prints
_NUDGES, _MOST_NUDGED = 12, 256
_TOO_SLOW = (
    "Python did not get to the end of a work-group in time, so nothing was compared. Check a smaller problem, and "
    "let no work-item wait for another by reading an atomic."
)
_TWINS = threading.Lock()  # a tuner's threads review their results side by side


@dataclass
class PythonMeaning:
    """`written` maps each array that the body writes to whether it starts as poison, not being read.

    `precision` is the coarsest float type that goes into a result, and `slack` how many times less accurate than
    OpenCL's the device's library functions may be. With `fuses`, the device may round a product and a sum as one.
    """

    body: Body
    shape: tuple[int, ...]
    range_names: tuple[str, ...]
    values: Mapping[str, Any]
    written: Mapping[str, bool]
    atomics: Sequence[Atomic]
    precision: str
    slack: float
    fuses: bool
    rtol: float | None
    atol: float | None

    @property
    def _sums(self) -> bool:
        return any(atomic.op == "add" and is_float(atomic.to.dtype) for atomic in self.atomics)

    @property
    def _joins_groups(self) -> bool:
        """Whether a result may depend on every group, so that a sample of them tells nothing of it."""
        return any(atomic.to.buffer.scope == "global" for atomic in self.atomics)

    def _sample(self, twin: PythonTwin, seconds_for_all: float) -> float:
        """Runs a sample; and then the rest, if that will not take long. Gives the seconds that a call takes."""
        total, started = twin.total, time.monotonic()
        runs = -(-total // _RUN)
        firsts = np.random.default_rng(0).choice(runs, min(runs, _SAMPLE // _RUN), replace=False) * _RUN
        printed = [*range(min(total, _PRINTED_IN_ORDER) * twin.debugging)]
        ends = [n for step in range(min(total, 32)) for n in (step, total - 1 - step)]
        spread = [n for first in firsts.tolist() for n in range(first, min(first + _RUN, total))]
        twin.run(printed + ends + spread, _SAMPLE_SECONDS)
        each = (time.monotonic() - started) / max(twin.calls, 1)
        if each * total < seconds_for_all:
            twin.run(range(total), 2 * _ALL_SECONDS)
        return each

    def _shortened(self, groups: float) -> tuple[int, ...]:
        """A range of at most so many groups, but at least one."""
        left, shape = 1 << max(int(groups).bit_length() - 1, 0), []
        for extent, size in zip(self.shape[::-1], self.body.group[::-1], strict=True):
            taken = min(extent // size, left)
            shape.append(taken * size)
            left //= taken
        return tuple(shape[::-1])

    def check(self) -> Check:
        self._printed, self._searched = Printed(), False
        depends_on_order = self._sums or any(atomic.old for atomic in self.atomics)
        orders: tuple[Order, ...] = get_args(Order)[1:] if depends_on_order else ()
        seconds = _ALL_SECONDS / (1 + len(orders))
        twin = PythonTwin(self.body, self.shape, self.values, debuggers=self._printed.debuggers)
        each = self._sample(twin, seconds)
        if self._joins_groups and not twin.finished and not twin.ended:
            twin = PythonTwin(self.body, self._shortened(seconds / 2 / each / twin.items), self.values)
            twin.run(range(twin.total))
        self._twin = twin
        self._twins = [twin, *(PythonTwin(self.body, twin.shape, self.values, order) for order in orders)]
        with np.errstate(all="ignore"):
            exported = {name: self._exported(name) for name in self.written}
        shorter = dict(zip(self.range_names, twin.shape, strict=True)) if twin.shape != self.shape else {}
        return Check(review=self._review, reviewed=exported, review_with=shorter)

    def _agreement(self, name: str) -> Agreement:
        for other in self._twins[1:] if not self._twin.ended else ():
            other.run(other.ordered(self._twin.groups - other.groups))
        runs = [twin.arrays[name] for twin in self._twins]
        widen = self.rtol is None and self.atol is None
        return agreement(self._expected(name), runs, self._twin.finished, self._sums, widen)

    def _exported(self, name: str) -> Expected:
        """An export compares each element, after a run over the whole range."""
        found = self._agreement(name)
        if self._twin.shape != self.shape or self._twin.too_slow:
            doubt = f"Python is too slow to work out {name} for the whole range, so it was not compared."
        elif found.on != "elements":
            doubt = f"{name} depends on the order of atomics, so it was not compared."
        else:
            return found.expected
        values = found.expected.values
        return Expected(values, np.full(values.shape, np.inf, np.float32), doubt=doubt)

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
        if twin.finished or twin.ended:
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
        own = self._twin
        owners = np.array([own.group_of(call) for call in calls.tolist()])
        some = np.unique(owners)
        some = some[:: -(-len(some) // max(_MOST_NUDGED // own.items, 1))]
        groups = sorted(own.groups) if self._joins_groups else some.tolist()
        tried = bad & np.isin(writers, calls[np.isin(owners, groups)])
        wanted, moves = expected.values[tried].astype(np.float64), 0.0
        deadline = time.monotonic() + 2 * _ALL_SECONDS
        for seed in takewhile(lambda _: time.monotonic() < deadline, range(_NUDGES)):
            twin = PythonTwin(self.body, own.shape, self._nudged(seed), "forward")
            try:
                twin.run(groups)
            except LabkitError:
                continue
            if not twin.ended:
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
        agreed = {name: self._agreement(name) for name in self.written}
        if fault := next((own.fault for own in self._twins if own.fault), None):
            return Measurement("wrong", error=fault)
        if any(own.too_slow for own in self._twins):
            return replace(verdict, status="inconclusive", error=_TOO_SLOW)
        for name, poisoned in self.written.items():
            actual, expected = results[name], agreed[name].expected
            written = twin.arrays[name].writers != NOBODY
            own = Expected(expected.values[written], expected.tolerance[written])
            told |= bool(wrong_elements(self.values[name][written], own).any())
            if agreed[name].on != "elements":
                if fault := agreed[name].fault(name, actual, self.values[name], poisoned):
                    return Measurement("wrong", error=fault)
                if agreed[name].on == "values":
                    notes.append(f"The values of {name} were compared in any order, since atomics decide it.")
                else:
                    doubts.append(
                        f"what {name} holds depends on the order of atomics, so Python cannot say what it should be. "
                        "Test the results with code of your own."
                    )
                continue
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
        share = "all" if twin.finished else f"a sample of {twin.calls:,} of the"
        summary = f"Compared {' and '.join(self.written)} with Python's, for {share} {twin.total:,} calls."
        if twin.shape != self.shape:
            summary += f" For that, the kernel ran on a range of {' x '.join(map(str, twin.shape))}."
        status, doubt = ("inconclusive", doubts[0]) if doubts else ("ok", None)
        return replace(verdict, status=status, error=doubt, compared=" ".join([summary, *notes]))

    def _review(self, verdict: Measurement, results: dict[str, Any]) -> Measurement:
        try:
            with _TWINS, np.errstate(all="ignore"):
                judged = self._judge(verdict, results)
        except LabkitError as error:
            judged = Measurement("refused", error=str(error))
        return replace(judged, output=self._printed.text)
