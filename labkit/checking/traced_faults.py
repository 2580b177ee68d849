"""The faults in a trace: races, overruns, unset local memory, and barriers that a group does not reach together."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from labkit.analysis.traced_accesses import own_records
from labkit.tracing import keys
from labkit.tracing.trace import AFTER_A_CUT, MISALIGNED, OUTSIDE, LaunchTrace, Trace, TracedArray

_VERBS = {"read": "reads", "write": "writes", "update": "atomically updates"}


@dataclass(frozen=True)
class Found:
    kind: str
    message: str
    lines: tuple[int, ...]
    items: tuple[int, ...] = ()  # those that the message names, as the trace numbers them
    element: tuple[str, int] | None = None  # an array's name, and a flat index
    of_writes: bool = False  # a race of two writes, which is harmless if they store one value


def _element(array: TracedArray, flat: int) -> str:
    inside = 0 <= flat < math.prod(array.shape)
    indices = (
        np.unravel_index(flat, array.shape) if inside and array.shape else [flat] * bool(array.shape or flat)
    )
    brackets = (
        "".join(f"[{index}]" for index in indices) if array.line else f"[{', '.join(map(str, indices))}]"
    )
    return f"{array.name}{brackets}"


def _overrun(launch: LaunchTrace, n: int) -> tuple[str, str]:
    """The kind of a faulty record, and what its work-item does."""
    probe, record = launch.probes[launch.probe[n]], launch.records[n]
    at = int(record["value"])
    if probe.kind == "index":
        return "overrun", f"gives {probe.name} the index {at}, on an axis of {probe.extent} elements."
    array, does = launch.arrays[int(record["array"])], _VERBS[probe.kind]
    if record["flags"] & MISALIGNED:
        said = (
            f"{does} {probe.width} bytes at byte {at:,} of {array.name}, which is not aligned for its type."
        )
        return "other", f"{said} Use vloadn and vstoren, which need no alignment."
    if array.space == "texture":
        return "overrun", f"{does} a texel outside the image {array.name}."
    first = at if at < 0 else max(at, array.nbytes)
    index, length = first // array.element_bytes, math.prod(array.shape)
    said = f"{does} element {index:,} of {array.name}, which has {length:,}."
    return "overrun", f"{said} Test the index against the array's length."


def _overruns(launch: LaunchTrace) -> Iterator[Found]:
    flags = launch.records["flags"]
    faulty = np.flatnonzero((flags & (OUTSIDE | MISALIGNED) > 0) & (flags & AFTER_A_CUT == 0))
    # The nearest miss says the most about its cause.
    order, starts = keys.runs(launch.probe[faulty], then=np.abs(launch.records["value"][faulty]))
    for n in faulty[order[starts]]:
        kind, does = _overrun(launch, n)
        item, line = int(launch.item[n]), launch.probes[launch.probe[n]].line
        yield Found(kind, f"Work-item {launch.who(item)} {does}", (line,), (item,))


def _divergent_barriers(launch: LaunchTrace) -> Iterator[Found]:
    """A driver may take a whole group the way that its first work-item goes, so the conditions are what tells."""
    records, group = launch.records, launch.item // launch.items
    counts = launch.counts.reshape(len(launch.groups), launch.items, -1)
    barriers = [number for number, probe in enumerate(launch.probes) if probe.kind == "barrier"]
    advice = "Every work-item of a group must reach each barrier. Put the test around the accesses instead."
    for number, probe in enumerate(launch.probes):
        if not (probe.holds_barrier or probe.skips_barrier):
            continue
        made = np.flatnonzero((launch.probe == number) & launch.early & (records["flags"] == 0))
        moment, first = keys.numbered(group[made], records["when"][made])
        there, true = np.bincount(moment), np.bincount(moment, records["value"][made]).astype(int)
        split = (true > 0) & (true < there)
        if len(probe.skips_barrier) == 1 and launch.early[launch.probe == number].all():
            leaving = true if probe.skips_barrier[0] else there - true
            split |= (leaving > 0) & (leaving < launch.items)
        for n in np.flatnonzero(split)[:1]:
            ids = launch.groups[group[made[first[n]]]].tolist()
            agree = f"{true[n]} of the {launch.items} work-items of group {tuple(ids) if ids[1:] else ids[0]}"
            said = f"This condition is true for {agree}, and decides whether they reach a barrier. {advice}"
            yield Found("other", said, (probe.line,))
            return
    for number in barriers if not launch.cut else ():
        if (counts[:, :, number] != counts[:, :1, number]).any():
            said = f"Some work-items of a group reach this barrier more often than others. {advice}"
            yield Found("other", said, (launch.probes[number].line,))
            return


def _cells(launch: LaunchTrace, made: Any) -> tuple[Any, Any]:
    """The offset of each piece that some records of one array touch, and its record. Pieces never half overlap."""
    offsets = launch.records["value"][made]
    probes = [launch.probes[number] for number in np.unique(launch.probe[made])]
    if probes[0].space == "texture":
        return offsets, made
    piece = math.gcd(int(np.gcd.reduce(offsets)), *(x.element_bytes if x.lanes else x.width for x in probes))
    found, whose = [], []
    for probe, part in zip(probes, keys.parts(launch.probe[made]), strict=True):
        inside = [
            at
            for at in range(0, probe.width, piece)
            if not probe.lanes or at // probe.element_bytes in probe.lanes
        ]
        found.append(np.add.outer(offsets[part], inside).reshape(-1))
        whose.append(made[part].repeat(len(inside)))
    return np.concatenate(found), np.concatenate(whose)


def _meetings(launch: LaunchTrace, whose: Any, owner: Any, *columns: Any) -> Iterator[tuple[int, int]]:
    """Positions of a change and of another owner's access in one run of `columns`: a pair for each two probes."""
    kinds = launch.field("kind", launch.probe[whose])
    run, _ = keys.numbered(*columns)
    for kind in ("write", "update"):
        changes = np.flatnonzero(kinds == kind)
        for turn in (changes, changes[::-1]):  # with two of them, one is not the reader's own
            change = np.full(len(whose), -1)
            change[run[turn]] = turn
            other = change[run]
            met = np.flatnonzero(
                (other >= 0) & (owner != owner[other]) & ((kinds != "update") | (kind == "write"))
            )
            _, first = keys.numbered(launch.probe[whose[other[met]]], launch.probe[whose[met]])
            yield from zip(other[met[first]].tolist(), met[first].tolist(), strict=True)


def _race(launch: LaunchTrace, array: TracedArray, offset: int, change: int, other: int, why: str) -> Found:
    """Of two records."""
    flat = offset // (1 if array.space == "texture" else array.element_bytes)
    element, items = _element(array, flat), (int(launch.item[change]), int(launch.item[other]))
    first, second = (launch.probes[launch.probe[n]] for n in (change, other))
    one, another = (
        "the group's copy" if probe.asynchronous else f"work-item {launch.who(item)}"
        for probe, item in zip((first, second), items, strict=True)
    )
    said = f"{one.capitalize()} {_VERBS[first.kind]} {element}, and {another} {_VERBS[second.kind]} it"
    if first.asynchronous or second.asynchronous:
        why += " A copy starts after a barrier, and ends at wait_group_events."
    elif (first.kind, first.line) == (second.kind, second.line):
        why = " too. Give each an element of its own, or use an atomic."
    lines = tuple(sorted({first.line, second.line}))
    return Found("race", said + why, lines, items, (array.name, flat), first.kind == second.kind)


def _by_array(launch: LaunchTrace) -> Iterator[tuple[int, TracedArray, Any]]:
    """Each of the user's arrays, after its number, with the records of the sound accesses to it."""
    records, sound = launch.records, own_records(launch)
    sound = sound[records["flags"][sound] == 0]
    for made in (sound[part] for part in keys.parts(records["array"][sound])):
        number = int(records["array"][made[0]])
        yield number, launch.arrays[number], made


def _races(launch: LaunchTrace, within_groups: bool) -> Iterator[Found]:
    records = launch.records
    for _, array, made in _by_array(launch):
        if launch.field("kind", launch.probe[made], ("read",)).all():
            continue
        at, whose = _cells(launch, made)
        item, local = launch.item[whose], array.space == "local"
        group, fences = item // launch.items, records["fences"][whose, 0 if local else 1]
        unfenced = f", with no barrier(CLK_{'LOCAL' if local else 'GLOBAL'}_MEM_FENCE) between them."
        searches = {}
        if within_groups:
            owner = np.where(launch.field("asynchronous", launch.probe[whose]), -1, item)
            searches[unfenced] = _meetings(launch, whose, owner, at, group, fences)
        if not local:
            searches[" from another group. Only the end of a kernel orders groups."] = _meetings(
                launch, whose, group, at
            )
        for why, pairs in searches.items():
            for change, other in pairs:
                yield _race(launch, array, int(at[change]), whose[change], whose[other], why)


def _unwritten(launch: LaunchTrace) -> Iterator[Found]:
    """Reads of local memory before any write. With no race, the barriers and each work-item's own order tell."""
    records = launch.records
    for number, array, made in _by_array(launch):
        writes = [probe.kind == "write" and number in probe.arrays for probe in launch.probes]
        if array.space != "local" or (launch.kept < launch.counts)[:, writes].any():
            continue
        at, whose = _cells(launch, made)
        time = (records["fences"][whose, 0].astype(np.int64) << 32) + records["order"][whose]
        order, starts = keys.runs(launch.item[whose] // launch.items, at, then=time)
        first = order[starts]
        for n in first[~launch.field("kind", launch.probe[whose[first]], ("write",))][:1]:
            probe, item = launch.probes[launch.probe[whose[n]]], int(launch.item[whose[n]])
            flat = int(at[n]) // array.element_bytes
            said = (
                f"Work-item {launch.who(item)} {_VERBS[probe.kind]} {_element(array, flat)}, which nothing has "
                "written. Local memory starts with no values, so give it one first."
            )
            yield Found("other", said, (probe.line,), (item,), (array.name, flat))


def faults_in(trace: Trace, handwritten: bool) -> list[Found]:
    """One of each kind for each place.

    Values are not recorded. A generated kernel may write one value twice, or read an unset one that it discards.
    """
    found: dict[tuple[str, tuple[int, ...]], Found] = {}
    for launch in trace.launches:
        # What a group does after it has parted at a barrier means nothing.
        own = list(_divergent_barriers(launch)) or [
            *_overruns(launch),
            *_races(launch, not trace.hidden_barriers),
        ]
        if handwritten and not (own or launch.cut or trace.untraced or trace.hidden_barriers):
            own = list(_unwritten(launch))
        for fault in sorted(own, key=lambda fault: not fault.of_writes):
            if handwritten or not fault.of_writes:
                found.setdefault((fault.kind, fault.lines), fault)
    return sorted(found.values(), key=lambda fault: fault.lines)


def coverage(trace: Trace) -> str:
    """What was looked at, in words."""
    kept = [int(x.kept[x.kept < x.counts].max()) for x in trace.launches if not x.early.all()]
    passes = f", in the first and last {min(kept) // 2:,} passes of longer loops" if kept else ""
    between = "only between" if trace.hidden_barriers else "within and between"
    hidden = " The work-items of a group wait for each other in a way that is not traced."
    return (
        f"{trace.coverage()} Each traced access was tested against its array's bounds. Races were looked for "
        f"{between} those groups{passes}.{hidden * trace.hidden_barriers}"
    )
