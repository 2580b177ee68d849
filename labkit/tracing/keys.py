"""Groups the rows of a table of records, by several columns at once."""

from __future__ import annotations

from typing import Any

import numpy as np


def runs(*columns: Any, then: Any = None) -> tuple[Any, Any]:
    """An order that puts equal rows together, by `then` among themselves; and which in that order start a run."""
    order = np.lexsort((*([] if then is None else [then]), *reversed(columns)))
    starts = np.zeros(len(order), bool)
    starts[:1] = True
    for column in columns:
        ordered = column[order]
        starts[1:] |= ordered[1:] != ordered[:-1]
    return order, starts


def numbered(*columns: Any) -> tuple[Any, Any]:
    """For each row, a number that equal rows share; and for each number, its first row."""
    order, starts = runs(*columns)
    numbers = np.empty(len(order), np.int64)
    numbers[order] = np.cumsum(starts) - 1
    return numbers, order[starts]


def parts(*columns: Any) -> list[Any]:
    """The rows of each run, in their own order."""
    order, starts = runs(*columns)
    return np.split(order, np.flatnonzero(starts))[1:]
