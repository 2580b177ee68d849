"""Advice on contention, divergence and imbalance."""

import re

import numpy as np
import pytest

import labkit as lk

N, ROWS = 1 << 20, 1 << 16
RNG = np.random.default_rng(0)


def causes(x, target="nvidia", **more):
    return {found.cause: found for found in lk.explain(x, target, **more).findings}


def tally(bins):
    return lk.schedule(lk.ops.scatter_add(lk.tensor("base", bins), lk.tensor("at", N, "int32"), 1, name="y"))


@pytest.mark.parametrize("target", ["nvidia", None])
def test_few_bins_contend_and_the_advised_copy_cures_that(target):
    s = tally(64)
    found = causes(s, target)["contention"]
    assert f"{N:,} atomic updates of y" in found.evidence and "cache_write" in found.steps
    cured = eval("s" + found.steps, {"s": s})
    left = causes(cured, target).get("contention")
    assert not left or (left.slowdown < found.slowdown / 10 and "fewer copies" in left.advice)
    at = RNG.integers(0, 64, N, "int32")
    np.testing.assert_array_equal(lk.build(cured)(np.zeros(64, "f4"), at), np.bincount(at))


def test_inputs_that_a_call_would_refuse_are_not_explained():
    with pytest.raises(lk.LabkitError, match="at is declared with shape"):
        lk.explain(tally(64), "nvidia", inputs={"at": np.zeros(5, "int32")})


def test_many_bins_contend_only_if_the_data_makes_them():
    assert "contention" not in causes(tally(N))
    assert "contention" not in causes(tally(N), inputs={"at": RNG.permutation(N).astype("int32")})
    found = causes(tally(N), inputs={"at": np.where(RNG.random(N) < 0.5, 7, np.arange(N)).astype("int32")})
    assert re.search(r"about (4[6-9]|5[0-4])% go to one element", found["contention"].evidence)


def test_a_branch_diverges_unless_those_who_take_it_are_neighbours():
    x = lk.tensor("x", N)

    def branching(test):
        def element(i):
            a = b = x[i]
            for _ in range(100):
                a, b = a * 1.5 + 1, b * 0.5 - 1
            return lk.where(test(i), a, b)

        return lk.schedule(lk.compute("y", N, element))

    assert "only 50% of them" in causes(branching(lambda i: i % 2 == 0))["divergence"].evidence
    assert "divergence" not in causes(branching(lambda i: i % 256 < 128))


def row_sums(lengths):
    pointers, values = lk.tensor("pointers", ROWS + 1, "int32"), lk.tensor("values", int(lengths.sum()))

    def row(i):
        return lk.sum(values[pointers[i] + (k := lk.axis("k", pointers[i + 1] - pointers[i]))], k)

    s = lk.schedule(lk.compute("y", ROWS, row)).split("i", 256).bind(io="group.x", ii="local.x")
    return s, {"pointers": np.r_[0, lengths.cumsum()].astype("int32")}


def test_rows_of_one_length_do_not_diverge_and_uneven_ones_do():
    s, inputs = row_sums(np.full(ROWS, 16))
    found = causes(s, inputs=inputs)
    assert (
        found.keys().isdisjoint(["divergence", "imbalance"])
        and "64 bytes apart" in found["coalescing"].evidence
    )
    s, inputs = row_sums(lengths := np.where(np.arange(ROWS) % 32, 1, 65))
    evidence = causes(s, inputs=inputs)["divergence"].evidence
    assert f"{lengths.mean():.3g} passes on average" in evidence and "which makes 65" in evidence
    assert "Data decides" in causes(s)["divergence"].evidence


def test_one_long_row_is_an_imbalance_that_share_long_cures():
    s, inputs = row_sums(np.where(np.arange(ROWS) == 999, 50_000, 8))
    found = causes(s, inputs=inputs)["imbalance"]
    assert "50,000 passes" in found.evidence and found.steps.startswith(".share_long('k'")


@pytest.mark.parametrize("long_row", [0, 70_001, (1 << 18) - 1])
def test_one_long_row_is_found_among_too_many_work_items_to_look_at(long_row):
    lengths = np.full(1 << 18, 4)
    lengths[long_row] = 320_000
    p, x = lk.tensor("p", len(lengths) + 1, "int32"), lk.tensor("x", int(lengths.sum()))
    y = lk.compute("y", len(lengths), lambda i: lk.sum(x[p[i] + (k := lk.axis("k", p[i + 1] - p[i]))], k))
    s = lk.schedule(y).split("k", 32).reduce_across("ki").split("i", 4).bind(io="group.x", ii="local.y")
    found = causes(s, inputs={"p": np.r_[0, lengths.cumsum()].astype("int32")})
    assert "10,000 passes" in found["imbalance"].evidence
