"""The panel's behaviour, without a browser."""

import re
import subprocess
import sys
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from examples import doubled, vectorized
from matplotlib.colors import to_hex

import labkit as lk
from labkit.backends.registry import BACKENDS
from labkit.runtime import devices
from labkit.runtime.cases import Case
from labkit.runtime.measurement import Measurement, fastest
from labkit.runtime.worker import SHARED_WORKER, Worker, device_lock
from labkit.ui import plots
from labkit.ui.panel import VIEWS
from labkit.ui.progress import Progress

pytestmark = pytest.mark.usefixtures("home")
Y = doubled(1000)


def widths(width=lk.knob(1, 2, 4, 8)):
    return vectorized(Y, width)


def test_it_never_blocks_and_the_newest_setting_wins():
    with device_lock(lk.build(Y).device):  # no measurement can finish meanwhile
        panel = lk.lab(widths)
        for width in (2, 4, 8):
            panel.set(width=width)
            assert panel.source == lk.source(widths(width)) and panel.measurement is None
    assert panel.wait().knobs == {"width": 8} and len(panel.trials) <= 2
    np.testing.assert_array_equal(panel.kernel(np.ones(1000, "float32")), np.full(1000, 2))


def test_a_setting_already_seen_is_not_built_or_run_even_in_a_new_panel(monkeypatch):
    panel = lk.lab(widths)
    first = panel.wait()
    panel.set(width=4)
    assert panel.wait().ok
    monkeypatch.setattr(Worker, "ask", lambda *_: pytest.fail("measured again"))
    panel.set(width=1)
    assert panel.measurement == first == panel.wait()
    reopened = lk.lab(widths)
    assert reopened.wait() == first and {m.knobs["width"] for m in reopened.trials} == {1, 4}


def test_panels_share_one_worker_and_re_measure_measures_again():
    first = lk.lab(widths)
    before, pid = first.wait(), SHARED_WORKER.pid
    first._again.click()
    assert first.wait() is not before and lk.lab(doubled(7)).wait().ok and SHARED_WORKER.pid == pid


def test_a_kernel_that_hangs_does_not_hold_up_the_next_setting():
    source = "__kernel void k(__global volatile int *y) { while (HANG && y[0] == 0) {} y[0] = 1; }"
    panel = lk.lab(
        lk.opencl(source, {"y": np.zeros(1, "int32")}, 1, knobs={"HANG": [1, 0]}), "cpu", timeout=600
    )
    assert panel.wait(3) is None
    panel.set(HANG=0)
    assert panel.wait(120).ok and [m.knobs for m in panel.trials] == [{"HANG": 0}]


def test_an_interrupted_setting_is_measured_when_one_returns_to_it(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Worker, "measure", lambda *_, **__: Measurement("interrupted"))
        panel = lk.lab(widths)
        assert panel.wait().status == "interrupted"
    panel.set(width=2)
    panel.set(width=1)
    assert panel.wait().status == "ok"


def test_closing_a_panel_stops_its_reference(monkeypatch):
    began = threading.Event()

    def endless(self, stopped):
        began.set()
        while not stopped():
            time.sleep(0.01)

    monkeypatch.setattr(Case, "prepare", endless)
    panel = lk.lab(widths)
    assert began.wait(60)
    panel.close()
    assert panel.wait(60) is None
    monkeypatch.undo()
    assert lk.lab(doubled(9)).wait(120).ok


def test_there_is_no_numpy_time_when_numpy_gave_up():
    session = (panel := lk.lab(widths))._state.session
    assert panel.wait().ok and "numpy takes" in panel._verdict.value
    job = session.job(panel.knobs)
    job.case.baseline = lambda: False
    assert type(session)(session.problem, session.device, session.options).numpy_seconds(job) is None


BUSY_AT_EXIT = """
import atexit, threading, time
atexit.register(lambda: print([thread.is_alive() for thread in threads]))
import numpy as np, labkit as lk
from labkit.ui.background import BACKGROUND
source = "__kernel void k(__global volatile int *y) { while (y[0] < N) {} }"
panel = lk.lab(lk.opencl(source, {"y": np.zeros(1, "int32")}, 1, knobs={"N": [1, 2]}), "cpu", timeout=3600)
panel._tune.click()
threads = [BACKGROUND.thread, panel._views["tuning"].thread]
time.sleep(2)
"""


def test_a_script_that_exits_while_a_panel_works_leaves_no_thread_running(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # a device lock of its own
    done = subprocess.run([sys.executable, "-c", BUSY_AT_EXIT], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[False, False]\n", "")


def test_a_click_on_an_older_picture_goes_to_the_point_that_was_clicked():
    lk.build(widths, knobs={"width": 8}).measure()
    panel = lk.lab(widths)
    panel.wait()
    number = int(re.search(r'data-pick="(\d+)"[^>]*title="width=1', panel._view().pane.value)[1])
    panel._recall(panel._state, iter([Measurement("ok", 1.0, knobs={"width": 2})]))
    panel.set(width=4)
    panel.wait()
    panel._view().picked(number)
    assert panel.knobs == {"width": 1} and len(panel.trials) == 4


@pytest.mark.parametrize("doubt", ["inconclusive", "unchecked"])
def test_only_a_right_result_is_drawn_green_or_called_best(doubt, monkeypatch):
    fast, right = Measurement(doubt, 1.0, knobs={"width": 2}), Measurement("ok", 2.0, knobs={"width": 4})
    monkeypatch.setattr(plots, "_clickable", lambda figure, ax, *_: ax.collections[0].get_facecolors())

    def green(*trials):
        return [to_hex(colour) == plots.GREEN for colour in plots.history(trials, {})]

    assert green(fast, right) == [False, True] and green(fast) == [False]
    assert list(plots.study_figure([right, fast]).axes[0].lines[0].get_ydata()) == [2.0]
    assert plots.study_figure([fast]).axes[0].lines[0].get_color() != plots.GREEN
    assert doubt in plots.bars({"a": fast}).axes[0].texts[0].get_text()

    def ending(*trials):
        tuner = SimpleNamespace(
            trials=trials, best=fastest(trials), dropped=[], stop=threading.Event(), progress=1
        )
        (progress := Progress(plot=False)).update(tuner, finished=True)
        return progress.bar.bar_style, "Best" in progress.text.value

    assert [ending(fast, right), ending(fast), ending(Measurement("wrong"))] == [
        ("success", True),
        ("warning", False),
        ("danger", False),
    ]


def test_bad_inputs_and_a_failing_recipe_show_in_place():
    assert "float64" in lk.lab(widths, inputs={"x": np.ones(1000)}).wait().error
    assert "ZeroDivisionError" in lk.lab(lambda n=lk.knob(0): vectorized(Y, 4 // n)).wait().error


def test_with_no_device_it_still_shows_source(monkeypatch):
    monkeypatch.setattr(devices, "BACKENDS", [replace(BACKENDS[0], devices=dict)])
    panel = lk.lab(widths)
    assert "__kernel" in panel.source and panel.wait() is None and "Source only" in panel._verdict.value


def test_the_picker_moves_to_another_device_with_its_own_knobs(vulkan):
    panel = lk.lab(Y)
    panel.wait()
    panel._picker.value = lk.build(Y, vulkan).device
    assert panel.wait().ok and "@compute" in panel.source and "items" in panel.knobs


def test_closed_views_cost_nothing():
    panel = lk.lab(widths)
    panel.wait()
    assert list(panel._views) == ["history"]


@pytest.mark.parametrize("name", VIEWS)
def test_each_view_is_callable_alone(name, oclgrind):
    panel = lk.view(name, widths)
    panel.wait()
    assert panel._view().pane.value and "could not be drawn" not in panel._view().pane.value
