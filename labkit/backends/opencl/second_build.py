"""Reaches the instructions of sm_90a, for which NVIDIA's OpenCL has no option. An export carries this function."""

from __future__ import annotations

import re
from typing import Any

import pyopencl as cl

LATER = "trap; //sm_90a "  # before each such instruction, so a kernel that is built only once stops there
NOTE = f"""\
// This source is built twice. NVIDIA's OpenCL compiles for sm_90, which lacks some of Hopper's instructions, so
// each of those starts as a PTX comment, behind "{LATER}". labkit takes the PTX of the first build,
// deletes that text, changes the target to sm_90a, and builds the PTX. It does the same for an edit of this source,
// and so does an export's run.py."""


def for_second_build(source: str, program: Any) -> bytes | None:
    """The PTX to build in place of a program that has just been built, if its source holds instructions back."""
    later = "trap; //sm_90a "  # spelled out, since an export has none of this module's names
    ptx = program.get_info(cl.program_info.BINARIES)[0].decode(errors="replace") if later in source else ""
    if later not in ptx:
        return None
    return re.sub(r"(?m)^\.target sm_\d+", ".target sm_90a", ptx.replace(later, "")).encode()
