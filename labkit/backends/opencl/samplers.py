"""A sampler as a plain value, which can be hashed, stored and sent to a worker."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyopencl as cl

from labkit.errors import LabkitError, choices

SAMPLER = np.dtype([("normalized_coords", "u4"), ("addressing_mode", "u4"), ("filter_mode", "u4")])
SAMPLER_TYPE = "sampler_t"
EXAMPLE = "'CLK_ADDRESS_CLAMP_TO_EDGE | CLK_FILTER_LINEAR'"
_ADDRESSING = ("NONE", "CLAMP_TO_EDGE", "CLAMP", "REPEAT", "MIRRORED_REPEAT")
_FLAGS = {
    "CLK_NORMALIZED_COORDS_FALSE": ("normalized_coords", 0),
    "CLK_NORMALIZED_COORDS_TRUE": ("normalized_coords", 1),
    **{f"CLK_ADDRESS_{x}": ("addressing_mode", getattr(cl.addressing_mode, x)) for x in _ADDRESSING},
    **{f"CLK_FILTER_{x}": ("filter_mode", getattr(cl.filter_mode, x)) for x in ("NEAREST", "LINEAR")},
}
_DEFAULTS = dict(_FLAGS[x] for x in ("CLK_NORMALIZED_COORDS_FALSE", "CLK_ADDRESS_NONE", "CLK_FILTER_NEAREST"))


def _read_flags(name: str, text: str) -> dict[str, int]:
    found: dict[str, int] = {}
    for flag in map(str.strip, text.split("|")):
        if flag not in _FLAGS:
            raise LabkitError(
                f"the argument {name} is text, which stands for a sampler, but {flag[:40]!r} is not a sampler's "
                f"flag. {choices(flag, _FLAGS)}"
            )
        field, value = _FLAGS[flag]
        if found.setdefault(field, value) != value:
            raise LabkitError(f"the sampler {name} has two values for its {field}. Keep one.")
    return _DEFAULTS | found


def sampler_value(name: str, given: str | cl.Sampler) -> Any:
    """From its flags as OpenCL C writes them, or from a sampler of any context."""
    modes = _read_flags(name, given) if isinstance(given, str) else {x: getattr(given, x) for x in _DEFAULTS}
    repeats = modes["addressing_mode"] in (cl.addressing_mode.REPEAT, cl.addressing_mode.MIRRORED_REPEAT)
    if repeats and not modes["normalized_coords"]:
        raise LabkitError(
            f"the sampler {name} repeats, which OpenCL defines only for coordinates from 0 to 1. Add "
            "CLK_NORMALIZED_COORDS_TRUE, or use CLK_ADDRESS_CLAMP_TO_EDGE."
        )
    return np.array(tuple(modes.values()), SAMPLER)[()]


def is_sampler(value: Any) -> bool:
    return isinstance(value, np.void) and value.dtype == SAMPLER
