"""Reads a kernel's parameters from its source, with libclang. Whether it compiles is the driver's to say."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from labkit.backends.opencl.libclang import ELEMENTS, is_kernel, kind_of, parse_declarations

Space = Literal["global", "constant", "local", "private", "opaque"]

_NUMBERS = {
    "BOOL": "b", "HALF": "f", "FLOAT": "f", "DOUBLE": "f",
    "CHAR_S": "i", "SCHAR": "i", "SHORT": "i", "INT": "i", "LONG": "i", "LONGLONG": "i",
    "CHAR_U": "u", "UCHAR": "u", "USHORT": "u", "UINT": "u", "ULONG": "u", "ULONGLONG": "u",
}  # fmt: skip
_SPACES: dict[int, Space] = {1: "global", 2: "local", 3: "constant"}  # as clang numbers them
_OF_THE_DRIVER = (
    r"(?:_|cl_|cles_|CL_|FP_|POCL_|CLK_|FLT_|DBL_)\w+|M_(?:[12]_)?(?:PI|E|L[NO]|SQRT)\w*"
    r"|[SU]?(?:CHAR|SHRT|INT|LONG)_(?:MIN|MAX|BIT)|MAXFLOAT|HUGE_VALF?|INFINITY|NAN|NULL"
)
_ATOMICS = "\n".join(
    [
        *(f"#define atomic_{name} {name}" for name in (*ELEMENTS[4:], "size_t", "uintptr_t")),
        "#define atomic_flag int",
    ]
)


@dataclass(frozen=True)
class Parameter:
    """`element` is the value passed, or pointed to. It is None for void, and where its layout is not known.

    A value passed directly is "private". Images, samplers, pipes and the like are "opaque".
    """

    name: str
    declared: str
    space: Space
    element: np.dtype[Any] | None
    read_only: bool = False

    def __str__(self) -> str:
        return f"{self.declared}{'' if self.declared.endswith('*') else ' '}{self.name}"


def _parse(source: str, options: Sequence[str], macros: str) -> Any:
    return parse_declarations("\n".join([_ATOMICS, macros, source]), options)


def _invalid(declaration: Any) -> bool:
    """Clang carries on with `int` in place of a type that it does not know."""
    from clang import cindex

    return bool(cindex.conf.lib.clang_isInvalidDeclaration(declaration))


def _record(fields: Sequence[tuple[str, np.dtype[Any], int]], size: int) -> np.dtype[Any]:
    names, formats, offsets = zip(*fields, strict=True)
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})


def _layout(found: Any) -> np.dtype[Any] | None:
    """A C type as numpy would lay it out. Where any contents would do, as in a union, it is plain bytes."""
    found = found.get_canonical()
    kind, size = kind_of(found), found.get_size()
    if size <= 0:
        return None
    if kind in _NUMBERS:
        return np.dtype(f"{_NUMBERS[kind]}{size}")
    if kind == "ENUM":
        return _layout(found.get_declaration().enum_type)
    if kind == "CONSTANTARRAY":
        inner = _layout(found.element_type)
        return None if inner is None else np.dtype((inner.base, (found.element_count, *inner.shape)))
    if kind == "EXTVECTOR":
        lane, count = np.dtype(_layout(found.element_type)), found.element_count
        return _record([(f"s{n}", lane, n * lane.itemsize) for n in range(count)], size)
    if kind == "RECORD" and _invalid(found.get_declaration()):
        return None
    if kind == "RECORD" and kind_of(found.get_declaration()) == "STRUCT_DECL":
        fields = []
        for number, field in enumerate(found.get_fields()):
            if (inner := _layout(field.type)) is None:
                return None
            name = field.spelling if field.spelling.isidentifier() else f"#{number}"
            fields.append((name, inner, field.get_field_offsetof() // 8))
        return _record(fields, size)
    return np.dtype(f"V{size}")


def _parameter(cursor: Any, passed: Any) -> Parameter:
    declared = re.sub(r"\s*\b__private\b\s*", " ", cursor.type.spelling).strip()
    kind = kind_of(passed)
    if kind == "POINTER":
        pointee = passed.get_pointee()
        space = _SPACES.get(pointee.get_address_space(), "global")
        element = None if _invalid(cursor) else _layout(pointee)
        read_only = space == "constant" or pointee.is_const_qualified()
        return Parameter(cursor.spelling, declared, space, element, read_only)
    if kind in (*_NUMBERS, "ENUM", "EXTVECTOR", "RECORD"):
        return Parameter(cursor.spelling, declared, "private", None if _invalid(cursor) else _layout(passed))
    return Parameter(cursor.spelling, declared, "opaque", None)


@lru_cache(maxsize=64)
def kernels_in(source: str, options: tuple[str, ...], macros: str) -> dict[str, tuple[Parameter, ...]]:
    """The parameters of each kernel. `macros` are directives that set what the device defines."""
    found: dict[str, tuple[Parameter, ...]] = {}
    unit = _parse(source, options, macros)
    for function in unit.cursor.get_children():
        if is_kernel(function):
            cursors = list(function.get_arguments())
            # The function's own type has arrays as the pointers that they are passed as.
            passed = function.type.get_canonical().argument_types() if cursors else []
            if function.spelling not in found or all(cursor.spelling for cursor in cursors):
                found[function.spelling] = tuple(map(_parameter, cursors, passed))
    return found


def expansion(before: str, words: str, options: Sequence[str], macros: str) -> str | None:
    """What the preprocessor makes of `words` after the text `before`; None in a branch that is not taken."""
    ask = [
        "#define labkit_quoted(x) #x",
        "#define labkit_expanded(x) labkit_quoted(x)",
        f'#pragma message("labkit: " labkit_expanded({words}))',
    ]
    said = (message.spelling for message in _parse("\n".join([before, *ask]), options, macros).diagnostics)
    return next((text.removeprefix("labkit: ") for text in said if text.startswith("labkit: ")), None)


def device_macros_tested(source: str) -> tuple[str, ...]:
    """The names that a source's conditions test, and that only a driver would define."""
    source = source.replace("\\\n", "")
    conditions = " ".join(re.findall(r"(?m)^[ \t]*#[ \t]*(?:el)?if(?:n?def)?\b(.*)", source))
    names = set(re.findall(rf"\b(?!__has_|__is_)(?:{_OF_THE_DRIVER})\b", conditions))
    guards = re.findall(r"#[ \t]*ifndef[ \t]+(\w+)\s*#[ \t]*define[ \t]+\1[ \t]*\n", source)
    return tuple(sorted(names - set(guards)))
