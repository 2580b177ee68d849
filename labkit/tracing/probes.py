"""Goes through a function, and gives a probe to each block, loop and barrier, and to each access in them."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from labkit.tracing.arithmetic import add_cost
from labkit.tracing.draft import Draft
from labkit.tracing.memory_probes import MemoryProbes, Use
from labkit.tracing.preprocessing import ROLLED, UNROLLED
from labkit.tracing.syntax import Node
from labkit.tracing.trace import Probe

BARRIERS = ("barrier", "work_group_barrier", "intel_work_group_barrier_wait", "wait_group_events")
_LOOPS = ("FOR_STMT", "WHILE_STMT", "DO_STMT")
_JUMPS = ("RETURN_STMT", "BREAK_STMT", "CONTINUE_STMT", "GOTO_STMT")
_OPERATORS = ("BINARY_OPERATOR", "COMPOUND_ASSIGNMENT_OPERATOR", "UNARY_OPERATOR")
_PLACES = ("DECL_REF_EXPR", "ARRAY_SUBSCRIPT_EXPR", "MEMBER_REF_EXPR")
_MOST_UNROLLED = 32  # copies of a loop's body that a compiler is taken to make unasked
_MIX = "2654435761u"  # so that one pass of an outer loop is not taken for several of an inner one
_ASSEMBLY_MOVES = re.compile(r"\b(?:ld|st|cp|atom|red|ldmatrix|stmatrix|wgmma\.mma_async|tex)\.")


class Probes(MemoryProbes):
    """`waiting` names the functions that have a barrier, with the built-in ones."""

    def __init__(self, draft: Draft, body: Node, waiting: Collection[str]) -> None:
        super().__init__(draft)
        self._body = body
        self._own = {function.name for function in draft.tree.functions}
        self._barriers = [call.start() for call in draft.calls_in(body) if call[1] in waiting]
        self._enclosing: list[Node] = []  # loops and switches
        self._block = Probe("block", 0)

    def _waits(self, start: int, end: int) -> bool:
        return any(start <= at < end for at in self._barriers)

    def _end(self, statement: Node) -> int:
        """Clang leaves the semicolon out of most."""
        if statement.kind in ("COMPOUND_STMT", "DECL_STMT", "NULL_STMT"):
            return statement.end
        following = re.compile(r"\s*;").match(self.tree.text, statement.end)
        return following.end() if following else statement.end

    # Blocks

    def _begin(self, node: Node) -> str:
        """The call that counts a new block."""
        probe = self.draft.probe("block", node)
        self._block = self.draft.probes[probe]
        return f"_lk_note(_lk, _lk_at, {probe}, 0, 0, 0)"

    @contextmanager
    def _apart(self) -> Iterator[None]:
        outer = self._block
        yield
        self._block = outer

    def function(self) -> None:
        self.draft.put(self._body.start + 1, f" {self._begin(self._body)};")
        self.statement(self._body)

    def _branch(self, of: Node, statement: Node, first: str = "") -> Probe:
        """Gives the block that it starts with, which has the line of the `if` or the loop."""
        with self._apart():
            opening, block = f"{{ {first}{self._begin(of)}; ", self._block
            if statement.kind != "NULL_STMT" or self.tree.of(statement) == ";":  # else clang has dropped one
                with self.draft.around(statement, opening, " }", self._end(statement)):
                    self.statement(statement)
        return block

    # Statements

    def statement(self, node: Node) -> None:
        if node.kind == "COMPOUND_STMT":
            for before, part in zip([None, *node.children], node.children, strict=False):
                goes_on = part.kind not in ("NULL_STMT", "CASE_STMT", "DEFAULT_STMT")
                if before and goes_on and any(before.having(*_JUMPS)):
                    self.draft.put(part.start, f"{self._begin(before)}; ")
                self.statement(part)
        elif node.kind == "DECL_STMT":
            self._declaration(node)
        elif node.kind == "IF_STMT":
            self._choice(node)
        elif node.kind in _LOOPS:
            self._loop(node)
        elif node.kind in ("CASE_STMT", "DEFAULT_STMT", "LABEL_STMT"):
            next_pass = "_lk_at += (uint2)(1); " * (node.kind == "LABEL_STMT")  # a goto may make a loop
            self.draft.put(node.children[-1].start, f"{next_pass}{self._begin(node)}; ")
            self.statement(node.children[-1])
        elif node.kind == "SWITCH_STMT":
            self.expression(node.children[0])
            self._enclosing.append(node)
            with self._apart():
                self.statement(node.children[1])
            self._enclosing.pop()
        elif node.kind == "ASM_STMT":
            self._assembly(node)
        elif node.kind.endswith("_STMT"):
            for part in node.children:
                self.statement(part)
        else:
            self.expression(node)

    def _declaration(self, statement: Node) -> None:
        for node in (node for node in statement.children if node.kind == "VAR_DECL"):
            if node.declaration in self.draft.pointers.numbers:
                number = self.draft.pointers.numbers[node.declaration]
                self.draft.put(statement.end, f" {placing(number, node.name)}")
            elif node.children and node.type.form != "OCLSAMPLER":
                value = node.children[-1]  # or the length of an array
                if self.tree.text[: value.start].rstrip().endswith("="):
                    self.expression(value)

    def _assembly(self, node: Node) -> None:
        text = self.tree.of(node)
        if _ASSEMBLY_MOVES.search(text) or any(part.type.form == "POINTER" for part in node.children):
            self.draft.leave_out(node, "which is inline assembly")
        self.draft.hidden_barriers |= bool(re.search(r"bar\.|barrier\.|wait_group", text))
        for part in node.children:
            self.expression(part, "read" if part.is_implicit else "write")

    def _skips_a_barrier(self, branch: Node) -> bool:
        """Whether it ends in a jump past one."""
        while branch.kind == "COMPOUND_STMT" and branch.children:
            branch = branch.children[-1]
        loops = [node for node in self._enclosing if node.kind in _LOOPS]
        if branch.kind == "RETURN_STMT":
            return self._waits(loops[0].start if loops else branch.end, self._body.end)
        if branch.kind == "BREAK_STMT" and self._enclosing[-1].kind in _LOOPS:
            return self._waits(loops[-1].start, loops[-1].end)
        return branch.kind == "CONTINUE_STMT" and self._waits(branch.end, loops[-1].end)

    def _choice(self, node: Node) -> None:
        test, *branches = node.children
        skips = tuple(1 - n for n, branch in enumerate(branches) if self._skips_a_barrier(branch))
        if (holds := self._waits(test.end, node.end)) or skips:
            probe = self.draft.probe("branch", test, holds_barrier=holds, skips_barrier=skips)
            with self.draft.around(test, f"_lk_branch(_lk, _lk_at, {probe}, !!(", "))"):
                self.expression(test)
        else:
            self.expression(test)
        for branch in branches:
            self._branch(node, branch)

    def _test_of(self, loop: Node) -> tuple[int, int]:
        """Where its condition starts and ends. That of a `for` may be empty."""
        if loop.kind != "FOR_STMT":
            test = loop.children[loop.kind == "DO_STMT"]
            return test.start, test.end
        head = re.compile(r"'(?:\\.|[^'\\])*'|(;)").finditer(
            self.tree.text, loop.start, loop.children[-1].start
        )
        first, second, *_ = (found for found in head if found[1])
        return first.end(), second.start()

    def _hinted(self, loop: Node, hint: str) -> bool:
        return self.tree.text[: loop.start].rstrip().endswith(hint)

    def _copies(self, loop: Node) -> float:
        """Of its innermost body, if it were unrolled with the loops in it. Only a bound that is a number tells."""
        test = self.tree.text[slice(*self._test_of(loop))]
        bound = re.fullmatch(r"\s*\w+\s*<=?[\s(]*(\d+)[uU]?[\s)]*", test) if loop.kind == "FOR_STMT" else None
        if not bound or self._hinted(loop, ROLLED):
            return math.inf
        return int(bound[1]) * max(map(self._copies, loop.children[-1].having(*_LOOPS)), default=1)

    def _loop(self, node: Node) -> None:
        start, end = self._test_of(node)
        test, body = self.tree.text[start:end], node.children[0 if node.kind == "DO_STMT" else -1]
        probe = self.draft.probe("loop", node, holds_barrier=self._waits(node.start, node.end))
        rolled = int(not self._hinted(node, UNROLLED) and self._copies(node) > _MOST_UNROLLED)
        salt = f"(uint2)({probe * 7919}, {probe * 7919 * rolled})"
        stamp = f"(_lk_at + {salt}) * (uint2)({_MIX}, {_MIX if rolled else 1})"
        opening = f"{{ const uint2 _lk_outer = {stamp}; {{ uint2 _lk_at = _lk_outer; "
        with self.draft.around(node, opening, " }}", self._end(node)):
            for part in node.children:
                if part.end <= start and part is not body:
                    self.statement(part)
            self._enclosing.append(node)
            self.draft.probes[probe].body = len(self.draft.probes)
            with self._apart():
                self._block = self._branch(node, body, f"_lk_at += (uint2)(1, {rolled}); ")
                self.draft.put(start, f"_lk_loop(_lk, _lk_at, {probe}, !!({'' if test.strip() else '1'}")
                for part in (part for part in node.children if start <= part.start < end):
                    self.expression(part)
                self.draft.put(end, "))")
                for part in (part for part in node.children if part.start > end and part is not body):
                    self.expression(part)
            self._enclosing.pop()

    # Expressions

    def _if_chosen(self, node: Node) -> None:
        """An operand that may be skipped is a block of its own, if it has arithmetic on floats."""
        costly = any(
            part.type.element.form in ("FLOAT", "DOUBLE") for part in node.having("CALL_EXPR", *_OPERATORS)
        )
        if not costly:
            return self.expression(node)
        with self._apart(), self.draft.around(node, f"({self._begin(node)}, ", ")"):
            self.expression(node)

    def _operator(self, node: Node) -> None:
        operator, (first, *rest) = self.tree.operator(node), node.children
        add_cost(self._block, node, self.tree, bool(self._enclosing))
        modifies = node.kind == "COMPOUND_ASSIGNMENT_OPERATOR" or operator in ("++", "--")
        takes_address = operator == "&" and not rest
        self.expression(
            first,
            "modify" if modifies else "write" if operator == "=" else "address" if takes_address else "read",
        )
        for part in rest:
            (self._if_chosen if operator in ("&&", "||") else self.expression)(part)

    def _call(self, node: Node) -> None:
        if node.name in self._own:
            for argument in node.children[1:]:
                self.expression(argument)
        elif node.name in BARRIERS:
            self._barrier(node)
        else:
            self.draft.hidden_barriers |= node.name == "sub_group_barrier"
            add_cost(self._block, node, self.tree, in_a_loop=False)
            self.built_in(node)

    def _barrier(self, node: Node) -> None:
        fence = f"_lk_fence(_lk, _lk_at, {self.draft.probe('barrier', node)}"
        if node.name == "wait_group_events":  # the copies were made by the work-items themselves
            both = "CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE"
            self.draft.put(node.start, f"barrier({fence}, {both}))", in_place_of=node.end - node.start)
        else:
            flags = node.children[1]
            with self.draft.around(flags, f"{fence}, ", ")"):
                self.expression(flags)

    def expression(self, node: Node, use: Use = "read", swizzle: str = "") -> None:
        first = node.children[0] if node.children else None
        if first and (node.is_implicit or node.kind == "PAREN_EXPR"):
            self.expression(first, use, swizzle)
        elif node.kind in _PLACES or (node.kind == "UNARY_OPERATOR" and self.tree.operator(node) == "*"):
            self.place(node, use, swizzle)
        elif node.kind in _OPERATORS:
            self._operator(node)
        elif node.kind == "CALL_EXPR":
            self._call(node)
        elif first and node.kind == "CONDITIONAL_OPERATOR":
            self.expression(first)
            for part in node.children[1:]:
                (self._if_chosen if first.type.lanes == 1 else self.expression)(part)
        elif node.kind == "CSTYLE_CAST_EXPR" and self.tree.text[node.children[-1].start] != "(":
            with self.draft.around(
                node.children[-1], "(", ")"
            ):  # or (float4)(...).x would be a vector's lane
                self.expression(node.children[-1])
        elif (
            first and node.kind == "UNEXPOSED_EXPR" and re.fullmatch(r"(\.|->)\w+", self.tree.operator(node))
        ):
            self.swizzle(node, use)
        elif node.kind != "CXX_UNARY_EXPR":  # sizeof
            for part in node.children:
                self.statement(part)


def placing(number: int, name: str) -> str:
    """Tells the probes where a variable is."""
    return f"_lk_place(_lk, _lk_at, {number}, (size_t)&{name}, sizeof({name}));"
