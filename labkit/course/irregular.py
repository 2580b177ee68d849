"""The exercises on reducers, scatters, scans and sparse rows."""

from __future__ import annotations

import numpy as np

from labkit import ops
from labkit.course.answers import Answer, Generated
from labkit.course.judging import Exercise
from labkit.frontend.expressions.reductions import axis, reduce_sum
from labkit.frontend.expressions.tensors import compute, tensor
from labkit.frontend.values import Value
from labkit.schedules import Schedule, schedule


def _ladder(s: Schedule) -> Schedule:
    s = s.split("k", 2048, into=("group", "k")).partial("group").bind({"place_partial.group": "group.x"})
    s = s.split("place_partial.k", 4, into=("k", "lane")).split("place_partial.k", 64, into=("turn", "item"))
    return s.reduce_across("place_partial.item", shuffle=True).vectorize("place_partial.lane")


def _wide_reads(answer: Answer) -> bool | str:
    narrow = (a for a in answer.accesses if (a.name, a.kind) == ("x", "read") and a.width < 16)
    return next((f"A read of x is {a.width} bytes wide." for a in narrow), True)


def argmax() -> Exercise:
    place = ops.argmax(tensor("x", 2**18), name="place")
    return Exercise(
        "Find the place of the largest element. Each work-item carries a pair: a value, and where it was.",
        place,
        {
            "groups": 128,
            "coalesced": True,
            "Read 16 bytes of x with one instruction.": _wide_reads,
            "barriers": 1,
        },
        [
            "Pairs climb the same ladder as sums. Split k, and give the outer loop to partial. The new stage is "
            "place_partial.",
            "Bind that loop of place_partial to groups. Split its other loop by 4 for the lanes, and again for "
            "the work-items.",
            "A tree in local memory has a barrier in each round. Pass shuffle=True to reduce_across.",
        ],
        solution=_ladder(schedule(place)),
    )


def _copies(s: Schedule) -> Schedule:
    s = s.split("k", 4096, into=("group", "k")).split("k", 256, into=("turn", "item"))
    return s.bind(group="group.x", item="local.x").cache_write("peak", "local", at="group")


def scatter() -> Exercise:
    labels, heights = tensor("labels", 2**18, "uint8"), tensor("heights", 2**18, "int32")
    peak = ops.scatter_max(tensor("records", 256, "int32"), labels, heights, name="peak")
    return Exercise(
        "Raise each of 256 records to the greatest height that has its label.",
        peak,
        {"atomics": 64, "groups": 32, "coalesced": True},
        [
            "A maximum can be gathered in a copy, as a count can. Bind groups and work-items, and cache_write "
            "peak in local memory.",
            "Each group merges its whole copy, so the number of groups decides how many atomics are left.",
            "Split k by 4096 for the groups, and the rest by 256. The inner loop is the work-items'.",
        ],
        solution=_copies(schedule(peak)),
    )


def _in_parts(s: Schedule) -> Schedule:
    s = s.split("j", 1024, into=("part", "j")).scan_across("part", "group.x")
    s = s.split("j", 64, into=("turn", "item")).scan_across("item", "local.x").bind(i="group.y")
    s = s.bind({"sums_partial.part": "group.x", "sums_partial.i": "group.y"})
    return s.split("sums_partial.k", 64).reduce_across("sums_partial.ki")


def scan() -> Exercise:
    sums = ops.cumsum(tensor("x", (4, 2**14)), 1, name="sums")
    return Exercise(
        "Find the running totals along 4 long rows. A group for each row would leave most of a GPU idle.",
        sums,
        {"groups": 64, "coalesced": ["x", "sums"]},
        [
            "Split j into parts, and scan_across them on group.x. Rows are independent, so bind i to group.y.",
            "Split what is left of j, and scan_across the inner loop on local.x.",
            "sums_partial reads all of x too. Bind its loops part and i to groups, split its loop k, and "
            "reduce_across the inner one.",
        ],
        solution=_in_parts(schedule(sums)),
    )


def _teams(s: Schedule) -> Schedule:
    s = s.split("i", 32, into=("group", "row")).split("k", 4, into=("turn", "item"))
    return s.bind(group="group.x", row="local.y").reduce_across("item").share_long("turn", 64)


def _short_loops(answer: Answer) -> bool | str:
    for facts in answer.facts:
        for loop in facts.ragged():
            if (found := loop.lengths) and found.longest > 64:
                return f"One work-item makes {found.longest:,} passes, where the mean is {found.mean:.2g}."
    return True


def _few_items(answer: Answer) -> bool | str:
    """Without it, a whole group for every row would balance any rows."""
    launched = sum(facts.groups * facts.items for facts in answer.facts)
    return launched <= 32_768 or f"There are {launched:,} work-items, and most would have no term to add."


def _long_rows_only(answer: Generated) -> bool | str:
    """A group takes its long rows one after another, so calling every row long is no balance."""
    assert answer.compiled.schedule
    for stage in answer.compiled.schedule.plan.stages.values():
        for over in (loop.shared_over for loop in stage.loops):
            if over and over < 32:
                return f"A whole group takes a row of only {over + 1} terms, which leaves most of it idle."
    return True


def balance() -> Exercise:
    nodes = 4096
    lengths = np.random.default_rng(0).permutation(nodes // np.arange(1, nodes + 1))
    starts = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    pointers, weights = tensor("pointers", nodes + 1, "int32"), tensor("weights", int(starts[-1]))

    def row(i: Value) -> Value:
        k = axis("k", pointers[i + 1] - pointers[i])
        return reduce_sum(weights[pointers[i] + k], k)

    degree = compute("degree", nodes, row)
    return Exercise(
        "Add up the weights of each node's edges. Half of the 4,096 nodes have one edge, and one has 4,096.",
        degree,
        {
            "Give no work-item over 64 passes along a row, unless its whole group helps.": _short_loops,
            "Launch at most 32,768 work-items.": _few_items,
            "Give a whole group only rows of more than 32 terms.": _long_rows_only,
            "groups": 16,
        },
        [
            "No size of team suits both the longest row and the shortest. Treat the long ones apart.",
            "Split i, and bind the parts to groups and to work-items. Then share_long the loop over the edges.",
        ],
        cases=[{"pointers": starts}],
        solution=_teams(schedule(degree)),
    )
