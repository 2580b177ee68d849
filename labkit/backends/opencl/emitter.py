"""Prints a lowered module as OpenCL C."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable

import numpy as np

from labkit.backends.emitter import Emitter, call, element
from labkit.backends.lines import INDENT, WIDTH
from labkit.backends.names import Symbols
from labkit.backends.opencl import floats, second_build, sharing, tiles
from labkit.backends.opencl.helpers import HALVES_ON_POCL, HELPERS, INLINE_ON_POCL
from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.dtypes import HALVES, INDEX, is_float, itemsize
from labkit.ir.effects import STATUS
from labkit.ir.expr import ZERO, Buffer, Call, Const, Expr, Load, Op, Param, const, is_op
from labkit.ir.matrices import PATTERN_BYTES
from labkit.ir.operations import ON_HALVES, WRAPPING
from labkit.ir.printer import ADD, ATOM, CHOICE, OR, UNARY, Text, wrap
from labkit.ir.program import NO_ELEMENTS
from labkit.ir.symbol import Symbol
from labkit.ir.target import Target
from labkit.lowering.limits import shared_bytes

# A 16-bit float is held as its bits, which needs no extension; 16-byte elements are only ever moved.
TYPES = {
    "bool": "bool",
    **dict.fromkeys(HALVES, "ushort"),
    "float32": "float",
    "float64": "double",
    "complex128": "uint4",
}
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
TYPES |= {f"{u}int{bits}": u + name for u in ("", "u") for bits, name in _INTEGERS.items()}
_SUFFIXES = {"uint32": "u", "int64": "L", "uint64": "UL"}
_IDS = {axis: f"get_group_id({n})" for n, axis in enumerate(st.GROUP_AXES)}
_IDS |= {axis: f"get_local_id({n})" for n, axis in enumerate(st.LOCAL_AXES)}


def _choice(*parts: Text) -> Text:
    return "{} ? {} : {}".format(*(wrap(part, OR) for part in parts)), CHOICE


class OpenCLEmitter(Emitter):
    helpers = HELPERS | floats.FLOAT_HELPERS | sharing.HELPERS | tiles.HELPERS

    def __init__(self, module: st.Module, target: Target) -> None:
        super().__init__(module, target)
        self.index = "long" if module.wide else "int"
        self.fields: dict[Buffer | Param, str] = {}  # how a function reaches an argument through `self`
        self.in_function = False
        self.extensions: dict[str, str] = {}  # those in use, each with what it needs declared
        self.builtins: dict[str, str] = {}  # the functions in use that Clang has a built-in for
        # No initializer may hold NAN, so a table with one is kept as its bits.
        spelled = (table for table in self.tables if table.dtype in ("float32", "float64"))
        self.as_bits = {table for table in spelled if not np.isfinite(self.tables[table]).all()}

    def options(self) -> tuple[str, ...]:
        exact = self.target.exact_divide and not self.operations.isdisjoint(["divide", "sqrt"])
        capped = bool(self.target.ptx and self.module.registers)
        cap = f"-cl-nv-maxrregcount={self.module.registers}"
        newer = (f"-cl-std=CL{self.target.newest_c}",) * ("cl_khr_subgroups" in self.extensions)
        return ("-cl-fp32-correctly-rounded-divide-sqrt",) * exact + (cap,) * capped + newer

    def directives(self) -> list[str]:
        found = [second_build.NOTE] * bool(self.prelude.keys() & {"wgmma", "set_map"})
        found += [f"#pragma OPENCL EXTENSION {name} : enable{more}" for name, more in self.extensions.items()]
        if "rounded_multiply" in self.operations:
            comment = "// Round a * b + c twice, as numpy does. Only sums fuse the two."
            found.append(f"{comment}\n#pragma OPENCL FP_CONTRACT OFF")
        if self.target.pocl and self.prelude.keys() & {"from_half", "to_half"}:
            found.append(HALVES_ON_POCL)
        if self.target.pocl and self.builtins:
            macros = (f"#undef {name}\n#define {name}(x) {body}" for name, body in self.builtins.items())
            found.append(INLINE_ON_POCL % "\n".join(macros))
        return found

    def type(self, dtype: str, lanes: int = 1) -> str:
        if dtype == "float64":
            self.extensions["cl_khr_fp64"] = ""
        return (self.index if dtype == INDEX else TYPES[dtype]) + (str(lanes) if lanes > 1 else "")

    def literal(self, node: Const) -> Text:
        value, dtype = node.value, node.dtype
        if dtype == INDEX and value >= 0:
            return str(value), ATOM
        if dtype == "bool":
            return str(bool(value)).lower(), ATOM
        if dtype == "complex128":
            return call("(uint4)", *(f"{word}u" for word in np.array([value]).view("uint32")))[0], UNARY
        if dtype in HALVES:
            return f"(ushort)0x{value.view('uint16'):04x}", UNARY
        if is_float(dtype) and not np.isfinite(value):
            name = "NAN" if np.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
            return (name if dtype == "float32" else f"({self.type(dtype)}){name}"), UNARY
        if is_float(dtype):
            text = str(value) + ("f" if dtype == "float32" else "")
        elif dtype != INDEX and itemsize(dtype) < 4:
            return f"({TYPES[dtype]}){value}", UNARY
        elif value in (-(2**31), -(2**63)):  # C has no negative literals, and this one's magnitude is too big
            return f"({value + 1}{_SUFFIXES.get(dtype, '')} - 1)", ATOM
        else:
            text = f"{value}{_SUFFIXES.get(dtype, '')}"
        return text, UNARY if text.startswith("-") else ATOM

    def param(self, node: Param) -> str:
        if self.in_function:
            return self.fields[node]
        return ("args->" if self.module.route == "buffer" else "") + self.symbols("param", node.name)

    def buffer_name(self, buffer: Buffer) -> str:
        through_self = self.in_function and buffer.scope == "global"
        return self.fields[buffer] if through_self else self.symbols("buffer", buffer.name)

    def address(self, at: Load, indices: list[Text]) -> str:
        name = self.buffer_name(at.buffer)
        if at.buffer.scope != "global":
            return f"&{element(name, indices)}"
        terms, offset = alg.terms_of(at.args[0])
        subtracts = min([offset, *terms.values()]) < 0  # a pointer must not pass the array's end on the way
        return name if at.args[0] is ZERO else f"{name} + {wrap(indices[0], ATOM if subtracts else ADD)}"

    def carrier(self, at: Load) -> str:
        """The type that a vector is moved as."""
        own = self.type(at.dtype, at.lanes)
        if at.moved_as == "unaligned vector":
            return f"{self.helper('unaligned', vector=own)}_{own}"
        return self.type("uint32", at.lanes * itemsize(at.dtype) // 4) if at.moved_as == "words" else own

    def pointed_at(self, at: Load, indices: list[Text], qualifier: str = "") -> Text:
        pointer = self.address(at, indices)
        pointer = f"({pointer})" if at.buffer.scope == "global" and at.args[0] is not ZERO else pointer
        return f"*(__{at.buffer.scope} {qualifier}{self.carrier(at)} *){pointer}", UNARY

    def place(self, at: Load, indices: list[Text]) -> Text | None:
        name = self.buffer_name(at.buffer)
        if at.buffer in self.as_bits:
            bits = (
                call(f"vload{at.lanes}", "0", self.address(at, indices))
                if at.lanes > 1
                else element(name, indices)
            )
            return call(f"as_{self.type(at.dtype, at.lanes)}", bits)
        if at.lanes < at.buffer.lanes:
            return self.lane((element(name, indices[:-1]), ATOM), at.args[-1], indices[-1], at.dtype)
        return (element(name, indices), ATOM) if at.lanes == at.buffer.lanes else None

    def read(self, at: Load, indices: list[Text]) -> Text:
        if at.buffer.scope == "texture":
            return call("read_imagef", self.buffer_name(at.buffer), call("(int2)", indices[1], indices[0]))
        if at.moved_as == "elements":
            return call(f"vload{at.lanes}", "0", self.address(at, indices))
        moved = self.pointed_at(at, indices, "const ")
        return call(f"as_{self.type(at.dtype, at.lanes)}", moved) if at.moved_as == "words" else moved

    def words(self, value: Expr, carrier: str) -> Text:
        """A choice is made between words, so that what is only copied never becomes narrow lanes."""
        if isinstance(value, Load) and value.moved_as == "words":
            return self.pointed_at(value, [self.expr(index) for index in value.args], "const ")
        if is_op(value, "where") and value.args[0].lanes == 1:
            return _choice(self.expr(value.args[0]), *(self.words(side, carrier) for side in value.args[1:]))
        return call(f"as_{carrier}", self.expr(value))

    def write(self, at: Load, indices: list[Text], value: Expr) -> list[str]:
        text = self.words(value, self.carrier(at)) if at.moved_as == "words" else self.expr(value)
        if at.buffer.scope == "texture":
            texel = call("(int2)", indices[1], indices[0])
            return [call("write_imagef", self.buffer_name(at.buffer), texel, text)[0]]
        if at.moved_as == "elements":
            return [call(f"vstore{at.lanes}", text, "0", self.address(at, indices))[0]]
        return [f"{self.pointed_at(at, indices)[0]} = {text[0]}"]

    def lane(self, vector: Text, number: Expr, text: Text, dtype: str) -> Text:
        if isinstance(number, Const):
            return f"{wrap(vector, ATOM)}.s{number.value:x}", ATOM
        return f"(({TYPES[dtype]} *)&{vector[0]})[{text[0]}]", ATOM

    def converter(self, dtype: str, lanes: int) -> str:
        kind = self.type(dtype, lanes)
        if lanes == 1:
            return f"({kind})"
        self.builtins[f"convert_{kind}"] = f"__builtin_convertvector(x, {kind})"
        return f"convert_{kind}"

    def special(self, node: Op, args: list[Text]) -> Text | None:
        kind = self.type(node.dtype, node.lanes)
        match node.op:
            case "where":
                return _choice(*args)
            case "cast" if (
                self.target.ptx and node.lanes > 1 and (node.args[0].dtype, node.dtype) == ("uint32", "int64")
            ):
                # NVIDIA's driver extends the sign when it shifts what convert_long makes of a uint.
                return call(f"convert_{kind}", call(f"convert_u{kind}", args[0]))
            case "cast" if node.lanes > 1:
                return call(self.converter(node.dtype, node.lanes), args[0])
            case "cast" if kind == self.type(node.args[0].dtype) == "int":
                return args[0]
            case "cast":
                return f"({kind}){wrap(args[0], UNARY)}", UNARY
            case "broadcast" | "pack":
                return call(f"({kind})", *args)[0], UNARY
            case "every_other":
                return f"({kind})({wrap(args[0], ATOM)}.even, {wrap(args[1], ATOM)}.odd)", UNARY
            case "lane" if isinstance(node.args[1], Const):
                return self.lane(args[0], node.args[1], args[1], node.dtype)
            case "lane":
                return call(self.helper("lane_of"), *args)
            case "view":
                return (
                    args[0]
                    if kind == self.type(node.args[0].dtype, node.lanes)
                    else call(f"as_{kind}", *args)
                )
            case op if op in ON_HALVES:
                return floats.half(self, node, args[0], self.converter)
            case "larger" | "weight_of":
                return call(self.helper(node.op), *args)
            case "erf":
                return floats.erf(self, node, args[0])
            case "contracted":
                return call(self.helper("add_product", node.dtype, node.lanes), *args)
            case op if op in WRAPPING:
                return call(self.helper(op, node.dtype, node.lanes), *args)
            case "absolute":
                self.builtins["fabs"] = "__builtin_elementwise_abs(x)"
                return call("fabs", *args)
            case "minimum" | "maximum" if node.dtype == INDEX and self.module.wide:
                return call(node.op[:3], *(f"(long){wrap(arg, UNARY)}" for arg in args))
            case "checked":
                status = self.buffer_name(STATUS.buffer)
                # A core predicts one more branch, and gains by it. A warp does not.
                usual = "" if self.target.gpu else "\n    if ((ulong)at < (ulong)extent)\n        return at;"
                return call(self.helper("checked_index", index=self.index, usual=usual), *args, status)
            case "checked_run":
                status = self.buffer_name(STATUS.buffer)
                return call(
                    self.helper("checked_run", index=self.index, no_elements=NO_ELEMENTS), *args, status
                )
            case "shuffle_xor":
                return sharing.shuffle(self, self.extensions, node.dtype, *args)
        return None

    def atomic(self, stmt: st.Atomic, indices: list[Text], value: Text) -> str:
        return call(sharing.atomic(self, self.extensions, stmt), self.address(stmt.to, indices), value)[0]

    def call_function(self, node: Call, args: list[Text]) -> Text:
        if any(function.takes_object for function in self.module.functions if function.name == node.function):
            args = [("self" if self.in_function else "&self", ATOM), *args]
        return super().call_function(node, args)

    def constant(self, name: str, node: Expr) -> str:
        return f"const {self.type(node.dtype, node.lanes)} {name}"

    def variable(self, buffer: Buffer) -> str:
        shape = "".join(f"[{max(int(extent.hi), 1)}]" for extent in buffer.shape)
        return f"{self.type(buffer.dtype, buffer.lanes)} {self.symbols.declare('buffer', buffer.name)}{shape}"

    def counter(self, name: str) -> str:
        return f"{self.index} {name}"

    def pragma(self, loop: st.For) -> str:
        partly = f"#pragma unroll {loop.copies}" if loop.copies > 1 else ""
        return "#pragma unroll" if loop.mode == "unroll" else partly

    def barrier(self, stmt: st.Barrier) -> str:
        fences = "CLK_LOCAL_MEM_FENCE" + " | CLK_GLOBAL_MEM_FENCE" * stmt.fences_global
        if stmt.items:
            return f"{self.helper('consumers_barrier')}({stmt.items})"
        if stmt.kind == "full":
            return f"barrier({fences})"
        self.extensions["cl_intel_split_work_group_barrier"] = "".join(
            f"\nvoid __attribute__((overloadable, convergent)) intel_work_group_barrier_{half}(cl_mem_fence_flags);"
            for half in ("arrive", "wait")
        )
        return f"intel_work_group_barrier_{stmt.kind}({fences})"

    def intrinsic(self, stmt: st.Intrinsic) -> str:
        addresses = [self.address(at, [self.expr(index) for index in at.args]) for _, at in stmt.places]
        name, args = tiles.helper_call(self, stmt, addresses)
        return call(name, *args)[0]

    def local_arrays(self, kernel: st.KernelFunction) -> None:
        pool = Buffer(Symbol("local_memory"), (alg.index(shared_bytes(kernel)),), "uint8", "local")
        pooled = [st.Declare(pool, align=PATTERN_BYTES)] * bool(pool.nbytes)
        for stmt in (*pooled, *st.declarations(kernel.body, "local")):
            if stmt.offset is None:
                aligned = f" __attribute__((aligned({stmt.align})))" if stmt.align else ""
                self.line(f"__local {self.variable(stmt.buffer)}{aligned};", stmt.steps)
            else:
                kind, name = self.type(stmt.buffer.dtype), self.symbols.declare("buffer", stmt.buffer.name)
                rows = "".join(f"[{max(int(extent.hi), 1)}]" for extent in stmt.buffer.shape[1:])
                start = f"(__local void *)({self.buffer_name(pool)} + {stmt.offset})"
                self.line(f"__local {kind} (*const {name}){rows} = {start};", stmt.steps)

    def pointer(self, buffer: Buffer, symbol: str, written: bool, restrict: str = "") -> str:
        if buffer.scope == "texture":
            return f"__{'write' if written else 'read'}_only image2d_t {symbol}"
        space = "__constant " if self.module.is_constant(buffer) else "__global " + "const " * (not written)
        return f"{space}{self.type(buffer.dtype)} *{restrict}{symbol}"

    def table(self, buffer: Buffer) -> None:
        values = self.tables[buffer] if len(self.tables[buffer]) else np.zeros(1, buffer.dtype)
        values = values.view(f"u{values.itemsize}") if buffer in self.as_bits else values
        kind = self.type(dtype := values.dtype.name)
        cast = f"({kind})" * (values.itemsize < 4)
        text = ", ".join(self.literal(const(value, dtype))[0].removeprefix(cast) for value in values)
        head = f"__constant {kind} {self.buffer_name(buffer)}[{len(values)}] ="
        if len(whole := f"{head} {{{text}}};") <= WIDTH:
            self.line(whole)
        else:
            with self.nested(head, end="};"):
                for row in textwrap.wrap(text, WIDTH - len(INDENT), break_on_hyphens=False):
                    self.line(row)
        self.line()

    def typedef(self, name: str, members: Iterable[str]) -> None:
        with self.nested("typedef struct", end=f"}} {name};"):
            for member in members:
                self.line(f"{member};")
        self.line()

    def struct(self, struct: st.Struct, path: str, written: dict[Buffer, bool]) -> tuple[str, str]:
        """Declares the struct of a function object. Gives its type, and the initializer that rebuilds it."""
        members, values, names = [], [], Symbols()
        status = [("status", STATUS.buffer)] * (struct is self.module.struct and STATUS.buffer in written)
        # Lowering may have changed the type of an argument, but not its name.
        lowered: dict[str, Buffer | Param] = {buffer.name: buffer for buffer in written}
        lowered |= {param.name: param for param in self.module.params}
        for field, part in (*struct.fields, *status):
            member = names.declare("field", field)
            if isinstance(part, st.Struct):
                kind, value = self.struct(part, f"{path}{member}.", written)
                members.append(f"{kind} {member}")
            elif isinstance(part := lowered[part.name], Buffer):
                self.fields.setdefault(part, path + member)
                members.append(self.pointer(part, member, written[part]))
                value = self.buffer_name(part)
            else:
                self.fields.setdefault(part, path + member)
                members.append(f"{self.type(part.dtype)} {member}")
                value = self.param(part)
            values.append(f".{member} = {value}")
        self.typedef(kind := self.symbols.declare("type", path, struct.name), members or ["char unused"])
        return kind, f"{{{', '.join(values) or '0'}}}"

    def function(self, function: st.Function, object_type: str) -> None:
        self.comment(function.comment)
        with self.symbols.scope():
            params = [f"const {object_type} *self"] if function.takes_object else []
            for param in function.params:
                params.append(f"{self.type(param.dtype)} {self.symbols.declare('value', param.name)}")
            returns = self.type(function.returns) if function.returns else "void"
            name = self.symbols("function", function.name)
            with self.nested(f"{returns} {name}({', '.join(params) or 'void'})"):
                self.block(function.body)
        self.line()

    def kernel(self, kernel: st.KernelFunction, scalars: list[str], rebuild: str) -> None:
        # With `restrict`, a compiler may keep an element in a register across a barrier.
        fenced = any(isinstance(s, st.Barrier) and s.fences_global for s in st.statements(kernel.body))
        params = [
            self.pointer(b, self.buffer_name(b), written, "" if written and fenced else "restrict ")
            for b, written in kernel.arrays
        ]
        self.describe(kernel)
        if not (self.module.registers and self.target.ptx):  # NVIDIA ignores a register cap beside this
            self.line(f"__attribute__((reqd_work_group_size({', '.join(map(str, kernel.group_shape))})))")
        name = self.symbols("function", kernel.name)
        with self.nested(f"__kernel void {name}({', '.join(params + scalars) or 'void'})"):
            self.local_arrays(kernel)
            if rebuild:
                self.line(rebuild)
            self.grid(kernel, _IDS)
            self.block(kernel.body)
        self.line()

    def definitions(self) -> None:
        for buffer in self.tables:
            self.table(buffer)
        scalars = [f"{self.type(p.dtype)} {self.symbols('param', p.name)}" for p in self.module.params]
        if self.module.route == "buffer":
            self.typedef("Arguments", scalars)
            scalars = ["__constant Arguments *args"]
        kind = rebuild = ""
        if self.module.struct and any(function.takes_object for function in self.module.functions):
            kind, value = self.struct(self.module.struct, "self->", dict(self.module.kernels[0].arrays))
            rebuild = f"const {kind} self = {value};"
        self.in_function = True
        for function in self.module.functions:
            self.function(function, kind)
        self.in_function = False
        for kernel in self.module.kernels:
            self.kernel(kernel, scalars, rebuild)
