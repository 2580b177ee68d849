"""The check of a function object: Python runs a twin of it, on copies of its arrays."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from labkit.errors import LabkitError

_WHOLE_RANGE, _SAMPLE, _PYTHON_SECONDS = 4096, 256, 3.0


class Recording:
    """An array that notes which of its elements are assigned to, so that a sample checks just those."""

    def __init__(self, values: Any, written: Any = None) -> None:
        self.values, self.written = values, np.zeros(values.shape, bool) if written is None else written
        self.shape, self.size, self.ndim = values.shape, values.size, values.ndim

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, key: Any) -> Any:
        part = self.values[key]
        return Recording(part, self.written[key]) if np.ndim(part) else part

    def __setitem__(self, key: Any, value: Any) -> None:
        self.values[key], self.written[key] = value, True


def run_in_python(twin: Callable[..., Any], shape: tuple[int, ...], name: str) -> bool:
    """Runs the whole range if it is small, else its ends and a sample. Gives whether it ran all."""
    total = math.prod(shape)
    order = np.random.default_rng(0).choice(total, min(total, _WHOLE_RANGE), replace=False).tolist()
    deadline = time.monotonic() + _PYTHON_SECONDS
    for done, position in enumerate(dict.fromkeys([0, total - 1, *order] if total else [])):
        if done > 2 and (time.monotonic() > deadline or (total > _WHOLE_RANGE and done >= _SAMPLE)):
            return False
        at = tuple(int(n) for n in np.unravel_index(position, shape))
        try:
            with np.errstate(all="ignore"):
                twin(*at)
        except (ArithmeticError, IndexError, ValueError) as error:
            raise LabkitError(f"Python cannot run {name} at {at}, so it cannot check it: {error}.") from None
    return True
