"""Random expressions with tuples, scans, scatters and ragged axes, each with its meaning in plain numpy."""

import numpy as np
from examples import data

import labkit as lk
from labkit import ops


def then(first, second):
    """Composes maps x -> a * x + b. It is associative, and does not commute."""
    return first[0] * second[0], first[1] * second[0] + second[1]


def horner(scales, terms):
    """Each running value of h -> h * scale + term along the last axis, in uint32."""
    totals = np.zeros(terms.shape, "uint32")
    for n in range(terms.shape[-1]):
        totals[..., n] = totals[..., n - 1] * scales[..., n] + terms[..., n] if n else terms[..., n]
    return totals


def row_pointers(rng, rows, longest):
    lengths = [rng.choice([0, 1, 2, 3, 5, 9, longest]) for _ in range(rows)]
    return np.cumsum([0, *lengths]).astype(rng.choice(["int32", "int64", "uint32"]))


def irregular(rng, longer=0.4):
    """As `random_programs.expression`."""
    m, n = (rng.choice([1, 2, 3, 5, 8, 16, 17, 33]) for _ in range(2))
    n = rng.choice([64, 65, 100, 257, 1030]) if rng.random() < longer else n
    dtype = rng.choice(["float32", "float32", "int32", "int8", "float64", "int64"])
    M, N = (lk.size(s) if rng.random() < 0.15 else e for s, e in (("M", m), ("N", n)))
    X, x = lk.tensor("X", (M, N), dtype), data((m, n), "int8", rng.randrange(99)).astype(dtype)
    k, kind, axis = lk.axis("k", N), rng.choice([*range(10), 4, 8, 8]), rng.choice([0, 1])
    if kind == 0:
        op, along = rng.choice(["argmax", "argmin"]), rng.choice([0, 1, 1, None])
        return getattr(ops, op)(X, along, name="C"), {"X": x}, getattr(np, op)(x, along)
    if kind == 1:

        def span(a, b):
            return lk.minimum(a[0], b[0]), lk.maximum(a[1], b[1])

        low, high = lk.compute(
            "P", M, lambda i: lk.reduce(span, (X[i, k], X[i, k]), k, init=(127, -128), commutative=True)
        )
        out = lk.compute("C", (M, N), lambda i, j: X[i, j] + high[i] - low[i])
        return out, {"X": x}, x + x.max(1, keepdims=True) - x.min(1, keepdims=True)
    U, u = lk.tensor("U", (M, N), "uint32"), data((m, n), "uint32", rng.randrange(99))
    if kind == 2:
        out = lk.compute("C", M, lambda i: lk.reduce(then, (U[i, k] * 2 + 1, U[i, k]), k, init=(1, 0))[1])
        return out, {"U": u}, horner(u * 2 + 1, u)[:, -1]
    if kind == 3:
        totals = ops.scan(then, (U * 2 + 1, U), init=(1, 0), name="P")[1]
        return lk.compute("C", (M, N), lambda i, j: totals[i, j] + 1), {"U": u}, horner(u * 2 + 1, u) + 1
    if kind == 4:
        return ops.cumsum(X, axis, name="C"), {"X": x}, x.cumsum(axis)
    if kind == 5:
        out = lk.compute("C", (M, N + 1), lambda i, j: lk.sum(X[i, r := lk.axis("r", j)], r))
        return out, {"X": x}, np.pad(x, ((0, 0), (1, 0))).cumsum(1)
    if kind == 6:
        bins, op = rng.choice([1, 3, 40]), rng.choice(["add", "add", "min", "max"])
        shape, count = ((bins, N), (M,)) if axis else ((bins,), (M, N))
        wide = np.promote_types(dtype, "int32") if dtype == "int8" else dtype
        base = data((bins, n)[: len(shape)], "int8", 1).astype(wide)
        at = (data((m, n)[: len(count)], "int8", 2) % (2 * bins) - bins).astype("int32")
        out = getattr(ops, f"scatter_{op}")(
            lk.tensor("B", shape, wide), lk.tensor("I", count, "int32"), X, name="C"
        )
        getattr(np, {"min": "minimum", "max": "maximum"}.get(op, op)).at(expected := base.copy(), at, x)
        return out, {"X": x, "B": base, "I": at}, expected
    if kind == 7:
        L, left = lk.tensor("L", (M, M), dtype), data((m, m), "int8", 3).astype(dtype)
        out = lk.compute("C", (M, N), lambda i, j: lk.sum(L[i, r := lk.axis("r", i + 1)] * X[r, j], r))
        return out, {"X": x, "L": left}, (np.tril(left)[:, :, None] * x).sum(1)
    pointers = row_pointers(rng, m, n)
    count = int(pointers[-1]) + 1
    P = lk.tensor("P", m + 1, pointers.dtype)
    rows = [slice(*pointers[i : i + 2]) for i in range(m)]
    if kind == 8:
        V, J, Y = lk.tensor("V", count, dtype), lk.tensor("J", count, "int32"), lk.tensor("Y", 7, dtype)
        v, y = (data(size, "int8", 4).astype(dtype) for size in (count, 7))
        j = data(count, "int32", 5) % 7

        def row(i):
            r = lk.axis("r", P[i + 1] - P[i])
            return lk.sum(V[P[i] + r] * Y[J[P[i] + r]], r)

        expected = np.array([(v[own] * y[j[own]]).sum() for own in rows])
        return lk.compute("C", m, row), {"P": pointers, "V": v, "J": j, "Y": y}, expected
    W, w = lk.tensor("W", (count, 3), "uint32"), data((count, 3), "uint32", 6)

    def hashed(i, j):
        r = lk.axis("r", P[i + 1] - P[i])
        return lk.reduce(then, (np.uint32(31), W[P[i] + r, j]), r, init=(1, 0))[1]

    padded = [np.pad(w[own].T, ((0, 0), (1, 0))) for own in rows]
    expected = np.array([horner(np.full_like(terms, 31), terms)[:, -1] for terms in padded])
    return lk.compute("C", (m, 3), hashed), {"P": pointers, "W": w}, expected
