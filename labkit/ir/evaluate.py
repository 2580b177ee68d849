"""Evaluates index expressions and conditions, on ints or on numpy arrays of them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from labkit.ir.dtypes import INDEX, numpy_type
from labkit.ir.expr import Const, Expr, Load, Op, Param, Sum, Var, walk
from labkit.ir.operations import BEYOND_NUMPY, on_host

# A bound on an index may pass 64 bits, where numpy's would wrap.
_ON_INTS: dict[str, Callable[[int, int], int]] = {
    "multiply": operator.mul,
    "floor_divide": lambda a, b: b and a // b,
    "remainder": lambda a, b: b and a % b,
    "minimum": min,
    "maximum": max,
}


def evaluate(
    root: Expr,
    loops: Mapping[str, Any],
    size: int | Mapping[str, Any] = 1024,
    arrays: Mapping[str, Any] | None = None,
) -> Any:
    """Loops that are not given count as 0, as does anything read from memory, but for `arrays`, at flat indices.

    `size` gives the run-time sizes: by name, or one value for all.
    """
    done: dict[Expr, Any] = {}
    for node in walk(root):
        args = [done[arg] for arg in node.args]
        value: Any = 0
        match node:
            case Const():
                value = node.value
            case Var():
                value = loops.get(node.name, 0)
            case Param():
                value = size if isinstance(size, int) else size.get(node.name, 1)
            case Load() if arrays and node.buffer.name in arrays:
                value = np.take(arrays[node.buffer.name], args[0], mode="clip")
            case Sum():
                value = sum(map(operator.mul, args, node.factors)) + node.offset
            case Op(op="cast"):
                value = np.asarray(args[0]).astype(numpy_type(node.dtype))
            case Op(op="checked" | "in_range"):
                value = args[0]
            case Op(op="checked_run"):
                value = args[1]
            case Op() if node.op in _ON_INTS and all(type(arg) is int for arg in args):
                value = _ON_INTS[node.op](*args)
            case Op(op="view"):
                value = np.asarray(args[0], numpy_type(node.args[0].dtype)).view(numpy_type(node.dtype))
            case Op() if node.op in BEYOND_NUMPY:
                with np.errstate(all="ignore"):
                    value = on_host(node.op)(np.asarray(args[0], numpy_type(node.dtype)))
            case Op() if hasattr(np, node.op):
                with np.errstate(all="ignore"):
                    value = getattr(np, node.op)(*args)
        done[node] = int(value) if node.dtype == INDEX and not np.ndim(value) else value
    return done[root]
