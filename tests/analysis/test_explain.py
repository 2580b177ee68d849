import random
import re
import subprocess
import sys
from collections import Counter

import pytest
from examples import doubled, matmul, tiled, transpose, vectorized
from hypothesis import given
from hypothesis import strategies as st
from random_programs import expression, scheduled

import labkit as lk
from labkit.analysis import tiles
from labkit.backends.opencl.target import NAMED
from labkit.compiler import compile_schedule
from labkit.course import EXERCISES
from labkit.ir import algebra as alg
from labkit.ir import stmt as ir
from labkit.ir.expr import Load, Name, is_op, walk
from labkit.ir.printer import show
from labkit.kernel import Kernel
from labkit.runtime.measurement import Measurement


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


def counted(s, target="nvidia"):
    found = Counter()
    for access in lk.explain(s, target).accesses:
        found[access.name, access.kind] += access.count
    return +found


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
def test_counts_agree_with_a_brute_force_trace(s):
    assert counted(s) == brute_force(compile_schedule(s, NAMED["nvidia"]).trace["barriers"])


@given(st.integers(0, 2**32))
def test_exact_counts_of_random_schedules_agree_with_the_trace(seed):
    rng = random.Random(seed)
    s = scheduled(rng, expression(rng, longer=0)[0], "nvidia")
    found = lk.explain(s, "nvidia").accesses
    if (
        not s.plan.algorithm.params
        and all(a.exact for a in found)
        and sum(a.count for a in found) < 30_000
        and "32" not in str(s)
        and "R" not in s.plan.buffers
    ):
        assert counted(s) == brute_force(compile_schedule(s, NAMED["nvidia"]).trace["barriers"]), s


def test_counts_agree_with_oclgrinds(oclgrind, tmp_path):
    s = tiled(matmul(21, 45, 19), 4, 1, 8).cache_read("B", "local", at="ko")
    lk.build(s).export(tmp_path)
    command = [
        oclgrind,
        "--inst-counts",
        "--build-options",
        "-cl-opt-disable",
        sys.executable,
        "run.py",
        "oclgrind",
    ]
    report = subprocess.check_output(command, cwd=tmp_path, text=True)
    theirs = {
        (kind, scope): int(size)
        for kind, scope, size in re.findall(
            r"(load|store) (global|local) \((\d+) bytes\)", report.replace(",", "")
        )
    }
    ours = Counter()
    for access in lk.explain(s, "nvidia").accesses:
        ours["load" if access.kind == "read" else "store", access.scope] += 4 * access.count
    assert ours == theirs


def test_counts_of_huge_tensors_are_exact_without_enumerating_them():
    n = 100_003
    assert counted(tiled(matmul(n, n, n)))["C", "write"] == n * n
    assert all(access.exact for access in lk.explain(tiled(matmul(n, n, n)), "nvidia").accesses)


def test_transactions_and_conflicts_follow_the_hardwares_rules():
    def costs(s):
        return {(a.kind, a.name): (a.transactions, a.ideal) for a in lk.explain(s, "nvidia").accesses}

    assert costs(transpose(256, 256)) == {("read", "x"): (32, 4), ("write", "y"): (4, 4)}
    assert [costs(transpose(256, 256, pad=pad))["read", "x_local"] for pad in (0, 1, 2)] == [
        (32, 1),
        (1, 1),
        (2, 1),
    ]


def block_of(rows):
    s = (
        lk.schedule(matmul(2048, 2048, 512))
        .split("i", rows)
        .split("j", 16)
        .split("jo", 64, into=("group", "item"))
    )
    return (
        s.reorder("io", "group", "item", "k", "ii", "ji")
        .bind(io="group.y", group="group.x", item="local.x")
        .unroll("ii")
        .vectorize("ji")
    )


@pytest.mark.parametrize(
    ("slow", "fast", "cause"),
    [
        (transpose(4096, 4096), transpose(4096, 4096, pad=1), "coalescing"),
        (transpose(4096, 4096, pad=0), transpose(4096, 4096, pad=1), "bank conflict"),
        (block_of(32), block_of(8), "spills"),
        (vectorized(doubled(2**24, "uint8"), 1), vectorized(doubled(2**24, "uint8"), 16), "vector width"),
        (
            lk.schedule(doubled(2**24)).split("i", 256).bind(ii="local.x"),
            vectorized(doubled(2**24), 4),
            "too few groups",
        ),
    ],
)
def test_the_advice_names_the_cause_and_only_when_it_is_there(slow, fast, cause):
    found = lk.explain(slow, "nvidia").findings
    assert found[0].cause == cause and len(found) <= 3 and found == sorted(found, key=lambda f: -f.slowdown)
    assert cause not in [finding.cause for finding in lk.explain(fast, "nvidia").findings]


def test_a_cpu_gets_advice_about_cpus():
    causes = {finding.cause for finding in lk.explain(lk.schedule(matmul(512, 512, 512)), "cpu").findings}
    assert "stride" in causes and not causes & {"coalescing", "bank conflict"}
    assert lk.explain(matmul(512, 512, 512), "cpu").findings == []


def test_tiles_show_a_ragged_edge():
    compiled = compile_schedule(tiled(matmul(20, 70, 16)), NAMED["nvidia"])
    found = {tile.name: tile.cells for tile in tiles.footprints(compiled, {"io": 2, "jo": 2})}
    assert [(found["C"] >= level).sum() for level in (tiles.GROUP, tiles.ITEM, tiles.VECTOR)] == [4 * 6, 4, 4]
    assert (found["B"] >= tiles.GROUP).sum() == 16 * 6


@pytest.mark.parametrize("name", EXERCISES)
def test_an_exercise_fails_at_the_start_and_passes_with_its_solution(name):
    task = lk.exercise(name)
    assert not task.check(task.start) and not task.check(lk.schedule(doubled(4)))
    assert task.check(task.solution())


def test_an_exercise_is_not_solved_by_a_check_that_could_not_tell(monkeypatch):
    task = lk.exercise("vectorize")
    doubtful = Measurement("inconclusive", 1e-3, error="Every expected value is NaN.")
    monkeypatch.setattr(Kernel, "measure", lambda self, **options: doubtful)
    verdict = task.check(task.solution())
    assert not verdict and "NaN" in verdict.message
