"""Has NVIDIA's nvdisasm disassemble a cubin, and reads its SASS into instructions."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path, PurePath

from labkit.assembly.code import (
    Arithmetic,
    Flow,
    Instruction,
    Label,
    Place,
    with_callees,
    with_lines_of_calls,
)
from labkit.errors import LabkitError

_FLOATING = re.compile(r"([FDH])(?:(FMA)|ADD|MUL|MNMX)2?(?:_?32I)?|MUFU")
_SHAPE = re.compile(r"\.(\d+)x(\d+)x(\d+)|\.(16|8)(8)(\d+)")
_LOADS = re.compile(r"LD[GSL]?|LDSM|LDGSTS|TEX|TLD|SULD|UTMALDG|UBLKCP|ATOM[GS]?|REDG?")
_STORES = re.compile(r"ST[GSL]?|STSM|SUST|UTMASTG|ATOM[GS]?|REDG?")
_FLOWS: dict[str, Flow] = {"BRA": "jump", "BRX": "switch", "CALL": "call", "RET": "end", "EXIT": "end"}


def find_nvdisasm() -> str:
    """On the PATH, in a CUDA toolkit, or in one of NVIDIA's wheels."""
    homes = filter(None, [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"])
    wheels = [folder for entry in sys.path for folder in sorted(Path(entry, "nvidia").glob("*/bin"))]
    folders = [*os.get_exec_path(), *(Path(home, "bin") for home in homes), *wheels]
    if found := shutil.which("nvdisasm", path=os.pathsep.join(map(str, folders))):
        return found
    raise LabkitError(
        "SASS needs NVIDIA's nvdisasm. Run `pip install nvidia-cuda-nvdisasm`, or set CUDA_HOME."
    )


def _arithmetic(name: str, opcode: str, operands: str) -> Arithmetic | None:
    if name.endswith("MMA") and (shape := _SHAPE.search(opcode)):
        return Arithmetic(1, 32, multiply_add=True, shape=tuple(map(int, filter(None, shape.groups()))))
    found = _FLOATING.fullmatch(name)
    if not found or "-RZ, RZ" in operands:  # 0 × 0 + c is a way to move a constant
        return None
    lanes, bits = {"D": (1, 64), "H": (2, 16)}.get(found[1], (1, 32))
    return Arithmetic(lanes, bits, multiply_add=bool(found[2]))


def _moved_bits(name: str, opcode: str) -> int:
    if name.startswith("U"):
        return 0
    if name.endswith("SM"):
        return 32 * {".2": 2, ".4": 4}.get(opcode[-2:], 1)
    size = re.search(r"\.[USF]?(8|16|64|128|256)\b", opcode)
    return int(size[1]) if size else 32


def _instruction(statement: str) -> Instruction:
    named = re.search(r"`\(([^)]+)\)", statement)
    text = " ".join(re.sub(r"`\(([^)]+)\)|\(\*.*?\*\)", r"\1", statement).split())
    if text.startswith("@!PT "):  # never true: the assembler pads with these
        return Instruction(text)
    guarded = text.startswith("@")
    opcode, _, operands = text.split(" ", guarded)[-1].partition(" ")
    name = opcode.partition(".")[0]
    far = name == "CALL" and operands.startswith(".L")  # a call that never returns makes a long jump
    flow = "jump" if far else _FLOWS.get(name, "next")
    if flow in ("jump", "end") and (guarded or (flow == "jump" and ("," in operands or ".DIV" in opcode))):
        flow = "branch"
    bits = _moved_bits(name, opcode)
    looks_up = name == "LDC" and re.search(r"\[R\d", operands)  # any other reads an argument
    return Instruction(
        text,
        flow,
        named[1] if named else "",
        _arithmetic(name, opcode, operands),
        bits if looks_up or _LOADS.fullmatch(name) else None,
        bits if _STORES.fullmatch(name) else None,
        spill=name in ("LDL", "STL") and bool(re.search(r"\[R1(?:\+-?0x\w+)?\]", operands)),
    )


def _functions(text: str) -> dict[str, list[Instruction | Label]]:
    functions: dict[str, list[Instruction | Label]] = {}
    items: list[Instruction | Label] = []
    places: tuple[Place, ...] = ()
    coming: list[Place] = []
    for line in map(str.strip, text.splitlines()):
        if found := re.fullmatch(r"\.text\.(\S+):", line):
            items = functions[found[1]] = []
        elif found := re.fullmatch(r"(\S+):", line):
            items.append(label := Label(found[1], is_function=not found[1].startswith(".")))
            places = () if label.is_function else places
        elif found := re.match(r'//## File "(.*?)", line (\d+)', line):
            coming.append(Place(PurePath(found[1]).name, int(found[2])))
        elif found := re.match(r"/\*\w+\*/(.*);", line):
            places, coming = tuple(coming) or places, []
            if (each := _instruction(found[1])).text != "NOP":
                items.append(replace(each, places=tuple(place for place in places if place.line)))
    return functions


def kernels_in(cubin: bytes) -> dict[str, tuple[Instruction, ...]]:
    """Each kernel, with the functions that it calls. Padding is left out."""
    tool = find_nvdisasm()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [tool, "--print-code", "--print-line-info-inline", str(path)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        said = done.stderr.strip().rstrip(".")
        raise LabkitError(
            f"{tool} cannot read this driver's SASS ({said}). Install one of the driver's CUDA version."
        )
    functions = _functions(done.stdout)
    return {name: with_lines_of_calls(with_callees(functions, name)) for name in functions}
