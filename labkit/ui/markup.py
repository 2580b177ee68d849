"""Builds the panel's HTML. Text from users, compilers and drivers goes through `escape` here, and nowhere
else.
"""

from __future__ import annotations

import base64
import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from html import escape
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from pygments import token
from pygments.lexers import get_lexer_by_name

from labkit.runtime.measurement import Measurement, duration

_CLASSES = (
    (token.Comment.Preproc, "macro"),
    (token.Comment, "comment"),
    (token.Keyword, "keyword"),
    (token.Number, "number"),
    (token.String, "string"),
)
_MOST_LINES = 3000
_TITLES = {
    "ok": "Correct",
    "unchecked": "Unchecked",
    "wrong": "Wrong result",
    "refused": "Cannot run",
    "flood": "Too much output",
}
_STYLES = {"ok": " lk-good", "inconclusive": " lk-doubtful", "unchecked": "", "interrupted": ""}


class Pane(anywidget.AnyWidget):
    """Shows markup, and calls `on_pick` with the number of what was clicked."""

    _esm = (Path(__file__).parent / "pane.js").read_text()
    _css = (Path(__file__).parent / "pane.css").read_text()
    value = traitlets.Unicode("").tag(sync=True)

    def __init__(self, on_pick: Callable[[int], None] = lambda _: None) -> None:
        super().__init__()
        self.on_msg(lambda _, content, __: on_pick(int(content["pick"])))


@cache
def _lexer(language: str) -> Any:
    return get_lexer_by_name(language, stripnl=False)


def _highlighted(source: str, language: str) -> list[str]:
    lines = [""]
    for kind, text in _lexer(language).get_tokens(source):
        style = next((name for family, name in _CLASSES if kind in family), None)
        for n, part in enumerate(text.split("\n")):
            lines += [""] * (n > 0)
            lines[-1] += f'<span class="lk-{style}">{escape(part)}</span>' if style and part else escape(part)
    return lines[:-1]


def changed_lines(old: str, new: str) -> set[int]:
    matcher = difflib.SequenceMatcher(None, old.splitlines()[:_MOST_LINES], new.splitlines()[:_MOST_LINES])
    changes = [range(start, end) for tag, _, _, start, end in matcher.get_opcodes() if tag != "equal"]
    return {n for lines in changes for n in lines} if old else set()


def code(
    source: str,
    language: str = "c",
    before: str = "",
    steps: Sequence[Sequence[int]] = (),
    notes: Mapping[int, str] | None = None,
) -> str:
    """Marks the lines that differ from `before`. `notes` go under their lines, which count from 1."""
    changed, lines = changed_lines(before, source), []
    shown = "\n".join(source.split("\n")[:_MOST_LINES])
    for n, line in enumerate(_highlighted(shown, language)):
        note = (notes or {}).get(n + 1)
        style = " lk-faulty" if note else " lk-changed" if n in changed else ""
        made_by = f' data-steps="{" ".join(map(str, steps[n]))}"' if n < len(steps) and steps[n] else ""
        lines.append(f'<div class="lk-line{style}"{made_by}>{line}</div>')
        if note:
            lines.append(f'<div class="lk-note">{escape(note)}</div>')
    cut = ""
    if len(shown) < len(source):
        cut = paragraph(f"Only the first {_MOST_LINES} lines are shown.", muted=True)
    return f'<div class="lk-code" data-scroll tabindex="0" aria-label="Source"><div>{"".join(lines)}</div></div>{cut}'


def paragraph(text: str, muted: bool = False) -> str:
    style = ' class="lk-muted"' if muted else ""
    return f"<p{style}>{escape(text)}</p>"


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def cells(tag: str, row: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in row) + "</tr>"

    body = cells("th", head) + "".join(cells("td", row) for row in rows)
    return f'<div class="lk-scroll" data-scroll tabindex="0"><table class="lk-table">{body}</table></div>'


def picture(png: bytes, description: str, points: Iterable[tuple[float, float, str]] = ()) -> str:
    """`points` become buttons over the picture: across and down as fractions, and a label."""
    buttons = "".join(
        f'<button data-pick="{n}" style="left:{100 * x:.2f}%;top:{100 * y:.2f}%" '
        f'title="{escape(label)}" aria-label="{escape(label)}"></button>'
        for n, (x, y, label) in enumerate(points)
    )
    image = f'<img alt="{escape(description)}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
    return f'<div class="lk-plot">{image}{buttons}</div>'


def step_list(labels: Sequence[str], steps: Sequence[int | None], current: int) -> str:
    buttons = (
        f'<button data-pick="{n}" data-step="{"none" if step is None else step}"'
        f"{' aria-current' * (n == current)}>{escape(label)}</button>"
        for n, (label, step) in enumerate(zip(labels, steps, strict=True))
    )
    return f'<div class="lk-steps" data-scroll>{"".join(buttons)}</div>'


def finding(title: str, *lines: str) -> str:
    return f'<div class="lk-finding"><b>{escape(title)}</b>{"".join(map(paragraph, lines))}</div>'


def pair(left: str, right: str) -> str:
    return f'<div class="lk-pair"><div>{left}</div><div>{right}</div></div>'


def figures(m: Measurement, numpy_seconds: float | None = None) -> list[str]:
    if m.seconds is None:
        return []
    found = [f"{duration(m.seconds)} ± {duration(m.spread or 0)} over {m.runs} run{'s' * (m.runs != 1)}"]
    rates = {"GFLOP/s": m.gflops, "GB/s": m.gbps}
    found += [f"{rate:,.{0 if rate >= 100 else 2}f} {unit}" for unit, rate in rates.items() if rate]
    if numpy_seconds and m.seconds:
        ratio = numpy_seconds / m.seconds
        found.append(f"numpy takes {duration(numpy_seconds)}, {ratio:.{2 if ratio < 10 else 0}f} × as long")
    return found


def _feedback(m: Measurement) -> list[str]:
    words = {
        "registers": "registers",
        "spill_bytes": "B spilled",
        "resident_groups": "groups resident on a compute unit",
    }
    return [
        (f"{kernel}: " if len(m.feedback) > 1 else "")
        + ", ".join(f"{said[key]} {word}" for key, word in words.items() if key in said)
        for kernel, said in m.feedback.items()
    ]


def verdict(
    m: Measurement | None,
    waiting: str,
    notes: Sequence[str] = (),
    numpy_seconds: float | None = None,
    extra: str = "",
) -> str:
    """`extra` is markup. Without a measurement, the box says `waiting`."""
    style, title, body = "", waiting, ""
    if m:
        style = _STYLES.get(m.status, " lk-bad")
        title = _TITLES.get(m.status, m.status.capitalize())
        body = escape("  ·  ".join(figures(m, numpy_seconds)))
        if m.error:
            printed = " lk-printed" * (m.status == "build error")
            body += f'<div class="lk-log{printed}">{escape(m.error)}</div>'
        if m.output.strip() and m.status != "build error":
            body += f'<div class="lk-log lk-printed">{escape(m.output[:2000])}</div>'
        transfer = []
        if m.transfer_seconds:
            transfer = [f"Copying to and from the device takes {duration(m.transfer_seconds)} more"]
        unchecked = ["Pass expect= or verify= to have the result checked"] * (m.status == "unchecked")
        notes = [*filter(None, [m.compared]), *unchecked, *transfer, *_feedback(m), *notes]
    small = paragraph(" ".join(f"{note.rstrip('.')}." for note in notes), muted=True) if notes else ""
    return f'<div class="lk-verdict{style}" role="status"><b>{escape(title)}</b>{body}{extra}{small}</div>'


def snapshot(name: str, title: str, m: Measurement | None, source: str) -> str:
    """Plain markup for a saved or exported notebook. While the panel is live, it hides the class `name`."""
    outcome = "Not measured."
    if m is not None:
        details = "; ".join([*figures(m), *filter(None, [m.error])])
        outcome = f"{_TITLES.get(m.status, m.status.capitalize())}: {details}"
    listing = f'<pre style="max-height:400px;overflow:auto">{escape(source)}</pre>'
    return f'<div class="{name}"><p><b>{escape(title)}</b></p>{paragraph(outcome)}{listing}</div>'
