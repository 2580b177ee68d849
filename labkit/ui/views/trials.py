"""The views of what was tried: every setting in turn, two side by side, and a search."""

from __future__ import annotations

from collections.abc import Hashable

from labkit.errors import LabkitError
from labkit.runtime.measurement import duration
from labkit.runtime.worker import device_lock
from labkit.ui import charts, plots, verdict
from labkit.ui.listing import listing
from labkit.ui.markup import Html, action, button, choice, join, note, picture, tag
from labkit.ui.snapshot import Entry, Snapshot
from labkit.ui.views.base import View

KEYS = {
    "best": "best",
    "right": "right",
    "unproven": "unproven",
    "failed": "wrong or refused",
    "now": "on show",
}
BUDGETS, DEFAULT_BUDGET = ("10", "30", "60", "300", "1800"), "30"
_MOST_POINTS = 200
_SECONDS_BETWEEN_PLOTS = 3


def point(now: Snapshot, entry: Entry, x: float, y: float) -> charts.Point:
    m = entry.result.measurement
    style = (
        "failed" if not m.ok else "unproven" if m.status != "ok" else "best" if entry is now.best else "right"
    )
    said = ", ".join(filter(None, [duration(m.seconds) if m.seconds else "", m.status * (m.status != "ok")]))
    label = f"{entry.label or 'the original'}: {said}"
    return charts.Point(
        x,
        y,
        style + ".now" * (entry.subject == now.subject and not now.unbuilt),
        label,
        action("go", number=entry.number),
    )


def _history(now: Snapshot) -> Html:
    if not now.subject.runs:
        raise LabkitError("nothing is timed without a device. Choose one from the menu.")
    first = max(len(now.timeline) - _MOST_POINTS, 0) + 1
    shown = [(n, entry) for n, entry in enumerate(now.timeline, 1) if n >= first or entry is now.best]
    times = [entry.result.measurement.seconds for _, entry in shown]
    up = charts.log_axis(
        f"Time{', with cold caches' * now.subject.cold}", [*filter(None, times)] or [1e-3], duration
    )
    across = charts.count_axis(
        "In the order tried. Click a point to return to it.", shown[0][0] if shown else 1, len(now.timeline)
    )
    points = [
        (entry.number, point(now, entry, n, seconds or up.high))
        for (n, entry), seconds in zip(shown, times, strict=True)
    ]
    # By number, so that the button under the pointer or the focus stays the same one.
    return charts.chart("The time of each setting tried", across, up, (p for _, p in sorted(points)), KEYS)


def _compare_head(now: Snapshot) -> Html:
    sweep = button(
        "Sweep the size",
        action("sweep"),
        title="Time both at several run-time sizes",
        disabled=bool(now.to_sweep) or not now.subject.runs,
    )
    return join(button("Pin this setting", action("pin")), sweep, bool(now.to_sweep) and note("Sweeping…"))


def _sweeps(now: Snapshot) -> Html:
    subjects = {"unproven": now.pinned and now.pinned.subject, "right": now.subject}
    found = {
        style: now.sweeps[subject] for style, subject in subjects.items() if subject and subject in now.sweeps
    }
    series = {style: points for style, points in found.items() if points and not isinstance(points, str)}
    refusals = map(note, dict.fromkeys(x for x in found.values() if isinstance(x, str)))
    if not series:
        return join(refusals)
    sizes, times = zip(*(pair for points in series.values() for pair in points), strict=True)
    across = charts.log_axis("Every run-time size", sizes, lambda n: f"{n:,.0f}")
    up = charts.log_axis("Time", times, duration)
    keys = {style: "on show" if style == "right" else "pinned" for style in series}
    dots = (
        charts.Point(n, t, style, f"{keys[style]}, {n:,}: {duration(t)}")
        for style in series
        for n, t in series[style]
    )
    return join(charts.chart("Time against size", across, up, dots, keys, series), refusals)


def _compare(now: Snapshot) -> Html:
    pinned, entry = now.pinned, now.pinned_entry
    if pinned is None:
        return join(_sweeps(now), note("Pin a setting, then move the knobs to see the two side by side."))
    subject = pinned.subject
    said: object = tag("b", "Source only" if not subject.runs else "Stopped" if now.stopped else "Measuring…")
    tone = "plain"
    if entry:
        m, own = entry.result.measurement, now.result and now.result.measurement
        tone, said = verdict.tone_of(m), [tag("b", verdict.title_of(m)), " ", verdict.timing(m) or m.error]
        if own and own.ok and m.ok and subject != now.subject and not now.unbuilt:
            said = [said, f" · {verdict.beside(m, own, 'the one on show')}"]
    title = f"Pinned: {now.pinned_label or 'the original'} on {subject.target.name}{', cold caches' * subject.cold}"
    source = pinned.text and listing(pinned.text, subject.target.language.lexer, now.source.text)
    return join(tag(f"div.pinned.{tone}", tag("div.subject", title, title=title), said), _sweeps(now), source)


def _tuning_head(now: Snapshot) -> Html:
    budget = choice(
        "Budget", "budget", {n: f"{n} s" for n in BUDGETS}, now.choices.get("budget", DEFAULT_BUDGET)
    )
    names = {"": "automatic"} | {name: name for name in now.subject.setting}
    axes = [choice(name.capitalize(), name, names, now.choices.get(name, "")) for name in ("across", "down")]
    status = now.tuning
    bar = status and tag(
        f"div.progress.{status.tone}", tag("progress", value=f"{status.fraction:.3f}"), status.text
    )
    return join(budget, axes, bar)


def _tuning_depends(now: Snapshot) -> Hashable:
    """While a search runs, a figure for each trial would take its time."""
    times = [entry.result.made for entry in now.trials]
    if now.tuning_now:
        return max(times, default=0) // _SECONDS_BETWEEN_PLOTS
    return tuple(times)


def _tuning(now: Snapshot) -> Html:
    trials = [entry.result.measurement for entry in now.trials]
    if not now.subject.setting:
        return note("This kernel has no knobs.")
    if sum(m.ok for m in trials) < 2:
        return note("Press Tune to search the knobs." * (now.tuning is None))
    x, y = (
        name if (name := now.choices.get(axis)) in now.subject.setting else None
        for axis in ("across", "down")
    )
    with device_lock(None):
        figure = plots.png(plots.study_figure(trials, x, y, width=4.4))
    return picture(figure, "Best so far, a heat map, and which knobs matter")


HISTORY = View("history", _history, "instant", of_source=False, measures=True)
COMPARE = View("compare", _compare, "instant", _compare_head, of_source=False, measures=True)
TUNING = View(
    "tuning",
    _tuning,
    "slow",
    _tuning_head,
    ("across", "down"),
    _tuning_depends,
    of_source=False,
    measures=True,
)
