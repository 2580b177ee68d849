"""What a body calls to work with the rest of its work-group.

A kernel compiles these calls. They run only in the check, which sets `RUNNING`.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Literal, Protocol

from labkit.errors import LabkitError
from labkit.ir.stmt import AtomicOp

Shape = int | Sequence[int]


class Running(Protocol):
    """The work-item that Python is running."""

    def array(self, scope: Literal["local", "private"], shape: Shape, dtype: Any) -> Any: ...
    def ids(self, d: int) -> tuple[int, int]: ...  # of its group, and of itself in that
    def arrive(self) -> None: ...
    def wait(self) -> None: ...
    def update(self, op: AtomicOp, array: Any, index: Any, value: Any) -> Any: ...


RUNNING: ContextVar[Running | None] = ContextVar("work-item", default=None)


def _running(name: str) -> Running:
    if (item := RUNNING.get()) is None:
        raise LabkitError(
            f"lk.{name} works only in a body that lk.parallel_for runs. To run that body in Python, call "
            "measure() on the kernel that parallel_for gives."
        )
    return item


def local(shape: Shape, dtype: Any) -> Any:
    """An array that the work-items of a group share. It starts with no values."""
    return _running("local").array("local", shape, dtype)


def private(shape: Shape, dtype: Any) -> Any:
    """An array of this work-item's own. It starts with no values."""
    return _running("private").array("private", shape, dtype)


def local_id(d: int = 0) -> int:
    """This work-item's place in its group, along dimension `d` of the range."""
    return _running("local_id").ids(d)[1]


def group_id(d: int = 0) -> int:
    """The place of this work-item's group among the groups, along dimension `d` of the range."""
    return _running("group_id").ids(d)[0]


def barrier() -> None:
    """Waits for the whole group. What any work-item did before it, every one sees after it."""
    item = _running("barrier")
    item.arrive()
    item.wait()


def arrive() -> None:
    """The first half of a barrier: this work-item has done what the others wait for, and goes on."""
    _running("arrive").arrive()


def wait() -> None:
    """The second half of a barrier: waits until the whole group has arrived."""
    _running("wait").wait()


def atomic_add(array: Any, index: Shape, value: Any) -> Any:
    """Adds `value` to `array[index]` in one step, and gives what was there before."""
    return _running("atomic_add").update("add", array, index, value)


def atomic_min(array: Any, index: Shape, value: Any) -> Any:
    """Keeps the smaller of `value` and `array[index]` in one step, and gives what was there before."""
    return _running("atomic_min").update("minimum", array, index, value)


def atomic_max(array: Any, index: Shape, value: Any) -> Any:
    """Keeps the larger of `value` and `array[index]` in one step, and gives what was there before."""
    return _running("atomic_max").update("maximum", array, index, value)
