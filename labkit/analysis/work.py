"""The work that an algorithm asks for, whatever its schedule: what GFLOP/s and GB/s are based on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from labkit.analysis.counting import count
from labkit.frontend.expressions.algorithm import Algorithm
from labkit.ir import algebra as alg
from labkit.ir.dtypes import INDEX, itemsize
from labkit.ir.evaluate import evaluate
from labkit.ir.expr import Expr, Load, Op, Param, Reduce, Var, find, walk
from labkit.ir.reducers import Scan, Scatter, ends_by_data, follows_pointers, guard_and_term, typical_passes

Sizes = Mapping[str, Any] | int


def _count(extents: Iterable[Expr], sizes: Sizes) -> int:
    return math.prod(max(int(evaluate(extent, {}, sizes)), 0) for extent in extents)


def _terms(node: Reduce, sizes: Sizes) -> float:
    """For one result, on average."""
    guard = guard_and_term(node)[0]
    if not node.ragged:
        return _count((axis.extent for axis in node.axes), sizes)
    loops = {var.name: _count([var.extent], sizes) for var in (*find(guard, Var), *node.axes)}
    rows = max(math.prod(n for name, n in loops.items() if name in node.vars), 1)
    if not guard.reads:
        test = alg.replace(guard, {size: alg.index(evaluate(size, {}, sizes)) for size in find(guard, Param)})
        return count(loops, alg.conjuncts(test))[0] / rows
    if follows_pointers(node):
        return _count((axis.extent for axis in node.axes), sizes) / rows
    return math.prod(typical_passes(node, lambda e: _count([e], sizes)).values())


def _operations(body: Expr, sizes: Sizes) -> float:
    own = Reduce | Scan | Scatter
    plain = walk(body, lambda node: not isinstance(node, own))
    on_elements = [node for node in plain if isinstance(node, Op) and node.dtype not in (INDEX, "bool")]
    total: float = sum(node.op not in ("cast", "where", "tuple", "member") for node in on_elements)
    for node in {arg for above in plain for arg in above.args} if plain else {body}:
        if isinstance(node, own):
            each = max(_operations(node.reducer.combined, sizes), 1)
            each += _operations(node.value if isinstance(node, Scatter) else node.args[0], sizes)
            total += each * (_terms(node, sizes) if isinstance(node, Reduce) else 1)
    return total


def flops(algorithm: Algorithm, sizes: Sizes) -> int:
    """Arithmetic operations on elements. A library function such as exp counts as one."""
    total = 0.0
    for stage in algorithm.stages:
        axes = stage.body.axes if isinstance(stage.body, Scatter) else stage.axes
        total += _count((axis.extent for axis in axes), sizes) * _operations(stage.body, sizes)
    return round(total)


def is_known(algorithm: Algorithm) -> bool:
    """Whether shapes tell the work. Row pointers are taken to cover their array; lengths may be anything."""
    nodes = (node for stage in algorithm.stages for node in find(stage.body, Reduce))
    return all(follows_pointers(node) for node in nodes if ends_by_data(node))


def traffic(algorithm: Algorithm, sizes: Sizes) -> int:
    """The bytes that must move: each output once, and each input once, or the part of it that is read."""
    reads = dict.fromkeys(algorithm.inputs, 0)
    for stage in algorithm.stages:
        for node in walk(stage.body):
            if isinstance(node, Load) and node.buffer in reads:
                extents = (var.extent for var in walk(node) if isinstance(var, Var))
                reads[node.buffer] += _count(extents, sizes)
    read = sum(min(n, _count(buffer.shape, sizes)) * itemsize(buffer.dtype) for buffer, n in reads.items())
    return read + sum(
        _count(buffer.shape, sizes) * itemsize(buffer.dtype) for buffer in algorithm.output_buffers
    )
