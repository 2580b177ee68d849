import numpy as np
from lessons.reader import accesses, block_after, findings

import labkit as lk

NEEDS = ["vulkan"]


def says_a_tree_has_a_barrier_in_every_round(reader):
    """a tree stops at a barrier in every round"""
    assert "barrier(" in block_after(reader.panels[1].source, "for (int stride")


def says_pocl_has_no_shuffles(reader):
    """PoCL, the usual OpenCL for a CPU, does not. There `shuffle` changes nothing"""
    one, other = (lk.source(reader.tree(16, 4, shuffle)) for shuffle in (False, True))
    assert one == other or "PoCL" not in reader.panels[1].kernel.device.driver


def says_one_pass_gives_both(reader):
    """This one gives the mean and the variance while reading each sample once."""
    samples = np.random.default_rng(0).normal(100, 3, 2**18)
    found = lk.build(reader.one_pass)(samples.astype(np.float32))
    np.testing.assert_allclose(found, [samples.mean(), samples.var()], rtol=1e-3)
    assert sum(a.count for a in accesses(reader.one_pass, "samples")) == 2**18


def try_a_copy(reader):
    """In the first panel, turn `copy` on. The `contention` moves from `total` to `total_local`, and shrinks. How
    many atomics reach global memory now?
    """
    reader.right(reader.panels[0], copy=True)
    before, after = (findings(reader.atomics(copy))["contention"] for copy in (False, True))
    assert (before.array, after.array) == ("total", "total_local") and after.slowdown < before.slowdown
    assert [a.count for a in accesses(reader.atomics, "total", "update", copy=True)] == [reader.n // 256]


def try_more_terms(reader):
    """In the second, raise `terms` to 16 and `width` to 4. Each group still builds one tree, but there are 16
    times fewer groups.
    """
    reader.right(reader.panels[1], terms=16, width=4)
    for terms, width in ((1, 1), (16, 4)):
        (results,) = accesses(reader.tree, "total_partial", "write", terms=terms, width=width)
        assert results.count == reader.n // 256 // terms


def try_shuffles(reader):
    """Choose a device with shuffles in the second panel, such as a Vulkan one, and time `shuffle` on and off. With
    no such device, read `print(lk.source(tree(16, 4, True), "nvidia"))`: each kernel has one barrier left.
    """
    panel = lk.lab(reader.tree, "vulkan", knobs={"terms": 16, "width": 4})
    for shuffle in (False, True):
        assert ("subgroupShuffle" in reader.right(panel, shuffle=shuffle)) == shuffle
    _, *kernels = lk.source(reader.tree(16, 4, True), "nvidia").split("__kernel")
    assert [kernel.count("barrier(") for kernel in kernels] == [1, 1]
    assert not any("barrier(" in block_after(kernel, "for (int stride") for kernel in kernels)


def try_two_passes(reader):
    """Run `lk.compare({"one pass": one_pass, "two passes": [samples.mean(), samples.var()]})`. Two passes read
    every sample twice, but one pass divides at every step. Which costs more on your device?
    """
    assert reader.run('lk.compare({"one pass": one_pass, "two passes": [samples.mean(), samples.var()]})')
    two_passes = [reader.samples.mean(), reader.samples.var()]
    assert sum(a.count for a in accesses(two_passes, "samples")) == 2 * 2**18
