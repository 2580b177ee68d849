"""The loops of one stage, and the rewrites that split, fuse, order and mark them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

from labkit.errors import ScheduleError, choices
from labkit.ir import algebra as alg
from labkit.ir import proofs
from labkit.ir.expr import ONE, ZERO, Expr, Var, is_op
from labkit.ir.matrices import Instruction
from labkit.ir.stmt import Axis, Hint, Mode
from labkit.ir.symbol import Symbol


@dataclass(frozen=True)
class Loop:
    """The hardware runs it along `axis`, if it has one. Otherwise each work-item does, in its `mode`.

    It `scans` if each pass goes on from the last one's total. Its work-items may meet by `shuffles`.
    """

    name: str
    var: Var
    reduces: bool
    steps: tuple[int, ...] = ()
    mode: Mode = "serial"
    axis: Axis | None = None
    scans: bool = False
    shuffles: bool = False
    shared_over: int = 0  # terms, beyond which the whole group takes a row
    instruction: Instruction | None = None  # of the tensor cores, if that is its mode

    @property
    def extent(self) -> int | None:
        return alg.fixed(self.var.extent)

    @property
    def is_plain(self) -> bool:
        return self.mode == "serial" and not self.axis and not self.shared_over

    @property
    def value(self) -> Expr:
        return ZERO if self.var.extent is ONE else self.var


@dataclass(frozen=True)
class Loops:
    """Outermost first. `values` gives each original axis in terms of them. `guards` hold where a split overruns.

    `history` lets a stage that is computed tile by tile take the same steps at the tile's size. The variables
    of such loops belong to their `owner`, so that they hide none of the loops around them.
    """

    loops: tuple[Loop, ...]
    values: Mapping[str, Expr]
    fused: tuple[Hint, ...] = ()  # the loops that a fuse made or took
    guards: tuple[Expr, ...] = ()
    history: tuple[tuple[Callable[..., Loops], tuple[Any, ...]], ...] = ()
    owner: str = ""
    renamed: Mapping[str, str] = field(default_factory=dict)  # the loops of a tile that lowering has merged

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", MappingProxyType(dict(self.values)))

    @staticmethod
    def over(axes: Sequence[Var], reductions: Sequence[Var] = (), owner: str = "") -> Loops:
        return Loops((), {}, owner=owner).adding(axes, False).adding(reductions, True)

    def _own(self, name: str) -> str:
        return Symbol(name, self.owner) if self.owner else name

    def adding(self, axes: Sequence[Var], reduces: bool) -> Loops:
        new = tuple(Loop(axis.name, Var(self._own(axis.name), axis.extent), reduces) for axis in axes)
        values = {**self.values, **{loop.name: loop.var for loop in new}}
        return replace(self, loops=self.loops + new, values=values)

    def replaying(self, other: Loops) -> Loops:
        result = self
        for method, args in other.history:
            result = method(result, *args)
        return result

    @property
    def names(self) -> list[str]:
        return [loop.name for loop in self.loops]

    @property
    def hints(self) -> list[Hint]:
        return [(self._own(name), value) for name, value in (*self.values.items(), *self.fused)]

    @property
    def instruction(self) -> Instruction | None:
        """If some of them are on tensor cores."""
        return next((loop.instruction for loop in self.loops if loop.instruction), None)

    def __iter__(self) -> Iterator[Loop]:
        return iter(self.loops)

    def __len__(self) -> int:
        return len(self.loops)

    def __repr__(self) -> str:
        return repr(self.loops)

    def __contains__(self, loop: object) -> bool:
        return loop in (*self.loops, *self.names)

    def __getitem__(self, name: str | int) -> Loop:
        if not isinstance(name, str):
            return self.loops[name]
        for loop in self.loops:
            if loop.name == name:
                return loop
        gone = " any more: it was split or fused" if name in self.values else ""
        raise ScheduleError(f"there is no loop {name!r}{gone}. {choices(name, self.names)}")

    def placed(self, e: Expr) -> Expr:
        """An expression over the original axes, in terms of the loops, for the passes that the guards let through."""

        def settled(node: Expr) -> Expr:
            divides = is_op(node, "floor_divide") and node.args[0].lo >= 0
            room = alg.sub(alg.sub(node.args[1], 1), node.args[0]) if divides else None
            return ZERO if room and any(_implies(guard, room) for guard in self.guards) else node

        e = alg.substitute(e, self.values)
        return alg.rewrite(e, settled, lambda node: bool(node.vars)) if self.guards else e

    def swap(self, old: Sequence[Loop], new: Sequence[Loop], values: Sequence[Expr]) -> Loops:
        """Puts `new` in the place of some adjacent loops, whose variables take `values`."""
        at = self.loops.index(old[0])
        table = {loop.var.name: value for loop, value in zip(old, values, strict=True)}
        return replace(
            self,
            loops=(*self.loops[:at], *new, *self.loops[at + len(old) :]),
            values={name: alg.substitute(value, table) for name, value in self.values.items()},
            fused=tuple((name, alg.substitute(value, table)) for name, value in self.fused),
            guards=tuple(alg.substitute(guard, table) for guard in self.guards),
        )

    def _did(self, method: Callable[..., Loops], *args: Any) -> Loops:
        return replace(self, history=(*self.history, (method, args)))

    def split(self, name: str, factor: int, outer: str, inner: str, steps: tuple[int, ...] = ()) -> Loops:
        old = self[name]
        extent, made_by = old.var.extent, old.steps + steps
        big = Loop(
            outer, Var(self._own(outer), alg.ceildiv(extent, factor)), old.reduces, made_by, scans=old.scans
        )
        small = Loop(inner, Var(self._own(inner), alg.index(factor)), old.reduces, made_by, scans=old.scans)
        value = alg.add(alg.mul(big.value, factor), small.value)
        result = self.swap([old], [big, small], [value])
        if not alg.multiple_of(extent, factor):
            # An earlier guard that already stops this overrun makes a second one idle.
            room = alg.sub(alg.sub(extent, 1), value)
            if not any(_implies(guard, room) for guard in result.guards):
                result = replace(result, guards=(*result.guards, alg.less(value, extent)))
        return result._did(Loops.split, name, factor, outer, inner, steps)

    def fuse(self, names: Sequence[str], into: str, steps: tuple[int, ...] = (), band: int = 1) -> Loops:
        old = [self[name] for name in names]
        extents = [loop.var.extent for loop in old]
        made_by = tuple(step for loop in old for step in loop.steps) + steps
        new = Loop(
            into, Var(self._own(into), alg.product(extents)), old[0].reduces, made_by, scans=old[0].scans
        )
        parts = _in_bands(new.value, extents, band) if band > 1 else alg.unflat(new.value, extents)
        result = self.swap(old, [new], parts)
        taken = () if self.owner else zip(names, parts, strict=True)  # a tile's were only ever a means
        fused = ((into, new.value), *result.fused, *taken)
        return replace(result, fused=fused)._did(Loops.fuse, names, into, steps, band)

    def reorder(self, names: Sequence[str]) -> Loops:
        moved = iter([self[name] for name in names])
        loops = tuple(next(moved) if loop.name in names else loop for loop in self.loops)
        return replace(self, loops=loops)._did(Loops.reorder, names)

    def mark(self, name: str, mode: Mode, steps: tuple[int, ...] = (), axis: Axis | None = None) -> Loops:
        old = self[name]
        new = replace(old, mode=mode, axis=axis, steps=old.steps + steps)
        loops = tuple(new if loop is old else loop for loop in self.loops)
        return replace(self, loops=loops)._did(Loops.mark, name, mode, steps, axis)

    def bind(self, name: str, axis: Axis, steps: tuple[int, ...] = ()) -> Loops:
        return self.mark(name, "serial", steps, axis)

    def changed(self, name: str, changes: Mapping[str, Any]) -> Loops:
        return replace(self, loops=tuple(replace(x, **changes) if x.name == name else x for x in self.loops))

    def noting(self, name: str, changes: Mapping[str, Any]) -> Loops:
        """`changed`, as a step."""
        return self.changed(name, changes)._did(Loops.noting, name, changes)


def _in_bands(position: Expr, extents: Sequence[Expr], band: int) -> list[Expr]:
    """Indices that cover the last two axes by bands of rows, each a column at a time. The last band may be lower."""
    *outer, rows, columns = extents
    *before, within = alg.unflat(position, [*outer, alg.mul(rows, columns)])
    height = alg.minimum(rows, band)
    if rows.hi <= band or alg.multiple_of(rows, band):
        number, column, row = alg.unflat(within, [alg.ceildiv(rows, band), columns, height])
        return [*before, alg.add(alg.mul(number, band), row), column]
    number, rest = alg.unflat(within, [alg.ceildiv(rows, band), alg.mul(columns, band)])
    height = alg.maximum(alg.minimum(alg.sub(rows, alg.mul(number, band)), band), 1)
    found = alg.add(alg.mul(number, band), alg.mod(rest, height)), alg.floordiv(rest, height)
    # Neither passes its end, but only this shows it.
    return [*before, *(alg.minimum(at, alg.sub(n, 1)) for at, n in zip(found, (rows, columns), strict=True))]


def _implies(guard: Expr, room: Expr) -> bool:
    """Whether `guard` keeps `room` from going negative."""
    if not alg.compares_indices(guard):
        return False
    slack = alg.sub(alg.sub(guard.args[1], 1), guard.args[0])
    ours, theirs = alg.terms_of(room)[0], alg.terms_of(slack)[0]
    scale = next((theirs[term] // factor for term, factor in ours.items() if term in theirs), 0)
    return scale > 0 and proofs.never_negative(alg.sub(alg.mul(alg.add(room, 1), scale), alg.add(slack, 1)))
