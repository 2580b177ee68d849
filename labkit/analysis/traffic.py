"""The bytes and the arithmetic of a call, as its kernels execute them. `work.py` has what the algorithm needs."""

from __future__ import annotations

from dataclasses import dataclass

from labkit.analysis.accesses import LOWERED, of_kernel
from labkit.analysis.indices import Sizes
from labkit.analysis.sites import Sites
from labkit.compiler import Compiled


@dataclass(frozen=True)
class Traffic:
    """`nbytes` go to and from global memory and images. `flops` is None if data decides how often a loop runs.

    Unless they are `exact`, they count a branch on data as taken, or come from a sample of the grid.
    """

    nbytes: int
    flops: int | None
    exact: bool


def executed(compiled: Compiled, sizes: Sizes = None) -> Traffic:
    module = compiled.trace[LOWERED]
    nbytes = flops = 0
    exact = known = True
    for kernel in module.kernels:
        sites = Sites(module, kernel, sizes)
        far = [a for a in of_kernel(module, kernel, sites, compiled.target) if a.scope != "local"]
        nbytes += sum(a.count * a.element_bytes for a in far)
        exact &= all(a.exact for a in far)
        known &= not any(a.open_ended for a in far)
        for place, each in (
            *((place, n) for (place, _), n in sites.flops.items()),
            *sites.matrix_flops.items(),
        ):
            runs, certain = place.runs()
            flops += runs * each
            exact &= certain or place.open_ended
            known &= not place.open_ended
    return Traffic(nbytes, flops if known else None, exact)
