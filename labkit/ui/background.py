"""One thread that does every panel's slow work in turn, so that the notebook never waits for it."""

from __future__ import annotations

import atexit
import threading
import time
import traceback
from collections.abc import Callable, Hashable

from labkit.runtime.worker import SHARED_WORKER, Abandoned

# Work that has not stopped by then is waiting for another process, where it does no harm.
_SECONDS_TO_STOP = 10.0


class Background:
    """Work is keyed, and newer work replaces any under the same key that has not started."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[object, Hashable], tuple[int, Callable[[], None]]] = {}
        self._changed = threading.Condition()
        self.thread: threading.Thread | None = None
        self.running: tuple[object, Hashable] | None = None
        self.started = 0.0
        self.exiting = False
        self._long_work: dict[threading.Thread, threading.Event] = {}

    def submit(self, owner: object, key: Hashable, work: Callable[[], None], priority: int = 1) -> None:
        with self._changed:
            self._waiting[owner, key] = priority, work
            self._changed.notify_all()
            if self.thread is None:
                self.thread = threading.Thread(target=self._serve, name="labkit panels", daemon=True)
                self.thread.start()
                atexit.register(self._stop)

    def start_beside(self, work: Callable[[], None], stop: threading.Event) -> threading.Thread:
        """Runs long work in a thread of its own. `stop` is set when Python exits."""
        thread = threading.Thread(target=work, daemon=True)
        with self._changed:
            self._long_work = {t: event for t, event in self._long_work.items() if t.is_alive()}
            self._long_work[thread] = stop
            thread.start()
        return thread

    def _stop(self) -> None:
        """Python aborts if a daemon thread comes back from native code while it shuts down."""
        with self._changed:
            self.exiting = True
            self._changed.notify_all()
        for stop in self._long_work.values():
            stop.set()
        deadline = time.monotonic() + _SECONDS_TO_STOP
        for thread in filter(None, [self.thread, *self._long_work]):
            while thread.is_alive() and time.monotonic() < deadline:
                SHARED_WORKER.abandon(thread)
                thread.join(0.05)

    def forget(self, owner: object) -> None:
        with self._changed:
            self._waiting = {key: work for key, work in self._waiting.items() if key[0] is not owner}
            self._changed.notify_all()

    def wait(self, owner: object, timeout: float | None) -> bool:
        def idle() -> bool:
            keys = (self.running, *self._waiting)
            return self.exiting or all(key is None or key[0] is not owner for key in keys)

        with self._changed:
            return self._changed.wait_for(idle, timeout)

    def _serve(self) -> None:
        while True:
            with self._changed:
                self.running = None
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting or self.exiting)
                if self.exiting:
                    return
                self.running = min(self._waiting, key=lambda key: self._waiting[key][0])
                work, self.started = self._waiting.pop(self.running)[1], time.monotonic()
            try:
                work()
            except Abandoned:
                pass
            except Exception:  # one panel's fault must not stop the others
                traceback.print_exc()


BACKGROUND = Background()
