"""The facts of any kernel in OpenCL C, from a trace."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from labkit.analysis.accesses import Access, array_bytes
from labkit.analysis.advice import rewritten
from labkit.analysis.facts import OPERATIONS_A_CYCLE, Atomics, Idling, KernelFacts, Lengths, RaggedLoop
from labkit.analysis.finding import Finding
from labkit.analysis.traced_accesses import accesses_of, own_records
from labkit.analysis.warps import BANKS, WORD_BYTES, bank_cost
from labkit.ir.target import Target
from labkit.tracing import keys
from labkit.tracing.trace import LaunchTrace, Place, Probe, Trace

_LOCAL_TABLE_BYTES = 1 << 13  # what a group can copy for itself at little cost


class TracedFacts(KernelFacts):
    """`on_target` says whether the target is the device that ran the trace, whose driver's report then counts."""

    chose_layout = True
    float64_advice = "A number such as 0.5 is a double: write 0.5f, and keep values in float."

    def __init__(self, trace: Trace, launch: LaunchTrace, target: Target, on_target: bool) -> None:
        self._trace, self._launch = trace, launch
        self.name, self.times, self.target = launch.kernel, launch.times, target
        self.feedback = trace.feedback.get(launch.kernel, {}) if on_target else {}
        self.items, self.groups = launch.items, math.prod(launch.grid)
        self.accesses = accesses_of(trace, launch, target)
        self.open_ended = bool(launch.cut)
        self._reached = [
            (probe, runs) for probe, runs in zip(launch.probes, launch.runs, strict=True) if runs
        ]
        self.flops = Counter[str]()
        for probe, runs in self._reached:
            self.flops.update({dtype: round(runs * each) for dtype, each in probe.flops.items()})
        self.operations = self.flops.total()
        self.sums = any(probe.sums for probe, _ in self._reached)
        self.synchronizes = any(probe.kind == "barrier" for probe, _ in self._reached)
        self.doubles_given = trace.doubles_given
        self.private_bytes = [nbytes for _, nbytes in launch.private]
        self.local_bytes = list(
            {a.name: array_bytes(a) for a in self.accesses if a.scope == "local"}.values()
        )

    def _hottest(self, weight: Callable[[Probe], float], line: Callable[[Probe], int]) -> tuple[Place, ...]:
        probe, _ = max(self._reached, key=lambda pair: weight(pair[0]) * pair[1])
        return (self._trace.place(line(probe)),)

    def atomics(self) -> Iterator[Atomics]:
        launch, made = self._launch, own_records(self._launch)
        made = made[launch.field("kind", launch.probe[made], ("update",))]
        alike = keys.parts(launch.probe[made], launch.records["array"][made])
        for access, part in zip((a for a in self.accesses if a.kind == "update"), alike, strict=True):
            element, _ = keys.numbered(launch.records["value"][made[part]])
            counts = np.bincount(element)
            # A few meetings in a small sample are chance. So are those of a group with an element to itself.
            groups = len(np.unique(launch.item[made[part]][element == counts.argmax()] // launch.items))
            share = counts.max() / len(part) if counts.max() > 8 else 0
            if groups <= 2 and access.scope != "local":
                share *= len(launch.groups) / self.groups
            yield Atomics(access, access.count, max(share, 1 / max(math.prod(access.shape), 1)), True)

    def idling(self) -> Idling:
        launch, warp = self._launch, self.target.warp
        costs = np.array(
            [probe.operations / OPERATIONS_A_CYCLE + (probe.space == "local") for probe in launch.probes]
        )
        made = np.flatnonzero(
            (launch.field("kind", launch.probe, ("block",)) | (costs[launch.probe] > 0)) & launch.early
        )
        group, lane = np.divmod(launch.item[made], launch.items)
        moment, first = keys.numbered(launch.probe[made], group, launch.records["when"][made])
        lanes = np.bincount(moment)
        warps = np.bincount(moment[keys.numbered(moment, lane // warp)[1]])
        probes, weights = launch.probe[made[first]], launch.weights[group[first]]
        seen, went, fewest = (
            np.bincount(probes, x * weights, len(costs)) for x in (lanes, warps, -(-lanes // warp))
        )
        scale = launch.runs / np.maximum(seen, 1) * costs
        idle = np.maximum(went - fewest, 0) * scale
        if not idle.any():
            return Idling(0, 1)
        # The cause is the first block whose lanes are as sparse as those of the costliest.
        at_work = seen / np.maximum(went, 1) / warp
        worst = at_work[idle.argmax()]
        sparse = made[((went > fewest) & (at_work <= 1.05 * worst))[launch.probe[made]]]
        line = launch.probes[launch.probe[sparse[launch.records["order"][sparse].argmin()]]].line
        # The model's least cycles leave out the work on integers, which these counts have.
        cycles = idle.sum() * min(self.least_cycles / (fewest @ scale), 1)
        return Idling(float(cycles), float(worst), (self._trace.place(line),))

    def ragged(self) -> Iterator[RaggedLoop]:
        """The loop that takes the most passes, if the work-items of a warp differ in them."""
        launch, warp = self._launch, self.target.warp
        loops = [
            number
            for number, probe in enumerate(launch.probes)
            if probe.kind == "loop" and launch.runs[number]
        ]
        if not loops:
            return
        loop = max(loops, key=lambda number: launch.runs[number])
        passes = launch.counts[:, launch.probes[loop].body].reshape(-1, launch.items)
        slowest = np.pad(passes, ((0, 0), (0, -launch.items % warp))).reshape(len(passes), -1, warp).max(2)
        mean, of_a_warp = (float(np.average(x.mean(1), weights=launch.weights)) for x in (passes, slowest))
        # Where all that enter it make the same passes, it is a branch.
        if of_a_warp > 2 * mean and len(np.unique(passes[passes > 0])) > 1:
            lengths = Lengths(mean, of_a_warp, int(passes.max()), slowest.shape[1] * self.groups)
            yield RaggedLoop(True, lengths, (self._trace.place(launch.probes[loop].line),))

    # Advice in the terms of OpenCL

    def _padding(self, name: str) -> str:
        """A longer row that was tried on the recorded addresses, and ends most of the waiting."""
        own = [a for a in self.accesses if a.name == name]
        size, shape = own[0].element_bytes, own[0].shape
        declared = any(array.name == name and array.line for array in self._launch.arrays.values())
        if len(shape) < 2 or not declared:
            return ""
        row = shape[-1] * size

        def waits(pad: int) -> float:
            moved = ([at + at // row * pad * size for at in a.addresses] for a in own)
            return sum(
                a.requests * (bank_cost(at, a.width)[0] - a.ideal) for a, at in zip(own, moved, strict=True)
            )

        pad = min(range(0, BANKS * WORD_BYTES // size, max(a.lanes for a in own)), key=waits)
        if any(a.lanes >= shape[-1] for a in own) or waits(pad) > waits(0) / 4:
            return ""
        return f" Give each row of {name} {shape[-1] + pad} elements, not {shape[-1]}."

    def _for_coalescing(self, access: Access) -> str:
        if access.is_scattered and access.stride == access.width:
            return f"Each work-item walks a run of {access.name} alone. Those of a warp should share one run."
        if access.is_scattered and access.kind == "read" and array_bytes(access) <= _LOCAL_TABLE_BYTES:
            return f"Have each group copy {access.name} to local memory, where scattered reads cost less."
        if access.is_scattered:
            return "Sort or block the indices, so that neighbouring work-items land near each other."
        if any(
            probe.member and (self._trace.place(probe.line),) == access.places for probe, _ in self._reached
        ):
            return f"Keep each member of {access.name} in an array of its own."
        aim = f"Neighbours in get_global_id(0) should {access.kind} neighbouring elements of {access.name}."
        fine = any(a.waste <= 1.3 and a.gap and a.count >= access.count / 2 for a in self.far)
        return aim + " If that does not suit the other arrays, go through a tile in local memory." * fine

    def worded(self, found: Finding) -> Finding:
        own = [a for a in self.accesses if a.name == found.array and a.places == found.places]
        if found.cause == "coalescing":
            return replace(found, advice=self._for_coalescing(max(own, key=self.wasted_cycles)))
        if found.cause == "bank conflict":
            return replace(found, advice=found.advice + self._padding(found.array))
        if found.cause == "reuse" and any(a.name == found.array for a in rewritten(self.far)):
            return replace(found, advice=f"Add up in a private variable, and write {found.array} once.")
        if found.cause == "vector width" and all(a.scope != "texture" for a in self.accesses):
            return replace(found, advice=f"{found.advice.removesuffix('.')}, as with vload4 and vstore4.")
        if found.cause == "float64":
            return replace(found, places=self._hottest(lambda x: x.flops["float64"], lambda x: x.double_line))
        if found.cause == "barriers":
            return replace(found, places=self._hottest(lambda x: x.kind == "barrier", lambda x: x.line))
        if found.cause == "spills" and self._launch.private:
            return replace(
                found, places=(self._trace.place(max(self._launch.private, key=lambda x: x[1])[0]),)
            )
        return replace(found, places=found.places or (self._trace.place(self._launch.line),))


def facts_of(trace: Trace, target: Target, on_target: bool) -> list[KernelFacts]:
    return [TracedFacts(trace, launch, target, on_target) for launch in trace.launches]
