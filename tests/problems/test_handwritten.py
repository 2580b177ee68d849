import numpy as np
import pyopencl as cl
import pyopencl.cltypes
import pytest
from examples import data, doubled

import labkit as lk

SCALE = """__kernel void scale(float by, __global const float *x, __global float *y, int n) {
    const int i = get_global_id(0);
    if (i < n) y[i] += by * x[i]; /* é */
}
"""
X, Y = data(100), data(100, seed=1)


def scale(source=SCALE, **options):
    usual = {
        "args": {"by": 2, "x": X, "y": Y.copy(), "n": 100},
        "global_size": (128,),
        "expect": {"y": Y + 2 * X},
    }
    return lk.opencl(source, **usual | options)


def test_an_in_place_argument_is_restored_before_each_run():
    result = lk.build(scale(expect=lambda by, x, y: {"y": y + by * x})).measure()
    assert result.status == "ok" and result.runs > 1 and result.seconds > 0


def test_without_expect_the_result_is_labelled_unchecked():
    assert lk.build(scale(expect=None)).measure().status == "unchecked"


def test_a_direct_call_writes_in_place_and_arguments_match_by_name():
    kernel = lk.build(scale(args={"n": 100, "y": Y.copy(), "by": 2.0, "x": X}))
    kernel(y=(y := Y.copy()))
    np.testing.assert_allclose(y, Y + 2 * X, atol=1e-6)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"by": 2, "x": X, "y": Y, "n": np.ones(3, "int32")}, "`int n` needs one number"),
        ({"by": 2, "x": X, "y": Y}, "has 3 of 4. Add n"),
        ({"by": 2, "x": 1.0, "y": Y, "n": 1}, "x` needs an array"),
        ({"by": 2, "x": X.astype("f8"), "y": Y, "n": 1}, "needs float32 elements, but x is float64"),
        ({"by": 2, "x": X, "y": Y, "n": 1.5}, "n is int32, which cannot hold 1.5"),
    ],
)
def test_a_wrong_argument_names_its_parameter(args, message):
    result = lk.build(scale(args=args)).measure()
    assert result.status == "refused" and message in result.error


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("latin-1"),
    ],
    ids=["BOM", "CRLF", "CR", "UTF-16", "UTF-16 without BOM", "Latin-1"],
)
def test_a_file_builds_however_it_was_saved(tmp_path, encode):
    (tmp_path / "scale.cl").write_bytes(encode(SCALE))
    assert lk.source(scale(tmp_path / "scale.cl")).split("\n", 1)[1] == SCALE


def test_knobs_includes_local_arguments_and_several_kernels(tmp_path):
    (tmp_path / "twice.h").write_text(
        '#pragma once\n#include "twice.h"\nint twice(int x) { return 2 * x; }\n', "utf-16"
    )
    (tmp_path / "k.cl").write_text("""#include "twice.h"
#include "twice.h"
#define GROUP 1 // the knob replaces this
__kernel void other(void) {}
__kernel void flip(__global int *y, __local int *tile) {
    tile[get_local_id(0)] = y[get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    y[get_global_id(0)] = twice(tile[GROUP - 1 - get_local_id(0)]) + EXTRA;
}""")
    options = {
        "args": {"y": np.arange(8, dtype="int32"), "tile": lambda GROUP: cl.LocalMemory(4 * GROUP)},
        "knobs": {"GROUP": [4, 8]},
    }
    options |= {"global_size": 8, "local_size": lambda GROUP: GROUP, "options": "-DEXTRA=1"}
    assert lk.build(lk.opencl(tmp_path / "k.cl", name="flip", **options))().tolist() == [
        7,
        5,
        3,
        1,
        15,
        13,
        11,
        9,
    ]
    assert "several kernels" in lk.build(lk.opencl(tmp_path / "k.cl", **options)).measure().error


def test_a_build_error_points_at_the_users_own_line(tmp_path):
    (tmp_path / "long.h").write_text("\n" * 30)
    (tmp_path / "bad.cl").write_text('#include "long.h"\n' + SCALE.replace("by * x", "oops * x"))
    result = lk.build(scale(tmp_path / "bad.cl", knobs={"A": [1], "B": [2]})).measure()
    assert result.status == "build error" and "bad.cl:4:" in result.error and "oops" in result.error


def test_a_knobs_text_cannot_add_lines_to_the_source():
    with pytest.raises(lk.LabkitError, match="one plain line"):
        lk.source(scale(knobs={"A": ["1\n#define n 0"]}))


def test_an_edited_kernel_keeps_its_check():
    kernel = lk.build(lk.schedule(doubled(64)))
    assert kernel.edit(kernel.source.replace("* 2.0f", "* 4.0f / 2")).measure().status == "ok"
    wrong = kernel.edit(kernel.source.replace("2.0f", "3.0f")).measure(
        inputs={"x": np.arange(64, dtype="float32")}
    )
    assert (wrong.seconds, wrong.error) == (
        None,
        "y[1] is 3.0, but should be 2.0. 63 of 64 elements are wrong.",
    )


def test_oclgrind_shows_races_and_overruns_on_their_lines(oclgrind):
    source = (
        "__kernel void k(__global int *y) {\n    y[get_global_id(0) + 1] = 1;\n    y[0] = "
        "get_global_id(0);\n}"
    )
    report = lk.sanitize(lk.opencl(source, {"y": np.zeros(8, "int32")}, 8, 4, knobs={"UNUSED": [1]}))
    lines = {fault.kind: report.source.split("\n")[fault.lines[0] - 1].strip() for fault in report.faults}
    assert lines == {"overrun": "y[get_global_id(0) + 1] = 1;", "race": "y[0] = get_global_id(0);"}


def test_vector_types_pass_as_arrays_and_as_scalars():
    source = "__kernel void k(__global float4 *y, float4 v) { y[get_global_id(0)] = v; }"
    y = np.zeros(3, cl.cltypes.float4)
    kernel = lk.build(lk.opencl(source, {"y": y, "v": cl.cltypes.make_float4(1, 2, 3, 4)}, 3))
    kernel()
    assert y.view("float32").tolist() == [1, 2, 3, 4] * 3 and kernel.measure().ok
