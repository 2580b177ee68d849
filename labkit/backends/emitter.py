"""The printer that OpenCL C and WGSL share. A language fills in how things are spelled."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from labkit.backends.names import Symbols, comment_text
from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.expr import Buffer, Call, Const, Expr, Load, Name, Op, Param, Sum, Var, find, is_op, walk
from labkit.ir.printer import (
    ADD,
    AND,
    ATOM,
    BITS,
    COMPARE,
    MUL,
    OR,
    UNARY,
    Text,
    comparison_text,
    infix,
    sum_text,
    wrap,
)
from labkit.ir.program import STATUS
from labkit.ir.symbol import label_of
from labkit.ir.target import Target
from labkit.lowering.passes import arguments

_ARITHMETIC = {
    "add": ("+", ADD),
    "accumulate": ("+", ADD),
    "subtract": ("-", ADD),
    "multiply": ("*", MUL),
    "divide": ("/", MUL),
    "truncated_divide": ("/", MUL),
    "truncated_remainder": ("%", MUL),
    "floor_divide": ("/", MUL),  # only indices that are never negative still have these two
    "remainder": ("%", MUL),
}
_COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
_BITWISE = {
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "left_shift": "<<",
    "right_shift": ">>",
}
_FUNCTIONS = {"arcsin": "asin", "arccos": "acos", "arctan": "atan", "arctan2": "atan2", "power": "pow"}
_FUNCTIONS |= {"maximum": "max", "minimum": "min"}
_LINE_WIDTH = 110


def call(name: str, *args: Text | str) -> Text:
    return f"{name}({', '.join(arg if isinstance(arg, str) else arg[0] for arg in args)})", ATOM


def _reports_loops(kernel: st.Kernel) -> bool:
    return any(isinstance(stmt, st.Intrinsic) and stmt.name == "report_cut_loops" for stmt in kernel.body)


class Emitter(ABC):
    def __init__(self, module: st.Module, target: Target, used: set[str]) -> None:
        self.module, self.target, self.used = module, target, used
        self.symbols = Symbols()
        self.lines: list[tuple[str, tuple[int, ...]]] = []
        self.prelude: dict[str, str] = {}  # helpers in the language itself, added on first use
        self.depth = 0
        self.merged: st.Store | None = None  # already printed, as part of a declaration
        self.steps: tuple[int, ...] = ()
        self.functions = {function.name: function for function in module.functions}
        self.buffers = {array.buffer.name: array.buffer for array in module.arrays}
        if "checked" in used or any(map(_reports_loops, module.kernels)):
            self.buffers[STATUS] = Buffer(STATUS, (alg.index(4),), "int32", "global", 1)
        for name in self.buffers:
            self.symbols.declare("buffer", name)
        self.kernel_buffers = {kernel.name: self._buffers_of(kernel) for kernel in module.kernels}
        most = max(map(len, self.kernel_buffers.values()), default=0)
        self.layout = arguments.lay_out(module, target, self.symbols, most)
        for name in [*self.functions, *self.kernel_buffers]:
            self.symbols.declare("function", name)

    def _buffers_of(self, kernel: st.Kernel) -> dict[str, bool]:
        """The arrays that a kernel takes, and whether it writes each."""
        body = self.module.everything if self.module.record else kernel.body
        written = {buffer.name for buffer in st.writes(body) if buffer.scope in ("global", "texture")}
        touched = {at.buffer.name for at in st.accesses(body) if at.buffer.scope in ("global", "texture")}
        if "checked" in self.used and any(is_op(node, "checked") for e in st.exprs(body) for node in walk(e)):
            written.add(STATUS)
        if _reports_loops(kernel):
            written.add(STATUS)
        wanted = self.buffers.keys() if self.module.record else touched | written
        return {name: name in written for name in self.buffers if name in wanted}

    # What a language supplies

    @abstractmethod
    def literal(self, node: Const) -> Text: ...
    @abstractmethod
    def param(self, node: Param) -> str: ...
    @abstractmethod
    def read(self, at: Load, indices: list[Text]) -> Text: ...
    @abstractmethod
    def write(self, at: Load, indices: list[Text], value: Text) -> list[str]: ...
    @abstractmethod
    def special(self, node: Op, args: list[Text]) -> Text | None: ...
    @abstractmethod
    def constant(self, name: str, node: Expr, value: str) -> str: ...
    @abstractmethod
    def variable(self, name: str, buffer: Buffer, value: str | None) -> str: ...
    @abstractmethod
    def loop_header(self, name: str, stop: str, loop: st.For) -> list[str]: ...
    @abstractmethod
    def barrier(self, kind: str) -> str: ...
    @abstractmethod
    def definitions(self) -> None: ...

    forever = "while (true)"
    always_braces = False

    def intrinsic(self, stmt: st.Intrinsic) -> str:
        raise NotImplementedError(stmt.name)

    def call_function(self, node: Call, args: list[Text]) -> Text:
        return call(self.symbols("function", node.function), *args)

    def operands(self, node: Op, args: list[Text]) -> list[Text]:
        return args

    def discard(self, value: Expr) -> str:
        return f"{self.expr(value)[0]};"

    def is_place(self, at: Load) -> bool:
        """Whether the text of a read can also be assigned to."""
        return at.lanes <= at.buffer.lanes

    # Expressions

    def element(self, name: str, indices: Sequence[Text]) -> str:
        return name + "".join(f"[{text}]" for text, _ in indices)

    def expr(self, root: Expr) -> Text:
        done: dict[Expr, Text] = {}
        for node in walk(root):
            args = [done[arg] for arg in node.args]
            match node:
                case Var():
                    done[node] = self.symbols("loop", node.name), ATOM
                case Name():
                    done[node] = self.symbols("name", node.name), ATOM
                case Sum():
                    done[node] = sum_text(list(zip(args, node.factors, strict=True)), node.offset)
                case Const():
                    done[node] = self.literal(node)
                case Param():
                    done[node] = self.param(node), ATOM
                case Load():
                    done[node] = self.read(node, args)
                case Call():
                    done[node] = self.call_function(node, args)
                case Op():
                    args = self.operands(node, args)
                    done[node] = self.special(node, args) or self.operation(node, args, done)
        return done[root]

    def operation(self, node: Op, args: list[Text], done: dict[Expr, Text]) -> Text:
        op = node.op
        if op in _ARITHMETIC:
            # Both languages spread a scalar over the lanes of the other operand.
            scalars = [n for n, arg in enumerate(node.args) if is_op(arg, "broadcast")][:1]
            a, b = (done[arg.args[0]] if n in scalars else args[n] for n, arg in enumerate(node.args))
            return infix(a, _ARITHMETIC[op][0], b, _ARITHMETIC[op][1])
        if alg.compares_indices(node) and isinstance(node.args[1], Const):
            return comparison_text(node, done.__getitem__)
        if op in _COMPARISONS:
            return f"{wrap(args[0], ADD)} {_COMPARISONS[op]} {wrap(args[1], ADD)}", COMPARE
        if node.dtype == "bool" and op in ("bitwise_and", "bitwise_or"):
            symbol, level = ("&&", AND) if op == "bitwise_and" else ("||", OR)
            return f" {symbol} ".join(
                text if own == level else wrap((text, own), COMPARE) for text, own in args
            ), level
        if op in _BITWISE:
            return f"{wrap(args[0], UNARY)} {_BITWISE[op]} {wrap(args[1], UNARY)}", BITS
        if op in ("negative", "invert"):
            return ("-" if op == "negative" else "!" if node.dtype == "bool" else "~") + wrap(
                args[0], ATOM
            ), UNARY
        return call(_FUNCTIONS.get(op, op), *args)

    # Statements

    def line(self, text: str = "", steps: tuple[int, ...] = ()) -> None:
        indent = "    " * self.depth
        while len(indent) + len(text) > _LINE_WIDTH and not text.startswith("//"):
            room = _LINE_WIDTH - len(indent)
            cut = max(
                text.rfind(mark, 0, room) + len(mark.rstrip()) for mark in (", ", " && ", " ? ", " : ", " = ")
            )
            if cut < 24:
                break
            self.lines.append((indent + text[:cut], self.steps + steps))
            text, indent = text[cut:].lstrip(), "    " * (self.depth + 2)
        self.lines.append(((indent + text).rstrip(), self.steps + steps))

    def comment(self, text: str) -> None:
        if text:
            self.line(f"// {comment_text(text)}")

    @contextmanager
    def nested(self, header: str, steps: tuple[int, ...] = (), end: str = "}") -> Iterator[None]:
        self.line(f"{header} {{".lstrip(), steps)
        self.depth += 1
        with self.symbols.scope():
            yield
        self.depth -= 1
        self.line(end)

    def body(self, header: str, block: st.Block, steps: tuple[int, ...] = ()) -> None:
        start = len(self.lines)
        with self.nested(header, steps):
            self.block(block)
        if not self.always_braces and len(self.lines) == start + 3 and self.lines[-2][0].endswith(";"):
            self.lines[start] = (self.lines[start][0].removesuffix(" {"), self.lines[start][1])
            self.lines.pop()

    def store(self, stmt: st.Store) -> None:
        to, value = stmt.to, stmt.value
        if (
            is_op(value, "add", "accumulate", "subtract", "multiply")
            and value.args[0] is to
            and self.is_place(to)
        ):
            assert isinstance(value, Op)
            (plain,) = self.write(to, [self.expr(at) for at in to.args], self.expr(value.args[1]))
            self.line(plain.replace(" = ", f" {_ARITHMETIC[value.op][0]}= ", 1))
        else:
            for text in self.write(to, [self.expr(at) for at in to.args], self.expr(value)):
                self.line(text)

    def branch(self, stmt: st.If) -> None:
        header = f"if ({self.expr(stmt.test)[0]})"
        if not stmt.otherwise:
            return self.body(header, stmt.body)
        with self.nested(header):
            self.block(stmt.body)
        self.lines.pop()
        with self.nested("} else"):
            self.block(stmt.otherwise)

    def repeat(self, body: st.Block) -> None:
        header = self.forever
        if body and isinstance(first := body[0], st.If) and first == st.If(first.test, (st.Jump("break"),)):
            header, body = f"while ({self.expr(alg.negate(first.test))[0]})", body[1:]
        with self.nested(header):
            self.block(body)

    def block(self, block: st.Block) -> None:
        for stmt, following in zip(block, (*block[1:], None), strict=False):
            match stmt:
                case st.Store() if stmt is not self.merged:
                    self.store(stmt)
                case st.Store():
                    self.merged = None
                case st.Let():
                    value = self.expr(stmt.value)[0]
                    self.line(
                        self.constant(
                            self.symbols.declare("name", stmt.name.name, label_of(stmt.name.name)),
                            stmt.name,
                            value,
                        )
                    )
                case st.Declare(buffer=buffer) if buffer.scope == "private":
                    first = None
                    if (
                        isinstance(following, st.Section)
                        and not following.comment
                        and len(following.body) == 1
                    ):
                        following = following.body[0]
                    if (
                        isinstance(following, st.Store)
                        and following.to.buffer is buffer
                        and not following.to.args
                    ):
                        if following.to not in find(following.value, Load):
                            self.merged, first = following, self.expr(following.value)[0]
                    wish = label_of(buffer.name)
                    self.line(
                        self.variable(self.symbols.declare("private", buffer.name, wish), buffer, first),
                        stmt.steps,
                    )
                case st.For():
                    stop = wrap(self.expr(stmt.stop or stmt.var.extent), ADD)
                    with self.symbols.scope():
                        name = self.symbols.declare("loop", stmt.var.name, label_of(stmt.var.name))
                        *before, header = self.loop_header(name, stop, stmt)
                        for text in before:
                            self.line(text, stmt.steps)
                        self.body(header, stmt.body, stmt.steps)
                case st.If():
                    self.branch(stmt)
                case st.Loop():
                    self.repeat(stmt.body)
                case st.Section():
                    outer, self.steps = self.steps, self.steps + stmt.steps
                    self.comment(stmt.comment)
                    self.block(stmt.body)
                    self.steps = outer
                case st.Barrier():
                    self.line(self.barrier(stmt.kind), stmt.steps)
                case st.Intrinsic():
                    self.line(self.intrinsic(stmt))
                case st.Jump(kind="") if stmt.value:
                    self.line(self.discard(stmt.value))
                case st.Jump():
                    self.line(f"{stmt.kind} {self.expr(stmt.value)[0] if stmt.value else ''}".strip() + ";")

    def buffer_name(self, buffer: Buffer) -> str:
        return self.symbols("private" if buffer.scope == "private" else "buffer", buffer.name)

    def local_buffers(self, kernel: st.Kernel) -> list[st.Declare]:
        found = (
            s for s in st.statements(kernel.body) if isinstance(s, st.Declare) and s.buffer.scope == "local"
        )
        return list({stmt.buffer: stmt for stmt in found}.values())

    def grid(self, kernel: st.Kernel, group_id: str, local_id: str) -> None:
        """Gives a name to each hardware index that the kernel uses."""
        used = {name for e in st.exprs(kernel.body) for name in e.vars}
        for bound in kernel.grid:
            if bound.var.name in used:
                scope, axis = bound.axis.split(".")
                value = (group_id if scope == "group" else local_id).format(
                    number="xyz".index(axis), letter=axis
                )
                name = self.symbols.declare("loop", bound.var.name, label_of(bound.var.name))
                self.line(self.constant(name, bound.var, value), bound.steps)

    def describe(self, kernel: st.Kernel) -> None:
        shape = list(kernel.group_shape)
        while len(shape) > 1 and shape[-1] == 1:
            shape.pop()
        self.comment(f"Work-group {' x '.join(map(str, shape))}. {kernel.comment}")

    def source(self) -> tuple[str, tuple[tuple[int, ...], ...]]:
        """The text, and the steps behind each of its lines."""
        self.definitions()
        head = [(text, ()) for part in self.prelude.values() for text in (*part.strip("\n").split("\n"), "")]
        lines: list[tuple[str, tuple[int, ...]]] = [*head, *self.lines]
        while lines and not lines[-1][0]:
            lines.pop()
        return "".join(f"{text}\n" for text, _ in lines), tuple(
            tuple(sorted(set(steps))) for _, steps in lines
        )
