"""Fits what `expect` gives to the array that it is for, without changing a value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from labkit.errors import LabkitError
from labkit.ir.dtypes import kind_of


def _members(dtype: np.dtype[Any]) -> list[str]:
    """The fields of a struct or a vector type. pyopencl names the fourth of a float3 `padding0`."""
    return [name for name in dtype.names or () if not name.startswith("padding")]


def fitted(name: str, wanted: Any, array: Any) -> Any:
    """`wanted` in the shape of `array`, or a refusal. No value is changed: floats keep their own precision."""
    if array.dtype.names:
        return _fitted_fields(name, wanted, array)
    shapes = [[n for n in side.shape if n != 1] for side in (wanted, array)]
    if wanted.size != array.size or (shapes[0] != shapes[1] and min(map(len, shapes)) > 1):
        raise LabkitError(
            f"expect gives {name} the shape {wanted.shape}, but the argument has {array.shape}."
        )
    if kind_of(wanted.dtype) not in ("biufc" if array.dtype.kind == "c" else "biuf"):
        raise LabkitError(
            f"expect gives {name} elements of type {wanted.dtype}, but the argument is {array.dtype}."
        )
    wanted, kind = wanted.reshape(array.shape), array.dtype.newbyteorder("=")
    with np.errstate(all="ignore"):
        held = wanted.astype(kind)
    lost = np.isfinite(wanted) & ~np.isfinite(held) if kind_of(kind) in "fc" else held != wanted
    if lost.any():
        at = np.argwhere(lost)[0].tolist()
        raise LabkitError(
            f"expect gives {name}{at} the value {wanted[tuple(at)]}, which {kind} cannot hold. Use a wider type "
            f"for {name}; or, if the kernel is meant to wrap or round, do so in expect with .astype."
        )
    return wanted.astype(np.promote_types(wanted.dtype, kind)) if kind_of(kind) in "fc" else held


def _fitted_fields(name: str, wanted: Any, array: Any) -> Any:
    members = _members(array.dtype)
    numbers_fit = not wanted.dtype.names and wanted.size == array.size * len(members)
    if wanted.dtype.names and set(_members(wanted.dtype)) == set(members):
        parts = [wanted[member] for member in members]
    elif numbers_fit and wanted.shape[-1] in (len(members), wanted.size):
        parts = list(np.moveaxis(wanted.reshape(*wanted.shape[:-1] or [-1], len(members)), -1, 0))
    else:
        raise LabkitError(
            f"{name} has the fields {', '.join(members)}. In expect, give it an array with the same fields, or "
            f"numbers of shape {(*array.shape, len(members))}."
        )
    whole = np.zeros(array.shape, array.dtype.newbyteorder("="))
    for member, part in zip(members, parts, strict=True):
        whole[member] = fitted(f"{name}.{member}", part, array[member])
    return whole


def by_field(values: Any, tolerance: Callable[[Any], Any]) -> Any:
    """The tolerance of each field of an array of structs, in an array with the same fields."""
    if not values.dtype.names:
        return np.broadcast_to(tolerance(values), values.shape)
    members = _members(values.dtype)
    parts, kinds = {}, []
    for name in values.dtype.names:
        part = parts[name] = by_field(values[name], tolerance if name in members else lambda _: np.inf)
        kinds.append((name, part.dtype if part.dtype.names else "f8", part.shape[values.ndim :]))
    whole = np.zeros(values.shape, kinds)
    for name, part in parts.items():
        whole[name] = part
    return whole
