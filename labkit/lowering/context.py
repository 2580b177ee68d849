"""What the parts of one kernel share while it is built, and how a stage's loops become a nest."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.expr import ZERO, Buffer, Expr, Load, Scope, load
from labkit.ir.matrices import Instruction
from labkit.ir.stmt import Block, For, GridLoop
from labkit.ir.symbol import fresh
from labkit.ir.target import Target
from labkit.scheduling.loops import Loop, Loops


@dataclass
class KernelContext:
    grid: tuple[GridLoop, ...]
    taken: set[str]
    hints: list[st.Hint] = field(default_factory=list)
    target: Target | None = None
    temporaries: list[Buffer] = field(default_factory=list)
    # Each with the guards that only keep its spare elements from being updated.
    accumulators: dict[Buffer, set[Expr]] = field(default_factory=dict)
    scores: dict[Buffer, set[Expr]] = field(default_factory=dict)  # the same, for a softmax's blocks
    zero_unless: dict[Load, set[Expr]] = field(default_factory=dict)
    caches: set[Buffer] = field(default_factory=set)
    # The caches that hold a plain box of a tensor: each with the box's first element, and its extent on each axis.
    boxes: dict[Buffer, tuple[Load, tuple[int, ...]]] = field(default_factory=dict)
    instruction: Instruction | None = None
    # Packed copies, and stand-ins for a tensor in the reads that steps name: each with its tensor and those names.
    origins: dict[Buffer, tuple[Buffer, tuple[str, ...]]] = field(default_factory=dict)

    def buffer(self, name: str, shape: Sequence[Expr], dtype: str, scope: Scope) -> Buffer:
        unique = fresh(name, self.taken)
        self.taken.add(unique)
        return Buffer(unique, tuple(shape), dtype, scope)

    def held(self, name: str, dtype: str, loops: Sequence[Loop], scope: Scope = "private") -> Load:
        """Storage with an element for each work-item and each pass of `loops`."""
        kept = [loop.var for loop in loops if loop.value is not ZERO or loop.mode == "tensor_core"]
        shape, at = [var.extent for var in kept], list[Expr](kept)
        if scope == "local":
            shape, at = [alg.index(self.items), *shape], [self.item, *at]
        return load(self.buffer(name, shape, dtype, scope), *at)

    @property
    def items(self) -> int:
        return int(alg.product(var.extent for var in st.work_items(self.grid)).hi)

    @property
    def item(self) -> Expr:
        return st.item_number(self.grid)


def nest(loops: Sequence[Loop], body: Block) -> Block:
    for loop in reversed(loops):
        body = (For(loop.var, body, loop.mode, loop.steps),)
    return body


def in_order(loops: Loops) -> list[Loop]:
    """The loops that a work-item runs, with the vector loop innermost."""
    return sorted((loop for loop in loops if not loop.axis), key=lambda loop: loop.mode == "vector")


def loops_around(loops: Loops, at: str) -> list[Loop]:
    """The work-item's loops that enclose whatever is placed at the loop `at`."""
    before = loops.loops[: loops.names.index(loops.renamed.get(at, at)) + 1]
    return [loop for loop in before if not loop.axis and loop.mode != "vector"]
