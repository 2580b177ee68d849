"""Every operation that an `Op` may be. The verifier refuses any other."""

from collections.abc import Callable
from typing import Any

import numpy as np

from labkit.ir.dtypes import wide

COMPARISONS = ("less", "less_equal", "equal", "not_equal")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")
ROUNDINGS = ("floor", "ceil", "trunc", "rint")
ROOTS = ("sqrt", "rsqrt")
# They take many instructions, unlike roundings and roots, and a language may lack them for float64.
TRANSCENDENTAL = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf"),
    *("sin", "cos", "tan", "tanh", "sinh", "cosh", "arcsin", "arccos", "arctan", "arctan2"),
)
MATH = (*TRANSCENDENTAL, *ROOTS, *ROUNDINGS)
BEYOND_NUMPY = ("erf", "rsqrt")  # numpy has no ufunc for these. Their types are those of its sqrt
ON_HALVES = (
    *("from_half", "to_half"),  # between float32 and a 16-bit float
    "exactly_half",  # to_half, of a value that float16 holds
    "round_half",  # to bfloat16 and back, which costs less than the two apart
)
# Each means what `on_host` gives, until the arithmetic pass leaves it to mean what C's operator does.
# Of floats, maximum and minimum keep NaN even then.
NUMPY = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power", "negative", "absolute"),
    *("maximum", "minimum", *BITWISE, "invert", "left_shift", "right_shift", "isnan", *COMPARISONS, *MATH),
)
WRAPPING = {"wrapping_add": "add", "wrapping_subtract": "subtract", "wrapping_multiply": "multiply"}
# Those that have a vector form, beside choices and comparisons.
LANEWISE = {
    *NUMPY,
    *WRAPPING,  # on signed integers, whose overflow C leaves undefined
    "cast",
    "accumulate",  # an addition that may be fused with a product
    *("truncated_divide", "truncated_remainder", *ON_HALVES),
    "view",  # the same bits, as another type of their size
} - {"floor_divide", "remainder", "isnan", *COMPARISONS}
ALL = {
    *NUMPY,
    *LANEWISE,
    *("where", "fmod", "copysign", "broadcast", "pack", "lane"),
    "every_other",  # the even lanes of one vector, then the odd lanes of another
    "checked",  # an index, tested against an extent at run time
    "checked_run",  # of (start, count, whether 0 is a fault, length): the count, tested at run time
    "shuffle_xor",  # the value of the work-item whose number differs in these bits. It is the whole of a `Let`
    *("tuple", "member"),  # the first pass takes them apart
    *("larger", "weight_of"),  # a softmax's maximum and exp, in one or two of NVIDIA's instructions
    "in_range",  # its operand, a signed operation that is known not to overflow
    "rounded_multiply",  # a product that must not be fused with a sum
    *("fma", "contracted"),  # a * b + c, by the library's function or as the driver's compiler likes
}


def _erf(x: Any) -> Any:
    from scipy.special import erf  # slow to import

    return erf(wide(x)).astype(x.dtype, copy=False)


def _rsqrt(x: Any) -> Any:
    return (1 / np.sqrt(wide(x))).astype(x.dtype, copy=False)


def on_host(op: str) -> Callable[..., Any]:
    """One of `NUMPY`, as a function of numpy's arrays or scalars."""
    return {"erf": _erf, "rsqrt": _rsqrt}.get(op) or getattr(np, op)


def typed_as(op: str) -> np.ufunc:
    """The ufunc whose operands and result have the number and types of `op`'s."""
    ufunc: np.ufunc = getattr(np, "sqrt" if op in BEYOND_NUMPY else op)
    return ufunc
