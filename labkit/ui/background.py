"""One thread that does every panel's slow work in turn, so that the notebook never waits for it."""

from __future__ import annotations

import threading
import time
import traceback
from collections.abc import Callable, Hashable


class Background:
    """Work is keyed, and newer work replaces any under the same key that has not started."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[object, Hashable], tuple[int, Callable[[], None]]] = {}
        self._changed = threading.Condition()
        self.thread: threading.Thread | None = None
        self.running: tuple[object, Hashable] | None = None
        self.started = 0.0

    def submit(self, owner: object, key: Hashable, work: Callable[[], None], priority: int = 1) -> None:
        with self._changed:
            self._waiting[owner, key] = priority, work
            self._changed.notify_all()
            if self.thread is None:
                self.thread = threading.Thread(target=self._serve, name="labkit panels", daemon=True)
                self.thread.start()

    def forget(self, owner: object) -> None:
        with self._changed:
            self._waiting = {key: work for key, work in self._waiting.items() if key[0] is not owner}
            self._changed.notify_all()

    def wait(self, owner: object, timeout: float | None) -> bool:
        def idle() -> bool:
            return all(key is None or key[0] is not owner for key in (self.running, *self._waiting))

        with self._changed:
            return self._changed.wait_for(idle, timeout)

    def _serve(self) -> None:
        while True:
            with self._changed:
                self.running = None
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting)
                self.running = min(self._waiting, key=lambda key: self._waiting[key][0])
                work, self.started = self._waiting.pop(self.running)[1], time.monotonic()
            try:
                work()
            except Exception:  # one panel's fault must not stop the others
                traceback.print_exc()


BACKGROUND = Background()
