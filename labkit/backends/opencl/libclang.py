"""Parses OpenCL C with libclang, which comes without OpenCL's header."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

ELEMENTS = ("char", "uchar", "short", "ushort", "int", "uint", "long", "ulong", "half", "float", "double")
_LANES = (2, 3, 4, 8, 16)
_MOST_PARSES = 4
_KEEP_GOING = 0x200  # after a header that is not found

_TYPES = "\n".join(
    [
        "#pragma OPENCL EXTENSION cl_khr_fp16 : enable",
        *(f"typedef unsigned {name} u{name};" for name in ("char", "short", "int", "long")),
        *(
            f"typedef {name} {name}{lanes} __attribute__((ext_vector_type({lanes})));"
            for name in ELEMENTS
            for lanes in _LANES
        ),
        "typedef ulong size_t, uintptr_t; typedef long ptrdiff_t, intptr_t;",
        *(f'#define {word} {word} __attribute__((annotate("kernel")))' for word in ("kernel", "__kernel")),
        "#define __kernel_exec(items, type) __kernel",
        "#define kernel_exec(items, type) __kernel",
    ]
)
_ANY = "__attribute__((overloadable))"
_FEATURES = "named_address_space_builtins atomic_order_seq_cst atomic_scope_device images int64".split()
# Clang declares the built-in functions itself. This is the rest of what their header has.
_HEADER = "\n".join(
    [
        _TYPES,
        "#pragma OPENCL EXTENSION __cl_clang_variadic_functions : enable",
        *(f"#define __opencl_c_{feature} 1" for feature in _FEATURES),
        "typedef uint cl_mem_fence_flags;",
        "typedef enum memory_order { memory_order_relaxed } memory_order;",
        "typedef enum memory_scope { memory_scope_work_item } memory_scope;",
        "#define NULL 0\n",
    ]
)
_VALUES = "|".join(f"{name}(?:{'|'.join(map(str, _LANES))})?" for name in ELEMENTS)


def _parse(text: bytes, options: Sequence[str], bodies: bool) -> Any:
    from clang import cindex

    # Version 3.0 makes parts of 2.0 optional, which changes nothing that a driver has accepted.
    standard = "CL2.0" if any(re.match(r"-cl-std=CL[23]", option) for option in options) else "CL1.2"
    flags = ["-x", "cl", f"-cl-std={standard}", "-cl-no-stdinc", "-target", "spir64", "-ferror-limit=0"]
    flags += [option for option in options if option == "-cl-single-precision-constant"]
    flags += [
        "-Xclang",
        "-fdeclare-opencl-builtins",
        "-fasm",
        "-fno-spell-checking",
        "-Wuninitialized",
    ] * bodies
    skip = 0 if bodies else cindex.TranslationUnit.PARSE_SKIP_FUNCTION_BODIES
    return cindex.Index.create().parse("kernel.cl", flags, [("kernel.cl", text)], skip | _KEEP_GOING)


def parse_declarations(text: str, options: Sequence[str]) -> Any:
    """A translation unit. `options` are those of the driver's build."""
    return _parse(f"{_TYPES}\n{text}".encode(errors="replace"), options, bodies=False)


def _stand_in(name: str, text: str) -> str:
    """A declaration for a name that only the driver knows."""
    if re.search(rf"\b{name}\s*\(", text):
        result = re.fullmatch(rf"as_({_VALUES}|size_t)", name)
        return f"{result[1] if result else 'int'} {_ANY} {name}(...);\n"
    if re.fullmatch(r"M_\w+_F|FLT_(M..|EPSILON)|MAXFLOAT|INFINITY|NAN|HUGE_VALF", name):
        return f"__constant float {name} = 1;\n"
    if re.fullmatch(r"M_\w+|DBL_(M..|EPSILON)|HUGE_VAL", name):
        return f"__constant double {name} = 1;\n"
    return f"enum {{ {name} = 1 }};\n"


def parse_bodies(text: bytes, options: Sequence[str]) -> tuple[Any, int]:
    """A translation unit, and the offset in it of the text.

    Clang drops an expression that has an unknown name, such as one of OpenCL's macros or a vendor's function. So
    each gets a stand-in, and the text is read again.
    """
    header, unknown = _HEADER, set[str]()
    for _ in range(_MOST_PARSES):
        header += "".join(_stand_in(name, text.decode("latin-1")) for name in sorted(unknown))
        unit = _parse(header.encode() + text, options, bodies=True)
        said = " ".join(message.spelling for message in unit.diagnostics)
        if not (unknown := set(re.findall(r"undeclared (?:identifier|function) '(\w+)'", said))):
            break
    return unit, len(header)


def kind_of(found: Any) -> str:
    """Of a cursor or a type."""
    try:
        return str(found.kind.name)
    except ValueError:  # the bindings have no name for some of clang's kinds
        return ""


def is_kernel(cursor: Any) -> bool:
    parts = cursor.get_children() if kind_of(cursor) == "FUNCTION_DECL" else ()
    return any(kind_of(part) == "ANNOTATE_ATTR" and part.spelling == "kernel" for part in parts)
