"""Finds the arguments of a direct call that are the same memory, in whole or in part."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyopencl.array as cla

_MOST_WORK = 100_000  # whether two strided views meet is a hard problem in general


def overlap(a: Any, b: Any) -> bool:
    if isinstance(a, cla.Array) and isinstance(b, cla.Array):
        meet = max(a.offset, b.offset) < min(a.offset + a.nbytes, b.offset + b.nbytes)
        return bool(meet and a.base_data == b.base_data)
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
        return False
    try:
        return bool(np.shares_memory(a, b, max_work=_MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def coincide(a: Any, b: Any) -> bool:
    """Whether two arrays that overlap would be the same bytes on the device."""
    if isinstance(a, cla.Array):
        return bool(a.offset == b.offset and (a.nbytes == b.nbytes or not a.offset))
    if a.ctypes.data != b.ctypes.data or a.nbytes != b.nbytes:
        return False
    if a.flags.c_contiguous and b.flags.c_contiguous and a.dtype.isnative and b.dtype.isnative:
        return True
    return bool((a.shape, a.strides, a.dtype) == (b.shape, b.strides, b.dtype))
