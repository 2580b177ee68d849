"""Gives one argument of a hand-written kernel the type of the parameters that take it, or refuses it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from labkit.backends.opencl import images, layouts, samplers
from labkit.backends.opencl.declarations import Parameter
from labkit.backends.opencl.opaque import OpaqueParameter
from labkit.errors import LabkitError, ScheduleError, byte_size
from labkit.ir.dtypes import kind_of, numpy_type
from labkit.ir.program import Array, Scalar
from labkit.ir.target import Target


@dataclass(frozen=True)
class PointerArgument(Array):
    """An array whose layout is checked against its parameters whenever it is bound."""

    parameters: tuple[Parameter, ...] = field(kw_only=True)


@dataclass(frozen=True)
class CompoundArgument(Scalar):
    """A struct, a vector or a sampler, passed by value."""

    parameter: Parameter = field(kw_only=True)


@dataclass(frozen=True)
class FixedArgument(Scalar):
    """A value that one launch states. It gets its `bits` once the type of its parameter is known."""

    value: Any = field(kw_only=True, compare=False)


def convert(scalar: Scalar, given: Any) -> Any:
    """A scalar argument in its declared type. A change of value is refused, beyond a float's rounding."""
    name = scalar.given_as
    if isinstance(scalar, CompoundArgument):
        if scalar.dtype != samplers.SAMPLER_TYPE:
            layouts.check_value(scalar.parameter, name, given)
        elif not samplers.is_sampler(given):
            raise LabkitError(
                f"the parameter `{scalar.parameter}` needs a sampler, but {name} is not one. In args=, give a "
                f"pyopencl.Sampler, or its flags as text: {samplers.EXAMPLE}."
            )
        return given
    kind = numpy_type(scalar.dtype)
    if type(given) is kind.type and given.itemsize == kind.itemsize:
        return given
    found = np.asarray(given) if isinstance(given, int | float | complex | np.generic | np.ndarray) else None
    if found is None or found.ndim:
        raise LabkitError(
            f"{name} is a {kind} scalar, but it was given {type(given).__name__}. Pass one number."
        )
    rank = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
    if rank.get(kind_of(found.dtype), 1 if isinstance(given, int) else 4) > rank.get(kind_of(kind), -1):
        raise LabkitError(
            f"{name} is {kind}, which cannot hold {given!r}. Convert it, or declare another dtype."
        )
    try:
        return kind.type(found.item())
    except OverflowError:
        raise LabkitError(f"{name} is {kind}, which cannot hold {given!r}. Declare a wider dtype.") from None


def check_kind(part: Array | Scalar, parameter: Parameter, takes: str) -> None:
    """Whether it is an array, a value or local memory, as the parameter is. `takes` gives the whole signature."""
    needs = f"the parameter `{parameter}` needs"
    is_local = isinstance(part, Array) and part.role == "local"
    if parameter.space == "opaque" and not (images.is_image(parameter) or _is_sampler(parameter)):
        raise LabkitError(
            f"the parameter `{parameter}` cannot be passed: lk.opencl gives a kernel arrays, numbers, local "
            f"memory, samplers and {', '.join(images.AXES)}. Use one of those."
        )
    if parameter.space == "local":
        if not is_local:
            raise LabkitError(
                f"{needs} local memory. Pass pyopencl.LocalMemory(bytes), or a function of knobs that gives it."
            )
    elif parameter.space == "private" or _is_sampler(parameter):
        if not isinstance(part, Scalar):
            found = "local memory" if is_local else "an array"
            raise LabkitError(f"{needs} {_one_value(parameter)}, but {part.name} is {found}. {takes}.")
    elif not isinstance(part, Array) or is_local:
        raise LabkitError(f"{needs} an array, but {part.name} is not one. {takes}.")


def _is_sampler(parameter: Parameter) -> bool:
    return isinstance(parameter, OpaqueParameter) and parameter.type == samplers.SAMPLER_TYPE


def _one_value(parameter: Parameter) -> str:
    if _is_sampler(parameter):
        return f"a sampler, such as {samplers.EXAMPLE}"
    if parameter.element is not None and parameter.element.kind == "V":
        return "one vector, from pyopencl.cltypes.make_int2 or its like, or one element of a structured array"
    return "one number"


def typed_scalar(scalar: Scalar, parameter: Parameter) -> Scalar:
    element = samplers.SAMPLER if _is_sampler(parameter) else parameter.element
    if element is None:
        raise LabkitError(f"the type of the parameter {parameter.name} is not declared in the source.")
    typed = Scalar(scalar.name, element.name, element.name, 0, element.itemsize)
    if element.kind == "V":
        dtype = samplers.SAMPLER_TYPE if _is_sampler(parameter) else element.str
        typed = CompoundArgument(scalar.name, dtype, element.str, 0, element.itemsize, parameter=parameter)
    if isinstance(scalar, FixedArgument):
        return replace(typed, bits=convert(typed, scalar.value).tobytes().hex())
    return typed


def typed_array(array: Array, parameters: Sequence[Parameter], target: Target) -> Array:
    """It is an input unless some parameter can write it."""
    if array.role == "local":
        return array
    role = "input" if all(parameter.read_only for parameter in parameters) else array.role
    if image := images.image_for(array, parameters):
        return replace(array, role=role, image=image)
    constant = any(parameter.space == "constant" for parameter in parameters)
    if constant and target.gpu and (nbytes := bytes_of(array)) > target.constant_bytes:
        raise ScheduleError(
            f"{array.name} takes {byte_size(nbytes)}, and a __constant array on {target.name} may take "
            f"{byte_size(target.constant_bytes)}. Declare it `__global const`."
        )
    return PointerArgument(array.name, array.dtype, array.shape, role, parameters=tuple(parameters))


def bytes_of(array: Array) -> int:
    return math.prod(n for n in array.shape if isinstance(n, int)) * np.dtype(array.dtype).itemsize
