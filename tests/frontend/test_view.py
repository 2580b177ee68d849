"""`.view` keeps every bit."""

import numpy as np
import pytest
from examples import bits, data, vectorized

import labkit as lk

ALIKE = [
    ["bool", "int8", "uint8"],
    ["float16", "bfloat16", "int16", "uint16"],
    ["float32", "int32", "uint32"],
    ["float64", "int64", "uint64"],
]


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("dtypes", ALIKE, ids="-".join)
def test_every_bit_survives_between_types_of_one_size(dtypes, width, device):
    arrays = {dtype: bits((4099,), dtype, n).copy() for n, dtype in enumerate(dtypes)}
    pairs = [(a, b) for a in dtypes for b in dtypes if b not in (a, "bool")]
    tensors = {dtype: lk.tensor(f"x_{dtype}", 4099, dtype) for dtype in dtypes}
    views = [lk.compute(f"{a}_{b}", 4099, lambda i, a=a, b=b: tensors[a][i].view(b)) for a, b in pairs]
    s = lk.schedule(views)
    for view in views:
        s = s.split(f"{view.name}.i", width, into=("outer", "lane")).vectorize(f"{view.name}.lane")
    for (a, b), ours in zip(pairs, lk.build(s, device)(*arrays.values()), strict=True):
        assert (ours.dtype, ours.tobytes()) == (b, arrays[a].tobytes()), (a, b)


@pytest.mark.parametrize(
    ("dtype", "signed"), [("float16", "int16"), ("bfloat16", "int16"), ("float32", "int32")]
)
def test_a_view_takes_part_in_arithmetic(dtype, signed, device):
    def flipped(x):
        """The sign, by way of an arithmetic shift, and the value with its last bit cleared."""
        word = (x * 2).view(signed)
        return (word >> 31).astype(dtype) + (word & -2).view(dtype)

    a, x = data(64, dtype), lk.tensor("x", 64, dtype)
    kernel = lk.build(vectorized(lk.compute("y", 64, lambda i: flipped(x[i])), 4), device)
    np.testing.assert_array_equal(kernel(a), flipped(a), strict=True)
    assert kernel.measure(repeats=1).status != "wrong"


def test_scalars_and_constants_keep_the_payload_of_a_nan(device):
    word, nan = lk.scalar("word", "uint32"), np.uint32(0x7FA12345)
    table = lk.constant("table", np.array([nan]).view("float32"))
    y = lk.compute(
        "y", 2, lambda i: lk.where(i == 0, word.view("float32"), (table[0].view("u4") + 1).view("f4"))
    )
    assert lk.build(y, device)(nan).view("uint32").tolist() == [nan, nan + 1]


def test_the_check_judges_a_key_that_is_made_of_a_floats_bits():
    word = lk.tensor("x", 1000).view("uint32")
    kernel = lk.build(lk.where(word >> 31 == 1, ~word, word | 0x80000000))
    assert kernel.measure(repeats=1).status == "ok"
    assert (
        kernel.edit(kernel.source.replace("2147483648u", "2147483649u")).measure(repeats=1).status == "wrong"
    )


@pytest.mark.parametrize(
    ("source", "dtype", "message"),
    [
        ("float32", "int16", "float32 has 32 and int16 has 16. View it as one of int32, uint32, or"),
        ("uint8", "bool", "!= 0"),
        ("complex64", "uint64", "outside the kernel"),
        ("int32", "text", "not supported"),
    ],
)
def test_other_views_are_refused(source, dtype, message):
    with pytest.raises(lk.LabkitError, match=message):
        lk.tensor("x", 4, source).view(dtype)
