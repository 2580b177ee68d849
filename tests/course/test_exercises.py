"""Each exercise takes any answer that meets its goals, and says what a near miss lacks."""

import re
import subprocess
import sys

import numpy as np
import pytest
from random_bodies import define

import labkit as lk
from labkit.course import EXERCISES


def tiles(s, rows, columns):
    s = s.split("i", rows).split("j", columns).reorder("io", "jo", "ii", "ji")
    return s.bind(io="group.y", jo="group.x", ii="local.y", ji="local.x")


def shared(s, side=16, depth=16, tensors="AB"):
    s = tiles(s, side, side).split("k", depth)
    for name in tensors:
        s = s.cache_read(name, "local", at="ko")
    return s


def turned(s, side=32):
    s = s.split("i", side).split("j", side).split("ii", 8, into=("turn", "row"))
    s = s.reorder("io", "jo", "turn", "row", "ji").bind(
        io="group.y", jo="group.x", row="local.y", ji="local.x"
    )
    return s.cache_read("x", "local", at="jo")


def one_item_to_a_tile(s):
    s = s.split("i", 16).split("j", 16).split("k", 16).reorder("io", "jo", "ko", "ii", "ji", "ki")
    return (
        s.bind(io="group.y", jo="group.x").cache_read("A", "local", at="ko").cache_read("B", "local", at="ko")
    )


def in_parts(s, terms=2048):
    s = s.split("k", terms, into=("group", "k")).partial("group")
    return s.bind({"place_partial.group": "group.x"})


def ladder(s, width=4, items=64, shuffle=True):
    s = in_parts(s).split("place_partial.k", width, into=("k", "lane"))
    s = s.split("place_partial.k", items, into=("turn", "item"))
    return s.reduce_across("place_partial.item", shuffle=shuffle).vectorize("place_partial.lane")


def shares(s, values=4096, items="ki"):
    s = s.split("k", values, into=("group", "k")).split("k", 64)
    return s.bind({"group": "group.x", items: "local.x"})


def scanned(s, part=1024, items="ji", shuffle=False):
    s = s.split("j", part, into=("part", "j")).scan_across("part", "group.x").bind(i="group.y")
    return s.split("j", 32).scan_across(items, "local.x", shuffle=shuffle)


def totalled(s):
    s = s.bind({"sums_partial.part": "group.x", "sums_partial.i": "group.y"})
    return s.split("sums_partial.k", 32).reduce_across("sums_partial.ki")


def teams(s, team):
    s = s.split("i", 128 // team).split("k", team)
    return s.bind(io="group.x", ii="local.y").reduce_across("ki")


# A warp is 32 work-items, a sector 32 bytes, and local memory has 32 banks of 4 bytes.
NEAR_MISSES = [
    ("vectorize", lambda s: s, "2 bytes wide"),
    ("vectorize", lambda s: s.vectorize("i"), "Split it"),
    ("vectorize", lambda s: s.split("i", 4).vectorize("ii"), "8 bytes wide"),
    ("vectorize", lambda s: s.split("i", 8).unroll("ii"), "2 bytes wide"),
    ("vectorize", lambda s: s.split("i", 16).vectorize("ii"), "32 sectors, where 16"),
    ("vectorize", lambda s: s.split("i", 9).vectorize("ii"), "sectors"),
    ("vectorize", lambda s: s.split("i", 4096).vectorize("ii"), "32 sectors, where 16"),
    ("vectorize", lambda s: s.split("i", 125_001).vectorize("io"), "2 bytes wide"),
    ("vectorize", lambda s: s.split("i", 8).vectorize("ii").bind(io="group.x"), "of 1 work-item,"),
    ("reuse", lambda s: s, "256 times"),
    ("reuse", lambda s: tiles(s, 16, 16), "256 times"),
    ("reuse", lambda s: shared(s, tensors="A"), "B is fetched 256 times"),
    ("reuse", lambda s: shared(s, side=8), "32 times"),
    ("reuse", lambda s: shared(s, tensors="A").cache_read("B", "global"), "256 times"),
    ("reuse", lambda s: shared(s, tensors="A").texture("B"), "B is fetched"),
    ("reuse", lambda s: shared(s, tensors="A").cache_read("B", "private", at="ko"), "256 times"),
    ("reuse", one_item_to_a_tile, "of 1 work-item,"),
    ("coalesce", lambda s: tiles(s, 8, 32), "read of x touches 32 sectors, where 4"),
    ("coalesce", lambda s: s.reorder("j", "i"), "write of y touches 32 sectors, where 4"),
    ("coalesce", turned, "32 cycles"),
    ("coalesce", lambda s: turned(s).pad_cache("x", 2), "2 cycles"),
    ("coalesce", lambda s: turned(s).pad_cache("x", 4), "4 cycles"),
    ("coalesce", lambda s: turned(s, 16).pad_cache("x", 1), "2 cycles"),
    ("coalesce", lambda s: turned(s).transpose_cache("x"), "write of x_local .* 32 cycles"),
    ("coalesce", lambda s: s.bind(i="group.y", j="group.x"), "of 1 work-item,"),
    ("row sum", lambda s: s, "32 sectors, where 4"),
    ("row sum", lambda s: s.bind(i="group.x"), "of 1 work-item,"),
    ("row sum", lambda s: s.bind(i="group.x").split("k", 8).reduce_across("ki"), "of 8 work-items"),
    ("row sum", lambda s: s.bind(i="group.x").split("k", 32).reduce_across("ko"), "32 sectors, where 4"),
    (
        "row sum",
        lambda s: s.split("i", 4).bind(io="group.x").split("k", 64).reduce_across("ki"),
        "64 work-groups",
    ),
    ("fuse", lambda s: s, "2 kernels"),
    ("fuse", lambda s: s.inline("blur_x"), "25 times"),
    (
        "fuse",
        lambda s: tiles(s, 4, 32).compute_at("blur_x", at="jo"),
        r"(10|9\.\d+) times",
    ),  # 5 x (4 + 4) / 4
    ("fuse", lambda s: tiles(s, 16, 16).compute_at("blur_x", at="ji"), r"(25|24\.\d) times"),
    ("fuse", lambda s: s.split("i", 16).bind(io="group.x").compute_at("blur_x", at="io"), "of 1 work-item,"),
    ("overlap", shared, "ko has 2 barriers"),
    ("overlap", lambda s: shared(s).unroll("ko"), "ko has 2 barriers"),
    ("overlap", lambda s: shared(s, depth=128), "No loop refills"),
    ("overlap", lambda s: shared(s, tensors="A").pipeline("ko"), "B is fetched 256 times"),
    ("overlap", lambda s: shared(s, side=8).pipeline("ko"), "32 times"),
    ("overlap", lambda s: one_item_to_a_tile(s).pipeline("ko"), "0 barriers"),
    ("argmax", lambda s: s, "1 work-group of 1 work-item,"),
    ("argmax", lambda s: s.split("k", 256).reduce_across("ki"), "1 work-group of 256"),
    ("argmax", lambda s: s.split("k", 256).bind(ko="group.x"), "partial"),
    ("argmax", in_parts, "128 work-groups of 1 work-item,"),
    ("argmax", lambda s: ladder(s, width=2), "x is 8 bytes wide"),
    ("argmax", lambda s: ladder(s, width=8), "32 sectors, where 16"),
    ("argmax", lambda s: ladder(s, shuffle=False), "place_partial stops at 7 barriers"),  # 1 + log2(64)
    ("scatter", lambda s: s, "peak get 1,024 atomic updates"),  # 2**18 / 256
    ("scatter", shares, "peak get 1,024 atomic updates"),
    ("scatter", lambda s: shares(s, 1024).cache_write("peak", "local", at="group"), "get 256 atomic"),
    ("scatter", lambda s: shares(s).cache_write("peak", "private", at="ki"), r"get [\d,]{5,} atomic"),
    ("scatter", lambda s: shares(s, 16384).cache_write("peak", "local", at="group"), "16 work-groups"),
    ("scatter", lambda s: shares(s, items="ko").cache_write("peak", "local", at="group"), "32 sectors"),
    ("scan", lambda s: s, "1 work-group of 4 work-items"),
    ("scan", lambda s: s.bind(i="group.x").split("j", 256).scan_across("ji"), "4 work-groups of 256"),
    ("scan", lambda s: s.split("j", 256).bind(jo="group.x"), "scan_across"),
    ("scan", scanned, "sums_partial runs as"),
    ("scan", lambda s: totalled(scanned(s, 4096)), "16 work-groups"),
    ("scan", lambda s: totalled(scanned(s, items="jo")), "32 sectors, where 4"),
    ("balance", lambda s: s, "4,096 passes"),
    ("balance", lambda s: teams(s, 8), "512 passes"),
    ("balance", lambda s: teams(s, 64), "262,144 work-items"),
    ("balance", lambda s: teams(s, 4).share_long("ko", 1024), "256 passes"),
    ("balance", lambda s: teams(s, 4).share_long("ko", 1), "only 2 terms"),
    ("balance", lambda s: s.bind(i="group.x").share_long("k", 64), "rows are all bound"),
]

OTHER_ANSWERS = [
    (
        "vectorize",
        lambda s: s.split("i", 8).split("io", 64).bind(ioo="group.x", ioi="local.x").vectorize("ii"),
    ),
    ("reuse", lambda s: tiles(s, 16, 16).cache_read("A", "local", at="jo").cache_read("B", "local", at="jo")),
    ("coalesce", lambda s: turned(s).pad_cache("x", 3)),
    (
        "row sum",
        lambda s: s.bind(i="group.x").split("k", 4).split("ko", 32).reduce_across("koi").vectorize("ki"),
    ),
    ("fuse", lambda s: tiles(s, 16, 16).inline("blur_x").cache_read("x", "local", at="jo")),
    ("overlap", lambda s: shared(s).pipeline("ko", 3, "split", unroll=True)),
    ("argmax", lambda s: ladder(s, items=32)),
    ("scatter", lambda s: shares(s, 8192).cache_write("peak", "local", at="group")),
    ("scan", lambda s: totalled(scanned(s, 512, shuffle=True))),
    ("balance", lambda s: s.split("i", 128).bind(io="group.x", ii="local.x").share_long("k", 32)),
]


@pytest.mark.parametrize(("name", "steps", "reason"), NEAR_MISSES)
def test_a_near_miss_is_told_what_it_lacks(name, steps, reason):
    task = lk.exercise(name)
    try:
        verdict = repr(task.check(steps(task.start)))
    except lk.ScheduleError as error:
        verdict = f"Not yet. {error}"
    assert re.match(f"Not yet.*{reason}", verdict), verdict


@pytest.mark.parametrize(("name", "steps"), OTHER_ANSWERS)
def test_an_answer_need_not_be_the_solution(name, steps):
    task = lk.exercise(name)
    verdict = task.check(steps(task.start))
    assert verdict, verdict


def test_every_exercise_has_near_misses_and_another_answer():
    assert (
        {case[0] for case in NEAR_MISSES}
        == {case[0] for case in OTHER_ANSWERS}
        == set(EXERCISES) - {"window"}
    )


def window_verdict(*changes):
    task = lk.exercise("window")
    text, scope = task.solution(), dict(zip("xy", task.start, strict=True), np=np, lk=lk)
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    define(text + "\n", scope)
    return repr(task.check(scope["answer"]))


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ([], "Solved"),
        ([("64", "128")], "Solved"),
        ([("64", "16")], "Not yet.*of 16 work-items"),
        ([("+= stretch[t + k]", "+= x[i + k]")], "Not yet.*x is fetched"),
        ([("    lk.barrier()\n", "")], "Not yet. a race"),
        ([("t < 8", "t < 7")], "Not yet.*stretch.71.*nothing has written"),
        ([("range(9)", "range(8)")], r"Not yet. y.\d+. is \d+, but should be"),
        ([("answer = ", "answer = 1 or ")], "Not yet. Pass the kernel"),
    ],
)
def test_a_function_object_is_judged_on_its_goals_its_races_and_its_result(changes, verdict):
    assert re.match(verdict, window_verdict(*changes))


def test_the_solution_for_vectors_moves_16_bytes_with_one_instruction():
    source = lk.source(lk.exercise("vectorize").solution(), "nvidia")
    assert re.search(r"\(__global const (u?short8|uint4) \*\)", source)
    assert re.search(r"\(__global (u?short8|uint4) \*\)", source)


def test_hints_go_on_when_a_cell_makes_its_exercise_again():
    script = "import labkit as lk\nfor name in ['coalesce'] * 4 + ['fuse']: lk.exercise(name).hint()"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "".join(re.findall(r"Hint (\d)", printed)) == "1" + "12" + "123" + "123" + "1"
