"""Writes a kernel to a folder that runs without labkit."""

from __future__ import annotations

import inspect
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from labkit.codegen.program import SCALARS
from labkit.errors import LabkitError
from labkit.runtime import texels
from labkit.runtime.binding import bind, pack_scalars
from labkit.runtime.devices import Device
from labkit.runtime.direct import backend_for
from labkit.scheduling.schedule import Schedule
from labkit.tuning import standalone
from labkit.tuning.session import Job

FORMAT = 1


def export(folder: Path, job: Job, device: Device, schedule: Schedule | None) -> Path:
    program, case = job.program, job.case
    if program.language != "opencl":
        raise LabkitError("export writes a pyopencl script, so it needs a kernel built for an OpenCL device.")
    if program.by_signature:
        backend = backend_for(device)
        program = backend.resolve(backend.build(program), program)
    binding = bind(program, case.values, device._target)
    packed = pack_scalars(program, binding, case.values)
    data: dict[str, Any] = {}
    arrays = []
    for number, array in enumerate(program.arrays):

        def laid_out(values: Any, array: Any = array) -> Any:
            values = np.broadcast_to(values, binding.shapes[array.name])
            return texels.to_texels(values, array.image.axis) if array.image else np.array(values, order="C")

        if array.name in case.values:
            data[f"initial_{number}"] = laid_out(np.asarray(case.values[array.name], array.dtype))
        if expected := case.expected.get(array.name):
            data.setdefault(f"initial_{number}", laid_out(expected.poison()))
            data[f"expected_{number}"] = laid_out(expected.values)
            tolerance = 0 if expected.tolerance is None else expected.tolerance
            data[f"tolerance_{number}"] = laid_out(
                np.where(True if expected.mask is None else expected.mask, tolerance, np.inf)
            )
        image = binding.images.get(array.name)
        arrays.append(
            {
                "name": array.name,
                "role": array.role,
                "dtype": array.dtype,
                "shape": binding.shapes[array.name],
                "image": image,
            }
        )
    scalars = [
        {"name": s.name, "dtype": s.stored, "bytes": raw.hex()}
        for s, raw in zip(program.scalars, packed, strict=True)
    ]
    description = {
        "format": FORMAT,
        "device": device.name,
        "knobs": job.setting,
        "options": program.options,
        "arrays": arrays,
        "scalars": scalars,
        "scalar_buffer": {"name": SCALARS, "size": program.scalar_bytes}
        if program.route == "buffer"
        else None,
        "launches": [
            {
                "kernel": launch.kernel,
                "args": launch.args,
                "global_size": size,
                "local_size": launch.local_size,
            }
            for launch, size in zip(program.launches, binding.global_sizes, strict=True)
        ],
    }
    files = {"kernel.cl": program.source, "launch.json": json.dumps(description, indent=1) + "\n"}
    files |= {"schedule.txt": f"{schedule}\n"} if schedule else {}
    if not (folder / "launch.json").exists():
        for name in (*files, "run.py", "data.npz"):
            if (folder / name).exists():
                raise LabkitError(
                    f"{folder / name} exists, and is not from an earlier export. Choose another folder."
                )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
        np.savez(folder / "data.npz", **data)
        shutil.copyfile(inspect.getfile(standalone), folder / "run.py")
    except OSError as error:
        raise LabkitError(f"{folder} cannot be written: {error.strerror}.") from None
    return folder
