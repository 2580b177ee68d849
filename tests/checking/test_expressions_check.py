"""The check of an expression catches wrong edits, passes right ones, and says when it cannot tell."""

import re
import threading
import tracemalloc

import numpy as np
import pytest
from examples import data, doubled, matmul, vectorized
from panels import shown

import labkit as lk
from labkit.api import problem_of
from labkit.checking.plan import ReferencePlan
from labkit.problems.base import DEFAULT_CHECK

ops = lk.ops


def each(function, n=1000, dtype="float32"):
    x = lk.tensor("x", n, dtype)
    return lk.compute("y", n, lambda i: function(x[i]))


def over(reduction, function, n, dtype="float32"):
    x, k = lk.tensor("x", n, dtype), lk.axis("k", n)
    return lk.compute("y", (), lambda: reduction(function(x[k]), k))


def layers(count, width, dtype="float32", after=lambda value: value):
    h = lk.tensor("x", (32, width), dtype)
    for n in range(count):
        product = ops.matmul(h, lk.tensor(f"W{n}", (width, width), dtype))
        h = lk.compute(f"h{n}", h.shape, lambda i, j, product=product: after(product[i, j]))
    return h


def recurrence(count, step):
    before = now = lk.tensor("x", 256)
    for n in range(count):
        before, now = now, lk.compute(f"s{n}", 256, lambda i, a=now, b=before: step(a, b, i))
    return now


def wave(now, before, i):
    return 2 * now[i] - before[i] + 0.25 * (now[(i + 1) % 256] - 2 * now[i] + now[(i + 255) % 256])


def impostor(out, real):
    """The kernel of `real`, offered as an edit of that of `out`."""
    return lk.build(lk.schedule(out)).edit(lk.source(lk.schedule(real)))


def edited(x, old, new):
    kernel = lk.build(x)
    source, count = re.subn(old, new, kernel.source)
    assert count, kernel.source
    return kernel.edit(source)


def case_of(x):
    kernel = lk.build(x)
    return problem_of(x).case(kernel.knobs, kernel.device._target, DEFAULT_CHECK)


@pytest.mark.parametrize(
    ("right", "wrong", "dtype"),
    [
        (lambda x: lk.maximum(x, 0) ** 2, lambda x: x**2, "float32"),
        (lambda x: lk.minimum(lk.maximum(x, 0), 6), lambda x: lk.maximum(x, 0), "float32"),
        (lambda x: lk.minimum(x, 6), lambda x: x + 0, "float16"),
        (lambda x: lk.minimum(x, 1e9), lambda x: x + 0, "float64"),
        (lambda x: lk.sqrt(x - 2) * 2, lambda x: lk.sqrt(x - 2) * 7, "float32"),
        (lambda x: lk.log(abs(x) + 1), lambda x: lk.log(x + 1), "float32"),
        (lambda x: lk.where(x < 0.3, x, 0), lambda x: lk.where(x <= 0.3, x, 0), "float32"),
        (lambda x: x / (abs(x) + 1e-6), lambda x: x / abs(x), "float32"),
        (lambda x: lk.exp(x), lambda x: lk.exp(x).astype("float16").astype("float32"), "float32"),
        (lambda x: x * 0.1, lambda x: (x.astype("float32") * 0.1).astype("float64"), "float64"),
        (lambda x: x * 3, lambda x: x.astype("int16").astype("int32") * 3, "int32"),
        (lambda x: lk.where(x == 12345, 0, x), lambda x: x + 0, "int32"),
        (lambda x: lk.minimum(x, 200), lambda x: x + 0, "uint8"),
    ],
)
def test_a_fault_that_ordinary_data_hides_is_caught(right, wrong, dtype):
    out = each(right, dtype=dtype)
    assert lk.build(out).measure().status == "ok"
    assert impostor(out, each(wrong, dtype=dtype)).measure().status == "wrong"


@pytest.mark.parametrize(
    ("reduction", "function", "dtype", "old", "new"),
    [
        (lk.max, lambda x: x, "int32", "k < 1048576", "k < 1024"),
        (lk.max, lambda x: x, "uint8", "k < 1048576", "k < 1048575"),
        (lk.max, lambda x: x, "float32", "-INFINITY", "0"),
        (lk.min, lambda x: x, "float32", "INFINITY", "999999"),
        (lk.min, lambda x: x, "float32", "k = 0", "k = 1"),
        (lk.sum, lambda x: x, "float32", "k < 1048576", "k < 1048575"),
        (lk.sum, lambda x: x, "float32", r"k\+\+", "k += 1 + (k == 500000)"),
        (lk.sum, lambda x: x * x, "float32", r"k\+\+", "k += 1 + (k == 500000)"),
        (lk.sum, lk.exp, "float32", "k < 1048576", "k < 1048575"),
        (lk.sum, lk.exp, "float32", r"exp\(", "1.01f * exp("),
    ],
)
def test_one_term_in_a_million_counts(reduction, function, dtype, old, new):
    s = lk.schedule(over(reduction, function, 1 << 20, dtype))
    assert lk.build(s).measure(repeats=1).status == "ok"
    assert edited(s, old, new).measure().status == "wrong"


@pytest.mark.parametrize(
    ("out", "inputs"),
    [
        (over(lk.sum, lambda x: x, 4096), {"x": np.full(4096, 0.1, "float32")}),
        (over(lk.sum, lambda x: x * x, 1 << 22), None),
        (over(lk.sum, lambda x: lk.where(x > -2, np.float32(0.1), x), 1 << 20), None),
        (over(lk.sum, lambda x: x, 1 << 20), {"x": np.sort(data(1 << 20))}),
        (over(lk.sum, lambda x: x, 5000, "float16"), None),
        (matmul(4, 4, 50000), {"A": np.full((4, 50000), 0.1, "f4"), "B": np.full((50000, 4), 0.7, "f4")}),
    ],
    ids=["tenths", "squares", "equal terms", "sorted", "float16", "equal products"],
)
def test_a_right_sum_passes_in_any_order(out, inputs):
    serial = lk.build(lk.schedule(out))
    backwards = edited(lk.schedule(out), r"k = 0; k < (\d+); k\+\+", r"k = \1 - 1; k >= 0; k--")
    assert [k.measure(inputs, repeats=1).status for k in (serial, backwards, lk.build(out))] == ["ok"] * 3


def test_run_time_sizes_are_also_tried_odd_and_unequal():
    n, m = lk.size("n"), lk.size("m")
    x = lk.tensor("x", (n, m))
    s = lk.schedule(lk.compute("y", (n, m), lambda i, j: x[i, j] + x[i, 0])).bind(i="group.x")
    assert "n = 512, m = 512" in lk.build(s).measure().compared
    confused = edited(s, r"\* m", "* n")
    assert not confused.measure().ok and confused.measure({"n": 64, "m": 64}).status == "ok"
    assert edited(vectorized(doubled(n), 4), r"\} else \{", "} else if (0) {").measure().status == "wrong"


def test_sizes_that_the_kernel_refuses_are_not_held_against_it():
    n, m = lk.size("n"), lk.size("m")
    a, b = lk.tensor("a", n), lk.tensor("b", m)
    for size in (n, m):
        assert lk.build(lk.compute("y", size, lambda i: a[i] + b[i])).measure().status == "ok"


def test_sizes_that_must_be_related_are_chosen_so_or_asked_for():
    n = lk.size("n")
    x, edges = lk.tensor("x", n), lk.tensor("edges", lk.size("m"))
    assert lk.build(lk.compute("y", n, lambda i: x[i] * (edges[i + 1] - edges[i]))).measure().ok
    assert lk.build(lk.compute("y", n, lambda i: x[i] * edges[3 * i])).measure().ok
    kernel = lk.build(lk.compute("y", n, lambda i: lk.where(i > 0, x[i] * edges[i + 1], 0)))
    assert "pass inputs={'" in kernel.measure().error
    assert kernel.measure({"n": 100, "m": 101}).status == "ok"


def test_faults_that_need_particular_inputs_are_caught():
    scores = ops.matmul(lk.tensor("q", (9, 64)), lk.tensor("k", (64, 33)))
    assert edited(ops.softmax(scores), "-INFINITY", "0.0f").measure().status == "wrong"
    softplus = lk.schedule(over(lk.sum, lambda x: lk.log(1 + lk.exp(x)), 100_003))
    assert edited(softplus, "k < 100003", "k < 100000").measure().status == "wrong"
    x, k = lk.tensor("x", (8, 64)), lk.axis("k", 64)
    normed = lk.compute("y", x.shape, lambda i, j: x[i, j] / lk.sqrt(lk.sum(x[i, k] * x[i, k], k) + 1e-20))
    assert edited(lk.schedule(normed), r"[\d.]+e-2[01]f", "0").measure().status == "wrong"


def test_additions_that_are_written_out_may_be_reordered():
    x = lk.tensor("x", 1008)
    forwards, backwards = (
        lk.compute("y", 1000, lambda i, order=order: sum(x[i + n] * (n - 4.1) for n in order))
        for order in (range(9), range(8, -1, -1))
    )
    assert impostor(forwards, backwards).measure().status == "ok"


@pytest.mark.parametrize(
    "out",
    [
        layers(6, 256),
        layers(4, 256, "float16", lk.tanh),
        layers(12, 64, after=lambda value: lk.where(value > 0, value, 0) / 3),
        recurrence(30, lambda a, b, i: a[i] - b[(i + 1) % 256] / 2),
        recurrence(40, wave),
    ],
    ids=["six products", "float16 tanh", "twelve ReLUs", "differences", "wave"],
)
def test_tolerance_does_not_compound(out):
    s = lk.schedule(out)
    assert lk.build(s).measure(repeats=1).status == "ok"
    store = rf"(?s)(\b{out.name}\[[^\]]*\] =)([^;]*);(?!.*\b{out.name}\[)"
    for spoiled in (r"\1 0;", r"\1 (\2) ^ 0x8000;" if out.dtype == "float16" else r"\1 -(\2);"):
        assert edited(s, store, spoiled).measure().status == "wrong"


@pytest.mark.parametrize(
    "function",
    [np.arccos, np.arcsin, np.arctan, np.sinh, np.cosh, np.tan, np.sin, np.cos, np.tanh, np.exp2, np.log10],
    ids=lambda function: function.__name__,
)
def test_library_functions_are_judged_by_the_devices_own_specification(function, device):
    x = lk.tensor("x", 50000)
    y = lk.compute("y", x.shape, lambda i: function(x[i]))
    z = lk.compute("z", x.shape, lambda i: np.arctan2(y[i], x[49999 - i]) + abs(x[i]) ** y[i])
    assert lk.build([y, z], device).measure(repeats=1).status == "ok"


def test_an_image_may_flush_subnormals_and_a_buffer_may_not():
    x = lk.tensor("x", (8, 8))
    y, tiny = ops.permute(x, (1, 0), name="y"), {"x": np.full((8, 8), 1e-40, "float32")}
    flush = r"\1(fabs(\2) < FLT_MIN ? 0 : \2)"
    assert (
        edited(lk.schedule(y).texture("x"), r"()(read_imagef\(x, \(int2\)\([^()]*\)\))", flush)
        .measure(tiny)
        .ok
    )
    assert not edited(lk.schedule(y), r"(= )(x\[.*\])", r"\1(\2 < 0x800000 ? 0 : \2)").measure(tiny).ok


@pytest.mark.parametrize(
    ("out", "options", "reason"),
    [
        (each(lambda x: lk.sqrt(-1 - abs(x))), {}, "NaN"),
        (doubled(8), {"inputs": {"x": np.full(8, np.nan, "float32")}}, "NaN"),
        (doubled(8), {"atol": 100}, "as large as its values"),
        (each(lambda x: lk.sin((abs(x) + 1.1) * 1.3e9)), {}, "as large as its values"),
    ],
)
def test_a_check_that_could_not_tell_says_so(out, options, reason):
    result = lk.build(out).measure(**options)
    assert (result.status, result.ok) == ("inconclusive", True) and reason in result.error and result.seconds


def test_the_verdict_says_what_was_compared_and_is_green_only_if_it_could_tell(home):
    panel = lk.lab(doubled(1000))
    assert "all 1,000 elements of y" in panel.wait().compared and "whole numbers" in shown(panel, "verdict")
    doubtful = lk.lab(doubled(1000), atol=100)
    doubtful.wait()
    assert [bool(shown(p, "verdict").having("good")) for p in (panel, doubtful)] == [True, False]


def test_a_tolerance_of_ones_own_keeps_the_other_inputs():
    out = each(lambda x: lk.minimum(lk.exp(x), 6))
    rough = impostor(out, each(lambda x: lk.minimum(lk.exp(x) * 1.0001, 6)))
    assert [rough.measure(**given).status for given in ({}, {"rtol": 1e-3}, {"atol": 1e-3})] == [
        "wrong",
        "ok",
        "ok",
    ]
    assert impostor(out, each(lk.exp)).measure(rtol=1e-3, atol=1e-5).status == "wrong"


def test_an_edit_that_writes_an_input_is_reported_and_the_input_restored():
    s = lk.schedule(doubled(64))
    result = edited(s, r"(y\[\w+\] = [^;]*;)", r"{ \1 ((__global float *)x)[63] = 0; }").measure()
    assert result.status == "wrong" and "changed x" in result.error
    assert edited(s, "2.0f", "(1.0f + 1.0f)").measure().status == "ok"


def test_indices_stay_in_range_in_every_set_of_inputs(device):
    p, c, k = lk.tensor("p", 41, "int32"), lk.tensor("c", 160, "int32"), lk.axis("k", 4)
    v, x = lk.tensor("v", 160), lk.tensor("x", 40)
    product = lk.compute(
        "y", 40, lambda i: lk.sum(lk.where(p[i] + k < p[i + 1], v[p[i] + k] * x[c[p[i] + k]], 0), k)
    )
    rows = {"p": np.arange(41, dtype="int32") * 4}
    for out, inputs in ((product, None), (product, rows), (ops.gather(x, c), None)):
        assert lk.build(lk.schedule(out), device).measure(inputs).status == "ok"


def bodies(n):
    at, mass, j = lk.tensor("at", (n, 3)), lk.tensor("mass", n), lk.axis("j", n)
    apart = lk.compute("apart", (n, n, 3), lambda i, j, d: at[j, d] - at[i, d])
    square = lk.compute("square", (n, n), lambda i, j: sum(apart[i, j, d] ** 2 for d in range(3)) + 0.01)
    return lk.compute("pull", (n, 3), lambda i, d: lk.sum(mass[j] * apart[i, j, d] / square[i, j] ** 1.5, j))


def test_the_reference_and_numpys_time_need_little_memory():
    small = bodies(40)
    at, mass = data((40, 3)), data(40, seed=1)
    apart = at[None] - at[:, None]
    pull = (mass[:, None] * apart / ((apart**2).sum(2, keepdims=True) + 0.01) ** 1.5).sum(1)
    np.testing.assert_allclose(lk.build(small)(at, mass), pull, rtol=1e-3, atol=1e-3)
    case = case_of(
        lk.schedule(bodies(16000)).inline("apart").inline("square")
    )  # `apart` alone would take 3 GB
    tracemalloc.start()
    try:
        sets, timed = case.check.sets, case.baseline()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 300 << 20 and not timed and not sets[0].expected["pull"].doubt


def test_a_sample_says_so_and_still_finds_every_unwritten_element(monkeypatch):
    monkeypatch.setattr(
        ReferencePlan,
        "seconds",
        lambda self, counts, plain=False: (
            sum(np.prod(counts.get(o, self.shapes[o])) for o in self.algorithm.outputs) / 1000
        ),
    )
    s = lk.schedule(each(lambda x: x + 3, 100000))
    result = lk.build(s).measure()
    assert result.status == "ok" and re.search(r"\d of the 100,000 elements", result.compared)
    skipping = edited(s, r"(y\[(\w+)\] = )", r"if (\2 != 54321) \1").measure()
    assert (skipping.status, skipping.error[:24]) == ("wrong", "y[54321] was not written")


def all_pairs(n):
    x, i, j = lk.tensor("x", n), lk.axis("i", n), lk.axis("j", n)
    return lk.compute("y", (), lambda: lk.sum(abs(x[i] - x[j]), i, j))


def test_the_reference_can_be_stopped_and_started_again():
    case, asked = case_of(all_pairs(2000)), threading.Event()
    case.prepare(lambda: asked.is_set() or asked.set())
    assert case._check is None
    x = case.values["x"].astype("f8")
    np.testing.assert_allclose(
        case.check.sets[0].expected["y"].values, np.abs(x - x[:, None]).sum(), rtol=1e-6
    )


def test_what_numpy_could_not_finish_is_not_started():
    (timed,) = case_of(all_pairs(1 << 20)).check.sets
    assert "smaller problem" in timed.expected["y"].doubt


def test_default_sizes_follow_the_work_and_the_bytes(tmp_path):
    n = lk.size("n")
    assert case_of(all_pairs(n)).values["n"] ** 2 <= 1 << 27
    folder = lk.build(ops.softmax(lk.tensor("x", (n, 256)))).export(tmp_path / "out")
    assert (folder / "data.npz").stat().st_size < 64 << 20


def test_long_graphs_are_checked():
    roots = recurrence(30, lambda a, b, i: (a[i] + b[i]) / 2)
    assert lk.build(lk.compute("y", 256, lambda i: lk.sqrt(roots[i]))).measure(repeats=1).status == "ok"
    case = case_of(lk.schedule(recurrence(400, lambda a, b, i: a[i] * 0.99 + 0.01)))
    expected = 1 + (case.values["x"] - 1.0) * 0.99**400
    np.testing.assert_allclose(case.check.sets[0].expected["s399"].values, expected, rtol=1e-4)
