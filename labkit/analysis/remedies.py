"""Steps that may cure each cause, the likeliest first. They are guesses: many are refused, or do not help."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from labkit.analysis.accesses import Access
from labkit.analysis.advice import Finding
from labkit.analysis.warps import BANKS, WORD_BYTES, bank_cost
from labkit.compiler import Compiled
from labkit.errors import ignoring_refusals
from labkit.ir import effects
from labkit.ir.dtypes import itemsize
from labkit.ir.expr import Load, find
from labkit.ir.stmt import GROUP_AXES, LOCAL_AXES
from labkit.ir.symbol import fresh, label_of
from labkit.recipes.defaults import texel_axis
from labkit.schedules import Schedule
from labkit.scheduling.loops import Loop

Remedy = Callable[[], Schedule]
_GROUP_ITEMS, _VECTOR_BYTES = 256, 16


class _Remedies:
    """For one finding, in one stage of a schedule. Loops are named in the form that steps take."""

    def __init__(
        self, s: Schedule, stage: str, found: Finding, accesses: Sequence[Access], compiled: Compiled
    ) -> None:
        self.s, self.stage, self.array, self.target = s, s.plan.stages[stage], found.array, compiled.target
        self.accesses = [a for a in accesses if a.kernel == found.kernel]
        self.loops = dict(zip(s.loops(stage), self.stage.loops, strict=True))
        self.prefix = "" if s.plan.algorithm.output_names == (stage,) else f"{stage}."
        self.free = self.named(lambda loop: loop.is_plain and not loop.reduces and loop.extent != 1)
        self.sums = self.named(lambda loop: loop.is_plain and loop.reduces and loop.extent != 1)
        self.groups = self.named(lambda loop: loop.axis in GROUP_AXES)
        self.unbound = not any(loop.axis for loop in self.stage.loops)

    def named(self, wanted: Callable[[Loop], bool]) -> list[str]:
        return [name for name, loop in self.loops.items() if wanted(loop)]

    def longest(self, names: Sequence[str]) -> list[str]:
        return sorted(names, key=lambda name: -self.loops[name].var.extent.hi)[:1]

    def moving(self, array: str) -> list[str]:
        """The plain loops that run along an array's last axis."""
        places = [at.args for at in find(self.stage.definition.body, Load) if at.buffer.name == array]
        last = [at[-1] for at in (places or [self.stage.definition.axes]) if at]
        values = self.stage.loops.values
        names = {name for at in last for axis in at.vars if axis in values for name in values[axis].vars}
        return self.named(lambda loop: loop.is_plain and loop.var.name in names and loop.extent != 1)

    # Runs of steps

    def split(self, s: Schedule, loop: str, factor: int) -> tuple[Schedule, str, str]:
        taken, own = s.plan.stages[self.stage.name].loops.names, loop.removeprefix(self.prefix)
        outer, inner = fresh(f"{own}o", taken), fresh(f"{own}i", taken)
        return s.split(loop, factor, into=(outer, inner)), self.prefix + outer, self.prefix + inner

    def innermost(self, s: Schedule, *last: str) -> Schedule:
        names = s.loops(self.stage.name)
        order = [*(name for name in names if name not in last), *last]
        first = next((n for n, name in enumerate(names) if name != order[n]), None)
        return s if first is None else s.reorder(*order[first:])

    def spare(self, s: Schedule, axes: Sequence[str]) -> str:
        used = {loop.axis for loop in s.plan.stages[self.stage.name].loops}
        return next((axis for axis in axes if axis not in used), axes[0])

    def across_groups(self, s: Schedule, names: Sequence[str]) -> Schedule:
        if len(names) > 2:
            into = fresh("flat", s.plan.stages[self.stage.name].loops.names)
            s, names = s.fuse(*names[:-1], into=into), [self.prefix + into, names[-1]]
        return s.bind(dict(zip(reversed(names), GROUP_AXES, strict=False))) if names else s

    def vectorized(self, s: Schedule, loop: str, lanes: int) -> Schedule:
        if self.loops[loop].var.extent.hi <= lanes:
            return s.vectorize(loop)
        s, _, inner = self.split(s, loop, lanes)
        return s.vectorize(inner)

    def tiled(self, across: str, down: str, width: int, height: int) -> tuple[Schedule, str]:
        """A work-group for each tile. Gives the loop at which a tile starts, too."""
        s, row, y = self.split(self.s, down, height)
        s, column, x = self.split(s, across, width)
        rest = [name for name in self.free if name not in (across, down)]
        s = self.innermost(s, *rest, row, column, y, x, *self.sums)
        return self.across_groups(s, [*rest, row, column]).bind({y: "local.y", x: "local.x"}), column

    def staged(self, s: Schedule, arrays: Sequence[str], at: str, pad: int = 0, depth: int = 0) -> Schedule:
        """Through local tiles. With a `depth`, the longest sum takes that many passes from each."""
        if depth:
            s, at, _ = self.split(s, self.longest(self.sums)[0], depth)
        for array in arrays:
            if array == self.stage.name:
                s = s.cache_write(array, "local", at=at)
            else:
                s = s.cache_read(array, "local", at=at)
                s = s.pad_cache(array, pad) if pad else s
        return s

    def tiled_and_staged(
        self, arrays: Sequence[str], width: int, height: int, pad: int, depth: int
    ) -> Schedule:
        s, at = self.tiled(self.free[-1], self.free[-2], width, height)
        return self.staged(s, arrays, at, pad, depth)

    def summed_together(self, loop: str) -> Schedule:
        s = self.across_groups(self.s, self.free) if self.unbound else self.s
        if (extent := self.loops[loop].var.extent.hi) > _GROUP_ITEMS // 4:
            s, _, loop = self.split(
                s, loop, _GROUP_ITEMS if extent >= 4 * _GROUP_ITEMS else _GROUP_ITEMS // 4
            )
        return s.reduce_across(loop, self.spare(s, LOCAL_AXES))

    def summed_in_parts(self, loop: str) -> Schedule:
        """Each part takes every so many terms, so that neighbouring work-items read neighbours."""
        extent = self.loops[loop].var.extent.hi
        if self.target.gpu:
            s, _, part = self.split(self.s, loop, int(min(extent // 16 + 1, 1 << 15)))
        else:
            s, part, _ = self.split(self.s, loop, int(min(extent // 32 + 1, 1 << 12)))
        return s.partial(part)

    def blocked(self, rows: int, lanes: int) -> Schedule:
        """A block of results in registers."""
        s, _, y = self.split(self.s, self.free[-2], rows)
        s, _, x = self.split(s, self.free[-1], lanes)
        return self.innermost(s, *self.sums, y, x).unroll(y).vectorize(x)

    def unrolled(self, loop: str, copies: int) -> Schedule:
        s, _, inner = self.split(self.s, loop, copies)
        return self.innermost(s, *self.sums, inner, *self.named(lambda x: x.mode == "vector")).unroll(inner)

    def bound(self, loop: str, axes: Sequence[str], passes: int | None = None) -> Schedule:
        s = self.s
        if passes and self.loops[loop].var.extent.hi > passes:
            s, _, loop = self.split(s, loop, passes)
        return s.bind({loop: self.spare(s, axes)})

    def in_small_tiles(self, across: str, down: str) -> Schedule:
        s, _, y = self.split(self.s, down, 8)
        s, _, x = self.split(s, across, 8)
        return self.innermost(s, y, x).unroll(y, x)

    # The causes

    def bank_conflict(self) -> Iterator[Remedy]:
        own = [a for a in self.accesses if a.name == self.array]
        cache = next((c for c in self.s.plan.caches_in(self.stage.name) if c.name == self.array), None)
        if cache is None or not own[0].shape:
            return
        size, lanes = own[0].element_bytes, max(a.lanes for a in own)
        row = own[0].shape[-1] * size

        def cycles(pad: int) -> float:
            moved = ([at + at // row * (pad - cache.pad) * size for at in a.addresses] for a in own)
            return sum(a.requests * bank_cost(at, a.width)[0] for a, at in zip(own, moved, strict=True))

        if not cache.swizzle:
            for pad in sorted(range(0, BANKS * WORD_BYTES // size, lanes), key=cycles)[:2]:
                yield partial(self.s.pad_cache, self.array, pad)
            yield partial(self.s.swizzle_cache, self.array)
        if cache.order is None:
            yield partial(self.s.transpose_cache, self.array)

    def coalescing(self) -> Iterator[Remedy]:
        along = self.moving(self.array)
        for loop in along[-1:]:
            if loop in self.sums:
                yield partial(self.summed_together, loop)
            elif self.unbound:
                yield partial(self.innermost, self.s, loop, *self.sums)
            yield partial(self.vectorized, self.s, loop, self.lanes)
        depth = 32 if set(along) & set(self.sums) else 0
        for pad in (1, 0):
            if self.unbound and len(self.free) > 1:
                down = next((loop for loop in along if loop in self.free[:-1]), self.free[-2])
                yield partial(self.turned, down, pad, depth)
            for at in self.groups[-1:]:
                yield partial(self.staged, self.s, [self.array], at, pad, depth)

    def turned(self, down: str, pad: int, depth: int) -> Schedule:
        s, at = self.tiled(self.free[-1], down, 16, 16)
        return self.staged(s, [self.array], at, pad, depth)

    def reuse(self) -> Iterator[Remedy]:
        if len(self.free) > 1 and self.sums:
            yield partial(self.blocked, 4, self.lanes * (1 if self.target.gpu else 2))
        if not self.target.gpu:
            yield from self.latency()
            return
        reread = [a.name for a in self.accesses if a.scope == "global" and a.kind == "read" and a.reuse >= 8]
        is_long = any(self.loops[loop].var.extent.hi > 32 for loop in self.sums)
        for arrays in dict.fromkeys([(self.array,), tuple(dict.fromkeys(reread))]):
            if self.unbound and len(self.free) > 1:
                yield partial(self.tiled_and_staged, arrays, 32, 8, 0, 16 * is_long)
            for at in self.sums[:-1][:1] + self.groups[-1:]:
                yield partial(self.staged, self.s, arrays, at, 0, 16 * (is_long and at in self.groups))

    @property
    def lanes(self) -> int:
        own = (a.element_bytes for a in self.accesses if a.scope == "global" and a.kind == "read")
        if self.target.gpu:
            return max(_VECTOR_BYTES // min(own, default=itemsize(self.stage.definition.buffer.dtype)), 2)
        return max(self.target.vector_bytes // itemsize(self.stage.definition.buffer.dtype), 2)

    def vector_width(self) -> Iterator[Remedy]:
        for loop in self.free[-1:] + self.sums[-1:]:
            yield partial(self.vectorized, self.s, loop, self.lanes)
        for loop in self.sums[-1:] if self.target.gpu else ():
            yield partial(self.unrolled_sum, loop)

    def unrolled_sum(self, loop: str) -> Schedule:
        s, _, inner = self.split(self.s, loop, self.lanes)
        return s.unroll(inner)

    def too_few_groups(self) -> Iterator[Remedy]:
        for loop in self.longest(self.free) if not self.unbound else ():
            yield partial(self.bound, loop, GROUP_AXES)
        for loop in self.longest(self.sums):
            if self.target.gpu:
                yield partial(self.summed_together, loop)
            yield partial(self.summed_in_parts, loop)

    def small_groups(self) -> Iterator[Remedy]:
        for loop in self.free[-1:]:
            yield partial(self.bound, loop, LOCAL_AXES, max(self.target.warp, 64))
        for loop in self.sums[-1:]:
            yield partial(self.summed_together, loop)

    def stride(self) -> Iterator[Remedy]:
        for loop in self.moving(self.array)[-1:]:
            if loop in self.free and self.sums:
                yield partial(self.vectorized, self.s, loop, max(self.lanes, 16))
            elif loop in self.free[:-1]:
                yield partial(self.in_small_tiles, self.free[-1], loop)
            yield partial(self.innermost, self.s, loop)

    def latency(self) -> Iterator[Remedy]:
        for loop in reversed(self.free[-2:]):
            yield partial(self.unrolled, loop, 8)

    def spills(self) -> Iterator[Remedy]:
        if self.s.plan.registers:
            yield partial(self.s.limit_registers, 0)

    def texels(self) -> Iterator[Remedy]:
        if (axis := texel_axis(self.s.plan, self.stage)) and self.prefix + axis in self.free:
            yield partial(self.by_texel, self.prefix + axis)

    def by_texel(self, loop: str) -> Schedule:
        s, _, lane = self.split(self.s, loop, 4)
        return self.innermost(s, lane, *self.named(lambda x: x.mode == "vector")).unroll(lane)


_BY_CAUSE = {
    "bank conflict": _Remedies.bank_conflict,
    "coalescing": _Remedies.coalescing,
    "latency": _Remedies.latency,
    "reuse": _Remedies.reuse,
    "small groups": _Remedies.small_groups,
    "spills": _Remedies.spills,
    "stride": _Remedies.stride,
    "texels": _Remedies.texels,
    "too few groups": _Remedies.too_few_groups,
    "vector width": _Remedies.vector_width,
}


def remedies(
    s: Schedule, compiled: Compiled, found: Finding, accesses: Sequence[Access]
) -> Iterator[Schedule]:
    """`s` with more steps. Those that a step refuses at once are left out."""
    kernel = next(k for k in compiled.trace["nest"].kernels if label_of(k.name) == found.kernel)
    written = {buffer.name for buffer in effects.writes(kernel.body) if buffer.scope in ("global", "texture")}
    stage = next((stage.name for stage in s.plan.roots if stage.name in written), None)
    if stage is None or found.cause not in _BY_CAUSE:
        return
    for remedy in _BY_CAUSE[found.cause](_Remedies(s, stage, found, accesses, compiled)):
        made = None
        with ignoring_refusals():
            made = remedy()
        if made is not None and made is not s:
            yield made
