"""The syntax tree of a source that has no macros left, with each node's type and its place in the text."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from labkit.backends.opencl.libclang import is_kernel, kind_of, parse_bodies

_SPACES = {1: "global", 2: "local", 3: "constant", 5: "generic"}  # as clang numbers them


@dataclass(frozen=True)
class Type:
    """`form` is clang's kind for it, past any typedef. `space` is where a value of it lies."""

    handle: Any

    @cached_property
    def _plain(self) -> Any:
        return self.handle.get_canonical()

    @cached_property
    def form(self) -> str:
        return kind_of(self._plain)

    @property
    def space(self) -> str:
        if self.form in ("INVALID", "DEPENDENT"):
            return "private"
        return _SPACES.get(self._plain.get_address_space(), "private")

    @property
    def size(self) -> int:
        return 0 if self.form in ("INVALID", "DEPENDENT", "VOID") else max(int(self._plain.get_size()), 0)

    @property
    def alignment(self) -> int:
        return max(int(self.handle.get_align()), 1)

    @property
    def spelling(self) -> str:
        return str(self.handle.spelling)

    @property
    def canonical_spelling(self) -> str:
        return str(self._plain.spelling)

    @property
    def is_array(self) -> bool:
        return self.form in ("CONSTANTARRAY", "INCOMPLETEARRAY")

    @property
    def is_image(self) -> bool:
        return self.form not in ("POINTER", "RECORD") and bool(re.search(r"\bimage\dd", self._plain.spelling))

    @property
    def target(self) -> Type:
        """What a pointer points to, by the source's own name for it if that can be had."""
        return Type((self.handle if kind_of(self.handle) == "POINTER" else self._plain).get_pointee())

    @property
    def parameters(self) -> list[Type]:
        """Of a function, which takes an array as a pointer."""
        return [Type(kind) for kind in self._plain.argument_types()] if self.form == "FUNCTIONPROTO" else []

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its arrays and vectors. A vector of three takes the room of four."""
        if self.form not in ("CONSTANTARRAY", "EXTVECTOR"):
            return ()
        inner = Type(self._plain.element_type)
        return self.size // max(inner.size, 1), *inner.shape

    @property
    def element(self) -> Type:
        """Inside its arrays and vectors."""
        return Type(self._plain.element_type).element if self.shape else self

    @property
    def lanes(self) -> int:
        return int(self._plain.element_count) if self.form == "EXTVECTOR" else 1


class Node:
    def __init__(self, cursor: Any, origin: int, text: str) -> None:
        self.cursor = cursor
        self.kind = kind_of(cursor)
        extent = cursor.extent
        self.start: int = extent.start.offset - origin
        self.end: int = extent.end.offset - origin
        parts = (Node(part, origin, text) for part in cursor.get_children())
        self.children = [part for part in parts if not part.kind.endswith(("_ATTR", "TYPE_REF"))]
        if self.children:
            self._mend_extent(text)

    def _mend_extent(self, text: str) -> None:
        """Clang starts a call of one of its own functions at the arguments, and ends (float4)(0) at the 0."""
        first, last = self.children[0], self.children[-1]
        if first.start >= 0:
            self.start = min(self.start, first.start)
        elif self.kind == "CALL_EXPR":
            self.start = text.rfind(self.name, 0, self.start)
        self.end = max(self.end, last.end)
        before = text[self.start : last.start] if self.kind == "CSTYLE_CAST_EXPR" else ""
        if before.count("(") > before.count(")") and text[last.end : self.end].count(")") == 0:
            self.end = text.index(")", self.end) + 1

    @cached_property
    def name(self) -> str:
        return str(self.cursor.spelling)

    @cached_property
    def type(self) -> Type:
        return Type(self.cursor.type)

    @cached_property
    def declaration(self) -> int:
        """Tells apart what names refer to. A declaration refers to itself."""
        found = self.cursor.referenced
        return -1 if found is None else int(found.location.offset)

    @property
    def is_implicit(self) -> bool:
        """A conversion that the text does not show."""
        inner = self.children[0] if self.kind == "UNEXPOSED_EXPR" and len(self.children) == 1 else None
        return inner is not None and (inner.start, inner.end) == (self.start, self.end)

    @property
    def bare(self) -> Node:
        """Without parentheses and implicit conversions."""
        return self.children[0].bare if self.is_implicit or self.kind == "PAREN_EXPR" else self

    def walk(self) -> Iterator[Node]:
        waiting = [self]
        while waiting:
            yield (node := waiting.pop())
            waiting += reversed(node.children)

    def having(self, *kinds: str) -> Iterator[Node]:
        return (node for node in self.walk() if node.kind in kinds)


class Tree:
    """`text` has a character for each byte, as clang counts places in bytes.

    `unread` has the lines that clang could not make sense of, each with why. The tree may lack their statements.
    `uninitialized` has those that are sure to read a variable before it has a value, each with clang's words.
    """

    def __init__(self, source: str, options: Sequence[str]) -> None:
        self.text = source.encode(errors="replace").decode("latin-1")
        unit, origin = parse_bodies(self.text.encode("latin-1"), options)
        said = [(each.location.offset - origin, each) for each in unit.diagnostics]
        self.origin = origin
        self._lines = [0, *(end.end() for end in re.finditer("\n", self.text))]
        self.unread = {self.line(at): x.spelling for at, x in reversed(said) if at >= 0 and x.severity > 2}
        self.uninitialized = [(self.line(at), x.spelling) for at, x in said if x.option == "-Wuninitialized"]
        own = (top for top in unit.cursor.get_children() if top.location.offset >= origin)
        self.top = [
            Node(top, origin, self.text) for top in own if kind_of(top) in ("FUNCTION_DECL", "VAR_DECL")
        ]
        self.functions = [node for node in self.top if body_of(node)]
        self.kernels = [node for node in self.functions if is_kernel(node.cursor)]

    def line(self, offset: int) -> int:
        return bisect_right(self._lines, offset)

    def of(self, node: Node) -> str:
        return self.text[node.start : node.end]

    def operator(self, node: Node) -> str:
        """Of a unary or binary operator; or the `.` or `->` of a member or a swizzle, with what follows it."""
        first = node.children[0]
        if len(node.children) == 2:
            return self.text[first.end : node.children[1].start].strip()
        return "".join((self.text[node.start : first.start] + self.text[first.end : node.end]).split())


def body_of(function: Node) -> Node | None:
    return next((part for part in function.children if part.kind == "COMPOUND_STMT"), None)


def parameters_of(function: Node) -> list[Node]:
    return [part for part in function.children if part.kind == "PARM_DECL"]
