"""Pairs of hand-written kernels that differ in one cause of slowness. `SLOW` is 1 in the slow one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import labkit as lk

SCALE = """__kernel void scale(__global const float *x, __global float *y, int n) {
    int row = get_global_id(SLOW ? 0 : 1), column = get_global_id(SLOW ? 1 : 0);
    y[row * n + column] = 2 * x[row * n + column];
}"""

PARTICLES = """typedef struct { float x, y, z, vx, vy, vz, mass, charge; } Particle;
__kernel void weigh(__global const float *all, __global float *y) {
    size_t i = get_global_id(0);
#if SLOW
    y[i] = 9.81f * ((__global const Particle *)all)[i].mass;
#else
    y[i] = 9.81f * all[6 * get_global_size(0) + i];
#endif
}"""

CHUNKS = """__kernel void total(__global const float *x, __global float *y) {
    const int id = get_global_id(0), items = get_global_size(0);
    __global const float *p = x + (SLOW ? id * 64 : id);
    float sum = 0;
    for (int n = 0; n < 64; n++, p += SLOW ? 1 : items) sum += *p;
    y[id] = sum;
}"""

GATHER = """__kernel void gather(__global const float *x, __global const int *at, __global float *y) {
    y[get_global_id(0)] = x[at[get_global_id(0)]];
}"""

TRANSPOSE = """#define AT(row, column) ((row) * n + (column))
__kernel void transpose(__global const float *x, __global float *y, int n) {
    __local float tile[32][SLOW ? 32 : 33];
    const int c = get_local_id(0), r = get_local_id(1), across = get_group_id(0) * 32, down = get_group_id(1) * 32;
    for (int k = 0; k < 32; k += 8) tile[r + k][c] = x[AT(down + r + k, across + c)];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int k = 0; k < 32; k += 8) y[AT(across + r + k, down + c)] = tile[c][r + k];
}"""

PRIVATE_BINS = """int bin(int item, int value) { return SLOW ? item * 32 + value : value * 128 + item; }
__kernel void smooth(__global const float *x, __global float *y) {
    __local float held[32 * 128];
    const int item = get_local_id(0);
    for (int n = 0; n < 32; n++) held[bin(item, n)] = x[n * get_global_size(0) + get_global_id(0)];
    for (int turn = 0; turn < 8; turn++) {
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int n = 1; n < 32; n++) held[bin(item, n)] += held[bin(item, n - 1)];
    }
    y[get_global_id(0)] = held[bin(item, 31)];
}"""

BRANCHES = """float orbit(float v) { for (int n = 0; n < 200; n++) v = v * v * 0.5f + 0.1f; return v; }
float decay(float v) { for (int n = 0; n < 200; n++) v = (v + 0.3f) * v * 0.25f; return v; }
__kernel void either(__global const float *x, __global float *y) {
    const int i = get_global_id(0);
    if ((SLOW ? i : i / 32) % 2) y[i] = orbit(x[i]);
    else y[i] = decay(x[i]);
}"""

HISTOGRAM = """__kernel void count(__global const uint4 *x, __global int *bins) {
    __local int own[256];
    own[get_local_id(0)] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int n = 0; n < 16; n++) {
        const uint4 v = x[n * get_global_size(0) + get_global_id(0)];
#if SLOW
        atomic_inc(bins + v.x), atomic_inc(bins + v.y), atomic_inc(bins + v.z), atomic_inc(bins + v.w);
#else
        atomic_inc(own + v.x), atomic_inc(own + v.y), atomic_inc(own + v.z), atomic_inc(own + v.w);
#endif
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (!SLOW) atomic_add(bins + get_local_id(0), own[get_local_id(0)]);
}"""

STREAM = """__kernel void twice(__global const float *x, __global float *y, int n) {
    for (int i = get_global_id(0); i < n / 4; i += get_global_size(0)) vstore4(2 * vload4(i, x), i, y);
}"""

BYTES = """__kernel void invert(__global const uchar16 *x, __global uchar16 *y) {
    const int i = get_global_id(0);
#if SLOW
    ((__global uchar *)y)[i] = ~((__global const uchar *)x)[i];
#else
    y[i] = ~x[i];
#endif
}"""

LITERALS = """#if SLOW
#define NUMBER(x) x
#else
#define NUMBER(x) x##f
#endif
__kernel void settle(__global const float *x, __global float *y) {
    float v = x[get_global_id(0)];
    for (int n = 0; n < 100; n++) v = NUMBER(0.9) * v + NUMBER(1e-2);
    y[get_global_id(0)] = v;
}"""

MATMUL = """__kernel void matmul(__global const float *A, __global const float *B, __global float *C, int n) {
    const int j = get_global_id(0), i = get_global_id(1), c = get_local_id(0), r = get_local_id(1);
    __local float a[16][16], b[16][16];
    float sum = 0;
#if SLOW
    for (int k = 0; k < n; k++) sum += A[i * n + k] * B[k * n + j];
#else
    for (int t = 0; t < n; t += 16) {
        a[r][c] = A[i * n + t + c], b[r][c] = B[(t + r) * n + j];
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int k = 0; k < 16; k++) sum += a[r][k] * b[k][c];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
#endif
    C[i * n + j] = sum;
}"""

TABLE = """#if SLOW
#define TABLE __constant
#else
#define TABLE __global const
#endif
__kernel void look_up(__global const uint4 *x, TABLE float *table, __global float4 *y) {
    const uint4 v = x[get_global_id(0)];
    y[get_global_id(0)] = (float4)(table[v.x], table[v.y], table[v.z], table[v.w]);
}"""

WINDOW = """__kernel void ring(__global const float *x, __global float *y, int turn) {
    float held[32], sum = 0;
    #pragma unroll
    for (int n = 0; n < 32; n++) held[n] = x[n * get_global_size(0) + get_global_id(0)];
    for (int pass = 0; pass < 8; pass++) {
        #pragma unroll
        for (int n = 0; n < 32; n++) sum += held[SLOW ? (n + pass * turn) & 31 : n] * sum + n;
    }
    y[get_global_id(0)] = sum;
}"""


def pairs(side: int = 4096) -> Iterator[tuple[str, str, Any]]:
    """The cause, a label, and the problem. Arrays have about `side` squared elements."""
    rng, n = np.random.default_rng(0), side * side
    x, y = rng.random((side, side), "float32"), np.zeros((side, side), "float32")
    few, bins = rng.integers(256, size=n, dtype="uint32"), np.zeros(256, "int32")
    plain, square = {"x": x, "y": y}, {"x": x, "y": y, "n": side}
    half = side // 2

    def kernel(source: str, args: dict[str, Any], size: Any, group: Any = 256) -> Any:
        return lk.opencl(source, args, size, group, knobs={"SLOW": [1, 0]})

    def indices(SLOW: int) -> Any:
        return (np.random.default_rng(0).permutation(n) if SLOW else np.arange(n)).astype("int32")

    yield "coalescing", "scale, down columns or along rows", kernel(SCALE, square, (side, side), (32, 8))
    yield "coalescing", "structs, or an array for each member", kernel(PARTICLES, {"all": x, "y": y}, n // 8)
    yield "coalescing", "a sum, in chunks or interleaved", kernel(CHUNKS, plain, n // 64)
    yield "coalescing", "a gather, shuffled or sorted", kernel(GATHER, {"x": x, "at": indices, "y": y}, n)
    yield (
        "bank conflict",
        "transpose, tile padded or not",
        kernel(TRANSPOSE, square, (side, side // 4), (32, 8)),
    )
    yield "bank conflict", "a row or a column for each item", kernel(PRIVATE_BINS, plain, n // 32, 128)
    yield "divergence", "a branch on the item or on the warp", kernel(BRANCHES, plain, n // 4)
    yield (
        "contention",
        "histogram, global or local bins",
        kernel(HISTOGRAM, {"x": few, "bins": bins}, n // 64),
    )
    stream = {"x": x, "y": y, "n": n}
    yield (
        "too few groups",
        "stream, 8 groups or all",
        kernel(STREAM, stream, lambda SLOW: 2048 if SLOW else n // 4),
    )
    yield (
        "small groups",
        "stream, 8 items a group or 256",
        kernel(STREAM, stream, n // 4, lambda SLOW: 8 if SLOW else 256),
    )
    raw = {"x": x.view("uint8"), "y": y.view("uint8")}
    yield (
        "vector width",
        "bytes, 1 or 16 at a time",
        kernel(BYTES, raw, lambda SLOW: 4 * n if SLOW else n // 4),
    )
    yield "float64", "0.9 or 0.9f", kernel(LITERALS, plain, n // 4)
    matrices = {
        "A": x[:half, :half].copy(),
        "B": x[half:, half:].copy(),
        "C": y[:half, :half].copy(),
        "n": half,
    }
    yield "reuse", "matmul, plain or tiled", kernel(MATMUL, matrices, (half, half), (16, 16))
    table = {"x": few, "table": x[0, :256].copy(), "y": y}
    yield "constant memory", "a table, constant or global", kernel(TABLE, table, n // 4)
    yield "spills", "a private array, indexed by data or not", kernel(WINDOW, plain | {"turn": 3}, n // 32)
