"""Reads what a kernel's image and sampler parameters are, and which functions read or write each image."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from labkit.backends.opencl import declarations
from labkit.backends.opencl.declarations import Parameter

_ACCESS = re.compile(r"(read|write)_image(f|h|i|ui)")
_MOST_PARSES = 4


@dataclass(frozen=True)
class OpaqueParameter(Parameter):
    """`type` is seen through typedefs, as "image2d_t". `accesses` are the likes of "read_imagef"."""

    type: str = field(kw_only=True)
    accesses: frozenset[str] = field(kw_only=True)


def _parse(source: str, options: Sequence[str], macros: str) -> Any:
    """With the bodies of functions, and OpenCL's built-in ones declared."""
    from clang import cindex

    standard = "CL2.0" if any(re.match(r"-cl-std=CL[23]", option) for option in options) else "CL1.2"
    flags = ["-x", "cl", f"-cl-std={standard}", "-cl-no-stdinc", "-target", "spir64", "-ferror-limit=0"]
    flags += ["-Xclang", "-fdeclare-opencl-builtins", "-fno-spell-checking"]
    text = "\n".join([declarations._BUILT_IN, macros, source]).encode(errors="replace")
    return cindex.Index.create().parse("kernel.cl", flags, [("kernel.cl", text)], declarations._KEEP_GOING)


def _functions(source: str, options: Sequence[str], macros: str) -> dict[str, Any]:
    """The definition of each function.

    Clang drops an expression with an unknown name in it. OpenCL's own macros and a vendor's functions are such
    names, so each is given a stand-in, and the source is read again.
    """
    for _ in range(_MOST_PARSES):
        unit = _parse(source, options, macros)
        said = " ".join(message.spelling for message in unit.diagnostics)
        unknown = set(re.findall(r"undeclared (?:identifier|function) '(\w+)'", said))
        if not unknown:
            break
        for name in sorted(unknown):
            called = re.search(rf"\b{name}\s*\(", source)
            macros += f"\n#define {name}{'(...) (0, ##__VA_ARGS__)' if called else ' 1'}"
    found = (x for x in unit.cursor.get_children() if declarations._kind(x) == "FUNCTION_DECL")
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
        if len(parts) > 1 and declarations._kind(node) in ("CALL_EXPR", "UNEXPOSED_EXPR"):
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
            elif (called := callee.get_definition()) and declarations._kind(called) == "FUNCTION_DECL":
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
