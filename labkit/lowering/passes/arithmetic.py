"""Spells out numpy's arithmetic in operations that C and WGSL define.

Signed integers wrap, narrow ones are computed in 32 bits, float16 is computed in float32 and
rounded after each operation, maximum keeps NaN, and bools are stored as bytes.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from labkit.frontend.values import COMPARISONS
from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.dtypes import INDEX, is_float, is_signed, itemsize, numpy_type
from labkit.ir.expr import Buffer, Call, Const, Expr, Load, Op, Param, const, is_op
from labkit.ir.target import Target
from labkit.lowering.helpers import helper

_WRAPPING = ("add", "accumulate", "subtract", "multiply", "negative", "left_shift", "power")
_ON_BOOLS = {"add": "bitwise_or", "accumulate": "bitwise_or", "maximum": "bitwise_or"}
_ON_BOOLS |= {"multiply": "bitwise_and", "minimum": "bitwise_and", "bitwise_xor": "not_equal"}


def _test(op: str, a: Expr, b: Expr) -> Expr:
    return Op(op, (a, b), "bool", 1)


def convert(e: Expr, dtype: str) -> Expr:
    source = e.dtype
    if source == dtype:
        return e
    if isinstance(e, Const):
        with np.errstate(all="ignore"):
            return const(np.asarray(e.value).astype(numpy_type(dtype)), dtype)
    if source == "float16":
        return convert(e.args[0] if is_op(e, "exactly_half") else Op("from_half", (e,), "float32", 1), dtype)
    if dtype == "float16":
        return Op("to_half", (convert(e, "float32"),), dtype, 1)
    if dtype == "bool":
        return _test("not_equal", e, const(0, source))
    if source == "bool":
        return alg.where(e, const(1, dtype), const(0, dtype))
    if is_float(source) and not is_float(dtype) and itemsize(dtype) < 4:
        e = Op("cast", (e,), "int32", 1)
    elif (
        is_op(e, "cast")
        and e.args[0].dtype == dtype
        and {source, dtype} in ({"int32", "uint32"}, {"int64", "uint64"})
    ):
        return e.args[0]
    return Op("cast", (e,), dtype, 1)


class _Lowering:
    def __init__(self) -> None:
        self.helpers: dict[str, st.Function] = {}

    def call(self, op: str, *args: Expr) -> Expr:
        name = f"{op}_{args[0].dtype}"
        if name not in self.helpers:
            self.helpers[name] = helper(op, args[0].dtype)
        return Call(name, args, args[0].dtype)

    def operation(self, op: str, args: tuple[Expr, ...], dtype: str) -> Expr:
        source = args[0].dtype
        if source == "bool":
            return self.on_bools(op, args)
        if source == "float16":
            wide = self.operation(
                op, tuple(convert(a, "float32") for a in args), "bool" if dtype == "bool" else "float32"
            )
            return convert(wide, dtype)
        if op in COMPARISONS:
            return Op(op, args, dtype, 1)
        return self.on_floats(op, args) if is_float(source) else self.on_integers(op, args)

    def on_bools(self, op: str, args: tuple[Expr, ...]) -> Expr:
        if op in ("less", "less_equal"):
            return Op(
                "bitwise_and" if op == "less" else "bitwise_or", (alg.negate(args[0]), args[1]), "bool", 1
            )
        if op in ("absolute", "floor", "ceil", "trunc", "isnan"):
            return const(False, "bool") if op == "isnan" else args[0]
        return Op(_ON_BOOLS.get(op, op), args, "bool", 1)

    def on_floats(self, op: str, args: tuple[Expr, ...]) -> Expr:
        a, b = args[0], args[-1]
        if op in ("floor_divide", "remainder"):
            return self.call(op, a, b)
        if op == "isnan":
            return _test("not_equal", a, a)
        if op == "power" and isinstance(b, Const) and b.value in (2, 0.5):
            return alg.apply("multiply", a, a) if b.value == 2 else alg.apply("sqrt", a)
        if op in ("maximum", "minimum"):
            a, b = (b, a) if isinstance(a, Const) else (a, b)
            loses = _test("less", a, b) if op == "maximum" else _test("less", b, a)
            never_nan = isinstance(b, Const) and b.value == b.value
            return alg.where(loses if never_nan else alg.either(loses, _test("not_equal", b, b)), b, a)
        return alg.apply(op, *args)

    def on_integers(self, op: str, args: tuple[Expr, ...]) -> Expr:
        dtype, a, b = args[0].dtype, args[0], args[-1]
        zero, bits = const(0, dtype), 8 * itemsize(dtype)
        if op in ("floor", "ceil", "trunc") or (op == "absolute" and not is_signed(dtype)):
            return a
        if op == "isnan":
            return const(False, "bool")
        if op == "absolute":
            return alg.where(_test("less", a, zero), self.on_integers("negative", args), a)
        if op in ("maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor") and bits >= 32:
            return alg.apply(op, *args)
        wide = f"{'int' if is_signed(dtype) and op not in _WRAPPING else 'uint'}{max(bits, 32)}"
        x, y = convert(a, wide), convert(b, wide)
        if op in ("floor_divide", "remainder") and wide[0] == "u" and isinstance(y, Const) and y.value:
            result = alg.apply("truncated_divide" if op == "floor_divide" else "truncated_remainder", x, y)
        elif op in ("floor_divide", "remainder", "power"):
            result = self.call(op, x, y)
        elif op in ("left_shift", "right_shift"):
            # numpy shifts every bit out where C would take the count modulo the width.
            beyond = alg.apply(op, x, const(bits - 1, wide)) if wide[0] == "i" else const(0, wide)
            count = convert(y, f"uint{max(bits, 32)}")
            fits = (
                const(count.value < bits, "bool")
                if isinstance(count, Const)
                else _test("less", count, const(bits, count.dtype))
            )
            result = alg.where(fits, alg.apply(op, x, y), beyond)
        elif op == "negative":
            result = alg.apply("subtract", const(0, wide), x)
        else:
            result = alg.apply("add" if op == "accumulate" else op, *(x, y)[: len(args)])
        return convert(result, dtype)

    def node(self, node: Expr) -> Expr:
        if isinstance(node, Load) and (kept := stored(node.buffer)) is not node.buffer:
            value = Load(kept, node.args, 1)
            return (
                Op("exactly_half", (value,), "float16", 1)
                if node.dtype == "float16"
                else convert(value, "bool")
            )
        if isinstance(node, Param) and node.dtype == "bool":
            return convert(Param(node.name, "uint8"), "bool")
        if not isinstance(node, Op) or node.op in ("where", "checked") or node.op.endswith("_half"):
            return node
        if node.op == "cast":
            return convert(node.args[0], node.dtype)
        return node if node.args[0].dtype == INDEX else self.operation(node.op, node.args, node.dtype)

    def statement(self, stmt: st.Stmt) -> st.Block:
        def lower(e: Expr) -> Expr:
            return alg.rewrite(e, self.node, _has_values, simplify=False)

        if isinstance(stmt, st.Declare):
            return (replace(stmt, buffer=stored(stmt.buffer)),)
        if isinstance(stmt, st.Store):
            to = Load(stored(stmt.to.buffer), tuple(map(lower, stmt.to.args)), 1)
            return (st.Store(to, convert(lower(stmt.value), to.dtype), stmt.asynchronous),)
        return st.map_own_exprs(stmt, lower)


def _has_values(node: Expr) -> bool:
    return node.dtype != INDEX or node.reads or node.depth > 1 or is_op(node, "cast")


def stored(buffer: Buffer) -> Buffer:
    """A buffer as a kernel sees it: bools are bytes, and every image is read and written as float32."""
    if buffer.scope == "texture":
        return buffer.but(dtype="float32")
    return (
        buffer.but(dtype="uint8")
        if buffer.dtype == "bool" and (buffer.shape or buffer.scope != "private")
        else buffer
    )


def run(module: st.Module, target: Target) -> st.Module:
    lowering = _Lowering()
    module = module.map_bodies(lambda body: st.transform(body, lowering.statement))
    bools = {param.name: "bool" for param in module.params if param.dtype == "bool"}
    return replace(
        module,
        arrays=tuple(replace(array, buffer=stored(array.buffer)) for array in module.arrays),
        params=tuple(Param(p.name, "uint8") if p.name in bools else p for p in module.params),
        param_types={**bools, **module.param_types},
        functions=(*lowering.helpers.values(), *module.functions),
    )
