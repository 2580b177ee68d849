"""The names of knobs that a released recipe may have had for an expression, which are still accepted for it."""

from __future__ import annotations

import re
from collections.abc import Callable

from labkit.frontend.expressions.algorithm import Algorithm

_OF_ELEMENTS = {"vector", "unroll", "items", "chunk", "tile", "pad", "storage"}
_OF_REDUCTIONS = {
    "vector",
    "vectors",
    "items",
    "parts",
    "rows",
    "columns",
    "depth",
    "item_rows",
    "item_columns",
}
_OF_REDUCTIONS |= {
    "stages",
    "unroll",
    "barrier",
    "pack",
    "registers",
    "warp_rows",
    "warp_columns",
    "band",
    "fetch",
}


def retired_knobs(algorithm: Algorithm) -> Callable[[str], bool]:
    """Whether a name may be one. Any stage that has become part of another kernel has lost its own."""
    stages = {stage.buffer.name for stage in algorithm.stages}
    kinds = {stage.body.reduces for stage in algorithm.stages}
    names = (_OF_REDUCTIONS if True in kinds else set()) | (_OF_ELEMENTS if False in kinds else set())

    def is_retired(label: str) -> bool:
        owners = (label.removesuffix(f"_{name}") for name in names if label.endswith(f"_{name}"))
        several = len(stages) > 1
        return label in names or any(
            several and (x in stages or re.fullmatch(r"stage\d+", x)) for x in owners
        )

    return is_retired
