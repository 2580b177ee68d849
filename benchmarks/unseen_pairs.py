"""More pairs as in pairs.py: model-written and model-labelled, with no sight of the analysis or its findings.

They measure the analysis only while it is not tuned to them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import labkit as lk

F = np.float32


def _problem(source: str, args: dict[str, Any], global_size: Any, local_size: Any) -> Any:
    return lk.opencl(
        source, args=args, global_size=global_size, local_size=local_size, knobs={"SLOW": [0, 1]}
    )


def heat(rng: np.random.Generator) -> Any:
    source = """
__kernel void heat(__global const float *t, __global float *out, int nx, int ny, int nz, float alpha) {
#if SLOW
    const int z = get_global_id(0), y = get_global_id(1), x = get_global_id(2);
#else
    const int x = get_global_id(0), y = get_global_id(1), z = get_global_id(2);
#endif
    const int plane = nx * ny, c = z * plane + y * nx + x;
    float v = t[c];
    if (x > 0 && x < nx - 1 && y > 0 && y < ny - 1 && z > 0 && z < nz - 1)
        v += alpha * (t[c - 1] + t[c + 1] + t[c - nx] + t[c + nx] + t[c - plane] + t[c + plane] - 6.0f * v);
    out[c] = v;
}"""
    nx, ny, nz = 256, 320, 256
    t = rng.random((nz, ny, nx), F)
    args = {"t": t, "out": np.zeros_like(t), "nx": nx, "ny": ny, "nz": nz, "alpha": 0.1}
    return _problem(source, args, (256, ny, 256), (64, 4, 1))


def drawdown(rng: np.random.Generator) -> Any:
    source = """
#if SLOW
#define RETURN(p, d) returns[(p) * days + (d)]
#else
#define RETURN(p, d) returns[(d) * paths + (p)]
#endif
__kernel void drawdown(__global const float *returns, __global float *worst, int paths, int days) {
    const int p = get_global_id(0);
    if (p >= paths) return;
    float level = 0.0f, peak = 0.0f, drop = 0.0f;
    for (int d = 0; d < days; d++) {
        level += RETURN(p, d);
        peak = fmax(peak, level);
        drop = fmax(drop, peak - level);
    }
    worst[p] = drop;
}"""
    paths, days = 180224, 256
    block = (rng.random((1024, days), F) - F(0.5)) * F(0.04)
    copies = paths // 1024
    args = {
        "returns": lambda SLOW: (
            np.tile(block, (copies, 1)).ravel() if SLOW else np.tile(block.T, (1, copies)).ravel()
        ),
        "worst": np.zeros(paths, F),
        "paths": paths,
        "days": days,
    }
    return _problem(source, args, (paths,), (256,))


def edit_distance(rng: np.random.Generator) -> Any:
    source = """
#define LEN 32
#define GROUP 64
#if SLOW
#define ROW(j) rows[lid * LEN + (j)]
#else
#define ROW(j) rows[(j) * GROUP + lid]
#endif
__kernel void levenshtein(__global const int *words, __constant int *query, __global int *distance, int n, int qlen) {
    __local int rows[GROUP * LEN];
    const int w = get_global_id(0), lid = get_local_id(0);
    for (int j = 0; j < LEN; j++) ROW(j) = j + 1;
    for (int i = 0; i < LEN; i++) {
        const int letter = words[i * n + w];
        int diagonal = i, left = i + 1;
        for (int j = 0; j < qlen; j++) {
            const int up = ROW(j);
            left = min(min(left, up) + 1, diagonal + (letter != query[j]));
            ROW(j) = left;
            diagonal = up;
        }
    }
    distance[w] = ROW(qlen - 1);
}"""
    n = 1 << 19
    args = {
        "words": rng.integers(0, 4, (32, n), "int32"),
        "query": rng.integers(0, 4, 30, "int32"),
        "distance": np.zeros(n, "int32"),
        "n": n,
        "qlen": 30,
    }
    return _problem(source, args, (n,), (64,))


def coulomb(rng: np.random.Generator) -> Any:
    source = """
__kernel void potential(__global const float4 *atoms, __global float *grid, int count, int width, float spacing) {
    const int x = get_global_id(0), y = get_global_id(1);
    const float px = x * spacing, py = y * spacing;
    float energy = 0.0f;
    for (int a = 0; a < count; a++) {
        const float4 atom = atoms[a];
        const float dx = px - atom.x, dy = py - atom.y;
        energy += atom.w * rsqrt(dx * dx + dy * dy + atom.z * atom.z);
    }
    grid[y * width + x] = energy;
}"""
    width, height = 1024, 1024
    atoms = rng.random((400, 4), F) * F([50, 50, 10, 1]) + F([0, 0, 1, 0])
    args = {
        "atoms": atoms,
        "grid": np.zeros((height, width), F),
        "count": 400,
        "width": width,
        "spacing": 0.05,
    }
    return _problem(source, args, (width, height), lambda SLOW: (8, 1) if SLOW else (128, 1))


def stress_test(rng: np.random.Generator) -> Any:
    source = """
#if SLOW
#define C(x) x
#else
#define C(x) x##f
#endif
float cdf(float d) { return C(0.5) * erfc(d * -C(0.70710678)); }

__kernel void stress(__global const float *spot, __global const float *strike, __global const float *years,
                     __global float *mean, float rate, float vol, int shocks) {
    const int i = get_global_id(0);
    const float s0 = spot[i], k = strike[i], t = years[i];
    const float spread = vol * sqrt(t), discounted = k * exp(-rate * t);
    float total = 0.0f;
    for (int n = 0; n < shocks; n++) {
        const float s = s0 * exp(C(0.01) * (n - shocks / 2));
        const float d1 = (log(C(1.0) * s / k) + (rate + C(0.5) * vol * vol) * t) / spread;
        total += s * cdf(d1) - discounted * cdf(d1 - spread);
    }
    mean[i] = total / shocks;
}"""
    n = 1 << 21
    args = {
        "spot": 80 + 40 * rng.random(n, F),
        "strike": 80 + 40 * rng.random(n, F),
        "years": 0.5 + 2 * rng.random(n, F),
        "mean": np.zeros(n, F),
        "rate": 0.03,
        "vol": 0.3,
        "shocks": 41,
    }
    return _problem(source, args, (n,), (256,))


def kmeans(rng: np.random.Generator) -> Any:
    source = """
#define DIMS 8
__kernel void assign(__global const float *points, __constant float *centres, __global int *label, int n, int k) {
    for (int i = get_global_id(0); i < n; i += get_global_size(0)) {
        float p[DIMS];
        for (int d = 0; d < DIMS; d++) p[d] = points[d * n + i];
        float best = INFINITY;
        int nearest = 0;
        for (int c = 0; c < k; c++) {
            float sum = 0.0f;
            for (int d = 0; d < DIMS; d++) {
                const float gap = p[d] - centres[c * DIMS + d];
                sum += gap * gap;
            }
            if (sum < best) { best = sum; nearest = c; }
        }
        label[i] = nearest;
    }
}"""
    n = 1 << 21
    args = {
        "points": rng.random((8, n), F),
        "centres": rng.random((32, 8), F),
        "label": np.zeros(n, "int32"),
        "n": n,
        "k": 32,
    }
    return _problem(source, args, lambda SLOW: (256 * (16 if SLOW else 2048),), (256,))


def dilate(rng: np.random.Generator) -> Any:
    source = """
#define SIDE 15
#define ROWS (SLOW ? 1 : 8)
__kernel void dilate(__global const float *padded, __global float *out, int width, int pitch) {
    const int x = get_global_id(0), y = get_global_id(1) * ROWS;
    float best[ROWS];
    #pragma unroll
    for (int r = 0; r < ROWS; r++) best[r] = -INFINITY;
    #pragma unroll
    for (int dy = 0; dy < SIDE + ROWS - 1; dy++) {
        float line = -INFINITY;
        for (int dx = 0; dx < SIDE; dx++) line = fmax(line, padded[(y + dy) * pitch + x + dx]);
        #pragma unroll
        for (int r = 0; r < ROWS; r++)
            if (dy >= r && dy < r + SIDE) best[r] = fmax(best[r], line);
    }
    #pragma unroll
    for (int r = 0; r < ROWS; r++) out[(y + r) * width + x] = best[r];
}"""
    width, height = 4096, 3072
    pitch = width + 32
    args = {
        "padded": rng.random((height + 14, pitch), F),
        "out": np.zeros((height, width), F),
        "width": width,
        "pitch": pitch,
    }
    return _problem(source, args, lambda SLOW: (width, height if SLOW else height // 8), (64, 4))


def top_k(rng: np.random.Generator) -> Any:
    source = """
#define K 32
__kernel void top_scores(__global const float *scores, __global float *top, int users, int items) {
    const int u = get_global_id(0);
    float best[K];
    #pragma unroll
    for (int j = 0; j < K; j++) best[j] = -INFINITY;
    for (int i = 0; i < items; i++) {
        float v = scores[i * users + u];
#if SLOW
        #pragma unroll 1
#else
        #pragma unroll
#endif
        for (int j = 0; j < K; j++) {
            const float held = best[j];
            best[j] = fmax(held, v);
            v = fmin(held, v);
        }
    }
    #pragma unroll
    for (int j = 0; j < K; j++) top[j * users + u] = best[j];
}"""
    users, items = 1 << 18, 100
    args = {
        "scores": rng.random((items, users), F),
        "top": np.zeros((32, users), F),
        "users": users,
        "items": items,
    }
    return _problem(source, args, (users,), (128,))


def hue_histogram(rng: np.random.Generator) -> Any:
    source = """
#define BINS 90
int hue_bin(uchar4 p) {
    const int r = p.x, g = p.y, b = p.z;
    const int hi = max(r, max(g, b)), range = max(hi - min(r, min(g, b)), 1);
    const int turn = hi == r ? 6 * range + g - b : hi == g ? 2 * range + b - r : 4 * range + r - g;
    return turn * (BINS / 6) / range % BINS;
}

__kernel void hues(__global const uchar4 *pixels, __global uint *bins, int n) {
#if SLOW
    for (int i = get_global_id(0); i < n; i += get_global_size(0)) atomic_inc(&bins[hue_bin(pixels[i])]);
#else
    __local uint mine[BINS];
    const int lid = get_local_id(0);
    if (lid < BINS) mine[lid] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = get_global_id(0); i < n; i += get_global_size(0)) atomic_inc(&mine[hue_bin(pixels[i])]);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (lid < BINS) atomic_add(&bins[lid], mine[lid]);
#endif
}"""
    n = 1 << 24
    args = {"pixels": rng.integers(0, 256, (n, 4), "uint8"), "bins": np.zeros(90, "uint32"), "n": n}
    return _problem(source, args, (1056 * 256,), (256,))


def oscillators(rng: np.random.Generator) -> Any:
    source = """
__kernel void integrate(__global const int *order, __global const int *kind, __global const float2 *start,
                        __global float2 *end, float dt, int steps) {
    const int i = order[get_global_id(0)];
    float x = start[i].x, v = start[i].y;
    switch (kind[i]) {
    case 0:  // damped spring
        for (int s = 0; s < steps; s++) { v -= dt * (4.0f * x + 0.1f * v); x += dt * v; }
        break;
    case 1:  // Duffing
        for (int s = 0; s < steps; s++) { v += dt * (x - x * x * x - 0.2f * v); x += dt * v; }
        break;
    case 2:  // van der Pol
        for (int s = 0; s < steps; s++) { v += dt * (1.5f * (1.0f - x * x) * v - x); x += dt * v; }
        break;
    default:  // quadratic drag
        for (int s = 0; s < steps; s++) { v -= dt * (x + 0.3f * v * fabs(v)); x += dt * v; }
    }
    end[i] = (float2)(x, v);
}"""
    # Each group takes its own 256 particles, in arrival order (slow) or sorted by kind (fast).
    n = 1 << 21
    kind = rng.permuted(np.tile(np.arange(256, dtype="int8") % 4, (n // 256, 1)), axis=1)
    by_kind = (
        (np.argsort(kind, axis=1, kind="stable") + np.arange(0, n, 256)[:, None]).astype("int32").ravel()
    )
    args = {
        "order": lambda SLOW: np.arange(n, dtype="int32") if SLOW else by_kind,
        "kind": kind.astype("int32").ravel(),
        "start": 2 * rng.random((n, 2), F) - 1,
        "end": np.zeros((n, 2), F),
        "dt": 0.01,
        "steps": 500,
    }
    return _problem(source, args, (n,), (256,))


def votes(rng: np.random.Generator) -> Any:
    source = """
#define GROUP 128
// One group per task; a task is a run of one vertex's edges.
__kernel void gather(__global const int *first, __global const int *owner, __global const int *neighbour,
                     __global const int *weight, __global int *total) {
    __local int part[GROUP];
    const int task = get_group_id(0), lid = get_local_id(0);
    const int stop = first[task + 1];
    int sum = 0;
    for (int e = first[task] + lid; e < stop; e += GROUP) sum += weight[neighbour[e]];
    part[lid] = sum;
    for (int reach = GROUP / 2; reach > 0; reach /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (lid < reach) part[lid] += part[lid + reach];
    }
    if (lid == 0) atomic_add(&total[owner[task]], part[0]);
}"""
    # A bipartite graph with six hubs. Slow: a task per vertex. Fast: tasks of at most 2048 edges.
    vertices, others = 12000, 1 << 21
    degree = rng.integers(16, 49, vertices) * 32
    degree[rng.choice(vertices, 6, replace=False)] = 1 << 20
    offsets = np.concatenate([[0], np.cumsum(degree)])
    edges = int(offsets[-1])
    pieces = -(-degree // 2048)
    split_owner = np.repeat(np.arange(vertices), pieces)
    piece = np.arange(pieces.sum()) - (np.cumsum(pieces) - pieces)[split_owner]
    first = [np.append(offsets[split_owner] + 2048 * piece, edges).astype("int32"), offsets.astype("int32")]
    owner = [split_owner.astype("int32"), np.arange(vertices, dtype="int32")]
    # Neighbours are sorted and close together, as after a reordering for locality.
    neighbour = np.cumsum(rng.integers(0, 8, edges, "int8") // 7 + np.int8(1), dtype="int32")
    neighbour &= others - 1
    args = {
        "first": lambda SLOW: first[SLOW],
        "owner": lambda SLOW: owner[SLOW],
        "neighbour": neighbour,
        "weight": rng.integers(0, 100, others, "int32"),
        "total": np.zeros(vertices, "int32"),
    }
    return _problem(source, args, lambda SLOW: (128 * len(owner[SLOW]),), (128,))


def motion(rng: np.random.Generator) -> Any:
    source = """
#if SLOW
typedef uchar pixels;
#else
typedef uchar16 pixels;
#endif
__kernel void motion(__global const pixels *frame, __global const pixels *background, __global pixels *moved,
                     uchar noise) {
    const size_t i = get_global_id(0);
    moved[i] = sub_sat(abs_diff(frame[i], background[i]), (pixels)(noise));
}"""
    n = 60 << 20
    args = {
        "frame": rng.integers(0, 256, n, "uint8"),
        "background": rng.integers(0, 256, n, "uint8"),
        "moved": np.zeros(n, "uint8"),
        "noise": 12,
    }
    return _problem(source, args, lambda SLOW: (n if SLOW else n // 16,), (256,))


PAIRS = [
    ("coalescing", "3D heat step, z on the first axis", heat),
    ("coalescing", "maximum drawdown, path-major returns", drawdown),
    ("bank conflict", "edit distance, a local row per item", edit_distance),
    ("small groups", "Coulomb potential, groups of 8", coulomb),
    ("float64", "Black-Scholes stress test, unsuffixed literals", stress_test),
    ("too few groups", "k-means assignment, 16 groups", kmeans),
    ("reuse", "15x15 dilation, one output per item", dilate),
    ("spills", "top 32 scores, private array in a rolled loop", top_k),
    ("contention", "hue histogram, global atomics", hue_histogram),
    ("divergence", "mixed oscillators, unsorted kinds", oscillators),
    ("imbalance", "neighbour sums, a group per vertex with hubs", votes),
    ("vector width", "frame difference, a byte per item", motion),
]


def pairs() -> Iterator[tuple[str, str, Any]]:
    for seed, (cause, label, make) in enumerate(PAIRS):
        yield cause, label, make(np.random.default_rng(seed))
