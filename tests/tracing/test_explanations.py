"""What `lk.explain` and the views say of hand-written kernels, with no GPU at hand."""

import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from examples import transpose
from panels import do, lines, press, regions, shown, type_in
from traced import floats, traced

import labkit as lk
from labkit.analysis.traffic import Traffic
from labkit.measuring.session import Session
from labkit.problems.base import DEFAULT_CHECK
from labkit.runtime.bench import DeviceData
from labkit.runtime.devices import opencl_device
from labkit.runtime.direct import driver_for
from labkit.runtime.worker import SHARED_WORKER
from labkit.tracing.recording import Wanted, record, trace_of

KERNELS = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "pairs.py")
# Only a driver can tell that an array which is indexed by data has left the registers.
PAIRS = {label: (cause, problem) for cause, label, problem in KERNELS["pairs"](2048) if cause != "spills"}


def turned(side=256, slow=1):
    args = {"x": floats(side, side), "y": floats(side, side), "n": side}
    knobs = {"SLOW": [slow, 1 - slow]}
    return lk.opencl(
        KERNELS["TRANSPOSE"], args, (side, side // 4), (32, 8), knobs, expect=lambda x: {"y": x.T}
    )


@pytest.mark.parametrize("label", PAIRS)
def test_the_first_finding_names_what_a_pair_differs_in(label):
    cause, problem = PAIRS[label]
    slow, fast = (lk.explain(problem, "hopper", knobs={"SLOW": n}).findings for n in (1, 0))
    assert slow[0].cause == cause and slow[0].places
    assert all(found.slowdown < slow[0].slowdown for found in fast if found.cause == cause)


def test_a_bank_conflict_is_on_its_line_and_the_padding_that_is_advised_ends_it():
    problem = turned(2048)
    found = lk.explain(problem, "nvidia").findings[0]
    assert "tile[c][r + k]" in problem.text.split("\n")[found.places[0][1] - 1]
    (length,) = re.findall(r"each row of tile (\d+) elements", found.advice)
    padded = lk.build(problem).edit(problem.text.replace("SLOW ? 32 : 33", length))
    assert "bank conflict" not in [found.cause for found in lk.explain(padded, "nvidia").findings]


def test_divergence_is_at_the_branch_and_not_in_the_helper_that_pays_for_it():
    _, problem = PAIRS["a branch on the item or on the warp"]
    found = lk.explain(problem, "nvidia").findings[0]
    assert "% 2" in problem.text.split("\n")[found.places[0][1] - 1] and "50%" in found.evidence


def test_rows_of_very_different_lengths_are_found_from_the_data():
    source = """__kernel void rows(__global const int *start, __global const float *x, __global float *y) {
        const int i = get_global_id(0);
        float sum = 0;
        for (int k = start[i]; k < start[i + 1]; k++) sum += x[k];
        y[i] = sum;
    }"""

    def causes(lengths):
        start = np.r_[0, np.cumsum(lengths)].astype("int32")
        problem = lk.opencl(
            source, {"start": start, "x": floats(start[-1]), "y": floats(len(lengths))}, len(lengths), 256
        )
        return {found.cause: found for found in lk.explain(problem, "nvidia").findings}

    ragged = causes(np.random.default_rng(0).zipf(1.7, 1 << 16).clip(max=500))
    assert ragged["divergence"].places == (("kernel.cl", 4),)
    evidence = causes(np.where(np.arange(1 << 16) % 32, 2, 514))["divergence"].evidence
    assert "18 passes on average" in evidence and "which makes 514" in evidence
    assert "imbalance" in causes(np.where(np.arange(1 << 16), 2, 100_000))
    assert "divergence" not in causes(np.full(1 << 16, 8))
    assert "share one run" in causes(np.random.default_rng(0).integers(32, 64, 1 << 16))["coalescing"].advice


def test_a_sum_that_is_kept_in_global_memory_costs_more_than_one_in_a_variable():
    source = """__kernel void product(__global const float *a, __global const float *b, __global float *c) {
        const int j = get_global_id(0), i = get_global_id(1);
        float sum = 0;
        for (int k = 0; k < 512; k++) INTO += a[i * 512 + k] * b[k * 512 + j];
        c[i * 512 + j] += sum;
    }"""
    args = {name: floats(512, 512) for name in "abc"}
    problem = lk.opencl(source, args, (512, 512), (16, 16), {"INTO": ["sum", "c[i * 512 + j]"]})
    near, far = (
        lk.explain(problem, "nvidia", knobs={"INTO": x}).findings[0] for x in ("sum", "c[i * 512 + j]")
    )
    assert far.advice == "Add up in a private variable, and write c once." != near.advice
    assert far.slowdown > near.slowdown


@pytest.mark.parametrize(("aligned", "width"), [("", 4), ("__attribute__((aligned(16)))", 16)])
def test_a_whole_struct_moves_in_pieces_of_its_alignment(aligned, width):
    source = f"""typedef struct {aligned} {{ float m[8]; }} Body;
    __kernel void k(__global const Body *x, __global Body *y) {{ y[get_global_id(0)] = x[get_global_id(0)]; }}"""
    x = np.zeros(1 << 18, [("m", "8f4")])
    explained = lk.explain(lk.opencl(source, {"x": x, "y": x.copy()}, len(x), 256), "nvidia")
    assert [(a.count, a.width, a.transactions, a.ideal) for a in explained.accesses] == [
        (8 * len(x), width, 32, width)
    ] * 2
    assert "Keep each member of y in an array of its own" in explained.findings[0].advice


@pytest.mark.parametrize(
    ("length", "words"), [(256, "copy table to local memory"), (1 << 20, "Sort or block")]
)
def test_a_small_table_that_is_read_at_random_belongs_in_local_memory(length, words):
    source = """__kernel void k(__global const float *table, __global const int4 *at, __global float4 *y) {
        const int4 own = at[get_global_id(0)];
        y[get_global_id(0)] = (float4)(table[own.x], table[own.y], table[own.z], table[own.w]);
    }"""
    at = np.random.default_rng(0).integers(length, size=1 << 20, dtype="int32")
    problem = lk.opencl(source, {"table": floats(length), "at": at, "y": floats(len(at))}, len(at) // 4, 256)
    assert words in lk.explain(problem, "nvidia").findings[0].advice


@pytest.mark.parametrize("channels", [1, 4])
def test_an_image_is_counted_in_its_own_channels(channels):
    source = """__kernel void k(__read_only image2d_t x, __global float *y) {
        y[get_global_id(1) * 16 + get_global_id(0)] = read_imagef(x, (int2)(get_global_id(0), get_global_id(1))).x;
    }"""
    problem = lk.opencl(source, {"x": floats(8, 16, channels), "y": floats(8, 16)}, (16, 8), (16, 8))
    (read,) = (a for a in lk.explain(problem, "nvidia").accesses if a.name == "x")
    assert (read.count, read.lanes, read.element_bytes) == (128 * channels, channels, 4)


@pytest.mark.parametrize(
    ("body", "each"),
    [
        ("float s = 0; for (int k = 0; k < 512; k++) s = s * s + x[i]; y[i].x = s;", {"read": 1, "write": 1}),
        ("y[i].xz = x[i];", {"read": 1, "write": 2}),
        (
            "float s = 0; int k = 0; more: s += x[k * 65536 + i]; if (++k < 4) goto more; y[i] = s;",
            {"read": 4, "write": 4},
        ),
    ],
)
def test_a_sample_counts_the_elements_of_each_work_item(body, each):
    source = (
        f"__kernel void k(__global const float *x, __global float4 *y) {{ int i = get_global_id(0); {body} }}"
    )
    problem = lk.opencl(source, {"x": floats(4 << 16), "y": floats(1 << 16, 4)}, 1 << 16, 256)
    accesses = lk.explain(problem, "nvidia").accesses
    assert {a.kind: a.count / 2**16 for a in accesses} == each
    assert [a.transactions for a in accesses if a.kind == "read"] == [4]


def test_a_cpu_is_told_of_a_stride():
    source = """__kernel void columns(__global const float *x, __global float *y, int n) {
        for (int k = 0; k < n; k++) y[get_global_id(0)] += x[k * n + get_global_id(0)];
    }"""
    found = lk.explain(
        lk.opencl(source, {"x": floats(512, 512), "y": floats(512), "n": 512}, 512, 16), "cpu"
    ).findings[0]
    assert (found.cause, found.array) == ("stride", "x") and "2,048 bytes" in found.evidence


def test_the_work_of_a_sample_is_that_of_the_whole_launch():
    n, A = 512, floats(512, 512)
    problem = lk.opencl(KERNELS["MATMUL"], {"A": A, "B": A, "C": A, "n": n}, (n, n), (16, 16), {"SLOW": [0]})
    assert traced(problem).traffic() == Traffic(4 * n * n * (2 * n // 16 + 1), 2 * n**3, False)


def test_the_launches_of_one_kernel_are_sampled_and_add_up():
    source = """__kernel void relax(__global const float *old, __global float *now) {
        now[get_global_id(0) * 32] = old[get_global_id(0) * 32] + 1;
    }"""
    launches = [{"name": "relax", "args": {"old": a, "now": b}} for a, b in ["xy", "yx"] * 10]
    problem = lk.opencl(source, {"x": floats(1 << 21), "y": floats(1 << 21)}, 1 << 16, 256, launches=launches)
    explained = lk.explain(problem, "nvidia")
    assert (
        sum(a.count for a in explained.accesses) == 20 * 2 * 2**16
        and "8 of 20 launches" in explained.coverage
    )
    assert explained.findings[0].cause == "coalescing" and explained.findings[0].slowdown > 3


def test_a_trace_takes_one_build_and_no_more_records_for_more_data():
    device, sizes, builds = opencl_device(), [], []
    driver = driver_for(device)
    for side in (512, 2048):
        kernel = lk.build(turned(side))
        kernel()
        before = driver.builds
        trace = record(bool, DeviceData(driver, kernel._problem.args), kernel._program, Wanted())
        builds.append(driver.builds - before)
        sizes.append((trace.launches[0].counts.sum(), len(trace.launches[0].records)))
    assert builds == [1, 0] and sizes[0] == sizes[1]


def test_a_panel_sends_no_arguments_for_a_trace(monkeypatch):
    panel, sent, ask = lk.lab(turned(1024), target="nvidia"), [], SHARED_WORKER.ask
    assert panel.wait(120).status == "ok"

    def counting(method, args, *limits):
        sent.extend([len(pickle.dumps(args))] * (method == "call"))
        return ask(method, args, *limits)

    monkeypatch.setattr(SHARED_WORKER, "ask", counting)
    assert "32-way conflict" in view(panel, "memory")
    assert 0 < sum(sent) < 1024 * 1024 / 10


def test_a_trace_that_changes_an_input_does_not_spoil_the_next_verdict():
    source = """__kernel void k(__global const float *x, __global float *y) {
        y[get_global_id(0)] = x[get_global_id(0)];
        if (SPOIL) ((__global float *)x)[get_global_id(0)] = -1;
    }"""
    args = {"x": floats(64), "y": -floats(64)}
    problem = lk.opencl(source, args, 64, knobs={"SPOIL": [0, 1]}, expect={"y": floats(64)})
    session = Session(problem, opencl_device(), DEFAULT_CHECK)
    job = session.job({"SPOIL": 0})
    assert session.measure(job).status == "ok"
    spoiling = session.job({"SPOIL": 1}).program
    trace = trace_of(spoiling, job.case.values, session.device)
    assert sum(probe.kind == "write" for probe in trace.launches[0].probes) == 2
    assert session.measure(job).status == "ok"


def test_explaining_calls_no_expect_and_changes_no_array():
    y = floats(64)
    source = "__kernel void k(__global float *y) { y[get_global_id(0)] += 1; }"
    assert lk.explain(lk.opencl(source, {"y": y}, 64, expect=lambda: 1 / 0)).accesses
    np.testing.assert_array_equal(y, floats(64))


def test_a_named_gpu_refuses_local_memory_that_it_lacks():
    source = "__kernel void k(__global float *y) { __local float t[9000]; t[0] = 1; y[0] = t[0]; }"
    with pytest.raises(lk.ScheduleError, match="35.16 KiB of local memory, and mali has 32 KiB"):
        lk.explain(lk.opencl(source, {"y": floats(1)}, 1), "mali")


def test_source_that_does_not_build_says_so_at_its_own_line():
    with pytest.raises(lk.LabkitError, match=r"does not compile:[\s\S]*kernel.cl:2"):
        lk.explain(lk.opencl("__kernel void k(__global float *y) {\n y[0] = z; }", {"y": floats(1)}, 1))


def test_bytes_are_those_that_oclgrind_counts(oclgrind):
    """Of kernels in which its compiler finds nothing more to remove."""
    script = """
import ctypes, runpy, sys, labkit as lk
for _, label, problem in runpy.run_path(sys.argv[1])["pairs"](128):
    if any(word in label for word in sys.argv[2:]):
        print("@@", label, flush=True)
        lk.build(problem, "oclgrind")()
        ctypes.CDLL(None).fflush(None)"""
    words = ["scale", "structs", "chunks", "gather", "transpose", "branch", "bytes", "matmul"]
    command = [oclgrind, "--inst-counts", sys.executable, "-c", script, KERNELS["__file__"], *words]
    problems = {label: problem for _, label, problem in KERNELS["pairs"](128)}
    parts = subprocess.check_output(command, text=True).split("@@ ")[1:]
    for label, _, counts in (part.partition("\n") for part in parts):
        theirs = {
            (kind, scope): int(size.replace(",", ""))
            for kind, scope, size in re.findall(r"(load|store) (global|local) \(([\d,]+) bytes\)", counts)
        }
        ours = dict.fromkeys(theirs, 0)
        for a in lk.explain(problems[label], "nvidia").accesses:
            ours["load" if a.kind == "read" else "store", a.scope] += a.count * a.element_bytes
        assert ours == theirs, label
    assert len(parts) == len(words)


# The panel


def view(panel, name):
    do(panel, "view", name=name)
    panel.wait(120)
    return shown(panel, "view")


def test_the_views_explain_a_hand_written_kernel_and_follow_its_knobs(home):
    panel = lk.lab(turned(1024), target="nvidia")
    assert "1. Bank conflict at line 7" in view(panel, "advice")
    assert "tile[c][r + k]" in lines(panel, "advised")[0]
    assert "read tile, line 7" in view(panel, "memory") and "32-way conflict" in shown(panel, "view")
    do(panel, "choose", name="group 0", value=3)
    assert "[0:32, 96:128]" in view(panel, "tiles") and "[96:128, 0:32]" in shown(panel, "view")
    assert "does no float arithmetic" in view(panel, "roofline")
    do(panel, "set", knobs={"SLOW": "0"})
    assert "Bank conflict" not in view(panel, "advice") and "32-way" not in view(panel, "memory")


def test_an_edit_of_a_generated_kernel_is_explained_in_the_editor(home):
    panel = lk.lab(transpose(1024, 1024, pad=1), target="nvidia", view="advice")
    panel.wait(120)
    press(panel, "Edit")
    text = panel.source.replace("[32][33]", "[32][32]")
    type_in(panel, text)
    press(panel, "Build")
    assert "1. Bank conflict" in view(panel, "advice")
    marks = regions(panel)["code"]["editor"]["marks"]
    assert any(
        "= x_local[" in text.split("\n")[line - 1] and "33 elements" in said for line, said in marks.items()
    )


def test_the_roofline_places_a_hand_written_kernel(home):
    A = floats(128, 128)
    problem = lk.opencl(
        KERNELS["MATMUL"], {"A": A, "B": A, "C": A, "n": 128}, (128, 128), (16, 16), {"SLOW": [0]}
    )
    assert "Operations for each byte" in view(lk.lab(problem), "roofline")
