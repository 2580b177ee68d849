"""The facts of a generated kernel, from its IR."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from labkit.analysis.accesses import LOWERED, of_kernel
from labkit.analysis.crowds import Crowds
from labkit.analysis.facts import Atomics, Idling, KernelFacts, RaggedLoop, Sum
from labkit.analysis.indices import Sizes
from labkit.analysis.sites import Sites
from labkit.compiler import Compiled
from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.dtypes import itemsize
from labkit.ir.expr import is_op
from labkit.ir.symbol import label_of
from labkit.lowering.limits import declared

Feedback = Mapping[str, Mapping[str, int]] | None  # what the driver reports of each kernel that it has built


def _updates(block: st.Block, loops: list[st.For]) -> Iterator[tuple[st.Store, list[st.For]]]:
    """Each step of a sum, with its loops."""
    for stmt in block:
        if isinstance(stmt, st.Store):
            if is_op(stmt.value, "accumulate") and stmt.to.buffer.scope != "local":
                yield stmt, loops
        elif isinstance(stmt, st.For | st.If | st.Section):
            yield from _updates(stmt.body, [*loops, stmt] if isinstance(stmt, st.For) else loops)


class CompiledFacts(KernelFacts):
    """A loop that only data can end counts once."""

    def __init__(self, compiled: Compiled, number: int, sizes: Sizes, feedback: Mapping[str, int]) -> None:
        self.target, self.feedback = compiled.target, feedback
        self._module = module = compiled.trace["barriers"]  # it still has the loops as they were scheduled
        self._kernel = kernel = module.kernels[number]
        self._sizes = sizes
        lowered = compiled.trace[LOWERED]
        self._sites = Sites(lowered, lowered.kernels[number], sizes)
        self._crowds = Crowds(self._sites, self.target.warp)
        self.name = label_of(kernel.name)
        self.items, self.groups = kernel.items, self._crowds.groups
        self.accesses = of_kernel(lowered, lowered.kernels[number], self._sites, self.target)
        self.open_ended = self._sites.open_ended
        self.flops = Counter[str]()
        for (place, dtype), each in self._sites.flops.items():
            self.flops[dtype] += place.runs()[0] * each
        self.matrix_flops = sum(place.runs()[0] * each for place, each in self._sites.matrix_flops.items())
        self.main_sum = self._main_sum()
        self.sums = self.main_sum is not None
        self.operations = max(self.flops.total(), 2 * self.main_sum.multiply_adds if self.main_sum else 0)
        self.synchronizes = effects.synchronizes(kernel.body)
        self.doubles_given = any(x.dtype == "float64" for x in module.arrays if x.role in ("input", "inout"))
        self.float64_advice = (
            "A Python float is a float64 here, as in Python: start from np.float32 values."
            if module.struct
            else "As in numpy, a Python float makes an integer a float64: convert it with .astype('float32')."
        )
        self.most_registers = module.registers if self.target.ptx else None
        self.private_bytes = [int(buffer.nbytes) for buffer in declared(kernel, "private") if buffer.shape]
        self.local_bytes = [int(buffer.nbytes) for buffer in declared(kernel, "local")]

    def _passes(self, loops: Iterable[st.For]) -> int:
        known = (loop for loop in loops if not (loop.stop and loop.stop.reads))
        return math.prod(self._sites.indices.extent(loop.var.extent) for loop in known)

    def _main_sum(self) -> Sum | None:
        if not (updates := list(_updates(self._kernel.body, []))):
            return None
        store, loops = max(updates, key=lambda update: self._passes(update[1]))
        return Sum(
            name=label_of(store.to.buffer.name),
            lanes=self._passes(loop for loop in loops if loop.mode == "vector"),
            element_bytes=itemsize(store.to.dtype),
            held=int(store.to.buffer.nbytes) if store.to.buffer.scope == "private" else 0,
            unrolled=any(loop.mode == "unroll" for loop in loops),
            multiply_adds=self.groups * self.items * sum(self._passes(own) for _, own in updates),
        )

    def atomics(self) -> Iterator[Atomics]:
        for site in (site for site in self._sites.accesses if site.kind == "update"):
            name = label_of(site.at.buffer.name)
            if own := next((a for a in self.accesses if (a.name, a.kind) == (name, "update")), None):
                yield Atomics(
                    own, site.place.runs()[0], *self._crowds.busiest(site, max(math.prod(own.shape), 1))
                )

    def idling(self) -> Idling:
        return Idling(*self._crowds.idle_cycles())

    def ragged(self) -> Iterator[RaggedLoop]:
        for loop, place in self._crowds.ragged():
            lengths = self._crowds.lengths(loop, place)
            is_unknown = bool(loop.stop and not self._crowds.is_known(loop.stop))
            yield RaggedLoop(bool(lengths or is_unknown) and self._crowds.differs_in_a_warp(loop), lengths)

    def elements_used(self, name: str) -> int:
        sites = Sites(self._module, self._kernel, self._sizes).accesses
        own = (site for site in sites if site.kind == "read" and label_of(site.at.buffer.name) == name)
        return sum(site.place.runs()[0] for site in own)


def facts_of(compiled: Compiled, sizes: Sizes = None, feedback: Feedback = None) -> list[KernelFacts]:
    launches = enumerate(compiled.program.launches)
    return [CompiledFacts(compiled, n, sizes, (feedback or {}).get(x.kernel, {})) for n, x in launches]
