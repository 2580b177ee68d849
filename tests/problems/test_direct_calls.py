"""Calls of hand-written kernels in the caller's process, and arguments that depend on knobs."""

import subprocess
import sys

import numpy as np
import pyopencl.array as cla
import pytest

import labkit as lk
from labkit.problems.base import DEFAULT_CHECK
from labkit.runtime.devices import pick
from labkit.runtime.direct import driver_for

NEXT = "__kernel void k(__global int *y, __global int *x) { y[get_global_id(0)] = x[get_global_id(0)] + 1; }"
TWICE = "__kernel void k(__global int *y) { y[get_global_id(0)] *= 2; }"


def numbers(n=8):
    return np.arange(n, dtype="int32")


@pytest.fixture(params=["numpy", "pyopencl"])
def place(request):
    return np.array if request.param == "numpy" else lambda x: cla.to_device(driver_for(pick()).queue, x)


def listed(array):
    return (array if isinstance(array, np.ndarray) else array.get()).tolist()


def call(x, y, source=NEXT):
    return lk.build(lk.opencl(source, {"y": y, "x": x}, min(x.size, y.size)))()


def test_one_array_passed_twice_is_written(place):
    whole = place(numbers())
    call(whole, whole)
    call(whole.reshape(2, 4), whole)
    call(whole[4:], whole[4:])
    assert listed(whole) == [2, 3, 4, 5, 7, 8, 9, 10]


def test_a_write_through_one_pointer_is_read_through_the_other():
    source = "__kernel void k(__global int *y, __global const int *x) { y[0] = 5; y[1] = x[0]; }"
    both = numbers(4)[::2]
    call(both, both, source)
    assert both.tolist() == [5, 5]


def test_overlapping_views_are_refused_only_if_one_is_written(place):
    whole = place(numbers())
    with pytest.raises(lk.LabkitError, match="writes y, but that array overlaps x"):
        call(whole[1:], whole[:-1])
    assert listed(whole) == list(range(8))
    call(whole[:4], whole[4:])
    assert listed(whole) == [0, 1, 2, 3, 1, 2, 3, 4]
    source = "__kernel void k(__global int *a, __global int *b, __global int *y) { *y = a[2] + b[2]; }"
    assert listed(
        lk.build(lk.opencl(source, {"a": whole[1:], "b": whole, "y": place(numbers(1))}, 1))()[2]
    ) == [5]


def test_interleaved_views_do_not_overlap():
    whole = numbers(4)
    call(whole[1::2], whole[::2])
    assert whole.tolist() == [2, 1, 4, 3]


def test_a_read_only_array_is_refused_only_if_it_is_written():
    fixed, y = np.broadcast_to(np.int32(4), 8), numbers()
    call(fixed, y)
    assert y.tolist() == [5] * 8
    with pytest.raises(lk.LabkitError, match="writes y, but that array is read-only"):
        call(y, fixed)
    view = y.view()
    view.flags.writeable = False
    call(view, y)
    assert y.tolist() == [6] * 8


def start_of(problem):
    return problem.reloaded().case({}, pick()._target, DEFAULT_CHECK).values["y"].tolist()


def test_measurements_start_from_what_the_arrays_held_before_direct_calls(place):
    y = place(numbers())
    problem = lk.opencl(TWICE, {"y": y}, 8, expect={"y": 2 * numbers()})
    kernel = lk.build(problem)
    for _ in range(6):
        kernel()
    assert listed(y) == (64 * numbers()).tolist()
    assert kernel.measure().status == lk.build(problem).measure().status == "ok"
    assert kernel.edit(TWICE.replace("*= 2", "<<= 1")).measure().status == "ok"
    assert [trial.status for trial in lk.tune(kernel, trials=1).trials] == ["ok"]


def test_a_direct_call_cannot_hand_an_empty_kernel_the_answer():
    kernel = lk.build(lk.opencl(NEXT, {"y": 0 * numbers(), "x": numbers()}, 8, expect={"y": numbers() + 1}))
    kernel()
    assert kernel.edit("__kernel void k(__global int *y, __global int *x) {}").measure().status == "wrong"


def test_a_change_by_the_user_counts_whenever_it_is_made(place):
    y = place(numbers())
    problem = lk.opencl(TWICE, {"y": y}, 8)
    kernel = lk.build(problem)
    kernel()
    y.fill(3)
    assert start_of(problem) == [3] * 8
    kernel()
    y.fill(5)
    kernel()
    kernel(y[:])
    kernel(place(numbers()))
    assert start_of(problem) == [5] * 8 and listed(y) == [20] * 8


PARTIAL_SUMS = """__kernel void sums(__global const int *x, __local int *tile, __global int *partial, int last) {
    tile[get_local_id(0)] = x[get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_local_id(0) == last) {
        int sum = 0;
        for (int n = 0; n < GROUP; n++) sum += tile[n];
        partial[get_group_id(0)] = sum;
    }
}"""


def partial_sums(**changes):
    args = {
        "x": numbers(64),
        "tile": lambda GROUP: 4 * GROUP,
        "partial": lambda GROUP: np.zeros(64 // GROUP, "int32"),
        "last": lambda GROUP: GROUP - 1,
    }
    usual = {
        "knobs": {"GROUP": [8, 16]},
        "expect": lambda x, partial: {"partial": x.reshape(partial.size, -1).sum(1)},
        "outputs": ["partial"],
    }
    return lk.opencl(PARTIAL_SUMS, args, 64, lambda GROUP: GROUP, **usual | changes)


def test_an_argument_may_depend_on_knobs(home):
    for group in (8, 16):
        sums = numbers(64).reshape(-1, group).sum(1)
        assert lk.build(partial_sums(), knobs={"GROUP": group})().tolist() == sums.tolist()
    assert [trial.status for trial in lk.tune(partial_sums(), trials=2).trials] == ["ok", "ok"]


def test_a_kernel_whose_arguments_depend_on_knobs_is_sanitized_and_exported(oclgrind, tmp_path):
    kernel = lk.build(partial_sums(), knobs={"GROUP": 16})
    assert lk.sanitize(kernel).ok
    subprocess.run([sys.executable, "run.py"], cwd=kernel.export(tmp_path), check=True)


def test_settings_share_a_key_and_share_a_case_unless_a_knob_changes_it():
    target = pick()._target
    options = {"knobs": {"GROUP": [32, 8, 16], "OTHER": [1, 2]}, "constraints": lambda GROUP: GROUP < 32}
    problem = partial_sums(**options)
    a, b, c = (
        problem.case({"GROUP": g, "OTHER": o}, target, DEFAULT_CHECK) for g, o in ((16, 1), (16, 2), (8, 1))
    )
    assert a is b and a is not c and a.values["partial"].shape == (4,) and "tile" not in a.values
    assert a.key == c.key == partial_sums(**options).case({"GROUP": 8, "OTHER": 2}, target, DEFAULT_CHECK).key


@pytest.mark.parametrize("name", ["partail", "last", "tile", "x", 3])
def test_outputs_must_be_arrays_that_the_kernel_can_write(name):
    with pytest.raises(lk.LabkitError, match="outputs (names|must be)"):
        lk.build(partial_sums(outputs=[name]))()


@pytest.mark.skipif(sys.platform == "win32", reason="there is no fork")
def test_a_forked_child_is_refused_and_its_parent_carries_on():
    script = f"""import os, signal, numpy as np, labkit as lk
problem = lk.opencl({TWICE!r}, {{"y": np.ones(8, "int32")}}, 8)
kernel = lk.build(problem)
kernel()
if not os.fork():
    signal.alarm(30)
    for use in (kernel, lambda: lk.build(problem)):
        try:
            use()
        except lk.LabkitError as error:
            print(error, flush=True)
    os._exit(0)
os.wait()
print(kernel()[0])"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert said.count("get_context('spawn')") == 2 and said.endswith("4\n")
