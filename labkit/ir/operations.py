"""Every operation that an `Op` may be. The verifier refuses any other."""

COMPARISONS = ("less", "less_equal", "equal", "not_equal")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")
MATH = (
    *("exp", "exp2", "log", "log2", "log10", "sqrt", "sin", "cos", "tan", "tanh", "sinh", "cosh"),
    *("arcsin", "arccos", "arctan", "arctan2", "floor", "ceil", "trunc"),
)
# Each means what numpy's ufunc does, until the arithmetic pass leaves it to mean what C's operator does.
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
    *("truncated_divide", "truncated_remainder", "from_half", "to_half"),
    "exactly_half",  # to_half, of a value that float16 holds
} - {"floor_divide", "remainder", "isnan", *COMPARISONS}
ALL = {
    *NUMPY,
    *LANEWISE,
    *("where", "fmod", "copysign", "broadcast", "pack", "lane"),
    "checked",  # an index, tested against an extent at run time
    "required",  # of (test, number, code, index): the index; or 0, and the fault is reported
    "shuffle_xor",  # the value of the work-item whose number differs in these bits. It is the whole of a `Let`
    *("tuple", "member"),  # the first pass takes them apart
    "in_range",  # its operand, a signed operation that is known not to overflow
    "rounded_multiply",  # a product that must not be fused with a sum
    *("fma", "contracted"),  # a * b + c, by the library's function or as the driver's compiler likes
}
