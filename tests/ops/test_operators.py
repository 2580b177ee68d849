"""Each operator against numpy, written from its specification, over random shapes, dtypes and knobs."""

import itertools
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from examples import bits, data

import labkit as lk
from labkit.api import problem_of
from labkit.checking.reference import with_numpy
from labkit.problems.base import CheckOptions
from labkit.runtime.comparison import mismatch
from labkit.runtime.direct import driver_for

ops = lk.ops
DTYPES = ["bool", "uint8", "float16", "int16", "float32", "int32", "float64", "complex64", "complex128"]
DTYPES += ["bfloat16"]
ROUNDS = int(os.environ.get("LABKIT_EXAMPLES", 4))


def extents(rng, rank, least=1):
    return tuple(
        rng.choice([least, 2, 3, 4, 9, 16, 35, 70][: 8 if rank < 3 else 6 if rank < 5 else 4])
        for _ in range(rank)
    )


def to_layout(images, layout):
    return images.transpose(0, 2, 3, 1) if layout == "NHWC" else images


def blocks(images, bh, bw):
    return [images[:, :, dy::bh, dx::bw] for dy in range(bh) for dx in range(bw)]


def windows(images, kernel, stride, pad, dilation, value=0):
    """(n, c, dy, dx, rows, columns)"""
    padded = np.pad(images, ((0, 0), (0, 0), (pad, pad), (pad, pad)), constant_values=value)
    rows, columns = (
        len(range(0, n - (k - 1) * dilation, stride)) for n, k in zip(padded.shape[2:], kernel, strict=True)
    )
    taps = [
        [
            padded[:, :, dy * dilation :: stride, dx * dilation :: stride][:, :, :rows, :columns]
            for dx in range(kernel[1])
        ]
        for dy in range(kernel[0])
    ]
    return np.array(taps).transpose(2, 3, 0, 1, 4, 5)


def moving(name, rng, dtype):
    """The operator as a function of tensors, its inputs, and the expected result."""
    rank, layout, (bh, bw) = (
        rng.randint(1, 6),
        rng.choice(["NCHW", "NHWC"]),
        (rng.randint(1, 3), rng.randint(1, 3)),
    )
    a, axis = bits(extents(rng, rank, rng.choice([0, 1, 1])), dtype), rng.randrange(-rank, rank)
    n, c, h, w = extents(rng, 4)
    images, value = bits((n, c, h * bh, w * bw), dtype), bits((1,), dtype, 5)[0]
    margins = ((min(bh - 1, 1), 0), (0, min(bw - 1, 1)))
    cropped = images[:, :, margins[0][0] :, : w * bw - margins[1][1]]
    if name == "permute":
        axes = [n - rng.choice([0, rank]) for n in rng.sample(range(rank), rank)]
        return lambda x: ops.permute(x, axes), [a], a.transpose(axes)
    if name == "flatten":
        return (
            lambda x: ops.flatten(x, axis),
            [a],
            a.reshape(int(np.prod(a.shape[:axis])), int(np.prod(a.shape[axis:]))),
        )
    if name == "tile":
        reps = [rng.choice([0, 1, 2, 2, 3]) for _ in range(rng.randint(1, 3))]
        return lambda x: ops.tile(x, reps), [a], np.tile(a, reps)
    if name == "fill":
        return lambda: ops.fill(a.shape, value, dtype), [], np.full(a.shape, value)
    if name == "pad":
        mode = rng.choice(["constant", "edge", "reflect", "symmetric"]) if a.size else "constant"
        widths = [[rng.choice([0, 1, 7 if rank < 4 else 2]) for _ in range(2)] for _ in range(rank)]
        return (
            lambda x: ops.pad(x, widths, mode, value),
            [a],
            np.pad(a, widths, mode, **({"constant_values": value} if mode == "constant" else {})),
        )
    if name == "gather":
        at = np.random.default_rng(0).integers(
            -a.shape[axis], max(a.shape[axis], 1), rng.choice([(), (5,), (2, 3)]) if a.shape[axis] else 0
        )
        return (
            lambda x, i: ops.gather(x, i, axis),
            [a, at.astype(rng.choice(["int8", "int32", "int64"]))],
            np.take(a, at, axis),
        )
    if name == "strided_slice":
        begin, end, strides = (
            [rng.choice(among) for _ in range(rank)]
            for among in ([0, 1, -1, 99], [-99, -1, 3, 99], [1, 1, 2, -1, -3])
        )
        masks = [
            rng.getrandbits(rank),
            rng.getrandbits(rank),
            rng.getrandbits(rank) & sum(1 << n for n in range(rank) if -a.shape[n] <= begin[n] < a.shape[n]),
        ]
        picks = [
            begin[n]
            if masks[2] >> n & 1
            else slice(
                None if masks[0] >> n & 1 else begin[n], None if masks[1] >> n & 1 else end[n], strides[n]
            )
            for n in range(rank)
        ]
        return lambda x: ops.strided_slice(x, begin, end, strides, *masks), [a], a[(*picks, ...)]
    if name in ("space_to_depth", "depth_to_space"):
        pair = [to_layout(x, layout) for x in (images, np.concatenate(blocks(images, bh, bw), 1))][
            :: 1 if name[0] == "s" else -1
        ]
        return lambda x: getattr(ops, name)(x, (bh, bw), layout), pair[:1], pair[1]
    if name in ("space_to_batch", "batch_to_space"):
        batched = np.concatenate(blocks(np.pad(cropped, ((0, 0), (0, 0), *margins)), bh, bw))
        pair = [to_layout(x, layout) for x in (cropped, batched)][:: 1 if name[0] == "s" else -1]
        return lambda x: getattr(ops, name)(x, (bh, bw), margins, layout), pair[:1], pair[1]
    if name == "im2col":
        options = (rng.randint(1, 2), 2, rng.randint(1, 2))
        patches = windows(images, (bh, bw), *options).transpose(
            0, 4, 5, *((1, 2, 3) if layout == "NCHW" else (2, 3, 1))
        )
        return (
            lambda x: ops.im2col(x, (bh, bw), *options, layout),
            [to_layout(images, layout)],
            patches.reshape(n, -1, c * bh * bw),
        )
    product = images.reshape(n, c, -1).transpose(0, 2, 1)
    return lambda x: ops.col2im(x, images.shape[2:], layout), [product], to_layout(images, layout)


def computing(name, rng, dtype):
    rank = rng.randint(1, 3)
    a, axis = (
        data((*extents(rng, rank - 1), rng.choice([1, 5, 64, 300, 1027])), dtype),
        rng.randrange(-rank, rank),
    )
    if name == "matmul":
        m, n, k = (rng.choice([1, 5, 33, 70]) for _ in range(3))
        a, b = (
            data(rng.choice([(k,), (m, k), (3, m, k), (2, 1, m, k)]), dtype),
            data(rng.choice([(k,), (k, n), (3, k, n)]), dtype, 1),
        )
        return ops.matmul, [a, b], (a @ b).astype(dtype)
    if name == "softmax":
        powers = np.exp(
            (a := a.astype("float16" if dtype == "int32" else dtype) * 50).astype("float64")
            - a.max(axis, keepdims=True)
        )
        return lambda x: ops.softmax(x, axis), [a], (powers / powers.sum(axis, keepdims=True)).astype(a.dtype)
    if name == "conv2d":
        layout, options = (
            rng.choice(["NCHW", "NHWC"]),
            (rng.randint(1, 2), rng.randint(0, 2), rng.randint(1, 2)),
        )
        images, w = (
            data((2, 3, 8, 12), dtype),
            data((rng.choice([1, 5, 16]), 3, rng.randint(1, 3), rng.randint(1, 3)), dtype, 1),
        )
        expected = np.einsum(
            "ncyxhw,ocyx->nohw", windows(images, w.shape[2:], *options).astype("float64"), w.astype("float64")
        ).astype(dtype)
        return (
            lambda x, w: ops.conv2d(x, w, *options, layout),
            [to_layout(images, layout), w],
            to_layout(expected, layout),
        )
    if name == "layer_norm":
        a = a.astype("float16" if dtype == "int32" else dtype)
        axes = tuple(range(axis % rank, rank))
        gain, bias = (data(rng.choice([a.shape[axis:], a.shape[-1:], ()]), a.dtype, n) for n in (1, 2))
        wide = a.astype("float64")
        normal = (wide - wide.mean(axes, keepdims=True)) / np.sqrt(wide.var(axes, keepdims=True) + 1e-5)
        return (
            lambda *xs: ops.layer_norm(*xs, axis=axis),
            [a, gain, bias],
            (normal * gain + bias).astype(a.dtype),
        )
    layout = rng.choice(["NCHW", "NHWC"]) if name in ("max_pool", "grouped") else None
    if name == "max_pool":
        images, kernel = data((2, rng.choice([1, 8]), 7, 16), dtype), (rng.randint(2, 3), rng.randint(2, 4))
        options = rng.randint(1, 3), rng.randint(0, 1), rng.randint(1, 2)
        expected = windows(images.astype("float64"), kernel, *options, -np.inf).max((2, 3)).astype(dtype)
        pool = lambda x: ops.max_pool(x, kernel, *options, layout)  # noqa: E731
        return pool, [to_layout(images, layout)], to_layout(expected, layout)
    if name == "grouped":
        groups, (depth, each) = rng.choice([2, 3, 5]), rng.choice([(1, 1), (1, 2), (3, 4), (2, 16), (8, 19)])
        options = rng.randint(1, 2), rng.randint(0, 2), rng.randint(1, 2)
        images = data((2, groups * depth, 8, 12), dtype)
        w = data((groups * each, depth, rng.randint(1, 3), rng.randint(1, 3)), dtype, 1)
        patches = windows(images.astype("float64"), w.shape[2:], *options)
        parts = zip(np.split(patches, groups, 1), np.split(w.astype("float64"), groups), strict=True)
        expected = np.concatenate([np.einsum("ncyxhw,ocyx->nohw", *part) for part in parts], 1).astype(dtype)
        convolve = lambda x, w: ops.conv2d(x, w, *options, layout, groups=groups)  # noqa: E731
        return convolve, [to_layout(images, layout), w], to_layout(expected, layout)
    axis, keep = rng.choice([axis, None]), rng.random() < 0.5
    expected = getattr(np, name)(a.astype("float64") if "float16" in dtype else a, axis, keepdims=keep)
    return (
        lambda x: getattr(ops, name)(x, axis, keep),
        [a],
        expected.astype(dtype) if "float16" in dtype else expected,
    )


MOVING = "permute flatten tile fill pad gather strided_slice im2col col2im".split()
MOVING += "space_to_depth depth_to_space space_to_batch batch_to_space".split()
COMPUTING = "matmul softmax conv2d sum max min layer_norm max_pool grouped".split()


def check(name, seed, device):
    rng = random.Random(f"{name} {seed}")
    moves = name in MOVING
    make, inputs, expected = (moving if moves else computing)(
        name, rng, rng.choice(DTYPES if moves else ["float32", "float32", "float16", "bfloat16", "int32"])
    )
    out = make(*(lk.tensor(f"x{n}", a.shape, a.dtype) for n, a in enumerate(inputs)))
    kernel = lk.build(out, device)
    for _ in range(3 * (seed % 2)):  # odd seeds take random knobs, if they are possible
        knobs = {
            name: rng.choice(k.values)
            for name, k in problem_of(out).knobs(kernel.device._target).items()
            if rng.random() < 0.5
        }
        try:
            kernel = lk.build(
                out, device, knobs=knobs | ({"storage": "buffer"} if "storage" in knobs else {})
            )
        except lk.ScheduleError:
            continue
    values = {f"x{n}": a for n, a in enumerate(inputs)}
    algorithm = kernel.schedule.plan.algorithm
    reference = (
        kernel._problem.case(kernel.knobs, kernel.device._target, CheckOptions.of(values, None, None))
        .check.sets[0]
        .expected[out.name]
    )
    ours, context = kernel(**values), f"{out!r}\n{kernel}"
    assert mismatch(out.name, ours, reference) is None, context
    for result in (ours, with_numpy(algorithm, values)[0]):
        assert (result.shape, result.dtype) == (np.shape(expected), expected.dtype), context
        if moves:
            assert result.tobytes() == expected.tobytes(), context
        else:
            near = {"float16": 4e-3, "bfloat16": 3e-2}.get(expected.dtype.name, 1e-4)
            np.testing.assert_allclose(
                result.astype("f8"), expected.astype("f8"), near, near, err_msg=context
            )


@pytest.mark.parametrize("name", MOVING + COMPUTING)
def test_an_operator_agrees_with_numpy(name, device):
    for seed in range(ROUNDS):
        check(name, seed + 100 * bool(device), device)


def test_operators_run_clean_under_oclgrind(oclgrind):
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    command = [oclgrind, "--data-races", "--uniform-writes", sys.executable, __file__]
    run = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": path})
    assert run.returncode == 0 and "Kernel:" not in run.stderr, run.stderr[:3000]


@pytest.mark.parametrize(
    "dtypes",
    [
        ("bool", "int8", "uint8"),
        ("float16", "bfloat16", "int16"),
        ("float32", "int32", "uint32"),
        ("float64", "complex64", "int64"),
    ],
)
def test_types_of_one_size_share_their_source_and_their_build(dtypes):
    kernels = [lk.build(ops.pad(lk.tensor("x", (5, 6), dtype), 2, value=n)) for n, dtype in enumerate(dtypes)]
    assert len({kernel.source for kernel in kernels}) == 1
    before = driver_for(kernels[0].device).builds
    for n, (kernel, dtype) in enumerate(zip(kernels, dtypes, strict=True)):
        np.testing.assert_array_equal(kernel(a := data((5, 6), dtype)), np.pad(a, 2, constant_values=n))
    assert driver_for(kernels[0].device).builds == before + 1


def test_a_users_own_movement_is_retyped_widened_and_merged():
    x = lk.tensor("x", (8, 16, 32), "int8")
    source = lk.source(lk.compute("y", (8, 16, 32), lambda i, j, k: x[7 - i, j, k]), "nvidia")
    assert "const uchar *restrict x" in source and "uint4" in source and "% 16" not in source


def test_a_chain_of_operators_is_one_kernel():
    a = data((2, 6, 6, 3))
    chain = ops.flatten(ops.permute(ops.pad(ops.pad(lk.tensor("x", a.shape), 1), 1, "edge"), (0, 3, 1, 2)))
    product = ops.matmul(lk.tensor("p", (40, 8)), lk.tensor("q", (8, 40)))
    relu = lk.compute("relu", (40, 40), lambda i, j: lk.maximum(product[i, j], 0))
    assert [
        lk.build(y).source.count("__kernel") for y in (chain, relu, ops.softmax(lk.tensor("z", (9, 256))))
    ] == [1, 1, 1]
    np.testing.assert_array_equal(
        lk.build(chain)(a), np.pad(np.pad(a, 1), 1, "edge").transpose(0, 3, 1, 2).reshape(6, -1)
    )


def test_a_tensor_times_itself(device):
    x, a = lk.tensor("x", (70, 70)), data((70, 70))
    np.testing.assert_allclose(lk.build(ops.matmul(x, x), device)(a), a @ a, atol=1e-5)


def test_numpy_arrays_serve_as_shapes_and_axes():
    x = lk.tensor("x", np.array([1, 4, 6, 3]))
    assert ops.sum(
        ops.tile(ops.space_to_depth(x, np.array([2, 3])), np.array([2, 1])), np.array([0, 1])
    ).shape == (4, 18)


def test_conv2d_as_im2col_matmul_col2im():
    images, w = data((2, 3, 8, 8)), data((5, 3, 3, 3), seed=1)
    columns = ops.im2col(lk.tensor("x", images.shape), 3, pad=1)
    y = ops.col2im(ops.matmul(columns, ops.permute(ops.flatten(lk.tensor("w", w.shape)))), (8, 8))
    np.testing.assert_allclose(
        lk.build(y)(images, w), np.einsum("ncyxhw,ocyx->nohw", windows(images, (3, 3), 1, 1, 1), w), atol=1e-5
    )


@pytest.mark.parametrize("bad", [4, -5, 2**40])
def test_a_gather_index_out_of_range_raises(device, bad):
    kernel = lk.build(ops.gather(lk.tensor("x", (4, 3)), lk.tensor("at", 2, "int64")), device)
    with pytest.raises(lk.LabkitError, match="out of range for an axis of 4"):
        kernel(data((4, 3)), np.array([0, bad]))
    assert kernel(data((4, 3)), np.array([0, -4])).shape == (2, 3) and kernel.measure().ok


def test_a_bad_gather_index_reads_nothing_out_of_bounds(oclgrind):
    with pytest.raises(lk.LabkitError, match="index 99 is out of range"):  # a fault would be returned instead
        lk.sanitize(
            ops.gather(lk.tensor("x", (4, 3)), lk.tensor("at", 2, "int32")),
            inputs={"at": np.array([0, 99], "int32")},
        )


@pytest.mark.parametrize("target", ["cpu", "nvidia", "intel", "adreno", "mali", "vulkan"])
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "int64"])
def test_default_recipes_fit_their_targets_at_any_size(target, dtype, vulkan):
    for m, n, k in [
        (4, 4, 8192),
        (2048, 2048, 64),
        (1000, 5, 2048),
        (lk.size("m"), lk.size("n"), lk.size("k")),
    ]:
        a, b = lk.tensor("a", (m, k), dtype), lk.tensor("b", (k, n), dtype)
        for y in (ops.matmul(a, b), ops.permute(a), ops.sum(a), ops.max(a, 0), ops.max(a, 1), ops.pad(a, 1)):
            assert "compute_" in lk.source(y, target)
    assert "compute_" in lk.source(ops.permute(lk.tensor("a", (512, 512), "complex128")), target)


X = lk.tensor("x", (2, 5, 6, 3))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.permute(X, (0, 1, 1, 2)), "axes once"),
        (lambda: ops.pad(X, -1), "at least 0"),
        (lambda: ops.pad(X, 1, "wrap"), "no mode"),
        (lambda: ops.softmax(X, 4), "axis 4"),
        (lambda: ops.space_to_depth(X, 2), "multiple of 2"),
        (lambda: ops.matmul(X, X), "inner extents"),
        (lambda: ops.im2col(X, 9), "larger than"),
        (lambda: ops.strided_slice(X, [0], [1], [0]), "cannot be 0"),
        (lambda: ops.tile(np.ones(3), 2), "lk.tensor"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(lk.LabkitError, match=message):
        make()


if __name__ == "__main__":
    for name, seed in itertools.product(MOVING + COMPUTING, (200, 201)):
        check(name, seed, "oclgrind")
