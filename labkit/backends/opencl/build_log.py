"""Makes a driver's messages name the user's own file and line."""

from __future__ import annotations

import re

# A driver that ignores #line counts the lines of the text that it was given, under a name of its own.
_PLACE = re.compile(r"<(?:kernel|source|program source|stdin)>:(\d+)")
# PoCL's prefix for a built-in function, and its last line, which adds nothing.
_POCLS_OWN = re.compile(r"(?<=')_cl_|\nDevice .* failed to build the program$")
_MARKER = re.compile(r'[ \t]*#[ \t]*line[ \t]+(\d+)[ \t]+"([^"]*)"')


def own_place(source: str, line: int) -> tuple[str, int] | None:
    """The file and line that a line of the source stands for, by its #line directives."""
    for distance, text in enumerate(reversed(source.split("\n")[: max(line - 1, 0)])):
        if marker := _MARKER.match(text):
            return marker[2], int(marker[1]) + distance
    return None


def with_own_lines(log: str, source: str) -> str:
    """Places that the driver has named by the directives stay as they are."""

    def own(place: re.Match[str]) -> str:
        found = own_place(source, int(place[1]))
        return f"{found[0]}:{found[1]}" if found else place[0]

    return _PLACE.sub(own, _POCLS_OWN.sub("", log))


def messages_by_line(log: str, name: str) -> dict[int, str]:
    """What a log says of each line of one file. Drivers put the word "error" before the place or after it."""
    found: dict[int, list[str]] = {}
    for said in re.finditer(rf"(?m)^(?:(\w+): )?{re.escape(name)}:(\d+)(?::\d+)?(?: <[^>]*>)?: (.*)", log):
        found.setdefault(int(said[2]), []).append(": ".join(filter(None, [said[1], said[3]])))
    return {line: "\n".join(dict.fromkeys(messages)) for line, messages in found.items()}
