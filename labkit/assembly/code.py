"""Machine code as plain data, the same for every instruction set."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from labkit.ir.program import Program

# A "branch" may fall through, and a "jump" does not. A "switch" jumps to an address that it works out.
Flow = Literal["next", "branch", "jump", "switch", "call", "end"]
GENERATED = "kernel.cl"  # the file that the lines of a generated source are said to be in


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Arithmetic:
    """On `lanes` values of `bits` each. A matrix instruction has the m, n and k of its product as `shape`."""

    lanes: int
    bits: int
    floating: bool = True
    multiply_add: bool = False
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Instruction:
    """`loads` and `stores` are the bits that it moves: None if it does not, and 0 for a tile of any size."""

    text: str
    flow: Flow = "next"
    target: str = ""  # the label that it names
    arithmetic: Arithmetic | None = None
    loads: int | None = None
    stores: int | None = None
    spill: bool = False  # whether that is at a fixed place on the stack
    places: tuple[Place, ...] = ()  # its own, then those of the calls that it was inlined through
    label: str = ""

    @property
    def starts_function(self) -> bool:
        return bool(self.label) and not self.label.startswith(".L")


class Label(NamedTuple):
    name: str
    is_function: bool = False


@dataclass(frozen=True)
class Routine:
    """A kernel's instructions, then those of the functions that it calls."""

    kernel: str
    instructions: tuple[Instruction, ...]
    detail: str = ""
    starts: int = 1  # how often one call of the program enters it
    matched: bool = False  # whether its lines are those of like instructions in another function

    @property
    def is_linked(self) -> bool:
        return any(each.places for each in self.instructions)


@dataclass(frozen=True)
class Listing:
    """A program in one instruction set. PTX has no limit on its registers, and so no spills."""

    name: str
    routines: tuple[Routine, ...]
    has_spills: bool = True


@dataclass(frozen=True)
class Assembly:
    """`listings` are in the order in which the driver made them. `notes` say what is missing, and why."""

    listings: tuple[Listing, ...]
    notes: tuple[str, ...] = ()


def labelled(items: Iterable[Instruction | Label]) -> tuple[Instruction, ...]:
    """Numbers the labels that are used, so that two builds can be compared, and drops the rest.

    A name may be defined in several scopes, as inline assembly does, so it means the nearest.
    """
    instructions: list[Instruction] = []
    defined: dict[str, list[int]] = {}
    names: dict[int, str] = {}
    for item in items:
        if isinstance(item, Instruction):
            instructions.append(item)
            continue
        defined.setdefault(item.name, []).append(len(instructions))
        if item.is_function:
            names[len(instructions)] = item.name
    targets = {
        n: min(defined[each.target], key=lambda at: abs(at - n))
        for n, each in enumerate(instructions)
        if each.target in defined
    }
    names |= {at: f".L{n}" for n, at in enumerate(sorted(set(targets.values()) - names.keys()), 1)}
    for n, at in targets.items():
        each = instructions[n]
        text = re.sub(rf"(?<![\w$]){re.escape(each.target)}(?![\w$])", names[at], each.text)
        instructions[n] = replace(each, text=text, target=names[at])
    return tuple(replace(each, label=names[n]) if n in names else each for n, each in enumerate(instructions))


def with_callees(
    functions: Mapping[str, Sequence[Instruction | Label]], entry: str
) -> tuple[Instruction, ...]:
    """One function, followed by all that it reaches."""
    order = [entry]
    for name in order:
        named = (item.target for item in functions[name] if isinstance(item, Instruction))
        order += [callee for callee in dict.fromkeys(named) if callee in functions and callee not in order]
    return labelled(item for name in order for item in (Label(name, True), *functions[name]))


def with_lines(timed: Routine, rebuilt: tuple[Instruction, ...]) -> Routine:
    """The instructions that were timed; with the lines of a second build, if that has the very same ones."""
    same = [(x.label, x.text) for x in rebuilt] == [(x.label, x.text) for x in timed.instructions]
    return replace(timed, instructions=rebuilt) if same else timed


def with_lines_of_calls(code: Sequence[Instruction]) -> tuple[Instruction, ...]:
    """A driver's library has no lines. One of its functions that only one place calls takes that place."""
    found: list[Instruction] = []
    inherited: tuple[Place, ...] = ()
    for each in code:
        if each.starts_function:
            callers = {call.places for call in found if call.target == each.label}
            inherited = callers.pop() if len(callers) == 1 else ()
        found.append(each if each.places else replace(each, places=inherited))
    return tuple(found)


def for_line_tables(program: Program, option: str) -> Program:
    """A driver would name the text itself. A hand-written source goes on to name its own files."""
    source = f'#line 1 "{GENERATED}"\n{program.source}'
    return replace(program, source=source, options=(*program.options, option))
