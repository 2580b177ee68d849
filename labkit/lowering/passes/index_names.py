"""Names shared index terms, and hoists each to the outermost place where it is known."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.dtypes import INDEX
from labkit.ir.expr import ZERO, Expr, Load, Name, Op, Sum, is_op, walk
from labkit.ir.stmt import Block, For, Let
from labkit.ir.symbol import Symbol, label_of
from labkit.ir.target import Target
from labkit.lowering.passes.vector_storage import is_aligned

_WORDS = {"floor_divide": "row", "remainder": "column", "bitwise_xor": "piece"}


def _variants(kernel: st.Kernel) -> dict[Expr, str]:
    """The indices that have a good name: an axis at its first lane, and the part that the grid fixes."""
    grid = {bound.var.name for bound in kernel.grid}
    live = grid | {s.var.name for s in st.statements(kernel.body) if isinstance(s, For)}
    names: dict[Expr, str] = {}
    for name, value in kernel.hints:
        name = label_of(name)
        whole = alg.substitute(value, dict.fromkeys(value.vars - live, ZERO))
        start = alg.linear(item for item in alg.terms_of(whole)[0].items() if item[0].vars <= grid)
        for e, label in ((whole, name), (start, f"{name}0")):
            if isinstance(e, Op) or (isinstance(e, Sum) and len(e.args) > 1 and not e.offset):
                names.setdefault(e, label)
    return names


class _Namer:
    def __init__(self, kernel: st.Kernel) -> None:
        self.kernel, self.labels = kernel.name, _variants(kernel)
        self.sums = sorted((e for e in self.labels if isinstance(e, Sum)), key=lambda e: -len(e.args))
        self.uses = Counter(
            node for e in st.exprs(kernel.body) for node in walk(e, _is_compound) if is_op(node, *_WORDS)
        )
        self.done: dict[Expr, Expr] = {}
        self.lets: dict[Expr, tuple[Let, frozenset[str]]] = {}
        self.aligned: set[Load] = set()

    def named(self, original: Expr, value: Expr, label: str) -> Name:
        name = Name(Symbol(label, key=("index", len(self.lets))), INDEX, 1)
        self.lets[name] = Let(name, value), original.vars
        return name

    def sum(self, node: Sum) -> Expr:
        terms = alg.terms_of(node)[0]
        parts: dict[Expr, int] = {}
        for hint in self.sums:
            scale, rest = divmod(terms.get(hint.args[0], 0), hint.factors[0])
            pairs = zip(hint.args, hint.factors, strict=True)
            if hint is not node and scale and not rest and all(terms.get(t) == f * scale for t, f in pairs):
                parts[self.expr(hint)] = scale
                for term in hint.args:
                    del terms[term]
        parts |= {self.done.get(term, term): factor for term, factor in terms.items()}
        order = sorted(parts, key=lambda part: (parts[part] < 0, -abs(parts[part])))
        return Sum(tuple(order), tuple(parts[part] for part in order), node.offset)

    def expr(self, root: Expr) -> Expr:
        for node in walk(root, lambda node: node not in self.done and _is_compound(node)):
            if node in self.done:  # met on the way, inside a larger sum
                continue
            new = (
                self.sum(node)
                if isinstance(node, Sum)
                else node.with_args(tuple(self.done.get(a, a) for a in node.args))
            )
            if (
                isinstance(node, Load)
                and isinstance(new, Load)
                and node.lanes > node.buffer.lanes
                and is_aligned(node)
            ):
                self.aligned.add(new)
            if node.dtype == INDEX and node.vars and not node.reads:
                if node in self.labels:
                    new = self.named(node, new, self.labels[node])
                elif self.uses[node] > 1 and isinstance(node, Op):
                    new = self.named(node, new, _WORDS[node.op])
            self.done[node] = new
        return self.done.get(root, root)

    def needs(self, e: Expr) -> set[Expr]:
        found: set[Expr] = {node for node in walk(e, lambda node: node.reads) if node in self.lets}
        return found.union(*(self.needs(self.lets[name][0].value) for name in found))

    def place(self, block: Block, local: str | None) -> tuple[Block, set[Expr]]:
        """Defines, at the head of a loop's body, the names that depend on the loop. Gives the rest."""
        wanted: set[Expr] = set()

        def visit(inner: Block) -> Block:
            out: list[st.Stmt] = []
            for stmt in inner:
                wanted.update(*(self.needs(e) for e in st.own_exprs(stmt)))
                if isinstance(stmt, For):
                    body, outer = self.place(stmt.body, stmt.var.name)
                    wanted.update(outer)
                    out.append(replace(stmt, body=body))
                else:
                    out.append(st.map_children(stmt, visit))
            return tuple(out)

        block = visit(block)
        here = [
            name
            for name, (_, loops) in self.lets.items()
            if name in wanted and (local is None or local in loops)
        ]
        return (*(self.lets[name][0] for name in here), *block), wanted - set(here)


def _is_compound(node: Expr) -> bool:
    return bool(node.args)


def run(module: st.Module, target: Target) -> st.Module:
    aligned: set[Load] = set()

    def visit(kernel: st.Kernel) -> st.Kernel:
        namer = _Namer(kernel)
        body = namer.place(st.map_exprs(kernel.body, namer.expr), None)[0]
        aligned.update(namer.aligned)
        return replace(kernel, body=body)

    module = module.map_kernels(visit)
    return replace(module, aligned=frozenset(aligned))
