"""Counts of accesses and of arithmetic, against a trace, against Oclgrind, and against plain formulas."""

import json
import os
import random
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from examples import doubled, matmul, on_tensor_cores, tiled, transpose, vectorized
from explained import blur, compiled_for, mandelbrot, small_filter, unpack
from hypothesis import given
from hypothesis import strategies as st
from random_programs import expression, scheduled

import labkit as lk
from labkit.analysis.accesses import summary
from labkit.analysis.sites import Sites
from labkit.analysis.traffic import Traffic, executed
from labkit.ir import algebra as alg
from labkit.ir import stmt as ir
from labkit.ir.expr import Load, Name, is_op, walk
from labkit.ir.printer import show
from labkit.problems.function_object import FunctionObject


def brute_force(module):
    """Runs every pass of every loop, and counts the elements read and written."""
    counts, code = Counter(), {}

    def value(e, loops):
        if e not in code:
            names = {n.name: f"v{k}" for k, n in enumerate(n for n in walk(e) if n.vars and not n.args)}

            plain = {n: Name(names[n.name], n.dtype) for n in walk(e) if n.vars and not n.args}
            code[e] = compile(show(alg.replace(e, plain, simplify=False)), "<index>", "eval"), names
        return eval(code[e][0], {new: loops[old] for old, new in code[e][1].items()})

    def reads(e, loops):
        if is_op(e, "where") and not e.args[0].reads:
            return reads(e.args[1] if value(e.args[0], loops) else e.args[2], loops)
        return set().union(*(reads(arg, loops) for arg in e.args if arg.reads), [e] * isinstance(e, Load))

    def run(block, loops):
        for stmt in block:
            if isinstance(stmt, ir.For):
                for n in range(int(stmt.var.extent.hi)):
                    run(stmt.body, {**loops, stmt.var.name: n})
            elif isinstance(stmt, ir.If | ir.Section):
                run(
                    stmt.body if isinstance(stmt, ir.Section) or value(stmt.test, loops) else stmt.otherwise,
                    loops,
                )
            elif isinstance(stmt, ir.Store):
                counts.update(
                    [(stmt.to.buffer, "write"), *((at.buffer, "read") for at in reads(stmt.value, loops))]
                )

    for kernel in module.kernels:
        body = kernel.body
        for bound in kernel.grid:
            body = (ir.For(bound.var, body),)
        run(body, {})
    return {(buffer.name, kind): n for (buffer, kind), n in counts.items() if buffer.scope != "private"}


def counted(module):
    found = Counter()
    for kernel in module.kernels:
        for site in Sites(module, kernel, None).accesses:
            found[site.at.buffer.name, site.kind] += site.place.runs()[0]
    return +found


def rows(x, sizes=None, target="nvidia"):
    found = summary(compiled_for(x, target), sizes)
    assert len(found) == len({(a.kernel, a.kind, a.name) for a in found})
    return {(a.kind, a.name): a for a in found}


def of_body(shape, body):
    problem = FunctionObject(shape, body)
    compiled = compiled_for(problem)
    return compiled, problem.arguments(compiled.target)


RAGGED = tiled(matmul(21, 45, 19), 4, 4, 8).cache_read("B", "local", at="ko", vector=4)


@pytest.mark.parametrize(
    "s",
    [
        RAGGED,
        RAGGED.pipeline("ko", 3),
        transpose(50, 70, pad=1),
        lk.schedule(lk.ops.pad(lk.tensor("x", (9, 30)), 2)),
    ],
)
@pytest.mark.parametrize("after", ["barriers", "guards"])
def test_counts_agree_with_a_brute_force_trace(s, after):
    trace = compiled_for(s).trace
    assert counted(trace[after]) == brute_force(trace["barriers"])


@given(st.integers(0, 2**32))
def test_exact_counts_of_random_schedules_agree_with_the_trace(seed):
    rng = random.Random(seed)
    s = scheduled(rng, expression(rng, longer=0)[0], "nvidia")
    compiled = compiled_for(s)
    found, module = summary(compiled), compiled.trace["barriers"]
    if (
        not s.plan.algorithm.params
        and all(a.exact for a in found)
        and sum(a.count for a in found) < 10_000
        and "32" not in str(s)
        and "tensor_core" not in str(s)
        and "R" not in s.plan.buffers
    ):
        assert counted(module) == brute_force(module), s


@pytest.fixture(scope="module")
def under_oclgrind(oclgrind):
    """By kernel: our counts, and the bytes that Oclgrind saw its compiled code move in each scope."""
    here = Path(__file__).parent
    paths = os.pathsep.join(map(str, [here.parent, here.parents[1]]))
    command = [oclgrind, "--inst-counts", sys.executable, here / "oclgrind_runs.py"]
    report = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": paths}, text=True)
    sizes = dict(zip("chstijflmd", (1, 1, 2, 2, 4, 4, 4, 8, 8, 8), strict=True))
    found = {}
    for part in report.split("@@")[1:]:
        heading, _, counts = part.partition("\n")
        counts, moved = counts.replace(",", ""), Counter()
        for scope, size in re.findall(r"(?:load|store) (global|local) \((\d+) bytes\)", counts):
            moved[scope] += int(size)
        # vloadN and vstoreN are calls, whose mangled names give the lanes, the address space and the type.
        vectors = r"(\d+) - call _Z\d+v(?:load|store)(\d+)(?:Dv\d+_.)?mPU3AS([13])K?(.)"
        for calls, lanes, space, kind in re.findall(vectors, counts):
            moved["global" if space == "1" else "local"] += int(calls) * int(lanes) * sizes[kind]
        moved["global"] += 16 * sum(map(int, re.findall(r"(\d+) - call \S+_imagef", counts)))
        ours = json.loads(heading)
        found[ours["name"]] = ours, moved
    return found


def test_bytes_are_those_that_oclgrind_counts(under_oclgrind):
    named = {name: pair for name, pair in under_oclgrind.items() if not name.startswith("random")}
    assert len(named) >= 12 and all(ours["exact"] for ours, _ in named.values())
    assert {name: (ours["global"], ours["local"]) for name, (ours, _) in named.items()} == {
        name: (moved["global"], moved["local"]) for name, (_, moved) in named.items()
    }


def test_bytes_of_most_random_schedules_are_oclgrinds(under_oclgrind):
    """In the rest its compiler drops more loads than the model does, such as those of unused results, or a few less."""
    runs = [pair for name, pair in under_oclgrind.items() if name.startswith("random") and pair[0]["exact"]]
    ours, theirs = np.array([(counts["global"], moved["global"]) for counts, moved in runs]).T
    assert len(runs) > 20 and np.mean(ours == theirs) > 0.5 and (ours > 0.8 * theirs).all()


@pytest.mark.parametrize("target", ["nvidia", "mali"])
def test_a_tiled_matmul_reads_each_operand_once_for_each_tile_that_needs_it(target):
    n, knobs = 256, {"rows": 32, "columns": 64}
    found = executed(compiled_for(matmul(n, n, n), target, knobs))
    assert found == Traffic(4 * n * n * (n // 64 + n // 32 + 1), 2 * n**3, True)


def test_a_load_that_serves_a_block_of_results_counts_once():
    s = lk.schedule(matmul(256, 256, 256)).split("i", 4).split("j", 16).reorder("jo", "k", "ii", "ji")
    found = rows(s.unroll("ii").vectorize("ji"), target="cpu")
    assert (found["read", "A"].reuse, found["read", "B"].reuse) == (256 / 16, 256 / 4)


def test_unrolled_windows_that_overlap_load_each_element_once():
    s = lk.schedule(small_filter(16)).split("j", 4).reorder("a", "b", "ji").unroll("b", "ji")
    columns = {column + tap for column in range(4) for tap in range(3)}
    assert rows(s)["read", "x"].count == 16 * (16 // 4) * 3 * len(columns)


def test_tensor_cores_do_the_arithmetic_of_a_matmul():
    assert executed(compiled_for(on_tensor_cores(128, 64, 96))).flops == 2 * 128 * 64 * 96


def test_counts_of_huge_tensors_are_exact_without_enumerating_them():
    n = 100_003
    found = rows(tiled(matmul(n, n, n)))
    assert found["write", "C"].count == n * n and all(access.exact for access in found.values())


def test_sizes_come_from_the_call_by_name_or_by_shape():
    compiled = compiled_for(vectorized(doubled(lk.size("n")), 4))
    assert executed(compiled) == Traffic(8 * 1024, 1024, True)
    assert executed(compiled, {"n": 37}) == Traffic(8 * 37, 37, True)
    assert executed(compiled, {"x": np.zeros(5001, "float32")}) == Traffic(8 * 5001, 5001, True)
    assert executed(compiled, {"n": 0}) == Traffic(0, 0, True)


def test_an_inlined_blur_is_one_row_and_reads_each_pixel_49_times():
    picture = rows(blur("inline"))["read", "picture"]
    assert (picture.reuse, picture.transactions, picture.ideal) == (7 * 7, 5, 4)


def test_an_image_is_read_a_texel_at_a_time():
    whole, by_lane = (rows(unpack(by_texel))["read", "x"] for by_texel in (True, False))
    assert (whole.width, whole.reuse, by_lane.width, by_lane.reuse) == (16, 1, 16, 4)
    rgb = lk.tensor("rgb", (1, 3, 8, 8), "float16")
    s = lk.schedule(lk.compute("y", rgb.shape, lambda n, c, h, w: rgb[n, c, h, w] * 2))
    halves = rows(s.texture("rgb").texture("y"))["read", "rgb"]
    assert (halves.width, halves.reuse) == (8, 1)


def test_transactions_and_conflicts_follow_the_hardwares_rules():
    def costs(s):
        return {(a.kind, a.name): (a.transactions, a.ideal) for a in lk.explain(s, "nvidia").accesses}

    assert costs(transpose(256, 256)) == {("read", "x"): (32, 4), ("write", "y"): (4, 4)}
    assert [costs(transpose(256, 256, pad=pad))["read", "x_local"] for pad in (0, 1, 2)] == [
        (32, 1),
        (1, 1),
        (2, 1),
    ]


def test_a_gather_has_a_count_but_no_pattern():
    found = rows(lk.schedule(lk.ops.gather(lk.tensor("table", 99), lk.tensor("at", 5000, "int32"))))
    table = found["read", "table"]
    assert (table.count, table.exact, table.addresses) == (5000, True, ())
    assert found["read", "at"].addresses


class Counting(np.ndarray):
    """An array that counts the elements read from it."""

    reads = 0

    def __getitem__(self, at):
        Counting.reads += 1
        return super().__getitem__(at)


def test_a_function_objects_loops_and_jumps_are_followed():
    x, y, limit = np.ones((70, 70), "float32"), np.zeros(70, "float32"), 50

    def at(row, column):
        if column < 0:
            return 0
        return (row + column) % 70

    def body(i):
        if i >= limit:
            return
        total = np.float32(0)
        for j in range(i + 1, 70, 2):
            if j % 3 == 0:
                continue
            total += x[at(i, j), j] if j > 10 and i != 4 else np.float32(1)
        y[i] = total

    (read, write) = summary(*of_body(70, body))
    x, Counting.reads = x.view(Counting), 0
    for i in range(70):
        body(i)
    assert (read.count, write.count, read.exact, write.exact) == (Counting.reads, limit, True, True)
    assert read.addresses


def test_a_function_objects_arithmetic_is_counted():
    x, y, a = np.ones(1000, "float32"), np.ones(1000, "float32"), np.float32(2)

    def axpy(i):
        y[i] += a * x[i]

    assert executed(*of_body(1000, axpy)) == Traffic(12 * 1000, 2 * 1000, True)


def test_what_a_loop_does_not_change_is_moved_once():
    a, b, c, w = (np.ones(shape, "float32") for shape in ((9, 20), (20, 30), (9, 30), 9))

    def body(i, j):
        for k in range(20):
            c[i, j] += w[i] * a[i, k] * b[k, j]

    def feeds_back(i):
        for k in range(20):
            a[i, k] += a[i, 0]

    counts = {(x.kind, x.name): x.count // c.size for x in summary(*of_body(c.shape, body))}
    assert counts == {
        ("read", "a"): 20,
        ("read", "b"): 20,
        ("read", "w"): 1,
        ("read", "c"): 1,
        ("write", "c"): 1,
    }
    assert [x.count for x in summary(*of_body(9, feeds_back))] == [2 * a.size, a.size]


def test_arithmetic_is_unknown_where_data_ends_a_loop():
    problem = mandelbrot()
    compiled = compiled_for(problem)
    assert executed(compiled, problem.arguments(compiled.target)) == Traffic(4 * 400 * 600, None, True)
    x, starts, y = np.ones(100, "float32"), np.arange(11, dtype="int32") * 10, np.zeros(10, "float32")

    def sparse(i):
        for j in range(starts[i], starts[i + 1]):
            y[i] += x[j]

    def search(i):
        for j in range(100):
            if x[j] * 2 > i:
                break
        y[i] = 1

    for body in (sparse, search):
        found = executed(*of_body(10, body))
        assert found.flops is None and not found.exact
        assert [a.open_ended for a in summary(*of_body(10, body)) if a.name == "x"] == [True]


def test_a_branch_on_data_counts_as_taken_and_is_not_exact():
    x, y = np.ones(100, "float32"), np.zeros(100, "float32")

    def body(i):
        if x[i] > 0:
            y[i] = x[i] * 2

    assert executed(*of_body(100, body)) == Traffic(8 * 100, 100, False)
