"""Lowering, as one list of passes, and the step from a lowered module to a `Program`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from labkit.backends.emitter import Emitter
from labkit.backends.registry import backend_of
from labkit.ir import algebra as alg
from labkit.ir.expr import Expr
from labkit.ir.program import SCALARS, STATUS, Array, Extent, Image, Launch, Program
from labkit.ir.stmt import GROUP_AXES, Argument, Kernel, Module
from labkit.ir.target import Target
from labkit.lowering import limits
from labkit.lowering.nest import loop_nest
from labkit.lowering.passes import (
    arithmetic,
    async_copies,
    barriers,
    divisions,
    element_size,
    guards,
    index_names,
    index_width,
    launch,
    layout,
    loop_limit,
    split_barriers,
    tensor_cores,
    unit_loops,
    unroll,
    value_names,
    vector_storage,
    vectorize,
    wide_values,
)
from labkit.recipes.defaults import complete
from labkit.schedules import Schedule

PASSES: tuple[tuple[str, Callable[[Module, Target], Module]], ...] = (
    ("unit loops", unit_loops.run),
    ("element size", element_size.run),
    ("tensor cores", tensor_cores.run),
    ("barriers", barriers.run),
    ("guards", guards.run),
    ("split barriers", split_barriers.run),
    ("wide values", wide_values.run),
    ("arithmetic", arithmetic.run),
    ("layout", layout.run),
    ("vectorize", vectorize.run),
    ("async copies", async_copies.run),
    ("vector storage", vector_storage.run),
    ("unroll", unroll.run),
    ("launch", launch.run),
    ("index width", index_width.run),
    ("divisions", divisions.run),
    ("loop limit", loop_limit.run),
    ("index names", index_names.run),
    ("value names", value_names.run),
)


@dataclass(frozen=True)
class Compiled:
    """A program, with the IR before lowering ("nest") and after each pass."""

    program: Program
    target: Target
    trace: dict[str, Module]
    schedule: Schedule | None = None


def _program(module: Module, emitter: Emitter) -> Program:
    source, line_steps = emitter.source()
    target, scalars = emitter.target, emitter.layout

    def extent(e: Expr) -> Extent:
        value = alg.fixed(e)
        return e if value is None else value

    def array(a: Argument) -> Array:
        image = Image(a.packing.axis, *map(extent, a.packing.image(a.buffer.shape))) if a.packing else None
        return Array(a.buffer.name, a.dtype, tuple(map(extent, a.buffer.shape)), a.role, image)

    def launch_of(kernel: Kernel) -> Launch:
        buffers = emitter.kernel_buffers[kernel.name]
        rest = [SCALARS] if scalars.route == "buffer" else [scalar.name for scalar in scalars.scalars]
        sizes = zip(kernel.extents(GROUP_AXES), kernel.group_shape, strict=True)
        return Launch(
            emitter.symbols("function", kernel.name),
            (*buffers, *rest),
            tuple(extent(alg.mul(groups, items)) for groups, items in sizes),
            kernel.group_shape,
            tuple(name for name, written in buffers.items() if written),
            int(sum(limits.footprint(buffer, target) for buffer in limits.declared(kernel, "local"))),
        )

    options = []
    if target.exact_divide and emitter.used & {"divide", "sqrt"}:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    if target.ptx and module.registers:
        options.append(f"-cl-nv-maxrregcount={module.registers}")
    status = [Array(STATUS, "int32", (4,), "status")] if STATUS in emitter.buffers else []
    return Program(
        target.language,
        source,
        (*map(array, module.arrays), *status),
        scalars.scalars,
        tuple(map(launch_of, module.kernels)),
        tuple(options),
        scalars.route,
        scalars.nbytes,
        module.requirements,
        line_steps,
        module.notes,
    )


def compile_module(module: Module, target: Target) -> Compiled:
    trace = {"nest": module}
    for name, run in PASSES:
        module = trace[name] = run(module, target)
        if name == "vectorize":
            limits.check_resources(module, target)
    used = limits.types_used(module)
    limits.check_types(used, target)
    emitter = backend_of(target).emitter(module, target, used)
    return Compiled(_program(module, emitter), target, trace)


def compile_schedule(s: Schedule, target: Target, wide: bool = False) -> Compiled:
    s = complete(s, target)
    return replace(compile_module(replace(loop_nest(s.plan, target), wide=wide), target), schedule=s)
