"""What the compiler knows about a device: a record of limits and features."""

from __future__ import annotations

from dataclasses import dataclass, replace

KIB = 1024


@dataclass(frozen=True)
class Target:
    name: str
    language: str = "opencl"  # or "wgsl"
    gpu: bool = True
    compute_units: int = 16
    vector_bytes: int = 16
    warp: int = 32
    max_items: int = 1024
    max_item_sizes: tuple[int, ...] = (1024, 1024, 64)
    max_groups: tuple[int, ...] = (2**31 - 1, 65535, 65535)
    local_bytes: int = 32 * KIB
    private_bytes: int = 64 * KIB
    max_buffer_bytes: int = 2**40
    max_buffers: int = 128
    direct_bytes: int = KIB  # kernel arguments, or push constants
    constant_bytes: int = 64 * KIB  # a __constant or uniform buffer
    max_image: tuple[int, int] = (16384, 16384)  # (0, 0) without images
    float64: bool = True
    int64: bool = True
    exact_divide: bool = False
    ptx: int = 0  # NVIDIA compute capability, times ten
    intel_split_barrier: bool = False

    @property
    def max_lanes(self) -> int:
        return 4 if self.language == "wgsl" else 16

    @property
    def ampere(self) -> bool:
        """Whether inline PTX may use cp.async, mbarrier, ldmatrix and mma.sync."""
        return self.ptx >= 80

    def in_other_language(self) -> Target:
        """Much the same hardware, reached through Vulkan in place of OpenCL, or the reverse."""
        if self.language == "wgsl":
            return replace(self, language="opencl", direct_bytes=KIB)
        return replace(self, language="wgsl", ptx=0, intel_split_barrier=False, direct_bytes=128)


_MOBILE = Target("mobile", float64=False, compute_units=4, max_item_sizes=(1024, 1024, 1024))

NAMED = {
    "nvidia": Target(
        "nvidia",
        compute_units=108,
        local_bytes=48 * KIB,
        direct_bytes=4352,
        max_image=(32768, 32768),
        exact_divide=True,
        ptx=80,
    ),
    "intel": Target(
        "intel", compute_units=32, warp=16, local_bytes=64 * KIB, float64=False, intel_split_barrier=True
    ),
    "adreno": replace(_MOBILE, name="adreno", warp=64),
    "mali": replace(_MOBILE, name="mali", warp=16, max_items=512, max_item_sizes=(512, 512, 512)),
}
