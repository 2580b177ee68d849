"""Declares an array as one of vectors when every vector access to it is a whole, aligned element."""

from collections import defaultdict
from dataclasses import replace

from labkit.ir import algebra as alg
from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.dtypes import itemsize
from labkit.ir.expr import ONE, Buffer, Expr, Load
from labkit.ir.target import Target


def run(module: st.Module, target: Target) -> st.Module:
    everything = module.everything
    places: dict[Buffer, set[Load]] = defaultdict(set)
    for at in effects.accesses(everything):
        places[at.buffer].add(at)
    by_address = {at.buffer for at in effects.by_address(everything)}
    new: dict[Buffer, Buffer] = {}
    for buffer, found in places.items():
        lanes = max(at.lanes for at in found)
        # OpenCL can view any memory as vectors, so there this only tidies private arrays.
        needed = not target.language.pointers and buffer.scope != "texture" and itemsize(buffer.dtype) >= 4
        if lanes == 1 or not (needed or buffer.scope == "private") or buffer in by_address:
            continue
        extent = alg.product(buffer.shape) if buffer.scope == "global" else buffer.shape[-1]
        vectors = (at for at in found if at.lanes > 1 or buffer.scope != "private")
        whole = all(at.lanes == lanes and alg.multiple_of(at.args[-1], lanes) for at in vectors)
        if whole and alg.multiple_of(extent, lanes):
            last = alg.floordiv(extent, lanes)
            shape = (*buffer.shape[:-1], *([] if last is ONE else [last]))
            new[buffer] = buffer.but(lanes=lanes, shape=buffer.shape if buffer.scope == "global" else shape)
    if not new:
        return module

    def place(at: Load) -> Expr:
        """A whole vector has an index for each axis; one lane of it has one more."""
        buffer, last = new[at.buffer], at.args[-1]
        has_last = buffer.scope == "global" or len(buffer.shape) == len(at.args)
        element = [*at.args[:-1], *([alg.floordiv(last, buffer.lanes)] if has_last else [])]
        return Load(buffer, (*element, *([alg.mod(last, buffer.lanes)] if at.lanes == 1 else [])), at.lanes)

    module = module.map_bodies(lambda body: st.map_buffers(body, new, place))
    arrays = tuple(replace(a, buffer=new.get(a.buffer, a.buffer)) for a in module.arrays)
    return replace(module, arrays=arrays)
