"""Matches the arguments of a hand-written kernel to its parameters, and its launch to its attributes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from labkit.backends.opencl.declarations import Parameter
from labkit.errors import LabkitError, ScheduleError, byte_size, choices
from labkit.ir.program import Array, Launch, Program, Scalar
from labkit.ir.target import Target
from labkit.lowering import limits


@dataclass(frozen=True)
class PointerArgument(Array):
    """An array whose layout is checked against its parameter whenever it is bound."""

    parameter: Parameter = field(kw_only=True)


@dataclass(frozen=True)
class CompoundArgument(Scalar):
    """A struct or a vector, passed by value."""

    parameter: Parameter = field(kw_only=True)


def kernel_name(name: str, names: Sequence[str]) -> str:
    """That name; or the only one, if it is empty."""
    if not names:
        raise LabkitError("the source has no __kernel function. Add one.")
    if name not in names and (name or len(names) > 1):
        problem = f"there is no kernel {name!r}" if name else "the source has several kernels, so pass name="
        raise LabkitError(f"{problem}. {choices(name, names)}")
    return name or names[0]


def paired(given: Sequence[str], parameters: Sequence[Parameter]) -> dict[str, Parameter]:
    """Each argument's parameter: by name where the name is a parameter's own, else in order."""
    names = [parameter.name for parameter in parameters]
    spare = iter([name for name in given if name not in names])
    keys = [name if name in given else next(spare, None) for name in names]
    return {key: parameter for key, parameter in zip(keys, parameters, strict=True) if key is not None}


def _takes(kernel: str, parameters: Sequence[Parameter]) -> str:
    return f"{kernel} takes ({', '.join(map(str, parameters))})"


def _matched(part: Array | Scalar, parameter: Parameter, takes: str, target: Target) -> Array | Scalar:
    needs, element = f"the parameter `{parameter}` needs", parameter.element
    if parameter.space == "local":
        if not isinstance(part, Array) or part.role != "local":
            raise LabkitError(
                f"{needs} local memory. Pass pyopencl.LocalMemory(bytes), or a function of knobs that gives it."
            )
        return part
    if parameter.space == "private":
        if not isinstance(part, Scalar):
            found = "local memory" if part.role == "local" else "an array"
            raise LabkitError(f"{needs} one number, but {part.name} is {found}. {takes}.")
        if element is None:
            raise LabkitError(f"the type of the parameter {parameter.name} is not declared in the source.")
        if element.kind == "V":
            return CompoundArgument(
                part.name, element.str, element.str, 0, element.itemsize, parameter=parameter
            )
        return replace(part, dtype=element.name, stored=element.name, size=element.itemsize)
    if not isinstance(part, Array) or part.role == "local":
        raise LabkitError(f"{needs} an array, but {part.name} is not one. {takes}.")
    nbytes = math.prod(n for n in part.shape if isinstance(n, int)) * np.dtype(part.dtype).itemsize
    if parameter.space == "constant" and target.gpu and nbytes > target.constant_bytes:
        raise ScheduleError(
            f"{part.name} takes {byte_size(nbytes)}, and a __constant array on {target.name} may take "
            f"{byte_size(target.constant_bytes)}. Declare it `__global const`."
        )
    role = "input" if parameter.read_only else part.role
    return PointerArgument(part.name, part.dtype, part.shape, role, parameter=parameter)


def match(program: Program, kernel: str, parameters: Sequence[Parameter], target: Target) -> Program:
    """The program with its arguments in the kernel's order, and of the kernel's types."""
    (launch,) = program.launches
    for parameter in parameters:
        if parameter.space == "opaque":
            raise LabkitError(
                f"the parameter `{parameter}` cannot be passed: lk.opencl gives a kernel arrays, numbers and "
                "local memory. Use a __global pointer in place of an image or a pipe, and declare a sampler "
                "in the source."
            )
    takes, pairs = _takes(kernel, parameters), paired(launch.args, parameters)
    if len(launch.args) != len(parameters):
        missing = [parameter.name for parameter in parameters if parameter not in pairs.values()]
        extra = [name for name in launch.args if name not in pairs]
        fix = f"Add {', '.join(missing)}" if missing else f"Remove {', '.join(extra)}"
        raise LabkitError(f"{takes}, but args= has {len(launch.args)} of {len(parameters)}. {fix}.")
    for name in launch.writes:
        if pairs[name].read_only:
            raise LabkitError(
                f"outputs names {name}, but the kernel cannot write `{pairs[name]}`. Leave it out of outputs."
            )
    given: list[Array | Scalar] = [*program.arrays, *program.scalars]
    parts = [_matched(part, pairs[part.name], takes, target) for part in given]
    return replace(
        program,
        arrays=tuple(part for part in parts if isinstance(part, Array)),
        scalars=tuple(part for part in parts if isinstance(part, Scalar)),
        launches=(replace(launch, kernel=kernel, args=tuple(pairs)),),
        by_signature=False,
    )


def check_kept(program: Program, launch: Launch, parameters: Sequence[Parameter]) -> None:
    """An edited kernel gets the arguments of the generated one, so each must still be of its kind."""
    kinds = {array.name: "image" if array.image else array.role for array in program.arrays}
    kinds = {name: kind if kind in ("image", "local") else "pointer" for name, kind in kinds.items()}
    kinds |= {scalar.name: f"{scalar.size} bytes" for scalar in program.scalars}
    passed = [kinds.get(name, "pointer") for name in launch.args]
    if passed != [_kind(parameter) for parameter in parameters]:
        raise LabkitError(
            f"{_takes(launch.kernel, parameters)}, but an edited kernel keeps its arguments: "
            f"({', '.join(passed)}). Restore the parameters, or write the kernel with lk.opencl."
        )


def _kind(parameter: Parameter) -> str:
    if parameter.space == "private":
        return "unknown" if parameter.element is None else f"{parameter.element.itemsize} bytes"
    if parameter.space == "opaque":
        return "image" if "image2d_t" in parameter.declared else "unknown"
    return "local" if parameter.space == "local" else "pointer"


def with_required_group(launch: Launch, required: Sequence[int], target: Target) -> Launch:
    """The launch with the group that `reqd_work_group_size` asks for. `required` is zeros without one."""
    if not any(required):
        return launch
    dimensions, asks = len(launch.global_size), f"{launch.kernel} has reqd_work_group_size{tuple(required)}"
    group = tuple(required[:dimensions])
    if math.prod(group) != math.prod(required):
        raise ScheduleError(f"{asks}, but global_size {launch.global_size} has fewer dimensions. Add them.")
    if launch.local_size not in (None, group):
        raise ScheduleError(
            f"{asks}, but local_size is {launch.local_size}. Leave local_size out, or change the attribute."
        )
    if any(isinstance(n, int) and n % items for n, items in zip(launch.global_size, group, strict=True)):
        raise ScheduleError(
            f"{asks}, and global_size {launch.global_size} is not a multiple of that. Round it up, and test "
            "the index in the kernel."
        )
    limits.check_group(group, target)
    return replace(launch, local_size=group)
