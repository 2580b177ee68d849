"""Whether an array or a value in numpy is laid out as a kernel's parameter reads it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from operator import mul
from typing import Any

import numpy as np

from labkit.backends.opencl.declarations import Parameter
from labkit.errors import LabkitError
from labkit.ir.dtypes import is_float, kind_of

DType = np.dtype[Any]


def _is_vector(dtype: DType) -> bool:
    return "s0" in (dtype.fields or ())


def _is_struct(dtype: DType) -> bool:
    return dtype.names is not None and not _is_vector(dtype)


def _numbers(dtype: DType, start: int = 0) -> Iterator[tuple[int, DType]]:
    """The offset and type of each number inside an element."""
    if dtype.names is not None and dtype.fields is not None:
        for name in dtype.names:
            yield from _numbers(dtype[name], start + dtype.fields[name][1])
    elif dtype.shape:
        for offset in range(start, start + dtype.itemsize, dtype.base.itemsize):
            yield from _numbers(dtype.base, offset)
    elif dtype.kind == "c":
        yield from _numbers(np.dtype((f"f{dtype.itemsize // 2}", 2)), start)
    else:
        yield start, dtype


def _offsets(dtype: DType) -> dict[str, int]:
    return {name: field[1] for name, field in (dtype.fields or {}).items()}


@lru_cache(maxsize=256)
def _reads(want: DType, have: DType) -> bool:
    """Whether each number that the kernel reads lies on one of its own type, or on a natural view of it."""
    if _is_struct(have) and _is_struct(want):
        ours, theirs = _offsets(have), _offsets(want)
        if have.itemsize != want.itemsize or (ours.keys() == theirs.keys() and ours != theirs):
            return False
    elif _is_struct(have) and have.itemsize % want.itemsize:
        return False
    have, want = have.base, want.base
    period = math.lcm(have.itemsize, want.itemsize)
    covering = {
        offset + byte: (offset, number)
        for start in range(0, period, have.itemsize)
        for offset, number in _numbers(have, start)
        if kind_of(number) != "V"
        for byte in range(number.itemsize)
    }
    for start in range(0, period, want.itemsize):
        for offset, number in _numbers(want, start):
            if number.kind == "V" or offset not in covering:  # a union; or padding that C has named
                continue
            found_at, found = covering[offset]
            as_integer = number.kind in "iub" and found.kind in "iub"
            as_bits = number.kind == "u" and is_float(found) and not _is_struct(want)
            in_place = (found_at, found.itemsize) == (offset, number.itemsize)
            if not (in_place and (found.kind == number.kind or as_integer or as_bits)):
                return False
    return True


def _is_padded(dtype: DType) -> bool:
    return sum(number.itemsize for _, number in _numbers(dtype)) < dtype.itemsize


def _rows_fit(want: DType, have: DType, shape: tuple[int, ...]) -> bool:
    """Rows of three floats are neither `float3`s nor structs of four, even if their bytes add up."""
    if not (_is_struct(want) or (_is_vector(want) and _is_padded(want))):
        return True
    if _is_vector(have):
        return not (have.itemsize % want.itemsize and want.itemsize % have.itemsize)
    extents = [extent for extent in shape if extent != 1]
    rows = list(accumulate(reversed(extents), mul, initial=have.itemsize))
    return len(extents) < 2 or want.itemsize in rows or not rows[1] % want.itemsize


def _described(dtype: DType) -> str:
    if dtype.names is None:
        return f"{dtype.base.name}{list(dtype.shape) or ''}"
    if _is_vector(dtype):
        lanes = [name for name in dtype.names if not name.startswith("padding")]
        return f"{len(lanes)} x {dtype[0].name} in {dtype.itemsize} bytes"
    offsets = _offsets(dtype)
    fields = ", ".join(f"{name}: {_described(dtype[name])} at {offsets[name]}" for name in dtype.names)
    return f"{{{fields}}} in {dtype.itemsize} bytes"


def check_elements(parameter: Parameter, name: str, have: DType, shape: tuple[int, ...]) -> None:
    """Refuses an array that the pointer would misread."""
    want = parameter.element
    if want is None:
        return
    nbytes = math.prod(shape) * have.itemsize
    packed_by_hand = have.itemsize == 1 and have.kind in "iu" and _is_struct(want)
    read_as_bytes = kind_of(have) == "V" and want.itemsize == 1
    needs = f"the parameter `{parameter}` needs"
    if not (packed_by_hand or read_as_bytes or _reads(want, have)):
        if want.base.names is None:
            raise LabkitError(
                f"{needs} {want.base.name} elements, but {name} is {_described(have)}. "
                f"Pass it with .astype('{want.base.name}')."
            )
        plain = _is_vector(want) and have.names is None
        fix = f"Pass it with .astype('{want[0].name}')" if plain else f"Give it the dtype np.dtype({want})"
        raise LabkitError(f"{needs} elements of {_described(want)}, but {name} is {_described(have)}. {fix}.")
    if nbytes % want.itemsize or not _rows_fit(want, have, shape):
        raise LabkitError(
            f"{needs} elements of {_described(want)}, but {name}, {_described(have)} of shape {shape}, does "
            f"not divide into those. Pad it, so that each element takes {want.itemsize} bytes."
        )


def check_value(parameter: Parameter, name: str, given: Any) -> None:
    """Refuses a value that is not the struct or vector that the parameter is."""
    want, have = parameter.element, given.dtype if isinstance(given, np.generic) else None
    assert want is not None
    if have is None or have.itemsize != want.itemsize or not _reads(want, have):
        found = f"a Python {type(given).__name__}" if have is None else _described(have)
        raise LabkitError(
            f"the parameter `{parameter}` needs {_described(want)}, but {name} is {found}. "
            f"Pass np.array((...), np.dtype({want}))."
        )
