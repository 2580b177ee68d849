"""Layer norm, pooling and grouped convolution: run-time sizes, default schedules and refusals."""

import numpy as np
import pytest
from examples import data, vectorized

import labkit as lk

ops = lk.ops


def test_layer_norm_takes_run_time_sizes_and_a_scalar_eps(device):
    m, n = lk.size("m"), lk.size("n")
    y = ops.layer_norm(lk.tensor("x", (m, n)), lk.tensor("gain", n), None, lk.scalar("eps"))
    kernel = lk.build(y, device)
    for shape in [(3, 1), (0, 5), (7, 333)]:
        a, gain = data(shape) + 100, data(shape[1], seed=1)  # a mean of squares would cancel
        wide = a.astype("float64")
        expected = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 0.25) * gain
        np.testing.assert_allclose(kernel(a, gain, 0.25), expected, atol=1e-4)


def test_pooling_and_groups_take_run_time_sizes(vulkan):
    x = lk.tensor("x", (lk.size("n"), 32, lk.size("h"), lk.size("w")))
    y = ops.max_pool(ops.conv2d(x, lk.tensor("filters", (32, 16, 1, 1)), groups=2), 2, 2)
    a, w = data((2, 32, 7, 10)), data((32, 16, 1, 1), seed=1)
    made = np.einsum("ngkhw,gck->ngchw", a.reshape(2, 2, 16, 7, 10), w.reshape(2, 16, 16))
    expected = made[..., :6, :].reshape(2, 32, 3, 2, 5, 2).max((3, 5))
    np.testing.assert_allclose(lk.build(y, vulkan)(a, w), expected, atol=1e-5)


@pytest.mark.parametrize(("dtype", "width"), [("uint8", 16), ("float32", 2), ("float64", 4)])
def test_a_cpu_reads_every_other_element_as_two_vectors(dtype, width):
    a, x = data(63, dtype), lk.tensor("x", 63, dtype)
    kernel = lk.build(vectorized(lk.compute("y", 32, lambda i: x[2 * i]), width), "cpu")
    assert ".even" in kernel.source
    np.testing.assert_array_equal(kernel(a), a[::2], strict=True)


def test_max_pool_keeps_nan():
    a = np.float32([[1, np.nan, 3, 4], [5, 6, 8, 7]])[None, None]
    ours = lk.build(ops.max_pool(lk.tensor("x", a.shape), 2, 2))(a)
    np.testing.assert_array_equal(ours.ravel(), [np.nan, 8])


def test_default_schedules_follow_what_is_reused():
    x = lk.tensor("x", (8, 128, 28, 28))

    def source(groups):
        return lk.source(ops.conv2d(x, lk.tensor("w", (128, 128 // groups, 5, 5)), groups=groups), "nvidia")

    assert "w_local" in source(4) and "x_local" in source(4)  # tiles of both operands
    assert "w_local" not in source(128) and "x_local" in source(128)  # a tile with a halo
    row = lk.tensor("row", 1024, "bfloat16")
    norm = ops.layer_norm(lk.tensor("x", (4096, 1024), "bfloat16"), row, row)
    assert [lk.source(norm, target).count("__kernel") for target in ("nvidia", "cpu")] == [1, 1]


X, ROW = lk.tensor("x", (2, 6, 5, 3)), lk.tensor("row", 3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.conv2d(X, lk.tensor("w", (4, 6, 1, 1)), groups=2), "expects 6 in each of 2 groups"),
        (lambda: ops.conv2d(X, lk.tensor("w", (5, 3, 1, 1)), groups=2), "multiple of 2"),
        (lambda: ops.conv2d(X, X, groups=0), "at least 1"),
        (lambda: ops.max_pool(X, 4, 1), "larger than"),
        (lambda: ops.max_pool(X, 2, 1, pad=2), r"at most \(1, 1\)"),
        (lambda: ops.max_pool(ROW, 2, 1), "4 axes"),
        (lambda: ops.layer_norm(X, lk.tensor("gain", 5), ROW), "gain gain has shape"),
        (lambda: ops.layer_norm(ROW, ROW, X), "does not broadcast"),
        (lambda: ops.layer_norm(X.astype("int32"), ROW, ROW), "needs floats"),
        (lambda: ops.layer_norm(X, ROW, ROW, -1), "0 or more"),
        (lambda: ops.layer_norm(X, ROW, ROW, axis=4), "axis 4"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(lk.LabkitError, match=message):
        make()
