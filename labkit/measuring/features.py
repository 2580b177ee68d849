"""Finds out what an NVIDIA GPU does beyond what its driver reports, by trying each thing in a worker."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from labkit.backends.driver import Device
from labkit.backends.opencl.driver import multiprocessor
from labkit.compiler import compile_schedule
from labkit.frontend.expressions.tensors import tensor
from labkit.ir.matrices import InstructionName
from labkit.ir.target import KIB, Target
from labkit.measuring.store import store
from labkit.ops.arithmetic import matmul
from labkit.runtime.cases import Case, Check, Expected, InputSet
from labkit.runtime.worker import Worker, device_lock
from labkit.schedules import Schedule, schedule
from labkit.scheduling.plan import Fetch

_VERSION = 1  # of the trials. An answer to older ones does not count.
_FEATURES = ("large_local_bytes", "wgmma", "bulk_copies")
_LASTING = ("ok", "wrong", "build error")  # any other may come of a busy device, so it is not written down
_SHAPES = {"A": (120, 2040), "B": (2040, 184)}  # ragged, and long enough to go round any pipeline twice
_SLOT_BYTES = 16 * KIB
_TIMEOUT = 5.0
_known: dict[str, dict[str, Any]] = {}
_asking = threading.Lock()


def _product(instruction: InstructionName, stages: int, fetch: Fetch) -> Schedule:
    s = schedule(matmul(*(tensor(name, shape, "float16") for name, shape in _SHAPES.items()), name="C"))
    s = s.split("i", 64).split("j", 64).split("k", 64).reorder("io", "jo", "ko", "ii", "ji", "ki")
    s = s.bind(io="group.y", jo="group.x").tensor_core("ii", "ji", "ki", instruction)
    for name in _SHAPES:
        s = s.cache_read(name, "local", at="ko", vector=8).swizzle_cache(name)
    return s.pipeline("ko", stages, fetch=fetch)


def _trials(target: Target) -> Iterator[tuple[str, Any, Schedule]]:
    """Each field of a target, a value that it may have, and a schedule that needs it."""
    large = (multiprocessor(target.ptx)[2] - 4) * KIB // _SLOT_BYTES  # the driver keeps some, and pads
    yield "large_local_bytes", large * _SLOT_BYTES, _product("mma", large, "auto")
    if target.ptx == 90:  # no later generation has wgmma, and both need the second build
        yield "wgmma", True, _product("wgmma", 2, "auto")
        yield "bulk_copies", True, _product("mma", 2, "bulk")


def _try_out(device: Device) -> tuple[dict[str, Any], bool]:
    """What works, and whether that is sure to stay so."""
    rng = np.random.default_rng(0)
    values = {name: rng.integers(-1, 2, shape).astype("float16") for name, shape in _SHAPES.items()}
    exact = (values["A"].astype("float32") @ values["B"].astype("float32")).astype("float16")
    case = Case(values, lambda: Check((InputSet("", {"C": Expected(exact, np.float32(0))}),)))
    found: dict[str, Any] = {}
    lasting = True
    with closing(Worker()) as worker, device_lock(device):
        for field, value, s in _trials(device._target):
            program = compile_schedule(s, replace(device._target, **{field: value})).program
            status = (worker.build(device, case, program) or worker.check(_TIMEOUT)).status
            found |= {field: value} if status == "ok" else {}
            lasting &= status in _LASTING
    return found, lasting


def _recorded(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_text(encoding="utf-8")))
    return {}


def _features(device: Device) -> dict[str, Any]:
    path, key = store().path.with_name("features.json"), f"{device._model}; trials {_VERSION}"
    if isinstance(found := _recorded(path).get(key), dict):
        return {field: found[field] for field in _FEATURES if isinstance(found.get(field), int)}
    found, lasting = _try_out(device)
    if lasting:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(_recorded(path) | {key: found}, indent=1), encoding="utf-8")
    return found


def tried_out(device: Device) -> Device:
    """The device, with what works on it in its target. That is found once for each model and driver."""
    if not device._target.ampere:
        return device
    with _asking:
        if device._model not in _known:
            _known[device._model] = _features(device)
    return replace(device, _target=replace(device._target, **_known[device._model]))
