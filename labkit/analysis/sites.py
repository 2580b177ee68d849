"""Finds each access and each float operation of a kernel, with the loops and conditions around it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from labkit.analysis.counting import count
from labkit.analysis.indices import Bound, Indices, Sizes, parameters, unknown
from labkit.ir import algebra as alg
from labkit.ir import proofs
from labkit.ir import stmt as st
from labkit.ir.dtypes import INDEX, is_float
from labkit.ir.expr import FALSE, INF, TRUE, ZERO, Buffer, Call, Expr, Load, Op, Var, is_op
from labkit.ir.matrices import BLOCK
from labkit.ir.operations import ON_HALVES
from labkit.ir.symbol import Symbol, label_of

_NO_ARITHMETIC = (
    "cast",
    "where",
    "broadcast",
    "pack",
    "lane",
    "tuple",
    "member",
    "shuffle_xor",
    "view",
    *ON_HALVES,
)


@dataclass(frozen=True, eq=False)
class Loop:
    """It makes up to `passes`, while its `limits` hold. Only data can tell where an `open_ended` one stops."""

    var: Var
    passes: int
    mode: st.Mode | st.Axis
    limits: tuple[Expr, ...] = ()
    open_ended: bool = False
    has_barrier: bool = False
    stop: Expr | None = None  # if it is read from the data


@dataclass(frozen=True)
class Place:
    """Where something runs. The loops start with those of the grid."""

    loops: tuple[Loop, ...]
    tests: tuple[Expr, ...] = ()

    def under(self, test: Expr) -> Place:
        new = [part for part in alg.conjuncts(test) if part not in self.tests]
        return Place(self.loops, (*self.tests, *new)) if new else self

    @property
    def conditions(self) -> tuple[Expr, ...]:
        return (*self.tests, *(limit for loop in self.loops for limit in loop.limits))

    @property
    def open_ended(self) -> bool:
        return any(loop.open_ended for loop in self.loops)

    def runs(self) -> tuple[int, bool]:
        """How often it is reached over the launch, and whether that is exact."""
        total, exact = count({loop.var.name: loop.passes for loop in self.loops}, self.conditions)
        return total, exact and not self.open_ended


@dataclass(frozen=True)
class Site:
    """A read, a write or an atomic update. Two reads with one `version` see the same contents."""

    at: Load
    kind: str
    place: Place
    version: int


def _below(var: Var, stop: Expr) -> Iterator[Expr]:
    """var < stop, as linear tests where that can be done, since those are counted without enumerating."""
    for term, factor in alg.terms_of(stop)[0].items():
        rest = alg.sub(stop, term)
        if factor == 1 and is_op(term, "minimum"):
            for arg in term.args:
                yield from _below(var, alg.add(rest, arg))
            return
        if factor == 1 and is_op(term, "floor_divide") and (alg.fixed(term.args[1]) or 0) > 0:
            needed = alg.mul(alg.add(alg.sub(var, rest), 1), term.args[1])
            yield alg.less(needed, alg.add(term.args[0], 1))
            return
    yield alg.less(var, stop)


def _jumps(block: st.Block, kind: str) -> bool:
    """Whether a jump of this kind leaves the block. An inner loop catches its own breaks."""
    return any(
        stmt.kind == kind if isinstance(stmt, st.Jump) else _jumps(st.children(stmt), kind)
        for stmt in block
        if kind == "return" or not isinstance(stmt, st.For | st.Repeat)
    )


class Sites:
    """`accesses` leaves out private arrays, which are taken to be registers."""

    def __init__(self, module: st.Module, kernel: st.KernelFunction, sizes: Sizes) -> None:
        self.indices = Indices(module, kernel, sizes)
        self.accesses: list[Site] = []
        self.flops: Counter[tuple[Place, str]] = Counter()  # by the type of the result
        self.matrix_flops: Counter[Place] = Counter()
        self.open_ended = False  # whether any loop is
        self.by_data: list[tuple[Loop, Place]] = []
        self.arrays = {name: x for name, x in (sizes or {}).items() if isinstance(x, np.ndarray) and x.size}
        self._writes: Counter[Buffer] = Counter()
        self._barriers = 0
        extents = [self.indices.extent(loop.var.extent) for loop in kernel.grid]
        self.grid = tuple(
            Loop(Var(loop.var.name, alg.index(n)), n, loop.axis)
            for loop, n in zip(kernel.grid, extents, strict=True)
        )
        self._block(kernel.body, Place(self.grid), {loop.var.name: loop.var for loop in self.grid})

    def _block(self, block: st.Block, place: Place, bound: Bound) -> Expr:
        """Gives the condition under which its end is reached."""
        reached: Expr = TRUE
        for stmt in block:
            goes_on = self._statement(stmt, place, bound)
            if goes_on is not TRUE:
                place, reached = place.under(goes_on), alg.all_of([reached, goes_on])
        return reached

    def _statement(self, stmt: st.Stmt, place: Place, bound: Bound) -> Expr:
        match stmt:
            case st.Store() | st.Atomic():
                self._values((*stmt.to.args, stmt.value), place, bound)
                self._access(stmt.to, "write" if isinstance(stmt, st.Store) else "update", place, bound)
                self._writes[stmt.to.buffer] += 1
                return TRUE
            case st.TileCopy():
                self._copy(stmt, place, bound)
                return TRUE
            case st.MatrixProduct(instruction=used):
                self.matrix_flops[place] += 2 * used.rows * stmt.columns * BLOCK // used.lanes
                for (_, at), side in zip(stmt.places[1:], (used.rows, stmt.columns), strict=True):
                    self._access(Load(at.buffer, at.args, side * BLOCK // used.lanes), "read", place, bound)
                return TRUE
            case st.Barrier() | st.Intrinsic():
                self._barriers += 1
                return TRUE
        self._values(st.own_exprs(stmt), place, bound)
        match stmt:
            case st.Let():
                bound[stmt.name] = self.indices.of(stmt.value, bound)
            case st.Jump():
                return FALSE
            case st.Section():
                return self._block(stmt.body, place, bound)
            case st.If():
                test = self.indices.of(stmt.test, bound)
                sides = ((test, stmt.body), (alg.negate(test), stmt.otherwise))
                ends = [self._block(body, place.under(when), dict(bound)) for when, body in sides]
                if ends != [TRUE, TRUE]:
                    return alg.either(alg.all_of([test, ends[0]]), alg.all_of([sides[1][0], ends[1]]))
            case st.For() | st.Repeat():
                loop = self._loop(stmt, len(place.loops), bound)
                self.open_ended |= loop.open_ended
                self.by_data += [(loop, place)] if loop.stop else []
                own: Bound = {stmt.var.name: loop.var} if isinstance(stmt, st.For) else {}
                self._block(stmt.body, Place((*place.loops, loop), place.tests), bound | own)
                return unknown("bool") if _jumps(stmt.body, "return") else TRUE
        return TRUE

    def _copy(self, stmt: st.TileCopy, place: Place, bound: Bound) -> None:
        """It counts as an access to each row of its tile. Those past the array's end are not read."""
        (_, to), (_, source) = stmt.places[:2]
        *sides, width = stmt.shape
        rows = [Var(Symbol("row", key=("copied", n)), alg.index(side)) for n, side in enumerate(sides)]
        place = Place((*place.loops, *(Loop(row, int(row.extent.hi), "unroll") for row in rows)), place.tests)
        bound = bound | {row.name: row for row in rows}
        column = alg.add(to.args[-1], alg.mul(alg.flat(rows, [row.extent for row in rows]), width))
        self._access(Load(to.buffer, (*to.args[:-1], column), width), "write", place, bound)
        self._writes[to.buffer] += 1
        at = source.args
        if stmt.name == "copy_bulk":
            at = tuple(map(alg.add, stmt.values, [*rows, ZERO]))
            place = place.under(self.indices.of(proofs.bounds_test(at, source.buffer.shape), bound))
            at = at if len(at) == len(source.args) else (alg.flat(at, source.buffer.shape),)
        self._access(Load(source.buffer, at, width), "read", place, bound)

    def _loop(self, stmt: st.For | st.Repeat, depth: int, bound: Bound) -> Loop:
        """Its variable takes a name of its own, since a helper's loop may have the name of its caller's."""
        name = Symbol(label_of(stmt.var.name) if isinstance(stmt, st.For) else "pass", key=depth)
        stop = self.indices.of(st.own_exprs(stmt)[0] if isinstance(stmt, st.For) else unknown(INDEX), bound)
        if isinstance(stmt, st.Repeat) or stop.reads or stop.hi == INF:
            return Loop(Var(name, unknown(INDEX)), 1, "serial", open_ended=True, stop=stop)
        passes = max(int(stop.hi), 0)
        # A loop that happens to make one pass is still a loop to the driver, so its variable must not fold away.
        var = Var(name, alg.index(max(passes, 2)))
        limits = tuple(test for test in _below(var, stop) if test is not TRUE and stop.lo < passes)
        leaves = _jumps(stmt.body, "break") or _jumps(stmt.body, "return")
        has_barrier = any(isinstance(inner, st.Barrier) for inner in st.statements(stmt.body))
        return Loop(var, passes, stmt.mode, limits, leaves, has_barrier)

    def _values(self, roots: tuple[Expr, ...], place: Place, bound: Bound) -> None:
        """A node that a statement uses twice is evaluated once. Those under the fewest conditions go first."""
        seen: dict[Expr, list[set[Expr]]] = {}
        waiting = [(roots, place)]
        for first, here in waiting:
            stack, tests = list(reversed(first)), set(here.tests)
            while stack:
                node = stack.pop()
                is_plain_index = node.dtype == INDEX and not node.reads
                if is_plain_index or any(earlier <= tests for earlier in seen.get(node, ())):
                    continue
                seen.setdefault(node, []).append(tests)
                self._value(node, here, bound)
                lazy = self._lazy_operands(node, bound)
                stack += node.args[:1] if lazy else reversed(node.args)
                waiting += [((arg,), here.under(test)) for arg, test in lazy]

    def _lazy_operands(self, node: Expr, bound: Bound) -> list[tuple[Expr, Expr]]:
        """Those that a choice, an `and` or an `or` may skip, each with the condition for evaluating it."""
        is_logic = node.dtype == "bool" and is_op(node, "bitwise_and", "bitwise_or")
        if not (is_logic or is_op(node, "where")) or node.args[0].lanes > 1:
            return []
        test = self.indices.of(node.args[0], bound)
        conditions = [alg.negate(test)] if is_op(node, "bitwise_or") else [test, alg.negate(test)]
        return list(zip(node.args[1:], conditions, strict=False))

    def _value(self, node: Expr, place: Place, bound: Bound) -> None:
        match node:
            case Load():
                self._access(node, "read", place, bound)
            case Call():
                function = self.indices.functions[node.function]
                args = tuple(self.indices.of(arg, bound) for arg in node.args)
                self._block(function.body, place, parameters(function, args))
            case Op() if node.op not in _NO_ARITHMETIC and is_float(node.dtype):
                self.flops[place, node.dtype] += node.lanes

    def _access(self, at: Load, kind: str, place: Place, bound: Bound) -> None:
        if at.buffer.scope != "private" and FALSE not in place.tests:
            at = Load(at.buffer, tuple(self.indices.of(index, bound) for index in at.args), at.lanes)
            version = self._writes[at.buffer] + self._barriers * (at.buffer.scope == "local")
            self.accesses.append(Site(at, kind, place, version))
