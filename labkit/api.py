"""The entry points that join problems, the store and the runtime."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from labkit.analysis.explanation import Explanation
from labkit.errors import LabkitError, ScheduleError
from labkit.frontend.tensors import Tensor
from labkit.ir.target import Target
from labkit.kernel import Kernel
from labkit.problems.base import Problem, Trying
from labkit.problems.expression import Expression
from labkit.problems.function_object import FunctionObject
from labkit.problems.handwritten import Handwritten
from labkit.runtime.devices import Device, pick, target_of
from labkit.runtime.worker import TIMEOUT
from labkit.scheduling.knobs import Setting, settle
from labkit.scheduling.schedule import Schedule
from labkit.study import Study
from labkit.tuning import sanitizer
from labkit.tuning.pools import cluster_devices
from labkit.tuning.session import best_stored
from labkit.tuning.studies import run_studies
from labkit.tuning.tuner import Budget

Inputs = Mapping[str, Any] | None


def problem_of(x: Any) -> Problem:
    if isinstance(x, Kernel):
        return x._problem.afresh()
    if isinstance(x, Problem):
        return x.afresh()
    if isinstance(x, Tensor | Schedule | list | tuple) or callable(x):
        return Expression(x)
    raise LabkitError(
        f"expected a tensor, a schedule, a recipe, a kernel or lk.opencl(...), not {type(x).__name__}."
    )


def device_of(x: Any, device: Device | str | None) -> Device:
    return x.device if isinstance(x, Kernel) and device is None else pick(device)


def setting_of(
    x: Any, problem: Problem, target: Target, knobs: Inputs, device: Device | None = None
) -> Setting:
    """The chosen knobs; else a kernel's own, the best stored for `device`, or the defaults."""
    offered = problem.knobs(target)
    start = x.knobs if isinstance(x, Kernel) and x.knobs.keys() == offered.keys() else None
    if start is None and knobs is None and device is not None:
        start = best_stored(problem, device)
    return settle(offered, {**(start or {}), **(knobs or {})})


def build(x: Any, device: Device | str | None = None, *, knobs: Inputs = None) -> Kernel:
    """A kernel for a tensor, schedule, recipe or `opencl(...)`: at `knobs`, the best stored setting, or the
    defaults.
    """
    problem, chosen = problem_of(x), device_of(x, device)
    return Kernel(problem, setting_of(x, problem, chosen._target, knobs, chosen), chosen)


def _target_for(x: Any, target: Device | str | None) -> Target:
    return target_of(x.device if isinstance(x, Kernel) and target is None else target)


def _without_device(x: Any, target: Device | str | None, knobs: Inputs, what: str) -> Any:
    problem, chosen = problem_of(x), _target_for(x, target)
    setting = setting_of(x, problem, chosen, knobs)
    try:
        return getattr(problem, what)(setting, chosen)
    except ScheduleError as error:
        raise problem.with_suggestion(error, setting, chosen) from None


def source(x: Any, target: Device | str | None = None, *, knobs: Inputs = None) -> str:
    """The source for a device, or for "nvidia", "intel", "adreno" or "mali", which need no device."""
    return str(_without_device(x, target, knobs, "program").source)


def explain(x: Any, target: Device | str | None = None, *, knobs: Inputs = None) -> Explanation:
    """Why a schedule is fast or slow on a target, from its IR alone. `.findings` is ranked."""
    return Explanation(_without_device(x, target, knobs, "compiled"))


def parallel_for(
    shape: Any, body: Callable[..., Any], device: Device | str | None = None, *, knobs: Inputs = None
) -> Kernel:
    """Calls `body` at each point of a range, on the device, and writes its arrays in place. Gives the kernel."""
    problem, chosen = FunctionObject(shape, body), pick(device)
    kernel = Kernel(problem, settle(problem.knobs(chosen._target), knobs), chosen)
    kernel()
    return kernel


def opencl(
    source: str | Path,
    args: Inputs = None,
    global_size: Any = None,
    local_size: Any = None,
    knobs: Inputs = None,
    expect: Any = None,
    options: str | Sequence[str] = (),
    name: str | None = None,
    *,
    constraints: Any = None,
    outputs: str | Sequence[str] = (),
    verify: Callable[..., Any] | None = None,
) -> Problem:
    """A hand-written kernel, for `build`, `lab` and `tune`. docs/own-kernels.md describes each argument."""
    return Handwritten(
        source,
        args or {},
        global_size,
        local_size,
        knobs or {},
        expect,
        options or (),
        name,
        constraints,
        outputs,
        verify,
    )


def sanitize(
    x: Any, target: Device | str | None = None, *, knobs: Inputs = None, inputs: Inputs = None
) -> sanitizer.Report:
    """Runs a few work-groups under Oclgrind, and reports races and overruns by source line."""
    problem, chosen = problem_of(x), _target_for(x, target)
    return sanitizer.sanitize(
        problem, setting_of(x, problem, chosen, knobs), chosen, Trying.of(inputs, None, None)
    )


def tune(
    x: Any,
    device: Device | str | None = None,
    *,
    seconds: float | None = None,
    trials: int | None = None,
    timeout: float = TIMEOUT,
    inputs: Inputs = None,
    rtol: float | None = None,
    atol: float | None = None,
    repeats: int | None = None,
    seed: int = 0,
    client: Any = None,
) -> Study:
    """Searches the knobs, within `seconds` or `trials`. An interrupt returns what has been found.

    With a Dask `client`, trials run on its workers, and each model of device gets its own search.
    """
    problem, trying, budget = (
        problem_of(x),
        Trying.of(inputs, rtol, atol),
        Budget(seconds, trials, timeout, repeats, seed),
    )
    models = cluster_devices(client, device).values() if client else [{"": device_of(x, device)}]
    return Study(run_studies(problem, models, trying, budget, client))
