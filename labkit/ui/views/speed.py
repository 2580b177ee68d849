"""The views of why a kernel is slow. The first three can explain it for a GPU that one does not have."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import Any

from labkit.analysis import tiles
from labkit.analysis.accesses import Access, summary
from labkit.analysis.traffic import executed
from labkit.backends.opencl.target import NAMED
from labkit.compiler import Compiled
from labkit.errors import LabkitError, counted
from labkit.ir.target import Target
from labkit.measuring.ceilings import ceilings
from labkit.problems.advising import advise
from labkit.problems.base import CheckOptions
from labkit.problems.edited import Editable
from labkit.runtime.stopping import STOP, check_stop
from labkit.ui import charts, diagrams
from labkit.ui.markup import Html, choice, counter, finding, join, knob_button, note, table, tag
from labkit.ui.snapshot import Snapshot, Subject
from labkit.ui.verdict import limits_in_words, rate
from labkit.ui.views.base import View, chosen_number
from labkit.ui.views.trials import KEYS, point

_MOST_POINTS, _MOST_DIAGRAMS = 50, 6


def _sizes(subject: Subject, inputs: CheckOptions) -> Mapping[str, Any] | None:
    """The arguments that the kernel is timed with, if its sizes or its indices may depend on them."""
    program = subject.problem.program(subject.setting, subject.target)
    if not (program.scalars or inputs.inputs or any(array.role == "status" for array in program.arrays)):
        return None
    return subject.problem.case(subject.setting, subject.target, inputs).values


def _explained_for(now: Snapshot) -> Target:
    return NAMED.get(now.choices["target"], now.subject.target)


def _compiled(now: Snapshot) -> Compiled:
    return now.subject.problem.retargeted(now.subject.setting, now.subject.target, _explained_for(now))


def _head(now: Snapshot) -> Html:
    return choice("Explain for", "target", {"": "this device"} | {x: x for x in NAMED}, now.choices["target"])


def _feedback(now: Snapshot) -> Mapping[str, Mapping[str, int]]:
    return now.result.measurement.feedback if now.result and not now.choices["target"] else {}


def _advice(now: Snapshot) -> Html:
    subject, sizes = now.subject, _sizes(now.subject, now.inputs)
    asked = subject.problem, subject.setting, subject.target, _explained_for(now)
    found = advise(*asked, sizes, _feedback(now), STOP.get()).findings
    check_stop()
    boxes = [
        finding(
            f"{n}. {f.cause.capitalize()}: an estimated {f.slowdown:.1f} × slower",
            f.evidence,
            [f.advice.removesuffix(f.steps), f.steps and tag("code", f.steps)],
            f.knobs and knob_button(f.knobs),
        )
        for n, f in enumerate(found, 1)
    ]
    return join(boxes or tag("p", "Nothing stands out in this schedule. Tuning may still find a faster one."))


def _cost(a: Access, gpu: bool) -> str:
    if not gpu:
        return "" if a.stride is None else f"{a.stride:,} B"
    if not a.addresses:
        return "depends on data"
    if a.kind == "update" and a.meetings > 1:
        return f"{a.meetings} take turns at one element"
    if a.scope == "local":
        return f"{a.waste:.0f}-way conflict" if a.waste > 1 else "no conflict"
    if a.scope == "constant":
        return f"{a.transactions} addresses, one at a time" if a.waste > 1 else "broadcast"
    return (
        "cached in 2-d" if a.scope == "texture" else f"{counted(a.transactions, 'sector')}, ideal {a.ideal}"
    )


def _memory(now: Snapshot) -> Html:
    compiled = _compiled(now)
    accesses, gpu = summary(compiled, _sizes(now.subject, now.inputs)), compiled.target.gpu
    alike = Counter((a.kind, a.name) for a in accesses)
    rows = [
        (
            f"{a.kind} {a.name}" + f" in {a.kernel}" * (alike[a.kind, a.name] > 1),
            "depends on data" if a.open_ended else f"{'' if a.exact else '≈ '}{a.count:,}",
            f"{a.width} B",
            _cost(a, gpu),
            "" if a.open_ended else f"{a.reuse:,.{0 if a.reuse >= 10 else 1}f} ×",
        )
        for a in accesses
    ]
    head = ("Access", "Elements", "Width", "A warp's request" if gpu else "Innermost step", "Reuse")
    worst = sorted(accesses, key=lambda a: -a.waste)[:_MOST_DIAGRAMS]
    estimates = not all(a.exact for a in accesses) and note("≈ marks an estimate.")
    return join(table(head, rows), estimates, gpu and bool(worst) and Html(diagrams.addresses(worst)))


_GROUP_CHOICES = ("group 0", "group 1", "group 2")


def _tiles(now: Snapshot) -> Html:
    compiled, sizes = _compiled(now), _sizes(now.subject, now.inputs)
    names = tiles.kernels(compiled)
    if not names:
        return note("There is no kernel to run.")
    main = next((n for n, name in enumerate(names) if not name.startswith("start_")), 0)
    kernel = chosen_number(now, "kernel", len(names)) if "kernel" in now.choices else main
    counts = list(zip(_GROUP_CHOICES, tiles.group_counts(compiled, kernel, sizes), strict=False))
    group = [chosen_number(now, name, count) for name, (_, count) in counts]
    found = tiles.footprints(compiled, kernel, group, sizes)
    if not found and not now.choices.keys() & _GROUP_CHOICES:  # as at the border of a stencil
        group = [count // 2 for _, (_, count) in counts]
        found = tiles.footprints(compiled, kernel, group, sizes)
    which = len(names) > 1 and choice(
        "Kernel", "kernel", {str(n): x for n, x in enumerate(names)}, str(kernel)
    )
    sliders = [
        counter(label, name, count, at)
        for (name, (label, count)), at in zip(counts, group, strict=True)
        if count > 1
    ]
    return join(
        tag("div.head", which, sliders),
        Html(diagrams.tiles(found)) if found else note("This group touches nothing."),
    )


@lru_cache(maxsize=256)
def _work(subject: Subject, inputs: CheckOptions) -> tuple[float | None, float | None]:
    """Operations and bytes, as executed."""
    if isinstance(subject.problem, Editable):
        return None, None
    found = executed(subject.problem.compiled(subject.setting, subject.target), _sizes(subject, inputs))
    return found.flops, found.nbytes


def _roofline(now: Snapshot) -> Html:
    bandwidth, peak = ceilings(now.subject.device)
    roofs = limits_in_words(bandwidth, peak)
    points = []
    for entry in [entry for entry in now.timeline if entry.result.measurement.seconds][-_MOST_POINTS:]:
        check_stop()
        m, (flops, nbytes) = entry.result.measurement, _work(entry.subject, now.inputs)
        if flops and nbytes and m.seconds:
            points.append(point(now, entry, flops / nbytes, flops / m.seconds / 1e9))
    if not points:
        if not (now.result and (m := now.result.measurement).ok):
            raise LabkitError(f"there is no time to place yet. {roofs}")
        moves = f" Counting each array once, it moves {rate(m.gbps, 'GB/s')}." if m.gbps else ""
        none = _work(now.subject, now.inputs)[0] == 0
        why = (
            "This kernel does no float arithmetic."
            if none
            else "This kernel's arithmetic cannot be counted without running it."
        )
        return join(tag("p", why, moves), note(roofs))
    ridge = peak / bandwidth
    across = charts.log_axis(
        "Operations for each byte that is loaded or stored", [ridge, *(p.x for p in points)], "{:g}".format
    )
    line = [(x, min(x * bandwidth, peak) / 1e9) for x in (across.low, ridge, across.high)]
    up = charts.log_axis("GFLOP/s", [line[0][1], peak / 1e9, *(p.y for p in points)], "{:,g}".format)
    keys = {style: KEYS[style] for style in ("best", "right", "unproven", "now")}
    cached = any(p.y > 1.05 * p.x * bandwidth / 1e9 for p in points)
    matrix = any(p.y > 1.2 * peak / 1e9 for p in points)
    above = (
        " Above the slope, a cache is serving the loads." * cached + " Tensor cores pass the peak." * matrix
    )
    return join(charts.chart("Roofline", across, up, points, keys, {"roof": line}), note(roofs, above))


def _timeline(now: Snapshot) -> Hashable:
    return now.unbuilt, *(entry.result.made for entry in now.timeline)


ADVICE = View(
    "advice",
    _advice,
    "slow",
    _head,
    ("target",),
    lambda now: repr(_feedback(now)),
    needs_ir=True,
    measures=True,
)
MEMORY = View("memory", _memory, head=_head, choices=("target",), needs_ir=True)
TILES = View("tiles", _tiles, head=_head, choices=("target", "kernel", *_GROUP_CHOICES), needs_ir=True)
ROOFLINE = View(
    "roofline",
    _roofline,
    "slow",
    depends=_timeline,
    of_source=False,
    measures=True,
    waiting="Measuring the device's roofs…",
)
