"""What Python's operators make of its own bools, ints and floats. With a numpy scalar, numpy decides."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from labkit.errors import LabkitError
from labkit.frontend import values
from labkit.frontend.python import ints, kinds
from labkit.frontend.python.ints import Ranged, Span, span_of
from labkit.frontend.python.kinds import Kind, Mixed, Number, as_kind, cases_of, converted, each, kind_of, mix
from labkit.frontend.values import Value, convert, is_weak, node_of, value_of
from labkit.ir import algebra as alg
from labkit.ir import dtypes
from labkit.ir.dtypes import HALVES, INDEX, is_float, is_integer
from labkit.ir.expr import Const, Expr, Op, Var, const, walk
from labkit.ir.operations import BITWISE, COMPARISONS, WRAPPING

_IN_PYTHON: dict[str, Callable[..., Any]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv,
    "floor_divide": operator.floordiv, "remainder": operator.mod, "power": operator.pow,
    "left_shift": operator.lshift, "right_shift": operator.rshift, "bitwise_and": operator.and_,
    "bitwise_or": operator.or_, "bitwise_xor": operator.xor, "negative": operator.neg,
    "invert": operator.invert, "absolute": abs,
}  # fmt: skip
_COMPARISONS = (*COMPARISONS, "greater", "greater_equal")
_LONGEST_CONSTANT = 1024  # bits, as for the largest float


def is_known_at_launch(node: Expr) -> bool:
    """Whether an index has bounds that the host can test, to choose between 32 and 64 bits."""
    return not node.reads and all(is_known_at_launch(v.extent) for v in walk(node) if isinstance(v, Var))


def for_numpy(x: Value) -> Value:
    """numpy takes Python's bool for its own."""
    return Value(node_of(x)) if x.dtype == bool else x


@dataclass
class Arithmetic:
    """`line` is the one being translated, for what only run time can refuse."""

    python_int: str
    python_float: str
    line: int = 0

    def literal(self, x: Any) -> Value:
        if type(x) is float:
            return Value(const(x, self.python_float), weak=True)
        return Value(node_of(x), weak=True) if type(x) is bool else value_of(x)

    def to(self, x: Number, dtype: str) -> Expr:
        """`x` as an array of `dtype` would store it."""

        def one(value: Value) -> Value:
            if is_weak(value) and value.dtype.kind == "i" and is_integer(dtype):
                node = node_of(value)
                if dtype == "uint64":
                    value = Value(ints.low_bits(node), weak=True)
                elif node.args and is_float(node.args[0].dtype):  # numpy has the last word on int(x) here
                    value = Value(ints.unguarded(node), weak=True)
            return Value(converted(value, dtype))

        return kinds.plain(node_of(each(self.line, one, x)))

    def storable(self, x: Number) -> Number:
        """`x` with each index widened to Python's int."""
        return mix((test, self._held_wide(v) if node_of(v).dtype == INDEX else v) for test, v in cases_of(x))

    def nameable(self, x: Value) -> Value:
        """An index that may pass 32 bits is held in a name, or passed to a helper, as Python's int."""
        is_large = node_of(x).dtype == INDEX and not ints.inside(span_of(x), (-(2**32), 2**32))
        return self._held_wide(x) if is_large else x

    def _held_wide(self, x: Value) -> Value:
        return Ranged(node_of(self._wide(x)), span_of(x))

    def integer(self, x: Number, need: str) -> Value:
        """An index, or a limit of a range."""

        def one(value: Value) -> Value:
            if value.dtype.kind not in "iu":
                raise LabkitError(need)
            return self.to_int(value) if isinstance(x, Mixed) else value

        found = each(self.line, one, x)
        assert isinstance(found, Value)
        return found

    def to_int(self, x: Value) -> Value:
        if is_weak(x) and x.dtype.kind == "i":
            return x
        node, room = node_of(x), ints.limits(self.python_int)
        if not is_float(x.dtype) and ints.inside(span_of(x), room):
            return Ranged(converted(x, self.python_int), span_of(x))
        if isinstance(node, Const) and abs(node.value) < float("inf"):
            return value_of(int(node.value))
        node = convert(x, "float32") if node.dtype in HALVES else node
        return Ranged(ints.guarded(Op("cast", (node,), self.python_int), self.line), room)

    def to_float(self, x: Value) -> Value:
        return Value(converted(x, "float64" if x.dtype == "float64" else self.python_float), weak=True)

    def operate(self, op: str, *operands: Number) -> Number:
        result = each(self.line, lambda *xs: self._operate(op, *xs), *operands)
        floats = [_as_one_float(x) for x in operands]
        if not any(isinstance(x, Mixed) for x in operands) or any(isinstance(x, Mixed) for x in floats):
            return result
        # One float operation serves every case, as where `total = 0` goes on to add float32.
        try:
            shared = self._operate(op, *(x for x in floats if isinstance(x, Value)))
        except LabkitError:
            return result
        node = node_of(cases_of(shared)[0][1])
        if all(_may_share(node.dtype, kind_of(x), span_of(x)) for _, x in cases_of(result)):
            return mix((test, as_kind(node, kind_of(x), span_of(x))) for test, x in cases_of(result))
        return result

    def _operate(self, op: str, *xs: Value) -> Number:
        if op == "positive" and (xs[0].dtype != bool or not is_weak(xs[0])):
            return xs[0]
        if not all(map(is_weak, xs)):
            if len(xs) == 2 and op not in ("divide", *_COMPARISONS):
                xs = (_beside(xs[0], xs[1]), _beside(xs[1], xs[0]))
            return values.operate(op, *map(for_numpy, xs))
        if all(x.dtype == bool for x in xs) and op in BITWISE:
            return Value(node_of(values.operate(op, *map(for_numpy, xs))), weak=True)
        xs = tuple(self._bool_as_int(x) for x in xs)
        nodes = [node_of(x) for x in xs]
        if op == "positive":
            return xs[0]
        if op in _IN_PYTHON and all(isinstance(n, Const) and n.dtype == INDEX for n in nodes):
            return self._folded(op, [span_of(x)[0] for x in xs])
        if any(is_float(x.dtype) for x in xs) or op == "divide":
            first = xs[0] if any(is_float(x.dtype) for x in xs) else self.to_float(xs[0])
            kind = max(x.dtype.name for x in (first, *xs) if is_float(x.dtype))
            xs = tuple(x if is_float(x.dtype) else Value(converted(x, kind), True) for x in (first, *xs[1:]))
            return Value(node_of(values.operate(op, *xs)), weak=True)
        if op in _COMPARISONS:
            return Value(node_of(values.operate(op, *self._in_one_width(xs))), weak=True)
        if op == "power" and span_of(xs[1])[0] < 0:
            fraction = values.operate(op, self.to_float(xs[0]), self.to_float(xs[1]))
            if span_of(xs[1])[1] < 0:
                return fraction
            return kinds.choose(node_of(xs[1] < 0), fraction, self._on_ints(op, xs))
        return self._on_ints(op, xs)

    def _bool_as_int(self, x: Value) -> Value:
        if x.dtype != bool:
            return x
        return value_of(span_of(x)[0]) if isinstance(node_of(x), Const) else self.to_int(x)

    def _folded(self, op: str, numbers: list[int]) -> Value:
        if op in ("power", "left_shift") and numbers[1] > _LONGEST_CONSTANT:
            raise LabkitError(f"this constant has more than {_LONGEST_CONSTANT} bits")
        try:
            return self.literal(_IN_PYTHON[op](*numbers))
        except (ArithmeticError, ValueError):  # the line may never be reached
            return Ranged(ints.failure(self.line, self.python_int), (0, 0))

    def _in_one_width(self, xs: tuple[Value, ...]) -> tuple[Value, ...]:
        """Indices stay indices, with the proofs about them, while the host can bound them."""
        nodes = [node_of(x) for x in xs]
        if all(node.dtype == INDEX and is_known_at_launch(node) for node in nodes):
            return xs
        return tuple(self._wide(x) for x in xs)

    def _wide(self, x: Value) -> Value:
        if not ints.inside(span_of(x), ints.limits(self.python_int)) and isinstance(node_of(x), Const):
            raise LabkitError(
                f"{span_of(x)[0]} does not fit in {self.python_int}, which holds Python's int in a kernel. "
                "Compute in np.uint64 or in floats"
            )
        return Value(convert(x, self.python_int), weak=True)

    def _on_ints(self, op: str, xs: tuple[Value, ...]) -> Value:
        span, room = ints.result_span(op, span_of(xs[0]), span_of(xs[-1])), ints.limits(self.python_int)
        # Without 64-bit integers an index is still tested at launch, and a counter is taken on trust.
        fits = ints.inside(span, ints.limits("int64"))
        narrow = fits and all(ints.inside(span_of(x), ints.limits("int64")) for x in xs)
        node = node_of(values.operate(op, *(self._in_one_width(xs) if narrow else map(self._wide, xs))))
        assert isinstance(node, Op)
        if node.dtype == INDEX:
            return Ranged(node, span)
        if op in ("bitwise_and", "remainder"):
            return Ranged(_masked(node, xs), span)
        if op in (*WRAPPING.values(), "negative") and ints.inside(span, room):
            return Ranged(Op("in_range", (node,), node.dtype), span)
        if ints.inside(span, room) or op in ("floor_divide", "right_shift", "invert", *BITWISE):
            return Ranged(node, span if ints.inside(span, room) else room)
        return Ranged(ints.guarded(node, self.line), (max(span[0], room[0]), min(span[1], room[1])))


def _beside(x: Value, other: Value) -> Value:
    """A Python int in the type of the numpy scalar that it meets."""
    takes = is_weak(x) and x.dtype.kind == "i" and not is_weak(other) and dtypes.kind_of(other.dtype) in "iuf"
    return Value(converted(x, other.dtype.name)) if takes else x


def _may_share(dtype: str, kind: Kind, span: Span) -> bool:
    """Whether a result in `dtype` serves a kind. Python's float takes the rounding of the other paths."""
    if not kind[1]:
        return kind[0] == dtype
    return kinds.holds(dtype, kind, span) or (is_float(dtype) and is_float(kind[0]))


def _as_one_float(x: Number) -> Number:
    cases = cases_of(x)
    strong = [value.dtype.name for _, value in cases if not is_weak(value)]
    if len(cases) == 1 or strong not in (["float32"], ["float64"]):
        return x
    exact = [v for _, v in cases if not is_float(v.dtype) or span_of(v) != ints.NEAR_FLOAT32]
    if not all(kinds.holds(strong[0], kind_of(value), span_of(value)) for value in exact):
        return x
    return Value(kinds.select((test, converted(value, strong[0])) for test, value in cases))


def _masked(node: Op, xs: tuple[Value, ...]) -> Expr:
    """A hash may pass 64 bits on its way to `& mask` or `% 2**n`, which keep only the low ones."""
    side = int(node.op == "bitwise_and" and ints.low_bits(node.args[0]) is node.args[0])
    args = list(node.args)
    args[side], mask = ints.low_bits(args[side]), Value(args[1 - side])
    low, high = span_of(xs[1 - side])
    if node.op == "bitwise_and":
        test = value_of(True) if low >= 0 else mask >= 0
    elif low == high:
        test = value_of(low > 0 and not low & (low - 1))
    else:
        test = (mask > 0) & (mask & (mask - 1) == 0)
    return alg.where(node_of(test), node.with_args(tuple(args)), node)
