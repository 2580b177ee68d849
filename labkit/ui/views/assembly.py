"""The view of what the driver made of the source. static/links.js ties its lines to the source's."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence

from labkit.assembly.asking import FAILED_RUNS, assembly_of, check_gives_assembly, no_assembly
from labkit.assembly.code import GENERATED, Assembly, Instruction, Listing
from labkit.assembly.loops import PASSES, Region, ranked
from labkit.assembly.summary import about_links, heading, summary, title
from labkit.errors import LabkitError
from labkit.measuring.session import Session
from labkit.runtime.measurement import Measurement
from labkit.runtime.worker import TIMEOUT, device_lock
from labkit.ui.markup import Html, action, join, menu, note, tag
from labkit.ui.snapshot import Snapshot
from labkit.ui.views.base import View, chosen_number, own_file

_MOST_INSTRUCTIONS = 3000
_MOST_REGIONS = 40
_HOW_RANKED = f"An estimate, not a profile: the work in one pass, times {PASSES} for each loop around it"
_MEANINGS = {
    "Vector width": "Of the widest arithmetic",
    "Spills": "Loads and stores at a fixed place on the stack. Part of a private array looks the same",
}


def _failure(now: Snapshot) -> Measurement | None:
    """PoCL compiles when it launches, and a kernel that has just hung or crashed is not launched again."""
    found = now.result and now.result.measurement
    return found if found and found.status in FAILED_RUNS and now.subject.target.pocl else None


def _assembly(now: Snapshot) -> Assembly:
    subject = now.subject
    if not subject.runs:
        raise LabkitError(
            f"there is no assembly for {subject.place}, which is a target with no driver here. Choose a device."
        )
    check_gives_assembly(subject.device)
    if failed := _failure(now):
        raise no_assembly(failed)
    seconds = now.result.measurement.seconds if now.result else None
    job = Session(subject.problem, subject.device, now.inputs).job(subject.setting)
    return assembly_of(job, subject.device, max(TIMEOUT, 3 * (seconds or 0)))


def _row(each: Instruction, shown: str, chosen: bool) -> Html:
    """The gutter has a line of the source on show; for a header's code, that of the call."""
    lines = [place.line for place in each.places if place.file == shown]
    guard, _, rest = each.text.partition(" ") if each.text.startswith("@") else ("", "", each.text)
    operation, space, operands = rest.partition(" ")
    elsewhere = each.places and each.places[0].file != shown
    return tag(
        f"div.instruction.{'hot' * chosen}",
        guard and f"{guard} ",
        tag("span.operation", operation),
        space + operands,
        tag("span.comment", f"  // {each.places[0]}") if elsewhere else None,
        tag("span.comment", "  // spill") if each.spill else None,
        data_line=lines[0] if lines else None,
        data_callers=" ".join(map(str, lines[1:])) or None,
    )


def _rows(listing: Listing, region: Region, shown: str) -> Iterator[Html]:
    """Of a long program, those around the region."""
    every = [(routine, n) for routine in listing.routines for n in range(len(routine.instructions))]
    members, opening = set(region.members), min(region.members)
    at = next(k for k, (routine, n) in enumerate(every) if routine is region.routine and n == opening)
    start = max(min(at - _MOST_INSTRUCTIONS // 10, len(every) - _MOST_INSTRUCTIONS), 0)
    for routine, n in every[start : start + _MOST_INSTRUCTIONS]:
        each, own = routine.instructions[n], routine is region.routine
        if n == 0:
            yield tag("div.label.comment", f"// {heading(routine, listing)}")
        if each.label or (own and n == opening):
            yield tag(
                "div.label", each.label and f"{each.label}:", aria_current=own and n == opening and "true"
            )
        yield _row(each, shown, own and n in members and region.depth > 0)
    if len(every) > _MOST_INSTRUCTIONS:
        yield note(
            f"These are {_MOST_INSTRUCTIONS:,} of {len(every):,} instructions. kernel.assembly has all."
        )


def _menus(listings: Sequence[Listing], form: int, regions: Sequence[Region], rank: int) -> Html:
    forms = {str(n): listing.name for n, listing in enumerate(listings)}
    titles = {str(n): f"{'Hottest' if n == 0 else n + 1} · {title(x)}" for n, x in enumerate(regions)}
    return tag(
        "div.head.menus",
        menu("Loop", titles, str(rank), action("choose", name="loop"), title=_HOW_RANKED),
        len(forms) > 1 and menu("Instruction set", forms, str(form), action("choose", name="form")),
    )


def _drawn(assembly: Assembly, now: Snapshot) -> Html:
    listings = assembly.listings[::-1]  # the nearest to the hardware first
    listing = listings[form := chosen_number(now, "form", len(listings))]
    regions = ranked(listing)[:_MOST_REGIONS]
    region = regions[rank := chosen_number(now, "loop", len(regions))]
    facts = (
        tag("span", f"{name} ", tag("b", value), " ", title=_MEANINGS.get(name))
        for name, value in summary(region, listing).items()
    )
    rows = join(_rows(listing, region, own_file(now) or GENERATED))
    version = zlib.crc32(rows.encode(errors="replace"))
    return join(
        _menus(listings, form, regions, rank),
        tag("div.facts", facts),
        tag("div.code.assembly", rows, data_scroll=version, tabindex=0, role="group", aria_label="Assembly"),
        tag("p.muted.small", " ".join(["Hottest is an estimate.", *about_links(listing), *assembly.notes])),
    )


def _draw(now: Snapshot) -> Html:
    assembly = _assembly(now)
    with device_lock(None):  # a search may be timing kernels on this processor
        return _drawn(assembly, now)


ASSEMBLY = View(
    "assembly",
    _draw,
    "slow",
    choices=("form", "loop"),
    depends=lambda now: _failure(now) is None,
    in_worker=lambda _: True,
    waiting="Asking the driver…",
)
