"""The schedule: an immutable value whose methods are the steps."""

from __future__ import annotations

import keyword
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from labkit.arguments import Count, Name, Positive, Takes, at_least, checked, checked_step
from labkit.errors import ScheduleError, choices
from labkit.frontend.expressions.algorithm import algorithm_of
from labkit.frontend.expressions.tensors import Named, Tensor
from labkit.ir.matrices import INSTRUCTIONS, InstructionName
from labkit.ir.printer import show_module
from labkit.ir.stmt import GROUP_AXES, LOCAL_AXES, Axis, Mode, Route
from labkit.ir.symbol import fresh
from labkit.ir.texture import Packing
from labkit.lowering.nest import loop_nest
from labkit.scheduling import legality, softmax, stages
from labkit.scheduling.accesses import alike, tensor_in
from labkit.scheduling.legality import MOST_LANES, MOST_UNROLLED, one_of
from labkit.scheduling.plan import BarrierKind, Cache, Fetch, Pipeline, Plan, Stage, Step

TwoNames = Annotated[Sequence[Name], Takes("two names, outer then inner", lambda names: len(names) == 2)]
Lanes = Annotated[int, at_least(1, MOST_LANES)]
Copies = Annotated[int, at_least(2, MOST_UNROLLED)]  # the first passes of a pipeline are unrolled
Registers = Annotated[int, Takes("from 16 to 255, or 0 for no cap", lambda n: n == 0 or 16 <= n <= 255)]


class Schedule:
    """How to run an expression. Each step checks itself and returns a new schedule.

    A bare loop name is a loop of the output; "stage.loop" is a loop of another stage.
    `print(schedule)` gives Python that rebuilds it.
    """

    _in_words = "a schedule"

    def __init__(self, plan: Plan, steps: tuple[Step, ...] = (), previous: Schedule | None = None) -> None:
        self._plan, self._steps, self._previous = plan, steps, previous

    def __repr__(self) -> str:
        names = self._plan.algorithm.output_names
        listed = ", ".join(n if n.isidentifier() and not keyword.iskeyword(n) else "output" for n in names)
        start = f"lk.schedule({listed if len(names) == 1 else f'[{listed}]'})"
        return "\n    ".join(["(", start, *map(str, self._steps)]) + "\n)" if self._steps else start

    @property
    def plan(self) -> Plan:
        """What the steps have decided so far, read-only: for a recipe that adapts to the expression."""
        return self._plan

    @checked_step
    def loops(self, stage: Named | None = None) -> list[str]:
        """The names of a stage's loops, outermost first, in the form that steps take."""
        name = self._plan.algorithm.output_names[-1] if stage is None else self._stage(stage).name
        return self._plan.loop_names(name)

    @checked_step
    def nest(self) -> str:
        """The loop nest as it stands, before the default mapping and lowering. It is for reading."""
        return show_module(loop_nest(self._plan))

    # Loops

    @checked_step
    def split(self, loop: Named, factor: Positive, into: TwoNames | None = None) -> Schedule:
        """Makes an outer loop, and an inner one of `factor` passes. Any factor fits any extent."""
        stage, name = self._plan.find_loop(loop)
        if into is None:
            into = (fresh(f"{name}o", stage.loops.names), fresh(f"{name}i", stage.loops.names))
        outer, inner = (part.removeprefix(f"{stage.name}.") for part in into)
        legality.split(stage.loops, name, factor, (outer, inner))
        loops = stage.loops.split(name, factor, outer, inner, self._now)
        plan = self._plan.with_loops(stage, loops, {name: inner})
        return self._then(plan, "split", loop, factor, into=(outer, inner))

    @checked_step
    def fuse(self, *loops: Named, into: Name | None = None, band: Positive = 1) -> Schedule:
        """Joins adjacent loops into one.

        With `band`, the last two are walked in bands of that many rows, a column at a time. Groups that run
        together then cover a block of results, whose operands fit the L2 cache.
        """
        stage, names = self._same_stage(loops, "fuse")
        default = fresh("_".join(names), stage.loops.names)
        into = default if into is None else into.removeprefix(f"{stage.name}.")
        legality.fuse(self._plan, stage, names, into, band)
        fused = stage.loops.fuse(names, into, self._now, band)
        plan = self._plan.with_loops(stage, fused, dict.fromkeys(names, into))
        return self._then(plan, "fuse", *loops, into=into, band=band if band > 1 else None)

    @checked_step
    def reorder(self, *loops: Named) -> Schedule:
        """Puts these loops in this order, outermost first, in the places that they held."""
        stage, names = self._same_stage(loops, "reorder")
        legality.reorder(names)
        legality.reordered(stage, ordered := stage.loops.reorder(names))
        return self._then(self._plan.with_loops(stage, ordered), "reorder", *loops)

    @checked_step
    def bind(self, loops: Mapping[Named, str] | None = None, /, **axes: str) -> Schedule:
        """Runs loops on the hardware: across work-groups ("group.x") or work-items ("local.x")."""
        plan, axes = self._plan, {**(loops or {}), **axes}
        for loop, axis in axes.items():
            legality.bind(*plan.find_loop(loop), loop)
            plan = self._bound(plan, loop, one_of(axis, GROUP_AXES + LOCAL_AXES, "a hardware axis"))
        return self._then(plan, "bind", **axes)

    @checked_step
    def vectorize(self, loop: Named) -> Schedule:
        """Runs a loop's passes as the lanes of a vector. The loop moves innermost."""
        return self._then(self._marked([loop], "vector"), "vectorize", loop)

    @checked_step
    def unroll(self, *loops: Named) -> Schedule:
        """Repeats the body in place of each loop, so that private arrays can live in registers."""
        return self._then(self._marked(loops, "unroll"), "unroll", *loops)

    @checked_step
    def reduce_across(self, loop: Named, axis: str = "local.x", *, shuffle: bool = False) -> Schedule:
        """Shares a reduction loop among work-items, whose results meet in local memory.

        With `shuffle`, those of one sub-group swap theirs directly, where the target can.
        """
        legality.reduce_across(*self._plan.find_loop(loop))
        plan = self._bound(self._plan, loop, one_of(axis, LOCAL_AXES, "an axis of work-items"), shuffle)
        return self._then(plan, "reduce_across", loop, axis, shuffle=shuffle or None)

    @checked_step
    def scan_across(self, loop: Named, axis: str = "local.x", *, shuffle: bool = False) -> Schedule:
        """Shares a loop of a scan among work-items, as `reduce_across` does, or among groups ("group.x").

        Groups wait for no other. The new stages "<stage>_partial" and "<stage>_carry" find where each starts.
        """
        (stage, name), plan = self._plan.find_loop(loop), self._plan
        bound = one_of(axis, GROUP_AXES + LOCAL_AXES, "a hardware axis")
        legality.scan_across(stage, name, bound)
        plan = stages.scan_in_parts(plan, stage, name) if bound in GROUP_AXES else plan
        plan = self._bound(plan, f"{stage.name}.{name}", bound, shuffle)
        return self._then(plan, "scan_across", loop, axis, shuffle=shuffle or None)

    @checked_step
    def share_long(self, loop: Named, over: Positive) -> Schedule:
        """Where the data gives a row more than `over` terms, all the items of its group share `loop` for it."""
        stage, name = self._plan.find_loop(loop)
        legality.share_long(stage, name)
        loops = stage.loops.noting(name, {"shared_over": over, "steps": stage.loops[name].steps + self._now})
        return self._then(self._plan.with_loops(stage, loops), "share_long", loop, over)

    @checked_step
    def partial(self, loop: Named) -> Schedule:
        """Moves a reduction to a new stage, "<stage>_partial", with one result for each pass of `loop`."""
        stage, name = self._plan.find_loop(loop)
        legality.partial(self._plan, stage, name)
        return self._then(stages.partial(self._plan, stage, name), "partial", loop)

    @checked_step
    def tensor_core(self, i: Named, j: Named, k: Named, instruction: InstructionName = "mma") -> Schedule:
        """Gives the three innermost loops of a product of 16-bit floats to the tensor cores.

        With "mma" a warp takes them, and with Hopper's "wgmma" a warpgroup of 128 work-items.
        """
        stage, names = self._same_stage((i, j, k), "tensor_core")
        legality.tensor_core(stage.loops, names, chosen := INSTRUCTIONS[instruction])
        loops = stage.loops.reorder(names)
        for name in names:
            loops = loops.mark(name, "tensor_core", self._now).noting(name, {"instruction": chosen})
        shown = None if instruction == "mma" else instruction
        return self._then(self._plan.with_loops(stage, loops), "tensor_core", i, j, k, instruction=shown)

    # Memory

    @checked_step
    def cache_read(
        self,
        tensor: Named,
        scope: Literal["local", "private", "global", "constant"] = "local",
        at: Named | None = None,
        vector: Lanes = 1,
    ) -> Schedule:
        """Copies what each pass of `at` reads into local or private memory, `vector` elements at a time.

        With the scope "global", an earlier kernel packs the whole tensor in the order of the loops. With
        "constant", an input is read through constant memory. To cache only some reads, name them: "x[j, k]".
        """
        name, access = tensor_in(tensor, self._plan.buffers)
        name, access = next(
            ((c.tensor, c.access) for c in self._plan.caches if c.name == tensor and c.kind != "compute"),
            (name, access),
        )
        one_of(name, self._plan.buffers, "a stored tensor")
        if scope == "constant":
            legality.constant(self._plan, name, whole=access is None and at is None and vector == 1)
            plan = replace(self._plan, constants=self._plan.constants | {name})
            return self._then(plan, "cache_read", tensor, scope)
        legality.cache_read(self._plan, name, scope, at)
        readers = [(stage.name, None) for stage in self._plan.readers[name]]
        places: Sequence[tuple[str, str | None]] = readers if at is None else [self._site(at)]
        caches = (
            Cache("read", name, scope, stage, loop, self._now, vector, access=access)
            for stage, loop in places
        )
        plan = self._adding(*caches)
        return self._then(plan, "cache_read", tensor, scope, at=at, vector=vector if vector > 1 else None)

    @checked_step
    def cache_write(
        self, tensor: Named, scope: Literal["private", "local", "global"] = "private", at: Named | None = None
    ) -> Schedule:
        """Gathers what each pass of `at` computes in fast memory, and writes it out afterwards.

        For a scatter, that is a copy of the whole result: the group's own if it is "local", or else the item's.
        Tensor cores keep their results in registers, and with "local" pass them through it, to write whole lines.
        With the scope "global", a texture's stage fills a buffer, which a later kernel packs into texels.
        """
        stage = self._stage(tensor)
        legality.cache_write(self._plan, stage, scope, at)
        if at is None:
            return self._then(stages.through_buffer(self._plan, stage), "cache_write", stage.name, scope)
        loop = at if at in stage.loops.names else self._site(at)[1]
        plan = self._adding(Cache("write", stage.name, scope, stage.name, loop, self._now))
        return self._then(plan, "cache_write", stage.name, scope, at=at)

    @checked_step
    def pad_cache(self, cache: Named, elements: Count = 1) -> Schedule:
        """Lengthens each row of a cache, so that a column falls in different banks."""
        return self._then(self._layout(cache, pad=elements), "pad_cache", cache, elements)

    @checked_step
    def transpose_cache(self, cache: Named, order: Sequence[Count] | None = None) -> Schedule:
        """Stores a cache with its axes reversed, or in `order`."""
        return self._then(self._layout(cache, order=order or ()), "transpose_cache", cache, order=order)

    @checked_step
    def swizzle_cache(self, cache: Named) -> Schedule:
        """Shuffles the 16-byte pieces of each row, so that columns miss each other with no padding."""
        return self._then(self._layout(cache, swizzle=True), "swizzle_cache", cache)

    @checked_step
    def texture(
        self, tensor: Named, packing: Literal["activation", "weight", "last"] | None = None
    ) -> Schedule:
        """Keeps a tensor in an image. `packing` is "activation" (NCHW4c), "weight" or "last"."""
        buffer = self._plan.buffers[one_of(tensor, self._plan.buffers, "a stored tensor")]
        rank = len(buffer.shape)
        kind = packing or ("activation" if rank == 4 else "last")
        legality.texture(self._plan, buffer, kind)
        cut = max(rank - (2 if buffer.shape[-1].hi <= 4 else 1), 0)
        chosen = {
            "activation": Packing(1, rank - 1),
            "weight": Packing(0, 1),
            "last": Packing(rank - 1, cut),
        }[kind]
        plan = replace(self._plan, textures={**self._plan.textures, buffer.name: chosen})
        return self._then(plan, "texture", buffer.name, packing=packing)

    # Stages

    @checked_step
    def inline(self, stage: Named, *others: Named) -> Schedule:
        """Computes the elements of one or more stages where they are read, and stores none."""
        names = (stage, *others)
        legality.inline(self._plan, names)
        plan = stages.inline(self._plan, names)
        legality.inlined(self._plan, plan, names)
        return self._then(plan, "inline", *names)

    @checked_step
    def hoist(self, stage: Named) -> Schedule:
        """Gives a stage of its own to each long reduction that is computed over and over, or that has no loops."""
        own = self._stage(stage)
        legality.hoist(self._plan, own)
        return self._then(stages.hoist(self._plan, own), "hoist", own.name)

    @checked_step
    def online_softmax(self, stage: Named) -> Schedule:
        """Makes one pass of a stage's sum of exponentials, the maximum that it takes from them, and their total.

        The sums are rescaled whenever the maximum grows: once in each pass of the outermost reduction loop.
        """
        own = self._stage(stage)
        plan = legality.online_softmax(self._plan, own, softmax.in_one_pass(self._plan, own))
        return self._then(plan, "online_softmax", own.name)

    @checked_step
    def repack(self, tensor: Named, order: Sequence[Count]) -> Schedule:
        """Makes a stage, "<tensor>_repacked", with the axes in `order`. Whatever read the tensor reads that."""
        buffer = self._plan.buffers[one_of(tensor, self._plan.buffers, "a stored tensor")]
        legality.repack(self._plan, buffer, order)
        return self._then(stages.repack(self._plan, buffer, order), "repack", buffer.name, order)

    @checked_step
    def compute_at(
        self, stage: Named, at: Named, scope: Literal["local", "private"] | None = None, vector: Lanes = 1
    ) -> Schedule:
        """Computes just the tile of a stage that each pass of `at` needs.

        The tile is local if the group's work-items all lie inside `at`, else private.
        """
        legality.compute_at(self._plan, stage)
        plan = self._adding(Cache("compute", stage, scope, *self._site(at), self._now, vector))
        lanes = vector if vector > 1 else None
        return self._then(plan, "compute_at", stage, at=at, scope=scope, vector=lanes)

    # Overlap, and the build

    @checked_step
    def pipeline(
        self,
        loop: Named,
        stages: Copies = 2,
        barrier: BarrierKind = "full",
        fetch: Fetch = "auto",
        *,
        unroll: bool = False,
    ) -> Schedule:
        """Keeps `stages` copies of the caches filled in a loop, and fills ahead of the one in use.

        `fetch` is "auto" (cp.async where it applies), "registers", or Hopper's "bulk", with which one more warp
        has whole tiles copied. `unroll` repeats the body `stages` times, which makes the place of each copy a
        constant.
        """
        new = Pipeline(*self._site(loop), stages, barrier, fetch, unroll, self._now)
        others = [p for p in self._plan.pipelines if (p.stage, p.loop) != (new.stage, new.loop)]
        plan = replace(self._plan, pipelines=(*others, new))
        unless_default = {"fetch": None if fetch == "auto" else fetch, "unroll": unroll or None}
        return self._then(plan, "pipeline", loop, stages=stages, barrier=barrier, **unless_default)

    @checked_step
    def limit_registers(self, count: Registers) -> Schedule:
        """Caps the registers of a work-item, where the driver allows it. 0 lifts the cap."""
        return self._then(replace(self._plan, registers=count or None), "limit_registers", count)

    @checked_step
    def pass_scalars(self, route: Route) -> Schedule:
        """Forces scalars and sizes to go "direct" or in a "buffer". With "auto", the device's limit decides."""
        return self._then(replace(self._plan, route=route), "pass_scalars", route)

    # What the steps share

    @property
    def _now(self) -> tuple[int, ...]:
        return (len(self._steps),)

    def _then(self, plan: Plan, method: str, /, *args: Any, **options: Any) -> Schedule:
        given = tuple((name, value) for name, value in options.items() if value is not None)
        return Schedule(plan, (*self._steps, Step(method, args, given)), self)

    def _stage(self, name: str) -> Stage:
        return self._plan.stages[one_of(name, self._plan.stages, "a stage")]

    def _same_stage(self, loops: Sequence[str], step: str) -> tuple[Stage, tuple[str, ...]]:
        found = [self._plan.find_loop(loop) for loop in loops]
        if len({stage.name for stage, _ in found}) != 1:
            raise ScheduleError(f"{step} takes one or more loops, all of one stage.")
        return found[0][0], tuple(name for _, name in found)

    def _site(self, at: str) -> tuple[str, str]:
        stage, name = self._plan.find_loop(at)
        return stage.name, name

    def _marked(self, loops: Sequence[str], mode: Mode) -> Plan:
        plan = self._plan
        for loop in loops:
            stage, name = plan.find_loop(loop)
            legality.mark(stage.loops, name, mode)
            plan = plan.with_loops(stage, stage.loops.mark(name, mode, self._now))
        return plan

    def _bound(self, plan: Plan, loop: str, axis: Axis, shuffle: bool = False) -> Plan:
        stage, name = plan.find_loop(loop)
        legality.mark(stage.loops, name, axis)
        loops = stage.loops.bind(name, axis, self._now)
        return plan.with_loops(stage, loops.noting(name, {"shuffles": True}) if shuffle else loops)

    def _adding(self, *caches: Cache) -> Plan:
        for cache in caches:
            legality.add_cache(self._plan, cache)
        return replace(self._plan, caches=(*self._plan.caches, *caches))

    def _layout(self, name: str, **changes: Any) -> Plan:
        """A tensor's name means the cache that it was given last."""
        caches = [cache for cache in self._plan.caches if cache.kind != "write"]
        found = [cache for cache in caches if name in (cache.name, cache.tensor, cache.access)]
        bodies = [stage.definition.body for stage in self._plan.stages.values()]
        found = found or [cache for cache in caches if cache.access and alike(name, cache.access, bodies)]
        if not found:
            known = choices(name, [cache.access or cache.name for cache in caches])
            raise ScheduleError(f"{name!r} has no cache of its own: call cache_read first. {known}")
        new = replace(found[-1], steps=found[-1].steps + self._now, **changes)
        return replace(self._plan, caches=tuple(new if c is found[-1] else c for c in self._plan.caches))


def history(s: Schedule) -> list[tuple[Step | None, Schedule]]:
    """Each step with the schedule that it gave, after the plain schedule."""
    found: list[tuple[Step | None, Schedule]] = []
    while s._previous is not None:
        found.append((s._steps[-1], s))
        s = s._previous
    return [(None, s), *reversed(found)]


@checked
def schedule(outputs: Tensor | Sequence[Tensor]) -> Schedule:
    """The plain schedule of a tensor, or of a list of them: a kernel for each stage, and no steps yet."""
    algorithm = algorithm_of(outputs)
    plain = {stage.buffer.name: Stage.of(stage) for stage in algorithm.to_schedule.stages}
    return Schedule(Plan(algorithm, plain))
