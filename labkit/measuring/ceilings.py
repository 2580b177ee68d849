"""Measures the two roofs of a roofline: a device's copy bandwidth, and its rate of float32 multiply-adds."""

from __future__ import annotations

from functools import cache

import numpy as np

from labkit.backends.driver import Device
from labkit.compiler import compile_module
from labkit.errors import LabkitError
from labkit.frontend.expressions.tensors import compute, tensor
from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.expr import Buffer, Var, const, load
from labkit.ir.program import Program
from labkit.problems.expression import Expression
from labkit.runtime.cases import Case
from labkit.runtime.worker import SHARED_WORKER
from labkit.scheduling.knobs import settle

_CHAINS = 12  # enough independent sums to hide the latency of each


def _seconds(device: Device, program: Program, shape: int | tuple[int, ...]) -> float:
    result = SHARED_WORKER.measure(device, Case({"x": np.full(shape, 0.5, np.float32)}), program)
    if not result.seconds:
        raise LabkitError(f"the device could not be measured: {result.error}")
    return result.seconds


@cache
def _bandwidth(device: Device) -> float:
    count = int(min(256 << 20 if device.kind == "gpu" else 96 << 20, device._target.max_buffer_bytes)) // 4
    x = tensor("x", count)
    problem = Expression(compute("y", count, lambda i: x[i]))
    program = problem.program(settle(problem.knobs(device._target)), device._target)
    return 8 * count / _seconds(device, program, count)


@cache
def _peak(device: Device) -> float:
    target = device._target
    items, lanes = (128, 1) if target.gpu else (1, target.vector_bytes // 4)
    sizes = (32 * target.compute_units, items, _CHAINS, lanes)
    shape = tuple(map(const, sizes))
    group, item, chain, lane = map(Var, ("group", "item", "chain", "lane"), shape)
    rounds = Var("round", const(2048 if device.kind == "gpu" else 64 if target.gpu else 16384))
    x, y = (load(Buffer(name, shape, "float32", "global"), group, item, chain, lane) for name in "xy")
    held = load(Buffer("sums", (chain.extent, lane.extent), "float32", "private"), chain, lane)

    def each(store: st.Store) -> st.For:
        return st.For(chain, (st.For(lane, (store,), "vector"),), "unroll")

    step = st.Store(held, alg.apply("accumulate", const(0.25, "float32"), alg.apply("multiply", held, held)))
    loop = st.For(rounds, (each(step),))
    body = (st.Declare(held.buffer), each(st.Store(held, x)), loop, each(st.Store(y, held)))
    grid = (st.GridLoop(group, "group.x"), st.GridLoop(item, "local.x"))
    kernel = st.KernelFunction("multiply_adds", grid, body)
    arrays = (st.ArrayArgument(x.buffer, "input", "float32"), st.ArrayArgument(y.buffer, "output", "float32"))
    program = compile_module(st.Module(arrays, (), (kernel,)), target).program
    return 2 * int(np.prod(sizes)) * rounds.extent.hi / _seconds(device, program, sizes)


def ceilings(device: Device) -> tuple[float, float]:
    """Bytes a second, and operations a second."""
    return _bandwidth(device), _peak(device)
