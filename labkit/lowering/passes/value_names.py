"""Names values that a statement uses twice, and cuts expressions that are too deep to read or compile."""

import itertools
from collections import Counter
from dataclasses import replace

from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.dtypes import INDEX
from labkit.ir.expr import FALSE, TRUE, Buffer, Expr, Load, Name, Op, Sum, Var, is_op, loads, walk
from labkit.ir.operations import WRAPPING
from labkit.ir.proofs import guards_reads
from labkit.ir.stmt import Block, Let, Store
from labkit.ir.symbol import Symbol, label_of
from labkit.ir.target import Target

_DEEPEST = 16
_NOUNS = {"add": "sum", "multiply": "product", "subtract": "difference", "divide": "ratio", "where": "chosen"}
_NOUNS |= {"checked": "at", **{op: _NOUNS[plain] for op, plain in WRAPPING.items()}}


def _eager_args(node: Expr) -> tuple[Expr, ...]:
    """The operands that are evaluated whatever the others turn out to be."""
    if is_op(node, "where") and node.args[0].lanes == 1:
        return node.args[:1] if any(arg.reads for arg in node.args[1:]) and _is_lazy(node) else node.args
    return node.args[:1] if _is_logic(node) and node.args[1].may_fail else node.args


def _is_logic(node: Expr) -> bool:
    return is_op(node, "bitwise_and", "bitwise_or") and node.dtype == "bool" and node.lanes == 1


def _is_lazy(choice: Expr) -> bool:
    test = choice.args[0]
    while is_op(test, "bitwise_or") and all(arg.reads for arg in test.args):
        test = test.args[0]
    return guards_reads(choice.with_args((test, *choice.args[1:]))) or choice.may_fail


class _Namer:
    def __init__(self, eager_choices: bool) -> None:
        self.count = itertools.count()
        self.eager_choices = eager_choices

    def needs_branch(self, choice: Expr, weight: dict[Expr, int]) -> bool:
        sides = choice.args[1:]
        # WGSL's select evaluates both sides. A stray read is harmless there, but a failed index test is not.
        unsafe = self.eager_choices and any(side.may_fail for side in sides)
        return choice.args[0].lanes == 1 and (unsafe or max(weight.get(side, 0) for side in sides) > _DEEPEST)

    def hides_choice(self, node: Expr) -> bool:
        """Whether the right of an `and` or an `or` has a choice that needs a branch."""
        return _is_logic(node) and self.has_unsafe_choice(node.args[1])

    def has_unsafe_choice(self, e: Expr) -> bool:
        if not (self.eager_choices and e.chooses):
            return False
        choices = (node for node in walk(e, lambda node: node.reads) if is_op(node, "where"))
        return any(side.may_fail for node in choices for side in node.args[1:])

    def label(self, node: Expr) -> str:
        source = node.args[0] if is_op(node, "from_half", "cast") else node
        label = _NOUNS.get(node.op, "value") if isinstance(node, Op) else "value"
        label = "at" if isinstance(source, Sum | Var) else "test" if node.dtype == "bool" else label
        if isinstance(source, Load):
            noun = "texel" if source.buffer.scope == "texture" else "value"
            label = f"{label_of(source.buffer.name)}_{noun}"
        return Symbol(label, key=("value", next(self.count)))

    def name(self, root: Expr, known: dict[Expr, Expr], out: list[st.Stmt]) -> Expr:
        nodes = walk(root, lambda node: node not in known)
        uses = Counter(arg for node in nodes for arg in node.args)
        eager = {root}
        for node in reversed(nodes):
            if node in eager:
                eager.update(_eager_args(node))
        done = dict(known)
        weight: dict[Expr, int] = {}
        for node in nodes:
            if not node.args:
                done[node] = node
                continue
            new = node.with_args(tuple(done[arg] for arg in node.args))
            if node in eager and is_op(node, "where") and self.needs_branch(node, weight):
                new = self.branch(node, done[node.args[0]], known, out)
            elif node in eager and self.hides_choice(node):
                a, b = node.args
                sides = (b, FALSE) if is_op(node, "bitwise_and") else (TRUE, b)
                new = self.branch(Op("where", (a, *sides), "bool"), done[a], known, out)
            short_index = node.dtype == INDEX and (not node.reads or node.depth < 3)
            cheap = is_op(node, "broadcast", "lane") or short_index
            repeated = uses[node] > 1 and not cheap
            size = sum if repeated or any(uses[arg] > 1 and arg.reads for arg in node.args) else max
            weight[node] = 1 + size([weight.get(arg, 0) for arg in node.args] or [0]) if new.args else 0
            is_mask = node.dtype == "bool" and node.lanes > 1
            may_be_named = node in eager and node is not root and not is_mask and new.args
            if may_be_named and (repeated or weight[node] > _DEEPEST):
                name = Name(self.label(node), node.dtype, node.lanes)
                out.append(Let(name, new))
                new, weight[node] = name, 0
            if isinstance(new, Name) or (node in eager and not new.args):
                known[node] = new
            done[node] = new
        return done[root]

    def branch(self, node: Expr, test: Expr, known: dict[Expr, Expr], out: list[st.Stmt]) -> Expr:
        """A choice whose sides need names of their own becomes an `if`."""
        variable = Buffer(Symbol("chosen", key=next(self.count)), (), node.dtype, "private", node.lanes)
        result = Load(variable, (), node.lanes)
        sides = []
        for side in node.args[1:]:
            body: list[st.Stmt] = []
            value = self.name(side, dict(known), body)
            sides.append((*body, Store(result, value)))
        out += [st.Declare(variable), st.If(test, *sides)]
        return result

    def tested_once(self, index: Expr, out: list[st.Stmt]) -> Expr:
        if not index.checks:
            return index
        name = Name(Symbol("at", key=("value", next(self.count))), INDEX)
        out.append(Let(name, self.name(index, {}, out)))
        return name

    def statement(self, stmt: st.Stmt) -> Block:
        before: list[st.Stmt] = []
        if isinstance(stmt, st.If) and stmt.test.reads:
            test = self.name(stmt.test, {}, before)
            return (*before, replace(stmt, test=test))
        if isinstance(stmt, Store | st.Atomic) and self.has_unsafe_choice(stmt.to):
            indices = tuple(self.name(at, {}, before) for at in stmt.to.args)
            stmt = replace(stmt, to=Load(stmt.to.buffer, indices, stmt.to.lanes, stmt.to.moved_as))
        if isinstance(stmt, Store) and stmt.to.checks and stmt.to in loads(stmt.value):  # as in `+=`
            indices = tuple(self.tested_once(at, before) for at in stmt.to.args)
            to = Load(stmt.to.buffer, indices, stmt.to.lanes, stmt.to.moved_as)
            stmt = replace(stmt, to=to, value=alg.replace(stmt.value, {stmt.to: to}, simplify=False))
        if not isinstance(stmt, Store | st.Atomic | Let | st.Evaluate | st.Jump) or stmt.value is None:
            return (stmt,)
        if stmt.value.depth < 2:
            return (*before, stmt)
        value = self.name(stmt.value, {}, before)
        return (*before, stmt if value is stmt.value else replace(stmt, value=value))


def run(module: st.Module, target: Target) -> st.Module:
    return module.transform(_Namer(not target.language.lazy_choice).statement)
