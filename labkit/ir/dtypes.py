"""Element types, named as numpy names them, plus the type of loop indices."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from labkit.errors import LabkitError, choices

# An unbounded integer. It is printed as 32 bits unless the kernel needs 64.
INDEX = "index"

NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)

# The 16-bit floats. A kernel holds them as their bits, and computes with them in float32.
HALVES = ("float16", "bfloat16")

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


@dataclass(frozen=True)
class DType:
    storage: np.dtype[Any]
    kind: str  # numpy's letter, but "f" for bfloat16, which to numpy is "V"
    compute: str  # the type that a device works it out in
    eps: float  # the relative spacing of its values; 0 if they are exact


@cache
def dtype_info(dtype: str | np.dtype[Any]) -> DType:
    """All that is known of a type. Its name stands for it in the IR, and in what is stored."""
    storage = np.dtype("int64" if dtype == INDEX else dtype)
    kind = "f" if storage.type is ml_dtypes.bfloat16 else storage.kind
    compute = np.dtype(f"{kind}4" if kind in "iuf" and storage.itemsize < 4 else storage).name
    return DType(storage, kind, compute, float(float_limits(storage).eps) if kind in "fc" else 0)


def float_limits(dtype: str | np.dtype[Any]) -> np.finfo[Any]:
    """`np.finfo`, which does not know bfloat16 in every version of numpy."""
    return ml_dtypes.finfo(np.dtype(dtype).type)  # type: ignore[no-untyped-call]


def wide(values: Any) -> Any:
    """As float32 where that holds the values, else as float64."""
    return values.astype(np.promote_types(values.dtype, np.float32), copy=False)


def members(dtype: str) -> list[str]:
    """The types in a tuple, whose own is written as numpy reads it: "float32,int32". Any other has just itself."""
    return dtype.split(",")


def is_tuple(dtype: str) -> bool:
    return "," in dtype


def numpy_type(dtype: str) -> np.dtype[Any]:
    return dtype_info(dtype).storage


def itemsize(dtype: str) -> int:
    return dtype_info(dtype).storage.itemsize


def kind_of(dtype: str | np.dtype[Any]) -> str:
    return dtype_info(dtype).kind


def is_float(dtype: str | np.dtype[Any]) -> bool:
    return dtype_info(dtype).kind == "f"


def is_half(dtype: str | np.dtype[Any]) -> bool:
    return is_float(dtype) and dtype_info(dtype).storage.itemsize == 2


def is_complex(dtype: str) -> bool:
    return dtype_info(dtype).storage.kind == "c"


def is_integer(dtype: str) -> bool:
    return dtype_info(dtype).storage.kind in "iu"


def is_signed(dtype: str) -> bool:
    return dtype_info(dtype).storage.kind == "i"
