"""Prints the IR as Python-like text."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import assert_never

from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.expr import Call, Const, Expr, Load, Name, Op, Param, Reduce, Sum, Var, walk
from labkit.ir.reducers import Scatter
from labkit.ir.symbol import label_of, owner_of

# Text and the precedence of its outermost operator, so that only needed parentheses are printed.
Text = tuple[str, int]
CHOICE, OR, AND, COMPARE, BITS, ADD, MUL, UNARY, ATOM = range(9)

INFIX = {
    "add": ("+", ADD),
    "accumulate": ("+", ADD),
    "subtract": ("-", ADD),
    "multiply": ("*", MUL),
    "rounded_multiply": ("*", MUL),
    "divide": ("/", MUL),
    "floor_divide": ("//", MUL),
    "remainder": ("%", MUL),
    "right_shift": (">>", BITS),
    "less": ("<", COMPARE),
    "less_equal": ("<=", COMPARE),
    "equal": ("==", COMPARE),
    "not_equal": ("!=", COMPARE),
}
_LOGICAL = {"bitwise_and": ("and", AND), "bitwise_or": ("or", OR)}
_RENAMED = {"minimum": "min", "maximum": "max"}
_LONGEST = 400


def wrap(text: Text, level: int) -> str:
    return text[0] if text[1] >= level else f"({text[0]})"


def infix(a: Text, symbol: str, b: Text, level: int) -> Text:
    left = level + 1 if level == COMPARE else level
    return f"{wrap(a, left)} {symbol} {wrap(b, level + 1)}", level


def sum_text(parts: Sequence[tuple[Text, int]], offset: int) -> Text:
    pieces = [(wrap(t, MUL) + (f" * {abs(f)}" if abs(f) != 1 else ""), f) for t, f in parts]
    if offset or not pieces:
        leads = offset > 0 and bool(pieces) and pieces[0][1] < 0
        pieces.insert(0 if leads else len(pieces), (str(abs(offset)), offset))
    text = "".join(f" {'-' if sign < 0 else '+'} {piece}" for piece, sign in pieces[1:])
    first, sign = pieces[0]
    if sign < 0:
        first = f"-({first})" if "/" in first or "%" in first or first.startswith("-") else f"-{first}"
    return first + text, ADD if text else MUL


def comparison_text(node: Expr, text_of: Callable[[Expr], Text]) -> Text:
    """`terms < constant`, with each term on the side where it is positive."""
    terms, offset = alg.terms_of(node.args[0])
    limit = int(node.args[1].hi) - offset
    left = [(text_of(term), factor) for term, factor in terms.items() if factor > 0]
    right = [(text_of(term), -factor) for term, factor in terms.items() if factor < 0]
    if not left:
        return infix(sum_text(right, 0), ">=", sum_text([], 1 - limit), COMPARE)
    if limit == 1 and not right and len(left) == 1 and node.args[0].lo == offset:
        return infix(left[0][0], "==", ("0", ATOM), COMPARE)
    if limit == 1 and right:
        return infix(sum_text(left, 0), "<=", sum_text(right, 0), COMPARE)
    moved = -limit if right and limit < 0 else 0
    return infix(sum_text(left, moved), "<", sum_text(right, limit + moved), COMPARE)


def _name(name: str) -> str:
    return f"{owner_of(name)}.{label_of(name)}" if owner_of(name) else label_of(name)


def show(root: Expr | int) -> str:
    root = alg.index(root)
    done: dict[Expr, Text] = {}
    for node in walk(root):
        args = [done[arg] for arg in node.args]
        listed = ", ".join(text for text, _ in args)
        text: Text
        match node:
            case Const():
                text = str(node.value), UNARY
            case Var() | Name() | Param():
                text = _name(node.name), ATOM
            case Sum():
                text = sum_text(list(zip(args, node.factors, strict=True)), node.offset)
            case Load():
                lanes = f" :+{node.lanes}" if node.lanes > 1 else ""
                text = (_name(node.buffer.name) + f"[{listed}{lanes}]" * bool(args)), ATOM
            case Reduce():
                name = node.reducer.label
                text = f"{name}({listed} for {', '.join(axis.name for axis in node.axes)})", ATOM
            case Scatter():
                over = ", ".join(axis.name for axis in node.axes)
                at = ", ".join(text for text, _ in args[2:])
                text = f"{node}({args[0][0]}; {args[1][0]} into [{at}] for {over})", ATOM
            case Call():
                text = f"{node.function}({listed})", ATOM
            case Op() if alg.compares_indices(node) and isinstance(node.args[1], Const):
                text = comparison_text(node, done.__getitem__)
            case Op(op="in_range"):
                text = args[0]
            case Op(op="checked_run"):
                text = f"checked({args[1][0]})", ATOM
            case Op(op="tuple"):
                text = f"({listed})", ATOM
            case Op(op="view"):
                text = f"{wrap(args[0], ATOM)}.view({node.dtype})", ATOM
            case Op(op="member"):
                text = f"{wrap(args[0], ATOM)}.{args[1][0]}", ATOM
            case Op(op="where"):
                text = f"{wrap(args[1], OR)} if {wrap(args[0], OR)} else {args[2][0]}", CHOICE
            case Op() if node.op in INFIX or (node.dtype == "bool" and node.op in _LOGICAL):
                symbol, level = INFIX.get(node.op) or _LOGICAL[node.op]
                text = infix(args[0], symbol, args[1], level)
            case Op(op="invert", dtype="bool"):
                text = f"not {wrap(args[0], ATOM)}", AND
            case Op():
                name = node.dtype if node.op == "cast" else _RENAMED.get(node.op, node.op)
                text = f"{name}({listed})", ATOM
            case _:
                text = f"{node}[{listed}]", ATOM
        done[node] = text if len(text[0]) < _LONGEST else ("...", ATOM)
    return done[root][0]


def show_shape(shape: Sequence[Expr | int]) -> str:
    return f"({', '.join(map(show, shape))}{',' * (len(shape) == 1)})"


def _lines(block: st.Block, depth: int) -> Iterator[str]:
    pad = "    " * depth
    for stmt in block:
        match stmt:
            case st.For():
                kind = "" if stmt.mode == "serial" else f"  # {stmt.mode}"
                yield f"{pad}for {show(stmt.var)} in range({show(stmt.stop or stmt.var.extent)}):{kind}"
                yield from _lines(stmt.body, depth + 1)
            case st.If():
                yield f"{pad}if {show(stmt.test)}:"
                yield from _lines(stmt.body, depth + 1)
                if stmt.otherwise:
                    yield f"{pad}else:"
                    yield from _lines(stmt.otherwise, depth + 1)
            case st.Repeat():
                yield f"{pad}while True:"
                yield from _lines(stmt.body, depth + 1)
            case st.Section():
                yield from [f"{pad}# {stmt.comment}"] if stmt.comment else []
                yield from _lines(stmt.body, depth)
            case st.Store():
                yield f"{pad}{show(stmt.to)} = {show(stmt.value)}"
            case st.Atomic():
                named = f"{show(stmt.old)} = " if stmt.old else ""
                yield f"{pad}{named}atomic_{stmt.op[:3]}({show(stmt.to)}, {show(stmt.value)})"
            case st.Let():
                yield f"{pad}{show(stmt.name)} = {show(stmt.value)}"
            case st.Declare(buffer=buffer):
                shape = f"[{', '.join(map(show, buffer.shape))}]" if buffer.shape else ""
                lanes = f"x{buffer.lanes}" if buffer.lanes > 1 else ""
                start = f" = {show(stmt.value)}" if stmt.value else ""
                yield f"{pad}{_name(buffer.name)}: {buffer.scope} {buffer.dtype}{lanes}{shape}{start}"
            case st.Barrier():
                yield f"{pad}{'barrier' if stmt.kind == 'full' else stmt.kind}()"
            case st.Intrinsic():
                yield f"{pad}{stmt.name}({', '.join(map(show, st.own_exprs(stmt)))})"
            case st.Evaluate():
                yield pad + show(stmt.value)
            case st.Jump():
                yield f"{pad}{stmt.kind} {show(stmt.value)}" if stmt.value else pad + stmt.kind
            case _:
                assert_never(stmt)


def show_module(module: st.Module) -> str:
    lines: list[str] = []
    for function in module.functions:
        lines.append(f"def {function.name}({', '.join(param.name for param in function.params)}):")
        lines += _lines(function.body, 1)
    for kernel in module.kernels:
        lines.append(f"kernel {kernel.name}:")
        for depth, bound in enumerate(kernel.grid, 1):
            header = f"for {show(bound.var)} in range({show(bound.var.extent)}):  # {bound.axis}"
            lines.append("    " * depth + header)
        lines += _lines(kernel.body, len(kernel.grid) + 1)
    return "\n".join(lines)
