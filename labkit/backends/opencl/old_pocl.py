"""Lets PoCL 3 compile on a processor that is newer than it. An export carries a copy of the function."""

from __future__ import annotations

from typing import Any


def name_processor(device: Any) -> None:
    """PoCL 3 calls an x86 processor that it does not know, such as Zen 5, "generic", and its own compiler
    refuses that name. It has no option to give another, so the name is changed in its record of the device.
    """
    import contextlib
    import ctypes
    from pathlib import Path

    if not (device.driver_version.startswith("3.") and device.version.endswith("linux-gnu-generic")):
        return
    # Reading through this file fails on a word that is no pointer, where following the word would crash.
    with contextlib.suppress(OSError), open("/proc/self/mem", "rb", buffering=0) as memory:
        if {"avx2", "fma", "bmi2"} <= set(Path("/proc/cpuinfo").read_text().split()):
            memory.seek(device.int_ptr)
            for word in memoryview(memory.read(1024)).cast("Q"):
                with contextlib.suppress(OSError, OverflowError, ValueError):
                    memory.seek(word)
                    if memory.read(8) == b"generic\0":
                        ctypes.memmove(word, b"haswell\0", 8)
