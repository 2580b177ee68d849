"""The exercises, by name. No solution has groups of over 256 work-items, which some GPUs refuse."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from labkit import ops
from labkit.arguments import checked
from labkit.course import irregular
from labkit.course.answers import Generated, waits
from labkit.course.judging import Exercise
from labkit.course.puzzles import PUZZLES
from labkit.errors import LabkitError, choices, counted
from labkit.frontend.expressions.tensors import Tensor, compute, tensor
from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.schedules import Schedule, schedule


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
    y = compute("y", x.shape, lambda i: x[i])
    return Exercise(
        "Copy this array, a vector at a time. The length is a multiple of nothing convenient.",
        y,
        {"vector_bytes": 16, "coalesced": True, "groups": 16},
        [
            "How many int16 fit in 16 bytes? With more, a work-item's vectors lie too far from its neighbour's.",
            "Split i by that number, and vectorize the inner loop, ii. The tail takes care of itself.",
        ],
        solution=schedule(y).split("i", 8).vectorize("ii"),
    )


def _reuse() -> Exercise:
    product = _product()
    return Exercise(
        "As it stands, this product fetches each element of A and B 256 times.",
        product,
        {"fetches": 16, "groups": 16},
        [
            "A group that computes a 16 x 16 tile of C uses each element that it loads 16 times.",
            "Tile and bind i and j, split k, then cache_read both inputs at ko.",
        ],
        solution=_shared_tiles(schedule(product)),
    )


def _coalesce() -> Exercise:
    y = ops.permute(tensor("x", (512, 512)), (1, 0), name="y")
    return Exercise(
        "Transpose so that neighbouring work-items both read neighbours and write neighbours.",
        y,
        {"coalesced": True, "conflict_free": True, "groups": 16},
        [
            "No order of loops suits both the read and the write. A tile in local memory can be filled one "
            "way and emptied the other.",
            "Tile by 32 x 32, give each tile to a group of 32 x 8, and cache_read x at jo.",
            "A column of a 32-wide tile lies in one bank. Pad it, so that each row starts one bank later.",
        ],
        solution=_turned_tiles(schedule(y)),
    )


def _row_sum() -> Exercise:
    total = ops.sum(tensor("x", (256, 4096)), 1, name="total")
    return Exercise(
        "Sum these rows, in a way that fills a large GPU.",
        total,
        {"coalesced": True, "groups": 128},
        [
            "With one work-item to a row, neighbours read 16 KiB apart.",
            "Give each row a group. Split k, and reduce_across the inner loop.",
        ],
        solution=schedule(total).bind(i="group.x").split("k", 256).reduce_across("ki"),
    )


def _fuse() -> Exercise:
    blur = ops.blur(tensor("x", (256, 256)), 2, name="blur")
    return Exercise(
        "Blur without storing the first stage, blur_x, in global memory.",
        blur,
        {"kernels": 1, "fetches": 8, "groups": 16},
        [
            "inline gives one kernel, but computes each element of blur_x five times.",
            "Tile the output, and compute_at the tile. A taller tile spends less on the rows around it.",
        ],
        solution=_tiles(schedule(blur), 16, 16).compute_at("blur_x", at="jo"),
    )


def _one_barrier(answer: Generated) -> bool | str:
    def refills(loop: st.For) -> bool:
        filled = {buffer for buffer in effects.writes(loop.body) if buffer.scope == "local"}
        return len(filled & effects.reads(loop.body)) >= 2

    statements = st.statements(answer.module.everything)
    loops = [stmt for stmt in statements if isinstance(stmt, st.For) and refills(stmt)]
    if not loops:
        return "No loop refills local tiles of both inputs as it goes."
    stops = waits(loops[-1].body)
    return stops == 1 or f"A pass of the loop {loops[-1].var.name} has {counted(stops, 'barrier')}."


def _overlap() -> Exercise:
    product = _product()
    return Exercise(
        "Share tiles of A and B, and let their loading overlap with computing.",
        product,
        {
            "fetches": 16,
            "Refill local tiles of both inputs in a loop, with one barrier in each pass.": _one_barrier,
            "groups": 16,
        },
        [
            "Begin with the answer to the exercise on reuse. One of its barriers waits for the tile to be "
            "filled; the other keeps it from being refilled too soon.",
            "With two copies of each tile, the second is not needed. Use pipeline.",
        ],
        solution=_shared_tiles(schedule(product)).pipeline("ko"),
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


def _window() -> Exercise:
    x, *others = np.random.default_rng(0).integers(100, size=(3, 4096 + 8), dtype=np.int32)
    return Exercise(
        "Set each y[i] to the sum of x[i] and the 8 elements after it, in a function object.",
        {"x": x, "y": np.zeros(4096, np.int32)},
        {"fetches": 2, "groups": 16},
        [
            "A group of 64 work-items needs 72 elements of x. Copy them to a local array, and sum from there.",
            "Each work-item copies its own element, and the first 8 copy one more each. Then lk.barrier().",
        ],
        cases=[{"x": other} for other in others],
        expect=lambda x: {"y": np.convolve(x, np.ones(9, x.dtype), "valid")},
        solution=_WINDOW,
    )


EXERCISES: dict[str, Callable[[], Exercise]] = {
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
def exercise(name: str) -> Exercise:
    """An exercise of the course: it has `start`, `check(answer)`, `hint()` and `solution()`."""
    known = EXERCISES | PUZZLES
    if name not in known:
        raise LabkitError(f"there is no exercise {name!r}. {choices(name, known)}")
    return known[name]()
