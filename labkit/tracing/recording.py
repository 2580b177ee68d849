"""Runs the copy that has probes, on a few work-groups of each launch. `record` is what runs inside the worker."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from labkit.backends.driver import Device
from labkit.backends.opencl.driver import OpenCLDriver
from labkit.backends.opencl.images import image_format
from labkit.backends.opencl.samplers import SAMPLER, SAMPLER_TYPE
from labkit.errors import BuildError, LabkitError
from labkit.ir.program import SCALARS, Array, Launch, Program
from labkit.ir.symbol import label_of
from labkit.runtime.bench import DeviceData, LoadedProgram
from labkit.runtime.binding import pack_scalars
from labkit.runtime.measurement import Measurement
from labkit.runtime.worker import SHARED_WORKER
from labkit.tracing import sampling
from labkit.tracing.instrumenting import instrumented
from labkit.tracing.pointers import Declared
from labkit.tracing.trace import ACCESSES, OUTSIDE, RECORD, LaunchTrace, Trace, TracedArray

_LOG, _STAMP = "#log", "#stamp"
_DEEPEST_CALLS = 10_000  # a sum of many terms is a deep tree


@dataclass(frozen=True)
class Wanted:
    """By default, a sample of the groups. `every` asks for all of them, if the launch is not too large for that.

    `only` is the number of one launch, and the id of one group in it.
    """

    records: int = 1 << 19
    every: bool = False
    only: tuple[int, tuple[int, ...]] | None = None


class _Recorder:
    def __init__(self, bench: LoadedProgram, wanted: Wanted) -> None:
        self.bench, self.wanted, self.driver = bench, wanted, bench.driver
        program = bench.program
        assert isinstance(self.driver, OpenCLDriver)
        packed = zip(program.scalars, pack_scalars(program, bench.binding, bench.data.values), strict=True)
        samplers = (np.frombuffer(raw, SAMPLER)[0] for scalar, raw in packed if scalar.dtype == SAMPLER_TYPE)
        normalized = frozenset(bool(sampler["normalized_coords"]) for sampler in samplers)
        self.copy = instrumented(
            program.source, program.options, self.driver.device_macros(program), normalized
        )
        options = tuple(option for option in program.options if option != "-Werror")
        self.program = replace(program, source=self.copy.source, options=options)
        try:
            self.built = self.driver.build(self.program)
        except BuildError as error:
            raise LabkitError(f"the kernel cannot be traced. With its probes, {error}") from None
        self.untraced = dict(self.copy.untraced)
        self.arrays = {array.name: array for array in program.arrays}

    def shape_of(self, number: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """A launch's group and grid."""
        size = self.bench.binding.global_sizes[number]
        given = self.program.launches[number].local_size
        group = given or sampling.assumed_group(size, self.driver.device._target.max_items)
        return group, tuple(n // items for n, items in zip(size, group, strict=True))

    def _argument(self, name: str, declared: Declared) -> TracedArray:
        space = declared.space
        if name == SCALARS:
            return TracedArray(name, space, (self.program.scalar_bytes,), 1)
        binding, size = self.bench.binding, np.dtype(self.arrays[name].dtype).itemsize
        shape = binding.shapes[name]
        if space == "texture":
            channels = len(image_format(self.arrays[name])[1])
            return TracedArray(
                label_of(name), space, binding.images[name], size * channels, channels=channels
            )
        nbytes = math.prod(shape) * size
        if declared.element_bytes and nbytes % declared.element_bytes == 0:  # local memory is given in bytes
            shape, size = (nbytes // declared.element_bytes,), declared.element_bytes
        return TracedArray(label_of(name), space, shape, size)

    def _arrays(self, launch: Launch) -> dict[int, TracedArray]:
        return {
            number: TracedArray(x.name, x.space, x.shape, x.element_bytes, x.line)
            if x.position is None
            else self._argument(launch.args[x.position], x)
            for number, x in enumerate(self.copy.arrays)
            if x.kernel == launch.kernel or (x.position is None and x.space == "constant")
        }

    def _reached(self, launch: Launch, but_for: str) -> set[str]:
        """The global arrays that a launch may touch, but for by one kind of access."""
        kernel = self.copy.kernels[launch.kernel]
        probes = [self.copy.probes[number] for number in kernel.probes]
        reached = {number for x in probes if x.kind != but_for for number in x.arrays}
        return {
            launch.args[x.position]
            for number, x in enumerate(self.copy.arrays)
            if x.kernel == launch.kernel and x.position is not None and x.space == "global"
            if number in reached or kernel.lines & self.untraced.keys()
        }

    def may_change_an_input(self) -> bool:
        written = {name for launch in self.program.launches for name in self._reached(launch, but_for="read")}
        return any(self.arrays[name].role == "input" for name in written & self.arrays.keys())

    def _reread(self, launch: Launch) -> list[Array]:
        """The arrays that a launch may both write and read. A second run must find them as the first did."""
        names = self._reached(launch, but_for="write") & self._reached(launch, but_for="read")
        names |= {name for name in launch.args if launch.args.count(name) > 1}
        return [x for x in self.program.arrays if x.name in names and x.role != "input" and not x.image]

    def _run(self, launch: Launch, group: tuple[int, ...], groups: int, log: Any) -> None:
        """Fills the log."""
        driver, arrays = self.driver, self.bench.arrays
        kept = {array.name: driver.allocate(array, self.bench.binding) for array in self._reread(launch)}
        for name, memory in kept.items():
            driver.copy(memory, arrays[name].memory)
        buffer = driver.buffer(log.nbytes)
        driver.write(buffer, log)
        probed = replace(launch, args=(_LOG, _STAMP, *launch.args), local_size=group)
        self.bench.run_part(
            self.built, probed, (groups * group[0], *group[1:]), {_LOG: buffer, _STAMP: bytes(8)}
        )
        driver.read(buffer, log)
        for name, memory in kept.items():
            driver.copy(arrays[name].memory, memory)

    def _name_images(self, records: Any, probe: Any, arrays: Mapping[int, TracedArray]) -> Any:
        """An image has no address, so the source must tell. Gives which records that leaves with no array."""
        lost = np.zeros(len(records), bool)
        for number, own in enumerate(self.copy.probes):
            if own.space == "texture" and (made := probe == number).any():
                first, *others = (array for array in own.arrays if array in arrays)
                records["array"][made] = first
                if others:
                    self.untraced[own.line] = "where a function is given more than one image"
                    lost |= made
        return lost

    def trace(self, number: int, times: float, most_records: int) -> LaunchTrace:
        launch, layout = self.program.launches[number], self.copy.layout
        group, grid = self.shape_of(number)
        items, arrays = math.prod(group), self._arrays(launch)
        groups, weights = sampling.groups(grid, items, layout.words, self.wanted.every)
        if self.wanted.only:
            groups, weights = np.array([self.wanted.only[1]]), np.array([float(math.prod(grid))])
        sizes = {n: array.nbytes for n, array in arrays.items() if not array.line}
        passes = sampling.most_passes(len(groups) * items, self.driver.device.kind == "gpu")
        rows = layout.rows(groups, grid, items, sizes, passes)
        self._run(launch, group, len(groups), counted := rows.copy())
        counts = layout.counts(counted)
        room = sampling.room(counts, most_records)
        self._run(launch, group, len(groups), log := layout.with_room(rows, counts, room))
        records, room = log[rows.size :].view(RECORD), room.reshape(-1)
        filled = np.flatnonzero(room)
        owner = filled.repeat(room[filled])
        slot = np.arange(len(owner)) - (np.cumsum(room[filled], dtype=np.int64) - room[filled]).repeat(
            room[filled]
        )
        early = (room[owner] == counts.reshape(-1)[owner]) | (slot < (room[owner] + 1) // 2)
        item, probe = (part.astype(np.int32) for part in np.divmod(owner, layout.probes))
        # A kernel with a race may take another path in the second run.
        made = (records["order"] > 0) & ~self._name_images(records, probe, arrays)
        return LaunchTrace(
            number=number,
            kernel=launch.kernel,
            line=self.copy.kernels[launch.kernel].line,
            times=times,
            group=group,
            grid=grid,
            groups=groups,
            weights=weights,
            probes=self.copy.probes,
            arrays=arrays,
            private=self.copy.kernels[launch.kernel].private,
            counts=counts,
            records=records[made],
            item=item[made],
            probe=probe[made],
            early=early[made],
            cut=tuple(self.copy.probes[loop].line for loop in layout.cut(counted)),
        )

    def launches(self) -> list[LaunchTrace]:
        """A later launch reads what the earlier ones wrote, so those also run whole, unless one overruns."""
        sizes, only = self.bench.binding.global_sizes, self.wanted.only
        running = [number for number, size in enumerate(sizes) if min(size)]
        chosen = sampling.launches([self.program.launches[number].kernel for number in running])
        times = {only[0]: 1.0} if only else {running[n]: each for n, each in chosen.items()}
        found = []
        for number in running:
            if number in times:
                found.append(self.trace(number, times[number], self.wanted.records // len(times)))
            if number >= max(times) or (found and (found[-1].records["flags"] & OUTSIDE).any()):
                break
            self.bench.run_part(self.bench.built, self.program.launches[number], sizes[number], {})
        return found


def record(running: Callable[[bool], object], data: DeviceData, program: Program, wanted: Wanted) -> Trace:
    sys.setrecursionlimit(_DEEPEST_CALLS)
    bench = LoadedProgram(data, program, running)
    bench.load(data.values)
    bench.restore()
    recorder = _Recorder(bench, wanted)
    if recorder.may_change_an_input():
        data.arrays = {}  # the next program gets fresh copies
    launches, program = recorder.launches(), bench.program
    kernels = [recorder.copy.kernels[launch.kernel] for launch in launches]
    made = {int(probe) for launch in launches for probe in np.flatnonzero(launch.runs)}
    accesses = {n: x.line for n, x in enumerate(recorder.copy.probes) if x.kind in ACCESSES}
    unreached = {
        line for n, line in accesses.items() if n not in made and any(n in x.probes for x in kernels)
    }
    return Trace(
        source=program.source,
        launches=tuple(launches),
        launched=tuple((launch.kernel, recorder.shape_of(n)[1]) for n, launch in enumerate(program.launches)),
        untraced={
            line: why for line, why in recorder.untraced.items() if any(line in x.lines for x in kernels)
        },
        unreached=tuple(sorted(unreached)),
        hidden_barriers=recorder.copy.hidden_barriers,
        assumed_groups=any(launch.local_size is None for launch in program.launches),
        doubles_given=any(x.dtype in ("float64", "complex128") for x in program.arrays),
        feedback=bench.built.feedback,
    )


def trace_of(program: Program, values: Mapping[str, Any], device: Device, wanted: Wanted = Wanted()) -> Trace:
    """Of any program in OpenCL C that the device can build."""
    found: Trace | Measurement = SHARED_WORKER.call(device, values, record, program, wanted)
    if isinstance(found, Measurement):
        failed = found.status not in ("refused", "build error")
        raise LabkitError(f"{'the kernel could not be traced: ' * failed}{found.error}")
    return found
