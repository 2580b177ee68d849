"""Completes the inputs of a measurement with seeded random data."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from labkit.codegen.arguments import lay_out
from labkit.codegen.limits import check_array
from labkit.codegen.names import Symbols
from labkit.codegen.program import Array, Program
from labkit.errors import LabkitError, choices
from labkit.frontend.algorithm import Algorithm
from labkit.ir.dtypes import INDEX, itemsize
from labkit.ir.evaluate import evaluate
from labkit.ir.expr import Expr, Load, Param, Var, is_op, walk
from labkit.ir.printer import show
from labkit.ir.stmt import Module
from labkit.ir.target import Target
from labkit.runtime import binding

_DEFAULT_ELEMENTS = 1 << 18


def _sizes(algorithm: Algorithm, given: Mapping[str, Any]) -> dict[str, int]:
    """Read off the given arrays where they tell, else chosen to make arrays of a moderate size."""
    sizes = tuple(param for param in algorithm.params if param.dtype == INDEX)
    symbols = Symbols()
    layout = lay_out(Module((), sizes, ()), Target("any", direct_bytes=2**30), symbols, 0)
    arrays = tuple(
        Array(b.name, b.dtype, tuple(show(n, lambda p: symbols("param", p.name)) for n in b.shape), "input")
        for b in algorithm.inputs
    )
    for array in arrays:
        if array.name in given:
            binding.check_array(array, given[array.name])
    found = binding.read_sizes(Program("", "", arrays, layout.scalars, ()), given)
    shapes = [b.shape for b in (*algorithm.inputs, *(stage.buffer for stage in algorithm.stages))]
    rank = max(sum(extent.lo != extent.hi for extent in shape) for shape in shapes)
    usual = round(_DEFAULT_ELEMENTS ** (1 / max(rank, 1)))
    return {scalar.name: found.get(scalar.symbol, usual) for scalar in layout.scalars}


def _random(name: str, shape: tuple[int, ...], dtype: str, positive: bool, below: int | None) -> Any:
    rng, kind = np.random.default_rng(zlib.crc32(name.encode())), np.dtype(dtype)
    if kind.kind == "b":
        return rng.integers(0, 2, shape, dtype=np.uint8).astype(bool)
    if kind.kind in "iu":
        limits = np.iinfo(kind)
        low, high = (0, max(below, 1) - 1) if below is not None else (1 if positive else -100, 100)
        return rng.integers(max(low, limits.min), min(high, limits.max), shape, dtype=kind, endpoint=True)
    if kind.kind == "c":
        return (rng.random(shape) + 1j * rng.random(shape)).astype(kind)
    unit = rng.random(shape, dtype=np.float64 if kind.itemsize == 8 else np.float32)
    return (unit + 0.5 if positive else 2 * unit - 1).astype(kind, copy=False)


def inputs_for(algorithm: Algorithm, given: Mapping[str, Any], target: Target) -> dict[str, Any]:
    """Every array, scalar and size. Data that is used as an index is in range, and under a root positive."""
    known = [*(buffer.name for buffer in algorithm.inputs), *(param.name for param in algorithm.params)]
    for name in given.keys() - set(known):
        raise LabkitError(f"inputs= names {name!r}, which is not an input. {choices(name, known)}")
    sizes = _sizes(algorithm, given)
    bodies = {stage.buffer.name: stage.body for stage in algorithm.stages}

    def sources(e: Expr) -> set[str]:
        found = {
            node.buffer.name if isinstance(node, Load) else node.name
            for node in walk(e)
            if isinstance(node, Load | Param)
        }
        return found.union(*(sources(bodies[name]) for name in found & bodies.keys()))

    positive: set[str] = set()
    below: dict[str, int] = {}
    for node in {node for body in bodies.values() for node in walk(body)}:
        if is_op(node, "log", "log2", "log10", "sqrt", "power"):
            positive |= sources(node)
        elif is_op(node, "checked"):
            extent = int(evaluate(node.args[1], {}, sizes))
            room = extent - max(
                int(
                    evaluate(
                        node.args[0],
                        {v.name: evaluate(v.extent, {}, sizes) - 1 for v in walk(node) if isinstance(v, Var)},
                        sizes,
                    )
                ),
                0,
            )
            below |= {name: min(room, below.get(name, room)) for name in sources(node.args[0])}
    values: dict[str, Any] = {**sizes, **given}
    for buffer in (
        *algorithm.inputs,
        *(stage.buffer for stage in algorithm.stages if stage.buffer.name in algorithm.output_names),
    ):
        shape = tuple(max(int(evaluate(extent, {}, sizes)), 0) for extent in buffer.shape)
        check_array(buffer.name, math.prod(shape) * itemsize(buffer.dtype), target)
        if buffer in algorithm.inputs and buffer.name not in values:
            values[buffer.name] = np.asarray(
                _random(buffer.name, shape, buffer.dtype, buffer.name in positive, below.get(buffer.name))
            )
    for param in algorithm.params:
        if param.name not in values:
            values[param.name] = _random(param.name, (1,), param.dtype, True, below.get(param.name))[0]
    return values
