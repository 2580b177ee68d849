"""What an AArch64 instruction does, from its text."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from labkit.assembly.code import Arithmetic, Flow, Instruction

_BITS = {"b": 8, "h": 16, "s": 32, "w": 32, "d": 64, "x": 64, "q": 128}
_LEAST_SCALABLE_BITS = 128  # the length of an SVE register is not in the code
_REGISTER = re.compile(r"\{? ?(?:[vz]\d+\.(\d*)([bhsd])|([bhswdxq])(?:\d+|zr))")
_FLOATING = re.compile(
    r"f(?:(n?ml[as]\w*|n?m(?:add?|su?b))|add|sub|n?mul|div|sqrt|min|max|abd|cm|rec|rsq|rint)\w*"
)
_INTEGER = re.compile(r"[su]?q?r?(?:(ml[as]|dot)|h?add|h?sub|mul|min|max|abs|abd|cm|sh[lr])\w*")
_BRANCHES = re.compile(r"b\.\w+|[ct]bn?z")
_FLOWS: dict[str, Flow] = {
    "b": "jump",
    "br": "switch",
    "bl": "call",
    "blr": "call",
    "ret": "end",
    "brk": "end",
}


def _first_register(operands: str) -> tuple[int, int]:
    """Its lanes, and the bits of each."""
    found = _REGISTER.match(operands)
    if not found:
        return 1, 0
    bits = _BITS[found[2] or found[3]]
    return _LEAST_SCALABLE_BITS // bits if found[0].lstrip("{ ")[0] == "z" else int(found[1] or 1), bits


def _arithmetic(name: str, operands: str) -> Arithmetic | None:
    lanes, bits = _first_register(operands)
    if found := _FLOATING.fullmatch(name):
        return Arithmetic(lanes, bits, multiply_add=bool(found[1]))
    found = _INTEGER.fullmatch(name) if lanes > 1 else None
    return Arithmetic(lanes, bits, False, bool(found[1])) if found else None


def _moved_bits(name: str, operands: str) -> int:
    """For each register, since a pair is two accesses in one instruction."""
    lanes, bits = _first_register(operands)
    if re.fullmatch(r"ld\dr", name):
        return bits
    narrow = re.search(r"(?:b|h|sw)$", name) if operands[0] in "wx" else None
    return _BITS[narrow[0][-1]] if narrow else lanes * bits


def described(texts: Sequence[tuple[str, str]]) -> Iterator[Instruction]:
    """The mnemonics and operands of one function. The target of a jump or a call is its address."""
    framed = any(name in ("mov", "add") and operands.startswith("x29, sp") for name, operands in texts)
    stack = re.compile(rf"\[(?:sp{'|x29' * framed})(?:, #[^\]]*)?\]")
    for name, operands in texts:
        flow = "branch" if _BRANCHES.fullmatch(name) else _FLOWS.get(name, "next")
        address = re.search(r"#(\w+)$", operands) if flow in ("branch", "jump", "call") else None
        if address:
            operands = operands[: address.start()] + address[1]
        swaps = re.match(r"cas|swp|ld(?:add|clr|eor|set|[su]m(?:in|ax))", name)
        yield Instruction(
            f"{name} {operands}".strip(),
            flow,
            address[1] if address else "",
            _arithmetic(name, operands),
            _moved_bits(name, operands) if swaps or name.startswith("ld") else None,
            _moved_bits(name, operands) if swaps or name.startswith("st") else None,
            spill=bool(stack.search(operands)),
        )
