"""`Explanation`: what `lk.explain` returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from labkit.analysis.accesses import merged
from labkit.analysis.advice import cycles, findings
from labkit.analysis.facts import KernelFacts
from labkit.analysis.finding import Finding
from labkit.analysis.indices import Sizes
from labkit.compiler import Compiled
from labkit.ir.symbol import label_of

Feedback = Mapping[str, Mapping[str, int]] | None  # what the driver reports of each kernel that it has built
_WORTH_SAYING, _MOST_FINDINGS = 1.15, 3


class Analysis:
    """Every finding, with no step or knob to try. `cycles` is an estimate that ranks two schedules of one algorithm."""

    def __init__(self, compiled: Compiled, sizes: Sizes = None, feedback: Feedback = None) -> None:
        self.compiled = compiled
        launches = enumerate(compiled.program.launches)
        kernels = [KernelFacts(compiled, n, sizes, (feedback or {}).get(x.kernel, {})) for n, x in launches]
        self.accesses = [access for facts in kernels for access in facts.accesses]
        self.open_ended = any(facts.open_ended for facts in kernels)
        found = [(facts, findings(facts)) for facts in kernels]
        self.cycles = sum(cycles(facts, own) for facts, own in found)
        total = sum(facts.least_cycles for facts in kernels)
        # A small kernel's faults count for less than a large one's.
        self.findings = [
            replace(
                f,
                kernel=label_of(facts.kernel.name),
                slowdown=1 + (f.slowdown - 1) * facts.least_cycles / total,
            )
            for facts, own in found
            for f in own
        ]

    def worst(self) -> list[Finding]:
        """The few that are worth saying, each cause once."""
        ranked: dict[str, Finding] = {}
        for found in sorted(self.findings, key=lambda found: -found.slowdown):
            ranked.setdefault(found.cause, found)
        return [found for found in ranked.values() if found.slowdown >= _WORTH_SAYING][:_MOST_FINDINGS]

    def slowdown(self, like: Finding) -> float:
        """That of the same cause in the same kernel."""
        own = (f.slowdown for f in self.findings if (f.cause, f.kernel) == (like.cause, like.kernel))
        return max(own, default=1)


class Explanation:
    """`findings` are ranked, each with a `cause`, `evidence`, `advice` and an estimated `slowdown`.

    `accesses` describes the reads, and the writes, of each array in global or local memory.
    """

    def __init__(self, compiled: Compiled, feedback: Feedback = None, sizes: Sizes = None) -> None:
        self._analysis = Analysis(compiled, sizes, feedback)
        self.accesses = merged(self._analysis.accesses)
        self.findings = self._analysis.worst()

    def __repr__(self) -> str:
        ranked = [f"{n}. {finding}" for n, finding in enumerate(self.findings, 1)]
        unseen = " A loop that data or a `while` ends counts as one pass." * self._analysis.open_ended
        title = f"On {self._analysis.compiled.target.name}:"
        return "\n".join([title, *(ranked or [f"Nothing stands out.{unseen}"])])
