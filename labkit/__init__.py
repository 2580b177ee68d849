"""An interactive kernel lab for Jupyter. The names in `__all__` are the public API; docs/api.md lists them."""

from __future__ import annotations

from importlib import import_module as _import_module
from sys import modules as _modules
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from labkit import ops
from labkit.api import build, explain, opencl, parallel_for, sanitize, source, tune
from labkit.course import exercise
from labkit.errors import LabkitError, ScheduleError
from labkit.frontend.expressions.functions import absolute as abs
from labkit.frontend.expressions.functions import cos, exp, log, maximum, minimum, sin, sqrt, tanh, where
from labkit.frontend.expressions.reductions import axis
from labkit.frontend.expressions.reductions import reduce_max as max
from labkit.frontend.expressions.reductions import reduce_min as min
from labkit.frontend.expressions.reductions import reduce_sum as sum
from labkit.frontend.expressions.tensors import compute, constant, scalar, size, tensor
from labkit.runtime.devices import devices
from labkit.schedules import schedule
from labkit.scheduling.knobs import knob

if _TYPE_CHECKING:
    from labkit.ui.lab import compare, lab, view

__all__ = [
    "LabkitError",
    "ScheduleError",
    "abs",
    "axis",
    "build",
    "compare",
    "compute",
    "constant",
    "cos",
    "devices",
    "exercise",
    "exp",
    "explain",
    "knob",
    "lab",
    "log",
    "max",
    "maximum",
    "min",
    "minimum",
    "opencl",
    "ops",
    "parallel_for",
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
    """Adds the `%%opencl` cell magic. Importing labkit in a notebook does this too."""
    _import_module("labkit.ui.magic").register(shell)


if "IPython" in _modules and (_shell := _modules["IPython"].get_ipython()):
    load_ipython_extension(_shell)
