"""Keeps device memory from one direct call to the next, since new memory is slow to get and to touch first."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

from labkit.backends.driver import Driver, stored_bytes
from labkit.ir.program import Array, Binding

MOST_IDLE_BYTES = 1 << 30  # kept for all programs but the one that is running


@dataclass(slots=True)
class _Allocation:
    memory: Any
    nbytes: int
    binding: Binding  # the last that it was found to fit


class ReusedBuffers:
    """The memory of one program's arrays. A buffer only grows, so that sizes may come and go."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._allocations: dict[str, _Allocation] = {}
        self._owner: weakref.ref[object] | None = None
        _EVERY.add(self)

    @property
    def nbytes(self) -> int:
        return sum(allocation.nbytes for allocation in list(self._allocations.values()))

    def free_with(self, owner: object) -> None:
        """Kernels may share a program, and the last one to call it is the owner."""
        if self._owner is None or self._owner() is not owner:
            allocations = self._allocations
            self._owner = weakref.ref(owner, lambda _: allocations.clear())

    def get(self, array: Array, binding: Binding) -> Any:
        """Memory for the array, which holds whatever an earlier call left."""
        kept = self._allocations.get(array.name)
        if kept is None or not (kept.binding is binding or _fits(kept, array, binding)):
            self._allocations.pop(array.name, None)
            self._make_room()
            kept = _Allocation(self._driver.allocate(array, binding), stored_bytes(array, binding), binding)
            self._allocations[array.name] = kept
        kept.binding = binding
        return kept.memory

    def _make_room(self) -> None:
        room = min(MOST_IDLE_BYTES, self._driver.device._target.max_buffer_bytes)
        for other in sorted(set(_EVERY) - {self}, key=lambda other: other.nbytes):
            room -= other.nbytes
            if room < 0:
                other._allocations.clear()


def _fits(kept: _Allocation, array: Array, binding: Binding) -> bool:
    if array.image:
        return kept.binding.images[array.name] == binding.images[array.name]
    return kept.nbytes >= stored_bytes(array, binding)


_EVERY: weakref.WeakSet[ReusedBuffers] = weakref.WeakSet()
