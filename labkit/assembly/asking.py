"""Asks the worker for the assembly of the program that a session times."""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from dataclasses import replace

from labkit.assembly.code import Assembly
from labkit.backends.driver import Device
from labkit.errors import BuildError, LabkitError
from labkit.measuring.session import Job
from labkit.runtime.binding import bind
from labkit.runtime.measurement import Measurement
from labkit.runtime.worker import SHARED_WORKER, TIMEOUT

FAILED_RUNS = ("crash", "timeout", "out of bounds", "flood")
_KEPT = 16
_known: OrderedDict[object, Assembly] = OrderedDict()
_filing = threading.Lock()


def check_gives_assembly(device: Device) -> None:
    target = device._target
    if device.api != "OpenCL" or not (target.ptx or (target.pocl and device.kind == "cpu")):
        why = "interprets a kernel" if device.kind == "simulator" else "keeps its machine code to itself"
        raise LabkitError(
            f"this driver gives no assembly: {device} {why}. Choose an OpenCL device of PoCL's or of NVIDIA's."
        )


def _with_starts(assembly: Assembly, job: Job, device: Device) -> Assembly:
    """A GPU's code is for one work-item, and a CPU's for one work-group."""
    starts: dict[str, int] = {}
    sizes = bind(job.program, job.case.values, device._target).global_sizes
    for launch, size in zip(job.program.launches, sizes, strict=True):
        group = math.prod(launch.local_size or ()) if device.kind == "cpu" else 1
        starts[launch.kernel] = starts.get(launch.kernel, 0) + math.prod(size) // group
    listings = (
        replace(listing, routines=tuple(replace(x, starts=starts.get(x.kernel, 1)) for x in listing.routines))
        for listing in assembly.listings
    )
    return replace(assembly, listings=tuple(listings))


def assembly_of(job: Job, device: Device, timeout: float = TIMEOUT) -> Assembly:
    """It takes its turn on the device, and nothing that it runs is timed or stored."""
    from labkit.assembly import nvidia, pocl  # their libraries take a moment to load

    check_gives_assembly(device)
    if not job.program.launches:
        raise LabkitError("this program launches no kernel, so it has no assembly.")
    key = device, job.key
    with _filing:
        if key in _known:
            _known.move_to_end(key)
            return _known[key]
    if device._target.ptx:
        found = SHARED_WORKER.call(device, {}, nvidia.read, job.program, timeout=timeout)
    else:
        for tables in (True, False):  # they may be what crashes PoCL's compiler
            found = SHARED_WORKER.call(
                device, job.case.values, pocl.read, job.program, tables, timeout=timeout
            )
            if not (isinstance(found, Measurement) and found.status == "crash"):
                break
    if isinstance(found, Measurement):
        raise no_assembly(found)
    assembly = _with_starts(found, job, device)
    with _filing:
        if not assembly.notes:  # what is missing may be installed next
            _known[key] = assembly
        while len(_known) > _KEPT:
            _known.popitem(last=False)
    return assembly


def no_assembly(failed: Measurement) -> LabkitError:
    if failed.status == "build error":
        return BuildError(failed.error)
    if failed.status in FAILED_RUNS:
        return LabkitError(f"there is no assembly without a run that ends well, and {failed.error}")
    return LabkitError(failed.error)
