"""Where WGSL or its drivers mean something other than numpy does."""

import itertools
import operator

import numpy as np
import pytest

import labkit as lk


@pytest.mark.parametrize("op", [operator.mod, operator.floordiv])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("lanes", [1, 4])
def test_float_remainders_and_quotients_are_numpys(device, op, dtype, lanes):
    large = 6e4 if dtype == "float16" else 1e8
    pairs = itertools.product([large, -large, 1, -1, 0.3, 0, 7.5, 6], [3, -3, 0.1, -0.1, 2.5, 1000])
    a, b = np.array(list(pairs), dtype).T.copy()
    x, y = lk.tensor("x", len(a), dtype), lk.tensor("y", len(a), dtype)
    s = lk.schedule(lk.compute("z", len(a), lambda i: op(x[i], y[i])))
    s = s.split("i", lanes, into=("io", "ii")).vectorize("ii") if lanes > 1 else s
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(lk.build(s, device)(a, b), op(a, b))


def test_remainders_of_constants_are_pythons(device):
    y = np.zeros((1, 3), "float32")

    def body(i):
        y[i, 0] = 1e8 % 3
        y[i, 1] = 1 % 0.1
        y[i, 2] = 1 // 0.1

    lk.parallel_for(1, body, device)
    np.testing.assert_allclose(y[0], [1e8 % 3, 1 % 0.1, 1 // 0.1], rtol=1e-6)


@pytest.mark.parametrize("size", [1000, "n"])
def test_an_index_may_pass_32_bits_on_its_way_to_a_value_or_a_remainder(device, size):
    x = lk.tensor("x", lk.size(size) if size == "n" else size, "int64")
    y = lk.compute("y", x.shape, lambda i: (i * 2654435761) % 1000003 + x[(i * 2654435761) % x.shape[0]])
    i = np.arange(1000)
    np.testing.assert_array_equal(lk.build(y, device)(i), i * 2654435761 % 1000003 + i * 2654435761 % 1000)


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_integers_keep_their_values_when_widened_to_64_bits(device, dtype, lanes):
    def results(x):
        wide = x.astype("int64")
        tests = (wide < 300).astype("uint64") + (1 <= wide).astype("uint64") * 2
        return x.astype("uint64") * 5 + wide.astype("uint64") * 4 + (wide * 16).astype("uint64") + tests

    a = np.array([0, 1, -1, 299, 300, -300, 2**31 - 1, -(2**31)]).astype(dtype)
    x = lk.tensor("x", 8, dtype)
    s = lk.schedule(lk.compute("y", 8, lambda i: results(x[i])))
    s = s.split("i", lanes, into=("io", "ii")).vectorize("ii") if lanes > 1 else s
    np.testing.assert_array_equal(lk.build(s, device)(a), results(a))


def serial_sum(shape):
    x = lk.tensor("x", shape)
    axes = [lk.axis(f"k{n}", extent) for n, extent in enumerate(x.shape)]
    return lk.schedule(lk.compute("y", 1, lambda i: lk.sum(x[tuple(axes)], axes)))


def by_schedule(ones, device):
    return lk.build(serial_sum(ones.shape), device)(ones)[0]


def by_schedule_of_any_size(ones, device):
    return lk.build(serial_sum([lk.size(f"n{n}") for n in range(ones.ndim)]), device)(ones)[0]


def by_function_object(ones, device):
    y = np.zeros(1, "float32")

    def body(i):
        row = 0
        while row < len(ones):
            for column in range(ones.shape[1]):
                y[i] += ones[row, column]
            row += 1

    lk.parallel_for(1, body, device)
    return y[0]


@pytest.mark.parametrize("total", [by_schedule, by_schedule_of_any_size, by_function_object])
def test_a_long_loop_is_run_to_its_end_or_refused(vulkan, total):
    assert total(np.ones((1, 60_000), "float32"), vulkan) == 60_000
    for shape in ((1, 100_000), (400, 250), (20_000, 5)):
        try:
            assert total(np.ones(shape, "float32"), vulkan) == 100_000
        except lk.LabkitError as error:
            assert "65,535 passes" in str(error)


def test_a_long_loop_that_is_left_early_is_accepted(vulkan):
    y = np.zeros(4, "int32")

    def body(i):
        for j in range(10_000_000):
            if j * j > 100 * i:
                y[i] = j
                break

    lk.parallel_for(4, body, vulkan)
    assert y.tolist() == [1, 11, 15, 18]
