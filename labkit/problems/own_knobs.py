"""The knobs that a function object holds, or that give the shape of its work-groups."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from labkit.errors import ScheduleError, whole
from labkit.frontend.python.capture import Fields
from labkit.frontend.python.translation import Group, Translation
from labkit.ir.symbol import fresh
from labkit.scheduling.knobs import Knob, Setting, knob

_LIBRARYS = ("group", "per_item", "route")  # the knobs of a body without work-groups
_set_to = lru_cache(maxsize=256, typed=True)(knob)


def size(given: Any) -> int:
    return whole(given.default if isinstance(given, Knob) else given, "a group's size", 1, ScheduleError)


def named(made: Translation, found: Fields, group: Sequence[Any] | None) -> dict[str, Knob]:
    """One knob has one name, wherever it is used: that of its field, or else of its place in `group`."""
    sizes = [(f"group_{d}" if group[1:] else "group", x) for d, x in enumerate(group)] if group else []
    knobs: dict[str, Knob] = {}
    for name, x in (*((name, found[path]) for path, name in made.knobs.items()), *sizes):
        if isinstance(x, Knob) and not any(x is other for other in knobs.values()):
            knobs[fresh(name, knobs if group else {*knobs, *_LIBRARYS})] = x
    return knobs


def applied(
    setting: Setting, made: Translation, found: Fields, group: Sequence[Any] | None
) -> tuple[Fields, Group]:
    """The fields that a setting moves from their defaults, and the shape that it gives the group."""
    knobs = named(made, found, group).items()
    moved = {id(x): _set_to(setting[name]) for name, x in knobs if setting.get(name, x.default) != x.default}
    fields = {path: moved[id(found[path])] for path in made.knobs if id(found[path]) in moved}
    return fields, tuple(size(moved.get(id(x), x)) for x in group or ())
