"""Every access that a kernel makes: how often, and where neighbouring work-items land."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from labkit.analysis.indices import Sizes
from labkit.analysis.redundancy import Executed, remaining
from labkit.analysis.sites import Site, Sites
from labkit.analysis.warps import cost
from labkit.compiler import Compiled
from labkit.ir import algebra as alg
from labkit.ir.dtypes import itemsize
from labkit.ir.evaluate import evaluate
from labkit.ir.expr import Expr, Load, Name, walk
from labkit.ir.stmt import GROUP_AXES, LOCAL_AXES, KernelFunction, Module
from labkit.ir.symbol import label_of
from labkit.ir.target import Target
from labkit.tracing.trace import Place

LOWERED = "vectorize"  # the pass after which each access has its address and its width


@dataclass(frozen=True)
class Access:
    """`count` is the elements moved over the whole launch. The rest describes one request by one warp.

    `transactions` are 32-byte sectors of global memory, or cycles of local or constant memory; `ideal` is the fewest
    that could serve the same bytes. `stride` is the bytes between two passes of the innermost loop.
    """

    kernel: str
    name: str
    scope: str
    kind: str
    count: int
    exact: bool
    open_ended: bool  # it is in a loop that only data can end, so `count` may be far out
    shape: tuple[int, ...]  # as it is stored: that of an image is its height, its width and 4
    element_bytes: int
    lanes: int
    addresses: tuple[int, ...]  # none, if data decides where each work-item lands
    transactions: int
    ideal: int
    stride: int | None
    sweep: float  # the bytes from that loop's first pass to its last
    in_flight: int  # bytes that one work-item asks for at once, counting unrolled loops
    requests: float  # of warps, over the whole launch
    reuse: float  # this kind of access, for each element of the array; if it is local, for each one stored
    places: tuple[Place, ...] = ()  # in hand-written source: the file and the line

    @property
    def width(self) -> int:
        return self.lanes * self.element_bytes

    @property
    def instructions(self) -> float:
        return self.count / self.lanes

    @property
    def waste(self) -> float:
        return self.transactions / max(self.ideal, 1)

    @property
    def meetings(self) -> int:
        """The most work-items of the warp at one address."""
        return max(Counter(self.addresses).values(), default=1)

    @property
    def gap(self) -> int:
        """The usual bytes between neighbouring work-items that differ; 0 if they all share one address."""
        gaps = Counter(abs(b - a) for a, b in pairwise(self.addresses) if a != b)
        return gaps.most_common(1)[0][0] if gaps else 0

    @property
    def is_scattered(self) -> bool:
        """Whether no gap is usual, as where data gives the indices."""
        gaps = [abs(b - a) for a, b in pairwise(self.addresses) if a != b]
        return 4 * gaps.count(self.gap) < len(gaps)


def array_bytes(access: Access) -> int:
    return math.prod(access.shape) * access.element_bytes


def _warps(site: Site, items: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Loop values at which the site may run: in the middle group if possible, else at an end of the grid."""
    for group, loop_at in ((0.5, 0), (0.5, 0.5), (0, 0), (1, 0), (1, 1)):
        shares = ((loop, group if loop.mode in GROUP_AXES else loop_at) for loop in site.place.loops)
        yield {loop.var.name: int(max(loop.passes - 1, 0) * share) for loop, share in shares} | items


def _landings(
    site: Site, address: Expr, items: dict[str, Any], lanes: int, arrays: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The addresses of the fullest warp that is found, and its loop values."""
    known = alg.all_of(test for test in site.place.conditions if not test.reads)
    best: tuple[Any, dict[str, Any]] | None = None
    for warp in _warps(site, items):
        active = np.broadcast_to(evaluate(known, warp), lanes)
        if best is None or active.sum() > best[0].sum():
            best = active, warp
        if active.all():
            break
    assert best
    places = np.broadcast_to(evaluate(address, best[1], arrays=arrays), lanes)
    return places[best[0]] if best[0].any() else places, best[1]


def _stride(made: Executed, address: Expr, warp: dict[str, Any]) -> tuple[int | None, float]:
    """With the passes of its loop, the one that a CPU runs innermost: it takes work-items, and then groups, in turn."""
    order = {mode: n for n, mode in enumerate(("group.x", "local.x", "serial"))}
    loops = (loop for loop in made.place.loops if loop.mode in order and (loop.passes > 1 or loop.open_ended))
    moving = sorted(loops, key=lambda loop: order[loop.mode])
    if not moving:
        return None, 0
    first = {name: value[0] if np.ndim(value) else value for name, value in warp.items()}
    loop, name = moving[-1], moving[-1].var.name
    step = abs(int(evaluate(address, first | {name: first[name] + 1})) - int(evaluate(address, first)))
    return step, math.inf if loop.open_ended else loop.passes


def _storage(site: Site, module: Module, sites: Sites) -> tuple[tuple[int, ...], int]:
    """The shape that it is stored in, and the bytes of an element. A kernel sees every image as float32."""
    buffer = site.at.buffer
    if buffer.scope == "texture":
        array = next(array for array in module.arrays if array.buffer.name == buffer.name)
        assert array.packing
        return (*map(sites.indices.extent, array.packing.image(buffer.shape)), 4), itemsize(array.dtype)
    return tuple(map(sites.indices.extent, buffer.shape)), itemsize(buffer.dtype)


def _describe(made: Executed, module: Module, kernel: KernelFunction, sites: Sites, target: Target) -> Access:
    site, at = made.site, made.site.at
    shape, size = _storage(site, module, sites)
    address = at.args[0] if at.buffer.scope == "global" else alg.flat(at.args, map(alg.index, shape))
    lanes = min(kernel.items, target.warp)
    ids = dict(zip(LOCAL_AXES[::-1], np.unravel_index(range(lanes), kernel.group_shape[::-1]), strict=True))
    items = {loop.var.name: ids[loop.mode] for loop in sites.grid if loop.mode in ids}
    data = [node for node in walk(address, lambda node: node.reads) if isinstance(node, Load | Name)]
    scattered = any(isinstance(node, Name) or node.vars & items.keys() for node in data)
    # Runs that the inputs mark out are followed, if the inputs are at hand.
    in_a_run = any(loop.stop and alg.slope(address, loop.var.name) for loop in site.place.loops)
    if follows := in_a_run and all(
        isinstance(node, Load) and node.buffer.name in sites.arrays for node in data
    ):
        scattered = False
    places, warp = _landings(site, address, items, lanes, sites.arrays if follows else {})
    # Narrow elements are computed in 32 bits, so their vectors come in pieces. Those count as one request.
    pieces = math.gcd(made.adjacent, max(target.vector_bytes // (at.lanes * size), 1)) if size < 4 else 1
    width = pieces * at.lanes * size
    # Where data decides, the best is assumed: no finding rests on a guess.
    addresses = tuple(range(0, len(places) * width, width)) if scattered else tuple((places * size).tolist())
    scope = "constant" if module.is_constant(at.buffer) else at.buffer.scope
    transactions, ideal = cost(
        scope, addresses[:1] if scattered and scope == "constant" else addresses, width
    )
    runs, exact = made.place.runs()
    stride, passes = (None, 0) if data else _stride(made, address, warp)
    unrolled = math.prod(loop.passes for loop in made.place.loops if loop.mode == "unroll")
    return Access(
        kernel=label_of(kernel.name),
        name=label_of(at.buffer.name),
        scope=scope,
        kind=site.kind,
        count=runs * made.times * at.lanes,
        exact=exact,
        open_ended=made.place.open_ended,
        shape=shape,
        element_bytes=size,
        lanes=pieces * at.lanes,
        addresses=() if scattered else addresses,
        transactions=transactions,
        ideal=ideal,
        stride=None if stride is None else stride * size,
        sweep=stride * size * passes if stride else 0,
        in_flight=unrolled * made.times * at.lanes * size,
        requests=runs * made.times / pieces / len(addresses),
        reuse=0,
    )


def of_kernel(module: Module, kernel: KernelFunction, sites: Sites, target: Target) -> list[Access]:
    """One for each place in the source that runs."""
    return with_reuse([_describe(made, module, kernel, sites, target) for made in remaining(sites.accesses)])


def with_reuse(found: Sequence[Access]) -> list[Access]:
    """Of one launch."""
    totals = Counter[tuple[str, str]]()
    for a in found:
        totals[a.name, a.kind] += a.count
    elements = (totals[a.name, "write"] if a.scope == "local" else math.prod(a.shape) for a in found)
    pairs = zip(found, elements, strict=True)
    return [replace(a, reuse=totals[a.name, a.kind] / max(n, 1)) for a, n in pairs if a.count]


def accesses_of(compiled: Compiled, sizes: Sizes = None) -> list[Access]:
    """Those to global memory, images and local memory."""
    module = compiled.trace[LOWERED]
    each = (of_kernel(module, k, Sites(module, k, sizes), compiled.target) for k in module.kernels)
    return [access for own in each for access in own]


def merged(accesses: Iterable[Access]) -> list[Access]:
    """One for each kernel, array and kind. It has the pattern that costs the most in all."""
    alike: dict[tuple[str, str, str], list[Access]] = defaultdict(list)
    for a in accesses:
        alike[a.kernel, a.name, a.kind].append(a)
    rows = []
    for own in alike.values():
        costs = Counter[tuple[int, int]]()
        for a in own:
            costs[a.lanes, a.transactions] += math.ceil(a.requests * a.transactions)
        main = max(own, key=lambda a: (costs[a.lanes, a.transactions], a.count))
        rows.append(
            replace(
                main,
                count=sum(a.count for a in own),
                requests=sum(a.requests for a in own),
                exact=all(a.exact for a in own),
                open_ended=any(a.open_ended for a in own),
                places=tuple(dict.fromkeys(place for a in (main, *own) for place in a.places)),
            )
        )
    return rows


def summary(compiled: Compiled, sizes: Sizes = None) -> list[Access]:
    return merged(accesses_of(compiled, sizes))
