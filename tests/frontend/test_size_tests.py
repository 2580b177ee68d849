"""An index that the sizes alone keep in range is tested before the launch, exactly."""

import contextlib
import itertools

import numpy as np
import pytest
from examples import data

import labkit as lk

INDICES = {
    "a window": lambda lib, i, k, n: i + k,
    "a step": lambda lib, i, k, n: 2 * i + 1,
    "a constant": lambda lib, i, k, n: 0 * i + 2,
    "clamped": lambda lib, i, k, n: lib.minimum(i + k, n - 1),
}


@pytest.mark.parametrize("index", INDICES.values(), ids=INDICES)
def test_a_call_is_refused_exactly_if_numpy_would_leave_the_array(index):
    n, m, length = map(lk.size, ("n", "m", "length"))
    x, w, k = lk.tensor("x", n, "int32"), lk.tensor("w", length, "int32"), lk.axis("k", length)
    kernel = lk.build(lk.compute("y", m, lambda i: lk.sum(x[index(lk, i, k, n)] * w[k], k)))
    assert "checked_index" not in kernel.source
    for size, results, taps in itertools.product(range(7), range(4), range(4)):
        values, weights = data(size, "int32"), data(taps, "int32", 1)
        at = index(np, *np.indices((results, taps)), size)
        fits = not at.size or (at.min() >= 0 and at.max() < size)
        with contextlib.nullcontext() if fits else pytest.raises(lk.LabkitError, match="axis 0 of x"):
            found = kernel(values, weights, m=results)
        if fits:
            np.testing.assert_array_equal(found, (values[at] * weights).sum(1))


def test_a_read_under_a_where_is_tested_only_where_it_runs():
    x, keep = lk.tensor("x", lk.size("n")), lk.tensor("keep", lk.size("m"), "bool")
    kernel = lk.build(lk.compute("y", keep.shape, lambda i: lk.where(keep[i], x[i], 0)))
    assert kernel(np.float32([5]), np.array([True, False])).tolist() == [5, 0]
    with pytest.raises(lk.LabkitError):
        kernel(np.float32([5]), np.array([True, True]))


def test_sizes_that_are_declared_apart_are_tiled_like_one(device):
    x, k = lk.tensor("x", lk.size("n"), "int32"), lk.axis("k", 5)
    s = lk.schedule(lk.compute("y", lk.size("m"), lambda i: lk.sum(x[i + k], k)))
    s = s.split("i", 64).bind(io="group.x", ii="local.x").cache_read("x", "local", at="io")
    assert "local int32[68]" in s.nest()
    values = data(105, "int32")
    np.testing.assert_array_equal(lk.build(s, device)(values, m=101), np.convolve(values, [1] * 5, "valid"))


def test_a_product_of_sizes_that_are_declared_apart_is_checked():
    a, b = lk.tensor("a", (lk.size("m"), lk.size("n"))), lk.tensor("b", (lk.size("p"), lk.size("q")))
    k = lk.axis("k", a.shape[1])
    kernel = lk.build(lk.compute("c", (a.shape[0], b.shape[1]), lambda i, j: lk.sum(a[i, k] * b[k, j], k)))
    assert kernel.measure().ok
