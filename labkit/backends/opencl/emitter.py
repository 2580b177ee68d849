"""Prints a lowered module as OpenCL C."""

from __future__ import annotations

import numpy as np

from labkit.backends.emitter import Emitter, call
from labkit.backends.names import Symbols
from labkit.backends.opencl import ptx
from labkit.ir import stmt as st
from labkit.ir.dtypes import INDEX, is_float, itemsize
from labkit.ir.expr import Buffer, Call, Const, Expr, Load, Name, Op, Param, is_op, walk
from labkit.ir.printer import ADD, ATOM, CHOICE, OR, UNARY, Text, show, wrap
from labkit.ir.program import STATUS
from labkit.ir.target import Target

# float16 is held as its bits, which needs no extension; 16-byte elements are only ever moved.
TYPES = {
    "bool": "bool",
    "float16": "ushort",
    "float32": "float",
    "float64": "double",
    "complex128": "uint4",
    **{
        f"{u}int{bits}": u + name
        for u in ("", "u")
        for bits, name in zip((8, 16, 32, 64), ("char", "short", "int", "long"), strict=True)
    },
}
_SUFFIXES = {"uint32": "u", "int64": "L", "uint64": "UL"}
_SPLIT_BARRIERS = "cl_intel_split_work_group_barrier"


class OpenCLEmitter(Emitter):
    def __init__(self, module: st.Module, target: Target, used: set[str]) -> None:
        super().__init__(module, target, used)
        self.index = "long" if module.wide else "int"
        self.fields: dict[tuple[str, str], str] = {}  # how a function reaches an argument through `self`
        self.in_function = False
        if "float64" in used:
            self.prelude["fp64"] = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable"
        self.unfused = {"multiply"} <= used and self._may_contract()
        if self.unfused:
            self.prelude["contract"] = (
                "// Round a * b + c twice, as numpy does. Only sums fuse the two.\n#pragma OPENCL "
                "FP_CONTRACT OFF"
            )

    def _may_contract(self) -> bool:
        values = (e for e in st.exprs(self.module.everything) if e.dtype != INDEX)
        ops = {node.op for e in values for node in walk(e) if isinstance(node, Op) and is_float(node.dtype)}
        return "multiply" in ops and bool(ops & {"add", "subtract"})

    def type(self, dtype: str, lanes: int = 1) -> str:
        return (self.index if dtype == INDEX else TYPES[dtype]) + (str(lanes) if lanes > 1 else "")

    def literal(self, node: Const) -> Text:
        value, dtype = node.value, node.dtype
        if dtype == "bool":
            return str(bool(value)).lower(), ATOM
        if dtype == "complex128":
            return call("(uint4)", *(f"{word}u" for word in np.array([value]).view("uint32")))[0], UNARY
        if dtype == "float16":
            return f"(ushort)0x{value.view('uint16'):04x}", UNARY
        if is_float(dtype) and not np.isfinite(value):
            name = "NAN" if np.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
            return (name if dtype == "float32" else f"(double){name}"), UNARY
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
            return self.fields["param", node.name]
        return ("args->" if self.layout.route == "buffer" else "") + self.symbols("param", node.name)

    def buffer_name(self, buffer: Buffer) -> str:
        through_self = self.in_function and buffer.scope == "global"
        return self.fields["buffer", buffer.name] if through_self else super().buffer_name(buffer)

    def address(self, at: Load, indices: list[Text]) -> str:
        name = self.buffer_name(at.buffer)
        if at.buffer.scope != "global":
            return f"&{self.element(name, indices)}"
        text = wrap(indices[0], ADD)
        return (
            name
            if text == "0"
            else f"{name} + ({text})"
            if " - " in text or text[0] == "-"
            else f"{name} + {text}"
        )

    def is_place(self, at: Load) -> bool:
        # NVIDIA splits every vload into scalars, and PoCL those of narrow types.
        narrow_on_cpu = not self.target.gpu and itemsize(at.dtype) < 4
        as_vector = narrow_on_cpu or (
            self.target.gpu and at in self.module.aligned and at.buffer.scope != "private"
        )
        return at.buffer.scope != "texture" and (super().is_place(at) or as_vector)

    def moved_as(self, at: Load) -> str:
        """Narrow lanes travel as whole words, or NVIDIA's compiler takes them apart and packs them again."""
        if not self.target.gpu:
            own = self.type(at.dtype, at.lanes)
            self.prelude[own] = f"typedef {own} __attribute__((aligned(1))) unaligned_{own};"
            return f"unaligned_{own}"
        words = at.lanes * itemsize(at.dtype) // 4
        return (
            self.type("uint32", words)
            if 0 < words < at.lanes > at.buffer.lanes
            else self.type(at.dtype, at.lanes)
        )

    def read(self, at: Load, indices: list[Text], qualifier: str = "const ") -> Text:
        buffer, name = at.buffer, self.buffer_name(at.buffer)
        if buffer.scope == "texture":
            return call("read_imagef", name, call("(int2)", indices[1], indices[0]))
        if at.lanes < buffer.lanes:
            return self.lane((self.element(name, indices[:-1]), ATOM), at.args[-1], indices[-1], at.dtype)
        if at.lanes == buffer.lanes:
            return self.element(name, indices), ATOM
        if self.is_place(at):
            text = f"*(__{buffer.scope} {qualifier}{self.moved_as(at)} *)({self.address(at, indices)})"
            own = self.type(at.dtype, at.lanes)
            return (
                call(f"as_{own}", text)
                if qualifier and self.target.gpu and own != self.moved_as(at)
                else (text, UNARY)
            )
        return call(f"vload{at.lanes}", "0", self.address(at, indices))

    def lane(self, vector: Text, number: Expr, text: Text, dtype: str) -> Text:
        if isinstance(number, Const):
            return f"{wrap(vector, ATOM)}.s{number.value:x}", ATOM
        return f"(({TYPES[dtype]} *)&{vector[0]})[{text[0]}]", ATOM

    def write(self, at: Load, indices: list[Text], value: Text) -> list[str]:
        if at.buffer.scope == "texture":
            return [
                call(
                    "write_imagef", self.buffer_name(at.buffer), call("(int2)", indices[1], indices[0]), value
                )[0]
                + ";"
            ]
        if self.is_place(at):
            own, text = self.type(at.dtype, at.lanes), value[0]
            if self.target.gpu and own != self.moved_as(at):
                is_copy = value[1] == ATOM and text.startswith(f"as_{own}(")
                text = text.removeprefix(f"as_{own}(")[:-1] if is_copy else f"as_{self.moved_as(at)}({text})"
            return [f"{self.read(at, indices, '')[0]} = {text};"]
        return [call(f"vstore{at.lanes}", value, "0", self.address(at, indices))[0] + ";"]

    def store(self, stmt: st.Store) -> None:
        value = stmt.value
        if not (self.unfused and is_op(value, "accumulate") and is_op(value.args[1], "multiply")):
            super().store(stmt)
        elif self.target.gpu:
            super().store(
                st.Store(stmt.to, Op("fma", (*value.args[1].args, value.args[0]), value.dtype, value.lanes))
            )
        else:  # PoCL's fma() is a slow library call
            with self.nested(""):
                self.line("#pragma OPENCL FP_CONTRACT ON")
                super().store(stmt)

    def half(self, node: Op, value: Text) -> Text:
        n = str(node.lanes) if node.lanes > 1 else ""
        if node.op == "from_half":
            name, text = (
                f"from_half{n}",
                f"float{n} from_half{n}(ushort{n} bits) {{ return vload_half{n}(0, (const half *)&bits); }}",
            )
        else:
            name, text = (
                f"to_half{n}",
                f"ushort{n} to_half{n}(float{n} x) "
                f"{{ ushort{n} bits; vstore_half{n}(x, 0, (half *)&bits); return bits; }}",
            )
        self.prelude[name] = text
        return call(name, value)

    def special(self, node: Op, args: list[Text]) -> Text | None:
        kind = self.type(node.dtype, node.lanes)
        match node.op:
            case "where":
                return f"{wrap(args[0], OR)} ? {wrap(args[1], OR)} : {wrap(args[2], OR)}", CHOICE
            case "cast" if (
                self.target.ptx and node.lanes > 1 and (node.args[0].dtype, node.dtype) == ("uint32", "int64")
            ):
                # NVIDIA's driver extends the sign when it shifts what convert_long makes of a uint.
                return call(f"convert_{kind}", call(f"convert_u{kind}", args[0]))
            case "cast":
                return (
                    call(f"convert_{kind}", args[0])
                    if node.lanes > 1
                    else (f"({kind}){wrap(args[0], UNARY)}", UNARY)
                )
            case "broadcast" | "pack":
                return call(f"({kind})", *args)[0], UNARY
            case "lane" if isinstance(node.args[1], Const):
                return self.lane(args[0], node.args[1], args[1], node.dtype)
            case "lane":
                self.prelude["lane"] = (
                    "float lane_of(float4 v, int n) { return n == 0 ? v.x : n == 1 ? v.y : n == 2 ? v.z : "
                    "v.w; }"
                )
                return call("lane_of", *args)
            case "from_half" | "to_half" | "exactly_half":
                return self.half(node, args[0])
            case "absolute":
                return call("fabs", *args)
            case "minimum" | "maximum" if node.dtype == INDEX and self.module.wide:
                return call(node.op[:3], *(f"(long){wrap(arg, UNARY)}" for arg in args))
            case "checked":
                self.prelude["checked"] = f"""
// An index that only run time can vouch for. A bad one is reported, and element 0 stands in for it.
{self.index} checked(long at, long extent, __global int *status) {{
    if (at >= -extent && at < extent)
        return at < 0 ? at + extent : at;
    status[0] = 1;
    status[1] = at;
    status[2] = extent;
    return 0;
}}"""
                return call("checked", *args, self.buffer_name(self.buffers[STATUS]))
        return None

    def call_function(self, node: Call, args: list[Text]) -> Text:
        if self.functions[node.function].takes_object:
            args = [("self" if self.in_function else "&self", ATOM), *args]
        return super().call_function(node, args)

    def constant(self, name: str, node: Expr, value: str) -> str:
        return f"const {self.type(node.dtype, node.lanes)} {name} = {value};"

    def variable(self, name: str, buffer: Buffer, value: str | None) -> str:
        shape = "".join(f"[{max(int(show(extent)), 1)}]" for extent in buffer.shape)
        return f"{self.type(buffer.dtype, buffer.lanes)} {name}{shape}{f' = {value}' if value else ''};"

    def loop_header(self, name: str, stop: str, loop: st.For) -> list[str]:
        pragma = (
            ["#pragma unroll"]
            if loop.mode == "unroll"
            else [f"#pragma unroll {loop.copies}"] * (loop.copies > 1)
        )
        return [
            *pragma,
            f"for ({self.index} {name} = 0; {name} < {stop}; {name}++)",
        ]

    def barrier(self, kind: str) -> str:
        if kind == "full":
            return "barrier(CLK_LOCAL_MEM_FENCE);"
        self.prelude["split"] = f"#pragma OPENCL EXTENSION {_SPLIT_BARRIERS} : enable\n" + "".join(
            "void __attribute__((overloadable, convergent)) "
            f"intel_work_group_barrier_{half}(cl_mem_fence_flags);\n"
            for half in ("arrive", "wait")
        )
        return f"intel_work_group_barrier_{kind}(CLK_LOCAL_MEM_FENCE);"

    def intrinsic(self, stmt: st.Intrinsic) -> str:
        self.prelude[stmt.name] = ptx.WRAPPERS[stmt.name]
        places = [self.address(at, [self.expr(index) for index in at.args]) for at in stmt.places]
        return call(stmt.name, *places, *map(self.expr, stmt.values))[0] + ";"

    def pointer(self, name: str, symbol: str, written: bool, restrict: str = "") -> str:
        buffer = self.buffers[name]
        if buffer.scope == "texture":
            return f"__{'write' if written else 'read'}_only image2d_t {symbol}"
        return f"__global {'' if written else 'const '}{TYPES[buffer.dtype]} *{restrict}{symbol}"

    def record(self, record: st.Record, path: str, written: dict[str, bool]) -> tuple[str, str]:
        """Declares the struct of a function object. Gives its type, and the initializer that rebuilds it."""
        members, values, names = [], [], Symbols()
        status = (
            [("status", self.buffers[STATUS])]
            if record is self.module.record and STATUS in self.buffers
            else []
        )
        for field, part in (*record.fields, *status):
            member = names.declare("field", field)
            if isinstance(part, st.Record):
                kind, value = self.record(part, f"{path}{member}.", written)
                members.append(f"{kind} {member}")
            elif isinstance(part, Buffer):
                self.fields.setdefault(("buffer", part.name), path + member)
                members.append(self.pointer(part.name, member, written[part.name]))
                value = self.symbols("buffer", part.name)
            else:
                self.fields.setdefault(("param", part.name), path + member)
                members.append(f"{self.type('uint8' if part.dtype == 'bool' else part.dtype)} {member}")
                value = self.param(part)
            values.append(f".{member} = {value}")
        kind = self.symbols.declare("type", path, record.name)
        with self.nested("typedef struct", end=f"}} {kind};"):
            for member in members or ["char unused"]:
                self.line(f"{member};")
        self.line()
        return kind, f"{{{', '.join(values) or '0'}}}"

    def function(self, function: st.Function, object_type: str) -> None:
        self.comment(function.comment)
        with self.symbols.scope():
            params = [f"const {object_type} *self"] if function.takes_object else []
            for p in function.params:
                params.append(
                    f"{self.type(p.dtype)} "
                    f"{self.symbols.declare('name' if isinstance(p, Name) else 'loop', p.name)}"
                )
            returns = self.type(function.returns) if function.returns else "void"
            self.in_function = True
            with self.nested(
                f"{returns} {self.symbols('function', function.name)}({', '.join(params) or 'void'})"
            ):
                self.block(function.body)
            self.in_function = False
        self.line()

    def kernel(self, kernel: st.Kernel, rebuild: str) -> None:
        arrays = self.kernel_buffers[kernel.name].items()
        params = [
            self.pointer(name, self.symbols("buffer", name), written, "restrict ") for name, written in arrays
        ]
        if self.layout.route == "buffer":
            params.append("__constant Arguments *args")
        else:
            params += [f"{self.type(p.dtype)} {self.symbols('param', p.name)}" for p in self.layout.params]
        by_address = {
            at.buffer for s in st.statements(kernel.body) if isinstance(s, st.Intrinsic) for at in s.places
        }
        self.describe(kernel)
        if not (self.module.registers and self.target.ptx):  # NVIDIA ignores a register cap beside this
            self.line(f"__attribute__((reqd_work_group_size({', '.join(map(str, kernel.group_shape))})))")
        with self.nested(
            f"__kernel void {self.symbols('function', kernel.name)}({', '.join(params) or 'void'})"
        ):
            for stmt in self.local_buffers(kernel):
                name = self.symbols.declare("buffer", stmt.buffer.name)
                lanes = max((at.lanes for at in self.module.aligned if at.buffer is stmt.buffer), default=1)
                # cp.async fills a whole 128-byte line at once only if the tile starts on one.
                align = max(
                    lanes * itemsize(stmt.buffer.dtype),
                    128 if self.target.ampere and stmt.buffer.name in self.module.pipelined else 16,
                )
                attribute = (
                    f" __attribute__((aligned({align})))"
                    if lanes > 1 or stmt.buffer in by_address or align > 16
                    else ""
                )
                self.line(f"__local {self.variable(name, stmt.buffer, None)[:-1]}{attribute};", stmt.steps)
            if rebuild:
                self.line(rebuild)
            self.grid(kernel, "get_group_id({number})", "get_local_id({number})")
            self.block(kernel.body)
        self.line()

    def definitions(self) -> None:
        if self.layout.route == "buffer":
            with self.nested("typedef struct", end="} Arguments;"):
                for param in self.layout.params:
                    self.line(f"{self.type(param.dtype)} {self.symbols('param', param.name)};")
            self.line()
        kind = rebuild = ""
        if self.module.record:
            kind, value = self.record(
                self.module.record, "self->", self.kernel_buffers[self.module.kernels[0].name]
            )
            rebuild = f"const {kind} self = {value};"
        for function in self.module.functions:
            self.function(function, kind)
        for kernel in self.module.kernels:
            self.kernel(kernel, rebuild)
