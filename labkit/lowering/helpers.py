"""The functions that give numpy's division and integer power, written in the IR so that both languages get
them.
"""

from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.dtypes import INDEX, is_float, is_signed
from labkit.ir.expr import Buffer, Expr, Name, const, load
from labkit.ir.stmt import Block, Function, If, Jump, Let, Store

_op = alg.apply
_test = alg.compare


def _return(value: Expr) -> Block:
    return (Jump("return", value),)


def _signs_differ(rest: Expr, b: Expr) -> Expr:
    """Whether C's remainder lies on the wrong side of zero for numpy."""
    zero = const(0, b.dtype)
    opposite = _test("not_equal", _test("less", rest, zero), _test("less", b, zero))
    return alg.all_of([_test("not_equal", rest, zero), opposite])


def _divide_integers(op: str, a: Name, b: Name) -> Block:
    zero, one, rest = const(0, a.dtype), const(1, a.dtype), Name("rest", a.dtype)
    body: Block = (If(_test("equal", b, zero), _return(zero)),)
    quotient, remainder = _op("truncated_divide", a, b), _op("truncated_remainder", a, b)
    if not is_signed(a.dtype):
        return body + _return(quotient if op == "floor_divide" else remainder)
    remainder = _op("subtract", a, _op("multiply", quotient, b))  # Vulkan's own is undefined for negatives
    if a.dtype != INDEX:  # the smallest integer over -1 traps in C, and wraps in numpy
        unsigned = "u" + a.dtype
        negated = alg.cast(_op("subtract", const(0, unsigned), alg.cast(a, unsigned)), a.dtype)
        by_minus_one = negated if op == "floor_divide" else zero
        body += (If(_test("equal", b, const(-1, a.dtype)), _return(by_minus_one)),)
    if op == "floor_divide":
        result = alg.where(_signs_differ(rest, b), _op("subtract", quotient, one), quotient)
    else:
        result = alg.where(_signs_differ(rest, b), _op("add", rest, b), rest)
    return (*body, Let(rest, remainder), *_return(result))


def _divide_floats(op: str, a: Name, b: Name) -> Block:
    zero, one, half = (const(value, a.dtype) for value in (0, 1, 0.5))
    rest, exact, near, low = (Name(name, a.dtype) for name in ("rest", "exact", "nearly", "low"))
    body: Block = (Let(rest, _op("fmod", a, b)),)
    if op == "remainder":
        moved = alg.where(_signs_differ(rest, b), _op("add", rest, b), rest)
        return body + _return(alg.where(_test("equal", rest, zero), _op("copysign", zero, b), moved))
    return (
        If(_test("equal", b, zero), _return(_op("divide", a, b))),
        *body,
        Let(exact, _op("divide", _op("subtract", a, rest), b)),
        Let(near, alg.where(_signs_differ(rest, b), _op("subtract", exact, one), exact)),
        If(_test("equal", near, zero), _return(_op("copysign", zero, _op("divide", a, b)))),
        Let(low, _op("floor", near)),
        *_return(alg.where(_test("less", half, _op("subtract", near, low)), _op("add", low, one), low)),
    )


def _power(a: Name, b: Name) -> Block:
    names = ("result", "square", "left")
    result, square, left = (load(Buffer(name, (), a.dtype, "private")) for name in names)
    zero, one = const(0, a.dtype), const(1, a.dtype)
    is_odd = _test("not_equal", _op("bitwise_and", left, one), zero)
    step = (
        If(_test("equal", left, zero), (Jump("break"),)),
        If(is_odd, (Store(result, _op("multiply", result, square)),)),
        Store(square, _op("multiply", square, square)),
        Store(left, _op("right_shift", left, one)),
    )
    start: Block = ()
    for at, value in ((result, one), (square, a), (left, b)):
        start += (st.Declare(at.buffer), Store(at, value))
    return (*start, st.Repeat(step), *_return(result))


def helper(op: str, dtype: str) -> Function:
    """`op` is floor_divide or remainder; or power, on an unsigned type."""
    a, b = Name("a", dtype), Name("b", dtype)
    divide = _divide_floats if is_float(dtype) else _divide_integers
    body = _power(a, b) if op == "power" else divide(op, a, b)
    symbol = {"power": "**", "floor_divide": "//", "remainder": "%"}[op]
    return Function(f"{op}_{dtype}", (a, b), dtype, body, f"a {symbol} b, as numpy defines it.")
