"""A teacher's own exercise, in each of the three forms."""

import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell

import labkit as lk
from labkit.ui import magic

DOUBLE = """__kernel void twice(__global const float *x, __global float *y, int n) {
    const int i = get_global_id(0);
    if (i < n) y[i] = 2 * x[i];
}"""
TWO_READS = DOUBLE.replace("2 * x[i]", "x[i] + x[i]")
X = lk.tensor("x", (64, 8))
ROWS = lk.ops.sum(X, 1, name="y")


def launch(n=40, **changes):
    x = np.random.default_rng(n).random(n, np.float32)
    stated = dict(global_size=-(-n // 32) * 32, local_size=32, expect={"y": 2 * x}, outputs=["y"])
    return lk.opencl(DOUBLE, {"x": x, "y": np.zeros_like(x), "n": n}, **stated | changes)


def doubling(conditions=None, statement="Double x."):
    return lk.Exercise(statement, launch, conditions, cases=[{"n": 32}, {"n": 40}])


def test_a_condition_is_told_about_each_case():
    seen = []
    assert doubling({"Anything.": lambda answer: seen.append(answer) or True}).check(TWO_READS)
    assert [answer.case for answer in seen] == [{"n": 32}, {"n": 40}]
    last = seen[-1]
    assert (last.source, last.reads, last.writes, last.local_reads, last.barriers) == (TWO_READS, 2, 1, 0, 0)
    assert {(a.name, a.kind): a.count for a in last.accesses}["y", "write"] == 40
    assert "coalescing" not in [finding.cause for finding in last.findings]


@pytest.mark.parametrize(
    ("conditions", "printed", "said"),
    [
        ({"reads": 1}, "Read at most 1 element of global", "reads 2 elements"),
        ({"writes": 0}, "Write at most 0 elements of global", "writes 1 element"),
        ({"groups": 2}, "Launch at least 2 work-groups", "n = 32: twice runs as 1 work-group"),
        ({"coalesced": ["x", "z"]}, "Coalesce x and z", "No array named z"),
        ({"vector_bytes": 16}, "16 bytes", "4 bytes wide"),
        ({"Multiply.": lambda answer: "2 *" in answer.source}, "Multiply.", "not met: Multiply."),
        (
            {"Be brief.": lambda answer: f"It has {len(answer.source)}."},
            "Be brief.",
            f"has {len(TWO_READS)}.",
        ),
    ],
)
def test_a_condition_is_printed_and_judged(conditions, printed, said):
    task = doubling(conditions)
    verdict = task.check(TWO_READS)
    assert printed in repr(task) and not verdict and said in verdict.message, verdict


def test_barriers_and_bank_conflicts_are_judged_in_opencl():
    through_local = DOUBLE.replace(
        "if (i < n) y[i] = 2 * x[i];",
        "__local float held[64];\nheld[i % 32 * 2] = i < n ? x[i] : 0;\nbarrier(CLK_LOCAL_MEM_FENCE);\n"
        "if (i < n) y[i] = 2 * held[i % 32 * 2];",
    )
    assert "stops at 1 barrier" in doubling({"barriers": 0}).check(through_local).message
    assert (
        "2 cycles, where 1" in doubling({"barriers": 1, "conflict_free": True}).check(through_local).message
    )
    assert doubling({"barriers": 0, "conflict_free": True}).check(DOUBLE)


def test_a_line_that_the_trace_leaves_out_is_refused():
    hidden = DOUBLE.replace("    if (i < n)", '    __asm__("/* ld.global */");\n    if (i < n)')
    verdict = doubling().check(hidden)
    assert "cannot see the accesses of this line" in verdict.message and "line 3: __asm__" in verdict.message


def test_one_launch_needs_no_function():
    task = lk.Exercise("Double x.", launch())
    assert task.start == DOUBLE and "2 groups of 32" in repr(task)
    assert task.check(DOUBLE) and not task.check(DOUBLE.replace("2 *", "3 *"))


def test_a_schedule_is_held_to_a_budget():
    task = lk.Exercise("Share each row.", ROWS, {"reads": 1})
    assert "reads 8 elements" in task.check(task.start).message
    verdict = task.check(task.start.bind(i="group.x").reduce_across("k"))
    assert verdict, verdict


def test_a_schedule_is_judged_at_each_size():
    x = lk.tensor("x", lk.size("n"))
    task = lk.Exercise("Copy.", x + 1, {"groups": 4}, cases=[{"n": 256}, {"n": 100}])
    answer = task.start.split("i", 64).bind(io="group.x", ii="local.x")
    assert "n = 100" in repr(task) and "With n = 100: " in task.check(answer).message


def test_a_function_object_is_judged_on_other_contents_and_leaves_its_arrays_alone():
    first = np.arange(64, dtype=np.float32)
    task = lk.Exercise(
        "Square x.",
        {"x": first, "y": np.zeros(64, np.float32)},
        {"reads": 1},
        cases=[{"x": first / 7}],
        expect=lambda x: {"y": x.astype(float) ** 2},
    )
    x, y = task.start
    known = first**2

    def looked_up(i):
        y[i] = known[i]

    def greedy(i):
        y[i] = x[i] * x[i] + 0 * x[63 - i]

    def right(i):
        value = x[i]
        y[i] = value * value

    assert "y[1] is 1.0, but should be" in task.check(lk.parallel_for(64, looked_up)).message
    assert "and the budget is 1" in task.check(lk.parallel_for(64, greedy)).message
    assert task.check(lk.parallel_for(64, right, group=32))
    np.testing.assert_array_equal(x, first)


def test_text_stays_text():
    tag = "<img src=x>"
    task = lk.Exercise(tag, lambda label: launch(), {f"{tag}.": lambda _: tag}, cases=[{"label": tag}])
    overrun = DOUBLE.replace("if (i < n) y[i] = 2 * x[i];", f"y[i] = 2; // {tag}")
    for shown in (task, task.check(DOUBLE), task.check(overrun), task.check(f"#error {tag}")):
        assert "&lt;img src=x&gt;" in shown._repr_html_() and "<img" not in shown._repr_html_()


ARRAYS = {"x": np.ones(4), "y": np.ones(4)}


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: lk.Exercise(" ", ROWS), "statement must be a string that is not blank"),
        (lambda: lk.Exercise("Do.", DOUBLE), r"start must be .*lk.opencl\(...\)"),
        (lambda: lk.Exercise("Do.", ROWS, hints="One."), "hints must be a list"),
        (lambda: lk.Exercise("Do.", launch, cases=[]), "cases must be a list of dicts"),
        (lambda: doubling({"read": 1}), "Did you mean 'reads'"),
        (lambda: doubling({"reads": -1}), "'reads' must be a whole number of at least 0"),
        (lambda: doubling({"coalesced": False}), "'coalesced' must be True, or a list of names"),
        (lambda: doubling({"Forgot.": lambda answer: None}).check(DOUBLE), "gave None. Have it give True"),
        (lambda: doubling({"No answer.": lambda: True}), "must take one argument"),
        (lambda: doubling().solution(), "without solution="),
        (lambda: lk.Exercise("Do.", launch(expect=None)), "expect= or verify="),
        (lambda: lk.Exercise("Do.", launch(local_size=None)), "local_size="),
        (lambda: lk.Exercise("Do.", launch(), cases=[{"n": 1}]), "pass a function"),
        (lambda: lk.Exercise("Do.", lambda n: launch(n)), "takes 'n', which is unknown"),
        (lambda: lk.Exercise("Do.", lambda: ROWS), "Have it give lk.opencl"),
        (lambda: lk.Exercise("Do.", ROWS, expect=lambda: {}), "Leave it out"),
        (lambda: lk.Exercise("Do.", ARRAYS), "needs expect="),
        (lambda: lk.Exercise("Do.", ARRAYS, expect=lambda: {}), "expect gives no array"),
        (lambda: lk.Exercise("Do.", ARRAYS, expect=lambda x: {"z": x}), "expect names 'z'"),
        (lambda: lk.Exercise("Do.", ARRAYS, expect=lambda: {}, cases=[{"x": np.ones(5)}]), r"shape \(4,\)"),
    ],
)
def test_a_badly_set_exercise_is_refused_with_a_fix(attempt, message):
    with pytest.raises(lk.LabkitError, match=message):
        attempt()


def test_the_magic_judges_its_cell_and_counts_lines_as_the_cell_does():
    shell = InteractiveShell()
    magic.register(shell)
    shell.user_ns.update(task=doubling({"reads": 1}), mirror=3)
    assert shell.run_cell_magic("exercise", "task", DOUBLE)
    assert "line 4: if (i < n)" in shell.run_cell_magic("exercise", "task", TWO_READS).message
    assert shell.run_cell_magic("exercise", "mirror", lk.exercise("mirror").solution())
    for name, words in (("miror", "Did you mean 'mirror'"), ("fuse", "is Python, not OpenCL C")):
        with pytest.raises(lk.LabkitError, match=words):
            shell.run_cell_magic("exercise", name, DOUBLE)


def test_an_average_may_be_a_fraction():
    task = doubling({"fetches": 1.5})
    assert "at most 1.5 times" in repr(task)
    assert task.check(DOUBLE.replace("2 * x[i];", "2 * x[i] + (i < 8 ? 0 * x[i + 1] : 0);"))
    twice = task.check(DOUBLE.replace("2 * x[i];", "2 * x[i] + 0 * x[n - 1 - i];"))
    assert "fetched 2 times, and the budget is 1.5" in twice.message


def test_a_learner_who_drops_a_parameter_is_told_to_keep_it():
    task = lk.exercise("mirror")
    for parameters in ("", ", int n, int more"):
        assert "Keep the parameters" in task.check(task.start.replace(", int n", parameters)).message
