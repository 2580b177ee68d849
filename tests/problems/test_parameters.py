"""What a hand-written kernel's parameters accept. Sizes and offsets are those of the OpenCL C specification."""

import subprocess
import sys

import numpy as np
import pyopencl as cl
import pyopencl.cltypes
import pytest
from examples import doubled

import labkit as lk
from labkit.backends.opencl.target import opencl_devices
from labkit.runtime.devices import pick

TYPES = """typedef float real; typedef real reals[4]; typedef unsigned long long_t; typedef __global const real *input;
typedef struct { float x, y, z; } Point;
typedef struct { char tag; int id; float3 at; } Body;
typedef struct { float4 at, speed; } Pair;
typedef struct { int kind; union { int whole; float part; } as; } Tagged;
typedef enum { BACK = -1, STAY, ON } Way;
"""
POINT = np.dtype([("x", "f4"), ("y", "f4"), ("z", "f4")])
BODY = np.dtype(
    {"names": ["tag", "id", "at"], "formats": ["i1", "i4", "3f4"], "offsets": [0, 4, 16], "itemsize": 32}
)
PACKED_BODY = np.dtype([("tag", "i1"), ("id", "i4"), ("at", "3f4")])
POINTERS = {
    "real": "real *p", "float3": "float3 *p", "float4": "float4 *p", "float2": "float2 *p", "Point": "Point *p",
    "Body": "Body *p", "Pair": "Pair *p", "Tagged": "Tagged *p", "Way": "Way *p", "uint": "uint *p",
    "uchar": "uchar *p", "void": "void *p", "reals": "reals *p", "half": "half *p", "brackets": "real p[]",
}  # fmt: skip
# One source, so one build.
ALL_POINTERS = TYPES + "".join(
    f"__kernel void of_{name}(__global {p}) {{ *(__global uchar *)p = 1; }}\n" for name, p in POINTERS.items()
)
VALUES = {
    "real": "v", "long": "v", "long_t": "v", "uchar": "v", "Way": "v", "Point": "v.z", "Body": "v.at.y",
    "float2": "v.y", "float3": "v.z",
}  # fmt: skip
ALL_VALUES = TYPES + "".join(
    f"__kernel void of_{name}({name} v, __global long *y) {{ y[0] = {read}; }}\n"
    for name, read in VALUES.items()
)


def call(source, args, **options):
    return lk.build(lk.opencl(source, args, **{"global_size": 1} | options))()


def passed(kind, value):
    return call(ALL_VALUES, {"v": value, "y": np.zeros(1, "int64")}, name=f"of_{kind}")[0]


@pytest.mark.parametrize(
    ("kind", "value", "read"),
    [
        ("real", 2, 2),
        ("real", np.float64(3), 3),
        ("real", np.int16(-4), -4),
        ("real", True, 1),
        ("long", -5_000_000_000, -5_000_000_000),
        ("long_t", 5_000_000_000, 5_000_000_000),
        ("long_t", np.int8(7), 7),
        ("uchar", np.True_, 1),
        ("Way", -1, -1),
        ("Point", np.array((1, 2, 3), POINT), 3),
        ("Point", np.array((1, 2, 3), POINT.newbyteorder(">")), 3),
        ("Body", np.array([(1, 2, (3, 4, 5))], BODY)[0], 4),
        ("float2", np.complex64(1 + 2j), 2),
        ("float3", cl.cltypes.make_float3(1, 2, 3), 3),
    ],
)
def test_a_value_takes_its_parameters_type(kind, value, read):
    assert passed(kind, value) == read


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("long_t", -1),
        ("long", 2**63),
        ("uchar", 256),
        ("Way", 0.5),
        ("Way", 2**40),
        ("real", cl.cltypes.make_uchar4(1, 2, 3, 4)),
        ("float2", 1.0),
        ("float2", np.float64(1)),
        ("float2", cl.cltypes.make_int2(1, 2)),
        ("float3", np.array((1, 2, 3), POINT)),
        ("Body", np.zeros((), PACKED_BODY)),
    ],
)
def test_a_value_that_does_not_fit_is_refused(kind, value):
    with pytest.raises(lk.LabkitError, match=r"\bv\b"):
        passed(kind, value)


@pytest.mark.parametrize(
    ("kind", "shape", "dtype"),
    [
        ("real", 4, "f4"),
        ("real", 4, "c8"),
        ("real", 4, cl.cltypes.float4),
        ("real", 4, POINT),
        ("brackets", 4, "f4"),
        ("reals", (3, 4), "f4"),
        ("float2", 3, "c8"),
        ("float3", (3, 4), "f4"),
        ("float3", 3, cl.cltypes.float3),
        ("float4", 8, "f4"),
        ("float4", (2, 6), "f4"),
        ("Point", 6, "f4"),
        ("Point", (5, 3), "f4"),
        ("Point", (2, 6), "f4"),
        ("Point", 5, POINT),
        ("Body", 2, BODY),
        ("Body", 64, "u1"),
        ("Pair", 4, cl.cltypes.float4),
        ("Pair", (3, 2, 4), "f4"),
        ("Tagged", 2, "i4,f4"),
        ("Way", 2, "i4"),
        ("uint", 2, "f4"),
        ("uchar", 2, "?"),
        ("uchar", 2, BODY),
        ("half", 2, "f2"),
        ("void", 3, "f8"),
    ],
)
def test_an_array_that_is_laid_out_as_the_kernel_reads_it_is_passed(kind, shape, dtype):
    array = np.zeros(shape, dtype)
    call(ALL_POINTERS, {"p": array}, name=f"of_{kind}")
    assert array.reshape(-1).view("u1")[0] == 1


@pytest.mark.parametrize(
    ("kind", "shape", "dtype", "message"),
    [
        ("real", 4, "f8", "needs float32 elements, but p is float64"),
        ("real", 4, "i4", "needs float32"),
        ("real", 4, cl.cltypes.int4, "needs float32"),
        ("brackets", 4, "f8", "needs float32"),
        ("reals", (3, 4), "f8", "needs float32"),
        ("reals", 6, "f4", "16 bytes"),
        ("float3", (5, 3), "f4", "16 bytes"),
        ("float3", (4, 3), "f4", "16 bytes"),
        ("float3", (2, 4, 3), "f4", "16 bytes"),
        ("float3", 4, POINT, "16 bytes"),
        ("float4", 10, "f4", "16 bytes"),
        ("float4", 8, "f8", r"astype\('float32'\)"),
        ("Point", (3, 4), "f4", "12 bytes"),
        ("Point", 3, cl.cltypes.float3, "12 bytes"),
        ("Point", 3, "f8", "12 bytes"),
        ("Point", 3, "f4,f4,i4", "z: float32 at 8"),
        ("Point", 3, [("z", "f4"), ("y", "f4"), ("x", "f4")], "x: float32 at 0"),
        ("Body", 32, PACKED_BODY, "id: int32 at 4"),
        ("Body", 8, "f4", "32 bytes"),
        ("Tagged", 2, "f4,f4", "kind: int32"),
        ("Way", 2, "i8", "needs int32"),
        ("void", 2, "O,i4", "cannot read"),
    ],
)
def test_an_array_that_the_kernel_would_misread_is_refused(kind, shape, dtype, message):
    with pytest.raises(lk.LabkitError, match=message):
        call(ALL_POINTERS, {"p": np.zeros(shape, dtype)}, name=f"of_{kind}")


def test_the_dtype_that_a_refusal_suggests_is_accepted():
    with pytest.raises(lk.LabkitError) as refusal:
        call(ALL_POINTERS, {"p": np.zeros(2, PACKED_BODY)}, name="of_Body")
    suggested = eval(str(refusal.value).partition("Give it the dtype ")[2].rstrip("."))
    assert call(ALL_POINTERS, {"p": np.zeros(2, suggested)}, name="of_Body")["tag"].tolist() == [1, 0]


def test_an_array_passed_in_a_later_call_is_checked_too():
    kernel = lk.build(lk.opencl(ALL_POINTERS, {"p": np.zeros(3, POINT)}, 1, name="of_Point"))
    kernel()
    with pytest.raises(lk.LabkitError, match="z: float32"):
        kernel(np.zeros(3, "f4,f4,i4"))
    for other in (lk.tensor("p", 3), [1.0, 2.0, 3.0], None):
        with pytest.raises(lk.LabkitError, match="must be an array"):
            kernel(other)


def test_a_tensor_is_not_taken_for_an_array():
    kernel = lk.build(doubled(8))
    kernel(np.ones(8, "float32"))
    with pytest.raises(lk.LabkitError):
        kernel(lk.tensor("x", 8))


@pytest.mark.parametrize("dtype", [np.dtype(">f4"), POINT.newbyteorder(">"), np.dtype([("at", ">3f4")])])
def test_a_big_endian_array_keeps_its_values(dtype):
    source = (
        TYPES + "__kernel void k(input x, __global real *y) { y[get_global_id(0)] += x[get_global_id(0)]; }"
    )
    x, y = (np.arange(6, dtype=">f4").view(dtype) for _ in range(2))
    kernel = lk.build(lk.opencl(source, {"x": x, "y": y}, 6))
    assert kernel() is y and y.view(">f4").tolist() == [0, 2, 4, 6, 8, 10]
    assert kernel.measure().ok


CHOSEN = """#if %s
typedef long number;
#else
typedef int number;
#endif
__kernel void k(number by, __global number *y) { y[0] = by * sizeof(number); }"""


def test_knobs_and_options_decide_types():
    for wide, options in (
        (1, {"knobs": {"WIDE": [1]}}),
        (0, {"options": "-DWIDE=0"}),
        (1, {"options": "-D WIDE"}),
    ):
        right, wrong = ("int64", "int32") if wide else ("int32", "int64")
        assert call(CHOSEN % "WIDE", {"by": 3, "y": np.zeros(1, right)}, **options)[0] == (24 if wide else 12)
        with pytest.raises(lk.LabkitError, match=f"needs {right}"):
            call(CHOSEN % "WIDE", {"by": 3, "y": np.zeros(2, wrong)}, **options)


@pytest.mark.parametrize("extension", ["cl_khr_fp64", "cl_khr_fp16", "cl_amd_media_ops"])
def test_the_devices_macros_decide_types(extension):
    source = CHOSEN % f"defined({extension}) && __OPENCL_VERSION__ >= 110"
    has = extension in opencl_devices()[pick()].extensions.split()
    assert call(source, {"by": 3, "y": np.zeros(1, "int64" if has else "int32")})[0] == (24 if has else 12)


def test_built_ins_prototypes_and_helpers_do_not_disturb_the_parse():
    source = """__constant float TURN = 2 * M_PI_F;
    __constant sampler_t NEAREST = CLK_NORMALIZED_COORDS_FALSE | CLK_FILTER_NEAREST;
    inline size_t here(__local int *unused) { return get_global_id(0); }
    #define KERNEL(name) kernel __attribute__((vec_type_hint(float4))) void name
    KERNEL(k)(float, global float *restrict, local int *);
    KERNEL(k)(const float by, global float *restrict const y, local int *scratch) {
        y[here(scratch)] = by * cospi(TURN * 0);
    }"""
    assert call(source, {"scratch": lambda: 4, "y": np.zeros(1, "f4"), "by": 2})[0] == 2


def test_an_edit_cannot_change_what_kind_of_argument_a_kernel_takes():
    kernel = lk.build(doubled(8))
    name = kernel._program.launches[0].kernel
    for parameters in (
        "__read_only image2d_t x, __global float *y",
        "__global float *y",
        "long x, __global float *y",
    ):
        with pytest.raises(lk.LabkitError, match="keeps its arguments"):
            kernel.edit(f"__kernel void {name}({parameters}) {{ y[0] = 1; }}")(np.ones(8, "float32"))


def test_generated_kernels_do_not_load_the_parser():
    script = """import sys, numpy as np, labkit as lk
x = lk.tensor("x", 4)
lk.build(lk.compute("y", 4, lambda i: x[i] + 1))(np.ones(4, "float32"))
assert "clang" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)


GROUPED = """__kernel __attribute__((reqd_work_group_size(4 * 4, HIGH, 1))) void k(__global int *y) {
    y[get_global_id(0)] = get_local_size(0);
}"""


def test_a_required_group_size_is_used():
    y = np.zeros(64, "int32")
    kernel = lk.build(lk.opencl(GROUPED, {"y": y}, 64, knobs={"HIGH": [1]}, expect={"y": y + 16}))
    assert kernel.measure().status == "ok" and kernel().tolist() == [16] * 64


@pytest.mark.parametrize(
    ("high", "sizes", "message"),
    [
        (1, (64, 8), r"local_size is \(8,\)"),
        (1, (40, None), "not a multiple"),
        (2, (64, None), "fewer dimensions"),
    ],
)
def test_a_launch_against_the_required_group_size_is_refused(high, sizes, message):
    kernel = lk.build(lk.opencl(GROUPED, {"y": np.zeros(64, "int32")}, *sizes, knobs={"HIGH": [high]}))
    with pytest.raises(lk.LabkitError, match=rf"reqd_work_group_size\(16, {high}, 1\).*{message}"):
        kernel()


def test_declared_and_passed_local_memory_count_together():
    most = pick()._target.local_bytes
    source = f"""__kernel void k(__global int *y, __local int *passed) {{
        volatile __local int own[{most // 6}];
        own[y[0]] = passed[y[0]] = 1; barrier(CLK_LOCAL_MEM_FENCE); y[0] = own[y[1]] + passed[y[1]];
    }}"""
    with pytest.raises(lk.LabkitError, match="of local memory"):
        call(source, {"y": np.zeros(2, "int32"), "passed": cl.LocalMemory(most // 2)}, local_size=1)
