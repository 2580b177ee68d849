"""Reduces indices and conditions to what can be known before a run, at given sizes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from labkit.ir import algebra as alg
from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.dtypes import INDEX, is_complex, is_float, itemsize, numpy_type
from labkit.ir.expr import Call, Const, Expr, Load, Name, Op, Param, Var, const, is_op, walk
from labkit.ir.operations import NUMPY, WRAPPING
from labkit.ir.symbol import Symbol

Sizes = Mapping[str, Any] | None  # the arguments of a call by name: sizes, scalars and arrays
Bound = dict[str | Expr, Expr]  # what each loop, by its name, and each named value stands for
SIZE = 1024  # what an integer that is known only at run time is taken to be, unless it is given

_AS_INDICES = (INDEX, "int32", "int64")
# The two divisions differ only below zero, where the helpers that use them make up the difference.
_PLAIN = {**WRAPPING, "truncated_divide": "floor_divide", "truncated_remainder": "remainder"}


def unknown(dtype: str) -> Name:
    return Name(Symbol("unknown"), dtype)


def _is_whole(dtype: str) -> bool:
    return dtype != "void" and not is_float(dtype) and not is_complex(dtype)


def _arguments(module: st.Module, sizes: Mapping[str, Any]) -> dict[str, int]:
    found: dict[str, int] = {}
    for array in module.arrays:
        shape = getattr(sizes.get(array.buffer.name), "shape", ())
        axes = zip(array.buffer.shape, shape, strict=False)
        found |= {extent.name: n for extent, n in axes if isinstance(extent, Param)}
    given = (param.name for param in module.params if param.name in sizes and _is_whole(param.dtype))
    return found | {name: int(sizes[name]) for name in given if np.asarray(sizes[name]).dtype.kind in "biu"}


class Indices:
    """For one kernel. In what it gives, `reads` is set on just the parts that depend on data."""

    def __init__(self, module: st.Module, kernel: st.KernelFunction, sizes: Sizes) -> None:
        self.functions = {function.name: function for function in module.functions}
        self._arguments = _arguments(module, sizes or {})
        bodies = (kernel.body, *(function.body for function in module.functions))
        self._written = {buffer for body in bodies for buffer in effects.writes(body)}

    def extent(self, e: Expr) -> int:
        """Of an axis, or of a loop that depends on no other."""
        return max(alg.fixed(e if isinstance(e, Const) else self.of(e, {})) or 0, 0)

    def of(self, root: Expr, bound: Bound) -> Expr:
        done: dict[Expr, Expr] = {}
        for node in walk(root, lambda node: _is_whole(node.dtype)):
            args = tuple([done.get(arg) or unknown(arg.dtype) for arg in node.args])
            done[node] = self._node(node, args, bound)
        return done.get(root) or unknown(root.dtype)

    def _node(self, node: Expr, args: tuple[Expr, ...], bound: Bound) -> Expr:
        match node:
            case Const():
                return alg.index(int(node.value)) if node.dtype in _AS_INDICES else node
            case Param():
                value = self._arguments.get(node.name, SIZE)
                if node.dtype in _AS_INDICES:
                    return alg.index(value)
                return const(np.array(value).astype(numpy_type(node.dtype)), node.dtype)
            case Var():
                return bound.get(node.name, node)
            case Name():
                return bound.get(node) or unknown(node.dtype)
            case Load() if node.buffer in self._written:
                return unknown(node.dtype)
            case Call():
                function = self.functions[node.function]
                return self._returned(function.body, parameters(function, args)) or unknown(node.dtype)
            case Op():
                return _operation(node, args)
        return node if args == node.args else alg.rebuild(node, args)

    def _returned(self, block: st.Block, bound: Bound) -> Expr | None:
        """The result of a function that only names values and chooses among them."""
        for n, stmt in enumerate(block):
            match stmt:
                case st.Let():
                    bound = {**bound, stmt.name: self.of(stmt.value, bound)}
                case st.Jump(kind="return", value=Expr() as value):
                    return self.of(value, bound)
                case st.If() if first := self._returned(stmt.body, bound):
                    second = self._returned((*stmt.otherwise, *block[n + 1 :]), bound)
                    return second and alg.where(self.of(stmt.test, bound), first, second)
                case _:
                    break
        return None


def parameters(function: st.Function, args: tuple[Expr, ...]) -> Bound:
    pairs = zip(function.params, args, strict=True)
    return {param.name if isinstance(param, Var) else param: arg for param, arg in pairs}


def _operation(node: Op, args: tuple[Expr, ...]) -> Expr:
    op, first = _PLAIN.get(node.op, node.op), args[0]
    if op == "checked":  # a negative index counts from the end
        return first if first.reads or first.lo >= 0 else alg.mod(*args)
    if op == "in_range":
        return first
    if op == "checked_run":
        return alg.cast(args[1], INDEX)
    if op == "cast" and node.dtype in _AS_INDICES and first.dtype == INDEX:
        made = first
    elif op in ("cast", "where", *NUMPY):
        made = alg.rebuild(Op(op, args, node.dtype, node.lanes), args)
    else:
        return unknown(node.dtype)
    if made.dtype == INDEX != node.dtype and not made.reads and not is_op(made, "where"):
        may_wrap = max(-made.lo, made.hi) >= 2 ** (8 * itemsize(node.dtype) - 1)
        if may_wrap and (node.op in WRAPPING or op == "cast"):
            return unknown(node.dtype)
    return made
