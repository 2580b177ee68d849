"""The check of a hand-written kernel, from its `expect`, `outputs` and `verify`."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from labkit.errors import LabkitError, choices
from labkit.frontend.capture import is_array
from labkit.runtime.checking import Case, Expected, digest, near


def call_by_name(function: Callable[..., Any], values: Mapping[str, Any], what: str) -> Any:
    """Calls a function with those of `values` that it names."""
    wanted = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values()):
        return function(**values)
    for name, parameter in wanted.items():
        if name not in values and parameter.default is parameter.empty:
            raise LabkitError(
                f"the function for {what} takes {name!r}, which is unknown. {choices(name, values)}"
            )
    return function(**{name: values[name] for name in wanted if name in values})


def _expected(
    values: dict[str, Any], expect: Any, rtol: float | None, atol: float | None
) -> dict[str, Expected]:
    if callable(expect):
        expect = call_by_name(expect, {name: copy.copy(value) for name, value in values.items()}, "expect")
    if not isinstance(expect, Mapping | None):
        raise LabkitError("expect must give a dict from an argument's name to the array that it should hold.")
    arrays, found = [name for name, value in values.items() if is_array(value)], {}
    for name, given in (expect or {}).items():
        if name not in arrays:
            raise LabkitError(
                f"expect names {name!r}, which is not an array argument. {choices(name, arrays)}"
            )
        wanted = np.asarray(given.get() if hasattr(given, "base_data") else given)
        if wanted.size != values[name].size:
            raise LabkitError(
                f"expect gives {name} the shape {wanted.shape}, but the argument has {values[name].shape}."
            )
        found[name] = near(wanted.astype(values[name].dtype).reshape(values[name].shape)).loosened(rtol, atol)
    return found


def case_for(
    values: dict[str, Any],
    setting: Mapping[str, Any],
    expect: Any,
    outputs: Sequence[str],
    verify: Callable[..., Any] | None,
    rtol: float | None,
    atol: float | None,
) -> Case:
    """`values` are the arguments at this setting, as copies on the host."""
    expected = _expected(values, expect, rtol, atol)
    salt = f"{rtol} {atol}" + digest({name: result.values for name, result in expected.items()})
    nbytes = sum(value.nbytes for value in values.values() if is_array(value))
    return Case(values, lambda: expected, salt, nbytes=nbytes)
