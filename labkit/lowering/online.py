"""Lowers a softmax that is taken in one pass, a block of terms at a time.

Its reducer would work out two exponentials for every term of every result. Here the results that share a row of
scores share its weights, and the sums are rescaled once for each block: the passes of the outermost reduction loop.
"""

from dataclasses import replace

from labkit.ir import algebra as alg
from labkit.ir.dtypes import is_half
from labkit.ir.expr import INF, TRUE, Const, Expr, Load, Reducer, Var, const, is_op, load
from labkit.ir.matrices import PIECE_BYTES
from labkit.ir.reducers import Softmax, exponent, operands, plain
from labkit.ir.stmt import Block, Declare, Section, Store, when
from labkit.ir.symbol import Symbol
from labkit.lowering.context import KernelContext, nest
from labkit.lowering.early_ends import guarded_nest
from labkit.lowering.fragments import ROW_LANES
from labkit.lowering.serial import store
from labkit.lowering.teams import Team
from labkit.scheduling.loops import Loop, Loops

_PADDING = 4  # floats, which keep the rows of neighbouring teams in different banks


def _is_minus_infinity(e: Expr) -> bool:
    e = e.args[0] if is_op(e, "cast") else e
    return isinstance(e, Const) and e.value == -INF


def unmasked(score: Expr) -> Expr:
    """A test of indices without which a score is -inf."""
    if is_op(score, "where"):
        test, a, b = score.args
        own = test if _is_minus_infinity(b) else alg.negate(test) if _is_minus_infinity(a) else TRUE
        inner = unmasked(a) if _is_minus_infinity(b) else unmasked(b) if _is_minus_infinity(a) else TRUE
        return alg.all_of([inner, *(part for part in alg.conjuncts(own) if not part.reads)])
    if is_op(score, "multiply", "divide") and isinstance(by := score.args[1], Const) and 0 < by.value < INF:
        return unmasked(score.args[0])
    return alg.all_of(map(unmasked, score.args)) if is_op(score, "add", "cast") and score.chooses else TRUE


class OnlineSoftmax:
    """`inner` are the loops that run while the sums are held. `edges` are those of the `guards` that bound results."""

    def __init__(
        self,
        context: KernelContext,
        name: str,
        reducer: Softmax,
        term: Expr,
        loops: Loops,
        inner: list[Loop],
        guards: Expr,
        edges: set[Expr],
    ) -> None:
        self.context, self.name, self.reducer, self.inner = context, name, reducer, inner
        self.guards, self.edges = guards, edges
        self.score, _, *self.values = term.args
        self.dtype = self.score.dtype
        cut = next((n + 1 for n, loop in enumerate(inner) if loop.reduces), 0)
        self.around, self.block = inner[:cut], inner[cut:]
        # A guard that shares a loop with the scores is theirs, and so are its other loops.
        moving, self.tests = set(self.score.vars), list[Expr]()
        while more := [
            t for t in alg.conjuncts(guards) if t not in self.tests and (t.vars & moving or t not in edges)
        ]:
            self.tests += more
            moving.update(*(test.vars for test in more))
        self.scoring = [loop for loop in self.block if loop.reduces or loop.var.name in moving]
        self.rows = [loop for loop in self.scoring if not loop.reduces]
        self.keys = [loop for loop in self.scoring if loop.reduces]
        on_cores = not loops.instruction and self.keys and not any(x.reduces and x.axis for x in loops)
        shared = (
            x for x in loops if on_cores and x.axis == "local.x" and x.var.hi and x.var.name not in moving
        )
        self.team = next(shared, None)
        self.tensor_cores = bool(loops.instruction)
        self.applies = bool(cut) and self.around[-1].mode in ("serial", "unroll")
        self.applies &= all(loop.extent for loop in self.block)

    def held(self, suffix: str, loops: list[Loop]) -> Load:
        return self.context.held(f"{self.name}_{suffix}", self.dtype, loops)

    def weight(self, score: Expr, top: Expr) -> Expr:
        return alg.apply("weight_of" if self.tensor_cores else "exp", exponent(score, top, self.reducer.rate))

    def maximum(self) -> Reducer:
        usual, target = plain("maximum", self.dtype), self.context.target
        if not (target and target.ampere and self.dtype == "float32"):
            return usual
        return Reducer("larger", usual.init, alg.apply("larger", *operands(self.dtype)), True)

    def joined(self, reducer: Reducer, own: Load, rows: list[Loop]) -> Block:
        """Each of the work-items that share a row ends with what all of them have."""
        if self.tensor_cores:
            lanes = Loop("lanes", Var(Symbol("row lane"), alg.index(ROW_LANES)), True)
            return Team(self.context, self.name, reducer, rows, lanes).butterfly(own, ROW_LANES)
        if not self.team:
            return ()
        team = Team(
            self.context, self.name, reducer, rows, replace(self.team, shuffles=True), "online_softmax"
        )
        block, total = team.total(own)
        return block + (() if total is own else nest(rows, (Store(own, total),)))

    def dealt(self, team: Loop) -> tuple[list[Loop], dict[str, Expr], Expr, Load, Load]:
        """The items that share a row take its terms in turn, and pass their weights through local memory.

        Gives an item's loops, what the block's become, its test, and where it writes a weight, and reads one.
        """
        extents = [loop.var.extent for loop in self.keys]
        count, items = alg.product(extents), team.var.extent
        turn = Loop("turn", Var(Symbol("key_turn"), alg.ceildiv(count, items)), True, mode="unroll")
        key = alg.add(alg.mul(turn.var, items), team.var)
        values = {loop.var.name: at for loop, at in zip(self.keys, alg.unflat(key, extents), strict=True)}
        room = alg.add(alg.mul(turn.var.extent, items), _PADDING)
        teams = alg.floordiv(self.context.items, items)
        shape = [*(loop.var.extent for loop in self.rows), teams, room]
        weights = self.context.buffer(f"{self.name}_weights", shape, self.dtype, "local")
        row = [*(loop.var for loop in self.rows), alg.floordiv(self.context.item, items)]
        read = load(weights, *row, alg.flat([loop.var for loop in self.keys], extents))
        return [*self.rows, turn], values, alg.less(key, count), load(weights, *row, key), read

    def run(self, end: Expr, steps: tuple[int, ...]) -> tuple[Block, Expr]:
        """Gives the statements, and the reducer's total."""
        zero, lowest, larger = const(0, self.dtype), const(-INF, self.dtype), self.maximum()
        rows = [*(loop for loop in self.around if not loop.reduces), *self.rows]
        results = [loop for loop in self.inner if not loop.reduces]
        top, total = self.held("top", rows), self.held("total", rows)
        sums = [self.held("acc", results) for _ in self.values]
        start: Block = tuple(Declare(at.buffer, steps) for at in (top, total, *sums))
        start += nest(rows, (Store(top, lowest), Store(total, zero)))
        start += nest(results, tuple(Store(at, zero) for at in sums)) if sums else ()

        score = alg.where(alg.all_of(self.tests), self.score, lowest)
        if self.team:
            loops, values, in_block, written, weights = self.dealt(self.team)
            score = alg.where(in_block, alg.substitute(score, values), lowest)
            scores = self.held("block", loops)
        else:
            loops = self.scoring
            scores = written = weights = self.held("weights", loops)
        self.context.scores[scores.buffer] = self.edges
        new_top, rescale = self.held("new_top", self.rows), self.held("rescale", self.rows)
        lanes = [replace(x, mode="unroll") if x.reduces and x.mode == "vector" else x for x in loops]
        largest = (
            *nest(self.rows, (Store(new_top, top),)),
            *nest(loops, store(self.context, scores, score)),
            *nest(lanes, (Store(new_top, alg.apply(larger.name, new_top, scores)),)),
            *self.joined(larger, new_top, self.rows),
        )
        scaled = (Store(at, alg.apply("multiply", at, rescale)) for at in (total, *sums))
        rescaling = nest(
            self.rows, (Store(rescale, self.weight(top, new_top)), Store(top, new_top), next(scaled))
        )
        rescaling += nest([loop for loop in self.block if not loop.reduces], tuple(scaled)) if sums else ()
        weighing = (
            *nest(loops, (Store(scores, self.weight(scores, top)),)),
            *(nest(loops, (Store(written, scores),)) if self.team else ()),
            *nest(lanes, (Store(total, alg.apply("accumulate", total, scores)),)),
        )
        body = (
            *(Declare(at.buffer) for at in (scores, new_top, rescale)),
            *[Declare(weights.buffer, align=PIECE_BYTES)] * bool(self.team),  # so that reads can be merged
            Section("online_softmax: the largest score so far, with this block's", largest),
            Section("online_softmax: rescale what was summed under the old one", rescaling),
            Section("online_softmax: this block's weights", weighing),
            *self.products(sums, weights),
        )
        end = alg.all_of([end, unmasked(self.score)])
        passes = guarded_nest(self.context, self.around, TRUE, body, end, alg.all_of(self.edges), self.block)
        finish = self.joined(plain("add", self.dtype), total, rows)
        return (*start, *passes, *finish), alg.tuple_of([top, total, *sums])

    def products(self, sums: list[Load], weights: Load) -> Block:
        self.context.accumulators |= {at.buffer: self.edges for at in sums}
        self.context.zero_unless[weights] = set(self.tests)
        weight: Expr = weights
        if self.tensor_cores and is_half(self.reducer.weights):
            weight = alg.cast(alg.cast(weights, self.reducer.weights), self.dtype)
        loops = [replace(x, mode="unroll") if x.reduces and x.mode == "vector" else x for x in self.block]
        made: Block = ()
        for at, value in zip(sums, self.values, strict=True):
            update = store(
                self.context, at, alg.apply("accumulate", at, alg.apply("multiply", weight, value))
            )
            made += nest(loops, when(self.guards, update))
        return made
