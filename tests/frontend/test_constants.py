"""Tables that are part of a kernel, and inputs that are read through constant memory."""

import subprocess
import sys

import numpy as np
import pytest
from examples import data

import labkit as lk
from labkit.frontend.expressions.algorithm import algorithm_of
from labkit.ir.dtypes import NAMES
from labkit.problems.expression import fingerprint

TAPS = np.array([1, 4, 6, 4, 1], "float32") / 16


def filtered(x, w):
    k = lk.axis("k", w.shape[0])
    return lk.compute("y", x.shape[0] - w.shape[0] + 1, lambda i: lk.sum(x[i + k] * w[k], k))


def test_a_table_is_in_the_source_and_is_no_argument(device, oclgrind):
    taps = TAPS.copy()
    y = filtered(lk.tensor("x", 1000), lk.constant("w", taps))
    taps[:] = 0
    assert "__constant float w[5] = {0.0625f, 0.25f, 0.375f, 0.25f, 0.0625f};" in lk.source(y, "nvidia")
    kernel, x = lk.build(y, device), data((1000,))
    np.testing.assert_allclose(kernel(x), np.correlate(x, TAPS), atol=1e-6)
    with pytest.raises(lk.LabkitError, match="w"):
        kernel(x, w=TAPS)
    assert kernel.measure().status == "ok"
    assert lk.sanitize(y).ok


@pytest.mark.parametrize("dtype", NAMES)
def test_a_table_of_any_type_keeps_every_bit(device, dtype):
    kind = np.dtype(dtype)
    table = np.random.default_rng(0).integers(0, 256, 40 * kind.itemsize, "uint8")
    table = table % 2 == 1 if kind.kind == "b" else table.view(kind)
    if kind.kind in "iu":
        table[:2] = np.iinfo(kind).min, np.iinfo(kind).max
    elif kind.kind == "f":
        table[:3] = np.nan, -np.inf, -0.0
    t, at = lk.constant("t", table), lk.tensor("at", 100, "int32")
    places = np.arange(100, dtype="int32") % 40
    found = lk.build(lk.compute("y", 100, lambda i: t[at[i]]), device)(places)
    assert found.dtype == kind and found.tobytes() == table[places].tobytes()


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float16", "float32", "float64"])
def test_a_table_joins_arithmetic_as_an_array_would(device, dtype):
    table, x = data((16,), dtype), data((6, 16), "float32")
    if table.dtype.kind == "f":
        table[:2] = -np.inf, np.nan
    found = lk.build(lk.tensor("x", x.shape) + lk.constant("t", table), device)(x)
    np.testing.assert_array_equal(found, x + table, strict=True)


@pytest.mark.parametrize(
    "table", [np.float32(2), [[1, 2, 3]], np.arange(6, dtype=">i4")[::2], np.zeros((0, 3))]
)
def test_tables_of_odd_shapes_and_layouts(device, table):
    x = data((1, 3), "int32")
    found = lk.build(lk.tensor("x", x.shape, "int32") * lk.constant("t", table), device)(x)
    np.testing.assert_array_equal(found, x * table, strict=True)


def test_an_index_outside_a_table_raises(device):
    t, at = lk.constant("t", TAPS), lk.tensor("at", 2, "int32")
    with pytest.raises(lk.LabkitError, match="the index 5 is out of range"):
        lk.build(lk.compute("y", 2, lambda i: t[at[i]]), device)(np.array([0, 5], "int32"))


def test_tables_with_other_values_are_other_problems(device):
    x = lk.tensor("x", 1000)
    one, same, other = (filtered(x, lk.constant("w", taps)) for taps in (TAPS, TAPS.copy(), TAPS * 2))
    prints = [fingerprint(algorithm_of(y)) for y in (one, same, other)]
    assert prints[0] == prints[1] != prints[2]
    values = data((1000,))
    np.testing.assert_array_equal(lk.build(one, device)(values) * 2, lk.build(other, device)(values))


def test_an_export_carries_its_tables(tmp_path):
    lk.build(filtered(lk.tensor("x", 1000), lk.constant("w", TAPS))).export(tmp_path / "out")
    assert subprocess.run([sys.executable, "run.py"], cwd=tmp_path / "out").returncode == 0


@pytest.mark.parametrize("as_table", [False, True])
def test_constant_memory_feeds_vectors_tiles_and_pipelines(device, as_table):
    a, b = data((24, 32), "int32"), data((32, 16), "int32")
    x = lk.tensor("a", a.shape, "int32")
    w = lk.constant("b", b) if as_table else lk.tensor("b", b.shape, "int32")
    s = lk.schedule(x @ w).cache_read("b", "constant")
    s = s.split("i", 8).split("j", 4).split("k", 8).reorder("io", "ii", "jo", "ko", "ki", "ji")
    s = s.bind(io="group.x", ii="local.y", jo="local.x").vectorize("ji")
    for each in (s, s.cache_read("b", at="ko", vector=4).pipeline("ko", 2)):
        assert "__constant int " in lk.source(each, "nvidia") and "copy_async" not in lk.source(
            each, "nvidia"
        )
        np.testing.assert_array_equal(lk.build(each, device)(*[a, b][: 2 - as_table]), a @ b)


def test_advice_tells_a_broadcast_from_scattered_reads():
    x, w = lk.tensor("x", (4096, 256)), lk.tensor("w", 256)
    s = lk.schedule(x * w).cache_read("w", "constant")
    across = lk.explain(s.bind(i="group.x", j="local.x"), "nvidia").findings
    assert across[0].cause == "constant memory" and "w at 32 addresses" in across[0].evidence
    in_step = lk.explain(s.split("i", 256).bind(io="group.x", ii="local.x"), "nvidia").findings
    assert "constant memory" not in [found.cause for found in in_step]


def test_the_library_moves_only_a_scattered_table_to_a_buffer():
    x, table = lk.tensor("x", 1 << 20, "uint8"), lk.constant("t", np.arange(256, dtype="float32"))
    assert "t_repacked" in lk.source(lk.compute("y", x.shape, lambda i: table[x[i]]), "nvidia")
    assert "repacked" not in lk.source(filtered(x, table), "nvidia")


def test_what_constant_memory_cannot_hold_is_refused():
    x, n = lk.tensor("x", 20000), lk.tensor("n", lk.size("count"))
    s, image = lk.schedule(lk.exp(x) + n.sum()), lk.schedule(lk.tensor("x", (4, 4)) + 1)
    few = [lk.tensor(f"t{number}", 4) for number in range(8)]
    crowded = lk.schedule(sum(few))
    for t in few:
        crowded = crowded.cache_read(t, "constant")
    for make, words in [
        (lambda: x + lk.constant("t", np.ones(20000, "float32")), "78.12 KiB of constant memory.*lk.tensor"),
        (lambda: s.cache_read("x", "constant"), "x takes 78.12 KiB"),
        (lambda: s.cache_read("n", "constant"), "fixed size"),
        (lambda: s.cache_read("exp", "constant"), "an input"),
        (lambda: s.cache_read("x", "constant", at="i"), "holds all of x"),
        (lambda: image.texture("x").cache_read("x", "constant"), "an input buffer"),
        (lambda: image.cache_read("x", "constant").texture("x"), "cannot be a texture"),
        (lambda: crowded, "8 inputs"),
        (lambda: lk.constant("t", [[1], [1, 2]]), "differ in length"),
        (lambda: lk.constant("t", ["a"]), "not supported"),
        (lambda: lk.constant("t", x), "an array"),
    ]:
        with pytest.raises(lk.LabkitError, match=words):
            lk.source(make(), "nvidia")


@pytest.mark.parametrize("table, error", [(TAPS, IndexError), (TAPS.tolist(), TypeError)])
def test_indexing_plain_data_by_a_loop_names_the_fix(table, error):
    with pytest.raises(error, match=r"lk\.constant"):
        lk.compute("y", 5, lambda i: table[i])
    fixed = lk.constant("table", table)
    np.testing.assert_array_equal(lk.build(lk.compute("y", 5, lambda i: fixed[i]))(), TAPS)
