"""Knobs: the default arguments of a recipe, which the panel and the tuner vary."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any

import numpy as np

from labkit.arguments import Rule, Takes, at_least, checked, one_of, rule_for, shown
from labkit.errors import LabkitError, choices
from labkit.frontend.python.capture import Tunable

Setting = dict[str, Any]
_FIRST: Any = object()


def _plain(value: Any) -> Any:
    value = value.default if isinstance(value, Knob) else value
    return value.item() if isinstance(value, np.generic) else value


def _is_value(value: Any) -> bool:
    value = _plain(value)
    if isinstance(value, int):
        return value.bit_length() <= 64
    return isinstance(value, float | str) and value == value


KnobValue = Annotated[Any, Takes("a number, a string or a boolean", _is_value, _plain)]
Knobs = Annotated[Mapping[str, KnobValue] | None, Takes("a dict of values by name, as in {'tile': 8}")]
ANY_VALUE = rule_for(KnobValue)
_NO_TEXT = Takes("a number, as its values are", lambda x: not isinstance(x, str))
_NUMBER = rule_for(Annotated[KnobValue, _NO_TEXT])
_COUNT = rule_for(Annotated[int, at_least(0, 2**31 - 1)])
_POSITIVE = rule_for(Annotated[int, at_least(1, 2**31 - 1)])
_TEXT = rule_for(Annotated[str, Takes("a string, as its values are")])


class Knob(Tunable):
    values: tuple[Any, ...]
    help: str
    rule: Rule  # for a chosen value, which need not be among `values`


# A knob is also its default value, so a recipe can be called with only some of its arguments.
class _IntKnob(Knob, int): ...


class _FloatKnob(Knob, float): ...


class _StrKnob(Knob, str): ...


@checked
def knob(*values: KnobValue | Iterable[KnobValue], default: KnobValue = _FIRST, help: str = "") -> Any:
    """A choice among `values`. It starts at `default`, or else at the first. The panel shows `help` beside it."""
    given = values[0] if len(values) == 1 and isinstance(values[0], tuple) else values
    options = tuple(dict.fromkeys(ANY_VALUE.check(value, "knob", "each of values") for value in given))
    if not options:
        raise LabkitError("a knob needs at least one value, as in lk.knob(4, 8, 16).")
    start = options[0] if default is _FIRST else default
    if start not in options:
        raise LabkitError(f"the default {start!r} is not among the knob's values {shown(options)}. Add it.")
    kind = _IntKnob if isinstance(start, int) else _FloatKnob if isinstance(start, float) else _StrKnob
    made: Knob = kind(start)
    made.values, made.default, made.help = options, start, help
    texts = sum(isinstance(value, str) for value in options)
    made.rule = _TEXT if texts == len(options) else ANY_VALUE if texts else _NUMBER
    return made


def with_rule(old: Knob, rule: Rule) -> Knob:
    made: Knob = type(old)(old.default)  # type: ignore[call-arg]
    vars(made).update(vars(old), rule=rule)
    return made


def strict(old: Knob, may_be_zero: bool = False) -> Knob:
    """For labkit's own knobs, which are counts, or names from a closed list."""
    if isinstance(old.default, str):
        return with_rule(old, one_of(old.values))
    return with_rule(old, _COUNT if may_be_zero or 0 in old.values else _POSITIVE)


def knobs_of(recipe: Callable[..., Any]) -> dict[str, Knob]:
    parameters = inspect.signature(recipe).parameters.values()
    for parameter in parameters:
        if parameter.kind is parameter.POSITIONAL_ONLY and isinstance(parameter.default, Knob):
            raise LabkitError(f"knobs are passed by name, so remove the / that follows {parameter.name}.")
        gathers = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not gathers:
            raise LabkitError(
                f"the recipe's parameter {parameter.name} has no default. Write {parameter.name}=lk.knob(...)."
            )
    return {p.name: p.default for p in parameters if isinstance(p.default, Knob)}


class Offer(dict[str, Knob]):
    """Knobs by name. A name that `is_retired` was once a knob, so it is accepted, and does nothing."""

    def __init__(self, knobs: Mapping[str, Knob], is_retired: Callable[[str], bool]) -> None:
        super().__init__(knobs)
        self.is_retired = is_retired


def settle(knobs: Mapping[str, Knob], chosen: Mapping[str, Any] | None = None) -> Setting:
    """A value for every knob: the chosen one, else its default."""
    setting = {name: knob.default for name, knob in knobs.items()}
    for name, value in (chosen or {}).items():
        if name not in knobs and isinstance(knobs, Offer) and knobs.is_retired(name):
            warnings.warn(
                f"{name!r} is no longer a knob, so it does nothing. {choices(name, knobs)}", stacklevel=5
            )
            continue
        if name not in knobs:
            raise LabkitError(f"there is no knob {name!r}. {choices(name, knobs)}")
        setting[name] = ANY_VALUE.check(value, "knobs", name)
        knobs[name].rule.check(setting[name], "knobs", name)
    return setting


def describe(setting: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in setting.items())
