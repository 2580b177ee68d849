"""How a host array lies on a device: as plain bytes, or in an image of four-channel texels."""

from __future__ import annotations

from typing import Any

import numpy as np


def is_native(dtype: np.dtype[Any]) -> bool:
    """`dtype.isnative` does not look into a field that is an array."""
    return bool(dtype == dtype.newbyteorder("="))


def as_stored(data: Any, dtype: str | np.dtype[Any]) -> Any:
    """A host array as a device holds it: contiguous, in native byte order, and with structs as plain bytes."""
    data = np.asarray(data)
    if data.dtype.names is not None:
        data = (data if is_native(data.dtype) else data.astype(data.dtype.newbyteorder("="))).view(dtype)
    return np.asarray(data, dtype, order="C")


def to_texels(array: Any, axis: int) -> Any:
    """The image's contents: `axis` is padded to a multiple of 4, and its fours move innermost."""
    widths = [(0, -extent % 4 if n == axis else 0) for n, extent in enumerate(array.shape)]
    padded = np.pad(array, widths)
    blocks = padded.reshape(*padded.shape[:axis], padded.shape[axis] // 4, 4, *padded.shape[axis + 1 :])
    return np.ascontiguousarray(np.moveaxis(blocks, axis + 1, -1))


def from_texels(texels: Any, shape: tuple[int, ...], axis: int) -> Any:
    fours = -(-shape[axis] // 4)
    blocks = np.moveaxis(texels.reshape(*shape[:axis], fours, *shape[axis + 1 :], 4), -1, axis + 1)
    padded = blocks.reshape(*shape[:axis], 4 * fours, *shape[axis + 1 :])
    return np.take(padded, np.arange(shape[axis]), axis)
