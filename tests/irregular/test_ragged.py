"""Axes whose extent depends on an index, or on data."""

import numpy as np
import pytest
from examples import data

import labkit as lk
from labkit.checking.inputs import inputs_for
from labkit.runtime.devices import NAMED

LENGTHS = np.r_[0, 3, 1500, 0, 1, np.arange(40) % 7, 300]
ROWS, COUNT = len(LENGTHS), int(LENGTHS.sum())
POINTERS = np.r_[0, LENGTHS.cumsum()].astype("int32")
COLUMNS, VALUES, X = (
    data(COUNT, "int32") % 11,
    data(COUNT, "int8", 1).astype("f4"),
    data(11, "int8", 2).astype("f4"),
)
RUNS = [slice(*POINTERS[n : n + 2]) for n in range(ROWS)]
PRODUCT = np.array([VALUES[run] @ X[COLUMNS[run]] for run in RUNS])


def sparse_product(rows=ROWS, count=COUNT, dtype="int32"):
    pointers, columns = lk.tensor("pointers", rows + 1, dtype), lk.tensor("columns", count, "int32")
    values, x = lk.tensor("values", count), lk.tensor("x", 11)

    def row(i):
        k = lk.axis("k", pointers[i + 1] - pointers[i])
        return lk.sum(values[pointers[i] + k] * x[columns[pointers[i] + k]], k)

    return lk.compute("y", rows, row)


def in_teams(s, items=4):
    s = s.split("k", items, into=("turn", "item")).reduce_across("item", shuffle=True)
    return s.split("i", 8, into=("group", "row")).bind(group="group.x", row="local.y")


STEPS = {
    "the library's": lambda s: s.plan.algorithm.outputs[0],
    "plain": lambda s: s,
    "rows as lanes": lambda s: s.split("i", 4).vectorize("ii"),
    "terms as lanes": lambda s: s.split("k", 4).vectorize("ki"),
    "parts": lambda s: s.split("k", 8).partial("ki"),
    "teams": in_teams,
    "long rows by teams": lambda s: in_teams(s).share_long("turn", 5),
    "long rows by items": lambda s: s.split("i", 16).bind(io="group.x", ii="local.x").share_long("k", 100),
}


@pytest.mark.parametrize("steps", STEPS)
def test_every_step_gives_the_sparse_product(steps, device):
    kernel = lk.build(STEPS[steps](lk.schedule(sparse_product())), device)
    np.testing.assert_array_equal(kernel(POINTERS, COLUMNS, VALUES, X), PRODUCT)


def test_sizes_may_wait_for_the_call(device):
    kernel = lk.build(sparse_product(lk.size("rows"), lk.size("count"), "int64"), device)
    np.testing.assert_array_equal(kernel(POINTERS.astype("i8"), COLUMNS, VALUES, X), PRODUCT)
    assert kernel(np.zeros(3, "i8"), COLUMNS[:0], VALUES[:0], X).tolist() == [0, 0]


@pytest.mark.parametrize("target", ["nvidia", "intel", "mali"])
def test_the_default_on_a_gpu_shares_long_rows(target):
    assert "share_long" in lk.source(sparse_product(100_000, 3_000_000), target)


@pytest.mark.parametrize(("place", "bad"), [(-1, COUNT + 1), (0, -1), (5, 2**40), (5, -(2**40))])
def test_row_pointers_that_leave_their_array_raise(place, bad, device):
    pointers = POINTERS.astype("int64")
    pointers[place] = bad
    with pytest.raises(lk.LabkitError, match=f"out of range for an axis of {COUNT}"):
        lk.build(sparse_product(dtype="int64"), device)(pointers, COLUMNS, VALUES, X)


def test_the_extreme_of_an_empty_row_raises_unless_it_is_guarded(device):
    lengths, x = lk.tensor("lengths", 3, "uint8"), lk.tensor("x", (3, 9))

    def largest(i):
        return lk.argmax(x[i, k := lk.axis("k", lengths[i])], k)

    counts, rows = np.array([9, 0, 4], "uint8"), data((3, 9))
    with pytest.raises(lk.LabkitError, match="axis of 0 elements"):
        lk.build(lk.compute("y", 3, largest), device)(counts, rows)
    guarded = lk.build(lk.compute("y", 3, lambda i: lk.where(lengths[i] > 0, largest(i), -1)), device)
    assert guarded(counts, rows).tolist() == [rows[0].argmax(), -1, rows[2, :4].argmax()]
    with pytest.raises(lk.LabkitError, match="under lk.where"):
        lk.schedule(lk.compute("y", 3, lambda i: lk.where(lengths[i] > 0, largest(i), -1))).split("k", 2)
    with pytest.raises(lk.LabkitError, match="is float32. Convert it"):
        lk.axis("k", x[0, 0])


def test_an_extent_that_no_array_limits(device):
    counts = lk.tensor("counts", 3, "int64")
    kernel = lk.build(lk.compute("y", 3, lambda i: lk.sum((k := lk.axis("k", counts[i])) * k, k)), device)
    assert kernel(np.array([4, -2, 100])).tolist() == [14, 0, sum(n * n for n in range(100))]
    with pytest.raises(lk.LabkitError, match=r"10\*\*9 passes"):
        kernel(np.array([4, 2**35, 1]))


def test_an_axis_may_depend_on_another(device):
    a, i = lk.tensor("a", (20, 20), "int32"), lk.axis("i", 20)
    j = lk.axis("j", lk.minimum(i, 5))
    x = data((20, 20), "int32")
    assert (
        lk.build(lk.compute("y", (), lambda: lk.sum(a[i, j], i, j)), device)(x) == np.tril(x, -1)[:, :5].sum()
    )


@pytest.mark.parametrize("tiled", [False, True])
def test_a_causal_product_skips_half_its_work(tiled, device):
    def product(n, causal):
        a, b = lk.tensor("a", (n, n)), lk.tensor("b", (n, n))
        y = lk.compute(
            "y", (n, n), lambda i, j: lk.sum(a[i, k := lk.axis("k", i + 1 if causal else n)] * b[k, j], k)
        )
        return y if tiled else lk.schedule(y)

    def reads(causal):
        return sum(
            a.count for a in lk.explain(product(2048, causal), "nvidia").accesses if a.name.startswith("b")
        )

    assert reads(True) < 0.56 * reads(False)
    a = data((150, 150), "int8").astype("f4")
    b = a.copy()
    b[-1] = np.nan  # which a product with zero would spread to every row
    np.testing.assert_array_equal(lk.build(product(150, True), device)(a, b)[:-1], (np.tril(a) @ a)[:-1])


def test_the_check_reaches_the_branch_for_long_rows():
    kernel = lk.build(
        lk.schedule(sparse_product()).split("i", 8).bind(io="group.x", ii="local.x").share_long("k", 900)
    )
    assert kernel.source.count("stride = 4") == 1
    verdict = kernel.edit(kernel.source.replace("stride = 4", "stride = 2")).measure(repeats=1)
    assert verdict.status == "wrong" and "with one long row" in verdict.error


def test_the_check_makes_row_pointers_and_catches_a_short_row():
    kernel = lk.build(lk.schedule(sparse_product()))
    assert kernel.measure(repeats=1).status == "ok"
    assert kernel.source.count("k < count") == 1
    short = kernel.edit(kernel.source.replace("k < count", "k < min(count, 1499)"))
    assert short.measure({"pointers": POINTERS}, repeats=1).status == "wrong"


@pytest.mark.parametrize(
    "sizes", [(1 << 16, 1 << 18), (lk.size("n"), lk.size("count"))], ids=["fixed", "at the call"]
)
def test_the_checks_own_row_pointers_rise_through_the_columns(sizes):
    product = sparse_product(*sizes)
    values = inputs_for(lk.schedule(product).plan.algorithm, {}, NAMED["nvidia"])
    pointers = values["pointers"]
    assert (pointers[0], pointers[-1]) == (0, len(values["columns"])) and (np.diff(pointers) >= 0).all()
    assert lk.build(product).measure(repeats=1).status == "ok"


@pytest.mark.parametrize("kind", ["lengths", "a scalar", "starts and lengths", "rows of rows"])
def test_the_checks_own_inputs_keep_each_run_in_its_array(kind):
    p, q, x = lk.tensor("p", 21, "int32"), lk.tensor("q", 200, "int32"), lk.tensor("x", 200)

    def rows_of_rows(i):
        j = q[p[i] + (k := lk.axis("k", p[i + 1] - p[i]))]
        return lk.sum(x[p[j] + (r := lk.axis("r", p[j + 1] - p[j]))], k, r)

    element = {
        "lengths": lambda i: lk.sum(x[(p.cumsum() - p)[i] + (k := lk.axis("k", p[i]))], k),
        "a scalar": lambda i: lk.max(x[k := lk.axis("k", lk.scalar("n", "int32"))] * i, k),
        "starts and lengths": lambda i: lk.argmin(x[q[i] + (k := lk.axis("k", p[i]))], k),
        "rows of rows": rows_of_rows,
    }[kind]
    assert lk.build(lk.compute("y", 20, element)).measure(repeats=1).status == "ok"


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda s: s.vectorize("i").share_long("i", 4), "extent comes from data"),
        (lambda s: s.share_long("k", 4).bind(i="group.x"), "rows are all bound"),
        (lambda s: s.share_long("k", 4).split("k", 2), "already shared"),
    ],
)
def test_a_step_that_cannot_share_long_rows_is_refused(make, words):
    with pytest.raises(lk.ScheduleError, match=words):
        lk.source(make(lk.schedule(sparse_product())), "nvidia")
