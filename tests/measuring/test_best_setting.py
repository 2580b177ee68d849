"""Which stored results are trusted, and which setting `lk.build` takes from them."""

import sqlite3
from dataclasses import replace

import numpy as np
import pytest
from examples import data, doubled, vectorized
from panels import press, shown

import labkit as lk
from labkit.measuring.session import Session
from labkit.measuring.store import store
from labkit.problems.expression import Expression
from labkit.runtime.measurement import Measurement
from labkit.runtime.worker import Worker

pytestmark = pytest.mark.usefixtures("home")
Y = doubled(lk.size("n"))
SECONDS = {1: 4.0, 2: 3.0, 4: 1.0, 8: 2.0}
X = np.arange(64, dtype="float32")


def widths(width=lk.knob(1, 2, 4, 8)):
    return vectorized(Y, width)


class Scripted:
    """Stands in for the workers: `outcomes` gives a width's result, and `measured` lists those that ran."""

    def __init__(self, monkeypatch):
        self.outcomes = {width: Measurement("ok", seconds, 0, 5) for width, seconds in SECONDS.items()}
        self.measured = []
        widths_of, job = {}, Session.job

        def noted(session, setting):
            made = job(session, setting)
            widths_of[made.program.source] = setting.get("width", widths_of.get(made.program.source))
            return made

        def build(worker, device, case, program, timeout=None):
            self.measured.append(widths_of[program.source])
            worker.outcome = self.outcomes[self.measured[-1]]

        monkeypatch.setattr(Session, "job", noted)
        monkeypatch.setattr(Worker, "start", lambda worker: None)
        monkeypatch.setattr(Worker, "build", build)
        for method in ("check", "time"):
            monkeypatch.setattr(Worker, method, lambda worker, *_, **__: worker.outcome)
        monkeypatch.setattr(
            Worker, "measure", lambda worker, *args, **_: build(worker, *args[:3]) or worker.outcome
        )

    def during(self, action):
        self.measured.clear()
        return action(), self.measured[:]


@pytest.fixture
def device_says(monkeypatch):
    return Scripted(monkeypatch)


def built(x=widths):
    return next(iter(lk.build(x).knobs.values()))


def measure(width, *inputs, **options):
    return lk.build(widths, knobs={"width": width}).measure(*inputs, **options)


def change_the_compiler(monkeypatch):
    program = Expression.program

    def changed(*args, **options):
        made = program(*args, **options)
        return replace(made, source=f"{made.source}// new\n")

    monkeypatch.setattr(Expression, "program", changed)


def make_the_check_old(monkeypatch):
    """Leaves the rows as the first check wrote them."""
    added = ", ".join(
        f"'$.{key}'" for key in ("check", "recipe", "data", "shapes", "rtol", "atol", "timeout")
    )
    with sqlite3.connect(store().path) as db:
        db.execute(f"UPDATE trials SET measurement = json_remove(measurement, {added})")
        db.execute("DROP TABLE IF EXISTS winners")


upgrades = pytest.mark.parametrize("upgrade", [change_the_compiler, make_the_check_old])


def test_measuring_elsewhere_does_not_displace_a_winner(device_says):
    assert lk.tune(widths, inputs={"n": 64}).best.knobs == {"width": 4}
    device_says.outcomes = {width: Measurement("ok", width / 100, 0, 5) for width in SECONDS}
    lk.build(widths(4)).measure({"n": 64})
    measure(1, {"n": 64}, cold=True)
    for width in SECONDS:
        measure(width, {"n": 32})
    panel = lk.lab(widths, inputs={"n": 128}, view="compare")
    press(panel, "Sweep the size")
    assert panel.wait().ok and "Time against size" in shown(panel, "view").html
    device_says.outcomes[4] = Measurement("timeout", error="too slow")
    measure(4, {"n": 64}, timeout=1e-9)
    assert device_says.during(built) == (4, [])

    measure(2, {"n": 64})
    assert built() == 2


def test_the_inputs_tuned_last_decide_even_if_nothing_was_measured(device_says):
    lk.tune(widths, inputs={"n": 64})
    device_says.outcomes[2] = Measurement("ok", 0.1, 0, 5)
    lk.tune(widths, inputs={"n": 32})
    assert built() == 2
    assert device_says.during(lambda: lk.tune(widths, inputs={"n": 64}))[1] == [] and built() == 4


def test_a_setting_that_is_wrong_on_any_inputs_is_not_built_until_those_pass(device_says):
    lk.tune(widths)
    right, device_says.outcomes[4] = device_says.outcomes[4], Measurement("wrong", error="y[5] is off")
    lk.build(widths(4)).measure({"x": X})
    device_says.outcomes[4] = right
    measure(4)
    study = lk.tune(widths)
    assert built() == 8 and study.best.knobs == {"width": 8} and "width=8" in repr(study)
    measure(4, {"x": X}, rtol=0.1)
    assert built() == 4


def test_a_result_that_a_later_check_disputes_is_measured_again(device_says):
    lk.tune(widths)
    right, device_says.outcomes[4] = device_says.outcomes[4], Measurement("wrong", error="y[5] is off")
    measure(4, rtol=0)
    device_says.outcomes[4] = right
    assert built() == 8
    assert device_says.during(lambda: lk.tune(widths))[1] == [4] and built() == 4


@pytest.mark.parametrize("doubt", ["inconclusive", "unchecked"])
def test_a_result_that_proves_nothing_never_beats_a_right_one(device_says, doubt):
    device_says.outcomes |= {width: Measurement(doubt, 0.01, 0, 5) for width in (1, 4)}
    study, measured = device_says.during(lambda: lk.tune(widths))
    assert study.best.knobs == {"width": 8} and built() == 8 and len(measured) == 4
    (tuner,) = study._tuners
    assert tuner._cutoff("ok") > 2.0 and min(tuner.search.times.values()) == 2.0
    panel = lk.lab(widths)
    panel.wait()
    press(panel, "Best")
    assert panel.knobs == {"width": 8}


@upgrades
def test_a_winner_outlives_an_upgrade_but_its_time_does_not(device_says, monkeypatch, upgrade):
    lk.tune(widths)
    upgrade(monkeypatch)
    device_says.outcomes = {w: Measurement("ok", seconds / 10, 0, 5) for w, seconds in SECONDS.items()}
    panel = lk.lab(widths)
    assert panel.wait().seconds == 0.4 and panel.trials == [panel.measurement]
    assert device_says.during(built) == (4, [4]) and device_says.during(built) == (4, [])
    study = lk.tune(widths, trials=2)
    assert study.best.knobs == {"width": 4} and all(m.seconds < 1 for m in study.trials)


@upgrades
def test_old_verdicts_are_checked_again_best_first(device_says, monkeypatch, upgrade):
    right, device_says.outcomes[1] = device_says.outcomes[1], Measurement("wrong", error="y[5] is off")
    lk.tune(widths)
    upgrade(monkeypatch)
    device_says.outcomes |= {1: right, 4: Measurement("wrong", error="y[5] is off")}
    assert device_says.during(built) == (8, [4, 8])
    assert {m.knobs["width"]: m.ok for m in lk.tune(widths).trials} == {1: True, 2: True, 4: False, 8: True}


def test_a_winner_is_checked_again_with_the_tolerance_that_it_was_tuned_with(device_says, monkeypatch):
    lk.tune(widths, rtol=0.25)
    change_the_compiler(monkeypatch)
    assert device_says.during(built) == (4, [4]) and store().everything()[-1].rtol == 0.25


def test_an_edited_recipe_neither_inherits_nor_displaces(device_says, monkeypatch):
    def edited(width=lk.knob(1, 2, 4, 8)):
        return vectorized(Y, 8 // width).split("outer", 2)

    edited.__name__ = "widths"
    lk.tune(widths)
    change_the_compiler(monkeypatch)
    assert device_says.during(lambda: built(edited)) == (1, [])
    device_says.outcomes[2] = Measurement("ok", 0.1, 0, 5)
    lk.tune(edited)
    assert (built(edited), built()) == (2, 4)


@pytest.mark.parametrize(
    ("status", "error", "remembered"),
    [
        ("interrupted", "its worker was killed", False),
        ("crash", "the kernel crashed (SIGKILL).", False),
        ("crash", "the driver's compiler crashed (exit status 1).", False),
        ("build error", "error: unable to open output file: No space left on device", False),
        ("launch error", "MEM_OBJECT_ALLOCATION_FAILURE", False),
        ("refused", "the worker process cannot see the device", False),
        ("crash", "the kernel crashed (SIGSEGV).", True),
        ("build error", "error: kernel.cl:3:5: use of undeclared identifier 'z'", True),
        ("build error", "<kernel>:3:5: error: use of undeclared identifier 'z'", True),
        ("out of bounds", "the kernel wrote past the end", True),
    ],
)
def test_only_the_kernels_own_faults_are_remembered(device_says, status, error, remembered):
    device_says.outcomes[1] = Measurement(status, error=error)
    assert measure(1).status == status
    for again in (lambda: lk.lab(widths).wait(), lambda: lk.tune(widths)):
        assert (1 not in device_says.during(again)[1]) == remembered


@pytest.mark.parametrize(
    "run", [lambda **limit: lk.lab(widths, **limit).wait(), lambda **limit: lk.tune(widths, **limit)]
)
def test_a_time_out_is_tried_again_once_the_limit_is_higher(device_says, run):
    device_says.outcomes[1] = Measurement("timeout", error="too slow")
    tried = [1 in device_says.during(lambda t=t: run(timeout=t))[1] for t in (2, 2, 1, 3)]
    assert tried == [True, False, False, True]


def twice(expect, *ways, x=X):
    """WAY 0 is right and slow; 1 is fast, and wrong below zero; 2 is fast and wrong; 3 is right."""
    source = """__kernel void twice(__global const float *x, __global volatile float *y) {
        const int i = get_global_id(0);
        for (int n = 0; n < (WAY == 0 ? 200000 : 1); n++)
            y[i] = WAY == 1 ? 2 * fabs(x[i]) : WAY == 2 ? x[i] : 2 * x[i];
    }"""
    return lk.opencl(source, {"x": x, "y": np.zeros(64, "float32")}, 64, knobs={"WAY": ways}, expect=expect)


def right(x):
    return {"y": 2 * x}


def mistaken(x):
    return {"y": 3 * x}


def test_an_expect_that_is_added_later_is_heeded():
    assert lk.tune(twice(None, 0, 2)).best.knobs == {"WAY": 2} and built(twice(None, 0, 2)) == 2
    assert built(twice(right, 0, 2)) == built(twice(None, 0, 2)) == 0


def test_a_wrong_default_is_passed_over_and_nothing_is_built_if_all_are_wrong():
    assert lk.build(twice(right, 2, 3)).measure().status == "wrong"
    assert built(twice(right, 2, 3)) == 3
    assert lk.build(twice(right, 1, 2)).measure({"x": -X}).status == "wrong"
    with pytest.raises(lk.LabkitError, match="known to be wrong.*knobs="):
        lk.build(twice(right, 1, 2))
    assert lk.build(twice(right, 1, 2), knobs={"WAY": 1}).knobs == {"WAY": 1}


def test_a_mistaken_expect_is_forgiven_once_it_is_corrected():
    assert not any(m.ok for m in lk.tune(twice(mistaken, 2, 3)).trials)
    assert built(twice(right, 2, 3)) == 3


def test_a_corrected_expect_on_new_data_gives_the_winner_with_a_warning():
    lk.tune(twice(mistaken, 2, 3))
    lk.tune(corrected := twice(right, 2, 3, x=data(64)))
    with pytest.warns(UserWarning, match="failed an earlier one"):
        assert built(corrected) == 3


def gains(n=2, **check):
    source = "__kernel void k(__global const float *x, int n, __global float *y) { int i = get_global_id(0);"
    args = {"x": X, "n": n, "y": np.zeros_like(X)}
    return lk.opencl(source + "y[i] = GAIN * x[i]; }", args, 64, knobs={"GAIN": [2, 3]}, outputs="y", **check)


def test_a_winner_is_checked_on_new_arguments_before_it_is_built():
    def expect(x, n):
        return {"y": n * x}

    lk.build(gains(2, expect=expect), knobs={"GAIN": 2}).measure()
    assert [built(gains(n, expect=expect)) for n in (2, 3)] == [2, 3]


def test_a_verify_that_reads_a_file_is_asked_again(tmp_path):
    path = str(tmp_path / "golden.npy")
    for gain in (2, 3):
        np.save(path, gain * X)
        assert lk.tune(gains(verify=lambda y: y == np.load(path))).best.knobs == {"GAIN": gain}
