"""The default mapping, which completes a stage that binds no loop."""

from __future__ import annotations

from itertools import dropwhile, takewhile

from labkit.ir import algebra as alg
from labkit.ir.dtypes import itemsize
from labkit.ir.expr import INF, Load, find
from labkit.ir.reducers import Scatter
from labkit.ir.symbol import fresh
from labkit.ir.target import Target
from labkit.lowering.nest import GROUP_ITEMS
from labkit.schedules import Schedule
from labkit.scheduling.loops import Loop, Loops
from labkit.scheduling.plan import Plan, Stage

_GROUPS_PER_CORE = 32


def texel_axis(plan: Plan, stage: Stage) -> str | None:
    """The axis that runs through the lanes of a texel that the stage writes, or else reads."""
    if stage.definition.body.spans:
        return None
    if packing := plan.textures.get(stage.name):
        return stage.definition.axes[packing.axis].name
    for at in find(stage.definition.body, Load):
        if packing := plan.textures.get(at.buffer.name):
            lanes = at.args[packing.axis].vars
            for axis in reversed(stage.definition.axes):
                if axis.name in lanes:
                    return axis.name
    return None


def writes_whole_texels(plan: Plan, stage: Stage) -> bool:
    if stage.definition.body.spans:
        return False
    loops, axis = stage.loops, stage.definition.axes[plan.textures[stage.name].axis]
    vector = next((loop for loop in loops if loop.mode == "vector"), None)
    position = loops.values[axis.name]
    if vector is None or alg.fixed(vector.var.extent) != 4 or alg.mod(position, 4) is not vector.var:
        return False
    others = [value for name, value in loops.values.items() if name != axis.name]
    others += [guard for guard in loops.guards if guard is not alg.less(position, axis.extent)]
    return not plan.caches_in(stage.name) and not any(vector.var.name in e.vars for e in others)


def _by_texel(s: Schedule, stage: Stage) -> Schedule:
    axis = texel_axis(s.plan, stage)
    if axis is None or stage.loops.history or s.plan.caches_in(stage.name):
        return s
    prefix = f"{stage.name}."
    outer, lane = fresh(f"{axis}4", stage.loops.names), fresh("lane", stage.loops.names)
    s = s.split(prefix + axis, 4, into=(outer, lane))
    order = sorted(s.plan.stages[stage.name].loops.names, key=lambda name: name == lane)
    return s.reorder(*(prefix + name for name in order)).vectorize(prefix + lane)


def _through_buffer(s: Schedule, stage: Stage) -> Schedule:
    """An image is written a texel at a time, so any other schedule fills a buffer that is then packed."""
    s = s.cache_write(stage.name, "global")
    return _by_texel(s, s.plan.stages[stage.name])


def _free_run(loops: list[Loop], sites: set[str | None]) -> list[Loop]:
    """The first run of adjacent plain loops, ending at the first that holds a cache."""

    def free(loop: Loop) -> bool:
        return loop.is_plain and not loop.reduces and not loop.scans

    run = list(takewhile(free, dropwhile(lambda loop: not free(loop) and loop.name not in sites, loops)))
    return run[: next((n + 1 for n, loop in enumerate(run) if loop.name in sites), len(run))]


def _chunk(run: list[Loop], loops: Loops, target: Target) -> int:
    """Passes for one CPU work-group: enough to outweigh its start, few enough to keep all cores busy."""
    total = alg.product(loop.var.extent for loop in run).hi
    if total == INF:
        return 1 if any(loop not in run and loop.var.extent.hi > 64 for loop in loops) else 4096
    return 1 << max(int(total) // (target.compute_units * _GROUPS_PER_CORE), 1).bit_length() - 1


def _spread(s: Schedule, stage: Stage, target: Target) -> Schedule:
    loops, prefix = stage.loops, f"{stage.name}."
    if any(loop.axis and not loop.reduces and not loop.scans for loop in loops):
        return s
    if (
        isinstance(stage.definition.body, Scatter)
        and itemsize(stage.definition.body.dtype) == 8
        and not target.atomic64
    ):
        return s
    caches = s.plan.caches_in(stage.name)
    sites = {cache.at for cache in caches}
    piped = {pipeline.loop for pipeline in s.plan.pipelines if pipeline.stage == stage.name}
    run = _free_run(list(takewhile(lambda loop: loop.name not in piped, loops)), sites)
    if not run:
        return s
    if not target.gpu and run[-1].name not in sites and alg.product(x.var.extent for x in run[:-1]).hi >= 16:
        run = run[:-1]  # the driver's compiler vectorizes a plain inner loop

    def joined(s: Schedule, run: list[Loop], into: str) -> tuple[Schedule, str]:
        if len(run) == 1:
            return s, prefix + run[0].name
        name = fresh(into, loops.names)
        return s.fuse(*(prefix + loop.name for loop in run), into=name), prefix + name

    s, outer = joined(s, run, "flat")
    group, item = fresh("group", loops.names), fresh("item", loops.names)
    items = min(GROUP_ITEMS, target.max_items, target.max_item_sizes[0])
    takes_items = bool(loops.instruction) or any(loop.axis for loop in loops)
    if takes_items or any(cache.scope == "local" for cache in caches):
        s = s.bind({outer: "group.x"})
        inner = _free_run(list(loops.loops[loops.loops.index(run[-1]) + 1 :]), sites | piped)
        if inner and target.gpu and not takes_items and not any(x.name in sites | piped for x in inner):
            s, name = joined(s, inner, "tile")
            size = min(items, alg.product(loop.var.extent for loop in inner).hi)
            s = s.split(name, max(int(size), 1), into=(fresh("round", loops.names), item))
            s = s.bind({prefix + item: "local.x"})
        return s
    if target.gpu:
        size = min(items, alg.product(loop.var.extent for loop in run).hi)
        s = s.split(outer, max(int(size), 1), into=(group, item))
        return s.bind({prefix + group: "group.x", prefix + item: "local.x"})
    return s.split(outer, _chunk(run, loops, target), into=(group, item)).bind({prefix + group: "group.x"})


def complete(s: Schedule, target: Target) -> Schedule:
    """The schedule with the steps that the default mapping adds."""
    for name in [stage.name for stage in s.plan.roots]:
        s = _by_texel(s, s.plan.stages[name])
        if name in s.plan.textures and not writes_whole_texels(s.plan, s.plan.stages[name]):
            s = _through_buffer(s, s.plan.stages[name])
    for stage in s.plan.roots:
        s = _spread(s, stage, target)
    return s
