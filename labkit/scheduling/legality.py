"""Every rule that a plan must keep: one function for each step, then those for the plan as a whole.

What depends on the shape of a tile, or on a limit of the target, is refused by the lowering that works it out.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import NoReturn, TypeVar, cast

from labkit.errors import ScheduleError, choices
from labkit.ir import algebra as alg
from labkit.ir.expr import INF, TRUE, Buffer, Load, find
from labkit.ir.matrices import BLOCK, Instruction
from labkit.ir.printer import show
from labkit.ir.reducers import Scatter, ends_by_data, guard_and_term
from labkit.ir.stmt import GROUP_AXES, LOCAL_AXES, Axis, Mode
from labkit.scheduling.accesses import selects
from labkit.scheduling.loops import Loop, Loops
from labkit.scheduling.plan import Cache, Plan, Stage, is_plain_scan, main_reductions, scan_in

MOST_UNROLLED = 1024
MOST_LANES = 65536
_MOST_IDLE_PASSES = 2**24
T = TypeVar("T", bound=str)


def one_of(value: str, known: Collection[T], what: str) -> T:
    if value not in known:
        raise ScheduleError(f"{value!r} is not {what}. {choices(value, known)}")
    return cast(T, value)


def _plain(loop: Loop, verb: str) -> None:
    if not loop.is_plain:
        state = "shared" if loop.shared_over else loop.axis or loop.mode
        raise ScheduleError(
            f"cannot {verb} {loop.name}: it is already {state}. Drop one of the two steps, or {verb} first."
        )


def _new_names(loops: Loops, old: Sequence[str], new: Sequence[str]) -> None:
    for name in new:
        if not name or new.count(name) > 1 or (name in loops.names and name not in old):
            raise ScheduleError(
                f"{name!r} cannot name a new loop: it is taken, or empty. Choose another with into=."
            )


def split(loops: Loops, name: str, factor: int, into: Sequence[str]) -> None:
    extent = loops[name].var.extent
    if factor > (most := max(extent.hi, _MOST_IDLE_PASSES) if extent.hi < INF else 2**31):
        raise ScheduleError(
            f"{name} has {show(extent)} passes, so nearly all of {factor:,} would be idle. Use a factor "
            f"of at most {most:,}."
        )
    _plain(loops[name], "split")
    _new_names(loops, [name], into)


def fuse(plan: Plan, stage: Stage, names: Sequence[str], into: str, band: int) -> None:
    loops, listed = stage.loops, ", ".join(names)
    if band > 1 and (len(names) < 2 or any(loops[name].reduces or loops[name].scans for name in names)):
        raise ScheduleError(
            f"band= reorders results, so it needs two loops or more that neither reduce nor scan, not {listed}. "
            "Leave it out."
        )
    for name in {cache.at for cache in plan.caches_in(stage.name)} & set(names[:-1]):
        raise ScheduleError(f"a cache sits at {name}, which fusing would remove. Fuse first, then place it.")
    for name in names:
        _plain(loops[name], "fuse")
    if loops.names[loops.names.index(names[0]) :][: len(names)] != list(names):
        raise ScheduleError(
            f"cannot fuse {listed}: they must be adjacent and in that order, but the loops are "
            f"{', '.join(loops.names)}. Reorder first."
        )
    if len({loops[name].reduces for name in names}) > 1:
        raise ScheduleError(f"cannot fuse {listed}: only some are reduction loops. Fuse each kind apart.")
    if len({loops[name].scans for name in names}) > 1:
        raise ScheduleError(f"cannot fuse {listed}: the scan runs along only some. Fuse each kind apart.")
    _new_names(loops, names, [into])


def reorder(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        raise ScheduleError(f"reorder names a loop twice: {', '.join(names)}. Name each once.")


def _why_in_order(stage: Stage) -> str:
    if stage.definition.body.spans:
        return f"{stage.name} is a scan, which goes from its first element to its last."
    return f"{stage.name} keeps the order of its terms. If its combine is commutative, say so in lk.reduce."


def reordered(stage: Stage, loops: Loops) -> None:
    before, after = ([x.name for x in own if x.reduces or x.scans] for own in (stage.loops, loops))
    if before != after and stage.keeps_order:
        raise ScheduleError(f"{', '.join(before)} must stay in that order: {_why_in_order(stage)}")


def mark(loops: Loops, name: str, how: Mode | Axis) -> None:
    """For `vectorize`, `unroll`, and the steps that bind."""
    extent = loops[name].var.extent
    if how not in GROUP_AXES and loops[name].extent is None:
        raise ScheduleError(
            f"{name} has {show(extent)} passes, known only at run time. Split it, and use the inner loop."
        )
    if how == "vector" and extent.hi > MOST_LANES:
        raise ScheduleError(
            f"{name} has {extent.hi} passes, and a vector loop can have {MOST_LANES}. Split it, and "
            "vectorize the inner loop."
        )
    if how == "unroll" and extent.hi > MOST_UNROLLED:
        raise ScheduleError(
            f"unrolling {name} would repeat its body {extent.hi} times; the limit is {MOST_UNROLLED}. "
            "Split it, and unroll the inner loop."
        )
    _plain(loops[name], {"vector": "vectorize", "unroll": "unroll"}.get(how, "bind"))
    for other in loops:
        if how in (other.mode, other.axis) and how != "unroll":
            raise ScheduleError(
                f"{other.name} is already {how}, so {name} cannot be. Fuse the two, or keep one."
            )


def bind(stage: Stage, name: str, as_given: str) -> None:
    if stage.loops[name].scans:
        raise ScheduleError(
            f"each pass of {name} goes on from the total of the last, so they cannot just run side by side. Use "
            f".scan_across({as_given!r}, 'local.x'), or 'group.x'."
        )
    if stage.loops[name].reduces:
        raise ScheduleError(
            f"binding {name} would race: it is a reduction loop, so many work-items would update one "
            f"element of {stage.name}. Use .reduce_across({as_given!r}, 'local.x') or .partial({as_given!r})."
        )


def _step_for(loop: Loop) -> str:
    return ".scan_across" if loop.scans else ".reduce_across" if loop.reduces else ".bind"


def scan_across(stage: Stage, name: str, axis: Axis) -> None:
    loops = stage.loops
    if not loops[name].scans:
        raise ScheduleError(f"no scan runs along {name}. Use {_step_for(loops[name])} for it.")
    scanning = [loop for loop in loops if loop.scans]
    if axis not in GROUP_AXES:
        if any(loop.axis for loop in scanning):
            raise ScheduleError(f"{stage.name} is already scanned across work-items. Fuse the loops first.")
        return
    scan = scan_in(stage.definition.body)
    assert scan
    if scan.start is not scan.reducer.init:
        raise ScheduleError(
            f"{stage.name} is already scanned across groups. Use longer parts, or split its carry."
        )
    (along,) = scan.position.vars
    steps = alg.slope(loops.values[along], loops[name].var.name)
    if scanning[0].name != name or not (steps or loops[name].extent == 1):
        raise ScheduleError(
            f"a group scans one run of {along}, so the groups must take the outer loop of its first split, which "
            f"{name} is not. Split {along} into parts first."
        )


def reduce_across(stage: Stage, name: str) -> None:
    if not stage.loops[name].reduces:
        raise ScheduleError(f"{name} is not a reduction loop. Use {_step_for(stage.loops[name])} for it.")
    if any(other.reduces and other.axis for other in stage.loops):
        raise ScheduleError(f"{stage.name} is already reduced across work-items. Fuse the loops first.")


def share_long(stage: Stage, name: str) -> None:
    loop, found = stage.loops[name], main_reductions(stage.definition.body)
    ends = stage.loops.placed(guard_and_term(found[0])[0]) if found and ends_by_data(found[0]) else TRUE
    if not loop.reduces or loop.var.name not in ends.vars:
        raise ScheduleError(
            f"share_long needs a reduction loop whose extent comes from data, which {name} is not."
        )
    if stage.keeps_order:
        raise ScheduleError(f"its rows cannot be shared so: {_why_in_order(stage)}")
    if any(other.shared_over for other in stage.loops):
        raise ScheduleError(f"{stage.name} shares its long rows already. Keep one of the two steps.")
    _plain(loop, "share")


def _long_rows_fit(plan: Plan, stage: Stage) -> None:
    ends = stage.loops.placed(guard_and_term(main_reductions(stage.definition.body)[0])[0])
    rows = [loop for loop in stage.loops if not loop.reduces]
    serial = any(not loop.axis and loop.var.name in ends.vars for loop in rows)
    if serial or sum(loop.axis in LOCAL_AXES for loop in rows) != 1 or stage.name in plan.attached:
        raise ScheduleError(
            f"share_long needs a kernel whose rows are all bound, one loop of them to work-items. Split the rows of "
            f"{stage.name} in two, and bind the parts to group.x and to local.y."
        )
    if plan.caches_in(stage.name):
        raise ScheduleError(f"share_long cannot be used with a cache in {stage.name}. Remove one of the two.")


def partial(plan: Plan, stage: Stage, name: str) -> None:
    if not stage.loops[name].reduces:
        raise ScheduleError(f"partial needs a reduction loop, which {name} is not.")
    first = next(loop for loop in stage.loops if loop.reduces)
    if stage.keeps_order and first.name != name:
        raise ScheduleError(
            f"each part must be one run, so use partial({first.name!r}): {_why_in_order(stage)}"
        )
    untouched = tuple(loop.var for loop in stage.loops if not loop.reduces) == stage.definition.axes
    if not untouched or plan.caches_in(stage.name) or not all(loop.is_plain for loop in stage.loops):
        raise ScheduleError(
            "partial makes new loops, so only splits and fuses of the reduction may come before it."
        )


def hoist(plan: Plan, stage: Stage) -> None:
    if stage.loops.history or plan.caches_in(stage.name):
        raise ScheduleError(
            f"hoist changes the loops of {stage.name}, so it must come before its other steps."
        )


def online_softmax(plan: Plan, stage: Stage, after: Plan | None) -> Plan:
    if after is None:
        raise ScheduleError(
            f"{stage.name} is not a sum over j of exp(s[j] - m), times anything, where m is the maximum of that same "
            "s over j. Name the stage that multiplies a softmax by its values. Mask s itself, with -inf; take m from "
            "it, not a log-sum-exp; and keep other terms out of the maximum."
        )
    changed = [stage.name, *(name for name in plan.stages if name not in after.stages)]
    for name in changed:
        cached = any(name in (cache.tensor, cache.stage) for cache in plan.caches)
        if plan.stages[name].loops.history or cached or name in plan.textures:
            raise ScheduleError(
                f"online_softmax rewrites {name}, so it must come before the steps of {name}."
            )
    return after


def repack(plan: Plan, buffer: Buffer, order: Sequence[int]) -> None:
    if sorted(order) != list(range(rank := len(buffer.shape))):
        raise ScheduleError(f"{buffer.name} has {rank} axes, so order must list 0 to {rank - 1}, once each.")
    if not plan.readers[buffer.name]:
        raise ScheduleError(f"no stage reads {buffer.name}, so there is nothing to repack.")
    if any(cache.tensor == buffer.name for cache in plan.caches):
        raise ScheduleError(f"repack must come before any cache or compute_at of {buffer.name}.")


def tensor_core(loops: Loops, names: Sequence[str], instruction: Instruction) -> None:
    if set(loops.names[-3:]) != set(names) or [loops[n].reduces for n in names] != [False, False, True]:
        raise ScheduleError(
            "tensor_core takes the three innermost loops: rows, columns, and the reduction. Reorder first."
        )
    reorder(names)
    for name, unit in zip(names, (instruction.rows, BLOCK, BLOCK), strict=True):
        if not alg.fixed(extent := loops[name].var.extent) or extent.hi % unit:
            raise ScheduleError(
                f"{instruction.name} works on {instruction.rows} x {BLOCK} blocks, but {name} has {show(extent)} "
                f"passes. Split it by a multiple of {unit}."
            )
        _plain(loops[name], "bind")


def add_cache(plan: Plan, cache: Cache) -> None:
    for other in plan.caches_in(cache.stage):
        same_kind = cache.kind == other.kind and (cache.kind != "read" or cache.scope == other.scope)
        if same_kind and (other.tensor, other.access) == (cache.tensor, cache.access):
            raise ScheduleError(f"{other.name} is already placed, at {other.at}. Keep one of the two steps.")
    if cache.kind == "compute" and plan.position[cache.tensor] >= plan.position[cache.stage]:
        _not_read(cache)
    if cache.access:
        _is_read(plan, plan.stages.values(), cache)


def _not_read(cache: Cache) -> NoReturn:
    raise ScheduleError(
        f"{cache.stage} does not read {cache.tensor}. Place it at a loop of a stage that does."
    )


def _is_read(plan: Plan, stages: Iterable[Stage], cache: Cache) -> None:
    def reads_in(stage: Stage) -> list[Load]:
        return [at for at in find(stage.definition.body, Load) if at.buffer.name == cache.tensor]

    reads = [at for stage in stages for at in reads_in(stage)]
    if not reads:
        _not_read(cache)
    if cache.access and not any(selects(cache.access, at) for at in reads):
        own = plan.stages[cache.stage]
        others = [stage.name for stage in plan.readers[cache.tensor] if stage.name in own.reads]
        fix = f" Or first inline({others[0]!r}), which reads {cache.tensor} for it." if others else ""
        known = choices(cache.access, map(show, reads_in(own) or reads))
        raise ScheduleError(f"{cache.stage} has no read {cache.access}. {known}{fix}")


def cache_read(plan: Plan, name: str, scope: str, at: str | None) -> None:
    if (scope == "global") != (at is None):
        raise ScheduleError(
            "a local or private cache needs at=<loop>. A global one is filled once, so it takes none."
        )
    readers = {stage.name for stage in plan.readers[name]}
    if at is None and not readers:
        raise ScheduleError(f"no stage reads {name}, so there is nothing to pack.")
    if at is None and (inner := readers & plan.attached):
        raise ScheduleError(
            f"a global cache follows a kernel's loops, and {min(inner)}, which reads {name}, is placed by "
            f"compute_at. Use repack({name!r}, order) instead."
        )


def constant(plan: Plan, name: str, whole: bool) -> None:
    if not whole:
        raise ScheduleError(f"constant memory holds all of {name}. Write .cache_read({name!r}, 'constant').")
    if name in plan.stages or name in plan.textures or plan.buffers[name].nbytes == INF:
        raise ScheduleError(
            f"constant memory holds an input buffer of a fixed size, and {name} is not one. Use a local cache."
        )


def cache_write(plan: Plan, stage: Stage, scope: str, at: str | None) -> None:
    if scope != "global" and scan_in(stage.definition.body):
        raise ScheduleError(
            f"{stage.name} is a scan, whose totals are in registers already. Remove this step."
        )
    if scope != "global" and stage.definition.body.spans and stage.definition.buffer.nbytes == INF:
        raise ScheduleError(
            f"a copy of {stage.name} needs a size that is fixed. Remove this step, or give it one."
        )
    if scope == "global" and (at is not None or stage.name not in plan.textures):
        raise ScheduleError(
            f"a global cache_write is for a texture, and takes no at=. Call .texture({stage.name!r}) "
            "first, or use the scope 'private' or 'local'."
        )
    if scope != "global" and at is None:
        raise ScheduleError(f"cache_write needs at=<loop>. {choices('', stage.loops.names)}")
    if at is not None and at not in stage.loops.names and plan.find_loop(at)[0] is not stage:
        raise ScheduleError(f"{at} is not a loop of {stage.name}. {choices(at, stage.loops.names)}")


def texture(plan: Plan, buffer: Buffer, packing: str) -> None:
    if buffer.dtype not in ("float32", "float16") or not buffer.shape or buffer.name in plan.attached:
        raise ScheduleError(
            f"a texture holds a whole float32 or float16 array, and {buffer.name} is not one. "
            "Leave it in a buffer, or convert it with .astype."
        )
    if plan.is_constant(buffer.name):
        raise ScheduleError(
            f"{buffer.name} is in constant memory, so it cannot be a texture. Remove this step."
        )
    if packing != "last" and len(buffer.shape) < 2:
        raise ScheduleError(f"the {packing} packing needs two axes or more. Use packing='last'.")


def _intermediate(plan: Plan, name: str) -> None:
    if one_of(name, plan.stages, "a stage") in plan.algorithm.output_names:
        raise ScheduleError(f"{name} is an output, so it must be stored. Name a stage that it reads.")


def _stays_a_kernel(name: str) -> NoReturn:
    raise ScheduleError(
        f"{name} is a scan or a scatter, whose elements cannot be worked out one by one. Leave it as a kernel."
    )


def inline(plan: Plan, names: Sequence[str]) -> None:
    cached = {name for cache in plan.caches for name in (cache.tensor, cache.stage)}
    for name in names:
        _intermediate(plan, name)
        if isinstance(plan.stages[name].definition.body, Scatter):
            _stays_a_kernel(name)
        if plan.stages[name].loops.history or name in plan.textures or name in cached:
            raise ScheduleError(
                f"{name} has steps of its own, which inlining would discard. Remove them, or use compute_at."
            )


def inlined(before: Plan, after: Plan, names: Sequence[str]) -> None:
    for name, stage in after.stages.items():
        if scan_in(stage.definition.body) and not is_plain_scan(stage.definition):
            _stays_a_kernel(next(own for own in names if before.stages[own].definition.body.spans))
        if before.stages[name].loops.history and not stage.loops.history:
            raise ScheduleError(f"inlining {', '.join(names)} changes the loops of {name}. Inline first.")


def compute_at(plan: Plan, name: str) -> None:
    _intermediate(plan, name)
    if plan.stages[name].definition.body.spans:
        _stays_a_kernel(name)
    if name in plan.textures or any(cache.scope == "global" for cache in plan.caches_in(name)):
        raise ScheduleError(
            f"{name} has a texture or a packed operand, so it must stay a kernel. Remove that step."
        )


def _binds_within(plan: Plan, cache: Cache, kernel: Stage) -> None:
    """A stage that is computed inside a kernel has only that kernel's work-items."""
    loops, shared = plan.stages[cache.tensor].loops, plan.scope_of(cache) == "local"
    bound = {(loop.axis, loop.var.extent) for loop in kernel.loops}
    start = f"{cache.tensor} is computed inside {kernel.name}, so"
    if loops.instruction and (shared or loops.instruction != kernel.loops.instruction):
        raise ScheduleError(
            f"{start} it can use {loops.instruction.name} only if {kernel.name} does too, and for a tile that stays "
            "in registers. Give both that instruction and scope='private', or leave it as a kernel of its own."
        )
    for loop in loops:
        if loop.axis in GROUP_AXES:
            raise ScheduleError(f"{start} it cannot bind {loop.name} to {loop.axis}. Bind it to work-items.")
        if loop.axis and loop.reduces and (loop.axis, loop.var.extent) not in bound:
            raise ScheduleError(
                f"{start} {loop.name} can be reduced across {loop.axis} only if {kernel.name} binds a loop of "
                f"{loop.extent} passes to it. Split both by one factor."
            )
        if loop.axis and not loop.reduces and not shared:
            raise ScheduleError(
                f"{start} binding {loop.name} shares its tile among work-items. Use scope='local', or drop that step."
            )


def _cache_fits(plan: Plan, stage: Stage, cache: Cache, read: Collection[str], kernel: Stage) -> None:
    if cache.kind != "write":
        _is_read(plan, [stage, *(plan.stages[name] for name in plan.attached if name in read)], cache)
    if cache.scope == "global" and cache.tensor in plan.attached:
        raise ScheduleError(
            f"{cache.tensor} is never stored whole, so it cannot be packed. Keep one of the two steps."
        )
    if cache.at and stage.loops[cache.at].mode in ("vector", "tensor_core"):
        raise ScheduleError(
            f"nothing can be placed at {cache.at}, whose passes all run at once. Choose a loop outside it."
        )
    if cache.kind == "compute":
        _binds_within(plan, cache, kernel)


def whole_stage(plan: Plan, stage: Stage, kernel: Stage) -> None:
    """The rules between steps. A later step may mend what an earlier one breaks, so lowering asks for these."""
    marked = [loop for loop in stage.loops if loop.mode == "tensor_core"]
    if (used := stage.loops.instruction) and any(loop.axis == "local.x" for loop in stage.loops):
        raise ScheduleError(
            f"tensor_core needs local.x for the {used.lanes} lanes of a {used.team}. Bind {used.team}s to local.y "
            "and local.z."
        )
    if marked and (list(stage.loops)[-3:] != marked or not marked[-1].reduces):
        raise ScheduleError("the three loops of tensor_core must stay innermost. Reorder before that step.")
    if any(loop.shared_over for loop in stage.loops):
        _long_rows_fit(plan, stage)
    read, waiting = set[str](), list(stage.reads)  # itself, or through the stages computed inside it
    while waiting:
        if (name := waiting.pop()) not in read:
            read.add(name)
            waiting += plan.stages[name].reads if name in plan.attached else ()
    for cache in plan.caches_in(stage.name):
        _cache_fits(plan, stage, cache, read, kernel)
    for loop in (stage.loops[p.loop] for p in plan.pipelines if p.stage == stage.name):
        if loop.axis or loop.mode not in ("serial", "unroll"):
            raise ScheduleError(
                f"{loop.name} runs in parallel, so it has no later pass to fetch. Pipeline a serial loop."
            )
