"""Random expressions, each with its meaning in plain numpy, and random schedules for them."""

import contextlib

import numpy as np
from examples import data

import labkit as lk
from labkit.ir.expr import Load, find
from labkit.ir.printer import show


def _edge(x, dy, dx):
    padded = np.pad(x, 2, "edge")
    return padded[2 + dy : 2 + dy + x.shape[0], 2 + dx : 2 + dx + x.shape[1]]


def expression(rng, longer=0.4):
    """Gives the outputs, the inputs by name, and the expected results. Small integers keep float sums exact.

    `longer` is the chance of an extent that takes several warps, or several groups.
    """
    extents = [rng.choice([1, 2, 3, 4, 5, 8, 12, 16, 17, 24, 33]) for _ in range(3)]
    if rng.random() < longer:
        extents[rng.randrange(3)] = rng.choice([64, 65, 100, 128, 257, 300, 1030])
    m, n, depth = extents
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
    k, kind = lk.axis("k", K), rng.choice([*range(10), 1, 3, 4, 9])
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
    if kind == 9:
        A, B = (lk.tensor(name, shapes[name][0], "float16") for name in "AB")
        out = lk.compute("C", (M, N), lambda i, j: lk.sum(A[i, k].astype("f4") * B[k, j].astype("f4"), k))
        return out, {"A": a.astype("f2"), "B": b.astype("f2")}, a.astype("f4") @ b.astype("f4")
    out = lk.compute("C", (N,), lambda j: lk.min(B[k, j] * 2, k))
    return out, {"B": b}, (b * 2).min(0)


def _split_a_reduction(rng, s, into, kind="reduces"):
    stage = rng.choice(list(s.plan.stages.values()))
    loop = f"{stage.name}.{rng.choice([x.name for x in stage.loops if getattr(x, kind)] or ['none'])}"
    s = s.split(loop, rng.choice([2, 3, 5, 8, 24, 64]), into=into)
    return s, [f"{stage.name}.{name}" for name in into]


def _partial(rng, s):
    s, parts = _split_a_reduction(rng, s, ("part", "rest"))
    return s.partial(rng.choice(parts))


def _compute_at(rng, s):
    producer = rng.choice([name for name in s.plan.stages if name != "C"] or ["none"])
    loops = [loop for reader in s.plan.readers.get(producer, []) for loop in s.loops(reader.name)]
    return s.compute_at(producer, at=rng.choice(loops or ["none"]), vector=rng.choice([1, 1, 2, 4]))


def _inline(rng, s):
    return s.inline(rng.choice([name for name in s.plan.stages if name != "C"] or ["none"]))


def _repack(rng, s):
    name = rng.choice(list(s.plan.buffers))
    axes = range(len(s.plan.buffers[name].shape))
    return s.repack(name, rng.sample(axes, len(axes)))


def _hoist(rng, s):
    return s.hoist("C")


def _reduce_across(rng, s):
    s, (_, item) = _split_a_reduction(rng, s, ("turn", "item"))
    return s.reduce_across(item, rng.choice(["local.x", "local.x", "local.y"]), shuffle=rng.random() < 0.5)


def _scan_in_parts(rng, s):
    s, (part, _) = _split_a_reduction(rng, s, ("part", "rest"), "scans")
    return s.scan_across(part, rng.choice(["group.x", "group.y"]))


def _scan_across(rng, s):
    s, loops = _split_a_reduction(rng, s, ("turn", "item"), "scans")
    axis = rng.choice(["local.x", "local.x", "local.y"])
    return s.scan_across(rng.choice([*loops, loops[1]]), axis, shuffle=rng.random() < 0.5)


def _share_long(rng, s):
    """It needs rows that are bound."""
    s = _reduce_across(rng, s) if rng.random() < 0.5 else s
    s = s.split("i", rng.choice([2, 3, 8]), into=("group", "row"))
    s = s.bind(group="group.x", row=rng.choice(["local.x", "local.y", "local.y"]))
    serial = [loop.name for loop in s.plan.stages["C"].loops if loop.reduces and loop.is_plain]
    return s.share_long(rng.choice(serial or ["none"]), rng.choice([1, 3, 10]))


def _tensor_core(rng, s):
    """It takes several steps to reach a nest that this one accepts."""
    rows, columns, depth = (rng.choice([16, 32]) for _ in range(3))
    s = s.split("i", rows * rng.choice([1, 2]), into=("io", "i")).split("i", rows, into=("warp", "ii"))
    s = s.split("j", columns).split("k", depth).reorder("io", "jo", "warp", "ko", "ii", "ji", "ki")
    s = s.bind(io="group.y", jo="group.x", warp="local.y")
    for name in "AB":
        s = s.cache_read(name, "local", at="ko", vector=rng.choice([1, 2, 8]))
        s = rng.choice([s, s.pad_cache(name, 8), s.swizzle_cache(name), s.transpose_cache(name)])
    return s.tensor_core("ii", "ji", "ki")


def _step(rng, s):
    stages = list(s.plan.stages)
    stage = rng.choice([*stages, "C", "C"])
    loops = s.loops(stage)
    loop, tensor = rng.choice(loops or ["none"]), rng.choice(s.plan.stages[stage].reads or ["none"])
    reducing = [name for name, x in zip(loops, s.plan.stages[stage].loops, strict=True) if x.reduces]
    factor, vector = rng.choice([1, 2, 3, 4, 4, 7, 8, 8, 32, 64]), rng.choice([1, 1, 2, 4])
    at = rng.randrange(max(len(loops) - 1, 1))
    cache = rng.choice([c.name for c in s.plan.caches] or ["none"])
    site = rng.choice([f"{c.stage}.{c.at}" for c in s.plan.caches if c.at] or [loop])
    axis = rng.choice(["group.x", "group.y", "group.z", "local.x", "local.x", "local.y"])
    scope = rng.choice(["local", "local", "private"])
    access = rng.choice([*map(show, find(s.plan.stages[stage].definition.body, Load))] or ["none"])
    steps = [
        *[lambda: s.split(loop, factor)] * 4,
        lambda: s.fuse(*loops[at : at + 2], band=factor if vector > 1 else 1),
        *[lambda: s.reorder(*rng.sample(loops, len(loops)))] * 2,
        *[lambda: s.bind({loop: axis})] * 3,
        *[lambda: s.vectorize(loop)] * 2,
        lambda: s.unroll(loop),
        *[lambda: s.reduce_across(rng.choice(reducing or [loop]), rng.choice(["local.x", "local.y"]))] * 2,
        lambda: s.partial(loop),
        lambda: s.scan_across(loop, axis, shuffle=rng.random() < 0.5),
        *[lambda: s.cache_read(tensor, scope, at=loop, vector=vector)] * 4,
        lambda: s.cache_read(access, scope, at=loop, vector=vector),
        lambda: s.cache_read(tensor, "global", vector=vector),
        lambda: s.cache_read(tensor, "constant"),
        lambda: s.cache_write(stage, rng.choice(["private", "private", "local"]), at=loop),
        lambda: _inline(rng, s),
        *[lambda: _compute_at(rng, s)] * 3,
        lambda: s.pad_cache(cache, factor),
        lambda: s.transpose_cache(cache),
        lambda: s.swizzle_cache(cache),
        lambda: s.texture(rng.choice(list(s.plan.buffers)), rng.choice(["last", "weight", "activation"])),
        *[lambda: s.pipeline(site, rng.choice([2, 3, 4]), rng.choice(["full", "split"]))] * 3,
        rng.choice([lambda: s.limit_registers(64), lambda: s.pass_scalars("buffer")]),
    ]
    return rng.choice(steps)()


def scheduled(rng, outputs, target):
    """A schedule of random steps. A step that is refused is left out; any other error is a failure."""
    s = lk.schedule(outputs)
    # Most of these are legal only on loops that no other step has touched.
    chances = {_tensor_core: 1, _share_long: 0.5, _partial: 0.55, _inline: 0.25, _hoist: 0.2, _repack: 0.15}
    chances |= {
        _reduce_across: 0.25,
        _compute_at: 0.25,
        _scan_in_parts: 0.5,
        _scan_across: 0.7,
    }
    first = [step for step, chance in chances.items() if rng.random() < chance]
    for step in (*first, *[_step] * rng.randrange(4, 30)):
        with contextlib.suppress(lk.ScheduleError):
            longer = step(rng, s)
            if len(lk.source(longer, target)) < 12000:  # keeps the driver's compiler quick
                s = longer
    return s
