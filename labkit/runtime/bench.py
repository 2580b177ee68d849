"""Checks and times one program on one case. This is what runs inside the worker."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from labkit.codegen.program import STATUS, Array, Program
from labkit.runtime import checking
from labkit.runtime.backend import Backend
from labkit.runtime.binding import bind, pack_scalars
from labkit.runtime.checking import Expected
from labkit.runtime.measurement import Measurement

GUARD_BYTES = 16384
_GUARD = np.resize(np.array([0xDE, 0xC0, 0xAD, 0xFB], np.uint8), GUARD_BYTES)
_LEAST_RUNS, _MOST_RUNS, _ENOUGH_SECONDS, _SLOW_SECONDS = 5, 50, 0.025, 0.3


class Stock:
    """A case's data on the device, kept from one program to the next."""

    def __init__(self, backend: Backend, values: Mapping[str, Any], expected: Mapping[str, Expected]) -> None:
        self.backend, self.values, self.expected = backend, values, expected
        self.memory: dict[Any, Any] = {}
        self.upload_seconds: dict[str, float] = {}
        self.poison: dict[str, Any] = {}
        self.scrub: tuple[Any, Any] | None = None

    def cool(self) -> None:
        """Pushes the case out of the device's caches, by copying something larger than they are."""
        if self.scrub is None:
            device = self.backend.device
            size = min(max(2 * device._cache_bytes, 96 << 20), device._target.max_buffer_bytes)
            self.scrub = self.backend.buffer(size), self.backend.buffer(size)
            self.backend.write(self.scrub[1], np.ones(size, np.uint8))
        self.backend.copy(*self.scrub)


class Trial:
    def __init__(self, stock: Stock, program: Program) -> None:
        self.stock, self.backend = stock, stock.backend
        self.built = self.backend.build(program)
        self.program = self.backend.resolve(self.built, program)
        self.binding = bind(self.program, stock.values, self.backend.device._target)
        self.scalars = pack_scalars(self.program, self.binding, stock.values)
        self.memory: dict[str, Any] = {}
        self.bands: dict[str, tuple[Any, Any]] = {}
        self.originals: dict[str, Any] = {}
        self.first_seconds = 0.0
        self.verdict = Measurement("unchecked")

    def _allocate(self, array: Array) -> Any:
        if (
            not self.program.handwritten
            or array.image
            or array.role == "local"
            or self.backend.device.kind == "simulator"
        ):
            return self.backend.allocate(array, self.binding)
        size = max(int(np.prod(self.binding.shapes[array.name])), 1) * np.dtype(array.dtype).itemsize
        whole = self.backend.buffer(size + 2 * GUARD_BYTES)
        self.bands[array.name] = whole, size
        self.backend.write(whole, np.concatenate([_GUARD, np.zeros(size, np.uint8), _GUARD]))
        return whole.get_sub_region(GUARD_BYTES, size)

    def _prepare(self) -> None:
        stock, backend = self.stock, self.backend
        kept: dict[Any, Any] = {}
        for array in self.program.arrays:
            name, key = array.name, (array, self.binding.shapes[array.name], self.program.handwritten)
            fresh = key not in stock.memory
            if fresh:
                original = backend.allocate(array, self.binding) if array.role == "inout" else None
                stock.memory[key] = self._allocate(array), self.bands.get(name), original
            kept[key] = self.memory[name], band, original = stock.memory[key]
            if band:
                self.bands[name] = band
            if original is not None:
                self.originals[name] = original
            if fresh and array.role in ("input", "inout"):
                started = time.perf_counter()
                backend.put(array, self.originals.get(name, self.memory[name]), stock.values[name])
                stock.upload_seconds[name] = time.perf_counter() - started
            elif array.role == "output" and name in stock.expected:
                if name not in stock.poison:
                    stock.poison[name] = stock.expected[name].poison()
                backend.put(array, self.memory[name], stock.poison[name])
            elif name == STATUS:
                backend.write(self.memory[name], np.zeros(4, np.int32))
            elif (
                array.role == "temporary" and not fresh
            ):  # another program's results must not stand in for ours
                shape = self.binding.shapes[name]
                backend.put(
                    array,
                    self.memory[name],
                    np.full((*shape, np.dtype(array.dtype).itemsize), 255, np.uint8).view(array.dtype)[
                        ..., 0
                    ],
                )
        stock.memory = kept

    def _launch(self, cold: bool = False) -> Any:
        for name, original in self.originals.items():
            self.backend.copy(self.memory[name], original)
        if cold:
            self.stock.cool()
        return self.backend.launch(self.built, self.program, self.binding, self.memory, self.scalars)

    def _overrun(self) -> str | None:
        for name, (whole, size) in self.bands.items():
            for side, offset in (("before the start", 0), ("past the end", GUARD_BYTES + size)):
                found = np.empty(GUARD_BYTES, np.uint8)
                self.backend.read(whole, found, offset)
                if changed := int(np.count_nonzero(found != _GUARD)):
                    return (
                        f"the kernel wrote {changed} bytes {side} of {name}. Test the index against the "
                        "array's length."
                    )
        return None

    def _judge(self) -> Measurement:
        if overrun := self._overrun():
            return Measurement("out of bounds", error=overrun)
        self.backend.check_status(self.memory)
        transfer = sum(self.stock.upload_seconds.values())
        for array in self.program.arrays:
            if array.name in self.stock.expected:
                started = time.perf_counter()
                actual = self.backend.get(array, self.memory[array.name], self.binding)
                transfer += time.perf_counter() - started
                if found := checking.mismatch(array.name, actual, self.stock.expected[array.name]):
                    return Measurement("wrong", error=checking.describe(found), mismatch=found)
        return Measurement("ok" if self.stock.expected else "unchecked", transfer_seconds=transfer)

    def check(self) -> Measurement:
        """Runs once, from poisoned outputs. This also warms the device up."""
        self._prepare()
        self.first_seconds = self.backend.seconds(self._launch())
        self.verdict = replace(self._judge(), feedback=self.built.feedback)
        return self.verdict

    def time(self, repeats: int | None, cutoff: float | None, cold: bool) -> Measurement:
        """A kernel slower than `cutoff` gets no more runs than it takes to tell."""
        times = [self.first_seconds]
        if cutoff is None or self.first_seconds < 10 * cutoff + 0.05:
            times = [self.backend.seconds(self._launch(cold))]
        if cutoff is None or times[0] <= cutoff:
            enough = min(max(int(_ENOUGH_SECONDS / max(times[0], 1e-9)), _LEAST_RUNS), _MOST_RUNS)
            count = repeats or (3 if times[0] > _SLOW_SECONDS else _LEAST_RUNS if cold else enough)
            times += [
                self.backend.seconds(ticket) for ticket in [self._launch(cold) for _ in range(count - 1)]
            ]
        # A race may show in any run, so a hand-written kernel that might win is checked again.
        might_win = cutoff is None or times[0] < cutoff / 2
        if self.program.handwritten and might_win and not (again := self._judge()).ok:
            return again
        low, _, high = statistics.quantiles(times, method="inclusive") if len(times) > 1 else times * 3
        return replace(self.verdict, seconds=statistics.median(times), spread=high - low, runs=len(times))
