"""Puts one program through a check, comes to a verdict, and then has it timed."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from labkit.errors import LabkitError
from labkit.ir.program import Array
from labkit.runtime.bench import LoadedProgram
from labkit.runtime.cases import Check, InputSet
from labkit.runtime.comparison import describe, is_close, mismatch, poison, report, same_bits
from labkit.runtime.measurement import Measurement

# A kernel gets no more sets of inputs once it has had this many others, they have taken this many seconds, and
# no doubt is left. Someone waits for each setting of a generated one, and it is seldom wrong.
_ENOUGH_IF_GENERATED, _ENOUGH_IF_HANDWRITTEN = (1, 0.05), (3, 10.0)


class Trial:
    def __init__(self, bench: LoadedProgram, check: Check) -> None:
        self.bench = bench
        self.check = check
        self._read: dict[str, Any] = {}  # of the last run: every array that was read back
        self._arrays = [a for a in bench.program.arrays if a.role in ("input", "inout", "output")]
        self._outputs = [a for a in self._arrays if a.role == "output" or a.name in check.outputs]
        self._read_only = [a for a in self._arrays if a.role == "input" or a.name in check.inputs]
        self._start: dict[str, Any] = {}  # what the last run began with
        self._pattern = 0
        self._download_seconds = 0.0

    def _load(self, inputs: InputSet, pattern: int) -> None:
        bench = self.bench
        changes = {name: made() if callable(made) else made for name, made in inputs.changes.items()}
        # What another program left in a temporary must not stand in for this one's results either.
        left = [array for array in bench.program.arrays if array.role == "temporary" and not self._start]
        stale = [*self._outputs, *left]
        wrong = {a.name: poison(bench.binding.shapes[a.name], a.dtype, pattern) for a in stale}
        self._start = {**bench.data.values, **changes, **wrong}
        self._pattern = pattern
        bench.load(self._start)
        bench.set_guards(pattern)

    def _result(self, array: Array) -> Any:
        if array.name not in self._read:
            self._read[array.name] = self.bench.read(array)
        return self._read[array.name]

    def _unchanged(self, array: Array) -> Any:
        """Which elements are as they were before the last run."""
        before = self._start[array.name]
        if array in self._outputs:
            before = poison((), array.dtype, self._pattern)
        result = self._result(array)
        return same_bits(result, before.astype(before.dtype.newbyteorder("="), copy=False))

    def _fault(self, inputs: InputSet) -> Measurement | None:
        """What is wrong after the last run, if anything."""
        bench, self._read = self.bench, {}
        if overrun := bench.overrun(self._pattern):
            return Measurement("out of bounds", error=overrun)
        for array in self._read_only if bench.program.handwritten else ():
            if not (array.image and array.role == "input") and not (kept := self._unchanged(array)).all():
                bench.data.arrays = {}  # the next program gets fresh copies
                fix = f" If it may, pass expect={{{array.name!r}: None}}." * (array.role != "input")
                count = f"{kept.size - kept.sum():,} of its {kept.size:,} elements"
                first = f"{array.name}{np.argwhere(~kept)[0].tolist()}"
                error = f"the kernel changed {array.name}, which is an input: {count}, from {first}.{fix}"
                return Measurement("wrong", error=error)
        bench.check_indices()
        stated = {name for name, expected in inputs.expected.items() if expected.values.size}
        judged = [array for array in self._arrays if array.name in stated]
        started = time.perf_counter()
        for array in judged:
            self._result(array)
        self._download_seconds = time.perf_counter() - started
        through_image = any(array.image for array in bench.program.arrays)
        for array in judged:
            expected = inputs.expected[array.name]
            actual = self._result(array)
            if expected.values.dtype.names:
                actual = actual.view(expected.values.dtype)
            if found := mismatch(array.name, actual, expected, through_image):
                unwritten = array in self._outputs and self._unchanged(array)[tuple(found["index"])]
                advice = " If that is only rounding, pass rtol= and atol=." * is_close(actual, expected)
                return Measurement("wrong", error=describe(found, unwritten) + advice, mismatch=found)
        return None

    def _run(self, inputs: InputSet, pattern: int) -> Measurement | None:
        self._load(inputs, pattern)
        self.bench.run()
        return self._fault(inputs)

    def _on_timed_inputs(self) -> Measurement | None:
        """An element that still holds its poison may be meant to. It was not written if it keeps another too."""
        timed = self.check.sets[0]
        if fault := self._run(timed, 0):
            return fault
        suspects = {array: self._unchanged(array) for array in self._outputs}
        if self.bench.program.handwritten or any(mask.any() for mask in suspects.values()):
            if fault := self._run(timed, 1):
                return fault
            for array, mask in suspects.items():
                if found := report(array.name, mask & self._unchanged(array), self._result(array), None):
                    return Measurement("wrong", error=describe(found, unwritten=True), mismatch=found)
        return None

    def _on_other_inputs(self, inputs: InputSet, pattern: int) -> Measurement | None:
        try:
            if inputs.resized:
                fault = Trial(self.bench.on(inputs.changes), Check((inputs,)))._on_timed_inputs()
            else:
                fault = self._run(inputs, pattern)
        except LabkitError as error:  # an index left its range, which only other sizes give it a reason to
            fault = Measurement("refused" if inputs.resized else "wrong", error=str(error))
        return replace(fault, error=f"with {inputs.label}, {fault.error}") if fault else None

    def _doubts(self, passed: list[InputSet]) -> list[str]:
        """For each array that no set of inputs has vouched for, the reason."""
        doubts = {name: expected.doubt for name, expected in passed[0].expected.items()}
        vouched = {name for s in passed for name, expected in s.expected.items() if not expected.doubt}
        vouched |= {array.name for array in self._read_only if vouched}
        return [doubt for name, doubt in doubts.items() if name not in vouched]

    def _compared(self, passed: list[InputSet]) -> str:
        timed, *others = passed
        parts = []
        for name, expected in timed.expected.items():
            count, total = expected.values.size, np.prod(self.bench.binding.shapes[name], dtype=int)
            parts.append(f"{'all' if count == total else f'{count:,} of the'} {total:,} elements of {name}")
        sentences = [f"Compared {' and '.join(parts)} {timed.label}."] if parts else []
        if others:
            sampled = any(e.at is not None for inputs in others for e in inputs.expected.values())
            labels = "; ".join(dict.fromkeys(inputs.label for inputs in others))
            sentences.append(f"Then {'a sample' if sampled else 'the same'} with other inputs: {labels}.")
        if self._outputs and (self.check.outputs or any(e.at is not None for e in timed.expected.values())):
            sentences.append(f"Every element of {', '.join(a.name for a in self._outputs)} was written.")
        return " ".join(sentences)

    def _judge(self) -> Measurement:
        try:
            if fault := self._on_timed_inputs():
                return fault
        except LabkitError as error:
            raise type(error)(f"{error} {self.check.sets[0].caveat}".strip()) from None
        transfer = self._download_seconds + sum(held.upload_seconds for held in self.bench.arrays.values())
        doubts = [
            f"the kernel changed {array.name}, and nothing says whether it may. Give its new contents in "
            f"expect=, or {{{array.name!r}: None}} if they do not matter."
            for array in self._arrays
            if array.name in self.check.unjudged and not self._unchanged(array).all()
        ]
        passed, started = [self.check.sets[0]], time.monotonic()
        least, seconds = _ENOUGH_IF_HANDWRITTEN if self.bench.program.handwritten else _ENOUGH_IF_GENERATED
        for number, inputs in enumerate(self.check.sets[1:], 1):
            slow = number > least and time.monotonic() - started > seconds
            if slow and not self._doubts(passed):
                break
            fault = self._on_other_inputs(inputs, number % 2)
            if fault and inputs.binding and fault.status != "refused":
                return fault
            doubts += [f"{fault.error} {inputs.caveat}"] if fault and inputs.caveat else []
            passed += [] if fault else [inputs]
        if len(self.check.sets) > 1:
            self._load(self.check.sets[0], 0)
        doubts = self._doubts(passed) + doubts
        status = "inconclusive" if doubts else "ok" if passed[0].expected else "unchecked"
        doubt = doubts[0] if doubts else None
        return Measurement(status, error=doubt, transfer_seconds=transfer, compared=self._compared(passed))

    def judge(self) -> Measurement:
        """Runs the program on each set of inputs. This also warms the device up."""
        return replace(self._judge(), feedback=self.bench.built.feedback)

    def results(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Every array that the program may write, after a run on the timed inputs with these changes."""
        if changes:
            return Trial(self.bench.on({**self.bench.data.values, **changes}), self.check).results({})
        self._load(self.check.sets[0], 0)
        self.bench.run()
        return {array.name: self.bench.read(array) for array in self._arrays if array.role != "input"}

    def time(self, repeats: int | None, cutoff: float | None, cold: bool) -> Measurement:
        """The times alone, for a verdict that is already known; or a fault that these runs showed."""
        seconds, spread, runs = self.bench.time(repeats, cutoff, cold)
        # A race may show in any run, so a hand-written kernel that might win is checked again.
        might_win = cutoff is None or seconds < cutoff / 2
        if self.bench.program.handwritten and might_win and (fault := self._fault(self.check.sets[0])):
            return fault
        return Measurement("unchecked", seconds, spread, runs)
