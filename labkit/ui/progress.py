"""The progress bar and live plot of a study."""

from __future__ import annotations

import time

import ipywidgets as widgets
from IPython.display import display

from labkit.runtime.measurement import duration, fastest
from labkit.scheduling.knobs import describe
from labkit.tuning.tuner import Tuner
from labkit.ui import markup, plots

_SECONDS_BETWEEN_PLOTS = 3.0


class Progress:
    def __init__(self, plot: bool = True) -> None:
        self.bar, self.text, self.plot = (
            widgets.FloatProgress(0, min=0, max=1),
            markup.Pane(),
            markup.Pane() if plot else None,
        )
        self.widget = widgets.VBox([self.bar, self.text, *filter(None, [self.plot])])
        self._drawn = 0.0

    def update(self, tuner: Tuner, finished: bool = False) -> bool:
        """Whether it is time to draw the plot again."""
        best = fastest(tuner.trials)
        leader = f" Best: {duration(best.seconds or 0)} with {describe(best.knobs)}." if best else ""
        self.bar.value, self.bar.bar_style = (1.0, "success") if finished else (tuner.progress, "")
        counts = f"{len(tuner.trials)} trials, and {len(tuner.dropped)} settings dropped without a build."
        self.text.value = markup.paragraph(f"{'Done: ' * finished}{counts}{leader}")
        if not finished and time.monotonic() - self._drawn < _SECONDS_BETWEEN_PLOTS:
            return False
        if self.plot and best:
            self.plot.value = markup.picture(
                plots.png(plots.study_figure(tuner.trials)), "The best time so far"
            )
        self._drawn = time.monotonic()
        return True


def shown() -> Progress:
    progress = Progress()
    display(progress.widget)  # type: ignore[no-untyped-call]
    return progress
