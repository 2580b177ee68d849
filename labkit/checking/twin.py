"""Runs a twin of a function object in Python, on copies of its arrays: a group at a time, and between barriers an
item at a time. Without work-groups, each call is a group of its own.
"""

from __future__ import annotations

import itertools
import linecache
import math
import random
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, Literal

import numpy as np
from greenlet import getcurrent, greenlet

from labkit.checking.recording import NOBODY, Access, Memory, Recording, Turn
from labkit.errors import LabkitError
from labkit.frontend.python.frame import Position, Sources
from labkit.frontend.python.groups import RUNNING, Shape
from labkit.ir.stmt import AtomicOp
from labkit.runtime.stopping import STOP, Stopped

# From the arguments by name, and what to put in place of `print` and `breakpoint`.
MakeTwin = Callable[[Mapping[str, Any], Mapping[Any, Any]], Callable[..., Any]]
Order = Literal["forward", "backward", "shuffled", "interleaved"]  # in the last, items take turns at atomics
_MOST_SECONDS_A_GROUP = 20.0
_OVERTIME = 3.0  # seconds, to get to a third group
_INTERLEAVED_CALLS = 32
_FIXES = {
    "no groups": "Calls run in any order and at once, so give each its own elements, or use lk.atomic_add or lk.sum "
    "for a total.",
    "two groups": "They are in different groups, which no barrier orders. Give each group its own elements, or use "
    "only atomics on them.",
    "an atomic": "Use the old value that the atomic gives, or read the element in a later kernel.",
    "one line": "No barrier parts the two. Read into a variable, let all work-items call lk.barrier(), and then write.",
    "one group": "No barrier parts the two. Put lk.barrier() between them, or give each work-item its own elements.",
}
_PYTHON_ERRORS = (ArithmeticError, AttributeError, LookupError, NameError, TypeError, ValueError)


@dataclass(frozen=True)
class Body:
    """What every twin of one function object shares. `group` has a size for each dimension of the range."""

    name: str
    group: tuple[int, ...]
    make: MakeTwin
    written: Collection[str]
    sources: Sources
    has_barriers: bool


class _Ended(Exception):
    """The twin can go no further."""


def _nothing(*args: Any, **options: Any) -> None:
    pass


@lru_cache(maxsize=1024)
def _end_of(code: CodeType, offset: int) -> Position:
    """Where the expression that an instruction belongs to ends."""
    _, line, _, column = next(itertools.islice(code.co_positions(), offset // 2, None))
    return line or 0, column or 0


def _line(access: Access) -> str:
    number = _end_of(access.code, access.offset)[0]
    return f"line {number} (`{linecache.getline(access.code.co_filename, number).strip()}`)"


class PythonTwin:
    """Calls are numbered in row-major order, and a group by its first call.

    The run ends at the first `fault`, a race or a read of what nothing wrote; or if a group is `too_slow`.
    """

    def __init__(
        self,
        body: Body,
        shape: tuple[int, ...],
        values: Mapping[str, Any],
        order: Order = "forward",
        debuggers: Mapping[Any, Any] | None = None,
    ) -> None:
        self.body = body
        self.shape = shape
        self.total = math.prod(shape)
        self.items = math.prod(body.group)
        self.groups: set[int] = set()  # that have run
        self.fault = ""
        self.too_slow = False
        self.turn: Turn = NOBODY, NOBODY, 0
        self.waited = 0
        self.debugging = any(body.sources.skipped.values())
        self._order = order
        self._random = random.Random(order)
        self._unset = ""
        self._limit = math.inf
        self._local: dict[object, Recording] = {}
        kind = np.min_scalar_type(-self.total - 1)
        self.arrays = {
            name: Memory(self, name, values[name].copy(), "global", np.full(values[name].shape, NOBODY, kind))
            for name in body.written
        }
        held = {**values, **{name: Recording(memory) for name, memory in self.arrays.items()}}
        self._function = body.make(held, {print: _nothing, breakpoint: _nothing, **(debuggers or {})})
        self._offsets = [0]  # from a group's first call to each of its calls
        for extent, size in zip(shape, body.group, strict=True):
            self._offsets = [offset * extent + n for offset in self._offsets for n in range(size)]

    @property
    def calls(self) -> int:
        """How many it has made."""
        return len(self.groups) * self.items

    @property
    def finished(self) -> bool:
        return self.calls == self.total

    @property
    def ended(self) -> bool:
        return bool(self.fault) or self.too_slow

    def point(self, call: int) -> tuple[int, ...]:
        at = []
        for extent in reversed(self.shape):
            call, index = divmod(call, extent)
            at.append(index)
        return tuple(at[::-1])

    def group_of(self, call: int) -> int:
        if self.items == 1:
            return call
        first = 0
        for index, extent, size in zip(self.point(call), self.shape, self.body.group, strict=True):
            first = first * extent + index - index % size
        return first

    def ordered(self, numbers: Iterable[int]) -> list[int]:
        found = sorted(numbers, reverse=self._order == "backward")
        if self._order in ("shuffled", "interleaved"):
            self._random.shuffle(found)
        return found

    def run(self, calls: Iterable[int], seconds: float = math.inf) -> None:
        """Runs the groups of those calls that it has not made yet, for as long as there is time."""
        deadline, token = time.monotonic() + seconds, RUNNING.set(self)
        waiting = (group for group in map(self.group_of, calls) if group not in self.groups)
        at_once = _INTERLEAVED_CALLS if self._order == "interleaved" and self.items == 1 else 1
        try:
            with np.errstate(all="ignore"):
                while not self.ended and (batch := dict.fromkeys(itertools.islice(waiting, at_once))):
                    now = time.monotonic()
                    if self.groups and now > deadline + _OVERTIME * (len(self.groups) < 3):
                        break
                    self._limit = math.inf if self.debugging else now + _MOST_SECONDS_A_GROUP
                    self._run_together(batch)
                    self.groups.update(batch)
        except _Ended:
            pass
        finally:
            RUNNING.reset(token)
        for memory in self.arrays.values() if self.finished else ():
            memory.forget()

    def _run_together(self, groups: Iterable[int]) -> None:
        self._local, self.waited = {}, 0
        offsets = self._offsets if self._order == "forward" else self.ordered(self._offsets)
        turns = [(group + offset, group, 0) for group in groups for offset in offsets]
        if self.body.has_barriers or self._order == "interleaved":
            self._take_turns(turns)
        else:
            for self.turn in turns:
                self._keep_time()
                self._call()
        if self._unset:
            self._end(self._unset)

    def _take_turns(self, turns: Sequence[Turn]) -> None:
        """Each item runs until it waits, and no item goes on until all do."""
        items = [(greenlet(self._call), call, group) for call, group, _ in turns]
        try:
            for item, _, _ in items:
                item.gr_context = copy_context()
            while ready := deque(own for own in items if not own[0].dead):
                # After a read of what nothing wrote, one more round shows whether a write races with it.
                is_last = bool(self._unset)
                arrived: dict[int, int] = {}
                while ready:
                    item, call, group = own = ready.popleft()
                    self._keep_time()
                    self.turn = call, group, arrived.get(call, self.waited)
                    if item.switch() == "atomic":
                        arrived[call] = self.turn[2]
                        ready.append(own)
                self.waited += 1
                if is_last:
                    break
        finally:
            for item, _, _ in items:
                if item:
                    item.throw()

    def _call(self) -> None:
        at = self.point(self.turn[0])
        try:
            self._function(*at)
        except _PYTHON_ERRORS as error:
            if not self._unset:  # which would be the cause
                raise LabkitError(
                    f"Python cannot run {self.body.name} at {at}, so it cannot check it: {error}."
                ) from None

    def _end(self, fault: str) -> None:
        self.fault, self.too_slow = fault, not fault
        raise _Ended

    def _keep_time(self) -> None:
        if STOP.get()():
            raise Stopped
        if time.monotonic() > self._limit:
            self._end(self._unset)

    def _who(self, access: Access) -> str:
        return f"{'the call' if self.items == 1 else 'the work-item'} at {self.point(access.turn[0])}"

    # What recordings report

    def is_compiled(self, frame: FrameType) -> bool:
        """What `print` or a debugger reads is not read by the kernel."""
        skipped = self.body.sources.skipped.get(frame.f_code)
        at = _end_of(frame.f_code, frame.f_lasti)
        return skipped is not None and not any(start < at <= end for start, end in skipped)

    def raced(self, element: str, ours: Access, theirs: Access) -> None:
        if self.items == 1:
            fix = _FIXES["an atomic" if {ours.verb, theirs.verb} == {"reads", "updates"} else "no groups"]
        elif ours.turn[1] != theirs.turn[1]:
            fix = _FIXES["two groups"]
        elif _line(ours) == _line(theirs) and ours.verb != theirs.verb:
            fix = _FIXES["one line"]
        else:
            fix = _FIXES["one group"]
        self._end(
            f"a race: {self._who(ours)} {ours.verb} {element} on {_line(ours)}, which {self._who(theirs)} "
            f"{theirs.verb} on {_line(theirs)}. {fix}"
        )

    def read_unset(self, element: str, access: Access) -> None:
        """The run goes on, since the cause may be a missing barrier before a write that is still to come."""
        self._unset = self._unset or (
            f"{self._who(access)} {access.verb} {element} on {_line(access)}, which nothing has written. Local "
            "and private arrays start with no values, so give it one first."
        )
        self._limit = min(self._limit, time.monotonic() + _OVERTIME)
        self._keep_time()

    # What a body calls

    def array(self, scope: Literal["local", "private"], shape: Shape, dtype: Any) -> Recording:
        """As in the kernel, a loop gets the same local array each time, and each call of a helper its own."""
        frame: FrameType | None = sys._getframe(2)
        calls = []
        while frame and frame.f_code in self.body.sources.skipped:
            calls.append((frame.f_code, _end_of(frame.f_code, frame.f_lasti)))
            frame = frame.f_back
        if scope == "local" and (shared := self._local.get(tuple(calls))) is not None:
            return shared
        name = self.body.sources.arrays.get(calls[0], scope) if calls else scope
        sizes = list(shape) if isinstance(shape, Iterable) else shape
        made = self._local[tuple(calls)] = Recording(Memory(self, name, np.zeros(sizes, dtype), scope))
        return made

    def ids(self, d: int) -> tuple[int, int]:
        return divmod(self.point(self.turn[0])[d], self.body.group[d])

    def arrive(self) -> None:
        self.turn = *self.turn[:2], self.waited + 1

    def wait(self) -> None:
        getcurrent().parent.switch("barrier")

    def update(self, op: AtomicOp, array: Any, index: Any, value: Any) -> Any:
        if self._order == "interleaved":
            getcurrent().parent.switch("atomic")
        self._keep_time()  # it may be waiting for an item that has not run yet
        return array.update(op, index, value, sys._getframe(2))
