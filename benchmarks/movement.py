"""Every data-movement operator at 1 and 4 bytes an element, on a round shape and an awkward one.

Bandwidth counts each element of the result once written, and each element of the input that is used once
read. On a CPU, each side is a whole call that allocates its result, and so is the copy. Where numpy or torch
would give a view (a transpose, a slice, `flatten`), the peer makes it contiguous, since our result is.

Arguments choose the cases whose labels hold them all.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from common import against_peer, checked_timer, default_device, geometric_mean, header, random_array, row

import labkit as lk
from labkit.analysis.work import traffic
from labkit.frontend.expressions.algorithm import algorithm_of

ops = lk.ops
Shape = tuple[int, ...]
BORDER = ((0, 0), (1, 1), (1, 1), (0, 0))


def _reordered(
    order: tuple[int, ...], split: Shape | None = None, shape: Shape | None = None
) -> tuple[Any, Any]:
    """For numpy and for torch: see an array as `split`, copy it with its axes in `order`, and see that as `shape`."""

    def with_numpy(x: Any) -> Any:
        moved = np.ascontiguousarray(x.reshape(split or x.shape).transpose(order))
        return moved.reshape(shape or moved.shape)

    def with_torch(x: Any) -> Any:
        moved = x.reshape(split or x.shape).permute(order).contiguous()
        return moved.view(shape or moved.shape)

    return with_numpy, with_torch


def _numpy_im2col(x: Any) -> Any:
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, BORDER), (3, 3), (1, 2))
    return np.ascontiguousarray(windows.transpose(0, 1, 2, 4, 5, 3)).reshape(len(x), -1, 9 * x.shape[3])


def _torch_pad(x: Any, *widths: int) -> Any:
    import torch

    return torch.nn.functional.pad(x, widths)


def _torch_im2col(x: Any) -> Any:
    windows = _torch_pad(x, 0, 0, 1, 1, 1, 1).unfold(1, 3, 1).unfold(2, 3, 1)
    return windows.permute(0, 1, 2, 4, 5, 3).contiguous().view(len(x), -1, 9 * x.shape[3])


def cases(dtype: str, mebibytes: int) -> Iterator[tuple[str, Any, Any, Any]]:
    """A label, an expression of about that size, and the same work in numpy and in torch."""
    elements = (mebibytes << 20) // np.dtype(dtype).itemsize
    for kind, (h, w, c), columns in (("round", (64, 64, 64), 8192), ("awkward", (58, 74, 35), 5003)):
        n, rows = elements // (h * w * c) // 4 * 4, elements // columns
        matrix, nhwc = lk.tensor("x", (rows, columns), dtype), lk.tensor("x", (n, h, w, c), dtype)
        nchw, deep = lk.tensor("x", (n, c, h, w), dtype), lk.tensor("x", (n, h // 2, w // 2, 4 * c), dtype)
        found = {
            "transpose": (ops.permute(matrix, (1, 0)), *_reordered((1, 0))),
            "permute": (ops.permute(nchw, (0, 2, 3, 1)), *_reordered((0, 2, 3, 1))),
            "pad": (
                ops.pad(nhwc, BORDER),
                lambda x: np.pad(x, BORDER),
                lambda x: _torch_pad(x, 0, 0, 1, 1, 1, 1),
            ),
            "space_to_depth": (
                ops.space_to_depth(nhwc, 2),
                *_reordered((0, 1, 3, 2, 4, 5), (n, h // 2, 2, w // 2, 2, c), (n, h // 2, w // 2, 4 * c)),
            ),
            "depth_to_space": (
                ops.depth_to_space(deep, 2),
                *_reordered((0, 1, 3, 2, 4, 5), (n, h // 2, w // 2, 2, 2, c), (n, h, w, c)),
            ),
            "space_to_batch": (
                ops.space_to_batch(nhwc, 2, 0),
                *_reordered((2, 4, 0, 1, 3, 5), (n, h // 2, 2, w // 2, 2, c), (4 * n, h // 2, w // 2, c)),
            ),
            "batch_to_space": (
                ops.batch_to_space(nhwc, 2, 0),
                *_reordered((2, 3, 0, 4, 1, 5), (2, 2, n // 4, h, w, c), (n // 4, 2 * h, 2 * w, c)),
            ),
            "im2col": (
                ops.im2col(lk.tensor("x", (n // 4, h, w, c), dtype), 3, pad=1, layout="NHWC"),
                _numpy_im2col,
                _torch_im2col,
            ),
            "col2im": (
                ops.col2im(lk.tensor("x", (n, h * w, c), dtype), (h, w)),
                *_reordered((0, 2, 1), shape=(n, c, h, w)),
            ),
            "flatten": (
                ops.flatten(nchw),
                lambda x: x.reshape(len(x), -1).copy(),
                lambda x: x.flatten(1).clone(),
            ),
            "gather": (
                ops.gather(matrix, lk.tensor("rows", rows, "int32")),
                lambda x, at: x[at],
                lambda x, at: x.index_select(0, at),
            ),
            "tile": (
                ops.tile(lk.tensor("x", (rows // 2, columns // 2), dtype), (2, 2)),
                lambda x: np.tile(x, (2, 2)),
                lambda x: x.repeat(2, 2),
            ),
            "strided_slice": (
                ops.strided_slice(matrix, (0, 0), (rows, columns), (2, 1)),
                lambda x: x[::2].copy(),
                lambda x: x[::2].contiguous(),
            ),
            "fill": (
                ops.fill((rows, columns), 7, dtype),
                partial(np.full, (rows, columns), 7, dtype),
                partial(_torch_full, (rows, columns), dtype),
            ),
        }
        yield from ((f"{name}, {dtype}, {kind}", *rest) for name, rest in found.items())


def _torch_full(shape: Shape, dtype: str) -> Any:
    import torch

    return torch.full(shape, 7, dtype=getattr(torch, dtype), device="cuda")


def inputs_of(out: Any) -> dict[str, Any]:
    values = {}
    for buffer in algorithm_of(out).inputs:
        shape = tuple(int(n.hi) for n in buffer.shape)
        is_index = buffer.name == "rows"
        values[buffer.name] = (
            np.random.default_rng(0).permutation(shape[0]).astype("int32")
            if is_index
            else random_array(shape, buffer.dtype)
        )
    return values


def copy_bandwidth(mebibytes: int) -> float:
    """numpy's copy on a CPU and the driver's own on a GPU, or ours if that is faster."""
    import pyopencl as cl

    from labkit.backends.driver import Run
    from labkit.runtime.direct import driver_for

    x = lk.tensor("x", mebibytes << 18)
    kernel, data = lk.build(lk.compute("y", x.shape, lambda i: x[i])), random_array(x.shape, "float32")
    if kernel.device.kind != "gpu":
        return 2e-9 * data.nbytes / min(against_peer(kernel, {"x": data}, np.copy, None))
    driver = driver_for(kernel.device)
    buffers = [driver.buffer(data.nbytes) for _ in range(2)]
    driver.write(buffers[1], data)
    own = np.median([driver.seconds(Run([cl.enqueue_copy(driver.queue, *buffers)], 0)) for _ in range(15)])
    return float(2e-9 * data.nbytes / min(own, checked_timer(kernel, {"x": data}, data)()))


def main() -> None:
    gpu = default_device().kind == "gpu"
    mebibytes = 256 if gpu else 96
    copy = copy_bandwidth(mebibytes)
    print(f"Copy: {copy:.0f} GB/s")
    header("Operator", "GB/s", "Of copy", f"Times {'torch' if gpu else 'numpy'}")
    shares, ratios = [], []
    for dtype in ("uint8", "float32"):
        for label, out, with_numpy, with_torch in cases(dtype, mebibytes):
            if all(word in label for word in sys.argv[1:]):
                values, algorithm = inputs_of(out), algorithm_of(out)
                ours, peer = against_peer(lk.build(out), values, with_numpy, with_torch)
                speed = traffic(algorithm, values) / ours / 1e9
                shares.append(speed / copy)
                ratios.append(peer / ours)
                row(label, speed, shares[-1], ratios[-1])
    row("geometric mean", "", geometric_mean(shares), geometric_mean(ratios))
    row("least", "", min(shares), min(ratios))


if __name__ == "__main__":
    main()
