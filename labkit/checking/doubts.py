"""Decides whether agreeing with some expected values would prove anything, and applies a user's tolerance."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from labkit.runtime.cases import Expected

_TELLING = 1 / 8  # a tolerance above this share of a value cannot tell right from wrong
_LOOKED_AT = 1 << 16


def thinned(*arrays: Any) -> list[Any]:
    """Evenly spread elements of arrays that broadcast together: enough to judge them by."""
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    size = int(np.prod(shape))
    at = slice(None) if size <= _LOOKED_AT else np.random.default_rng(0).integers(0, size, _LOOKED_AT)
    return [np.broadcast_to(array, shape).flat[at] for array in arrays]


def magnitudes(values: Any) -> Any:
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return np.abs(values.astype(np.complex128 if values.dtype.kind == "c" else np.float64))


def finite_magnitudes(values: Any) -> Any:
    """NaN and infinity count as zero."""
    return np.nan_to_num(magnitudes(values), nan=0, posinf=0)


def typical(values: Any) -> float:
    """The median magnitude of the finite values other than zero."""
    sizes = magnitudes(*thinned(values))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.median(sizes)) if sizes.size else 0.0


def looseness(values: Any, tolerance: Any) -> float:
    """The usual tolerance, as a share of the value that it is for, or of a typical value if that is larger."""
    values, tolerance = thinned(values, tolerance)
    finite = np.isfinite(values)
    scale = np.maximum(magnitudes(values[finite]), typical(values))
    # Where zero is known to be exact, as after a ReLU, nothing is learnt of the rest.
    counted = (values[finite] != 0) | (tolerance[finite] > 1e-30)
    with np.errstate(all="ignore"):
        return float(np.median((tolerance[finite] / scale)[counted])) if counted.any() else 0.0


def _has_peaks(values: Any, tolerance: Any) -> bool:
    """Whether all errors are held far below the largest value, as they are in a softmax of mostly zeros."""
    values, tolerance = thinned(values, tolerance)
    return bool(np.max(tolerance) < np.max(magnitudes(values), where=np.isfinite(values), initial=0) / 1000)


def doubt_of(name: str, expected: Expected) -> str:
    """Why a kernel that agrees with `expected` might still be wrong; or nothing."""
    values, tolerance = expected.values, expected.tolerance
    if values.dtype.names:
        judged = [field for field in values.dtype.names if not np.isposinf(tolerance[field]).all()]
        doubts = (doubt_of(f"{name}.{field}", Expected(values[field], tolerance[field])) for field in judged)
        return next(filter(None, doubts), "")
    if not values.size:
        return ""
    if not np.isfinite(*thinned(values)).any() and not np.isfinite(values).any():
        if np.isnan(values).all():
            return (
                f"every expected value of {name} is NaN, which a wrong kernel gives too. Choose other inputs."
            )
        if tolerance is not None:
            return f"no expected value of {name} is finite, so a wrong kernel gives the same. Choose smaller inputs."
    if tolerance is None or looseness(values, tolerance) < _TELLING or _has_peaks(values, tolerance):
        return ""
    return (
        f"the error allowed in {name} is about as large as its values, so a wrong result would pass too. "
        "Use a wider type, other inputs, or a smaller rtol= and atol=."
    )


def with_doubt(name: str, expected: Expected) -> Expected:
    return replace(expected, doubt=expected.doubt or doubt_of(name, expected))


def users_tolerance(values: Any, rtol: float | None, atol: float | None) -> Any:
    with np.errstate(over="ignore"):
        return (atol or 0.0) + (rtol or 0.0) * finite_magnitudes(values)
