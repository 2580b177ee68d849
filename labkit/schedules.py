"""The schedule: an immutable value whose methods are the steps."""

from __future__ import annotations

import keyword
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, get_args

from labkit.arguments import Count, Name, Positive, Takes, at_least, checked, checked_step
from labkit.errors import ScheduleError, choices
from labkit.frontend.expressions.algorithm import algorithm_of, fresh
from labkit.frontend.expressions.tensors import Named, Tensor
from labkit.ir import algebra as alg
from labkit.ir.expr import INF
from labkit.ir.printer import show, show_module
from labkit.ir.stmt import GROUP_AXES, LOCAL_AXES
from labkit.ir.texture import Packing
from labkit.scheduling import stages
from labkit.scheduling.loops import Loops
from labkit.scheduling.plan import Cache, Pipeline, Plan, Stage, Step

MOST_UNROLLED = 1024
MOST_LANES = 65536
_MOST_IDLE_PASSES = 2**24
BarrierKind = Literal["full", "split"]
Fetch = Literal["auto", "registers"]
Route = Literal["auto", "direct", "buffer"]
ROUTES = get_args(Route)
TwoNames = Annotated[Sequence[Name], Takes("two names, outer then inner", lambda names: len(names) == 2)]
Lanes = Annotated[int, at_least(1, MOST_LANES)]
Copies = Annotated[int, at_least(2, MOST_UNROLLED)]  # the first passes of a pipeline are unrolled
Registers = Annotated[int, Takes("from 16 to 255, or 0 for no cap", lambda n: n == 0 or 16 <= n <= 255)]


def _one_of(value: str, known: Collection[str], what: str) -> str:
    if value not in known:
        raise ScheduleError(f"{value!r} is not {what}. {choices(value, known)}")
    return value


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

    @checked_step
    def loops(self, stage: Named | None = None) -> list[str]:
        """The names of a stage's loops, outermost first, in the form that steps take."""
        name = self._plan.algorithm.output_names[-1] if stage is None else self._stage(stage).name
        prefix = "" if self._plan.algorithm.output_names == (name,) else f"{name}."
        return [prefix + loop for loop in self._plan.stages[name].loops.names]

    @checked_step
    def nest(self) -> str:
        """The loop nest as it stands, before the default mapping and lowering. It is for reading."""
        from labkit.lowering.nest import loop_nest  # which needs this class

        return show_module(loop_nest(self))

    # Loops

    @checked_step
    def split(self, loop: Named, factor: Positive, into: TwoNames | None = None) -> Schedule:
        """Makes an outer loop, and an inner one of `factor` passes. Any factor fits any extent."""
        stage, name = self._loop(loop)
        extent = stage.loops[name].var.extent
        if factor > (most := max(extent.hi, _MOST_IDLE_PASSES) if extent.hi < INF else 2**31):
            raise ScheduleError(
                f"{name} has {show(extent)} passes, so nearly all of {factor:,} would be idle. Use a factor "
                f"of at most {most:,}."
            )
        if into is None:
            into = (fresh(f"{name}o", stage.loops.names), fresh(f"{name}i", stage.loops.names))
        outer, inner = (part.removeprefix(f"{stage.name}.") for part in into)
        plan = self._with(stage, stage.loops.split(name, factor, outer, inner, self._now), {name: inner})
        return self._then(plan, "split", loop, factor, into=(outer, inner))

    @checked_step
    def fuse(self, *loops: Named, into: Name | None = None) -> Schedule:
        """Joins adjacent loops into one."""
        stage, names = self._same_stage(loops, "fuse")
        into = (
            fresh("_".join(names), stage.loops.names) if into is None else into.removeprefix(f"{stage.name}.")
        )
        for name in {cache.at for cache in self._plan.caches_in(stage.name)} & set(names[:-1]):
            raise ScheduleError(
                f"a cache sits at {name}, which fusing would remove. Fuse first, then place it."
            )
        plan = self._with(stage, stage.loops.fuse(names, into, self._now), dict.fromkeys(names, into))
        return self._then(plan, "fuse", *loops, into=into)

    @checked_step
    def reorder(self, *loops: Named) -> Schedule:
        """Puts these loops in this order, outermost first, in the places that they held."""
        stage, names = self._same_stage(loops, "reorder")
        return self._then(self._with(stage, stage.loops.reorder(names)), "reorder", *loops)

    @checked_step
    def bind(self, loops: Mapping[Named, str] | None = None, /, **axes: str) -> Schedule:
        """Runs loops on the hardware: across work-groups ("group.x") or work-items ("local.x")."""
        result, axes = self, {**(loops or {}), **axes}
        for loop, axis in axes.items():
            stage, name = result._loop(loop)
            if stage.loops[name].reduces:
                raise ScheduleError(
                    f"binding {name} would race: it is a reduction loop, so many work-items would update one "
                    f"element of {stage.name}. Use .reduce_across({loop!r}, 'local.x') or .partial({loop!r})."
                )
            _one_of(axis, GROUP_AXES + LOCAL_AXES, "a hardware axis")
            result = Schedule(result._mark(stage, name, axis), self._steps)
        return self._then(result._plan, "bind", **axes)

    @checked_step
    def vectorize(self, loop: Named) -> Schedule:
        """Runs a loop's passes as the lanes of a vector. The loop moves innermost."""
        return self._then(self._mark(*self._loop(loop), "vector"), "vectorize", loop)

    @checked_step
    def unroll(self, *loops: Named) -> Schedule:
        """Repeats the body in place of each loop, so that private arrays can live in registers."""
        result = self
        for loop in loops:
            result = Schedule(result._mark(*result._loop(loop), "unroll"), self._steps)
        return self._then(result._plan, "unroll", *loops)

    @checked_step
    def reduce_across(self, loop: Named, axis: str = "local.x") -> Schedule:
        """Shares a reduction loop among work-items, whose results meet in local memory."""
        stage, name = self._loop(loop)
        if not stage.loops[name].reduces:
            raise ScheduleError(f"{name} is not a reduction loop. Use .bind for it.")
        if any(other.reduces and other.bound for other in stage.loops.loops):
            raise ScheduleError(f"{stage.name} is already reduced across work-items. Fuse the loops first.")
        plan = self._mark(stage, name, _one_of(axis, LOCAL_AXES, "an axis of work-items"))
        return self._then(plan, "reduce_across", loop, axis)

    @checked_step
    def partial(self, loop: Named) -> Schedule:
        """Moves a reduction to a new stage, "<stage>_partial", with one result for each pass of `loop`."""
        return self._then(stages.partial(self._plan, *self._loop(loop)), "partial", loop)

    @checked_step
    def tensor_core(self, i: Named, j: Named, k: Named) -> Schedule:
        """Gives the three innermost loops of a float16 product to the tensor cores, a warp at a time."""
        stage, names = self._same_stage((i, j, k), "tensor_core")
        loops = stage.loops
        if set(loops.names[-3:]) != set(names) or [loops[n].reduces for n in names] != [False, False, True]:
            raise ScheduleError(
                "tensor_core takes the three innermost loops: rows, columns, and the reduction. Reorder "
                "first."
            )
        loops = loops.reorder(names)
        for name in names:
            if not alg.fixed(extent := loops[name].var.extent) or extent.hi % 16:
                raise ScheduleError(
                    f"tensor cores work on 16 x 16 blocks, but {name} has {show(extent)} passes. Split it "
                    "by a multiple of 16."
                )
            loops = loops.mark(name, "tensor_core", self._now)
        return self._then(self._with(stage, loops), "tensor_core", i, j, k)

    # Memory

    @checked_step
    def cache_read(
        self,
        tensor: Named,
        scope: Literal["local", "private", "global"] = "local",
        at: Named | None = None,
        vector: Lanes = 1,
    ) -> Schedule:
        """Copies what each pass of `at` reads into local or private memory, `vector` elements at a time.

        With the scope "global", an earlier kernel packs the whole tensor in the order of the loops.
        """
        name = next((c.tensor for c in self._plan.caches if c.name == tensor), tensor)
        _one_of(name, self._plan.buffers, "a stored tensor")
        if (scope == "global") != (at is None):
            raise ScheduleError(
                "a local or private cache needs at=<loop>. A global one is filled once, so it takes none."
            )
        if at is None:
            places: list[tuple[str, str | None]] = [
                (s.name, None) for s in self._plan.stages.values() if name in s.reads
            ]
            if not places or {stage for stage, _ in places} & self._plan.attached:
                raise ScheduleError(
                    f"packing {name} needs readers that are kernels of their own, and it has none such."
                )
        else:
            places = [self._site(at)]
        plan = self._adding(*(Cache("read", name, scope, *place, self._now, vector) for place in places))
        return self._then(plan, "cache_read", tensor, scope, at=at, vector=vector if vector > 1 else None)

    @checked_step
    def cache_write(
        self, tensor: Named, scope: Literal["private", "local", "global"] = "private", at: Named | None = None
    ) -> Schedule:
        """Gathers what each pass of `at` computes in fast memory, and writes it out afterwards.

        With the scope "global", a texture's stage fills a buffer, which a later kernel packs into texels.
        """
        stage = self._stage(tensor)
        if scope == "global":
            if at is not None or stage.name not in self._plan.textures:
                raise ScheduleError(
                    f"a global cache_write is for a texture, and takes no at=. Call .texture({stage.name!r}) "
                    "first, or use the scope 'private' or 'local'."
                )
            return self._then(stages.through_buffer(self._plan, stage), "cache_write", stage.name, scope)
        if at is None:
            raise ScheduleError(f"cache_write needs at=<loop>. {choices('', stage.loops.names)}")
        place = self._site(f"{stage.name}.{at}" if at in stage.loops.names else at)
        if place[0] != stage.name:
            raise ScheduleError(f"{at} is not a loop of {stage.name}. {choices(at, stage.loops.names)}")
        plan = self._adding(Cache("write", stage.name, scope, *place, self._now))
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
        buffer = self._plan.buffers[_one_of(tensor, self._plan.buffers, "a stored tensor")]
        rank = len(buffer.shape)
        if buffer.dtype not in ("float32", "float16") or not rank or buffer.name in self._plan.attached:
            raise ScheduleError(
                f"a texture holds a whole float32 or float16 array, and {buffer.name} is not one. "
                "Leave it in a buffer, or convert it with .astype."
            )
        kind = packing or ("activation" if rank == 4 else "last")
        if kind != "last" and rank < 2:
            raise ScheduleError(f"the {kind} packing needs two axes or more. Use packing='last'.")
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
        names = [self._intermediate(name) for name in (stage, *others)]
        return self._then(stages.inline(self._plan, names), "inline", *names)

    @checked_step
    def compute_at(
        self, stage: Named, at: Named, scope: Literal["local", "private"] | None = None, vector: Lanes = 1
    ) -> Schedule:
        """Computes just the tile of a stage that each pass of `at` needs.

        The tile is local if the group's work-items all lie inside `at`, else private.
        """
        name = self._intermediate(stage)
        if name in self._plan.textures or self._plan.caches_in(name):
            raise ScheduleError(
                f"{name} has a cache or texture of its own, so it must stay a kernel. Remove that step."
            )
        plan = self._adding(Cache("compute", name, scope, *self._site(at), self._now, vector))
        return self._then(plan, "compute_at", name, at=at, scope=scope, vector=vector if vector > 1 else None)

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

        `fetch` is "auto" (cp.async where it applies) or "registers". `unroll` repeats the body
        `stages` times, which makes the place of each copy a constant.
        """
        new = Pipeline(*self._site(loop), stages, barrier, fetch, unroll, self._now)
        others = [p for p in self._plan.pipelines if (p.stage, p.loop) != (new.stage, new.loop)]
        plan = replace(self._plan, pipelines=(*others, new))
        return self._then(
            plan,
            "pipeline",
            loop,
            stages=new.stages,
            barrier=barrier,
            fetch=None if fetch == "auto" else fetch,
            unroll=unroll or None,
        )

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
        return self._plan.stages[_one_of(name, self._plan.stages, "a stage")]

    def _intermediate(self, stage: str) -> str:
        name = self._stage(stage).name
        if name in self._plan.algorithm.output_names:
            raise ScheduleError(f"{name} is an output, so it must be stored. Name a stage that it reads.")
        return name

    def _loop(self, text: str) -> tuple[Stage, str]:
        all_stages = self._plan.stages
        prefixes = (text[:n] for n in reversed(range(len(text))) if text[n] == ".")
        prefix = next((name for name in prefixes if name in all_stages), None)
        names = self._plan.algorithm.output_names
        outputs = [all_stages[name] for name in names] if prefix is None or len(names) == 1 else []
        owners = [stage for stage in outputs if text in stage.loops.names]
        if len(owners) > 1:
            raise ScheduleError(f"several outputs have a loop {text}. Say which: '{owners[0].name}.{text}'.")
        if owners:
            return owners[0], text
        if prefix is not None:
            return all_stages[prefix], all_stages[prefix].loops[text[len(prefix) + 1 :]].name
        known = [name for stage in reversed(list(all_stages)) for name in self.loops(stage)]
        gone = " any more: it was split or fused" if any(text in s.loops.values for s in outputs) else ""
        raise ScheduleError(f"there is no loop {text!r}{gone}. {choices(text, known)}")

    def _same_stage(self, loops: Sequence[str], step: str) -> tuple[Stage, tuple[str, ...]]:
        found = [self._loop(loop) for loop in loops]
        if len({stage.name for stage, _ in found}) != 1:
            raise ScheduleError(f"{step} takes one or more loops, all of one stage.")
        return found[0][0], tuple(name for _, name in found)

    def _site(self, at: str) -> tuple[str, str]:
        stage, name = self._loop(at)
        if stage.name in self._plan.attached:
            raise ScheduleError(
                f"{stage.name} is computed inside another stage. Name a loop of that stage instead."
            )
        return stage.name, name

    def _with(self, stage: Stage, loops: Loops, moved: dict[str, str] | None = None) -> Plan:
        """The plan with new loops for a stage. What sat at a loop in `moved` follows it."""
        plan = replace(self._plan, stages={**self._plan.stages, stage.name: Stage(stage.definition, loops)})
        if not moved:
            return plan
        caches = [
            replace(c, at=moved[c.at]) if c.stage == stage.name and c.at in moved else c for c in plan.caches
        ]
        pipelines = [
            replace(p, loop=moved[p.loop]) if p.stage == stage.name and p.loop in moved else p
            for p in plan.pipelines
        ]
        return replace(plan, caches=tuple(caches), pipelines=tuple(pipelines))

    def _mark(self, stage: Stage, name: str, kind: str) -> Plan:
        extent = stage.loops[name].var.extent
        if kind not in GROUP_AXES and alg.fixed(extent) is None:
            raise ScheduleError(
                f"{name} has {show(extent)} passes, known only at run time. Split it, and use the inner loop."
            )
        if kind == "vector" and extent.hi > MOST_LANES:
            raise ScheduleError(
                f"{name} has {extent.hi} passes, and a vector loop can have {MOST_LANES}. Split it, and "
                "vectorize the inner loop."
            )
        if kind == "unroll" and extent.hi > MOST_UNROLLED:
            raise ScheduleError(
                f"unrolling {name} would repeat its body {extent.hi} times; the limit is {MOST_UNROLLED}. "
                "Split it, and unroll the inner loop."
            )
        return self._with(stage, stage.loops.mark(name, kind, self._now))

    def _adding(self, *caches: Cache) -> Plan:
        for cache in caches:
            for other in self._plan.caches:
                same_kind = cache.kind == other.kind and (cache.kind != "read" or cache.scope == other.scope)
                if same_kind and (other.tensor, other.stage) == (cache.tensor, cache.stage):
                    raise ScheduleError(
                        f"{other.name} is already placed, at {other.at}. Keep one of the two steps."
                    )
        return replace(self._plan, caches=(*self._plan.caches, *caches))

    def _layout(self, name: str, **changes: Any) -> Plan:
        caches = [cache for cache in self._plan.caches if cache.kind != "write"]
        found = [cache for cache in caches if name in (cache.name, cache.tensor)]
        if not found:
            raise ScheduleError(
                f"{name!r} has no cache: call cache_read first. {choices(name, [c.name for c in caches])}"
            )
        new = replace(found[-1], steps=found[-1].steps + self._now, **changes)
        return replace(self._plan, caches=tuple(new if c is found[-1] else c for c in self._plan.caches))


@checked
def schedule(outputs: Tensor | Sequence[Tensor]) -> Schedule:
    """The plain schedule of a tensor, or of a list of them: a kernel for each stage, and no steps yet."""
    algorithm = algorithm_of(outputs)
    return Schedule(Plan(algorithm, {stage.buffer.name: Stage.of(stage) for stage in algorithm.stages}))
