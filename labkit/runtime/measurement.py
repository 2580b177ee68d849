"""The outcome of checking and timing one kernel."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from traceback import format_exception
from typing import Any

from labkit.errors import LabkitError, is_refusal


@dataclass(frozen=True)
class Measurement:
    """`status` is "ok", "inconclusive" or "unchecked" (the three that have a time), or says what went wrong:

    "wrong", "refused", "build error", "launch error", "crash", "timeout", "out of bounds" or "flood"; or
    "interrupted", if something outside the kernel stopped its measurement; or "internal error", if labkit failed.
    """

    status: str
    seconds: float | None = None  # the median
    spread: float | None = None  # the interquartile range
    runs: int = 0
    error: str | None = None
    knobs: dict[str, Any] = field(default_factory=dict)
    device: str = ""
    flops: float | None = None  # operations and bytes of one call, where they are known
    nbytes: float | None = None
    transfer_seconds: float | None = None  # to copy inputs in and results out; not part of `seconds`
    feedback: dict[str, dict[str, int]] = field(default_factory=dict)  # by kernel: registers, spills, ...
    mismatch: dict[str, Any] | None = field(default=None, repr=False)
    output: str = field(default="", repr=False)  # what the kernel and the driver printed
    compared: str = field(default="", repr=False)  # what the check compared, in words

    @property
    def ok(self) -> bool:
        return self.status in ("ok", "inconclusive", "unchecked")

    @property
    def gflops(self) -> float | None:
        return self.flops / self.seconds / 1e9 if self.flops and self.seconds else None

    @property
    def gbps(self) -> float | None:
        return self.nbytes / self.seconds / 1e9 if self.nbytes and self.seconds else None

    def __repr__(self) -> str:
        knobs = "".join(f", {name}={value!r}" for name, value in self.knobs.items())
        timing = None if self.seconds is None else f"{duration(self.seconds)} ± {duration(self.spread or 0)}"
        doubt = f". {self.error}" if self.ok and self.error else ""
        return f"<{self.status}: {timing or self.error}{knobs}{doubt}>"


def failure(error: Exception, knobs: dict[str, Any]) -> Measurement:
    """For a setting that raised before it could be measured."""
    text = str(error) if isinstance(error, LabkitError) else f"{type(error).__name__}: {error}"
    if is_refusal(error):
        return Measurement("refused", error=text, knobs=knobs)
    said = f"this is a fault in labkit, not in the kernel. Please report it. {text}"
    return Measurement("internal error", error=said, knobs=knobs, output="".join(format_exception(error)))


def rank(measurement: Measurement) -> tuple[bool, float]:
    """Orders timed measurements, best first. One that is not known to be right never beats one that is."""
    return measurement.status != "ok", measurement.seconds or 0


def fastest(trials: Iterable[Measurement]) -> Measurement | None:
    """The best of those that have a time."""
    return min((m for m in trials if m.ok), key=rank, default=None)


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.{3 if seconds * scale < 999 else 4}g} {unit}"
