"""Transposing, reshaping and indexing whole tensors, each as a map of indices that is affine where it can be."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from labkit.arguments import shown
from labkit.errors import LabkitError
from labkit.frontend.expressions import shapes
from labkit.frontend.expressions.formulas import Formula
from labkit.frontend.expressions.shapes import Factors, is_size, public, require, same, simplified
from labkit.frontend.values import Symbolic, Value, node_of, value_of
from labkit.ir import algebra as alg
from labkit.ir.expr import FALSE, ZERO, Const, Expr, const
from labkit.ir.printer import show
from labkit.ir.stmt import Requirement

if TYPE_CHECKING:
    from labkit.frontend.expressions.tensors import Tensor


def transpose(op: str, x: Tensor, axes: Sequence[int] | None) -> Formula:
    rank = x.ndim
    order = list(range(rank))[::-1] if axes is None else [shapes.axis_of(axis, rank, op) for axis in axes]
    if sorted(order) != list(range(rank)):
        raise LabkitError(f"{op} needs each of {x.name}'s {rank} axes once, not {axes}.")

    def element(*at: Value) -> Any:
        return x[tuple(at[order.index(n)] for n in range(rank))]

    return Formula(op, [x.shape[n] for n in order], element, numpy=lambda array: array(x).transpose(order))


def _runs(old: Sequence[Any], new: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """Cuts two shapes of one size into the shortest runs of axes that hold the same elements. Gives their lengths."""
    for p, q in itertools.product(range(1, len(old)), range(1, len(new))):
        if Factors.of(old[:p]) == Factors.of(new[:q]) or Factors.of(old[p:]) == Factors.of(new[q:]):
            yield from _runs(old[:p], new[:q])
            yield from _runs(old[p:], new[q:])
            return
    yield len(old), len(new)


def reshape(op: str, x: Tensor, wanted: Sequence[int | Value]) -> Formula:
    refusal = f"{x.name} has shape {x.shape}, and cannot be reshaped to {tuple(wanted)}"
    shape, total = list(wanted), Factors.of(x.shape)
    free = [n for n, extent in enumerate(shape) if isinstance(extent, int) and extent == -1]
    given = [extent for n, extent in enumerate(shape) if n not in free]
    rest = Factors.of(map(public, shapes.extents_of(given, op)))
    if len(free) > 1 or (free and not rest.number):
        raise LabkitError(f"{refusal}: that does not tell what -1 stands for. Give the extent in its place.")
    for n in free:
        shape[n] = public(alg.floordiv(total.without(rest), rest.without(total)))
    made = Factors.of(shape)
    refusal += ": the number of elements would change. Give extents with the same product; one may be -1."
    fits = [] if made == total else require(alg.equal(made.without(total), total.without(made)), refusal)
    old, new = ([n for n, extent in enumerate(s) if not same(extent, 1)] for s in (x.shape, shape))

    def element(*at: Value) -> Value:
        indices: dict[int, Any] = {}
        sources, loops = iter(old), iter(new)
        for p, q in _runs([x.shape[n] for n in old], [shape[n] for n in new]):
            axes = list(itertools.islice(sources, p))
            run = list(itertools.islice(loops, q))
            position = reduce(lambda outer, n: outer * shape[n] + at[n], run[1:], at[run[0]]) if run else 0
            indices |= zip(axes, shapes.unravel(position, [x.shape[n] for n in axes]), strict=True)
        return x._at([indices.get(n, 0) for n in range(x.ndim)])

    return Formula(op, shape, element, None, lambda array: array(x).reshape([*map(array, shape)]), fits)


def _is_array(item: Any) -> bool:
    """Whether it is a tensor of indices, and not one index."""
    return isinstance(item, Symbolic) and bool(getattr(item, "ndim", 0))


def _is_single(item: Any) -> bool:
    return not (item is None or item is ... or isinstance(item, slice) or _is_array(item))


def _check_integers(x: Tensor, item: Any) -> None:
    if isinstance(item, list | tuple | range) or (isinstance(item, np.ndarray) and item.ndim):
        raise LabkitError(
            f"{x.name} is indexed by {shown(item)}. Use a slice, or make a tensor of the indices: "
            "lk.constant(name, indices), or lk.tensor(name, shape, 'int32') to pass them at each call."
        )
    kind = (item if _is_array(item) else value_of(item)).dtype.kind
    if kind == "b" and _is_array(item):
        raise LabkitError(
            f"{x.name} is indexed by a mask, so the result's shape would depend on data. Keep the shape with "
            f"lk.where(mask, {x.name}, 0)."
        )
    if kind not in "iu":
        raise LabkitError(
            f"{x.name} is indexed by `{item}`, which is not an integer. Divide with `//`, or convert with "
            ".astype('int32')."
        )


def _single(x: Tensor, item: Any, extent: Expr) -> Expr:
    _check_integers(x, item)
    node = node_of(item)
    if isinstance(node, Const):
        return const(node.value) if node.value >= 0 else alg.add(extent, int(node.value))
    return node


def element_indices(x: Tensor, key: tuple[Any, ...]) -> tuple[Expr, ...] | None:
    """The indices of one element, or None if the key asks for a tensor."""
    if len(key) != x.ndim or not all(map(_is_single, key)):
        return None
    return tuple(_single(x, item, extent) for item, extent in zip(key, x._extents, strict=True))


def _ascending(*values: Expr | int) -> Expr:
    return alg.all_of(alg.less(a, alg.add(b, 1)) for a, b in itertools.pairwise(values))


def _sliced(x: Tensor, axis: int, cut: slice) -> tuple[Expr, int, Expr, list[Requirement]]:
    """The first index, the step and the count. Only bounds and extents that are all numbers are clamped."""
    text = ":".join("" if part is None else str(part) for part in (cut.start, cut.stop, cut.step))
    text, extent = text.removesuffix(":"), x._extents[axis]

    def bound(part: Any) -> Expr | None:
        if isinstance(part, int | np.integer):
            return const(part)
        if part is None or (isinstance(part, Value) and is_size(simplified(part))):
            return None if part is None else simplified(part)
        raise LabkitError(
            f"{x.name} is sliced by `{text}`, but a slice may hold only whole numbers and sizes from lk.size. "
            f"For a window that moves, index one element at a time inside lk.compute, as in {x.name}[i + k]."
        )

    start, stop, stride = map(bound, (cut.start, cut.stop, cut.step))
    step = 1 if stride is None else alg.fixed(stride)
    if not step or abs(step) >= 2**63:
        raise LabkitError(f"{x.name} is sliced by `{text}`. The step must be a whole number other than 0.")
    if all(part is None or isinstance(part, Const) for part in (start, stop, extent)):
        first, last = (None if part is None else alg.fixed(part) for part in (start, stop))
        taken = range(x.shape[axis])[first:last:step]
        return const(taken.start), step if len(taken) > 1 else 1, const(len(taken)), []
    ends, tests = [ZERO, extent] if step > 0 else [alg.sub(extent, 1), const(-1)], []
    for n, part in enumerate((start, stop)):
        if part is not None:
            from_end = part.hi <= 0 and part.lo < 0
            ends[n] = alg.add(extent, part) if from_end else part
            tests.append(alg.less(part, 0) if from_end else alg.less(-1, part))
    low, high = ends if step > 0 else [alg.add(end, 1) for end in reversed(ends)]
    if alg.less(low, high) is FALSE:
        return ZERO, 1, ZERO, []
    refusal = (
        f"the slice `{text}` does not fit axis {axis} of {x.name}, which has `{show(extent)}` elements, and "
        "with run-time sizes a slice is not cut short. Pass a longer array, or narrow the slice."
    )
    fits = require(alg.all_of([*tests, _ascending(0, low, high, extent)]), refusal)
    return ends[0], step, alg.ceildiv(alg.sub(high, low), abs(step)), fits


def index(x: Tensor, key: tuple[Any, ...]) -> Formula:
    """numpy's indexing, by slices, numbers, `None`, `...` and tensors of integers."""
    used = sum(item is not None and item is not ... for item in key)
    in_stage = any(isinstance(item, Value) and node_of(item).vars for item in key)
    if used > x.ndim or (in_stage and all(map(_is_single, key))):
        raise LabkitError(f"{x.name} has {x.ndim} axes but got {used} indices. Give one each.")
    if in_stage:
        raise LabkitError(
            f"inside lk.compute, {x.name} is read one element at a time. Give each of its {x.ndim} axes one "
            "integer, and reduce with lk.axis and lk.sum."
        )
    if (ellipses := sum(item is ... for item in key)) > 1:
        raise LabkitError(f"{x.name} is indexed by `...` {ellipses} times. Write `:` for all but one.")
    arrays = list(filter(_is_array, key))
    for array in arrays:
        _check_integers(x, array)
    refusal = f"the indices of {x.name} have shapes {' and '.join(str(a.shape) for a in arrays)}"
    picked, fits = shapes.broadcast([a.shape for a in arrays], f"{refusal}, which do not broadcast.")
    shape: list[Any] = []
    sources: list[Any] = []  # for each axis of x: an index, a tensor of them, or (first, step, loop)
    pickers: dict[int, int] = {}  # for each item that is no slice, the axes of the result before it
    for place, given in enumerate(key if ellipses else (*key, ...)):
        for item in [slice(None)] * (x.ndim - used) if given is ... else [given]:
            if item is None:
                shape.append(1)
            elif isinstance(item, slice):
                first, step, count, tests = _sliced(x, len(sources), item)
                sources.append((first, step, len(shape)))
                shape.append(public(count))
                fits += tests
            else:
                pickers[place] = len(shape)
                sources.append(item if _is_array(item) else _position(x, len(sources), item, fits))
    # As in numpy, the picked axes go where their indices stand, or first if those stand apart.
    adjacent = pickers and max(pickers) - min(pickers) < len(pickers)
    cut = min(pickers.values()) if adjacent else 0

    def element(*at: Value) -> Value:
        own, loops = at[cut : cut + len(picked)], at[:cut] + at[cut + len(picked) :]

        def source_index(source: Any) -> Any:
            if isinstance(source, tuple):
                return Value(alg.linear([(source[0], 1), (node_of(loops[source[2]]), source[1])]))
            return source._at(shapes.stretched(source.shape, own)) if _is_array(source) else source

        return x._at([*map(source_index, sources)])

    def with_numpy(array: Any) -> Any:
        return array(x)[tuple(array(item) if _is_array(item) else item for item in key)]

    parts = (p for k in key for p in ((k.start, k.stop, k.step) if isinstance(k, slice) else (k,)))
    plain = not any(isinstance(part, Symbolic) and not _is_array(part) for part in parts)
    op, shape = "gather" if arrays else "slice", [*shape[:cut], *picked, *shape[cut:]]
    return Formula(op, shape, element, None, with_numpy if plain else None, fits)


def _position(x: Tensor, axis: int, item: Any, fits: list[Requirement]) -> Value:
    """One index that drops an axis. What it asks of run-time sizes is added to `fits`."""
    extent = x._extents[axis]
    at = Value(_single(x, item, extent))
    if is_size(node := simplified(at)):
        refusal = (
            f"index {item} is out of range for axis {axis} of {x.name}, which has `{show(extent)}` elements."
        )
        fits += require(_ascending(0, node, alg.sub(extent, 1)), f"{refusal} Use one that is in range.")
    return at
