"""Disassembles the functions of an ELF object for a CPU."""

from __future__ import annotations

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import capstone
from elftools.elf.elffile import ELFFile

from labkit.assembly import arm, x86
from labkit.assembly.code import Instruction, Label, with_callees
from labkit.assembly.dwarf import places_of
from labkit.errors import LabkitError

MAGIC = b"\x7fELF"
_MACHINES = {
    "EM_X86_64": ("x86-64", capstone.CS_ARCH_X86, capstone.CS_MODE_64, x86.described),
    "EM_AARCH64": ("AArch64", capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM, arm.described),
}


def opened(data: bytes) -> Any:
    reader: Any = ELFFile
    return reader(io.BytesIO(data))


def _functions(elf: Any) -> Iterator[tuple[str, int, bytes]]:
    for symbol in elf.get_section_by_name(".symtab").iter_symbols():
        if symbol["st_info"]["type"] == "STT_FUNC" and symbol["st_size"]:
            section = elf.get_section(symbol["st_shndx"])
            start = symbol["st_value"] - section["sh_addr"]
            yield symbol.name, symbol["st_value"], section.data()[start : start + symbol["st_size"]]


def stubs_of(elf: Any) -> dict[int, str]:
    """The functions that a shared object calls through its linkage table, by the address of each one's stub."""
    slots, apart = elf.get_section_by_name(".rela.plt"), elf.get_section_by_name(".plt.sec")
    if slots is None or not slots.num_relocations():
        return {}
    table, symbols = apart or elf.get_section_by_name(".plt"), elf.get_section(slots["sh_link"])
    header = 0 if apart else 32 if elf["e_machine"] == "EM_AARCH64" else 16
    size = (table["sh_size"] - header) // slots.num_relocations()
    return {
        table["sh_addr"] + header + n * size: symbols.get_symbol(slot["r_info_sym"]).name
        for n, slot in enumerate(slots.iter_relocations())
    }


def disassembled(data: bytes, entry: str) -> tuple[str, tuple[Instruction, ...]]:
    """The name of the instruction set; and a function, with those that it calls. Padding is left out."""
    elf = opened(data)
    if elf["e_machine"] not in _MACHINES:
        machine = str(elf["e_machine"]).removeprefix("EM_")
        raise LabkitError(f"this code is for {machine}, and labkit reads only x86-64 and AArch64 on a CPU.")
    machine, architecture, mode, described = _MACHINES[elf["e_machine"]]
    decoder = capstone.Cs(architecture, mode)
    decoder.skipdata = True
    decoded = {name: list(decoder.disasm_lite(code, start)) for name, start, code in _functions(elf)}
    starts = stubs_of(elf) | {rows[0][0]: name for name, rows in decoded.items()}
    places = places_of(elf, sorted({row[0] for rows in decoded.values() for row in rows}))

    def items(rows: list[tuple[int, int, str, str]]) -> Iterator[Instruction | Label]:
        for (address, _, mnemonic, _), each in zip(rows, described([row[2:] for row in rows]), strict=True):
            if each.target:
                to = int(each.target, 0)
                name = starts.get(to, hex(to))
                each = replace(each, text=each.text.removesuffix(each.target) + name, target=name)
            yield Label(hex(address))
            if mnemonic != "nop":
                yield replace(each, places=places.get(address, ()))

    return machine, with_callees({name: list(items(rows)) for name, rows in decoded.items()}, entry)
