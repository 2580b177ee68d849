"""Source as HTML: highlighted and numbered, with what has changed and what is at fault marked."""

from __future__ import annotations

import difflib
import zlib
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

from pygments import token
from pygments.lexers import get_lexer_by_name

from labkit.ui.markup import Html, join, note, tag

_CLASSES = (
    (token.Comment.Preproc, "macro"),
    (token.Comment, "comment"),
    (token.Keyword, "keyword"),
    (token.Number, "number"),
    (token.String, "string"),
)
_MOST_LINES = 3000


@cache
def _lexer(language: str) -> Any:
    return get_lexer_by_name(language, stripnl=False)


@lru_cache(maxsize=4096)
def _lexed(text: str, language: str) -> list[Html]:
    """Each line, without the spaces that it starts with."""
    lines: list[list[object]] = [[]]
    for kind, token_text in _lexer(language).get_tokens(f"{text}\n"):
        style = next((name for family, name in _CLASSES if kind in family), None)
        for n, part in enumerate(token_text.split("\n")):
            lines += [[] for _ in range(n > 0)]
            if part := part if lines[-1] else part.lstrip(" "):
                lines[-1].append(tag(f"span.{style}", part) if style else part)
    return [join(line) for line in lines[:-1]]


def _highlighted(lines: Sequence[str], language: str) -> list[Html]:
    """A knob changes few lines, so they are lexed apart, unless a comment or a macro spans several."""
    whole = "\n".join(lines)
    pieces = [whole] if "/*" in whole or "\\\n" in whole else lines
    return [line for piece in pieces for line in _lexed(piece, language)]


def _changed(old: str, new: Sequence[str]) -> set[int]:
    """A line that follows a deletion counts too, or the deletion would not show."""
    matcher = difflib.SequenceMatcher(None, old.split("\n")[:_MOST_LINES], new)
    changes = [
        range(start, max(end, start + 1)) for op, _, _, start, end in matcher.get_opcodes() if op != "equal"
    ]
    return {n for lines in changes for n in lines} if old else set()


@lru_cache(maxsize=16)
def _listing(
    source: str,
    language: str,
    before: str,
    steps: Sequence[Sequence[int]],
    marks: tuple[tuple[int, str], ...],
    advised: tuple[int, ...],
) -> Html:
    every = source.removesuffix("\n").split("\n")
    lines, notes, rows = every[:_MOST_LINES], dict(marks), []
    changed = _changed(before, lines)
    for n, (text, line) in enumerate(zip(lines, _highlighted(lines, language), strict=False)):
        depth = len(text) - len(text.lstrip(" "))
        calm = "advised" * (n + 1 in advised)
        style = "faulty" if n + 1 in notes and not calm else f"{'changed' * (n in changed)}.{calm}"
        made_by = " ".join(map(str, steps[n])) if n < len(steps) and steps[n] else None
        indent = tag("span.indent", " " * depth)
        rows.append(tag(f"div.line.{style}", indent, line, style=f"--depth:{depth}", data_steps=made_by))
        rows += [tag(f"div.mark.{calm}", notes[n + 1])] if n + 1 in notes else []
    cut = len(every) > _MOST_LINES and note(f"Only the first {_MOST_LINES:,} lines are shown.")
    faults = [mark for mark in marks if mark[0] not in advised]  # advice does not scroll
    version = zlib.crc32(ascii((source, faults)).encode())
    return tag("div.code", rows, cut, data_scroll=version, tabindex=0, role="group", aria_label="Source")


def listing(
    source: str,
    language: str = "c",
    before: str = "",
    steps: Sequence[Sequence[int]] = (),
    marks: Mapping[int, str] | None = None,
    advised: Sequence[int] = (),
) -> Html:
    """Marks the lines that differ from `before`. `marks` go under their lines, which count from 1.

    A mark is a fault, unless its line is among `advised`.
    """
    return _listing(source, language, before, steps, tuple((marks or {}).items()), tuple(advised))
