"""What an exercise can ask of an answer. Each condition is printed with the task, so nothing unstated is judged."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from labkit.analysis.accesses import Access
from labkit.arguments import CallError, Count, Name, Positive, Takes, is_function, rule_for, shown
from labkit.course.answers import GLOBAL, LOCAL, Answer
from labkit.course.touches import moved
from labkit.course.verdict import Shortfall
from labkit.errors import LabkitError, choices, counted


@dataclass(frozen=True)
class Condition:
    text: str
    faults: Callable[[Answer], Iterator[Shortfall]]


def _about(answer: Answer, access: Access, message: str) -> Shortfall:
    """With the lines of the access, if the source is hand-written."""
    for number, launch in enumerate(answer.trace.launches if access.places else ()):
        if launch.kernel == access.kernel:
            lines = {x.line for x in launch.probes if answer.trace.place(x.line) in access.places}
            return Shortfall(message, tuple(sorted(lines)), launch=number)
    return Shortfall(message)


def _so_many(average: float, noun: str) -> str:
    return f"{average:g} {noun}{'s' * (average != 1)}"


def _budget(kind: str, spaces: tuple[str, ...], most: int) -> Condition:
    """It is for each work-item, so one that does everybody's work is far over it."""
    memory = f"of {spaces[0]} memory"

    def faults(answer: Answer) -> Iterator[Shortfall]:
        for number, launch in enumerate(answer.trace.launches):
            counts = moved(launch, kind, spaces)
            item = int(counts.sum(1).argmax())
            if (total := counts[item].sum()) > most:
                lines = tuple(sorted({launch.probes[probe].line for probe in np.flatnonzero(counts[item])}))
                does = f"Work-item {launch.who(item)} {kind}s {counted(total, 'element')} {memory}"
                yield Shortfall(f"{does}, and the budget is {most:,}.", lines, (item,), launch=number)

    return Condition(f"{kind.title()} at most {counted(most, 'element')} {memory} in each work-item.", faults)


def _busy(groups: int) -> Condition:
    """Without it, one work-item that does everything would meet most other conditions."""

    def faults(answer: Answer) -> Iterator[Shortfall]:
        work = [sum(a.count for a in facts.accesses if a.scope != "local") for facts in answer.facts]
        for facts, own in zip(answer.facts, work, strict=True):
            minor = 10 * own < sum(work)  # such as one that joins partial sums
            if not minor and (facts.groups < groups or facts.items < 32):
                shape = f"{counted(facts.groups, 'work-group')} of {counted(facts.items, 'work-item')}"
                yield Shortfall(f"{facts.name} runs as {shape}, where at least {groups} of 32 are wanted.")

    return Condition(f"Launch at least {counted(groups, 'work-group')}, of at least 32 work-items.", faults)


def _wide(nbytes: int) -> Condition:
    def faults(answer: Answer) -> Iterator[Shortfall]:
        for facts in answer.facts:
            for a in facts.far:  # a tail may be narrower
                if (
                    a.width
                    == max(x.width for x in facts.far if (x.name, x.kind) == (a.name, a.kind))
                    < nbytes
                ):
                    said = f"A {a.kind} of {a.name} is {a.width} bytes wide, where {nbytes} are wanted."
                    yield _about(answer, a, said)

    return Condition(f"Read and write {nbytes} bytes with one instruction.", faults)


def _few_fetches(most: float) -> Condition:
    """It counts any array outside local memory, so a packed copy or a texture is no way round."""

    def faults(answer: Answer) -> Iterator[Shortfall]:
        reads = [a for a in answer.accesses if a.scope != "local" and a.kind == "read"]
        for a in reads:
            if (times := sum(x.reuse for x in reads if x.name == a.name)) > most:
                said = f"Each element of {a.name} is fetched {times:.3g} times, and the budget is {most:g}."
                yield _about(answer, a, said)

    return Condition(f"Fetch each element from global memory at most {_so_many(most, 'time')}.", faults)


def _coalesced(which: bool | Sequence[str]) -> Condition:
    """Names suit an answer that also has small arrays of its own, whose order does not matter."""
    names = () if isinstance(which, bool) else which

    def faults(answer: Answer) -> Iterator[Shortfall]:
        for name in sorted(set(names) - {a.name for a in answer.accesses}):
            yield Shortfall(f"No array named {name} is read or written.")
        for a in answer.accesses:
            if a.scope != "local" and a.transactions > a.ideal and (a.name in names or not names):
                touches = f"touches {a.transactions} sectors, where {a.ideal} would do"
                yield _about(answer, a, f"A warp's {a.kind} of {a.name} {touches}.")

    what, sector = (" and ".join(names), "sector") if names else ("global memory", "32-byte sector")
    return Condition(f"Coalesce {what}: a warp must use all of each {sector} that it touches.", faults)


def _conflict_free(_: bool) -> Condition:
    def faults(answer: Answer) -> Iterator[Shortfall]:
        for a in answer.accesses:
            if a.scope == "local" and a.transactions > a.ideal:
                takes = f"it takes {a.transactions} cycles, where {a.ideal} would do"
                yield _about(answer, a, f"A warp's {a.kind} of {a.name} meets a bank conflict: {takes}.")

    return Condition("Leave no bank conflict in local memory.", faults)


def _few_atomics(most: float) -> Condition:
    def faults(answer: Answer) -> Iterator[Shortfall]:
        for a in answer.accesses:
            if (a.scope, a.kind) == ("global", "update") and a.reuse > most:
                updates = f"{a.reuse:,.0f}" if a.reuse >= 100 else f"{a.reuse:.3g}"
                said = f"The elements of {a.name} get {updates} atomic updates each, on average"
                yield _about(answer, a, f"{said}, and the budget is {most:g}.")

    return Condition(
        f"Make at most {_so_many(most, 'atomic update')} for each element in global memory.", faults
    )


def _few_barriers(most: int) -> Condition:
    def faults(answer: Answer) -> Iterator[Shortfall]:
        for kernel, count in answer.stops():
            if count > most:
                yield Shortfall(f"A work-item of {kernel} stops at {counted(count, 'barrier')}.")

    return Condition(f"Stop a work-item at no more than {counted(most, 'barrier')} in each kernel.", faults)


def _few_kernels(most: int) -> Condition:
    def faults(answer: Answer) -> Iterator[Shortfall]:
        if len(names := [facts.name for facts in answer.facts]) > most:
            between = f"with a stored array between them: {', '.join(names)}"
            yield Shortfall(f"There are {len(names)} kernels, {between}.")

    return Condition("Use one kernel." if most == 1 else f"Use at most {most} kernels.", faults)


_Asked = Annotated[Any, Takes("True", lambda value: value is True)]
_Average = Annotated[float, Takes("a number of at least 0", lambda value: 0 <= value < np.inf)]
_Names = Annotated[Sequence[Name], Takes("a list of names", len)]
# What each takes, and what makes it.
READY_MADE: dict[str, tuple[Any, Callable[[Any], Condition]]] = {
    "reads": (Count, lambda most: _budget("read", GLOBAL, most)),
    "writes": (Count, lambda most: _budget("write", GLOBAL, most)),
    "local_reads": (Count, lambda most: _budget("read", LOCAL, most)),
    "fetches": (_Average, _few_fetches),
    "atomics": (_Average, _few_atomics),
    "barriers": (Count, _few_barriers),
    "kernels": (Positive, _few_kernels),
    "groups": (Positive, _busy),
    "vector_bytes": (Positive, _wide),
    "coalesced": (_Asked | _Names, _coalesced),
    "conflict_free": (_Asked, _conflict_free),
}


def _teachers(text: str, test: Callable[[Answer], Any]) -> Condition:
    try:
        inspect.signature(test).bind(None)
    except TypeError:
        raise LabkitError(
            f"the function for the condition {text!r} must take one argument, the answer."
        ) from None

    def faults(answer: Answer) -> Iterator[Shortfall]:
        said = test(answer)
        if not isinstance(said, str | bool | np.bool_) or said == "":
            raise CallError(
                f"the function for the condition {text!r} gave {shown(said)}. Have it give True, False, or a "
                "sentence that says what the answer lacks."
            )
        if isinstance(said, str) or not said:
            yield Shortfall(str(said or f"This condition is not met: {text}"))

    return Condition(text, faults)


def _condition(key: str, value: Any) -> Condition:
    if key in READY_MADE:
        takes, make = READY_MADE[key]
        return make(rule_for(takes).check(value, "Exercise", f"the condition {key!r}"))
    if not (callable(value) and is_function(value)):
        raise LabkitError(
            f"Exercise has no ready-made condition {shown(key)}. {choices(key, READY_MADE)} For one of your own, "
            "give its words and a function of the answer."
        )
    return _teachers(key, value)


def conditions_in(stated: Mapping[str, Any]) -> list[Condition]:
    return [_condition(key, value) for key, value in stated.items()]


def first_unmet(conditions: Sequence[Condition], answer: Answer) -> Shortfall | None:
    return next((fault for condition in conditions for fault in condition.faults(answer)), None)
