"""What an x86-64 instruction does, from its text in Intel's syntax."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from labkit.assembly.code import Arithmetic, Flow, Instruction

_MEMORY = re.compile(r"(?:(\w+) ptr )?(?:\w+:)?\[([^\]]*)\]")
_MEMORY_BITS = {
    "byte": 8,
    "word": 16,
    "dword": 32,
    "qword": 64,
    "xmmword": 128,
    "ymmword": 256,
    "zmmword": 512,
}
_REGISTER_BITS = {"x": 128, "y": 256, "z": 512}
_FLOATING = re.compile(
    r"v?(?:(fn?m(?:add|sub)\w*?)|h?add|h?sub|addsub|mul|div|sqrt|min|max|cmp\w*?|u?comi|rcp\d*|rsqrt\d*|round|rndscale|scalef|dp)"
    r"([ps])([hsd])"
)
_INTEGER = re.compile(
    r"v?p(?:(madd|dp)|h?add|h?sub|mul|min|max|abs|avg|sad|s[lr][la]|cmp|and|or|ternlog)\w*([bwdq])"
)
_ONLY_WRITES = re.compile(r"mov|extr|scatter|compress|cvtps2ph|^set|stos|^fi?st")
_ONLY_READS = re.compile(r"cmp|test|bt|i?div|i?mul|call|jmp|push|fi?ld")
_TOUCHES_NOTHING = re.compile(r"lea|prefetch\w*")


def _register_bits(operands: str) -> int:
    return max((_REGISTER_BITS[x] for x in re.findall(r"\b([xyz])mm\d", operands)), default=0)


def _arithmetic(name: str, operands: str) -> Arithmetic | None:
    if found := _FLOATING.fullmatch(name):
        bits = {"h": 16, "s": 32, "d": 64}[found[3]]
        lanes = _register_bits(operands) // bits if found[2] == "p" else 1
        return Arithmetic(lanes, bits, multiply_add=bool(found[1]))
    if found := _INTEGER.fullmatch(name):
        bits = 8 << "bwdq".index(found[2])
        return Arithmetic(_register_bits(operands) // bits, bits, False, bool(found[1]))
    return None


def _flow(name: str, direct: bool) -> Flow:
    if name == "jmp":
        return "jump" if direct else "switch"
    if name in ("ret", "ud2"):
        return "end"
    return "call" if name == "call" else "branch" if name.startswith("j") else "next"


def described(texts: Sequence[tuple[str, str]]) -> Iterator[Instruction]:
    """The mnemonics and operands of one function. The target of a jump or a call is its address."""
    stack = "r[sb]p" if ("mov", "rbp, rsp") in texts[:4] else "rsp"
    for mnemonic, operands in texts:
        name, direct = mnemonic.split()[-1], bool(re.fullmatch(r"0x[\da-f]+|\d", operands))
        flow = _flow(name, direct)
        loads = stores = None
        memory = None if _TOUCHES_NOTHING.fullmatch(name) else _MEMORY.search(operands)
        if memory:
            bits = _MEMORY_BITS.get(memory[1], 0)
            first = memory.start() == 0 and not _ONLY_READS.fullmatch(name)
            loads = None if first and _ONLY_WRITES.search(name) else bits
            stores = bits if first else None
        yield Instruction(
            f"{mnemonic} {operands}".strip(),
            flow,
            operands if direct and flow != "next" else "",
            _arithmetic(name, operands),
            loads,
            stores,
            spill=bool(memory and re.fullmatch(rf"{stack}(?: [-+] \d\w*)?", memory[2])),
        )
