"""Knobs: the default arguments of a recipe, which the panel and the tuner vary."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from labkit.errors import LabkitError, choices

Setting = dict[str, Any]
_FIRST: Any = object()


class Knob:
    values: tuple[Any, ...]
    default: Any


# A knob is also its default value, so a recipe can be called with only some of its arguments.
class _IntKnob(Knob, int): ...


class _FloatKnob(Knob, float): ...


class _StrKnob(Knob, str): ...


def _plain(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, int | float | str) or value != value:
        raise LabkitError(f"a knob's values are numbers, strings or booleans, not {value!r}.")
    return value


def knob(*values: Any, default: Any = _FIRST) -> Any:
    """A choice among `values`. It starts at `default`, or else at the first."""
    if len(values) == 1 and isinstance(values[0], Iterable) and not isinstance(values[0], str):
        values = tuple(values[0])
    options = tuple(dict.fromkeys(map(_plain, values)))
    if not options:
        raise LabkitError("a knob needs at least one value, as in lk.knob(4, 8, 16).")
    start = options[0] if default is _FIRST else _plain(default)
    if start not in options:
        raise LabkitError(f"the default {start!r} is not among the knob's values {options}. Add it.")
    kind = _IntKnob if isinstance(start, int) else _FloatKnob if isinstance(start, float) else _StrKnob
    made: Knob = kind(start)
    made.values, made.default = options, start
    return made


def knobs_of(recipe: Callable[..., Any]) -> dict[str, Knob]:
    parameters = inspect.signature(recipe).parameters.values()
    for parameter in parameters:
        if parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            raise LabkitError(
                f"the recipe's parameter {parameter.name} has no default. Write "
                f"{parameter.name}=lk.knob(...)."
            )
    return {p.name: p.default for p in parameters if isinstance(p.default, Knob)}


def settle(knobs: Mapping[str, Knob], chosen: Mapping[str, Any] | None = None) -> Setting:
    """A value for every knob: the chosen one, else its default."""
    for name in (chosen or {}).keys() - knobs.keys():
        raise LabkitError(f"there is no knob {name!r}. {choices(name, knobs)}")
    return {name: _plain((chosen or {}).get(name, knob.default)) for name, knob in knobs.items()}


def describe(setting: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in setting.items())
