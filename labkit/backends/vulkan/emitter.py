"""Prints a lowered module as WGSL.

WGSL has no type under 32 bits. Narrow values are held widened, and narrow arrays are packed in words.
"""

from __future__ import annotations

import hashlib
from functools import partial

import numpy as np

from labkit.backends.emitter import Emitter, call, element
from labkit.backends.vulkan.helpers import HELPERS
from labkit.ir import stmt as st
from labkit.ir.dtypes import HALVES, INDEX, is_float, is_signed, itemsize
from labkit.ir.effects import STATUS, atomics
from labkit.ir.expr import Buffer, Const, Expr, Load, Op, Param, const, is_op, walk
from labkit.ir.printer import ADD, ATOM, BITS, MUL, UNARY, Text, wrap
from labkit.ir.program import NO_ELEMENTS
from labkit.ir.symbol import Symbol
from labkit.ir.target import Target

TYPES = {
    INDEX: "i32",
    "bool": "bool",
    **dict.fromkeys(HALVES, "u32"),
    "float32": "f32",
    "float64": "f64",
    "complex128": "vec4<u32>",
}
TYPES |= {f"{u}int{bits}": f"{u or 'i'}{max(bits, 32)}" for u in ("", "u") for bits in (8, 16, 32, 64)}
_SUFFIXES = {"i32": "i", "u32": "u", "i64": "li", "u64": "lu", "f32": "f", "f64": "lf"}
_FUNCTIONS = {"absolute": "abs", "rint": "round", "rsqrt": "inverseSqrt"}
_IDS = {axis: f"i32(group_id.{letter})" for axis, letter in zip(st.GROUP_AXES, "xyz", strict=True)}
_IDS |= {axis: f"i32(local_id.{letter})" for axis, letter in zip(st.LOCAL_AXES, "xyz", strict=True)}


def binding(position: int, writes_image: bool = False) -> int:
    """The binding of the array at `position` in a program. The buffer of scalars is binding 0."""
    return 2 * position + 1 + writes_image


def _signed(wide: str, dtype: str, value: Text) -> Text:
    """An index in a signed type. One that is too large for it stays too large for any array."""
    most = {"uint32": "0x7fffffffu", "uint64": "0x7ffffffflu"}.get(dtype)
    value = call("min", value, most) if most else value
    return value if TYPES[dtype] == TYPES[wide] else call(TYPES[wide], value)


def _bits(dtype: str) -> str:
    return f"u{8 * itemsize(dtype)}" if is_float(dtype) else TYPES[dtype]


class WgslEmitter(Emitter):
    helpers = HELPERS
    forever = "loop"
    always_braces = True

    def __init__(self, module: st.Module, target: Target) -> None:
        super().__init__(module, target)
        # Every access to such an array must be atomic, and floats are kept as their bits.
        self.updated = {stmt.to.buffer for stmt in atomics(module.everything)}

    def element_type(self, buffer: Buffer) -> str:
        if buffer not in self.updated:
            return self.type(buffer.dtype, buffer.lanes)
        return f"atomic<{_bits(buffer.dtype)}>"

    def type(self, dtype: str, lanes: int = 1) -> str:
        return f"vec{lanes}<{TYPES[dtype]}>" if lanes > 1 else TYPES[dtype]

    def literal(self, node: Const) -> Text:
        value, dtype = node.value, node.dtype
        if dtype == "bool":
            return str(bool(value)).lower(), ATOM
        if dtype == "complex128":
            return call("vec4<u32>", *(f"{word}u" for word in np.array([value]).view("uint32")))
        if dtype in HALVES:
            return f"0x{value.view('uint16'):04x}u", ATOM
        if is_float(dtype) and not np.isfinite(value):
            made = call(self.helper("from_bits"), f"0x{np.float32(value).view('uint32'):08x}u")
            return made if dtype == "float32" else call("f64", made)
        suffix = "" if dtype == INDEX else _SUFFIXES[TYPES[dtype]]
        if dtype == "int64" and value == -(2**63):
            return call("i64", f"{value + 1} - 1")
        if not is_float(dtype) and value == -(2**31):
            return f"({value + 1}{suffix} - 1{suffix})", ATOM
        text = str(value) + suffix
        return text, UNARY if text.startswith("-") else ATOM

    def param(self, node: Param) -> str:
        return f"args.{self.symbols('param', node.name)}"

    def is_packed(self, buffer: Buffer) -> bool:
        return buffer.scope == "global" and itemsize(buffer.dtype) < 4

    def place(self, at: Load, indices: list[Text]) -> Text | None:
        if at.lanes > at.buffer.lanes or self.is_packed(at.buffer) or at.buffer in self.updated:
            return None
        return element(self.symbols("buffer", at.buffer.name), indices), ATOM

    def lanes(self, at: Load, indices: list[Text]) -> list[tuple[Load, list[Text]]]:
        """A vector in an array of scalars is reached one lane at a time."""
        later = ([*indices[:-1], (f"{wrap(indices[-1], ADD)} + {n}", ADD)] for n in range(1, at.lanes))
        return [(Load(at.buffer, at.args), own) for own in (indices, *later)]

    def read(self, at: Load, indices: list[Text]) -> Text:
        if at.buffer.scope == "texture":
            texel = call("vec2", indices[1], indices[0])
            return call("textureLoad", self.symbols("buffer", at.buffer.name), texel, "0")
        if at.lanes > 1:
            lanes = (self.place(*one) or self.read(*one) for one in self.lanes(at, indices))
            return call(f"vec{at.lanes}", *lanes)
        if at.buffer in self.updated:
            bits = call("atomicLoad", self.address(at, indices))
            return call(f"bitcast<{TYPES[at.dtype]}>", bits) if is_float(at.dtype) else bits
        return call(self.symbols("load", at.buffer.name), indices[0])

    def address(self, at: Load, indices: list[Text]) -> str:
        return "&" + element(self.symbols("buffer", at.buffer.name), indices)

    def atomic(self, stmt: st.Atomic, indices: list[Text], value: Text) -> str:
        at, op = stmt.to, stmt.op[:3]
        if not is_float(at.dtype):
            return call(f"atomic{op.capitalize()}", self.address(at, indices), value)[0]
        array, own = self.symbols("buffer", at.buffer.name), [f"at{n}_" for n in range(len(indices))]
        name = self.helper(
            "compare_and_swap",
            at.dtype,
            prefix=f"atomic_{op}_{array.rstrip('_')}",
            indices="".join(f"{index}: i32, " for index in own),
            place=element(array, [(index, ATOM) for index in own]),
            bits=_bits(at.dtype),
            combined="old_ + x_" if op == "add" else f"{self.extreme(stmt.op, at.dtype)}(old_, x_)",
        )
        return call(name, *indices, value)[0]

    def write(self, at: Load, indices: list[Text], value: Expr) -> list[str]:
        def scalar(to: Load, own: list[Text], text: str) -> str:
            if place := self.place(to, own):
                return f"{place[0]} = {text}"
            if to.buffer in self.updated:
                bits = f"bitcast<{_bits(to.dtype)}>({text})" if is_float(to.dtype) else text
                return call("atomicStore", self.address(to, own), bits)[0]
            return call(self.symbols("store", to.buffer.name), own[0], text)[0]

        text = self.expr(value)[0]
        if at.buffer.scope == "texture":
            texel = call("vec2", indices[1], indices[0])
            return [call("textureStore", self.symbols("store", at.buffer.name), texel, text)[0]]
        if at.lanes == 1:
            return [scalar(at, indices, text)]
        name = self.symbols.declare("value", Symbol("stored"))
        lanes = zip(self.lanes(at, indices), "xyzw", strict=False)
        return [f"let {name} = {text}", *(scalar(*one, f"{name}.{letter}") for one, letter in lanes)]

    def on_bits(self, key: str, lanes: int, **fields: str) -> str:
        """A helper that works on the bits of floats."""
        return self.helper(key, "float32", lanes, bits=self.type("uint32", lanes), **fields)

    def half(self, key: str, form: str, lanes: int, value: Text) -> Text:
        each = ",\n        ".join(form.format(f"x.{letter}") for letter in "xyzw"[:lanes])
        result = f"vec{lanes}({each})" if lanes > 1 else form.format("x")
        return call(self.on_bits(key, lanes, lanes_of_x=result), value)

    def reporting(self, key: str, dtype: str = "float32") -> str:
        """A helper that may report a fault."""
        status = self.symbols("buffer", STATUS.buffer.name)
        self.helper("report_fault", status=status)
        return self.helper(key, dtype, status=status, no_elements=NO_ELEMENTS, sign=8 * itemsize(dtype) - 1)

    def operands(self, node: Op, args: list[Text]) -> list[Text]:
        first = node.args[0]
        if node.reads or node.vars or node.op in ("broadcast", "pack", "lane", "where"):
            return args
        if "bool" in (first.dtype, node.dtype) or node.dtype == INDEX:
            return args
        if any(isinstance(part, Param) for part in walk(node)):
            return args
        if first.dtype == INDEX and 0 <= first.lo and first.hi < 128:
            return args
        return [call(self.helper("at_run_time", first.dtype, first.lanes), args[0]), *args[1:]]

    def intrinsic(self, stmt: st.Intrinsic) -> str:
        return call(self.reporting(stmt.name), *map(self.expr, stmt.values))[0]

    def is_nan(self, dtype: str, lanes: int) -> str:
        wide = itemsize(dtype) == 8
        types = {"mask": "bool", "bits": "uint64" if wide else "uint32", "count": "uint32"}
        fields = {field: self.type(kind, lanes) for field, kind in types.items()}
        return self.helper(
            "is_nan", dtype, lanes, infinity="0xffe0000000000000lu" if wide else "0xff000000u", **fields
        )

    def extreme(self, op: str, dtype: str, lanes: int = 1) -> str:
        return self.helper(op, dtype, lanes, is_nan=self.is_nan(dtype, lanes))

    def less_in_64_bits(self, lanes: int, a: Text, b: Text) -> Text:
        mask, unsigned = self.type("bool", lanes), self.type("uint64", lanes)
        return call(self.helper("less", "int64", lanes, mask=mask, unsigned=unsigned), a, b)

    def special(self, node: Op, args: list[Text]) -> Text | None:
        kind = self.type(node.dtype, node.lanes)
        match node.op:
            case "where":
                return call("select", args[2], args[1], args[0])
            case "cast" if node.dtype != INDEX and itemsize(node.dtype) < 4:
                return call("extractBits", call(kind, args[0]), "0u", f"{8 * itemsize(node.dtype)}u")
            case "cast" if (TYPES[node.args[0].dtype], TYPES[node.dtype]) in (("u32", "i64"), ("i32", "u64")):
                # wgpu extends by the sign of the result's type, where numpy goes by the source's.
                widened = self.type("uint64" if is_signed(node.dtype) else "int64", node.lanes)
                return call(kind, call(widened, *args))
            case "equal" | "not_equal" if node.args[0] is node.args[1] and is_float(node.args[0].dtype):
                test = call(self.is_nan(node.args[0].dtype, node.lanes), args[0])
                return (f"!{test[0]}", UNARY) if node.op == "equal" else test
            case "not_equal" if is_float(node.args[0].dtype):  # wgpu's != is false beside a NaN
                return f"!({wrap(args[0], ADD)} == {wrap(args[1], ADD)})", UNARY
            case "less" if node.args[0].dtype == "int64":
                return self.less_in_64_bits(node.lanes, *args)
            case "less_equal" if node.args[0].dtype == "int64":
                return "!" + self.less_in_64_bits(node.lanes, *args[::-1])[0], UNARY
            case "cast" | "broadcast" | "pack":
                return call(kind, *args)
            case "lane":
                return f"{wrap(args[0], ATOM)}[{args[1][0]}]", ATOM
            case "view":
                return (
                    args[0]
                    if TYPES[node.dtype] == TYPES[node.args[0].dtype]
                    else call(f"bitcast<{kind}>", *args)
                )
            case "from_half" if node.args[0].dtype == "bfloat16":
                return call(self.on_bits("from_bfloat", node.lanes), *args)
            case "round_half" | "to_half" if node.dtype != "float16":
                name = self.on_bits("round_bfloat", node.lanes)
                if node.op == "to_half":
                    name = self.on_bits("to_bfloat", node.lanes, rounded=name)
                return call(name, *args)
            case "erf" | "log1p" | "expm1":
                return call(self.helper(f"{node.op}_of", lanes=node.lanes), *args)
            case "from_half":
                return self.half("from_half", "unpack2x16float({}).x", node.lanes, args[0])
            case "to_half" | "exactly_half":
                value = (
                    call(self.on_bits("round_half", node.lanes), *args) if node.op == "to_half" else args[0]
                )
                return self.half("to_half", "pack2x16float(vec2({}, 0.0))", node.lanes, value)
            case op if op in _FUNCTIONS:
                return call(_FUNCTIONS[op], *args)
            case "log10":
                return f"log({args[0][0]}) * {1 / np.log(10)}", MUL
            case "fmod":
                nan = self.literal(const(np.nan, node.dtype))[0]
                largest = self.literal(const(np.finfo(node.dtype).max, node.dtype))[0]
                return call(self.helper("exact_fmod", node.dtype, nan=nan, largest=largest), *args)
            case "copysign":  # only ever of zero
                return call("select", args[0], f"-{args[0][0]}", f"({wrap(args[1], ADD)} < 0)")
            case "power":
                return call(self.helper("power_of", lanes=node.lanes), *args)
            case "left_shift" | "right_shift":
                symbol = "<<" if node.op == "left_shift" else ">>"
                plain = node.args[1].args[0] if is_op(node.args[1], "broadcast") else node.args[1]
                count = f"{int(plain.value) % 64}u" if isinstance(plain, Const) else args[1]
                unsigned = call(self.type("uint32", node.lanes), count)[0]
                return f"({wrap(args[0], UNARY)} {symbol} {unsigned})", ATOM
            case "bitwise_and" | "bitwise_or" if node.dtype == "bool" and node.lanes > 1:
                symbol = "&" if node.op == "bitwise_and" else "|"
                return f"{wrap(args[0], UNARY)} {symbol} {wrap(args[1], UNARY)}", BITS
            case "shuffle_xor" if node.dtype == "bool":
                return call("bool", call("subgroupShuffleXor", call("u32", args[0]), call("u32", args[1])))
            case "shuffle_xor":
                return call("subgroupShuffleXor", args[0], call("u32", args[1]))
            case "checked" | "checked_run":
                given = [arg.dtype for arg in node.args[: 1 if node.op == "checked" else 2]]
                wide = "int64" if any(itemsize(dtype) == 8 and dtype != INDEX for dtype in given) else "int32"
                name = self.reporting("checked_index" if node.op == "checked" else node.op, wide)
                return call(name, *map(partial(_signed, wide), given, args), *args[len(given) :])
        return None

    def constant(self, name: str, node: Expr) -> str:
        return f"let {name}"

    def variable(self, buffer: Buffer) -> str:
        name, kind = self.symbols.declare("buffer", buffer.name), self.element_type(buffer)
        for extent in reversed(buffer.shape):
            kind = f"array<{kind}, {max(int(extent.hi), 1)}>"
        return f"var{'<workgroup>' * (buffer.scope == 'local')} {name}: {kind}"

    def counter(self, name: str) -> str:
        return f"var {name}"

    def barrier(self, stmt: st.Barrier) -> str:
        return "storageBarrier(); " * stmt.fences_global + "workgroupBarrier()"

    def discard(self, value: Expr) -> str:
        return ("" if value.dtype == "void" else "_ = ") + super().discard(value)

    def bound(self, number: int, declaration: str) -> None:
        self.line(f"@group(0) @binding({number}) {declaration};")

    def image(self, position: int, array: st.ArrayArgument, is_read: bool) -> None:
        name = array.buffer.name
        if is_read:
            self.bound(binding(position), f"var {self.symbols('buffer', name)}: texture_2d<f32>")
        if array.role != "input":
            kind = f"texture_storage_2d<rgba{8 * itemsize(array.dtype)}float, write>"
            out = self.symbols.declare("store", name, f"{name}_out")
            self.bound(binding(position, True), f"var {out}: {kind}")

    def storage(self, position: int, buffer: Buffer, written: bool) -> None:
        name, packed = self.symbols("buffer", buffer.name), self.is_packed(buffer)
        kind = ("atomic<u32>" if written else "u32") if packed else self.element_type(buffer)
        access = "read_write" if written else "read"
        self.bound(binding(position), f"var<storage, {access}> {name}: array<{kind}>")
        if not packed:
            return
        bits, own = 8 * itemsize(buffer.dtype), TYPES[buffer.dtype]
        word, shift = f"{name}[at_ / {32 // bits}]", f"u32(at_ % {32 // bits}) * {bits}u"
        value = f"atomicLoad(&{word})" if written else word
        value = f"i32({value})" if is_signed(buffer.dtype) else value
        load = self.symbols.declare("load", buffer.name, f"load_{buffer.name}")
        self.line(f"fn {load}(at_: i32) -> {own} {{ return extractBits({value}, {shift}, {bits}u); }}")
        if written:
            store = self.symbols.declare("store", buffer.name, f"store_{buffer.name}")
            with self.nested(f"fn {store}(at_: i32, x_: {own})"):
                self.line(f"atomicAnd(&{word}, ~({2**bits - 1}u << ({shift})));")
                self.line(f"atomicOr(&{word}, (u32(x_) & {2**bits - 1}u) << ({shift}));")

    def bound_tables(self) -> tuple[bytes, ...]:
        """A `const` array is copied wherever it is indexed, and lavapipe takes minutes to compile that."""
        return tuple(values.tobytes() for values in self.tables.values())

    def definitions(self) -> None:
        module = self.module
        if module.scalars:
            with self.nested("struct Arguments"):
                for param in module.params:
                    self.line(f"{self.symbols('param', param.name)}: {self.type(param.dtype)},")
            space = "var<immediate>" if module.route == "direct" else "@group(0) @binding(0) var<uniform>"
            self.line(f"{space} args: Arguments;")
        uses = {use for kernel in module.kernels for use in kernel.arrays}
        for position, array in enumerate(module.arrays):
            if array.packing:
                self.image(position, array, (array.buffer, False) in uses)
            else:
                self.storage(position, array.buffer, (array.buffer, True) in uses)
        for position, (buffer, values) in enumerate(self.tables.items(), len(module.arrays)):
            # Builds and measurements are filed by their source, so it must tell one table from another.
            digest = hashlib.sha256(values.tobytes()).hexdigest()[:16]
            self.comment(f"A table of {len(values)} elements, which is bound with the kernel ({digest}).")
            self.storage(position, buffer, False)
        for stmt in st.declarations(module.everything, "local"):
            self.line(f"{self.variable(stmt.buffer)};", stmt.steps)
        self.line()
        for function in module.functions:
            self.comment(function.comment)
            with self.symbols.scope():
                params = (
                    f"{self.symbols.declare('value', p.name)}: {self.type(p.dtype)}" for p in function.params
                )
                returns = f" -> {self.type(function.returns)}" if function.returns else ""
                name = self.symbols("function", function.name)
                with self.nested(f"fn {name}({', '.join(params)}){returns}"):
                    self.block(function.body)
            self.line()
        ids = "@builtin(workgroup_id) group_id: vec3<u32>, @builtin(local_invocation_id) local_id: vec3<u32>"
        for kernel in module.kernels:
            self.describe(kernel)
            self.line(f"@compute @workgroup_size({', '.join(map(str, kernel.group_shape))})")
            with self.nested(f"fn {self.symbols('function', kernel.name)}({ids})"):
                self.grid(kernel, _IDS)
                self.block(kernel.body)
            self.line()
