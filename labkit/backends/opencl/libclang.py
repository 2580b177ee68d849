"""Parses OpenCL C with libclang, which comes without OpenCL's header."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

ELEMENTS = ("char", "uchar", "short", "ushort", "int", "uint", "long", "ulong", "half", "float", "double")
LANES = (2, 3, 4, 8, 16)
_KEEP_GOING = 0x200  # after a header that is not found

TYPES = "\n".join(
    [
        "#pragma OPENCL EXTENSION cl_khr_fp16 : enable",
        *(f"typedef unsigned {name} u{name};" for name in ("char", "short", "int", "long")),
        *(
            f"typedef {name} {name}{lanes} __attribute__((ext_vector_type({lanes})));"
            for name in ELEMENTS
            for lanes in LANES
        ),
        "typedef ulong size_t, uintptr_t; typedef long ptrdiff_t, intptr_t;",
        *(f'#define {word} {word} __attribute__((annotate("kernel")))' for word in ("kernel", "__kernel")),
        "#define __kernel_exec(items, type) __kernel",
        "#define kernel_exec(items, type) __kernel",
    ]
)


def parse(text: bytes, options: Sequence[str], bodies: bool) -> Any:
    """A translation unit. `options` are those of the driver's build."""
    from clang import cindex

    # Version 3.0 makes parts of 2.0 optional, which changes nothing that a driver has accepted.
    standard = "CL2.0" if any(re.match(r"-cl-std=CL[23]", option) for option in options) else "CL1.2"
    flags = ["-x", "cl", f"-cl-std={standard}", "-cl-no-stdinc", "-target", "spir64", "-ferror-limit=0"]
    flags += [option for option in options if option == "-cl-single-precision-constant"]
    flags += ["-Xclang", "-fdeclare-opencl-builtins", "-fasm", "-fno-spell-checking"] * bodies
    skip = 0 if bodies else cindex.TranslationUnit.PARSE_SKIP_FUNCTION_BODIES
    return cindex.Index.create().parse("kernel.cl", flags, [("kernel.cl", text)], skip | _KEEP_GOING)


def kind_of(found: Any) -> str:
    """Of a cursor or a type."""
    try:
        return str(found.kind.name)
    except ValueError:  # the bindings have no name for some of clang's kinds
        return ""


def is_kernel(cursor: Any) -> bool:
    parts = cursor.get_children() if kind_of(cursor) == "FUNCTION_DECL" else ()
    return any(kind_of(part) == "ANNOTATE_ATTR" and part.spelling == "kernel" for part in parts)
