"""Evaluates tensor expressions with numpy, as the user wrote them, so that a check owes nothing to the compiler.

Each value carries a bound on how far a correct kernel may stray from it. Exactly rounded operations
on exact operands add nothing; library functions add a few ulps; a float sum of n terms, which may be
taken in any order, adds eps * sqrt(n) * (4 |sum| + 10 sqrt(sum of squares)).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from labkit.frontend.algorithm import Algorithm
from labkit.frontend.tensors import Read, Tensor
from labkit.frontend.values import COMPARISONS, MATH
from labkit.ir import algebra as alg
from labkit.ir.dtypes import INDEX, is_float, numpy_type
from labkit.ir.evaluate import evaluate
from labkit.ir.expr import Const, Expr, Op, Param, Reduce, Sum, Var, is_op, walk
from labkit.runtime.checking import Expected

Bounded = tuple[Any, Any]  # values, and their error bound or None
Ranges = Sequence[tuple[str, range]]  # one numpy axis for each loop; a later name hides an earlier one
_CHUNK = 1 << 22
_ULPS = dict.fromkeys(MATH, 8) | {"power": 32, "divide": 3, "sqrt": 4, "floor": 0, "ceil": 0, "trunc": 0}
_NEAR_ZERO = ("sin", "cos", "tan", "tanh", "log", "log2", "log10")  # Vulkan bounds these absolutely


def _factors(node: Reduce) -> list[Expr]:
    """The factors of a sum of products; or just the body."""
    found, stack = list[Expr](), [node.body]
    while stack and len(found) + len(stack) < 8:
        part = stack.pop()
        if node.op == "add" and is_op(part, "multiply"):
            stack += part.args
        else:
            found.append(part)
    return [node.body] if stack else found


def _ulp(values: Any) -> Any:
    limits = np.finfo(values.dtype)
    return (
        np.abs(values).astype(np.float64) * float(limits.eps)
        + float(limits.tiny) * (values.itemsize > 2)
        + float(limits.smallest_subnormal)
    )


def _gap(a: Any, b: Any) -> Any:
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    return np.where(
        (a == b) | (np.isnan(a) & np.isnan(b)), 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
    )


class _Evaluator:
    def __init__(self, algorithm: Algorithm, values: Mapping[str, Any], bounded: bool) -> None:
        self.values, self.bounded = values, bounded
        self.tensors: dict[Tensor, Bounded] = {}
        for tensor, name in algorithm.names.items():
            self.tensors[tensor] = (
                (np.asarray(values[name], tensor.dtype), None)
                if tensor._body is None
                else self.stage(tensor, tensor._body)
            )

    def extent(self, e: Expr) -> int:
        return int(evaluate(e, {}, self.values))

    def chunks(self, parts: Sequence[Expr], outer: Ranges, own: Ranges) -> Iterator[Ranges]:
        """Cuts the ranges in `own` until no part spans too many points."""
        lengths = {name: len(span) for name, span in (*outer, *own)}
        while self.bounded:
            spans = [
                names for part in parts for names in self.spans(part, lengths) if names[1] & dict(own).keys()
            ]
            points, names = max(spans, key=lambda span: span[0], default=(0, frozenset[str]()))
            longest = max((name for name, _ in own if name in names), key=lengths.__getitem__, default="")
            if points <= _CHUNK or lengths[longest] <= 1:
                break
            lengths[longest] = -(-lengths[longest] // 2)
        cuts = [
            [
                (name, span[n : n + max(lengths[name], 1)])
                for n in range(0, max(len(span), 1), max(lengths[name], 1))
            ]
            for name, span in own
        ]
        return itertools.product(*cuts)

    def spans(self, root: Expr, lengths: Mapping[str, int]) -> list[tuple[int, frozenset[str]]]:
        found = [(math.prod(lengths[name] for name in root.vars), root.vars)]
        for node in self.nodes(root):
            if isinstance(node, Reduce):
                inner = {**lengths, **{axis.name: self.extent(axis.extent) for axis in node.axes}}
                found += [span for factor in _factors(node) for span in self.spans(factor, inner)]
        return found

    def nodes(self, root: Expr) -> list[Expr]:
        """Operands first, stopping at reductions."""
        plain = walk(root, lambda node: not isinstance(node, Reduce))
        return [
            *{arg: None for node in plain for arg in node.args if isinstance(arg, Reduce)},
            *(plain or [root]),
        ]

    def stage(self, tensor: Tensor, body: Expr) -> Bounded:
        if tensor._numpy and not self.bounded:
            return tensor._numpy(lambda other: self.tensors[other][0]), None
        shape = tuple(self.extent(e) for e in tensor._extents)
        whole = [(axis.name, range(n)) for axis, n in zip(tensor._axes, shape, strict=True)]
        if not self.bounded and 0 not in shape:
            result = self.expr(body, whole)[0]
            return (
                result
                if result.shape == shape and result.flags.owndata
                else np.array(np.broadcast_to(result, shape), order="C")
            ), None
        result, errors = np.empty(shape, tensor.dtype), None
        for ranges in self.chunks([body], [], whole) if result.size else ():
            part = tuple(slice(span.start, span.stop) for _, span in ranges)
            result[part], error = self.expr(body, ranges)
            if error is not None:
                errors = (
                    np.zeros(shape, np.float64 if tensor.dtype.itemsize == 8 else np.float32)
                    if errors is None
                    else errors
                )
                errors[part] = error
        return result, errors

    def expr(self, root: Expr, ranges: Ranges) -> Bounded:
        done: dict[Expr, Bounded] = {}
        place = {name: n for n, (name, _) in enumerate(ranges)}
        nodes = self.nodes(root)
        last_use = {arg: node for node in nodes for arg in node.args}
        for node in nodes:
            args = [] if isinstance(node, Reduce) else [done[arg] for arg in node.args]
            result: Bounded
            match node:
                case Const():
                    result = np.asarray(node.value, numpy_type(node.dtype)), None
                case Param():
                    result = np.asarray(self.values[node.name], numpy_type(node.dtype)), None
                case Var():
                    span = ranges[place[node.name]][1]
                    result = (
                        np.arange(span.start, span.stop).reshape(
                            [-1 if n == place[node.name] else 1 for n in range(len(ranges))]
                        ),
                        None,
                    )
                case Sum():
                    result = (
                        np.asarray(
                            sum(arg[0] * f for arg, f in zip(args, node.factors, strict=True)) + node.offset
                        ),
                        None,
                    )
                case Read():
                    result = self.read(node, args, ranges)
                case Reduce():
                    result = self.reduce(node, ranges)
                case Op():
                    result = self.operate(node, args)
            done[node] = result
            for arg in node.args:
                if last_use[arg] is node and not isinstance(node, Reduce):
                    done.pop(arg, None)
        return done[root]

    def view(self, node: Read, data: Any, ranges: Ranges) -> Any:
        """A strided view, as a numpy user would write it, if the indices are linear and in range."""
        # A check relies on the index simplifier for nothing, so there only bare loops qualify.
        indices = [at if self.bounded else alg.canonical(at) for at in node.args]
        place = {name: n for n, (name, _) in enumerate(ranges)}
        shape, strides, start = [1] * len(ranges), [0] * len(ranges), []
        for at, extent, stride in zip(indices, data.shape, data.strides, strict=True):
            terms, first = alg.terms_of(at)
            if at.dtype != INDEX or not all(isinstance(term, Var) for term in terms):
                return None
            reach = [0]
            for term, factor in terms.items():
                n = place[next(iter(term.vars))]
                shape[n], strides[n] = len(ranges[n][1]), strides[n] + factor * stride
                first += factor * ranges[n][1].start
                reach.append(factor * (shape[n] - 1))
            if first + sum(min(r, 0) for r in reach) < 0 or first + sum(max(r, 0) for r in reach) >= extent:
                return None
            start.append(slice(first, None))
        return np.lib.stride_tricks.as_strided(data[(*start, ...)], shape, strides, writeable=False)

    def read(self, node: Read, args: list[Bounded], ranges: Ranges) -> Bounded:
        def take(data: Any) -> Any:
            if (found := self.view(node, data, ranges)) is not None:
                return found
            if not data.size:
                return np.zeros((), data.dtype)
            # An index is out of range only in a branch that `where` will discard.
            at = [
                np.clip(arg[0].astype(np.int64), -n, n - 1) for arg, n in zip(args, data.shape, strict=True)
            ]
            return np.asarray(data[tuple(at)])

        data, error = self.tensors[node.tensor]
        return take(data), None if error is None else take(error)

    def operate(self, node: Op, args: list[Bounded]) -> Bounded:
        def run(*operands: Any) -> Any:
            if node.op == "power" and not is_float(node.dtype):
                operands = (operands[0], np.maximum(operands[1], 0))
            if node.op == "power" and isinstance(node.args[1], Const):
                return np.asarray(operands[0] ** operands[1].item())
            return np.asarray(
                operands[0].astype(numpy_type(node.dtype))
                if node.op == "cast"
                else getattr(np, node.op)(*operands)
            )

        values, errors = [arg[0] for arg in args], [arg[1] for arg in args]
        result = run(*values)
        if not self.bounded:
            return result, None
        error: Any = None
        if any(e is not None for e in errors):
            spread = [0.0 if e is None else e for e in errors]
            if node.op == "where":
                error = np.where(
                    spread[0], _gap(*values[1:]) + spread[1] + spread[2], np.where(values[0], *spread[1:])
                )
            elif node.op in ("add", "subtract", "maximum", "minimum", "negative", "absolute") and is_float(
                node.dtype
            ):
                error = sum(spread)
            elif node.op in COMPARISONS:
                error = ((_gap(*values) <= sum(spread)) & (sum(spread) > 0)) * 1.0
            else:  # try the ends of each operand's range
                ends = [
                    [v] if e is None else [np.asarray(v + sign * e).astype(v.dtype) for sign in (-1, 1)]
                    for v, e in args
                ]
                error = reduce(
                    np.maximum, (_gap(run(*corner), result) for corner in itertools.product(*ends))
                )
                if node.op in ("divide", "remainder") and errors[1] is not None:
                    error = np.where(np.abs(values[1]) <= errors[1], np.inf, error)
        # Vulkan may fuse a product with the next sum, so a product is not taken as exact.
        ulps = (
            _ULPS.get(node.op, int(error is not None or node.op == "multiply")) if node.op != "where" else 0
        )
        if is_float(node.dtype) and ulps:
            slack = (min(ulps, 2) if node.dtype == "float16" else ulps) * _ulp(result)
            if node.op in _NEAR_ZERO or node.op.startswith("exp"):
                reach = np.abs(values[0]).astype(np.float64) * float(
                    np.finfo(np.promote_types(result.dtype, "f4")).eps
                )
                slack = slack + (
                    2 * reach * np.abs(result)
                    if node.op.startswith("exp")
                    else 8 * np.finfo(np.promote_types(result.dtype, "f4")).eps
                )
            error = np.nan_to_num(slack, nan=0.0, posinf=0.0) + (0 if error is None else error)
        return result, error

    def reduce(self, node: Reduce, outer: Ranges) -> Bounded:
        own = [(axis.name, range(self.extent(axis.extent))) for axis in node.axes]
        count = math.prod(len(span) for _, span in own)
        factors, kind = _factors(node), numpy_type(node.dtype)
        if not count:
            return np.zeros((), kind), None
        inexact = self.bounded and node.op == "add" and kind.kind == "f"
        totals, squares, errors = [], [], []
        for inner in self.chunks(factors, outer, own):
            ranges = [*outer, *inner]
            parts = [self.expr(factor, ranges) for factor in factors]
            terms = [part[0].astype(np.float64) if inexact else part[0] for part in parts]
            totals.append(self.fold(node.op, terms, outer, inner))
            if inexact:
                squares.append(self.fold("add", [term * term for term in terms], outer, inner))
            for n, (_, error) in enumerate(parts):
                if error is not None:
                    others = [np.abs(term) for m, term in enumerate(terms) if m != n]
                    errors.append(
                        self.fold("add" if node.op == "add" else "maximum", [error, *others], outer, inner)
                    )
        total = np.asarray(reduce(getattr(np, node.op), totals)).astype(kind, copy=False)
        if inexact:
            errors.append(
                math.sqrt(count) * (4 * _ulp(total) + 10 * float(np.finfo(kind).eps) * np.sqrt(sum(squares)))
            )
        return total, np.nan_to_num(sum(errors), nan=0.0, posinf=np.inf) if errors else None

    def fold(self, op: str, factors: list[Any], outer: Ranges, inner: Ranges) -> Any:
        """Reduces the product of the factors over the inner axes."""
        rank = len(outer) + len(inner)
        factors = [f.reshape((1,) * rank) if not f.ndim else f for f in map(np.asarray, factors)]
        shape = np.broadcast_shapes(*(factor.shape for factor in factors))
        reduced = tuple(range(len(outer), rank))
        if len(factors) == 1:
            total = getattr(np, op).reduce(factors[0], reduced, dtype=factors[0].dtype)
        else:
            operands = [
                x for f in factors for x in (f.squeeze(), [n for n in range(rank) if f.shape[n] != 1])
            ]
            kept = [n for n in range(len(outer)) if shape[n] != 1]
            total = np.asarray(np.einsum(*operands, kept, optimize=True)).reshape(shape[: len(outer)])
        repeats = math.prod(len(span) for n, (_, span) in zip(reduced, inner, strict=True) if shape[n] == 1)
        return total * total.dtype.type(repeats) if op == "add" and repeats > 1 else total


def _only_moves(tensor: Tensor, known: dict[Tensor, bool]) -> bool:
    stack, seen = [tensor._body] if tensor._body else [], set[Expr]()
    while stack:
        node = stack.pop()
        if is_op(node, "where"):
            stack += [arg for arg in node.args[1:] if arg not in seen]
            seen.update(node.args[1:])
        elif not (known[node.tensor] if isinstance(node, Read) else isinstance(node, Const | Param)):
            return False
    return True


def expected(algorithm: Algorithm, values: Mapping[str, Any]) -> dict[str, Expected]:
    """The outputs for these inputs, scalars and sizes. Moved data must keep its bits."""
    with np.errstate(all="ignore"):
        tensors = _Evaluator(algorithm, values, bounded=True).tensors
    moves: dict[Tensor, bool] = {}
    for tensor in tensors:
        moves[tensor] = _only_moves(tensor, moves)
    results = {algorithm.names[output]: (output, *tensors[output]) for output in algorithm.outputs}
    return {
        name: Expected(value, error if error is not None else None if moves[output] else 0)
        for name, (output, value, error) in results.items()
    }


def with_numpy(algorithm: Algorithm, values: Mapping[str, Any]) -> list[Any]:
    """The same work as a numpy user would do it: views, ufuncs and BLAS, in the declared types."""
    with np.errstate(all="ignore"):
        tensors = _Evaluator(algorithm, values, bounded=False).tensors
    return [tensors[output][0] for output in algorithm.outputs]
