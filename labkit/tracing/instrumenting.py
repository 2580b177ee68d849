"""Makes the copy of a source that has probes in it, and that runs any few of its work-groups."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache

from labkit.tracing.draft import Draft
from labkit.tracing.log import ASKED_OF_THE_GRID, PARAMETERS, Layout
from labkit.tracing.pointers import Declared
from labkit.tracing.preprocessing import preprocessed
from labkit.tracing.probes import BARRIERS, Probes, placing
from labkit.tracing.syntax import Node, Tree, body_of, parameters_of
from labkit.tracing.trace import Probe


@dataclass(frozen=True)
class Function:
    """With the functions that it calls."""

    line: int
    probes: frozenset[int]
    lines: frozenset[int]
    private: tuple[tuple[int, int], ...]  # the line and the bytes of each private array


@dataclass(frozen=True)
class Instrumented:
    """Each kernel takes the log and a `uint2` of zeros, before its own arguments."""

    source: str
    probes: tuple[Probe, ...]
    arrays: tuple[Declared, ...]
    kernels: dict[str, Function]
    untraced: dict[int, str]
    hidden_barriers: bool

    @property
    def layout(self) -> Layout:
        return Layout(len(self.arrays), len(self.probes))


def _reached(name: str, called: dict[str, set[str]]) -> set[str]:
    found = [name]
    for caller in found:
        found += called.get(caller, set()) - set(found)
    return set(found)


def _add_parameters(draft: Draft, function: Node) -> None:
    name = function.cursor.location.offset - draft.tree.origin
    if opening := re.compile(r"\w+[\s)]*\((\s*(?:void\s*)?(?=\)))?").match(draft.tree.text, name):
        none = opening[1]
        draft.put(opening.end() - len(none or ""), PARAMETERS + ", " * (none is None), len(none or ""))


def _prologue(draft: Draft, kernel: Node) -> str:
    """Only the host passes a stamp of zero, so a kernel that another calls skips this."""
    numbers = draft.pointers.numbers
    pointers = [x for x in parameters_of(kernel) if x.declaration in numbers and not x.type.is_image]
    places = (f"_lk_place(_lk, _lk_at, {numbers[x.declaration]}, (size_t){x.name}, 0); " for x in pointers)
    return f" if (!_lk_at.x) {{ _LK_OWN_ROW; {''.join(places)}_lk_constants(_lk, _lk_at); }}"


def _give_probes(draft: Draft, function: Node, waiting: set[str]) -> None:
    body = body_of(function)
    assert body
    own = {other.name for other in draft.tree.functions}
    asking = {f"get_{name}" for name in ASKED_OF_THE_GRID}
    calls = [call for call in draft.calls_in(body) if call[1] in own | asking]
    for call in calls:
        stamp = f"_lk_at * (uint2)(40503u, 1) + (uint2)({call.start()}u, 0)" if call[1] in own else "_lk_at"
        draft.put(call.start(2) if call[2] else call.end(), f"_lk, {stamp}{'' if call[2] else ', '}")
    if function in draft.tree.kernels:
        draft.put(body.start + 1, _prologue(draft, function))
    Probes(draft, body, waiting).function()
    for call in calls:
        draft.put(call.start(), "_lk_" * (call[1] not in own))


@lru_cache(maxsize=16)
def instrumented(
    source: str, options: tuple[str, ...], macros: str, normalized: frozenset[bool] = frozenset()
) -> Instrumented:
    """`macros` are directives that set what the device defines. `normalized` is as for a `Draft`."""
    tree = Tree(preprocessed(source, macros), options)
    draft = Draft(tree, normalized)
    called: dict[str, set[str]] = {function.name: set() for function in tree.functions}
    for function in tree.functions:
        called[function.name] |= {call[1] for call in draft.calls_in(function)}
    waiting = {name for name in (*called, *BARRIERS) if _reached(name, called) & set(BARRIERS)}
    probes_of = {}
    for node in tree.top:
        if node.kind == "FUNCTION_DECL" and node.name in called:
            _add_parameters(draft, node)
        if node in tree.functions:
            first = len(draft.probes)
            _give_probes(draft, node, waiting)
            probes_of[node] = range(first, len(draft.probes))

    def with_callees(kernel: Node) -> Function:
        own = [function for function in tree.functions if function.name in _reached(kernel.name, called)]
        variables = (node for function in own for node in function.having("VAR_DECL"))
        return Function(
            tree.line(kernel.cursor.location.offset - tree.origin),
            frozenset(probe for function in own for probe in probes_of[function]),
            frozenset(line for x in own for line in range(tree.line(x.start), tree.line(x.end) + 1)),
            tuple(
                (tree.line(x.start), x.type.size)
                for x in variables
                if x.type.is_array and x.type.space == "private"
            ),
        )

    arrays, text = draft.pointers.arrays, draft.text()
    constants = " ".join(
        placing(number, array.name) for number, array in enumerate(arrays) if not array.kernel
    )
    images = any(probe.space == "texture" for probe in draft.probes)
    support = Layout(len(arrays), len(draft.probes)).source("_lk_copy_to_" in text, images)
    return Instrumented(
        f"{support}#line 1\n{text}\nvoid _lk_constants({PARAMETERS}) {{ {constants} }}\n",
        tuple(draft.probes),
        tuple(arrays),
        {kernel.name: with_callees(kernel) for kernel in tree.kernels},
        draft.untraced,
        draft.hidden_barriers,
    )
