"""Run under `oclgrind --inst-counts`. Before Oclgrind's report on each call, it prints what labkit counts."""

import ctypes
import json
import random

import numpy as np
from examples import data, doubled, matmul, tiled, transpose, vectorized
from explained import blur, box, n_body, small_filter, unpack
from random_programs import expression, scheduled

import labkit as lk
from labkit.analysis.accesses import summary
from labkit.analysis.traffic import executed
from labkit.problems.function_object import FunctionObject


def run(name, x, inputs=None):
    kernel = lk.build(x, "oclgrind")
    problem, target = kernel._problem, kernel.device._target
    compiled = problem.compiled(kernel.knobs, target)
    if isinstance(problem, FunctionObject):
        inputs, sizes = {}, problem.arguments(target)
    else:
        arrays = (array for array in compiled.program.arrays if array.role == "input")
        inputs = sizes = inputs or {array.name: data(array.shape, array.dtype) for array in arrays}
    found = executed(compiled, sizes)
    local = sum(a.count * a.element_bytes for a in summary(compiled, sizes) if a.scope == "local")
    print(
        "@@",
        json.dumps({"name": name, "global": found.nbytes, "local": local, "exact": found.exact}),
        flush=True,
    )
    kernel(**inputs)
    ctypes.CDLL(None).fflush(None)


def neighbours():
    x, y = data((9, 32)), np.zeros((9, 30), "float32")

    def body(i, j):
        y[i, j] += x[i, j] * x[i, j] + (x[i, j + 2] if j % 2 else np.float32(0))

    return FunctionObject(y.shape, body)


def triangle():
    p, energy, n = data((40, 2)), np.zeros(40, "float32"), 37

    def body(i):
        total = np.float32(0)
        for j in range(i + 1, n):
            total += p[j, 0] * p[j, 1] * p[j, 0]
        energy[i] = total

    return FunctionObject(40, body)


def main():
    blocks = lk.schedule(matmul(22, 40, 16)).split("i", 4).split("j", 8).reorder("jo", "k", "ii", "ji")
    ragged = tiled(matmul(21, 45, 19), 4, 4, 8).cache_read("B", "local", at="ko", vector=4)
    named = {
        "the library's matmul": matmul(64, 64, 64),
        "blocks in registers": blocks.unroll("ii").vectorize("ji"),
        "ragged tiles": ragged,
        "a pipeline": ragged.pipeline("ko", 2),
        "a small filter": lk.schedule(small_filter(16)),
        "a transpose": transpose(50, 70, pad=1),
        "an inlined blur": blur("inline", 32),
        "a staged box filter": box(2, 32).cache_read("x", "local", at="jo"),
        "n-body": lk.schedule(n_body(40)),
        "an image by texels": unpack(True, 4),
        "an image by lanes": unpack(False, 4),
        "a function object that updates": neighbours(),
        "a function object over a triangle": triangle(),
    }
    for name, x in named.items():
        run(name, x)
    run("a run-time size", vectorized(doubled(lk.size("n")), 4), {"x": data(1003)})
    for seed in range(30):
        rng = random.Random(seed)
        output, inputs, _ = expression(rng, longer=0)
        if all(array.dtype != "float16" for array in inputs.values()):  # a call hides the size of a texel
            run(f"random {seed}", scheduled(rng, output, "oclgrind"), inputs)


if __name__ == "__main__":
    main()
