"""The work that an algorithm asks for, whatever its schedule: what GFLOP/s and GB/s are based on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from labkit.frontend.expressions.algorithm import Algorithm
from labkit.ir.dtypes import INDEX, itemsize
from labkit.ir.evaluate import evaluate
from labkit.ir.expr import Expr, Load, Op, Reduce, Var, walk

Sizes = Mapping[str, Any] | int


def _count(extents: Iterable[Expr], sizes: Sizes) -> int:
    return math.prod(max(int(evaluate(extent, {}, sizes)), 0) for extent in extents)


def _operations(body: Expr, sizes: Sizes) -> int:
    plain = walk(body, lambda node: not isinstance(node, Reduce))
    reductions = {arg for node in plain for arg in node.args if isinstance(arg, Reduce)} if plain else {body}
    own = sum(
        isinstance(n, Op) and n.dtype not in (INDEX, "bool") and n.op not in ("cast", "where") for n in plain
    )
    return own + sum(
        _count((axis.extent for axis in node.axes), sizes) * (1 + _operations(node.body, sizes))
        for node in reductions
        if isinstance(node, Reduce)
    )


def flops(algorithm: Algorithm, sizes: Sizes) -> int:
    """Arithmetic operations on elements. A library function such as exp counts as one."""
    return sum(
        _count(stage.buffer.shape, sizes) * _operations(stage.body, sizes) for stage in algorithm.stages
    )


def traffic(algorithm: Algorithm, sizes: Sizes) -> int:
    """The bytes that must move: each output once, and each input once, or the part of it that is read."""
    reads = dict.fromkeys(algorithm.inputs, 0)
    for stage in algorithm.stages:
        for node in walk(stage.body):
            if isinstance(node, Load) and node.buffer in reads:
                reads[node.buffer] += _count(
                    (var.extent for var in walk(node) if isinstance(var, Var)), sizes
                )
    outputs = [stage.buffer for stage in algorithm.stages if stage.buffer.name in algorithm.output_names]
    read = sum(
        min(count, _count(buffer.shape, sizes)) * itemsize(buffer.dtype) for buffer, count in reads.items()
    )
    return read + sum(_count(buffer.shape, sizes) * itemsize(buffer.dtype) for buffer in outputs)
