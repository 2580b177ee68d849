"""Symbolic values, whose operators mean what they mean in numpy 2.

Numbers written in Python, loop indices and sizes are weak, as Python's int and float are in numpy:
they take the type of the array value that they meet.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, Self, TypeVar

import numpy as np

from labkit.errors import LabkitError
from labkit.ir import algebra as alg
from labkit.ir import dtypes
from labkit.ir.dtypes import INDEX, is_complex, is_float
from labkit.ir.expr import Const, Expr, Op, const
from labkit.ir.operations import BEYOND_NUMPY, COMPARISONS, NUMPY, typed_as
from labkit.ir.printer import show

_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
UFUNCS = (*(op for op in NUMPY if op not in BEYOND_NUMPY), *_MIRRORED)
TABLES = "To index an array or a list by a loop or an element, make it a table: lk.constant(name, array)."


S = TypeVar("S", bound="Symbolic")


def _operator(op: str, mirrored: bool = False) -> Callable[[S, Any], S]:
    return (lambda a, b: lifted(op, b, a)) if mirrored else (lambda a, b: lifted(op, a, b))


def _prefix(op: str) -> Callable[[S], S]:
    return lambda x: lifted(op, x)


class Symbolic:
    """An element or a whole tensor: what has operators, but no value until the kernel runs."""

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__, __rlshift__ = _operator("left_shift"), _operator("left_shift", True)
    __rshift__, __rrshift__ = _operator("right_shift"), _operator("right_shift", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __neg__, __abs__, __invert__ = _prefix("negative"), _prefix("absolute"), _prefix("invert")

    def __pos__(self) -> Self:
        return self

    def __divmod__(self, other: Any) -> tuple[Self, Self]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Self, Self]:
        return other // self, other % self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc.__name__ not in (*UFUNCS, "erf"):  # scipy's
            raise LabkitError(
                f"this use of np.{ufunc.__name__} cannot be compiled. Plain calls of these can: "
                f"{', '.join(UFUNCS)}."
            )
        return lifted(ufunc.__name__, *inputs)

    def __float__(self) -> NoReturn:
        raise LabkitError(
            f"`{self}` has no value until the kernel runs. Use lk.exp, lk.sqrt and the like in place of "
            "the math module, and .astype(dtype) to convert."
        )

    def _map(self, op: str, function: Callable[..., Value], operands: Sequence[Any]) -> Symbolic:
        """`function` of each element of the operands, of which this is one."""
        return function(*operands)


class Value(Symbolic):
    """One element of a computation."""

    _as_a_mistake = "one element. An index that ends in dots gives a tensor, as in x[0, 0, ...]"

    def __init__(self, node: Expr, weak: bool = False) -> None:
        self._node = node
        self._weak = weak or node.dtype == INDEX

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtypes.numpy_type(self._node.dtype)

    def astype(self, dtype: Any) -> Value:
        return Value(convert(Value(strong(self)), dtypes.named(dtype)))

    def view(self, dtype: Any) -> Value:
        """numpy's, for a type of the same size: the same bits."""
        node, name = strong(self), dtypes.named(dtype)
        if node.dtype == name:
            return Value(node)
        _check_view(node.dtype, name)
        if not (is_float(node.dtype) or is_float(name)):
            return self.astype(name)
        # No literal spells the payload of a NaN, so a constant is left as an integer.
        if isinstance(node, Const) and is_float(node.dtype):
            bits = f"uint{8 * dtypes.itemsize(name)}"
            return Value(Const(node.value.view(bits), bits)).view(name)
        return Value(Op("view", (node,), name))

    def __eq__(self, other: object) -> Value:  # type: ignore[override]
        return _operator("equal")(self, other)

    def __ne__(self, other: object) -> Value:  # type: ignore[override]
        return _operator("not_equal")(self, other)

    def __hash__(self) -> int:
        return id(self)

    def __bool__(self) -> NoReturn:
        raise LabkitError(
            f"`{self}` has no value until the kernel runs, so Python cannot branch on it. Use "
            "lk.where(test, a, b) for `if`, `&` and `|` for `and` and `or`, and lk.maximum for max."
        )

    def __index__(self) -> NoReturn:
        raise TypeError(
            f"`{self}` has no value until the kernel runs. {TABLES} For a loop, use lk.axis and lk.sum; "
            "to convert, .astype(dtype)."
        )

    def __repr__(self) -> str:
        return show(self._node)


def _check_view(source: str, dtype: str) -> None:
    size = dtypes.itemsize(source)
    if is_complex(source) or is_complex(dtype):
        raise LabkitError(
            "complex elements can be moved but not viewed. View the array with numpy, outside the kernel."
        )
    if dtype == "bool":
        raise LabkitError(f"a bool holds only 0 or 1, so {source} cannot be viewed as one. Use `!= 0`.")
    if dtypes.itemsize(dtype) != size:
        alike = [n for n in dtypes.NAMES if dtypes.itemsize(n) == size and dtypes.kind_of(n) in "iuf"]
        raise LabkitError(
            f"view keeps an element's bits, but {source} has {8 * size} and {dtype} has "
            f"{8 * dtypes.itemsize(dtype)}. View it as one of {', '.join(n for n in alike if n != source)}, or "
            f"convert its value with .astype('{dtype}')."
        )


def is_whole(x: Any) -> bool:
    """Whether it is a tensor."""
    return isinstance(x, Symbolic) and not isinstance(x, Value)


def lifted(op: str, *operands: Any, function: Callable[..., Value] | None = None) -> Any:
    """numpy's `op`, or `function`: of whole tensors if there are any, unless an operand belongs to a loop."""
    function = function or partial(operate, op)
    tensors = list(filter(is_whole, operands))
    if not tensors or any(isinstance(x, Value) and x._node.vars for x in operands):
        return function(*operands)
    return tensors[0]._map(op, function, operands)


def value_of(x: Any) -> Value:
    if isinstance(x, Value):
        return x
    if isinstance(x, np.generic) or (isinstance(x, np.ndarray) and x.ndim == 0):
        return Value(Const(np.asarray(x)[()], dtypes.named(x.dtype)))
    if isinstance(x, bool):
        return Value(const(x, "bool"))
    if isinstance(x, int | float | complex):
        kind = INDEX if isinstance(x, int) else "float64" if isinstance(x, float) else "complex128"
        return Value(const(x, kind), weak=True)
    if getattr(x, "shape", None) == () and hasattr(x, "__getitem__"):
        return value_of(x[()])
    hint = (
        "Declare it with lk.tensor and pass it to the kernel, or make it part of the kernel with lk.constant."
    )
    if is_whole(x):
        raise LabkitError(
            f"{x.name} is a whole tensor of shape {x.shape}, and one element is wanted here. Index it, as in "
            "A[i, j]."
        )
    if not (hasattr(x, "shape") or isinstance(x, list | tuple)):
        hint = "Use a number, a tensor or a tensor's element."
    raise LabkitError(f"an object of type {type(x).__name__} cannot be part of an expression. {hint}")


def node_of(x: Any) -> Expr:
    return value_of(x)._node


def is_weak(x: Value) -> bool:
    return x._weak


def strong(x: Any) -> Expr:
    """The node of a value that is about to be stored."""
    value = value_of(x)
    return convert(value, "int64") if value._node.dtype == INDEX else value._node


def convert(x: Value, dtype: str) -> Expr:
    node = x._node
    if node.dtype == dtype:
        return node
    if isinstance(node, Const):
        try:
            with np.errstate(all="ignore"):
                if x._weak:
                    return const(node.value if node.dtype == INDEX else node.value.item(), dtype)
                return const(node.value.astype(dtypes.numpy_type(dtype)), dtype)
        except (OverflowError, TypeError, ValueError):
            raise LabkitError(
                f"{node.value} does not fit in {dtype}. Widen the other side with .astype."
            ) from None
    if is_complex(node.dtype) or is_complex(dtype):
        raise LabkitError("complex elements can be moved but not converted. Use two real tensors.")
    if node.dtype == INDEX:
        node = _widened(node)
    return node if node.dtype == dtype else Op("cast", (node,), dtype)


def _widened(node: Expr) -> Expr:
    """An index that is used as a value. If it might pass 32 bits, it is computed in 64."""
    simple = alg.canonical(node)
    if not node.args or not isinstance(node, Op) or max(-simple.lo, simple.hi) < 2**31:
        return node

    def widen(part: Expr) -> Expr:
        if isinstance(part, Op) and part.dtype == INDEX and part.op in (*alg.INDEX_OPS, "where"):
            args = [convert(Value(arg), "int64") if arg.dtype == INDEX else arg for arg in part.args]
            return Op(part.op, tuple(args), "int64")
        return part

    return alg.rewrite(node, widen, lambda part: part.dtype == INDEX, simplify=False)


def _kind(x: Value) -> Any:
    if x._weak:
        return {"i": int, "f": float, "c": complex}[x.dtype.kind]
    return x.dtype


def _standing_in(values: Sequence[Value]) -> tuple[list[Any], dict[str, str]]:
    """The types to ask numpy about, and what those of its answer stand for.

    bfloat16 is promoted as float16 is, and the two together give float32. That is ml_dtypes' rule, but with
    some versions of it and of numpy, a Python float would widen bfloat16.
    """
    names = {value._node.dtype for value in values}
    if "bfloat16" not in names:
        return [*map(_kind, values)], {}
    stand_in = np.dtype("float32" if "float16" in names else "float16")
    return [stand_in if v._node.dtype == "bfloat16" else _kind(v) for v in values], {"float16": "bfloat16"}


def common_type(*values: Value) -> tuple[str, bool]:
    """The type that the values promote to, and whether it is weak."""
    if all(value._weak for value in values):
        return max((value._node.dtype for value in values), key=_weak_rank), True
    kinds, meant = _standing_in(values)
    name = np.result_type(*(kind(0) if v._weak else kind for v, kind in zip(values, kinds, strict=True))).name
    return meant.get(name, name), False


def _weak_rank(dtype: str) -> tuple[int, bool]:
    return "ifc".index(dtypes.numpy_type(dtype).kind), dtype != INDEX


def operate(op: str, *operands: Any) -> Value:
    values = [value_of(operand) for operand in operands]
    if op in _MIRRORED:
        op, values = _MIRRORED[op], values[::-1]
    nodes = tuple(value._node for value in values)
    if any(is_complex(node.dtype) for node in nodes):
        raise LabkitError(f"complex elements can be moved, but {op} is arithmetic. Use two real tensors.")
    if op in alg.INDEX_OPS and all(node.dtype == INDEX for node in nodes):
        divisor = alg.canonical(nodes[-1]) if op in ("floor_divide", "remainder") else None
        if divisor is None or not divisor.vars or divisor.lo > 0:
            return Value(Op(op, nodes, "bool" if op in COMPARISONS else INDEX))
    if op in COMPARISONS and all(value.dtype.kind in "iu" for value in values):
        return _compare_integers(op, *values)
    weak = all(value._weak for value in values)
    asked, meant = ([value.dtype for value in values], {}) if weak else _standing_in(values)
    try:
        signature = typed_as(op).resolve_dtypes((*asked, None))
    except TypeError:
        kinds = " and ".join(str(value.dtype) for value in values)
        raise LabkitError(f"numpy has no {op} for {kinds}. Convert with .astype first.") from None
    *inputs, result = (meant.get(kind.name, kind.name) for kind in signature)
    if weak and dtypes.is_float(result) and any(node.dtype == "float32" for node in nodes):
        inputs, result = ["float32"] * len(inputs), "float32"  # Python's float, on a target without float64
    args = tuple(convert(value, dtype) for value, dtype in zip(values, inputs, strict=True))
    if op == "power" and dtypes.is_integer(result) and isinstance(args[1], Const) and args[1].value < 0:
        raise LabkitError("numpy refuses an integer to a negative power. Convert with .astype first.")
    return Value(Op(op, args, result), weak and result != "bool")


def _compare_integers(op: str, a: Value, b: Value) -> Value:
    """numpy compares integers exactly, whatever their types."""

    def fits(x: Value, other: Value) -> bool:
        limits = np.iinfo(other.dtype)
        return isinstance(x._node, Const) and limits.min <= int(x._node.value) <= limits.max

    if fits(b, a) or fits(a, b):
        kind = a.dtype if fits(b, a) else b.dtype
    else:
        kind = np.promote_types(a.dtype, b.dtype)
    if not is_float(kind):
        return Value(Op(op, (convert(a, kind.name), convert(b, kind.name)), "bool"))
    signed_first = a.dtype.kind == "i"
    if_negative = op == "not_equal" or (op != "equal" and signed_first)
    return where((a if signed_first else b) < 0, if_negative, operate(op, a.astype("u8"), b.astype("u8")))


def where(condition: Any, a: Any, b: Any) -> Value:
    """`a` where the condition holds, else `b`. Only the chosen branch reads memory."""
    x, y = value_of(a), value_of(b)
    dtype, weak = common_type(x, y)
    test = convert(value_of(condition), "bool")
    return Value(Op("where", (test, convert(x, dtype), convert(y, dtype)), dtype), weak)


def maximum(a: Any, b: Any) -> Value:
    """The larger value; NaN if either is."""
    return operate("maximum", a, b)


def minimum(a: Any, b: Any) -> Value:
    """The smaller value; NaN if either is."""
    return operate("minimum", a, b)
