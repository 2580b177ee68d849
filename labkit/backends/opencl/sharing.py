"""How work-items share values in OpenCL C: atomics, and shuffles within a sub-group."""

from __future__ import annotations

from labkit.backends.emitter import Emitter, call
from labkit.ir.dtypes import is_float, itemsize
from labkit.ir.printer import UNARY, Text
from labkit.ir.stmt import Atomic

HELPERS = {
    "compare_and_swap": """
// An atomic on floats: it tries again whenever another work-item has changed the element meanwhile.
$type $name(volatile __$scope $type *at, $type x) {
    $bits seen = 0, before;
    do {
        before = seen;
        seen = $swap((volatile __$scope $bits *)at, before, as_$bits($combined));
    } while (seen != before);
    return as_$type(before);
}""",
    "float_atomic": """
// NVIDIA adds floats atomically with one instruction.
inline $type $name(__$scope $type *at, $type x) {
    $type old;
    __asm__ volatile("atom.$space.add.f$size %0, [%1], %2;" : "=$letter"(old) : $address, "$letter"(x) : "memory");
    return old;
}""",
    "shuffle_bits": """
// What another work-item of this warp holds: the one whose number differs from ours in the bits of `flip`.
inline uint shuffle_xor(uint x, int flip) {
    __asm__ volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, 0xffffffff;" : "+r"(x) : "r"(flip));
    return x;
}""",
    "shuffle_words": """
// A shuffle moves 32 bits, so this takes two.
$type $name($type x, int flip) {
    return as_$type((uint2)(shuffle_xor(as_uint2(x).x, flip), shuffle_xor(as_uint2(x).y, flip)));
}""",
}


def shuffle(emitter: Emitter, extensions: dict[str, str], dtype: str, value: Text, flip: Text) -> Text:
    if not emitter.target.ptx:
        extensions["cl_khr_subgroups"] = ""
        return call("sub_group_shuffle_xor", call("(int)", value) if dtype == "bool" else value, flip)
    emitter.helper("shuffle_bits")
    if itemsize(dtype) == 8:
        return call(emitter.helper("shuffle_words", dtype, prefix="shuffle_xor"), value, flip)
    if dtype == "float32":
        return call("as_float", call("shuffle_xor", call("as_uint", value), flip))
    return f"({emitter.type(dtype)}){call('shuffle_xor', value, flip)[0]}", UNARY


def atomic(emitter: Emitter, extensions: dict[str, str], stmt: Atomic) -> str:
    """The function to call."""
    dtype, scope, op = stmt.to.dtype, stmt.to.buffer.scope, stmt.op[:3]
    wide = itemsize(dtype) == 8
    family, fields = "atom" if wide else "atomic", {"prefix": f"atomic_{op}_{scope}", "scope": scope}
    native = is_float(dtype) and op == "add" and emitter.target.ptx >= 60
    if wide and not native:
        level = "base" if op == "add" or is_float(dtype) else "extended"
        extensions[f"cl_khr_int64_{level}_atomics"] = ""
    if not is_float(dtype):
        return f"{family}_{op}"
    if native:
        fields |= {"size": "64", "letter": "d"} if wide else {"size": "32", "letter": "f"}
        fields["space"] = "shared" if scope == "local" else scope
        fields["address"] = '"r"((uint)(size_t)at)' if scope == "local" else '"l"((ulong)at)'
        return emitter.helper("float_atomic", dtype, 1, **fields)
    old = f"as_{emitter.type(dtype)}(before)"
    fields["combined"] = f"{old} + x" if op == "add" else f"{emitter.helper(stmt.op, dtype)}({old}, x)"
    fields |= {"bits": "ulong" if wide else "uint", "swap": f"{family}_cmpxchg"}
    emitter.prelude["compare_and_swap"] = emitter.prelude.pop("compare_and_swap", {})  # after what it calls
    return emitter.helper("compare_and_swap", dtype, 1, **fields)
