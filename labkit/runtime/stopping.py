"""How slow work learns that nobody waits for it any more: a reference, a worker's reply, a device's lock."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

STOP: ContextVar[Callable[[], bool]] = ContextVar("stop", default=bool)
POLL_SECONDS = 0.05  # how often work that only waits asks


class Stopped(Exception):
    """The work was given up, because `STOP` said so."""


@contextmanager
def stopping_when(stopped: Callable[[], bool]) -> Iterator[None]:
    token = STOP.set(stopped)
    try:
        yield
    finally:
        STOP.reset(token)


def check_stop() -> None:
    if STOP.get()():
        raise Stopped
