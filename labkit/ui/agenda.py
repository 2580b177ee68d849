"""The slow work that a panel's state calls for. Each task files what it finds under the subject that it is of."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial

from labkit.errors import ignoring_refusals
from labkit.measuring.ceilings import ceilings
from labkit.measuring.features import tried_out
from labkit.measuring.session import Session
from labkit.measuring.store import Record
from labkit.measuring.sweeping import times_by_size
from labkit.runtime.devices import devices
from labkit.runtime.measurement import failure
from labkit.runtime.stopping import POLL_SECONDS, Stopped
from labkit.runtime.worker import device_lock
from labkit.scheduling.knobs import describe
from labkit.ui import markup, plots
from labkit.ui.ahead import Ahead
from labkit.ui.background import BACKGROUND, Task, Urgency
from labkit.ui.model import Model
from labkit.ui.snapshot import Result, Snapshot, Subject
from labkit.ui.survey import outcome_of
from labkit.ui.views import VIEWS

_PATIENCE = 1.5  # about what it costs to replace the worker and load its data again
_PAUSE = 0.5  # after which a person is taken to be reading, not dragging
# A measurement waits up to this long for the page to paint, and for a slider in motion to come to rest: a
# build for a value that is only passed would hold up both the page and the value that is wanted.
_SETTLING = 0.35


class Agenda:
    """Idle work is only for a panel that someone can see."""

    def __init__(self, model: Model, timeout: float, alone: bool) -> None:
        self.model = model
        self.timeout = timeout
        self.alone = alone
        self.seen = self.closed = False
        self.painting = False  # whether a page has yet to show the last move
        self.ahead = Ahead(timeout)
        self._sessions: dict[Hashable, Session] = {}
        self._histories: dict[Hashable, Iterator[Record]] = {}
        self._done: set[Hashable] = set()

    @property
    def halted(self) -> bool:
        return self.closed or self.model.stopped

    def session(self, subject: Subject) -> Session:
        key = subject.problem, subject.place
        if key not in self._sessions:
            self._sessions[key] = Session(subject.problem, subject.device, self.model.inputs)
        return self._sessions[key]

    # What is wanted

    def tasks(self) -> Iterator[Task]:
        if self.closed:
            return
        now = self.model.snapshot()
        view = VIEWS[now.view]
        if view.is_due(now) and not now.view_stopped:
            in_worker = view.in_worker(now)
            urgency = Urgency.AT_ONCE if view.pace == "quick" and not in_worker else Urgency.LATER
            yield Task(("view", view.key(now)), urgency, partial(self._draw, now), _PATIENCE * in_worker)
        if not self.alone:
            yield from self._once("devices", Urgency.LAST, self._list_devices)
        if not now.stopped:
            yield from self._about_the_source(now)
            if now.subject.runs and (view.measures or not self.alone):
                yield from self._on_the_device(now)

    def _once(
        self, key: Hashable, urgency: Urgency, work: Callable[[], object], **timing: float
    ) -> Iterator[Task]:
        """For work that the panel can do without. It is not tried again if it fails, unless it was stopped."""

        def run() -> None:
            stopped = False
            try:
                with ignoring_refusals():
                    work()
            except Stopped:
                stopped = True
            finally:
                self._done.update([] if stopped else [key])

        if key not in self._done:
            yield Task(key, urgency, run, **timing)

    def _about_the_source(self, now: Snapshot) -> Iterator[Task]:
        subject = now.subject
        if now.result and not now.source.program:
            suggest = partial(self._suggest, subject, now.result)
            yield from self._once(("fix", subject, now.result.made), Urgency.AT_ONCE, suggest)
        if self.seen and any(outlook.stale for outlook in now.outlooks.values()):
            yield Task(
                ("survey", subject),
                Urgency.IDLE,
                partial(self._survey, subject, now.choices["target"]),
                pause=_PAUSE,
            )

    def _on_the_device(self, now: Snapshot) -> Iterator[Task]:
        subject, result = now.subject, now.result
        for other in now.unmeasured:
            in_passing = self.model.step_seconds < _PAUSE and other not in self.ahead
            pause = _SETTLING * (self.painting or (self.seen and in_passing))
            yield Task(("measure", other), Urgency.VERDICT, partial(self._measure, other), _PATIENCE, pause)
        for swept in now.to_sweep:
            yield Task(("sweep", swept), Urgency.LATER, partial(self._sweep, swept), _PATIENCE)
        if not (result and now.source.program):
            return
        annotate = partial(self._annotate, subject, result)
        yield from self._once(("annotate", subject, result.made), Urgency.VERDICT, annotate)
        if (series := ("recall", replace(subject, typed=()))) not in self._done:
            yield Task(series, Urgency.LAST, partial(self._recall, series, subject), _PATIENCE)
        if not result.measurement.ok or self.alone:
            return
        if not result.stored and not now.tuning_now:
            with_numpy = partial(self._time_numpy, subject, result)
            yield from self._once(("numpy", subject, result.made), Urgency.LAST, with_numpy)
        if self.seen:
            timing = {"patience": _PATIENCE, "pause": _PAUSE}
            roofs = partial(self._find_ceilings, subject)
            yield from self._once(("ceilings", subject.place), Urgency.IDLE, roofs, **timing)
            for other in self.ahead.wanted(now, self.model.last_moved) if BACKGROUND.attended is self else ():
                measure = partial(self.ahead.measure, self.session(other), other, result)
                yield from self._once(("ahead", subject, other), Urgency.AHEAD, measure, **timing)

    # The work

    def _draw(self, now: Snapshot) -> None:
        view = VIEWS[now.view]
        drawing = view.drawn(now)
        with self.model.changing():
            self.model.drawings[now.view] = view.key(now), drawing

    def _list_devices(self) -> None:
        """Vulkan takes a moment to start, so the menu is filled afterwards."""
        found = [tried_out(device) for device in devices()]
        with self.model.changing():
            self.model.offer(found)

    def _suggest(self, subject: Subject, result: Result) -> None:
        if fix := subject.problem.accepted_nearby(subject.setting, subject.target):
            advised = replace(result.measurement, error=f"{result.measurement.error} Try {describe(fix)}.")
            with self.model.changing():
                self.model.amend(subject, result, measurement=advised, fix=fix)

    def _survey(self, subject: Subject, explained_for: str) -> None:
        survey, started = self.model.survey, time.monotonic()
        found = {}
        with device_lock(None):
            for other in survey.missing(subject, explained_for):
                found[other, explained_for] = outcome_of(other, explained_for)
                if time.monotonic() - started > POLL_SECONDS:
                    break
        with self.model.changing():
            survey.outcomes.update(found)

    def _measure(self, subject: Subject) -> None:
        model = self.model

        def left() -> bool:
            shown = (source.subject for source in (model.source, model.pinned) if source)
            gone = all((x.problem, x.place) != (subject.problem, subject.place) for x in shown)
            return gone or self.halted or BACKGROUND.exiting

        try:
            session = self.session(subject)
            job, again = session.job(subject.setting), subject in model.to_repeat
            filed = job.with_caches(subject.cold)
            known = None if again else session.stored(filed, self.timeout)
            ready = self.ahead.take(subject) if not (known or again) else None
            found = known or (ready and session.record(filed, ready, self.timeout))
            if found is None:
                session.prepare(job, left)  # the next setting needs it too, so a knob does not stop it
                if left() or all(task.key != ("measure", subject) for task in self.tasks()):
                    return
                if again:
                    session.forget_numpy()
                found = session.measure(job, self.timeout, subject.cold)
        except Stopped:
            raise
        except Exception as error:
            with model.changing():
                return model.deliver(subject, failure(error, subject.setting))
        with model.changing():
            model.shapes[subject] = job.shapes
            model.deliver(subject, found, stored=known is not None)

    def _annotate(self, subject: Subject, result: Result) -> None:
        """What a verdict shows beside the measurement, wherever that came from."""
        mismatch = result.measurement.mismatch
        if subject in self.model.shapes and not mismatch:
            return
        shapes = self.session(subject).job(subject.setting).shapes
        picture = (
            markup.picture(plots.png(plots.error_map(mismatch)), "Where the result is wrong")
            if mismatch
            else ""
        )
        with self.model.changing():
            self.model.shapes[subject] = shapes
            self.model.amend(subject, result, error_map=picture)

    def _time_numpy(self, subject: Subject, result: Result) -> None:
        session = self.session(subject)
        seconds = session.numpy_seconds(session.job(subject.setting))
        with self.model.changing():
            self.model.amend(subject, result, numpy_seconds=seconds)

    def _recall(self, series: Hashable, subject: Subject) -> None:
        """Each stored result is compiled to see that it still holds, so they are taken a few to a turn."""
        found, started = [], time.monotonic()
        self._done.add(series)  # nothing here asks whether it is still wanted
        with ignoring_refusals():
            if series not in self._histories:
                job = self.session(subject).job(subject.setting)
                filed = job.with_caches(subject.cold)
                self._histories[series] = self.session(subject).history(filed, listed=False)
            for record in self._histories[series]:
                found.append(record)
                if time.monotonic() - started > POLL_SECONDS:
                    self._done.discard(series)
                    break
        with self.model.changing():
            for record in found:
                self.model.deliver(subject.moved(record.knobs), record, stored=True)

    def _sweep(self, subject: Subject) -> None:
        found: list[tuple[int, float]] | str
        try:
            found = times_by_size(self.session(subject), subject.setting, self.timeout, subject.cold)
        except Stopped:
            raise
        except Exception as error:
            found = failure(error, {}).error or ""
        with self.model.changing():
            self.model.sweeps[subject] = found
            self.model.to_sweep = [other for other in self.model.to_sweep if other != subject]

    def _find_ceilings(self, subject: Subject) -> None:
        found = ceilings(subject.device)
        with self.model.changing():
            self.model.ceilings[subject.device] = found
