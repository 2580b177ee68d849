"""The arrays of a source, and which of them each pointer may be into.

An address alone would not do: one element past a local array is the first of the next.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from labkit.tracing.syntax import Node, Tree, parameters_of

SHARED = ("global", "constant", "local")
_ANYWHERE = -1


@dataclass(frozen=True)
class Declared:
    """A kernel's parameter, at its `position`; or a variable of `shape` in local or constant memory."""

    name: str
    space: str  # one of SHARED, or "texture"
    line: int
    kernel: str = ""
    position: int | None = None
    shape: tuple[int, ...] = ()
    element_bytes: int = 0


class Pointers:
    """`arrays` are in order of their space. `numbers` has each one's place among them, by its declaration."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        found = sorted(self._declared().items(), key=lambda pair: pair[1].space)
        self.arrays = [array for _, array in found]
        self.numbers = {declaration: number for number, (declaration, _) in enumerate(found)}
        self._given: dict[int, set[int]] = defaultdict(set)  # to each pointer, wherever that is done
        for function in tree.functions:
            for node in function.walk():
                self._follow(node)

    def _declared(self) -> dict[int, Declared]:
        found, tree = {}, self._tree
        for kernel in tree.kernels:
            passed = kernel.type.parameters
            for position, (node, kind) in enumerate(zip(parameters_of(kernel), passed, strict=False)):
                if kind.form == "POINTER" or kind.is_image:
                    space = "texture" if kind.is_image else kind.target.space
                    size = kind.target.element.size if space == "local" else 0
                    found[node.declaration] = Declared(
                        node.name, space, tree.line(node.start), kernel.name, position, element_bytes=size
                    )
        for top in tree.top:
            for node in top.having("VAR_DECL"):
                kind = node.type
                if kind.space in SHARED and kind.form != "OCLSAMPLER" and kind.size:
                    kernel_name, size = top.name * (top is not node), kind.element.size
                    line = tree.line(node.start)
                    found[node.declaration] = Declared(
                        node.name, kind.space, line, kernel_name, None, kind.shape, size
                    )
        return found

    def _follow(self, node: Node) -> None:
        if node.kind == "VAR_DECL" and node.type.form == "POINTER" and node.children:
            self._given[node.declaration] |= self._value(node.children[-1])
        elif (
            node.kind == "BINARY_OPERATOR"
            and node.type.form == "POINTER"
            and self._tree.operator(node) == "="
        ):
            self._given[node.children[0].bare.declaration] |= self._value(node.children[1])
        elif node.kind == "UNARY_OPERATOR" and self._tree.operator(node) == "&":
            if (held := node.children[0].bare).type.form == "POINTER":
                self._given[held.declaration].add(_ANYWHERE)
        elif node.kind == "CALL_EXPR":
            for function in (function for function in self._tree.functions if function.name == node.name):
                for parameter, argument in zip(parameters_of(function), node.children[1:], strict=False):
                    self._given[parameter.declaration] |= self._value(argument)

    def _value(self, node: Node) -> set[int]:
        """The variables and arrays that a pointer's value is taken from."""
        node = node.bare
        if node.kind == "DECL_REF_EXPR" or node.type.is_array:
            return self._place(node)
        if node.kind == "CONDITIONAL_OPERATOR":
            return self._value(node.children[1]) | self._value(node.children[2])
        if node.kind == "UNARY_OPERATOR" and (operator := self._tree.operator(node)) != "*":
            return (self._place if operator == "&" else self._value)(node.children[0])
        if node.kind in ("BINARY_OPERATOR", "COMPOUND_ASSIGNMENT_OPERATOR", "CSTYLE_CAST_EXPR"):
            return self._from_pointer_in(node)
        return {_ANYWHERE}

    def _from_pointer_in(self, node: Node) -> set[int]:
        pointers = [part for part in node.children if part.type.form == "POINTER" or part.type.is_array]
        return self._value(pointers[-1]) if pointers else {_ANYWHERE}

    def _place(self, node: Node) -> set[int]:
        """The same, for the address of an element, a member or a variable."""
        node = node.bare
        if node.kind == "DECL_REF_EXPR":
            return {node.declaration}
        if node.kind == "MEMBER_REF_EXPR" and self._tree.operator(node).startswith("."):
            return self._place(node.children[0])
        return self._from_pointer_in(node)

    def reached(self, node: Node, space: str, is_pointer: bool) -> tuple[int, ...]:
        """The numbers of the arrays in `space` that a pointer may be into, or an element may be of."""
        seen = (self._value if is_pointer else self._place)(node)
        waiting = list(seen)
        while waiting:
            new = self._given[waiting.pop()] - seen
            seen |= new
            waiting += new
        every = [number for number, array in enumerate(self.arrays) if array.space == space]
        own = {self.numbers.get(declaration) for declaration in seen}
        sure = _ANYWHERE not in seen and not self._tree.unread
        return tuple([number for number in every if sure and number in own] or every)
