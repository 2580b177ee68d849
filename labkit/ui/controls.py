"""The knobs, and the row of tools under them."""

from __future__ import annotations

import json
import re
from typing import Any

from labkit.scheduling.knobs import Knob
from labkit.ui.markup import Html, action, button, menu, tag
from labkit.ui.snapshot import Outlook, Place, Snapshot
from labkit.ui.survey import values_of
from labkit.ui.views import VIEWS

_MOST_TICKS, _LONG_NAME = 33, 14


def place_name(place: Place) -> str:
    return f"{place}: source only" if isinstance(place, str) else str(place)


def _switch(label: str, on: bool, does: dict[str, Any], **attributes: object) -> Html:
    return tag(
        "input.switch", type="checkbox", role="switch", aria_label=label, checked=on, **does, **attributes
    )


def _slider(name: str, values: list[Any], value: Any, outlook: Outlook, **common: object) -> Html:
    ticks = (
        tag(
            f"span.{'refused' * (x in outlook.refusals)}",
            tag("span", x),
            title=f"{x} would be refused: {outlook.refusals[x]}" if x in outlook.refusals else x,
            style=f"left:{100 * n / (len(values) - 1):.2f}%",
        )
        for n, x in enumerate(values)
        if len(values) <= _MOST_TICKS or x in outlook.refusals
    )
    track = tag(
        "input",
        type="range",
        max=len(values) - 1,
        value=values.index(value),
        data_values=json.dumps(list(map(str, values))),
        aria_label=name,
        aria_valuetext=f"{value}{', refused' * (value in outlook.refusals)}",
        **common,
    )
    width = len(values) * (1 + max(len(str(x)) for x in values))  # in characters, to name every tick
    styles = f"{'named' if width <= 20 else 'named-if-wide' * (width <= 44)}.{'stale' * outlook.stale}"
    return tag("div.slider", track, tag(f"div.ticks.{styles}", ticks))


def _knob(name: str, knob: Knob, value: Any, outlook: Outlook, locked: bool) -> Html:
    values, does = values_of(knob, value), action("move", name=name)
    common: dict[str, Any] = {"disabled": locked, "aria_description": knob.help or None}
    control: object
    if outlook.inert:
        control = tag(
            "span.muted",
            "has no effect here",
            title="With the other knobs as they are, each value gives the same kernel",
        )
    elif len(values) == 2 and all(isinstance(x, bool) for x in values):
        refusal = outlook.refusals.get(not value)
        mark = refusal and tag("span.refused", "off" if value else "on", title=f"Would be refused: {refusal}")
        control = _switch(name, value, does, **common), mark
    elif any(isinstance(x, str | bool) for x in values):
        options = {str(x): f"{x}{' ✕ refused' * (x in outlook.refusals)}" for x in values}
        control = menu(name, options, str(value), does, **common)
    else:
        box = tag(
            "input.value", type="text", value=value, aria_label=f"{name}, as a number", **does, **common
        )
        control = box, len(values) > 1 and _slider(name, values, value, outlook, **does, **common)
    help = tag("div.help", re.split(r"\. (?=[A-Z])", knob.help)[0], title=knob.help)
    return tag(
        f"div.knob.{'long' * (len(name) > _LONG_NAME)}",
        tag("div.control", tag("b", name, title=name), control),
        help,
        data_knob=name,
    )


def knobs(now: Snapshot) -> Html:
    locked = now.generated and now.draft is not None
    made = (
        _knob(name, knob, now.setting[name], now.outlooks.get(name, Outlook()), locked)
        for name, knob in now.knobs.items()
    )
    why = "An edit is of one setting. Go back to the generated kernel to move its knobs." if locked else None
    return tag(f"div.knobs.{'locked' * locked}", made, title=why)


def is_busy(now: Snapshot) -> bool:
    drawing = VIEWS[now.view].pace == "slow" and VIEWS[now.view].is_due(now) and not now.view_stopped
    return bool((now.unmeasured and not now.stopped) or drawing or now.to_sweep or now.tuning_now)


def tools(now: Snapshot) -> Html:
    subject, best = now.subject, now.best
    places = {name: name for name in map(place_name, now.places)}
    tuning = now.tuning_now
    tunable = subject.runs and bool(subject.setting) and not tuning
    cold = _switch("Cold caches", subject.cold, action("cold"), disabled=not subject.runs)
    return tag(
        "div.tools",
        menu("Device", places, place_name(subject.place), action("place"), title=place_name(subject.place)),
        tag("label", cold, "Cold caches", title="Empty the device's caches before each run"),
        button("Re-measure", action("again"), disabled=not subject.runs),
        button(
            "Best", action("best"), title=best and f"Go to {best.label or 'the original'}", disabled=not best
        ),
        button("Tuning…" if tuning else "Tune", action("tune"), "tune", disabled=not tunable),
        button("Stop", action("stop"), "stop", disabled=not is_busy(now)),
    )
