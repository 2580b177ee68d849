"""The accesses of a traced launch, in the form that the IR's have."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from labkit.analysis import tiles
from labkit.analysis.accesses import Access, with_reuse
from labkit.analysis.warps import cost
from labkit.ir.target import Target
from labkit.tracing import keys
from labkit.tracing.trace import ACCESSES, LaunchTrace, Probe, Trace, TracedArray

_REQUESTS_COMPARED = 48


@dataclass(frozen=True)
class _Moved:
    """What one instruction of a probe moves, of its `pieces`. `scale` is the bytes of a unit of its records' values."""

    start: int
    lanes: int
    element_bytes: int
    shape: tuple[int, ...]
    scale: int = 1
    pieces: int = 1


def _moved(probe: Probe, array: TracedArray) -> _Moved:
    """A swizzle reads its whole vector, and writes only its own lanes."""
    if probe.space == "texture":
        lanes = array.channels
        return _Moved(0, lanes, array.element_bytes // lanes, (*array.shape, lanes), array.element_bytes)
    piece = probe.piece or probe.width
    size = min(probe.element_bytes, piece)
    shape = array.shape if size == array.element_bytes else (max(array.nbytes // size, 1),)
    if probe.lanes and probe.kind != "read":
        start, count = min(probe.lanes), len(probe.lanes)
        lanes = count if max(probe.lanes) - start < count else 1
        return _Moved(start * size, lanes, size, shape, pieces=count // lanes)
    return _Moved(0, piece // size, size, shape, pieces=probe.width // piece)


def own_records(launch: LaunchTrace) -> Any:
    """The numbers of those that access the user's arrays."""
    made = launch.of(*ACCESSES)
    own = [number for number, array in launch.arrays.items() if not array.name.startswith("#")]
    return made[np.isin(launch.records["array"][made], own)]


def _repeated(launch: LaunchTrace, made: Any) -> Any:
    """Which are reads that a compiler leaves out, as in `redundancy.py`.

    A work-item has the value already if it read it in this pass of its rolled loops, or here in the last pass, with
    no barrier or store to that array since. The compiler must be able to tell, so it has to hold for every work-item.
    """
    records, item, probe = launch.records[made], launch.item[made], launch.probe[made]
    writes = launch.field("kind", probe, ("write", "update"))
    order, _ = keys.runs(item, records["array"], then=records["order"])
    version = np.empty(len(made), np.int64)
    version[order] = np.cumsum(writes[order])
    version += records["fences"].sum(1, dtype=np.int64) << 32
    held = np.zeros(len(made), bool)
    held[1:] = np.logical_and.reduce([x[1:] == x[:-1] for x in (item, probe, records["value"], version)])
    same = (
        item,
        records["array"],
        records["value"],
        launch.field("width", probe),
        version,
        records["rolled"],
        writes,
    )
    order, starts = keys.runs(*same, then=records["order"])
    held[order[~starts]] = True
    held &= ~writes & ~launch.field("volatile", probe) & ~launch.field("space", probe, ("texture",))
    # The first record after the passes that were left out has nothing to be compared with.
    early = launch.early[made]
    unknown = np.r_[False, early[:-1] & ~early[1:]]
    moment, _ = keys.numbered(probe, records["when"])
    repeated = np.bincount(moment, ~held & ~unknown)[moment] == 0
    return np.where(unknown, np.r_[repeated[1:], False], repeated)


def _usual_request(
    launch: LaunchTrace, made: Any, scope: str, moved: _Moved, warp: int
) -> tuple[tuple[int, ...], int, int]:
    """The addresses of one request, its transactions and their ideal. It is the fullest of those whose waste is
    nearest to that of all.
    """
    made = made[launch.early[made]] if launch.early[made].any() else made
    group, lane = np.divmod(launch.item[made], launch.items)
    from_the_middle = np.abs(launch.groups - np.array(launch.grid) // 2).sum(1)[group]
    request, firsts = keys.numbered(from_the_middle, group, lane // warp, launch.records["when"][made])
    rng = np.random.default_rng(0)
    chosen = np.unique([0, *rng.choice(len(firsts), min(len(firsts), _REQUESTS_COMPARED), replace=False)])
    sampled = np.isin(request, chosen)
    values = launch.records["value"][made[sampled]] * moved.scale + moved.start
    found = [tuple(values[part][:warp].tolist()) for part in keys.parts(request[sampled])]
    costs = [cost(scope, addresses, moved.lanes * moved.element_bytes) for addresses in found]
    weights = launch.weights[group[firsts[chosen]]]
    waste = np.divide(*(weights @ np.array(costs)))
    distance = [round(4 * abs(math.log(each / ideal / waste))) for each, ideal in costs]
    best = min(range(len(found)), key=lambda n: (distance[n], -len(found[n])))
    return found[best], *costs[best]


def _most_common(values: Any) -> int:
    each, often = np.unique(values, return_counts=True)
    return int(each[often.argmax()])


def _describe(trace: Trace, launch: LaunchTrace, made: Any, target: Target) -> Access:
    """`made` are the records of one probe and one array, in order of work-item and time."""
    probe, records, item = launch.probes[launch.probe[made[0]]], launch.records[made], launch.item[made]
    array = launch.arrays[int(records["array"][0])]
    moved = _moved(probe, array)
    addresses, transactions, ideal = _usual_request(launch, made, probe.space, moved, target.warp)
    instructions = float(launch.stands_for[made].sum()) * moved.pieces
    # A CPU runs a work-item's own loop innermost, and else the work-items in turn.
    first = np.r_[True, (item[1:] != item[:-1]) | (records["rolled"][1:] != records["rolled"][:-1])]
    steps, in_a_loop = np.abs(np.diff(records["value"][first])) * moved.scale, np.diff(item[first]) == 0
    together = round(len(made) / first.sum())
    passes = (
        launch.counts[item, launch.probe[made[0]]].mean() / together if in_a_loop.any() else launch.group[0]
    )
    stride = _most_common(steps[in_a_loop] if in_a_loop.any() else steps) if len(steps) else None
    whole = launch.whole and bool(launch.early[made].all()) and launch.times == 1
    return Access(
        kernel=launch.kernel,
        name=array.name,
        scope=probe.space,
        kind=probe.kind,
        count=round(instructions) * moved.lanes,
        exact=whole,
        open_ended=bool(launch.cut),
        shape=moved.shape,
        element_bytes=moved.element_bytes,
        lanes=moved.lanes,
        addresses=addresses,
        transactions=transactions,
        ideal=ideal,
        stride=stride,
        sweep=(stride or 0) * float(passes),
        in_flight=together * moved.pieces * moved.lanes * moved.element_bytes,
        requests=instructions / len(addresses),
        reuse=0,
        places=(trace.place(probe.line),),
    )


def accesses_of(trace: Trace, launch: LaunchTrace, target: Target) -> list[Access]:
    """One for each place in the source that runs, and each array that it goes to."""
    made = own_records(launch)
    made = made[~_repeated(launch, made)] if len(made) else made
    alike = keys.parts(launch.probe[made], launch.records["array"][made])
    return with_reuse([_describe(trace, launch, made[part], target) for part in alike])


def elements(launch: LaunchTrace, made: Any) -> tuple[Any, Any]:
    """For some records of one array: the flat index of each element that they touch, and whose it is among them."""
    array = launch.arrays[int(launch.records["array"][made[0]])]
    found, whose = [], []
    for part in keys.parts(launch.probe[made]):
        probe, at = launch.probes[launch.probe[made[part[0]]]], launch.records["value"][made[part]]
        if probe.space != "texture":
            lanes = probe.lanes or range(probe.width // probe.element_bytes)
            spans = (
                range(n * probe.element_bytes, (n + 1) * probe.element_bytes, array.element_bytes)
                for n in lanes
            )
            at = np.add.outer(at, [byte for span in spans for byte in span]) // array.element_bytes
        found.append(at.reshape(-1))
        whose.append(part.repeat(at.size // len(part)))
    return np.concatenate(found), np.concatenate(whose)


def footprints(launch: LaunchTrace) -> list[tiles.Footprint]:
    """Of the first group that was traced."""
    made = own_records(launch)
    made = made[(launch.item[made] < launch.items) & ~launch.field("space", launch.probe[made], ("local",))]
    found = []
    for own in (made[part] for part in keys.parts(launch.records["array"][made])):
        array = launch.arrays[int(launch.records["array"][own[0]])]
        at, whose = elements(launch, own)
        inside = (at >= 0) & (at < math.prod(array.shape))
        at, whose = at[inside], own[whose[inside]]
        first_item, order = launch.item[whose] == 0, launch.records["order"][whose]
        levels = {
            tiles.GROUP: at,
            tiles.ITEM: at[first_item],
            tiles.ACCESS: at[first_item & (order == order[first_item].min(initial=2**32 - 1))],
        }
        shape = array.shape or (1,)
        points = {
            n: np.column_stack(np.unravel_index(np.unique(x), shape)) for n, x in levels.items() if len(x)
        }
        kinds = tuple(sorted({str(kind) for kind in launch.field("kind", np.unique(launch.probe[own]))}))
        found.append(tiles.footprint(array.name, array.shape, kinds, False, points))
    return found
