"""Element types, named as numpy names them, plus the type of loop indices."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from labkit.errors import LabkitError, choices

# An unbounded integer. It is printed as 32 bits unless the kernel needs 64.
INDEX = "index"

NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)

# The type that carries an element of each size through a kernel that only moves it.
CARRIERS = {1: "uint8", 2: "uint16", 4: "uint32", 8: "uint64", 16: "complex128"}


def named(dtype: Any) -> str:
    """The name of a user's dtype."""
    try:
        name = str(np.dtype(dtype).name) if dtype is not None else "None"
    except (TypeError, ValueError):
        name = str(dtype)
    if name not in NAMES:
        raise LabkitError(f"dtype {name} is not supported. {choices(name, NAMES)}")
    return name


@cache
def numpy_type(dtype: str) -> np.dtype[Any]:
    return np.dtype("int64" if dtype == INDEX else dtype)


def itemsize(dtype: str) -> int:
    return numpy_type(dtype).itemsize


def is_float(dtype: str) -> bool:
    return dtype.startswith("float")


def is_signed(dtype: str) -> bool:
    return dtype.startswith("int")


def is_integer(dtype: str) -> bool:
    return numpy_type(dtype).kind in "iu"
