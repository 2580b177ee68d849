"""Matches the arguments of hand-written kernels to their parameters, and launches to their attributes."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from labkit.backends.opencl import images, passing
from labkit.backends.opencl.declarations import Parameter
from labkit.errors import LabkitError, ScheduleError, choices
from labkit.ir.program import Array, Launch, Program, Scalar
from labkit.ir.target import Target
from labkit.lowering import limits

Pairs = list[tuple[str, Parameter]]  # the name of an argument, and the parameter that takes it


def kernel_name(name: str, names: Sequence[str]) -> str:
    """That name; or the only one, if it is empty."""
    if not names:
        raise LabkitError("the source has no __kernel function. Add one.")
    if name not in names and (name or len(names) > 1):
        several = "the source has several kernels, so pass name=, or launches= to run more than one"
        problem = f"there is no kernel {name!r}" if name else several
        raise LabkitError(f"{problem}. {choices(name, names)}")
    return name or names[0]


def paired(given: Collection[str], own: Mapping[str, str] | None, parameters: Sequence[Parameter]) -> Pairs:
    """Each parameter's argument: the one that a launch's `own` names, else the one of the parameter's name.

    A kernel without `launches=` has no `own`, and the parameters that are left take the other arguments in order.
    """
    names = [(own or {}).get(parameter.name, parameter.name) for parameter in parameters]
    spare = iter([name for name in given if name not in names and own is None])
    keys = [name if name in given else next(spare, None) for name in names]
    return [(key, parameter) for key, parameter in zip(keys, parameters, strict=True) if key is not None]


def _takes(kernel: str, parameters: Sequence[Parameter]) -> str:
    return f"{kernel} takes ({', '.join(map(str, parameters))})"


def _pairs(launch: Launch, parameters: Sequence[Parameter], parts: Mapping[str, Array | Scalar]) -> Pairs:
    """Refuses a launch unless each parameter has an argument of its kind."""
    takes, names = _takes(launch.kernel, parameters), [parameter.name for parameter in parameters]
    own = None if launch.parameters is None else dict(zip(launch.parameters, launch.args, strict=True))
    pairs = paired(parts, own, parameters)
    missing = ", ".join(x.name for x in parameters if all(x is not taken for _, taken in pairs))
    if own is None and len(parts) != len(parameters):
        extra = ", ".join(name for name in parts if name not in dict(pairs))
        fix = f"Add {missing}" if len(parts) < len(parameters) else f"Remove {extra}"
        raise LabkitError(f"{takes}, but args= has {len(parts)} of {len(parameters)}. {fix}.")
    for name in own or ():
        if name not in names:
            raise LabkitError(
                f"a launch of {launch.kernel} has {name!r} in its args, which is no parameter of that kernel. "
                f"{choices(name, names)}"
            )
    if len(pairs) < len(parameters):
        raise LabkitError(
            f"{takes}, but nothing is given for {missing}. Add that to args=, or to the args of the launch."
        )
    for name, parameter in pairs:
        passing.check_kind(parts[name], parameter, takes)
    as_images = [name for name, parameter in pairs if images.is_image(parameter)]
    for name, parameter in pairs:
        if as_images.count(name) > 1 and not parameter.read_only:
            raise LabkitError(
                f"{launch.kernel} gets the image {name} twice, and writes it as {parameter.name}, which OpenCL "
                "leaves undefined. Write to a second image, and swap the two from launch to launch."
            )
    return pairs


def _passed(scalar: Scalar, scalars: dict[str, Scalar]) -> str:
    """Adds it to `scalars`, and gives its name there. A value that is taken as a second type needs a second name."""
    if scalars.setdefault(scalar.name, scalar) == scalar:
        return scalar.name
    taken_as = scalar.parameter if isinstance(scalar, passing.CompoundArgument) else scalar.dtype
    again = replace(scalar, name=f"{scalar.name} as {taken_as}", same_as=scalar.name)
    return scalars.setdefault(again.name, again).name


def _check_writable(name: str, parameters: Sequence[Parameter]) -> None:
    if all(parameter.read_only for parameter in parameters):
        why = f"the kernel cannot write `{parameters[0]}`" if parameters else "no launch takes it"
        raise LabkitError(f"outputs names {name}, but {why}. Leave it out of outputs.")


def match(program: Program, kernels: Mapping[str, Sequence[Parameter]], target: Target) -> Program:
    """The program with the arguments of each launch in its kernel's order, and of the kernel's types."""
    given: list[Array | Scalar] = [*program.arrays, *program.scalars]
    parts = {part.name: part for part in given}
    takers: dict[str, dict[Parameter, None]] = {array.name: {} for array in program.arrays}
    scalars: dict[str, Scalar] = {}
    matched: dict[Launch, Launch] = {}
    for launch in dict.fromkeys(program.launches):
        # Without launches=, arguments may match by their order, which only the launch has.
        ordered = parts if launch.parameters is not None else {name: parts[name] for name in launch.args}
        args, local_bytes = [], 0
        for name, parameter in _pairs(launch, kernels[launch.kernel], ordered):
            if isinstance(part := parts[name], Scalar):
                args.append(_passed(passing.typed_scalar(part, parameter), scalars))
            else:
                args.append(name)
                takers[name][parameter] = None
                local_bytes += passing.bytes_of(part) if part.role == "local" else 0
        limits.check_local_arguments(local_bytes, target)
        writes = tuple(name for name in launch.writes if name in args)
        matched[launch] = replace(
            launch, args=tuple(args), writes=writes, local_bytes=local_bytes, parameters=None
        )
    for name in program.launches[0].writes:
        _check_writable(name, list(takers[name]))
    return replace(
        program,
        arrays=tuple(passing.typed_array(x, list(takers[x.name]), target) for x in program.arrays),
        scalars=tuple(scalars.values()),
        launches=tuple(matched[launch] for launch in program.launches),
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
