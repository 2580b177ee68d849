"""Values whose type depends on the path that Python took, and the variables that hold them.

`max(i, u[i])` is a Python int or a numpy scalar, and what follows from it differs. Such a value is a list
of cases, and each operation is made for each case.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import reduce

from labkit.errors import LabkitError
from labkit.frontend.python import ints
from labkit.frontend.python.ints import Ranged, Span, span_of
from labkit.frontend.values import Value, convert, is_weak, node_of
from labkit.ir import algebra as alg
from labkit.ir.dtypes import INDEX, is_float, is_integer, itemsize
from labkit.ir.expr import FALSE, TRUE, Const, Expr, Op, const, is_op

Kind = tuple[str, bool]  # a dtype, and whether the value is one of Python's own numbers
Case = tuple[Expr, Value]
TAG = "kind"  # the slot that says which kind the others hold


@dataclass(frozen=True, eq=False)
class Mixed:
    """Exactly one test holds, and no two values are of one kind."""

    cases: tuple[Case, ...]


Number = Value | Mixed


def cases_of(x: Number) -> tuple[Case, ...]:
    return x.cases if isinstance(x, Mixed) else ((TRUE, x),)


def kind_of(x: Value) -> Kind:
    return x.dtype.name, is_weak(x)


def holds(dtype: str, kind: Kind, span: Span) -> bool:
    """Whether `dtype` can stand in for a kind."""
    if is_float(kind[0]) and not is_float(dtype):
        return False
    return dtype == kind[0] or ints.inside(span, ints.limits(dtype))


def as_kind(node: Expr, kind: Kind, span: Span) -> Value:
    """The value of a kind that `node` stands in for."""
    dtype, weak = kind
    is_python_int = node.dtype == INDEX and kind == ("int64", True)
    is_python_float = weak and is_float(dtype) and node.dtype in ("float32", "float64")
    if node.dtype != dtype and not is_python_int and not is_python_float:
        node = convert(Value(node), dtype) if isinstance(node, Const) else Op("exact_cast", (node,), dtype)
    return Ranged(node, span) if weak else Value(node)


def converted(x: Value, dtype: str) -> Expr:
    """Goes straight from a stand-in where it can, so that cases which share one come out the same."""
    node = node_of(x)
    if is_op(node, "exact_cast") and (node.args[0].dtype == dtype or dtype == "bool"):
        return convert(Value(node.args[0]), dtype)
    return convert(x, dtype)


def plain(node: Expr) -> Expr:
    """`node` as the rest of the compiler takes it."""
    return alg.rewrite(
        node, lambda part: alg.cast(part.args[0], part.dtype) if is_op(part, "exact_cast") else part
    )


def lowered(node: Expr) -> Expr:
    return alg.canonical(plain(node))


def select(choices: Iterable[tuple[Expr, Expr]]) -> Expr:
    """The value whose test holds; the last, if none does."""
    *others, (_, result) = choices
    for test, value in reversed(others):
        result = alg.where(test, value, result)
    return result


def _either(a: Expr, b: Expr) -> Expr:
    """`a or b`, without the tests that splitting into cases has made idle."""
    first, second = alg.conjuncts(a), alg.conjuncts(b)
    own_first = [test for test in first if test not in second]
    own_second = [test for test in second if test not in first]
    if len(own_first) != 1 or alg.negate(own_first[0]) not in own_second:
        return alg.either(a, b)
    rest = [test for test in second if test is not alg.negate(own_first[0])]
    return alg.all_of(rest) if len(own_second) == 1 else alg.either(a, alg.all_of(rest))


def mix(cases: Iterable[Case]) -> Number:
    """Joins the cases of each kind."""
    groups: dict[Kind, list[Case]] = {}
    for test, x in cases:
        if test is not FALSE:
            groups.setdefault(kind_of(x), []).append((test, x))
    found = []
    for (dtype, weak), group in groups.items():
        value = group[0][1]
        if group[1:]:
            small = all(node_of(x).dtype == INDEX and abs(max(span_of(x), key=abs)) < 2**63 for _, x in group)
            node = select((test, converted(x, INDEX if small else dtype)) for test, x in group)
            value = Ranged(node, ints.joined(*(span_of(x) for _, x in group))) if weak else Value(node)
        found.append((reduce(_either, (test for test, _ in group)), value))
    return Mixed(tuple(found)) if found[1:] else found[0][1]


def choose(test: Expr, a: Number, b: Number) -> Number:
    """`a if test else b`."""
    sides = ((test, a), (alg.negate(test), b))
    return mix((alg.all_of([side, own]), x) for side, number in sides for own, x in cases_of(number))


def each(line: int, function: Callable[..., Number], *operands: Number) -> Number:
    """Applies `function` to every case. One that it refuses is reported at run time, if others are taken."""
    found: list[Case] = []
    refused: list[tuple[Expr, LabkitError]] = []
    for combination in itertools.product(*map(cases_of, operands)):
        test = alg.all_of(own for own, _ in combination)
        try:
            result = function(*(x for _, x in combination))
        except LabkitError as error:
            refused.append((test, error))
        else:
            found += [(alg.all_of([test, own]), x) for own, x in cases_of(result)]
    if not found:
        raise refused[0][1]
    model = found[0][1]
    stop = ints.failure(line, model.dtype.name)
    found += [(test, as_kind(stop, kind_of(model), span_of(model))) for test, _ in refused]
    return mix(found)


@dataclass(frozen=True)
class Slots:
    """How a local, an argument or a result is kept: as few variables as hold its kinds, and a tag."""

    kinds: tuple[tuple[Kind, Span], ...] = ()

    def including(self, x: Number, tight: bool = False) -> Slots:
        spans = dict(self.kinds)
        for _, value in cases_of(x):
            kind, span = kind_of(value), span_of(value)
            both = ints.joined(span, spans.get(kind, span))
            if kind[1] and is_integer(kind[0]):
                both = ints.widened(spans.get(kind), span) if tight else ints.coarse(both)
            spans[kind] = both
        return Slots(tuple(spans.items()))

    def holder(self, kind: Kind) -> str:
        """A numpy type where one holds the kind, since that is the one that arithmetic will want."""
        span = dict(self.kinds)[kind]
        able = [other for other, _ in self.kinds if holds(other[0], kind, span)]
        if not kind[1]:
            return kind[0]
        return max(able, key=lambda k: (not k[1], is_float(k[0]), itemsize(k[0])))[0]

    @property
    def slots(self) -> dict[str, str]:
        """The dtype of each variable."""
        found = {self.holder(kind): self.holder(kind) for kind, _ in self.kinds}
        return found | ({TAG: "int32"} if self.kinds[1:] else {})

    def suffix(self, slot: str) -> str:
        """What a slot adds to the name of the value."""
        return "" if slot == next(iter(self.slots)) else f"_{slot}"

    def tag(self, kind: Kind) -> Expr:
        return const([own for own, _ in self.kinds].index(kind), "int32")

    def pack(self, x: Number) -> dict[str, Expr]:
        """What to put in the slots that `x` needs."""
        cases = cases_of(x)
        found = {}
        for slot in dict.fromkeys(self.holder(kind_of(value)) for _, value in cases):
            own = [(test, converted(v, slot)) for test, v in cases if self.holder(kind_of(v)) == slot]
            # On the paths of other kinds the slot is not used, and working its value out may not be safe.
            unsafe = len(own) < len(cases) and any(value.args for _, value in own)
            found[slot] = select([*own, (TRUE, const(0, slot))] if unsafe else own)
        if self.kinds[1:]:
            found[TAG] = select((test, self.tag(kind_of(value))) for test, value in cases)
        return found

    def unpack(self, read: Callable[[str], Expr], possible: Collection[Kind] | None = None) -> Number:
        spans = {kind: span for kind, span in self.kinds if possible is None or kind in possible}
        values = {kind: as_kind(read(self.holder(kind)), kind, span) for kind, span in spans.items()}
        if len(values) == 1:
            return next(iter(values.values()))
        return mix((alg.compare("equal", read(TAG), self.tag(kind)), x) for kind, x in values.items())
