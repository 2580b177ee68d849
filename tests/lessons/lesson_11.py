import pytest
from lessons.reader import block_after, waste

import labkit as lk

NEEDS = ["vulkan"]


def says_the_library_uses_tensor_cores(reader):
    """Before Hopper, a warp loads 16 × 16 blocks with `ldmatrix`, from swizzled tiles"""
    assert all(word in lk.source(reader.halves, "nvidia") for word in ("ldmatrix", "mma.sync", " ^ "))


def try_without_swizzling(reader):
    """Delete the two `swizzle_cache` lines of `cores`, and ask `lk.explain(cores, target="nvidia")` what that
    costs. Reads of both tiles now meet bank conflicts.
    """
    assert waste(reader.cores, "A_local") == waste(reader.cores, "B_local") == 1
    reader.delete_lines("swizzle_cache", "cores = (")
    found = reader.run('lk.explain(cores, target="nvidia")')
    assert "bank conflict" in [finding.cause for finding in found.findings]
    # ldmatrix reads 16 bytes from each of 8 rows, and the banks repeat every 128 bytes.
    assert (waste(reader.cores, "A_local"), waste(reader.cores, "B_local")) == (8 // (128 // 64), 8)


def try_where_there_are_no_tensor_cores(reader):
    """In the first panel, open **Sanitize**, and the other language in **Targets**. Both refuse: tensor cores
    are reached by NVIDIA's assembly language, which neither a sanitizer nor WGSL has.
    """
    with pytest.raises(lk.ScheduleError, match=r"inline PTX.*would be OpenCL C on the sanitizer"):
        lk.sanitize(reader.halves, "nvidia")
    with pytest.raises(lk.ScheduleError, match=r"inline PTX.*would be WGSL"):
        lk.source(reader.cores, "vulkan")


def try_fewer_registers(reader):
    """Run `lk.lab(C, device="nvidia")`, and lower `registers` to 96. If you have that GPU, the verdict shows
    registers, spills, and how many groups fit on a compute unit.
    """
    panel = reader.run('lk.lab(C, device="nvidia")')
    panel.set(registers=96)
    result = panel.wait(120)
    assert "__kernel" in panel.source and "reqd_work_group_size" not in panel.source  # it would undo the cap
    if result is not None:
        (said,) = result.feedback.values()
        assert said["registers"] <= 96 and {"spill_bytes", "resident_groups"} <= said.keys()


def try_without_a_producer(reader):
    """In the second panel, find the producer's branch. Set `fetch` to auto, and it is gone: every work-item
    copies, and the loop needs a barrier.
    """
    panel = reader.panels[1]
    assert "// The producer" in panel.source and panel.source.count("barrier(CLK") == 1
    panel.set(fetch="auto")
    loop = block_after(panel.source, "for (int ko")
    assert "producer" not in panel.source and "copy_async_16(" in loop and "barrier(CLK" in loop


def try_a_group_for_each_tile(reader):
    """With that, set `groups` to 0, and look at the first lines of the kernel. The results now pass through the
    memory that held the tiles. Why could they not while a producer ran ahead?
    """
    panel = reader.panels[1]
    assert "local_memory" not in panel.source
    panel.set(fetch="auto", groups=0)
    assert "local_memory[196608]" in panel.source and "(*const H_local)" in panel.source


def try_results_from_registers(reader):
    """Set `results` to private, and open **Memory**. A work-item writes 4 bytes in place of 16, and fills half of
    each sector.
    """
    for results, expected in ("local", (16, 1)), ("private", (4, 2)):
        found = lk.explain(reader.on_hopper, "hopper", knobs={"results": results}).accesses
        assert [(a.width, a.waste) for a in found if a.name == "H"] == [expected]
    reader.look_at("memory", reader.on_hopper, device="hopper", knobs={"results": "private"})
