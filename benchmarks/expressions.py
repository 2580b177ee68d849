"""The expressions of everyday.py at their defaults: beside torch on a GPU, and as whole calls beside numpy on a CPU.

Arguments choose expressions by a part of their names.
"""

from __future__ import annotations

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from common import (
    checked_timer,
    default_device,
    geometric_mean,
    header,
    host_seconds,
    in_turns,
    random_array,
    row,
    to_torch,
    torch_seconds,
)
from everyday import SUITE, Shapes, Work

import labkit as lk
from labkit.measuring.ceilings import ceilings


def arrays(work: Work, shapes: Shapes) -> dict[str, Any]:
    dtypes = [*work.dtypes, *["float32"] * len(shapes)]
    return {"abc"[n]: random_array(shape, dtypes[n], n) for n, shape in enumerate(shapes)}


def expression(work: Work, values: dict[str, Any]) -> Any:
    shapes = [[lk.size(letter) for letter in axes] for axes in work.sizes] or [
        a.shape for a in values.values()
    ]
    tensors = (
        lk.tensor(name, shape, a.dtype) for (name, a), shape in zip(values.items(), shapes, strict=True)
    )
    return work.function(lk, *tensors)


def tolerance(expected: Any) -> float:
    return float(abs(expected).max()) * (2e-3 if expected.dtype == "float16" else 1e-4) + 1e-6


def torch_peers(work: Work, values: dict[str, Any]) -> tuple[Any, Any]:
    """Eager and compiled, each ready to call."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.compiler.reset()
    tensors = list(map(to_torch, values.values()))

    def function(*tensors: Any) -> Any:
        return (work.torch or work.function)(torch, *tensors)

    return partial(function, *tensors), partial(torch.compile(function, dynamic=bool(work.sizes)), *tensors)


def fill_compilers_cache(number: int) -> None:
    torch_peers(SUITE[number], arrays(SUITE[number], SUITE[number].gpu))[1]()


def on_gpu(chosen: list[Work]) -> dict[str, list[float]]:
    with ProcessPoolExecutor(8, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(fill_compilers_cache, map(SUITE.index, chosen)))
    header("Expression", "labkit, ms", "torch, ms", "torch.compile, ms", "Ratio")
    times = {}
    for work in chosen:
        values = arrays(work, work.gpu)
        peers = torch_peers(work, values)
        expected = peers[0]().cpu().numpy()
        ours = checked_timer(lk.build(expression(work, values)), values, expected, tolerance(expected))
        own, *others = times[work.name] = in_turns(ours, *(partial(torch_seconds, peer, 7) for peer in peers))
        row(work.name, own * 1e3, *(seconds * 1e3 for seconds in others), min(others) / own)
    if nine := times.get("9 x 9 filter"):
        copy, arithmetic = ceilings(lk.build(lk.ops.fill(1, 0)).device)
        least = max(2 * 4 * 4096**2 / copy, 2 * 81 * 4096**2 / arithmetic)
        print(
            f"\nThe 9 x 9 filter reaches {least / nine[0]:.2f} of its roofline, which is {least * 1e3:.3f} ms."
        )
    return times


def on_cpu(chosen: list[Work]) -> dict[str, list[float]]:
    header("Expression", "labkit, ms", "numpy, ms", "Ratio")
    times = {}
    for work in chosen:
        if work.cpu:
            values = arrays(work, work.cpu)
            ours = partial(lk.build(expression(work, values)), **values)
            peer = partial(work.numpy or work.function, np, *values.values())
            np.testing.assert_allclose(ours(), expected := peer(), rtol=0, atol=tolerance(expected))
            own, other = times[work.name] = in_turns(
                *(partial(host_seconds, f, 3) for f in (ours, peer)), pause=0.2
            )
            row(work.name, own * 1e3, other * 1e3, other / own)
    return times


def products(n: int = 1024) -> None:
    """Other arithmetic and other layouts, against our own plain product."""
    a, b, k = lk.tensor("a", (n, n)), lk.tensor("b", (n, n)), lk.axis("k", n)
    x, y = (random_array((n, n), "float32", seed) for seed in (0, 1))
    terms = {
        "a[i, k] * b[k, j]": (lambda i, j: a[i, k] * b[k, j], x @ y),
        "a[i, k] * b[k, j] * 0.5": (lambda i, j: a[i, k] * b[k, j] * 0.5, x @ y / 2),
        "a[i, k] * b[j, k]": (lambda i, j: a[i, k] * b[j, k], x @ y.T),
        "a[k, i] * b[k, j]": (lambda i, j: a[k, i] * b[k, j], x.T @ y),
        "(a[i, k] - b[j, k]) ** 2": (
            lambda i, j: (a[i, k] - b[j, k]) ** 2,
            (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T,
        ),
    }
    timers = []
    for term, expected in terms.values():
        kernel = lk.build(lk.compute("c", (n, n), lambda i, j, term=term: lk.sum(term(i, j), k)))
        timers.append(checked_timer(kernel, {"a": x, "b": y}, expected, tolerance(expected)))
    header(f"Sum over k, {n} cubed", "ms", "Against the first")
    for label, seconds in zip(terms, times := in_turns(*timers, rounds=5), strict=True):
        row(label, seconds * 1e3, times[0] / seconds)


def main() -> None:
    words = sys.argv[1:]
    chosen = [work for work in SUITE if not words or any(word in work.name for word in words)]
    gpu = default_device().kind == "gpu"
    times = (on_gpu if gpu else on_cpu)(chosen)
    if ratios := [min(others) / own for own, *others in times.values()]:
        print(f"\nGeometric mean of {len(ratios)}: {geometric_mean(ratios):.2f}. Least: {min(ratios):.2f}.")
    if not words or "products" in words:
        products(4096 if gpu else 1024)


if __name__ == "__main__":
    main()
