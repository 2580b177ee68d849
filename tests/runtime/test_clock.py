"""A device's clock is compared with the host's. The stand-ins distort the readings of real devices."""

import random
import time

import numpy as np
import pytest

import labkit as lk
from labkit.backends import clock
from labkit.runtime.binding import bind, pack_scalars
from labkit.runtime.devices import pick
from labkit.runtime.direct import driver_for


def backend_with(distort, device=None):
    device = pick(device)

    class Distorted(type(driver_for(device))):
        def _stamps(self, work):
            start, end, tick = super()._stamps(work)
            return distort(start), distort(end), tick

    return Distorted(device)


def timed_run(driver):
    """The seconds that are reported, that the undistorted device counts, and that the host waited."""
    x = lk.tensor("x", 1 << 18)
    program = lk.build(lk.compute("y", 1 << 18, lambda i: x[i] * x[i]), driver.device)._program
    binding = bind(program, {"x": np.ones(1 << 18, "float32")}, driver.device._target)
    memory = {array.name: driver.allocate(array, binding) for array in program.arrays}
    run = driver.build(program), program, binding, memory, pack_scalars(program, binding, {})
    driver.seconds(driver.launch(*run))
    started = time.perf_counter()
    ticket = driver.launch(*run)
    for launch in driver.by_launch(ticket):
        driver.wait_until_running(launch)
    reported = driver.seconds(ticket)
    waited = time.perf_counter() - started
    start, end, tick = super(type(driver), driver)._stamps(ticket.work)
    return reported, (end - start) * tick, waited


def test_an_honest_clock_is_left_exactly_alone(device):
    reported, counted, _ = timed_run(backend_with(lambda ticks: ticks, device))
    assert reported == counted > 0


@pytest.mark.parametrize(
    "distort", [lambda ticks: ticks * 3 // 125, lambda ticks: ticks * 10], ids=["slow", "fast"]
)
def test_a_clock_at_the_wrong_rate_is_corrected(device, distort):
    reported, counted, _ = timed_run(backend_with(distort, device))
    assert reported == pytest.approx(counted, rel=0.15)


def test_the_host_times_a_device_whose_clock_stands_still(device):
    reported, counted, waited = timed_run(backend_with(lambda ticks: 0, device))
    assert 0 < counted <= reported <= waited


class Machine:
    """A host and a device in simulated time. Each command waits its turn, and so does its reply."""

    def __init__(self, shown, delay, seed):
        self.now, self.busy = 100.0, 0.0
        self.shown, self.delay, self.random = shown, delay, random.Random(seed)

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds + self.random.expovariate(1 / self.delay)

    def stamp(self):
        self.sleep(0)
        start = self.shown(self)
        self.now += 5e-6
        self.busy += 5e-6
        end = self.shown(self)
        self.sleep(0)
        return start, end


def corrections(monkeypatch, shown, delay):
    for seed in range(200):
        machine = Machine(shown, delay, seed)
        monkeypatch.setattr(clock, "time", machine)
        yield clock.correction(machine.stamp)


@pytest.mark.parametrize("delay", [2e-5, 2e-3, 0.1])
@pytest.mark.parametrize(
    "shown",
    [
        lambda machine: machine.now,
        lambda machine: machine.now * 1.01,
        lambda machine: machine.now // 0.0156 * 0.0156,
        lambda machine: machine.now + 3 * (machine.now > 100.004),
        lambda machine: machine.busy,
    ],
    ids=["true", "drifting", "coarse", "set once", "stops when idle"],
)
def test_a_busy_machine_does_not_make_an_honest_clock_look_wrong(monkeypatch, shown, delay):
    assert set(corrections(monkeypatch, shown, delay)) == {1.0}


@pytest.mark.parametrize(("delay", "error"), [(2e-5, 0.01), (2e-3, 0.05)])
def test_a_slow_clock_is_found_on_a_busy_machine(monkeypatch, delay, error):
    found = list(corrections(monkeypatch, lambda machine: machine.now * 3 / 125, delay))
    assert found == pytest.approx([125 / 3] * len(found), rel=error)
