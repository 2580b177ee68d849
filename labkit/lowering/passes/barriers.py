"""Puts a barrier wherever one work-item may touch local memory that another has touched.

It goes by the effects of statements. One thing is taken on trust: that a single store, over all its passes and
work-items, writes no element twice between two reads.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from labkit.errors import ScheduleError
from labkit.ir import algebra as alg
from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.dtypes import INDEX
from labkit.ir.expr import Buffer, Expr, Load, Param, Var, is_op
from labkit.ir.symbol import Symbol
from labkit.ir.target import Target
from labkit.ir.verifier import barrier_fault


class _Touch(NamedTuple):
    buffer: Buffer
    indices: tuple[Expr | None, ...]  # None where a loop that is not in progress decides
    by: int | None  # which statement writes; None for a read


_Touches = frozenset[_Touch]
_ANY_PASS = Var(Symbol("pass"), Param(Symbol("passes"), INDEX))  # of a `Repeat`


@dataclass(frozen=True)
class _Summary:
    """What some statements touch before their first barrier, and after their last."""

    head: _Touches = frozenset()
    tail: _Touches = frozenset()
    synchronizes: bool = False  # on every path


_NOTHING = _Summary()


def _without(touch: _Touch, var: Var) -> _Touch:
    indices = tuple(at if at and var.name not in at.vars else None for at in touch.indices)
    return _Touch(touch.buffer, indices, touch.by)


class _Inference:
    def __init__(self, kernel: st.KernelFunction) -> None:
        self.item = st.item_number(kernel.grid)
        self.steps = {x.buffer: x.steps for x in st.declarations(kernel.body, "local") if not x.own_order}

    def is_shared(self, at: Load) -> bool:
        return at.buffer in self.steps

    def apart(self, a: _Touch, b: _Touch) -> bool:
        """Whether the first axis keeps them apart: as each work-item's own row, or as two slots of a pipeline."""
        x, y = (touch.indices[0] if touch.indices else None for touch in (a, b))
        if x is None or y is None or (x.vars | y.vars) & self.item.vars:
            return x is y is self.item
        slots = a.buffer.shape[0]
        passes = (e.args[0] if is_op(e, "remainder") and e.args[1] is slots else e for e in (x, y))
        gap = alg.fixed(alg.sub(*passes))
        return bool(gap and gap % slots.hi)

    def clash(self, earlier: _Touches, later: _Touches, loop: Var | None = None) -> Buffer | None:
        """With `loop`, they are of different passes of it."""
        if not (earlier and later):
            return None
        for b in sorted(later, key=lambda touch: touch.buffer.name):
            for a in (a for a in earlier if a.buffer is b.buffer and a.by != b.by):
                if loop is None and not self.apart(a, b):
                    return b.buffer
                by_pass = any(x is y is loop for x, y in zip(a.indices, b.indices, strict=True))
                if loop and not by_pass and not self.apart(_without(a, loop), b):
                    return b.buffer
        return None

    def statement(self, stmt: st.Stmt) -> tuple[st.Stmt, _Summary]:
        if isinstance(stmt, st.Barrier):  # nothing is touched between the halves of a split one
            return stmt, _Summary(synchronizes=stmt.kind != "arrive")
        if not any(map(self.is_shared, effects.accesses((stmt,)))) and not effects.synchronizes((stmt,)):
            return stmt, _NOTHING
        own = frozenset(
            _Touch(at.buffer, at.args, None if use == "read" else id(stmt))
            for use, at in effects.of(stmt)
            if self.is_shared(at)
        )
        if not st.children(stmt):
            return stmt, _Summary(own, own)
        loop = stmt.var if isinstance(stmt, st.For) else _ANY_PASS if isinstance(stmt, st.Repeat) else None
        sides: list[_Summary] = []

        def visit(block: st.Block) -> st.Block:
            block, summary = self.block(block, frozenset() if loop else own)
            if loop and loop.extent.hi > 1 and self.clash(summary.tail, summary.head, loop):
                block, summary = self.block(block, frozenset(), summary.tail, loop)
            sides.append(summary)
            return block

        stmt = st.map_children(stmt, visit)
        may_not_run = loop and loop.extent.lo < 1
        always = bool(sides) and all(side.synchronizes for side in sides) and not may_not_run
        head = own.union(*(side.head for side in sides))
        tail = (frozenset() if always else own).union(*(side.tail for side in sides))
        if loop:
            head, tail = (frozenset(_without(touch, loop) for touch in touches) for touches in (head, tail))
        return stmt, _Summary(head, tail, always)

    def block(
        self, block: st.Block, before: _Touches, last_pass: _Touches = frozenset(), loop: Var | None = None
    ) -> tuple[st.Block, _Summary]:
        out: list[st.Stmt] = []
        head, synchronized = frozenset[_Touch](), False
        for stmt, inner in map(self.statement, block):
            cause = self.clash(before, inner.head)
            if cause := cause or (None if synchronized else self.clash(last_pass, inner.head, loop)):
                out.append(st.Barrier("full", self.steps[cause]))
                before, synchronized = frozenset(), True
            head |= frozenset() if synchronized else inner.head
            before = inner.tail if inner.synchronizes else before | inner.tail
            synchronized |= inner.synchronizes
            out.append(stmt)
        return st.kept(block, out), _Summary(head, before, synchronized)


def _insert(kernel: st.KernelFunction) -> st.KernelFunction:
    inference = _Inference(kernel)
    if (
        kernel.own_barriers
        or kernel.items == 1
        or not effects.synchronizes(kernel.body)
        and not inference.steps
    ):
        return kernel
    kernel = replace(kernel, body=inference.block(kernel.body, frozenset())[0])
    if fault := barrier_fault(kernel):
        raise ScheduleError(
            f"the barriers of {kernel.name} are unsafe: {fault}. Place its caches at other loops. If work-items "
            "share a row that data ends, give each group one row."
        )
    return kernel


def run(module: st.Module, target: Target) -> st.Module:
    return module.map_kernels(_insert)
