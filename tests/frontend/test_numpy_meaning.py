"""Every operator means what it means in numpy 2, for every dtype, scalar and vectorized alike."""

import operator
from functools import reduce

import numpy as np
import pytest
from examples import vectorized

import labkit as lk
from labkit.ir.dtypes import is_float

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
BINARY = [
    getattr(operator, name)
    for name in "add sub mul floordiv mod and_ or_ xor lshift rshift lt le eq ne gt".split()
]
EXACT = [
    *BINARY,
    np.maximum,
    np.minimum,
    lambda a, b: -a,
    lambda a, b: abs(a),
    lambda a, b: ~a,
    lambda a, b: (a + b) > a,
    lambda a, b: np.rint(a),
    lambda a, b: np.ceil(a),
    lambda a, b: a.view(f"i{a.dtype.itemsize}") < 0,
]


def corners(dtype):
    kind = np.dtype(dtype)
    if kind.kind == "b":
        return np.array([False, True])
    if is_float(kind):
        return np.array([0.0, -0.0, 1, -1, 2.5, -7.25, 3, 1000, np.inf, -np.inf, np.nan], kind)
    low, high = np.iinfo(kind).min, np.iinfo(kind).max
    return np.array([n for n in (0, 1, -1, 2, -3, 7, 8, 31, 64, 100, low, low + 1, high) if n >= low], kind)


def assert_same(ours, expected, text):
    """numpy's tests may not know bfloat16's NaN."""
    assert ours.dtype == expected.dtype, text
    wide = "float32" if ours.dtype == "bfloat16" else ours.dtype
    np.testing.assert_array_equal(ours.astype(wide), expected.astype(wide), strict=True, err_msg=text)


def results(functions, a, b, device, width):
    """Each function on every pair of values: its text, our result and numpy's. Each result type is one
    kernel.
    """
    a, b = (grid.ravel() for grid in np.meshgrid(a, b))
    A, B, by_type = lk.tensor("A", a.size, a.dtype), lk.tensor("B", b.size, b.dtype), {}
    for function in functions:
        try:
            with np.errstate(all="ignore"):
                expected = function(a, b)
        except TypeError:
            with pytest.raises(lk.LabkitError, match="numpy has no"):
                function(A[0], B[0])
            continue
        assert function(A[0], B[0]).dtype == expected.dtype
        by_type.setdefault(expected.dtype, []).append((function, expected))
    for group in by_type.values():

        def element(row, i, group=group):
            choices = [function(A[i], B[i]) for function, _ in group]
            return reduce(lambda rest, n: lk.where(row == n, choices[n], rest), range(len(group)), choices[0])

        s = vectorized(lk.compute("y", (len(group), a.size), element), width)
        rows = lk.build(s, device)(**{name: x for name, x in (("A", a), ("B", b)) if name in s.plan.buffers})
        for (function, expected), ours in zip(group, rows, strict=True):
            yield (
                repr(function(A[0], B[0])).replace("max", "maximum").replace("min", "minimum"),
                ours,
                expected,
            )


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, *FLOATS])
def test_exact_operators_agree_with_numpy_at_the_corners(dtype, width, device):
    values = corners(dtype)
    if device and is_float(values.dtype):
        values = values[np.isfinite(values) & (values != 0)]  # WGSL promises nothing of NaN and infinity
    for y, ours, expected in results(EXACT, values, values, device, width):
        assert_same(ours, expected, y)
        if is_float(expected.dtype) and not device and "imum" not in y:
            np.testing.assert_array_equal(
                np.signbit(ours) & (ours == 0), np.signbit(expected) & (expected == 0), err_msg=y
            )


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("int8", "uint8"),
        ("int64", "uint64"),
        ("int32", "float32"),
        ("uint8", "float16"),
        ("int8", "bfloat16"),
        ("float16", "bfloat16"),
        ("bool", "int16"),
        ("uint32", "int8"),
    ],
)
def test_mixed_types_promote_as_in_numpy(left, right):
    functions = [operator.add, operator.truediv, operator.lt, operator.ge, operator.eq, np.maximum]
    for y, ours, expected in results(functions, corners(left), corners(right), None, 2):
        assert_same(ours, expected, y)


@pytest.mark.parametrize("dtype", ["int8", "uint32", "float16", "float32"])
def test_python_numbers_are_weak(dtype):
    functions = [
        lambda a, b: a + 3,
        lambda a, b: 0.5 * a,
        lambda a, b: a // 3,
        lambda a, b: a < 300,
        lambda a, b: a**2,
        lambda a, b: a > -1,
    ]
    for y, ours, expected in results(functions, corners(dtype), corners("bool"), None, 4):
        assert_same(ours, expected, y)


@pytest.mark.parametrize("dtype", [*FLOATS, "int16"])
def test_library_functions_and_casts_agree_with_numpy(dtype):
    names = "exp log sqrt tanh sin cos exp2 log2 expm1 log1p".split()
    pairs = [(getattr(lk, name), getattr(np, name)) for name in names]
    functions = [lambda a, b, pair=pair: pair[isinstance(a, np.ndarray)](a) for pair in pairs]
    functions += [
        lambda a, b: a**b,
        np.arctan2,
        *(lambda a, b, to=to: a.astype(to) for to in ("bool", "uint8", "int64", "float16", "bfloat16")),
    ]
    values = np.array([0.25, 1, 2.5, 3, 4.75], dtype)
    for y, ours, expected in results(functions, values, values, None, 4):
        assert ours.dtype == expected.dtype
        rtol = {"float16": 2e-3, "bfloat16": 8e-3}.get(expected.dtype.name, 2e-6)
        np.testing.assert_allclose(ours.astype("float64"), expected.astype("float64"), rtol, err_msg=y)


@pytest.mark.parametrize("width", [1, 8])
def test_indices_divide_as_in_python(width, device):
    y = lk.compute("y", 21, lambda i: (i - 9) // 4 * 1000 + (i - 9) % -5 * 10 + (7 - i) % 3)
    i = np.arange(21)
    np.testing.assert_array_equal(
        lk.build(vectorized(y, width), device)(),
        (i - 9) // 4 * 1000 + (i - 9) % -5 * 10 + (7 - i) % 3,
        strict=True,
    )


def test_an_index_used_as_a_value_does_not_overflow():
    i = np.arange(70_000)
    np.testing.assert_array_equal(lk.build(lk.compute("y", i.size, lambda i: i * i * 3))(), i * i * 3)


def test_a_product_and_a_sum_are_rounded_apart():
    a, x = np.random.default_rng(0).random(4096, np.float32), lk.tensor("x", 4096)
    np.testing.assert_array_equal(
        lk.build(lk.compute("y", 4096, lambda i: x[i] * x[i] - 0.3))(a), a * a - 0.3
    )


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "float16"])
def test_reductions_have_numpys_types(dtype):
    a, x = (np.arange(600).reshape(2, 300) % 101).astype(dtype), lk.tensor("x", (2, 300), dtype)
    for ours, expected in zip(
        lk.build([lk.ops.sum(x, 1), lk.ops.max(x, 1), lk.ops.min(x, 1)])(a),
        (a.sum(1), a.max(1), a.min(1)),
        strict=True,
    ):
        np.testing.assert_array_equal(ours, expected, strict=True)
