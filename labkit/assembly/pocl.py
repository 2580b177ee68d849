"""Gets PoCL's machine code for a launch. This runs in the worker, since PoCL compiles only when it launches."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

import pyopencl as cl

from labkit.assembly.code import Assembly, Listing, Routine, for_line_tables, with_lines, with_lines_of_calls
from labkit.assembly.elf import MAGIC, disassembled, opened, stubs_of
from labkit.assembly.matching import with_matched_lines
from labkit.assembly.pocl_images import go_betweens
from labkit.backends.driver import Device
from labkit.backends.opencl.driver import OpenCLDriver
from labkit.errors import BuildError, LabkitError
from labkit.ir.program import Program
from labkit.runtime.bench import DeviceData, LoadedProgram
from labkit.runtime.binding import bind
from labkit.runtime.measurement import Measurement

# A binary holds the files of PoCL's cache: for each, a path, a length and the contents.
_OBJECT = re.compile(rb"/([^/\0]+)/(\d+-\d+-\d+[\w-]*)/[^/\0]+\.so(.{4})(?=" + MAGIC + rb")", re.DOTALL)
_ANY_GROUP = "0-0-0"
# Without this, PoCL 3's twin would split the 512-bit vectors that the function which runs keeps whole.
_WHOLE_VECTORS = """#pragma clang attribute push(__attribute__((min_vector_width(512))), apply_to = function)
%s

#pragma clang attribute pop
"""
_Objects = dict[tuple[str, str], bytes]  # by the kernel, and the launch that it is specialised for


class _Overrun(Exception):
    pass


def _launched(
    data: DeviceData, program: Program, running: Callable[[bool], object]
) -> tuple[Program, _Objects]:
    bench = LoadedProgram(data, program, running)
    bench.load(data.values)
    bench.set_guards(0)
    bench.run()
    if overrun := bench.overrun(0):
        raise _Overrun(overrun)
    binary = bench.built.handle.get_info(cl.program_info.BINARIES)[0]
    return bench.program, {
        (found[1].decode(), found[2].decode()): binary[found.end() :][: int.from_bytes(found[3], "little")]
        for found in _OBJECT.finditer(binary)
    }


def _alone_in_the_cache(program: Program, device: Device, values: Mapping[str, Any]) -> Program:
    """PoCL files a build under its options, with every group size that it has ever been launched in.

    With an option that names the launch, the only specialised code there is what this launch runs, even if
    the driver chose the group size. The option names the text too, since PoCL's own key ignores its layout.
    """
    target = device._target
    sizes = bind(program, values, target).global_sizes, [launch.local_size for launch in program.launches]
    named = ascii((program.source, sizes, target.compute_units, target.max_items))
    option = f"-DLABKIT_LAUNCH_{hashlib.sha256(named.encode()).hexdigest()[:16]}"
    return replace(program, options=(*program.options, option))


def _calls_its_twin(kernel: str, data: bytes) -> bool:
    """An object has the work-group function, which runs, and a twin that takes its arguments in registers.

    The first is mostly a copy of the twin, optimised again; but at times it only calls it.
    """
    return f"_pocl_kernel_{kernel}" in stubs_of(opened(data)).values()


def _with_tables(program: Program, device: Device, timed: _Objects) -> Program:
    program = for_line_tables(program, "-g")
    program = replace(program, source=go_betweens(program.source) + program.source)
    called = (
        _calls_its_twin(kernel, data) for (kernel, variant), data in timed.items() if variant != _ANY_GROUP
    )
    if device.driver.startswith("PoCL 3.") and not any(called):
        return replace(program, source=_WHOLE_VECTORS % program.source)
    return program


def _routine(kernel: str, variant: str, timed: bytes, rebuilt: bytes) -> tuple[str, Routine]:
    twin, entry = f"_pocl_kernel_{kernel}", f"_pocl_kernel_{kernel}_workgroup"
    group = "any size" if variant == _ANY_GROUP else " × ".join(variant.split("-")[:3])
    machine, code = disassembled(timed, entry)
    _, other = disassembled(rebuilt, entry)
    has_lines = any(each.places for each in takewhile(lambda each: not each.starts_function, other[1:]))
    if not (has_lines or _calls_its_twin(kernel, rebuilt)):  # PoCL 3 has a line table only for the twin
        other = disassembled(rebuilt, twin)[1] if f"{twin}\0".encode() in rebuilt else ()
    routine = with_lines(Routine(kernel, code, f"a whole work-group of {group}"), other)
    if not routine.is_linked:
        routine = replace(routine, instructions=with_matched_lines(code, other), matched=True)
    return machine, replace(routine, instructions=with_lines_of_calls(routine.instructions))


def read(
    running: Callable[[bool], object], given: DeviceData, program: Program, tables: bool
) -> Assembly | Measurement:
    device, values = given.driver.device, given.values
    # A driver of its own builds afresh, from PoCL's cache: a build keeps the first binary that it is asked for.
    data = DeviceData(OpenCLDriver(device), values)
    alone = _alone_in_the_cache(program, device, values)
    try:
        program, timed = _launched(data, program, running)
        try:
            _, rebuilt = _launched(data, _with_tables(alone, device, timed) if tables else alone, running)
        except BuildError:
            _, rebuilt = _launched(data, alone, running)
    except _Overrun as error:
        return Measurement("out of bounds", error=str(error))  # this retires the worker
    if not timed:
        raise LabkitError(
            "this PoCL's binaries hold no ELF objects, so there is no assembly. Use PoCL on Linux."
        )
    machine, routines = "", []
    for kernel in dict.fromkeys(launch.kernel for launch in program.launches):
        variants = [variant for name, variant in rebuilt if name == kernel and variant != _ANY_GROUP]
        for variant in variants or [_ANY_GROUP]:
            machine, routine = _routine(kernel, variant, timed[kernel, variant], rebuilt[kernel, variant])
            routines.append(routine)
    return Assembly((Listing(machine, tuple(routines)),))
