"""The WGSL that a source carries for what the language lacks, or a driver gets wrong."""

from labkit.backends import polynomials as poly

HELPERS = {
    "maximum": """
// numpy's maximum: NaN if either is.
fn $name(a: $type, b: $type) -> $type { return select(a, b, (a < b) | $is_nan(b)); }""",
    "minimum": """
// numpy's minimum: NaN if either is.
fn $name(a: $type, b: $type) -> $type { return select(a, b, (b < a) | $is_nan(b)); }""",
    "is_nan": """
// A compiler of WGSL may take x != x for false, so this looks at the bits.
fn $name(x: $type) -> $mask { return (bitcast<$bits>(x) << $count(1u)) > $bits($infinity); }""",
    "from_half": """
// float16 is held as its bits.
fn $name(x: $bits) -> $type {
    return $lanes_of_x;
}""",
    "round_half": """
// The nearest float that float16 holds. WGSL leaves the rounding of a conversion open, so it is done here.
fn $name(x: $type) -> $type {
    let size = bitcast<$bits>(x) & $bits(0x7fffffff);
    var near = (size + 0xfffu + ((size >> $bits(13)) & $bits(1))) & $bits(0x7fffe000);
    near = select(near, bitcast<$bits>(round(abs(x) * 0x1p24f) * 0x1p-24f), size < $bits(0x38800000));
    near = select(near, max(size, $bits(0x7f800000)), size >= $bits(0x477ff000));
    return bitcast<$type>(near | (bitcast<$bits>(x) ^ size));
}""",
    "to_half": """
// The bits of a float that float16 holds.
fn $name(x: $type) -> $bits {
    return $lanes_of_x;
}""",
    "from_bfloat": """
// bfloat16 is held as its bits, which are the upper half of a float's.
fn $name(x: $bits) -> $type { return bitcast<$type>(x << $bits(16)); }""",
    "round_bfloat": """
// The nearest float that bfloat16 holds. Ties go to the even one, and NaN stays NaN.
fn $name(x: $type) -> $type {
    let bits = bitcast<$bits>(x);
    let rounded = bits + 0x7fffu + ((bits >> $bits(16)) & $bits(1));
    let is_nan = (bits & $bits(0x7fffffff)) > $bits(0x7f800000);
    return bitcast<$type>(select(rounded, bits | $bits(0x400000), is_nan) & $bits(0xffff0000u));
}""",
    "to_bfloat": """
// Rounds to bfloat16, and gives its bits.
fn $name(x: $type) -> $bits { return bitcast<$bits>($rounded(x)) >> $bits(16); }""",
    "erf_of": f"""
// WGSL has no erf. This is a ratio of polynomials.
fn $name(x: $type) -> $type {{
    let near = clamp(x, $type(-8), $type(8));
    let s = min(near * near, $type({poly.literal(poly.ERF_REACH)}));
    var above = $type({poly.literal(poly.ERF_ABOVE[-1])});
    var below = $type({poly.literal(poly.ERF_BELOW[-1])});
    {poly.horner("above", "s", poly.ERF_ABOVE)}
    {poly.horner("below", "s", poly.ERF_BELOW)}
    return clamp(near * above / below, $type(-1), $type(1));
}}""",
    "log1p_of": f"""
// WGSL has no log1p, and its log is rough near 1. There, this is the series of 2 atanh(x / (2 + x)).
fn $name(x: $type) -> $type {{
    let t = x / (1 + 0.5 * x);
    let s = t * t;
    var series = $type({poly.literal(poly.ATANH[-1])});
    {poly.horner("series", "s", poly.ATANH)}
    return select(log(1 + x), t * series, abs(x - 0.25) <= $type(0.75));
}}""",
    "expm1_of": f"""
// WGSL has no expm1. Near 0, where exp(x) - 1 would cancel, this is its series.
fn $name(x: $type) -> $type {{
    var series = $type({poly.literal(poly.EXPM1[-1])});
    {poly.horner("series", "x", poly.EXPM1)}
    return select(exp(x) - 1, x * series, abs(x) <= $type(0.5));
}}""",
    "at_run_time": """
// WGSL works out an operation on constants itself, and rejects one that wraps or is not finite.
fn $name(x: $type) -> $type { return x; }""",
    "from_bits": """
// WGSL has no literal for infinity or NaN.
fn $name(bits: u32) -> f32 { return bitcast<f32>(bits); }""",
    "less": """
// a < b. Mesa 22 gets the signed test wrong between a constant and a widened i32.
fn $name(a: $type, b: $type) -> $mask {
    let sign = $unsigned(1lu << 63u);
    return ($unsigned(a) ^ sign) < ($unsigned(b) ^ sign);
}""",
    "exact_fmod": """
// WGSL's % rounds a quotient. In long division by doubles of b, every step is exact.
fn $name(a: $type, b: $type) -> $type {
    var rest = abs(a);
    var part = abs(b);
    if (rest < part) { return a; }
    if (!(part > 0 && rest <= $largest)) { return $nan; }
    while (part <= rest * 0.5) { part *= 2; }
    while (part >= abs(b)) {
        if (rest >= part) { rest -= part; }
        part *= 0.5;
    }
    return select(rest, -rest, a < 0);
}""",
    "power_of": """
// WGSL's pow is undefined for a base that is not positive.
fn $name(x: $type, y: $type) -> $type {
    let size = select(pow(abs(x), y), $type(1), y == $type(0));
    return select(size, -size, (x < $type(0)) & (abs(y % 2) == $type(1)));
}""",
    "checked_index": """
// An index that only run time can vouch for. A bad one is reported, and element 0 stands in for it.
fn $name(at: $type, extent: i32) -> i32 {
    let near = i32(at);
    if (at == $type(near) && near >= -extent && near < extent) {
        return near + select(0, extent, near < 0);
    }
    report_fault(select(0x7fffffff, near, at == $type(near)), extent);
    return 0;
}""",
    "checked_run": """
// Gives `count`, if so many elements from `start` lie in their array. If not, that is reported, and it gives 0.
fn $name(start: $type, count: $type, needs_one: bool, length_: i32) -> i32 {
    let first = i32(start);
    let terms = i32(count);
    let small = start == $type(first) && count == $type(terms);
    if (count == 0 || count >> ${sign}u != 0) {
        if (needs_one) { report_fault(0, $no_elements); }
        return 0;
    }
    if (small && first >= 0 && terms <= length_ - first) { return terms; }
    report_fault(select(0x7fffffff, select(first + terms - 1, first, first < 0), small), length_);
    return 0;
}""",
    "compare_and_swap": """
// An atomic on floats: it tries again whenever another work-item has changed the element meanwhile.
fn $name(${indices}x_: $type) -> $type {
    var before_ = atomicLoad(&$place);
    loop {
        let old_ = bitcast<$type>(before_);
        let seen_ = atomicCompareExchangeWeak(&$place, before_, bitcast<$bits>($combined));
        if (seen_.exchanged) { break; }
        before_ = seen_.old_value;
    }
    return bitcast<$type>(before_);
}""",
    "report_fault": """
// Tells the host that the run has failed.
fn $name(number: i32, code: i32) { $status[0] = 1; $status[1] = number; $status[2] = code; }""",
    "report_cut_loops": """
// Once lavapipe has cut one loop short, it leaves every loop after one pass. This one should make two.
fn $name(limit: i32, code: i32) {
    var passes = 0;
    loop {
        passes++;
        if (passes * passes > 1 + $status[3]) { break; }
    }
    if (passes < 2) { report_fault(limit, code); }
}""",
}
