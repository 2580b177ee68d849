"""Reads what a kernel's image and sampler parameters are, and which functions read or write each image."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from labkit.backends.opencl import declarations
from labkit.backends.opencl.declarations import Parameter
from labkit.backends.opencl.libclang import kind_of, parse_bodies

_ACCESS = re.compile(r"(read|write)_image(f|h|i|ui)")


@dataclass(frozen=True)
class OpaqueParameter(Parameter):
    """`type` is seen through typedefs, as "image2d_t". `accesses` are the likes of "read_imagef"."""

    type: str = field(kw_only=True)
    accesses: frozenset[str] = field(kw_only=True)


def _functions(source: str, options: Sequence[str], macros: str) -> dict[str, Any]:
    """The definition of each function."""
    unit, _ = parse_bodies(f"{macros}\n{source}".encode(errors="replace"), options)
    found = (x for x in unit.cursor.get_children() if kind_of(x) == "FUNCTION_DECL")
    return {function.spelling: function for function in found if function.is_definition()}


def _variable(node: Any) -> Any:
    """The variable or function that an expression names, inside any parentheses and implicit casts."""
    while not node.spelling and len(inner := list(node.get_children())) == 1:
        node = inner[0]
    return node


def _calls(function: Any) -> Iterator[list[Any]]:
    """The function and the arguments of each call. One whose types clang rejects is a bare list of those."""
    pending = [function]
    while pending:
        node = pending.pop()
        parts = list(node.get_children())
        pending += parts
        if len(parts) > 1 and kind_of(node) in ("CALL_EXPR", "UNEXPOSED_EXPR"):
            yield [_variable(part) for part in parts]


def _accesses(function: Any, known: dict[str, list[set[str]]]) -> list[set[str]]:
    """What is applied to each parameter, here and in the functions that it is passed to. `known` gains them."""
    if (key := function.mangled_name) not in known:
        by_name: dict[str, set[str]] = {cursor.spelling: set() for cursor in function.get_arguments()}
        known[key] = [by_name[cursor.spelling] for cursor in function.get_arguments()]
        for callee, *arguments in _calls(function):
            applied: list[set[str]] = []
            if _ACCESS.fullmatch(callee.spelling):
                applied = [{callee.spelling}]
            elif (called := callee.get_definition()) and kind_of(called) == "FUNCTION_DECL":
                applied = _accesses(called, known)
            for argument, accesses in zip(arguments, applied, strict=False):
                by_name.get(argument.spelling, set()).update(accesses)
    return known[key]


@lru_cache(maxsize=64)
def kernels_in(source: str, options: tuple[str, ...], macros: str) -> dict[str, tuple[Parameter, ...]]:
    """`declarations.kernels_in`, with an `OpaqueParameter` for each that is opaque."""
    kernels = declarations.kernels_in(source, options, macros)
    if not any(parameter.space == "opaque" for parameters in kernels.values() for parameter in parameters):
        return kernels
    functions = _functions(source, options, macros)
    known: dict[str, list[set[str]]] = {}

    def described(kernel: str, position: int, parameter: Parameter) -> Parameter:
        if parameter.space != "opaque" or kernel not in functions:
            return parameter
        words = list(functions[kernel].get_arguments())[position].type.get_canonical().spelling.split()
        return OpaqueParameter(
            parameter.name,
            parameter.declared,
            "opaque",
            None,
            not {"__write_only", "__read_write"} & set(words),
            type="pipe" if "pipe" in words else words[-1],
            accesses=frozenset(_accesses(functions[kernel], known)[position]),
        )

    return {
        kernel: tuple(described(kernel, *numbered) for numbered in enumerate(parameters))
        for kernel, parameters in kernels.items()
    }
