import numpy as np
import pytest
from examples import data

import labkit as lk
from labkit import ops

AT = (data(3000, "int32") * 2).astype("int32")
UFUNCS = {"add": np.add, "min": np.minimum, "max": np.maximum}


def spread(s, loop="k"):
    s = s.split(loop, 512, into=("group", "own")).split("own", 64, into=("turn", "item"))
    return s.bind(group="group.x", item="local.x")


def scatter(op, base, at, values):
    tensors = (
        lk.tensor(name, x.shape, x.dtype) for name, x in (("base", base), ("at", at), ("values", values))
    )
    UFUNCS[op].at(expected := base.copy(), at, values)
    return getattr(ops, f"scatter_{op}")(*tensors, name="y"), expected


@pytest.mark.parametrize("copy", [None, "local", "private"])
@pytest.mark.parametrize(
    ("op", "dtype"), [("add", "float32"), ("max", "float64"), ("min", "int32"), ("add", "int64")]
)
def test_atomics_and_copies_give_numpys_result(op, dtype, copy, device):
    base, values = (data(n, "int8", n).astype(dtype) for n in (19, 3000))
    y, expected = scatter(op, base, AT, values)
    s = spread(lk.schedule(y))
    kernel = lk.build(s.cache_write("y", copy, at="group") if copy else s, device)
    np.testing.assert_array_equal(kernel(base, AT, values), expected, strict=True)


@pytest.mark.parametrize(
    ("op", "dtype", "shapes"),
    [
        ("add", "int8", [(19,), (30, 100), (30, 100)]),
        ("add", "bool", [(400,), (3000,), (3000,)]),
        ("max", "float16", [(19, 2, 3), (3000,), (3000, 1, 3)]),
        ("min", "uint64", [(19, 40), (3000,), (40,)]),
    ],
)
def test_any_real_type_and_numpys_broadcasting(op, dtype, shapes, device):
    base, at, values = data(shapes[0], dtype, 1), AT.reshape(shapes[1]), data(shapes[2], dtype, 2)
    y, expected = scatter(op, base, at, values)
    np.testing.assert_array_equal(lk.build(y, device)(base, at, values), expected, strict=True)


@pytest.mark.parametrize("op", ["max", "add"])
@pytest.mark.parametrize("copy", [False, True])
def test_atomics_keep_nan(op, copy, device):
    base, values = data(19), data(3000)
    values[5] = np.nan
    with np.errstate(invalid="ignore"):
        y, expected = scatter(op, base, AT, values)
    kernel = lk.build(y, device, knobs={"share": 1024, "copy": copy})
    close = {"atol": 1e-3} if op == "add" else {"rtol": 0}  # a maximum rounds nothing
    np.testing.assert_allclose(kernel(base, AT, values), expected, **close)


def test_the_check_says_when_its_own_data_may_be_out_of_range():
    a, b = lk.tensor("a", 500, "int32"), lk.tensor("b", 500, "int32")
    kernel = lk.build(lk.ops.bincount(a * 10 + b, 100))
    assert "pass inputs= with a, b" in kernel.measure(repeats=1).error
    digits = np.arange(500, dtype="int32") % 10
    assert kernel.measure({"a": digits, "b": digits[::-1]}, repeats=1).status == "ok"


def test_there_are_atomics_only_where_work_items_can_meet():
    y, _ = scatter("add", data((19, 64)), AT, data((3000, 64)))
    assert "atom" not in lk.source(lk.schedule(y).bind(j="local.x"), "nvidia")
    assert "atom.global.add.f32" in lk.source(lk.schedule(y).bind(k="group.x"), "nvidia")
    assert "atomic_cmpxchg" in lk.source(lk.schedule(y).bind(k="group.x"), "intel")


def test_a_target_without_wide_atomics_still_scatters():
    y, _ = scatter("add", data(19, "int64"), AT, data(3000, "int64"))
    assert "atom" not in lk.source(y, "mali") + lk.source(lk.schedule(y), "mali")
    with pytest.raises(lk.ScheduleError, match="no atomics on 64 bits"):
        lk.source(spread(lk.schedule(y)), "mali")


@pytest.mark.parametrize(("dtype", "length"), [("uint8", 256), ("int64", 10), ("uint16", 70_000)])
def test_bincount_is_numpys(dtype, length, device):
    x = data((200, 50), "uint8").astype(dtype)
    found = lk.build(ops.bincount(lk.tensor("x", x.shape, dtype), length), device)(x)
    np.testing.assert_array_equal(found, np.bincount(x.ravel(), minlength=length), strict=True)


def test_bincount_takes_run_time_sizes(device):
    kernel = lk.build(ops.bincount(lk.tensor("x", lk.size("n"), "int32"), lk.size("bins")), device)
    assert kernel(np.zeros(0, "int32"), bins=2).tolist() == [0, 0]
    assert kernel(np.array([2, 0, 2], "int32"), bins=4).tolist() == [1, 0, 2, 0]
    with pytest.raises(lk.LabkitError, match="every index is out of range"):
        kernel(np.zeros(1, "int32"), bins=0)


@pytest.mark.parametrize("bad", [19, -20, 2**32 + 1])
def test_an_index_out_of_range_raises_and_writes_nothing_outside(bad, device):
    at, memory = AT.astype("int64"), np.zeros(57, "f4")
    at[1234] = bad
    y = ops.scatter_add(lk.tensor("base", 19), lk.tensor("at", 3000, "int64"), 1, name="y")
    with pytest.raises(lk.LabkitError, match=f"({bad}|32 bits or more) is out of range for an axis of 19"):
        lk.build(spread(lk.schedule(y)), device)(data(19), at, y=memory[19:38])
    assert not memory[:19].any() and not memory[38:].any()


def test_a_negative_value_has_no_bin(device):
    with pytest.raises(lk.LabkitError, match="index -1 is out of range.* not count from the end"):
        lk.build(ops.bincount(lk.tensor("x", 3, "int8"), 5), device)(np.array([0, -1, 4], "int8"))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ops.bincount(lk.tensor("x", 3), 5), "integer indices"),
        (lambda: ops.scatter_add(lk.tensor("b", 5), lk.tensor("i", 3, "i4"), lk.tensor("v", 4)), "broadcast"),
        (lambda: ops.scatter_add(lk.tensor("b", 5), lk.tensor("i", 1, "i4"), lk.tensor("v", 4)), "broadcast"),
        (lambda: ops.scatter_add(lk.tensor("b", 5, "i4"), lk.tensor("i", 3, "i4"), 0.5), "cannot put"),
        (lambda: ops.scatter_add(lk.tensor("b", ()), lk.tensor("i", 3, "i4"), 1), "an axis to index"),
    ],
)
def test_a_bad_scatter_is_refused(make, words):
    with pytest.raises(lk.LabkitError, match=words):
        make()


def test_the_check_allows_any_order_and_catches_a_lost_value():
    y = ops.scatter_add(lk.tensor("base", 7), lk.tensor("at", 50_000, "i4"), lk.tensor("v", 50_000), name="y")
    kernel = lk.build(spread(lk.schedule(y)))
    assert kernel.measure(repeats=1).status == "ok"
    assert kernel.source.count("v[k]") == 1
    assert (
        kernel.edit(kernel.source.replace("v[k]", "v[k] * (k < 49999)")).measure(repeats=1).status == "wrong"
    )


def test_a_histogram_of_floats_is_checked():
    bins = ((lk.tensor("x", 100_000) * 0.7 + 1) * 10.1).astype("int32").clip(0, 19)
    assert lk.build(ops.bincount(bins, 20)).measure(repeats=1).status == "ok"
