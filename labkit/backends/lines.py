"""Breaks a statement that is too long for one line, where its operators bind the least."""

from __future__ import annotations

import re
from itertools import pairwise

WIDTH = 110
INDENT = "    "
# A line may end with one of these; the first is the best.
_ENDINGS = (
    r"; ",
    r", ",
    r" [-+*/]?= ",
    r" [?:] ",
    r" \|\| ",
    r" && ",
    r" (?:[<>=!]=|[<>&|^]|<<|>>) ",
    r" [-+] ",
)
_TOKEN = re.compile(
    "|".join(f"({ending})" for ending in (*_ENDINGS, r" [*/%] ", r"(?<=\w)\(")) + r"|[][(){}]"
)
_Cut = tuple[tuple[int, int], int]  # how bad it is, by depth and by operator; and where


def _cuts(text: str) -> list[_Cut]:
    found, depth = [], 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token.lastindex:
            found.append(((depth, token.lastindex), token.end()))
    return found


def wrapped(text: str, depth: int) -> list[str]:
    if len(INDENT) * depth + len(text) <= WIDTH:
        return [(INDENT * depth + text).rstrip()]
    lines = [INDENT * depth]

    def fits(line: str, start: int, stop: int) -> bool:
        return len(line) + len(text[start:stop].rstrip()) <= WIDTH

    def fill(start: int, stop: int, cuts: list[_Cut], indent: str) -> None:
        if fits(lines[-1], start, stop) or not cuts:
            lines[-1] += text[start:stop]
            return
        best, count = min(cuts)[0], len(lines)
        for a, b in pairwise([start, *(at for cost, at in cuts if cost == best), stop]):
            # A part that was broken ends its line. One that no line holds starts here, if there is room.
            stays = fits(lines[-1], a, b) or (not fits(indent, a, b) and len(lines[-1]) < WIDTH // 2)
            if a != start and (len(lines) > count or not stays):
                lines.append(indent)
            count, inner = len(lines), [cut for cut in cuts if a < cut[1] < b]
            fill(a, b, inner, indent + INDENT * (lines[-1] == indent))

    fill(0, len(text), _cuts(text), INDENT * (depth + 2))
    return [line.rstrip() for line in lines]
