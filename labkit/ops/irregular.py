"""Operators whose work follows the data: places of extremes, scans and scatters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np

from labkit.arguments import Name, Takes, checked
from labkit.errors import LabkitError
from labkit.frontend.expressions import reductions, tensors
from labkit.frontend.expressions.combiners import reducer_of, unpacked
from labkit.frontend.expressions.formulas import Formula
from labkit.frontend.expressions.ragged import reduction
from labkit.frontend.expressions.shapes import Extent, broadcast, matching, require, simplified, stretched
from labkit.frontend.expressions.tensors import Tensor
from labkit.frontend.values import Value, common_type, convert, node_of, value_of
from labkit.ir import algebra as alg
from labkit.ir import reducers
from labkit.ir.dtypes import INDEX, dtype_info, is_complex, is_float
from labkit.ir.expr import FALSE, ONE, ZERO, Expr, Op, Var, const
from labkit.ir.reducers import Scatter
from labkit.ir.stmt import Requirement

Values = Annotated[Tensor | Value | int | float | np.generic, Takes("a tensor or a number")]


@checked
def argmax(x: Tensor, axis: int | None = None, keepdims: bool = False, *, name: Name | None = None) -> Tensor:
    """numpy's `argmax`."""
    return tensors.stage(reductions.places("argmax", x, axis, keepdims), name)


@checked
def argmin(x: Tensor, axis: int | None = None, keepdims: bool = False, *, name: Name | None = None) -> Tensor:
    """numpy's `argmin`."""
    return tensors.stage(reductions.places("argmin", x, axis, keepdims), name)


@checked
def cumsum(x: Tensor, axis: int | None = None, *, name: Name | None = None) -> Tensor:
    """numpy's `cumsum`."""
    return tensors.stage(reductions.cumsum(x, axis), name)


@checked
def scan(
    combine: Callable[..., Any],
    x: Tensor | Sequence[Tensor],
    axis: int = -1,
    *,
    init: Any,
    name: Name | None = None,
) -> Any:
    """The running totals along an axis, of a tensor or a tuple of them. `combine` and `init` are as for `lk.reduce`."""
    if not (parts := [x] if isinstance(x, Tensor) else list(x)):
        raise LabkitError("there are no tensors to scan. Pass one, or a tuple of them.")
    refusal = f"scan needs tensors of one shape, not {' and '.join(str(part.shape) for part in parts)}."
    require(const(len({part.ndim for part in parts}) == 1, "bool"), refusal)
    fits = [
        t
        for part in parts
        for a, b in zip(part.shape, parts[0].shape, strict=True)
        for t in matching(a, b, refusal)
    ]

    def total(at: tuple[Value, ...], k: Value) -> Any:
        terms = [part._at(at) for part in parts]
        reducer, term = reducer_of(
            "reduce", combine, terms[0] if isinstance(x, Tensor) else terms, init, False
        )
        assert isinstance(loop := node_of(k), Var)
        return unpacked(reduction(reducer, term, [loop]), len(parts) > 1)

    formula = replace(reductions.running(parts[0], axis, total, "scan"), requirements=fits)
    made = tensors.taken_apart(tensors.stage(formula, name))
    return made if isinstance(x, Tensor) or parts[1:] else (made,)


def _of_integers(indices: Tensor, op: str) -> None:
    if indices.dtype.kind not in "iu":
        raise LabkitError(
            f"{op} needs integer indices, but {indices.name} is {indices.dtype}. Use .astype('int32')."
        )


def _scattered(
    op: str,
    how: str,
    shape: Sequence[Any],
    indices: Tensor,
    start: Callable[..., Expr],
    value: Callable[..., Expr],
    place: Callable[[Value, Expr], Expr],
) -> Formula:
    """`start` gives an element of the result, `value` one of the values, and `place` makes an index safe."""
    length, rank = simplified(shape[0]), indices.ndim
    names = [f"k{n}" if rank > 1 else "k" for n in range(rank)]
    names += [f"j{n}" if shape[2:] else "j" for n in range(1, len(shape))]
    axes = tuple(
        Var(name, simplified(n)) for name, n in zip(names, (*indices.shape, *shape[1:]), strict=True)
    )
    index = indices._at(list(map(Value, axes[:rank])))
    in_range = index.dtype.kind == "u" and np.iinfo(index.dtype).max < length.lo
    at = alg.cast(node_of(index), INDEX) if in_range else place(index, length), *axes[rank:]
    term = value(*map(Value, axes))
    has_room = alg.either(alg.less(0, length), alg.less(alg.product(indices._extents), 1))
    fits = require(has_room, f"{op} has no elements to scatter into, so every index is out of range.")

    def element(*own: Value) -> Value:
        return Value(
            Scatter(reducers.plain(how, term.dtype), start(*own), term, at, axes or (Var("k", const(1)),))
        )

    return Formula(
        op, shape, element, [f"i{n}" if shape[1:] else "i" for n in range(len(shape))], requirements=fits
    )


def _as_type(formula: Formula, dtype: Any, name: str | None, fits: Sequence[Requirement]) -> Tensor:
    """Atomics take 32 or 64 bits. For a result of another type, they go to a stage "<name>_totals"."""
    formula = replace(formula, requirements=[*formula.requirements, *fits])
    totals = tensors.stage(replace(formula, op=f"{formula.op}_totals"), name and f"{name}_totals")
    if totals.dtype == dtype:
        return tensors.stage(formula, name)
    return tensors.stage(Formula(formula.op, formula.shape, lambda *at: totals._at(at).astype(dtype)), name)


def _scatter(how: str, base: Tensor, indices: Tensor, values: Any, name: str | None) -> Tensor:
    op = f"scatter_{how[:3]}"
    _of_integers(indices, op)
    if not base.ndim or is_complex(base._dtype):
        raise LabkitError(f"{op} needs a real tensor with an axis to index, and {base.name} is not one.")
    shape, given = (*indices.shape, *base.shape[1:]), getattr(values, "shape", ())
    refusal = f"{op} needs values that broadcast to shape {shape}, one for each index, and not {given}."
    extents, fits = broadcast([shape, given], refusal)
    require(const(len(given) <= len(shape), "bool"), refusal)
    fits += [test for a, b in zip(shape, extents, strict=True) for test in matching(a, b, refusal)]
    wide = "uint32" if base.dtype == bool else dtype_info(base._dtype).compute

    def value(*at: Value) -> Expr:
        term = values._at(stretched(given, at)) if isinstance(values, Tensor) else value_of(values)
        common = common_type(Value(const(0, base._dtype)), term)[0]
        wraps = how == "add" and base.dtype != bool and not is_float(common)  # alike in any order
        if common != base._dtype and not is_float(wide) and not wraps:
            raise LabkitError(
                f"{op} cannot put {term.dtype} values into {base.dtype}. Convert one with .astype."
            )
        return convert(Value(convert(term, base._dtype)), wide)

    def with_numpy(array: Callable[[Any], Any]) -> Any:
        getattr(np, how).at(made := array(base).copy(), array(indices), array(values))
        return made

    formula = _scattered(
        op, how, base.shape, indices, lambda *at: convert(base._at(at), wide), value,
        lambda index, length: Op("checked", (node_of(index), length), INDEX),
    )  # fmt: skip
    timed = replace(formula, numpy=with_numpy) if isinstance(values, Tensor) else formula
    return _as_type(timed, base.dtype, name, fits)


@checked
def scatter_add(base: Tensor, indices: Tensor, values: Values, *, name: Name | None = None) -> Tensor:
    """`np.add.at` on a copy of `base`. Floats are added in an order that varies from run to run."""
    return _scatter("add", base, indices, values, name)


@checked
def scatter_min(base: Tensor, indices: Tensor, values: Values, *, name: Name | None = None) -> Tensor:
    """`np.minimum.at` on a copy of `base`."""
    return _scatter("minimum", base, indices, values, name)


@checked
def scatter_max(base: Tensor, indices: Tensor, values: Values, *, name: Name | None = None) -> Tensor:
    """`np.maximum.at` on a copy of `base`."""
    return _scatter("maximum", base, indices, values, name)


@checked
def bincount(x: Tensor, length: Extent, *, name: Name | None = None) -> Tensor:
    """numpy's `bincount`, of all the elements, in `length` bins. A value outside them raises an error."""
    _of_integers(x, "bincount")
    count = alg.product(x._extents)
    dtype, refusal = (
        "int64" if count.lo >= 2**32 else "uint32",
        "bincount has 2**32 values or more. Declare a fixed shape.",
    )
    fits = require(alg.less(count, 2**32), refusal) if dtype == "uint32" else []

    def place(index: Value, bins: Expr) -> Expr:
        fits = Op("checked_run", (node_of(index), ONE, FALSE, bins), INDEX)
        return Op("where", (Op("less", (ZERO, fits), "bool"), alg.cast(node_of(index), INDEX), ZERO), INDEX)

    formula = _scattered(
        "bincount", "add", [length], x, lambda i: const(0, dtype), lambda *at: const(1, dtype), place
    )
    timed = replace(formula, numpy=lambda array: np.bincount(array(x).ravel(), minlength=array(length)))
    return _as_type(timed, np.int64, name, fits)
