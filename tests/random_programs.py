"""Random expressions, each with its meaning in plain numpy, and random schedules for them."""

import numpy as np
from examples import data

import labkit as lk


def _edge(x, dy, dx):
    padded = np.pad(x, 2, "edge")
    return padded[2 + dy : 2 + dy + x.shape[0], 2 + dx : 2 + dx + x.shape[1]]


def expression(rng):
    """Gives the outputs, the inputs by name, and the expected results. Small integers keep float sums exact."""
    m, n, depth = (rng.choice([1, 2, 3, 4, 5, 8, 12, 16, 17, 24, 33]) for _ in range(3))
    dtype = rng.choice(["float32", "float32", "int32", "int8", "float64", "int64"])
    M, N, K = (lk.size(s) if rng.random() < 0.15 else e for s, e in (("M", m), ("N", n), ("K", depth)))
    shapes = {
        "A": ((M, K), (m, depth)),
        "B": ((K, N), (depth, n)),
        "X": ((M, N), (m, n)),
        "Y": ((N, M), (n, m)),
    }
    A, B, X, Y = (lk.tensor(name, shape, dtype) for name, (shape, _) in shapes.items())
    a, b, x, y = (data(shape, "int8", rng.randrange(99)).astype(dtype) for _, shape in shapes.values())
    k, kind = lk.axis("k", K), rng.randrange(9)
    if kind == 0:
        out = lk.compute("C", (M, N), lambda i, j: lk.sum(A[i, k] * B[k, j], k))
        return out, {"A": a, "B": b}, (a[:, :, None] * b).sum(1)
    if kind == 1:
        P = lk.compute("P", (M, N), lambda i, j: lk.sum(A[i, k] * B[k, j], k))
        out = lk.compute("C", (M, N), lambda i, j: lk.maximum(P[i, j] + X[i, j], 0).astype("float32"))
        return out, {"A": a, "B": b, "X": x}, np.maximum((a[:, :, None] * b).sum(1) + x, 0).astype("float32")
    if kind == 2:
        out = lk.compute(
            "C", (M, N), lambda i, j: lk.where(X[i, j] > Y[j, i], X[i, j] // 3, Y[j, i] % 4 - X[i, N - 1 - j])
        )
        return out, {"X": x, "Y": y}, np.where(x > y.T, x // 3, y.T % 4 - x[:, ::-1])
    if kind == 3:
        P = lk.compute("P", (M, N), lambda i, j: X[i, lk.maximum(j - 1, 0)] + X[i, lk.minimum(j + 2, N - 1)])
        out = lk.compute(
            "C", (M, N), lambda i, j: P[lk.maximum(i - 2, 0), j] - P[i, j] + P[lk.minimum(i + 1, M - 1), j]
        )
        p = _edge(x, 0, -1) + _edge(x, 0, 2)
        return out, {"X": x}, _edge(p, -2, 0) - p + _edge(p, 1, 0)
    if kind == 4:
        P = lk.compute("P", (M,), lambda i: lk.max(A[i, k], k))
        return lk.compute("C", (M, K), lambda i, j: A[i, j] - P[i]), {"A": a}, a - a.max(1, keepdims=True)
    if kind == 5:
        r = lk.axis("r", M)
        return (
            lk.compute("C", (), lambda: lk.sum(A[r, k], r, k) - lk.min(A[r, k], r, k)),
            {"A": a},
            a.sum() - a.min(),
        )
    if kind == 6:
        r = lk.axis("r", 3)
        P = lk.compute("P", (M, N + 2), lambda i, j: lk.where((j >= 1) & (j <= N), X[i, j - 1], 0))
        p = np.pad(x, ((0, 0), (1, 1)))
        return (
            lk.compute("C", (M, N), lambda i, j: lk.sum(P[i, j + r], r)),
            {"X": x},
            np.stack([p[:, :-2], p[:, 1:-1], p[:, 2:]]).sum(0),
        )
    if kind == 7:
        rows = np.array([rng.randrange(-m, m) for _ in range(5)], "int32")
        R = lk.tensor("R", 5, "int32")
        return lk.compute("C", (5, N), lambda i, j: X[R[i], j]), {"X": x, "R": rows}, x[rows]
    out = lk.compute("C", (N,), lambda j: lk.min(B[k, j] * 2, k))
    return out, {"B": b}, (b * 2).min(0)


def _step(rng, s):
    stages = list(s.plan.stages)
    stage = rng.choice([*stages, "C", "C"])
    loops = s.loops(stage)
    loop, tensor = rng.choice(loops or ["none"]), rng.choice(list(s.plan.buffers))
    factor, vector = rng.choice([1, 2, 3, 4, 4, 7, 8, 8, 32]), rng.choice([1, 1, 2, 4])
    at, cache = (
        rng.randrange(max(len(loops) - 1, 1)),
        rng.choice([c.name for c in s.plan.caches] or ["none"]),
    )
    site = rng.choice([c.at for c in s.plan.caches if c.at] or [loop])
    steps = [
        *[lambda: s.split(loop, factor)] * 4,
        lambda: s.fuse(*loops[at : at + 2]),
        *[lambda: s.reorder(*rng.sample(loops, len(loops)))] * 2,
        *[
            lambda: s.bind(
                {loop: rng.choice(["group.x", "group.y", "group.z", "local.x", "local.x", "local.y"])}
            )
        ]
        * 3,
        *[lambda: s.vectorize(loop)] * 2,
        lambda: s.unroll(loop),
        lambda: s.reduce_across(loop, rng.choice(["local.x", "local.y"])),
        lambda: s.partial(loop),
        *[lambda: s.cache_read(tensor, rng.choice(["local", "local", "private"]), at=loop, vector=vector)]
        * 4,
        lambda: s.cache_read(tensor, "global", vector=vector),
        lambda: s.cache_write(stage, rng.choice(["private", "private", "local"]), at=loop),
        lambda: s.inline(rng.choice(stages)),
        *[lambda: s.compute_at(rng.choice(stages), at=loop, vector=vector)] * 2,
        lambda: s.pad_cache(cache, factor),
        lambda: s.transpose_cache(cache),
        lambda: s.swizzle_cache(cache),
        lambda: s.texture(tensor, rng.choice(["last", "weight", "activation"])),
        *[lambda: s.pipeline(site, rng.choice([2, 3, 4]), rng.choice(["full", "split"]))] * 3,
    ]
    return rng.choice(steps)()


def scheduled(rng, outputs, target):
    """A schedule of random steps. A step that is refused is left out; any other error is a failure."""
    s = lk.schedule(outputs)
    for _ in range(rng.randrange(4, 30)):
        try:
            longer = _step(rng, s)
            if len(lk.source(longer, target)) < 12000:  # keeps the driver's compiler quick
                s = longer
        except lk.ScheduleError:
            pass
    return s
