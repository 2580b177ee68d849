"""Carries source lines from one compilation of a function to another, by matching their instructions."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from labkit.assembly.code import Instruction

_MOST_PAIRS = 50_000_000
# What two compilations choose freely: labels, the offsets of tables, and registers, but for a vector's width.
_FREE = re.compile(
    r"\.L\d+|rip \+ \w+|(?<=[xyz]mm)\d+|\b[a-z]\d+[bwd]?\b|\b[re]?(?:[a-d][xl]|[sd]il?|bpl?)\b"
)


def _forms(each: Instruction) -> tuple[str, str, str]:
    """From the loosest to the closest: its operation, that with the kinds of its operands, and their numbers too."""
    close = _FREE.sub("_", each.text)
    operation = "branch" if each.flow == "branch" else close.partition(" ")[0]
    touches = f"{operation} {each.loads is None} {each.stores is None} {each.spill}"
    return touches, re.sub(r"\[[^\]]*\]|\b\d\w*", "_", close), close


def _pairs(own: Sequence[Instruction], other: Sequence[Instruction], least: int) -> Iterator[tuple[int, int]]:
    """The order-keeping pairs that share the most forms in all. Each shares at least `least`."""
    numbers: dict[tuple[int, str], int] = {}
    left, right = (
        np.array([[numbers.setdefault(form, len(numbers)) for form in enumerate(_forms(x))] for x in code])
        for code in (own, other)
    )
    best = np.zeros((len(own) + 1, len(other) + 1), np.uint16)
    for i, forms in enumerate(left):
        shared = np.cumprod(right == forms, axis=1).sum(axis=1)
        with_pair = best[i, :-1] + shared * (shared >= least)
        best[i + 1, 1:] = np.maximum.accumulate(np.maximum(best[i, 1:], with_pair))
    i, j = len(own), len(other)
    while best[i, j]:
        if best[i, j] == best[i - 1, j]:
            i -= 1
        elif best[i, j] == best[i, j - 1]:
            j -= 1
        else:
            i, j = i - 1, j - 1
            yield i, j


def with_matched_lines(code: Sequence[Instruction], twin: Sequence[Instruction]) -> tuple[Instruction, ...]:
    """An instruction with no match has no line. A second, stricter round finds those that have moved."""
    found = list(code)
    own, other = list(range(len(code))), list(range(len(twin)))
    for least in (1, 2):
        if 0 < len(own) * len(other) <= _MOST_PAIRS:
            pairs = _pairs([code[n] for n in own], [twin[n] for n in other], least)
            matched = {own[i]: other[j] for i, j in pairs}
            for n, its_twin in matched.items():
                found[n] = replace(code[n], places=twin[its_twin].places)
            own, other = sorted(set(own) - matched.keys()), sorted(set(other) - set(matched.values()))
    return tuple(found)
