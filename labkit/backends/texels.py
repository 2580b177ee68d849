"""Packs plain arrays into images of four-channel texels, and back."""

from __future__ import annotations

from typing import Any

import numpy as np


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
