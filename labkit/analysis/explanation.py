"""`Explanation`: what `lk.explain` returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from labkit.analysis.accesses import merged
from labkit.analysis.advice import cycles, findings
from labkit.analysis.facts import KernelFacts
from labkit.analysis.finding import Finding
from labkit.tracing.trace import Place

_WORTH_SAYING, _MOST_FINDINGS = 1.15, 3


class Analysis:
    """Every finding, with no step or knob to try. `cycles` is an estimate that ranks two schedules of one algorithm."""

    def __init__(self, launches: Sequence[KernelFacts]) -> None:
        self.accesses = [
            replace(a, count=round(a.count * facts.times), requests=a.requests * facts.times)
            for facts in launches
            for a in facts.accesses
        ]
        self.open_ended = any(facts.open_ended for facts in launches)
        found = [(facts, findings(facts)) for facts in launches]
        self.cycles = sum(cycles(facts, own) * facts.times for facts, own in found)
        total = sum(facts.least_cycles * facts.times for facts in launches)
        # A small kernel's faults count for less than a large one's, and those of its launches add up.
        alike: dict[tuple[str, str, str], list[Finding]] = {}
        for facts, own in found:
            share = facts.least_cycles * facts.times / total
            worst = {(facts.name, f.cause, f.array): f for f in sorted(own[::-1], key=lambda f: f.slowdown)}
            for key, f in worst.items():
                alike.setdefault(key, []).append(
                    replace(f, kernel=facts.name, slowdown=1 + (f.slowdown - 1) * share)
                )
        self.findings = [
            replace(max(own, key=lambda f: f.slowdown), slowdown=1 + sum(f.slowdown - 1 for f in own))
            for own in alike.values()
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

    `accesses` describes the reads, and the writes, of each array in global or local memory. For hand-written source,
    `coverage` says what was traced, and `untraced` why the accesses of some lines were not.
    """

    def __init__(
        self, analysis: Analysis, target: str, coverage: str = "", untraced: Mapping[Place, str] | None = None
    ) -> None:
        self._target = target
        self._unseen = analysis.open_ended and not coverage
        self.accesses = merged(analysis.accesses)
        self.findings = analysis.worst()
        self.coverage = coverage
        self.untraced = dict(untraced or {})

    def __repr__(self) -> str:
        ranked = [f"{n}. {finding}" for n, finding in enumerate(self.findings, 1)]
        unseen = " A loop that data or a `while` ends counts as one pass." * self._unseen
        lines = [f"On {self._target}:", *(ranked or [f"Nothing stands out.{unseen}"]), self.coverage]
        return "\n".join(filter(None, lines))
