"""Several hand-written kernels, run in order as one problem."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from examples import data
from hypothesis import given
from hypothesis import strategies as st
from panels import shown

import labkit as lk
from labkit.ui.magic import register

SUM = """__kernel void sum(__global const float *src, __global float *dst, __local float *tile, int n) {
    const int item = get_local_id(0);
    tile[item] = 0;
    for (int i = get_global_id(0); i < n; i += get_global_size(0)) tile[item] += src[i];
    for (int stride = get_local_size(0) / 2; stride > 0; stride /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item < stride) tile[item] += tile[item + stride];
    }
    if (item == 0) dst[get_group_id(0)] = tile[0];
}"""
SCAN = """__kernel void blocks(__global const int *x, __global int *y, __global int *totals, int each) {
    int total = 0;
    for (int n = 0; n < each; n++) y[get_global_id(0) * each + n] = total += x[get_global_id(0) * each + n];
    totals[get_global_id(0)] = total;
}
__kernel void offsets(__global int *totals, uint count) {
    for (uint n = 1; n < count; n++) totals[n] += totals[n - 1];
}
__kernel void add(ulong each, __global const int *totals, __global int *y) {
    if (get_global_id(0) >= each) y[get_global_id(0)] += totals[get_global_id(0) / each - 1];
}"""
BITONIC = """__kernel void exchange(__global float *keys, uint run, uint gap) {
    const uint i = get_global_id(0), j = i ^ gap;
    if (j > i && (keys[i] > keys[j]) == !(i & run)) {
        const float held = keys[i];
        keys[i] = keys[j];
        keys[j] = held;
    }
}"""
JACOBI = """__kernel void relax(__global const float *old, __global float *now) {
    const int i = get_global_id(0);
    now[i] = i == 0 || i == get_global_size(0) - 1 ? old[i] : (old[i - 1] + old[i + 1]) / 2;
}"""
ARITHMETIC = """
__kernel void add(__global const uint *a, __global uint *to, uint by) {
    to[get_global_id(0)] = a[get_global_id(0)] + by;
}
__kernel void times(uchar by, __global uint *to) { to[get_global_id(0)] *= by; }
"""
X, WHOLE = data(1000), np.random.default_rng(0).integers(-9, 9, 96, "int32")


def total(**options):
    def launches(GROUPS):
        return [
            {"name": "sum", "global_size": 32 * GROUPS, "args": {"src": "x", "dst": "partial"}},
            {"name": "sum", "args": {"src": "partial", "dst": "y", "n": GROUPS}},
        ]

    args = {"x": X, "partial": lambda GROUPS: np.zeros(GROUPS, "f4"), "y": np.zeros(1, "f4"), "n": 1000}
    usual = {"launches": launches, "knobs": {"GROUPS": [2, 8]}, "outputs": ["y"]}
    usual |= {"expect": lambda x: {"y": x.sum(dtype="f8")}}
    return lk.opencl(SUM, args | {"tile": lambda: 128}, 32, 32, **usual | options)


def scan(source=SCAN, **options):
    launches = [
        {"name": "blocks", "global_size": 12},
        {"name": "offsets", "global_size": 1, "args": {"count": 12}},
        {"name": "add"},
    ]
    args = {"x": WHOLE, "y": np.zeros(96, "int32"), "totals": np.zeros(12, "int32"), "each": 8}
    usual = {"launches": launches, "expect": {"y": WHOLE.cumsum()}, "outputs": "y"}
    return lk.opencl(source, args, 96, **usual | options)


def test_a_two_pass_reduction_is_tuned_and_found_again(home):
    study = lk.tune(total(), trials=2, repeats=1)
    assert {m.knobs["GROUPS"]: m.status for m in study.trials} == {2: "ok", 8: "ok"}
    kernel = lk.build(total())
    assert kernel.knobs == study.best.knobs
    partial, y = kernel()
    np.testing.assert_allclose([partial.sum(), y[0]], X.sum(), atol=1e-3)


def test_a_scan_in_three_kernels_takes_one_number_as_two_types(tmp_path):
    kernel = lk.build(scan())
    assert kernel.measure().status == "ok"
    np.testing.assert_array_equal(kernel(x=-WHOLE)[0], -WHOLE.cumsum())
    assert kernel.edit(SCAN.replace("n = 1;", "n = 2;")).measure().status == "wrong"
    done = subprocess.run(
        [sys.executable, kernel.export(tmp_path) / "run.py"], capture_output=True, text=True
    )
    assert done.stdout.startswith("correct"), done.stderr


def test_bitonic_sort_is_judged_by_verify():
    keys = data(1024)
    steps = [{"run": 2**run, "gap": 2**gap} for run in range(1, 11) for gap in reversed(range(run))]

    def verdict(steps):
        launches = [{"name": "exchange", "args": step} for step in steps]
        check = {"verify": lambda keys, wanted=np.sort(keys): keys == wanted}
        return lk.build(lk.opencl(BITONIC, {"keys": keys}, 1024, launches=launches, **check)).measure().status

    assert (verdict(steps), verdict(steps[:-1])) == ("ok", "wrong")


def test_jacobi_swaps_two_arrays_which_are_restored_before_each_run():
    def relaxed(a):
        for _ in range(10):
            a[1:-1] = (a[:-2] + a[2:]) / 2
        return {"a": a}

    swaps = [{"name": "relax", "args": {"old": old, "now": now}} for old, now in ("ab", "ba") * 5]
    args = {"a": data(64), "b": np.zeros(64, "float32")}
    kernel = lk.build(lk.opencl(JACOBI, args, 64, launches=swaps, expect=relaxed))
    kernel()
    result = kernel.measure()
    assert result.status == "ok" and result.runs > 1


ARRAYS, NUMBERS = st.sampled_from("pqr"), st.one_of(st.integers(0, 255), st.sampled_from(["by", "other"]))


@given(
    st.lists(st.tuples(st.booleans(), ARRAYS, ARRAYS, NUMBERS, st.integers(1, 8)), min_size=1, max_size=12)
)
def test_any_list_of_launches_does_what_numpy_does_in_that_order(steps):
    args = {name: np.arange(8, dtype="uint32") + ord(name) for name in "pqr"} | {"by": 3, "other": 200}
    wanted, launches = {name: args[name].copy() for name in "pqr"}, []
    for adds, a, to, by, size in steps:
        number = np.uint32(args.get(by, by))
        wanted[to][:size] = wanted[a][:size] + number if adds else wanted[to][:size] * number
        own = {"to": to} | ({"a": a} if adds else {}) | ({} if by == "by" else {"by": by})
        launches.append({"name": "add" if adds else "times", "global_size": size, "args": own})
    lk.build(lk.opencl(ARITHMETIC, args, launches=launches))()
    np.testing.assert_equal({name: args[name] for name in "pqr"}, wanted)


def test_the_store_tells_launches_apart(home):
    def verdict(**own):
        args = {"a": np.arange(8, dtype="uint32"), "to": np.zeros(8, "uint32"), "p": 1, "q": 2}
        launches = [{"name": "add", "args": own}]
        problem = lk.opencl(ARITHMETIC, args, 8, launches=launches, expect={"to": np.arange(1, 9)})
        return lk.lab(problem).wait().status

    assert [verdict(by=by) for by in (1, 2, "p", "q")] == ["ok", "wrong", "ok", "wrong"]
    assert [verdict(by=1, a="a"), verdict(by=1, to="a")] == ["ok", "wrong"]


def test_each_launch_has_its_own_group_and_local_memory():
    source = """__kernel __attribute__((reqd_work_group_size(2, 1, 1))) void pairs(__global int *y, __local int *t) {
        t[get_local_id(0)] = get_local_size(0);
        y[get_global_id(0)] = t[get_local_id(0)];
    }
    __kernel void more(__global int *y, __local int *t) { y[get_global_id(0)] += 10 * get_local_size(0); }"""
    most = lk.build(lk.ops.fill(1, 0)).device._target.local_bytes * 3 // 4
    launches = [
        {"name": "pairs", "local_size": None, "args": {"t": cl.LocalMemory(most)}},
        {"name": "more", "local_size": lambda GROUP: GROUP},
    ]
    args = {"y": np.zeros(8, "int32"), "t": cl.LocalMemory(most)}
    assert set(lk.build(lk.opencl(source, args, 8, 8, {"GROUP": [4]}, launches=launches))()) == {42}


def test_a_fault_in_a_later_kernel_is_found(oclgrind):
    assert lk.sanitize(scan()).ok
    faulty = scan(SCAN.replace("n < count", "n <= count"))
    assert "past the end of totals" in lk.build(faulty).measure().error
    assert {fault.places for fault in lk.sanitize(faulty).faults} == {(("kernel.cl", 7),)}


def test_the_magic_takes_launches_and_the_panel_lists_them(home):
    launches = [{"name": "add", "args": {"a": "to"}}, {"name": "times", "args": {"by": 3}}]
    names, magics = {"to": np.ones(8, "uint32"), "launches": launches}, []
    register(SimpleNamespace(user_ns=names, register_magic_function=lambda run, *_: magics.append(run)))
    line = "both args={'to': to, 'by': 1}, global_size=8, launches=launches, expect={'to': 6 * to}"
    panel = magics[0](f"{line}, view='arguments'", ARITHMETIC)
    assert panel.wait().status == "ok"
    assert all(text in shown(panel, "view") for text in ("add", "times", "by = 3"))


@pytest.mark.parametrize(
    ("launches", "message"),
    [
        ([], "one or more dicts"),
        (["blocks"], "launches must be a list of dicts"),
        (lambda: None, "one or more dicts"),
        (lambda: ["blocks"], r"launches\[0\] must be a dict"),
        (lambda TILE: [], "takes 'TILE', which is unknown"),
        ([{"global_size": 1}], "needs the name of a kernel"),
        ([{"name": "add", "globalsize": 1}], "Did you mean 'global_size'"),
        ([{"name": "add", "global_size": None}], "has no global_size"),
        ([{"name": "add", "local_size": 7}], "for add, global_size .* not a multiple"),
        ([{"name": "add", "args": ["y"]}], "must be a dict by the names of parameters"),
        ([{"name": "ad"}], "no kernel 'ad'. Did you mean 'add'"),
        ([{"name": "offsets"}], "nothing is given for count"),
        ([{"name": "add", "args": {"eahc": 1}}], "no parameter of that kernel. Did you mean 'each'"),
        ([{"name": "add", "args": {"totals": "total"}}], "not in args=. Did you mean 'totals'"),
        ([{"name": "add", "args": {"totals": WHOLE}}], "Put that in args="),
        ([{"name": "add", "args": {"totals": 1}}], "needs an array"),
        ([{"name": "add", "args": {"each": "x"}}], "needs one number"),
        ([{"name": "add", "args": {"each": 0.5}}], "cannot hold 0.5"),
        ([{"name": "add", "args": {"each": -1}}], "cannot hold -1"),
        ([{"name": "add", "args": {"each": None}}], "each of add is a NoneType"),
        ([{"name": "offsets", "args": {"count": 1}}], "outputs names y, but no launch takes it"),
    ],
)
def test_a_bad_launch_is_refused(launches, message):
    with pytest.raises(lk.LabkitError, match=message):
        lk.build(scan(launches=launches))()


def test_nothing_runs_if_a_later_kernel_would_misread_an_array():
    source = ARITHMETIC + "__kernel void halve(__global float *to) { to[0] /= 2; }"
    to = np.ones(8, "uint32")
    with pytest.raises(lk.LabkitError, match="needs float32 elements"):
        lk.build(lk.opencl(source, {"to": to, "by": 2}, 8, launches=[{"name": "times"}, {"name": "halve"}]))()
    assert set(to) == {1}


def test_a_list_of_names_points_to_launches():
    with pytest.raises(lk.LabkitError, match="launches="):
        lk.opencl(SCAN, {}, 1, name=["blocks", "add"])
