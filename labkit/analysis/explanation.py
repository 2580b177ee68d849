"""`Explanation`: what `lk.explain` returns."""

from __future__ import annotations

from collections.abc import Mapping

from labkit.analysis.accesses import accesses_of
from labkit.analysis.advice import KernelFacts, findings
from labkit.compiler import Compiled


class Explanation:
    """`findings` are ranked, each with a `cause`, `evidence`, `advice` and an estimated `slowdown`.

    `accesses` describes every read and write of global and local memory.
    """

    def __init__(self, compiled: Compiled, feedback: Mapping[str, Mapping[str, int]] | None = None) -> None:
        module, self._target = compiled.trace["barriers"], compiled.target
        self.accesses = accesses_of(compiled)
        registers = module.registers if self._target.ptx else None
        facts = []
        for kernel, launch in zip(module.kernels, compiled.program.launches, strict=True):
            own = [a for a in self.accesses if a.kernel == kernel.name]
            said = (feedback or {}).get(launch.kernel, {})
            facts.append(KernelFacts(kernel, own, self._target, registers, said))
        self.findings = findings(facts)

    def __repr__(self) -> str:
        ranked = [f"{n}. {finding}" for n, finding in enumerate(self.findings, 1)]
        return "\n".join([f"On {self._target.name}:", *(ranked or ["Nothing stands out."])])
