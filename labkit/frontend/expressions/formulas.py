"""What an operation on whole tensors comes to, before it is made a stage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from labkit.ir.stmt import Requirement

# numpy's own way to do the same, for timing. It is given a function from a tensor or a size to its value.
Routine = Callable[[Callable[[Any], Any]], Any]


@dataclass(frozen=True, eq=False)
class Formula:
    op: str  # the stage's name, unless the user gives one
    shape: Sequence[Any]
    element: Callable[..., Any]
    loops: Sequence[str] | None = None
    numpy: Routine | None = None
    requirements: Sequence[Requirement] = ()  # of run-time sizes

    @property
    def loop_names(self) -> Sequence[str]:
        rank = len(self.shape)
        return self.loops or ("ij"[:rank] if rank <= 2 else [f"i{n}" for n in range(rank)])
