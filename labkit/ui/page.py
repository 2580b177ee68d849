"""Draws a snapshot as the regions of the page. static/panel.js puts each in its place."""

from __future__ import annotations

import time
from dataclasses import asdict
from typing import Any

from labkit.backends.opencl.build_log import messages_by_line
from labkit.backends.opencl.target import takes_opencl
from labkit.problems.edited import Editable
from labkit.problems.sources import marked_name
from labkit.scheduling.knobs import describe
from labkit.ui import controls
from labkit.ui.listing import listing
from labkit.ui.markup import Html, action, button, join, knob_button, note, sentence, tag
from labkit.ui.snapshot import Drawing, Snapshot
from labkit.ui.verdict import verdict
from labkit.ui.views import GROUPS, VIEWS


def _marks_of(view: str, now: Snapshot) -> dict[int, str]:
    return dict(drawing.marks) if (drawing := VIEWS[view].current(now)) else {}


def _faults(now: Snapshot) -> dict[int, str]:
    found = _marks_of("sanitize", now)
    problem, m = now.subject.problem, now.result and now.result.measurement
    if m and m.status == "build error" and isinstance(problem, Editable):
        found |= messages_by_line(m.error or "", marked_name(problem.filename))
    return found


def marks(now: Snapshot) -> dict[int, str]:
    """What has been said of each line of the source's text. The driver's and the sanitizer's word comes first."""
    return _marks_of("advice", now) | _faults(now)


def _advised(now: Snapshot) -> list[int]:
    """The lines whose mark is only advice."""
    return sorted(marks(now).keys() - _faults(now).keys())


def _source_tools(now: Snapshot) -> Html:
    copy = tag("button", "Copy", type="button", data_copy=True)
    if now.draft is None:
        editable = not now.generated or (now.source.program and takes_opencl(now.subject.target))
        edit = button(
            "Edit",
            action("edit"),
            disabled=not editable,
            title=None if editable else "There is no OpenCL here to edit",
        )
        return join(tag("b", now.subject.target.language.name if now.generated else "OpenCL C"), edit, copy)
    state = tag("b", "Editing", tag("span.badge", "not built"))
    back = button(
        "Back to generated" if now.generated else "Back to original",
        action("back"),
        title="The edit is kept",
    )
    return join(state, button("Build", action("build"), "primary", title="Shift+Enter"), back, copy)


def _source(now: Snapshot) -> Html:
    program = now.source.program
    if now.draft:
        return Html()
    if now.source.text:
        language = program.language.lexer if program else "c"
        steps = program.line_steps if program else ()
        return listing(now.source.text, language, now.before, steps, marks(now), _advised(now))
    result = now.result
    why = result and tag("p", sentence(result.measurement.error or ""))
    return tag(
        "div.refusal",
        tag("b", "This setting has no kernel"),
        why,
        result and result.fix and knob_button(result.fix),
    )


def _kept(now: Snapshot) -> Html:
    rows = []
    for draft in now.kept:
        when = time.strftime("Edit of %d %b %H:%M", time.localtime(draft.made))
        origin = draft.knobs and f", from {describe(draft.knobs)}"
        label = tag(
            "span", when, " ", tag("code", draft.change), title=f"{when}{origin or ''}\n{draft.change}"
        )
        delete = button("Delete", action("delete", id=draft.id), data_confirm="For good?")
        rows.append(tag("div", label, button("Restore", action("restore", id=draft.id)), delete))
    return tag("div.kept", rows) if rows else Html()


def _tabs(now: Snapshot) -> Html:
    def tab(name: str) -> Html:
        style = f"tab.{'unfit' * (not VIEWS[name].suits(now))}"
        return button(
            name.capitalize(), action("view", name=name), style, aria_pressed=str(name == now.view).lower()
        )

    rows = (
        tag("div", tag("span.muted", title), map(tab, names), role="group", aria_label=title)
        for title, names in GROUPS.items()
    )
    return tag("div.tabs", rows)


def _view(now: Snapshot) -> tuple[Html, int | None]:
    view = VIEWS[now.view]
    drawing = view.current(now)
    fresh = drawing is not None
    if drawing is None:
        drawing = now.drawings[now.view][1] if now.view in now.drawings else Drawing("")
    status = not fresh and note(
        "Stopped. Press the view's name to draw it." if now.view_stopped else view.waiting
    )
    body = tag(
        f"div.drawing.{'stale' * (not fresh or (now.unbuilt and view.of_source))}",
        Html(drawing.html),
        data_view=now.view,
    )
    head = view.head(now)
    page = join(tag("div.head", head), body, tag("div.status", status))
    return page, drawing.lit if fresh else None


def regions(now: Snapshot, alone: bool = False) -> dict[str, Any]:
    view, lit = _view(now)
    drawn: dict[str, Any] = {"knobs": controls.knobs(now), "view": view}
    if alone:
        return drawn | {"verdict": join(tag("div.warning", x) for x in now.notes)}
    editor = now.draft and {
        "draft": asdict(now.draft),
        "built": now.source.text,
        "marks": marks(now),
        "advised": _advised(now),
    }
    return drawn | {
        "tools": controls.tools(now),
        "verdict": verdict(now),
        "bar": _source_tools(now),
        "source": _source(now),
        "kept": _kept(now),
        "tabs": _tabs(now),
        "code": {"text": now.source.text, "editor": editor, "lit": lit},
    }
