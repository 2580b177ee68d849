"""Runs and checks the kernel in this folder. It needs only numpy and pyopencl, and ml_dtypes for bfloat16.

    python run.py [part of a device's name]

launch.json describes the arguments and launches. data.npz holds inputs and expected results by the
array's position there; for an image they are already packed as texels. A result with no tolerance must match in
every bit.
"""

from __future__ import annotations

import json
import re  # noqa: F401  (for_second_build needs it, once it is written out here)
import sys
from collections.abc import Sequence  # noqa: F401  (for new_image, likewise)
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from labkit.backends.opencl.objects import copy_image, new_image, new_sampler
from labkit.backends.opencl.old_pocl import name_processor
from labkit.backends.opencl.second_build import for_second_build
from labkit.runtime.comparison import differences


def allocate(context: Any, array: dict[str, Any]) -> Any:
    if array["role"] == "local":
        return cl.LocalMemory(array["shape"][0])
    if array["image"]:
        return new_image(context, array["image"], *array["image_format"])
    return cl.Buffer(
        context,
        cl.mem_flags.READ_WRITE,
        max(int(np.prod(array["shape"])), 1) * np.dtype(array["dtype"]).itemsize,
    )


def copy(queue: Any, to: Any, source: Any) -> None:
    if isinstance(to, cl.Image) or isinstance(source, cl.Image):
        copy_image(queue, to, source)
    else:
        cl.enqueue_copy(queue, to, source)


def main() -> int:
    folder = Path(__file__).parent
    plan, data = json.loads((folder / "launch.json").read_text()), np.load(folder / "data.npz")
    if any(array["dtype"] == "bfloat16" for array in plan["arrays"]):
        import ml_dtypes  # noqa: F401  (it teaches numpy the name)
    devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    wanted = (sys.argv[1] if sys.argv[1:] else plan["device"]).lower()
    device = next((d for d in devices if wanted in d.name.lower()), None if sys.argv[1:] else devices[0])
    if device is None:
        sys.exit(f"No device matches {wanted!r}. There are: {', '.join(d.name for d in devices)}.")
    name_processor(device)
    context = cl.Context([device])
    queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    source = (folder / "kernel.cl").read_text(encoding="utf-8")
    program = cl.Program(context, source).build(plan["options"])
    if ptx := for_second_build(source, program):
        program = cl.Program(context, [device], [ptx]).build(plan["options"])

    values: dict[str, Any] = {scalar["name"]: bytes.fromhex(scalar["bytes"]) for scalar in plan["scalars"]}
    for scalar in plan["scalars"]:
        if scalar["dtype"] == "sampler_t":
            values[scalar["name"]] = new_sampler(context, values[scalar["name"]])
    if block := plan["scalar_buffer"]:
        packed = b"".join(values.values()).ljust(block["size"], b"\0")
        values[block["name"]] = cl.Buffer(
            context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=packed
        )
    values |= {array["name"]: allocate(context, array) for array in plan["arrays"]}
    launches = [launch for launch in plan["launches"] if min(launch["global_size"]) > 0]
    kernels = {name: cl.Kernel(program, name) for name in {launch["kernel"] for launch in launches}}

    for _ in range(2):  # the first run may include compiling
        for number, array in enumerate(plan["arrays"]):
            if f"initial_{number}" in data and data[f"initial_{number}"].size:
                copy(queue, values[array["name"]], data[f"initial_{number}"])
        events = [
            kernels[x["kernel"]](queue, x["global_size"], x["local_size"], *map(values.get, x["args"]))
            for x in launches
        ]
        queue.finish()

    verdict, through_image = "unchecked", any(array["image"] for array in plan["arrays"])
    for number, array in enumerate(plan["arrays"]):
        if f"expected_{number}" in data:
            expected, verdict = data[f"expected_{number}"], "inconclusive" if plan["doubt"] else "correct"
            if expected.dtype == "V2":  # as which an .npz holds bfloat16
                expected = expected.view(array["dtype"])
            actual = np.empty(expected.shape, array["dtype"])
            if actual.size:
                copy(queue, actual, values[array["name"]])
            if wrong := differences(actual, expected, data.get(f"tolerance_{number}"), through_image).sum():
                print(f"wrong: {wrong} of {actual.size} elements of {array['name']!r}")
                return 1
    print(f"{verdict}: {sum(e.profile.end - e.profile.start for e in events) * 1e-6:.4g} ms on {device.name}")
    if verdict != "unchecked":
        print(plan["doubt"] or "Only the inputs in data.npz were tried.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
