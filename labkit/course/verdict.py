"""What is said of an answer."""

from __future__ import annotations

from dataclasses import dataclass, field
from html import escape

_RIGHT, WRONG = "#2e9e5b", "#e5484d"  # each shows on a light page and on a dark one


@dataclass(frozen=True)
class Shortfall:
    """How an answer falls short. The rest says what the picture of one `launch` should mark.

    `lines` count in the traced source, `items` are numbered as in the trace, and `element` is the name of an array
    and a flat index.
    """

    message: str
    lines: tuple[int, ...] = ()
    items: tuple[int, ...] = ()
    element: tuple[str, int] | None = None
    launch: int = 0


@dataclass(frozen=True)
class Verdict:
    passed: bool
    message: str
    _picture: str = field(default="", compare=False)  # as HTML

    def __bool__(self) -> bool:
        return self.passed

    @property
    def _heading(self) -> str:
        return "Solved." if self.passed else "Not yet."

    def __repr__(self) -> str:
        return f"{self._heading} {self.message}"

    def _repr_html_(self) -> str:
        colour = _RIGHT if self.passed else WRONG
        first, _, quoted = self.message.partition("\n")
        code = f'<pre style="margin:6px 0 0;white-space:pre-wrap">{escape(quoted)}</pre>' * bool(quoted)
        return as_html(
            f'<div style="border-left:4px solid {colour};padding:4px 10px">'
            f'<b style="color:{colour}">{self._heading}</b> {escape(first)}{code}</div>{self._picture}'
        )


def as_html(content: str) -> str:
    """A notebook would otherwise take what stands between two dollar signs for mathematics."""
    return f'<div class="lk-exercise tex2jax_ignore mathjax_ignore">{content}</div>'
