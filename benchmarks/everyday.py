"""Expressions that are not operators, each as labkit, numpy and torch would have it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import labkit as lk

Shapes = list[tuple[int, ...]]


@dataclass
class Work:
    """`function` takes a module (labkit, numpy or torch) and the arrays. A peer with a better way has its own."""

    name: str
    function: Callable[..., Any]
    gpu: Shapes
    cpu: Shapes | None  # None if numpy has no fair counterpart
    numpy: Callable[..., Any] | None = None
    torch: Callable[..., Any] | None = None
    dtypes: tuple[str, ...] = ()  # of the first arrays; the rest are float32
    sizes: list[str] = field(
        default_factory=list
    )  # a letter for each axis of each array, if only a call tells them


def softmax(m: Any, x: Any, axis: int = 1) -> Any:
    powers = m.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def normalized(m: Any, x: Any, axes: Any) -> Any:
    return (x - x.mean(axes, keepdims=True)) / m.sqrt(x.var(axes, keepdims=True) + 1e-5)


def layer_norm(m: Any, x: Any, gain: Any, bias: Any) -> Any:
    return normalized(m, x, 1) * gain + bias


def rms_norm(m: Any, x: Any, gain: Any) -> Any:
    return x / m.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * gain


def group_norm(m: Any, x: Any) -> Any:
    return normalized(m, x.reshape(x.shape[0], 32, -1), 2).reshape(x.shape)


def logsumexp(m: Any, x: Any) -> Any:
    top = x.max(1, keepdims=True)
    return m.log(m.exp(x - top).sum(1)) + top[:, 0]


def cross_entropy(m: Any, x: Any, targets: Any) -> Any:
    return ((logsumexp(m, x)[:, None] - x) * targets).sum(1).mean()


def logistic_loss(m: Any, x: Any, y: Any) -> Any:
    return (m.maximum(x, 0) - x * y + m.log(1 + m.exp(-abs(x)))).mean()


def cosine(m: Any, a: Any, b: Any) -> Any:
    return (a * b).sum(1) / m.sqrt((a * a).sum(1) * (b * b).sum(1))


def gelu(m: Any, x: Any, bias: Any) -> Any:
    y = x + bias
    return 0.5 * y * (1 + m.tanh(0.7978846 * (y + 0.044715 * y * y * y)))


def max_pool(m: Any, x: Any) -> Any:
    n, c, h, w = x.shape
    return x.reshape(n, c, h // 2, 2, w // 2, 2).max((3, 5))


def average_pool(m: Any, x: Any) -> Any:
    r, s = lk.axis("r", 3), lk.axis("s", 3)
    shape = (*x.shape[:2], *((side - 1) // 2 for side in x.shape[2:]))
    return lk.compute("y", shape, lambda n, c, h, w: lk.sum(x[n, c, 2 * h + r, 2 * w + s], r, s) / 9)


def shifted_sum(x: Any, weights: Any, step: int = 1) -> Any:
    """A filter over the last two axes, as numpy does it best: a pass for each tap."""
    windows = sliding_window_view(x, weights.shape[-2:], (-2, -1))[..., ::step, ::step, :, :]
    total = np.zeros(windows.shape[:-2], x.dtype)
    for r, s in np.ndindex(weights.shape[-2:]):
        total += windows[..., r, s] * weights[..., r, s, None, None]
    return total


def laplacian(m: Any, x: Any) -> Any:
    return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]


def heat(m: Any, x: Any) -> Any:
    c = slice(1, -1)
    sides = x[:-2, c, c] + x[2:, c, c] + x[c, :-2, c] + x[c, 2:, c] + x[c, c, :-2] + x[c, c, 2:]
    return 0.4 * x[c, c, c] + 0.1 * sides


def sobel(m: Any, x: Any) -> Any:
    across, down = x[:, 2:] - x[:, :-2], x[2:] - x[:-2]
    gx = across[:-2] + 2 * across[1:-1] + across[2:]
    gy = down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
    return m.sqrt(gx * gx + gy * gy)


def filtered(m: Any, x: Any, weights: Any) -> Any:
    """With the edges repeated."""
    (height, width), side = x.shape, weights.shape[0]
    r, s = lk.axis("r", side), lk.axis("s", side)

    def near(at: Any, extent: int) -> Any:
        return lk.minimum(lk.maximum(at - side // 2, 0), extent - 1)

    return lk.compute(
        "y", x.shape, lambda i, j: lk.sum(x[near(i + r, height), near(j + s, width)] * weights[r, s], r, s)
    )


def depthwise(m: Any, x: Any, weights: Any) -> Any:
    r, s, padded = lk.axis("r", 3), lk.axis("s", 3), lk.ops.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)))
    return lk.compute(
        "y", x.shape, lambda n, c, h, w: lk.sum(padded[n, c, h + r, w + s] * weights[c, r, s], r, s)
    )


def fir(m: Any, x: Any, taps: Any) -> Any:
    k = lk.axis("k", taps.shape[0])
    return lk.compute("y", x.shape[0] - taps.shape[0] + 1, lambda i: lk.sum(x[i + k] * taps[k], k))


def city_block(m: Any, a: Any, b: Any) -> Any:
    return abs(a[:, None] - b[None]).sum(2)


def squared_distances(m: Any, a: Any, b: Any) -> Any:
    return ((a[:, None] - b[None]) ** 2).sum(2)


def by_product(m: Any, a: Any, b: Any) -> Any:
    """Squared distances as array libraries find them: quicker, and less exact."""
    return (a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * (a @ b.T)


def gravity(m: Any, places: Any, masses: Any) -> Any:
    apart = places[None] - places[:, None]
    return (apart * (masses * ((apart * apart).sum(2) + 0.01) ** -1.5)[:, :, None]).sum(1)


def gram(m: Any, x: Any) -> Any:
    return x @ x.T


def product(m: Any, a: Any, b: Any) -> Any:
    return a @ b


def functional(name: str, *args: Any, **options: Any) -> Callable[..., Any]:
    """One of torch's own routines, with the arrays first."""
    return lambda m, *arrays: getattr(m.nn.functional, name)(*arrays, *args, **options)


ROWS, CPU_ROWS = (8192, 4096), (2048, 4096)
IMAGES, CPU_IMAGES = (32, 128, 112, 112), (8, 64, 112, 112)
# fmt: off
SUITE = [
    Work("layer norm", layer_norm, [ROWS, (4096,), (4096,)], [CPU_ROWS, (4096,), (4096,)],
         torch=lambda m, x, g, b: m.nn.functional.layer_norm(x, g.shape, g, b)),
    Work("layer norm, short rows", layer_norm, [(262144, 96), (96,), (96,)], [(65536, 96), (96,), (96,)],
         torch=lambda m, x, g, b: m.nn.functional.layer_norm(x, g.shape, g, b)),
    Work("RMS norm", rms_norm, [ROWS, (4096,)], [CPU_ROWS, (4096,)]),
    Work("batch norm", lambda m, x: normalized(m, x, (0, 2, 3)), [IMAGES], [CPU_IMAGES],
         torch=functional("batch_norm", None, None, training=True)),
    Work("group norm", group_norm, [IMAGES], [CPU_IMAGES], torch=functional("group_norm", 32)),
    Work("standardized columns", lambda m, x: normalized(m, x, 0), [(65536, 512)], [(16384, 512)],
         torch=lambda m, x: (x - x.mean(0)) / m.sqrt(x.var(0, correction=0) + 1e-5)),
    Work("unit vectors of 3", lambda m, x: x / m.sqrt((x * x).sum(1, keepdims=True)), [(1 << 23, 3)], [(1 << 21, 3)]),
    Work("softmax over channels", softmax, [(16, 21, 256, 256)], [(4, 21, 256, 256)], torch=functional("softmax", 1)),
    Work("logsumexp, long rows", logsumexp, [(1024, 50257)], [(256, 50257)], torch=lambda m, x: x.logsumexp(1)),
    Work("cross entropy", cross_entropy, [ROWS] * 2, [CPU_ROWS] * 2, torch=functional("cross_entropy")),
    Work("mean squared error", lambda m, a, b: ((a - b) ** 2).mean(), [ROWS] * 2, [CPU_ROWS] * 2,
         torch=functional("mse_loss")),
    Work("logistic loss", logistic_loss, [ROWS] * 2, [CPU_ROWS] * 2,
         torch=functional("binary_cross_entropy_with_logits")),
    Work("cosine of rows", cosine, [(32768, 768)] * 2, [(8192, 768)] * 2, torch=functional("cosine_similarity")),
    Work("bias and GELU", gelu, [ROWS, (4096,)], [CPU_ROWS, (4096,)],
         torch=lambda m, x, b: m.nn.functional.gelu(x + b, approximate="tanh")),
    Work("2 * x + 1", lambda m, x: 2 * x + 1, [ROWS], [CPU_ROWS]),
    Work("x + x.T", lambda m, x: x + x.T, [(4096, 4096)], [(2048, 2048)]),
    Work("max pool 2 x 2", max_pool, [IMAGES], [CPU_IMAGES], torch=functional("max_pool2d", 2)),
    Work("average pool 3 x 3, step 2", average_pool, [IMAGES], [CPU_IMAGES],
         lambda m, x: shifted_sum(x, np.full((3, 3), 1 / 9, "float32"), 2), functional("avg_pool2d", 3, 2)),
    Work("global average pool", lambda m, x: x.mean((2, 3)), [(256, 2048, 7, 7)], [(64, 2048, 7, 7)]),
    Work("5-point stencil", laplacian, [(4096, 4096)], [(2048, 4096)]),
    Work("7-point stencil", heat, [(256, 256, 256)], [(128, 256, 256)]),
    Work("Sobel", sobel, [(4096, 4096)], [(2048, 4096)]),
    Work("9 x 9 filter", filtered, [(4096, 4096), (9, 9)], [(2048, 2048), (9, 9)],
         lambda m, x, w: shifted_sum(np.pad(x, 4, "edge"), w),
         lambda m, x, w: m.nn.functional.conv2d(m.nn.functional.pad(x[None], [4] * 4, "replicate"), w[None, None])[0]),
    Work("depthwise 3 x 3", depthwise, [IMAGES, (128, 3, 3)], [CPU_IMAGES, (64, 3, 3)],
         lambda m, x, w: shifted_sum(np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1))), w),
         lambda m, x, w: m.nn.functional.conv2d(x, w[:, None], padding=1, groups=len(w))),
    Work("filter of 127 taps", fir, [(1 << 24,), (127,)], [(1 << 21,), (127,)], lambda m, x, w: np.correlate(x, w),
         lambda m, x, w: m.nn.functional.conv1d(x[None], w[None, None])[0]),
    Work("city-block distances", city_block, [(8192, 64)] * 2, [(1024, 64)] * 2, torch=city_block),
    Work("squared distances", squared_distances, [(8192, 64)] * 2, [(2048, 64)] * 2, by_product, by_product),
    Work("nearest point", lambda m, a, b: squared_distances(m, a, b).min(1), [(32768, 3), (8192, 3)], [(4096, 3)] * 2,
         lambda m, a, b: by_product(m, a, b).min(1), lambda m, a, b: squared_distances(m, a, b).amin(1)),
    Work("n-body", gravity, [(16384, 3), (16384,)], [(2048, 3), (2048,)]),
    Work("x @ x.T", gram, [(4096, 1024)], [(1024, 1024)]),
    Work("a.T @ b", lambda m, a, b: a.T @ b, [(4096, 2048)] * 2, [(1024, 1024)] * 2),
    Work("centred, times w.T", lambda m, x, w: (x - x.mean(1, keepdims=True)) @ w.T,
         [(8192, 1024), (1024, 1024)], [(2048, 1024), (512, 1024)]),
    Work("attention scores", lambda m, q, k: (lk.ops if m is lk else m).einsum("hid,hjd->hij", q, k) * 0.125,
         [(32, 1024, 64)] * 2, [(8, 1024, 64)] * 2, lambda m, q, k: q @ k.transpose(0, 2, 1) * 0.125),
    Work("a long, thin product", product, [(128, 131072), (131072, 128)], [(128, 65536), (65536, 128)]),
    Work("16 rows times a matrix", product, [(16, 8192), (8192, 8192)], [(16, 4096), (4096, 4096)]),
    Work("the same in float16", product, [(16, 8192), (8192, 8192)], None, dtypes=("float16",) * 2),
    Work("a matrix times 3 columns", product, [(32768, 1024), (1024, 3)], [(16384, 1024), (1024, 3)]),
    Work("a vector times a matrix", product, [(8192,), (8192, 8192)], [(4096,), (4096, 4096)]),
    Work("float16 3 x 3 convolution", lambda m, x, w: lk.ops.conv2d(x, w, pad=1), [(32, 128, 56, 56), (128, 128, 3, 3)],
         None, torch=functional("conv2d", padding=1), dtypes=("float16",) * 2),
    Work("softmax, run-time sizes", softmax, [ROWS], [CPU_ROWS], torch=functional("softmax", 1), sizes=["mn"]),
    Work("RMS norm, run-time sizes", rms_norm, [(32768, 1024), (1024,)], [(8192, 1024), (1024,)], sizes=["mn", "n"]),
    Work("dot product, run-time size", lambda m, a, b: (a * b).sum(), [(1 << 25,)] * 2, [(1 << 23,)] * 2,
         sizes=["n", "n"]),
    Work("linear and ReLU, run-time sizes", lambda m, x, w, b: m.maximum(x @ w.T + b, 0),
         [(4096, 1024), (4096, 1024), (4096,)], [(1024, 1024), (1024, 1024), (1024,)],
         torch=lambda m, x, w, b: m.nn.functional.linear(x, w, b).relu(), sizes=["mk", "nk", "n"]),
]
# fmt: on
