"""The local names of one function: a constant for a name that is set once, and variables for the others."""

from __future__ import annotations

import ast
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from labkit.errors import LabkitError
from labkit.frontend.python.arithmetic import Arithmetic
from labkit.frontend.python.ints import TIGHT, Ranged, span_of, unguarded
from labkit.frontend.python.kinds import TAG, Kind, Mixed, Number, Slots, cases_of, kind_of, lowered
from labkit.frontend.python.leftovers import without_unread
from labkit.frontend.python.objects import Subarray, is_number, is_void
from labkit.frontend.values import Value, is_weak, node_of
from labkit.ir import algebra as alg
from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.dtypes import INDEX
from labkit.ir.expr import Buffer, Const, Expr, Load, Name, Param, Var, const, is_op, load, walk
from labkit.ir.symbol import Symbol, fresh

_DEEPEST_DEFINITION = 12
RESULT = "return"  # is kept like a local, under a name that none can have
Emit = Callable[[st.Stmt], None]


@dataclass
class LocalTypes:
    """What one pass over a function tells the next."""

    slots: dict[str, Slots] = field(default_factory=dict)
    set_in_loop: set[tuple[ast.AST, str, Kind]] = field(default_factory=set)


def _may_divide_by_zero(e: Expr) -> bool:
    """Such an index cannot be named, since its definition may move out of the branch that tests the divisor."""
    return any(is_op(node, "floor_divide", "remainder") and node.args[1].lo < 1 for node in walk(e))


def _sets(target: ast.expr, name: str) -> bool:
    return any(isinstance(part, ast.Name) and part.id == name for part in getattr(target, "elts", [target]))


@lru_cache(maxsize=1024)
def _separate_stores(tree: ast.AST, name: str) -> int | None:
    """Their number, if each starts a stretch of its own, as when two loops have one counter's name."""
    stretches = []
    for node in ast.walk(tree):
        if isinstance(node, ast.For) and _sets(node.target, name):
            stretches.append(node.body)
        sides = (getattr(node, side, None) for side in ("body", "orelse"))
        for block in (side for side in sides if isinstance(side, list)):
            for n, stmt in enumerate(block, 1):
                if isinstance(stmt, ast.Assign) and any(_sets(target, name) for target in stmt.targets):
                    stretches.append(block[n:])
    inside = {node for stretch in stretches for stmt in stretch for node in ast.walk(stmt)}
    uses = (use for use in ast.walk(tree) if isinstance(use, ast.Name) and use.id == name)
    return len(stretches) if all((use in inside) == isinstance(use.ctx, ast.Load) for use in uses) else None


class Locals:
    """`emit` adds a statement to the block that is being translated.

    With `tight`, a variable that stays small, as a stride does, can be proved to be an index in range.
    """

    def __init__(
        self, tree: ast.AST, label: str, python: Arithmetic, learned: LocalTypes, emit: Emit, tight: bool
    ) -> None:
        self._tight = tight
        self._versions: dict[Expr, tuple[str, int]] = {}  # a variable's name, and its number since a store
        self._label: object = label
        self._python = python
        self._emit = emit
        self._set_in_loop = learned.set_in_loop
        self._tags: set[str] = set()
        self._definitions: dict[Expr, Expr] = {}
        self.hints: list[st.Hint] = []
        self._loops: list[ast.AST] = []
        self._tree = tree
        self._temporaries: set[str] = set()
        self._uses = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
        self._handed: dict[str, Value] = {}
        self._to_hand: dict[str, Value] = {}
        updated = {node.target for node in ast.walk(tree) if isinstance(node, ast.AugAssign)}
        self._reads = [use for use in self._uses if isinstance(use.ctx, ast.Load) or use in updated]
        self.slots = learned.slots
        self.stores = Counter(node.id for node in self._uses if isinstance(node.ctx, ast.Store))
        self.constants: dict[str, Any] = {}
        self.possible: set[tuple[str, Kind]] = set()  # the kinds that each variable may have here
        self.serial = itertools.count()

    def inline_in(self, outer: Locals) -> None:
        self.serial, self._tags, self._definitions = outer.serial, outer._tags, outer._definitions
        self._label = next(self.serial)

    def temporary(self, label: str) -> str:
        """A name for a variable that the source does not have. Each pass is given the same ones."""
        name = fresh(label, {*self._temporaries, *self.stores, *(use.id for use in self._uses)})
        self._temporaries.add(name)
        return name

    def on_any_path(self, name: str) -> Number:
        """A variable, with every kind that is ever assigned to it."""
        return self.slots[name].unpack(lambda slot: self._variable(name, slot))

    def read(self, name: str) -> Any:
        """None for a name that has no value here."""
        if name in self._handed:
            return self._handed[name]
        if name in self.constants:
            return self.constants[name]
        if kinds := {kind for local, kind in self.possible if local == name}:
            return self.slots[name].unpack(lambda slot: self._variable(name, slot), kinds)
        return None

    @contextmanager
    def repeated(self, loop: ast.AST) -> Iterator[None]:
        """In a loop and after it, a local has a kind from before it or from anywhere inside it."""
        before = set(self.possible)
        self.possible |= {(name, kind) for where, name, kind in self._set_in_loop if where is loop}
        self._loops.append(loop)
        stored = {
            use.id for use in ast.walk(loop) if isinstance(use, ast.Name) and isinstance(use.ctx, ast.Store)
        }
        self._change(stored)
        yield
        self._change(stored)
        self._loops.pop()
        self.possible = before | {(name, kind) for where, name, kind in self._set_in_loop if where is loop}

    def _change(self, names: Iterable[str]) -> None:
        """What was known of these variables no longer holds."""
        for name in sorted(self.slots.keys() & names) if self._tight else ():
            self._versions[self._variable(name, next(iter(self.slots[name].slots)))] = name, next(self.serial)

    def as_var(self, node: Expr) -> Var | None:
        """For proofs: what a variable holds now, if that can only be a small int."""
        if node not in self._versions:
            return None
        name, version = self._versions[node]
        (kind, (low, high)), *others = self.slots[name].kinds
        if others or kind != (self._python.python_int, True) or low < 0 or high > TIGHT:
            return None
        return Var(Symbol(name, key=("version", version)), alg.index(high + 1))

    def is_constant(self, name: str, scope: Sequence[ast.stmt]) -> bool:
        """Whether a name is set once and used only in the statements of `scope`, or is so at each store."""
        if self.stores[name] != 1:
            return self.stores[name] == _separate_stores(self._tree, name)
        start = scope[0].lineno, scope[0].col_offset
        end = scope[-1].end_lineno or 0, scope[-1].end_col_offset or 0
        return all(start <= (use.lineno, use.col_offset) < end for use in self._uses if use.id == name)

    def is_used_up_by(self, name: str, statement: ast.stmt) -> bool:
        """Whether a simple statement reads a name, and nothing can read that value after it."""
        if not isinstance(statement, ast.Assign | ast.AugAssign | ast.Return):
            return False
        inside = [node for node in ast.walk(statement) if isinstance(node, ast.Name) and node.id == name]
        targets = [n for n in ast.iter_child_nodes(statement) if isinstance(getattr(n, "ctx", 0), ast.Store)]
        if not inside or targets[1:] or any(isinstance(target, ast.Tuple) for target in targets):
            return False
        read_elsewhere = any(use.id == name and use not in inside for use in self._reads)
        return not targets or targets[0] in inside or not read_elsewhere

    def hand_on(self, name: str, x: Value) -> None:
        """Gives a name a value, not yet computed, for the next statement alone."""
        self._to_hand = {name: x}

    def start_statement(self) -> None:
        self._handed, self._to_hand = self._to_hand, {}

    def _symbol(self, name: str, slot: str, key: object) -> str:
        made = Symbol(name, key=(key, slot))
        self._tags |= {made} if slot == TAG else set()
        return made

    def _variable(self, name: str, slot: str) -> Load:
        slots = self.slots[name]
        symbol = self._symbol(name + slots.suffix(slot), slot, self._label)
        return load(Buffer(symbol, (), slots.slots[slot], "private"))

    def _named(self, value: Expr, name: str, slot: str = "") -> Name:
        held = Name(self._symbol(name, slot, next(self.serial)), value.dtype)
        self._emit(st.Let(held, value))
        if not (definition := self.spelled_out(value)).reads and definition.depth < _DEEPEST_DEFINITION:
            self._definitions[held] = definition
        return held

    def spelled_out(self, e: Expr) -> Expr:
        """For proofs: without guards, and with each constant's value in place of its name."""

        def plain(node: Expr) -> Expr:
            if isinstance(node, Var):
                return Var(node.name, self.spelled_out(node.extent))
            if var := self.as_var(node):
                return alg.cast(var, node.dtype)
            return self._definitions.get(node) or unguarded(node)

        return alg.rewrite(e, plain, lambda node: node.reads or bool(node.vars), simplify=False)

    def packed(self, name: str, x: Number) -> dict[str, Expr]:
        """`x` in the slots of a local, which grow to hold everything that is assigned to it."""
        x = self._python.storable(x)
        self.slots[name] = self.slots.get(name, Slots()).including(x, self._tight)
        return {slot: lowered(e) for slot, e in self.slots[name].pack(x).items()}

    def pinned(self, x: Any, name: str) -> Any:
        """`x` as it is now, whatever is stored later."""
        if isinstance(x, tuple):
            return tuple(self.pinned(member, f"{name}{n}") for n, member in enumerate(x))
        if isinstance(x, Subarray):
            indices = (self.pinned(Value(at), f"{name}_at") for at in x.indices)
            return Subarray(x.buffer, tuple(map(node_of, indices)))
        if isinstance(x, Mixed):
            slots = Slots().including(x)
            names = {s: self._named(lowered(e), name + slots.suffix(s), s) for s, e in slots.pack(x).items()}
            return slots.unpack(names.__getitem__)
        if not isinstance(x, Value):
            return x
        if is_void(x):
            raise LabkitError("this helper returns nothing, so there is no value to assign")
        value = lowered(node_of(x))
        if not isinstance(value, Const | Name | Param) and (value.dtype != INDEX or value.reads):
            value = self._named(lowered(node_of(self._python.nameable(x))), name)
        return Ranged(value, span_of(x)) if is_weak(x) else Value(value)

    def bind(self, name: str, x: Any, constant: bool) -> None:
        if constant:
            self.constants[name] = x = self.pinned(x, name)
            if isinstance(x, Value) and (node := node_of(x)).dtype == INDEX and not _may_divide_by_zero(node):
                self.hints.append((name, node))
            return
        if not is_number(x):
            raise LabkitError(
                f"{name} holds an array, tuple or object, so it may be assigned only once. To swap two arrays, "
                "make them the rows of one, and swap the rows' numbers"
            )
        parts = {s: e for s, e in self.packed(name, x).items() if e is not self._variable(name, s)}
        # Any slot's new value may depend on the old value of another.
        for slot in [slot for slot in parts if not isinstance(parts[slot], Const)][1:]:
            parts[slot] = self._named(parts[slot], f"new_{name}{self.slots[name].suffix(slot)}", slot)
        for slot in sorted(parts, key=lambda slot: isinstance(parts[slot], Const | Name)):
            self._emit(st.Store(self._variable(name, slot), parts[slot]))
        self._change([name])
        kinds = {kind_of(value) for _, value in cases_of(self._python.storable(x))}
        self.possible = {own for own in self.possible if own[0] != name} | {(name, kind) for kind in kinds}
        self._set_in_loop |= {(loop, name, kind) for loop in self._loops for kind in kinds}

    def declared_in(self, block: Sequence[st.Stmt]) -> st.Block:
        """The function's body, with each variable declared just before the first statement that touches it."""
        variables = [
            self._variable(name, slot) for name, s in self.slots.items() if name != RESULT for slot in s.slots
        ]
        body: list[st.Stmt] = []
        for stmt in block:
            touched = set(effects.accesses((stmt,)))
            first = [at for at in variables if at in touched]
            variables = [at for at in variables if at not in touched]
            sets = stmt.to if isinstance(stmt, st.Store) else None
            for at in sorted(first, key=lambda at: at is sets):
                body += [st.Declare(at.buffer), *[st.Store(at, const(0, at.dtype))] * (at is not sets)]
            body.append(stmt)
        return tuple(body)

    def without_unread_tags(self, body: st.Block) -> st.Block:
        return without_unread(body, self._tags)
