"""Who touched what in a traced launch: element by element, and in all."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from labkit.analysis.traced_accesses import elements, own_records
from labkit.tracing import keys
from labkit.tracing.trace import AFTER_A_CUT, LaunchTrace, Probe

# `element` is a flat index, which may lie outside the array.
TOUCH = np.dtype([(name, "i8") for name in ("item", "array", "element", "probe")])


def touches(launch: LaunchTrace) -> Any:
    """A `TOUCH` for each element of each recorded access."""
    made = own_records(launch)
    made = made[launch.records["flags"][made] & AFTER_A_CUT == 0]
    found = [np.empty(0, TOUCH)]
    for part in keys.parts(launch.records["array"][made]):
        at, whose = elements(launch, made[part])
        own = made[part][whose]
        columns = [launch.item[own], launch.records["array"][own], at, launch.probe[own]]
        found.append(np.rec.fromarrays(columns, dtype=TOUCH))
    return np.concatenate(found)


def _elements_moved(launch: LaunchTrace, probe: Probe) -> int:
    """In the array's own elements, so a cast to a wider type saves nothing."""
    arrays = (launch.arrays[number] for number in probe.arrays if number in launch.arrays)
    sizes = [array.element_bytes for array in arrays if not array.name.startswith("#")]
    width = len(probe.lanes) * probe.element_bytes or probe.width
    return max(-(-width // min(sizes)), 1) if sizes else 0


def moved(launch: LaunchTrace, kind: str, spaces: Collection[str]) -> Any:
    """The elements that each work-item reads or writes, at each probe. An atomic does both."""
    each = [
        _elements_moved(launch, probe) if probe.kind in (kind, "update") and probe.space in spaces else 0
        for probe in launch.probes
    ]
    return launch.counts * np.array(each, np.int64)
