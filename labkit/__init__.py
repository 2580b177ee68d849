"""An interactive kernel lab for Jupyter. The names in `__all__` are the public API; docs/api.md lists them."""

from __future__ import annotations

from importlib import import_module as _import_module
from sys import modules as _modules
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from labkit import ops
from labkit.api import build, explain, opencl, parallel_for, sanitize, source, tune
from labkit.course import Exercise, exercise
from labkit.errors import LabkitError, ScheduleError
from labkit.frontend.expressions.functions import absolute as abs
from labkit.frontend.expressions.functions import (
    arctan2,
    ceil,
    cos,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    log,
    log1p,
    log2,
    maximum,
    minimum,
    rint,
    rsqrt,
    sin,
    sqrt,
    tanh,
    where,
)
from labkit.frontend.expressions.reductions import argmax, argmin, axis
from labkit.frontend.expressions.reductions import reduce_max as max
from labkit.frontend.expressions.reductions import reduce_min as min
from labkit.frontend.expressions.reductions import reduce_sum as sum
from labkit.frontend.expressions.reductions import reduce_with as reduce
from labkit.frontend.expressions.tensors import compute, constant, scalar, size, tensor
from labkit.frontend.python.groups import (
    arrive,
    atomic_add,
    atomic_max,
    atomic_min,
    barrier,
    group_id,
    local,
    local_id,
    private,
    wait,
)
from labkit.runtime.devices import devices
from labkit.schedules import schedule
from labkit.scheduling.knobs import knob

if _TYPE_CHECKING:
    from labkit.ui.lab import compare, lab, view

__all__ = [
    "Exercise",
    "LabkitError",
    "ScheduleError",
    "abs",
    "arctan2",
    "argmax",
    "argmin",
    "arrive",
    "atomic_add",
    "atomic_max",
    "atomic_min",
    "axis",
    "barrier",
    "build",
    "ceil",
    "compare",
    "compute",
    "constant",
    "cos",
    "devices",
    "erf",
    "exercise",
    "exp",
    "exp2",
    "explain",
    "expm1",
    "floor",
    "group_id",
    "knob",
    "lab",
    "local",
    "local_id",
    "log",
    "log1p",
    "log2",
    "max",
    "maximum",
    "min",
    "minimum",
    "opencl",
    "ops",
    "parallel_for",
    "private",
    "reduce",
    "rint",
    "rsqrt",
    "sanitize",
    "scalar",
    "schedule",
    "sin",
    "size",
    "source",
    "sqrt",
    "sum",
    "tanh",
    "tensor",
    "tune",
    "view",
    "wait",
    "where",
]


def __getattr__(name: str) -> _Any:
    """Jupyter and matplotlib load on first use."""
    if name in ("lab", "view", "compare"):
        return getattr(_import_module("labkit.ui.lab"), name)
    raise AttributeError(f"module 'labkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)


def load_ipython_extension(shell: _Any) -> None:
    """Adds the `%%opencl` and `%%exercise` cell magics. Importing labkit in a notebook does this too."""
    _import_module("labkit.ui.magic").register(shell)


if "IPython" in _modules and (_shell := _modules["IPython"].get_ipython()):
    load_ipython_extension(_shell)
