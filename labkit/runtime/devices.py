"""Finds devices, and describes each to the compiler."""

from __future__ import annotations

import os
import re
import shutil
import sys
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import pyopencl as cl

from labkit.backends.opencl.old_pocl import name_processor
from labkit.errors import LabkitError
from labkit.ir.target import KIB, NAMED, Target


@dataclass(frozen=True)
class Device:
    """`kind` is "gpu", "cpu" or "simulator"; `api` is "OpenCL" or "Vulkan"."""

    name: str
    kind: str
    api: str
    driver: str
    _target: Target = field(repr=False)
    _number: int = field(default=0, repr=False)  # tells identical boards apart
    _cache_bytes: int = field(default=0, repr=False)

    def __str__(self) -> str:
        twin = f" #{self._number + 1}" if self._number else ""
        return f"{self.name}{twin} ({self.api} {self.kind}, {self.driver})"

    @property
    def _model(self) -> str:
        """Times are comparable between devices of one model."""
        return f"{self.name}; {self.api}; {self.driver}; {self._target.compute_units} units"


def _vector_bytes(cpu: Any) -> int:
    # On a processor newer than its LLVM, PoCL compiles for AVX2 but links its AVX-512 library.
    # A 64-byte vector then reaches a built-in function as garbage.
    without_avx512 = re.search(
        r"HSTR: .*-(znver[123]|haswell|broadwell|skylake|x86-64|generic)$", cpu.version
    )
    return int(min(max(4 * cpu.native_vector_width_float, 16), 32 if without_avx512 else 64))


def _opencl_target(device: Any, name: str, kind: str) -> Target:
    extensions = device.extensions.split()
    nvidia = "cl_nv_device_attribute_query" in extensions
    gpu = kind != "cpu"
    return Target(
        name,
        gpu=gpu,
        compute_units=device.max_compute_units,
        vector_bytes=16 if gpu else _vector_bytes(device),
        warp=device.warp_size_nv if nvidia else 64 if "cl_amd_device_attribute_query" in extensions else 32,
        max_items=device.max_work_group_size,
        max_item_sizes=tuple(device.max_work_item_sizes[:3]),
        max_groups=NAMED["nvidia"].max_groups if nvidia else (2**31 - 1,) * 3,
        local_bytes=device.local_mem_size,
        private_bytes=64 * KIB if gpu else 512 * KIB,
        max_buffer_bytes=device.max_mem_alloc_size,
        direct_bytes=device.max_parameter_size,
        constant_bytes=device.max_constant_buffer_size,
        max_image=(device.image2d_max_height, device.image2d_max_width) if device.image_support else (0, 0),
        float64="cl_khr_fp64" in extensions,
        exact_divide=gpu
        and bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        ptx=10 * device.compute_capability_major_nv + device.compute_capability_minor_nv if nvidia else 0,
        intel_split_barrier="cl_intel_split_work_group_barrier" in extensions,
    )


@cache
def opencl_devices() -> dict[Device, Any]:
    found: dict[Device, Any] = {}
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return found
    for platform in platforms:
        try:
            handles = platform.get_devices()
        except cl.Error:
            continue
        for handle in handles:
            name_processor(handle)
            name = handle.name.strip()
            kind = (
                "simulator"
                if "oclgrind" in name.lower()
                else "gpu"
                if handle.type & cl.device_type.GPU
                else "cpu"
            )
            driver = f"{platform.name.replace('Portable Computing Language', 'PoCL')} {handle.driver_version}"
            twins = sum((other.name, other.driver) == (name, driver) for other in found)
            target = _opencl_target(handle, name, kind)
            found[Device(name, kind, "OpenCL", driver, target, twins, handle.global_mem_cache_size)] = handle
    return found


@cache
def vulkan_devices() -> dict[Device, Any]:
    found: dict[Device, Any] = {}
    if sys.platform == "linux" and "XDG_RUNTIME_DIR" not in os.environ:
        os.environ.setdefault("NODEVICE_SELECT", "1")  # Mesa would complain that there is no display
    try:
        import wgpu
        from wgpu.backends.wgpu_native.extras import set_instance_extras

        try:
            set_instance_extras(backends=["Vulkan"])
        except RuntimeError:
            pass  # the caller has already started wgpu, and its other adapters are skipped below
        adapters = wgpu.gpu.enumerate_adapters_sync()
    except (ImportError, OSError, RuntimeError):
        return found
    for adapter in adapters:
        info, limits = adapter.info, adapter.limits
        if info["backend_type"] != "Vulkan":
            continue
        name, kind = info["device"], "cpu" if info["adapter_type"] == "CPU" else "gpu"
        target = Target(
            f"{name} (Vulkan)",
            language="wgsl",
            compute_units=(os.cpu_count() or 1) if kind == "cpu" else 64,  # Vulkan does not tell
            max_items=limits["max-compute-invocations-per-workgroup"],
            max_item_sizes=tuple(limits[f"max-compute-workgroup-size-{axis}"] for axis in "xyz"),
            max_groups=(min(limits["max-compute-workgroups-per-dimension"], 65535),) * 3,
            local_bytes=limits["max-compute-workgroup-storage-size"],
            private_bytes=16 * KIB,
            max_buffer_bytes=min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"]),
            max_buffers=limits["max-storage-buffers-per-shader-stage"],
            direct_bytes=limits.get("max-immediate-size", 0) if "immediates" in adapter.features else 0,
            constant_bytes=limits["max-uniform-buffer-binding-size"],
            max_image=(limits["max-texture-dimension-2d"],) * 2,
            float64="shader-f64" in adapter.features,
            int64="shader-int64" in adapter.features,
        )
        twins = sum(other.name == name for other in found)
        found[Device(name, kind, "Vulkan", info["description"], target, twins)] = adapter
    return found


_forked_after_start = False


def _note_fork() -> None:
    global _forked_after_start
    _forked_after_start = any(listing.cache_info().currsize for listing in (opencl_devices, vulkan_devices))


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_fork)


def refuse_if_forked() -> None:
    """A driver's threads do not survive a fork, so a child that gave it work would wait for ever."""
    if _forked_after_start:
        raise LabkitError(
            "this process was forked from one that had already started OpenCL or Vulkan, and drivers do not "
            "survive a fork. Start it with multiprocessing.get_context('spawn'), and build the kernel there."
        )


def devices() -> list[Device]:
    """Every device that labkit can run on: OpenCL first, then Vulkan."""
    return [*opencl_devices(), *vulkan_devices()]


def install_advice(system: str = sys.platform) -> str:
    if system == "darwin":
        return "macOS ships OpenCL. If it lists nothing, run `conda install -c conda-forge pyopencl pocl`."
    if system == "win32":
        return "Install your graphics driver, which includes OpenCL, or Intel's CPU Runtime for OpenCL."
    return (
        "Install your GPU's driver, or a CPU runtime: `pip install 'pyopencl[pocl]'` on x86-64, "
        "`apt install pocl-opencl-icd` elsewhere."
    )


def oclgrind_environment() -> dict[str, str]:
    """What makes the OpenCL loader list Oclgrind. It is left out otherwise, since it would come first."""
    program = shutil.which("oclgrind")
    folders = ("lib*", "lib*/oclgrind") if program else ()
    root = Path(program or "").resolve().parent.parent
    found = [path for folder in folders for path in root.glob(f"{folder}/liboclgrind-rt-icd.*")]
    if not found:
        raise LabkitError("Oclgrind is not installed. On Debian or Ubuntu: `apt install oclgrind`.")
    return {"OCL_ICD_FILENAMES": str(found[0])}


def _best(candidates: list[Device]) -> Device:
    return min(candidates, key=lambda device: ("gpu", "cpu", "simulator").index(device.kind))


def pick(wanted: Device | str | None = None) -> Device:
    """The device meant by a `device=` argument, to run on."""
    refuse_if_forked()
    return _find(wanted)


def _find(wanted: Device | str | None) -> Device:
    if isinstance(wanted, Device):
        return wanted
    if isinstance(wanted, cl.Device):
        return next(device for device, handle in opencl_devices().items() if handle == wanted)
    wanted = wanted or os.environ.get("LABKIT_DEVICE")
    if not wanted:
        real = [device for device in opencl_devices() if device.kind != "simulator"]
        if not real:
            raise LabkitError(f"no OpenCL device was found. {install_advice()}")
        return _best(real)
    part = str(wanted).lower()
    if "oclgrind" in part and not opencl_devices.cache_info().currsize:
        os.environ.update(oclgrind_environment())
    for listing in (opencl_devices, vulkan_devices):
        if found := [device for device in listing() if part in f"{device} {device.api}".lower()]:
            return _best(found)
    hint = install_advice() if not devices() else f"There are: {'; '.join(map(str, devices()))}."
    if "oclgrind" in part:
        hint += " OpenCL has already started without it: set LABKIT_DEVICE=oclgrind and restart, or use lk.sanitize."
    if "vulkan" in part:
        hint += " For Vulkan without a GPU: `apt install mesa-vulkan-drivers libvulkan1`."
    raise LabkitError(f"no device matches {wanted!r}. {hint}")


def target_of(wanted: Device | Target | str | None) -> Target:
    """The target meant by a `target=` argument: a named one, or a device's."""
    if isinstance(wanted, Target):
        return wanted
    if isinstance(wanted, str) and wanted.lower() in NAMED:
        return NAMED[wanted.lower()]
    try:
        return _find(wanted)._target
    except LabkitError as error:
        if wanted is None and not os.environ.get("LABKIT_DEVICE"):
            return NAMED["nvidia"]  # source can be read without any device
        raise LabkitError(f"{error} Targets that need no device: {', '.join(NAMED)}.") from None
