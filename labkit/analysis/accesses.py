"""Every access that a kernel makes: how often, and where neighbouring work-items land."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np

from labkit.analysis.counting import count
from labkit.compiler import Compiled
from labkit.ir import algebra as alg
from labkit.ir import effects, proofs
from labkit.ir import stmt as st
from labkit.ir.dtypes import itemsize
from labkit.ir.evaluate import evaluate
from labkit.ir.expr import Call, Expr, Load, Name, Var, find
from labkit.ir.stmt import LOCAL_AXES, For, KernelFunction
from labkit.ir.target import Target
from labkit.lowering.passes import layout

SIZE = 1024  # what a size that is known only at run time is taken to be
SECTOR_BYTES, BANKS = 32, 32


@dataclass(frozen=True)
class AccessSite:
    """A read or write in the IR, with the loops and conditions around it."""

    at: Load
    kind: str
    loops: tuple[For, ...]
    tests: tuple[Expr, ...]


def sites(
    block: st.Block,
    functions: dict[str, st.Function],
    loops: tuple[For, ...] = (),
    tests: tuple[Expr, ...] = (),
) -> Iterator[AccessSite]:
    for stmt in block:
        written = stmt.to if isinstance(stmt, st.Store) else None
        for e in (*stmt.to.args, stmt.value) if isinstance(stmt, st.Store) else st.own_exprs(stmt):
            for node, facts in proofs.guarded(e, lambda node: isinstance(node, Load | Call)):
                if isinstance(node, Load):
                    yield AccessSite(node, "read", loops, tests + facts)
                elif isinstance(node, Call):
                    function = functions[node.function]
                    table: dict[Expr, Expr] = dict(zip(function.params, node.args, strict=True))
                    body = st.map_exprs(function.body, lambda e, table=table: alg.replace(e, table))  # type: ignore[misc]
                    yield from sites(body, functions, loops, tests + facts)
        if written:
            yield AccessSite(written, "write", loops, tests)
        match stmt:
            case For():
                yield from sites(stmt.body, functions, (*loops, stmt), tests)
            case st.If():
                yield from sites(stmt.body, functions, loops, (*tests, *alg.conjuncts(stmt.test)))
                yield from sites(stmt.otherwise, functions, loops, (*tests, alg.negate(stmt.test)))
            case st.Section():
                yield from sites(stmt.body, functions, loops, tests)
            case st.Repeat():
                yield from sites(stmt.body, functions, loops, (*tests, Name("again", "bool")))


@dataclass(frozen=True)
class Access:
    """`count` is elements over the whole launch. The rest describes one request by one warp in the middle of it.

    `transactions` are 32-byte sectors of global memory, or cycles of local memory; `ideal` is the fewest
    that could serve the same bytes. `stride` is the bytes between two passes of the innermost loop.
    """

    kernel: str
    name: str
    scope: str
    kind: str
    count: int
    exact: bool
    element_bytes: int
    lanes: int
    addresses: tuple[int, ...]
    transactions: int
    ideal: int
    stride: int | None
    in_flight: int  # bytes that one work-item asks for at once, counting unrolled loops
    shared: int  # uses that one load serves: the passes of vector and unrolled loops that do not move it
    reuse: float  # loads for each element of the buffer; of a local one, for each element stored

    @property
    def instructions(self) -> float:
        return self.count / (self.lanes * self.shared)

    @property
    def requests(self) -> float:
        return self.instructions / max(len(self.addresses), 1)

    @property
    def waste(self) -> float:
        return self.transactions / max(self.ideal, 1)


def extent_of(var: Var) -> int:
    return max(int(evaluate(var.extent, {}, SIZE)), 0)


def _bank_cycles(addresses: Sequence[int], width: int) -> tuple[int, int]:
    """Local memory serves 128 bytes a cycle, so a warp of wide accesses goes in halves or quarters."""
    together = max(BANKS * 4 // max(width, 4), 1)
    cycles = []
    for start in range(0, len(addresses), together):
        served = addresses[start : start + together]
        words = {address // 4 + n for address in served for n in range(max(width // 4, 1))}
        cycles.append(max(Counter(word % BANKS for word in words).values()))
    return sum(cycles), len(cycles)


def _sectors(addresses: Sequence[int], width: int) -> tuple[int, int]:
    spans = (range(a // SECTOR_BYTES, (a + width - 1) // SECTOR_BYTES + 1) for a in addresses)
    sectors = {sector for span in spans for sector in span}
    return len(sectors), -(-len(set(addresses)) * width // SECTOR_BYTES)


def _describe(
    site: AccessSite, kernel: KernelFunction, warp: dict[str, Any], target: Target, is_row: bool
) -> Access:
    at, size = site.at, itemsize(site.at.dtype)
    shape = [alg.index(int(evaluate(n, {}, SIZE))) for n in at.buffer.shape]
    texels = [alg.index(n) for n in (1, target.max_image[1], 4)]
    extents = texels if at.buffer.scope == "texture" else shape
    address = at.args[0] if at.buffer.scope == "global" else alg.flat(at.args, extents)
    variables = [b.var for b in kernel.grid] + [loop.var for loop in site.loops]
    loops = {var.name: extent_of(var) for var in variables}
    total, exact = count(loops, site.tests, SIZE)
    vector = next((loop.var for loop in site.loops if loop.mode == "vector"), None)
    lanes = 1
    if vector and alg.slope(address, vector.name) == 1:
        lanes = min(extent_of(vector), max(target.vector_bytes // size, 4))
    elif is_row:  # ldmatrix reads 8 elements from the address that each lane gives
        lanes, total = 8, 8 * total
    known = alg.all_of(test for test in site.tests if not test.reads)
    for attempt in (warp, {name: value if np.ndim(value) else 0 for name, value in warp.items()}):
        places, active, _ = np.broadcast_arrays(
            evaluate(address, attempt, SIZE), evaluate(known, attempt, SIZE), warp["#"]
        )
        if active.any():
            break
    addresses = tuple(int(place) * size for place in (places[active] if active.any() else places))
    found = (_bank_cycles if at.buffer.scope == "local" else _sectors)(addresses, lanes * size)
    moving = [b.var for b in kernel.grid if b.axis == "local.x"]
    moving += [x.var for x in site.loops if x.mode == "serial"]
    inner = vector if vector and vector.name in address.vars else moving[-1] if moving else None
    stride = None
    if inner is not None:
        stride = size * abs(int(evaluate(address, {inner.name: 1}, SIZE) - evaluate(address, {}, SIZE)))
    scattered = any(node.vars & {n for n, v in warp.items() if np.ndim(v)} for node in find(address, Load))
    at_once = [loop.var for loop in site.loops if loop.mode != "serial" and loop.var.name in address.vars]
    unrolled = math.prod(map(extent_of, at_once))
    tight = takewhile(lambda loop: loop.mode != "serial", reversed(site.loops))
    shared = math.prod(extent_of(loop.var) for loop in tight if loop.var.name not in address.vars) or 1
    reuse = total / shared / max(math.prod(int(n.hi) for n in shape), 1)
    return Access(
        kernel.name, at.buffer.name, at.buffer.scope, site.kind, total, exact and not scattered, size, lanes,
        addresses, *found, stride, unrolled * size, shared, reuse,
    )  # fmt: skip


def first_warp(kernel: KernelFunction, target: Target) -> dict[str, Any]:
    """The loop values of a warp in the middle group. "#" numbers its work-items."""
    items = np.arange(min(kernel.items, target.warp))
    ids = dict(zip(LOCAL_AXES[::-1], np.unravel_index(items, kernel.group_shape[::-1]), strict=True))
    values = {b.var.name: ids.get(b.axis, max(extent_of(b.var) - 1, 0) // 2) for b in kernel.grid}
    return {"#": items, **values}


def accesses_of(compiled: Compiled) -> list[Access]:
    """Those to global memory, images and local memory. Private arrays are taken to be registers."""
    module = layout.run(compiled.trace["barriers"], compiled.target)
    functions, found = {function.name: function for function in module.functions}, []
    for kernel in module.kernels:
        warp = first_warp(kernel, compiled.target)
        by_address = effects.by_address(kernel.body)
        own = [
            _describe(site, kernel, warp, compiled.target, site.at in by_address)
            for site in sites(kernel.body, functions)
            if site.at.buffer.scope != "private"
        ]
        stored = Counter[str]()
        for access in own:
            stored[access.name] += access.count * (access.kind == "write")
        for a in own:
            reuse = a.count / a.shared / max(stored[a.name], 1)
            found.append(replace(a, reuse=reuse) if a.scope == "local" else a)
    return found
