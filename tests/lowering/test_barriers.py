"""Barriers follow from what statements read and write, with no annotation."""

import numpy as np
import pytest

import labkit as lk
from labkit.checking import sanitizer
from labkit.compiler import compile_module
from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.expr import Buffer, Var, const, load
from labkit.runtime.devices import pick
from labkit.runtime.direct import runner_for

ITEM, TURN = Var("item", const(16)), Var("turn", const(3))
X, Y = (Buffer(name, (const(3), const(16)), "int32", "global") for name in "xy")
TILE, SLOTS = (
    Buffer("tile", (const(16),), "int32", "local"),
    Buffer("slots", (const(2), const(16)), "int32", "local"),
)
MIRROR, FIRST = alg.sub(15, ITEM), const(0)
DATA = np.arange(48, dtype="int32").reshape(3, 16)


def copy(to, source):
    return st.Store(load(*to), load(*source))


def compiled(body, target):
    kernel = st.KernelFunction(
        "k", (st.GridLoop(ITEM, "local.x"),), (st.Declare(TILE), st.Declare(SLOTS), *body)
    )
    arrays = st.ArrayArgument(X, "input", "int32"), st.ArrayArgument(Y, "output", "int32")
    return compile_module(st.Module(arrays, (), (kernel,)), target)


def each_turn(*body):
    return st.For(TURN, body)


NOW, NEXT = alg.mod(TURN, 2), alg.mod(alg.add(TURN, 1), 2)
CASES = {
    "its own element": (
        [each_turn(copy((TILE, ITEM), (X, TURN, ITEM)), copy((Y, TURN, ITEM), (TILE, ITEM)))],
        (0, DATA),
    ),
    "another's element, filled once": (
        [copy((TILE, ITEM), (X, FIRST, ITEM)), each_turn(copy((Y, TURN, ITEM), (TILE, MIRROR)))],
        (1, DATA[[0, 0, 0], ::-1]),
    ),
    "another's element, filled in each pass": (
        [each_turn(copy((TILE, ITEM), (X, TURN, ITEM)), copy((Y, TURN, ITEM), (TILE, MIRROR)))],
        (2, DATA[:, ::-1]),
    ),
    "read in a branch that only some take": (
        [
            copy((TILE, ITEM), (X, FIRST, ITEM)),
            each_turn(
                st.If(
                    alg.less(ITEM, 5),
                    (copy((Y, TURN, ITEM), (TILE, MIRROR)),),
                    (copy((Y, TURN, ITEM), (TILE, ITEM)),),
                )
            ),
        ],
        (1, np.where(np.arange(16) < 5, DATA[[0, 0, 0], ::-1], DATA[[0, 0, 0]])),
    ),
    "two slots in turn": (
        [
            copy((SLOTS, FIRST, ITEM), (X, FIRST, ITEM)),
            each_turn(
                copy((SLOTS, NEXT, ITEM), (X, alg.minimum(alg.add(TURN, 1), 2), ITEM)),
                copy((Y, TURN, ITEM), (SLOTS, NOW, MIRROR)),
                st.Barrier(),
            ),
        ],
        (2, DATA[:, ::-1]),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_gets_the_barriers_that_it_needs_and_no_more(name, device, oclgrind):
    (body, (barriers, expected)), device = CASES[name], pick(device)
    program = compiled(body, device._target).program
    assert program.source.lower().count("barrier(") == barriers
    np.testing.assert_array_equal(runner_for(program, device, None)({"x": DATA})[0], expected)
    portable = sanitizer.portable(device._target)
    assert sanitizer.sanitize(compiled(body, portable).program, {"x": DATA}, portable).faults == ()


def test_a_barrier_that_only_some_work_items_would_reach_is_refused():
    exchange = copy((TILE, ITEM), (X, FIRST, ITEM)), copy((Y, FIRST, ITEM), (TILE, MIRROR))
    with pytest.raises(lk.ScheduleError, match="only some work-items"):
        compiled([st.If(alg.less(ITEM, 12), exchange)], pick()._target)


@pytest.mark.parametrize("items", [1, 2, 3, 5, 8, 24, 33])
def test_a_tree_of_any_width_gives_numpys_result(device, items):
    x = np.random.default_rng(items).integers(-99, 99, (3, 70)).astype("float32")
    x[1, 69] = 0 if device == "vulkan" else np.nan  # WGSL need not keep a NaN
    for op in (lk.ops.sum, lk.ops.max, lk.ops.min):
        s = lk.schedule(op(lk.tensor("x", x.shape), 1)).split("k", items).reduce_across("ki")
        np.testing.assert_array_equal(lk.build(s, device)(x), getattr(np, op.__name__)(x, 1))


@pytest.mark.parametrize("scope", ["private", "local"])
def test_float16_is_converted_for_each_work_item_after_a_barrier(scope):
    a, b = (
        np.random.default_rng(n).integers(-9, 9, shape).astype("f2")
        for n, shape in enumerate([(12, 4), (4, 8)])
    )
    s = lk.schedule(lk.ops.matmul(lk.tensor("A", a.shape, "float16"), lk.tensor("B", b.shape, "float16")))
    s = s.cache_write("matmul", scope, at="j").bind(j="local.x").cache_read("A", "local", at="j")
    np.testing.assert_array_equal(lk.build(s.reorder("j", "k", "i"))(a, b), a @ b)


def test_the_source_for_pocl_runs_on_other_drivers(oclgrind):
    x = lk.tensor("x", 8, "float16")
    kernel = lk.build(lk.schedule(lk.compute("y", 8, lambda i: x[i] * 2)).bind(i="local.x"))
    assert not lk.sanitize(kernel).faults and not lk.sanitize(kernel.edit(kernel.source)).faults


def test_float16_is_converted_for_each_work_item_beside_vectors_of_it():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 9, shape).astype("f2") for shape in [(8, 33), (33, 8)])
    x, y, k = lk.tensor("A", a.shape, "float16"), lk.tensor("B", b.shape, "float16"), lk.axis("k", 33)
    c = lk.compute("C", (8, 8), lambda i, j: lk.sum(x[i, k].astype("float32") * y[k, j].astype("float32"), k))
    s = lk.schedule(c).split("k", 24, into=("part", "rest")).partial("part").inline("C_partial")
    s = s.cache_read("B", "private", at="i", vector=2).reorder("j", "i", "part").split("j", 1)
    s = s.reduce_across("part", "local.y").split("ji", 64).split("jio", 8).bind(jioi="local.x")
    kernel = lk.build(s.texture("C", packing="last").texture("B", packing="weight"))
    np.testing.assert_array_equal(kernel(a, b), a.astype("f4") @ b)
