"""What makes a traced answer unsound, whatever its result: a fault in the trace, or a gap that it reports."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from labkit.checking.traced_faults import faults_in
from labkit.course.touches import touches
from labkit.course.verdict import Shortfall
from labkit.tracing import keys
from labkit.tracing.trace import LaunchTrace, Trace

_HEADINGS = {"race": "A race. ", "overrun": "Out of bounds. "}


def _unwritten(launch: LaunchTrace) -> Iterator[Shortfall]:
    """Reads of local memory that come before any write. With no race, barriers and each item's own order tell."""
    made = touches(launch)
    made = made[launch.field("space", made["probe"], ("local",))]
    if not len(made):
        return
    time = (made["fences"] << 32) + made["order"]
    order, starts = keys.runs(made["item"] // launch.items, made["array"], made["element"], then=time)
    for touch in made[order[starts]]:
        probe, array = launch.probes[touch["probe"]], launch.arrays[touch["array"]]
        if probe.kind != "write":
            index = "".join(f"[{n}]" for n in np.unravel_index(touch["element"], array.shape))
            said = (
                f"Work-item {launch.who(touch['item'])} {probe.kind}s {array.name}{index}, which nothing has "
                "written. Local memory starts with no values, so give it one first."
            )
            yield Shortfall(said, (probe.line,), (int(touch["item"]),), (array.name, int(touch["element"])))


def _of_launch(trace: Trace, launch: LaunchTrace) -> Iterator[Shortfall]:
    found = faults_in(replace(trace, launches=(launch,)), of_writes=True)
    for line in launch.cut:
        loops = [n for n, probe in enumerate(launch.probes) if (probe.kind, probe.line) == ("loop", line)]
        item = int(launch.counts[:, loops].max(1).argmax())
        said = f"Work-item {launch.who(item)} does not leave this loop. See that each pass brings its end nearer."
        yield Shortfall(said, (line,), (item,))
    for fault in sorted(found, key=lambda fault: fault.kind == "race"):
        said = _HEADINGS.get(fault.kind, "") + fault.message
        yield Shortfall(said, fault.lines, fault.items, fault.element)
    yield from _unwritten(launch)


def faults(trace: Trace) -> Iterator[Shortfall]:
    """Each may be only a consequence of those before it."""
    for line, why in sorted(trace.untraced.items()):
        yield Shortfall(f"The trace cannot see the accesses of this line, {why}. Index the arrays.", (line,))
    if trace.hidden_barriers:
        yield Shortfall("The work-items wait for each other in a way that the trace cannot see. Use barrier.")
    for number, launch in enumerate(trace.launches):
        yield from (replace(fault, launch=number) for fault in _of_launch(trace, launch))
    if not trace.exact:
        yield Shortfall(
            f"This case is too large to judge: the exercise needs a smaller one. {trace.coverage()}"
        )
