"""A function object's indices are tested at run time only where its sizes leave a doubt."""

import linecache
import random
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import labkit as lk


def stencil(x, y, n):
    def body(i):
        if 0 < i < n - 1:
            y[i] = x[i - 1] + x[i + 1]

    return body


def flat_window(x, y, height, width):
    def body(row, column):
        for dy in range(-1, 2):
            for dx in range(-1, 2):
                r, c = row + dy, column + dx
                if 0 <= r < height and 0 <= c < width:
                    y[row * width + column] += x[r * width + c]

    return body


def clamped(x, y):
    def body(i):
        y[i] = x[min(max(i - 2, 0), len(x) - 1)] + x[len(x) - 1 - i]

    return body


@pytest.mark.parametrize(
    ("shape", "make", "numbers"),
    [
        ((64,), stencil, [48]),
        ((64,), stencil, [np.int32(48)]),
        ((6, 8), flat_window, [6, 8]),
        ((48,), clamped, []),
    ],
)
def test_what_ranges_prove_is_not_tested(device, shape, make, numbers):
    x, y, expected = np.arange(48, dtype="float32") ** 2, np.zeros(48, "float32"), np.zeros(48, "float32")
    kernel = lk.parallel_for(shape, make(x, y, *numbers), device)
    for point in np.ndindex(shape):
        make(x, expected, *numbers)(*point)
    np.testing.assert_array_equal(y, expected)
    assert "checked" not in kernel.source and "ulong" not in kernel.source


@pytest.mark.parametrize("kind", [int, np.int32])
def test_other_sizes_bring_the_test_back(device, kind):
    x, y = np.ones(48, "float32"), np.zeros(48, "float32")
    kernel = lk.parallel_for(64, stencil(x, y, kind(48)), device)
    for call in (
        lambda: kernel(n=49),
        lambda: kernel(x=x[:47]),
        lambda: lk.parallel_for(64, stencil(x, y, kind(60)), device),
    ):
        with pytest.raises(lk.LabkitError, match="out of range"):
            call()
    kernel()
    assert "checked" not in kernel.source


def test_inputs_with_other_sizes_are_measured_with_the_test():
    def shifted(i):
        y[i] = x[i - by]

    x, y, by = np.arange(64, dtype="float32"), np.zeros(64, "float32"), 0
    kernel = lk.parallel_for(64, shifted)
    assert [kernel.measure({"by": n}).status for n in (3, 0)] == ["ok", "ok"]


def test_an_edit_without_the_test_refuses_arguments_that_need_it():
    x, y = np.ones(48, "float32"), np.zeros(48, "float32")
    kernel = lk.parallel_for(64, stencil(x, y, 48))
    with pytest.raises(lk.LabkitError, match="an index needs a test"):
        kernel.edit(kernel.source)(n=60)


class Shifted:
    def __init__(self, by):
        self.x, self.y, self.by = np.arange(12, dtype="float32"), np.zeros(8, "float32"), by
        self.picks = np.arange(8, dtype="int32")

    def __call__(self, i):
        self.y[i] = self.x[i + self.by]


class ShiftedAndPicked(Shifted):
    def __call__(self, i):
        self.y[i] = self.x[i + self.by] + self.x[self.picks[i]]


@pytest.mark.parametrize("body", [Shifted, ShiftedAndPicked])
def test_an_edit_never_runs_where_its_proofs_fail(body):
    kernel = lk.parallel_for(8, body(2))
    edited = kernel.edit(kernel.source + "\n")
    assert edited.measure({"by": 4}).status == "ok"
    for use in (
        lambda: edited(by=-3),
        lambda: edited.measure({"by": -3}),
        lambda: lk.sanitize(edited, inputs={"by": -3}),
    ):
        with pytest.raises(lk.LabkitError, match="an index needs a test"):
            use()


def test_the_source_follows_the_fields_and_not_one_call():
    kernel = lk.parallel_for(8, body := Shifted(2))
    kernel(by=-3)
    assert "checked_index" not in kernel.source
    body.by = -3
    edited = kernel.edit(kernel.source + "\n")
    assert [edited.measure({"by": by}).status for by in (-3, 2)] == ["ok", "ok"]


def test_the_panel_and_the_sanitizer_take_the_kernel_for_their_inputs(oclgrind):
    kernel = lk.parallel_for(8, Shifted(2))
    assert not lk.sanitize(kernel, inputs={"by": -3}).faults
    panel = lk.lab(kernel, inputs={"by": -3})
    assert "checked_index" in panel.source
    panel.wait()
    assert panel.measurement.status == "ok"


def _index(rng, depth):
    if depth == 0 or rng.random() < 0.25:
        return rng.choice(["i", "i", "k", "k", "n", "m", "len(x)", str(rng.randrange(-2, 5))])
    a, b = _index(rng, depth - 1), _index(rng, depth - 1)
    return rng.choice(
        [
            f"({a} + {b})",
            f"({a} - {b})",
            f"({a} * {b})",
            f"({a} // 2)",
            f"({a} % 3)",
            f"min({a}, {b})",
            f"max({a}, {b})",
        ]
    )


@given(st.integers(0, 2**32))
def test_an_index_is_refused_exactly_where_python_refuses_it(device, seed):
    rng = random.Random(seed)
    at, other = _index(rng, 2), _index(rng, 1)
    tests = [
        "0 <= at",
        "at < len(x)",
        "at < n",
        f"{other} < {_index(rng, 1)}",
        f"i {rng.choice(['<', '>', '!='])} m",
    ]
    text = f"""def make(x, y, n, m):
    def body(i):
        for k in range({rng.choice(["3", "m", "-1, 2", "i, n"])}):
            at = {at}
            if {" and ".join(rng.sample(tests, rng.randrange(1, 4)))}:
                y[i] += x[at]
    return body
"""
    name = f"<indices {seed}>"
    linecache.cache[name] = len(text), None, text.splitlines(True), name
    exec(compile(text, name, "exec"), names := {})
    for _ in range(4):
        x, count = np.arange(1, rng.choice([2, 9, 40]), dtype="float32"), rng.randrange(1, 7)
        numbers = rng.randrange(-2, 12), np.int32(rng.randrange(-1, 5))
        y, expected = np.zeros((2, count), "float32")
        try:
            list(map(names["make"](x, expected, *numbers), range(count)))
        except IndexError:
            with pytest.raises(lk.LabkitError, match="out of range|pass the end"):
                lk.parallel_for(count, names["make"](x, y, *numbers), device)
        else:
            lk.parallel_for(count, names["make"](x, y, *numbers), device)
            np.testing.assert_array_equal(y, expected, err_msg=text)


def test_threads_share_translations_and_runners():
    def work(n):
        for size in range(n, n + 20):
            x, y = np.arange(size, dtype="float32"), np.zeros(size, "float32")
            lk.parallel_for(64, stencil(x, y, size))
            right.append(np.array_equal(y[1:-1], 2 * x[1:-1]))

    right = []
    threads = [threading.Thread(target=work, args=(n,)) for n in (3, 13, 23, 33)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert right == [True] * 80


@pytest.mark.parametrize(("entries", "tested"), [(256, False), (255, True)])
def test_a_byte_needs_no_test_to_index_a_table_of_256(entries, tested):
    x, table, y = np.arange(200, dtype="uint8"), np.arange(entries, dtype="int32") * 3, np.zeros(200, "int32")

    def look_up(i):
        y[i] = table[x[i]]

    assert ("checked_index" in lk.source(lk.parallel_for(200, look_up))) == tested
    np.testing.assert_array_equal(y, table[x])
