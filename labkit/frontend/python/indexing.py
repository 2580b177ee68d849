"""Indexes an array: each index is proved to be in range, tested before launch, or tested at run time."""

from __future__ import annotations

import ast
from functools import reduce
from typing import Any

from labkit.errors import LabkitError
from labkit.frontend.python import ints
from labkit.frontend.python.claims import Claim
from labkit.frontend.python.frame import Frame
from labkit.frontend.python.kinds import lowered
from labkit.frontend.python.objects import Subarray, is_number
from labkit.frontend.values import Value, node_of
from labkit.ir import algebra as alg
from labkit.ir import proofs
from labkit.ir.dtypes import INDEX
from labkit.ir.expr import Buffer, Expr, Op, Param, Var, load
from labkit.ir.printer import show
from labkit.ir.symbol import label_of


def subscripted(frame: Frame, base: Subarray, key: Any, node: ast.expr) -> Value | Subarray:
    """An element, or a row if there are too few indices for that."""
    if frame.unit.group or base.buffer.scope != "global":
        frame.require_entry()
    indices = list(base.indices)
    for given in key if isinstance(key, tuple) else (key,):
        indices.append(_index(frame, given, base.buffer, len(indices), node))
    whole = len(indices) == len(base.buffer.shape)
    return Value(load(base.buffer, *indices)) if whole else Subarray(base.buffer, tuple(indices))


def _index(frame: Frame, given: Any, buffer: Buffer, axis: int, node: ast.expr) -> Expr:
    name = label_of(buffer.name)
    need = f"{name} takes {len(buffer.shape)} integer indices; slices are not supported"
    if not is_number(given) or axis >= len(buffer.shape):
        raise LabkitError(need)
    at, extent = ints.low_bits(lowered(node_of(frame.python.integer(given, need)))), buffer.shape[axis]
    if at.dtype == INDEX and not at.reads:
        if proofs.within(at, extent, frame.facts):
            return at
        last = alg.mul(proofs.lowest(alg.mul(at, -1)), -1)
        exact = all(isinstance(term, Var | Param) for term in alg.terms_of(at)[0])
        loops = [*frame.loops, *frame.unit.ranges]
        if frame.always and exact and proofs.never_negative(at) and not last.vars and not last.reads:
            # Every run reaches the last index, so it is tested once, before launch.
            fits = reduce(alg.either, (alg.less(var.extent, 1) for var in loops), alg.less(last, extent))
            fix = "Shorten the range" if buffer.scope == "global" else f"Make {name} larger"
            frame.requirements[fits] = (
                f"{frame.where(node)} would pass the end of {name}: `{show(at)}` reaches "
                f"{show(last)}, beyond {show(extent)}. {fix}, or test the index with `if`."
            )
            return at
    claim = Claim(frame.locals.spelled_out(at), extent, tuple(frame.facts))
    return alg.cast(at, INDEX) if frame.unit.claims.decide(claim) else Op("checked", (at, extent), INDEX)
