"""The errors that labkit raises."""

from __future__ import annotations

import difflib
import operator
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from traceback import walk_tb
from typing import Any

MOST_ITEMS = 100_000  # in a list that the user gives
# They fail for whoever called them.
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "pyopencl", "wgpu", "clang"}


class LabkitError(Exception):
    """A refusal. The message gives the cause and a fix."""


class ScheduleError(LabkitError):
    """A schedule that is illegal, or that cannot run on the target."""


class BuildError(LabkitError):
    """The driver's compiler rejected the source. The message holds its log."""


def is_refusal(error: Exception) -> bool:
    """Whether it is labkit's own refusal, or came from the user's code. Anything else is a fault in labkit."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    packages = (module.partition(".")[0] for module in modules)
    callers = [package for package in packages if package not in _LIBRARIES]
    return isinstance(error, LabkitError | MemoryError) or callers[-1:] != ["labkit"]


@contextmanager
def ignoring_refusals() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_refusal(error):
            raise


def choices(wrong: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest match, then the list."""
    names = list(known)
    near = difflib.get_close_matches(str(wrong), names, n=1)
    guess = f"Did you mean {near[0]!r}? " if near else ""
    return f"{guess}Choose from: {', '.join(names)}." if names else "There are none."


def whole(value: Any, what: str, least: int | None = None, error: type[LabkitError] = LabkitError) -> int:
    """An int from a value that no annotation describes, such as the result of the user's function."""
    try:
        number = operator.index(value)
    except TypeError:
        raise error(f"{what} must be a whole number, not {value!r}.") from None
    if not -(2**63) <= number < 2**63:
        raise error(f"{what} must fit in 64 bits, and this number has {number.bit_length()}.")
    if least is not None and number < least:
        raise error(f"{what} must be at least {least}, not {number}.")
    return number


def listed(value: Any) -> list[Any]:
    """The items of a sequence or a numpy array; or one value, such as a string, as a list of one."""
    if isinstance(value, str) or not (isinstance(value, Sequence) or getattr(value, "ndim", 0) == 1):
        return [value]
    if len(value) > MOST_ITEMS:
        raise LabkitError(f"a list of over {MOST_ITEMS:,} items was given where a few are wanted.")
    return list(value)


def counted(n: float, noun: str) -> str:
    return f"{n:,.0f} {noun}{'s' * (round(n) != 1)}"


def byte_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"
