"""What OpenCL and Vulkan both provide, and the parts of a run that are the same for both."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from labkit.codegen.program import STATUS, Array, Program
from labkit.errors import LabkitError
from labkit.runtime.binding import Binding
from labkit.runtime.devices import Device
from labkit.runtime.texels import from_texels, to_texels

_KEPT_BUILDS = 16


@dataclass
class Built:
    """A program that the driver has compiled. `feedback` is what the driver said of each kernel."""

    handle: Any
    log: str = ""
    kernels: dict[Any, Any] = field(default_factory=dict)
    feedback: dict[str, dict[str, int]] = field(default_factory=dict)


class Backend(ABC):
    """A device's context and queue. Memory is an opaque handle."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.builds = 0
        self._built: OrderedDict[tuple[str, tuple[str, ...]], Built] = OrderedDict()

    def build(self, program: Program) -> Built:
        """Programs with one source share one build, whatever their element types."""
        key = (program.source, program.options)
        if key not in self._built:
            self._built[key] = self._compile(program) if program.launches else Built(None)
            self.builds += 1
            while len(self._built) > _KEPT_BUILDS:
                self._built.popitem(last=False)
        self._built.move_to_end(key)
        return self._built[key]

    @abstractmethod
    def _compile(self, program: Program) -> Built: ...
    @abstractmethod
    def buffer(self, nbytes: int) -> Any: ...
    @abstractmethod
    def image(self, height: int, width: int, dtype: str) -> Any: ...
    @abstractmethod
    def write(self, memory: Any, data: Any) -> None: ...
    @abstractmethod
    def read(self, memory: Any, into: Any, offset: int = 0) -> None: ...
    @abstractmethod
    def copy(self, to: Any, source: Any) -> None: ...

    @abstractmethod
    def launch(
        self,
        built: Built,
        program: Program,
        binding: Binding,
        memory: Mapping[str, Any],
        scalars: Sequence[bytes],
    ) -> Any:
        """Starts every launch of a program, and gives a ticket for `seconds`."""

    @abstractmethod
    def seconds(self, ticket: Any) -> float:
        """Waits, then gives the device's time from the first launch's start to the last one's end."""

    def wait_until_running(self, ticket: Any) -> None:  # noqa: B027
        """Returns once the driver has no more compiling to do for a ticket. Most have none after a build."""

    def resolve(self, built: Built, program: Program) -> Program:
        """The program with its arguments matched to the kernel's own parameters, if it asks for that."""
        return program

    def allocate(self, array: Array, binding: Binding) -> Any:
        if array.image:
            height, width = binding.images[array.name]
            return self.image(max(height, 1), max(width, 1), array.dtype)
        # An empty axis counts as 1, so that the stand-in for a bad index has somewhere to land.
        return self.buffer(
            math.prod(max(n, 1) for n in binding.shapes[array.name]) * np.dtype(array.dtype).itemsize
        )

    def put(self, array: Array, memory: Any, data: Any) -> None:
        data = np.asarray(data, dtype=array.dtype, order="C")
        if data.size:
            self.write(memory, to_texels(data, array.image.axis) if array.image else data)

    def get(self, array: Array, memory: Any, binding: Binding, into: Any = None) -> Any:
        shape = binding.shapes[array.name]
        if array.image and math.prod(shape):
            texels = np.empty((*binding.images[array.name], 4), array.dtype)
            self.read(memory, texels)
            result = from_texels(texels, shape, array.image.axis)
        else:
            direct = into is not None and into.flags.c_contiguous and into.dtype.isnative
            result = into if direct else np.empty(shape, array.dtype)
            if result.size:
                self.read(memory, result)
        if into is None or into is result:
            return result
        into[...] = result
        return into

    def check_status(self, memory: Mapping[str, Any]) -> None:
        """Raises if an index that is tested at run time was out of range."""
        if STATUS in memory:
            status = np.empty(4, np.int32)
            self.read(memory[STATUS], status)
            if status[0]:
                raise LabkitError(
                    f"the index {status[1]} is out of range for an axis of {status[2]} elements. Nothing was "
                    "touched out of bounds. Correct the indices, or clamp them with minimum and maximum."
                )
