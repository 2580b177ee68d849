"""Runs a program in the caller's process, on numpy arrays or on `pyopencl.array` without a copy."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cla

from labkit.codegen.program import STATUS, Array, Program
from labkit.errors import LabkitError
from labkit.runtime.backend import Backend
from labkit.runtime.binding import Binding, bind, pack_scalars
from labkit.runtime.devices import Device, opencl_devices
from labkit.runtime.opencl import OpenCL

# A kernel's arguments are set one by one before its launch, so two threads must not interleave.
_LAUNCHING = threading.Lock()
_KEPT_RUNNERS = 16
_RUNNERS: dict[tuple[int, int, int], tuple[Runner, Program, Device]] = {}


def backend_for(device: Device, queue: Any = None) -> Backend:
    """One for each device, and one for each queue that a caller's arrays bring."""
    return _backend(device, queue)


@lru_cache(maxsize=16)
def _backend(device: Device, queue: Any) -> Backend:
    if device.api == "OpenCL":
        if queue is not None and queue.device != opencl_devices()[device]:
            raise LabkitError(
                f"these arrays are on {queue.device.name}, but the kernel is for {device.name}. Pass device=."
            )
        return OpenCL(device, queue)
    if queue is not None:
        raise LabkitError("Vulkan cannot read a pyopencl array. Pass a numpy array, from .get().")
    from labkit.runtime.vulkan import Vulkan

    return Vulkan(device)


class Runner:
    """Calls one program again and again. What depends only on shapes is worked out once."""

    def __init__(self, program: Program, device: Device, queue: Any = None) -> None:
        self.backend, self.queue = backend_for(device, queue), queue
        self.built = self.backend.build(program)
        self.program = program = self.backend.resolve(self.built, program)
        self.results = program.results
        self._is_array = {array.name for array in program.arrays}
        # Scalars that decide a launch, or whether it is allowed.
        self._deciding = {
            s.name
            for s in program.scalars
            if s.is_size or (program.requirements or program.peaks) and "int" in s.dtype
        }
        self._key: object = None
        self._binding = Binding({}, {}, {}, ())
        self._own: dict[str, Any] = {}

    def _bind(self, values: Mapping[str, Any]) -> None:
        try:
            key = [
                (n, v.shape, v.dtype) if n in self._is_array else (n, n in self._deciding and int(v))
                for n, v in values.items()
            ]
        except (AttributeError, TypeError, ValueError):
            key = None  # bind says what is wrong
        if key is None or key != self._key:
            self._key = None
            self._binding = bind(self.program, values, self.backend.device._target)
            scratch = (
                array for array in self.program.arrays if array.role in ("temporary", "local", "status")
            )
            self._own = {array.name: self.backend.allocate(array, self._binding) for array in scratch}
            self._key = key

    def _on_device(self, array: Array, given: Any) -> Any:
        """The memory of a pyopencl array; a copy if the array starts part-way into it."""
        if array.image or not given.flags.c_contiguous:
            need = "a numpy array, since it is a texture" if array.image else "contiguous, in C order"
            raise LabkitError(f"the pyopencl array for {array.name} must be {need}.")
        if given.context != self.queue.context:
            raise LabkitError(
                f"{array.name} is in another OpenCL context than the other arrays. Use one context."
            )
        if given.queue is not None and given.queue != self.queue:
            given.queue.finish()
        if given.size and not given.offset:
            return given.base_data
        memory = self.backend.allocate(array, self._binding)
        if given.size:
            cl.enqueue_copy(
                self.queue, memory, given.base_data, src_offset=given.offset, byte_count=given.nbytes
            )
        return memory

    def __call__(self, values: Mapping[str, Any]) -> list[Any]:
        """Gives the arrays that the program writes. With pyopencl arrays it returns without waiting."""
        try:
            with _LAUNCHING:
                return self._run(dict(values))
        except cl.Error as error:
            raise LabkitError(
                f"the driver could not run the kernel: {error}. Try kernel.measure(), which isolates it."
            ) from None

    def _run(self, values: dict[str, Any]) -> list[Any]:
        self._bind(values)
        backend, binding, memory = self.backend, self._binding, dict(self._own)
        for array in self.program.arrays:
            name = array.name
            if name in memory:
                continue
            given = values.get(name)
            if given is None and self.queue is not None and not array.image:
                given = values[name] = cla.Array(self.queue, binding.shapes[name], array.dtype)
            if isinstance(given, cla.Array):
                plain = (
                    given.queue is self.queue and given.size and not given.offset and given.flags.c_contiguous
                )
                memory[name] = given.base_data if plain and not array.image else self._on_device(array, given)
                continue
            if (
                array.role != "input"
                and given is not None
                and not (isinstance(given, np.ndarray) and given.flags.writeable)
            ):
                raise LabkitError(f"the kernel writes {name}, but that array is read-only. Pass a copy.")
            memory[name] = backend.allocate(array, binding)
            if array.role != "output":
                backend.put(array, memory[name], given)
        if self.queue is not None and len(set(map(id, memory.values()))) < len(memory):
            self._refuse_overlap(memory)
        if STATUS in memory:
            backend.write(memory[STATUS], np.zeros(4, np.int32))
        backend.launch(self.built, self.program, binding, memory, pack_scalars(self.program, binding, values))
        backend.check_status(memory)
        return [self._result(array, memory[array.name], values.get(array.name)) for array in self.results]

    def _refuse_overlap(self, memory: Mapping[str, Any]) -> None:
        for array in () if self.program.handwritten else self.results:
            for name, other in memory.items():
                if name != array.name and other is memory[array.name]:
                    raise LabkitError(
                        f"{array.name} is written while {name}, the same array, is read. Pass a separate one."
                    )

    def _result(self, array: Array, memory: Any, given: Any) -> Any:
        if not isinstance(given, cla.Array):
            return self.backend.get(array, memory, self._binding, given)
        own: Any = given.base_data
        if memory is not own and given.size:
            cl.enqueue_copy(self.queue, own, memory, dst_offset=given.offset, byte_count=given.nbytes)
        if given.queue is not self.queue:
            self.queue.finish()
        return given


def runner_for(program: Program, device: Device, queue: Any) -> Runner:
    """The program's runner for a queue. Programs are told apart by identity, which is quick."""
    key = id(program), id(device), id(queue)
    if key not in _RUNNERS:
        for oldest in list(_RUNNERS)[:-_KEPT_RUNNERS]:
            _RUNNERS.pop(oldest, None)
        _RUNNERS[key] = Runner(program, device, queue), program, device
    return _RUNNERS[key][0]


def queue_of(values: Mapping[str, Any]) -> Any:
    """The queue of the first pyopencl array among the arguments, if any."""
    for name, value in values.items():
        if isinstance(value, cla.Array):
            if value.queue is None:
                raise LabkitError(
                    f"the pyopencl array for {name} has no queue. Pass it with .with_queue(queue)."
                )
            return value.queue
    return None
