"""The WGSL that a source carries for what the language lacks, or a driver gets wrong."""

HELPERS = {
    "maximum": """
// numpy's maximum: NaN if either is.
fn $name(a: $type, b: $type) -> $type { return select(a, b, (a < b) | (b != b)); }""",
    "minimum": """
// numpy's minimum: NaN if either is.
fn $name(a: $type, b: $type) -> $type { return select(a, b, (b < a) | (b != b)); }""",
    "from_half": """
// float16 is held as its bits.
fn $name(x: $bits) -> $type {
    return $lanes_of_x;
}""",
    "to_half": """
// Rounds to float16, and gives its bits.
fn $name(x: $type) -> $bits {
    return $lanes_of_x;
}""",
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
    report_fault(near, extent);
    return 0;
}""",
    "required_index": """
// A count that only run time can vouch for. If it fails the test, that is reported, and it is 0.
fn $name(fits: bool, number: i32, code: i32, count: i32) -> i32 {
    if (fits) { return count; }
    report_fault(number, code);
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
