"""Makes a `Reducer` from a Python function of two values or two tuples."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from labkit.errors import LabkitError
from labkit.frontend.values import (
    Value,
    common_type,
    convert,
    is_weak,
    node_of,
    operate,
    strong,
    value_of,
    where,
)
from labkit.ir import algebra as alg
from labkit.ir import reducers
from labkit.ir.dtypes import is_complex, is_float, members
from labkit.ir.evaluate import evaluate
from labkit.ir.expr import Const, Expr, Name, Op, Param, Reducer, const, identity, walk

Combine = Callable[[Any, Any], Any]
_PROBES = ((1, 2, 3), (2, 1, 5), (0.5, 0.25, 0.75), (-3, -1, -2), (1, 1, 1), (1, 0, 0))


def packed(nodes: Sequence[Expr]) -> Expr:
    return nodes[0] if len(nodes) == 1 else alg.tuple_of(nodes)


def unpacked(node: Expr, as_tuple: bool = True) -> Any:
    count = len(members(node.dtype))
    parts = tuple(Value(alg.member(node, n) if count > 1 else node) for n in range(count))
    return parts if as_tuple else parts[0]


def _parts(x: Any, count: int | None, what: str) -> list[Value]:
    """`count` is None for a single value."""
    if isinstance(x, tuple | list) != (count is not None) or (count is not None and len(x) != count):
        wanted = "one value" if count is None else f"a tuple of {count}"
        raise LabkitError(f"{what} must be {wanted}, as the values are.")
    return [value_of(part) for part in (x if count is not None else [x])]


def _first_types(terms: Sequence[Value]) -> list[str]:
    """A Python float takes the type of the floats beside it."""
    floats = [x for x in terms if is_float(x.dtype) and not is_weak(x)]
    return [
        common_type(*floats)[0] if floats and is_weak(x) and is_float(x.dtype) else strong(x).dtype
        for x in terms
    ]


def _on_numbers(reducer: Reducer, earlier: Expr, later: Expr) -> Any:
    made = unpacked(reducers.combine(reducer, earlier, later))
    return np.array([evaluate(node_of(part), {}) for part in made], np.float64)


def _with_neutral_init(reducer: Reducer) -> Reducer:
    """A schedule combines `init` any number of times, and with itself too: there a mean divides 0 by 0."""
    init, dtype = reducer.init, reducer.init.dtype
    numbers = [np.resize(probe, len(members(dtype))) for probe in _PROBES]
    probes = [
        [np.array(x).astype(t)[()] for x, t in zip(own, members(dtype), strict=True)] for own in numbers
    ]
    terms = [packed([node_of(x) for x in own]) for own in probes]
    if not any(
        np.allclose(
            [_on_numbers(reducer, init, x), _on_numbers(reducer, x, init)], np.array(own, float), 0.01
        )
        for x, own in zip(terms, probes, strict=True)
    ):
        raise LabkitError(
            f"combine(init, x) must give x, since a schedule may start from init many times. With "
            f"init={Value(init)} it does not. Use the value that changes nothing, and combine any other with "
            "the result."
        )
    start = [node_of(part) for part in unpacked(init)]
    wanted = [float(evaluate(part, {})) for part in start]
    if np.array_equal(_on_numbers(reducer, init, init), wanted):
        return reducer
    earlier, later = map(unpacked, reducers.operands(dtype))
    is_first = reduce(lambda a, b: a & b, (x == Value(part) for x, part in zip(earlier, start, strict=True)))
    parts = [node_of(where(is_first, x, y)) for x, y in zip(later, unpacked(reducer.combined), strict=True)]
    return Reducer(reducer.name, init, packed(parts), reducer.commutes)


def reducer_of(name: str, combine: Combine, values: Any, init: Any, commutes: bool) -> tuple[Reducer, Expr]:
    """The reducer, and `values` as its term. Each member takes the type that `combine` settles on."""
    count = len(values) if isinstance(values, tuple | list) else None
    if count == 0:
        raise LabkitError("there are no values to combine. Pass one, or a tuple of them.")
    terms, starts = _parts(values, count, "values"), _parts(init, count, "init")
    if not all(isinstance(node_of(x), Const) for x in starts):
        raise LabkitError("init must be made of plain numbers. Combine anything else with the result.")
    types, before = _first_types(terms), list[str]()
    if any(map(is_complex, types)):
        raise LabkitError("complex elements can be moved but not reduced. Use two real tensors.")
    while types != before:
        given = reducers.operands(",".join(types))
        try:
            made = combine(*(unpacked(x, count is not None) for x in given))
        except (TypeError, ValueError, IndexError) as error:
            each = "values" if count is None else f"tuples of {count}"
            raise LabkitError(f"combine must take two {each}, but calling it gave: {error}.") from error
        results = _parts(made, count, "the result of combine")
        before = types
        types = [common_type(Value(const(0, t)), x)[0] for t, x in zip(before, results, strict=True)]

    def typed(parts: Sequence[Value]) -> Expr:
        return packed([convert(x, dtype) for x, dtype in zip(parts, types, strict=True)])

    combined = typed(results)
    leaves = (node for node in walk(combined) if not node.args or not isinstance(node, Op))
    for stray in (node for node in leaves if node not in given and not isinstance(node, Const)):
        kind = "an argument" if isinstance(stray, Param | Name) else "an index or an element"
        raise LabkitError(
            f"combine uses `{Value(stray)}`, {kind} from outside. It may use only its two operands and numbers, "
            "so make that one of the values."
        )
    return _with_neutral_init(Reducer(name, typed(starts), combined, commutes)), typed(terms)


def place_and_extreme(op: str, index: str, dtype: str) -> Reducer:
    """numpy's argmax or argmin: NaN beats every number, and the first of equals wins."""
    (at_a, a), (at_b, b) = map(unpacked, reducers.operands(f"{index},{dtype}"))
    extreme, is_first = f"{op[3:]}imum", at_b < at_a
    wins = (b > a if op == "argmax" else b < a) | ((b == a) & is_first)
    if is_float(dtype):
        wins |= (b != b) & ((a == a) | is_first)
    combined = [node_of(where(wins, at_b, at_a)), node_of(operate(extreme, a, b))]
    return Reducer(op, packed([identity("minimum", index), identity(extreme, dtype)]), packed(combined), True)
