"""Explains a kernel that has no IR, from a trace of it."""

from __future__ import annotations

from functools import cached_property, lru_cache

from labkit.analysis.explanation import Analysis, Explanation
from labkit.analysis.facts import KernelFacts
from labkit.analysis.traced_facts import facts_of
from labkit.analysis.traffic import Traffic
from labkit.backends.driver import Device
from labkit.errors import ScheduleError, byte_size
from labkit.ir.target import Target
from labkit.problems.base import CheckOptions, Problem
from labkit.scheduling.knobs import Setting
from labkit.tracing.recording import Wanted, trace_of
from labkit.tracing.trace import Trace


class Traced:
    """A setting of a problem on a device, with the arguments that it is measured with."""

    def __init__(self, problem: Problem, setting: Setting, device: Device, options: CheckOptions) -> None:
        self._device = device
        problem.take_inputs(device._target, options)
        self._program = problem.program(setting, device._target)
        self._values = problem.values(setting, device._target, options)
        self.facts = lru_cache(4)(self._facts)

    def recorded(self, wanted: Wanted) -> Trace:
        return trace_of(self._program, self._values, self._device, wanted)

    @cached_property
    def trace(self) -> Trace:
        return self.recorded(Wanted())

    def _facts(self, target: Target) -> list[KernelFacts]:
        for launch in self.trace.launches:
            local = (x for x in launch.arrays.values() if x.space == "local")
            if (needed := sum(array.nbytes for array in local)) > target.most_local_bytes:
                raise ScheduleError(
                    f"{launch.kernel} needs {byte_size(needed)} of local memory, and {target.name} has "
                    f"{byte_size(target.most_local_bytes)}. Use smaller tiles."
                )
        return facts_of(self.trace, target, target == self._device._target)

    def explanation(self, target: Target) -> Explanation:
        untraced = {self.trace.place(line): why for line, why in self.trace.untraced.items()}
        return Explanation(Analysis(self.facts(target)), target.name, self.trace.coverage(), untraced)

    def traffic(self) -> Traffic:
        launches = self.facts(self._device._target)
        far = [(a, facts.times) for facts in launches for a in facts.accesses if a.scope != "local"]
        flops = round(sum(facts.operations * facts.times for facts in launches))
        known = not (self.trace.untraced or any(facts.open_ended for facts in launches))
        nbytes = round(sum(a.count * a.element_bytes * times for a, times in far))
        return Traffic(nbytes, flops if known else None, all(a.exact for a, _ in far))
