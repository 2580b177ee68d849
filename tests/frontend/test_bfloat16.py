"""bfloat16 is ml_dtypes', and goes wherever float16 does but for textures and tensor cores."""

import math
import subprocess
import sys

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from examples import bits, data, vectorized
from ml_dtypes import bfloat16

import labkit as lk
from labkit.ir import dtypes

EVERY = np.arange(1 << 16, dtype="uint16").view(bfloat16)


def same(ours, expected):
    assert ours.dtype == expected.dtype
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(ours.astype("float64"), expected.astype("float64"))


def gelu(x, erf=lk.erf):
    return 0.5 * x * (1 + erf(x / math.sqrt(2)))


@pytest.mark.parametrize("width", [1, 4])
def test_a_cast_rounds_to_the_nearest_even_and_keeps_nan(device, width):
    low = np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    a = ((np.arange(1 << 16, dtype="uint32") << 16)[:, None] | low).ravel().view("float32")
    x = lk.tensor("x", a.size)
    with np.errstate(invalid="ignore"):
        expected = a.astype(bfloat16)
    same(lk.build(vectorized(x.astype(bfloat16), width), device)(a), expected)
    y = lk.compute("y", a.size, lambda i: x[i].astype("bfloat16").astype("float32"))
    same(lk.build(vectorized(y, width), device)(a), expected.astype("float32"))


def test_dividing_by_a_constant_is_exact_though_it_multiplies():
    divisors = EVERY[0x4000:0x4080:3]
    x = lk.tensor("x", EVERY.size, bfloat16)

    def element(row, i):
        chosen = x[i]
        for number, divisor in enumerate(divisors):
            chosen = lk.where(row == number, x[i] / divisor, chosen)
        return chosen

    kernel = lk.build(lk.schedule(lk.compute("y", (len(divisors), EVERY.size), element)))
    with np.errstate(invalid="ignore"):
        same(kernel(EVERY), EVERY / divisors[:, None])


@pytest.mark.parametrize(
    ("other", "result"),
    [
        *((weak, "bfloat16") for weak in (2, 0.5, True)),
        *((np.zeros((), name), "bfloat16") for name in ("bool", "int8", "uint8")),
        *((np.zeros((), name), "float32") for name in ("int16", "float16", "float32")),
        *((np.zeros((), name), "float64") for name in ("int32", "uint64", "float64")),
    ],
)
def test_it_is_promoted_as_float16_is(other, result):
    x = lk.tensor("x", 3, bfloat16)
    assert [y.dtype for y in (x * other, other - x, lk.where(x > other, x, other))] == [result] * 3


def test_gelu_with_python_constants_stays_bfloat16_and_is_checked(device):
    a = data(1000, bfloat16) * bfloat16(4)
    kernel = lk.build(gelu(lk.tensor("x", 1000, bfloat16)), device)
    ours = kernel(a)
    assert ours.dtype == bfloat16
    np.testing.assert_allclose(ours.astype("f8"), gelu(a.astype("f8"), np.vectorize(math.erf)), 2**-6, 2**-6)
    assert kernel.measure(repeats=1).status == "ok"
    if not device:
        assert kernel.edit(kernel.source.replace("(0.5f *", "(0.55f *")).measure(repeats=1).status == "wrong"


def test_sums_and_products_are_added_as_float32(device):
    a = np.ones((3, 1000), bfloat16)  # in bfloat16, a sum of ones would stop at 256
    x = lk.tensor("x", a.shape, bfloat16)
    kernel = lk.build([x.sum(1), x.mean(1), x @ x.T, lk.ops.einsum("ik,jk->j", x, x), x.max(1)], device)
    for ours, value in zip(kernel(a), [1000, 1, 1000, 3000, 1], strict=True):
        same(ours, np.full(ours.shape, value, bfloat16))
    assert kernel.measure(repeats=1).status == "ok"


def test_scalars_tables_and_padding_take_it(device):
    a, table = data(6, bfloat16), data(8, bfloat16, 1)
    x, gain = lk.tensor("x", 6, bfloat16), lk.scalar("gain", bfloat16)
    kernel = lk.build(lk.ops.pad(x, 1, value=0.3) * gain + lk.constant("table", table), device)
    for given in (1.7, bfloat16(1.7)):
        same(kernel(a, given), np.pad(a, 1, constant_values=0.3) * bfloat16(1.7) + table)
    assert kernel.measure(repeats=1).status == "ok"


def test_device_arrays_and_moved_bits():
    a = bits((33, 20), bfloat16)
    kernel = lk.build(lk.tensor("x", a.shape, bfloat16).T)
    queue = cl.CommandQueue(cl.create_some_context(interactive=False))
    assert kernel(cl.array.to_device(queue, a.copy())).get().tobytes() == a.T.tobytes()
    assert kernel.source == lk.build(lk.tensor("x", a.shape, "int16").T).source


def test_a_handwritten_kernel_takes_it_as_bits():
    source = """__kernel void flip(__global const ushort *x, __global ushort *y, ushort sign) {
        y[get_global_id(0)] = x[get_global_id(0)] ^ sign;
    }"""

    def status(expect):
        args = {"x": data(256, bfloat16), "y": np.zeros(256, bfloat16), "sign": np.uint16(0x8000)}
        own = lk.opencl(source, args=args, global_size=256, outputs=["y"], expect=expect)
        return lk.build(own).measure(repeats=1).status

    assert [status(lambda x: {"y": -x}), status(lambda x: {"y": -1.2 * x.astype("f4")})] == ["ok", "wrong"]


def test_a_function_object_takes_it():
    x, y, gain = data(100, bfloat16), np.zeros(100, bfloat16), bfloat16(1.7)

    def body(i):
        y[i] = gain * x[i] + bfloat16(math.erf(x[i]))

    kernel = lk.parallel_for(100, body)
    same(y, gain * x + np.vectorize(math.erf)(x.astype("f8")).astype(bfloat16))
    assert kernel.measure(repeats=1).status == "ok"


def test_an_export_runs(tmp_path):
    folder = lk.build(gelu(lk.tensor("x", 500, bfloat16))).export(tmp_path / "gelu")
    run = subprocess.run([sys.executable, folder / "run.py"], capture_output=True, text=True)
    assert run.stdout.startswith("correct"), run.stderr


def test_what_it_cannot_do_is_refused():
    x = lk.tensor("x", (4, 8), bfloat16)
    with pytest.raises(lk.LabkitError, match=r"\.astype\('bfloat16'\)"):
        lk.build(x + 1)(np.zeros((4, 8), "float32"))
    with pytest.raises(lk.LabkitError, match="float32 or float16"):
        lk.schedule(x + 1).texture("x")
    with pytest.raises(lk.LabkitError, match="numpy has no bitwise_and for bfloat16"):
        x & 1


def test_a_tuple_may_hold_it():
    assert dtypes.itemsize("bfloat16,int32") == 6 and not dtypes.is_float("bfloat16,int32")
    assert dtypes.dtype_info("bfloat16").eps == 2**-7


@pytest.mark.parametrize("width", [1, 2, 8])
def test_nvidias_own_instructions_round_alike(nvidia, width):
    a = bits((1 << 16,), "float32")
    with np.errstate(all="ignore"):
        same(
            lk.build(vectorized(lk.tensor("x", a.size).astype(bfloat16), width), nvidia)(a),
            a.astype(bfloat16),
        )
        x = lk.tensor("x", EVERY.size, bfloat16)
        y = lk.compute("y", EVERY.size, lambda i: x[i] * 3 + 1)
        same(lk.build(vectorized(y, width), nvidia)(EVERY), EVERY * 3 + 1)
        ours = lk.build(
            vectorized(lk.compute("y", x.size, lambda i: lk.erf(x[i].astype("f4"))), width), nvidia
        )
        np.testing.assert_allclose(ours(EVERY), np.vectorize(math.erf)(EVERY.astype("f8")), 2**-19, 2**-126)


@pytest.mark.parametrize("lanes", [1, 4])
def test_float16_is_rounded_on_the_way_too(lanes, device):
    halves = np.arange(0x7C00, dtype="uint16").view("float16").astype("float32")
    ties = (halves + np.r_[halves[1:], np.float32(65536)]) / 2
    values = np.r_[halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.float32([1e-30, 1e30])]
    values = np.r_[values, -values]
    x = lk.tensor("x", len(values))
    y = lk.compute("y", len(values), lambda i: x[i].astype("float16").astype("float32"))
    with np.errstate(over="ignore"):
        expected = values.astype("float16").astype("float32")
    found = lk.build(lk.schedule(y).split("i", lanes).vectorize("ii"), device)(values)
    np.testing.assert_array_equal(found.view("uint32"), expected.view("uint32"))
