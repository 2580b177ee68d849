"""Whose memory a direct call uses: the caller's, or buffers that it keeps."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl.array as cla
import pytest
from examples import data

import labkit as lk
from labkit.runtime import buffers
from labkit.runtime.devices import pick
from labkit.runtime.direct import driver_for, runner_for

N = lk.size("n")


def mirrored(dtype="float32"):
    """Each element comes from another place, so a call that wrote over its input would be wrong."""
    x = lk.tensor("x", 256, dtype)
    return lk.compute("y", 256, lambda i: x[255 - i] + x[i] * x[i])


def centred():
    """Two kernels, with a temporary between them."""
    x = lk.tensor("x", (N, 8), "int32")
    total = lk.ops.sum(x, 0, name="total")
    return lk.schedule(lk.compute("y", (N, 8), lambda i, j: x[i, j] - total[j]))


@functools.cache
def built(algorithm, device, *args):
    return lk.build(algorithm(*args), device)


def rows(n):
    return np.arange(8 * n, dtype="int32").reshape(n, 8) % 11


@pytest.fixture(params=["shared", "copied", "vulkan"])
def where(request, monkeypatch):
    """The default device is the GPU if there is one. Otherwise the CPU stands in, and is denied the memory."""
    if request.param == "vulkan":
        return pick(request.getfixturevalue("vulkan"))
    if request.param == "shared":
        return pick("cpu")
    monkeypatch.setattr(driver_for(pick()), "borrow", lambda data, written: None)
    return pick()


@pytest.fixture
def allocated(monkeypatch):
    """Gives a list that follows the names of the arrays for which a device allocates memory."""

    def follow(device):
        driver, names = driver_for(device), []
        allocate = driver.allocate
        monkeypatch.setattr(
            driver, "allocate", lambda a, binding: names.append(a.name) or allocate(a, binding)
        )
        return names

    return follow


def kept_bytes(kernel):
    return runner_for(kernel._program, kernel.device, None)._buffers.nbytes


def placed(values, offset):
    """A copy that starts `offset` bytes past a multiple of 128."""
    raw = np.zeros(values.nbytes + 256, "uint8")
    start = -raw.ctypes.data % 128 + offset
    copy = raw[start : start + values.nbytes].view(values.dtype)
    copy[:] = values
    return copy


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
def test_the_cpu_uses_arrays_in_place_wherever_their_elements_are_aligned(dtype, allocated):
    kernel, x = built(mirrored, "cpu", dtype), (np.arange(256) % 7).astype(dtype)
    names, expected = allocated(kernel.device), x[::-1] + x * x
    for offset in (0, x.itemsize, 16):
        given, y = placed(x, offset), placed(0 * x, offset)
        given.flags.writeable = False
        assert kernel(given, y=y) is y and np.array_equal(y, expected)
    assert np.array_equal(kernel(x), expected) and kernel(x).flags.owndata
    assert names == []


@pytest.mark.parametrize(
    "form",
    [lambda x: placed(x, 1), lambda x: np.repeat(x, 2)[::2], lambda x: x.astype(">f4")],
    ids=["misaligned", "strided", "big-endian"],
)
def test_any_array_serves_as_input_or_output(where, form):
    x = np.arange(256, dtype="float32")
    given, y = form(x), form(0 * x)
    assert built(mirrored, where)(given, y=y) is y
    assert np.array_equal(y, x[::-1] + x * x) and np.array_equal(given, x)


@pytest.mark.parametrize("shift", [0, 3])
def test_an_output_may_lie_over_the_input(where, shift):
    whole = np.arange(259, dtype="float32")
    x = whole[:256].copy()
    built(mirrored, where)(whole[:256], y=whole[shift : shift + 256])
    assert np.array_equal(whole[shift : shift + 256], x[::-1] + x * x)


def test_two_results_may_not_share_memory_but_may_interleave(where):
    x = lk.tensor("x", 4)
    kernel, out = lk.build([x + 1, x * 2], where), np.zeros(8, "float32")
    with pytest.raises(lk.LabkitError, match="add and mul overlap"):
        kernel(np.ones(4, "float32"), add=out[:4], mul=out[3:7])
    assert not out.any()
    kernel(np.full(4, 3, "float32"), add=out[::2], mul=out[1::2])
    assert out.tolist() == [4, 6] * 4


def test_sizes_come_and_go_in_the_same_buffers_and_earlier_results_stay(where, allocated):
    kernel = built(centred, where)
    results = {40: kernel(rows(40))}
    names = allocated(where)
    results |= {n: kernel(rows(n)) for n in (3, 17, 39)}
    assert names == []
    results |= {n: kernel(rows(n)) for n in (0, 500, 1)}
    for n, y in results.items():
        assert np.array_equal(y, rows(n) - rows(n).sum(0))


def test_a_texture_is_made_again_only_for_another_shape(where, allocated):
    x = lk.tensor("x", (N, 8))
    kernel = lk.build(lk.schedule(lk.compute("y", (N, 8), lambda i, j: 2 * x[i, j])).texture("x"), where)
    names = allocated(where)
    for seed, n in enumerate((5, 5, 2)):
        assert np.array_equal(kernel(data((n, 8), seed=seed)), 2 * data((n, 8), seed=seed))
    assert names.count("x") == 2


def test_threads_may_call_one_kernel(where):
    kernel = built(centred, where)
    with ThreadPoolExecutor(4) as threads:
        for n, y in enumerate(threads.map(lambda n: kernel(rows(n)), range(40))):
            assert np.array_equal(y, rows(n) - rows(n).sum(0))


def test_a_bad_index_leaves_the_callers_array_as_it_was(where):
    x, at = lk.tensor("x", 8, "int32"), lk.tensor("at", 8, "int32")
    kernel, y = lk.build(lk.ops.gather(x, at, name="y"), where), np.full(8, -1, "int32")
    numbers = np.arange(8, dtype="int32")
    with pytest.raises(lk.LabkitError, match="index 8 is out of range"):
        kernel(numbers, numbers + 1, y=y)
    assert y.tolist() == [-1] * 8
    assert kernel(numbers, numbers, y=y).tolist() == numbers.tolist()


def test_an_interrupted_call_waits_for_a_kernel_that_has_the_callers_memory(monkeypatch):
    y = np.ones(2, "float32")

    def slowly(i):
        for _ in range(3_000_000):
            y[i] = y[i] * np.float32(0.5) + np.float32(2)

    def interrupt(memory):
        raise KeyboardInterrupt

    kernel = lk.parallel_for(2, slowly, "cpu")
    y[:] = 1
    monkeypatch.setattr(driver_for(kernel.device), "check_status", interrupt)
    with pytest.raises(KeyboardInterrupt):
        kernel()
    assert y.tolist() == [4, 4]


def test_a_call_that_does_not_wait_has_already_read_its_numpy_arrays():
    kernel, x = built(mirrored, pick()), np.arange(256, dtype="float32")
    queue, given = driver_for(kernel.device).queue, x.copy()
    y = kernel(given, y=cla.empty(queue, 256, "float32"))
    given[:] = 0
    assert np.array_equal(y.get(), x[::-1] + x * x)


def test_hand_written_source_gets_aligned_copies_in_buffers_that_are_reused(allocated):
    source = """__kernel void k(__global const float *x, __global float *y) {
        *(__global float8 *)y = *(__global const float8 *)x + (float)(((size_t)x | (size_t)y) % 128);
        ((__global float *)x)[0] = -1;
    }"""
    x, y = placed(np.ones(8, "float32"), 4), placed(np.zeros(8, "float32"), 4)
    kernel = lk.build(lk.opencl(source, {"x": x, "y": y}, 1))
    names = allocated(kernel.device)
    kernel(), kernel()
    assert x.tolist() == y.tolist() == [1] * 8 and names == ["x", "y"]


def test_buffers_go_with_their_kernel_or_when_too_many_are_idle(monkeypatch):
    first, second = lk.build(centred()), lk.build(centred())
    first(rows(4))
    second(rows(4))
    assert kept_bytes(first) and kept_bytes(second)
    runner = runner_for(second._program, second.device, None)
    del second
    assert kept_bytes(first) and not runner._buffers.nbytes
    monkeypatch.setattr(buffers, "MOST_IDLE_BYTES", 0)
    lk.build(centred())(rows(4))
    assert not kept_bytes(first)
    assert np.array_equal(first(rows(4)), rows(4) - rows(4).sum(0))
