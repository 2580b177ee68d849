"""The OpenCL C that a source carries for what the language lacks, PTX instructions among it."""

_LOAD_MATRICES = """
// Four 8 x 8 blocks of float16, spread over a warp. Each lane gives the address of one row.
inline void $name(uint *to, __local const ushort *row) {
    __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4%s.shared.b16 {%%0, %%1, %%2, %%3}, [%%4];"
        : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"((uint)(size_t)row) : "memory");
}"""
_COPY = """
// Starts a copy of %d bytes from global to local memory, which uses no registers.
inline void $name(__local void *to, __global const void *from) {
    __asm__ volatile("cp.async.%s.shared.global [%%0], [%%1], %d;"
        :: "r"((uint)(size_t)to), "l"((ulong)from) : "memory");
}"""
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
    "load_matrices": _LOAD_MATRICES % "",
    "load_matrices_transposed": _LOAD_MATRICES % ".trans",
    **{f"copy_async_{size}": _COPY % (size, "cg" if size == 16 else "ca", size) for size in (4, 8, 16)},
    "multiply_add": """
// c (16 x 8, float32) += a (16 x 16, float16) * b (16 x 8, float16), across a warp.
inline void multiply_add(float *c, const uint *a, const uint *b) {
    __asm__("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}""",
    "commit_copies": """
// Closes a batch of asynchronous copies.
#define commit_copies() __asm__ volatile("cp.async.commit_group;" ::: "memory")""",
    "wait_copies": """
// Waits until at most n batches of copies are still on their way.
#define wait_copies(n) __asm__ volatile("cp.async.wait_group " #n ";" ::: "memory")""",
    "barrier_init": """
// Sets up a split barrier for a group of this many work-items.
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
