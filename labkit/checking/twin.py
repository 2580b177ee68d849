"""Runs a twin of a function object in Python, on copies of its arrays, and notes which call touches what."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from labkit.errors import LabkitError
from labkit.runtime.stopping import STOP, Stopped

MakeTwin = Callable[[Mapping[str, Any]], Callable[..., Any]]
NOBODY, SEVERAL = -1, -2


class Race(Exception):
    """Two calls depend on their order."""


class Recording:
    """An array that notes the call that wrote each element, and the call that read it."""

    def __init__(
        self, twin: PythonTwin, name: str, values: Any, writers: Any, readers: Any, at: tuple[int, ...] = ()
    ) -> None:
        self._twin = twin
        self._name = name
        self._at = at
        self.values = values
        self.writers = writers
        self._readers = readers
        self.shape, self.size, self.ndim = values.shape, values.size, values.ndim

    def __len__(self) -> int:
        return len(self.values)

    def _index(self, key: Any) -> tuple[Any, ...]:
        """In the whole array, of which this may be a row."""
        return *self._at, *(key if isinstance(key, tuple) else (key,))

    def _race(self, key: Any, other: int, theirs: str, ours: str) -> Race:
        index = [int(n) for n in self._index(key)]
        who = "other calls" if other == SEVERAL else f"the call at {self._twin.point(other)}"
        return Race(
            f"a race: the call at {self._twin.point(self._twin.current)} {ours} {self._name}{index}, which {who} "
            f"{theirs}. Calls run in any order and at once, so give each its own elements, or use lk.sum for a total."
        )

    def __getitem__(self, key: Any) -> Any:
        part, call = self.values[key], self._twin.current
        if isinstance(part, np.ndarray):
            at = self._index(key)
            return Recording(self._twin, self._name, part, self.writers[key], self._readers[key], at)
        if (writer := self.writers.item(key)) not in (NOBODY, call):
            raise self._race(key, writer, "writes", "reads")
        self._readers[key] = call if self._readers.item(key) in (NOBODY, call) else SEVERAL
        return part

    def __setitem__(self, key: Any, value: Any) -> None:
        call, before = self._twin.current, self.values[key]
        self.values[key] = value
        writer, reader = self.writers.item(key), self._readers.item(key)
        other, theirs = (writer, "writes") if reader in (NOBODY, call) else (reader, "reads")
        # Storing what is there already, as when many calls set one flag, gives the same in any order.
        if other not in (NOBODY, call) and before.tobytes() != self.values[key].tobytes():
            raise self._race(key, other, theirs, "writes")
        self.writers[key] = call


class PythonTwin:
    """Calls are numbered in row-major order. `race` describes the first one found, which ends the run."""

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        make: MakeTwin,
        values: Mapping[str, Any],
        written: Iterable[str],
    ) -> None:
        self.name = name
        self.shape = shape
        self.total = math.prod(shape)
        self.done: set[int] = set()
        self.current = NOBODY
        self.race = ""
        kind = np.min_scalar_type(-self.total - 2)
        self.arrays = {
            key: Recording(self, key, values[key].copy(), *np.full((2, *values[key].shape), NOBODY, kind))
            for key in written
        }
        self._body = make({**values, **self.arrays})

    @property
    def finished(self) -> bool:
        return len(self.done) == self.total

    def point(self, call: int) -> tuple[int, ...]:
        at = []
        for extent in reversed(self.shape):
            call, index = divmod(call, extent)
            at.append(index)
        return tuple(at[::-1])

    def run(self, calls: Iterable[int], seconds: float) -> None:
        """Makes those of the calls that it has not made yet, for as long as there is time."""
        deadline, stopped = time.monotonic() + seconds, STOP.get()
        with np.errstate(all="ignore"):
            for self.current in (call for call in calls if call not in self.done):
                if stopped():
                    raise Stopped
                if self.race or (time.monotonic() > deadline and len(self.done) > 2):
                    return
                at = self.point(self.current)
                try:
                    self._body(*at)
                except Race as race:
                    self.race = str(race)
                except (ArithmeticError, IndexError, NameError, TypeError, ValueError) as error:
                    raise LabkitError(
                        f"Python cannot run {self.name} at {at}, so it cannot check it: {error}."
                    ) from None
                self.done.add(self.current)
