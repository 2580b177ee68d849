"""Puts a probe on each access that an expression makes: by an operator, or through a built-in function."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Literal

from labkit.tracing.draft import Draft
from labkit.tracing.pointers import SHARED
from labkit.tracing.syntax import Node, Type
from labkit.tracing.trace import Kind

# What is done with a place in memory. One that is reached "through" has an element or a member that is accessed.
Use = Literal["read", "write", "modify", "through", "address"]
_KINDS: dict[Use, tuple[Kind, ...]] = {"read": ("read",), "write": ("write",), "modify": ("write", "read")}

_VECTOR_MOVE = re.compile(r"v(load|store)(a?)(?:_half)?(\d*)(?:_rt[enpz])?")
_GIVE_A_SECOND_RESULT = ("fract", "modf", "sincos", "frexp", "remquo", "lgamma_r")
_TOUCH_NOTHING = ("prefetch", "printf", "to_global", "to_local", "to_private", "get_fence")
_WIDEST_MOVE = 16  # bytes
_GENERIC = "where a generic pointer may be into any memory"


def _lanes(swizzle: str, count: int) -> tuple[int, ...]:
    named = {
        "lo": slice(count // 2),
        "hi": slice(count // 2, count),
        "even": slice(0, count, 2),
        "odd": slice(1, count, 2),
    }
    if swizzle in named:
        return tuple(range(count)[named[swizzle]])
    if swizzle[0] in "sS":
        return tuple(int(digit, 16) for digit in swizzle[1:])
    return tuple("xyzwrgba".index(letter) % 4 for letter in swizzle)


def _as_written(pointer: Node) -> Node:
    """Before it is converted to the type of a parameter."""
    inner = pointer.children[0] if pointer.is_implicit else None
    return _as_written(inner) if inner and inner.type.form == "POINTER" else pointer


def _element_bytes(kind: Type) -> int:
    return math.gcd(kind.size, 4) if kind.form == "RECORD" else kind.element.size


class MemoryProbes(ABC):
    def __init__(self, draft: Draft) -> None:
        self.draft, self.tree = draft, draft.tree

    @abstractmethod
    def expression(self, node: Node, use: Use = "read", swizzle: str = "") -> None:
        """Gives probes to all that is in it."""

    def _opening(
        self, kind: Kind, node: Node, held: Type, arrays: tuple[int, ...], width: int, swizzle: str = ""
    ) -> str:
        """A probe's number, and the arrays that it looks among."""
        lanes = _lanes(swizzle, held.shape[0]) if swizzle and held.shape else ()
        number = self.draft.probe(
            kind,
            node,
            space=held.space,
            arrays=arrays,
            width=width,
            element_bytes=_element_bytes(held),
            lanes=lanes,
            volatile="volatile" in held.spelling,
            member=node.kind == "MEMBER_REF_EXPR" or held.form == "RECORD",
            piece=min(held.alignment, _WIDEST_MOVE) if held.form == "RECORD" else 0,
            asynchronous=node.kind == "CALL_EXPR" and node.name.startswith("async_"),
        )
        return f"{number}, {arrays[0]}, {arrays[-1]}"

    def _arrays(self, node: Node, held: Type, is_pointer: bool) -> tuple[int, ...]:
        """None, where there is nothing to trace or no way to."""
        if held.space == "generic":
            self.draft.leave_out(node, _GENERIC)
        if held.space not in SHARED or held.form == "OCLSAMPLER":
            return ()
        if "(unnamed" in held.spelling or "(anonymous" in held.spelling:
            self.draft.leave_out(node, "which moves a whole struct that has no name")
            return ()
        return self.draft.pointers.reached(node, held.space, is_pointer)

    @contextmanager
    def _access(
        self, node: Node, kinds: Sequence[Kind], swizzle: str = "", is_pointer: bool = False
    ) -> Iterator[None]:
        """Around an element, or around a pointer to one."""
        held = _as_written(node).type.target if is_pointer else node.type
        arrays = self._arrays(node, held, is_pointer) if kinds else ()
        if not arrays:
            yield
            return
        alignment = 1 if node.kind == "MEMBER_REF_EXPR" else held.alignment  # a member may be packed
        calls = "".join(
            f"_lk_{held.space}(_lk, _lk_at, {self._opening(kind, node, held, arrays, held.size, swizzle)}, "
            f"{held.size}, {alignment}, 0, "
            for kind in kinds
        )
        value_at, address_of = ("", "") if is_pointer else ("*", "&")
        before = f"({value_at}({held.spelling} *){calls}(__{held.space} char *){address_of}("
        with self.draft.around(node, before, ")" * (len(kinds) + 2)):
            yield

    # Operators

    def place(self, node: Node, use: Use, swizzle: str) -> None:
        """A variable, an element, a member, or what a pointer points to."""
        if node.type.is_array and use != "through":
            use = "address"
        inner: Use = "address" if use == "address" else "through"
        if node.kind == "ARRAY_SUBSCRIPT_EXPR" and node.children[0].type.form == "EXTVECTOR":
            self.expression(node.children[0], use)
            self.expression(node.children[1])
            return
        # A name of the driver's own, such as M_PI, has a stand-in that is no array.
        known = node.kind != "DECL_REF_EXPR" or node.declaration in self.draft.pointers.numbers
        with self._access(node, _KINDS.get(use, ()) if known else (), swizzle):
            if node.kind == "ARRAY_SUBSCRIPT_EXPR" and node.children[0].bare.type.is_array:
                self.expression(node.children[0], inner)
                self._index(node.children[0].bare, node.children[1], tested=use != "address")
            elif node.kind == "MEMBER_REF_EXPR" and self.tree.operator(node).startswith("."):
                self.expression(node.children[0], inner)
            else:
                for part in node.children:
                    self.expression(part)

    def _index(self, array: Node, index: Node, tested: bool) -> None:
        """A private array has only this test. In a shared one it finds an index that runs into the next row."""
        private = array.type.space not in SHARED
        extent = array.type.shape[0] if array.type.shape else 0
        number = re.fullmatch(r"\d+", self.tree.of(index))
        inside = number and int(number[0]) < extent
        with ExitStack() as probes:
            if tested and extent and not inside and (private or array.kind != "DECL_REF_EXPR"):
                name = re.sub(r"\[.*\]|\s", "", self.tree.of(array), flags=re.DOTALL)
                probe = self.draft.probe("index", index, name=name, extent=extent)
                before = f"_lk_index(_lk, _lk_at, {probe}, {extent}, {int(private)}, ("
                probes.enter_context(self.draft.around(index, before, "))"))
            self.expression(index)

    def swizzle(self, node: Node, use: Use) -> None:
        """The lanes of a vector have no address, so the probe is on the vector."""
        (vector,), operator = node.children, self.tree.operator(node)
        if operator.startswith("."):
            self.expression(vector, use, operator[1:])
            return
        with self._access(vector, _KINDS.get(use, ()), operator[2:], is_pointer=True):
            self.expression(vector)

    # Built-in functions

    def built_in(self, call: Node) -> None:
        name, arguments = call.name, call.children[1:]
        if move := _VECTOR_MOVE.fullmatch(name):
            return self._vector_move(call, move)
        if re.fullmatch(r"(read|write)_image\w+", name):
            return self._texel(call)
        if re.fullmatch(r"async_work_group(_strided)?_copy", name):
            return self._group_copy(call)
        for number, argument in enumerate(arguments):
            kinds: tuple[Kind, ...] = ()
            if argument.type.form == "POINTER" and name not in _TOUCH_NOTHING:
                if re.match(r"atom(ic)?_", name) and not number:
                    kinds = ("update",)
                elif name in _GIVE_A_SECOND_RESULT:
                    kinds = ("write",)
                elif _as_written(argument).type.target.space != "private":
                    self.draft.leave_out(call, f"where {name} is given a pointer")
            with self._access(argument, kinds, is_pointer=True):
                self.expression(argument)

    def _vector_move(self, call: Node, move: re.Match[str]) -> None:
        *value, offset, pointer = call.children[1:]
        held, lanes = _as_written(pointer).type.target, int(move[3] or 1)
        arrays = self._arrays(pointer, held, is_pointer=True)
        for part in value if arrays else call.children[1:]:
            self.expression(part)
        if arrays:
            kind: Kind = "read" if move[1] == "load" else "write"
            opening = self._opening(kind, call, held, arrays, lanes * held.size)
            step = (4 if move[2] and lanes == 3 else lanes) * held.size
            sizes = f"{lanes * held.size}, {step if move[2] else held.size}, {step} * (long)("
            with self.draft.around(
                offset, f"0, ({held.spelling} *)_lk_{held.space}(_lk, _lk_at, {opening}, {sizes}", ")"
            ):
                self.expression(offset)
            with self.draft.around(pointer, f"(__{held.space} char *)(", "))"):
                self.expression(pointer)

    def _group_copy(self, call: Node) -> None:
        to, source, *counts, event = call.children[1:]
        sides = [
            (kind, node, _as_written(node).type.target) for kind, node in (("read", source), ("write", to))
        ]
        openings = [
            f"(uint4)({self._opening(kind, call, held, self._arrays(node, held, True), held.size)}, 0)"  # type: ignore[arg-type]
            for kind, node, held in sides
        ]
        held = sides[1][2]
        opening = f"_lk_copy_to_{held.space}(_lk, _lk_at, {', '.join(openings)}, {held.size}, "
        self.draft.put(call.start, opening, in_place_of=to.start - call.start)
        for _, node, held in reversed(sides):
            with self.draft.around(node, f"(__{held.space} char *)(", ")"):
                self.expression(node)
        for count in counts:
            self.expression(count)
        self.draft.put(event.start, "1, " * (len(counts) == 1))
        self.expression(event)

    def _is_normalized(self, sampler: Node) -> bool | None:
        """A parameter may be any of the program's samplers. None if those differ."""
        variables = [node for top in self.tree.top for node in top.having("VAR_DECL", "CALL_EXPR")]
        own = [
            node
            for node in variables
            if node.kind == "VAR_DECL" and node.declaration == sampler.bare.declaration
        ]
        texts = [self.tree.of(node) for node in own or [sampler]]
        named = any("CLK_" in text for text in texts)
        texts = texts if named else [self.tree.of(node) for node in variables]
        found = {
            "COORDS_TRUE" in text for text in texts if re.search("CLK_(NORMALIZED|ADDRESS|FILTER)", text)
        }
        found |= set() if named else self.draft.normalized
        return found.pop() if len(found) == 1 else None

    def _texel(self, call: Node) -> None:
        image, *rest = call.children[1:]
        reads = call.name.startswith("read")
        sampler = rest[0] if reads and len(rest) > 1 else None
        at = rest[bool(sampler)]
        floats = at.type.element.form == "FLOAT"
        how = self._is_normalized(sampler) if floats and sampler else bool(sampler)
        form = re.search(r"image(\d)d(_array)?", image.type.canonical_spelling)
        if how is None or not form:
            self.draft.leave_out(call, "where it is not clear which sampler reads float coordinates")
        for part in rest:
            with ExitStack() as probes:
                if part is at and how is not None and form:
                    arrays = self.draft.pointers.reached(image, "texture", is_pointer=True)
                    probe = self.draft.probe(
                        "read" if reads else "write", call, space="texture", arrays=arrays
                    )
                    axes = [*("width", "height", "depth")[: int(form[1])], *["array_size"] * bool(form[2])]
                    size = [
                        *(f"(int)get_image_{axis}({self.tree.of(image)})" for axis in axes),
                        "1",
                        "1",
                        "1",
                    ][:4]
                    kind = f"{'float' if floats else 'int'}{at.type.lanes if at.type.lanes > 1 else ''}"
                    before = f"_lk_{kind}(_lk, _lk_at, {probe}, {int(how)}, (int4)({', '.join(size)}), "
                    probes.enter_context(self.draft.around(at, before, ")"))
                self.expression(part)
