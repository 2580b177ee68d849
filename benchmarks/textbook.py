"""Scans, histograms, places of maxima, sparse products, layer norm and GELU, at their defaults.

On a GPU the peers are torch, whose sparse product is cuSPARSE's; on a CPU, numpy and scipy. Arguments choose
cases by a part of their names.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import scipy.special
from common import (
    against_peer,
    checked_timer,
    default_device,
    header,
    in_turns,
    random_array,
    row,
    to_numpy,
    to_torch,
    torch_seconds,
)

import labkit as lk
from labkit import ops

Arrays = dict[str, Any]


@dataclass
class Case:
    """Each function takes the arrays in order. That for torch takes the module first."""

    name: str
    arrays: Callable[[], Arrays]
    ours: Callable[..., Any]
    numpy: Callable[..., Any]
    torch: Callable[..., Any]
    tolerance: float | None = None  # of the largest result
    compiles: bool = False  # whether torch.compile is a peer too


def sparse_product(pointers: Any, columns: Any, values: Any, x: Any) -> Any:
    def one_row(i: Any) -> Any:
        k = lk.axis("k", pointers[i + 1] - pointers[i])
        return lk.sum(values[pointers[i] + k] * x[columns[pointers[i] + k]], k)

    return lk.compute("y", pointers.shape[0] - 1, one_row)


def matrix(rows: int, even: bool) -> Arrays:
    """32 entries a row on average, in random columns. The power law has the exponent 2.5."""
    rng = np.random.default_rng(0)
    lengths = np.full(rows, 32) if even else np.minimum(11 * (1 + rng.pareto(1.5, rows)), rows).astype(int)
    pointers = np.r_[0, lengths.cumsum()].astype("int32")
    count = int(pointers[-1])
    columns = np.sort(np.repeat(np.arange(rows), lengths) * rows + rng.integers(0, rows, count)) % rows
    values, x = random_array((count,), "float32"), random_array((rows,), "float32", 1)
    return {"pointers": pointers, "columns": columns.astype("int32"), "values": values, "x": x}


def with_scipy(pointers: Any, columns: Any, values: Any, x: Any, made: dict[int, Any] = {}) -> Any:  # noqa: B006
    """The matrix is made once."""
    if len(values) not in made:
        made[len(values)] = scipy.sparse.csr_array((values, columns, pointers), (len(x), len(x)))
    return made[len(values)] @ x


def with_cusparse(torch: Any, pointers: Any, columns: Any, values: Any, x: Any) -> Any:
    return torch.sparse_csr_tensor(pointers, columns, values, (len(x), len(x)), check_invariants=False) @ x


def gelu(erf: Callable[[Any], Any], x: Any) -> Any:
    wide = x.astype("float32")
    return (0.5 * wide * (1 + erf(wide * 0.5**0.5))).astype(x.dtype)


def layer_norm(x: Any, gain: Any, bias: Any) -> Any:
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * gain + bias


def cases(gpu: bool) -> Iterator[Case]:
    long, side, rows = (2**28, 8192, 2**20) if gpu else (2**24, 4096, 2**18)

    def floats(*shape: int) -> Callable[[], Arrays]:
        return lambda: {"x": random_array(shape, "float32")}

    for name, shape, axis in [
        ("", (long,), 0),
        (" down columns", (side, side), 0),
        (" along rows", (side, side), 1),
    ]:
        ours = partial(ops.cumsum, axis=axis)
        peers = partial(np.cumsum, axis=axis), lambda t, x, axis=axis: x.cumsum(axis)
        yield Case(f"cumsum{name}", floats(*shape), ours, *peers, 2e-3)
    for name, mask in [("uniform", 255), ("all equal", 0)]:
        yield Case(
            f"bincount, {name}",
            lambda mask=mask: {"x": random_array((long,), "int32") & mask},
            partial(ops.bincount, length=256),
            partial(np.bincount, minlength=256),
            lambda t, x: t.bincount(x, minlength=256),
        )
    peers = partial(np.argmax, axis=1), lambda t, x: x.argmax(1)
    yield Case("argmax by row", floats(side, 4096), partial(ops.argmax, axis=1), *peers, compiles=True)
    yield Case(
        "layer norm",
        lambda: (
            floats(side, 4096)() | {name: random_array((4096,), "float32", 1) for name in ("gain", "bias")}
        ),
        ops.layer_norm,
        layer_norm,
        lambda t, x, gain, bias: t.nn.functional.layer_norm(x, gain.shape, gain, bias),
        1e-5,
        compiles=True,
    )
    yield Case(
        "GELU in bfloat16",
        lambda: {"x": (4 * random_array((side, side), "float32")).astype("bfloat16")},
        partial(gelu, lk.erf),
        partial(gelu, scipy.special.erf),
        lambda t, x: t.nn.functional.gelu(x),
        2**-7,
        compiles=True,
    )
    for name, even in [("even", True), ("power-law", False)]:
        arrays = partial(matrix, rows, even)
        yield Case(f"CSR product, {name} rows", arrays, sparse_product, with_scipy, with_cusparse, 1e-4)


def torch_peers(case: Case, values: Arrays) -> tuple[Any, list[Callable[[], float]]]:
    """Its result, and a timer for each way to run it."""
    import torch

    def function(*tensors: Any) -> Any:
        return case.torch(torch, *tensors)

    tensors = list(map(to_torch, values.values()))
    torch.compiler.reset()
    ways = [partial(way, *tensors) for way in (function, *[torch.compile(function)] * case.compiles)]
    return to_numpy(ways[0]()), [partial(torch_seconds, way, 7) for way in ways]


def tolerance(case: Case, expected: Any) -> float | None:
    return case.tolerance and case.tolerance * float(abs(expected).max())


def expression(case: Case, values: Arrays) -> Any:
    return case.ours(*(lk.tensor(name, x.shape, x.dtype) for name, x in values.items()))


def main() -> None:
    gpu, words = default_device().kind == "gpu", sys.argv[1:]
    header("Work", "labkit, ms", "Peer, ms", "Ratio")
    for case in (case for case in cases(gpu) if not words or any(word in case.name for word in words)):
        values = case.arrays()
        kernel = lk.build(expression(case, values))
        if gpu:
            expected, peers = torch_peers(case, values)
            own, *others = in_turns(
                checked_timer(kernel, values, expected, tolerance(case, expected)), *peers
            )
        else:
            atol = tolerance(case, case.numpy(*values.values()))
            own, *others = against_peer(kernel, values, case.numpy, None, atol)
        row(case.name, own * 1e3, min(others) * 1e3, min(others) / own)


if __name__ == "__main__":
    main()
