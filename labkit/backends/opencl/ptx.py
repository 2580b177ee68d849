"""OpenCL C wrappers for the PTX instructions that lowering asks for by name."""

from __future__ import annotations


def _load_matrices(name: str, suffix: str) -> str:
    return f"""
// Four 8 x 8 blocks of float16, spread over a warp. Each lane gives the address of one row.
inline void {name}(uint *to, __local const ushort *row) {{
    __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4{suffix}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
        : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"((uint)(size_t)row) : "memory");
}}"""


def _copy(size: int) -> str:
    return f"""
// Starts a copy of {size} bytes from global to local memory, which uses no registers.
inline void copy_async_{size}(__local void *to, __global const void *from) {{
    __asm__ volatile("cp.async.{"cg" if size == 16 else "ca"}.shared.global [%0], [%1], {size};"
        :: "r"((uint)(size_t)to), "l"((ulong)from) : "memory");
}}"""


WRAPPERS = {
    "load_matrices": _load_matrices("load_matrices", ""),
    "load_matrices_transposed": _load_matrices("load_matrices_transposed", ".trans"),
    **{f"copy_async_{size}": _copy(size) for size in (4, 8, 16)},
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
inline void barrier_init(__local ulong *arrivals, uint items) {
    __asm__ volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"((uint)(size_t)arrivals), "r"(items) : "memory");
}""",
    "barrier_arrive": """
// The first half of a barrier: this work-item is done with local memory, and goes on.
inline void barrier_arrive(__local ulong *arrivals, ulong *ticket) {
    __asm__ volatile("mbarrier.arrive.shared.b64 %0, [%1];" : "=l"(*ticket) : "r"((uint)(size_t)arrivals) : "memory");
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
