"""Turns one stage's loops and body into statements: accumulators, guards and all."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.dtypes import is_tuple
from labkit.ir.expr import TRUE, ZERO, Expr, Load, Name, Reduce, Reducer, Scope, Var, const, is_op, load
from labkit.ir.reducers import Softmax, combine, ends_by_data, guard_and_term
from labkit.ir.stmt import Block, Declare, For, Section, Store, when
from labkit.ir.symbol import Symbol
from labkit.lowering.context import KernelContext, in_order, loops_around, nest
from labkit.lowering.early_ends import guarded_nest
from labkit.lowering.online import OnlineSoftmax
from labkit.lowering.serial import placed, store
from labkit.lowering.teams import Team
from labkit.scheduling.loops import Loop, Loops
from labkit.scheduling.plan import Cache, main_reductions

Finish = Callable[[Sequence[Expr]], Block]


def lanes_last(loops: Loops) -> Loops:
    """Where order matters, lanes can be side by side only if they take neighbouring terms. Others go in turn."""
    *outer, _ = (loop for loop in loops if loop.reduces or loop.scans)
    return next((loops.changed(x.name, {"mode": "serial"}) for x in outer if x.mode == "vector"), loops)


def _is_idle(guard: Expr, node: Reduce, loops: Loops) -> bool:
    """Whether it tests an axis that data ends: that extent has been tested against the axis's own."""
    axis, end = node.axes[0], guard_and_term(node)[0]
    plain = alg.compares_indices(end) and [x for x in alg.terms_of(end.args[0])[0] if not x.reads] == [axis]
    return plain and ends_by_data(node) and guard is alg.less(loops.values[axis.name], axis.extent)


class _Realizer:
    def __init__(
        self, context: KernelContext, loops: Loops, to: Load, body: Expr, valid: Expr, cache: Cache | None
    ) -> None:
        self.context, self.cache = context, cache
        self.scope: Scope = cache.scope if cache and cache.scope else "private"
        found = main_reductions(body)
        self.marks: list[Expr] = [Name(Symbol("total", key=n), node.dtype) for n, node in enumerate(found)]
        self.reducers = [node.reducer for node in found]
        self.ordered = not all(reducer.commutes for reducer in self.reducers)
        self.loops = loops = lanes_last(loops) if self.ordered else loops
        place = partial(placed, context, loops)
        parts = [guard_and_term(node) for node in found]
        if len({guard for guard, _ in parts}) > 1:
            parts = [(TRUE, node.body) for node in found]
        self.terms = [place(term) for _, term in parts]
        self.end = place(parts[0][0]) if found and found[0].ragged else TRUE
        self.result = place(alg.replace(body, dict(zip(found, self.marks, strict=True))))
        self.to = load(to.buffer, *(alg.substitute(at, loops.values) for at in to.args))
        self.valid = alg.substitute(valid, loops.values)
        self.order = in_order(loops)
        self.across = [loop for loop in loops if loop.reduces and loop.axis][::-1]
        self.reducing = {loop.var.name for loop in loops if loop.reduces}
        own = [guard for guard in loops.guards if not (found and _is_idle(guard, found[0], loops))]
        self.guards = alg.all_of([*own, self.valid, *(place(guard) for guard, _ in parts)])
        edges = alg.conjuncts(alg.all_of([*loops.guards, self.valid]))
        self.edges = [guard for guard in edges if not guard.vars & self.reducing]
        self.spare = set(self.edges)
        self.in_range = alg.all_of(guard for guard in loops.guards if not guard.vars & self.reducing)
        if to.buffer.scope == "texture":  # the lanes past the last channel are written too, as zeros
            lane = self.order[-1].var.name
            self.valid = alg.all_of(guard for guard in loops.guards if lane in guard.vars)
            self.in_range = alg.substitute(self.in_range, {lane: ZERO})
        if self.across and to.buffer.scope != "private":
            self.in_range = alg.all_of([self.in_range, *(alg.less(loop.value, 1) for loop in self.across)])
        self.depth = len(loops_around(loops, cache.at)) if cache and cache.at else None

    def finish(self, totals: Sequence[Expr]) -> Block:
        value = alg.replace(self.result, dict(zip(self.marks, totals, strict=True)))
        return store(self.context, self.to, alg.where(self.valid, value, alg.zero(value.dtype)))

    def spatial(self, loops: Sequence[Loop], body: Block) -> Block:
        return nest([loop for loop in loops if not loop.reduces], when(self.in_range, body))

    def accumulator(self, suffix: str, dtype: str, loops: Sequence[Loop], scope: Scope = "private") -> Load:
        return self.context.held(f"{self.to.buffer.name}_{suffix}", dtype, loops, scope)

    def start(self, totals: Sequence[Load]) -> Block:
        return tuple(Store(at, reducer.init) for reducer, at in zip(self.reducers, totals, strict=True))

    def add(self, totals: Sequence[Load], terms: Sequence[Expr]) -> Block:
        updates = zip(self.reducers, totals, terms, strict=True)
        return tuple(s for how, at, term in updates for s in store(self.context, at, combine(how, at, term)))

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
        # mma in a kernel's own stage needs a cache_write, or a loop of the reduction around it, to be held.
        used = self.loops.instruction
        is_held = used and (used.reads_local or self.to.buffer.scope != "global")
        held = ("vector", "tensor_core") if is_held else ("vector",)
        first = next((n for n, loop in enumerate(order) if loop.reduces or loop.mode in held), len(order))
        depth = self.depth
        if depth is None:
            serial = [
                n + 1 for n, loop in enumerate(order) if not loop.reduces and loop.is_plain and loop.var.hi
            ]
            depth = max([first, *serial]) if self.to.buffer.scope == "global" else first
        if depth <= first or self.ordered or self.end is not TRUE or isinstance(self.reducers[0], Softmax):
            depth = min(depth, first)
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

    def accumulate(self, inner: list[Loop], finish: Finish) -> Block:
        block, totals = self.in_blocks(inner) or self.totals(inner, self.across)
        out = self.spatial(inner, finish(totals))
        if self.cache:
            out = (Section(f"cache_write({self.cache.tensor}): write the result out", out, self.cache.steps),)
        return block + out

    def in_blocks(self, inner: list[Loop]) -> tuple[Block, list[Expr]] | None:
        """As `totals`, for a softmax whose loops let it rescale once for a block of terms."""
        (reducer, *others), term = self.reducers, self.terms[0]
        if others or not isinstance(reducer, Softmax) or not is_op(term, "tuple"):
            return None
        name = self.to.buffer.name
        online = OnlineSoftmax(self.context, name, reducer, term, self.loops, inner, self.guards, self.spare)
        if not online.applies:
            return None
        block, total = online.run(self.end, self.cache.steps if self.cache else ())
        spatial = [loop for loop in inner if not loop.reduces]
        for team in self.across:
            own = self.accumulator("own", total.dtype, spatial)
            block += (Declare(own.buffer), *nest(spatial, (Store(own, total),)))
            tree, total = Team(self.context, name, reducer, spatial, team).total(own)
            block += tree
        return block, [total]

    def turns(self, inner: list[Loop], across: list[Loop]) -> tuple[int, list[Loop]]:
        """To keep the order, what runs side by side is combined in every pass of the serial loops around it.

        Gives how many of `inner` those take up, and `across` if it is inside them.
        """
        serial = [
            n + 1 for n, loop in enumerate(inner) if loop.reduces and loop.mode != "vector" and loop.var.hi
        ]
        place = self.loops.loops.index
        if around := [n for n in serial if across and place(inner[n - 1]) < place(across[0])]:
            return around[-1], across
        return serial[-1] if serial and inner[-1].reduces and inner[-1].mode == "vector" else 0, []

    def totals(self, inner: list[Loop], across: list[Loop]) -> tuple[Block, list[Load]]:
        """Runs the loops. Gives the statements, and where each total ends up."""
        scope, steps = self.scope, self.cache.steps if self.cache else ()
        cut, within = self.turns(inner, across) if self.ordered else (0, [])
        spatial = [loop for loop in inner if not loop.reduces]
        lanes = [loop for loop in inner if loop.reduces and loop.mode == "vector" and not cut]
        suffix = scope if self.cache else "acc"
        held = [self.accumulator(suffix, term.dtype, spatial + lanes, scope) for term in self.terms]
        block: Block = tuple(Declare(at.buffer, steps) for at in held)
        block += nest(spatial + lanes, self.start(held))
        if cut:
            turn, found = self.totals(inner[cut:], within)
            turn += nest([loop for loop in inner[cut:] if not loop.reduces], self.add(held, found))
            block += self.passes(inner[:cut], TRUE, turn, inner[cut:])
        else:
            self.context.accumulators |= {at.buffer: self.spare for at in held}
            block += self.passes(inner, self.guards, self.add(held, self.terms))
        totals = list(held)
        for n, reducer in enumerate(self.reducers):
            if lanes:
                fold, totals[n] = self.fold(reducer, held[n], spatial, lanes[0])
                block += fold
            for team in () if within else across:
                tree, totals[n] = Team(self.context, self.to.buffer.name, reducer, spatial, team).total(
                    totals[n]
                )
                block += tree
        return block, totals

    def passes(self, loops: Sequence[Loop], guards: Expr, body: Block, inside: Sequence[Loop] = ()) -> Block:
        return guarded_nest(self.context, loops, guards, body, self.end, alg.all_of(self.edges), inside)

    def fold(self, reducer: Reducer, held: Load, spatial: list[Loop], lanes: Loop) -> tuple[Block, Load]:
        """Combines the lanes of an accumulator. Gives the statements, and the total."""
        lane = Var(Symbol(lanes.name, key="folded"), lanes.var.extent)
        total = self.accumulator("total", held.dtype, spatial)
        if lane.hi < 4 and not is_tuple(held.dtype):
            parts = (alg.substitute(held, {lanes.var.name: const(n)}) for n in range(int(lane.hi) + 1))
            body: Block = (Store(total, reduce(partial(combine, reducer), parts)),)
        else:
            step = Store(total, combine(reducer, total, alg.substitute(held, {lanes.var.name: lane})))
            body = (Store(total, reducer.init), For(lane, (step,), "unroll" if lane.hi < 64 else "serial"))
        return (Declare(total.buffer), Section("combine the lanes", nest(spatial, body), lanes.steps)), total


def realize(
    context: KernelContext, loops: Loops, to: Load, body: Expr, valid: Expr = TRUE, cache: Cache | None = None
) -> Block:
    """Statements that store `body` at `to`, and zero where `valid` fails. All three use the stage's axes."""
    realizer = _Realizer(context, loops, to, body, valid, cache)
    return realizer.reduction() if realizer.reducers else realizer.elementwise()
