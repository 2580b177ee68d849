"""The source lines of an ELF object's addresses."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import PurePath
from typing import Any

from labkit.assembly.code import Place


def _ranges(entry: Any, base: int) -> Iterator[tuple[int, int]]:
    """The addresses that an inlined call covers."""
    said = entry.attributes
    if "DW_AT_high_pc" in said:
        low, high = said["DW_AT_low_pc"].value, said["DW_AT_high_pc"]
        yield low, high.value + (0 if "addr" in high.form else low)
    elif "DW_AT_ranges" in said:
        lists = entry.dwarfinfo.range_lists()
        for part in lists.get_range_list_at_offset(said["DW_AT_ranges"].value, cu=entry.cu):
            if hasattr(part, "base_address"):
                base = part.base_address
            else:
                start = 0 if part.is_absolute else base
                yield start + part.begin_offset, start + part.end_offset


def _spans(unit: Any) -> Iterator[tuple[int, int, Place]]:
    """Inlined calls from the outside in, and then the line table."""
    table = unit.dwarfinfo.line_program_for_CU(unit)
    if table is None:
        return
    rows = [entry.state for entry in table.get_entries() if entry.state]
    names = (PurePath(file.name.decode(errors="replace")).name for file in table["file_entry"])
    files = dict(enumerate(names, 0 if table["version"] >= 5 else 1))
    low = unit.get_top_DIE().attributes.get("DW_AT_low_pc")
    for entry in unit.iter_DIEs():
        if entry.tag == "DW_TAG_inlined_subroutine" and "DW_AT_call_line" in entry.attributes:
            file, line = (entry.attributes[f"DW_AT_call_{x}"].value for x in ("file", "line"))
            for start, end in _ranges(entry, low.value if low else 0):
                yield start, end, Place(files[file], line)
    for row, following in pairwise(rows):
        if not row.end_sequence:
            yield row.address, following.address, Place(files[row.file], row.line)


def places_of(elf: Any, addresses: Sequence[int]) -> dict[int, tuple[Place, ...]]:
    """For each of some sorted addresses: its own place, then those of the calls that it was inlined through."""
    found: dict[int, tuple[Place, ...]] = {}
    for unit in elf.get_dwarf_info().iter_CUs() if elf.get_section_by_name(".debug_info") else ():
        for start, end, place in _spans(unit):
            if place.line:  # 0 is for code that several lines share
                for address in addresses[bisect_left(addresses, start) : bisect_left(addresses, end)]:
                    found[address] = (place, *found.get(address, ()))
    return found
