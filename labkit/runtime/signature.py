"""Matches the arguments of a hand-written kernel to its parameters, as the driver reports them."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pyopencl as cl

from labkit.codegen.opencl import TYPES
from labkit.codegen.program import Array, Program, Scalar
from labkit.errors import LabkitError, choices

_DTYPES = {name: dtype for dtype, name in TYPES.items() if dtype not in ("float16", "complex128", "bool")}
_DTYPES |= {
    "half": "float16",
    **{f"unsigned {name[1:]}": _DTYPES[name] for name in ("uchar", "ushort", "uint", "ulong")},
}


def kernel_named(handle: Any, name: str) -> Any:
    """The kernel with that name; or the only one, if the name is empty."""
    names = [part for part in handle.get_info(cl.program_info.KERNEL_NAMES).split(";") if part]
    if not names:
        raise LabkitError("the source has no __kernel function. Add one.")
    if name not in names and (name or len(names) > 1):
        problem = f"there is no kernel {name!r}" if name else "the source has several kernels, so pass name="
        raise LabkitError(f"{problem}. {choices(name, names)}")
    return cl.Kernel(handle, name or names[0])


def _compatible(array: str, pointee: str) -> bool:
    """Whether a pointer may view the array: the same type, or a natural view of its bits."""
    have, want = np.dtype(array), np.dtype(pointee)
    if have.kind == "V":  # a struct or a vector type, whose layout the caller vouches for
        return True
    if have.kind == "c":
        return want.kind == "f" and 2 * want.itemsize == have.itemsize
    as_bits = want.kind in "iu" and (have.kind != "f" or want.kind == "u")
    return have == want or (as_bits and have.itemsize == want.itemsize)


def match(handle: Any, program: Program) -> Program:
    """By name if the names are the parameters' own, else in order."""
    (launch,) = program.launches
    kernel = kernel_named(handle, launch.kernel)
    info, space = cl.kernel_arg_info, cl.kernel_arg_address_qualifier
    numbers = range(kernel.num_args)
    names = [kernel.get_arg_info(n, info.NAME) for n in numbers]
    types = [kernel.get_arg_info(n, info.TYPE_NAME).replace(" *", "*") for n in numbers]
    takes = (
        f"{kernel.function_name} takes ({', '.join(f'{t} {n}' for t, n in zip(types, names, strict=True))})"
    )
    given = list(launch.args)
    if len(given) != len(names):
        missing = (
            [name for name in names if name not in given] if set(given) <= set(names) else names[len(given) :]
        )
        extra = [name for name in given if name not in names]
        fix = f"Add {', '.join(missing)}" if len(given) < len(names) else f"Remove {', '.join(extra)}"
        raise LabkitError(f"{takes}, but args= has {len(given)} of {len(names)}. {fix}.")
    spare = iter([name for name in given if name not in names])
    order = [name if name in given else next(spare) for name in names]
    parts: dict[str, Array | Scalar] = {part.name: part for part in program.arrays}
    parts |= {part.name: part for part in program.scalars}
    for n, key in enumerate(order):
        part, where = parts[key], kernel.get_arg_info(n, info.ADDRESS_QUALIFIER)
        wanted = f"the parameter `{types[n]} {names[n]}` needs"
        element = _DTYPES.get(re.sub(r"\d*\*?$", "", types[n]))
        if where == space.LOCAL:
            if not isinstance(part, Array) or part.role != "local":
                raise LabkitError(
                    f"{wanted} local memory. Pass pyopencl.LocalMemory(bytes), or a function of knobs that "
                    "gives it."
                )
        elif where == space.PRIVATE:
            if not isinstance(part, Scalar):
                raise LabkitError(f"{wanted} one number, but {key} is an array. {takes}.")
            if types[n] in _DTYPES:
                dtype = _DTYPES[types[n]]
                parts[key] = replace(part, dtype=dtype, stored=dtype, size=np.dtype(dtype).itemsize)
        elif not isinstance(part, Array) or part.role == "local":
            raise LabkitError(f"{wanted} an array, but {key} is not one. {takes}.")
        elif element and not _compatible(part.dtype, element):
            raise LabkitError(
                f"{wanted} {element} elements, but {key} is {part.dtype}. Pass it with .astype('{element}')."
            )
        elif (
            where == space.CONSTANT
            or kernel.get_arg_info(n, info.TYPE_QUALIFIER) & cl.kernel_arg_type_qualifier.CONST
        ):
            parts[key] = replace(part, role="input")
    return replace(
        program,
        arrays=tuple(part for part in parts.values() if isinstance(part, Array)),
        scalars=tuple(part for part in parts.values() if isinstance(part, Scalar)),
        launches=(replace(launch, kernel=kernel.function_name, args=tuple(order)),),
        by_signature=False,
    )
