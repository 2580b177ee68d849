"""Each puzzle's solution passes, and its usual mistakes are told what is wrong and where."""

import re
from html.parser import HTMLParser

import numpy as np
import pytest

import labkit as lk
from labkit.course.puzzles import PUZZLES
from labkit.course.verdict import WRONG

BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"
BRIGHTEN = "if (i < n) y[i] = min(x[i] + 100, 255);"


def changed(name, old, new):
    """The solution with a change; or, with no `old`, the start filled in."""
    task = lk.exercise(name)
    text, old = (task.solution(), old) if old else (task.start, "// your code")
    assert old in text
    return text.replace(old, new, 1)


def judged(name, old, new):
    return lk.exercise(name).check(changed(name, old, new))


@pytest.mark.parametrize("name", PUZZLES)
def test_the_solution_passes(name):
    task = lk.exercise(name)
    verdict = task.check(task.solution())
    assert verdict, verdict


SCANS = {
    "Brent-Kung": f"""
        for (int h = 1; h < 32; h *= 2) {{ {BARRIER} int j = (t + 1) * 2 * h - 1; if (j < 32) held[j] += held[j - h]; }}
        for (int h = 8; h; h /= 2) {{ {BARRIER} int j = (t + 1) * 2 * h - 1; if (j + h < 32) held[j + h] += held[j]; }}
        {BARRIER} if (i < n) y[i] = held[t];""",
    "two arrays in turn": f"""
        __local int other[32]; __local int *both[2] = {{held, other}}; int s = 0;
        for (int h = 1; h < 32; h *= 2, s ^= 1) {{
            {BARRIER} both[!s][t] = both[s][t] + (t >= h ? both[s][t - h] : 0);
        }}
        if (i < n) y[i] = both[s][t];""",
}


@pytest.mark.parametrize("way", SCANS)
def test_other_right_answers_pass(way):
    verdict = judged("odometer", None, f"held[t] = i < n ? x[i] : 0;{SCANS[way]}")
    assert verdict, verdict


# The puzzle, the change, what the verdict says, and a part of the line that it quotes.
MISTAKES = {
    "a limit one too high": (
        "brighten",
        "y[i] = min(x[i] + 100, 255);",
        "{ int v = x[i] + 100; y[i] = v > 256 ? 255 : v; }",
        "is 256, but should be 255",
        "256",
    ),
    "losing the first": ("skyline", "from >= 0", "from > 0", r"n = 16: y\[0\] is", "y[i]"),
    "losing the last": ("skyline", "from < n", "from < n - 1", r"n = 16: y\[13\] is", "y[i]"),
    "counting ties": ("rank", "held[k] < held[t]", "k != t && held[k] <= held[t]", "but should be", "y[i]"),
    "a count with no start": ("rank", "less = 0", "less", "variable 'less' is uninitialized", "less +="),
    "a guard on the merge": ("tally", "(t < 4) atomic_add", "(t < 4 && i < n) atomic_add", "n = 50", "y[t]"),
    "adding up alone": (
        "odometer",
        None,
        f"held[t] = i < n ? x[i] : 0; {BARRIER} int sum = 0; for (int k = 0; k <= t; k++) sum += held[k];"
        "if (i < n) y[i] = sum;",
        "reads 32 elements of local memory",
        "held[k]",
    ),
    "no guard": (
        "brighten",
        "if (i < n) ",
        "",
        r"n = 13: Out of bounds. Work-item 13 \w+ element 13 of",
        "y[i]",
    ),
    "no limit": (
        "brighten",
        "255",
        "999",
        r"y\[(\d+)\] is \d+, but should be 255.*Work-item \1 writes",
        "999",
    ),
    "the local id": (
        "brighten",
        "get_global_id",
        "get_local_id",
        r"n = 13: A race. Work-item \d+ writes y\[\d\], and work-item \d+ writes it too",
        "y[i]",
    ),
    "one does it all": (
        "brighten",
        BRIGHTEN,
        "if (i == 0) for (int k = 0; k < n; k++) y[k] = min(x[k] + 100, 255);",
        "results are right. With n = 8: Work-item 0 reads 8 elements of global memory, and the budget is 1",
        "x[k]",
    ),
    "one too far": (
        "mirror",
        "n - 1 - i",
        "n - i",
        "n = 8: .*Work-item 0 reads element 8 of x, which has 8",
        "n - i",
    ),
    "a size written in": (
        "mirror",
        "n - 1 - i",
        "7 - i",
        "n = 13: .*Work-item 8 reads element -1 of x",
        "7 - i",
    ),
    "the wrong row length": (
        "crop",
        "(columns + 2)",
        "columns",
        r"rows = 3, columns = 4: y\[0, 0\] is",
        "y[r",
    ),
    "half a guard": ("crop", "r < rows && ", "", r"Work-item \(0, 3\) writes element 12 of y", "y[r"),
    "no loop": ("squares", "i += get_global_size(0)", "i += n", r"n = 27: y\[16\] was not written", None),
    "reading twice": (
        "squares",
        "value * value",
        "value * x[i]",
        "n = 64: .* reads 8 elements",
        "value * x[i]",
    ),
    "a stretch each": (
        "squares",
        "int i = first; i < n; i += get_global_size(0)",
        "int i = 4 * first; i < min(4 * first + 4, n); i++",
        r"read of x touches 4 sectors, where 1 would do",
        "x[i]",
    ),
    "no barrier": ("rank", BARRIER, "", r"A race. Work-item \d writes held\[\d\].*no barrier", "less +="),
    "the wrong fence": ("rank", "CLK_LOCAL", "CLK_GLOBAL", r"no barrier\(CLK_LOCAL_MEM_FENCE\)", "held[t] ="),
    "leaving early": (
        "rank",
        "held[t] = i < n ? x[i] : INT_MAX;",
        "if (i >= n) return;\n    held[t] = x[i];",
        "n = 13: .*true for 3 of the 8 work-items of group 1.*barrier",
        "return",
    ),
    "no padding": (
        "rank",
        "held[t] = i < n ? x[i] : INT_MAX;",
        "if (i < n) held[t] = x[i];",
        r"n = 13: Work-item \d+ reads held\[5\], which nothing has written",
        "less +=",
    ),
    "no sharing": (
        "skyline",
        None,
        "int top = 0;\nfor (int k = max(i - 2, 0); k < min(i + 3, n); k++) top = max(top, x[k]);\n"
        "if (i < n) y[i] = top;",
        "Work-item 2 reads 5 elements of global memory, and the budget is 2",
        "x[k]",
    ),
    "no left edge": ("skyline", "from >= 0 && ", "", "Work-item 1 reads element -1 of x", "x[from]"),
    "a barrier under the test": (
        "totals",
        f"{BARRIER}\n        if (t < gap) held[t] += held[t + gap];",
        f"if (t < gap) {{\n{BARRIER}\nheld[t] += held[t + gap];\n}}",
        "true for [1248] of the 16 work-items of group 0",
        "t < gap",
    ),
    "one adds them all": (
        "totals",
        "if (t < gap) held[t] += held[t + gap];",
        "if (t == 0) for (int k = 0; k < gap; k++) held[k] += held[k + gap];",
        "Work-item 0 reads 31 elements of local memory, and the budget is 10",  # 2 x 15, and the total
        "held[k]",
    ),
    "one barrier in a round": ("odometer", f"{BARRIER}  // all have read", "", "A race.*held", "t - gap"),
    "a gap that stays 0": ("odometer", "gap = 1", "gap = 0", "does not leave this loop", "gap *= 2"),
    "no atomic": ("tally", "atomic_add(&counts[x[i]], 1)", "counts[x[i]]++", "A race.*use an atomic", "++"),
    "no zeros": (
        "tally",
        "if (t < 4) counts[t] = 0;",
        "",
        r"counts\[\d\], which nothing has written",
        "counts",
    ),
    "an atomic for each vote": (
        "tally",
        None,
        "if (i < n) atomic_add(&y[x[i]], 1);",
        "n = 21: The elements of y get 5.25 atomic updates",
        "atomic_add",
    ),
    "no tiles": (
        "product",
        None,
        "if (r >= rows || c >= columns) return;\nint total = 0;\n"
        "for (int k = 0; k < depth; k++) total += a[r * depth + k] * b[k * columns + c];\n"
        "y[r * columns + c] = total;",
        r"Work-item \(0, 0\) reads 8 elements of global memory, and the budget is 6",
        "total +=",
    ),
    "refilling too soon": (
        "product",
        f"{BARRIER}  // the tiles are free",
        "",
        "depth = 8.*A race",
        "total +=",
    ),
    "a ragged depth": (
        "product",
        "k0 + tr < depth && ",
        "",
        "depth = 11.*element 66 of b, which has 66",
        "b_tile",
    ),
}
WAYS_ROUND = {
    "a wider type": (
        "if (i < n) y[i] = min((n == 8 ? ((__global const int4 *)x)[i / 4][i % 4] : x[i]) + 100, 255);",
        "reads 4 elements",
    ),
    "a number as a pointer": ("if (i < n) y[i] = min(((int *)(size_t)x)[i] + 100, 255);", "this pointer"),
    "a pointer to a pointer": ("__global const int *g = x; y[i] = (*(int **)&g)[i];", "this pointer"),
    "a pointer's bytes": ("__global const int *g[1] = {x}; y[i] = *(long *)g;", "this pointer"),
    "a union": ("union { __global const int *g; int *p; } u = {x}; y[i] = u.p[i];", "this pointer"),
    "a read inside a barrier": (
        "int v; barrier((v = x[0], CLK_LOCAL_MEM_FENCE)); if (i < n) y[i] = min(x[i] + 100, 255);",
        "reads 2 elements",
    ),
    "the trace's own name": ("{ __global uint *lk; }", "keeps the name lk"),
    "a goto": ("again: if (n) goto again;", "Use a loop"),
}


def assert_quotes(verdict, source, part):
    """Each line that is quoted has its number in the learner's text."""
    quoted = re.findall(r"(?m)^line (\d+): (.*)", verdict.message)
    assert [source.split("\n")[int(number) - 1].strip() for number, _ in quoted] == [
        text for _, text in quoted
    ]
    assert any(part in text for _, text in quoted) if part else not quoted, verdict


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_usual_mistake_is_named_with_its_line(mistake):
    name, old, new, words, part = MISTAKES[mistake]
    verdict = judged(name, old, new)
    assert not verdict and re.search(words, verdict.message), verdict
    assert_quotes(verdict, changed(name, old, new), part)


def test_every_puzzle_has_mistakes():
    assert {name for name, *_ in MISTAKES.values()} == set(PUZZLES)


@pytest.mark.parametrize("way", WAYS_ROUND)
def test_no_access_escapes_the_budget(way):
    body, words = WAYS_ROUND[way]
    verdict = judged("brighten", None, body)
    assert not verdict and words in verdict.message, verdict
    assert_quotes(verdict, changed("brighten", None, body), body)


def test_helpers_macros_and_vector_loads_are_allowed():
    helpers = "#define MOST 255\nvoid add(int *to, __global const int *from) { *to += *from; }\n"
    body = "int v[2] = {100, MOST};\nif (i < n) { add(v, x + i); y[i] = min(vload2(0, v).x, v[1]); }"
    verdict = lk.exercise("brighten").check(helpers + changed("brighten", None, body))
    assert verdict, verdict


def test_a_result_that_one_verdict_gave_away_is_of_no_use_in_the_next():
    task = lk.exercise("mirror")
    told = {re.search(r"should be (\d+)", task.check(task.start).message)[1] for _ in range(6)}
    assert len(told) > 1


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("barrier(CLK_LOCAL_MEM_FENCE)", r"does not compile(.|\n)*line 3: .*expected ';'"),
        ("y[i] = z;", r"^the kernel does not compile(.|\n)*line 3: .*'z'"),
        ("y[i] = min(i, get_local_id(0));", "(?m)line 3: .*call to 'min' is ambiguous$"),
        ("y[i + (1 << 30)] = 1;", f"Work-item 0 writes element {2**30:,} of y"),
        ("while (n) y[i]++;", "does not leave this loop"),
        (f"{BRIGHTEN} if (i < n) ((__global int *)x)[i] = 0;", "changed x, which is an input"),
    ],
)
def test_a_broken_answer_costs_only_its_verdict(body, words):
    verdict = judged("brighten", None, body)
    assert not verdict and re.search(words, verdict.message), verdict
    assert judged("brighten", None, BRIGHTEN)


@pytest.mark.parametrize("answer", ["", "__kernel void other(int n) {}", "}{ é", None, 3])
def test_what_is_not_the_kernel_gets_a_verdict_too(answer):
    verdict = lk.exercise("mirror").check(answer)
    assert not verdict and verdict.message


class Picture(HTMLParser):
    """The words of each mark, and of those that are outlined as at fault."""

    def __init__(self, verdict):
        super().__init__()
        self.marks, self.faulty, self._tag = [], [], None
        self.feed(verdict._repr_html_())

    def handle_starttag(self, tag, attributes):
        self._tag = tag
        if self.marks and dict(attributes).get("stroke") == WRONG:
            self.faulty.append(self.marks[-1])

    def handle_data(self, data):
        if self._tag == "title":
            self.marks.append(data)


def test_the_picture_has_a_mark_for_each_element_that_a_work_item_touches():
    task = lk.exercise("mirror")
    picture = Picture(task.check(task.solution()))
    reads = [f"Work-item {i} reads x[{at}] on line 3" for i, at in enumerate(np.arange(8)[::-1])]
    assert picture.marks == [*reads, *(f"Work-item {i} writes y[{i}] on line 3" for i in range(8))]
    assert not picture.faulty


def test_the_picture_marks_an_overrun():
    assert Picture(judged(*MISTAKES["one too far"][:3])).faulty == ["Work-item 0 reads x[8] on line 3"]


def test_the_picture_marks_both_sides_of_a_race_in_local_memory():
    verdict = judged(*MISTAKES["no barrier"][:3])
    writer, element, reader = re.search(
        r"item (\d+) writes (\S+), and work-item (\d+)", verdict.message
    ).groups()
    faulty = Picture(verdict).faulty
    assert sorted(mark.split()[1] for mark in faulty) == sorted([writer, reader])
    assert all(element in mark for mark in faulty)
