"""Calls the user's own functions by their parameters' names, and lets `verify=` judge a kernel."""

from __future__ import annotations

import copy
import hashlib
import inspect
import types
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from labkit.errors import LabkitError, choices
from labkit.runtime.cases import digest
from labkit.runtime.measurement import Measurement, failure

_LIBRARIES = ("numpy", "scipy", "math", "cmath", "builtins")  # whose functions stay as they are
_READING = {"open", "load", "loadtxt", "genfromtxt", "fromfile", "memmap", "loadmat", "read"}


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


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def function_digest(x: Any, seen: tuple[Any, ...] = ()) -> str:
    """Changes whenever a function might give another answer: with its code, or anything that it reads."""
    parts: list[Any]
    if any(x is earlier for earlier in seen):
        return ""
    if isinstance(x, types.FunctionType) and not _is_library(x.__module__):
        codes = [x.__code__]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        if any(_READING & set(code.co_names) for code in codes):
            return uuid.uuid4().hex
        parts = [(c.co_code, c.co_names, c.co_varnames, c.co_consts) for c in codes]
        parts += [x.__globals__.get(name) for code in codes for name in code.co_names]
        parts += [x.__defaults__, x.__kwdefaults__, inspect.getclosurevars(x).nonlocals]
    elif isinstance(x, tuple | list | dict):
        parts = list(x.items() if isinstance(x, dict) else x)
    elif isinstance(x, np.ndarray | np.generic):
        return digest({"": x})
    elif isinstance(x, types.FunctionType | types.BuiltinFunctionType | np.ufunc):
        return x.__name__
    elif isinstance(x, types.ModuleType) and _is_library(x.__name__):
        return x.__name__
    elif isinstance(x, types.CodeType):
        return x.co_name
    else:  # nothing is known of other objects or of files, so a verdict that depends on one is never used again
        return repr(x) if isinstance(x, int | float | complex | str | bytes | None) else uuid.uuid4().hex
    return hashlib.sha256(repr([function_digest(part, (*seen, x)) for part in parts]).encode()).hexdigest()


@dataclass(frozen=True)
class VerifyReview:
    """`start` is what the arrays that the kernel may write hold before it runs."""

    verify: Callable[..., Any]
    arguments: Mapping[str, Any]
    start: Mapping[str, Any]
    knobs: Mapping[str, Any]

    def _objection(self, written: Mapping[str, Any]) -> str | None:
        arguments = {name: copy.copy(value) for name, value in self.arguments.items()}
        results = {
            name: np.array(written[name]).view(value.dtype.newbyteorder("=")) if name in written else value
            for name, value in arguments.items()
        }
        whole = {"results": results, "arguments": arguments, "args": arguments, "knobs": dict(self.knobs)}
        known = {**whole, **self.knobs, **results}
        names = inspect.signature(self.verify).parameters
        try:
            if len(names) == 3 and not names.keys() & {*self.knobs, *results} and names.keys() - whole.keys():
                answer = self.verify(results, arguments, whole["knobs"])
            else:
                answer = call_by_name(self.verify, known, "verify")
        except AssertionError as error:
            return f"verify failed an assertion. {error}".strip()
        if answer is not None and np.asarray(answer).dtype != bool:
            raise LabkitError(
                f"verify must give True or False, or assert, but it gave {type(answer).__name__}."
            )
        return None if answer is None or np.all(answer) else "verify says that the results are wrong."

    def _can_fail(self) -> bool:
        try:
            with np.errstate(all="ignore"):
                return self._objection(self.start) is not None
        except Exception:  # it is the user's code, and was not written for such contents
            return True

    def __call__(self, verdict: Measurement, written: dict[str, Any]) -> Measurement:
        try:
            objection = self._objection(written)
        except Exception as error:
            failed = failure(error, {})
            if isinstance(error, LabkitError):
                return failed
            return replace(failed, error=f"verify raised {failed.error}")
        if objection:
            return Measurement("wrong", error=objection, feedback=verdict.feedback)
        verdict = replace(verdict, compared=f"{verdict.compared} verify accepted the results.".strip())
        if verdict.status != "unchecked":
            return verdict
        if self._can_fail():
            return replace(verdict, status="ok")
        if self.start:
            fix = f"Have it look at {', '.join(self.start)}."
        else:
            fix = "Name the arrays that the kernel must write in outputs=, and have verify look at them."
        doubt = "verify also accepts the arrays as they are before the kernel runs, so an empty kernel would pass."
        return replace(verdict, status="inconclusive", error=f"{doubt} {fix}")
