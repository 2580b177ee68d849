"""The check of function objects that have work-groups or atomics."""

import re
import sys
import textwrap

import numpy as np
import pytest
from group_bodies import compaction, histogram, matmul, rotations, run, total
from panels import shown
from random_bodies import define

import labkit as lk
from labkit.checking import python_meaning, twin


def data(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def kernel_of(text, group=8, helpers=""):
    scope = {"__name__": "cell", "lk": lk, "np": np, "x": data(16), "y": np.zeros(16, "float32")}
    scope["count"] = np.zeros(2, "int32")
    start = "t, s = lk.local_id(), lk.local(8, 'float32')\n" if group else ""
    define(f"def body(i):\n{textwrap.indent(start + text, '    ')}\n{helpers}\n", scope)
    return lk.parallel_for(16, scope["body"], group=group)


def edited(kernel, old, new):
    assert kernel.source.count(old) == 1, kernel.source
    return kernel.edit(kernel.source.replace(old, new)).measure(repeats=1)


@pytest.fixture
def hurried(monkeypatch):
    """Python then has time for only a sample."""
    monkeypatch.setattr(python_meaning, "_SAMPLE_SECONDS", 0)
    monkeypatch.setattr(python_meaning, "_ALL_SECONDS", 1e-9)


FAULTS = {
    "s[t] = x[i]\ny[i] = s[7 - t]": r"\(4,\) writes s\[4\] on line 3 .*\(3,\) reads on line 4 .*Put lk.barrier",
    "s[t] = x[i]\nlk.barrier()\ny[i] = s[t - 1]\ns[t] = 0": r"\(1,\) reads s\[0\] on line 5 .*\(0,\) writes on line 6",
    "s[t] = x[i]\nlk.barrier()\ns[t] += s[t - 1]\ny[i] = s[t]": "Read into a variable",
    "lk.arrive()\ns[t] = x[i]\nlk.wait()\ny[i] = s[7 - t]": r"\(0,\) reads s\[7\] on line 6 .*\(7,\) writes on line 4",
    "s[t] = x[i]\nlk.arrive()\ny[i] = s[7 - t]\nlk.wait()": r"writes s\[4\] on line 3 .*reads on line 5",
    "s[t] = 0\nlk.atomic_add(s, 0, 1)\nlk.barrier()\ny[i] = s[0]": r"\(1,\) updates s\[0\] .*\(0,\) writes on line 3",
    "y[i] = x[i]\nlk.barrier()\nx[i] = y[15 - i]": r"\(8,\) writes y\[8\] .*\(7,\) reads .*different groups",
    "lk.atomic_add(count, 0, 1)\nlk.barrier()\ny[i] = count[0]": r"\(8,\) updates count\[0\] .*different groups",
    "if t < 7:\n    s[t] = x[i]\nlk.barrier()\ny[i] = s[7 - t]": r"\(0,\) reads s\[7\] on line 6 .*nothing has written",
    "lk.atomic_add(s, t, 1)\ny[i] = 1": r"\(0,\) updates s\[0\] on line 3 .*nothing has written",
    "own = lk.private(2, 'int32')\nown[0] = 1\ny[i] = 1 // int(own[1])": r"reads own\[1\] on line 5 .*nothing has",
    "for k in range(2):\n    u = lk.local(8, 'float32')\n    u[t] = k\n    lk.barrier()\n    y[i] = u[7 - t]": "a race",
}


@pytest.mark.parametrize(("text", "error"), FAULTS.items())
def test_a_race_or_an_unset_read_is_named_with_its_items_and_lines(text, error):
    result = kernel_of(text).measure(repeats=1)
    assert result.status == "wrong" and re.search(error, result.error), result


def test_each_call_of_a_helper_has_its_own_local_array():
    flip = "def flip(v):\n    u = lk.local(8, 'float32')\n    u[lk.local_id()] = v\n    lk.barrier()\n"
    kernel = kernel_of("y[i] = flip(flip(x[i]) + t)", helpers=f"{flip}    return u[7 - lk.local_id()]")
    assert kernel.measure(repeats=1).status == "ok"


def test_two_buffers_need_only_a_split_barrier():
    assert run(rotations(data(64), data(64), 4)).measure(repeats=1).status == "ok"


def test_a_large_range_is_sampled_by_groups_and_its_last_one_is_checked(hurried):
    kernel = run(matmul(data(32, 8), data(8, 32), data(32, 32), 4))
    result = kernel.measure(repeats=1)
    assert result.status == "ok" and "a sample of 48 of the 1,024 calls" in result.compared
    assert edited(kernel, "= total;", "= total + (i == 29 && j == 30);").status == "wrong"


def test_slots_may_come_in_any_order_but_must_hold_the_right_values(device):
    kernel = run(compaction(data(600), data(600), np.zeros(1, "int32")), device)
    result = kernel.measure(repeats=1)
    assert result.status == "ok" and "in any order" in result.compared
    if device is None:
        assert edited(kernel, "keep(&self, i)", "keep(&self, 599 - i)").status == "ok"
        for old, new in (
            ("= before", "= before + (i == 77 || i > 590)"),
            ("(old,", "(old + 1,"),
            ("0.0f <", "0.1f <"),
        ):
            assert edited(kernel, old, new).status == "wrong", new


def test_a_float_sum_may_be_rounded_in_any_order():
    x, out = np.r_[2**24, np.ones(3999)].astype("float32"), np.zeros(1, "float32")

    def add(i):
        lk.atomic_add(out, 0, x[i])

    kernel = lk.parallel_for(len(x), add, knobs={"per_item": 4096})
    assert edited(kernel, "add(&self, i)", "add(&self, 3999 - i)").status == "ok"
    assert edited(kernel, "add(&self, i)", "add(&self, i / 2)").status == "wrong"
    assert edited(run(total(data(999), data(1))), "result);", "result * 1.01f);").status == "wrong"


@pytest.mark.parametrize(
    "text",
    [
        "y[i] = lk.atomic_add(count, 0, i)",
        "first = lk.atomic_add(count, 0, 1)\ny[i] = lk.atomic_add(count, 0, 1) - first",
    ],
)
def test_what_no_two_orders_agree_on_is_inconclusive_unless_it_is_missing(text):
    kernel = kernel_of(text, group=None)
    result = kernel.measure(repeats=1)
    assert result.status == "inconclusive" and "order of atomics" in result.error
    assert edited(kernel, "self->y[i] =", "if (i != 3) self->y[i] =").status == "wrong"


def test_atomics_across_a_large_range_are_checked_on_a_shorter_one(hurried):
    kernel = run(histogram(np.arange(4096, dtype="int32") % 9, np.zeros(9, "int32")))
    result = kernel.measure(repeats=1)
    assert result.status == "ok" and "on a range of 32" in result.compared
    assert edited(kernel, "own[k]);", "own[k] + 1);").status == "wrong"
    assert edited(kernel, "own[k]);", "own[k] * (get_group_id(0) < 9));").status == "inconclusive"


def test_a_group_that_python_cannot_finish_is_inconclusive(monkeypatch):
    monkeypatch.setattr(twin, "_MOST_SECONDS_A_GROUP", -1)
    result = kernel_of("y[i] = t").measure(repeats=1)
    assert result.status == "inconclusive" and "in time" in result.error


def test_print_shows_in_the_check_and_changes_nothing(capsys):
    text = "s[t] = t\nprint(f'item {i}', s[7 - t] * 0, len(count))\nlk.barrier()\ny[i] = s[7 - t]"
    kernel = kernel_of(text)
    assert kernel.source == kernel_of(re.sub("print.*", "", text)).source
    result = kernel.measure(repeats=1)
    assert result.status == "ok"
    assert result.output == capsys.readouterr().out == "".join(f"item {i} 0.0 2\n" for i in range(16))


def test_a_panel_shows_the_first_lines_printed_and_never_stops(capsys, monkeypatch, home):
    monkeypatch.setattr(sys, "breakpointhook", lambda: pytest.fail("a debugger started"))
    panel = lk.lab(kernel_of("for k in range(9):\n    print('at', i, k)\nbreakpoint()\ny[i] = 1", group=None))
    assert panel.wait(60).status == "ok" and capsys.readouterr().out == ""
    assert re.search(r"at 7 0\sThe rest is left out", shown(panel, "verdict").text)


def test_a_debugger_stops_in_the_body_and_may_look_at_anything(monkeypatch):
    seen = []

    def debugger():
        names = sys._getframe(1).f_locals
        seen.append((names["i"], names["s"][2], names["s"][7]))

    monkeypatch.setattr(sys, "breakpointhook", debugger)
    result = kernel_of("s[t] = t\nif i == 3:\n    breakpoint()\nlk.barrier()\ny[i] = s[0]").measure(repeats=1)
    assert result.status == "ok" and seen == [(3, 2, 0)]
