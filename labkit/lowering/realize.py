"""Turns one stage's loops and body into statements: accumulators, guards and all."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce

from labkit.ir import algebra as alg
from labkit.ir import proofs
from labkit.ir import stmt as st
from labkit.ir.expr import TRUE, ZERO, Buffer, Expr, Load, Name, Reduce, Scope, Var, const, identity, load
from labkit.ir.stmt import Barrier, Block, Declare, For, GridLoop, Section, Store, when
from labkit.ir.symbol import Symbol, fresh
from labkit.scheduling.loops import Loop, Loops
from labkit.scheduling.plan import Cache, guard_and_term, is_short, main_reductions
from labkit.scheduling.stages import rename_reductions


@dataclass
class KernelContext:
    """What the parts of one kernel share while it is built."""

    grid: tuple[GridLoop, ...]
    taken: set[str]
    hints: list[st.Hint] = field(default_factory=list)
    temporaries: list[Buffer] = field(default_factory=list)
    # Each with the guards that only keep its spare elements from being updated.
    accumulators: dict[Buffer, set[Expr]] = field(default_factory=dict)
    zero_unless: dict[Load, set[Expr]] = field(default_factory=dict)
    caches: set[Buffer] = field(default_factory=set)
    # Packed copies, and stand-ins for a tensor in the reads that steps name: each with its tensor and those names.
    origins: dict[Buffer, tuple[Buffer, tuple[str, ...]]] = field(default_factory=dict)

    def buffer(self, name: str, shape: Sequence[Expr], dtype: str, scope: Scope) -> Buffer:
        unique = fresh(name, self.taken)
        self.taken.add(unique)
        return Buffer(unique, tuple(shape), dtype, scope)

    @property
    def items(self) -> int:
        return int(alg.product(var.extent for var in st.work_items(self.grid)).hi)

    @property
    def item(self) -> Expr:
        return st.item_number(self.grid)


def nest(loops: Sequence[Loop], body: Block) -> Block:
    for loop in reversed(loops):
        body = (For(loop.var, body, loop.mode, loop.steps),)
    return body


def in_order(loops: Loops) -> list[Loop]:
    """The loops that a work-item runs, with the vector loop innermost."""
    return sorted((loop for loop in loops if not loop.axis), key=lambda loop: loop.mode == "vector")


def loops_around(loops: Loops, at: str) -> list[Loop]:
    """The work-item's loops that enclose whatever is placed at the loop `at`."""
    before = loops.loops[: loops.names.index(loops.renamed.get(at, at)) + 1]
    return [loop for loop in before if not loop.axis and loop.mode != "vector"]


def combine(op: str, total: Expr, term: Expr) -> Expr:
    return alg.apply("accumulate" if op == "add" else op, total, term)


def _written_out(node: Expr) -> Expr:
    """A short reduction as plain arithmetic, which can be vectorized and cached."""
    if not isinstance(node, Reduce) or not is_short(node) or node.body.reduces:
        return node
    points = itertools.product(*(map(const, range(int(axis.extent.hi))) for axis in node.axes))
    names = [axis.name for axis in node.axes]
    terms = (alg.substitute(node.body, dict(zip(names, point, strict=True))) for point in points)
    start: Expr = identity(node.op, node.dtype)
    return reduce(partial(combine, node.op), terms, start)


def store(context: KernelContext, to: Load, value: Expr) -> Block:
    """A store, after a serial loop for each reduction that is left in its value."""
    before: Block = ()
    while value.reduces:
        node, conditions = next(proofs.guarded(value, lambda node: isinstance(node, Reduce)))
        assert isinstance(node, Reduce)
        needed: Expr = alg.all_of(conditions)
        total = load(context.buffer("total", (), node.dtype, "private"))
        loop = store(context, total, combine(node.op, total, node.body))
        for axis in reversed(node.axes):
            loop = (For(axis, loop),)
        before += (Declare(total.buffer), Store(total, identity(node.op, node.dtype)), *when(needed, loop))
        value = _replace_under(value, node, total, conditions)
    return (*before, Store(to, value))


def _replace_under(value: Expr, old: Reduce, new: Expr, conditions: tuple[Expr, ...]) -> Expr:
    """Replaces `old` where `conditions` are known to hold."""
    # Each part is a node, with the conditions that are yet to be met on the way to it.
    done: dict[tuple[Expr, frozenset[Expr]], Expr] = {}
    stack = [start := (value, frozenset(conditions))]
    while stack:
        node, missing = stack.pop()
        if not (missing and node.reduces):
            done[node, missing] = alg.replace(node, {old: new}) if node.reduces else node
            continue
        operands = zip(node.args, proofs.operand_facts(node), strict=True)
        parts = [(arg, missing - set(facts)) for arg, facts in operands]
        if waiting := [part for part in parts if part not in done]:
            stack += [(node, missing), *waiting]
        else:
            done[node, missing] = node.with_args(tuple(done[part] for part in parts))
    return done[start]


class _Realizer:
    def __init__(
        self, context: KernelContext, loops: Loops, to: Load, body: Expr, valid: Expr, cache: Cache | None
    ) -> None:
        self.context, self.cache = context, cache
        self.scope: Scope = cache.scope if cache and cache.scope else "private"
        found = main_reductions(body)
        self.marks: list[Expr] = [Name(Symbol("total", key=n), node.dtype) for n, node in enumerate(found)]
        self.ops = [node.op for node in found]
        taken = {*loops.values, *(name for value in loops.values.values() for name in value.vars)}
        taken |= {loop.var.name for loop in loops} | {bound.var.name for bound in context.grid}

        def placed(e: Expr) -> Expr:
            e = alg.rewrite(e, _written_out, lambda node: node.reduces)
            return loops.placed(rename_reductions(e, taken))

        parts = [guard_and_term(node) for node in found]
        if len({guard for guard, _ in parts}) > 1:
            parts = [(TRUE, node.body) for node in found]
        self.terms = [placed(term) for _, term in parts]
        self.result = placed(alg.replace(body, dict(zip(found, self.marks, strict=True))))
        self.to = load(to.buffer, *(alg.substitute(at, loops.values) for at in to.args))
        self.valid = alg.substitute(valid, loops.values)
        self.order = in_order(loops)
        self.across = next((loop for loop in loops if loop.reduces and loop.axis), None)
        self.reducing = {loop.var.name for loop in loops if loop.reduces}
        self.guards = alg.all_of([*loops.guards, self.valid, *(placed(guard) for guard, _ in parts)])
        edges = alg.conjuncts(alg.all_of([*loops.guards, self.valid]))
        self.spare = {guard for guard in edges if not guard.vars & self.reducing}
        self.in_range = alg.all_of(guard for guard in loops.guards if not guard.vars & self.reducing)
        if to.buffer.scope == "texture":  # the lanes past the last channel are written too, as zeros
            lane = self.order[-1].var.name
            self.valid = alg.all_of(guard for guard in loops.guards if lane in guard.vars)
            self.in_range = alg.substitute(self.in_range, {lane: ZERO})
        if self.across and to.buffer.scope != "private":
            self.in_range = alg.all_of([self.in_range, alg.less(self.across.value, 1)])
        self.depth = len(loops_around(loops, cache.at)) if cache and cache.at else None

    def finish(self, totals: Sequence[Expr]) -> Block:
        value = alg.replace(self.result, dict(zip(self.marks, totals, strict=True)))
        return store(self.context, self.to, alg.where(self.valid, value, const(0, value.dtype)))

    def spatial(self, loops: Sequence[Loop], body: Block) -> Block:
        return nest([loop for loop in loops if not loop.reduces], when(self.in_range, body))

    def accumulator(self, suffix: str, dtype: str, loops: Sequence[Loop], scope: Scope = "private") -> Load:
        """Storage with an element for each pass of `loops`."""
        kept = [loop.var for loop in loops if loop.value is not ZERO or loop.mode == "tensor_core"]
        shape, at = [var.extent for var in kept], list[Expr](kept)
        if scope == "local":
            shape, at = [alg.index(self.context.items), *shape], [self.context.item, *at]
        return load(self.context.buffer(f"{self.to.buffer.name}_{suffix}", shape, dtype, scope), *at)

    def start(self, totals: Sequence[Load]) -> Block:
        return tuple(Store(at, identity(op, at.dtype)) for op, at in zip(self.ops, totals, strict=True))

    def add(self, totals: Sequence[Load], terms: Sequence[Expr]) -> Block:
        updates = zip(self.ops, totals, terms, strict=True)
        return tuple(s for op, at, term in updates for s in store(self.context, at, combine(op, at, term)))

    def elementwise(self) -> Block:
        if self.cache is None or self.depth is None:
            return self.spatial(self.order, self.finish([]))
        inner, scope, steps = self.order[self.depth :], self.scope, self.cache.steps
        held = self.accumulator(scope, self.result.dtype, inner, scope)
        comment = f"cache_write({self.cache.tensor}): write the tile out"
        write = Section(comment, self.spatial(inner, (Store(self.to, held),)), steps)
        fill = self.spatial(inner, store(self.context, held, self.result))
        return nest(self.order[: self.depth], (Declare(held.buffer, steps), *fill, write))

    def reduction(self) -> Block:
        order = self.order
        first = next((n for n, loop in enumerate(order) if loop.reduces or loop.mode == "vector"), len(order))
        depth = self.depth
        if depth is None:
            serial = [
                n + 1 for n, loop in enumerate(order) if not loop.reduces and loop.is_plain and loop.var.hi
            ]
            depth = max([first, *serial]) if self.to.buffer.scope == "global" else first
        if depth <= first:
            return nest(order[:depth], self.accumulate(order[depth:], self.finish))
        # Some passes of the reduction lie outside the accumulator, so the running totals live in memory.
        homes, declared = [self.to], list[st.Stmt]()
        if len(self.terms) > 1 or self.terms[0].dtype != self.to.dtype:
            name, shape = f"{self.to.buffer.name}_total", self.to.buffer.shape
            is_tile = self.to.buffer.scope in ("local", "private")
            scope: Scope = self.to.buffer.scope if is_tile else "global"
            buffers = [self.context.buffer(name, shape, term.dtype, scope) for term in self.terms]
            homes = [load(buffer, *self.to.args) for buffer in buffers]
            declared += map(Declare, buffers if is_tile else ())
            self.context.temporaries += () if is_tile else buffers
        if self.across or any(loop.reduces for loop in order[depth:]):
            update = nest(order[first:depth], self.accumulate(order[depth:], partial(self.add, homes)))
        else:
            update = nest(order[first:], when(self.guards, self.add(homes, self.terms)))
        last = self.finish(homes)
        end = () if last == (Store(self.to, self.to),) else self.spatial(order[first:], last)
        start = self.spatial(order[first:], self.start(homes))
        return (*declared, *nest(order[:first], (*start, *update, *end)))

    def accumulate(self, inner: list[Loop], finish: Callable[[Sequence[Expr]], Block]) -> Block:
        scope, steps = self.scope, self.cache.steps if self.cache else ()
        spatial = [loop for loop in inner if not loop.reduces]
        lanes = [loop for loop in inner if loop.reduces and loop.mode == "vector"]
        suffix = scope if self.cache else "acc"
        held = [self.accumulator(suffix, term.dtype, spatial + lanes, scope) for term in self.terms]
        self.context.accumulators |= {at.buffer: self.spare for at in held}
        block: Block = tuple(Declare(at.buffer, steps) for at in held)
        block += nest(spatial + lanes, self.start(held))
        block += nest(inner, when(self.guards, self.add(held, self.terms)))
        totals: list[Expr] = list(held)
        for n, op in enumerate(self.ops):
            if lanes:
                fold, totals[n] = self.fold(op, held[n], spatial, lanes[0])
                block += fold
            if self.across:
                tree, totals[n] = self.tree(op, totals[n], spatial, self.across)
                block += tree
        out = self.spatial(inner, finish(totals))
        if self.cache:
            out = (Section(f"cache_write({self.cache.tensor}): write the result out", out, steps),)
        return block + out

    def fold(self, op: str, held: Load, spatial: list[Loop], lanes: Loop) -> tuple[Block, Expr]:
        """Combines the lanes of an accumulator. Gives the statements, and the total."""
        lane = Var(Symbol(lanes.name, key="folded"), lanes.var.extent)
        total = self.accumulator("total", held.dtype, spatial)
        if lane.hi < 4:
            parts = (alg.substitute(held, {lanes.var.name: const(n)}) for n in range(int(lane.hi) + 1))
            body: Block = (Store(total, reduce(partial(combine, op), parts)),)
        else:
            step = Store(total, combine(op, total, alg.substitute(held, {lanes.var.name: lane})))
            loop = For(lane, (step,), "unroll" if lane.hi < 64 else "serial")
            body = (Store(total, identity(op, total.dtype)), loop)
        return (Declare(total.buffer), Section("combine the lanes", nest(spatial, body), lanes.steps)), total

    def tree(self, op: str, own: Expr, spatial: list[Loop], across: Loop) -> tuple[Block, Expr]:
        """Combines the work-items' results pairwise. Gives the statements, and where the total ends up."""
        mine, count = self.accumulator("shared", own.dtype, spatial, "local"), int(across.var.extent.hi)
        rounds = Var(Symbol("round", key=mine.buffer.name), const((count - 1).bit_length()))
        stride = alg.apply("right_shift", const(2 ** int(rounds.hi)), rounds) if rounds.hi else const(1)
        self.context.hints.append(("stride", stride))
        partner = alg.add(across.var, stride)
        merge = Store(mine, combine(op, mine, alg.substitute(mine, {across.var.name: partner})))
        has_partner = [alg.less(across.var, stride), *[alg.less(partner, count)] * bool(count & (count - 1))]
        step = when(alg.all_of(has_partner), nest(spatial, (merge,)))
        halving = For(rounds, (*step, Barrier("full", across.steps)))
        what = f"{count} work-items combine their results, halving each round"
        body = (*nest(spatial, (Store(mine, own),)), halving)
        section = Section(f"reduce_across({across.name}): {what}", body, across.steps)
        return (Declare(mine.buffer, across.steps), section), alg.substitute(mine, {across.var.name: ZERO})


def realize(
    context: KernelContext, loops: Loops, to: Load, body: Expr, valid: Expr = TRUE, cache: Cache | None = None
) -> Block:
    """Statements that store `body` at `to`, and zero where `valid` fails. All three use the stage's axes."""
    realizer = _Realizer(context, loops, to, body, valid, cache)
    return realizer.reduction() if realizer.ops else realizer.elementwise()
