"""`Panel`: what `lk.lab` returns."""

from __future__ import annotations

from functools import partial
from typing import Any

from labkit.arguments import Wait, checked
from labkit.kernel import Kernel
from labkit.runtime.measurement import Measurement
from labkit.scheduling.knobs import Setting, describe
from labkit.ui.actions import Actions
from labkit.ui.agenda import Agenda
from labkit.ui.background import BACKGROUND
from labkit.ui.model import Model
from labkit.ui.widget import PanelWidget


class Panel:
    """A live kernel. `kernel`, `knobs`, `source`, `measurement` and `trials` give what it shows."""

    def __init__(self, model: Model, timeout: float, alone: bool) -> None:
        self._model = model
        self._agenda = Agenda(model, timeout, alone)
        self._actions = Actions(self._agenda)
        self._widget: PanelWidget | None = None
        with model.changing():
            model.listeners.append(partial(BACKGROUND.wake, self._agenda))

    @property
    def knobs(self) -> Setting:
        return self._model.subject.setting

    @property
    def source(self) -> str:
        program = self._model.source.program
        return program.source if program else ""

    @property
    def measurement(self) -> Measurement | None:
        """That of `source`; None until it arrives."""
        result = self._model.snapshot().result
        return result.measurement if result else None

    @property
    def trials(self) -> list[Measurement]:
        """The latest measurement of each setting tried on this device, in the order made."""
        own = (entry.result.measurement for entry in self._model.snapshot().trials)
        return [m for m in own if m.device]  # a refused setting never reached one

    @property
    def kernel(self) -> Kernel:
        subject = self._model.subject
        return Kernel(subject.problem, subject.setting, subject.device)

    @property
    def draft(self) -> str | None:
        """The editor's text, built or not; else the newest edit that is kept for this kernel; else None."""
        now = self._model.snapshot()
        return next((draft.text for draft in (now.draft, *now.kept) if draft), None)

    def set(self, **knobs: Any) -> None:
        """Moves knobs, as the controls do."""
        with self._model.changing():
            self._model.move(knobs)

    @checked
    def edit(self, source: str) -> None:
        """Puts this text in the editor, and builds it."""
        with self._model.changing():
            self._model.open_editor()
            self._model.editing.put(source)
            self._model.build()

    @checked
    def wait(self, timeout: Wait | None = None) -> Measurement | None:
        """Blocks until the panel has caught up, and gives its measurement."""
        BACKGROUND.wait(self._agenda, timeout)
        return self.measurement

    def close(self) -> None:
        with self._model.changing():
            self._agenda.closed = True
            self._actions.stop()
            self._model.editing.drafts.open = ""
            if self._widget:
                self._widget.close()

    def __repr__(self) -> str:
        subject = self._model.subject
        title = f"{subject.problem.name}({describe(subject.setting)}) on {subject.target.name}"
        return f"<panel {title}: {self.measurement}>"

    def _ipython_display_(self) -> None:
        if self._agenda.closed:
            return print("This panel was closed. Call lk.lab again.")
        self._widget = self._widget or PanelWidget(self._actions)
        self._widget.show()
