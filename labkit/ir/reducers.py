"""What reducers do, and the two nodes beside `Reduce` that use one: scans and scatters."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from labkit.ir import algebra as alg
from labkit.ir.dtypes import INDEX
from labkit.ir.expr import INF, TRUE, Expr, Name, Op, Reduce, Reducer, Var, const, find, identity, is_op, walk
from labkit.ir.symbol import Symbol

PLAIN = ("add", "maximum", "minimum")
MOST_PASSES = 999_999_999  # the length of an axis that data ends, where no array limits it


def operands(dtype: str) -> tuple[Name, Name]:
    """What stands for the earlier and the later operand in a reducer."""
    return Name(Symbol("earlier"), dtype), Name(Symbol("later"), dtype)


@cache
def plain(op: str, dtype: str) -> Reducer:
    """`op` is one of `PLAIN`."""
    return Reducer(
        op, identity(op, dtype), alg.apply("accumulate" if op == "add" else op, *operands(dtype)), True
    )


def combine(reducer: Reducer, earlier: Expr, later: Expr) -> Expr:
    if reducer.name in PLAIN:
        return reducer.combined.with_args((earlier, later))
    return alg.replace(reducer.combined, dict(zip(operands(earlier.dtype), (earlier, later), strict=True)))


@dataclass(frozen=True, eq=False)
class Softmax(Reducer):
    """Over (score, 1, values...): the largest score, and sums weighted by exp((score - largest) * rate).

    The expression rounds its weights to the type `weights`, so a kernel may.
    """

    weights: str
    rate: float


def exponent(score: Expr, top: Expr, rate: float) -> Expr:
    """Of a weight. While all scores are -inf, taking any number from them gives the weight 0."""
    finite = alg.where(alg.compare("equal", top, const(-INF, top.dtype)), const(0, top.dtype), top)
    below = alg.apply("subtract", score, finite)
    return below if rate == 1 else alg.apply("multiply", below, const(rate, top.dtype))


@cache
def softmax(dtype: str, values: int, weights: str, rate: float) -> Softmax:
    both = [[alg.member(x, n) for n in range(values + 2)] for x in operands(",".join([dtype] * (values + 2)))]
    top = alg.apply("maximum", both[0][0], both[1][0])
    scales = [alg.apply("exp", exponent(own[0], top, rate)) for own in both]
    scaled = [
        [alg.apply("multiply", x, scale) for x in own[1:]] for own, scale in zip(both, scales, strict=True)
    ]
    sums = [alg.apply("accumulate", *pair) for pair in zip(*scaled, strict=True)]
    init = alg.tuple_of([const(-INF, dtype), *[const(0, dtype)] * (values + 1)])
    return Softmax("softmax", init, alg.tuple_of([top, *sums]), True, weights, rate)


def guard_and_term(node: Reduce) -> tuple[Expr, Expr]:
    """A term that changes nothing unless some indices pass a test, as that test and the rest."""
    body = node.body
    if is_op(body, "where") and (node.ragged or not body.args[0].reads) and body.args[2] is node.reducer.init:
        return body.args[0], body.args[1]
    return TRUE, body


def ends_by_data(node: Reduce) -> bool:
    return node.ragged and guard_and_term(node)[0].reads


def follows_pointers(node: Reduce) -> bool:
    """Whether the data says where each run of terms starts, as a sparse matrix's row pointers do."""
    indices = (at for read in walk(guard_and_term(node)[1]) if not isinstance(read, Op) for at in read.args)
    return any(at.reads and not at.vars.isdisjoint(axis.name for axis in node.axes) for at in indices)


def typical_passes(node: Reduce, extent: Callable[[Expr], int]) -> dict[str, int]:
    """Of each axis. Runs that pointers mark out are taken to fill their array, and any other to end half way."""
    passes, guard = {axis.name: extent(axis.extent) for axis in node.axes}, guard_and_term(node)[0]
    for name in guard.vars & passes.keys() if node.ragged else ():
        rows = math.prod(extent(var.extent) for var in find(guard, Var) if var.name not in passes)
        if guard.reads and follows_pointers(node):
            passes[name] = -(-passes[name] // max(rows, 1))
        else:
            passes[name] = -(-passes[name] // 2) if passes[name] < MOST_PASSES else 50
    return passes


@dataclass(frozen=True, eq=False)
class Scan(Expr):
    """`start`, combined with `term` at each value of `axis` up to and including `position`."""

    reducer: Reducer
    term: Expr
    axis: Var
    position: Expr
    start: Expr

    def __post_init__(self) -> None:
        free = self.term.vars - {self.axis.name} | self.position.vars | self.start.vars
        args = self.term, self.position, self.start
        self._derive(args=args, dtype=self.term.dtype, vars=free, reads=True, spans=True)

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Scan(self.reducer, args[0], self.axis, args[1], args[2])

    def __str__(self) -> str:
        return f"scan_{self.reducer.label}"


@dataclass(frozen=True, eq=False)
class Scatter(Expr):
    """The whole body of a stage, which begins as `start`. For each value of `axes`, `value` joins the element `at`.

    Each of those indices is in range, or tests itself.
    """

    reducer: Reducer
    start: Expr
    value: Expr
    at: tuple[Expr, ...]
    axes: tuple[Var, ...]

    def __post_init__(self) -> None:
        assert all(index.dtype == INDEX for index in self.at)
        args = self.start, self.value, *self.at
        self._derive(args=args, dtype=self.value.dtype, vars=self.start.vars, reads=True, spans=True)

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Scatter(self.reducer, args[0], args[1], args[2:], self.axes)

    def __str__(self) -> str:
        return f"scatter_{self.reducer.label}"
