"""Reads PTX into instructions. Declarations are left out."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

from labkit.assembly.code import Arithmetic, Flow, Instruction, Label, Place, with_callees

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|("[^"\n]*")', re.DOTALL)
_FUNCTION = re.compile(r"\.(?:entry|func)\s*(?:\([^)]*\))?\s*([\w$]+)[^{;]*\{")
_PIECE = re.compile(
    r"\s*(?:(?P<brace>[{}])|(?P<loc>\.loc\s[^\n]*)|(?P<label>[\w$]+):(?!:)|(?P<statement>[^;]*);)"
)
_FLOATING = "add sub mul div fma mad min max sqrt rsqrt rcp ex2 lg2 sin cos tanh".split()
_FLOWS: dict[str, Flow] = {
    "bra": "jump",
    "brx": "switch",
    "call": "call",
    "ret": "end",
    "exit": "end",
    "trap": "end",
}


def _arithmetic(name: str, opcode: str) -> Arithmetic | None:
    if (shape := re.search(r"\.m(\d+)n(\d+)k(\d+)", opcode)) and re.search(r"^mma|\.mma", opcode):
        return Arithmetic(1, 32, multiply_add=True, shape=tuple(map(int, shape.groups())))
    kind = re.search(r"\.b?f(\d+)(x2)?$", opcode) if name in _FLOATING else None
    return Arithmetic(2 if kind[2] else 1, int(kind[1]), True, name in ("fma", "mad")) if kind else None


def _moved_bits(name: str, opcode: str, operands: str) -> tuple[int | None, int | None]:
    """What it loads and what it stores. Arguments are passed in registers, so they do not count."""
    count, kind = re.search(r"\.[vx](\d)\b", opcode), re.search(r"\.[bfsu](\d+)", opcode)
    bits = int(count[1] if count else 1) * (32 if "matrix" in name or not kind else int(kind[1]))
    if name in ("ld", "ldu", "ldmatrix", "tex", "suld") and ".param" not in opcode:
        return bits, None
    if name in ("st", "stmatrix", "sust") and ".param" not in opcode:
        return None, bits
    if name in ("atom", "red"):
        return bits, bits
    if name == "cp" and ".global" in opcode:
        size = None if ".bulk" in opcode else re.search(r"\], *(\d+)", operands)
        bits = 8 * int(size[1]) if size else 0
        return (None, bits) if ".global.shared" in opcode else (bits, None)
    return None, None


def _instruction(statement: str) -> Instruction:
    text = " ".join(statement.split())
    guarded = text.startswith("@")
    opcode, _, operands = text.split(" ", guarded)[-1].partition(" ")
    name = opcode.partition(".")[0]
    flow = _FLOWS.get(name, "next")
    named = re.match(r"(?:\([^)]*\), *)?([\w$]+)", operands) if flow in ("jump", "call") else None
    if guarded and flow in ("jump", "end"):
        flow = "branch"
    moved = _moved_bits(name, opcode, operands)
    return Instruction(f"{text};", flow, named[1] if named else "", _arithmetic(name, opcode), *moved)


def _body(text: str, at: int, files: dict[str, str]) -> Iterator[Instruction | Label]:
    depth = 1
    places: tuple[Place, ...] = ()
    chains: dict[Place, tuple[Place, ...]] = {}  # a .loc names one caller, whose own .loc came before it
    while depth and (piece := _PIECE.match(text, at)):
        at = piece.end()
        if piece["brace"]:
            depth += 1 if piece["brace"] == "{" else -1
        elif piece["label"]:
            yield Label(piece["label"])
        elif piece["loc"]:
            pairs = re.findall(r"(?:\.loc|inlined_at)\s+(\d+)\s+(\d+)", piece["loc"])
            own, *callers = (Place(files.get(file, ""), int(line)) for file, line in pairs)
            chains[own] = (own, *(chains.get(callers[0], callers) if callers else ()))
            places = tuple(place for place in chains[own] if place.line)
        elif piece["statement"] and not piece["statement"].startswith("."):
            yield replace(_instruction(piece["statement"]), places=places)


def target_of(ptx: str) -> str:
    found = re.search(r"(?m)^\.target\s+(\w+)", ptx)
    return found[1] if found else ""


def kernels_in(ptx: str) -> dict[str, tuple[Instruction, ...]]:
    """Each entry, with the functions that it calls."""
    text = _COMMENT_OR_STRING.sub(lambda found: found[1] or "", ptx)
    files = {number: PurePath(name).name for number, name in re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', text)}
    heads = list(_FUNCTION.finditer(text))
    functions = {head[1]: list(_body(text, head.end(), files)) for head in heads}
    return {head[1]: with_callees(functions, head[1]) for head in heads if head[0].startswith(".entry")}
