"""What the recipes share: a view of one stage's accesses, and a shorthand for its steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from labkit.ir import algebra as alg
from labkit.ir.dtypes import itemsize, members
from labkit.ir.evaluate import evaluate
from labkit.ir.expr import INF, Expr, Load, find, load
from labkit.ir.symbol import fresh
from labkit.schedules import Schedule
from labkit.scheduling.knobs import Knob, Setting, knob
from labkit.scheduling.loops import Loop
from labkit.scheduling.plan import Stage

# What a size that is known only at run time is taken to be.
_TYPICAL_SIZE = 4093

VECTOR_HELP = "Elements in one vector instruction"
ITEMS_HELP = "Work-items in each work-group"


@dataclass(frozen=True)
class Pattern:
    """The knobs for one stage, and the function that applies them to its `StageSteps`."""

    knobs: dict[str, Knob]
    apply: Callable[..., None]

    def applied(self, s: Schedule, name: str, moved: Setting) -> Schedule:
        steps = StageSteps(s, name)
        self.apply(steps, **{own: moved.get(own, k.default) for own, k in self.knobs.items()})
        return steps.s


def knob_around(default: int, values: Sequence[int], help: str) -> Any:
    """A knob over `values` that starts at `default`, which need not be among them."""
    return knob(sorted({default, *values}), default=default, help=help)


def power_below(n: float) -> int:
    return 1 << max(int(n), 1).bit_length() - 1


def power_above(n: float) -> int:
    return 1 << max(int(n) - 1, 0).bit_length()


def typical_extent(extent: Expr) -> int:
    return max(int(evaluate(extent, {}, _TYPICAL_SIZE)), 1)


def widest(dtype: str) -> int:
    """Bytes of an element, or of a tuple's largest member."""
    return max(map(itemsize, members(dtype)))


def stride_of(at: Load, loop: str) -> int | None:
    """Elements between two passes of a loop, or None if that varies."""
    return alg.slope(alg.flat(at.args, [alg.index(typical_extent(n)) for n in at.buffer.shape]), loop)


class StageSteps:
    """Applies steps to one stage, by the short names of its loops."""

    def __init__(self, s: Schedule, name: str) -> None:
        self.s, self.name = s, name

    @property
    def stage(self) -> Stage:
        return self.s.plan.stages[self.name]

    @property
    def loops(self) -> tuple[Loop, ...]:
        return self.stage.loops.loops

    @property
    def spatial(self) -> list[str]:
        return [loop.name for loop in self.loops if not loop.reduces]

    @property
    def reducing(self) -> list[str]:
        return [loop.name for loop in self.loops if loop.reduces]

    def extent(self, *loops: str) -> int:
        return typical_extent(alg.product(self.stage.loops[name].var.extent for name in loops))

    def is_fixed(self, *loops: str) -> bool:
        return all(self.stage.loops[name].var.extent.hi < INF for name in loops)

    def accesses(self) -> list[Load]:
        """The store, then each read, in terms of the present loops."""
        definition, values = self.stage.definition, self.stage.loops.values
        found = [load(definition.buffer, *definition.axes), *find(definition.body, Load)]
        return [load(at.buffer, *(alg.substitute(index, values) for index in at.args)) for at in found]

    def stride(self, at: Load, loop: str) -> int | None:
        return stride_of(at, self.stage.loops[loop].var.name)

    @contextmanager
    def of(self, stage: str) -> Iterator[StageSteps]:
        """Steps for another stage, in the same schedule."""
        other = StageSteps(self.s, stage)
        yield other
        self.s = other.s

    def full(self, loop: str) -> str:
        return loop if self.s.plan.algorithm.output_names == (self.name,) else f"{self.name}.{loop}"

    def split(self, loop: str, factor: int, outer: str, inner: str) -> tuple[str, str]:
        taken = set(self.stage.loops.names) - {loop}
        into = fresh(outer, taken), fresh(inner, taken)
        self.s = self.s.split(self.full(loop), factor, into=into)
        return into

    def unit(self, name: str) -> str:
        """Makes a loop of one pass, to stand for a side that the stage lacks."""
        first = self.spatial[0]
        return self.split(first, 1, first, fresh(name, [first]))[1]

    def fuse(self, loops: Sequence[str], into: str, band: int = 1) -> str:
        if len(loops) == 1:
            return loops[0]
        into = fresh(into, set(self.stage.loops.names) - set(loops))
        self.s = self.s.fuse(*map(self.full, loops), into=into, band=band)
        return into

    def reorder(self, *loops: str) -> None:
        if [name for name in self.stage.loops.names if name in loops] != list(loops):
            self.s = self.s.reorder(*map(self.full, loops))

    def bind(self, axes: dict[str, str]) -> None:
        self.s = self.s.bind({self.full(loop): axis for loop, axis in axes.items()})

    def unroll(self, *loops: str) -> None:
        if longer := [self.full(loop) for loop in loops if self.extent(loop) > 1]:
            self.s = self.s.unroll(*longer)

    def unroll_if_short(self, *loops: str, most: int) -> None:
        if self.is_fixed(*loops) and self.extent(*loops) <= most:
            self.unroll(*loops)

    def vectorize(self, loop: str) -> None:
        if self.extent(loop) > 1:
            self.s = self.s.vectorize(self.full(loop))

    def reduce_across(self, loop: str, axis: str = "local.x", shuffle: bool = False) -> None:
        self.s = self.s.reduce_across(self.full(loop), axis, shuffle=shuffle)

    def cache(
        self, tensor: str, scope: Literal["local", "private"], at: str, vector: int, computed: bool = False
    ) -> None:
        if computed:
            self.s = self.s.compute_at(tensor, at=self.full(at), scope=scope, vector=vector)
        else:
            self.s = self.s.cache_read(tensor, scope, at=self.full(at), vector=vector)

    def accumulate(self, at: str, scope: Literal["local", "private"] = "private") -> None:
        self.s = self.s.cache_write(self.name, scope, at=self.full(at))

    def item_per_pass(self, loops: Sequence[str], items: int) -> str:
        """Fuses loops, and runs them as groups of `items` work-items. Gives the loop over those."""
        group, item = self.split(self.fuse(loops, "flat"), items, "group", "item")
        self.bind({group: "group.x", item: "local.x"})
        return item

    def chunk_per_group(self, loops: Sequence[str], passes: int) -> str:
        """Fuses loops, and gives `passes` of them to each group of one work-item. Gives the serial loop."""
        group, turn = self.split(self.fuse(loops, "flat"), max(passes, 1), "group", "turn")
        self.bind({group: "group.x"})
        return turn
