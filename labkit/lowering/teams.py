"""How the work-items that share a loop combine what each has: through local memory, or by shuffles."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from labkit.ir import algebra as alg
from labkit.ir.expr import ONE, ZERO, Expr, Load, Name, Op, Reducer, Var, const, load
from labkit.ir.matrices import WARP
from labkit.ir.reducers import combine
from labkit.ir.stmt import Barrier, Block, Declare, For, Let, Section, Store, when
from labkit.ir.symbol import Symbol
from labkit.lowering.context import KernelContext, nest
from labkit.scheduling.loops import Loop

_MOST_READ_IN_TURN = 4


@dataclass
class Team:
    """The items along `across`. Each has a value for every pass of the `spatial` loops."""

    context: KernelContext
    name: str
    reducer: Reducer
    spatial: list[Loop]
    across: Loop
    step: str = "reduce_across"  # that its totals are put down to

    @property
    def count(self) -> int:
        return int(self.across.var.extent.hi)

    @property
    def width(self) -> int:
        """How many of them shuffle together. Only NVIDIA says how a group of several rows falls into sub-groups."""
        target, item = self.context.target, self.context.item
        in_a_row = alg.slope(item, self.across.var.name) == 1
        known = not target or target.ptx or (self.context.items, self.across.axis) == (self.count, "local.x")
        sub_group = (target.shuffle if target else WARP) if self.across.shuffles and in_a_row and known else 0
        return math.gcd(sub_group or 1, self.count)

    def held(self, suffix: str, local: bool = False) -> Load:
        dtype = self.reducer.init.dtype
        return self.context.held(
            f"{self.name}_{suffix}", dtype, self.spatial, "local" if local else "private"
        )

    def each(self, *body: Store | Let) -> Block:
        return nest(self.spatial, body)

    def combined(self, earlier: Expr, later: Expr) -> Expr:
        return combine(self.reducer, earlier, later)

    def at(self, mine: Load, item: Expr) -> Load:
        return load(
            mine.buffer, *(alg.substitute(index, {self.across.var.name: item}) for index in mine.args)
        )

    def rounds(self, count: int, rising: bool, body: Callable[[Expr], Block]) -> Block:
        """A loop over the powers of two below `count`."""
        rounds = Var(
            Symbol("round", key=(self.name, len(self.context.hints))), const((count - 1).bit_length())
        )
        shifted = ("left_shift", ONE) if rising else ("right_shift", const(2 ** int(rounds.hi)))
        stride = alg.apply(*shifted, rounds) if rounds.hi else ONE
        self.context.hints.append(("stride", stride))
        return (For(rounds, body(stride)),)

    def section(self, step: str, what: str, declared: list[Load], body: Block) -> Block:
        steps = self.across.steps
        comment = f"{step}({self.across.name}): {self.count} work-items {what}"
        return (*(Declare(at.buffer, steps) for at in declared), Section(comment, body, steps))

    def butterfly(self, total: Load, count: int, prefix: Load | None = None) -> Block:
        """Each of `count` neighbours ends with the total of all, and in `prefix` that of those before it."""
        ordered = prefix is not None or not self.reducer.commutes

        def swap(stride: Expr) -> Block:
            other = Name(Symbol("other", key=total.buffer.name), total.dtype)
            is_later = alg.less(0, alg.apply("bitwise_and", self.across.var, stride))
            both = self.combined(total, other)
            if not self.reducer.commutes:
                both = self.combined(alg.where(is_later, other, total), alg.where(is_later, total, other))
            grown = (
                [Store(prefix, alg.where(is_later, self.combined(other, prefix), prefix))] if prefix else []
            )
            return self.each(
                Let(other, Op("shuffle_xor", (total, stride), total.dtype)), *grown, Store(total, both)
            )

        return self.rounds(count, ordered, swap)

    def publish(self, total: Load) -> tuple[Load, Block, Callable[[Expr], Load]]:
        """Each sub-group's total goes to local memory. Gives its place, the store, and a way to read the nth."""
        width, item, own = self.width, self.context.item, self.across.var
        shape = (alg.index(self.context.items // width), *total.buffer.shape)
        buffer = self.context.buffer(f"{self.name}_shared", shape, total.dtype, "local")
        mine = load(buffer, alg.floordiv(item, width), *total.args)
        first = alg.floordiv(alg.sub(item, own), width)
        written = when(alg.less(alg.mod(own, width), 1), self.each(Store(mine, total)))
        return mine, written, lambda n: load(buffer, alg.add(first, n), *total.args)

    def sub_groups(self, *body: Callable[[Var], Store]) -> Block:
        number = Var(Symbol("sub_group", key=self.name), const(self.count // self.width))
        return (
            For(
                number, self.each(*(made(number) for made in body)), "unroll" if number.hi < 16 else "serial"
            ),
        )

    def total(self, own: Load) -> tuple[Block, Load]:
        """Gives the statements, and where every item finds the total."""
        if self.width == 1:
            return self.tree(own)
        total, parts = own if own.buffer.scope == "private" else self.held("all"), self.count // self.width
        declared, body = ([], ()) if total is own else ([total], self.each(Store(total, own)))
        body += self.butterfly(total, self.width)
        if parts > 1:
            shared, written, nth = self.publish(total)
            declared.append(shared)
            if parts > _MOST_READ_IN_TURN and self.width % parts == 0:
                body += (*written, *self.each(Store(total, nth(alg.mod(self.across.var, parts)))))
                body += self.butterfly(total, parts)
            else:
                body += (*written, *self.each(Store(total, self.reducer.init)))
                body += self.sub_groups(lambda n: Store(total, self.combined(total, nth(n))))
        what = f"combine their results, by shuffles within each {self.width}"
        return self.section(self.step, what, declared, body), total

    def tree(self, own: Load) -> tuple[Block, Load]:
        mine, item, count, rising = (
            self.held("shared", True),
            self.across.var,
            self.count,
            not self.reducer.commutes,
        )

        def merge(stride: Expr) -> Block:
            partner = alg.add(item, stride)
            low_bits = alg.apply("bitwise_and", item, alg.sub(alg.mul(stride, 2), 1))
            leads = alg.less(low_bits, 1) if rising else alg.less(item, stride)
            has_partner = alg.all_of([leads, *[alg.less(partner, count)] * bool(count & (count - 1))])
            step = self.each(Store(mine, self.combined(mine, self.at(mine, partner))))
            return (*when(has_partner, step), Barrier("full", self.across.steps))

        body = (*self.each(Store(mine, own)), *self.rounds(count, rising, merge))
        what = f"combine their results, {'neighbours first' if rising else 'halving each round'}"
        return self.section(self.step, what, [mine], body), self.at(mine, ZERO)

    def scan(self, total: Load) -> tuple[Block, Load]:
        """`total` goes from an item's own to the team's. Gives the statements, and the total of the items before."""
        before, item, init = self.held("before"), self.across.var, self.reducer.init
        declared = [before]
        if self.width == 1:
            declared.append(mine := self.held("shared", True))

            def widen(stride: Expr) -> Block:
                reaches = alg.negate(alg.less(item, stride))
                grown = Store(total, self.combined(self.at(mine, alg.sub(item, stride)), total))
                return (*when(reaches, self.each(grown)), *self.each(Store(mine, total)))

            earlier = alg.where(alg.less(0, item), self.at(mine, alg.sub(item, 1)), init)
            body = (*self.each(Store(mine, total)), *self.rounds(self.count, True, widen))
            body += self.each(Store(before, earlier), Store(total, self.at(mine, const(self.count - 1))))
            return self.section(
                "scan_across", "scan their totals, reaching twice as far each round", declared, body
            ), before
        body = (*self.each(Store(before, init)), *self.butterfly(total, self.width, before))
        if self.count > self.width:
            shared, written, nth = self.publish(total)
            declared += [shared, base := self.held("base")]
            body += (*written, *self.each(Store(total, init), Store(base, init)))
            body += self.sub_groups(
                lambda n: Store(base, alg.where(alg.equal(n, alg.floordiv(item, self.width)), total, base)),
                lambda n: Store(total, self.combined(total, nth(n))),
            )
            body += self.each(Store(before, self.combined(base, before)))
        what = f"scan their totals, by shuffles within each {self.width}"
        return self.section("scan_across", what, declared, body), before
