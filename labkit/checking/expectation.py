"""The check of a hand-written kernel, from its `expect`, `outputs` and `verify`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from labkit.checking import untraced
from labkit.checking.doubts import against_prefilled, users_tolerance, with_doubt
from labkit.checking.verifying import Verifier, call_by_name, fingerprint
from labkit.errors import LabkitError, choices
from labkit.runtime.checking import Case, Check, Expected, InputSet, digest
from labkit.runtime.comparison import poison, same_bits


def _members(dtype: np.dtype[Any]) -> list[str]:
    """The fields of a struct or a vector type. pyopencl names the fourth of a float3 `padding0`."""
    return [name for name in dtype.names or () if not name.startswith("padding")]


def _fitted(name: str, wanted: Any, array: Any) -> Any:
    """`wanted` in the shape of `array`, or a refusal. No value is changed: floats keep their own precision."""
    if array.dtype.names:
        return _fitted_fields(name, wanted, array)
    shapes = [[n for n in side.shape if n != 1] for side in (wanted, array)]
    if wanted.size != array.size or (shapes[0] != shapes[1] and min(map(len, shapes)) > 1):
        raise LabkitError(
            f"expect gives {name} the shape {wanted.shape}, but the argument has {array.shape}."
        )
    if wanted.dtype.kind not in ("biufc" if array.dtype.kind == "c" else "biuf"):
        raise LabkitError(
            f"expect gives {name} elements of type {wanted.dtype}, but the argument is {array.dtype}."
        )
    wanted, kind = wanted.reshape(array.shape), array.dtype.newbyteorder("=")
    with np.errstate(all="ignore"):
        held = wanted.astype(kind)
    lost = np.isfinite(wanted) & ~np.isfinite(held) if kind.kind in "fc" else held != wanted
    if lost.any():
        at = np.argwhere(lost)[0].tolist()
        raise LabkitError(
            f"expect gives {name}{at} the value {wanted[tuple(at)]}, which {kind} cannot hold. Use a wider type "
            f"for {name}; or, if the kernel is meant to wrap or round, do so in expect with .astype."
        )
    return wanted.astype(np.promote_types(wanted.dtype, kind)) if kind.kind in "fc" else held


def _fitted_fields(name: str, wanted: Any, array: Any) -> Any:
    members = _members(array.dtype)
    if wanted.dtype.names and set(_members(wanted.dtype)) == set(members):
        parts = [wanted[member] for member in members]
    elif (
        not wanted.dtype.names
        and wanted.size == array.size * len(members)
        and wanted.shape[-1] in (len(members), wanted.size)
    ):
        parts = list(np.moveaxis(wanted.reshape(*wanted.shape[:-1] or [-1], len(members)), -1, 0))
    else:
        raise LabkitError(
            f"{name} has the fields {', '.join(members)}. In expect, give it an array with the same fields, or "
            f"numbers of shape {(*array.shape, len(members))}."
        )
    fitted = np.zeros(array.shape, array.dtype.newbyteorder("="))
    for member, part in zip(members, parts, strict=True):
        fitted[member] = _fitted(f"{name}.{member}", part, array[member])
    return fitted


def _by_field(values: Any, tolerance: Callable[[Any], Any]) -> Any:
    """The tolerance of each field of an array of structs, in an array with the same fields."""
    if not values.dtype.names:
        return np.broadcast_to(tolerance(values), values.shape)
    members = _members(values.dtype)
    parts = {
        name: _by_field(values[name], tolerance if name in members else lambda _: np.inf)
        for name in values.dtype.names
    }
    kinds = [
        (name, part.dtype if part.dtype.names else "f8", part.shape[values.ndim :])
        for name, part in parts.items()
    ]
    whole = np.zeros(values.shape, kinds)
    for name, part in parts.items():
        whole[name] = part
    return whole


class _Expectation:
    def __init__(
        self, values: dict[str, Any], setting: Mapping[str, Any], expect: Any, outputs: Sequence[str]
    ) -> None:
        self.values = values
        self.setting = setting
        self.expect = expect
        self.arrays = [name for name, value in values.items() if isinstance(value, np.ndarray) and value.ndim]
        stated = self._stated(values)
        self.ignored = [name for name, given in stated.items() if given is None]
        self.wanted = self._fit(stated)
        self.inputs = {n: a for n, a in untraced.float_arrays(values).items() if n not in outputs}

    def _stated(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        stated = self.expect
        if callable(stated):
            copies = {name: copy.copy(value) for name, value in values.items()}
            stated = call_by_name(stated, {**self.setting, **copies}, "expect")
            if stated is None:
                raise LabkitError("the function for expect gave None. Return a dict, as in {'y': 2 * x}.")
        if not isinstance(stated, Mapping | None):
            raise LabkitError(
                "expect must give a dict from an argument's name to the array that it should hold."
            )
        return stated or {}

    def _fit(self, stated: Mapping[str, Any]) -> dict[str, Any]:
        found = {}
        for name, given in stated.items():
            if not isinstance(self.values.get(name), np.ndarray):
                raise LabkitError(
                    f"expect names {name!r}, which is not an array argument. {choices(name, self.arrays)}"
                )
            if callable(given):
                given = call_by_name(given, {**self.setting, **self.values}, f"expect[{name!r}]")
            if given is not None:
                wanted = np.asarray(given.get() if hasattr(given, "base_data") else given)
                found[name] = _fitted(name, wanted, self.values[name])
        return found

    def on(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The float results for other inputs; none if `expect` is not a function that can take them."""
        try:
            with np.errstate(all="ignore"):
                found = self._fit(self._stated(values)) if callable(self.expect) else {}
        except Exception:  # it is the user's code, and was written for the user's inputs
            return {}
        return {name: wanted for name, wanted in found.items() if wanted.dtype.kind in "fc"}

    def long_sums(self) -> dict[str, Any]:
        inputs = list(self.inputs.values())
        return {n: w for n, w in self.wanted.items() if w.dtype.kind in "fc" and untraced.terms_of(inputs, w)}

    def expected(self) -> dict[str, Expected]:
        sums = self.long_sums()
        spreads = untraced.sensitivity(self.on, self.values, sums) if sums and callable(self.expect) else {}
        inputs, found = list(self.inputs.values()), {}
        for name, wanted in self.wanted.items():
            kind = self.values[name].dtype
            if kind.names:
                tolerance = _by_field(
                    wanted, lambda part: untraced.near(part, part.dtype) if part.dtype.kind in "fc" else 0
                )
            elif step := untraced.exact_step(inputs, wanted, kind):
                tolerance = step / 2
            elif name in sums:
                tolerance = untraced.near(wanted, kind) + untraced.of_long_sum(
                    inputs, wanted, kind, spreads.get(name)
                )
            else:
                tolerance = untraced.near(wanted, kind) if kind.kind in "fc" else 0
            found[name] = with_doubt(name, Expected(wanted, tolerance))
        return found

    def on_exact_inputs(self) -> list[InputSet]:
        """A long sum hides a lost term in its rounding, but not on data of a few round values."""
        if not callable(self.expect) or not (sums := self.long_sums()):
            return []
        changes = {name: untraced.coarsened(array) for name, array in self.inputs.items()}
        found = {
            name: Expected(wanted, step / 2)
            for name, wanted in self.on({**self.values, **changes}).items()
            if name in sums
            and (step := untraced.exact_step(list(changes.values()), wanted, self.values[name].dtype))
        }
        return [InputSet("yours, rounded so that sums are exact", found, changes)] if found else []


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
    stated = _Expectation(values, setting, expect, outputs)

    def check() -> Check:
        own_tolerance = rtol is None and atol is None
        with np.errstate(all="ignore"):
            if own_tolerance:
                expected = stated.expected()
            else:
                expected = {
                    name: with_doubt(
                        name,
                        Expected(
                            wanted,
                            _by_field(
                                wanted, lambda part: users_tolerance(part, rtol, atol) * (part.dtype != bool)
                            ),
                        ),
                    )
                    for name, wanted in stated.wanted.items()
                }
            timed = InputSet("with expect", expected)
            sets = against_prefilled(timed, values, [name for name in expected if name not in outputs])
            sets += stated.on_exact_inputs() if own_tolerance else []
        # An array that starts as one value throughout is scratch space or a result. One with data is an input.
        others = tuple(
            name
            for name in stated.arrays
            if name not in (*expected, *stated.ignored, *outputs)
            and not same_bits(values[name], values[name].reshape(-1)[:1]).all()
        )
        start = {name: poison(values[name].shape, values[name].dtype, 0) for name in outputs}
        return Check(
            tuple(sets),
            tuple(outputs),
            inputs=others if outputs else (),
            unjudged=others if expected and not verify else (),
            review=Verifier(verify, values, start, setting) if verify else None,
        )

    salt = f"{rtol} {atol}{digest(stated.wanted)}"
    if outputs or verify or stated.ignored:
        salt += f"{sorted(outputs)} {stated.ignored} {fingerprint(verify)}"
    case = Case(values, check, salt, nbytes=sum(values[name].nbytes for name in stated.arrays))
    if (
        callable(expect) and stated.long_sums()
    ):  # it is called on other inputs too, which the key need not tell
        case.variant = f"{case.key} {fingerprint(expect)}"
    return case
