"""Prepares hand-written OpenCL: decodes it, brings its includes in, and defines its knobs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from labkit.errors import LabkitError

_INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]


def tidy(text: str) -> str:
    """Without a byte-order mark, padding or foreign line ends."""
    return re.sub(r"\r\n?", "\n", text.replace("\ufeff", "").replace("\0", "")).rstrip("\x1a")


def read(path: Path) -> str:
    from charset_normalizer import from_bytes

    try:
        data = path.read_bytes()
    except OSError as error:
        raise LabkitError(f"{path} cannot be read: {error.strerror}.") from None
    found = from_bytes(data, cp_isolation=_ENCODINGS, threshold=1.0, preemptive_behaviour=False).best()
    if found is None:
        raise LabkitError(f"{path} is not text. Save it as UTF-8.")
    return tidy(str(found))


def line_marker(number: int, name: str) -> str:
    """Makes the driver report the user's own file and line."""
    plain = re.sub(r"[^\w. -]", "_", name)
    return f'#line {number} "{plain}"'


def with_includes(
    text: str,
    name: str,
    folders: Sequence[Path],
    open_files: tuple[Path, ...] = (),
    once: set[Path] | None = None,
) -> str:
    """One self-contained source, so that a cluster, an export and the store all see the same text."""
    once = set() if once is None else once
    lines, in_comment = [], False
    for number, line in enumerate(text.split("\n"), 1):
        wanted = None if in_comment else _INCLUDE.match(line)
        for mark in re.findall(r"/\*|\*/|//", line):
            if mark == "//" and not in_comment:
                break
            in_comment = mark == "/*" or (in_comment and mark != "*/")
        path = next(
            (p.resolve() for folder in folders if wanted and (p := folder / wanted[1]).is_file()), None
        )
        if path is None:  # the driver reports a missing file, unless the line is switched off
            lines.append(line)
        elif path in open_files or path in once:
            lines.append("")
        else:
            inner, marked = re.subn(r"(?m)^[ \t]*#\s*pragma\s+once\b.*", "", read(path))
            once.update([path] * marked)
            inner = with_includes(inner, path.name, [path.parent, *folders], (*open_files, path), once)
            lines += [line_marker(1, path.name), inner, line_marker(number + 1, name)]
    return "\n".join(lines)


def macro_text(value: Any) -> str:
    text = str(int(value)) if isinstance(value, bool) else str(value)
    if not text.isprintable() or re.search(r"\\|/\*|//|\?\?", text):
        raise LabkitError(f"the knob value {value!r} cannot stand in a #define. Keep it to one plain line.")
    return text


def with_knobs(text: str, name: str, setting: Mapping[str, Any]) -> str:
    """Defines each knob. Where the source defines one itself, the knob's value replaces its own."""
    head = []
    for macro, value in setting.items():
        head.append(f"#define {macro} {macro_text(value)}")
        text = re.sub(
            rf"(?m)^[ \t]*#[ \t]*define[ \t]+{macro}(?![\w(])[^\n]*?(?=[ \t]*(/\*|//|$))", head[-1], text
        )
    return "\n".join([*head, line_marker(1, name), text])
