"""The views that show measurements, or make more of them."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets as widgets

from labkit.analysis.accesses import accesses_of
from labkit.errors import LabkitError
from labkit.measuring.ceilings import ceilings
from labkit.measuring.session import Session
from labkit.problems.base import CheckOptions
from labkit.runtime.measurement import Measurement, failure, fastest
from labkit.scheduling.knobs import Setting, describe
from labkit.tuning.studies import local_pool
from labkit.tuning.tuner import Budget, Tuner
from labkit.ui import markup, plots
from labkit.ui.background import BACKGROUND
from labkit.ui.progress import Progress
from labkit.ui.state import State
from labkit.ui.views import View

_MOST_POINTS = 200


def session_of(state: State) -> Session:
    if state.session is None:
        raise LabkitError("this view needs a device. Choose one above.")
    return state.session


def button(label: str, action: Any, tooltip: str = "") -> Any:
    made = widgets.Button(description=label, tooltip=tooltip)
    made.on_click(lambda _: action())
    return made


class History(View):
    measures = True

    settings: Sequence[Setting] = ()  # those of the points, by number

    def picked(self, number: int) -> None:
        if number < len(self.settings):
            self.panel.set(**self.settings[number])

    def numbered(self, shown: Sequence[Measurement], points: plots.Points) -> plots.Points:
        """New points are numbered last, since a click may come from the picture that was there before."""
        now = [m.knobs for m in shown]
        self.settings = [s for s in self.settings if s in now] + [s for s in now if s not in self.settings]
        return [points[now.index(setting)] for setting in self.settings]

    def draw(self, state: State) -> str:
        session_of(state)
        trials = self.panel.trials
        best = fastest(trials)
        shown = [m for n, m in enumerate(trials) if n >= len(trials) - _MOST_POINTS or m is best]
        picture, points = plots.history(shown, state.setting)
        points = self.numbered(shown, points)
        note = markup.paragraph("Click a point to return to its setting.", muted=True)
        return markup.picture(picture, "The time of each setting tried", points) + note


class Roofline(History):
    def draw(self, state: State) -> str:
        session = session_of(state)
        roofs = ceilings(session.device)
        shown = [m for m in self.panel.trials if m.seconds and m.flops][-_MOST_POINTS // 4 :]
        if not shown and state.measurement and state.measurement.gbps:
            return markup.paragraph(
                f"No arithmetic is counted for this kernel, so only the memory roof applies. It moves "
                f"{state.measurement.gbps:,.1f} GB/s; this device copies large arrays at "
                f"{roofs[0] / 1e9:,.1f} GB/s."
            )
        points = [((m.flops or 0) / self._bytes(state, m), m) for m in shown]
        picture, spots = plots.roofline(points, state.setting, *roofs)
        note = "Bytes are counted from the IR. A point above the slope is being served by a cache."
        drawn = markup.picture(picture, "Roofline", self.numbered(shown, spots))
        return drawn + markup.paragraph(note, muted=True)

    def _bytes(self, state: State, m: Measurement) -> float:
        try:
            found = accesses_of(state.problem.compiled(m.knobs, state.target))
        except LabkitError:
            found = []
        symbolic = any(scalar.is_size for scalar in state.program.scalars) if state.program else True
        counted = sum(a.count * a.element_bytes for a in found if a.scope != "local")
        return (counted if counted and not symbolic else m.nbytes) or 1


class Compare(View):
    measures = True

    def make_controls(self) -> list[Any]:
        self.pinned: State | None = None
        self.swept = ""
        self.sweeping = False
        sweep = button("Sweep the size", self.sweep, "Time both at several run-time sizes")
        return [button("Pin this setting", self.pin), sweep]

    def pin(self) -> None:
        self.pinned, self.swept = self.panel._state, ""
        self.panel._redraw()

    def sweep(self) -> None:
        self.sweeping = True
        self.panel._redraw()

    def _timings(self, state: State) -> list[tuple[int, float]]:
        session = session_of(state)
        sizes = [scalar.name for scalar in session.job(state.setting).program.scalars if scalar.is_size]
        given = session.job(state.setting).case.values
        all_given = sizes and all(name in given for name in sizes)
        if not all_given or state.problem.revision or not given[sizes[0]]:
            raise LabkitError(
                "Only a tensor expression with run-time sizes can be swept. Declare its extents with lk.size."
            )
        points = []
        for size in sorted({max(int(given[sizes[0]] * scale), 1) for scale in (1 / 8, 1 / 4, 1 / 2, 1, 2)}):
            options = CheckOptions(dict.fromkeys(sizes, size), session.options.rtol, session.options.atol)
            other = Session(state.problem, session.device, options)
            stopped = partial(self.panel._has_left, self.panel._state.session)
            job = other.job(state.setting).unranked("swept")
            result = other.recall_or_measure(job, self.panel._timeout, state.cold, stopped)
            points += [(size, result.seconds)] if result.seconds else []
        return points

    def draw(self, state: State) -> str:
        states = {"current": state} | ({"pinned": self.pinned} if self.pinned else {})
        if self.sweeping:
            self.sweeping = False
            try:
                series = {name: self._timings(s) for name, s in states.items()}
                self.swept = markup.picture(plots.sweep(series), "Time against size")
            except LabkitError as error:
                self.swept = markup.paragraph(str(error))
            self.swept_for = state
        swept = self.swept if self.swept and self.swept_for is state else ""
        if self.pinned is None:
            return markup.paragraph("Pin a setting, then move the knobs to see the two side by side.") + swept

        def side(name: str, own: State, other: State) -> str:
            title = f"{name}: {describe(own.setting)} on {own.target.name}{', cold' * own.cold}"
            source = markup.code(own.source, own.target.language.lexer, other.source)
            return markup.paragraph(title) + markup.verdict(own.measurement, "Not measured") + source

        return markup.pair(side("Pinned", self.pinned, state), side("Current", state, self.pinned)) + swept


class Sanitize(View):
    def draw(self, state: State) -> str:
        self.pane.value = markup.paragraph("Running under Oclgrind…", muted=True)
        report = state.problem.sanitize(state.setting, state.target, self.panel._options)
        notes = {line: f"{fault.kind}: {fault.message}" for fault in report.faults for line in fault.lines}
        found = [
            markup.finding(f"{f.kind.capitalize()} at line {' and '.join(map(str, f.lines))}", f.message)
            for f in report.faults[:5]
        ]
        head = "".join(found) or markup.paragraph("Oclgrind found no race and no overrun.")
        source = markup.code(report.source, notes=notes) if found else ""
        return head + markup.paragraph(report.coverage, muted=True) + source


class Tuning(View):
    measures = True

    def make_controls(self) -> list[Any]:
        self.tuner: Tuner | None = None
        self.thread: threading.Thread | None = None
        self.progress = Progress(plot=False)
        budgets = [(f"{n} s", n) for n in (10, 30, 60, 300, 1800)]
        self.seconds = widgets.Dropdown(options=budgets, value=30, description="Budget")
        self.axes = [self.watched(widgets.Dropdown(description=name)) for name in ("Across", "Down")]
        for control in (self.seconds, *self.axes):
            control.layout.width = "auto"
        return [self.seconds, *self.axes, self.progress.widget]

    def toggle(self) -> None:
        """Starts tuning, or stops it and keeps what it found."""
        if self.tuner and self.thread and self.thread.is_alive():
            return self.tuner.stop.set()
        state = self.panel._state
        session, budget = session_of(state), Budget(self.seconds.value, timeout=self.panel._timeout)
        self.tuner = Tuner(session, budget, partial(self._report, state))
        self.panel._tune.description = "Stop"
        self.thread = BACKGROUND.start_beside(partial(self._run, self.tuner, state), self.tuner.stop)

    def _report(self, state: State, tuner: Tuner) -> None:
        for trial in tuner.trials:
            self.panel._remember(replace(state, cold=False), trial)
        if self.progress.update(tuner):
            self.draw_now()

    def draw_now(self) -> None:
        """Draws between two timings, where it cannot disturb one."""
        self.pane.value = self.draw(self.panel._state)

    def _run(self, tuner: Tuner, state: State) -> None:
        try:
            tuner.run(partial(local_pool, tuner))
            if self.panel._closed or BACKGROUND.exiting:
                return
            self.progress.update(tuner, finished=True)
            if self.panel._state.session is state.session:
                self.panel._go_to_best()
            self.draw_now()
        except Exception as error:
            self.pane.value = markup.paragraph(f"Tuning stopped: {failure(error, {}).error}")
        finally:
            self.panel._tune.description = "Tune"

    def draw(self, state: State) -> str:
        names = [("automatic", ""), *((name, name) for name in state.setting)]
        for control in self.axes:
            if list(control.options) != names:
                control.options, control.value = names, ""
        if not state.setting:
            return markup.paragraph("This kernel has no knobs.")
        if not any(m.seconds for m in self.panel.trials):
            return markup.paragraph("Press Tune to search the knobs.")
        x, y = (control.value or None for control in self.axes)
        figure = plots.study_figure(self.panel.trials, x, y, width=5.2)
        return markup.picture(plots.png(figure), "Best so far, a heat map, and which knobs matter")
