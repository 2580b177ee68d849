"""wgmma, bulk copies, results through local memory, bands of tiles, and local memory shared by lifetime."""

import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from examples import data, matmul, on_tensor_cores, product_on_tensor_cores
from explained import compiled_for
from hypothesis import assume, given
from hypothesis import strategies as st
from random_attention import at_random_knobs

import labkit as lk
from labkit.analysis import tiles
from labkit.analysis.traffic import executed
from labkit.api import problem_of, setting_of
from labkit.backends.vulkan.target import with_vulkan
from labkit.checking.sanitizer import portable
from labkit.ir.evaluate import evaluate
from labkit.problems.edited import Edited
from labkit.runtime.devices import NAMED, pick


def whole(shape, dtype, seed):
    """Their products, and any sum of those, are exact in float32."""
    return data(shape, "int8", seed).astype(dtype)


def product(rng, longest):
    """A product of 16-bit floats in any layout, perhaps with an epilogue; its inputs; and numpy's result."""
    dtype, unit = rng.choice(["float16", "bfloat16"]), rng.choice([1, 8, 8, 8, 64])
    m, n, k = (unit * rng.randint(1, longest // unit) for _ in range(3))
    batch, flips = rng.choice([(), (), (3,)]), [rng.random() < 0.5 for _ in range(2)]
    a, b, bias = whole((*batch, m, k), dtype, 0), whole((k, n), dtype, 1), whole(n, "float32", 2)
    inputs = {
        name: x.swapaxes(-1, -2).copy() if flip else x
        for name, x, flip in zip("AB", (a, b), flips, strict=True)
    }
    shapes = {name: list(x.shape) for name, x in inputs.items()}
    if rng.random() < 0.2:
        shapes["A"][-1 if flips[0] else -2] = lk.size("m")
    A, B = (lk.tensor(name, shape, dtype).astype("float32") for name, shape in shapes.items())
    out = lk.ops.einsum(f"...{'ki' if flips[0] else 'ik'},{'jk' if flips[1] else 'kj'}->...ij", A, B)
    expected = a.astype("f4") @ b.astype("f4")
    if rng.random() < 0.5:
        out, expected = out.astype(dtype), expected.astype(dtype)
    if rng.random() < 0.5:
        inputs["bias"] = bias
        out = lk.maximum(out.astype("float32") * 2 + lk.tensor("bias", n), -5).astype(out.dtype)
        expected = np.maximum(expected.astype("f4") * 2 + bias, -5).astype(expected.dtype)
    return out, inputs, expected


@pytest.mark.parametrize("seed", range(24))
def test_any_product_at_any_knobs_is_exact_every_time(nvidia, seed):
    rng = random.Random(seed)
    out, inputs, expected = product(rng, rng.choice([200, 900, 3000]))
    for kernel in (lk.build(out, nvidia), *(at_random_knobs(rng, out, nvidia) for _ in range(3))):
        for _ in range(5):
            np.testing.assert_array_equal(
                kernel(**inputs).astype("f4"), expected.astype("f4"), str(kernel.knobs)
            )


@pytest.mark.parametrize("fetch", ["auto", "bulk"])
@pytest.mark.parametrize("flip_a", [False, True])
@pytest.mark.parametrize("flip_b", [False, True])
@pytest.mark.parametrize(
    ("dtype", "columns", "depth"), [("float16", 128, 64), ("bfloat16", 32, 32), ("float16", 16, 16)]
)
def test_wgmma_takes_either_operand_transposed(hopper, fetch, flip_a, flip_b, dtype, columns, depth):
    a, b = whole((200, 328), dtype, 0), whole((328, 136), dtype, 1)
    s = on_wgmma(product_on_tensor_cores(200, 136, 328, dtype, flip_a, flip_b), columns, depth)
    found = lk.build(s.pipeline("ko", 4, fetch=fetch), hopper)(a.T if flip_a else a, b.T if flip_b else b)
    np.testing.assert_array_equal(found, a.astype("f4") @ b.astype("f4"))


def sliced(start, stop):
    """A product over a part of the terms, with NaN in the rest; its inputs; and numpy's result."""
    a, b = whole((1664, 2048), "float16", 0), whole((2048, 1664), "float16", 1)
    expected = a[:, start:stop].astype("f4") @ b[start:stop].astype("f4")
    a[:, :start] = a[:, stop:] = b[:start] = b[stop:] = np.nan
    A, B = (lk.tensor(name, x.shape, x.dtype).astype("float32") for name, x in zip("AB", (a, b), strict=True))
    return A[:, start:stop] @ B[start:stop], (a, b), expected


SLICES = pytest.mark.parametrize(("start", "stop"), [(0, 2000), (64, 1984), (8, 1999), (48, 2048)])


@SLICES
def test_a_slice_of_the_terms_reaches_the_tensor_cores(start, stop):
    assert all("tensor_core:" in lk.source(sliced(start, stop)[0], target) for target in ("nvidia", "hopper"))


@SLICES
def test_tensor_cores_add_nothing_from_beyond_a_slice(nvidia, start, stop):
    out, inputs, expected = sliced(start, stop)
    np.testing.assert_array_equal(lk.build(out, nvidia)(*inputs), expected)


LARGE = lk.tensor("A", (3100, 1028)) @ lk.tensor("B", (1028, 3204))


def test_a_large_float32_product_takes_bulk_copies():
    assert "cp.async.bulk" in lk.source(LARGE, "hopper") and "cp.async.bulk" not in lk.source(LARGE, "nvidia")


@pytest.mark.parametrize("other", [NAMED["nvidia"], with_vulkan(NAMED["hopper"]), portable(NAMED["hopper"])])
def test_the_librarys_choice_for_hopper_can_be_seen_on_other_targets(other):
    own, problem = NAMED["hopper"], problem_of(LARGE)
    source = problem.retargeted(setting_of(LARGE, problem, own, {"columns": 64}), own, other).program.source
    assert "bulk" not in source and "jo * 64" in source


def test_the_librarys_wgmma_is_mma_for_an_older_gpu():
    own, problem = NAMED["hopper"], problem_of(x := lk.ops.matmul(*HALVES))
    assert (
        "mma.sync"
        in problem.retargeted(setting_of(x, problem, own, None), own, NAMED["nvidia"]).program.source
    )


def test_a_large_float32_product_is_exact(hopper):
    a, b = whole((3100, 1028), "float32", 0), whole((1028, 3204), "float32", 1)
    np.testing.assert_array_equal(lk.build(LARGE, hopper)(a, b), a @ b)


def on_wgmma(C, columns=64, depth=64, swizzled="AB"):
    s = (
        lk.schedule(C)
        .split("i", 128)
        .split("ii", 64, into=("warpgroup", "ii"))
        .split("j", columns)
        .split("k", depth)
    )
    s = s.reorder("io", "jo", "warpgroup", "ko", "ii", "ji", "ki").bind(
        io="group.y", jo="group.x", warpgroup="local.y"
    )
    for name in "AB":
        s = s.cache_read(name, "local", at="ko", vector=8)
        s = s.swizzle_cache(name) if name in swizzled else s
    return s.tensor_core("ii", "ji", "ki", "wgmma").cache_write("C", "local", at="warpgroup")


def in_bulk(C, pad=0):
    s = lk.schedule(C).split("i", 8).split("j", 32).split("k", 8).reorder("io", "jo", "ii", "ji", "ko", "ki")
    s = s.fuse("io", "jo", into="tile", band=3).split("tile", 5, into=("round", "group"))
    s = s.bind(group="group.x", ii="local.y", ji="local.x").cache_read("A", at="ko").cache_read("B", at="ko")
    return (s.pad_cache("A", pad) if pad else s).pipeline("ko", 3, fetch="bulk")


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_bulk_copies_serve_any_kernel_and_run_on_from_tile_to_tile(hopper, dtype):
    a, b = whole((61, 100), dtype, 0), whole((100, 76), dtype, 1)
    np.testing.assert_array_equal(lk.build(in_bulk(matmul(61, 76, 100, dtype)), hopper)(a, b), a @ b)


def test_an_edit_and_an_export_get_the_second_build_too(hopper, tmp_path):
    kernel = lk.build(
        on_wgmma(product_on_tensor_cores(256, 256, 256)).pipeline("ko", 3, fetch="bulk"), hopper
    )
    edited = Edited(kernel._problem, {}, kernel.device._target)
    assert lk.build(edited.with_text(edited.text + "// mine\n"), hopper).measure().status == "ok"
    assert (
        lk.build(edited.with_text(edited.text.replace("= 0.0f", "= 1.0f")), hopper).measure().status
        == "wrong"
    )
    ran = subprocess.run([sys.executable, kernel.export(tmp_path) / "run.py"], capture_output=True, text=True)
    assert ran.stdout.startswith("correct"), ran.stdout + ran.stderr


@given(st.integers(0, 2**32), st.sampled_from(["nvidia", "hopper"]))
def test_any_such_product_reaches_the_tensor_cores_by_default(seed, target):
    out, inputs, expected = product(random.Random(seed), 300)
    assume(min(*expected.shape[-2:], *inputs["B"].shape) > 8)
    assert "tensor_core:" in lk.source(out, target)


HALVES = [lk.tensor(name, (4096, 4096), "float16") for name in "AB"]


def test_the_target_hopper_shows_it_all_and_says_what_the_second_build_does():
    source = lk.source(lk.ops.matmul(*HALVES), "hopper")
    assert source.startswith("// This source is built twice.")
    for words in (
        "wgmma.mma_async",
        "cp.async.bulk.tensor.2d",
        "The producer",
        "for (int round_",
        "matmul_local",
    ):
        assert words in source
    older = lk.source(lk.ops.matmul(*HALVES), "hopper", knobs={"instruction": "mma"})
    assert "mma.sync" in older and "sm_90a" not in older


@pytest.mark.parametrize("lacking", [{"wgmma": False}, {"bulk_copies": False}, {"large_local_bytes": 0}])
def test_the_recipe_does_without_whatever_a_device_lacks(lacking):
    source = lk.source(lk.ops.matmul(*HALVES), replace(NAMED["hopper"], **lacking))
    assert ("wgmma.mma" in source) == ("wgmma" not in lacking) and "mma" in source
    assert "bulk_copies" not in lacking or "cp.async.bulk" not in source


@pytest.mark.parametrize(
    "knobs",
    [
        {"warp_rows": 32, "warp_columns": 32},
        {"rows": 64, "columns": 64, "depth": 16},
        {"barrier": "split", "stages": 2},
        {"fetch": "registers", "registers": 128},
        {"pack": "both", "band": 4},
        {"rows": 128, "columns": 128, "depth": 32, "warp_rows": 64, "warp_columns": 64, "stages": 3},
    ],
)
def test_settings_of_the_first_release_still_compile_for_hopper(knobs):
    assert "mma" in lk.source(lk.ops.matmul(*HALVES), "hopper", knobs=knobs)


def test_bulk_copies_and_wgmma_are_counted_like_any_others():
    for fetch in "async", "bulk":
        explained = lk.explain(lk.ops.matmul(*HALVES), "hopper", knobs={"fetch": fetch})
        counted = executed(compiled_for(lk.ops.matmul(*HALVES), "hopper", {"fetch": fetch}))
        assert counted.flops == 2 * 4096**3
        assert counted.nbytes == 2 * 4096**2 * (4096 // 128 + 4096 // 256 + 1)
        assert [found.cause for found in explained.findings] == []


def test_the_tiles_of_a_bulk_copy_are_whole():
    compiled = compiled_for(in_bulk(matmul(64, 44, 64)), "hopper")
    found = {x.name: x for x in tiles.footprints(compiled, 0, [0])}
    assert found["B"].ranges[tiles.GROUP] == (range(64), range(44)) and tiles.GROUP in found["B"].whole


@pytest.mark.parametrize(
    ("s", "target", "words"),
    [
        (on_wgmma(product_on_tensor_cores(128, 64, 64)), "nvidia", "sm_90a.*instruction='mma'"),
        (on_wgmma(product_on_tensor_cores(128, 64, 64), swizzled="A"), "hopper", "swizzled tile.*B_local"),
        (on_wgmma(product_on_tensor_cores(128, 512, 64), 512), "hopper", "256 columns at most"),
        (
            on_wgmma(product_on_tensor_cores(128, 256, 64), 256).limit_registers(128),
            "hopper",
            "154 registers",
        ),
        (in_bulk(matmul(64, 64, 64)), "nvidia", "copy engine, and this would be OpenCL C on nvidia"),
        (in_bulk(matmul(64, 64, 63)), "hopper", "rows of A.*16 bytes"),
        (in_bulk(matmul(64, 64, 64), pad=4), "hopper", "A_local is not a plain box"),
        (on_tensor_cores(64, 64, 64).pipeline("ko", fetch="bulk"), "hopper", "B_local is not a plain box"),
    ],
)
def test_what_hopper_cannot_do_is_refused_with_its_cause(s, target, words):
    with pytest.raises(lk.ScheduleError, match=words):
        lk.source(s, target)


def test_wgmma_needs_64_rows():
    s = lk.schedule(product_on_tensor_cores(32, 32, 32))
    with pytest.raises(lk.ScheduleError, match="Split it by a multiple of 64"):
        s.tensor_core("i", "j", "k", "wgmma")


@given(st.integers(1, 3), st.integers(1, 11), st.integers(1, 7), st.integers(2, 12), st.booleans())
def test_bands_cover_each_result_once_a_column_at_a_time(count, rows, columns, band, at_run_time):
    x = lk.tensor("x", (count, lk.size("n") if at_run_time else rows, columns), "int32")
    s = lk.schedule(lk.compute("y", x.shape, lambda b, i, j: x[b, i, j] + 1)).fuse(
        "b", "i", "j", into="t", band=band
    )
    loops, sizes = s.plan.stages["y"].loops, {"n": rows}
    found = [evaluate(loops.values[axis], {"t": np.arange(count * rows * columns)}, sizes) for axis in "bij"]
    wanted = sorted(np.ndindex(count, rows, columns), key=lambda at: (at[0], at[1] // band, at[2], at[1]))
    assert list(zip(*np.broadcast_arrays(*found, range(len(wanted)))[:3], strict=True)) == wanted


def test_bands_are_right_on_a_device_and_refused_for_a_reduction(device):
    a, b = whole((37, 5), "float32", 0), whole((5, 23), "float32", 1)
    s = lk.schedule(matmul(37, 23, 5))
    np.testing.assert_array_equal(lk.build(s.fuse("i", "j", band=8), device)(a, b), a @ b)
    with pytest.raises(lk.ScheduleError, match="neither reduce nor scan"):
        s.split("k", 2).fuse("ko", "ki", band=2)


def test_arrays_that_are_never_alive_together_share_local_memory(oclgrind):
    x = lk.tensor("x", (4, 64, 64))
    flipped = lk.compute("flipped", x.shape, lambda n, i, j: x[n, j, i] * 2)
    turned = lk.compute("turned", x.shape, lambda n, i, j: flipped[n, 63 - i, j] + flipped[n, j, i])
    y = lk.compute("y", x.shape, lambda n, i, j: turned[n, j, i] - turned[n, i, j])
    s = lk.schedule(y).bind(n="group.x", j="local.x").compute_at("turned", "n").compute_at("flipped", "n")
    s, usual = s.cache_read("x", at="n"), pick()
    small = replace(usual, _target=replace(usual._target, local_bytes=32 * 1024))
    kernel, values = lk.build(s, small), whole(x.shape, "float32", 0)
    twice = 2 * values.swapaxes(1, 2)
    both = twice[:, ::-1] + twice.swapaxes(1, 2)
    np.testing.assert_array_equal(kernel(values), both.swapaxes(1, 2) - both)
    assert kernel._program.launches[0].local_bytes == 2 * 64 * 64 * 4 and "changes hands" in kernel.source
    assert lk.sanitize(s, "mali").faults == ()
    assert "changes hands" in lk.source(s, "mali") and "changes hands" not in lk.source(s, "intel")
