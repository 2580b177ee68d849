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
    on_elements = [node for node in plain if isinstance(node, Op) and node.dtype not in (INDEX, "bool")]
    total = sum(node.op not in ("cast", "where") for node in on_elements)
    for node in reductions:
        if isinstance(node, Reduce):
            total += _count((axis.extent for axis in node.axes), sizes) * (1 + _operations(node.body, sizes))
    return total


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
                extents = (var.extent for var in walk(node) if isinstance(var, Var))
                reads[node.buffer] += _count(extents, sizes)
    read = sum(
        min(count, _count(buffer.shape, sizes)) * itemsize(buffer.dtype) for buffer, count in reads.items()
    )
    return read + sum(
        _count(buffer.shape, sizes) * itemsize(buffer.dtype) for buffer in algorithm.output_buffers
    )
