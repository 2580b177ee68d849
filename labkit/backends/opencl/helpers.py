"""The OpenCL C that a source carries for what the language lacks, PTX instructions among it."""

_WRAPPING = """
// a %s b, which wraps as in numpy. In C, a signed overflow is undefined.
$type $name($type a, $type b) { return as_$type(as_u$type(a) %s as_u$type(b)); }"""
HALVES_ON_POCL = """\
// With vload_half or vstore_half, PoCL may let work-items share a variable. Clang's own do not.
#ifdef POCL_DEVICE_ADDRESS_BITS
#undef vload_half
#undef vstore_half
#define vload_half(n, at) __builtin_load_halff((at) + (n))
#define vstore_half(x, n, at) __builtin_store_halff(x, (at) + (n))
#endif"""
# Every vector register is saved around a call, which is far dearer than these themselves.
INLINE_ON_POCL = """\
// PoCL's own are slow calls on some processors.
#if defined(POCL_DEVICE_ADDRESS_BITS) && __clang_major__ >= 14
%s
#endif"""

HELPERS = {
    "maximum": """
// numpy's maximum: NaN if either is.
$type $name($type a, $type b) { return a < b || b != b ? b : a; }""",
    "minimum": """
// numpy's minimum: NaN if either is.
$type $name($type a, $type b) { return b < a || b != b ? b : a; }""",
    "wrapping_add": _WRAPPING % ("+", "+"),
    "wrapping_subtract": _WRAPPING % ("-", "-"),
    "wrapping_multiply": _WRAPPING % ("*", "*"),
    "add_product": """
// A step of a sum, which may be rounded just once.
$type $name($type a, $type b, $type sum) {
    #pragma OPENCL FP_CONTRACT ON
    return a * b + sum;
}""",
    "lane_of": """
// A lane of a texel that only run time knows.
float $name(float4 v, int n) { return n == 0 ? v.x : n == 1 ? v.y : n == 2 ? v.z : v.w; }""",
    "unaligned": """
// A vector that may start at any byte.
typedef $vector __attribute__((aligned(1))) unaligned_$vector;""",
    "checked_index": """
// An index that only run time can vouch for. A bad one is reported, and element 0 stands in for it.
$index $name(long at, long extent, __global int *status) {$usual
    if (at >= -extent && at < extent)
        return at < 0 ? at + extent : at;
    status[0] = 1;
    status[1] = convert_int_sat(at);
    status[2] = extent;
    return 0;
}""",
    "checked_run": """
// Gives `count`, if so many elements from `start` lie in their array. If not, that is reported, and it gives 0.
$index $name(long start, long count, bool needs_one, long length, __global int *status) {
    if (count <= 0 ? !needs_one : start >= 0 && count <= length - start)
        return count > 0 ? count : 0;
    status[0] = 1;
    status[1] = convert_int_sat(start < 0 ? start : add_sat(start, count - 1));
    status[2] = count <= 0 ? $no_elements : length;
    return 0;
}""",
    "report_fault": """
// Tells the host that the run has failed, and at which line of Python.
void $name(__global int *status, int line, int code) { status[0] = 1; status[1] = line; status[2] = code; }""",
    "barrier_init": """
// Sets up a barrier in local memory, which opens each time that so many have arrived.
inline void barrier_init(__local ulong *arrivals, uint items) {
    __asm__ volatile("mbarrier.init.shared.b64 [%0], %1;"
        :: "r"((uint)(size_t)arrivals), "r"(items) : "memory");
}""",
    "barrier_arrive": """
// The first half of a barrier: this work-item is done with local memory, and goes on.
inline void barrier_arrive(__local ulong *arrivals, ulong *ticket) {
    __asm__ volatile("mbarrier.arrive.shared.b64 %0, [%1];"
        : "=l"(*ticket) : "r"((uint)(size_t)arrivals) : "memory");
}""",
    "barrier_wait": """
// The second half: waits until every work-item has arrived.
inline void barrier_wait(__local ulong *arrivals, const ulong *ticket) {
    uint done;
    do {
        __asm__ volatile("{ .reg .pred p; mbarrier.test_wait.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
            : "=r"(done) : "r"((uint)(size_t)arrivals), "l"(*ticket) : "memory");
    } while (!done);
}""",
}
