"""The steps that change which stages exist: inlining one, and making new ones from it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from labkit.frontend.expressions.algorithm import Definition
from labkit.ir import algebra as alg
from labkit.ir import proofs
from labkit.ir.expr import TRUE, Buffer, Expr, Load, Reduce, Var, find, load
from labkit.ir.reducers import Scan, guard_and_term
from labkit.ir.symbol import fresh
from labkit.scheduling.loops import Loops
from labkit.scheduling.plan import Plan, Stage, is_short, main_axes, main_reductions, scan_in


def rename_reductions(body: Expr, taken: Iterable[str]) -> Expr:
    """Renames the axes of reductions, so that none hides another, or a name in `taken`."""
    used = {*taken, *body.vars}

    def visit(node: Expr) -> Expr:
        if not isinstance(node, Reduce):
            return node
        inner = {axis.name for nested in find(node.body, Reduce) for axis in nested.axes}
        axes: list[Var] = []
        for axis in node.axes:
            others = (node.body.vars | {a.name for a in (*axes, *node.axes)}) - {axis.name}
            axes.append(Var(fresh(axis.name, used | inner | others), axis.extent))
        values = {old.name: new for old, new in zip(node.axes, axes, strict=True) if old is not new}
        return Reduce(node.reducer, alg.substitute(node.body, values), tuple(axes), node.ragged)

    return alg.rewrite(body, visit, lambda node: node.reduces)


def element(definition: Definition, indices: Sequence[Expr], taken: Iterable[str]) -> Expr:
    """A stage's body at some indices."""
    body = rename_reductions(definition.body, {*taken, *(name for at in indices for name in at.vars)})
    return alg.substitute(body, {axis.name: at for axis, at in zip(definition.axes, indices, strict=True)})


def _expanded(body: Expr, producers: Mapping[Buffer, Definition], taken: set[str]) -> Expr:
    """Puts each producer's element in the place of its load.

    It works from the consumer down, so that a long chain of producers is built once, and not once for each.
    """
    done: dict[Expr, Expr] = {}
    elements: dict[Expr, Expr] = {}
    stack = [body]
    while stack:
        node = stack.pop()
        if node in done:
            continue
        if isinstance(node, Load) and node.buffer in producers and node not in elements:
            elements[node] = element(producers[node.buffer], node.args, taken)
        parts = (elements[node],) if node in elements else node.args
        if waiting := [part for part in parts if part.reads and part not in done]:
            stack += [node, *waiting]
            continue
        new = tuple(done.get(part, part) for part in parts)
        done[node] = new[0] if node in elements else node if new == parts else alg.rebuild(node, new)
    return done[body]


def absorb(stage: Stage, producers: Mapping[Buffer, Definition]) -> Stage:
    """The stage, computing the producers' elements in place of reading them."""
    own = {axis.name for node in find(stage.definition.body, Reduce) for axis in node.axes}
    body = _expanded(stage.definition.body, producers, {*stage.loops.names, *stage.loops.values, *own})
    if body is stage.definition.body:
        return stage
    before, after = main_axes(stage.definition.body), main_axes(body)
    definition = replace(stage.definition, body=body)
    if body.spans and not stage.definition.body.spans:
        return Stage.of(definition)
    if before == after or not before:
        return Stage(definition, stage.loops if before == after else stage.loops.adding(after, True))
    return Stage.of(definition)


def inline(plan: Plan, names: Sequence[str]) -> Plan:
    gone = dict.fromkeys(names)
    producers = {plan.stages[name].definition.buffer: plan.stages[name].definition for name in gone}
    stages = {
        name: absorb(stage, producers) if any(read in gone for read in stage.reads) else stage
        for name, stage in plan.stages.items()
        if name not in gone
    }
    return replace(plan, stages=stages)


def through_buffer(plan: Plan, stage: Stage) -> Plan:
    """The stage, with its steps, fills the buffer "<stage>_unpacked". A new stage copies that into its place."""
    old = stage.definition
    buffer = old.buffer.but(name=fresh(f"{stage.name}_unpacked", plan.buffers))
    filler = Stage(replace(old, buffer=buffer), stage.loops)
    copier = Stage.of(Definition(old.buffer, old.axes, load(buffer, *old.axes)))
    caches = [replace(c, stage=buffer.name) if c.stage == stage.name else c for c in plan.caches]
    # A write cache holds its own stage's tensor.
    caches = [replace(c, tensor=c.stage) if c.kind == "write" else c for c in caches]
    pipelines = [replace(p, stage=buffer.name) if p.stage == stage.name else p for p in plan.pipelines]
    return replace(_with_stages(plan, [filler, copier]), caches=tuple(caches), pipelines=tuple(pipelines))


def _with_stages(plan: Plan, new: Sequence[Stage]) -> Plan:
    """Puts stages in the place of the one that has the name of the last."""
    stages: dict[str, Stage] = {}
    for name, stage in plan.stages.items():
        stages |= {own.name: own for own in new} if name == new[-1].name else {name: stage}
    return replace(plan, stages=stages)


def _stage(name: str, axes: Sequence[Var], body: Expr) -> Stage:
    buffer = Buffer(name, tuple(axis.extent for axis in axes), body.dtype, "global")
    return Stage.of(Definition(buffer, tuple(axes), body))


def _read(stage: Stage) -> Load:
    return load(stage.definition.buffer, *stage.definition.axes)


def _part_of_term(loops: Loops, node: Reduce) -> Expr:
    """In terms of the loops, with their guards."""
    guard, term = guard_and_term(node) if node.ragged else (TRUE, node.body)
    guard, term = (
        alg.substitute(rename_reductions(e, [*loops.names, *loops.values]), loops.values)
        for e in (guard, term)
    )
    return alg.where(alg.all_of([*loops.guards, guard]), term, node.reducer.init)


def partial(plan: Plan, stage: Stage, loop_name: str) -> Plan:
    loops, old = stage.loops, stage.definition
    kept = loops[loop_name]
    rest = tuple(loop.var for loop in loops if loop.reduces and loop is not kept)
    firsts: list[Stage] = []
    totals: dict[Expr, Expr] = {}
    for reduction in main_reductions(old.body):
        reducer = reduction.reducer
        term = _part_of_term(loops, reduction)
        name = fresh(f"{stage.name}_partial", [*plan.buffers, *(first.name for first in firsts)])
        firsts.append(
            _stage(
                name, (kept.var, *old.axes), Reduce(reducer, term, rest, reduction.ragged) if rest else term
            )
        )
        totals[reduction] = Reduce(reducer, _read(firsts[-1]), (kept.var,))
    return _with_stages(plan, [*firsts, Stage.of(replace(old, body=alg.replace(old.body, totals)))])


def scan_in_parts(plan: Plan, stage: Stage, loop_name: str) -> Plan:
    """Two new stages total each pass of the loop, and scan those totals. Each pass then starts from its own."""
    old, scan, loop = stage.definition, scan_in(stage.definition.body), stage.loops[loop_name]
    assert scan and isinstance(along := scan.position, Var)
    length = alg.slope(stage.loops.values[along.name], loop.var.name) or int(along.extent.hi)
    reducer, cut = scan.reducer, old.axes.index(along)
    others = [axis.name for axis in old.axes if axis is not along]
    part = Var(fresh(loop.name, others), loop.var.extent)
    axes = (*old.axes[:cut], part, *old.axes[cut + 1 :])
    k = Var(fresh("k", [axis.name for axis in axes]), alg.index(length))
    at = alg.add(alg.mul(part, length), k)
    term = alg.substitute(rename_reductions(scan.term, [*others, part.name, k.name]), {scan.axis.name: at})
    term = alg.where(proofs.bounds_test([at], [along.extent]), term, reducer.init)
    totals = _stage(fresh(f"{stage.name}_partial", plan.buffers), axes, Reduce(reducer, term, (k,)))
    earlier = Var(scan.axis.name, part.extent)
    before = alg.substitute(_read(totals), {part.name: alg.sub(earlier, 1)})
    carried = Scan(
        reducer, alg.where(alg.less(0, earlier), before, reducer.init), earlier, part, reducer.init
    )
    carry = _stage(fresh(f"{stage.name}_carry", plan.buffers), axes, carried)
    start = alg.substitute(_read(carry), {part.name: alg.floordiv(along, length)})
    body = alg.replace(old.body, {scan: scan.with_args((scan.term, along, start))})
    rescan = Stage(replace(old, body=body), stage.loops.changed(loop_name, {"scans": False}))
    return _with_stages(plan, [totals, carry, rescan])


def misplaced_reductions(definition: Definition) -> list[Reduce]:
    """Those that a loop would compute again in every pass, or that no step can name. The outermost come first."""
    if not definition.body.reduces or definition.body.spans:
        return []
    needed = {axis.name for axis in definition.axes if axis.hi}
    settled = {node for node in main_reductions(definition.body) if node.vars >= needed}
    places: dict[Reduce, list[bool]] = {}
    for node, conditions in proofs.guarded(definition.body, lambda node: isinstance(node, Reduce)):
        assert isinstance(node, Reduce)
        if node not in settled and not is_short(node):
            # A `where` may be all that keeps its reads in range.
            places.setdefault(node, []).append(not conditions or proofs.always_safe(node))
    return [node for node, movable in places.items() if all(movable)]


def hoist(plan: Plan, stage: Stage) -> Plan:
    done: list[Stage] = []
    waiting = [stage]
    while waiting:
        old = waiting.pop().definition
        if not (found := misplaced_reductions(old)):
            done.append(Stage.of(old))
            continue
        # One that is merely not named yet may be so once the others have gone.
        needed = {axis.name for axis in old.axes if axis.hi}
        node = min(found, key=lambda node: node.vars >= needed)
        inner = (var for var in find(node, Var) if var.name in node.vars)
        axes = [var for var in dict.fromkeys([*old.axes, *inner]) if var.name in node.vars]
        taken = [*plan.buffers, old.buffer.name, *(other.name for other in (*done, *waiting))]
        new = _stage(fresh(f"{stage.name}_{node.reducer.label}", taken), axes, node)
        waiting += [Stage.of(replace(old, body=alg.replace(old.body, {node: _read(new)}))), new]
    return _with_stages(plan, done)


def repack(plan: Plan, buffer: Buffer, order: Sequence[int]) -> Plan:
    axes = [Var(f"i{n}", extent) for n, extent in enumerate(buffer.shape)]
    copy = _stage(
        fresh(f"{buffer.name}_repacked", plan.buffers), [axes[n] for n in order], load(buffer, *axes)
    )

    def moved(at: Expr) -> Expr:
        is_old = isinstance(at, Load) and at.buffer is buffer
        return load(copy.definition.buffer, *(at.args[n] for n in order)) if is_old else at

    readers = {
        stage.name: Stage(
            replace(stage.definition, body=alg.rewrite(stage.definition.body, moved)), stage.loops
        )
        for stage in plan.readers[buffer.name]
    }
    return _with_stages(
        replace(plan, stages={**plan.stages, **readers}), [copy, next(iter(readers.values()))]
    )
