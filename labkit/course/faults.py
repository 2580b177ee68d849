"""What makes a traced answer unsound, whatever its result: a fault in the trace, or a gap that it reports."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from labkit.checking.traced_faults import faults_in
from labkit.course.verdict import Shortfall
from labkit.tracing.trace import LaunchTrace, Trace

_HEADINGS = {"race": "A race. ", "overrun": "Out of bounds. "}


def _of_launch(trace: Trace, launch: LaunchTrace) -> Iterator[Shortfall]:
    found = faults_in(replace(trace, launches=(launch,)), handwritten=True)
    for line in launch.cut:
        loops = [n for n, probe in enumerate(launch.probes) if (probe.kind, probe.line) == ("loop", line)]
        item = int(launch.counts[:, loops].max(1).argmax())
        said = f"Work-item {launch.who(item)} does not leave this loop. See that each pass brings its end nearer."
        yield Shortfall(said, (line,), (item,))
    for fault in sorted(found, key=lambda fault: fault.kind == "race"):
        said = _HEADINGS.get(fault.kind, "") + fault.message
        yield Shortfall(said, fault.lines, fault.items, fault.element)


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
