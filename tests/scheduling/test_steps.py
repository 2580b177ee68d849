import numpy as np
import pytest
from examples import data, doubled, matmul, tiled, transpose, vectorized

import labkit as lk

C = matmul(64, 64, 64)
S = lk.schedule(C)
BLUR = lk.schedule(lk.ops.blur(lk.tensor("x", (20, 37)), 2, name="blur"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: S.split("ii", 4), "no loop 'ii'.*i, j, k"),
        (lambda: S.split("i", 4).unroll("i"), "split or fused"),
        (lambda: S.split("i", 0), "at least 1"),
        (lambda: S.split("i", 4, into=("j", "ii")), "taken"),
        (lambda: S.fuse("i", "k"), "adjacent"),
        (lambda: S.fuse("j", "k"), "only some are reduction"),
        (lambda: S.bind(k="local.x"), "would race.*reduce_across"),
        (lambda: S.bind(i="local.x", j="local.x"), "already local.x"),
        (lambda: S.bind(i="thread.x"), "hardware axis"),
        (lambda: S.cache_read("D", "local", at="i"), "not a stored tensor"),
        (lambda: S.cache_read("C", "local", at="i"), "does not read C"),
        (lambda: S.pad_cache("A"), "cache_read first"),
        (lambda: S.inline("C"), "is an output"),
        (lambda: S.vectorize("j").cache_read("A", "private", at="j"), "all run at once"),
        (lambda: lk.schedule(doubled(5000)).unroll("i"), "limit is 1024"),
        (lambda: S.unroll("i", "j", "k"), "statements"),
        (lambda: lk.schedule(doubled(lk.size("n"))).vectorize("i"), "only at run time"),
        (lambda: S.bind(i="local.y", j="local.x"), "4096 work-items, and nvidia allows 1024"),
        (
            lambda: lk.schedule(matmul(8, 512, 512)).cache_read("B", "private", at="i"),
            "1 MiB of private memory",
        ),
        (lambda: BLUR.compute_at("blur_x", at="j").bind({"blur_x.i": "group.x"}), "cannot bind"),
    ],
)
def test_an_illegal_schedule_is_refused_with_its_cause(make, message):
    with pytest.raises(lk.ScheduleError, match=message):
        lk.source(make(), "nvidia")


def test_a_limit_names_the_need_the_limit_and_a_knob():
    def recipe(depth=lk.knob(32, 128, default=128)):
        return tiled(matmul(256, 256, 256), 16, 8, depth).cache_read("B", "local", at="ko")

    with pytest.raises(
        lk.ScheduleError,
        match=r"72 KiB of local memory, and nvidia has 48 KiB. B_local \(128 x 128\).*Try depth=32",
    ):
        lk.source(recipe, "nvidia")
    assert lk.source(recipe(depth=32), "nvidia") == lk.source(recipe, "nvidia", knobs={"depth": 32})


def test_a_step_leaves_its_schedule_as_it_was():
    S.split("i", 4).vectorize("j")
    assert S.loops() == ["i", "j", "k"]


@pytest.mark.parametrize(("extent", "width"), [(2, 4), (1003, 8), (96, 32), (10, 3)])
def test_any_vector_width_fits_any_extent(extent, width, device):
    np.testing.assert_array_equal(
        lk.build(vectorized(doubled(extent), width), device)(a := data(extent)), a * 2
    )


@pytest.mark.parametrize(
    "s",
    [
        lk.schedule(matmul(2, 2, 2)).split("i", 4).split("j", 4).split("k", 4).vectorize("ji").unroll("ii"),
        lk.schedule(matmul(19, 13, 7)).split("i", 8).vectorize("ii"),
        lk.schedule(matmul(19, 13, 7)).reorder("k", "i", "j"),
        lk.schedule(matmul(19, 13, 70)).split("k", 6).reduce_across("ki").split("ko", 2).vectorize("koi"),
        lk.schedule(matmul(19, 13, 70)).split("k", 16).partial("ko"),
        lk.schedule(matmul(19, 13, 7))
        .split("j", 4)
        .reorder("jo", "i", "k", "ji")
        .vectorize("ji")
        .cache_read("B", "global"),
        tiled(matmul(37, 45, 29))
        .cache_read("B", "local", at="ko", vector=4)
        .transpose_cache("A")
        .pad_cache("A"),
    ],
    ids=[
        "tiny",
        "strided vector",
        "reduction outermost",
        "across items",
        "partial",
        "packed",
        "ragged tiles",
    ],
)
def test_ragged_schedules_are_right_and_stay_in_bounds(s, oclgrind):
    a, b = (
        data([int(n.hi) for n in buffer.shape], seed=seed)
        for seed, buffer in enumerate(s.plan.algorithm.inputs)
    )
    np.testing.assert_allclose(lk.build(s)(a, b), a @ b, atol=1e-5)
    assert lk.sanitize(s).faults == ()


def test_inline_and_compute_at_give_the_same_bits_in_one_kernel():
    tiles = (
        BLUR.split("i", 8)
        .split("j", 8)
        .reorder("io", "jo", "ii", "ji")
        .bind(io="group.y", jo="group.x", ii="local.y", ji="local.x")
    )
    padded, weights = np.pad(a := data((20, 37)), 2, "edge"), np.array([1, 4, 6, 4, 1], np.float32) / 16
    across = sum(padded[:, n : n + 37] * weights[n] for n in range(5))
    expected = sum(across[n : n + 20] * weights[n] for n in range(5))
    for s, kernels in ((tiles, 2), (tiles.inline("blur_x"), 1), (tiles.compute_at("blur_x", at="jo"), 1)):
        assert lk.build(s).source.count("__kernel") == kernels
        np.testing.assert_array_equal(lk.build(s)(a), expected)
    assert "blur_x[12][8]" in lk.source(tiles.compute_at("blur_x", at="jo"), "nvidia")


def test_barriers_appear_only_where_work_items_share():
    assert lk.source(transpose(64, 64, pad=1), "nvidia").count("barrier(") == 1
    assert lk.source(tiled(C), "nvidia").count("barrier(") == 2
    assert "barrier(" not in lk.source(S.cache_read("A", "private", at="i"), "nvidia")


def test_interior_tiles_pay_nothing_for_ragged_edges():
    assert "if" not in lk.source(tiled(C), "nvidia").split()
    source = lk.source(tiled(matmul(61, 63, 59)).cache_read("B", "local", at="ko"), "nvidia")
    inner_loop = source[source.index("for (int ki") : source.index("cache_write")]
    assert "if" not in inner_loop.split() and "?" not in inner_loop


def test_a_group_one_item_wide_runs_each_item_once():
    x, r = lk.tensor("x", (5, 33)), lk.axis("r", 3)
    padded = lk.compute("padded", (5, 35), lambda i, j: lk.where((j >= 1) & (j <= 33), x[i, j - 1], 0))
    s = lk.schedule(lk.compute("y", (5, 33), lambda i, j: lk.sum(padded[i, j + r], r)))
    s = s.split("r", 3).vectorize("ro").split("ri", 32).reorder("rio", "rii", "i", "j").bind(i="local.y")
    s = s.cache_read("padded", "private", at="rii").compute_at("padded", at="rii").pipeline("rii")
    a = np.pad(data((5, 33), "int8").astype("float32"), ((0, 0), (1, 1)))
    result = lk.build(s.cache_write("y", "private", at="i"))(a[:, 1:-1])
    np.testing.assert_array_equal(result, a[:, :-2] + a[:, 1:-1] + a[:, 2:])


def test_the_plan_of_a_schedule_can_be_read_but_not_changed():
    s = tiled(matmul(32, 32, lk.size("K")))
    (stage,) = s.plan.stages.values()
    assert [(x.name, x.extent, x.reduces, x.axis, x.mode) for x in stage.loops][3:] == [
        ("ji", 8, False, "local.x", "serial"),
        ("ko", None, True, None, "serial"),
        ("ki", 16, True, None, "serial"),
        ("jv", 4, False, None, "vector"),
    ]
    assert stage.reads == ("A", "B")
    assert [(c.name, c.tensor, c.scope, c.stage, c.at) for c in s.plan.caches][0] == (
        "A_local",
        "A",
        "local",
        "C",
        "ko",
    )
    with pytest.raises(TypeError):
        s.plan.stages["C"] = None
    for owner, name in ((s, "plan"), (s.plan, "caches"), (stage.loops["ki"], "mode")):
        with pytest.raises(AttributeError):
            setattr(owner, name, None)


def test_a_layout_step_changes_the_last_cache_of_a_tensor_unless_it_names_one():
    local = tiled(matmul(32, 32, 32))
    both = local.cache_read("A", "private", at="ki")
    padded = [
        local.pad_cache("A").cache_read("A", "private", at="ki"),
        both.pad_cache("A_local"),
        both.pad_cache("A"),
    ]
    assert ["A_local: local float32[8, 17]" in s.nest() for s in padded] == [True, True, False]


def test_a_stage_cannot_be_both_packed_and_computed_in_place():
    y = doubled(8)
    s = lk.schedule(lk.compute("z", 8, lambda i: y[i] + 1)).split("i", 4)
    with pytest.raises(lk.ScheduleError, match="cannot be packed"):
        lk.source(s.cache_read("y", "global").compute_at("y", at="io"), "nvidia")


def test_a_stages_loops_are_found_by_position_and_by_name():
    loops = lk.schedule(lk.ops.permute(lk.tensor("x", (8, 6)))).split("j", 4).plan.stages["permute"].loops
    assert [loop.name for loop in reversed(loops)] == ["ji", "jo", "i"] and len(loops) == 3
    assert loops[-1] is loops["ji"] and loops[:1] == (loops[0],) and "jo" in loops and "j" not in loops
