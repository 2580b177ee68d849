"""Python's unbounded int in 64 bits: how large one can be, and guards for where that is too large."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from labkit.frontend.values import Value, is_weak, node_of, operate
from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.dtypes import INDEX, float_limits, is_float, itemsize
from labkit.ir.effects import STATUS
from labkit.ir.expr import Call, Const, Expr, Name, Op, const, is_op
from labkit.ir.program import RAISES, TOO_LARGE
from labkit.ir.symbol import Symbol

Span = tuple[int, int]  # the least and the greatest value
SMALL = 2**28  # a captured int up to this size needs no guard in a product of two
# Steps of at most _STEP would take days to carry a counter from _COUNTER to the end of 64 bits.
_STEP, _COUNTER = 2**16, 2**48
_SIZES: tuple[Span, ...] = ((0, 127), (0, 255), *((-n, n) for n in (2**24, SMALL, 2**31, _COUNTER)))
TIGHT = 1024  # the most items in a group
NEAR_FLOAT32: Span = (-(2**25), 2**25)  # stands for constants such as 0.1, which float32 only rounds
_KEEP_LOW_BITS = ("add", "subtract", "multiply", "negative", "bitwise_and", "bitwise_or", "bitwise_xor")


class Ranged(Value):
    """A Python number that is known to lie in `span`."""

    def __init__(self, node: Expr, span: Span) -> None:
        super().__init__(node, weak=True)
        self.span = span


@dataclass(frozen=True, eq=False)
class Guard(Call):
    """Stops the run, naming the line in its last argument, if `op` overflows. With no `op`, it always does."""

    op: str | None

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Guard(self.function, args, self.dtype, self.op)


@cache
def limits(dtype: str) -> Span:
    """The run of whole numbers that a type holds exactly."""
    if is_float(dtype):
        most = 2 ** (float_limits(dtype).nmant + 1)
        return -most, most
    return (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def inside(span: Span, outer: Span) -> bool:
    return outer[0] <= span[0] and span[1] <= outer[1]


def joined(*spans: Span) -> Span:
    return min(low for low, _ in spans), max(high for _, high in spans)


def coarse(span: Span) -> Span:
    """One of a few sizes, so that a local's span settles and calls share a helper."""
    return next((size for size in _SIZES if inside(span, size)), joined(span, limits("int64")))


def widened(old: Span | None, new: Span) -> Span:
    """As `coarse`, but a small local keeps a bound that can prove it to be an index into a local array."""
    low, high = joined(old or new, new)
    if low < 0 or high > TIGHT:
        return coarse((low, high))
    return 0, high if old is None or high == old[1] else 1 << (high - 1).bit_length()


def span_of(x: Value) -> Span:
    """For a Python float, the span of the narrowest float type that holds it exactly."""
    node = node_of(x)
    if isinstance(node, Const) and not is_float(node.dtype):
        return int(node.value), int(node.value)
    if isinstance(x, Ranged):
        return x.span
    if node.dtype == INDEX:
        return int(max(node.lo, -(2**31))), int(min(node.hi, 2**31 - 1))
    if not is_weak(x) or not isinstance(node, Const):
        return limits(node.dtype)
    size = abs(float(node.value))
    if not np.isfinite(size) or (size.is_integer() and size < 128):
        return 0, 127
    if not 1e-37 < size < 3e38:
        return limits("float64")
    if float(np.float32(size)) == size:
        return limits("float32")
    return limits("float64") if size.is_integer() and size < 2**53 else NEAR_FLOAT32


def result_span(op: str, a: Span, b: Span) -> Span:
    """`b` repeats `a` for an operation on one number."""
    size_a, size_b = max(-a[0], a[1]), max(-b[0], b[1])
    never_negative = a[0] >= 0 and b[0] >= 0
    match op:
        case "add" | "subtract":
            low, high = (a[0] + b[0], a[1] + b[1]) if op == "add" else (a[0] - b[1], a[1] - b[0])
            counts = min(size_a, size_b) <= _STEP and max(size_a, size_b) == _COUNTER
            return (-_COUNTER, _COUNTER) if counts else (low, high)
        case "multiply":
            corners = [x * y for x in a for y in b]
            return min(corners), max(corners)
        case "negative":
            return -a[1], -a[0]
        case "absolute":
            return 0, size_a
        case "floor_divide" if b[0] <= 0:
            return -size_a, size_a
        case "floor_divide" if never_negative and a[1] <= TIGHT:
            return 0, a[1] // b[0]
        case "right_shift" if never_negative and a[1] <= TIGHT:
            return 0, a[1] >> b[0]
        case "floor_divide" | "right_shift":
            return joined(a, (0, 0))
        case "remainder":
            return joined((b[0] + 1, b[1] - 1), (0, 0))
        case "bitwise_and" if a[0] >= 0 or b[0] >= 0:
            return 0, min(high for low, high in (a, b) if low >= 0)
        case "power" | "left_shift":
            count = min(max(b[1], 0), 64)
            most = max(size_a**count, 1) if op == "power" else size_a << count
        case _:
            most = (1 << max(max(~low, high).bit_length() for low, high in (a, b))) - 1
    return 0 if never_negative else ~most, most


def guarded(node: Op, line: int) -> Expr:
    """`node`, which stops the run and names `line` if Python's result would not fit."""
    op, args = node.op, node.args
    if op in ("negative", "absolute"):
        negated = guarded(Op("subtract", (const(0, node.dtype), *args), node.dtype), line)
        below = alg.compare("less", args[0], const(0, node.dtype))
        return negated if op == "negative" else alg.where(below, negated, args[0])
    return Guard(Symbol(f"exact_{op}_{args[0].dtype}"), (*args, const(line)), node.dtype, op)


def failure(line: int, dtype: str) -> Expr:
    """Stops the run, at a line where Python would raise."""
    return Guard(Symbol(f"python_error_{dtype}"), (const(line),), dtype, None)


def unguarded(node: Expr) -> Expr:
    return Op(node.op, node.args[:-1], node.dtype) if isinstance(node, Guard) and node.op else node


def low_bits(node: Expr) -> Expr:
    """`node` without the guards that its low 64 bits do not need."""
    if is_op(node, "in_range"):  # it is so only behind the guards
        return node if (bits := low_bits(node.args[0])) is node.args[0] else bits
    plain = unguarded(node)
    if is_op(plain, *_KEEP_LOW_BITS):
        return plain.with_args(tuple(map(low_bits, plain.args)))
    if is_op(plain, "left_shift", "power"):
        return plain.with_args((low_bits(plain.args[0]), plain.args[1]))
    return plain if is_op(plain, "cast") and plain.args[0].dtype == "uint64" else node


def _overflows(op: str, result: Value, a: Value, b: Value) -> Value:
    bits = 8 * itemsize(node_of(result).dtype)
    if op == "cast":
        return ~(abs(a) < 2.0 ** (bits - 1)) if is_float(a.dtype) else a > 2 ** (bits - 1) - 1
    rough_a, rough_b = a.astype("float32"), b.astype("float32")
    match op:
        case "add":
            return (a ^ result) & (b ^ result) < 0
        case "subtract":
            return (a ^ b) & (a ^ result) < 0
        case "left_shift":
            return result >> b != a
        case "multiply":  # wrapping moves a product much further than rounding does
            return abs(rough_a * rough_b - result.astype("float32")) > 2.0 ** (bits - 2)
    length = rough_b * operate("log2", operate("maximum", abs(rough_a), 1))
    return (length > bits - 0.5) | ((result < 0) != ((a < 0) & (b & 1 == 1)))


def guard_function(call: Guard) -> st.Function:
    """The function behind a call that `guarded` or `failure` made."""
    op, line = call.op, Name("line", INDEX)
    operands = tuple(Name(name, arg.dtype) for name, arg in zip("ab", call.args[:-1], strict=False))
    report = st.Intrinsic("report_fault", (("write", STATUS),), (line, const(TOO_LARGE if op else RAISES)))
    body: st.Block = (report, st.Jump("return", const(0, call.dtype)))
    comment = "Reports a line where Python would raise an error."
    if op:
        result = Name("result", call.dtype)
        test = node_of(_overflows(op, Value(result), Value(operands[0]), Value(operands[-1])))
        body = st.Let(result, Op(op, operands, call.dtype)), st.If(test, (report,)), st.Jump("return", result)
        comment = "Python's int has no limit. A result that does not fit is reported with its line."
    return st.Function(call.function, (*operands, line), call.dtype, body, comment, takes_object=True)
