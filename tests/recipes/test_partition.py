"""The library's recipe on expressions that it was not written for."""

import random
import sqlite3
from contextlib import suppress

import numpy as np
import pytest
from examples import data
from hypothesis import given
from hypothesis import strategies as st
from random_graphs import LARGE, graph

import labkit as lk
from labkit.recipes import tiles
from labkit.recipes.base import Pattern
from labkit.recipes.library import LibraryRecipe
from labkit.runtime.devices import NAMED, target_of

seeds = st.integers(0, 2**32)
M, N, K = map(lk.size, "mnk")


def kernels(x, target="nvidia", **knobs):
    return lk.source(x, target, knobs=knobs).count("__kernel")


def library(x, target="nvidia"):
    return LibraryRecipe(x, target_of(target))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-4 * abs(expected).max() + 1e-5)


def assert_right(kernel, inputs, expected):
    found = kernel(**inputs)
    for one, wanted in zip(found if isinstance(found, tuple) else [found], expected, strict=True):
        assert_close(one, wanted)


@given(seeds, st.sampled_from(["float32", "float32", "float16"]))
def test_no_graph_is_refused_on_any_named_target(seed, dtype):
    outputs, _ = graph(random.Random(seed), LARGE, dtype)
    for name in NAMED:
        assert f"compute_{lk.schedule(outputs).plan.algorithm.output_names[0]}" in lk.source(outputs, name)


@given(seeds)
def test_a_graph_gives_numpys_result(device, seed):
    outputs, with_numpy = graph(random.Random(seed))
    assert_right(lk.build(outputs, device), *with_numpy())


@given(seeds)
def test_no_setting_of_a_gpus_knobs_changes_a_result(seed):
    rng = random.Random(seed)
    outputs, with_numpy = graph(rng)
    recipe = library(outputs, "mali")
    moved = rng.sample(list(recipe.knobs), min(rng.randrange(4), len(recipe.knobs)))
    kernel = None
    while kernel is None:  # the default, with none moved, is never refused
        with suppress(*[lk.ScheduleError] * bool(moved)):
            kernel = lk.build(
                recipe.schedule({name: rng.choice(recipe.knobs[name].values) for name in moved})
            )
        moved = moved[1:]
    assert_right(kernel, *with_numpy())


def convolved(m, x, w):
    if m is lk:
        return lk.ops.conv2d(x, w, stride=2)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))[:, :, ::2, ::2]
    return np.einsum("nchwrs,ocrs->nohw", windows, w)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda m, x: [x @ x.T], [(70, 40)]),
        (lambda m, a, b, c: [a @ b, a @ c], [(M, K), (K, N), (K, N)]),
        (lambda m, x, w: [convolved(m, x, w)], [(2, 5, M, N), (6, 5, 3, 3)]),
        (lambda m, a, b: [a @ b], [(12, 20000), (20000, 9)]),
        (
            lambda m, p: [((p[None] - p[:, None]) * abs(p[None] - p[:, None]).sum(2)[..., None]).sum(1)],
            [(M, 3)],
        ),
    ],
)
def test_a_gpus_schedule_gives_numpys_result(function, shapes):
    outputs = function(lk, *(lk.tensor(f"x{n}", shape) for n, shape in enumerate(shapes)))
    sizes = {"m": 37, "n": 66, "k": 21}
    arrays = [data([sizes.get(str(n), n) for n in shape], seed=at) for at, shape in enumerate(shapes)]
    kernel = lk.build(library(outputs, "mali").schedule({}))
    assert_right(kernel, {f"x{n}": array for n, array in enumerate(arrays)}, function(np, *arrays))


@pytest.mark.parametrize("target", ["nvidia", "cpu"])
@pytest.mark.parametrize(
    "term", [lambda a, b: a * b * 0.5, lambda a, b: abs(a - b), lambda a, b: lk.maximum(a, b) ** 2]
)
def test_any_arithmetic_gets_the_tiles_of_a_product(term, target):
    x, k = lk.tensor("x", (512, 256)), lk.axis("k", 256)
    s = library(lk.compute("y", (512, 512), lambda i, j: lk.sum(term(x[i, k], x[j, k]), k)), target).schedule(
        {}
    )
    scopes = [cache.scope for cache in s.plan.caches if cache.tensor == "x"]
    assert scopes.count("local") == 2 if target == "nvidia" else "private" in scopes
    assert [cache.scope for cache in s.plan.caches if cache.tensor == "y"] == ["private"]


def test_few_results_split_the_sum_and_a_short_side_gets_a_short_tile():
    assert library(lk.tensor("a", (128, 131072)) @ lk.tensor("b", (131072, 128))).knobs["parts"].default > 1
    assert library(lk.tensor("a", (16, 8192)) @ lk.tensor("b", (8192, 8192))).knobs["rows"].default == 16


@pytest.mark.parametrize("target", ["nvidia", "cpu"])
def test_run_time_sizes_keep_fusion(target):
    x = lk.tensor("x", (M, N))
    assert kernels(lk.ops.softmax(x), target) == kernels((x - x.mean(1)[:, None]) / x.std(), target) - 4 == 1


def test_a_choice_of_fusion_is_a_knob_that_changes_no_result():
    y = lk.tanh(lk.tensor("x", (1024, 256))) @ lk.tensor("w", (256, 256))
    assert {place: kernels(y, tanh_fusion=place) for place in ("inside", "store")} == {
        "inside": 1,
        "store": 2,
    }
    x, w, recipe = data((1024, 256)), data((256, 256), seed=1), library(y, "mali")
    for place in ("inside", "store"):
        assert_close(lk.build(recipe.schedule({"tanh_fusion": place}))(x, w), np.tanh(x) @ w)


def test_a_refused_default_falls_back_but_a_refused_choice_is_reported(monkeypatch):
    def too_large(s, name, *_):
        def apply(steps, **_):
            steps.cache("a", "local", steps.unit("all"), 1)
            steps.cache("b", "local", steps.spatial[0], 1)

        return Pattern({"depth": lk.knob(1, 2)}, apply)

    monkeypatch.setattr(tiles, "pattern", too_large)
    y = lk.tensor("a", (512, 512)) @ lk.tensor("b", (512, 512))
    assert "b_local" not in lk.source(y, "nvidia")
    with pytest.raises(lk.ScheduleError, match="local memory"):
        lk.source(y, "nvidia", knobs={"depth": 2})


def test_a_knob_that_a_release_had_is_accepted_and_any_other_refused():
    x, k = lk.tensor("x", (64, 32)), lk.axis("k", 32)
    y = lk.compute("y", (64, 64), lambda i, j: lk.sum(abs(x[i, k] - x[j, k]), k))
    with pytest.warns(UserWarning, match="'items' is no longer a knob"):
        assert lk.source(y, "nvidia", knobs={"items": 64}) == lk.source(y, "nvidia")
    with pytest.raises(lk.LabkitError, match="no knob 'itemz'"):
        lk.source(y, "nvidia", knobs={"itemz": 64})


def test_a_winner_is_found_after_its_recipe_has_lost_a_knob(home):
    y = lk.tensor("x", (64, 4096)).sum(1)
    winner = lk.build(y).knobs | {"vector": 2}
    assert lk.build(y).knobs != winner and lk.build(y, knobs=winner).measure(repeats=1).ok
    with sqlite3.connect(home / "results.sqlite") as db:
        db.execute(
            "UPDATE trials SET problem = problem || ' band', "
            "measurement = json_remove(json_set(measurement, '$.knobs.band', 4), '$.recipe')"
        )
    assert lk.build(y).knobs == winner
