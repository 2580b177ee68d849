"""Generated source. The golden files let a review show how it changed; LABKIT_UPDATE_GOLDEN=1 rewrites them."""

import os
import time
import uuid
from pathlib import Path

import numpy as np
import pytest
from examples import doubled, matmul, tiled, transpose, vectorized

import labkit as lk
from labkit.backends.opencl.target import NAMED
from labkit.backends.vulkan.target import with_vulkan
from labkit.compiler import compile_schedule

GOLDEN = {
    "tiled_matmul.cl": (tiled(matmul(512, 640, 384)), NAMED["nvidia"]),
    "tiled_matmul.wgsl": (tiled(matmul(512, 640, 384)), with_vulkan(NAMED["nvidia"])),
    "ragged_vector.cl": (vectorized(doubled(1003), 4), NAMED["mali"]),
    "transpose.cl": (transpose(1024, 512, pad=1), NAMED["nvidia"]),
}


@pytest.mark.parametrize("name", GOLDEN)
def test_source_reads_as_reviewed(name):
    path, source = Path(__file__).parent / "golden" / name, compile_schedule(*GOLDEN[name]).program.source
    if os.environ.get("LABKIT_UPDATE_GOLDEN"):
        path.write_text(source)
    assert source == path.read_text()


def test_a_target_without_float64_refuses_arithmetic_but_moves_it():
    with pytest.raises(lk.ScheduleError, match="no float64"):
        lk.source(doubled(8, "float64"), "adreno")
    assert "double" not in lk.source(lk.ops.permute(lk.tensor("x", (8, 8), "float64")), "adreno")


def test_indices_are_64_bits_only_where_needed():
    assert "long" not in lk.source(doubled(2**30, "uint8"), "nvidia")
    assert "const long" in lk.source(doubled(2**31 + 8, "uint8"), "nvidia")


@pytest.mark.parametrize("rows", [2**16 + 2, lk.size("rows")], ids=["fixed", "run-time"])
def test_indices_stay_right_beyond_two_billion_elements(rows):
    x = lk.tensor("x", (rows, 2**15), "uint8")
    data = np.zeros((2**16 + 2, 2**15), "uint8")
    data[:, -1] = np.arange(len(data)) % 251
    np.testing.assert_array_equal(lk.build(lk.compute("y", rows, lambda i: x[i, -1]))(data), data[:, -1])


def test_a_launch_of_more_than_65535_groups_a_dimension(device):
    for extent in (70_001, lk.size("n")):
        s = lk.schedule(doubled(extent)).bind(i="group.y")
        np.testing.assert_array_equal(lk.build(s, device)(a := np.arange(70_001, dtype="float32")), a * 2)


def test_a_padded_sparse_product_builds_in_seconds(device):
    rng = np.random.default_rng(0)
    starts = np.r_[0, np.cumsum(rng.integers(0, 33, 200))].astype("int32")
    values, vector = (rng.integers(-9, 10, n).astype("float32") for n in (starts[-1], 200))
    columns = rng.integers(0, 200, starts[-1]).astype("int32")
    arrays = {"p": starts, "v": values, "c": columns, "x": vector}
    p, v, c, x = (lk.tensor(name, a.shape, a.dtype) for name, a in arrays.items())
    k = lk.axis("k", 32)
    name = f"y_{uuid.uuid4().hex}"  # a source that no driver has in its cache
    y = lk.compute(
        name, 200, lambda i: lk.sum(lk.where(p[i] + k < p[i + 1], v[p[i] + k] * x[c[p[i] + k]], 0), k)
    )
    started = time.monotonic()
    result = lk.build(y, device)(**arrays)
    assert time.monotonic() - started < 20
    expected = np.bincount(np.repeat(np.arange(200), np.diff(starts)), values * vector[columns], 200)
    np.testing.assert_array_equal(result, expected)
