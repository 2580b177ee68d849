"""The check of a function object, against its twin in Python."""

import math

import numpy as np
import pytest
from examples import data

import labkit as lk


def slow_root(n):
    """Too slow in Python for the whole range to be run."""
    x, y = data(n) + 2, np.zeros(n, "float32")

    def body(i):
        root = x[i]
        for _ in range(200):
            root = (root + x[i] / root) / 2
        y[i] = root

    return lk.parallel_for(n, body)


def with_guard(kernel, condition):
    head, brace, rest = kernel.source.rpartition("\n    for (")
    assert "get_group_id(0)" in head, kernel.source
    return kernel.edit(f"{head}\n    if ({condition}) return;{brace}{rest}")


def test_a_sample_says_so_and_unwritten_elements_are_found_outside_it():
    kernel = lk.build(slow_root(100_000), knobs={"group": 1, "per_item": 2})
    result = kernel.measure(repeats=1)
    assert result.status == "ok" and "a sample of" in result.compared and "of the 100,000" in result.compared
    skipping = with_guard(kernel, "get_group_id(0) == 27161").measure()
    assert skipping.status == "wrong" and skipping.error.startswith("y[54322] was not written")


def test_elements_that_python_leaves_alone_may_be_left_alone():
    x, y = data(100_000), np.zeros(100_000, "float32")

    def body(i):
        if x[i] > 0:
            y[i] = x[i]

    result = lk.parallel_for(100_000, body).measure(repeats=1)
    assert result.status == "ok" and f"{(x <= 0).sum():,} elements of y are not written" in result.compared


@pytest.mark.parametrize("n", [256, 20_000])
def test_calls_that_depend_on_their_order_are_named_as_a_race(n):
    d, h, y = np.arange(n, dtype="int32") % 50, np.zeros(50, "int32"), data(n + 1)

    def counts(i):
        h[d[i]] += 1

    def scatters(i):
        h[d[i]] = i

    def carries(i):
        y[i + 1] = y[i] / 2

    for body in (counts, scatters, carries):
        result = lk.parallel_for(n, body).measure()
        assert result.status == "wrong" and result.error.startswith("a race"), (body, result)


def test_many_calls_may_set_one_flag():
    d, seen = np.arange(999, dtype="int32") % 50, np.zeros(64, "int32")

    def body(i):
        seen[d[i]] = 1

    assert lk.parallel_for(999, body).measure().status == "ok"


def test_the_first_call_does_not_hide_a_race():
    x, top = data(1000), np.zeros(1, "float32")

    def largest(i):
        if x[i] > top[0]:
            top[0] = x[i]

    assert lk.parallel_for(1000, largest).measure().error.startswith("a race")


def test_a_branch_that_magnifies_fused_arithmetic_is_not_called_wrong(device):
    counts = np.zeros((128, 128), "int32")

    def mandelbrot(row, column):
        re, im = np.float32(column / 128 * 3 - 2), np.float32(row / 64 - 1)
        x, y, n = np.float32(0), np.float32(0), 0
        while n < 100 and x * x + y * y < 4:
            x, y, n = x * x - y * y + re, 2 * x * y + im, n + 1
        counts[row, column] = n

    result = lk.parallel_for(counts.shape, mandelbrot, device).measure()
    assert result.ok if device else result.status == "ok"


def test_math_works_in_pythons_float():
    x, y = data(500), np.zeros(500)

    def body(i):
        y[i] = (
            math.exp(x[i] * 100)
            + 1e9 * (1 - math.cos(x[i] / 100))
            + math.fmod(x[i] * 9, -2)
            + math.log(i + 1, 3)
        )

    kernel, ours = lk.parallel_for(500, body), y.copy()
    for i in range(500):
        body(i)
    np.testing.assert_allclose(ours, y, rtol=1e-7, atol=1e-6)
    assert kernel.measure().status == "ok"


def test_a_body_that_has_nothing_to_do_proves_nothing():
    y = data(500)

    def clamp(i):
        y[i] = max(y[i], 0)

    kernel = lk.parallel_for(500, clamp)
    assert kernel.measure().status == "ok"
    assert kernel.measure({"y": abs(y)}).status == "inconclusive"


def test_rounding_that_the_body_magnifies_is_not_called_wrong(device):
    x, y = data(3000) * 50, np.zeros(3000, "float32")

    def body(i):
        y[i] = np.floor(np.exp(np.log(abs(x[i]) + 1)) * 64) + np.tan(x[i])

    assert lk.parallel_for(3000, body, device).measure().status == "ok"
