"""Arrays that note which work-item touches each element, and so find races and reads of what nothing wrote."""

from __future__ import annotations

import sys
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from labkit.ir.expr import Scope
from labkit.ir.stmt import AtomicOp

NOBODY = -1
Verb = Literal["reads", "writes", "updates"]
Turn = tuple[int, int, int]  # a call, its group, and how many barriers it has arrived at
Stretch = tuple[int, int, int]  # a group, and how many barriers a call of it has arrived at, and is past
Index = tuple[Any, ...]
_CONFLICTS: dict[Verb, tuple[Verb, ...]] = {
    "reads": ("writes", "updates"),
    "writes": ("reads", "writes", "updates"),
    "updates": ("reads", "writes"),
}


class Access(NamedTuple):
    turn: Turn
    code: CodeType
    offset: int  # of the instruction
    verb: Verb


class Watcher(Protocol):
    turn: Turn
    waited: int  # barriers that the call in hand is past
    debugging: bool

    def is_compiled(self, frame: FrameType) -> bool: ...
    def raced(self, element: str, ours: Access, theirs: Access) -> None: ...
    def read_unset(self, element: str, access: Access) -> None: ...


class Memory:
    """`writers` has the last call that wrote each element of a global array."""

    def __init__(self, watcher: Watcher, name: str, values: Any, scope: Scope, writers: Any = None) -> None:
        self.watcher = watcher
        self._name = name
        self._scope = scope
        self.values = values
        self.writers = writers
        # For each element: the last access, and then one by another call, which is the likeliest to race.
        self._seen: dict[Verb, dict[Index, tuple[Any, ...]]] = {verb: {} for verb in _CONFLICTS}
        # Where noting more would tell nothing: True for a private element that is set; and for any other, the
        # stretch in which two calls have read it.
        self.settled: dict[Index, Stretch | bool] = {}

    def forget(self) -> None:
        self.settled.clear()
        for seen in self._seen.values():
            seen.clear()

    def _element(self, at: Index) -> str:
        return f"{self._name}{[int(n) for n in at]}"

    def touch(self, at: Index, verb: Verb, frame: FrameType, changes: bool = True) -> None:
        """An access is safe from one of its own call, or of its own group before a barrier."""
        watcher, seen = self.watcher, self._seen
        if watcher.debugging and not watcher.is_compiled(frame):
            return
        if at and min(at) < 0:
            at = tuple(int(n) % extent for n, extent in zip(at, self.values.shape, strict=True))
        call, group, arrivals = watcher.turn
        ours = watcher.turn, frame.f_code, frame.f_lasti
        unset = self._scope != "global" and at not in seen["writes"]
        # Storing what is there already, as when many calls set one flag, gives the same in any order.
        for other in _CONFLICTS[verb] if changes or unset else ():
            for theirs in seen[other].get(at, ()):
                their_call, their_group, arrived = theirs[0]
                if their_call != call and (their_group != group or arrived >= watcher.waited):
                    watcher.raced(self._element(at), Access(*ours, verb), Access._make((*theirs, other)))
        if unset and verb != "writes":
            watcher.read_unset(self._element(at), Access(*ours, verb))
        before = seen[verb].get(at)
        if not before:
            seen[verb][at] = (ours,)
        elif before[0][0][0] == call:
            seen[verb][at] = (ours, *before[1:])
        else:
            kept = before[-1][0]
            seen[verb][at] = ours, before[-1 if kept[1] != group or kept[2] > before[0][0][2] else 0]
            if verb == "reads" and before[0][0][1:] == (group, arrivals) and self._is_ordered(at):
                self.settled[at] = group, arrivals, watcher.waited
        if verb == "reads":
            return
        if self._scope == "private":
            self.settled[at] = True
        else:
            self.settled.pop(at, None)
        if self.writers is not None:
            self.writers[at] = call

    def _is_ordered(self, at: Index) -> bool:
        """Whether a barrier has come since every change to an element."""
        changes = (own for verb in _CONFLICTS["reads"] for own in self._seen[verb].get(at, ()))
        return all(turn[2] < self.watcher.waited for turn, _, _ in changes)


class Recording:
    """What the body holds in place of an array, or of a row of one."""

    def __init__(self, memory: Memory, at: Index = ()) -> None:
        self._memory = memory
        self._at = at

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__array__(), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self._memory.values[*self._at, ...], dtype)

    def __len__(self) -> int:
        return len(self.__array__())

    def __repr__(self) -> str:
        return str(self.__array__())

    def __getitem__(self, key: Any) -> Any:
        at = self._at + key if type(key) is tuple else (*self._at, key)
        memory = self._memory
        part = memory.values[at]
        if type(part) is np.ndarray:
            return Recording(self._memory, at)
        settled, watcher = memory.settled.get(at), memory.watcher
        if settled is not True and settled != (watcher.turn[1], watcher.turn[2], watcher.waited):
            memory.touch(at, "reads", sys._getframe(1))
        return part

    def __setitem__(self, key: Any, value: Any) -> None:
        at = self._at + key if type(key) is tuple else (*self._at, key)
        values = self._memory.values
        before = values[at]
        values[at] = value
        if self._memory.settled.get(at) is not True:
            self._memory.touch(at, "writes", sys._getframe(1), before.tobytes() != values[at].tobytes())

    def update(self, op: AtomicOp, key: Any, value: Any, frame: FrameType) -> Any:
        at = self._at + key if type(key) is tuple else (*self._at, key)
        values = self._memory.values
        before = values[at]
        values[at] = value  # converts it as a store would
        values[at] = before + values[at] if op == "add" else getattr(np, op)(before, values[at])
        self._memory.touch(at, "updates", frame)
        return before
