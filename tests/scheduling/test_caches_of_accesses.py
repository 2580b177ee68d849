"""A cache serves the reads that it names, and a stage inside another has steps of its own."""

import numpy as np
import pytest
from examples import data

import labkit as lk


def test_the_textbook_n_body_tile(device, oclgrind):
    p, j, d = lk.tensor("p", (100, 3)), lk.axis("j", 100), lk.axis("d", 3)
    y = lk.compute("y", 100, lambda i: lk.sum((p[i, d] - p[j, d]) ** 2, j, d))
    s = lk.schedule(y).split("i", 32).split("j", 32).bind(io="group.x", ii="local.x")
    s = s.cache_read("p[j, :]", "local", at="jo").cache_read("p[i, :]", "private", at="ii")
    assert "local float32[32, 3]" in s.nest() and "private float32[3]" in s.nest()
    points = data((100, 3))
    np.testing.assert_allclose(
        lk.build(s, device)(points), ((points[:, None] - points) ** 2).sum((1, 2)), 1e-5
    )
    assert lk.sanitize(s).ok


def test_each_access_has_its_own_layout(device):
    x, k = lk.tensor("x", (20, 12), "int32"), lk.axis("k", 12)
    y = lk.compute("y", (20, 20), lambda i, j: lk.sum(x[i, k] * x[j, k], k))
    s = lk.schedule(y).split("i", 8).split("j", 4).reorder("io", "jo", "ii", "ji")
    s = s.bind(io="group.y", jo="group.x", ii="local.y", ji="local.x")
    s = s.cache_read("x[i, k]", at="jo").cache_read("x[j, k]", at="jo").transpose_cache("x[j, k]")
    assert "local int32[8, 12]" in s.nest() and "local int32[12, 4]" in s.nest()
    for spelling in ("x[j,k]", "x[j, :]"):
        assert "local int32[12, 5]" in s.pad_cache(spelling).nest()
    with pytest.raises(lk.ScheduleError, match=r"no cache of its own.*x\[i, k\], x\[j, k\]"):
        s.pad_cache("x[k, k]")
    values = data((20, 12), "int32")
    np.testing.assert_array_equal(lk.build(s, device)(values), values @ values.T)
    assert lk.source(eval(str(s), {"lk": lk, "y": y})) == lk.source(s)
    with pytest.raises(lk.ScheduleError, match=r"has no read x\[k, i\].*x\[i, k\]"):
        lk.source(lk.schedule(y).cache_read("x[k, i]", at="i"))


def test_a_read_at_an_index_from_data_is_named_as_it_was_written():
    x, rows, k = lk.tensor("x", (9, 4), "int32"), lk.tensor("rows", 5, "int32"), lk.axis("k", 4)
    s = lk.schedule(lk.compute("y", 5, lambda i: lk.sum(x[rows[i], k] * x[i, k], k)))
    s = s.cache_read("x[rows[i], k]", "private", at="i")
    assert s.nest().count("private int32[") == 1
    values, chosen = data((9, 4), "int32"), np.int32([8, 0, -1, 3, 3])
    np.testing.assert_array_equal(lk.build(s)(values, chosen), (values[chosen] * values[:5]).sum(1))


def test_a_read_through_another_stage_is_refused_with_a_fix_that_works():
    x = lk.tensor("x", (8, 8))
    s = lk.schedule(x @ x.T).split("k", 4)
    with pytest.raises(lk.ScheduleError, match=r"inline\('transpose'\)"):
        s.cache_read("x[j, k]", "private", at="ko")
    assert "x_private" in lk.source(s.inline("transpose").cache_read("x[j, k]", "private", at="ko"))


@pytest.mark.parametrize("index", [lambda i: i + 1, lambda i: 63 - i])
def test_a_stage_that_is_read_at_an_offset_can_be_placed(device, index):
    x = lk.tensor("x", 64)
    h = lk.compute("h", 64, lambda i: x[i] * 2)
    s = lk.schedule(lk.compute("y", 16, lambda i: h[index(i)])).split("i", 4).compute_at("h", at="io")
    np.testing.assert_array_equal(lk.build(s, device)(data(64)), 2 * data(64)[index(np.arange(16))])


def test_a_stage_inside_another_has_its_own_caches_and_bindings(device, oclgrind):
    a, b, k = lk.tensor("a", (21, 10), "int32"), lk.tensor("b", (10, 16), "int32"), lk.axis("k", 10)
    p = lk.compute("p", (21, 16), lambda i, j: lk.sum(a[i, k] * b[k, j], k))
    s = lk.schedule(lk.compute("y", (21, 16), lambda i, j: p[i, j] - p[i, 15 - j]))
    s = s.split("i", 4).bind(io="group.x", j="local.x").compute_at("p", at="io")
    s = s.bind({"p.j": "local.x"}).cache_read("a", "local", at="p.i")
    assert lk.source(s).count("__kernel") == 1 and "a_local" in s.nest()
    left, right = data((21, 10), "int32"), data((10, 16), "int32", 1)
    np.testing.assert_array_equal(lk.build(s, device)(left, right), left @ right - (left @ right)[:, ::-1])
    assert lk.sanitize(s).ok


def test_work_items_past_the_edge_of_a_tiled_sum_stay_idle(device):
    """PoCL sends them the way of the first, unless a barrier follows their branch."""
    x, k = lk.tensor("x", (lk.size("n"), lk.size("n")), "int32"), lk.axis("k", 10)
    s = lk.schedule(lk.compute("y", (21, 19), lambda i, j: lk.sum(x[j + k, i] * x[k, j + k], k)))
    s = s.split("i", 5).split("j", 4).split("k", 5).reorder("io", "jo", "ii", "ji")
    s = s.bind(io="group.y", jo="group.x", ii="local.y", ji="local.x").cache_read("x[j + k, i]", at="ko")
    values, (i, j, k) = data((40, 40), "int32"), np.indices((21, 19, 10))
    np.testing.assert_array_equal(lk.build(s, device)(values), (values[j + k, i] * values[k, j + k]).sum(2))


@pytest.mark.parametrize("at", ["io", "ii"])
def test_the_running_totals_of_a_placed_stage_are_its_own(device, oclgrind, at):
    x, k = lk.tensor("x", (12, 6), "int32"), lk.axis("k", 6)
    h = lk.compute("h", 12, lambda i: lk.sum(x[i, k], k).astype("int32"))
    s = lk.schedule(lk.compute("y", 12, lambda i: h[i] * 2)).split("i", 4).bind(io="group.x", ii="local.x")
    s = s.compute_at("h", at, "local" if at == "io" else "private").cache_write("h", at="h.k")
    values = data((12, 6), "int32")
    np.testing.assert_array_equal(lk.build(s, device)(values), 2 * values.sum(1))
    assert lk.sanitize(s).ok


def test_hoist_gives_a_repeated_reduction_a_stage():
    x, k = lk.tensor("x", (6, 40)), lk.axis("k", 40)
    s = lk.schedule(lk.compute("y", x.shape, lambda i, j: x[i, j] - lk.max(x[i, k], k))).hoist("y")
    assert s.loops("y_max") == ["y_max.i", "y_max.k"] and s.loops() == ["i", "j"]
    values = data((6, 40))
    np.testing.assert_array_equal(lk.build(s)(values), values - values.max(1, keepdims=True))
    with pytest.raises(lk.ScheduleError, match="must come before"):
        s.split("i", 2).hoist("y")


def test_repack_stores_a_copy_with_its_axes_in_another_order():
    x = lk.tensor("x", (3, 4, 5))
    s = lk.schedule(x + 1).repack("x", (2, 0, 1))
    assert "x_repacked[i2, i0, i1]" in s.nest()
    np.testing.assert_array_equal(lk.build(s)(data((3, 4, 5))), data((3, 4, 5)) + 1)
    with pytest.raises(lk.ScheduleError, match="must list 0 to 2"):
        lk.schedule(x + 1).repack("x", (0, 1))
