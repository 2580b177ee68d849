"""The loops of one stage, and the rewrites that split, fuse, order and mark them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from labkit.errors import ScheduleError, choices
from labkit.ir import algebra as alg
from labkit.ir import proofs
from labkit.ir.expr import ONE, ZERO, Expr, Var
from labkit.ir.stmt import GROUP_AXES, LOCAL_AXES


@dataclass(frozen=True)
class Loop:
    """`kind` is serial, unroll, vector, tensor_core, or the hardware axis that runs the loop."""

    name: str
    var: Var
    reduces: bool
    kind: str = "serial"
    steps: tuple[int, ...] = ()

    @property
    def bound(self) -> bool:
        return self.kind in GROUP_AXES or self.kind in LOCAL_AXES

    @property
    def value(self) -> Expr:
        return ZERO if self.var.extent is ONE else self.var


@dataclass(frozen=True)
class Loops:
    """`values` gives each original axis in terms of the loops. `guards` hold where a split overruns.

    `history` lets a stage that is computed tile by tile take the same steps at the tile's size.
    """

    loops: tuple[Loop, ...]
    values: Mapping[str, Expr]
    fused: tuple[tuple[str, Expr], ...] = ()
    guards: tuple[Expr, ...] = ()
    history: tuple[tuple[str, tuple[Any, ...]], ...] = ()
    prefix: str = ""

    @staticmethod
    def over(axes: Sequence[Var], reductions: Sequence[Var] = (), prefix: str = "") -> Loops:
        return Loops((), {}, prefix=prefix).adding(axes, False).adding(reductions, True)

    def adding(self, axes: Sequence[Var], reduces: bool) -> Loops:
        new = tuple(Loop(axis.name, Var(self.prefix + axis.name, axis.extent), reduces) for axis in axes)
        values = {**self.values, **{loop.name: loop.var for loop in new}}
        return replace(self, loops=self.loops + new, values=values)

    def replaying(self, other: Loops) -> Loops:
        result = self
        for method, args in other.history:
            result = getattr(result, method)(*args)
        return result

    @property
    def names(self) -> list[str]:
        return [loop.name for loop in self.loops]

    @property
    def hints(self) -> list[tuple[str, Expr]]:
        return [(self.prefix + name, value) for name, value in (*self.fused, *self.values.items())]

    def __getitem__(self, name: str) -> Loop:
        for loop in self.loops:
            if loop.name == name:
                return loop
        gone = " any more: it was split or fused" if name in self.values else ""
        raise ScheduleError(f"there is no loop {name!r}{gone}. {choices(name, self.names)}")

    def _plain(self, name: str, verb: str) -> Loop:
        loop = self[name]
        if loop.kind != "serial":
            raise ScheduleError(
                f"cannot {verb} {name}: it is already {loop.kind}. Drop one of the two steps, or {verb} "
                "first."
            )
        return loop

    def _swap(self, old: Sequence[Loop], new: Sequence[Loop], values: Mapping[str, Expr]) -> Loops:
        at = self.loops.index(old[0])
        loops = (*self.loops[:at], *new, *self.loops[at + len(old) :])
        for loop in new:
            if (
                not isinstance(loop.name, str)
                or not loop.name
                or [x.name for x in loops].count(loop.name) > 1
            ):
                raise ScheduleError(
                    f"{loop.name!r} cannot name a new loop: it is taken, or empty. Choose another with into=."
                )
        return replace(
            self,
            loops=loops,
            values={name: alg.substitute(value, values) for name, value in self.values.items()},
            fused=tuple((name, alg.substitute(value, values)) for name, value in self.fused),
            guards=tuple(alg.substitute(guard, values) for guard in self.guards),
        )

    def _did(self, method: str, *args: Any) -> Loops:
        return replace(self, history=(*self.history, (method, args)))

    def split(self, name: str, factor: int, outer: str, inner: str, steps: tuple[int, ...] = ()) -> Loops:
        old = self._plain(name, "split")
        extent, made_by = old.var.extent, old.steps + steps
        big = Loop(outer, Var(self.prefix + outer, alg.ceildiv(extent, factor)), old.reduces, steps=made_by)
        small = Loop(inner, Var(self.prefix + inner, alg.index(factor)), old.reduces, steps=made_by)
        value = alg.add(alg.mul(big.value, factor), small.value)
        result = self._swap([old], [big, small], {old.var.name: value})
        if not alg.multiple_of(extent, factor):
            # An earlier guard that already stops this overrun makes a second one idle.
            room = alg.sub(alg.sub(extent, 1), value)
            if not any(_implies(guard, room) for guard in result.guards):
                result = replace(result, guards=(*result.guards, alg.less(value, extent)))
        return result._did("split", name, factor, outer, inner, steps)

    def fuse(self, names: tuple[str, ...], into: str, steps: tuple[int, ...] = ()) -> Loops:
        old = [self._plain(name, "fuse") for name in names]
        at = self.loops.index(old[0])
        if list(self.loops[at : at + len(old)]) != old:
            raise ScheduleError(
                f"cannot fuse {', '.join(names)}: they must be adjacent and in that order, but the loops "
                f"are {', '.join(self.names)}. Reorder first."
            )
        if len({loop.reduces for loop in old}) > 1:
            raise ScheduleError(
                f"cannot fuse {', '.join(names)}: only some are reduction loops. Fuse each kind apart."
            )
        extents = [loop.var.extent for loop in old]
        made_by = tuple(step for loop in old for step in loop.steps) + steps
        new = Loop(into, Var(self.prefix + into, alg.product(extents)), old[0].reduces, steps=made_by)
        parts = alg.unflat(new.value, extents)
        result = self._swap(old, [new], {loop.var.name: part for loop, part in zip(old, parts, strict=True)})
        return replace(result, fused=((into, new.value), *result.fused))._did("fuse", names, into, steps)

    def reorder(self, names: tuple[str, ...]) -> Loops:
        if len(set(names)) < len(names):
            raise ScheduleError(f"reorder names a loop twice: {', '.join(names)}. Name each once.")
        moved = iter([self[name] for name in names])
        loops = tuple(next(moved) if loop.name in names else loop for loop in self.loops)
        return replace(self, loops=loops)._did("reorder", names)

    def mark(self, name: str, kind: str, steps: tuple[int, ...] = ()) -> Loops:
        old = self._plain(name, {"vector": "vectorize", "unroll": "unroll"}.get(kind, "bind"))
        for other in self.loops:
            if other.kind == kind and kind not in ("unroll", "tensor_core"):
                raise ScheduleError(
                    f"{other.name} is already {kind}, so {name} cannot be. Fuse the two, or keep one."
                )
        new = replace(old, kind=kind, steps=old.steps + steps)
        loops = tuple(new if loop is old else loop for loop in self.loops)
        return replace(self, loops=loops)._did("mark", name, kind, steps)

    def pinned(self, name: str, value: Expr) -> Loops:
        """Removes a loop, and gives its variable a value."""
        return self._swap([self[name]], [], {self[name].var.name: value})


def _implies(guard: Expr, room: Expr) -> bool:
    """Whether `guard` keeps `room` from going negative."""
    if not alg.compares_indices(guard):
        return False
    slack = alg.sub(alg.sub(guard.args[1], 1), guard.args[0])
    ours, theirs = alg.terms_of(room)[0], alg.terms_of(slack)[0]
    scale = next((theirs[term] // factor for term, factor in ours.items() if term in theirs), 0)
    return scale > 0 and proofs.never_negative(alg.sub(alg.mul(alg.add(room, 1), scale), alg.add(slack, 1)))
