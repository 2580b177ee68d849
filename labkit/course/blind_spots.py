"""Finds what a source does that a trace would neither follow nor report, and that could pass a wrong answer."""

from __future__ import annotations

import re
from functools import lru_cache

from labkit.course.verdict import Shortfall
from labkit.tracing.preprocessing import preprocessed
from labkit.tracing.syntax import Node, Tree

_KEPT_NAME = re.compile(r"lk|(?:lk|LK)_\w*")


def _disguises_a_pointer(node: Node) -> bool:
    """As a number, or as bytes. It could come back as a private pointer, and those have no probes."""
    if node.type.form == "POINTER" and node.kind == "MEMBER_REF_EXPR":
        return True
    if not (node.kind == "CSTYLE_CAST_EXPR" or node.is_implicit):
        return False
    sides = node.type, node.children[-1].type
    if any(side.is_array or side.form == "VOID" or side.form.startswith("FUNCTION") for side in sides):
        return False
    targets = [side.target for side in sides if side.form == "POINTER"]
    if len(targets) == 2 and any(target.element.form == "POINTER" for target in targets):
        return targets[0].canonical_spelling != targets[1].canonical_spelling
    return len(targets) == 1


def _objection(node: Node) -> str | None:
    if node.kind == "GOTO_STMT":
        return "The trace cannot follow a goto. Use a loop."
    if node.kind.endswith("_DECL") and _KEPT_NAME.fullmatch(node.name):
        return f"The trace keeps the name {node.name} for itself. Choose another."
    if _disguises_a_pointer(node):
        return "The trace cannot tell where this pointer leads. Index the kernel's own arrays."
    return None


@lru_cache(maxsize=4)
def blind_spot(source: str, options: tuple[str, ...]) -> Shortfall | None:
    """A line that clang cannot read is left to the build, or to the trace, which both report it."""
    tree = Tree(preprocessed(source, ""), options)
    for node in (node for top in tree.top for node in top.walk()):
        if tree.line(node.start) not in tree.unread and (why := _objection(node)):
            return Shortfall(why, (tree.line(node.start),))
    for line, said in tree.uninitialized:
        return Shortfall(f"The {said}. A variable starts with no value, not even 0, so give it one.", (line,))
    return None
