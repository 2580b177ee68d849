"""The progress bar and live plot of a study."""

from __future__ import annotations

import time

import ipywidgets as widgets
from IPython.display import display

from labkit.runtime.measurement import duration
from labkit.scheduling.knobs import describe
from labkit.tuning.tuner import Tuner
from labkit.ui import markup, plots

_SECONDS_BETWEEN_PLOTS = 3.0


class Progress:
    def __init__(self, plot: bool = True) -> None:
        self.bar = widgets.FloatProgress(0, min=0, max=1)
        self.text = markup.Pane()
        self.plot = markup.Pane() if plot else None
        self.widget = widgets.VBox([self.bar, self.text, *filter(None, [self.plot])])
        self._drawn = 0.0

    def update(self, tuner: Tuner, finished: bool = False) -> bool:
        """Whether it is time to draw the plot again."""
        best = tuner.best
        right = best is not None and best.status == "ok"
        leader = ""
        if best:
            title = "Best" if right else f"Fastest, but {best.status}"
            leader = f" {title}: {duration(best.seconds or 0)} with {describe(best.knobs)}."
        elif finished:
            leader = " No setting gave a right result."
        stopped = tuner.stop.is_set()
        self.bar.value = 1.0 if finished and not stopped else tuner.progress
        ending = "success" if right and not stopped else "warning" if best or stopped else "danger"
        self.bar.bar_style = ending if finished else ""
        trials = f"{len(tuner.trials)} trial{'s' * (len(tuner.trials) != 1)}"
        counts = f"{trials}, and {len(tuner.dropped)} settings dropped without a build."
        heading = "" if not finished else "Stopped: " if stopped else "Done: "
        self.text.value = markup.paragraph(f"{heading}{counts}{leader}")
        if not finished and time.monotonic() - self._drawn < _SECONDS_BETWEEN_PLOTS:
            return False
        if self.plot and best:
            figure = plots.study_figure(tuner.trials)
            self.plot.value = markup.picture(plots.png(figure), "The best time so far")
        self._drawn = time.monotonic()
        return True


def shown() -> Progress:
    progress = Progress()
    display(progress.widget)  # type: ignore[no-untyped-call]
    return progress
