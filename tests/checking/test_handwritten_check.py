"""The check of a hand-written kernel: guard bands, `expect`, `outputs` and `verify`."""

import numpy as np
import pyopencl as cl
import pyopencl.cltypes
import pytest
from examples import data

import labkit as lk

N = 1000
X = data(N)


def kernel(body, x=X, y=None, items=N, const="const", ctype="float", **options):
    source = (
        f"__kernel void k(__global {const} {ctype} *x, __global {ctype} *y) {{\n"
        f"    const int i = get_global_id(0);\n    {body}\n}}"
    )
    return lk.opencl(source, {"x": x, "y": np.zeros_like(x) if y is None else y}, items, **options)


def verdict(*args, **options):
    return lk.build(kernel(*args, **options)).measure(repeats=1)


@pytest.mark.parametrize(
    ("body", "ctype", "dtype"),
    [
        ("y[i] = x[i];", "float", "f4"),
        ("y[i] += 1.0f;", "float", "f4"),
        ("y[i] *= 2;", "double", "f8"),
        ("y[i] = x[i];", "uchar", "u1"),
        ("y[i] = 0;", "int", "i4"),
        ("y[i] = fabs(y[i]);", "float", "f4"),
        ("y[i] = y[i - 1];", "long", "i8"),
    ],
)
def test_a_write_past_the_end_is_found_whatever_it_writes(body, ctype, dtype):
    result = verdict(body, data(N, dtype), items=1024, ctype=ctype)
    assert result.status == "out of bounds" and "past the end of y" in result.error


def test_a_write_before_the_start_and_a_read_past_the_end_are_found():
    assert "1 element before the start of y" in verdict("y[i - 1] = x[i];").error
    expected = np.maximum(X, np.append(X[1:], X[-1]))
    padded = verdict("y[i] = x[i] + 1e-9f * x[i + 1];", expect={"y": X})
    assert (
        padded.status,
        verdict("y[i] = max(x[i], x[min(i + 1, 999)]);", expect={"y": expected}).status,
    ) == (
        "wrong",
        "ok",
    )


@pytest.mark.parametrize(
    ("y", "ctype", "wanted", "message"),
    [
        (np.zeros(256, "u1"), "uchar", np.full(256, 510), "510, which uint8 cannot hold"),
        (np.zeros(256, "i4"), "int", np.full(256, 0.5), "0.5, which int32 cannot hold"),
        (np.zeros(256, "u4"), "uint", np.full(256, -1), "-1, which uint32 cannot hold"),
        (np.zeros(256, "f4"), "float", np.full(256, 1e300), "float32 cannot hold"),
        (np.zeros(256, "f4"), "float", np.full(256, 1j), "complex128"),
        (np.zeros((32, 8), "f4"), "float", np.zeros((8, 32)), r"shape \(8, 32\)"),
        (np.zeros(256, "f4"), "float", np.zeros(255), r"shape \(255,\)"),
    ],
)
def test_expect_is_never_cast_to_fit(y, ctype, wanted, message):
    with pytest.raises(lk.LabkitError, match=message):
        verdict("y[i] = 254;", y, y.copy(), 256, ctype=ctype, expect={"y": wanted})


def test_integers_are_compared_exactly_however_large():
    x = np.arange(N, dtype="i8") + 2**60
    statuses = [verdict(f"y[i] = x[i] + {n};", x, ctype="long", expect={"y": x + 1}).status for n in (1, 2)]
    assert statuses == ["ok", "wrong"]


@pytest.mark.parametrize("as_numbers", [False, True])
def test_vectors_are_checked_field_by_field(as_numbers):
    x = data((N, 4)).view(cl.cltypes.float4)[:, 0]
    twice = 2 * data((N, 4))
    expect = {"y": twice if as_numbers else twice.view(cl.cltypes.float4)[:, 0]}
    bodies = ("y[i] = 2 * x[i];", "y[i] = (float4)(2 * x[i].xyz, x[i].w);")
    assert [verdict(body, x, ctype="float4", expect=expect).status for body in bodies] == ["ok", "wrong"]


def test_a_struct_is_checked_field_by_field_and_its_padding_is_not():
    kind = np.dtype([("tag", "u1"), ("mass", "f4"), ("id", "i8")], align=True)
    source = """typedef struct { uchar tag; float mass; long id; } Body;
    __kernel void k(__global Body *b) {
        Body made = {7, b[get_global_id(0)].mass / 3, b[get_global_id(0)].id + STEP};
        b[get_global_id(0)] = made;
    }"""
    before, after = np.zeros((2, N), kind)
    before["mass"], before["id"] = X, 2**55
    after["tag"], after["mass"], after["id"] = 7, X / 3, 2**55 + 1
    problem = lk.opencl(source, {"b": before}, N, knobs={"STEP": [1, 2]}, expect={"b": after})
    assert [lk.build(problem, knobs={"STEP": n}).measure().status for n in (1, 2)] == ["ok", "wrong"]


@pytest.mark.parametrize(
    ("body", "status"), [("y[i] = 2 * x[i];", "ok"), ("if (i < 500) y[i] = 2 * x[i];", "no"), ("", "no")]
)
@pytest.mark.parametrize("outputs", [(), ["y"]])
def test_an_output_that_holds_its_answer_must_still_be_written(body, status, outputs):
    result = verdict(body, y=2 * X, expect={"y": 2 * X}, outputs=outputs)
    assert result.status == (status if status == "ok" else "wrong" if outputs else "inconclusive")


def test_outputs_finds_unwritten_elements_even_without_expect():
    relu = {"expect": {"y": np.maximum(X, 0)}, "outputs": "y"}
    assert "was not written" in verdict("if (x[i] > 0) y[i] = x[i];", **relu).error
    assert verdict("if (i != 321) y[i] = x[i];", outputs="y").error.startswith("y[321] was not written")
    assert verdict("y[i] = x[i];", outputs="y").status == "unchecked"
    assert verdict("y[i] += x[i];", expect={"y": X}, outputs="y").status == "wrong"


def test_a_changed_input_is_found_unless_it_is_scratch_space():
    body, expect = "y[i] = 2 * x[i]; x[i] = 0;", {"y": 2 * X}
    doubtful, wrong = (verdict(body, const="", expect=expect, outputs=outputs) for outputs in ((), "y"))
    assert (doubtful.status, wrong.status) == ("inconclusive", "wrong")
    assert "changed x" in doubtful.error and "changed x" in wrong.error
    assert verdict(body, const="", expect=expect | {"x": None}, outputs="y").status == "ok"
    assert verdict("y[i] = 2 * x[i]; ((__global float *)x)[i] = 0;", expect=expect).status == "wrong"


def test_a_histogram_onto_zeros_is_ok():
    x = np.random.default_rng(0).integers(0, 200, N, "i4")
    options = {"y": np.zeros(256, "i4"), "ctype": "int", "expect": {"y": np.bincount(x, minlength=256)}}
    assert verdict("atomic_inc(&y[x[i]]);", x, **options).status == "ok"
    assert verdict("y[x[i]] = 1;", x, **options).status == "wrong"


@pytest.mark.parametrize("given_as", ["array", "function"])
@pytest.mark.parametrize("terms", ["zero mean", "tenths", "positive"])
def test_a_right_sum_passes_and_a_short_one_does_not(terms, given_as):
    n = 1 << 20
    x = np.random.default_rng(1).standard_normal(n)
    centred = x - x.mean() if given_as == "function" else x  # a total of 0 alone would prove nothing
    x = {"zero mean": centred, "tenths": np.full(n, 0.1), "positive": np.abs(x)}[terms].astype("f4")

    def total(x):
        return {"y": [x.sum(dtype="f8")]}

    def status(count):
        body = f"float s = 0; for (int k = 0; k < {count}; k++) s += x[k]; y[0] = s;"
        return verdict(
            body, x, np.full(1, 77, "f4"), 1, expect=total if given_as == "function" else total(x)
        ).status

    assert status(n) == "ok"
    assert status(n - 1 if given_as == "function" else n // 2) == "wrong"


@pytest.mark.parametrize(
    ("term", "function"),
    [("0.1f * x[k]", lambda x: 0.1 * x), ("exp(x[k])", np.exp), ("x[k] / 1e6f", lambda x: x / 1e6)],
)
def test_a_sum_of_terms_that_round_is_not_held_to_be_exact(term, function):
    body = f"float s = 0; for (int k = 0; k < 1000000; k++) s += {term}; y[0] = s;"
    for x in (np.ones(10**6, "f4"), data(10**6) + 1):
        result = verdict(body, x, np.zeros(1, "f4"), 1, expect=lambda x: {"y": [function(x).sum()]})
        assert result.status == "ok", result


RAMP, WAVE = np.arange(100_000, dtype="f4"), np.sin(np.linspace(0, 6, 1000)).astype("f4")
CURVATURE = "(i && i < 999 ? x[i - 1] + x[i + 1] - 2 * x[i] : 0)"
SCAN = "if (i) return; float s = 0; for (int k = 0; k < 100000; k++) {{ {} }}"


@pytest.mark.parametrize("given_as", ["array", "function"])
@pytest.mark.parametrize(
    ("x", "function", "right", "wrong"),
    [
        (RAMP, lambda x: x, "y[i] = x[i];", "y[i] = x[max(i - 1, 0)];"),
        (RAMP / 1e5, np.exp, "y[i] = exp(x[i]);", "y[i] = exp(x[i & ~1]);"),
        (RAMP % 3 // 2, np.cumsum, SCAN.format("y[k] = s += x[k];"), SCAN.format("y[k] = s; s += x[k];")),
        (
            WAVE,
            lambda x: x + np.pad(np.diff(x, 2), 1) / 10,
            f"y[i] = x[i] + {CURVATURE} / 10;",
            "y[i] = x[i];",
        ),
    ],
    ids=["copy", "exp", "scan", "heat"],
)
def test_smooth_data_does_not_hide_a_wrong_index(x, function, right, wrong, given_as):
    expect = (lambda x: {"y": function(x)}) if given_as == "function" else {"y": function(x)}
    good, bad = (verdict(body, x, items=x.size, expect=expect) for body in (right, wrong))
    assert good.status == "ok" and bad.status in ("wrong", "inconclusive")


@pytest.mark.parametrize(
    ("function", "step", "result"),
    [
        (np.linalg.norm, "s += x[k] * x[k]", "sqrt(s)"),
        (np.mean, "s += x[k]", "s / n"),
        (np.max, "s = k ? fmax(s, x[k]) : x[k]", "s"),
        (np.min, "s = k ? fmin(s, x[k]) : x[k]", "s"),
        (lambda x: (x * x).mean(), "s += x[k] * x[k] / n", "s"),
    ],
    ids=["norm", "mean", "max", "min", "mean square"],
)
def test_a_reduction_that_starts_late_or_stops_short_is_not_ok(function, step, result):
    def status(n, first=0):
        body = f"float s = 0, n = {n}; for (int k = {first}; k < {n}; k++) {step}; y[0] = {result};"
        return verdict(
            body, data(10**6) + 0.5, np.zeros(1, "f4"), 1, expect=lambda x: {"y": [function(x)]}
        ).status

    assert status(10**6) == "ok"
    assert {status(10**6 - 1), status(10**6, first=1)} <= {"wrong", "inconclusive"}


@pytest.mark.parametrize(
    ("x", "term", "function"),
    [
        (np.tril(data((80, 80))), "if (k <= i) s += x[k]", np.asarray),
        (np.pad(data((4, 10**5)), ((0, 0), (0, 10**4))), "if (k < 100000) s += x[k]", np.asarray),
        (np.tile(np.hanning(10**5 + 2)[1:-1], (2, 1)), "if (k < 50000) s += 2 * x[k]", np.asarray),
        (data((5, 1000)) + 1.5, "s += x[k] * log(x[k])", lambda x: x * np.log(np.maximum(x, 1e-30))),
    ],
    ids=["triangular", "padded", "symmetric", "positive"],
)
def test_a_kernel_may_rely_on_what_its_inputs_are_like(x, term, function):
    rows, length = x.shape
    body = f"float s = 0; x += i * {length}; for (int k = 0; k < {length}; k++) {term}; y[i] = s;"
    result = verdict(
        body, x.astype("f4"), np.zeros(rows, "f4"), rows, expect=lambda x: {"y": function(x).sum(1)}
    )
    assert result.status == "ok", result


def test_complex_results_may_cancel():
    body = """float2 s = 0;
    for (int k = 0; k < 256; k++) {
        const float c = cospi(i * k % 256 / 128.f), n = -sinpi(i * k % 256 / 128.f);
        s += (float2)(x[k].x * c - x[k].y * n, x[k].x * n + x[k].y * c);
    }
    y[i] = s;"""
    tone = np.exp(2j * np.pi * 5 * np.arange(256) / 256).astype("c8")
    assert (
        verdict(body, tone, items=256, ctype="float2", expect=lambda x: {"y": np.fft.fft(x)}).status == "ok"
    )


def test_an_argument_worked_out_from_another_keeps_that_one_as_it_is():
    source = """__kernel void k(__global const float *x, float mean, __global float *y) {
        for (int k = 0; k < 1000; k++) y[0] += (x[k] - mean) * (x[k] - mean) / 1000;
    }"""
    args = {"x": X + 3, "mean": float(X.mean() + 3), "y": np.zeros(1, "f4")}
    assert lk.build(lk.opencl(source, args, 1, expect=lambda x: {"y": [x.var()]})).measure().status == "ok"


def softmax(x):
    powers = np.exp(x - x.max())
    return {"y": powers / powers.sum()}


def test_cancellation_and_a_sum_inside_the_kernel_are_allowed_for():
    assert (
        verdict(f"y[i] = {CURVATURE};", WAVE, expect=lambda x: {"y": np.pad(np.diff(x, 2), 1)}).status == "ok"
    )
    logits = np.random.default_rng(0).normal(0, 4, 50257).astype("f4")
    steps = ("m = fmax(m, x[k]);", "s += exp(x[k] - m);", "y[k] = exp(x[k] - m) / s;")
    body = "float m = x[0], s = 0;" + "".join(f"for (int k = 0; k < 50257; k++) {step}" for step in steps)
    assert verdict(body, logits, items=1, expect=softmax).status == "ok"
    peaked = lk.build(kernel(body, logits * 8, items=1, expect=softmax))
    assert peaked.measure(rtol=1e-4, atol=1e-7).status == "ok"


def test_a_near_miss_says_how_to_allow_it():
    near, far = (verdict(f"y[i] = x[i] * {gain};", expect={"y": X}).error for gain in ("1.0005f", 2))
    assert "rtol=" in near and "rtol=" not in far


def test_expected_values_that_are_all_nan_prove_nothing():
    result = verdict("y[i] = sqrt(x[i] - 2);", expect={"y": np.full(N, np.nan)})
    assert result.status == "inconclusive" and "NaN" in result.error


PARTIAL_SUMS = """__kernel void sums(__global const float *x, __global float *partial, __local float *tile) {
    const int item = get_local_id(0);
    tile[item] = x[get_global_id(0)];
    for (int stride = min(GROUP / 2, 32); stride > 0; stride /= 2) {  // wrong for groups above 64
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item < stride) tile[item] += tile[item + stride];
    }
    if (item == 0) partial[get_group_id(0)] = tile[0];
}"""


def by_assertion(x, partial):
    np.testing.assert_allclose(partial.sum(), x.sum(), atol=1e-3)


@pytest.mark.parametrize(
    "check",
    [
        {"expect": lambda x, GROUP: {"partial": x.reshape(-1, GROUP).sum(1)}},
        {"verify": lambda partial, x, GROUP: np.allclose(partial, x.reshape(-1, GROUP).sum(1), atol=1e-4)},
        {
            "verify": lambda results, arguments, knobs: (
                abs(results["partial"].sum() - arguments["x"].sum()) < 1e-3
            )
        },
        {"verify": lambda out, given, setting: abs(out["partial"].sum() - given["x"].sum()) < 1e-3},
        {"verify": by_assertion},
    ],
    ids=["expect", "by name", "whole", "by position", "assertion"],
)
def test_a_reduction_with_a_partial_sum_for_each_group_is_tuned_and_checked(check, home):
    args = {
        "x": data(4096),
        "partial": lambda GROUP: np.zeros(4096 // GROUP, "f4"),
        "tile": lambda GROUP: cl.LocalMemory(4 * GROUP),
    }
    knobs = {"GROUP": [128, 16, 64]}
    problem = lk.opencl(PARTIAL_SUMS, args, 4096, lambda GROUP: GROUP, knobs, outputs="partial", **check)
    statuses = {m.knobs["GROUP"]: m.status for m in lk.tune(problem).trials}
    assert statuses == {16: "ok", 64: "ok", 128: "wrong"}
    assert lk.build(problem).knobs["GROUP"] != 128


def test_a_verify_that_cannot_fail_proves_nothing_and_one_that_breaks_says_so():
    body = "y[i] = 2 * x[i];"
    assert verdict(body, verify=lambda y: True).status == "inconclusive"
    assert verdict(body, y=2 * X, verify=lambda x, y: (y == 2 * x).all()).status == "inconclusive"
    assert verdict(body, y=2 * X, verify=lambda x, y: y == 2 * x, outputs="y").status == "ok"
    assert "ZeroDivisionError" in verdict(body, verify=lambda y: 1 / 0).error
    assert "True or False" in verdict(body, verify=lambda y: 0.25).error
