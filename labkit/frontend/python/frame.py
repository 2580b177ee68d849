"""The state of a translation: of one kernel, and of the function in hand."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from labkit.errors import LabkitError
from labkit.frontend.python import capture
from labkit.frontend.python.arithmetic import Arithmetic
from labkit.frontend.python.capture import Captures, Path
from labkit.frontend.python.claims import Claims
from labkit.frontend.python.kinds import Slots
from labkit.frontend.python.variables import Locals, LocalTypes
from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.expr import Expr, Var


class LocatedError(LabkitError):
    """An error that already names its line."""


class NeedsInlining(Exception):
    """The helper in hand cannot be a function of its own."""


@dataclass
class NeedsConstants(Exception):
    """Translation must start again, with these fields written into the source."""

    paths: set[Path]


Position = tuple[int, int]  # a line and a column


def span_in_source(node: ast.expr) -> tuple[Position, Position]:
    return (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)


@dataclass
class Sources:
    """What the check needs to know of the Python that was translated."""

    # Each function, with the spans of it that compile to nothing.
    skipped: dict[CodeType, set[tuple[Position, Position]]] = field(default_factory=dict)
    # The name of each local and private array, by the end of the call that makes it.
    arrays: dict[tuple[CodeType, Position], str] = field(default_factory=dict)


@dataclass(frozen=True)
class Routine:
    """A translated function. One that returns a tuple is made once for each member, and each slot of that."""

    name: str
    returns: Slots | None
    writes: bool
    members: int = 0


@dataclass
class TranslationUnit:
    """What the functions of one kernel share."""

    captures: Captures
    entry: Path
    ranges: tuple[Var, ...]
    group: tuple[
        tuple[Var, Var], ...
    ]  # for each range, the ids of the group and the item; empty without groups
    claims: Claims
    call: Callable[..., Any]  # translates a helper that an expression calls
    functions: dict[str, st.Function] = field(default_factory=dict)
    made: dict[tuple[Any, ...], Routine | None] = field(default_factory=dict)  # None while in progress
    requirements: dict[Expr, str] = field(default_factory=dict)
    barriers: list[tuple[st.Barrier, str]] = field(default_factory=list)  # each with its line
    sources: Sources = field(default_factory=Sources)

    @property
    def indices(self) -> list[Expr]:
        """What the body is called with."""
        split = [alg.add(alg.mul(group, item.extent), item) for group, item in self.group]
        return split or list(self.ranges)


class Frame:
    """One pass over a function. Passes repeat until the types of its locals settle."""

    def __init__(
        self,
        unit: TranslationUnit,
        path: Path,
        learned: LocalTypes,
        always: bool,
        member: int = 0,
        slot: str = "",
    ) -> None:
        self.unit = unit
        self.captures = unit.captures
        self.path = path
        self.member = member
        self.slot = slot  # of the result; "" for the first
        self.python = Arithmetic(self.captures.python_int, self.captures.python_float)
        self.code = self.captures.values[path].__code__
        self.tree = capture.syntax_of(self.code, self.code.co_filename)
        self.locals = Locals(
            self.tree, self.code.co_name, self.python, learned, lambda s: self.out.append(s), bool(unit.group)
        )
        self.out: list[st.Stmt] = []
        self.facts: list[Expr] = []
        self.always = always  # whether every pass of the enclosing loops gets here
        self.loops: list[Var] = []
        self.writes = False
        self.members = 0
        self.returned = False
        self.requirements: dict[Expr, str] = {}
        self.siblings: Sequence[ast.stmt] = ()
        self.statement: ast.AST = self.tree
        self.in_entry = path == unit.entry  # or inlined in it
        self.inlined = False
        self.result: Any = None  # of a function that is inlined
        self.result_names: list[str] = []  # or, if it has several returns, the locals that hold it
        self.emitted: dict[ast.Call, Any] = {}  # the value of each call that has made statements
        unit.sources.skipped.setdefault(self.code, set())

    def inline_in(self, caller: Frame | None) -> None:
        """It then knows all that its caller does. The body of a work-group has none: it is the kernel itself."""
        self.inlined = self.in_entry = True
        if caller:
            self.facts, self.loops = caller.facts, list(caller.loops)
            self.locals.inline_in(caller.locals)

    def require_entry(self) -> None:
        if not self.in_entry:
            raise NeedsInlining

    def where(self, node: Any) -> str:
        line = linecache.getline(self.code.co_filename, node.lineno).strip()
        return f"{self.code.co_qualname.rpartition('<locals>.')[2]}, line {node.lineno}: `{line}`"

    def assume(self, test: Expr) -> None:
        known = (part for part in alg.conjuncts(self.locals.spelled_out(test)) if not part.reads)
        self.facts = [*self.facts, *known]

    @contextmanager
    def branch(self, test: Expr | None = None, always: bool = False) -> Iterator[list[st.Stmt]]:
        saved = self.out, self.facts, self.always
        self.out, self.always = [], self.always and always
        if test:
            self.assume(test)
        yield self.out
        self.out, self.facts, self.always = saved
