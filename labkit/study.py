"""`Study`: the outcome of tuning."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from labkit.arguments import PathName, checked
from labkit.errors import LabkitError
from labkit.kernel import Kernel
from labkit.measuring import tables
from labkit.runtime.measurement import Measurement
from labkit.tuning.tuner import Tuner


class Study:
    """`trials` are the measurements, in the order made. `dropped` are the settings refused without a build."""

    def __init__(self, tuners: Sequence[Tuner]) -> None:
        self._tuners = tuners

    @property
    def trials(self) -> list[Measurement]:
        return [trial for tuner in self._tuners for trial in tuner.trials]

    @property
    def dropped(self) -> list[Measurement]:
        return [trial for tuner in self._tuners for trial in tuner.dropped]

    @property
    def by_device(self) -> dict[str, Study]:
        """A study for each model of device. Their times are never ranked together."""
        return {tuner.session.device._model: Study([tuner]) for tuner in self._tuners}

    def _only(self) -> Tuner:
        if len(self._tuners) > 1:
            raise LabkitError(
                "this study ran on several models of device. Choose one with study.by_device: "
                f"{list(self.by_device)}."
            )
        return self._tuners[0]

    @property
    def best(self) -> Kernel:
        session, best = self._only().session, self._only().best
        if best is None:
            failures = self.trials + self.dropped
            why = f"The first failure: {failures[0].error}" if failures else "No setting was allowed."
            raise LabkitError(f"no setting gave a right result, so there is no best. {why}")
        return Kernel(session.problem, best.knobs, session.device)

    @checked
    def export(self, path: PathName) -> Path:
        """Writes the trials to a .csv or .json file."""
        return tables.write(path, self.trials)

    @checked
    def plot(self, x: str | None = None, y: str | None = None) -> Any:
        """A figure: the best so far, a heat map of the knobs `x` and `y`, and which knobs matter."""
        return import_module("labkit.ui.plots").study_figure(self._only().trials, x, y)

    def __repr__(self) -> str:
        lines = []
        for tuner in self._tuners:
            timed = sum(trial.ok for trial in tuner.trials)
            counts = f"{timed} timed, {len(tuner.trials) - timed} failed, {len(tuner.dropped)} dropped"
            lines.append(f"<study on {tuner.session.device.name}: {counts}; best {tuner.best}>")
        return "\n".join(lines)
