"""The maths functions are accurate on every device, near 0 too."""

import math

import numpy as np
import pytest
import scipy.special
from examples import vectorized

import labkit as lk

# What each should give in float64, and the float32 ulps that OpenCL's specification allows.
FUNCTIONS = {
    "erf": (np.vectorize(math.erf), 16),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 2),
    "exp2": (np.exp2, 3),
    "log2": (np.log2, 3),
    "log1p": (np.log1p, 2),
    "expm1": (np.expm1, 3),
    **{name: (getattr(np, name), 0) for name in ("floor", "ceil", "rint")},
}


def each_function(values, device, width):
    x = lk.tensor("x", values.size, values.dtype)

    def element(row, i):
        chosen = x[i]
        for number, name in enumerate(FUNCTIONS):
            chosen = lk.where(row == number, getattr(lk, name)(x[i]), chosen)
        return chosen

    y = lk.compute("y", (len(FUNCTIONS), values.size), element)
    return zip(FUNCTIONS, lk.build(vectorized(y, width), device)(values), strict=True)


@pytest.mark.parametrize("width", [1, 4])
def test_each_function_is_within_its_ulps(device, width):
    rng = np.random.default_rng(0)
    tiny = np.exp2(rng.uniform(-100, 0, 4000)) * rng.choice([-1, 1], 4000)
    values = np.concatenate([tiny, rng.uniform(-5, 5, 20000), np.arange(-8, 8, 0.5)]).astype("float32")
    for name, ours in each_function(values, device, width):
        exact, ulps = FUNCTIONS[name]
        with np.errstate(all="ignore"):
            expected = exact(values.astype("float64"))
        finite = np.isfinite(expected)
        allowed = ulps * np.spacing(np.abs(expected[finite]).astype("float32"))
        if device and ulps:  # WGSL allows exp 3 + 2|x| ulps, and log an absolute error near 1
            allowed = allowed * 5 if name != "log2" else np.maximum(allowed, 2.0**-21)
        assert (np.abs(ours[finite] - expected[finite]) <= allowed).all(), name


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_zeros_infinities_and_nan_give_what_they_do_in_numpy(dtype):
    values = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -1, 0, 0], dtype)
    for name, ours in each_function(values, None, 4):
        with np.errstate(all="ignore"):
            expected = FUNCTIONS[name][0](values.astype("float64"))
        assert ours.dtype == dtype
        np.testing.assert_allclose(ours.astype("float64"), expected, 2**-8, err_msg=name)
        assert (np.signbit(ours) == np.signbit(expected))[expected == 0].all(), name


def test_erf_reaches_one_and_never_passes_it(device):
    values = np.concatenate([np.linspace(3, 5, 1 << 16), [1e10, 3e38]]).astype("float32")
    ours = lk.build(lk.erf(lk.tensor("x", values.size)), device)(-values)
    assert ours.min() == -1 and (ours[values > 4.01] == -1).all()


def test_ufuncs_and_integers_give_numpys_types():
    x, small = lk.tensor("x", 5), lk.tensor("small", 5, "int16")
    assert np.log1p(x) is lk.log1p(x) and scipy.special.erf(x) is lk.erf(x)
    assert np.arctan2(x, 2) is lk.arctan2(x, 2)
    assert [f(small).dtype for f in (lk.erf, lk.rsqrt, lk.rint)] == [np.sqrt(np.int16(1)).dtype] * 3


@pytest.mark.parametrize("name", ["erf", "rsqrt", "log1p", "expm1", "rint"])
def test_the_check_is_conclusive_on_its_own_inputs_and_finds_a_wrong_factor(name):
    kernel = lk.build(getattr(lk, name)(lk.tensor("x", 999) * 1.5))
    assert kernel.measure(repeats=1).status == "ok"
    assert kernel.edit(kernel.source.replace("1.5f", "1.501f")).measure(repeats=1).status == "wrong"
