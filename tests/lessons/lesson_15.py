import numpy as np
import pytest
from lessons.reader import accesses, block_after, findings
from panels import shown

import labkit as lk


def contention(reader, inputs, copy, share=8192):
    return findings(reader.histogram(copy, share), inputs)["contention"]


def says_black_is_the_worst(reader):
    """A black picture sends every one to the same count. The kernel is the same"""
    first, second = reader.panels
    assert first.source == second.source
    assert list(second.kernel(**reader.black)) == [reader.n] + 255 * [0]
    assert (
        contention(reader, reader.black, False).slowdown
        > 8 * contention(reader, reader.noise, False).slowdown
    )


def says_a_private_copy_needs_no_atomics(reader):
    """Nothing else can touch that, so counting needs no atomics."""
    kernel = lk.build(reader.private)
    counting = block_after(kernel.source, "for (int k ")
    assert "pixels[" in counting and "atomic" not in counting
    np.testing.assert_array_equal(kernel(**reader.noise), np.bincount(reader.noise["pixels"]))


def try_a_copy(reader):
    """In the first panel, turn `copy` on, and open **Memory**. Each pixel now updates `counts_local`, and there
    are 32 times fewer updates of `counts`.
    """
    reader.look_at("memory", reader.histogram, inputs=reader.noise, knobs={"copy": True}, target="nvidia")
    for copy, name, count in (
        (False, "counts", reader.n),
        (True, "counts_local", reader.n),
        (True, "counts", reader.n // 32),
    ):
        assert [a.count for a in accesses(reader.histogram, name, "update", copy=copy)] == [count]


def try_a_small_share(reader):
    """With `copy` on, lower `share` to 256. The `contention` is as bad as with no copy: a group may now merge as
    many counts as it has pixels.
    """
    reader.right(reader.panels[0], copy=True, share=256)
    found = contention(reader, reader.noise, True, 256)
    assert found.array == "counts"
    assert found.slowdown == pytest.approx(contention(reader, reader.noise, False).slowdown, rel=0.25)


def try_a_copy_of_black(reader):
    """In the second panel, turn `copy` on. The `contention` shrinks but stays, since a group's work-items still
    meet at one element of `counts_local`.
    """
    reader.right(reader.panels[1], copy=True)
    assert "updates of counts_local" in shown(reader.panels[1], "view")
    before, after = (contention(reader, reader.black, copy) for copy in (False, True))
    assert after.array == "counts_local" and after.slowdown < before.slowdown


def try_comparing_on_black(reader):
    """Change `lk.compare(kernels, inputs=noise)` to `lk.compare(kernels, inputs=black)`. Which kernels slow
    down on your device?
    """
    assert reader.change("lk.compare(kernels, inputs=noise)", "lk.compare(kernels, inputs=black)")
    for each in reader.kernels.values():
        assert list(lk.build(each)(**reader.black)) == [reader.n] + 255 * [0]
