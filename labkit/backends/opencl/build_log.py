"""Makes a driver's messages name the user's own file and line."""

from __future__ import annotations

import re

# A driver that ignores #line counts the lines of the text that it was given, under a name of its own.
_PLACE = re.compile(r"<(?:kernel|source|program source|stdin)>:(\d+)")
_MARKER = re.compile(r'[ \t]*#[ \t]*line[ \t]+(\d+)[ \t]+"([^"]*)"')


def with_own_lines(log: str, source: str) -> str:
    """Follows the source's #line directives. Places that the driver has named by them stay as they are."""
    lines = source.split("\n")

    def own(place: re.Match[str]) -> str:
        for distance, line in enumerate(reversed(lines[: max(int(place[1]) - 1, 0)])):
            if marker := _MARKER.match(line):
                return f"{marker[2]}:{int(marker[1]) + distance}"
        return place[0]

    return _PLACE.sub(own, log)
