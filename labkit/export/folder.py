"""Writes a kernel to a folder that runs without labkit."""

from __future__ import annotations

import inspect
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from labkit.backends import storage
from labkit.backends.driver import Device
from labkit.backends.opencl.images import image_format
from labkit.backends.opencl.objects import copy_image, new_image, new_sampler
from labkit.backends.opencl.old_pocl import name_processor
from labkit.backends.opencl.samplers import SAMPLER_TYPE
from labkit.backends.opencl.second_build import for_second_build
from labkit.backends.opencl.target import takes_opencl
from labkit.errors import LabkitError
from labkit.export import standalone
from labkit.ir.program import SCALARS, Image
from labkit.measuring.session import Job
from labkit.runtime.binding import bind, pack_scalars
from labkit.runtime.cases import Expected
from labkit.runtime.comparison import RULES, poison
from labkit.runtime.direct import driver_for
from labkit.schedules import Schedule

FORMAT = 1
_FILES = ("launch.json", "kernel.cl", "schedule.txt", "run.py", "data.npz")


def _in_full(expected: Expected, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """The values and the tolerance of every element. Outside a sample, anything goes."""
    if expected.at is None:
        return expected.values, expected.tolerance
    tolerance = np.float32(0) if expected.tolerance is None else expected.tolerance
    values, allowed = np.zeros(shape, expected.values.dtype), np.full(shape, np.inf, tolerance.dtype)
    values[np.ix_(*expected.at)] = expected.values
    allowed[np.ix_(*expected.at)] = tolerance
    return values, allowed


def _script() -> str:
    """`standalone`, with the source of the functions that it takes from labkit in place of their imports."""
    before, *_, after = re.split(r"from labkit.*\n", inspect.getsource(standalone))
    carried = (new_image, new_sampler, copy_image, name_processor, for_second_build, *RULES)
    functions = "".join(f"\n{inspect.getsource(f)}\n" for f in carried)
    return f"{before}{functions.rstrip()}\n{after}"


def export(folder: Path, job: Job, device: Device, schedule: Schedule | None) -> Path:
    program, case = job.program, job.case
    if not takes_opencl(device._target):
        raise LabkitError("export writes a pyopencl script, so it needs a kernel built for an OpenCL device.")
    if program.by_signature:
        driver = driver_for(device)
        program = driver.resolve(driver.build(program), program)
    binding = bind(program, case.values, device._target)
    packed = pack_scalars(program, binding, case.values)
    check = case.check
    wanted = {**check.sets[0].expected, **check.reviewed}
    data: dict[str, Any] = {}
    arrays = []
    for number, array in enumerate(program.arrays):

        def laid_out(values: Any, array: Any = array) -> Any:
            values = np.broadcast_to(values, binding.shapes[array.name])
            packed = isinstance(array.image, Image)
            return storage.to_texels(values, array.image.axis) if packed else np.array(values, order="C")

        shape = binding.shapes[array.name]
        if array.role == "output" or array.name in check.outputs:
            data[f"initial_{number}"] = laid_out(poison(shape, array.dtype, 0))
        elif array.name in case.values:
            data[f"initial_{number}"] = laid_out(storage.as_stored(case.values[array.name], array.dtype))
        if (expected := wanted.get(array.name)) and expected.values.size:
            values, tolerance = _in_full(expected, shape)
            data[f"expected_{number}"] = laid_out(values)
            data |= {} if tolerance is None else {f"tolerance_{number}": laid_out(tolerance)}
        image = binding.images.get(array.name)
        arrays.append(
            {"name": array.name, "role": array.role, "dtype": array.dtype, "shape": shape, "image": image}
            | ({"image_format": image_format(array)} if array.image else {})
        )
    scalars = [
        {"name": s.name, "dtype": s.dtype if s.dtype == SAMPLER_TYPE else s.stored, "bytes": raw.hex()}
        for s, raw in zip(program.scalars, packed, strict=True)
    ]
    launches = [
        {"kernel": launch.kernel, "args": launch.args, "global_size": size, "local_size": launch.local_size}
        for launch, size in zip(program.launches, binding.global_sizes, strict=True)
    ]
    scalar_buffer = {"name": SCALARS, "size": program.scalar_bytes} if program.route == "buffer" else None
    description = {
        "format": FORMAT,
        "device": device.name,
        "knobs": job.setting,
        "options": program.options,
        "doubt": next((expected.doubt for expected in wanted.values() if expected.doubt), None),
        "arrays": arrays,
        "scalars": scalars,
        "scalar_buffer": scalar_buffer,
        "launches": launches,
    }
    files = {"kernel.cl": program.source, "launch.json": json.dumps(description, indent=1) + "\n"}
    files["run.py"] = _script()
    files |= {"schedule.txt": f"{schedule}\n"} if schedule else {}
    if not (folder / "launch.json").exists():
        for name in _FILES:
            if (folder / name).exists():
                raise LabkitError(
                    f"{folder / name} exists, and is not from an earlier export. Choose another folder."
                )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _FILES:  # nothing of an earlier export stays, since it would describe another kernel
            (folder / name).unlink(missing_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
        np.savez(folder / "data.npz", **data)
    except OSError as error:
        raise LabkitError(f"{folder} cannot be written: {error.strerror}.") from None
    return folder
