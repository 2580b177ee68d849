"""Names indices after the axes that they are, and defines each at the outermost place where it is known."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.dtypes import INDEX
from labkit.ir.expr import ZERO, Const, Expr, Name, Op, Sum, Var, is_op, walk
from labkit.ir.symbol import Symbol, label_of, owner_of
from labkit.ir.target import Target
from labkit.lowering.passes.index_width import INT_MAX

Part = TypeVar("Part", st.KernelFunction, st.Function)
# For an index that has no hint, but is too long to print twice.
_WORDS = {"floor_divide": "quotient", "remainder": "rest", "bitwise_xor": "swizzled"}
_WORDS |= {"minimum": "clamped", "maximum": "clamped"}


def _is_piece(e: Expr, whole: Expr) -> bool:
    return (
        isinstance(e, Sum)
        and e.vars <= whole.vars
        and alg.terms_of(e)[0].items() <= alg.terms_of(whole)[0].items()
    )


def _labels(part: Part, outer: set[str], by_hand: bool) -> dict[Expr, Symbol]:
    """An axis is named at its first lane. A tile's index says whose it is, if the stage has one of that name."""
    live = outer | {loop.var.name for loop in st.loops_in(part.body)}
    own = {name for name, _ in part.hints if not owner_of(name)}
    item = st.item_number(part.grid) if isinstance(part, st.KernelFunction) else None
    found: dict[Expr, Symbol] = {}
    for name, value in part.hints:
        e = alg.substitute(value, dict.fromkeys(value.vars - live, ZERO))
        if not (isinstance(e, Op) or (isinstance(e, Sum) and (e.args[1:] or by_hand))):
            continue
        label, owner = label_of(name), owner_of(name)
        # A tile's name for `lane % 4`, or for a piece of the stage's axis, would mislead outside the tile.
        axes = (other for other, known in found.items() if not known.owner)
        if not owner or not (e.depth == 1 and isinstance(e, Op) or any(_is_piece(e, axis) for axis in axes)):
            new = Symbol(f"{owner}_{label}" if owner and label in own else label, owner)
            first = found.setdefault(e, new)
            if first.owner and e is item:
                found[e] = Symbol("item_number", first.owner)
            elif owner and first.owner not in ("", owner) and first.label == f"{first.owner}_{label}":
                found[e] = Symbol(f"tile_{label}", first.owner)  # two tiles share it
    return found


class _Namer:
    def __init__(self, part: Part, outer: set[str], by_hand: bool) -> None:
        self.unrolled = {loop.var.name for loop in st.loops_in(part.body) if loop.mode == "unroll"}
        self.labels = _labels(part, outer, by_hand)
        self.sums = {e: set(e.args) for e in self.labels if isinstance(e, Sum)}  # each with its terms
        # In what a user wrote, a divisor may be 0 outside its branch.
        counted = () if by_hand else part.body
        nodes = Counter([node for e in st.exprs(counted) for node in walk(e) if node.args])
        self.uses = Counter([arg for node in nodes for arg in node.args]) | nodes
        self.divided = Counter(node.args[0] for node in nodes if is_op(node, "floor_divide", "remainder"))
        self.done: dict[Expr, Expr] = {}
        self.defining: list[Expr | None] = []  # `i` and `i + 1` must not each be defined by the other
        self.lets: dict[Expr, tuple[st.Let, frozenset[str]]] = {}  # each with the loops that it depends on
        self.needed: dict[Expr, frozenset[Expr]] = {}

    def linear(self, terms: alg.Terms, offset: int, whole: Expr | None = None) -> Expr:
        """With names for the parts that make it shortest. `whole` is the one being defined."""
        parts: alg.Terms = {}
        self.defining.append(whole)
        while True:
            fits = []
            for hint in [h for h, own in self.sums.items() if own <= terms.keys() and h not in self.defining]:
                scale = terms[hint.args[0]] // hint.factors[0]
                if scale and all(terms[t] == f * scale for t, f in zip(hint.args, hint.factors, strict=True)):
                    saved = 2 * len(hint.args) - 2 + bool(offset) - (offset != scale * hint.offset)
                    fits.append((saved, hint, scale))
            if all(saved <= 0 for saved, _, _ in fits):
                break
            _, hint, scale = max(fits, key=lambda fit: fit[0])
            parts[self.expr(hint)] = scale
            terms = {t: f for t, f in terms.items() if t not in hint.args}
            offset -= scale * hint.offset
        self.defining.pop()
        parts |= {self.expr(term): factor for term, factor in terms.items()}
        order = sorted(parts, key=lambda part: (parts[part] < 0, -abs(parts[part]), isinstance(part, Name)))
        if whole in self.labels:  # C adds from the left, so unrolled passes then differ by a constant
            loops = {part: self.lets[part][1] if part in self.lets else part.vars for part in order}
            order.sort(key=lambda part: bool(self.unrolled & loops[part]))
        return Sum(tuple(order), tuple(parts[part] for part in order), offset)

    def comparison(self, left: Expr, limit: int) -> Expr:
        """A test of whole vectors, `turn * 64 + item < 375`, reads better as one of their axis, `k < 1500`."""
        for hint in self.sums if isinstance(left, Sum) and left.args[1:] and left not in self.labels else ():
            scale = hint.factors[0] // alg.terms_of(left)[0].get(hint.args[0], INT_MAX)
            if scale > 1 and alg.mul(left, scale) is hint and max(hint.hi, abs(limit) * scale) <= INT_MAX:
                left, limit = hint, limit * scale
                break
        return alg.compare("less", self.linear(*alg.terms_of(alg.sub(left, limit))), ZERO)

    def expr(self, root: Expr) -> Expr:
        stack = [root] if root.args and root not in self.done else []
        while stack:
            node = stack.pop()
            if node in self.done:
                continue
            is_test = node.dtype == "bool" and alg.compares_indices(node) and isinstance(node.args[1], Const)
            operands = alg.terms_of(node.args[0])[0] if is_test else node.args
            if waiting := [arg for arg in operands if arg.args and arg not in self.done]:
                stack += [node, *waiting]
                continue
            if is_test:
                new = self.comparison(node.args[0], int(node.args[1].hi))
            elif isinstance(node, Sum):
                new = self.linear(*alg.terms_of(node), node)
            else:
                new = node.with_args(tuple(map(self.done.get, node.args, node.args)))
            self.done[node] = self.named(node, new) if node.dtype == INDEX and not node.reads else new
        return self.done.get(root, root)

    def named(self, node: Expr, new: Expr) -> Expr:
        label = self.labels.get(node)
        if not label and isinstance(node, Op) and node.op in _WORDS and self.uses[node] > 1 and new.depth > 2:
            label = Symbol(_WORDS[node.op])
        if not label and self.divided[node] > 1 and len(new.args) > 2:
            label = Symbol("position")
        if not label:
            return new
        name = Name(Symbol(label.label, label.owner, ("index", len(self.lets))), INDEX)
        self.lets[name] = st.Let(name, new), node.vars
        return name

    def needs(self, exprs: Iterable[Expr]) -> set[Expr]:
        found: set[Expr] = set()
        for e in exprs:
            if e not in self.needed:
                names = [node for node in walk(e, lambda node: node.reads) if node in self.lets]
                self.needed[e] = frozenset([*names, *self.needs(self.lets[name][0].value for name in names)])
            found |= self.needed[e]
        return found

    def place(self, block: st.Block, loops: set[str], defined: set[Expr]) -> st.Block:
        """Defines, at the head of a block, the names in it that depend on no loop further in."""
        wanted = self.needs(st.exprs(block)) - defined
        if not wanted:
            return block
        here = [name for name, (_, own) in self.lets.items() if name in wanted and own <= loops]

        def visit(stmt: st.Stmt) -> st.Stmt:
            inner = loops | {stmt.var.name} if isinstance(stmt, st.For) else loops
            return st.map_children(stmt, lambda body: self.place(body, inner, defined | set(here)))

        return (*(self.lets[name][0] for name in here), *map(visit, block))


def _name(part: Part, outer: set[str], by_hand: bool) -> Part:
    if not part.hints:
        return part
    namer = _Namer(part, outer, by_hand)
    body = st.transform(part.body, lambda stmt: st.map_own_exprs(stmt, namer.expr))  # inner ones come first
    return replace(part, body=namer.place(body, outer, set()))


def run(module: st.Module, target: Target) -> st.Module:
    functions = (_name(f, {p.name for p in f.params if isinstance(p, Var)}, True) for f in module.functions)

    def visit(kernel: st.KernelFunction) -> st.KernelFunction:
        is_body = module.struct is not None and kernel.own_barriers
        return _name(kernel, {loop.var.name for loop in kernel.grid}, is_body)

    return replace(module.map_kernels(visit), functions=tuple(functions))
