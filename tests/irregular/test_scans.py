import numpy as np
import pytest
from examples import data
from random_irregular import horner, then

import labkit as lk
from labkit import ops

N = 1003
STEPS = {
    "serial": lambda s: s,
    "lanes": lambda s: s.split("j", 8).vectorize("ji"),
    "columns outside": lambda s: s.reorder("j", "i").vectorize("i"),
    "a group": lambda s: s.split("j", 24).scan_across("ji"),
    "a run for each item": lambda s: s.split("j", 16).scan_across("jo"),
    "shuffles": lambda s: s.split("j", 4).vectorize("ji").split("jo", 32).scan_across("joi", shuffle=True),
    "groups": lambda s: s.split("j", 100).scan_across("jo", "group.x"),
    "groups and items": lambda s: (
        s.split("j", 256).scan_across("jo", "group.x").split("ji", 64).scan_across("jii")
    ),
}


@pytest.mark.parametrize("steps", STEPS)
def test_every_step_scans_in_order(steps, device):
    u, U = data((3, N), "uint32"), lk.tensor("u", (3, N), "uint32")

    def hashed(i, j):
        k = lk.axis("k", j + 1)
        return lk.reduce(then, (U[i, k] | 1, U[i, k]), k, init=(1, 0))[1]

    s = STEPS[steps](lk.schedule(lk.compute("y", (3, N), hashed)))
    np.testing.assert_array_equal(lk.build(s, device)(u), horner(u | 1, u), strict=True)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((70_001,), 0, "int8"),
        ((300, 5), None, "bool"),
        ((900, 12), 0, "float32"),
        ((4, 50, 3), -2, "uint16"),
        ((2, 600), 1, "float16"),
        ((), None, "float64"),
        ((3, 0), 1, "int32"),
    ],
)
def test_cumsum_is_numpys(shape, axis, dtype, device):
    x = data(shape, "int8").astype(dtype)
    found = lk.build(np.cumsum(lk.tensor("x", shape, dtype), axis), device)(x)
    np.testing.assert_array_equal(found, np.cumsum(x, axis), strict=True)


@pytest.mark.parametrize("length", [0, 1, 5000])
def test_a_scan_in_parts_takes_any_run_time_size(length, device):
    kernel = lk.build(ops.cumsum(lk.tensor("x", lk.size("n"), "int32")), device, knobs={"part": 1024})
    np.testing.assert_array_equal(kernel(x := data(length, "int32")), x.cumsum(), strict=True)


def test_a_scan_takes_in_what_comes_before_and_after_it():
    x = data((200, 30))
    kernel = lk.build(lk.sqrt((lk.tensor("x", x.shape) ** 2)[:, ::-1].cumsum(1)))
    assert kernel.source.count("__kernel") == 1
    np.testing.assert_allclose(kernel(x), np.sqrt((x**2)[:, ::-1].cumsum(1)), rtol=1e-5)


def test_a_segmented_scan_starts_again_at_each_flag(device):
    def add_unless_flagged(a, b):
        return a[0] | b[0], lk.where(b[0], b[1], a[1] + b[1])

    x, flags = data(3000, "int32"), data(3000) > 0.9
    given = lk.tensor("flags", 3000, bool), lk.tensor("x", 3000, "int32")
    kernel = lk.build(ops.scan(add_unless_flagged, given, init=(False, 0))[1], device)
    expected = np.concatenate([part.cumsum() for part in np.split(x, np.flatnonzero(flags))])
    np.testing.assert_array_equal(kernel(flags, x), expected)


def test_a_running_maximum_keeps_nan(device):
    x = data(500)
    x[400] = np.nan
    found = lk.build(ops.scan(lk.maximum, lk.tensor("x", 500), init=-np.inf), device)(x)
    np.testing.assert_array_equal(found, np.maximum.accumulate(x))


def test_an_unscheduled_scan_reads_each_element_once():
    accesses = lk.explain(lk.schedule(ops.cumsum(lk.tensor("x", 4096))), "nvidia").accesses
    assert [a.count for a in accesses] == [4096, 4096]


Y = ops.cumsum(lk.tensor("x", (8, 64)), 1, name="y")
S = lk.schedule(Y)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: S.bind(j="local.x"), "scan_across"),
        (lambda: S.reduce_across("j"), "scan_across"),
        (lambda: S.scan_across("i"), r"Use \.bind"),
        (lambda: S.fuse("i", "j"), "only some"),
        (lambda: S.split("j", 4).reorder("ji", "jo"), "must stay in that order"),
        (lambda: S.split("j", 4).scan_across("ji", "group.x"), "outer loop"),
        (lambda: S.split("j", 4).scan_across("ji").scan_across("jo", "local.y"), "already"),
        (lambda: S.cache_write("y", at="i"), "registers already"),
        (lambda: lk.schedule(Y[:, ::-1]).inline("y"), "Leave it as a kernel"),
        (lambda: lk.schedule(Y + 1).compute_at("y", at="i"), "Leave it as a kernel"),
    ],
)
def test_a_step_that_would_break_a_scan_is_refused(make, words):
    with pytest.raises(lk.ScheduleError, match=words):
        make()


def test_the_check_catches_a_lost_carry_in_a_long_scan():
    y = ops.cumsum(lk.tensor("x", 600_000), name="y")
    kernel = lk.build(lk.schedule(y).split("i", 100_000).scan_across("io", "group.x"))
    assert kernel.measure(repeats=1).status == "ok"
    assert kernel.source.count("= y_carry[io]") == 1
    lost = kernel.source.replace("= y_carry[io]", "= y_carry[min(io, 4)]")
    assert kernel.edit(lost).measure(repeats=1).status == "wrong"
