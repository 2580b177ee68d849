"""What `print` and `breakpoint` do in the check of a function object."""

from __future__ import annotations

import io
import threading
from typing import Any

_MOST_LINES, _MOST_CHARACTERS = 64, 8000


class Printed:
    """Keeps the first lines. It shows them too, unless it runs in the background, as a panel's check does."""

    def __init__(self) -> None:
        self.text = ""
        self._full = False
        self._foreground = threading.current_thread() is threading.main_thread()

    @property
    def debuggers(self) -> dict[Any, Any]:
        """In the background, nobody could answer a debugger."""
        return {print: self._print} | ({breakpoint: breakpoint} if self._foreground else {})

    def _print(self, *values: Any, **options: Any) -> None:
        if self._full:
            return
        self._full = self.text.count("\n") >= _MOST_LINES or len(self.text) >= _MOST_CHARACTERS
        buffer = io.StringIO()
        options["file"] = buffer
        print(*values, **options)
        new = (
            "The rest is left out. Print under a test, such as `if i == 0:`.\n"
            if self._full
            else buffer.getvalue()
        )
        self.text += new
        if self._foreground:
            print(new, end="", flush=True)
