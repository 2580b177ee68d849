"""What a panel shows at one moment. Source and result live in one object, so they cannot be mismatched."""

from __future__ import annotations

from dataclasses import dataclass

from labkit.ir.program import Program
from labkit.ir.target import Target
from labkit.measuring.session import Session
from labkit.problems.base import Problem
from labkit.runtime.measurement import Measurement
from labkit.scheduling.knobs import Setting


@dataclass
class State:
    """`session` is None for a target with no device. `program` is None if the setting was refused."""

    problem: Problem
    target: Target
    session: Session | None
    setting: Setting
    cold: bool
    program: Program | None = None
    measurement: Measurement | None = None
    numpy_seconds: float | None = None
    error_map: str = ""

    @property
    def source(self) -> str:
        return self.program.source if self.program else ""
