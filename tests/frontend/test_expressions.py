import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from examples import data, doubled, vectorized

import labkit as lk
from labkit.ir.expr import Param

x, n, k = lk.tensor("x", 8), lk.size("n"), lk.axis("k", 8)
free = lk.tensor("free", n)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lk.compute("y", 8, lambda i: x[i + 1]), "reaches 8.*lk.where"),
        (lambda: lk.compute("y", 8, lambda i: x[i - 1]), "reaches -1"),
        (lambda: lk.compute("y", 8, lambda i: lk.where(i < 5, x[i * 2], 0)), "reaches 8"),
        (lambda: lk.compute("y", n, lambda i: free[i + 1]), "reaches n"),
        (lambda: lk.compute("y", 8, lambda i: x[i, i]), "1 axes but got 2"),
        (lambda: lk.compute("y", 8, lambda i: x[i / 2]), "not an integer"),
        (lambda: lk.compute("y", 8, lambda i, j: x[i]), "function of 1 indices"),
        (lambda: lk.compute("y", 8, lambda i: x[k]), "outside a reduction"),
        (
            lambda: lk.compute("y", 8, lambda k: lk.sum(x[k], lk.axis("k", 3))),
            "both a loop and a reduction axis",
        ),
        (lambda: lk.compute("y", 8, lambda i: x[i] if x[i] > 0 else 0), "lk.where"),
        (lambda: lk.compute("y", 8, lambda i: lk.max(x[i], 0)), "lk.maximum"),
        (lambda: lk.compute("y", 8, lambda i: x[i].astype("int8") + 300), "does not fit in int8"),
        (lambda: lk.compute("y", 8, lambda i: x[i] * np.ones(3)), "lk.tensor"),
        (lambda: lk.tensor("z", (2, -1)), "at least 0"),
        (lambda: lk.tensor("z", 2, "U3"), "not supported"),
        (lambda: lk.build(x), "is an input"),
        (lambda: lk.build(lk.compute("x", 8, lambda i: x[i])), "two different"),
        (lambda: lk.build(doubled(2**42)), "one array on"),
    ],
)
def test_a_bad_expression_is_refused_with_its_cause(make, message):
    with pytest.raises(lk.LabkitError, match=message):
        make()


def test_where_guards_its_reads(device):
    y = lk.compute("y", 12, lambda i: lk.where((i >= 2) & (i < 10), x[i - 2], -1))
    np.testing.assert_array_equal(
        lk.build(vectorized(y, 4), device)(a := data(8)), np.pad(a, 2, constant_values=-1)
    )


@pytest.mark.parametrize(
    "name",
    [
        "float",
        "kernel",
        "barrier",
        "M_PI",
        "float4",
        "αβ",
        "温度",
        "a b*/\n\\",
        "2x",
        "loop",
        "get_local_id",
        "args",
    ],
)
def test_any_name_compiles(name, device):
    source, axis = lk.tensor(name, (3, 4)), lk.axis(name + "_", 4)
    y = lk.compute(name + "!", 3, lambda int: lk.sum(source[int, axis], axis) * lk.scalar(name + "?"))
    s = lk.schedule(y).cache_read(name, "private", at="int")
    np.testing.assert_allclose(lk.build(s, device)(a := data((3, 4)), 2), a.sum(1) * 2, atol=1e-6)


def test_names_stay_recognisable():
    α = lk.tensor("α", 4)
    assert "restrict alpha" in lk.source(lk.compute("kernel", 4, lambda i: α[i] + 1), "nvidia")
    assert "restrict kernel_" in lk.source(lk.compute("kernel", 4, lambda i: α[i] + 1), "nvidia")


def test_rank_zero_and_empty_tensors(device):
    point, empty, none = lk.tensor("point", ()), lk.tensor("empty", (3, 0)), lk.axis("none", 0)
    assert lk.build(lk.compute("y", (), lambda: point[()] + 1), device)(np.float32(2)) == 3
    assert lk.build(doubled(0), device)(np.zeros(0, "float32")).shape == (0,)
    total = lk.build(lk.compute("y", 3, lambda i: lk.sum(empty[i, none], none)), device)
    np.testing.assert_array_equal(total(np.zeros((3, 0), "float32")), np.zeros(3))
    assert total.measure().ok


@pytest.mark.parametrize(
    "step",
    [np.add, lambda t, e: e - t, lambda t, e: np.maximum(t * 3, e) ^ t],
    ids=["left", "right", "shared"],
)
def test_an_expression_a_thousand_deep(step):
    def fold(values):
        total = values[0]
        for n in range(1000):
            total = step(total, values[n % 8])
        return total

    a, ints = data(8, "int32"), lk.tensor("ints", 8, "int32")
    expected = fold(a[:, None])[0]
    kernel = lk.build(lk.compute("y", 2, lambda i: fold(ints)))
    np.testing.assert_array_equal(kernel(a), [expected] * 2)
    assert kernel.measure().ok


def test_nested_and_guarded_reductions():
    a, m, r = data((5, 8)), lk.tensor("m", (5, 8)), lk.axis("k", 8)
    y = lk.compute("y", 6, lambda i: lk.where(i < 5, lk.sum(m[i, r] - lk.max(m[i, r], r), r), 9))
    kernel = lk.build(y)
    np.testing.assert_allclose(kernel(a), [*(a - a.max(1, keepdims=True)).sum(1), 9], atol=1e-5)
    assert kernel.measure().ok


def test_sizes_are_read_off_the_arrays_and_several_outputs_come_back(device):
    steps = lk.compute("steps", n - 1, lambda i: free[i + 1] - free[i])
    kernel = lk.build([steps, lk.ops.sum(free)], device)
    for length in (1, 2, 1000, 7):
        differences, total = kernel(a := data(length))
        np.testing.assert_array_equal(differences, np.diff(a))
        np.testing.assert_allclose(total, a.sum(), atol=1e-4)


def test_arguments_keep_their_order_when_a_name_is_declared_again():
    a, b = lk.scalar("a"), lk.scalar("b")
    y = lk.compute("y", (), lambda: a - b)
    lk.scalar("a")
    assert lk.build(y)(5, 2) == 3


def test_import_loads_no_extras_and_opens_no_device():
    check = """import sys, labkit
from labkit.backends.opencl.target import opencl_devices
extras = {"ipywidgets", "matplotlib", "wgpu", "distributed", "optuna", "sklearn", "IPython"}
print(extras & set(sys.modules), opencl_devices.cache_info().currsize)"""
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "set() 0"


def test_positional_scalars_keep_their_order_when_a_name_is_declared_again():
    a, x, b = lk.scalar("a"), lk.tensor("x", 3), lk.scalar("b")
    lk.scalar("a")
    y = lk.compute("y", 3, lambda i: a * x[i] + b)
    np.testing.assert_array_equal(lk.build(y)(10, np.arange(3, dtype="float32"), 1), [1, 11, 21])


def test_two_declarations_of_a_scalar_are_one_argument():
    x = lk.tensor("x", 2)
    y = lk.compute("y", 2, lambda i: lk.scalar("a") * x[i] + lk.scalar("a"))
    np.testing.assert_array_equal(lk.build(y)(np.array([1, 2], "float32"), 3), [6, 9])


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_the_extreme_of_a_run_time_size_of_0_is_refused(device, reduce):
    n = lk.size("n")
    x, k = lk.tensor("x", (3, n)), lk.axis("k", n - 1)
    data = np.arange(6, dtype="float32").reshape(3, 2)
    whole = lk.build(getattr(lk.ops, reduce)(x, 1), device)
    tail = lk.build(lk.compute("y", 3, lambda i: getattr(lk, reduce)(x[i, k + 1], k) * 2), device)
    np.testing.assert_array_equal(whole(data), getattr(data, reduce)(1))
    np.testing.assert_array_equal(tail(data), data[:, 1] * 2)
    for kernel, columns in ((whole, 0), (tail, 1), (tail, 0)):
        with pytest.raises(lk.LabkitError, match="of no elements"):
            kernel(data[:, :columns])


def test_an_empty_run_time_size_is_fine_where_no_extreme_is_needed(device):
    n = lk.size("n")
    x, k, empty = lk.tensor("x", (3, n)), lk.axis("k", n), np.zeros((3, 0), "float32")
    assert lk.build(lk.ops.softmax(x), device)(empty).shape == (3, 0)
    np.testing.assert_array_equal(lk.build(lk.ops.sum(x, 1), device)(empty), [0, 0, 0])
    for test in (n > 0, n != 0):
        guarded = lk.compute("y", 3, lambda i, test=test: lk.where(test, lk.max(x[i, k], k), 7))
        np.testing.assert_array_equal(lk.build(guarded, device)(empty), [7, 7, 7])


def test_threads_that_make_the_same_node_get_one():
    def make(_):
        start.wait()
        return [Param(f"racing{n}", "float32") for n in range(5000)]

    start, interval = threading.Barrier(4), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            made = list(threads.map(make, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert all(len(set(twins)) == 1 for twins in zip(*made, strict=True))
