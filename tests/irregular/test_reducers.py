"""Reductions over tuples: argmax and argmin, users' combiners, and shuffles."""

import numpy as np
import pytest
from examples import data
from random_irregular import horner, then

import labkit as lk
from labkit import ops

ROWS, LENGTH = 5, 300
STEPS = {
    "plain": lambda s, k: s,
    "items": lambda s, k: s.split(k, 24, into=("turn", "item")).reduce_across("y.item"),
    "items outside": lambda s, k: s.split(k, 10, into=("item", "turn")).reduce_across("y.item"),
    "lanes": lambda s, k: s.split(k, 4, into=("turn", "lane")).vectorize("y.lane"),
    "lanes outside": lambda s, k: s.split(k, 75, into=("lane", "turn")).vectorize("y.lane"),
    "parts": lambda s, k: s.split(k, 64, into=("part", "rest")).partial("y.part"),
    "shuffles and lanes": lambda s, k: (
        s.split(k, 4, into=("piece", "lane"))
        .split("y.piece", 32, into=("turn", "item"))
        .reduce_across("y.item", shuffle=True)
        .vectorize("y.lane")
    ),
}


def merged(a, b):
    """Chan's rule for the count, mean and squared deviations of two sets."""
    count, gap = a[0] + b[0], b[1] - a[1]
    return count, a[1] + gap * b[0] / count, a[2] + b[2] + gap * gap * a[0] * b[0] / count


def moments(x):
    k = lk.axis("k", x.shape[1])
    return lk.compute(
        "y", x.shape[0], lambda i: lk.reduce(merged, (1.0, x[i, k], 0.0), k, init=(0, 0, 0), commutative=True)
    )


@pytest.mark.parametrize("steps", STEPS)
def test_every_step_keeps_numpys_ties_and_the_order_of_terms(steps, device):
    x, u = data((ROWS, LENGTH), "int8").astype("f4"), data((ROWS, LENGTH), "uint32")
    X, U, k = lk.tensor("x", x.shape), lk.tensor("u", u.shape, u.dtype), lk.axis("k", LENGTH)

    def both(i):
        return lk.argmax(X[i, k], k), lk.reduce(then, (np.uint32(31), U[i, k]), k, init=(1, 0))[1]

    s = STEPS[steps](lk.schedule(lk.compute("y", ROWS, both)), "y.k")
    place, hashed = lk.build(s, device)(x, u)
    np.testing.assert_array_equal(place, x.argmax(1), strict=True)
    np.testing.assert_array_equal(hashed, horner(np.full_like(u, 31), u)[:, -1], strict=True)


@pytest.mark.parametrize("steps", ["plain", "parts", "shuffles and lanes"])
def test_mean_and_variance_come_from_one_pass(steps, device):
    x = data((ROWS, LENGTH)) + 1000
    count, mean, squares = moments(lk.tensor("x", x.shape))
    s = STEPS[steps](lk.schedule([mean, squares / count]), "y.k")
    found = lk.build(s, device)(x)
    np.testing.assert_allclose(found, (x.mean(1, "f8"), x.var(1, "f8")), rtol=2e-3)
    reads = [a.count for a in lk.explain(s, "nvidia").accesses if a.name == "x"]
    assert reads == [x.size]


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
@pytest.mark.parametrize("op", ["argmax", "argmin"])
def test_the_first_nan_wins_and_so_does_the_first_infinity(op, dtype, device):
    x = data((6, 700), dtype)
    x[0, [650, 3, 40]], x[1, 699], x[2], x[3], x[4, [9, 8]] = (
        np.nan,
        np.nan,
        -np.inf,
        np.inf,
        (np.inf, -np.inf),
    )
    x[5], x[5, 7] = 0.0, -0.0
    found = lk.build(getattr(lk.tensor("x", x.shape, dtype), op)(1), device)(x)
    np.testing.assert_array_equal(found, getattr(x, op)(1), strict=True)


@pytest.mark.parametrize(("dtype", "axis"), [("bool", 0), ("uint8", None), ("uint64", -1), ("bfloat16", 1)])
def test_argmax_takes_any_real_type_and_axis(dtype, axis):
    x = data((9, 70), "uint8").astype(dtype)
    found = lk.build(np.argmax(lk.tensor("x", x.shape, dtype), axis, keepdims=True))(x)
    np.testing.assert_array_equal(found, x.astype("f8").argmax(axis, keepdims=True), strict=True)


def test_an_empty_argmax_raises():
    with pytest.raises(lk.LabkitError, match="argmax of no elements"):
        ops.argmax(lk.tensor("x", (3, 0)), 1)
    with pytest.raises(lk.LabkitError, match="argmin of no elements"):
        lk.build(ops.argmin(lk.tensor("x", lk.size("n"))))(np.zeros(0, "f4"))


X, K = lk.tensor("x", 40), lk.axis("k", 40)


@pytest.mark.parametrize(
    ("combine", "values", "init", "words"),
    [
        (lambda a, b: a + b, X[K], 10, "must give x"),
        (lambda a, b: a + b, (X[K], X[K]), (0, 0), "result of combine must be a tuple of 2"),
        (lambda a, b: (a, b), X[K], 0, "must be one value"),
        (lambda a, b: a + b, X[K], (0, 0), "init must be one value"),
        (lambda a, b: a + b, X[K], X[0], "plain numbers"),
        (lambda a: a, X[K], 0, "must take two values"),
        (lambda a, b: a + b * lk.scalar("decay"), X[K], 0, "decay.*make that one of the values"),
        (lambda a, b: a + b + X[0], X[K], 0, "from outside"),
        (max, X[K], 0, "lk.maximum for max"),
    ],
)
def test_a_bad_combiner_is_refused(combine, values, init, words):
    with pytest.raises(lk.LabkitError, match=words):
        lk.reduce(combine, values, K, init=init)


def test_a_step_that_would_reorder_terms_is_refused_unless_they_commute():
    def product(commutative):
        y = lk.compute(
            "y", (), lambda: lk.reduce(lambda a, b: a * b, X[K], K, init=1, commutative=commutative)
        )
        return lk.schedule(y).split("k", 8)

    with pytest.raises(lk.ScheduleError, match="must stay in that order.*commutative"):
        product(False).reorder("ki", "ko")
    with pytest.raises(lk.ScheduleError, match=r"use partial\('ko'\)"):
        product(False).partial("ki")
    x = data(40) + 2
    np.testing.assert_allclose(
        lk.build(product(True).reorder("ki", "ko").partial("ki"))(x), x.prod(), rtol=1e-5
    )


@pytest.mark.parametrize(
    ("target", "word"), [("nvidia", "shfl.sync"), ("intel", "sub_group_shuffle_xor"), ("mali", "barrier(")]
)
def test_shuffles_are_the_targets_own_or_local_memory(target, word):
    s = lk.schedule(X.sum()).split("k", 8).reduce_across("ki", shuffle=True)
    source = lk.source(s, target)
    assert word in source and ("__local" in source) == (target == "mali")


def test_shuffles_are_a_knob(vulkan):
    y, x = lk.tensor("x", (3, 999)).sum(1), data((3, 999), "int8").astype("f4")
    for shuffle in (False, True):
        kernel = lk.build(y, vulkan, knobs={"shuffle": shuffle})
        assert ("subgroupShuffleXor" in kernel.source) == shuffle
        np.testing.assert_array_equal(kernel(x), x.sum(1))


def test_the_check_passes_a_right_reducer_and_catches_a_false_promise():
    count, mean, _ = moments(lk.tensor("x", (4, 2000)))
    assert lk.build(mean * count).measure(repeats=1).status == "ok"
    U, k = lk.tensor("u", 2000, "uint32"), lk.axis("k", 2000)
    y = lk.compute("y", (), lambda: lk.reduce(then, (U[k] | 1, U[k]), k, init=(1, 0), commutative=True)[1])
    assert lk.build(y).measure(repeats=1).status == "wrong"


def test_the_check_catches_the_last_of_equals():
    kernel = lk.build(lk.schedule(lk.tensor("x", (8, 50)).argmax(1)))
    assert kernel.measure(repeats=1).status == "ok"
    assert "at < argmax_acc_0" in kernel.source
    assert (
        kernel.edit(kernel.source.replace("at < argmax_acc_0", "true")).measure(repeats=1).status == "wrong"
    )


@pytest.mark.parametrize("lanes", [1, 4])
def test_a_product_that_overflows_in_some_order_is_not_called_wrong(lanes):
    x, k = lk.tensor("x", (70, 60)), lk.axis("k", 60)
    y = lk.compute("y", 70, lambda i: lk.reduce(lambda a, b: a * b, x[i, k], k, init=1, commutative=True))
    kernel = lk.build(lk.schedule(y).split("k", lanes).vectorize("ki"))
    same = kernel.edit(kernel.source + "\n")  # an edit gets every set of inputs
    assert same.measure(repeats=1).status == "ok"
    assert (
        kernel.edit(kernel.source.replace(f"< {60 // lanes};", f"< {60 // lanes - 1};")).measure().status
        == "wrong"
    )
    running = lk.build(ops.scan(lambda a, b: a * b, lk.tensor("x", (6, 500)), init=1))
    assert running.edit(running.source + "\n").measure(repeats=1).status == "ok"
