"""Reads real objects for each instruction set. Clang and ptxas make them, and binutils gives a second opinion."""

import re
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

import labkit as lk
from labkit.assembly import nvidia, ptx, sass
from labkit.assembly.code import Listing, Routine
from labkit.assembly.elf import disassembled
from labkit.assembly.loops import ranked
from labkit.assembly.matching import with_matched_lines
from labkit.assembly.summary import about_links, summary

TARGETS = {
    "x86": "-target x86_64-linux-gnu -march=haswell -c",
    "avx512": "-target x86_64-linux-gnu -march=skylake-avx512 -mprefer-vector-width=512 -c",
    "arm": "-target aarch64-linux-gnu -D__kernel= -Xclang -cl-ext=+cl_khr_fp64 -c",
    "ptx": "-target nvptx64-nvidia-cuda -march=sm_80 -Xclang -target-feature -Xclang +ptx70 -S "
    "-fno-dwarf-directory-asm",
}
AS_WRITTEN = "-x cl -cl-std=CL1.2 -O2 -fno-unroll-loops -fno-vectorize -fno-slp-vectorize"
NEST = """\
static T scaled(T a, T b, T c) {
    return a * b + c;
}
__kernel void nest(__global const T *x, __global T *y, int n) {
    for (int i = 0; i < n; i++)
        y[i] = x[3 * i];
    for (int i = 0; i < n; i++) {
        T a = y[i], b = y[i + n];
        for (int k = 0; k < n; k++) {
            T v = x[5 * k];
            a = scaled(a, v, b);
            b = scaled(a, b, v);
        }
        y[i] = a - b;
    }
}"""


@pytest.fixture
def compiled(program, tmp_path):
    clang = program("clang-15", "apt install clang-15")

    def run(source, target, flags="-gline-tables-only"):
        (tmp_path / "k.cl").write_text(source)
        if target == "ptx":  # tables would mark it as a debug build, which ptxas does not optimise
            flags = flags.replace("tables", "directives")
        subprocess.run(
            [clang, *f"{AS_WRITTEN} {TARGETS[target]} {flags} k.cl -o k.o".split()], cwd=tmp_path, check=True
        )
        return (tmp_path / "k.o").read_bytes()

    return run


@pytest.fixture
def assembled(ptxas, nvdisasm, tmp_path):
    def run(text, *flags):
        (tmp_path / "k.ptx").write_bytes(text)
        target = f"--gpu-name={ptx.target_of(text.decode())}"
        subprocess.run([ptxas, target, *flags, "k.ptx", "-o", "k.cubin"], cwd=tmp_path, check=True)
        return (tmp_path / "k.cubin").read_bytes()

    return run


@pytest.fixture
def listed(compiled, assembled):
    def run(source, target, kernel, flags="-gline-tables-only", registers=255):
        made = compiled(source, target.replace("sass", "ptx"), flags)
        if target == "sass":
            code = sass.kernels_in(
                assembled(made, "-lineinfo", f"--maxrregcount={registers}", "--override-directive-values")
            )[kernel]
        else:
            code = ptx.kernels_in(made.decode())[kernel] if target == "ptx" else disassembled(made, kernel)[1]
        return Listing(target, (Routine(kernel, code),))

    return run


def hottest(listing):
    region = ranked(listing)[0]
    return region, summary(region, listing)


def once(source):
    """ptxas unrolls whatever it is not told to leave."""
    return re.sub(r"for \(", '_Pragma("nounroll") for (', source)


@pytest.mark.parametrize(
    ("target", "element", "width", "multiply_adds", "bits"),
    [
        ("x86", "float", "scalar", 2, 32),
        ("x86", "float4", "4 × float32 (128 bits)", 2, 128),
        ("x86", "double4", "4 × float64 (256 bits)", 2, 256),
        ("x86", "int8", "8 × int32 (256 bits)", 0, 256),
        ("avx512", "float16", "16 × float32 (512 bits)", 2, 512),
        ("arm", "float", "scalar", 2, 32),
        ("arm", "double", "scalar", 2, 64),
        ("arm", "float4", "4 × float32 (128 bits)", 2, 128),
        ("arm", "short8", "8 × int16 (128 bits)", 2, 128),
        ("ptx", "float", "scalar", 2, 32),
        ("ptx", "float4", "scalar arithmetic, 128-bit accesses", 8, 128),
        ("sass", "double", "scalar", 2, 64),
        ("sass", "float4", "scalar arithmetic, 128-bit accesses", 8, 128),
    ],
)
def test_the_inner_loop_is_found_and_summed_up(listed, target, element, width, multiply_adds, bits):
    listing = listed(f"#define T {element}\n#line 1\n{once(NEST)}", target, "nest")
    region, said = hottest(listing)
    assert [each.depth for each in ranked(listing) if each.depth] == [2, 1, 1]
    assert said == {
        "Vector width": width,
        "Multiply-adds": str(multiply_adds),
        "Loads": f"1 of {bits} bits",
        "Stores": "0",
        "Spills": "0",
    }
    lines = {each.places[0].line for each in region.instructions if each.arithmetic and each.places}
    assert lines == {2}
    assert {each.places[0] for each in region.instructions if each.loads} == {("k.cl", 10)}


@pytest.mark.parametrize("target", ["x86", "arm"])
@pytest.mark.parametrize("version", [4, 5])
def test_inlined_code_knows_the_line_of_its_call(listed, target, version):
    region, _ = hottest(listed(f"#define T float\n#line 1\n{NEST}", target, "nest", f"-gdwarf-{version}"))
    places = [[place.line for place in each.places] for each in region.instructions if each.arithmetic]
    assert places == [[2, 11], [2, 12]]


def test_a_routine_that_the_assembler_adds_has_the_line_of_its_call(listed):
    source = "__kernel void k(__global double *y) {\n y[0] /= y[1];\n y[2] = 1;\n }"
    (routine,) = listed(source, "sass", "k").routines
    start = max(n for n, each in enumerate(routine.instructions) if each.starts_function)
    assert start and {each.places for each in routine.instructions[start:]} == {(("k.cl", 2),)}


@pytest.mark.parametrize("target", ["x86", "arm", "sass"])
@pytest.mark.parametrize(("sums", "spills"), [(4, False), (96, True)])
def test_more_sums_than_registers_spill(listed, target, sums, spills):
    def each(text):
        return "".join(text.replace("#", str(n)) for n in range(sums))

    source = f"""__kernel void sums(__global const float *x, __global float *y, int n) {{
        {each("float s# = y[#];")}
        for (int k = 0; k < n; k++) {{ {each("s# = s# * x[k] + s#;")} }}
        {each("y[#] = s#;")} }}"""
    _, said = hottest(listed(once(source), target, "sums", registers=24))
    assert said["Multiply-adds"] == str(sums) and (said["Spills"] != "0") == spills
    assert said["Loads"] == "1 of 32 bits" and said["Stores"] == "0"


@pytest.mark.parametrize("target", ["x86", "arm", "ptx", "sass"])
def test_a_kernel_with_no_loop_is_summed_up_whole(listed, target):
    region, said = hottest(
        listed("__kernel void f(__global float *y) { y[9] = y[0] * y[3] + y[6]; }", target, "f")
    )
    assert region.depth == 0 and (said["Multiply-adds"], said["Stores"]) == ("1", "1 of 32 bits")
    assert said["Loads"] == "3 of 32 bits"


@pytest.mark.parametrize("target", ["x86", "ptx", "sass"])
def test_a_loop_in_a_function_is_as_deep_as_its_call(listed, target):
    source = """__attribute__((noinline)) static float power(float v, int n) {
        float p = 1;
        for (int k = 0; k < n; k++) p = p * v + 1;
        return p;
    }
    __kernel void f(__global float *y, int n) { for (int i = 0; i < n; i++) y[i] = power(y[i], n); }"""
    region, said = hottest(listed(once(source), target, "f", flags=""))
    assert region.depth == 2 and (said["Multiply-adds"], said["Loads"]) == ("1", "0")


def test_a_loop_goes_on_through_a_table_of_jumps(listed):
    cases = "".join(f"case {n}: s = s * y[{n}] + {n + 2}; y[{n + 9}] = s; break;" for n in range(8))
    source = f"""__kernel void f(__global float *y, __global int *how, int n) {{
        float s = 0; for (int i = 0; i < n; i++) switch (how[i]) {{ {cases} }} }}"""
    region, said = hottest(listed(source, "x86", "f"))
    assert any(each.flow == "switch" for each in region.instructions) and said["Multiply-adds"] == "8"


def test_x86_has_the_operations_and_lines_that_binutils_finds(compiled, program, tmp_path):
    made = compiled(f"#define T float16\n{NEST}", "avx512", "-gdwarf-4")
    objdump, addr2line = (program(name, "apt install binutils") for name in ("objdump", "addr2line"))
    dump = subprocess.check_output(
        [objdump, "-d", "-Mintel", "--no-show-raw-insn", tmp_path / "k.o"], text=True
    )
    rows = [
        row
        for row in re.findall(r"(?m)^ +(\w+):\t(\w+)(.*)", dump)
        if not re.search("nop|ax,ax", "".join(row))
    ]
    found = subprocess.check_output([addr2line, "-e", tmp_path / "k.o", *(row[0] for row in rows)], text=True)
    _, code = disassembled(made, "nest")
    assert [each.text.split()[0] for each in code] == [row[1] for row in rows]
    lines = [int(line.replace("?", "0")) for line in re.findall(r":(\d+|\?)", found)]
    assert [each.places[0].line if each.places else 0 for each in code] == lines


@pytest.mark.parametrize("target", ["x86", "arm"])
def test_lines_are_carried_to_a_twin_with_other_registers(compiled, target):
    """The twin's own line table is the truth."""
    source = f"#define T float4\n{NEST}"
    _, known = disassembled(compiled(source.replace("nest(", "nest(int p, int q, int r, "), target), "nest")
    _, truth = disassembled(compiled(source, target), "nest")
    assert [each.text for each in known] != [each.text for each in truth]
    matched = with_matched_lines([replace(each, places=()) for each in truth], known)
    pairs = [
        (a.places, b.places)
        for a, b in zip(matched, truth, strict=True)
        if b.arithmetic or b.loads or b.stores
    ]
    assert len(pairs) >= 9 and [a for a, _ in pairs] == [b for _, b in pairs]


def test_another_machine_is_named(compiled):
    made = bytearray(compiled("__kernel void f() {}", "x86"))
    made[18:20] = (243).to_bytes(2, "little")  # e_machine
    with pytest.raises(lk.LabkitError, match="for RISCV"):
        disassembled(bytes(made), "f")


# NVIDIA

WAITING = """.version 8.3
.target sm_90a
.address_size 64
.entry tiles(.param .u64 y, .param .u32 n) {
    .reg .f32 %f<4>; .reg .b32 %r<2>; .reg .b64 %y; .reg .pred %p; .shared .b64 full;
    ld.param.u64 %y, [y]; ld.param.u32 %r0, [n];
    ld.global.v4.f32 {%f0, %f1, %f2, %f3}, [%y];
STEP: .pragma "nounroll"; bar.sync 0;
    { .reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [full], 0; @!p bra WAIT; } // a; comment {
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16
        {%f0, %f1, %f2, %f3}, %y, %y, 1, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
    { .reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [full], 1; @!p bra WAIT; }
    sub.u32 %r0, %r0, 1; setp.ne.u32 %p, %r0, 0; @%p bra STEP;
    st.global.v4.f32 [%y], {%f0, %f1, %f2, %f3};
    ret;
}
"""


def test_a_loop_on_tensor_cores_is_hotter_than_the_waits_in_it(assembled):
    for kernels in (ptx.kernels_in(WAITING), sass.kernels_in(assembled(WAITING.encode()))):
        listing = Listing("", (Routine("tiles", kernels["tiles"]),))
        region, said = hottest(listing)
        assert (said["Vector width"], said["Multiply-adds"]) == ("64 × 8 × 16 on tensor cores", "1")
        assert region.depth == 1 and sum(each.depth == 2 for each in ranked(listing)) == 2


@pytest.fixture
def cache(tmp_path, monkeypatch, assembled):
    """Files a cubin as driver 580 does. The tests that need a GPU read a real cache."""
    monkeypatch.setenv("CUDA_CACHE_PATH", str(tmp_path / "cache"))
    folder = tmp_path / "cache" / "0" / "f"
    folder.mkdir(parents=True)
    (folder / "empty").touch()

    def add(text, *flags):
        key, cubin = b"HOST64sm_80" + text + b"\0 " + " ".join(flags).encode(), assembled(text, *flags)
        header = struct.pack("<IQQQ", 0x41, len(key), len(cubin), 0)
        (folder / str(len(list(folder.iterdir())))).write_bytes(header + key + cubin)
        return cubin

    return add


def test_the_cubin_is_the_one_with_this_ptx_and_these_options(compiled, cache):
    text, other = (compiled(f"#define T {kind}\n{NEST}", "ptx", "") for kind in ("float16", "float8"))
    cache(other)
    free, capped = cache(text), cache(text, "--maxrregcount", "24")
    assert free != capped
    assert nvidia.cubin_of(text, []) == free and nvidia.cubin_of(text, ["-cl-nv-maxrregcount=24"]) == capped
    with pytest.raises(lk.LabkitError, match="lacks this kernel.*CUDA_CACHE_PATH"):
        nvidia.cubin_of(other, ["-cl-nv-maxrregcount=24"])
    cache(text, "-O0")
    with pytest.raises(lk.LabkitError, match="several builds"):
        nvidia.cubin_of(text, [])


def test_lines_come_only_from_a_build_with_the_same_instructions(compiled, cache):
    source = f"#define T float\n{NEST}"
    timed, same = compiled(source, "ptx", ""), compiled(source, "ptx")
    different = compiled(source.replace("a - b", "a + b"), "ptx")
    cache(timed), cache(same, "-lineinfo"), cache(different, "-lineinfo")
    linked, bare = (nvidia.assembly_of(timed, x, ["nest"], []).listings for x in (same, different))
    assert [listing.name for listing in linked] == ["PTX for sm_80", "SASS for sm_80"]
    for with_links, without in zip(linked, bare, strict=True):
        assert about_links(with_links) == [] and "no links" in about_links(without)[0]
        assert (
            len({tuple(x.text for x in one.routines[0].instructions) for one in (with_links, without)}) == 1
        )


def test_without_nvdisasm_there_is_ptx_and_a_fix(compiled, nvdisasm, monkeypatch, tmp_path):
    text = compiled(f"#define T float\n{NEST}", "ptx", "")
    with monkeypatch.context() as patched:
        patched.setattr("shutil.which", lambda *_, **__: None)
        found = nvidia.assembly_of(text, b"", ["nest"], [])
    assert len(found.listings) == 1 and "pip install nvidia-cuda-nvdisasm" in found.notes[0]

    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvdisasm").symlink_to(nvdisasm)
    for variables in ({"PATH": tmp_path / "bin", "CUDA_HOME": ""}, {"PATH": "", "CUDA_HOME": tmp_path}):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        assert Path(sass.find_nvdisasm()).parent == tmp_path / "bin"
