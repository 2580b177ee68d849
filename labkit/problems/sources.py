"""Prepares hand-written OpenCL: decodes it, defines its knobs, and brings its includes in."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from labkit.errors import LabkitError

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]
_COMMENT_OR_LITERAL = re.compile(
    r"""(/\*.*?\*/|//[^\n]*)|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'""", re.DOTALL
)
_INCLUDE = re.compile(r'\s*(#\s*include\b\s*(?:["<]([^">]+)[">]|(\w.*?)(?=\s*$)))')
_DIRECTIVE = re.compile(r"\s*#\s*(\w*)")


def tidy(text: str) -> str:
    """Without a byte-order mark, padding or foreign line ends."""
    return re.sub(r"\r\n?", "\n", text.replace("\ufeff", "").replace("\0", "")).rstrip("\x1a")


def read(path: Path) -> str:
    from charset_normalizer import from_path

    try:
        found = from_path(path, cp_isolation=_ENCODINGS, threshold=1.0, preemptive_behaviour=False).best()
    except OSError as error:
        raise LabkitError(f"{path} cannot be read: {error.strerror}.") from None
    if found is None:
        raise LabkitError(f"{path} is not text. Save it as UTF-8.")
    return tidy(str(found))


def marked_name(name: str) -> str:
    return re.sub(r"[^\w. -]", "_", name)


def line_marker(number: int, name: str) -> str:
    """Makes the driver report the user's own file and line."""
    return f'#line {number} "{marked_name(name)}"'


def _definition(macro: str, value: Any) -> str:
    text = str(int(value)) if isinstance(value, bool) else str(value)
    outside_strings = re.sub(r'"(?:\\.|[^"\\])*"', "", text)
    if not text.isprintable() or "??" in text or re.search(r"\\\s*$|/\*|//", outside_strings):
        raise LabkitError(
            f"the value {value!r} of {macro} cannot stand in a #define. Keep it to one plain line."
        )
    return f"#define {macro} {text}"


def _with_knobs(text: str, setting: Mapping[str, Any]) -> str:
    """Where the source defines a knob itself, the knob's value replaces its own."""

    def replaced(own: re.Match[str]) -> str:
        return _definition(own[1], setting[own[1]]) + "\n" * own[0].count("\n")

    for macro in setting:
        own = rf"(?m)^[ \t]*#[ \t]*define[ \t]+({macro})(?![\w(])(?:\\\n|[^\n])*?(?=[ \t]*(/\*|//|$))"
        text = re.sub(own, replaced, text)
    return text


def _without_comments(text: str) -> str:
    """Blanks them, so that all else keeps its line and column."""
    return _COMMENT_OR_LITERAL.sub(lambda part: re.sub(r".", " ", part[0]) if part[1] else part[0], text)


def without_unused(source: str, macros: Iterable[str]) -> str:
    """Drops the definitions of those macros that nothing mentions. Pasted tokens could spell any of them."""
    code = _without_comments(source)
    for macro in () if "##" in code else macros:
        definition = re.compile(rf"(?m)^#define {macro} .*$")
        if not re.search(rf"\b{macro}\b", definition.sub("", code)):
            source = definition.sub("", source)
    return source


class _Assembly:
    """The lines of a source so far, with its headers in place."""

    def __init__(self, setting: Mapping[str, Any], expand: Callable[[str, str], str | None]) -> None:
        self.setting = setting
        self.expand = expand
        self.lines: list[str] = []
        self.depth = 0  # of #if
        self.guards: dict[Path, str] = {}  # for the headers with `#pragma once`
        self.done: set[Path] = set()  # those of them that are in, whichever branches are taken

    def _find(self, include: re.Match[str], folders: Sequence[Path]) -> Path | None:
        name = include[2] or (self.expand("\n".join(self.lines), include[3]) or "").strip('"<>')
        return next(((folder / name).resolve() for folder in folders if (folder / name).is_file()), None)

    def _add_header(self, path: Path, folders: Sequence[Path], open_files: tuple[Path, ...]) -> None:
        text, once = re.subn(r"(?m)^[ \t]*#\s*pragma\s+once\b", "", read(path))
        guarded = once and (self.depth or path in self.guards)
        if guarded:
            guard = self.guards.setdefault(path, f"LABKIT_ONCE_{len(self.guards)}")
            self.lines += [f"#ifndef {guard}", f"#define {guard}"]
        if once and not self.depth:
            self.done.add(path)
        self.add(text, path.name, [path.parent, *folders], (*open_files, path))
        if guarded:
            self.lines.append("#endif")

    def add(self, text: str, name: str, folders: Sequence[Path], open_files: tuple[Path, ...]) -> None:
        text = _with_knobs(text, self.setting)
        self.lines.append(line_marker(1, name))
        marked_branch = False
        lines = zip(text.split("\n"), _without_comments(text).split("\n"), strict=True)
        for number, (line, code) in enumerate(lines, 1):
            include = _INCLUDE.match(code)
            path = self._find(include, folders) if include else None
            if include and path:
                before, after = line[: include.start(1)], line[include.end(1) :]
                self.lines += [before] if before.strip() else []
                if path not in open_files and path not in self.done:
                    self._add_header(path, folders, open_files)
                self.lines += [line_marker(number, name), after] if after.strip() else []
                self.lines += [] if after.strip() else [line_marker(number + 1, name)]
                marked_branch |= self.depth > 0
                continue
            self.lines.append(line)  # the driver reports a missing file, unless the line is switched off
            word = directive[1] if (directive := _DIRECTIVE.match(code)) else ""
            self.depth += word.startswith("if") - (word == "endif")
            # A marker in a branch that is not taken does nothing, so the next branch needs its own.
            if marked_branch and word in ("else", "elif", "endif") and not line.endswith("\\"):
                self.lines.append(line_marker(number + 1, name))


def assembled(
    text: str,
    name: str,
    folders: Sequence[Path],
    macros: Mapping[str, str],
    setting: Mapping[str, Any],
    expand: Callable[[str, str], str | None],
) -> str:
    """One self-contained source, so that a cluster, an export and the store all see the same text.

    `expand(before, words)` gives the header that `#include words` means after the text `before`.
    """
    assembly = _Assembly(setting, expand)
    assembly.lines += [_definition(macro, value) for macro, value in {**macros, **setting}.items()]
    assembly.add(text, name, folders, ())
    return "\n".join(assembly.lines)
