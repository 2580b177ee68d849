"""Measures the settings that are one step away while a panel is idle, so that a step finds its verdict ready."""

from __future__ import annotations

import time

from labkit.measuring.session import Session
from labkit.runtime.measurement import Measurement
from labkit.runtime.stopping import STOP, check_stop
from labkit.runtime.worker import SHARED_WORKER, device_lock
from labkit.ui.snapshot import Result, Snapshot, Subject
from labkit.ui.survey import neighbours

_MOST_AHEAD = 16  # as many builds as a driver keeps
_SLOWEST = 0.5  # seconds for one run; beyond that, idle work would keep the device busy for minutes
_FRESH_SECONDS = 300  # after which a time is no longer shown as one just taken


class Ahead:
    """Nothing reaches History or the store until its setting is chosen. A failure is left to be found again."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._ready: dict[Subject, tuple[float, Measurement]] = {}

    def __contains__(self, subject: Subject) -> bool:
        made, _ = self._ready.get(subject, (None, None))
        return made is not None and time.monotonic() - made < _FRESH_SECONDS

    def take(self, subject: Subject) -> Measurement | None:
        return self._ready.pop(subject)[1] if subject in self else None

    def wanted(self, now: Snapshot, last_moved: str) -> list[Subject]:
        """One step of each knob, beginning with the one that was moved last."""
        if not now.result or (now.result.measurement.seconds or 0) > _SLOWEST:
            return []
        tried = {entry.subject for entry in now.timeline}
        movable = (name for name, outlook in now.outlooks.items() if not outlook.inert)
        names = sorted(movable, key=lambda name: name != last_moved)
        steps = (other for name in names for other in neighbours(now.subject, name, now.knobs[name], 1))
        return [other for other in steps if other not in tried][:_MOST_AHEAD]

    def measure(self, session: Session, subject: Subject, beside: Result) -> None:
        """A kernel that takes far longer than the one beside it is given up: it may never end."""
        with device_lock(None):
            job = session.job(subject.setting)
            if subject in self or session.stored(job.with_caches(subject.cold), self._timeout):
                return
            session.prepare(job, STOP.get())
        check_stop()
        timeout = min(1 + 10 * (beside.measurement.seconds or 0), self._timeout)
        found = SHARED_WORKER.measure_ahead(subject.device, job.case, job.program, timeout, subject.cold)
        if found and found.ok:
            self._ready[subject] = time.monotonic(), found
