"""numpy's `einsum`: reading its subscripts, and contracting its operands two at a time."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from labkit.arguments import Name, checked, shown
from labkit.errors import LabkitError, counted
from labkit.frontend.expressions.formulas import Formula
from labkit.frontend.expressions.reductions import axis, dot
from labkit.frontend.expressions.shapes import broadcast, matching, same, simplified
from labkit.frontend.expressions.tensors import Tensor, stage
from labkit.frontend.values import Value
from labkit.ir.dtypes import is_half
from labkit.ir.evaluate import evaluate
from labkit.ir.stmt import Requirement
from labkit.ir.symbol import numbered

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Operand(NamedTuple):
    tensor: Tensor
    labels: list[str]  # a letter for each axis, or b0, b1 and so on for those of `...`


def _parsed(subscripts: str, tensors: Sequence[Tensor]) -> tuple[list[_Operand], list[str]]:
    """The operands, and the labels of the result."""
    what = f"einsum {shown(subscripts)}"
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    matches = [_TERM.fullmatch(term) for term in (*left.split(","), right)]
    if not all(matches):
        raise LabkitError(
            f"{what} cannot be read. Give a letter for each axis, or `...` once for several, with commas "
            "between operands, as in 'ik,jk->ij'."
        )
    *terms, (head, dots, tail) = (match.groups() for match in matches if match)
    if len(terms) != len(tensors):
        raise LabkitError(
            f"{what} describes {counted(len(terms), 'operand')}, but got {len(tensors)}. Pass one for each."
        )
    spare = [x.ndim - len(before + after) for x, (before, _, after) in zip(tensors, terms, strict=True)]
    batch = [f"b{n}" for n in range(max(spare))]
    operands = []
    for x, (before, ellipsis, after), count in zip(tensors, terms, spare, strict=True):
        if count < 0 or (count and not ellipsis):
            raise LabkitError(
                f"{what} gives {x.name} {counted(len(before + after), 'letter')}, but it has shape {x.shape}. "
                "Give a letter for each axis, or `...` for the rest."
            )
        operands.append(_Operand(x, [*before, *batch[len(batch) - count :], *after]))
    uses = Counter(letter for before, _, after in terms for letter in before + after)
    if not arrow:
        return operands, [*batch, *sorted(letter for letter in uses if uses[letter] == 1)]
    if batch and not dots:
        raise LabkitError(
            f"{what} has no place in its result for the axes of `...`. Put `...` after `->` too."
        )
    if len(set(head + tail) & uses.keys()) < len(head + tail):
        raise LabkitError(
            f"{what} has a letter after `->` that is repeated, or that no operand has. Use each of "
            f"{', '.join(uses) or 'their letters'} at most once."
        )
    return operands, [*head, *batch, *tail]


def _extents(operands: Sequence[_Operand]) -> tuple[dict[str, Any], list[Requirement]]:
    """The extent of each label. One of 1 stretches to fit another operand, but not its own diagonal."""
    extents: dict[str, Any] = {}
    fits: list[Requirement] = []
    for x, labels in operands:
        for label, extent in zip(labels, x.shape, strict=True):
            own, other = x.shape[labels.index(label)], extents.get(label, 1)
            what = f"einsum needs one extent for {label if len(label) == 1 else '`...`'}, but"
            fits += matching(own, extent, f"{what} {x.name} has {own} and {extent}. Slice it to be square.")
            refusal = f"{what} it is {extent} in {x.name} and {other} before that. Check the letters' order."
            (extents[label],), tests = broadcast([[other], [extent]], refusal)
            fits += tests
    return extents, fits


def _contraction(op: str, operands: Sequence[_Operand], kept: list[str], dtype: Any) -> Formula:
    extents, fits = _extents(operands)
    summed = {label: axis(label, extent) for label, extent in extents.items() if label not in kept}

    def element(*at: Value) -> Value:
        loops = dict(zip(kept, at, strict=True)) | summed
        factors = [
            x._at([0 if same(n, 1) else loops[label] for label, n in zip(labels, x.shape, strict=True)])
            for x, labels in operands
        ]
        return dot(factors, list(summed.values()), dtype)

    def with_numpy(array: Any) -> Any:
        number = list(extents).index
        known = "float32" if dtype == "bfloat16" else dtype  # numpy's einsum does not take bfloat16
        parts = [(array(x).astype(known, copy=False), [*map(number, labels)]) for x, labels in operands]
        return np.einsum(*itertools.chain(*parts), [*map(number, kept)], optimize=True).astype(
            dtype, copy=False
        )

    return Formula(op, [extents[label] for label in kept], element, kept, with_numpy, fits)


def _cheapest_pair(operands: Sequence[_Operand], result: Sequence[str]) -> tuple[tuple[int, int], list[str]]:
    """The two with the fewest products, then the smallest result; and the labels which that result keeps."""
    extents, _ = _extents(operands)

    def points(labels: Sequence[str]) -> int:
        return math.prod(evaluate(simplified(extents[label]), {}) for label in labels)

    choices = []
    for pair in itertools.combinations(range(len(operands)), 2):
        needed = {*result, *(label for n, x in enumerate(operands) if n not in pair for label in x.labels)}
        labels = list(dict.fromkeys(label for n in pair for label in operands[n].labels))
        kept = [label for label in labels if label in needed]
        choices.append((points(labels), points(kept), pair, kept))
    return min(choices)[2:]


@checked
def einsum(subscripts: str, *operands: Tensor, name: Name | None = None) -> Tensor:
    """numpy's `einsum`, with a loop for each letter. Over two operands go in pairs, by the stages <name>_part."""
    waiting, result = _parsed(subscripts, operands)
    dtype = np.result_type(*(x.dtype for x in operands))
    wide = np.dtype("float32") if is_half(dtype) else dtype
    names = numbered(f"{name}_part")
    while len(waiting) > 2:
        (first, second), kept = _cheapest_pair(waiting, result)
        part = _contraction("einsum_part", [waiting[first], waiting.pop(second)], kept, wide)
        waiting[first] = _Operand(stage(part, name and next(names)), kept)
    return stage(_contraction("einsum", waiting, result, dtype), name)
