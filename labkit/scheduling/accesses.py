"""How a step names some of a tensor's reads: "x[i, k]", or "x[j, :]"."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable

from labkit.ir.expr import Expr, Load, find
from labkit.ir.printer import show


def tensor_in(text: str, tensors: Container[str]) -> tuple[str, str | None]:
    """The tensor that a step's argument names, and the argument again if it names only some reads."""
    names = (text[:n] for n, letter in enumerate(text) if letter == "[" and text.endswith("]"))
    name = None if text in tensors else next((name for name in names if name in tensors), None)
    return (text, None) if name is None else (name, text)


def _positions(indices: str) -> list[str]:
    """Splits at the commas that no bracket holds."""
    parts, depth = [""], 0
    for letter in indices:
        depth += (letter in "([") - (letter in ")]")
        if letter == "," and not depth:
            parts.append("")
        elif not letter.isspace():
            parts[-1] += letter
    return parts


def _stands_for(text: str, index: Expr) -> bool:
    words = set(re.findall(r"[^\W\d]\w*", text)) - {at.buffer.name for at in find(index, Load)}
    return text in (":", "".join(show(index).split())) or (bool(index.vars) and words == index.vars)


def selects(access: str, at: Load) -> bool:
    """An index stands for any that uses the same loops, so "x[i]" takes in x[i + 1]. A colon stands for any."""
    if not access.startswith(f"{at.buffer.name}["):
        return False
    given = _positions(access[len(at.buffer.name) + 1 : -1])
    return len(given) == len(at.args) and all(map(_stands_for, given, at.args))


def alike(one: str, other: str, bodies: Iterable[Expr]) -> bool:
    """Whether two names have a read in common."""
    return any(selects(one, at) and selects(other, at) for body in bodies for at in find(body, Load))
