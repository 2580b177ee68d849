"""`Trace`: what was recorded, as plain data. Lines count from 1 in the program's source."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from labkit.backends.opencl.build_log import own_place
from labkit.errors import counted

Kind = Literal["read", "write", "update", "index", "block", "branch", "loop", "barrier"]
ACCESSES: tuple[Kind, ...] = ("read", "write", "update")
Place = tuple[str, int]  # the user's own file and line. Generated source has no file's name

# A record's flags. After a loop has been cut short, a work-item does what the real kernel may not.
OUTSIDE, MISALIGNED, AFTER_A_CUT = 1, 2, 4
RECORD = np.dtype(
    [
        ("value", "i8"),  # the offset in bytes, or in texels; a bad index; or how a condition came out
        ("array", "u2"),
        ("flags", "u2"),
        ("when", "u4"),  # work-items that are at the same pass of every loop and call have the same
        ("rolled", "u4"),  # the same, but for the loops that a compiler unrolls
        ("order", "u4"),  # among its work-item's, from 1
        ("fences", "u4", 2),  # the barriers that it has passed, on local and on global memory
    ]
)


@dataclass
class Probe:
    """A place in the source that reports each time that it is reached."""

    kind: Kind
    line: int
    # Of an access
    space: str = ""
    arrays: tuple[int, ...] = ()  # that it may be to
    width: int = 0  # in bytes
    element_bytes: int = 0
    lanes: tuple[int, ...] = ()  # that a swizzle picks, if it has one
    volatile: bool = False
    member: bool = False  # whether it is of a struct, or of one member
    piece: int = 0  # of a whole struct: the bytes that one instruction moves, which its alignment limits
    asynchronous: bool = False  # it is the group's copy, whichever work-item stands in for that
    # Of an index that is tested against its own axis
    name: str = ""
    extent: int = 0
    # Of a block: a run of code with no branch in it
    flops: Counter[str] = field(default_factory=Counter)
    double_line: int = 0  # the first that computes in float64
    operations: int = 0  # on numbers of any type
    sums: bool = False  # it adds to a float in a loop
    # Of a branch or a loop: whether the work-items of a group must agree on it, for a barrier's sake
    holds_barrier: bool = False
    skips_barrier: tuple[int, ...] = ()  # the outcomes that jump past one
    # Of a loop
    body: int = 0  # the probe that counts its passes


@dataclass(frozen=True)
class TracedArray:
    """An image's shape is in texels, and its `element_bytes` are a texel's, of so many `channels`."""

    name: str
    space: str
    shape: tuple[int, ...]
    element_bytes: int
    line: int = 0  # that declares it, unless it is an argument
    channels: int = 1

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element_bytes


@dataclass(frozen=True, eq=False)
class LaunchTrace:
    """Work-items are numbered through the traced groups, with the first dimension fastest.

    `counts` has how often each reached each probe. Of many passes only the first and the last have `records`,
    which are in order of work-item, probe and time.
    """

    number: int
    kernel: str
    line: int
    times: float  # the launches that it stands for
    group: tuple[int, ...]  # the local size
    grid: tuple[int, ...]  # the groups along each dimension
    groups: Any  # a row of ids for each that was traced
    weights: Any  # the groups that each stands for
    probes: tuple[Probe, ...]
    arrays: dict[int, TracedArray]
    private: tuple[tuple[int, int], ...]  # the line and the bytes of each private array
    counts: Any
    records: Any
    item: Any  # of each record
    probe: Any
    early: Any  # whether no pass before it is missing
    cut: tuple[int, ...]  # the lines of the loops that were stopped before their end

    @property
    def items(self) -> int:
        return math.prod(self.group)

    @property
    def whole(self) -> bool:
        """Whether every group ran to its end."""
        return len(self.groups) == math.prod(self.grid) and not self.cut

    @cached_property
    def kept(self) -> Any:
        """Like `counts`, for the passes that have records."""
        places = self.item.astype(np.int64) * len(self.probes) + self.probe
        return np.bincount(places, minlength=self.counts.size).reshape(self.counts.shape)

    @cached_property
    def stands_for(self) -> Any:
        """For each record, the passes in the whole launch. The first stands alone: it loads what a loop keeps."""
        counts, kept = self.counts[self.item, self.probe], self.kept[self.item, self.probe]
        first = (np.diff(self.item, prepend=-1) != 0) | (np.diff(self.probe, prepend=-1) != 0)
        passes = np.where(first, 1, (counts - 1) / np.maximum(kept - 1, 1))
        return passes * self.weights[self.item // self.items]

    @cached_property
    def runs(self) -> Any:
        """How often each probe is reached in the whole launch."""
        return self.weights @ self.counts.reshape(len(self.groups), self.items, -1).sum(1)

    def of(self, *kinds: Kind) -> Any:
        """The numbers of the records of these kinds of probe."""
        return np.flatnonzero(self.field("kind", self.probe, kinds))

    def field(self, name: str, probes: Any, among: tuple[Any, ...] | None = None) -> Any:
        """A field of each of these probes; or whether it is `among` some values."""
        values = [getattr(probe, name) for probe in self.probes]
        return np.array(values if among is None else [value in among for value in values])[probes]

    def who(self, item: int) -> str:
        """Names a work-item by its global id."""
        own = np.unravel_index(item % self.items, self.group, order="F")
        ids = [int(n) for n in self.groups[item // self.items] * self.group + own]
        return str(tuple(ids) if ids[1:] else ids[0])


@dataclass(frozen=True, eq=False)
class Trace:
    """`untraced` has the lines whose accesses have no probe, each with why."""

    source: str
    launches: tuple[LaunchTrace, ...]
    launched: tuple[tuple[str, tuple[int, ...]], ...]  # every launch's kernel and grid, traced or not
    untraced: dict[int, str]
    unreached: tuple[int, ...]  # the lines with accesses that no traced work-item made
    hidden_barriers: bool  # whether work-items wait for each other in a way that the probes do not see
    assumed_groups: bool  # whether a launch leaves its local size to the driver
    doubles_given: bool
    feedback: dict[str, dict[str, int]]

    def place(self, line: int) -> Place:
        return own_place(self.source, line) or ("", line)

    @property
    def exact(self) -> bool:
        return all(launch.whole for launch in self.launches) and len(self.launches) == len(self.launched)

    def gaps(self) -> list[str]:
        """What it may have missed, in words."""
        found = [f"Not traced: {self.lines([line])}, {why}." for line, why in sorted(self.untraced.items())]
        if cut := [line for launch in self.launches for line in launch.cut]:
            found.append(f"The loop at {self.lines(cut)} was stopped early, so its counts are too low.")
        if self.unreached and not self.exact:
            found.append(f"None of those groups reached the accesses at {self.lines(self.unreached)}.")
        return found

    def lines(self, lines: Any) -> str:
        main = self.place(self.source.count("\n") + 1)[0]
        places = sorted(set(map(self.place, lines)))
        named = [f"{line} of {name}" if name != main else str(line) for name, line in places]
        return f"line{'s' * (len(named) > 1)} {', '.join(named)}"

    def coverage(self) -> str:
        traced = sum(len(launch.groups) for launch in self.launches)
        total = sum(math.prod(grid) for _, grid in self.launched)
        said = (
            "Traced every work-group"
            if traced == total
            else f"Traced {traced:,} of {counted(total, 'work-group')}"
        )
        if len(self.launches) < len(self.launched):
            said += f", in {len(self.launches)} of {len(self.launched)} launches"
        shapes = " and ".join(dict.fromkeys(" x ".join(map(str, launch.group)) for launch in self.launches))
        assumed = f"With no local_size, groups of {shapes} were assumed."
        return " ".join([f"{said}.", *[assumed] * self.assumed_groups, *self.gaps()])
