"""`Draft`: a source that is being given probes. The user's own text stays as it is, with more put around it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from labkit.tracing.pointers import Pointers
from labkit.tracing.syntax import Node, Tree
from labkit.tracing.trace import Kind, Probe

_NAME_CALLED = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\b(\w+)\s*\((\s*\))?""")


class Draft:
    """What is put in at one place stands in the order in which it was put.

    `normalized` has, for each sampler that is an argument, whether its coordinates run from 0 to 1.
    """

    def __init__(self, tree: Tree, normalized: frozenset[bool]) -> None:
        self.tree, self.normalized = tree, normalized
        self.pointers = Pointers(tree)
        self.probes: list[Probe] = []
        self.untraced = {line: f"which libclang cannot read ({why})" for line, why in tree.unread.items()}
        self.hidden_barriers = False
        self._edits: list[tuple[int, int, str]] = []

    def probe(self, kind: Kind, node: Node, **fields: Any) -> int:
        self.probes.append(Probe(kind, self.tree.line(node.start), **fields))
        return len(self.probes) - 1

    def leave_out(self, node: Node, why: str) -> None:
        self.untraced.setdefault(self.tree.line(node.start), why)

    def put(self, at: int, text: str, in_place_of: int = 0) -> None:
        """`in_place_of` is a count of characters. Their line breaks stay."""
        self._edits.append(
            (at, at + in_place_of, text + "\n" * self.tree.text.count("\n", at, at + in_place_of))
        )

    @contextmanager
    def around(self, node: Node, before: str, after: str, end: int | None = None) -> Iterator[None]:
        self.put(node.start, before)
        yield
        self.put(node.end if end is None else end, after)

    def calls_in(self, node: Node) -> list[re.Match[str]]:
        """Each name that is called, and its `()` if that is empty. The text has those that the tree has lost."""
        return [call for call in _NAME_CALLED.finditer(self.tree.text, node.start, node.end) if call[1]]

    def text(self) -> str:
        parts, done = [], 0
        for start, end, text in sorted(self._edits, key=lambda edit: edit[0]):
            if start >= done:
                parts += [self.tree.text[done:start], text]
                done = end
        return "".join([*parts, self.tree.text[done:]]).encode("latin-1").decode()
