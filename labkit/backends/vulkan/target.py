"""Describes WGSL and the Vulkan devices to the compiler."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from functools import cache
from typing import Any

from labkit.backends.driver import Device, DeviceKind
from labkit.ir.target import KIB, Language, Target

WGSL = Language(
    "WGSL",
    lexer="wgsl",
    routes=("push constant", "uniform buffer"),
    max_lanes=4,
    narrowest_bytes=4,
    pointers=False,
    wide_indices=False,
    unroll_pragma=False,
    lazy_choice=False,
    signed_wrap=True,
    strict_floats=False,
    float64_math=False,
)
# The smallest sub-group of NVIDIA, AMD and Intel, by their PCI numbers. WebGPU promises 4.
_SUB_GROUPS = {0x10DE: 32, 0x1002: 32, 0x8086: 8}


def with_vulkan(target: Target) -> Target:
    """Much the same hardware, reached through Vulkan."""
    return replace(target.portable(), language=WGSL, direct_bytes=128, large_local_bytes=0)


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
        name = info["device"]
        kind: DeviceKind = "cpu" if info["adapter_type"] == "CPU" else "gpu"
        target = Target(
            f"{name} (Vulkan)",
            WGSL,
            compute_units=(os.cpu_count() or 1) if kind == "cpu" else 64,
            units_guessed=True,
            max_items=limits["max-compute-invocations-per-workgroup"],
            max_item_sizes=tuple(limits[f"max-compute-workgroup-size-{axis}"] for axis in "xyz"),
            max_groups=(min(limits["max-compute-workgroups-per-dimension"], 65535),) * 3,
            local_bytes=limits["max-compute-workgroup-storage-size"],
            private_bytes=16 * KIB,
            max_buffer_bytes=min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"]),
            max_buffers=limits["max-storage-buffers-per-shader-stage"],
            max_loop_passes=65535 if name.startswith("llvmpipe") else None,
            direct_bytes=limits.get("max-immediate-size", 0) if "immediates" in adapter.features else 0,
            constant_bytes=limits["max-uniform-buffer-binding-size"],
            max_image=(limits["max-texture-dimension-2d"],) * 2,
            float64="shader-f64" in adapter.features,
            int64="shader-int64" in adapter.features,
            atomic64="shader-int64-atomic-all-ops" in adapter.features,
            shuffle=_SUB_GROUPS.get(info["vendor_id"], 4) * ("subgroup" in adapter.features),
        )
        twins = sum(other.name == name for other in found)
        found[Device(name, kind, "Vulkan", info["description"], target, twins)] = adapter
    return found
