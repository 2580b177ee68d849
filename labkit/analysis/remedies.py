"""Steps that may cure each cause, the likeliest first. They are guesses: many are refused, or do not help."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal

from labkit.analysis.advice import reread
from labkit.analysis.explanation import Analysis
from labkit.analysis.finding import Finding
from labkit.analysis.warps import BANKS, WORD_BYTES, bank_cost
from labkit.compiler import Compiled
from labkit.errors import ignoring_refusals
from labkit.ir import algebra as alg
from labkit.ir import effects
from labkit.ir.dtypes import itemsize
from labkit.ir.expr import Load, find
from labkit.ir.stmt import GROUP_AXES, LOCAL_AXES
from labkit.ir.symbol import fresh, label_of
from labkit.ir.target import Target
from labkit.recipes.defaults import texel_axis
from labkit.schedules import Schedule
from labkit.scheduling.loops import Loop

Remedy = Callable[[], Schedule]
_GROUP_ITEMS, _FEWEST_ITEMS, _TILE, _VECTOR_BYTES = 256, 64, 16, 16
_VALUES_A_COPY = 16384
_MOST_STAGED_TERMS = 128  # of a sum that one tile serves


class _Remedies:
    """For one finding, in one stage of a schedule. Loops are named in the form that steps take."""

    def __init__(self, s: Schedule, stage: str, found: Finding, analysis: Analysis, target: Target) -> None:
        self.s = s
        self.stage = s.plan.stages[stage]
        self.array = found.array
        self.target = target
        self.accesses = [a for a in analysis.accesses if a.kernel == found.kernel]
        self.loops = dict(zip(s.loops(stage), self.stage.loops, strict=True))
        self.prefix = "" if s.plan.algorithm.output_names == (stage,) else f"{stage}."
        self.free = self.named(
            lambda loop: loop.is_plain and not (loop.reduces or loop.scans) and loop.extent != 1
        )
        self.sums = self.named(lambda loop: loop.is_plain and loop.reduces and loop.extent != 1)
        self.groups = self.named(lambda loop: loop.axis in GROUP_AXES)
        self.terms = min(math.prod(self.loops[name].var.extent.hi for name in self.sums), 1 << 31)
        self.unbound = not any(loop.axis for loop in self.stage.loops)

    def named(self, wanted: Callable[[Loop], bool]) -> list[str]:
        return [name for name, loop in self.loops.items() if wanted(loop)]

    def longest(self, names: Sequence[str]) -> list[str]:
        return sorted(names, key=lambda name: -self.loops[name].var.extent.hi)[:1]

    def moving(self, array: str) -> list[str]:
        """The plain loops that run along an array's last axis."""
        places = [at.args for at in find(self.stage.definition.body, Load) if at.buffer.name == array]
        last = [at[-1] for at in ([self.stage.definition.axes] if array == self.stage.name else places) if at]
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

    def across_groups(self, s: Schedule, names: Sequence[str], items: Sequence[str] = ()) -> Schedule:
        if len(names) > 2:
            s, flat = self.fused(s, names[:-1])
            names = [flat, names[-1]]
        axes = (*GROUP_AXES[: len(names)][::-1], *LOCAL_AXES[: len(items)][::-1])
        return s.bind(dict(zip((*names, *items), axes, strict=True))) if axes else s

    def fused(self, s: Schedule, names: Sequence[str]) -> tuple[Schedule, str]:
        into = fresh("flat", s.plan.stages[self.stage.name].loops.names)
        return (s.fuse(*names, into=into), self.prefix + into) if names[1:] else (s, names[0])

    def inner(self, s: Schedule, loop: str, passes: int) -> tuple[Schedule, str]:
        """A loop of at most so many passes: this one, or its inner part."""
        if self.loops[loop].var.extent.hi <= passes:
            return s, loop
        s, _, inner = self.split(s, loop, passes)
        return s, inner

    def vectorized(self, loop: str, lanes: int) -> Schedule:
        s, loop = self.inner(self.s, loop, lanes)
        return s.vectorize(loop)

    def tiled(self, across: str, down: str) -> tuple[Schedule, str]:
        """A work-group for each tile. Gives the loop at which a tile starts, too."""
        s, row, y = self.split(self.s, down, _TILE)
        s, column, x = self.split(s, across, _TILE)
        rest = [name for name in self.free if name not in (across, down)]
        s = self.innermost(s, *rest, row, column, y, x, *self.sums)
        return self.across_groups(s, [*rest, row, column], [y, x]), column

    def staged(self, arrays: Sequence[str], depth: int, down: str | None = None) -> Schedule:
        """Through local tiles. With a `depth`, each serves that many terms, or some passes of the outer sum.

        A stage that binds no loop first gets tiles of results, along its last loop and `down`.
        """
        s, at = self.tiled(self.free[-1], down) if down else (self.s, self.groups[-1])
        inner = math.prod(self.loops[name].var.extent.hi for name in self.sums[1:])
        if depth and inner > 1:  # a barrier for every few terms would cost more than the tile saves
            passes = 1 << int(_MOST_STAGED_TERMS // inner // 2).bit_length()
            s, at, _ = self.split(s, self.sums[0], passes) if passes > 1 else (s, self.sums[0], "")
        elif depth:
            s, at, _ = self.split(s, self.sums[0], depth)
        for array in arrays:
            s = (s.cache_write if array == self.stage.name else s.cache_read)(array, "local", at=at)
        return s

    def summed_together(self, loop: str) -> Schedule:
        s = self.across_groups(self.s, self.free) if self.unbound else self.s
        is_long = self.loops[loop].var.extent.hi >= 4 * _GROUP_ITEMS
        s, loop = self.inner(s, loop, _GROUP_ITEMS if is_long else _FEWEST_ITEMS)
        return s.reduce_across(loop, self.spare(s, LOCAL_AXES))

    def summed_in_parts(self, interleaved: bool) -> Schedule:
        """A part takes a run of the terms or, so that neighbouring work-items read neighbours, every so many."""
        s, loop = self.fused(self.s, self.sums)
        factor = 1 << int(min(self.terms // 32, 1 << 16 if interleaved else 1 << 12)).bit_length()
        s, outer, inner = self.split(s, loop, factor)
        return s.partial(inner if interleaved else outer)

    def blocked(self, rows: int, lanes: int) -> Schedule:
        """A block of results in registers."""
        s, y = self.inner(self.s, self.free[-2], rows)
        s, x = self.inner(s, self.free[-1], lanes)
        return self.innermost(s, *self.sums, y, x).unroll(y).vectorize(x)

    def unrolled(self, loop: str, copies: int) -> Schedule:
        s, inner = self.inner(self.s, loop, copies)
        return self.innermost(s, *self.sums, inner, *self.named(lambda x: x.mode == "vector")).unroll(inner)

    def across_items(self, loop: str) -> Schedule:
        s, loop = self.inner(self.s, loop, _FEWEST_ITEMS)
        return s.bind({loop: self.spare(s, LOCAL_AXES)})

    def in_small_tiles(self, across: str, down: str) -> Schedule:
        s, y = self.inner(self.s, down, 8)
        s, x = self.inner(s, across, 8)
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
            yield partial(self.vectorized, loop, self.lanes)
        down = next((loop for loop in along if loop in self.free[:-1]), None)
        yield from self.through_tiles([self.array], 2 * _TILE if set(along) & set(self.sums) else 0, down)

    def through_tiles(self, arrays: Sequence[str], depth: int, down: str | None = None) -> Iterator[Remedy]:
        if self.groups:
            yield partial(self.staged, arrays, depth)
        elif self.unbound and len(self.free) > 1:
            yield partial(self.staged, arrays, depth, down or self.free[-2])

    def reuse(self) -> Iterator[Remedy]:
        if len(self.free) > 1 and self.sums:
            yield partial(self.blocked, 4, self.lanes * (1 if self.target.gpu else 2))
        if not self.target.gpu:
            yield from self.latency()
            return
        cached = {cache.tensor for cache in self.s.plan.caches_in(self.stage.name) if cache.scope == "local"}
        arrays = list(dict.fromkeys(a.name for a in reread(self.accesses) if a.name not in cached))
        yield from self.through_tiles(arrays, _TILE if self.terms > _MOST_STAGED_TERMS else 0)

    @property
    def lanes(self) -> int:
        own = (a.element_bytes for a in self.accesses if a.scope == "global" and a.kind == "read")
        if self.target.gpu:
            return max(_VECTOR_BYTES // min(own, default=itemsize(self.stage.definition.buffer.dtype)), 2)
        return max(self.target.vector_bytes // itemsize(self.stage.definition.buffer.dtype), 2)

    def vector_width(self) -> Iterator[Remedy]:
        adjacent = {loop for a in self.accesses for loop in self.moving(a.name) if self.steps_by_one(loop)}
        for loop in self.free[-1:] + self.sums[-1:]:
            if loop in adjacent:
                yield partial(self.vectorized, loop, self.lanes)
            elif self.target.gpu:
                yield partial(self.unrolled_in_place, loop)

    def steps_by_one(self, loop: str) -> bool:
        return any(alg.slope(at, self.loops[loop].var.name) == 1 for at in self.stage.loops.values.values())

    def unrolled_in_place(self, loop: str) -> Schedule:
        s, inner = self.inner(self.s, loop, self.lanes)
        return s.unroll(inner)

    def too_few_groups(self) -> Iterator[Remedy]:
        for loop in self.longest(self.free) if not self.unbound else ():
            yield partial(self.s.bind, {loop: self.spare(self.s, GROUP_AXES)})
        for loop in self.named(lambda loop: loop.scans and loop.is_plain)[:1]:
            yield partial(self.scanned_in_parts, loop)
        if self.sums and self.target.gpu:
            yield partial(self.summed_together, self.longest(self.sums)[0])
            yield partial(self.summed_in_parts, True)
        if self.sums:
            yield partial(self.summed_in_parts, False)

    def with_a_copy(self) -> Schedule:
        s = self.s
        scope: Literal["local", "private"] = "local" if self.target.gpu else "private"
        if not self.unbound:
            return s.cache_write(self.stage.name, scope, at=self.groups[-1])
        s, flat = self.fused(s, list(self.loops))
        count = math.prod(loop.var.extent.hi for loop in self.loops.values())
        share = (
            min(count / (4 * self.target.compute_units), _VALUES_A_COPY)
            if self.target.gpu
            else _VALUES_A_COPY
        )
        s, group, own = self.split(s, flat, 1 << int(max(share, 4 * _GROUP_ITEMS)).bit_length() - 1)
        s, _, item = self.split(s, own, _GROUP_ITEMS) if self.target.gpu else (s, "", "")
        return self.across_groups(s, [group], [item] if item else []).cache_write(
            self.stage.name, scope, at=group
        )

    def contention(self) -> Iterator[Remedy]:
        if self.unbound or self.groups:
            yield self.with_a_copy

    def divergence(self) -> Iterator[Remedy]:
        for loop in self.sums[-1:]:
            yield partial(self.summed_together, loop)

    def imbalance(self) -> Iterator[Remedy]:
        for loop in self.sums[:1]:
            yield partial(self.s.share_long, loop, _GROUP_ITEMS)
        yield from self.divergence()

    def scanned_in_parts(self, loop: str) -> Schedule:
        s, part, own = self.split(self.s, loop, _VALUES_A_COPY // 4)
        s = s.scan_across(part, self.spare(s, GROUP_AXES))
        if not self.target.gpu:
            return s
        s, _, item = self.split(s, own, _GROUP_ITEMS)
        return s.scan_across(item, self.spare(s, LOCAL_AXES))

    def small_groups(self) -> Iterator[Remedy]:
        for loop in self.free[-1:]:
            yield partial(self.across_items, loop)
        for loop in self.sums[-1:]:
            yield partial(self.summed_together, loop)

    def stride(self) -> Iterator[Remedy]:
        for loop in self.moving(self.array)[-1:]:
            if loop in self.free and self.sums:
                yield partial(self.vectorized, loop, max(self.lanes, 16))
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
            yield partial(self.vectorized, self.prefix + axis, 4)


_BY_CAUSE = {
    "bank conflict": _Remedies.bank_conflict,
    "coalescing": _Remedies.coalescing,
    "contention": _Remedies.contention,
    "divergence": _Remedies.divergence,
    "imbalance": _Remedies.imbalance,
    "latency": _Remedies.latency,
    "reuse": _Remedies.reuse,
    "small groups": _Remedies.small_groups,
    "spills": _Remedies.spills,
    "stride": _Remedies.stride,
    "texels": _Remedies.texels,
    "too few groups": _Remedies.too_few_groups,
    "vector width": _Remedies.vector_width,
}


def remedies(s: Schedule, compiled: Compiled, analysis: Analysis, found: Finding) -> Iterator[Schedule]:
    """`s` with more steps. Those that a step refuses at once are left out."""
    kernel = next(k for k in compiled.trace["nest"].kernels if label_of(k.name) == found.kernel)
    written = {buffer.name for buffer in effects.writes(kernel.body) if buffer.scope in ("global", "texture")}
    stage = next((stage.name for stage in s.plan.roots if stage.name in written), None)
    if stage is None or found.cause not in _BY_CAUSE:
        return
    for remedy in _BY_CAUSE[found.cause](_Remedies(s, stage, found, analysis, compiled.target)):
        made = None
        with ignoring_refusals():
            made = remedy()
        if made is not None and made is not s:
            yield made
