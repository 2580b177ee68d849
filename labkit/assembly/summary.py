"""Assembly in words: what a loop does, and a whole program as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from labkit.assembly.code import Assembly, Instruction, Listing, Routine
from labkit.assembly.loops import Region, ranked
from labkit.errors import counted


def _vector_width(code: Sequence[Instruction]) -> str:
    """Of the widest arithmetic: on floats if there is any, since indices are worked out in vectors too."""
    done = [each.arithmetic for each in code if each.arithmetic]
    widest = max(done, key=lambda x: (x.shape, x.floating, x.lanes > 1, x.lanes * x.bits), default=None)
    if widest and widest.shape:
        return f"{' × '.join(map(str, widest.shape))} on tensor cores"
    if widest and widest.lanes > 1:
        kind = "float" if widest.floating else "int"
        return f"{widest.lanes} × {kind}{widest.bits} ({widest.lanes * widest.bits} bits)"
    moved = max(
        (bits or 0 for each in code if not each.spill for bits in (each.loads, each.stores)), default=0
    )
    return f"{'scalar arithmetic, ' * bool(done)}{moved}-bit accesses" if moved > 64 else "scalar"


def _accesses(sizes: Sequence[int | None]) -> str:
    found = [bits for bits in sizes if bits is not None]
    if not any(found):
        return str(len(found))
    return f"{len(found)} of {'up to ' * (len(set(found)) > 1)}{max(found)} bits"


def summary(region: Region, listing: Listing) -> dict[str, str]:
    """Counts of instructions, whichever branches are taken."""
    code = region.instructions
    calls = sum(each.flow == "call" for each in code)
    plain = [each for each in code if not each.spill]
    return {
        "Vector width": _vector_width(code),
        "Multiply-adds": str(sum(bool(each.arithmetic and each.arithmetic.multiply_add) for each in code)),
        "Loads": _accesses([each.loads for each in plain]),
        "Stores": _accesses([each.stores for each in plain]),
        "Spills": str(len(code) - len(plain)) if listing.has_spills else "known only in SASS",
    } | ({"Calls": str(calls)} if calls else {})


def title(region: Region) -> str:
    where = f"loop {region.label}".strip() + f", depth {region.depth}" if region.depth else "outside loops"
    return f"{where}, {counted(len(region.members), 'instruction')}, in {region.routine.kernel}"


def heading(routine: Routine, listing: Listing) -> str:
    return ", ".join(filter(None, [f"{routine.kernel}: {listing.name}", routine.detail]))


def about_links(listing: Listing) -> list[str]:
    matched = any(routine.matched and routine.is_linked for routine in listing.routines)
    return ["Source lines are matched from a near twin of this code, so a few may be off."] * matched + [
        f"{routine.kernel} has no links to its source: the driver gave no line table for these instructions."
        for routine in listing.routines
        if not routine.is_linked
    ]


def _lines(listing: Listing) -> Iterator[str]:
    regions = ranked(listing)
    yield from (f"// {said}" for said in about_links(listing))
    for routine in listing.routines:
        hottest = next(region for region in regions if region.routine is routine)
        yield f"// {heading(routine, listing)}"
        yield f"// Hottest, by estimate: {title(hottest)}"
        yield from (f"//   {name}: {value}" for name, value in summary(hottest, listing).items())
        for each in routine.instructions:
            yield from [f"{each.label}:"] if each.label else []
            yield (
                f"    {each.text:<60} // {' < '.join(map(str, each.places))}"
                if each.places
                else f"    {each.text}"
            )
        yield ""


def as_text(assembly: Assembly) -> str:
    lines = [line for listing in assembly.listings for line in _lines(listing)]
    return "\n".join([*lines, *(f"// {said}\n" for said in assembly.notes)])
