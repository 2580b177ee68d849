"""Folds a grid that the target might not launch (65,535 groups a dimension, often) into one that it can."""

from dataclasses import replace

from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.expr import Var
from labkit.ir.stmt import GROUP_AXES, GridLoop
from labkit.ir.symbol import Symbol, label_of
from labkit.ir.target import Target


def _fold(kernel: st.KernelFunction, target: Target) -> st.KernelFunction:
    limits = dict(zip(GROUP_AXES, target.max_groups, strict=True))
    groups = sorted((b for b in kernel.grid if b.axis in limits), key=lambda b: b.axis, reverse=True)
    # No array that fits in memory needs 2**31 groups, so that limit is no limit.
    if all(bound.var.extent.hi <= limits[bound.axis] or limits[bound.axis] >= 2**31 - 1 for bound in groups):
        return kernel
    extents = [bound.var.extent for bound in groups]
    total = alg.product(extents)
    if limits["group.x"] >= 2**31 - 1:
        grid = [GridLoop(Var(Symbol("group", key="folded"), total), "group.x")]
        number, counts = alg.add(grid[0].var), []
    else:
        rows = alg.maximum(alg.ceildiv(total, limits["group.x"]), 1)
        y, x = Var(Symbol("group_y"), rows), Var(Symbol("group_x"), alg.ceildiv(total, rows))
        counts = [("grid_height", rows), ("grid_width", x.extent)]
        grid, number = [GridLoop(y, "group.y"), GridLoop(x, "group.x")], alg.add(alg.mul(y, x.extent), x)
    values = {bound.var.name: at for bound, at in zip(groups, alg.unflat(number, extents), strict=True)}
    body = st.assign(kernel.body, values)
    if grid[1:]:
        body = st.when(alg.less(number, total), body)
    hints = [
        ("group", number),
        *values.items(),
        *counts,
        *((f"{label_of(bound.var.name)}_count", bound.var.extent) for bound in groups),
        *((name, alg.substitute(e, values)) for name, e in kernel.hints),
    ]
    grid += [bound for bound in kernel.grid if bound not in groups]
    return replace(kernel, grid=tuple(grid), body=body, hints=tuple(hints))


def run(module: st.Module, target: Target) -> st.Module:
    return module.map_kernels(lambda kernel: _fold(kernel, target))
