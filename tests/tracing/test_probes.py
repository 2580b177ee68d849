"""Every way of writing an access is traced. What each work-item should touch is worked out by hand."""

from collections import Counter

import numpy as np
import pytest
from pyopencl import cltypes
from traced import floats, touched, traced, whole_trace

import labkit as lk
from labkit.tracing.instrumenting import instrumented
from labkit.tracing.preprocessing import preprocessed

KERNEL = """{before}
__kernel void k(__global float *x, __global float *y, __global int *at) {{
    const int i = get_global_id(0);
    {body}
}}"""
AT = np.array([5, 3, 9, 1, 0, 0, 7, 2], "int32")


def kernel(body, before="", **more):
    args = {"x": floats(64), "y": floats(64), "at": AT}
    return lk.opencl(KERNEL.format(body=body, before=before), args, 8, 4, **more)


# What work-item 2 reads of x, and writes of y.
FORMS = {
    "a subscript": ("y[i] = x[2 * i];", "", [4], [2]),
    "the other way round": ("i[y] = (2 * i)[x];", "", [4], [2]),
    "pointers": ("__global float *p = x + i, *q = y; p += 3; *(q + 1 + i) = *p++ + p[1];", "", [5, 7], [3]),
    "either of two pointers": ("__global float *p = i % 2 ? y : x; y[i + 8] = p[i];", "", [2], [10]),
    "a pointer in a struct": (
        "View v = {x + 8}; y[i] = v.p[i];",
        "typedef struct { __global float *p; } View;",
        [10],
        [2],
    ),
    "a pointer through an integer": ("y[i] = *(__global float *)((size_t)x + 4 * i);", "", [2], [2]),
    "helpers": (
        "put(y, i, get(x + 1, own()));",
        "float get(const __global float *, int);\nint own(void) { return get_global_id(0); }\n"
        "static inline void put(__global float p[], int n, float v) { p[n] = v; }\n"
        "float get(const __global float *p, int n) { return p[n]; }",
        [3],
        [2],
    ),
    "macros": (
        "COPY(\n y, AT(x, i,\n 1) - MINUS);",
        "#define AT(p, r, c) p[(r) * 8 + \\\n (c)]\n#define COPY(to, v) do { to[i] = v; } while (0)\n"
        "#define MINUS -1e-3f\n#define e 2",
        [17],
        [2],
    ),
    "pasted names": ("V(store)(V(load)(i, x), i + 1, y);", "#define V(what) v##what##2", [4, 5], [6, 7]),
    "vload3": ("vstore3(vload3(i, x + 1), i, y);", "", [7, 8, 9], [6, 7, 8]),
    "halves": (
        "vstore_half2(vload_half2(i, (__global half *)x), i, (__global half *)y);",
        "",
        [2, 2],
        [2, 2],
    ),
    "vectors": (
        "((__global float4 *)y)[i] = *((__global float4 *)x + i);",
        "",
        [8, 9, 10, 11],
        [8, 9, 10, 11],
    ),
    "swizzles": ("((__global float4 *)y)[i].zw = ((__global float4 *)x + i)->even;", "", [8, 10], [10, 11]),
    "a lane, widened": (
        "__global float2 *v = (__global float2 *)x; y[i] = ((float4)v[i].y).z + ((float2)x[0]).x;",
        "",
        [0, 5],
        [2],
    ),
    "one value in every lane": (
        "float4 v; if (i) v = (float4)(x[i]); else v = (float4) ((float)-1 ); while (!v.x) v = (float4)(1);"
        "y[i] = v.y;",
        "",
        [2],
        [2],
    ),
    "members": (
        "__global Pair *p = (__global Pair *)x; ((__global Pair *)y)[i].b[1] = p[i].a + (p + i)->b[0];",
        "typedef struct { float a, b[2]; } Pair;",
        [6, 7],
        [8],
    ),
    "whole structs": (
        "((__global struct P *)y)[i] = ((__global struct P *)x)[1];",
        "struct P { float a, b; };",
        [2, 3],
        [4, 5],
    ),
    "indices from data": ("y[i] = x[at[at[i] % 8]];", "", [3], [2]),
    "what is not evaluated": (
        "y[i] = sizeof(x[0]) + (&x[9] - x) + (i > 2 ? x[1] : 0) + (i < 2 && x[3]);",
        "",
        [],
        [2],
    ),
    "loops": (
        "int n = 0; for (;;) { if (x[n++] > 0) break; } do y[i] = x[n]; while (x[++n] < 3);"
        "for (n = x[8]; n < 10; n += x[1]) continue; while (0);",
        "",
        [0, 1, 2, 3, 8, 1, 1],
        [2],
    ),
    "a switch and a goto": (
        "switch (i) { case 1: y[1] = 0; break; case 2: default: if (x[i] > 0) goto end; else y[0] = x[0]; }"
        " end: y[i] = 1;",
        "",
        [2],
        [2],
    ),
    "hints": (
        "if (i) {\n#pragma OPENCL FP_CONTRACT OFF\n}"
        '\n#pragma unroll N\nfor (int n = 0; n < N; n++) _Pragma("unroll") for (int m = 0; m < 1; m++) y[i] = x[n];',
        "#define N 2",
        [0, 1],
        [2, 2],
    ),
    "the driver's own names": (
        'y[i] = as_float(as_int(x[i]) & INT_MAX) * M_PI_F + fmin(x[1], FLT_MAX); if (i > 9) printf("é x[%d]", i);',
        "// größe",
        [2, 1],
        [2],
    ),
    "a second result": ("fract(x[i], y + i);", "", [2], [2]),
    "the device's macros": (
        "\n#if __OPENCL_VERSION__ >= 120\ny[i] = x[1];\n#else\ny[0] = x[0];\n#endif",
        "",
        [1],
        [2],
    ),
    "a constant that the driver has already": (
        "float lk = 1, lk_at = clamp(x[i], 0.0f, M_PI_F); y[i] = lk + lk_at;",
        "#ifndef M_PI_F\n#define M_PI_F x[0]\n#endif",
        [2],
        [2],
    ),
    "another kernel": (
        "inner(y + 8, x);",
        "__kernel void inner(__global float *a, __global float *b) { a[get_global_id(0)] = *b; }",
        [0],
        [10],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_access_is_traced_however_it_is_written(form):
    body, before, reads, writes = FORMS[form]
    trace = whole_trace(kernel(body, before, name="k"))
    found = touched(trace)
    assert (found.get((2, "read", "x"), {}), found[2, "write", "y"]) == (Counter(reads), Counter(writes))
    assert not trace.untraced and trace.exact


@pytest.mark.parametrize("form", FORMS)
def test_probes_change_no_result(form):
    body, before, *_ = FORMS[form]
    plain = lk.build(kernel(body, before, name="k"))
    copy = instrumented(plain.source, (), "#define __OPENCL_VERSION__ 120\n#define M_PI_F 0x1.921fb6p+1f\n")
    sizes = {
        number: 32 if array.name == "at" else 256
        for number, array in enumerate(copy.arrays)
        if array.kernel == "k"
    }
    log = copy.layout.rows(np.array([[0], [1]]), (2,), 4, sizes, most_passes=100).reshape(-1)
    args = {"_lk": log, "_lk_at": cltypes.make_uint2(0, 0), "x": floats(64), "y": floats(64), "at": AT}
    lk.build(lk.opencl(copy.source, args, 8, 4, name="k"))()
    np.testing.assert_array_equal(args["y"], plain()[1])


def test_a_sum_of_very_many_terms_is_traced():
    found = touched(whole_trace(kernel(f"y[i] = {' + '.join(['i'] * 1200)} + x[7];")))
    assert found[2, "read", "x"] == {7: 1}


def test_updates_read_and_write_and_atomics_are_their_own_kind():
    found = touched(whole_trace(kernel("y[i] += 1; x[i]++; atomic_add(at + 1, 2); atom_inc(&at[i]);")))
    assert {key[1:]: dict(at) for key, at in found.items() if key[0] == 2} == {
        **{(kind, name): {2: 1} for kind in ("read", "write") for name in "xy"},
        ("update", "at"): {1: 1, 2: 1},
    }


def test_local_and_constant_memory_and_group_copies():
    body = """__local float tile[2][4], other[4];
    __local int flag;
    __constant int own[] = {3, 2, 1, 0};
    event_t copied = async_work_group_copy(&tile[0][0], x + 8 * get_group_id(0), 8, 0);
    wait_group_events(1, &copied);
    if (i % 4 == 2) flag = 1;
    other[i % 4] = tile[1][own[i % 4]] * WEIGHTS[i % 4];
    barrier(CLK_LOCAL_MEM_FENCE);
    copied = async_work_group_strided_copy(y + 8 * get_group_id(0), other, 4, 2, 0);
    wait_group_events(1, &copied);"""
    found = touched(whole_trace(kernel(body, "__constant float WEIGHTS[4] = {1, 2, 3, 4};")))
    assert {key[1:]: sorted(at) for key, at in found.items() if key[0] == 6} == {
        ("read", "x"): [10, 14],
        ("write", "tile"): [2, 6],
        ("write", "flag"): [0],
        ("read", "own"): [2],
        ("read", "tile"): [5],
        ("read", "WEIGHTS"): [2],
        ("write", "other"): [2],
        ("read", "other"): [2],
        ("write", "y"): [12],
    }


def test_texels_are_traced_through_a_sampler():
    source = """__constant sampler_t edge = CLK_ADDRESS_CLAMP_TO_EDGE | CLK_FILTER_NEAREST;
    float4 left(read_only image2d_t from, int2 at) { return read_imagef(from, edge, at - (int2)(1, 0)); }
    __kernel void k(read_only image2d_t a, write_only image2d_t b) {
        const sampler_t scaled = CLK_NORMALIZED_COORDS_TRUE | CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST;
        const int2 at = (int2)(get_global_id(0), get_global_id(1));
        write_imagef(b, at, left(a, at) + read_imagef(a, scaled, (float2)(0.9f, 0.6f)));
    }"""
    found = touched(
        whole_trace(lk.opencl(source, {"a": floats(2, 4, 4), "b": floats(2, 4, 4)}, (4, 2), (4, 2)))
    )
    assert [sorted(found[item, "read", "a"]) for item in (0, 6)] == [[0, 7], [5, 7]]
    assert found[6, "write", "b"] == {6: 1}


@pytest.mark.parametrize(("how", "texel"), [("CLK_NORMALIZED_COORDS_TRUE", 7), ("CLK_FILTER_NEAREST", 0)])
def test_a_sampler_that_is_an_argument_says_what_coordinates_mean(how, texel):
    source = """__kernel void k(read_only image2d_t a, sampler_t how, __global float4 *y) {
        y[0] = read_imagef(a, how, (float2)(0.9f, 0.6f));
    }"""
    found = touched(whole_trace(lk.opencl(source, {"a": floats(2, 4, 4), "how": how, "y": floats(4)}, 1)))
    assert found[0, "read", "a"] == {texel: 1}


def test_a_later_kernel_sees_what_the_whole_of_an_earlier_one_wrote():
    source = """__kernel void turn(__global int *at, int n) { at[get_global_id(0)] += n - 1 - get_global_id(0); }
    __kernel void pick(__global const int *at, __global const float *x, __global float *y) {
        y[get_global_id(0)] = x[at[get_global_id(0) * 1024 + 7]];
    }"""
    n = 1 << 16
    launches = [{"name": "turn", "global_size": n}, {"name": "pick", "global_size": 64}]
    args = {"at": np.zeros(n, "int32"), "x": floats(n), "y": floats(64), "n": n}
    trace = traced(lk.opencl(source, args, local_size=64, launches=launches)).trace
    found = touched(trace)
    assert [list(found[item, "read", "x"]) for item in range(64)] == [[n - 8 - 1024 * i] for i in range(64)]


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ('if (i > 99) __asm__ volatile("" :: "r"(x));', "inline assembly"),
        ("__local struct { int a; } s[2]; s[0] = s[1];", "struct that has no name"),
        ("if (i > 99) __builtin_memcpy(y, x, 4);", "given a pointer"),
    ],
)
def test_an_access_that_cannot_be_traced_is_listed(body, why):
    explained = lk.explain(kernel(f"y[i] = 1;\n{body}"))
    assert list(explained.untraced) == [("kernel.cl", 5)] and why in explained.untraced["kernel.cl", 5]
    assert "Not traced: line 5" in repr(explained)


def test_an_access_that_no_traced_group_makes_is_listed():
    source = "__kernel void k(__global int *y) {\n if (get_global_id(0) == 70000)\n y[0] = 1;\n }"
    explained = lk.explain(lk.opencl(source, {"y": np.zeros(1, "int32")}, 1 << 20, 64))
    assert "Traced 16 of 16,384 work-groups. None of those groups reached the accesses at line 3." in repr(
        explained
    )


def test_lines_are_those_of_the_users_own_files(tmp_path):
    (tmp_path / "get.h").write_text("\n\nfloat get(__global float *p) { return p[32 * get_global_id(0)]; }\n")
    (tmp_path / "main.cl").write_text(
        '#include "get.h"\n__kernel void k(__global float *x) {\n x[get_global_id(0) * 32 + 1] = get(x);\n}'
    )
    explained = lk.explain(
        lk.opencl(tmp_path / "main.cl", {"x": floats(4096)}, 128, 64, knobs={"UNUSED": [1]}), "nvidia"
    )
    assert {a.kind: a.places for a in explained.accesses} == {
        "read": (("get.h", 3),),
        "write": (("main.cl", 3),),
    }


@pytest.mark.parametrize("text", ["1e-3f", "1.f", ".5F", "0x1p-3f", "2.5e+3h"])
def test_a_macro_does_not_reach_into_a_number(text):
    macros = "".join(f"#define {name} wrong\n" for name in "efFph")
    assert preprocessed(f"{text}+x.e", macros).strip() == f"{text}+x.wrong"
