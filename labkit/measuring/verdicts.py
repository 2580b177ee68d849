"""What a measurement says about its kernel, as against the machine or the moment that it ran in."""

from __future__ import annotations

import re

from labkit.runtime.measurement import Measurement

# The version of the check. Raise it when a kernel could get another verdict than before: what is stored
# with another version is then checked again before it is trusted.
CHECK = 2

# A full disk or a lack of memory gives these statuses too, so they count only with a sign of the kernel's
# own doing: a signal that an instruction raises, or an error at a line of the source.
_EVIDENCE = {
    "crash": re.compile(r"\bSIG(SEGV|BUS|FPE|ILL|TRAP)\b"),
    "build error": re.compile(r"error\b.*:\d+:\d+|:\d+:\d+:.*\berror\b"),
}


def is_fault(measurement: Measurement) -> bool:
    """Whether the kernel itself failed."""
    if evidence := _EVIDENCE.get(measurement.status):
        return bool(evidence.search(measurement.error or ""))
    return measurement.status in ("wrong", "out of bounds", "flood")


def is_verdict(measurement: Measurement) -> bool:
    """Whether another try would be expected to end the same way."""
    return measurement.ok or is_fault(measurement)


def is_remembered(measurement: Measurement) -> bool:
    """A time-out is no verdict, but it is not worth waiting for again with the same limit."""
    return is_verdict(measurement) or measurement.status == "timeout"


def is_decisive(measurement: Measurement) -> bool:
    """Whether it shows the kernel to be right or wrong, and so overrules an earlier check of the same data."""
    return measurement.status == "ok" or is_fault(measurement)
