"""The panel: knobs, source, verdict and views, kept in step."""

from __future__ import annotations

import threading
import uuid
from functools import partial
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from labkit.arguments import Wait, checked
from labkit.backends.driver import Device
from labkit.backends.opencl.target import NAMED, opencl_devices, takes_opencl
from labkit.errors import LabkitError, ScheduleError, choices
from labkit.kernel import Kernel
from labkit.measuring.session import Session
from labkit.measuring.store import store
from labkit.measuring.verdicts import is_remembered
from labkit.problems.base import CheckOptions, Problem
from labkit.problems.edited import Editable, Edited
from labkit.runtime.devices import devices
from labkit.runtime.measurement import Measurement, failure, fastest
from labkit.runtime.worker import SHARED_WORKER, Abandoned
from labkit.scheduling.knobs import Knob, Setting, describe, settle
from labkit.ui import experiments, markup, plots, views
from labkit.ui.background import BACKGROUND
from labkit.ui.experiments import button
from labkit.ui.state import State
from labkit.ui.views import row

VIEWS: dict[str, type[views.View]] = {
    "history": experiments.History,
    "advice": views.Advice,
    "steps": views.Steps,
    "tiles": views.Tiles,
    "memory": views.Memory,
    "roofline": experiments.Roofline,
    "compare": experiments.Compare,
    "arguments": views.Arguments,
    "targets": views.OtherTarget,
    "sanitize": experiments.Sanitize,
    "tuning": experiments.Tuning,
}
_NEED_IR = ("advice", "steps", "tiles", "memory", "targets")
_PATIENCE = 1.5  # seconds for which a measurement that nobody waits for may hold the next one up


def _control(name: str, knob: Knob, value: Any) -> Any:
    values = knob.values if value in knob.values else (*knob.values, value)
    options = [(str(option), option) for option in values]
    if any(isinstance(option, str | bool) for option in values):
        layout = {"width": "auto", "margin": "2px 16px 2px 2px"}
        return widgets.Dropdown(options=options, value=value, description=name, layout=layout)
    return widgets.SelectionSlider(options=options, value=value, description=name, tooltip=name)


class Panel:
    """A live kernel. `kernel`, `knobs`, `source`, `measurement` and `trials` give what it shows."""

    def __init__(
        self,
        problem: Problem,
        where: Device | str,
        setting: Setting,
        options: CheckOptions,
        timeout: float,
        view: str,
        explain_for: str,
        alone: bool,
    ) -> None:
        if view not in VIEWS:
            raise LabkitError(f"there is no view {view!r}. {choices(view, VIEWS)}")
        self._problem = problem
        self._options = options
        self._timeout = timeout
        self._explain_for = explain_for
        self._alone = alone
        self._generated: tuple[Problem, Setting] | None = None
        self._draft: tuple[Setting | None, str] = None, ""  # an edit is kept when one goes back
        self._measuring: State | None = None
        self._lock = threading.RLock()
        self._tried: dict[tuple[Session | None, bool], dict[tuple[Any, ...], Measurement]] = {}
        self._sessions: dict[tuple[Problem, Device], Session] = {}
        self._views: dict[str, views.View] = {}
        self._quiet, self._closed, self._shown_source = False, False, ""
        self._name, self._snapshots = f"lk-snapshot-{uuid.uuid4().hex}", list[Any]()
        self._make_widgets(where, view)
        self._rebuild(setting)
        BACKGROUND.submit(self, "devices", self._list_devices, priority=2)

    # What a notebook can use

    @property
    def knobs(self) -> Setting:
        return dict(self._state.setting)

    @property
    def source(self) -> str:
        return self._state.source

    @property
    def measurement(self) -> Measurement | None:
        """That of the current setting; None until it arrives."""
        return self._state.measurement

    @property
    def trials(self) -> list[Measurement]:
        """The latest measurement of each setting tried on this device."""
        with self._lock:
            return list(self._tried.get((self._state.session, self._state.cold), {}).values())

    @property
    def kernel(self) -> Kernel:
        state = self._state
        return Kernel(state.problem, state.setting, experiments.session_of(state).device)

    def set(self, **knobs: Any) -> None:
        """Moves knobs, as the controls do."""
        with self._lock:
            self._rebuild(settle(self._problem.knobs(self._state.target), self._state.setting | knobs))

    @checked
    def wait(self, timeout: Wait | None = None) -> Measurement | None:
        """Blocks until the panel has caught up, and gives its measurement."""
        BACKGROUND.wait(self, timeout)
        return self.measurement

    def close(self) -> None:
        self._closed = True
        BACKGROUND.forget(self)
        self._cancel_stale_measurement()
        if isinstance(tuning := self._views.get("tuning"), experiments.Tuning) and tuning.tuner:
            tuning.tuner.stop.set()
        stack = [self._widget, *(view.widget for view in self._views.values())]
        while stack:
            stack += getattr(widget := stack.pop(), "children", ())
            widget.close()

    def __repr__(self) -> str:
        return f"<panel {self._title()}: {self.measurement}>"

    def _ipython_display_(self) -> None:
        show: Any = display
        show({**self._widget._repr_mimebundle_(), "text/plain": ""}, raw=True)
        self._snapshots.append(show(self._snapshot(), raw=True, display_id=True))

    # Widgets

    def _make_widgets(self, where: Device | str, view: str) -> None:
        self._picker = widgets.Dropdown(description="Device", layout={"width": "330px"})
        self._offer([where, *opencl_devices()], where)
        self._cold = widgets.Checkbox(False, description="Cold caches", indent=False)
        self._tune = button("Tune", self._toggle_tuning, "Search the knobs")
        self._edit = button("Edit this kernel", self._toggle_editing)
        self._apply = button("Build and run", self._apply_edit)
        self._again = button("Re-measure", lambda: self._update(again=True))
        self._best = button("Best", self._go_to_best, "Return to the best setting tried")
        self._tabs = widgets.ToggleButtons(options=[(name.capitalize(), name) for name in VIEWS], value=view)
        self._editor = widgets.Textarea(layout={"width": "auto"}).add_class("lk-editor")
        self._verdict, self._code = markup.Pane(), markup.Pane()
        self._controls: dict[str, Any] = {}
        self._offered: dict[str, tuple[Any, ...]] = {}
        self._knob_row, self._left, self._right = row(), widgets.VBox([self._code]), widgets.VBox()
        style = f"<style>.{self._name} {{ display: none; }}</style>"
        hidden = widgets.HTML(style, layout={"display": "none"})
        bar = row(self._picker, self._again, self._best, self._tune, self._edit, self._cold)
        columns = widgets.HBox([self._left, self._right]).add_class("lk-columns")
        below = [self._right] if self._alone else [bar, self._verdict, self._tabs, columns]
        self._widget = widgets.VBox([self._knob_row, *below, hidden]).add_class("lk-panel")
        self._picker.observe(lambda _: None if self._quiet else self._rebuild({}), "value")
        self._cold.observe(lambda _: self._update(), "value")
        self._tabs.observe(lambda _: None if self._quiet else self._redraw(), "value")

    def _offer(self, found: list[Device | str], chosen: Device | str) -> None:
        places = dict.fromkeys([*found, *NAMED])
        self._picker.options = [
            (f"{place}: source only" if isinstance(place, str) else str(place), place) for place in places
        ]
        self._picker.value = chosen

    def _list_devices(self) -> None:
        """Vulkan takes a moment to start, so its devices join the list afterwards."""
        found = [] if self._alone else devices()
        with self._lock:
            self._quiet = True
            self._offer([*found, self._picker.value], self._picker.value)
            self._quiet = False

    def _chosen(self) -> Setting:
        return {name: control.value for name, control in self._controls.items()}

    def _rebuild(self, setting: Setting) -> None:
        """Puts the controls to `setting`, after making them anew if the device or kernel has other knobs."""
        with self._lock:
            where = self._picker.value
            knobs = self._problem.knobs(NAMED[where] if isinstance(where, str) else where._target)
            offered = {name: (*knob.values, knob.default) for name, knob in knobs.items()}
            same = offered == self._offered and all(
                value in knobs[name].values for name, value in setting.items()
            )
            setting = settle(knobs, (self._chosen() if same else {}) | setting)
            self._quiet = True
            if not same:
                self._controls = {name: _control(name, knobs[name], setting[name]) for name in knobs}
                self._offered = offered
                self._knob_row.children = list(self._controls.values())
                for control in self._controls.values():
                    control.observe(lambda _: None if self._quiet else self._update(), "value")
            for name, control in self._controls.items():
                control.value = setting[name]
            self._show_tools(isinstance(where, Device), bool(knobs))
            self._quiet = False
            self._update()

    def _show_tools(self, on_device: bool, has_knobs: bool) -> None:
        handwritten = isinstance(self._problem, Editable)
        self._again.disabled = self._cold.disabled = not on_device
        self._tune.disabled = self._best.disabled = not (on_device and has_knobs)
        editing = self._editor in self._left.children
        action = "Show source" if editing else "Edit this kernel"
        self._edit.description = "Back to generated" if self._generated else action
        names = [name for name in VIEWS if not (handwritten and name in _NEED_IR) or self._alone]
        if names != [name for _, name in self._tabs.options]:
            opened = self._tabs.value
            self._tabs.options = [(name.capitalize(), name) for name in names]
            self._tabs.value = opened if opened in names else names[0]

    # Actions

    def _go_to_best(self) -> None:
        if best := fastest(self.trials):
            self.set(**best.knobs)

    def _toggle_tuning(self) -> None:
        self._tabs.value = "tuning"
        tuning = self._view()
        assert isinstance(tuning, experiments.Tuning)
        tuning.toggle()

    def _toggle_editing(self) -> None:
        state, setting = self._state, self._state.setting
        if self._editor in self._left.children:
            self._left.children = [self._code]
            if self._generated:
                self._draft = self._generated[1], self._editor.value
                (self._problem, setting), self._generated = self._generated, None
        elif isinstance(state.problem, Editable) or (state.program and takes_opencl(state.target)):
            if not isinstance(state.problem, Editable):
                self._problem = Edited(state.problem, setting, state.target)
                self._generated, setting = (state.problem, setting), {}
            assert isinstance(self._problem, Editable)
            earlier, draft = self._draft
            resumes = self._generated and earlier == self._generated[1]
            self._editor.value = draft if resumes else self._problem.text
            self._left.children = [self._editor, row(self._apply)]
        else:
            self._verdict.value = markup.verdict(None, "Only OpenCL that compiles can be edited")
            return
        self._rebuild(setting)

    def _apply_edit(self) -> None:
        assert isinstance(self._problem, Editable)
        self._problem = self._problem.with_text(self._editor.value)
        self._rebuild({})

    # From a setting to a result

    def _update(self, again: bool = False) -> None:
        """Shows the new source at once, and leaves the measuring to the background."""
        with self._lock:
            where, problem = self._picker.value, self._problem
            if isinstance(where, Device) and (problem, where) not in self._sessions:
                self._sessions[problem, where] = Session(problem, where, self._options)
            session = self._sessions.get((problem, where))
            target, setting = session.target if session else NAMED[where], self._chosen()
            state = self._state = State(problem, target, session, setting, self._cold.value)
            try:
                problem.take_inputs(state.target, self._options)
                state.program = problem.program(setting, state.target)
            except Exception as error:
                state.measurement = failure(error, setting)
                if isinstance(error, ScheduleError):
                    BACKGROUND.submit(self, "measure", partial(self._suggest, state, error), priority=0)
            if state.program:
                steps, before = state.program.line_steps, self._shown_source
                if state.source != before or not self._code.value:
                    self._code.value = markup.code(state.source, state.target.language.lexer, before, steps)
                self._shown_source = state.source
                known = self._tried.get((session, state.cold), {}).get(tuple(setting.items()))
                state.measurement = known if known and is_remembered(known) and not again else None
                if session and (not self._alone or VIEWS[self._tabs.value].measures):
                    measure = partial(self._measure, state, session, again)
                    BACKGROUND.submit(self, "measure", measure, priority=0)
                    self._cancel_stale_measurement()
            else:
                self._code.value = ""
            self._show(state)
            self._redraw()

    def _cancel_stale_measurement(self) -> None:
        """Abandons a long measurement of a setting that has been left behind."""
        started = BACKGROUND.started

        def abandon() -> None:
            still_running = BACKGROUND.running == (self, "measure") and BACKGROUND.started == started
            if still_running and (self._closed or self._measuring is not self._state):
                SHARED_WORKER.abandon(BACKGROUND.thread)

        if BACKGROUND.running == (self, "measure") and not BACKGROUND.exiting:
            timer = threading.Timer(_PATIENCE, abandon)
            timer.daemon = True
            timer.start()

    def _suggest(self, state: State, error: ScheduleError) -> None:
        suggestion = state.problem.with_suggestion(error, state.setting, state.target)
        state.measurement = failure(suggestion, state.setting)
        self._show(state)

    def _remember(self, state: State, result: Measurement) -> None:
        with self._lock:
            self._tried.setdefault((state.session, state.cold), {})[tuple(result.knobs.items())] = result

    def _has_left(self, session: Session | None) -> bool:
        return self._closed or BACKGROUND.exiting or self._state.session is not session

    def _measure(self, state: State, session: Session, again: bool) -> None:
        self._measuring = state
        first = (session, state.cold) not in self._tried
        stopped = partial(self._has_left, session)
        try:
            job = session.job(state.setting)
            result = state.measurement
            if result is None and not again:
                result = session.stored(job.with_cold_caches() if state.cold else job, self._timeout)
            if result is None:
                session.prepare(job, stopped)  # the next setting needs it too, so a knob does not stop it
                if state is not self._state:
                    return
                result = session.measure(job, self._timeout, state.cold, stopped)
            state.measurement = result
            self._remember(state, result)
            if result.mismatch:
                picture = plots.error_map(result.mismatch)
                state.error_map = markup.picture(picture, "Where the result is wrong")
            self._show(state)
            state.numpy_seconds = session.numpy_seconds(job, stopped)
            if first and not state.cold and not self._closed:
                BACKGROUND.submit(
                    self, ("history", session), lambda: self._recall(state, session.history(job)), priority=2
                )
        except Abandoned:
            return
        except Exception as error:
            state.measurement = state.measurement or failure(error, state.setting)
        self._show(state)
        if VIEWS[self._tabs.value].measures:
            self._redraw()

    def _recall(self, state: State, history: Any) -> None:
        """Adds stored measurements, one to a turn, so that a knob that moves meanwhile is not kept waiting."""
        found = next(history, None)
        if found is None:
            return self._redraw() if len(self.trials) > 1 and VIEWS[self._tabs.value].measures else None
        with self._lock:
            key, setting = (state.session, False), tuple(found.knobs.items())
            if setting not in (tried := self._tried.get(key, {})):
                self._tried[key] = {setting: found} | tried
        BACKGROUND.submit(self, ("history", state.session), lambda: self._recall(state, history), priority=2)

    def _title(self) -> str:
        state = self._state
        return f"{state.problem.name}({describe(state.setting)}) on {state.target.name}"

    def _snapshot(self) -> dict[str, str]:
        html = markup.snapshot(self._name, self._title(), self.measurement, self.source)
        return {"text/html": html, "text/plain": repr(self)}

    def _show(self, state: State) -> None:
        with self._lock:
            if state is not self._state or self._closed:
                return
            notes = list(filter(None, [store().trouble]))
            waiting = "Measuring…" if state.session else "Source only: choose a device to run it"
            verdict = markup.verdict(state.measurement, waiting, notes, state.numpy_seconds, state.error_map)
            self._verdict.value = verdict
            for handle in filter(None, self._snapshots if state.measurement or not state.session else ()):
                handle.update(self._snapshot(), raw=True)

    def _view(self) -> views.View:
        with self._lock:
            name = self._tabs.value
            if name not in self._views:
                self._views[name] = VIEWS[name](self)
            self._right.children = [self._views[name].widget]
            self._right.layout.flex = "1 1 100%" if name == "compare" else None
            hides_source = name == "compare" and self._editor not in self._left.children
            self._left.layout.display = "none" if hides_source else None
            return self._views[name]

    def _redraw(self) -> None:
        view = self._view()

        def draw() -> None:
            state = self._state
            try:
                if state.program is None and not view.measures:
                    raise LabkitError("This setting has no kernel.")
                with plots.DRAWING:
                    drawn = view.draw(state)
            except LabkitError as error:
                drawn = markup.paragraph(str(error)[0].upper() + str(error)[1:], muted=True)
            except Exception as error:
                drawn = markup.paragraph(f"This view could not be drawn: {failure(error, {}).error}")
            if state is self._state:
                view.pane.value = drawn

        if not self._closed:
            BACKGROUND.submit(self, "view", draw)
