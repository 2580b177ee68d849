"""The panel's behaviour, without a browser."""

import numpy as np
import pytest
from examples import doubled, vectorized

import labkit as lk
from labkit.runtime import devices
from labkit.runtime.worker import SHARED, Worker, device_lock
from labkit.ui.panel import VIEWS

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
    before, pid = first.wait(), SHARED.pid
    first._again.click()
    assert first.wait() is not before and lk.lab(doubled(7)).wait().ok and SHARED.pid == pid


def test_a_kernel_that_hangs_does_not_hold_up_the_next_setting():
    source = "__kernel void k(__global volatile int *y) { while (HANG && y[0] == 0) {} y[0] = 1; }"
    panel = lk.lab(
        lk.opencl(source, {"y": np.zeros(1, "int32")}, 1, knobs={"HANG": [1, 0]}), "cpu", timeout=600
    )
    assert panel.wait(3) is None
    panel.set(HANG=0)
    assert panel.wait(120).ok and [m.knobs for m in panel.trials] == [{"HANG": 0}]


def test_bad_inputs_and_a_failing_recipe_show_in_place():
    assert "float64" in lk.lab(widths, inputs={"x": np.ones(1000)}).wait().error
    assert "ZeroDivisionError" in lk.lab(lambda n=lk.knob(0): vectorized(Y, 4 // n)).wait().error


def test_with_no_device_it_still_shows_source(monkeypatch):
    monkeypatch.setattr(devices, "opencl_devices", dict)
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
