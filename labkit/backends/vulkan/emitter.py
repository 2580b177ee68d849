"""Prints a lowered module as WGSL.

WGSL has no type under 32 bits. Narrow values are held widened, and narrow arrays are packed in words.
"""

from __future__ import annotations

import numpy as np

from labkit.backends.emitter import Emitter, call
from labkit.errors import ScheduleError
from labkit.frontend.values import MATH
from labkit.ir import stmt as st
from labkit.ir.dtypes import INDEX, is_float, is_signed, itemsize
from labkit.ir.expr import Buffer, Const, Expr, Load, Name, Op, Param, is_op, walk
from labkit.ir.printer import ADD, ATOM, BITS, MUL, UNARY, Text, show, wrap
from labkit.ir.program import STATUS
from labkit.ir.symbol import Symbol

TYPES = {
    INDEX: "i32",
    "bool": "bool",
    "float16": "u32",
    "float32": "f32",
    "float64": "f64",
    "complex128": "vec4<u32>",
}
TYPES |= {f"{u}int{bits}": f"{u or 'i'}{max(bits, 32)}" for u in ("", "u") for bits in (8, 16, 32, 64)}
_SUFFIXES = {"i32": "i", "u32": "u", "i64": "li", "u64": "lu", "f32": "f", "f64": "lf"}
_NOT_FOR_FLOAT64 = (set(MATH) | {"power"}) - {"sqrt", "floor", "ceil", "trunc"}


def binding(position: int, writes_image: bool = False) -> int:
    """The binding of the array at `position` in a program. The buffer of scalars is binding 0."""
    return 2 * position + 1 + writes_image


class WgslEmitter(Emitter):
    forever = "loop"
    always_braces = True

    def type(self, dtype: str, lanes: int = 1) -> str:
        return f"vec{lanes}<{TYPES[dtype]}>" if lanes > 1 else TYPES[dtype]

    def literal(self, node: Const) -> Text:
        value, dtype = node.value, node.dtype
        if dtype == "bool":
            return str(bool(value)).lower(), ATOM
        if dtype == "complex128":
            return call("vec4<u32>", *(f"{word}u" for word in np.array([value]).view("uint32")))
        if dtype == "float16":
            return f"0x{value.view('uint16'):04x}u", ATOM
        if is_float(dtype) and not np.isfinite(value):
            return self.not_finite(int(np.float32(value).view("uint32")), dtype)
        suffix = "" if dtype == INDEX else _SUFFIXES[TYPES[dtype]]
        if not is_float(dtype) and value in (-(2**31), -(2**63)):
            return f"({value + 1}{suffix} - 1{suffix})", ATOM
        text = str(value) + suffix
        return text, UNARY if text.startswith("-") else ATOM

    def param(self, node: Param) -> str:
        return f"args.{self.symbols('param', node.name)}"

    def is_packed(self, buffer: Buffer) -> bool:
        return buffer.scope == "global" and itemsize(buffer.dtype) < 4

    def is_place(self, at: Load) -> bool:
        return super().is_place(at) and at.buffer.scope != "texture" and not self.is_packed(at.buffer)

    def one(self, indices: list[Text], lane: int) -> list[Text]:
        return [*indices[:-1], (f"{wrap(indices[-1], ADD)} + {lane}", ADD)] if lane else indices

    def read(self, at: Load, indices: list[Text]) -> Text:
        buffer, name = at.buffer, self.buffer_name(at.buffer)
        if buffer.scope == "texture":
            return call("textureLoad", name, call("vec2", indices[1], indices[0]), "0")
        if at.lanes > buffer.lanes:
            single = Load(buffer, at.args, 1)
            return call(f"vec{at.lanes}", *(self.read(single, self.one(indices, n)) for n in range(at.lanes)))
        if self.is_packed(buffer):
            return call(self.symbols("load", buffer.name), indices[0])
        return self.element(name, indices), ATOM

    def write(self, at: Load, indices: list[Text], value: Text) -> list[str]:
        buffer = at.buffer
        if buffer.scope == "texture":
            return [
                call(
                    "textureStore",
                    self.symbols("store", buffer.name),
                    call("vec2", indices[1], indices[0]),
                    value,
                )[0]
                + ";"
            ]
        if at.lanes > buffer.lanes:
            name, single = self.symbols.declare("name", Symbol("stored")), Load(buffer, at.args, 1)
            lanes = [
                self.write(single, self.one(indices, n), (f"{name}.{'xyzw'[n]}", ATOM))
                for n in range(at.lanes)
            ]
            return [f"let {name} = {value[0]};", *(text for (text,) in lanes)]
        if self.is_packed(buffer):
            return [call(self.symbols("store", buffer.name), indices[0], value)[0] + ";"]
        return [f"{self.read(at, indices)[0]} = {value[0]};"]

    def each_lane(self, node: Op, value: Text, name: str, body: str) -> Text:
        """Calls a helper that applies `body`, a scalar expression with {} in it, to every lane."""
        name += str(node.lanes) if node.lanes > 1 else ""
        lanes = [body.format(f"x.{letter}") for letter in "xyzw"[: node.lanes]]
        result = call(f"vec{node.lanes}", *lanes)[0] if node.lanes > 1 else body.format("x")
        source = self.type(node.args[0].dtype, node.lanes)
        self.prelude[name] = (
            f"fn {name}(x: {source}) -> {self.type(node.dtype, node.lanes)} {{ return {result}; }}"
        )
        return call(name, value)

    def operands(self, node: Op, args: list[Text]) -> list[Text]:
        """WGSL works out an operation on constants itself, and rejects one that wraps or is not finite."""
        first = node.args[0]
        if (
            node.reads
            or node.vars
            or node.op in ("broadcast", "pack", "lane", "where")
            or first.dtype == "bool"
        ):
            return args
        if node.dtype in (INDEX, "bool") or any(isinstance(part, Param) for part in walk(node)):
            return args
        if first.dtype == INDEX and 0 <= first.lo and first.hi < 128:
            return args
        kind = self.type(first.dtype, first.lanes)
        name = f"at_run_time_{TYPES[first.dtype]}" + (f"x{first.lanes}" if first.lanes > 1 else "")
        self.prelude[name] = f"fn {name}(x: {kind}) -> {kind} {{ return x; }}"
        return [call(name, args[0]), *args[1:]]

    def intrinsic(self, stmt: st.Intrinsic) -> str:
        status = self.symbols("buffer", STATUS)
        self.prelude[stmt.name] = f"""
// Once lavapipe has cut one loop short, it leaves every loop after one pass. This one should make two.
fn {stmt.name}(code: i32) {{
    var passes = 0;
    loop {{
        passes++;
        if (passes * passes > 1 + {status}[3]) {{ break; }}
    }}
    if (passes < 2) {{
        {status}[0] = 1;
        {status}[2] = code;
    }}
}}"""
        return call(stmt.name, *map(self.expr, stmt.values))[0] + ";"

    def not_finite(self, bits: int, dtype: str) -> Text:
        self.prelude["bits"] = (
            "// WGSL has no literal for infinity or NaN.\nfn from_bits(bits: u32) -> f32 { return "
            "bitcast<f32>(bits); }"
        )
        made = call("from_bits", f"0x{bits:08x}u")
        return made if dtype == "float32" else call("f64", made)

    def less_in_64_bits(self, lanes: int) -> str:
        name = "less_i64" + (f"x{lanes}" if lanes > 1 else "")
        signed, unsigned = self.type("int64", lanes), self.type("uint64", lanes)
        self.prelude[name] = f"""
// a < b. Mesa 22 gets the signed test wrong between a constant and a widened i32.
fn {name}(a: {signed}, b: {signed}) -> {self.type("bool", lanes)} {{
    let sign = {unsigned}(1lu << 63u);
    return ({unsigned}(a) ^ sign) < ({unsigned}(b) ^ sign);
}}"""
        return name

    def special(self, node: Op, args: list[Text]) -> Text | None:
        kind = self.type(node.dtype, node.lanes)
        if node.dtype == "float64" and node.op in _NOT_FOR_FLOAT64:
            raise ScheduleError(
                f"Vulkan has no float64 {node.op}. Convert with .astype('float32'), or use OpenCL."
            )
        match node.op:
            case "where":
                return call("select", args[2], args[1], args[0])
            case "cast" if node.dtype != INDEX and itemsize(node.dtype) < 4:
                return call("extractBits", call(kind, args[0]), "0u", f"{8 * itemsize(node.dtype)}u")
            case "cast" if (TYPES[node.args[0].dtype], TYPES[node.dtype]) in (("u32", "i64"), ("i32", "u64")):
                # wgpu extends by the sign of the result's type, where numpy goes by the source's.
                return call(
                    kind, call(self.type("uint64" if is_signed(node.dtype) else "int64", node.lanes), *args)
                )
            case "less" if node.args[0].dtype == "int64":
                return call(self.less_in_64_bits(node.lanes), *args)
            case "less_equal" if node.args[0].dtype == "int64":
                return "!" + call(self.less_in_64_bits(node.lanes), *args[::-1])[0], UNARY
            case "cast" | "broadcast" | "pack":
                return call(kind, *args)
            case "lane":
                return f"{wrap(args[0], ATOM)}[{args[1][0]}]", ATOM
            case "from_half":
                return self.each_lane(node, args[0], "from_half", "unpack2x16float({}).x")
            case "to_half" | "exactly_half":
                return self.each_lane(node, args[0], "to_half", "pack2x16float(vec2({}, 0.0))")
            case "absolute":
                return call("abs", *args)
            case "log10":
                return f"log({args[0][0]}) * {1 / np.log(10)}", MUL
            case "fmod":
                nan = self.not_finite(0x7FC00000, node.dtype)[0]
                largest = self.literal(Const(np.finfo(node.dtype).max, node.dtype))[0]
                self.prelude[f"fmod_{kind}"] = f"""
// WGSL's % rounds a quotient. In long division by doubles of b, every step is exact.
fn fmod_{kind}(a: {kind}, b: {kind}) -> {kind} {{
    var rest = abs(a);
    var part = abs(b);
    if (rest < part) {{ return a; }}
    if (!(part > 0 && rest <= {largest})) {{ return {nan}; }}
    while (part <= rest * 0.5) {{ part *= 2; }}
    while (part >= abs(b)) {{
        if (rest >= part) {{ rest -= part; }}
        part *= 0.5;
    }}
    return select(rest, -rest, a < 0);
}}"""
                return call(f"fmod_{kind}", *args)
            case "copysign":  # only ever of zero
                return call("select", args[0], f"-{args[0][0]}", f"({wrap(args[1], ADD)} < 0)")
            case "power":
                name = f"power_of{node.lanes if node.lanes > 1 else ''}"
                self.prelude[name] = f"""
// WGSL's pow is undefined for a base that is not positive.
fn {name}(x: {kind}, y: {kind}) -> {kind} {{
    let size = select(pow(abs(x), y), {kind}(1), y == {kind}(0));
    return select(size, -size, (x < {kind}(0)) & (abs(y % 2) == {kind}(1)));
}}"""
                return call(name, *args)
            case "left_shift" | "right_shift":
                symbol = "<<" if node.op == "left_shift" else ">>"
                plain = node.args[1].args[0] if is_op(node.args[1], "broadcast") else node.args[1]
                count = f"{int(plain.value) % 64}u" if isinstance(plain, Const) else args[1]
                return (
                    f"({wrap(args[0], UNARY)} {symbol} {call(self.type('uint32', node.lanes), count)[0]})",
                    ATOM,
                )
            case "bitwise_and" | "bitwise_or" if node.dtype == "bool" and node.lanes > 1:
                return (
                    f"{wrap(args[0], UNARY)} {'&' if node.op == 'bitwise_and' else '|'} "
                    f"{wrap(args[1], UNARY)}",
                    BITS,
                )
            case "checked":
                wide = "i64" if itemsize(node.args[0].dtype) == 8 and node.args[0].dtype != INDEX else "i32"
                status = self.symbols("buffer", STATUS)
                inside = "at >= -extent && at < extent"
                if wide == "i64":  # tested in 32 bits, for the same fault as in less_in_64_bits
                    inside = "at == i64(i32(at)) && i32(at) >= -extent && i32(at) < extent"
                self.prelude[f"checked_{wide}"] = f"""
// An index that only run time can vouch for. A bad one is reported, and element 0 stands in for it.
fn checked_{wide}(at: {wide}, extent: i32) -> i32 {{
    if ({inside}) {{
        return i32(at) + select(0, extent, at < 0);
    }}
    {status}[0] = 1;
    {status}[1] = i32(at);
    {status}[2] = extent;
    return 0;
}}"""
                most = {"uint32": "0x7fffffffu", "uint64": "0x7ffffffflu"}.get(node.args[0].dtype)
                at = call("min", args[0], most) if most else args[0]
                return call(f"checked_{wide}", call(wide, at), args[1])
        return None

    def constant(self, name: str, node: Expr, value: str) -> str:
        return f"let {name} = {value};"

    def variable(self, name: str, buffer: Buffer, value: str | None) -> str:
        kind = self.type(buffer.dtype, buffer.lanes)
        for extent in reversed(buffer.shape):
            kind = f"array<{kind}, {max(int(show(extent)), 1)}>"
        return f"var {name}: {kind}{f' = {value}' if value else ''};"

    def loop_header(self, name: str, stop: str, loop: st.For) -> list[str]:
        return [f"for (var {name} = 0; {name} < {stop}; {name}++)"]

    def barrier(self, kind: str) -> str:
        return "workgroupBarrier();"

    def discard(self, value: Expr) -> str:
        return ("" if value.dtype == "void" else "_ = ") + super().discard(value)

    def image(self, position: int, array: st.Argument) -> None:
        name = array.buffer.name
        if any(buffers.get(name) is False for buffers in self.kernel_buffers.values()):
            self.line(
                f"@group(0) @binding({binding(position)}) var {self.symbols('buffer', name)}: "
                "texture_2d<f32>;"
            )
        if array.role != "input":
            symbol, texel = (
                self.symbols.declare("store", name, f"{name}_out"),
                f"rgba{8 * itemsize(array.dtype)}float",
            )
            self.line(
                f"@group(0) @binding({binding(position, True)}) var {symbol}: texture_storage_2d<{texel}, "
                "write>;"
            )

    def storage(self, position: int, buffer: Buffer, written: bool) -> None:
        name, packed = self.symbols("buffer", buffer.name), self.is_packed(buffer)
        kind = ("atomic<u32>" if written else "u32") if packed else self.type(buffer.dtype, buffer.lanes)
        self.line(
            f"@group(0) @binding({binding(position)}) var<storage, {'read_write' if written else 'read'}> "
            f"{name}: array<{kind}>;"
        )
        if not packed:
            return
        bits, own = 8 * itemsize(buffer.dtype), TYPES[buffer.dtype]
        word, shift = f"{name}[at_ / {32 // bits}]", f"u32(at_ % {32 // bits}) * {bits}u"
        value = f"atomicLoad(&{word})" if written else word
        value = f"i32({value})" if is_signed(buffer.dtype) else value
        load = self.symbols.declare("load", buffer.name, f"load_{buffer.name}")
        self.line(f"fn {load}(at_: i32) -> {own} {{ return extractBits({value}, {shift}, {bits}u); }}")
        if written:
            with self.nested(
                f"fn {self.symbols.declare('store', buffer.name, f'store_{buffer.name}')}(at_: i32, x_: "
                f"{own})"
            ):
                self.line(f"atomicAnd(&{word}, ~({2**bits - 1}u << ({shift})));")
                self.line(f"atomicOr(&{word}, (u32(x_) & {2**bits - 1}u) << ({shift}));")

    def definitions(self) -> None:
        if self.module.wide:
            raise ScheduleError(
                "Vulkan kernels index with 32 bits, and this one needs more. Use an OpenCL device."
            )
        if self.layout.params:
            with self.nested("struct Arguments"):
                for param in self.layout.params:
                    self.line(f"{self.symbols('param', param.name)}: {self.type(param.dtype)},")
            direct = self.layout.route == "direct"
            self.line(
                "var<immediate> args: Arguments;"
                if direct
                else "@group(0) @binding(0) var<uniform> args: Arguments;"
            )
        for position, (name, buffer) in enumerate(self.buffers.items()):
            if buffer.scope == "texture":
                self.image(position, self.module.arrays[position])
            else:
                self.storage(
                    position, buffer, any(buffers.get(name) for buffers in self.kernel_buffers.values())
                )
        for stmt in (stmt for kernel in self.module.kernels for stmt in self.local_buffers(kernel)):
            text = self.variable(self.symbols.declare("buffer", stmt.buffer.name), stmt.buffer, None)
            self.line("var<workgroup>" + text.removeprefix("var"), stmt.steps)
        self.line()
        for function in self.module.functions:
            self.comment(function.comment)
            with self.symbols.scope():
                names = [
                    self.symbols.declare("name" if isinstance(p, Name) else "loop", p.name)
                    for p in function.params
                ]
                params = ", ".join(
                    f"{name}: {self.type(p.dtype)}" for name, p in zip(names, function.params, strict=True)
                )
                returns = f" -> {self.type(function.returns)}" if function.returns else ""
                with self.nested(f"fn {self.symbols('function', function.name)}({params}){returns}"):
                    self.block(function.body)
            self.line()
        for kernel in self.module.kernels:
            self.describe(kernel)
            self.line(f"@compute @workgroup_size({', '.join(map(str, kernel.group_shape))})")
            ids = (
                "@builtin(workgroup_id) group_id: vec3<u32>, @builtin(local_invocation_id) local_id: "
                "vec3<u32>"
            )
            with self.nested(f"fn {self.symbols('function', kernel.name)}({ids})"):
                self.grid(kernel, "i32(group_id.{letter})", "i32(local_id.{letter})")
                self.block(kernel.body)
            self.line()
