"""Kernels for the tests of explanations. Several are those of the lessons."""

import numpy as np

import labkit as lk
from labkit.api import problem_of
from labkit.problems.function_object import FunctionObject
from labkit.runtime.devices import target_of
from labkit.scheduling.knobs import settle


def compiled_for(x, target="nvidia", knobs=None):
    problem, target = problem_of(x), target_of(target)
    return problem.compiled(settle(problem.knobs(target), knobs), target)


def in_tiles(output, rows, columns):
    s = lk.schedule(output).split("i", rows).split("j", columns).reorder("io", "jo", "ii", "ji")
    return s.bind(io="group.y", jo="group.x", ii="local.y", ji="local.x")


def blur(first_stage, n=768):
    s = in_tiles(lk.ops.blur(lk.tensor("picture", (n, n)), radius=3, name="blur"), 16, 32)
    return {"stored": s, "inline": s.inline("blur_x"), "compute_at": s.compute_at("blur_x", at="jo")}[
        first_stage
    ]


def box(radius, n=512):
    x = lk.tensor("x", (n + 2 * radius, n + 2 * radius))
    a, b = lk.axis("a", 2 * radius + 1), lk.axis("b", 2 * radius + 1)
    return in_tiles(lk.compute("y", (n, n), lambda i, j: lk.sum(x[i + a, j + b], a, b)), 16, 16)


def small_filter(n=1024):
    x, w, a, b = lk.tensor("x", (n + 2, n + 2)), lk.tensor("w", (3, 3)), lk.axis("a", 3), lk.axis("b", 3)
    return lk.compute("y", (n, n), lambda i, j: lk.sum(x[i + a, j + b] * w[a, b], a, b))


def n_body(n):
    p, k = lk.tensor("p", (n, 3)), lk.axis("k", n)

    def pull(i, axis):
        squared = sum((p[k, c] - p[i, c]) ** 2 for c in range(3)) + 0.01
        return (p[k, axis] - p[i, axis]) / (squared * lk.sqrt(squared))

    return lk.compute("force", (n, 3), lambda i, axis: lk.sum(pull(i, axis), k))


def unpack(by_texel=True, n=128):
    x = lk.tensor("x", (1, 16, n, n, 4))
    y = lk.compute("y", (1, 64, n, n), lambda n, c, h, w: lk.maximum(x[n, c // 4, h, w, c % 4], 0))
    s = lk.schedule(y).texture("x")
    return s if by_texel else s.split("w", 4).vectorize("wi")


def mandelbrot(number=float):
    counts, zero, step = np.zeros((400, 600), np.int32), number(0), number(0.0055)

    def body(row, column):
        x, y, n = zero, zero, 0
        while n < 100 and x * x + y * y < 4:
            x, y, n = x * x - y * y + column * step - 2, 2 * x * y + row * step - 1, n + 1
        counts[row, column] = n

    return FunctionObject(counts.shape, body)
