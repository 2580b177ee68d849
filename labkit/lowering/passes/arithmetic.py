"""Spells out numpy's arithmetic in operations that C and WGSL define.

Signed integers wrap, narrow ones are computed in 32 bits, 16-bit floats are computed in float32 and
rounded after each operation, and bools are stored as bytes.
"""

from dataclasses import replace
from functools import partial, reduce

import numpy as np

from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.dtypes import HALVES, INDEX, dtype_info, is_float, is_signed, itemsize, numpy_type
from labkit.ir.expr import Buffer, Call, Const, Expr, Load, Op, Param, const, is_op
from labkit.ir.operations import COMPARISONS, ON_HALVES, WRAPPING
from labkit.ir.target import Target
from labkit.lowering.helpers import helper

SMALL_POWERS = (0.5, 1, 1.5, 2, 3, 4)
_AS_THEY_ARE = ("where", "checked", "checked_run", "shuffle_xor", *ON_HALVES)
_WRAPPING = {plain: op for op, plain in WRAPPING.items()}
_ON_BOOLS = {"add": "bitwise_or", "accumulate": "bitwise_or", "maximum": "bitwise_or"}
_ON_BOOLS |= {"multiply": "bitwise_and", "minimum": "bitwise_and", "bitwise_xor": "not_equal"}


def convert(e: Expr, dtype: str) -> Expr:
    source = e.dtype
    if source == dtype:
        return e
    if isinstance(e, Const):
        with np.errstate(all="ignore"):
            return const(np.asarray(e.value).astype(numpy_type(dtype)), dtype)
    if source == "bfloat16" and is_op(e, "to_half"):
        return convert(Op("round_half", e.args, "float32"), dtype)
    if source in HALVES:
        return convert(e.args[0] if is_op(e, "exactly_half") else Op("from_half", (e,), "float32"), dtype)
    if dtype in HALVES:
        return Op("to_half", (convert(e, "float32"),), dtype)
    if dtype == "bool":
        return alg.compare("not_equal", e, const(0, source))
    if source == "bool":
        return alg.where(e, const(1, dtype), const(0, dtype))
    if is_float(source) and not is_float(dtype) and itemsize(dtype) < 4:
        e = Op("cast", (e,), "int32")
    return Op("cast", (e,), dtype)


def _view(e: Expr, dtype: str) -> Expr:
    """A language may hold int16 widened by its sign, so it goes by way of uint16."""
    if e.dtype == "int16":
        e = convert(e, "uint16")
    return convert(Op("view", (e,), "uint16" if dtype == "int16" else dtype), dtype)


def _small_power(base: Expr, exponent: float) -> Expr:
    """By products and a root, which cost a tenth of `pow` and stay within its accuracy."""
    if exponent == 0.5:
        return alg.apply("sqrt", base)  # as numpy does
    count = abs(exponent)
    if count % 1:  # unlike a root, such a power takes -0 and -inf for their opposites
        infinity = const(np.inf, base.dtype)
        base = alg.where(alg.compare("equal", base, const(-np.inf, base.dtype)), infinity, base)
        base, count = alg.apply("absolute", alg.apply("sqrt", base)), 2 * count
    if exponent < 0:
        base = alg.apply("divide", const(1, base.dtype), base)
    return reduce(partial(alg.apply, "multiply"), [base] * int(count))


def _inverse(divisor: Expr) -> Expr | None:
    """A quotient of two bfloat16s is so far from a tie that a product with this rounds to the same one."""
    if isinstance(divisor, Const) and 2.0**-120 < abs(divisor.value) < 2.0**120:
        return const(1 / divisor.value, divisor.dtype)
    return None


class _Lowering:
    def __init__(self, signed_wrap: bool) -> None:
        self.signed_wrap = signed_wrap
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
        if source in HALVES:
            wide = tuple(convert(a, "float32") for a in args)
            if op == "divide" and source == "bfloat16" and (inverse := _inverse(wide[1])):
                op, wide = "multiply", (wide[0], inverse)
            return convert(self.operation(op, wide, "bool" if dtype == "bool" else "float32"), dtype)
        if op in COMPARISONS:
            return Op(op, args, dtype)
        return self.on_floats(op, args) if is_float(source) else self.on_integers(op, args)

    def on_bools(self, op: str, args: tuple[Expr, ...]) -> Expr:
        if op in ("less", "less_equal"):
            return alg.apply("bitwise_and" if op == "less" else "bitwise_or", alg.negate(args[0]), args[1])
        if op in ("absolute", "floor", "ceil", "trunc", "isnan"):
            return const(False, "bool") if op == "isnan" else args[0]
        return Op(_ON_BOOLS.get(op, op), args, "bool")

    def on_floats(self, op: str, args: tuple[Expr, ...]) -> Expr:
        a, b = args[0], args[-1]
        if op in ("floor_divide", "remainder"):
            return self.call(op, a, b)
        if op == "isnan":
            return alg.compare("not_equal", a, a)
        if op == "power" and isinstance(b, Const) and abs(b.value) in SMALL_POWERS:
            return _small_power(a, float(b.value))
        if op in ("maximum", "minimum"):
            return alg.apply(op, b, a) if isinstance(a, Const) else alg.apply(op, a, b)
        return alg.apply(op, *args)

    def on_integers(self, op: str, args: tuple[Expr, ...]) -> Expr:
        dtype, a, b = args[0].dtype, args[0], args[-1]
        zero, bits = const(0, dtype), 8 * itemsize(dtype)
        if op in ("floor", "ceil", "trunc") or (op == "absolute" and not is_signed(dtype)):
            return a
        if op == "isnan":
            return const(False, "bool")
        if op == "absolute":
            return alg.where(alg.compare("less", a, zero), self.on_integers("negative", args), a)
        if op in ("maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor") and bits >= 32:
            return alg.apply(op, *args)
        if op in ("negative", "accumulate"):
            return self.on_integers(*(("subtract", (zero, a)) if op == "negative" else ("add", args)))
        wide = f"uint{max(bits, 32)}" if op in ("left_shift", "power") else dtype_info(dtype).compute
        x, y = convert(a, wide), convert(b, wide)
        divisor = int(y.value) if isinstance(y, Const) else 0
        by_bits = divisor > 0 and not divisor & (divisor - 1)
        if op in ("floor_divide", "remainder") and not is_signed(wide) and divisor:
            result = alg.apply("truncated_divide" if op == "floor_divide" else "truncated_remainder", x, y)
        elif op == "floor_divide" and by_bits:
            result = alg.apply("right_shift", x, const(divisor.bit_length() - 1, wide))
        elif op == "remainder" and by_bits:
            result = alg.apply("bitwise_and", x, const(divisor - 1, wide))
        elif op in ("floor_divide", "remainder", "power"):
            result = self.call(op, x, y)
        elif op in ("left_shift", "right_shift"):
            # numpy shifts every bit out where C would take the count modulo the width.
            beyond = alg.apply(op, x, const(bits - 1, wide)) if is_signed(wide) else const(0, wide)
            count = convert(y, f"uint{max(bits, 32)}")
            fits = alg.compare("less", count, const(bits, count.dtype))
            if isinstance(count, Const):
                fits = const(count.value < bits, "bool")
            result = alg.where(fits, alg.apply(op, x, y), beyond)
        else:  # what is narrower than 32 bits has room in them
            may_overflow = is_signed(dtype) and bits >= 32 and not self.signed_wrap
            result = alg.apply(_WRAPPING.get(op, op) if may_overflow else op, *(x, y)[: len(args)])
        return convert(result, dtype)

    def node(self, node: Expr) -> Expr:
        if isinstance(node, Load) and (kept := stored(node.buffer)) is not node.buffer:
            value = Load(kept, node.args)
            is_half = node.dtype == "float16"
            return Op("exactly_half", (value,), "float16") if is_half else convert(value, "bool")
        if isinstance(node, Param) and node.dtype == "bool":
            return convert(_passed(node), "bool")
        if not isinstance(node, Op) or node.op in _AS_THEY_ARE:
            return node
        if node.op == "in_range":
            (inner,) = node.args
            if not isinstance(inner, Op) or inner.op not in WRAPPING:
                return inner
            negates = inner.op == "wrapping_subtract" and inner.args[0] is const(0, inner.dtype)
            return alg.apply("negative" if negates else WRAPPING[inner.op], *inner.args[negates:])
        if node.op == "view":
            return _view(node.args[0], node.dtype)
        if node.op == "cast":
            return convert(node.args[0], node.dtype)
        return node if node.args[0].dtype == INDEX else self.operation(node.op, node.args, node.dtype)

    def statement(self, stmt: st.Stmt) -> st.Block:
        def lower(e: Expr) -> Expr:
            return alg.rewrite(e, self.node, _has_values, simplify=False)

        if isinstance(stmt, st.Declare):
            buffer = stored(stmt.buffer)
            return (stmt if buffer is stmt.buffer else replace(stmt, buffer=buffer),)
        if isinstance(stmt, st.Store):
            to = Load(stored(stmt.to.buffer), tuple(map(lower, stmt.to.args)))
            new = st.Store(to, convert(lower(stmt.value), to.dtype), stmt.asynchronous)
            return (stmt if new == stmt else new,)
        return st.map_own_exprs(stmt, lower)


def _has_values(node: Expr) -> bool:
    return node.dtype != INDEX or node.reads or node.depth > 1 or is_op(node, "cast")


def _passed(param: Param) -> Param:
    return Param(param.name, "uint8") if param.dtype == "bool" else param


def stored(buffer: Buffer) -> Buffer:
    """A buffer as a kernel sees it: bools are bytes, and every image is read and written as float32."""
    if buffer.scope == "texture":
        return buffer.but(dtype="float32")
    return buffer.but(dtype="uint8") if buffer.dtype == "bool" and not buffer.is_variable else buffer


def run(module: st.Module, target: Target) -> st.Module:
    lowering = _Lowering(target.language.signed_wrap)
    module = module.transform(lowering.statement)
    return replace(
        module,
        arrays=tuple(replace(array, buffer=stored(array.buffer)) for array in module.arrays),
        scalars=tuple(replace(s, param=_passed(s.param)) for s in module.scalars),
        functions=(*lowering.helpers.values(), *module.functions),
    )
