"""Ways to look at a trace, for its tests."""

from collections import Counter

import numpy as np

import labkit as lk
from labkit.analysis.traced_accesses import elements, own_records
from labkit.api import problem_of
from labkit.checking.sanitizer import from_trace
from labkit.problems.base import CheckOptions
from labkit.problems.traced import Traced
from labkit.runtime.devices import opencl_device
from labkit.scheduling.knobs import settle
from labkit.tracing.recording import Wanted


def traced(x, inputs=None):
    problem, device = problem_of(x), opencl_device()
    setting = getattr(x, "knobs", None)
    setting = setting if isinstance(setting, dict) else settle(problem.knobs(device._target))
    return Traced(problem, setting, device, CheckOptions.of(inputs, None, None))


def whole_trace(x, inputs=None):
    return traced(x, inputs).recorded(Wanted(every=True))


def touched(trace):
    """By work-item, kind and array: the elements, with how often each was touched."""
    found = {}
    for launch in trace.launches:
        made = own_records(launch)
        for number in np.unique(launch.records["array"][made]):
            own = made[launch.records["array"][made] == number]
            for at, whose in zip(*elements(launch, own), strict=True):
                key = int(launch.item[own[whose]]), launch.probes[launch.probe[own[whose]]].kind
                found.setdefault((*key, launch.arrays[number].name), Counter())[int(at)] += 1
    return found


def report(source, args, size, group=None, **more):
    return from_trace(traced(lk.opencl(source, args, size, group, **more)).trace, handwritten=True)


def floats(*shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape)
