"""Prints the operations on floats that need helpers: those on 16-bit floats, and erf."""

from __future__ import annotations

from collections.abc import Callable

from labkit.backends import polynomials as poly
from labkit.backends.emitter import Emitter, call
from labkit.backends.lines import INDENT
from labkit.ir.expr import Op
from labkit.ir.printer import Text

Converter = Callable[[str, int], str]  # from a type and its lanes, to what converts a value to them
_REACH = poly.literal(poly.ERF_REACH)

_PAIR = """
// Rounds two floats to {dtype} with one instruction, and gives the bits of both.
inline uint {name}(float low, float high) {{
    uint bits;
    __asm__("cvt.rn.{ptx}.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}}"""

FLOAT_HELPERS = {
    "from_half": """
// float16 is held as its bits, which needs no extension.
$type $name(ushort$n bits) { return vload_half$n(0, (const half *)&bits); }""",
    "to_half": """
// Rounds to float16, and gives its bits.
ushort$n $name($type x) { ushort$n bits; vstore_half$n(x, 0, (half *)&bits); return bits; }""",
    "from_bfloat": """
// bfloat16 is held as its bits, which are the upper half of a float's.
$type $name(ushort$n bits) { return as_$type($widened); }""",
    "round_bfloat": """
// The nearest float that bfloat16 holds. Ties go to the even one, and NaN stays NaN.
$type $name($type x) {
    const uint$n bits = as_uint$n(x), rounded = bits + 0x7fffu + (bits >> 16 & 1u);
    return as_$type((x == x ? rounded : bits | 0x400000u) & 0xffff0000u);
}""",
    "to_bfloat": """
// Rounds to bfloat16, and gives its bits.
ushort$n $name($type x) { return $narrow; }""",
    "bfloat_pair": _PAIR.format(dtype="bfloat16", name="bfloat_pair", ptx="bf16x2"),
    "half_pair": _PAIR.format(dtype="float16", name="half_pair", ptx="f16x2"),
    "bits_pair": """
// Two 16-bit floats in one word.
inline uint bits_pair(ushort low, ushort high) { return as_uint((ushort2)(low, high)); }""",
    "to_half_ptx": """
// Rounds to float16, and gives its bits.
ushort$n $name($type x) { return $narrow; }""",
    "round_bfloat_ptx": """
// The nearest float that bfloat16 holds.
$type $name($type x) { return as_$type((uint$n)($lanes_of_x)); }""",
    "rational_erf": f"""
// erf, as a ratio of polynomials. It is quicker than the driver's.
$type $name($type x) {{
    #pragma OPENCL FP_CONTRACT ON
    const $type s = x * x < {_REACH} ? x * x : {_REACH};
    $type above = {poly.literal(poly.ERF_ABOVE[-1])}, below = {poly.literal(poly.ERF_BELOW[-1])};
    {poly.horner("above", "s", poly.ERF_ABOVE)}
    {poly.horner("below", "s", poly.ERF_BELOW)}
    const $type y = x * above / below;
    return y > 1.0f ? 1.0f : y < -1.0f ? -1.0f : y;
}}""",
    "rational_erf_ptx": f"""
// erf, as a ratio of polynomials. It takes fewer instructions than the driver's.
inline float rational_erf(float x) {{
    const float s = fmin(x * x, {_REACH});
    float above = {poly.literal(poly.ERF_ABOVE[-1])}, below = {poly.literal(poly.ERF_BELOW[-1])};
    {poly.horner("above", "s", poly.ERF_ABOVE, "fma({}, {}, {})")}
    {poly.horner("below", "s", poly.ERF_BELOW, "fma({}, {}, {})")}
    __asm__("rcp.approx.ftz.f32 %0, %0;" : "+f"(below));
    float y = x * above * below;
    __asm__("min.NaN.f32 %0, %0, 0f3F800000; max.NaN.f32 %0, %0, 0fBF800000;" : "+f"(y));  // within -1 and 1
    return y;
}}""",
    "larger": """
// The larger of two floats, or NaN if either is.
inline float larger(float a, float b) {
    __asm__("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}""",
    "weight_of": """
// exp(x), for x of at most 0. It is far nearer than the 16 bits that it will be rounded to.
inline float weight_of(float x) {
    x *= M_LOG2E_F;
    __asm__("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}""",
    "each_lane": """
// The same, for each lane of a vector.
$type $name($type x) { return ($type)($lanes_of_x); }""",
}


def _listed(parts: list[str]) -> str:
    """A line for every two."""
    rows = [", ".join(parts[n : n + 2]) for n in range(0, len(parts), 2)]
    return rows[0] if len(rows) == 1 else ",".join(f"\n{INDENT}{row}" for row in rows)


def pair(emitter: Emitter, dtype: str) -> str:
    """The helper that rounds two floats into one word."""
    return emitter.helper("half_pair" if dtype == "float16" else "bfloat_pair")


def _in_pairs(emitter: Emitter, dtype: str, lanes: int) -> str:
    pairs = _listed([f"{pair(emitter, dtype)}(x.s{low:x}, x.s{low + 1:x})" for low in range(0, lanes, 2)])
    return f"as_ushort{lanes}(({emitter.type('uint32', lanes // 2)})({pairs}))"


def _bfloat_in_ptx(emitter: Emitter, op: str, lanes: int) -> str:
    """A word holds two lanes. They are never taken apart as shorts, which would cost more instructions."""
    n, x = (lanes, [f"x.s{lane:x}" for lane in range(lanes)]) if lanes > 1 else ("", ["x"])
    words = emitter.type("uint32", lanes // 2)
    if op == "from_half":
        each = [f"as_{words}(bits)" + f".s{word:x}" * (lanes > 2) for word in range(lanes // 2)]
        halves = _listed([half for word in each for half in (f"{word} << 16", f"{word} & 0xffff0000u")])
        widened = f"(uint{n})({halves})" if lanes > 1 else "(uint)bits << 16"
        return emitter.helper("from_bfloat", lanes=lanes, n=n, widened=widened)
    emitter.helper("bfloat_pair")
    if op == "round_half":
        each = [f"bfloat_pair(0, {lane})" for lane in x]
        return emitter.helper(
            "round_bfloat_ptx", lanes=lanes, n=n, prefix="round_bfloat", lanes_of_x=_listed(each)
        )
    narrow = _in_pairs(emitter, "bfloat16", lanes) if lanes > 1 else "(ushort)bfloat_pair(x, 0)"
    return emitter.helper("to_bfloat", lanes=lanes, n=n, narrow=narrow)


def _bfloat(emitter: Emitter, op: str, lanes: int, converter: Converter) -> str:
    n = lanes if lanes > 1 else ""
    if op == "from_half":
        widened = f"{converter('uint32', lanes)}(bits) << 16"
        return emitter.helper("from_bfloat", lanes=lanes, n=n, widened=widened)
    rounded = emitter.helper("round_bfloat", lanes=lanes, n=n)
    if op == "round_half":
        return rounded
    narrow = f"{converter('uint16', lanes)}(as_uint{n}({rounded}(x)) >> 16)"
    return emitter.helper("to_bfloat", lanes=lanes, n=n, narrow=narrow)


def half(emitter: Emitter, node: Op, value: Text, converter: Converter) -> Text:
    """One of `operations.ON_HALVES`."""
    op, lanes = "to_half" if node.op == "exactly_half" else node.op, node.lanes
    if node.dtype == "float16" and lanes > 1 and emitter.target.ampere:
        narrow = _in_pairs(emitter, "float16", lanes)
        return call(
            emitter.helper("to_half_ptx", lanes=lanes, n=lanes, prefix="to_half", narrow=narrow), value
        )
    if "float16" in (node.dtype, node.args[0].dtype):
        return call(emitter.helper(op, lanes=lanes, n=lanes if lanes > 1 else ""), value)
    if emitter.target.ampere:
        return call(_bfloat_in_ptx(emitter, op, lanes), value)
    return call(_bfloat(emitter, op, lanes, converter), value)


def erf(emitter: Emitter, node: Op, value: Text) -> Text:
    if node.dtype != "float32" or not (emitter.target.pocl or emitter.target.ampere):
        return call("erf", value)
    if emitter.target.pocl:
        return call(emitter.helper("rational_erf", lanes=node.lanes), value)
    emitter.helper("rational_erf_ptx")
    if node.lanes == 1:
        return call("rational_erf", value)
    each = _listed([f"rational_erf(x.s{lane:x})" for lane in range(node.lanes)])
    return call(emitter.helper("each_lane", lanes=node.lanes, prefix="rational_erf", lanes_of_x=each), value)
