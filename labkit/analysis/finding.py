"""`Finding`: one reason why a kernel is slower than it could be."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from labkit.scheduling.knobs import describe
from labkit.tracing.trace import Place


@dataclass(frozen=True)
class Finding:
    """`steps` and `knobs` are changes that were applied and analysed again. `advice` ends with the steps."""

    cause: str
    evidence: str
    advice: str
    slowdown: float  # an estimate
    array: str = ""  # the one that it is about, if any
    kernel: str = ""
    steps: str = ""
    knobs: dict[str, Any] = field(default_factory=dict, hash=False)
    places: tuple[Place, ...] = ()  # in hand-written source: the file and the line

    def __str__(self) -> str:
        knobs = f" Try {describe(self.knobs)}." if self.knobs else ""
        at = "".join(f" at {name}{':' if name else 'line '}{line}" for name, line in self.places[:1])
        return (
            f"{self.cause}{at} (estimated {self.slowdown:.1f} x slower): {self.evidence} {self.advice}{knobs}"
        )
