"""Whatever is done to a panel, and in whatever order results come, what it shows belongs together."""

import contextlib
import json
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from examples import doubled, vectorized
from hypothesis import given, settings
from hypothesis import strategies as some
from panels import Region, control, lines, regions, shown, type_in

import labkit as lk
from labkit.api import problem_of
from labkit.problems.base import DEFAULT_CHECK
from labkit.runtime.measurement import Measurement
from labkit.runtime.worker import Worker
from labkit.ui.actions import Actions
from labkit.ui.agenda import Agenda
from labkit.ui.background import BACKGROUND, Urgency
from labkit.ui.controls import place_name
from labkit.ui.drafts import Drafts, Owner
from labkit.ui.model import Model
from labkit.ui.snapshot import Subject

Y = doubled(64)
OWN = "__kernel void k(__global int *y) { y[get_global_id(0)] = width; }"
BUTTONS = ["Edit", "Build", "Back", "Restore", "Re-measure", "Best", "Stop", "Pin this setting"]
STEPS = some.one_of(
    some.tuples(some.just("move"), some.sampled_from([1, 2, 4, 3])),
    some.tuples(some.just("press"), some.sampled_from(BUTTONS)),
    some.tuples(some.just("press"), some.sampled_from(["Steps", "Compare", "History", "Memory"])),
    some.tuples(some.sampled_from(["type", "edit", "place", "cold", "go"]), some.integers(0, 5)),
    some.tuples(some.sampled_from(["begin", "begin", "finish", "finish", "finish"]), some.integers(0, 5)),
)


def widths(width=lk.knob(1, 2, 4, 3)):
    if width == 3:
        raise lk.ScheduleError("not three.")
    return vectorized(Y, width)


def stamp(source, device, cold):
    return f"<{zlib.crc32(source.encode())} on {device}, {cold}>"


class Person:
    """Works a model through its page. Background work is begun and finished when the test says."""

    def __init__(self, generated, folder, devices):
        own = lk.opencl(OWN, {"y": np.zeros(4, "int32")}, 4, knobs={"width": [1, 2, 4, 3]})
        start = Subject(problem_of(widths if generated else own), devices[0], False).moved({"width": 1})
        self.reopen = lambda: Drafts(folder, Owner("k", "", "", generated))
        self._model = Model(start, DEFAULT_CHECK, self.reopen(), "history", "")
        self._model.offer(devices)
        self._agenda = Agenda(self._model, 30, alone=False)
        self._actions = Actions(self._agenda)
        self.places, self.generated = [*devices, "nvidia"], generated
        self.begun, self.meanwhile = [], []
        self.owed = set()  # the last text of each editor that was typed in

    def send(self, label, **more):
        if (found := control(self, label)) and "disabled" not in found:
            self._actions.perform(json.loads(found["data-do"]) | more)

    def move(self, width):
        self.send("width", value=str(width))

    def press(self, label):
        self.send({"Back": "Back to generated" if self.generated else "Back to original"}.get(label, label))

    def type(self, number):
        if editor := regions(self)["code"]["editor"]:
            self.owed.discard(old := editor["draft"]["text"])
            self.owed.add(text := f"{old}\n// {number}")
            type_in(self, text)

    def edit(self, number):
        self.press("Edit")
        self.type(number)
        self.press("Build")

    def place(self, number):
        self.send("Device", value=place_name(self.places[number % len(self.places)]))

    def cold(self, number):
        self.send("Cold caches", value=str(bool(number % 2)))

    def go(self, number):
        if points := [x for x in shown(self, "view").having("dot") if "data-do" in x]:
            self._actions.perform(json.loads(points[number % len(points)]["data-do"]))

    def begin(self, _):
        self.begun += [task for task in self._agenda.tasks() if task.urgency <= Urgency.VERDICT]

    def finish(self, number):
        """The person's next step, if any is left, comes while the worker is measuring."""
        self.begin(None)
        if self.begun:
            self.begun.pop(number % len(self.begun)).run()

    def step(self):
        verb, argument = self.meanwhile.pop(0)
        getattr(self, verb)(argument)
        self.check()

    def measure(self, device, case, program, timeout, cold):
        if self.meanwhile and self.meanwhile[0][0] != "finish":
            self.step()
        return Measurement(
            "ok",
            1 + zlib.crc32(program.source.encode()) % 9,
            0,
            5,
            compared=stamp(program.source, device, cold),
        )

    def check(self):
        page, verdict = regions(self), shown(self, "verdict")
        place = next(x["text"] for x in shown(self, "tools").elements if "selected" in x)
        where = next(x for x in self.places if place_name(x) == place)
        cold, width = (
            "checked" in control(self, "Cold caches"),
            int(control(self, "width, as a number")["value"]),
        )
        editor = page["code"]["editor"]
        text = editor["draft"]["text"] if editor else "\n".join(lines(self))
        if self.generated and not editor:
            assert text.strip() == ("" if width == 3 else lk.source(widths(width), where).strip())
            assert f"width={width}" in verdict.having("subject")[0]["text"]
        if verdict.having("good"):
            if not self.generated:
                text = f'#define width {width}\n#line 1 "kernel.cl"\n{text}'
            elif editor and "\n// " in text[-6:]:
                text = f'#line 1 "kernel.cl"\n{text}'
            assert any(stamp(x, place, cold) in verdict for x in (text, f"{text}\n")), (text, verdict.text)
        view = shown(self, "view")
        if "lk-steps" in view.html and not view.having("stale"):
            assert f".split('i', {width}" in view
        offered = {draft.text for draft in self._model.snapshot().kept} | {editor and editor["draft"]["text"]}
        assert self.owed <= offered and self.owed <= {draft.text for draft in self.reopen().all()}
        assert "could not be drawn" not in view and not Region(page["verdict"]).having("warning")


@pytest.mark.parametrize("generated", [True, False], ids=["generated", "hand-written"])
@settings(max_examples=3 * settings.default.max_examples)
@given(some.lists(STEPS, min_size=15, max_size=40))
def test_what_is_shown_belongs_together_and_no_edit_is_lost(generated, vulkan, steps):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        person = Person(generated, folder, [lk.build(Y, name).device for name in (None, vulkan)])
        stack.enter_context(mock.patch.dict("os.environ", LABKIT_HOME=str(folder)))
        stack.enter_context(mock.patch.object(Worker, "measure", lambda _, *a, **k: person.measure(*a, **k)))
        stack.enter_context(mock.patch.object(Worker, "warm_up"))
        stack.enter_context(mock.patch.object(BACKGROUND, "attend"))
        person.meanwhile = list(steps)
        while person.meanwhile:
            person.step()
        person.press("Re-measure")
        for _ in range(20):
            person.finish(-1)
        person.check()
        assert "Measuring" not in shown(person, "verdict")
