"""The search that a panel's Tune button runs, beside the panel's other work."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import partial

from labkit.measuring.session import Session
from labkit.runtime.measurement import failure
from labkit.tuning.studies import local_pool
from labkit.tuning.tuner import Budget, Tuner
from labkit.ui.background import BACKGROUND
from labkit.ui.model import Model
from labkit.ui.progress import status_of
from labkit.ui.snapshot import TuningStatus


def start_tuning(model: Model, session: Session, budget: Budget) -> Tuner:
    """At its end the panel goes to the best setting, unless someone has moved on meanwhile."""
    start, started = model.subject, time.time()

    def report(tuner: Tuner, finished: bool = False) -> None:
        with model.changing():
            for trial in tuner.trials:
                model.deliver(
                    replace(start, cold=False).moved(trial.knobs), trial, stored=trial.made < started
                )
            model.tuning = status_of(tuner, finished)
            editing = model.editing.draft and model.generated
            if finished and tuner.best and model.subject == start and not editing:
                model.move(tuner.best.knobs)

    def run() -> None:
        try:
            tuner.run(partial(local_pool, tuner))
            if not BACKGROUND.exiting:
                report(tuner, finished=True)
        except Exception as error:
            with model.changing():
                model.tuning = TuningStatus(f"Tuning failed: {failure(error, {}).error}", "bad", 0.0, False)

    tuner = Tuner(session, budget, report)
    report(tuner)
    BACKGROUND.start_beside(run, tuner.stop)
    return tuner
