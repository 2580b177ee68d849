"""The launches of a hand-written kernel at one setting: those of `launches=`, or else its only one."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyopencl as cl

from labkit.arguments import is_function, shown
from labkit.checking.verifying import call_by_name
from labkit.errors import LabkitError, ScheduleError, choices, listed, whole
from labkit.frontend.python.capture import is_array
from labkit.ir.program import Launch
from labkit.ir.target import Target
from labkit.lowering import limits
from labkit.problems.own_arguments import accepted
from labkit.scheduling.knobs import Setting

_KEYS = ("name", "global_size", "local_size", "args")
_EXAMPLE = "{'name': 'scan', 'global_size': 256, 'args': {'src': 'x', 'stride': 2}}"
Entries = Sequence[Mapping[str, Any]] | Callable[..., Any]


@dataclass(frozen=True)
class StatedLaunch:
    """A launch with its sizes as the user gave them.

    `own` names the argument for some parameters; it is None without `launches=`. `fixed` has the values of those
    names that stand for a value of this launch alone.
    """

    kernel: str
    global_size: Any
    local_size: Any
    own: Mapping[str, str] | None = None
    fixed: Mapping[str, Any] = field(default_factory=dict)

    def sized(
        self, setting: Setting, target: Target, args: Collection[str], outputs: Sequence[str]
    ) -> Launch:
        of = "" if self.own is None else f"for {self.kernel}, "
        size = _size(self.global_size, setting, f"{of}global_size")
        if math.prod(size) >= 1 << 63:
            raise ScheduleError(
                f"{of}global_size {size} has more work-items than a device can count. Use fewer."
            )
        group = None if self.local_size is None else _size(self.local_size, setting, f"{of}local_size")
        if group:
            if len(group) != len(size) or any(n % items for n, items in zip(size, group, strict=False)):
                other = "" if self.own is None else " Or give that launch its own local_size, or None."
                raise ScheduleError(
                    f"{of}global_size {size} is not a multiple of local_size {group}. Round it up, and test the "
                    f"index in the kernel.{other}"
                )
            limits.check_group(group, target)
        if self.own is None:
            return Launch(self.kernel, tuple(args), size, group, tuple(outputs))
        names = tuple(self.own.values())
        return Launch(self.kernel, names, size, group, tuple(outputs), parameters=tuple(self.own))


def _size(given: Any, setting: Setting, what: str) -> tuple[int, ...]:
    parts = listed(_at(given, setting, what))
    if not 1 <= len(parts) <= 3:
        raise LabkitError(f"{what} has 1 to 3 dimensions, not {len(parts)}.")
    return tuple(whole(_at(n, setting, what), what, 1, ScheduleError) for n in parts)


def _at(given: Any, setting: Setting, what: str) -> Any:
    return call_by_name(given, setting, what) if callable(given) and is_function(given) else given


def checked_entries(entries: Any, usual: StatedLaunch) -> list[Mapping[str, Any]]:
    """Refuses what is wrong with a list of launches whatever the knobs are."""
    if isinstance(entries, Iterator):
        entries = list(entries)
    if not (isinstance(entries, list | tuple) and entries):
        raise LabkitError(
            f"launches must be a list of one or more dicts, as in [{_EXAMPLE}], not {shown(entries)}."
        )
    for number, entry in enumerate(listed(entries)):
        where = f"launches[{number}]"
        if not isinstance(entry, Mapping):
            raise LabkitError(f"{where} must be a dict, as in {_EXAMPLE}, not {shown(entry)}.")
        for key in entry.keys() - set(_KEYS):
            raise LabkitError(f"{where} has the unknown key {shown(key)}. {choices(key, _KEYS)}")
        if not (isinstance(entry.get("name"), str) and entry["name"]):
            raise LabkitError(f"{where} needs the name of a kernel, as in {_EXAMPLE}.")
        if entry.get("global_size", usual.global_size) is None:
            raise LabkitError(f"{where} has no global_size. Give it one, or pass global_size= for them all.")
        own = entry.get("args", {})
        if not (isinstance(own, Mapping) and all(isinstance(parameter, str) for parameter in own)):
            raise LabkitError(
                f"the args of {where} must be a dict by the names of parameters, as in {_EXAMPLE}."
            )
    return list(entries)


def _stated(
    entry: Mapping[str, Any], usual: StatedLaunch, setting: Setting, args: Collection[str]
) -> StatedLaunch:
    own, fixed = {}, {}
    for parameter, given in sorted(entry.get("args", {}).items()):
        what = f"{parameter} of {entry['name']}"
        given = _at(given, setting, what)
        if isinstance(given, str) and not given.lstrip().startswith("CLK_"):
            if given not in args:
                raise LabkitError(f"{what} is given {given!r}, which is not in args=. {choices(given, args)}")
            own[parameter] = given
            continue
        if is_array(value := accepted(what, given)):
            raise LabkitError(f"{what} is given an array. Put that in args=, and give the launch its name.")
        # The name tells values apart, in the store too.
        text = f"{value.size} B" if isinstance(value, cl.LocalMemory) else repr(value)
        own[parameter] = f"{parameter} = {text}"
        fixed[own[parameter]] = value
    sizes = {key: entry[key] for key in ("global_size", "local_size") if key in entry}
    return replace(usual, kernel=entry["name"], own=own, fixed=fixed, **sizes)


def launches_at(
    entries: Entries | None, usual: StatedLaunch, setting: Setting, args: Collection[str]
) -> list[StatedLaunch]:
    """`usual` has the call's own name and sizes, and `args` the names of its arguments."""
    if entries is None:
        return [usual]
    listing = checked_entries(_at(entries, setting, "launches"), usual)
    return [_stated(entry, usual, setting, args) for entry in listing]


def functions_in(entries: Any) -> Iterator[Callable[..., Any]]:
    """The functions of knobs in `launches=`."""
    if isinstance(entries, Mapping | list | tuple):
        for part in entries.values() if isinstance(entries, Mapping) else entries:
            yield from functions_in(part)
    elif is_function(entries):
        yield entries
