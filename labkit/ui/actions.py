"""Turns what a person does in the page into changes of the model."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from labkit.errors import LabkitError
from labkit.scheduling.knobs import Knob
from labkit.tuning.tuner import Budget, Tuner
from labkit.ui.agenda import Agenda
from labkit.ui.background import BACKGROUND
from labkit.ui.controls import place_name
from labkit.ui.drafts import Draft
from labkit.ui.tuning import start_tuning
from labkit.ui.views.trials import DEFAULT_BUDGET


def _value(knobs: Mapping[str, Knob], name: str, text: str) -> Any:
    """One of a knob's values by its text; else a number that was typed; else the text, for the knob to judge."""
    values = knobs[name].values if name in knobs else ()
    for value in values:
        if str(value) == text:
            return value
    for kind in (float,) if any(isinstance(value, float) for value in values) else (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


class Actions:
    def __init__(self, agenda: Agenda) -> None:
        self.agenda = agenda
        self.model = agenda.model
        self._tuner: Tuner | None = None

    def perform(self, message: Mapping[str, Any]) -> None:
        """A message is made by `markup.action`. One from a page that has since changed may come to nothing."""
        if message["do"] != "hello" or BACKGROUND.attended is None or BACKGROUND.attended.halted:
            BACKGROUND.attend(self.agenda)
        with self.model.changing():
            if message["do"] not in ("hello", "near"):
                self.model.complaint = ""
            try:
                self._perform(message)
            except LabkitError as error:
                self.model.complaint = str(error)

    def stop(self) -> None:
        self.model.stop()
        if self._tuner and self.model.tuning and self.model.tuning.running:
            self._tuner.stop.set()

    def _perform(self, message: Mapping[str, Any]) -> None:
        model, now = self.model, self.model.snapshot()
        match message:
            case {"do": "hello" | "near"}:
                self.agenda.seen = True
            case {"do": "move", "name": name, "value": value}:
                model.move({name: _value(now.knobs, name, value)})
            case {"do": "set", "knobs": knobs}:
                model.move({name: _value(now.knobs, name, text) for name, text in knobs.items()})
            case {"do": "place", "value": value}:
                model.choose_place(next(place for place in now.places if place_name(place) == value))
            case {"do": "cold", "value": value}:
                model.set_cold(value == "True")
            case {"do": "go", "number": number}:
                model.return_to(number)
            case {"do": "best"} if now.best:
                model.return_to(now.best.number)
            case {"do": "again"}:
                model.measure_again()
            case {"do": "tune"} if not now.tuning_now:
                model.build()
                model.open_view("tuning")
                budget = Budget(float(now.choices.get("budget", DEFAULT_BUDGET)), timeout=self.agenda.timeout)
                self._tuner = start_tuning(model, self.agenda.session(model.subject), budget)
            case {"do": "stop"}:
                self.stop()
            case {"do": "view", "name": name}:
                model.open_view(name)
            case {"do": "choose", "name": name, "value": value}:
                model.choose(name, str(value))
            case {"do": "pin"}:
                model.pin()
            case {"do": "sweep"}:
                model.sweep()
            case {"do": "edit"}:
                model.open_editor()
            case {"do": "type", "draft": draft}:
                model.editing.type(Draft.read(draft))
            case {"do": "build"}:
                model.build()
            case {"do": "back"}:
                model.close_editor()
            case {"do": "restore" | "delete" as verb, "id": wanted}:
                for draft in (draft for draft in now.kept if draft.id == wanted):
                    (model.restore if verb == "restore" else model.editing.delete)(draft)
