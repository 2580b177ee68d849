"""Stages that run row by row with their reader, as the maximum and the sum of a softmax do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from labkit.ir import algebra as alg
from labkit.ir.expr import INF, Expr, Load, Var, find, is_op
from labkit.ir.target import Target
from labkit.recipes import costs, reduction, reuse
from labkit.recipes.base import Pattern, StageSteps, power_above, widest
from labkit.schedules import Schedule
from labkit.scheduling.plan import Plan, Stage, main_axes

_MOST_MEMBERS = 32  # each is placed by a pass over the whole kernel
_MOST_COPIES = (
    32  # a member that is not kept is computed again for each column that reads it, and these multiply
)
_ONE_GROUP = 16384  # elements that one group gets through in the time of a launch
_ITEMS_A_UNIT = 256  # that keep a GPU's memory busy


@dataclass(frozen=True)
class Rows:
    """`keys` pick a row, in terms of the reader's axes. Each member, consumers first, has an axis for each."""

    keys: tuple[Expr, ...]
    members: dict[str, tuple[Var, ...]]
    lead: str  # the reduction that sets how a row is shared out


def _is_key(index: Expr) -> bool:
    divided = is_op(index, "floor_divide") and alg.fixed(index.args[1])
    return isinstance(index.args[0] if divided else index, Var)


def _reads_of(reader: Stage, name: str) -> list[Load]:
    return [at for at in find(reader.definition.body, Load) if at.buffer.name == name]


def _members(plan: Plan, root: Stage, keys: tuple[Expr, ...], allowed: Callable[[str], bool]) -> Rows | None:
    known = {root.name: keys}
    members: dict[str, tuple[Var, ...]] = {}
    waiting, copies = set(root.reads), 1
    while waiting and len(members) < _MOST_MEMBERS:
        name = max(waiting, key=plan.position.__getitem__)
        waiting.remove(name)
        readers = plan.readers[name]
        if name not in plan.stages or not allowed(name) or any(x.name not in known for x in readers):
            continue
        stage = plan.stages[name]
        if reuse.has_own_kernel(stage):
            continue
        reads = [(at, known[reader.name]) for reader in readers for at in _reads_of(reader, name)]
        places = {tuple(at.args.index(key) if key in at.args else -1 for key in own) for at, own in reads}
        if len(places) != 1 or -1 in (place := places.pop()):
            continue
        axes = tuple(stage.definition.axes[n] for n in place)
        if stage.definition.body.reduces:
            if any(axis.hi for axis in stage.definition.axes if axis not in axes):
                continue
            if not main_axes(stage.definition.body) or reuse.contraction(stage) or reuse.window(stage):
                continue
        elif (copies := copies * max(len(_reads_of(reader, name)) for reader in readers)) > _MOST_COPIES:
            break
        known[name] = members[name] = axes
        waiting.update(stage.reads)
    lengths = {
        name: costs.points(k.extent for k in main_axes(plan.stages[name].definition.body)) for name in members
    }
    reducing = [name for name in members if plan.stages[name].definition.body.reduces]
    return Rows(keys, members, max(reducing, key=lengths.__getitem__)) if reducing else None


def _fills_device(lead: Stage, target: Target) -> bool:
    """Whether there are rows enough, since the reductions of a fused row cannot be cut into parts."""
    count = costs.points(lead.definition.buffer.shape)
    length = costs.points(axis.extent for axis in main_axes(lead.definition.body))
    if reduction.runs_along_rows(lead, target):
        short = length <= _ONE_GROUP and all(loop.var.hi < INF for loop in lead.loops)
        return short or count >= target.compute_units * (0.9 if target.gpu else 2)
    # A CPU that walks down columns uses one line of each page.
    return length <= 64 or (target.gpu and count >= _ITEMS_A_UNIT * target.compute_units)


def shared(plan: Plan, root: Stage, target: Target, allowed: Callable[[str], bool]) -> Rows | None:
    """The stages behind `root` that can run inside a loop over its rows, if one of them reduces a row."""
    axes = root.definition.axes
    own = {axis.name for axis in axes}
    tried = set()
    reads = [at for at in find(root.definition.body, Load) if at.buffer.name in plan.stages]
    for at in sorted(reads, key=lambda at: -plan.position[at.buffer.name]):
        keys = tuple(index for index in at.args if index.vars)
        distinct = len(at.vars) == len(keys) and at.vars <= own and all(map(_is_key, keys))
        if not axes or not distinct or keys in tried:
            continue
        tried.add(keys)
        if main_axes(root.definition.body) and any(axis.hi for axis in axes if axis not in keys):
            continue
        found = _members(plan, root, keys, allowed)
        if found and _fills_device(plan.stages[found.lead], target):
            return found
    return None


def _arranged(steps: StageSteps, found: Rows) -> tuple[list[str], list[str]]:
    """Puts the loops over rows outermost. Gives them, and the loops within a row."""
    rows = []
    for key in found.keys:
        (loop,) = key.vars
        rows.append(steps.split(loop, int(key.args[1].hi), f"{loop}o", f"{loop}i")[0] if key.args else loop)
    columns = [loop for loop in steps.spatial if loop not in rows]
    rows = rows or [steps.unit("row")]
    if steps.reducing:  # any others have one pass
        rows, columns = [*columns, *rows], []
    elif not columns:
        columns = [steps.unit("column")]
    steps.reorder(*rows, *columns, *steps.reducing)
    return rows, columns


def pattern(s: Schedule, name: str, found: Rows, target: Target) -> Pattern:
    stages = s.plan.stages
    lead = StageSteps(s, found.lead)
    length, count = lead.extent(*lead.reducing), lead.extent(*lead.spatial)
    width = max(4, *(widest(stages[member].definition.buffer.dtype) for member in found.members))
    between = [member for member in found.members if not stages[member].definition.body.reduces]
    row_bytes = sum(
        width * alg.product(x.extent for x in stages[m].definition.axes if x not in found.members[m]).hi
        for m in between
    )
    along_rows = reduction.runs_along_rows(lead.stage, target)

    def side_by_side(steps: StageSteps, vector: int, items: int = 1, shuffle: bool = False) -> None:
        """The items of a group, and the lanes of a vector, share a row."""
        together = reduction.rows_in_group(target, items, count)
        room = target.local_bytes // 2 * (together == 1) if target.gpu else target.private_bytes // 2
        if between and row_bytes > room:
            steps.s = steps.s.inline(*between)
        rows, columns = _arranged(steps, found)
        if steps.reducing:
            reduction.share_row(steps, target, items, vector, shuffle)
        else:
            piece, lane = steps.split(steps.fuse(columns, "column"), min(vector, 16), "piece", "lane")
            if target.gpu:
                turn, item = steps.split(piece, items, "turn", "item")
                steps.bind({item: "local.x"})
                steps.unroll_if_short(turn, most=16)
            steps.vectorize(lane)
        row = reduction.spread_rows(steps, target, rows, together)
        for member in (member for member in found.members if member in steps.s.plan.stages):
            if member in between:
                steps.cache(member, "local" if target.gpu else "private", row, min(vector, 16), computed=True)
            else:
                with steps.of(member) as inner:
                    reduction.share_row(inner, target, items, vector, shuffle)
                steps.cache(member, "private", row, 1, computed=True)

    def apart(steps: StageSteps, vector: int, items: int = 1) -> None:
        """Each item, and each lane, has a row to itself."""
        if between and row_bytes * vector > (128 if target.gpu else target.private_bytes // 2):
            steps.s = steps.s.inline(*between)
        rows, columns = _arranged(steps, found)

        def by_lanes(steps: StageSteps, loop: str) -> str:
            piece, lane = steps.split(loop, vector, "piece", "lane")
            steps.reorder(*(other for other in steps.stage.loops.names if other != lane), lane)
            steps.vectorize(lane)
            return piece

        rows[-1] = by_lanes(steps, rows[-1])
        steps.unroll_if_short(*columns, *steps.reducing, most=16)
        row = reduction.spread_results(steps, target, rows, items)
        for member, axes in found.members.items():
            if member in steps.s.plan.stages:
                with steps.of(member) as inner:
                    inner.unroll_if_short(*inner.reducing, most=16)
                    if axes:
                        by_lanes(inner, axes[-1].name)
                steps.cache(member, "private", row, 1, computed=True)

    if not along_rows:
        vector = 1 if target.gpu else min(max(target.vector_bytes // width, 1) * 2, power_above(count))
        knobs = reduction.sharing_knobs(target, min(128, target.max_items), vector, along_rows=False)
        return Pattern(knobs, apart)
    items, vector = reduction.row_defaults(lead, target, width)
    if length < reduction.SHORT:  # items that each wrote a row would leave every sector part full
        items = min(length // vector, 2 if length < 7 * vector else 4)
    return Pattern(reduction.sharing_knobs(target, items, vector, along_rows=True), side_by_side)
