"""The verdict: right or wrong, the time, what it is beside, and what it is of."""

from __future__ import annotations

import time
from collections.abc import Iterator

from labkit.errors import counted
from labkit.ir.printer import show
from labkit.ir.program import STATUS
from labkit.runtime.measurement import Measurement, duration
from labkit.scheduling.knobs import describe
from labkit.ui.markup import Html, sentence, tag
from labkit.ui.snapshot import Result, Snapshot, Tone

_TITLES = {"ok": "Correct", "wrong": "Wrong result", "refused": "Cannot run", "flood": "Too much output"}
_TONES: dict[str, Tone] = {
    "ok": "good",
    "inconclusive": "doubtful",
    "unchecked": "plain",
    "interrupted": "plain",
}
_FEEDBACK = {
    "registers": "registers",
    "spill_bytes": "B spilled",
    "resident_groups": "groups resident on a compute unit",
}
_UNCHECKED = "Pass expect= or verify= to have the result checked"
_MOST_PRINTED = 4000


def title_of(m: Measurement) -> str:
    return _TITLES.get(m.status, m.status.capitalize())


def tone_of(m: Measurement) -> Tone:
    return _TONES.get(m.status, "bad")


def _spread(m: Measurement) -> str:
    """A search gives a single run to a setting that is far behind."""
    return " (one run: rough)" if m.runs == 1 else f" ± {duration(m.spread or 0)}"


def timing(m: Measurement) -> str:
    return "" if m.seconds is None else f"{duration(m.seconds)}{_spread(m)}"


def rate(value: float, unit: str) -> str:
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def against(seconds: float, other: float, name: str, noise: float = 0.0) -> str:
    if abs(seconds - other) <= max(noise, 0.005 * other) or not (seconds and other):
        return f"level with {name}"
    ratio = max(seconds / other, other / seconds)
    times = f"{ratio:,.{2 if ratio < 2 else 1 if ratio < 10 else 0}f}"
    return f"{times} × {'faster' if seconds < other else 'slower'} than {name}"


def beside(m: Measurement, other: Measurement, name: str) -> str:
    """Two times whose middle halves overlap are level."""
    return against(m.seconds or 0, other.seconds or 0, name, ((m.spread or 0) + (other.spread or 0)) / 2)


def limits_in_words(bandwidth: float, peak: float) -> str:
    copies, computes = rate(bandwidth / 1e9, "GB/s"), rate(peak / 1e9, "GFLOP/s")
    return f"This device copies large arrays at {copies}, and its float32 peak is {computes}."


def nearness(m: Measurement, bandwidth: float, peak: float) -> str:
    """Of the two limits, the one that allows this work the less speed."""
    memory, arithmetic = (m.gbps or 0) * 1e9 / bandwidth, (m.gflops or 0) * 1e9 / peak
    share, limit = max((memory, "memory bandwidth"), (arithmetic, "float32 peak"))
    if share > 1.05:
        return f"{share:.1f} × {limit}{', from caches' * (share == memory)}"
    return f"{share:.{0 if share >= 0.1 else 1}%} of {limit}" if share >= 0.001 else f"under 0.1% of {limit}"


def _standing(now: Snapshot, m: Measurement) -> Iterator[str]:
    best, last = now.best, now.last
    if last and last.result.measurement.ok:
        yield beside(m, last.result.measurement, "last and best" if last is best else "last")
    if best and best.subject == now.subject:
        if sum(entry.result.measurement.ok for entry in now.timeline) > 1:
            yield "best so far" if m.status == "ok" else "fastest so far"
    elif best and best is not last:
        yield beside(m, best.result.measurement, "best")
    if now.ceilings and (m.gbps or m.gflops):
        yield nearness(m, *now.ceilings)


def _rates(result: Result) -> Iterator[str]:
    m = result.measurement
    yield from (rate(value, unit) for unit, value in (("GFLOP/s", m.gflops), ("GB/s", m.gbps)) if value)
    yield counted(m.runs, "run")
    if result.stored:
        yield time.strftime("stored, from %d %b %H:%M", time.localtime(result.made))
    if result.numpy_seconds and m.seconds:
        yield against(m.seconds, result.numpy_seconds, f"numpy's {duration(result.numpy_seconds)}")


def subject_line(now: Snapshot) -> str:
    arrays = now.source.program.arrays if now.source.program else ()
    named = [a for a in arrays if a.role in ("input", "inout", "output") and a.name != STATUS]
    sizes = ", ".join(
        f"{a.name} {'×'.join(map(show, now.shapes.get(a.name, a.shape))) or '1'}" for a in named
    )
    name = f"{now.subject.problem.name.removesuffix(', edited')}({now.label})"
    if now.unbuilt and now.draft and now.generated:
        return f"An edit of {now.draft.target}'s kernel{f' at {describe(now.draft.knobs)}' * bool(now.draft.knobs)}"
    return " · ".join(filter(None, [name, sizes, "cold caches" * now.subject.cold, now.subject.target.name]))


def _details(now: Snapshot, result: Result | None) -> Html:
    parts: list[object] = []
    m = result.measurement if result else None
    if result and m:
        printed = m.status in ("build error", "internal error")
        parts += [m.error and tag("pre" if printed else "p", m.error), Html(result.error_map)]
        parts += [m.status != "build error" and m.output.strip() and tag("pre", m.output[:_MOST_PRINTED])]
        said = [m.compared]
        if m.transfer_seconds:
            said.append(f"Copying to and from the device takes {duration(m.transfer_seconds)} more")
        for kernel, facts in m.feedback.items():
            listed = ", ".join(f"{facts[key]} {word}" for key, word in _FEEDBACK.items() if key in facts)
            said.append(f"In {kernel}: {listed}")
        if now.ceilings:
            said.append(limits_in_words(*now.ceilings))
        parts += [tag("p", sentence(text)) for text in said if text]
    parts += [tag("p", text) for text in (*now.notes, subject_line(now))]
    prints = m and m.status != "build error" and m.output.strip()
    return tag(
        "details", tag("summary", "Output" if prints else "Details"), tag("div.more", parts, tabindex=0)
    )


def _waiting(now: Snapshot) -> tuple[str, str]:
    """A title and a line, where there is no result."""
    if now.unbuilt:
        return "Not built", "The editor's text has not been run. Shift+Enter builds it."
    if not now.subject.runs:
        return "Source only", "Choose a device to run it."
    return ("Stopped", "Re-measure starts it again.") if now.stopped else ("Measuring…", "")


def verdict(now: Snapshot) -> Html:
    result = None if now.unbuilt else now.result
    said: list[object]
    style = ""
    if result is None:
        tone: Tone = "plain"
        title, line = _waiting(now)
        said = [line]
    else:
        m = result.measurement
        tone, title = tone_of(m), title_of(m)
        errors = [
            line for line in (m.error or "").split("\n") if "error:" in line and m.status == "build error"
        ]
        said = [" · ".join(errors) or (m.error and sentence(m.error))]
        if m.ok:
            doubt = m.error or _UNCHECKED * (m.status == "unchecked")
            figures = " · ".join(filter(None, [doubt, *_rates(result)]))
            spread, standing = _spread(m), (f" · {x}" for x in _standing(now, m))
            said = [tag("b.time", duration(m.seconds or 0)), spread, standing, tag("div.rates", figures)]
            style = "timed"
    foot = tag("div.warning", now.notes[0]) if now.notes else tag("div.subject", subject_line(now))
    text = tag(f"div.said.{style}", tag("b", title), " ", said, role="status")
    return tag(f"div.verdict.{tone}", text, foot, _details(now, now.result))


def saved(now: Snapshot, name: str) -> Html:
    """Plain markup for a saved or exported notebook. While the panel is on the page, it hides `name`."""
    outcome = "Not built." if now.unbuilt else "Not measured."
    if now.result and not now.unbuilt:
        m = now.result.measurement
        facts = [timing(m), *(_rates(now.result) if m.ok else ()), m.error]
        outcome = f"{title_of(m)}: {'; '.join(filter(None, facts))}"
    hint = tag("p", tag("i", "A saved copy of a live panel. Run this cell to use it."))
    source = tag(
        "pre", now.draft.text if now.draft else now.source.text, style="max-height:400px;overflow:auto"
    )
    # With no Python, JupyterLab shows an error in the place of the widget above.
    hide = tag(
        "style", Html(".jp-OutputArea-child:has(+ * .lk-saved):not(:has(.lk-panel)) { display: none; }")
    )
    return tag(
        f"div.saved.{name}", hide, hint, tag("p", tag("b", subject_line(now))), tag("p", outcome), source
    )
