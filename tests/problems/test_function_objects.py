import math
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pyopencl.array as cla
import pytest
from examples import data

import labkit as lk
from labkit.runtime.direct import driver_for

Window = namedtuple("Window", "low high")
GAIN = 3


@dataclass
class Axpy:
    alpha: np.float32
    x: np.ndarray
    y: np.ndarray

    def __call__(self, i):
        self.y[i] += self.alpha * self.x[i]


def clamp(value, low=0, high=1):
    return low if value < low else high if value > high else value


def quotient_and_rest(a, b):
    return a // b, a % b


def collatz(n):
    steps = 0
    while True:
        if n == 1:
            return steps
        half, odd = quotient_and_rest(n, 2)
        n = 3 * n + 1 if odd else half
        steps += 1


class Table:
    def __init__(self, rows):
        self.rows = rows

    def weigh(self, row):
        total = 0.0
        for j in range(len(row) - 1, -1, -2):
            if row[j] < -0.9:
                break
            if not 0 < abs(row[j]) <= 0.8 or j == 2:
                continue
            total += math.sqrt(abs(row[j])) * np.cos(row[j - 1])
        return total


@dataclass
class Busy:
    table: Table
    window: Window
    pair: tuple
    out: np.ndarray

    def __call__(self, i, j):
        rows, _ = self.out.shape
        if i >= rows - 1 and j:
            return
        a, b = self.pair[0][j], self.pair[1]
        a, b = b + a, a
        weight = clamp(self.table.weigh(self.table.rows[i]), high=self.window.high)
        self.out[i][j] = (
            weight
            + max(a, b, self.window.low) * GAIN
            + collatz(i + 1)
            + math.floor(math.pi * j)
            + (i - 3) // 2
        )


def in_python(shape, body):
    for at in np.ndindex(shape):
        body(*at)


@pytest.mark.parametrize("knobs", [None, {"group": 16, "per_item": 2, "route": "buffer"}])
def test_ordinary_python_gives_pythons_results(device, knobs):
    ours, pythons = (
        Busy(
            Table(data((9, 7))), Window(-0.5, np.float32(1.25)), (data(5), 0.25), np.zeros((9, 5), "float32")
        )
        for _ in range(2)
    )
    kernel = lk.parallel_for((9, 5), ours, device, knobs=knobs)
    in_python((9, 5), pythons)
    np.testing.assert_allclose(ours.out, pythons.out, rtol=1e-5, atol=1e-5)
    assert kernel.measure().status == "ok"
    np.testing.assert_allclose(ours.out, pythons.out, rtol=1e-5, atol=1e-5)


def test_a_closure_over_three_dimensions_writes_a_view_in_place(device):
    whole, offset = np.zeros((2, 6, 4), "int16"), 7
    view = whole[:, ::2]

    def body(i, j, k):
        view[i, j, k] = i * 100 + j * 10 + k - offset

    assert lk.parallel_for(view.shape, body, device).measure().ok
    np.testing.assert_array_equal(view, np.tensordot([100, 10, 1], np.indices(view.shape), 1) - 7)
    assert not whole[:, 1::2].any()


def test_the_entry_point_rebuilds_the_object_and_read_only_arrays_are_const():
    source = lk.parallel_for(4, Axpy(np.float32(2), data(4), data(4))).source
    assert (
        "const Axpy self = {" in source
        and "Axpy_call(&self, " in source
        and "self->y[i] += self->alpha * self->x[i];" in source
    )
    assert "__global const float *restrict x" in source and "__global float *restrict y" in source


def test_new_values_ranges_and_lengths_do_not_rebuild():
    driver = driver_for(lk.parallel_for(4, Axpy(np.float32(2), data(4), data(4))).device)
    before = driver.builds
    for n, alpha in ((1000, 3), (5, -1), (0, 1)):
        x, y = data(n + 2), data(n + 1, seed=1)
        expected = np.concatenate([y[:n] + np.float32(alpha) * x[:n], y[n:]])
        lk.parallel_for(n, Axpy(np.float32(alpha), x, y))
        np.testing.assert_array_equal(y, expected)
    assert driver.builds == before


def test_a_kernel_follows_its_objects_fields():
    body = Axpy(np.float32(1), data(4), np.zeros(4, "float32"))
    kernel = lk.parallel_for(4, body)
    body.x, body.y = np.arange(4.0), np.ones(4)
    kernel()
    np.testing.assert_array_equal(body.y, [1, 2, 3, 4])


def test_two_fields_may_share_one_array_but_not_overlap(device):
    expected = (x := data(50)) + 2 * x
    assert lk.parallel_for(50, Axpy(np.float32(2), x, x[:]), device).measure().ok
    np.testing.assert_array_equal(x, expected)
    with pytest.raises(lk.LabkitError, match="views of the same memory"):
        lk.parallel_for(49, Axpy(np.float32(2), x[1:], x[:-1]), device)


def test_device_arrays_are_used_where_they_are():
    queue = driver_for(lk.build(lk.ops.fill(1, 0)).device).queue
    x, y = cla.to_device(queue, a := data(100)), cla.zeros(queue, 100, "float32")
    lk.parallel_for(100, Axpy(np.float32(2), x, y))()
    np.testing.assert_array_equal(y.get(), 4 * a)


def test_an_index_out_of_range_raises_and_changes_nothing(device):
    y, at = np.zeros(4, "float32"), np.array([0, 9, 1, 2], "int32")
    with pytest.raises(lk.LabkitError, match=r"line \d+.*would pass the end of"):
        lk.parallel_for(5, Axpy(np.float32(1), data(5), y), device)

    def scatter(i):
        y[at[i]] = 1

    with pytest.raises(lk.LabkitError, match="index 9 is out of range"):
        lk.parallel_for(4, scatter, device)
    assert not y.any()


def test_a_large_range_is_checked_on_a_sample_that_catches_an_edit():
    kernel = lk.parallel_for(100_000, Axpy(np.float32(2), data(100_000), data(100_000, seed=1)))
    assert kernel.measure().ok
    assert kernel.edit(kernel.source.replace("+=", "-=")).measure().status == "wrong"


@pytest.mark.parametrize("n", [50, 100_000])
def test_results_left_by_an_earlier_run_do_not_pass_the_check(n):
    squares = np.zeros(n, "int64")

    def body(i):
        squares[i] = i * i

    kernel = lk.parallel_for(n, body)
    idle = kernel.edit(kernel.source.replace("self->squares[i] =", "long unused ="))
    assert [kernel.measure().status, idle.measure().status] == ["ok", "wrong"]


out = np.zeros(4, "float32")


def prints(i):
    out[i] = print(i)


def lists(i):
    out[i] = [1, 2][i]


def tries(i):
    try:
        out[i] = 1
    finally:
        pass


def slices(i):
    out[:i] = 0


def recurses(i):
    recurses(i)


def races(i):
    out[0] += i


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (prints, "print"),
        (lists, "List"),
        (tries, "try"),
        (slices, "Slice"),
        (recurses, "calls itself"),
        (races, "would race"),
    ],
)
def test_anything_else_is_refused_with_its_line(body, cause):
    with pytest.raises(lk.LabkitError, match=f"line {body.__code__.co_firstlineno + 1}: .*{cause}"):
        lk.parallel_for(4, body)
