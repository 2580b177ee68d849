"""The course's exercises. They are judged on the result and on analysis, never on a clock."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from labkit import ops
from labkit.analysis.explanation import Explanation
from labkit.api import build, explain, source
from labkit.arguments import checked
from labkit.errors import LabkitError, choices
from labkit.frontend.expressions.tensors import Tensor, compute, tensor
from labkit.problems.expression import fingerprint
from labkit.schedules import Schedule, schedule

Judge = Callable[[Schedule, Explanation], str | None]  # what is still wrong, if anything


@dataclass(frozen=True)
class Verdict:
    passed: bool
    message: str

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"{'Solved.' if self.passed else 'Not yet.'} {self.message}"


class Exercise:
    """`start` is the schedule to add steps to. `check` takes yours."""

    def __init__(
        self, task: str, output: Tensor, judge: Judge, hints: list[str], solve: Callable[[Schedule], Schedule]
    ) -> None:
        self.start = schedule(output)
        self._task, self._output, self._judge, self._hints, self._solve = task, output, judge, hints, solve
        self._shown = 0

    def __repr__(self) -> str:
        return f"{textwrap.fill(self._task, 100)}\n\n{self._output!r}"

    @checked
    def check(self, answer: Any) -> Verdict:
        wanted = fingerprint(self.start.plan.algorithm)
        if not isinstance(answer, Schedule) or fingerprint(answer.plan.algorithm) != wanted:
            return Verdict(False, "Pass a schedule made from this exercise's `start`.")
        try:
            if fault := self._judge(answer, explain(answer, "nvidia")):
                return Verdict(False, fault)
            result = build(answer).measure(repeats=1)
        except LabkitError as error:
            return Verdict(False, str(error))
        if result.status != "ok":
            return Verdict(False, result.error or "The result could not be checked.")
        return Verdict(True, "The result is right, and the analysis for an NVIDIA GPU agrees.")

    @checked
    def hint(self) -> None:
        """Prints one more hint each time."""
        self._shown = min(self._shown + 1, len(self._hints))
        for n, hint in enumerate(self._hints[: self._shown], 1):
            print(f"Hint {n} of {len(self._hints)}: {hint}")

    @checked
    def solution(self) -> Schedule:
        """One answer. It prints as Python."""
        return self._solve(self.start)


def _free_of(*causes: str) -> Judge:
    faults = (*causes, "too few groups", "small groups")
    return lambda s, found: next((f.evidence for f in found.findings if f.cause in faults), None)


def _tiles(s: Schedule, rows: int, columns: int) -> Schedule:
    s = s.split("i", rows).split("j", columns).reorder("io", "jo", "ii", "ji")
    return s.bind(io="group.y", jo="group.x", ii="local.y", ji="local.x")


def _narrow_accesses(s: Schedule, found: Explanation) -> str | None:
    wide = all(a.lanes * a.element_bytes >= 16 for a in found.accesses)
    return None if wide else "An access is still under 16 bytes wide."


def _vectorize() -> Exercise:
    task = "Make each work-item move 16 bytes at a time. The length is not a multiple of anything convenient."
    hints = [
        "How many int16 fit in 16 bytes?",
        "Split i by that number, and vectorize the inner loop, ii. The tail takes care of itself.",
    ]
    x = tensor("x", 1_000_003, "int16")
    y = compute("y", x.shape, lambda i: x[i] + 1)
    return Exercise(task, y, _narrow_accesses, hints, lambda s: s.split("i", 8).vectorize("ii"))


def _product() -> Tensor:
    return ops.matmul(tensor("A", (256, 128)), tensor("B", (128, 256)), name="C")


def _shared_tiles(s: Schedule) -> Schedule:
    s = _tiles(s, 16, 16).split("k", 16)
    return s.cache_read("A", "local", at="ko").cache_read("B", "local", at="ko")


def _rereads(s: Schedule, found: Explanation) -> str | None:
    worst = max((a for a in found.accesses if a.scope == "global"), key=lambda a: a.reuse)
    fault = f"Each element of {worst.name} is still fetched {worst.reuse:.0f} times."
    return fault if worst.reuse > 16 else None


def _reuse() -> Exercise:
    task = (
        "Fetch each element of A and B from global memory at most 16 times. As it stands, each is fetched "
        "256 times."
    )
    hints = [
        "A group that computes a 16 x 16 tile of C uses each element that it loads 16 times.",
        "Tile and bind i and j, split k, then cache_read both inputs at ko.",
    ]
    return Exercise(task, _product(), _rereads, hints, _shared_tiles)


def _coalesce() -> Exercise:
    return Exercise(
        "Make this transpose coalesced: neighbouring work-items must read neighbours and write neighbours, "
        "with no bank conflict.",
        ops.permute(tensor("x", (512, 512)), (1, 0), name="y"),
        _free_of("coalescing", "bank conflict"),
        [
            "No order of loops suits both the read and the write. A tile in local memory can be filled one "
            "way and emptied the other.",
            "Tile by 32 x 32, and cache_read x at jo.",
            "A column of a 32-wide tile lies in one bank. Pad it.",
        ],
        lambda s: _tiles(s, 32, 32).cache_read("x", "local", at="jo").pad_cache("x", 1),
    )


def _row_sum() -> Exercise:
    return Exercise(
        "Sum these rows with coalesced reads, and with enough groups to fill a GPU.",
        ops.sum(tensor("x", (256, 4096)), 1, name="total"),
        _free_of("coalescing"),
        [
            "With one work-item to a row, neighbours read 16 KiB apart.",
            "Give each row a group. Split k, and reduce_across the inner loop.",
        ],
        lambda s: s.bind(i="group.x").split("k", 256).reduce_across("ki"),
    )


def _fused_blur(s: Schedule, found: Explanation) -> str | None:
    if len({access.kernel for access in found.accesses}) > 1:
        return "There are still two kernels, with blur_x stored between them."
    reads = sum(access.count for access in found.accesses if access.name == "x") / 256**2
    return f"Each pixel is read {reads:.0f} times." if reads > 8 else None


def _fuse() -> Exercise:
    task = "Blur in one kernel, reading each pixel of x at most 8 times."
    hints = [
        "inline gives one kernel, but computes each element of blur_x five times.",
        "Tile the output, and compute_at the tile.",
    ]
    blur = ops.blur(tensor("x", (256, 256)), 2, name="blur")
    return Exercise(task, blur, _fused_blur, hints, lambda s: _tiles(s, 16, 16).compute_at("blur_x", at="jo"))


def _one_barrier(s: Schedule, found: Explanation) -> str | None:
    text = source(s, "mali")
    in_loop = text.partition("for (int ko")[2].count("barrier(")
    return _rereads(s, found) or (None if in_loop == 1 else f"A pass of the loop ko has {in_loop} barriers.")


def _overlap() -> Exercise:
    task = "Share tiles of A and B in a loop called ko, with only one barrier in each of its passes."
    hints = [
        "One barrier waits for the tile to be filled; the other keeps it from being refilled too soon.",
        "With two copies of each tile, the second is not needed. Use pipeline.",
    ]
    return Exercise(task, _product(), _one_barrier, hints, lambda s: _shared_tiles(s).pipeline("ko"))


EXERCISES = {
    "vectorize": _vectorize,
    "reuse": _reuse,
    "coalesce": _coalesce,
    "row sum": _row_sum,
    "fuse": _fuse,
    "overlap": _overlap,
}


@checked
def exercise(name: str) -> Exercise:
    """An exercise of the course: it has `start`, `check(schedule)`, `hint()` and `solution()`."""
    if name not in EXERCISES:
        raise LabkitError(f"there is no exercise {name!r}. {choices(name, EXERCISES)}")
    return EXERCISES[name]()
