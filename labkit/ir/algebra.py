"""Constructors that simplify as they build, and rewriting on top of them.

Index arithmetic is kept in one canonical form, a `Sum` of terms, so that splitting and fusing
loops leaves no trace in an address when it need not.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, reduce

from labkit.ir.dtypes import INDEX, is_tuple, members
from labkit.ir.expr import FALSE, INF, ONE, TRUE, ZERO, Const, Expr, Op, Sum, Var, const, is_op, walk

Index = Expr | int
Terms = dict[Expr, int]
_remembered = lru_cache(maxsize=8192)
_constant = _remembered(const)


def index(value: Index) -> Expr:
    return value if isinstance(value, Expr) else _constant(value)


def fixed(e: Expr) -> int | None:
    """The value of a constant index."""
    return int(e.value) if isinstance(e, Const) else None


def terms_of(e: Expr) -> tuple[Terms, int]:
    if isinstance(e, Sum):
        return dict(zip(e.args, e.factors, strict=True)), e.offset
    return ({}, e.value) if isinstance(e, Const) else ({e: 1}, 0)


def linear(parts: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    """The sum of each expression times its factor, plus `offset`."""
    return _linear(tuple(parts), offset)


@_remembered
def _linear(parts: tuple[tuple[Expr, int], ...], offset: int) -> Expr:
    terms: Terms = {}
    for part, scale in parts:
        inner: Iterable[tuple[Expr, int]] = ((part, 1),)
        if isinstance(part, Sum):
            inner, offset = zip(part.args, part.factors, strict=True), offset + part.offset * scale
        elif isinstance(part, Const):
            inner, offset = (), offset + part.value * scale
        for term, factor in inner:
            if term.lo == term.hi and not term.reads:
                offset += int(term.lo) * factor * scale
            else:
                terms[term] = terms.get(term, 0) + factor * scale
    terms = {term: factor for term, factor in terms.items() if factor}
    if not terms:
        return index(offset)
    if len(terms) > 1 and _rejoin(terms):
        return linear(terms.items(), offset)
    order = sorted(terms, key=lambda t: (terms[t] < 0, -abs(terms[t]), -t.depth, sorted(t.vars)))
    if len(order) == 1 and terms[order[0]] == 1 and not offset:
        return order[0]
    return Sum(tuple(order), tuple(map(terms.__getitem__, order)), offset)


def _rejoin(terms: Terms) -> bool:
    """Turns one `x // c * c + x % c` back into `x`: this is what merges adjacent axes."""
    for term, factor in terms.items():
        if not (term.args and is_op(term, "remainder")):
            continue
        x, divisor = term.args
        quotient = floordiv(x, divisor)
        wanted = terms_of(mul(mul(quotient, divisor), factor))[0]
        joined = None
        if wanted and all(terms.get(t) == f for t, f in wanted.items()):
            joined = sub(x, terms_of(mul(quotient, divisor))[1])
        elif c := fixed(divisor):
            for other in terms:
                if terms[other] == factor * c and is_op(other, "remainder") and fixed(other.args[1]):
                    rest = sub(other.args[0], quotient)
                    if len(terms_of(rest)[0]) < len(terms_of(other.args[0])[0]):
                        wanted = {other: factor * c}
                        joined = mod(add(mul(rest, c), x), mul(other.args[1], c))
                        break
        if joined is not None:
            for gone in (term, *wanted):
                del terms[gone]
            terms[joined] = terms.get(joined, 0) + factor
            return True
    return False


@_remembered
def add(*parts: Index) -> Expr:
    return linear([(index(part), 1) for part in parts])


@_remembered
def sub(a: Index, b: Index) -> Expr:
    return linear([(index(a), 1), (index(b), -1)])


@_remembered
def mul(a: Index, b: Index) -> Expr:
    a, b = index(a), index(b)
    if isinstance(a, Const):
        a, b = b, a
    return linear([(a, b.value)]) if isinstance(b, Const) else Op("multiply", (a, b), INDEX)


def product(factors: Iterable[Index]) -> Expr:
    return reduce(mul, factors, index(1))


def _divide_out(x: Expr, c: int) -> tuple[Expr, Expr]:
    """(q, r) with x = q * c + r, and r the smallest such that is never negative."""
    terms, offset = terms_of(x)
    rest = linear(((t, f) for t, f in terms.items() if f % c), offset)
    if rest.lo == -INF and x.lo >= 0:
        return ZERO, x
    shift = int(rest.lo) // c if rest.lo > -INF else 0
    return linear(((t, f // c) for t, f in terms.items() if f % c == 0), shift), sub(rest, shift * c)


def _coarse(x: Expr, c: int) -> tuple[int, Expr, Expr] | None:
    """(g, q, r) with x = q * g + r and 0 <= r < g, for a divisor g of c."""
    for g in sorted({math.gcd(factor, c) for factor in terms_of(x)[0].values()} - {1, c}, reverse=True):
        q, r = _divide_out(x, g)
        if r.lo >= 0 and r.hi < g:
            return g, q, r
    return None


@_remembered
def floordiv(a: Index, b: Index) -> Expr:
    a, b = index(a), index(b)
    c = fixed(b)
    if c is None:
        return ZERO if a is ZERO else Op("floor_divide", (a, b), INDEX)
    if c <= 0:
        return floordiv(mul(a, -1), -c) if c else ZERO
    q, r = _divide_out(a, c)
    if r.lo >= 0 and r.hi < c:
        return q
    if coarse := _coarse(r, c):
        return add(q, floordiv(coarse[1], c // coarse[0]))
    if is_op(r, "floor_divide") and fixed(r.args[1]):
        return add(q, floordiv(r.args[0], mul(r.args[1], c)))
    if is_op(r, "remainder") and (fixed(r.args[1]) or 1) % c == 0:
        return add(q, mod(floordiv(r.args[0], c), floordiv(r.args[1], c)))
    return add(q, Op("floor_divide", (r, b), INDEX))


@_remembered
def mod(a: Index, b: Index) -> Expr:
    a, b = index(a), index(b)
    c = fixed(b)
    if c is None:
        return ZERO if a is ZERO else Op("remainder", (a, b), INDEX)
    if c <= 0:
        return mul(mod(mul(a, -1), -c), -1) if c else ZERO
    r = _divide_out(a, c)[1]
    if r.lo >= 0 and r.hi < c:
        return r
    if coarse := _coarse(r, c):
        g, q, small = coarse
        return add(mul(mod(q, c // g), g), small)
    if is_op(r, "remainder") and (fixed(r.args[1]) or 1) % c == 0:
        return mod(r.args[0], c)
    return Op("remainder", (r, b), INDEX)


def ceildiv(a: Index, b: Index) -> Expr:
    return floordiv(add(a, b, -1), b)


def minimum(a: Index, b: Index) -> Expr:
    a, b = index(a), index(b)
    gap = sub(a, b)
    return a if gap.hi <= 0 else b if gap.lo >= 0 else Op("minimum", (a, b), INDEX)


def maximum(a: Index, b: Index) -> Expr:
    a, b = index(a), index(b)
    gap = sub(a, b)
    return b if gap.hi <= 0 else a if gap.lo >= 0 else Op("maximum", (a, b), INDEX)


@_remembered
def less(a: Index, b: Index) -> Expr:
    """a < b, as `terms < constant`."""
    gap = sub(a, b)
    if not gap.reads and (gap.hi < 0 or gap.lo >= 0):
        return TRUE if gap.hi < 0 else FALSE
    terms, offset = terms_of(gap)
    left = linear(terms.items())
    if is_op(left, "floor_divide") and fixed(left.args[1]):
        return less(left.args[0], mul(left.args[1], -offset))
    return Op("less", (left, const(-offset)), "bool")


def equal(a: Index, b: Index) -> Expr:
    gap = sub(a, b)
    if gap is ZERO or (not gap.reads and (gap.hi < 0 or gap.lo > 0)):
        return TRUE if gap is ZERO else FALSE
    return Op("equal", (index(a), index(b)), "bool")


def compare(op: str, a: Expr, b: Expr) -> Expr:
    """A comparison of values, as it is written."""
    return Op(op, (a, b), "bool")


def compares_indices(e: Expr) -> bool:
    return is_op(e, "less") and e.args[0].dtype == INDEX


def negate(e: Expr) -> Expr:
    if isinstance(e, Const):
        return FALSE if e.value else TRUE
    if compares_indices(e):
        return less(sub(e.args[1], 1), e.args[0])
    if is_op(e, "bitwise_or"):
        return all_of(map(negate, e.args))
    return e.args[0] if is_op(e, "invert") else Op("invert", (e,), "bool")


def conjuncts(e: Expr) -> list[Expr]:
    found, stack = [], [e]
    while stack:
        node = stack.pop()
        if is_op(node, "bitwise_and"):
            stack += reversed(node.args)
        elif node is not TRUE:
            found.append(node)
    return found


def all_of(conditions: Iterable[Expr]) -> Expr:
    parts = list(dict.fromkeys(part for condition in conditions for part in conjuncts(condition)))
    if FALSE in parts or not parts:
        return FALSE if parts else TRUE
    return reduce(lambda a, b: Op("bitwise_and", (a, b), "bool"), parts)


def either(a: Expr, b: Expr) -> Expr:
    if TRUE in (a, b):
        return TRUE
    return b if a is FALSE else a if b is FALSE or a is b else Op("bitwise_or", (a, b), "bool")


def where(condition: Expr, a: Expr, b: Expr) -> Expr:
    if isinstance(condition, Const):
        return a if condition.value else b
    return a if a is b else Op("where", (condition, a, b), a.dtype, a.lanes)


def cast(e: Expr, dtype: str) -> Expr:
    if e.dtype == dtype:
        return e
    if isinstance(e, Const) and e.dtype == INDEX and 0 <= e.value < 128:
        return const(e.value, dtype)
    return Op("cast", (e,), dtype, e.lanes)


def apply(op: str, *args: Expr) -> Expr:
    """An operation whose result has the type of its operands."""
    return Op(op, args, args[0].dtype, args[0].lanes)


def tuple_of(parts: Iterable[Expr]) -> Expr:
    args = tuple(parts)
    return Op("tuple", args, ",".join(arg.dtype for arg in args))


def member(e: Expr, n: int) -> Expr:
    return e.args[n] if is_op(e, "tuple") else Op("member", (e, index(n)), members(e.dtype)[n])


def zero(dtype: str) -> Expr:
    return tuple_of(map(zero, members(dtype))) if is_tuple(dtype) else const(0, dtype)


def flat(indices: Iterable[Expr], shape: Iterable[Expr]) -> Expr:
    """The row-major position of an element."""
    return _flat(tuple(indices), tuple(shape))


@_remembered
def _flat(indices: tuple[Expr, ...], shape: tuple[Expr, ...]) -> Expr:
    position: Expr = ZERO
    for at, extent in zip(indices, shape, strict=True):
        position = add(mul(position, extent), at)
    return position


def unflat(position: Expr, shape: Iterable[Expr]) -> list[Expr]:
    """The indices of the element at a row-major position."""
    extents = list(shape)
    indices = []
    for extent in reversed(extents[1:]):
        indices.append(mod(position, extent))
        position = floordiv(position, extent)
    return [position, *reversed(indices)] if extents else []


_ON_INDICES: dict[str, Callable[..., Expr]] = {
    "add": add,
    "subtract": sub,
    "multiply": mul,
    "negative": lambda a: mul(a, -1),
    "absolute": lambda a: maximum(a, mul(a, -1)),
    "floor_divide": floordiv,
    "remainder": mod,
    "minimum": minimum,
    "maximum": maximum,
    "less": less,
    "less_equal": lambda a, b: less(a, add(b, ONE)),
    "equal": equal,
    "not_equal": lambda a, b: negate(equal(a, b)),
}
INDEX_OPS = frozenset(_ON_INDICES)


def rebuild(node: Expr, args: tuple[Expr, ...]) -> Expr:
    """`node` over other operands, simplified."""
    if isinstance(node, Sum):
        return linear(zip(args, node.factors, strict=True), node.offset)
    if isinstance(node, Op) and args:
        if node.op == "where":
            return where(*args)
        if node.op == "cast":
            return cast(args[0], node.dtype)
        if node.op == "checked" and isinstance(args[0], Const) and 0 <= args[0].value < args[1].lo:
            return index(int(args[0].value))
        if node.op == "member":
            return member(args[0], int(args[1].hi))
        if args[0].dtype == INDEX and node.op in _ON_INDICES:
            return _ON_INDICES[node.op](*args)
        if args[0].dtype == "bool" and node.lanes == 1 and node.op in ("bitwise_and", "bitwise_or", "invert"):
            return all_of(args) if node.op == "bitwise_and" else either(*args) if args[1:] else negate(*args)
    return node.with_args(args)


def rewrite(
    root: Expr,
    change: Callable[[Expr], Expr],
    enter: Callable[[Expr], bool] | None = None,
    simplify: bool = True,
) -> Expr:
    """Applies `change` to each node, operands first."""
    done: dict[Expr, Expr] = {}
    for node in walk(root, enter):
        args = tuple(map(done.get, node.args, node.args))
        same = args == node.args
        done[node] = change(node if same else rebuild(node, args) if simplify else node.with_args(args))
    return done.get(root, root)


def replace(root: Expr, table: Mapping[Expr, Expr], simplify: bool = True) -> Expr:
    """Swaps whole subexpressions."""
    done = dict(table)
    for node in walk(root, lambda node: node not in table):
        args = tuple(map(done.get, node.args, node.args))
        if args != node.args:
            done[node] = rebuild(node, args) if simplify else node.with_args(args)
    return done.get(root, root)


def substitute(root: Expr, values: Mapping[str, Expr]) -> Expr:
    """Gives loop variables other values, all at once."""
    if root.vars.isdisjoint(values):
        return root
    if isinstance(root, Var):
        return values[root.name]
    if isinstance(root, Sum) and root.depth == 1:  # most indices, which need no walk
        return rebuild(root, tuple([values.get(t.name, t) if isinstance(t, Var) else t for t in root.args]))
    done: dict[Expr, Expr] = {}
    for node in walk(root, lambda node: not node.vars.isdisjoint(values)):
        args = tuple(map(done.get, node.args, node.args))
        done[node] = rebuild(node, args) if args else values[next(iter(node.vars))]
    return done.get(root, root)


def canonical(root: Expr) -> Expr:
    """Simplifies an expression that was built as the user wrote it."""
    return rewrite(root, lambda node: rebuild(node, node.args))


def slope(e: Expr, name: str) -> int | None:
    """How much an index grows with each step of a loop, or None if that varies."""
    found = 0
    for term, factor in terms_of(e)[0].items():
        if name in term.vars:
            if term.args:
                return None
            found = factor
    return found


@_remembered
def multiple_of(e: Expr, n: int) -> bool:
    terms, offset = terms_of(e)
    return offset % n == 0 and all(
        factor % n == 0 or (is_op(term, "multiply") and any(multiple_of(arg, n) for arg in term.args))
        for term, factor in terms.items()
    )
