"""Images and samplers as arguments. What a texel reads as is from the OpenCL specification's conversion rules."""

import subprocess
import sys
from functools import cache

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pyopencl.cltypes
import pytest
from examples import data
from hypothesis import given
from hypothesis import strategies as st
from panels import shown

import labkit as lk
from labkit.backends.opencl.target import opencl_devices
from labkit.runtime.devices import pick

BLUR = """__kernel void blur(__read_only image2d_t src, __write_only image2d_t dst, sampler_t how,
                   __constant float *weights) {
    const int2 at = (int2)(get_global_id(0), get_global_id(1));
    float4 total = 0;
    for (int y = -1; y <= 1; y++)
        for (int x = -1; x <= 1; x++)
            total += weights[y + 1] * weights[x + 1] * read_imagef(src, how, at + (int2)(x, y));
    write_imagef(dst, at, total);
}"""
WEIGHTS = np.array([0.25, 0.5, 0.25], "float32")
EDGE = "CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP_TO_EDGE | CLK_FILTER_NEAREST"
PICTURE = np.random.default_rng(0).integers(0, 256, (12, 20, 4), "uint8")
AT = {
    "image1d_t": "(int)get_global_id(0)",
    "image2d_t": "(int2)(get_global_id(0), get_global_id(1))",
    "image2d_array_t": "(int4)(get_global_id(0), get_global_id(1), get_global_id(2), 0)",
    "image3d_t": "(int4)(get_global_id(0), get_global_id(1), get_global_id(2), 0)",
}
RANKS = dict(zip(AT, (1, 2, 3, 3), strict=True))
READS = {"f": "float", "i": "int", "ui": "uint"}
# One source, so one build.
READERS = "".join(
    f"""__kernel void {kind}_{ending}({kind} src, __global {number}4 *y) {{
    y[(get_global_id(2) * get_global_size(1) + get_global_id(1)) * get_global_size(0) + get_global_id(0)] =
        read_image{ending}(src, {at});
}}
"""
    for kind, at in AT.items()
    for ending, number in READS.items()
)
READ_AS = [
    *(("f", dtype) for dtype in ("float32", "float16", "uint8", "uint16", "int8", "int16")),
    *(("i", f"int{bits}") for bits in (8, 16, 32)),
    *(("ui", f"uint{bits}") for bits in (8, 16, 32)),
]


def handle():
    return opencl_devices()[pick()]


def blurred(src, mode="edge"):
    padded = np.pad(src.astype("float64"), [(1, 1), (1, 1), (0, 0)][: src.ndim], mode)
    height, width = src.shape[:2]
    total = sum(
        WEIGHTS[y] * WEIGHTS[x] * padded[y : y + height, x : x + width] for y in range(3) for x in range(3)
    )
    return total if src.dtype.kind == "f" else np.rint(total).astype(src.dtype)


def blur(src=PICTURE, source=BLUR, how=EDGE, **options):
    args = {"src": src, "dst": np.zeros_like(src), "how": how, "weights": WEIGHTS}
    usual = {"global_size": src.shape[1::-1], "expect": lambda src: {"dst": blurred(src)}, "outputs": "dst"}
    return lk.opencl(source, args, **usual | options)


def read(kind, ending, src):
    size = src.shape[: RANKS[kind]]
    args = {"src": src, "y": np.zeros((*size, 4), f"{READS[ending]}32")}
    return lk.build(lk.opencl(READERS, args, size[::-1], name=f"{kind}_{ending}"))()


@cache
def has_signed_bytes(order):
    """OpenCL 1.2 lets a device lack these formats, and NVIDIA's do."""
    listed = cl.get_supported_image_formats(
        cl.Context([handle()]), cl.mem_flags.READ_WRITE, cl.mem_object_type.IMAGE2D
    )
    return cl.ImageFormat(order, cl.channel_type.SNORM_INT8) in listed


@given(
    st.sampled_from(list(AT)),
    st.sampled_from(READ_AS),
    st.lists(st.integers(1, 7), min_size=3, max_size=3),
    st.sampled_from([(), (1,), (4,)]),
    st.sampled_from(["C", "F", "swapped"]),
)
def test_an_array_reads_as_the_specification_says(kind, read_as, size, channels, layout):
    (ending, dtype), size, rng = read_as, size[: RANKS[kind]], np.random.default_rng(size)
    channels = (4,) if dtype == "float16" else channels  # PoCL has no other
    if dtype.startswith("float"):
        src = seen = rng.uniform(1, 2, (*size, *channels)).astype(dtype)
    else:
        limits = np.iinfo(dtype)
        src = rng.integers(limits.min, limits.max, (*size, *channels), dtype, endpoint=True)
        seen = np.maximum(src / limits.max, -1) if ending == "f" else src
    wanted = seen.reshape(*size, -1)
    src = src.astype(src.dtype.newbyteorder()) if layout == "swapped" else np.asarray(src, order=layout)
    order = cl.channel_order.RGBA if channels == (4,) else cl.channel_order.R
    if (ending, dtype) == ("f", "int8") and not has_signed_bytes(order):
        with pytest.raises(lk.LabkitError, match=r"no working .* CL_SNORM_INT8"):
            read(kind, ending, src)
        return
    np.testing.assert_allclose(read(kind, ending, src)[..., : wanted.shape[-1]], wanted, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    "src",
    [PICTURE, data((12, 20, 4)), data((12, 20)), data((12, 20, 4)).astype("float16")],
    ids=["uint8", "float32", "grey", "float16"],
)
def test_a_blur_through_a_sampler_is_checked_and_called(src):
    kernel = lk.build(blur(src))
    result = kernel.measure()
    assert result.status == "ok", result.error
    np.testing.assert_allclose(kernel().astype("f8"), blurred(src), atol=1 if src is PICTURE else 4e-3)


def test_a_sampler_may_be_pyopencls_or_follow_a_knob():
    own = cl.Sampler(cl.Context([handle()]), False, cl.addressing_mode.CLAMP, cl.filter_mode.NEAREST)
    src = data((6, 5, 4))
    np.testing.assert_allclose(lk.build(blur(src, how=own))(), blurred(src, "constant"), atol=1e-6)
    problem = blur(src, how=lambda MODE: f"CLK_ADDRESS_{MODE}", knobs={"MODE": ["CLAMP", "CLAMP_TO_EDGE"]})
    statuses = {m.knobs["MODE"]: m.status for m in lk.tune(problem, trials=2, repeats=1).trials}
    assert statuses == {"CLAMP": "wrong", "CLAMP_TO_EDGE": "ok"}


def test_a_linear_sampler_interpolates_at_normalised_coordinates():
    source = """__kernel void k(image2d_t src, sampler_t how, __global float4 *y) {
        y[0] = read_imagef(src, how, (float2)(0.5f, 0.5f));
    }"""
    src, how = data((2, 2, 4)), "CLK_NORMALIZED_COORDS_TRUE|CLK_FILTER_LINEAR|CLK_ADDRESS_CLAMP_TO_EDGE"
    found = lk.build(lk.opencl(source, {"src": src, "how": how, "y": np.zeros(4, "f4")}, 1))()
    np.testing.assert_allclose(found, src.mean((0, 1)), atol=1e-5)


def test_a_normalised_image_may_be_one_step_off_and_no_more():
    def verdict(steps, **tolerance):
        source = BLUR.replace("at, total", f"at, read_imagef(src, how, at) + {steps} / 255.0f")
        return lk.build(blur(PICTURE // 2, source, expect={"dst": PICTURE // 2})).measure(**tolerance).status

    assert [verdict(1), verdict(2), verdict(1, atol=0)] == ["ok", "wrong", "wrong"]


def test_an_unwritten_texel_is_found():
    source = BLUR.replace("write_imagef", "if (at.x != 7 || at.y != 3) write_imagef")
    assert "dst[3, 7, 0] was not written" in lk.build(blur(source=source)).measure().error
    assert "dst[3, 7, 0] was not written" in lk.build(blur(source=source, expect=None)).measure().error


def test_each_image_gets_the_type_that_reaches_it_through_macros_and_helpers():
    source = """typedef image2d_t picture;
    #define FETCH(image, x) read_imageui((image), NEAREST, (int2)(x, 0))
    __constant sampler_t NEAREST = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST;
    float red(int x, picture a) { return M_PI_F / M_PI_F * as_float(as_int(read_imagef(a, NEAREST, (int2)(x, 0)).x)); }
    __attribute__((overloadable)) float through(picture b) { return fmin(FLT_MAX, red(1, b)); }
    __attribute__((overloadable)) uint through(picture b, int x) { return FETCH(b, x).x; }
    __kernel void k(picture a, picture b, __global float *y) {
        // read_imagef(a, NEAREST, (int2)0) would be wrong
    #if WHOLE
        y[0] = min((uint)UCHAR_MAX, through(a, 1));
    #else
        y[0] = through(a);
    #endif
        y[1] = through(b);
    }"""
    args = {"a": PICTURE, "b": PICTURE, "y": np.zeros(2, "float32")}
    problem, value = lk.opencl(source, args, 1, knobs={"WHOLE": [0, 1]}), PICTURE[0, 1, 0]
    np.testing.assert_allclose(lk.build(problem, knobs={"WHOLE": 1})(), [value, value / 255], rtol=1e-5)
    np.testing.assert_allclose(lk.build(problem, knobs={"WHOLE": 0})(), [value / 255] * 2, rtol=1e-5)


@pytest.mark.parametrize("kind", AT)
def test_every_kind_of_image_is_written_measured_and_exported(kind, tmp_path):
    writes_3d = "cl_khr_3d_image_writes" in handle().extensions
    if kind == "image3d_t" and not writes_3d:
        pytest.skip("the device cannot write a 3-d image")
    source = "#pragma OPENCL EXTENSION cl_khr_3d_image_writes : enable\n" * writes_3d
    source += f"""__kernel void invert({kind} src, __write_only {kind} dst) {{
        write_imageui(dst, {AT[kind]}, (uint4)255 - read_imageui(src, {AT[kind]}));
    }}"""
    size = (3, 4, 5)[-RANKS[kind] :]
    src = np.random.default_rng(1).integers(0, 256, (*size, 4), "uint8")
    args = {"src": src, "dst": np.zeros_like(src)}
    kernel = lk.build(lk.opencl(source, args, size[::-1], expect={"dst": 255 - src}, outputs="dst"))
    assert kernel.measure().status == "ok"
    assert kernel.edit(source.replace("255", "256")).measure().status == "wrong"
    assert exported(kernel, tmp_path).startswith("correct")


def exported(kernel, folder):
    done = subprocess.run([sys.executable, kernel.export(folder) / "run.py"], capture_output=True, text=True)
    return done.stdout + done.stderr


SEPARABLE = """__kernel void line(image2d_t src, __write_only image2d_t dst, sampler_t how, int2 step) {
    const int2 at = (int2)(get_global_id(0), get_global_id(1));
    write_imagef(dst, at, 0.5f * read_imagef(src, how, at)
        + 0.25f * (read_imagef(src, how, at - step) + read_imagef(src, how, at + step)));
}"""


def separable(between, **options):
    src = data((12, 20, 4))
    launches = [
        {"name": "line", "args": {"dst": "between", "step": cl.cltypes.make_int2(1, 0)}},
        {"name": "line", "args": {"src": "between", "step": cl.cltypes.make_int2(0, 1), "how": EDGE}},
    ]
    args = {"src": src, "between": between, "dst": np.zeros_like(src), "how": EDGE}
    usual = {"launches": launches, "expect": {"dst": blurred(src)}, "outputs": "dst"}
    return lk.opencl(SEPARABLE, args, (20, 12), **usual | options)


def test_a_separable_blur_goes_through_an_intermediate_image(tmp_path):
    kernel = lk.build(separable(np.zeros((12, 20, 4), "float32")))
    assert kernel.measure().status == "ok"
    assert exported(kernel, tmp_path / "right").startswith("correct")
    assert exported(kernel.edit(SEPARABLE.replace("0.5f", "0.6f")), tmp_path / "wrong").startswith("wrong")


def test_an_image_with_data_that_a_launch_changes_is_a_changed_input():
    error = lk.build(separable(data((12, 20, 4), seed=1))).measure().error
    assert "changed between, which is an input" in error


def test_an_image_that_is_read_and_then_written_is_restored_before_each_run():
    launches = [
        {"name": "line", "args": {"step": cl.cltypes.make_int2(1, 0)}},
        {"name": "line", "args": {"src": "dst", "dst": "src", "step": cl.cltypes.make_int2(0, 1)}},
    ]
    expect = {"src": blurred(data((12, 20, 4)))}
    result = lk.build(separable(np.zeros(1), launches=launches, expect=expect, outputs=())).measure()
    assert result.status == "ok" and result.runs > 1


def test_a_call_takes_pyopencl_arrays_for_images():
    queue, src = cl.CommandQueue(cl.Context([handle()])), data((2, 12, 20, 4))
    kernel, both = lk.build(blur(src[0])), cla.to_device(queue, src)
    for _ in range(2):
        kernel(src=both[0], dst=both[1])
    np.testing.assert_allclose(both.get(), [src[0], blurred(src[0])], atol=1e-6)


def test_one_array_cannot_be_an_image_that_is_read_and_one_that_is_written():
    with pytest.raises(lk.LabkitError, match="writes dst, but that array overlaps src"):
        lk.build(blur())(src=(same := PICTURE.copy()), dst=same)
    np.testing.assert_array_equal(same, PICTURE)
    with pytest.raises(lk.LabkitError, match="gets the image dst twice"):
        lk.build(blur(launches=[{"name": "blur", "args": {"src": "dst"}}]))()


def test_oclgrind_finds_a_write_outside_an_image(oclgrind):
    assert lk.sanitize(blur()).ok
    (fault,) = lk.sanitize(blur(source=BLUR.replace("dst, at,", "dst, at + 1,"))).faults[:1]
    assert fault.places == (("kernel.cl", 8),)


def test_the_arguments_view_names_images_and_samplers(home):
    panel = lk.lab(blur(), view="arguments")
    assert panel.wait().status == "ok"
    view = shown(panel, "view")
    assert "image2d_t (RGBA, UNORM_INT8)" in view and "sampler_t" in view


@pytest.mark.parametrize(
    ("ending", "src", "message"),
    [
        ("f", np.zeros((4, 4, 4)), r"read_imagef needs .* is float64.*astype\('float32'\)"),
        ("f", np.zeros((4, 4, 4), "int32"), r"read_imagef needs .* is int32"),
        ("ui", np.zeros((4, 4, 4), "float32"), r"read_imageui needs .*astype\('uint32'\)"),
        ("i", np.zeros((4, 4, 4), "uint8"), r"read_imagei needs .*astype\('int32'\)"),
        ("f", np.zeros((4, 4), cl.cltypes.float4), "Give the channels an axis"),
        ("f", np.zeros((4, 4, 5), "float32"), "1, 2 or 4 channels"),
        ("f", np.zeros(4, "float32"), r"needs the shape \(height, width\)"),
        ("f", np.zeros((0, 4), "float32"), "none of them 0"),
        ("f", np.zeros((1, 1 << 20), "uint8"), "has width 1,048,576"),
        ("f", 1.0, "needs an array"),
    ],
)
def test_what_an_image_cannot_be_is_refused(ending, src, message):
    args = {"src": src, "y": np.zeros(4, f"{READS[ending]}32")}
    with pytest.raises(lk.LabkitError, match=message):
        lk.build(lk.opencl(READERS, args, 1, name=f"image2d_t_{ending}"))()


@pytest.mark.parametrize(
    ("channels", "dtype"), [(slice(2), "f4"), (slice(3), "f4"), (slice(1), "f2"), (0, "f2")], ids=str
)
def test_other_formats_work_or_come_with_a_fix_that_does(channels, dtype):
    src = PICTURE[..., channels].astype(dtype)
    try:
        found = read("image2d_t", "f", src)
    except lk.LabkitError as error:
        fix = str(error).rpartition(": ")[2].removesuffix(".")
        found = read("image2d_t", "f", eval(fix, {"np": np, "src": src}))
    np.testing.assert_array_equal(found[..., channels], src)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("CLK_FILTER_LINAER", "Did you mean 'CLK_FILTER_LINEAR'"),
        ("CLK_FILTER_LINEAR | CLK_FILTER_NEAREST", "two values"),
        ("CLK_ADDRESS_REPEAT", "Add CLK_NORMALIZED_COORDS_TRUE"),
        (np.int64(1), "`sampler_t how` needs a sampler"),
        (WEIGHTS, "`sampler_t how` needs a sampler"),
    ],
)
def test_what_a_sampler_cannot_be_is_refused(how, message):
    with pytest.raises(lk.LabkitError, match=message):
        lk.build(blur(how=how))()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("k(image1d_buffer_t a) {}", "image1d_buffer_t a` cannot be passed"),
        ("k(image2d_t a) { read_imagef(a, (int2)0); read_imageui(a, (int2)0); }", "no channel type suits"),
        ("k(image2d_t a) {} __kernel void j(__global uchar *a) {}", "an image is memory of its own kind"),
    ],
)
def test_uses_that_no_image_suits_are_refused(source, message):
    launches = [{"name": name} for name in "kj" if f"{name}(" in source]
    with pytest.raises(lk.LabkitError, match=message):
        lk.build(lk.opencl(f"__kernel void {source}", {"a": PICTURE}, 1, launches=launches))()
