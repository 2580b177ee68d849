"""The exercises, by name. No solution has groups of over 256 work-items, which some GPUs refuse."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from labkit import ops
from labkit.arguments import checked
from labkit.course import goals, irregular
from labkit.course.judging import BodyExercise, Exercise
from labkit.errors import LabkitError, choices
from labkit.frontend.expressions.tensors import Tensor, compute, tensor
from labkit.schedules import Schedule


def _tiles(s: Schedule, rows: int, columns: int) -> Schedule:
    s = s.split("i", rows).split("j", columns).reorder("io", "jo", "ii", "ji")
    return s.bind(io="group.y", jo="group.x", ii="local.y", ji="local.x")


def _product() -> Tensor:
    return ops.matmul(tensor("A", (256, 128)), tensor("B", (128, 256)), name="C")


def _shared_tiles(s: Schedule) -> Schedule:
    s = _tiles(s, 16, 16).split("k", 16)
    return s.cache_read("A", "local", at="ko").cache_read("B", "local", at="ko")


def _turned_tiles(s: Schedule) -> Schedule:
    s = s.split("i", 32).split("j", 32).split("ii", 8, into=("turn", "row"))
    s = s.reorder("io", "jo", "turn", "row", "ji").bind(
        io="group.y", jo="group.x", row="local.y", ji="local.x"
    )
    return s.cache_read("x", "local", at="jo").pad_cache("x", 1)


def _vectorize() -> Exercise:
    x = tensor("x", 1_000_003, "int16")
    return Exercise(
        "Copy this array, a vector at a time. The length is a multiple of nothing convenient.",
        compute("y", x.shape, lambda i: x[i]),
        [goals.wide(16), goals.COALESCED, goals.busy(16)],
        [
            "How many int16 fit in 16 bytes? With more, a work-item's vectors lie too far from its neighbour's.",
            "Split i by that number, and vectorize the inner loop, ii. The tail takes care of itself.",
        ],
        lambda s: s.split("i", 8).vectorize("ii"),
    )


def _reuse() -> Exercise:
    return Exercise(
        "As it stands, this product fetches each element of A and B 256 times.",
        _product(),
        [goals.few_fetches(16), goals.busy(16)],
        [
            "A group that computes a 16 x 16 tile of C uses each element that it loads 16 times.",
            "Tile and bind i and j, split k, then cache_read both inputs at ko.",
        ],
        _shared_tiles,
    )


def _coalesce() -> Exercise:
    return Exercise(
        "Transpose so that neighbouring work-items both read neighbours and write neighbours.",
        ops.permute(tensor("x", (512, 512)), (1, 0), name="y"),
        [goals.COALESCED, goals.NO_BANK_CONFLICT, goals.busy(16)],
        [
            "No order of loops suits both the read and the write. A tile in local memory can be filled one "
            "way and emptied the other.",
            "Tile by 32 x 32, give each tile to a group of 32 x 8, and cache_read x at jo.",
            "A column of a 32-wide tile lies in one bank. Pad it, so that each row starts one bank later.",
        ],
        _turned_tiles,
    )


def _row_sum() -> Exercise:
    return Exercise(
        "Sum these rows, in a way that fills a large GPU.",
        ops.sum(tensor("x", (256, 4096)), 1, name="total"),
        [goals.COALESCED, goals.busy(128)],
        [
            "With one work-item to a row, neighbours read 16 KiB apart.",
            "Give each row a group. Split k, and reduce_across the inner loop.",
        ],
        lambda s: s.bind(i="group.x").split("k", 256).reduce_across("ki"),
    )


def _fuse() -> Exercise:
    return Exercise(
        "Blur without storing the first stage, blur_x, in global memory.",
        ops.blur(tensor("x", (256, 256)), 2, name="blur"),
        [goals.ONE_KERNEL, goals.few_fetches(8), goals.busy(16)],
        [
            "inline gives one kernel, but computes each element of blur_x five times.",
            "Tile the output, and compute_at the tile. A taller tile spends less on the rows around it.",
        ],
        lambda s: _tiles(s, 16, 16).compute_at("blur_x", at="jo"),
    )


def _overlap() -> Exercise:
    return Exercise(
        "Share tiles of A and B, and let their loading overlap with computing.",
        _product(),
        [goals.few_fetches(16), goals.ONE_BARRIER, goals.busy(16)],
        [
            "Begin with the answer to the exercise on reuse. One of its barriers waits for the tile to be "
            "filled; the other keeps it from being refilled too soon.",
            "With two copies of each tile, the second is not needed. Use pipeline.",
        ],
        lambda s: _shared_tiles(s).pipeline("ko"),
    )


_WINDOW = """def moving_sum(i):
    t = lk.local_id()
    stretch = lk.local(64 + 8, "int32")
    stretch[t] = x[i]
    if t < 8:
        stretch[t + 64] = x[i + 64]
    lk.barrier()
    total = np.int32(0)
    for k in range(9):
        total += stretch[t + k]
    y[i] = total


answer = lk.parallel_for(len(y), moving_sum, group=64)"""


def _window() -> BodyExercise:
    return BodyExercise(
        "Set each y[i] to the sum of x[i] and the 8 elements after it, in a function object.",
        4096 + 8,
        lambda x: np.convolve(x, np.ones(9, x.dtype), "valid"),
        [goals.few_fetches(2), goals.busy(16)],
        [
            "A group of 64 work-items needs 72 elements of x. Copy them to a local array, and sum from there.",
            "Each work-item copies its own element, and the first 8 copy one more each. Then lk.barrier().",
        ],
        _WINDOW,
    )


EXERCISES: dict[str, Callable[[], Exercise | BodyExercise]] = {
    "vectorize": _vectorize,
    "reuse": _reuse,
    "coalesce": _coalesce,
    "row sum": _row_sum,
    "fuse": _fuse,
    "overlap": _overlap,
    "argmax": irregular.argmax,
    "scatter": irregular.scatter,
    "scan": irregular.scan,
    "balance": irregular.balance,
    "window": _window,
}


@checked
def exercise(name: str) -> Exercise | BodyExercise:
    """An exercise of the course: it has `start`, `check(answer)`, `hint()` and `solution()`."""
    if name not in EXERCISES:
        raise LabkitError(f"there is no exercise {name!r}. {choices(name, EXERCISES)}")
    return EXERCISES[name]()
