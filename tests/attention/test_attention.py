"""`ops.attention`, the step `online_softmax`, and the recipe that finds both in a user's own expression."""

import random

import numpy as np
import pytest
import random_attention
from examples import data
from explained import compiled_for
from hypothesis import given, settings
from hypothesis import strategies as st
from random_attention import at_random_knobs, softmax_times, with_numpy

import labkit as lk
from labkit.analysis.traffic import executed
from labkit.backends.vulkan.target import with_vulkan
from labkit.recipes.library import LibraryRecipe
from labkit.runtime.devices import NAMED

seeds = st.integers(0, 2**32)
slow_to_build = settings(max_examples=settings().max_examples // 2)
NEAR = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "float64": 1e-12}


def declared(arrays):
    return [lk.tensor(name, x.shape, x.dtype) for name, x in zip("qkv", arrays, strict=False)]


def arrays(*shapes, dtype="float32"):
    return [(3 * data(shape, "float64", n)).astype(dtype) for n, shape in enumerate(shapes)]


def assert_near(found, expected, note=""):
    np.testing.assert_allclose(
        found.astype("f8"), expected, atol=3 * NEAR[found.dtype.name], err_msg=str(note)
    )


def is_one_kernel(kernel):
    program = kernel._program
    stored = [x.name for x in program.arrays if x.role == "temporary" and not x.name.endswith("_map")]
    return len(program.launches) == 1 and not stored


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "depth", "width"),
    [
        ("float32", 128, 128, 32, 32),
        ("float32", 45, 150, 20, 7),
        ("float16", 70, 33, 24, 40),
        ("bfloat16", 64, 80, 16, 16),
    ],
)
def test_attention_is_one_kernel_that_stores_no_scores(device, causal, dtype, queries, keys, depth, width):
    given = arrays((2, queries, depth), (2, keys, depth), (2, keys, width), dtype=dtype)
    kernel = lk.build(lk.ops.attention(*declared(given), causal), device)
    found = kernel(*given)
    assert is_one_kernel(kernel) and found.dtype == dtype
    assert_near(found, with_numpy(*given, causal))


@pytest.mark.parametrize("dtype", NEAR)
def test_the_check_agrees(dtype):
    given = arrays(*[(2, 100, 16)] * 3, dtype=dtype)
    assert lk.build(lk.ops.attention(*declared(given), causal=True)).measure(repeats=1).status == "ok"


def test_batches_broadcast_and_heads_share_keys(device):
    q, k, v = arrays((2, 6, 20, 8), (1, 2, 30, 8), (2, 3, 30, 4))
    found = lk.build(lk.ops.attention(*declared([q, k, v]), scale=0.3), device)(q, k, v)
    assert_near(found, with_numpy(q, k.repeat(3, 1), v.repeat(2, 1), scale=0.3))


def test_lengths_and_the_scale_may_wait_for_the_call(device):
    n, m = lk.size("n"), lk.size("m")
    tensors = lk.tensor("q", (n, 16)), lk.tensor("k", (m, 16)), lk.tensor("v", (m, 8))
    kernel = lk.build(lk.ops.attention(*tensors, True, lk.scalar("scale")), device)
    assert is_one_kernel(kernel)
    for queries, keys in (1, 1), (130, 67), (5, 300):
        given = arrays((queries, 16), (keys, 16), (keys, 8))
        assert_near(kernel(*given, scale=0.2), with_numpy(*given, True, 0.2))
    assert not kernel(*arrays((3, 16), (0, 16), (0, 8)), scale=1).any()


def test_one_array_may_be_queries_keys_and_values(device):
    (x,) = arrays((40, 16))
    (t,) = declared([x])
    kernel = lk.build(lk.ops.attention(t, t, t), device)
    assert is_one_kernel(kernel)
    assert_near(kernel(x), with_numpy(x, x, x))


def test_heads_may_be_views_of_one_projection_and_be_merged_again(device):
    (x,) = arrays((50, 3 * 2 * 16))
    (t,) = declared([x])
    q, k, v = (lk.ops.permute(t.reshape(50, 3, 2, 16)[:, n], (1, 0, 2)) for n in range(3))
    kernel = lk.build(lk.ops.permute(lk.ops.attention(q, k, v), (1, 0, 2)).reshape(50, 32), device)
    assert "online_softmax" in str(kernel.schedule) and "compute_at('attention_scores'" in str(
        kernel.schedule
    )
    assert_near(
        kernel(x), with_numpy(*x.reshape(50, 3, 2, 16).transpose(1, 2, 0, 3)).swapaxes(0, 1).reshape(50, 32)
    )


def test_few_queries_keep_their_scores_unless_a_knob_says(device):
    given = arrays((4, 3, 16), (4, 500, 16), (4, 500, 16))
    out = lk.ops.attention(*declared(given), name="y")
    for place in "store", "inside":
        kernel = lk.build(out, device, knobs={"y_scores_fusion": place} if place == "inside" else {})
        assert is_one_kernel(kernel) == (place == "inside")
        assert_near(kernel(*given), with_numpy(*given))


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        (((4, 8), (5, 9), (5, 8)), "one depth"),
        (((4, 8), (5, 8), (6, 8)), "one length"),
        (((3, 4, 8), (2, 5, 8), (2, 5, 8)), "batches must broadcast"),
        (((8,), (5, 8), (5, 8)), r"\(\.\.\., length, depth\)"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(shapes, words):
    with pytest.raises(lk.LabkitError, match=words):
        lk.ops.attention(*declared(arrays(*shapes)))


@slow_to_build
@given(seeds)
def test_the_recipe_finds_a_users_own_attention_and_no_knob_changes_it(device, seed):
    rng = random.Random(seed)
    out, inputs, expected = random_attention.attention(rng, rng.choice(["float32", "float32", "float16"]))
    if min(inputs["q"].shape[1:]) >= 16:
        assert is_one_kernel(lk.build(out, device))
    kernel = at_random_knobs(rng, out, device)
    assert_near(kernel(**inputs), expected, kernel.schedule)


@slow_to_build
@given(seeds)
def test_no_schedule_changes_an_online_softmax(device, seed):
    rng = random.Random(seed)
    out, inputs, expected = random_attention.attention(rng, longest=24)
    s = random_attention.scheduled(rng, out, device)
    assert_near(lk.build(s, device)(**inputs), expected, s)
    assert lk.source(eval(str(s), {"lk": lk, "C": out}), device) == lk.source(s, device)


@pytest.mark.parametrize("seed", range(12))
def test_attention_on_tensor_cores_is_right_and_gives_the_same_bits_every_time(nvidia, seed):
    rng = random.Random(seed)
    dtype, depths = rng.choice(["float16", "bfloat16"]), (16, 24, 32, 64, 64, 80, 96, 128, 128, 256)
    out, inputs, expected = random_attention.attention(rng, dtype, 1500, depths)
    for kernel in (lk.build(out, nvidia), *(at_random_knobs(rng, out, nvidia) for _ in range(3))):
        first, *again = (kernel(**inputs) for _ in range(6))
        assert_near(first, expected, kernel.knobs)
        assert "tensor_core" in str(kernel.schedule) and all(x.tobytes() == first.tobytes() for x in again)


@pytest.mark.parametrize("way", ["softmax", "divided last", "not divided"])
def test_rows_with_no_key_or_no_finite_score_are_as_when_unfused(device, way):
    q, k, v, bias = arrays((32, 16), (150, 16), (150, 8), (32, 150))
    bias[0], bias[1, :140], bias[2, 5:], bias[3, 77], bias[4, 3], bias[5] = (
        -np.inf,
        -np.inf,
        -np.inf,
        np.inf,
        np.nan,
        -3e38,
    )
    tq, tk, tv = declared([q, k, v])
    s = tq @ tk.T + lk.tensor("bias", bias.shape)
    out = (
        lk.exp(s - s.max(1, keepdims=True)) @ tv
        if way == "not divided"
        else random_attention.weighted(way, s, tv)
    )
    fused, plain = lk.build(out, device), lk.build(lk.schedule(out), device)
    found = fused(q, k, v, bias)
    assert is_one_kernel(fused) and np.isnan(found).all(1).nonzero()[0].tolist() == [0, 3, 4]
    np.testing.assert_allclose(found, plain(q, k, v, bias), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "target", [*NAMED.values(), with_vulkan(NAMED["nvidia"]), with_vulkan(NAMED["intel"])]
)
def test_the_default_fits_local_memory(target):
    for keys, depth, width in (33, 24, 40), (2048, 64, 64), (2048, 128, 128), (500, 256, 256), (100, 7, 5):
        q, k, v = map(lk.tensor, "qkv", [(300, depth), (keys, depth), (keys, width)])
        assert "online_softmax: rescale" in lk.source(lk.ops.attention(q, k, v), target)


def test_a_causal_mask_skips_its_blocks():
    tensors = [lk.tensor(name, (1024, 64)) for name in "qkv"]
    whole, half = (
        executed(compiled_for(lk.ops.attention(*tensors, causal), "hopper")).flops for causal in (False, True)
    )
    assert 0.5 < half / whole < 0.6


def test_an_axis_that_ends_early_never_reads_past_its_end(device):
    q, k, v = given = arrays((40, 16), (40, 16), (40, 8))
    tq, tk, tv = declared(given)
    s = tq @ tk.T
    top = lk.compute("top", 40, lambda i: lk.max(s[i, (j := lk.axis("j", i + 1))], j))

    def row(i, e):
        j = lk.axis("j", i + 1)
        weight = lk.exp(s[i, j] - top[i])
        return lk.sum(weight * tv[j, e], j) / lk.sum(weight, j)

    expected = with_numpy(q, k, v, True, 1)
    v[30:] = np.nan
    kernel = lk.build(lk.compute("y", (40, 8), row), device)
    assert is_one_kernel(kernel)
    assert_near(kernel(q, k, v)[:30], expected[:30])


def test_a_log_sum_exp_takes_one_pass(device):
    (x,) = arrays((5, 1000))
    (t,) = declared([x])
    top, j = t.max(1), lk.axis("j", 1000)
    y = lk.compute("y", 5, lambda i: top[i] + lk.log(lk.sum(lk.exp(t[i, j] - top[i]), j)))
    s = lk.schedule(y).online_softmax("y")
    assert list(s.plan.stages) == ["y"]
    shared = s.split("j", 32).reduce_across("ji", shuffle=True)
    for one in (s, s.split("j", 8).vectorize("ji"), shared, s.split("j", 100).partial("jo")):
        assert_near(lk.build(one, device)(x), np.log(np.exp(x.astype("f8")).sum(1)))


def test_a_log_sum_exp_of_arrays_takes_one_pass(device):
    (x,) = arrays((5, 100))
    (t,) = declared([x])
    top = t.max(1)
    y = top + lk.log(lk.exp(t - top[:, None]).sum(1))
    s = lk.schedule(y).online_softmax(y.name)
    assert len(s.plan.stages) == 1
    assert_near(lk.build(s, device)(x), np.log(np.exp(x.astype("f8")).sum(1)))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("power", "rate"),
    [(lk.exp2, np.log(2)), (lambda d: lk.exp(d / 4), 0.25), (lambda d: lk.exp2(0.5 * d), np.log(2) / 2)],
)
def test_the_scale_may_follow_the_subtraction(device, power, rate, dtype):
    q, k, v = given = arrays((40, 16), (150, 16), (150, 8), dtype=dtype)
    tq, tk, tv = declared(given)
    s = tq.astype("float32") @ tk.astype("float32").T
    powers = power(s - s.max(1, keepdims=True))
    kernel = lk.build((powers / powers.sum(1, keepdims=True)).astype(dtype) @ tv, device)
    assert "online_softmax" in str(kernel.schedule) and kernel.measure(repeats=1).status == "ok"
    assert_near(kernel(q, k, v), softmax_times(rate * q.astype("f8") @ k.T, v))


def test_a_result_that_underflows_may_be_the_least_float16(device):
    q, k, v = (lk.tensor(name, (64, 64), "float16") for name in "qkv")
    masked = lk.where(lk.tensor("m", (64, 64), "bool"), q @ k.T / 8, -np.inf)
    for out in (
        lk.ops.softmax(masked) @ v,
        lk.ops.attention(*[lk.tensor("x", (2, 4, 40, 64), "float16")] * 3, True),
    ):
        assert lk.build(out, device).measure(repeats=1).status == "ok"


def test_slices_of_keys_and_of_the_depth_stay_on_tensor_cores(device):
    given = arrays(*[(200, 96)] * 3, dtype="float16")
    for x in given:
        x[150:] = x[:, 72:] = np.nan
    out = lk.ops.attention(*(x[:150, :72] for x in declared(given)))
    assert lk.source(out, "hopper").count("tensor_core: the warpgroup multiplies") == 2
    q, k, v = (x[:150, :72].astype("f8") for x in given)
    assert_near(lk.build(out, device)(*given), softmax_times(q @ k.T / 72**0.5, v))


def test_values_of_no_depth_give_an_empty_result(device):
    given = arrays((20, 16), (30, 16), (30, 0))
    assert lk.build(lk.ops.attention(*declared(given)), device)(*given).shape == (20, 0)


def by_hand():
    s = lk.schedule(lk.ops.attention(*(lk.tensor(n, (256, 64), "float16") for n in "qkv"), True, name="o"))
    s = (
        s.online_softmax("o")
        .split("i", 64)
        .split("j", 64)
        .reorder("io", "jo", "ii", "e", "ji")
        .bind(io="group.x")
    )
    s = s.compute_at("o_scores", at="jo", scope="private")
    for name, at in ("q", "io"), ("k", "jo"), ("v", "jo"):
        s = s.cache_read(name, "local", at=at, vector=8).swizzle_cache(name)
    s = s.tensor_core("ii", "e", "ji", "wgmma").tensor_core("o_scores.i", "o_scores.j", "o_scores.d", "wgmma")
    return s.pipeline("jo", 2)


def test_tensor_cores_take_a_computed_tile_that_is_not_split():
    assert lk.source(by_hand(), "hopper").count("tensor_core: the warpgroup multiplies") == 2


def test_attention_scheduled_by_hand_is_right(hopper):
    assert lk.build(by_hand(), hopper).measure(repeats=1).status == "ok"


def test_weights_that_are_wanted_too_stay_as_they_were(device):
    q, k, v = given = arrays((20, 16), (30, 16), (30, 4))
    tq, tk, tv = declared(given)
    weights = lk.ops.softmax(tq @ tk.T)
    found, kept = lk.build([weights @ tv, weights], device)(q, k, v)
    assert_near(found, softmax_times(q.astype("f8") @ k.T, v))
    assert_near(kept, softmax_times(q.astype("f8") @ k.T, np.eye(30)))


@pytest.mark.parametrize(
    "powers",
    [
        lambda s: lk.exp(s),
        lambda s: lk.exp(s - s.max(0, keepdims=True)),
        lambda s: lk.exp(s - s.min(1, keepdims=True)),
        lambda s: lk.exp(s - (s * 2).max(1, keepdims=True)),
        lambda s: lk.exp(s - s[:, :10].max(1, keepdims=True)),
        lambda s: lk.exp(s - s.T.max(1, keepdims=True)),
        lambda s: lk.exp(s - s.max(1, keepdims=True)) + 1,
        lambda s: lk.exp((s - s.max(1, keepdims=True)) * -2),
        lambda s: 1 / lk.exp(s - s.max(1, keepdims=True)),
    ],
)
def test_what_only_looks_like_a_softmax_is_refused(powers):
    s, v = lk.tensor("s", (20, 20)), lk.tensor("v", (20, 4))
    with pytest.raises(lk.ScheduleError, match="maximum of that same"):
        lk.schedule(lk.ops.matmul(powers(s), v, name="y")).online_softmax("y")


def test_the_step_comes_before_others():
    y = lk.ops.attention(*declared(arrays(*[(8, 4)] * 3)), name="y")
    for loop in "j", "y_softmax_max.i":
        with pytest.raises(lk.ScheduleError, match="must come before the steps"):
            lk.schedule(y).split(loop, 2).online_softmax("y")


@pytest.mark.parametrize("slots", [1, 2])
def test_the_recipe_for_gpus_has_no_race(oclgrind, slots):
    out = lk.ops.attention(*declared(arrays((20, 12), (70, 12), (70, 20))), causal=True)
    s = LibraryRecipe(out, NAMED["mali"]).schedule({"slots": slots, "keys": 32})
    assert "online_softmax" in str(s) and lk.sanitize(s, "mali").faults == ()
