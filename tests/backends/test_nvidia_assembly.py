"""The source for NVIDIA, inline PTX and all, goes through Clang and NVIDIA's assembler. Neither needs a GPU."""

import random
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from examples import matmul, on_tensor_cores, pipelined, vectorized
from random_irregular import irregular
from random_programs import expression, scheduled

import labkit as lk
from labkit.backends.opencl.second_build import LATER, for_second_build

CLANG = "-x cl -cl-std=CL1.2 -target nvptx64-nvidia-cuda -march=sm_80 -Xclang -target-feature -Xclang +ptx70"


@pytest.fixture
def assemble(program, ptxas, tmp_path):
    """Gives the PTX. OpenCL's built-in functions stay undefined, as in any object file."""
    clang = program("clang-15", "apt install clang-15")

    def run(source):
        if LATER in source:
            return for_hopper(source)
        (tmp_path / "k.cl").write_text(source)
        for command in (
            [clang, *CLANG.split(), "-Werror", "-Wno-ignored-pragmas", "-O2", "-S", "k.cl", "-o", "k.ptx"],
            [ptxas, "--gpu-name=sm_80", "--compile-only", "k.ptx"],
        ):
            done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == 0, f"{Path(command[0]).name}: {done.stderr}\n{source}"
        return (tmp_path / "k.ptx").read_text()

    def for_hopper(source):
        """Both builds. This Clang knows no Hopper, but passes inline PTX through."""
        (tmp_path / "k.cl").write_text(source)
        command = [clang, *CLANG.split(), "-Werror", "-O2", "-S", "k.cl", "-o", "-"]
        first = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout
        first = re.sub(rb"\.version .*\n\.target sm_80", b".version 8.3\n.target sm_90", first)
        second = for_second_build(source, SimpleNamespace(get_info=lambda _: [first]))
        for ptx, name in (first, "sm_90"), (second, "sm_90a"):
            (tmp_path / "k.ptx").write_bytes(ptx)
            command = [ptxas, f"--gpu-name={name}", "--compile-only", "k.ptx"]
            done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == 0, f"ptxas: {done.stderr}"
        assert b"trap" in first and b"trap" not in second
        return second.decode()

    return run


HALVES = [lk.tensor(name, (1024, 1024), "float16") for name in "AB"]
BFLOATS = lk.tensor("x", 1 << 20, "bfloat16")
GELU = 0.5 * BFLOATS * (1 + lk.erf(BFLOATS / 2**0.5))


def scattered(dtype):
    return lk.ops.scatter_add(lk.tensor("y", 9, dtype), lk.tensor("at", 1 << 20, "int32"), 0.5)


@pytest.mark.parametrize(
    ("x", "instructions"),
    [
        (
            pipelined(40, 3, "full"),
            ["cp.async.ca", "cp.async.cg", "cp.async.commit_group", "cp.async.wait_group"],
        ),
        (pipelined(40, 2, "split", vector=2), ["mbarrier.init", "mbarrier.arrive", "mbarrier.test_wait"]),
        (on_tensor_cores(70, 37, 45), ["ldmatrix.sync.aligned.m8n8.x4.shared", ".x4.trans", "mma.sync"]),
        (lk.ops.matmul(*HALVES), ["cp.async.cg", "ldmatrix", "mma.sync"]),
        (matmul(1000, 1003, 997), ["cp.async.cg", "fma.rn.f32"]),
        (GELU, ["cvt.rn.bf16x2.f32", "rcp.approx.ftz.f32", "min.NaN.f32"]),
        (lk.tensor("x", (64, 4096), "float64").argmax(1), ["shfl.sync.bfly.b32"]),
        (scattered("float32"), ["atom.global.add.f32", "atom.shared.add.f32"]),
        (scattered("float64"), ["atom.global.add.f64", "atom.shared.add.f64"]),
    ],
    ids=[
        "cp.async",
        "mbarrier",
        "tensor cores",
        "float16 matmul",
        "float32 matmul",
        "bfloat16 GELU",
        "shuffles",
        "float32 atomics",
        "float64 atomics",
    ],
)
def test_each_inline_instruction_assembles(assemble, x, instructions):
    ptx = assemble(lk.source(x, "nvidia"))
    assert [name for name in instructions if name not in ptx] == []


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_hoppers_instructions_assemble_in_the_second_build(assemble, dtype):
    a, b = (lk.tensor(name, (2, 4000, 4000), dtype) for name in "AB")
    ptx = assemble(lk.source(lk.ops.einsum("bki,bjk->bij", a, b), "hopper"))
    assert all(name in ptx for name in ("wgmma.mma_async", "tensormap.replace", "cp.async.bulk.tensor.3d"))
    q = lk.tensor("q", (2, 1000, 80), dtype)
    ptx = assemble(lk.source(lk.ops.attention(q, q, q, causal=True), "hopper"))
    assert all(name in ptx for name in ("wgmma.mma_async", "ex2.approx", "max.NaN"))
    assert "mma.sync" in assemble(lk.source(lk.ops.attention(q, q, q, causal=True), "nvidia"))


def test_a_bfloat16_gelu_moves_16_bytes_an_item_and_rounds_with_one_instruction(assemble):
    kernel = assemble(lk.source(GELU, "nvidia")).partition(".entry")[2]
    assert (
        len(re.findall(r"(ld|st)\.global\S*", kernel)) == len(re.findall(r"global\S*\.v4\.u32", kernel)) == 2
    )
    assert kernel.count("cvt.") - kernel.count("cvt.s64") - kernel.count("cvt.u") == 4 * 8 + 4
    assert "div." not in kernel


@pytest.mark.parametrize("width", [1, 2, 4, 8, 16])
def test_bfloat16_assembles_at_each_width(assemble, width):
    y = lk.compute("y", 100, lambda i: lk.erf(BFLOATS[i] * 3))
    assert "cvt.rn.bf16x2.f32" in assemble(lk.source(vectorized(y, width), "nvidia"))


@pytest.mark.parametrize("seed", range(30))
def test_random_schedules_assemble(assemble, seed):
    rng = random.Random(seed)
    assert ".entry" in assemble(
        lk.source(scheduled(rng, (expression if seed < 20 else irregular)(rng)[0], "nvidia"), "nvidia")
    )


@pytest.mark.parametrize(("right", "wrong"), [("m16n8k16", "m16n8k12"), ("{%8, %9}", "{%8}")])
def test_the_assembler_would_notice_a_bad_instruction(assemble, right, wrong):
    with pytest.raises(AssertionError, match="ptxas: "):
        assemble(lk.source(on_tensor_cores(64, 64, 64), "nvidia").replace(right, wrong))
