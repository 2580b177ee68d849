import pytest
from lessons.reader import waste

import labkit as lk

NEEDS = ["vulkan", "oclgrind"]


def says_the_library_uses_tensor_cores(reader):
    """A warp loads 16 × 16 blocks with `ldmatrix`, from swizzled tiles"""
    assert all(word in reader.panels[0].source for word in ("ldmatrix", "mma.sync", " ^ "))


def try_without_swizzling(reader):
    """Delete the two `swizzle_cache` lines, and ask `lk.explain(cores, target="nvidia")` what that costs.
    Reads of both tiles now meet bank conflicts.
    """
    assert waste(reader.cores, "A_local") == waste(reader.cores, "B_local") == 1
    reader.delete_lines("swizzle_cache")
    found = reader.run('lk.explain(cores, target="nvidia")')
    assert "bank conflict" in [finding.cause for finding in found.findings]
    # ldmatrix reads 16 bytes from each of 8 rows, and the banks repeat every 128 bytes.
    assert (waste(reader.cores, "A_local"), waste(reader.cores, "B_local")) == (8 // (128 // 64), 8)


def try_where_there_are_no_tensor_cores(reader):
    """In the first panel, open **Sanitize**, and the other language in **Targets**. Both refuse: tensor cores
    are reached by NVIDIA's assembly language, which neither Oclgrind nor WGSL has.
    """
    with pytest.raises(lk.ScheduleError, match=r"inline PTX.*would be OpenCL C on Oclgrind"):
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
