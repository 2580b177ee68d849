"""Counts the arithmetic that one node of the tree asks for."""

from __future__ import annotations

import re

from labkit.tracing.syntax import Node, Tree
from labkit.tracing.trace import Probe

_FLOATS = {"HALF": "float16", "FLOAT": "float32", "DOUBLE": "float64"}
_MOVES = re.compile(
    r"as_|convert_|vload|read_image|select|bitselect|shuffle|atom|get_|sub_group_|work_group_"
)
_PER_LANE = {"fma": 2, "mad": 2, "mix": 3, "clamp": 2, "dot": 2, "length": 2, "distance": 3, "normalize": 3}
_LIBRARY_CALL = 8  # operations that a function such as exp takes, in a warp's time. As a flop it is one
_CHEAP = ("fma", "mad", "fabs", "fmin", "fmax", "min", "max", "clamp", "floor", "ceil", "rint", "dot", "mix")


def varies(node: Node) -> bool:
    """If not, the compiler works it out."""
    return any(name.type.space != "constant" or name.type.is_array for name in node.having("DECL_REF_EXPR"))


def add_cost(block: Probe, node: Node, tree: Tree, in_a_loop: bool) -> None:
    """Of an operator, or of a call of a built-in function."""
    if node.kind == "CALL_EXPR":
        if _MOVES.match(node.name):
            return
        lanes = max(part.type.lanes for part in (node, *node.children[1:]))
        operations, kind = _PER_LANE.get(node.name, 1) * lanes, node.type
        block.operations += operations * (1 if node.name in _CHEAP else _LIBRARY_CALL)
    else:
        operator = tree.operator(node)
        if operator in ("=", ",") or (node.kind == "UNARY_OPERATOR" and operator in "*&+"):
            return
        kind = max(
            (part.type for part in (node, *node.children)), key=lambda kind: kind.element.form == "DOUBLE"
        )
        block.operations += node.type.lanes
        operations = node.type.lanes * (operator.removesuffix("=") in ("+", "-", "*", "/"))
        block.sums |= in_a_loop and operator == "+=" and kind.element.form in _FLOATS
    if operations and kind.element.form in _FLOATS and varies(node):
        block.flops[_FLOATS[kind.element.form]] += operations
        if kind.element.form == "DOUBLE":
            block.double_line = block.double_line or tree.line(node.start)
