"""A kernel whose OpenCL the user wrote."""

from __future__ import annotations

import copy
import hashlib
import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from labkit.backends.opencl import declarations, images, opaque, passing, signature
from labkit.backends.opencl.declarations import Parameter
from labkit.checking.expectation import case_for
from labkit.checking.verifying import call_by_name
from labkit.errors import LabkitError, ScheduleError, choices, ignoring_refusals, whole
from labkit.frontend.python.capture import is_array
from labkit.ir.program import Array, PlainImage, Program, Scalar
from labkit.ir.target import Target
from labkit.lowering import limits
from labkit.problems import sources
from labkit.problems.base import Binder, CheckOptions, Problem, by_position
from labkit.problems.edited import Editable
from labkit.problems.launches import Entries, StatedLaunch, checked_entries, launches_at
from labkit.problems.options import read_options
from labkit.problems.originals import OriginalArrays, host_copy
from labkit.problems.own_arguments import accepted, part_for, plain
from labkit.runtime import aliases
from labkit.runtime.cases import Case
from labkit.scheduling.knobs import Knob, Setting, describe

_KEPT_SETTINGS = 4  # of each argument that depends on knobs, and of the check
_MOST_SETTINGS_TRIED, _MOST_CASES_TRIED = 4096, 8  # in looking for the setting that names the inputs

# Knob values as the key of a cache. Each has its type with it, since 1, 1.0 and True are equal.
_Chosen = tuple[tuple[str, type, Any], ...]


def _named(function: Any, knobs: Mapping[str, Any]) -> set[str]:
    """The knobs that a function takes; none, if it is no function."""
    if not callable(function):
        return set()
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return set(knobs)
    return {parameter.name for parameter in parameters} & set(knobs)


def _chosen(setting: Setting, names: set[str]) -> _Chosen:
    return tuple((name, type(setting[name]), setting[name]) for name in sorted(names))


def _macros(target: Target) -> str:
    """What is known of a device's macros without its driver. Types are decided later, with the driver's."""
    return "" if target.float64 else "#undef cl_khr_fp64"


class Handwritten(Editable):
    def __init__(
        self,
        source: str | Path,
        args: Mapping[str, Any],
        global_size: Any,
        local_size: Any,
        knobs: Mapping[str, Knob],
        expect: Any,
        options: str | Sequence[str],
        name: str | None,
        constraints: Sequence[Callable[..., Any]],
        outputs: Sequence[str],
        verify: Callable[..., Any] | None,
        launches: Entries | None,
    ) -> None:
        if isinstance(source, str) and re.fullmatch(r"[^\n\0;{}]+\.cl", source):
            source = Path(source)
        if global_size is None and launches is None:
            raise LabkitError("lk.opencl needs global_size=: a tuple, or a function of knobs that gives one.")
        for macro in knobs:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", macro):
                raise LabkitError(f"the knob {macro!r} is a macro, so its name must be a C identifier.")
        self.constraints = constraints
        self.options = read_options(options)
        if isinstance(source, Path):
            self.text, self.filename = sources.read(source), source.name
            self.folders = [source.resolve().parent, *self.options.folders, Path.cwd()]
        else:
            self.text = sources.tidy(source)
            self.folders = [Path.cwd(), *self.options.folders]
        found = re.search(r"kernel\s+void\s+(\w+)", self.text)
        self._usual, self._entries = StatedLaunch(name or "", global_size, local_size), launches
        if launches is not None and not callable(launches):
            self._entries = checked_entries(launches, self._usual)
            name = name or "+".join(dict.fromkeys(entry["name"] for entry in self._entries))
        self.name = name or (found[1] if found else "kernel")
        self._knobs = dict(knobs)
        self.args = {key: value if callable(value) else accepted(key, value) for key, value in args.items()}
        self.expect, self.verify = expect, verify
        self.outputs = outputs
        self._check_outputs(self.args)
        self._knobs_of = {key: _named(value, knobs) for key, value in self.args.items()}
        judges = [expect, verify, *(expect.values() if isinstance(expect, Mapping) else ())]
        self._knobs_judged = set[str]().union(*(_named(judge, knobs) for judge in judges))
        self._originals = OriginalArrays()  # shared with every copy of this problem
        self._forget()

    def _forget(self) -> None:
        makers = {key: partial(_make, key, value) for key, value in self.args.items() if callable(value)}
        self._made = {key: lru_cache(_KEPT_SETTINGS)(make) for key, make in makers.items()}
        self._cases: _Cases | None = None

    def reloaded(self) -> Problem:
        fresh = copy.copy(self)
        fresh._forget()
        return fresh

    def knobs(self, target: Target) -> dict[str, Knob]:
        return self._knobs

    def identity(self, target: Target) -> str:
        return hashlib.sha256(f"{self.name} {self.options.words} {self.text}".encode()).hexdigest()

    def allows(self, setting: Setting) -> bool:
        return all(call_by_name(test, setting, "a constraint") for test in self.constraints)

    # The program

    def _source(self, setting: Setting, target: Target) -> str:
        expand = partial(declarations.expansion, options=self.options.flags, macros=_macros(target))
        return sources.assembled(self.text, self.filename, self.folders, self.options.macros, setting, expand)

    def _launches(self, setting: Setting) -> list[StatedLaunch]:
        return launches_at(self._entries, self._usual, setting, self.args)

    def _parameters(self, setting: Setting, target: Target) -> dict[str, list[Parameter]]:
        """Those that take each argument, as far as the source can be read. Its faults are reported after its build."""
        kernels = opaque.kernels_in(self._source(setting, target), tuple(self.options.flags), _macros(target))
        found: dict[str, list[Parameter]] = {key: [] for key in self.args}
        for launch in self._launches(setting):
            parameters = kernels.get(launch.kernel or next(iter(kernels), ""), ())
            for key, parameter in signature.paired(self.args, launch.own, parameters):
                found[key].append(parameter)
        return found

    def _images(self, setting: Setting, target: Target) -> dict[str, PlainImage]:
        """Likewise, the arguments that are images."""
        found = {}
        if re.search(r"\bimage[123]d", self._source(setting, target)):
            arguments = self._arguments(setting, target)
            for key, parameters in self._parameters(setting, target).items():
                part = part_for(key, arguments[key])
                with suppress(LabkitError):
                    if isinstance(part, Array) and (image := images.image_for(part, parameters)):
                        found[key] = image
        return found

    def _arguments(self, setting: Setting, target: Target) -> dict[str, Any]:
        """Every argument at this setting."""
        made = {key: make(_chosen(setting, self._knobs_of[key])) for key, make in self._made.items()}
        if numbers := [key for key, value in made.items() if isinstance(value, int | np.integer)]:
            parameters = self._parameters(setting, target)
            for key in numbers:
                if any(parameter.space == "local" for parameter in parameters[key]):
                    made[key] = cl.LocalMemory(whole(made[key], f"the bytes of {key}", 1, ScheduleError))
        return self.args | made

    def _check_outputs(self, arguments: Mapping[str, Any]) -> None:
        arrays = [key for key, value in arguments.items() if is_array(value) or callable(value)]
        for name in self.outputs:
            if name not in arrays:
                raise LabkitError(
                    f"outputs names {name!r}, which is not an array argument. {choices(name, arrays)}"
                )

    def program(self, setting: Setting, target: Target, wide: bool = False) -> Program:
        self._check_language(target)
        if not self.allows(setting):
            raise ScheduleError(f"{describe(setting)} breaks a constraint.")
        arguments = self._arguments(setting, target)
        self._check_outputs(arguments)
        stated = self._launches(setting)
        parts = [part_for(key, value) for key, value in arguments.items()]
        fixed = {key: value for launch in stated for key, value in launch.fixed.items()}
        parts += [part_for(key, value, fixed=True) for key, value in fixed.items()]
        launches = tuple(launch.sized(setting, target, self.args, self.outputs) for launch in stated)
        as_images = self._images(setting, target)
        arrays = [replace(x, image=as_images.get(x.name)) for x in parts if isinstance(x, Array)]
        # Which of several launches take an argument is known only once the source is built.
        local = [passing.bytes_of(array) for array in arrays if array.role == "local"]
        limits.check_local_arguments(sum(local) if self._entries is None else max(local, default=0), target)
        return Program(
            target.language,
            self._source(setting, target),
            tuple(arrays),
            tuple(part for part in parts if isinstance(part, Scalar)),
            launches,
            tuple(self.options.flags),
            handwritten=True,
            by_signature=True,
        )

    def essentials(self, setting: Setting, target: Target) -> Program:
        program = self.program(setting, target)
        read = self._knobs_judged.union(*self._knobs_of.values())
        return replace(program, source=sources.without_unused(program.source, setting.keys() - read))

    # Direct calls

    def _values(self, setting: Setting, target: Target) -> dict[str, Any]:
        arguments = self._arguments(setting, target)
        return {key: value for key, value in arguments.items() if not isinstance(value, cl.LocalMemory)}

    def binder(self, setting: Setting, target: Target) -> Binder:
        own = self._values(setting, target)
        own_arrays = list({id(value): value for value in own.values() if is_array(value)}.values())
        bind = by_position(list(own), set(own))

        @cache
        def writable() -> list[str]:
            taken = self._parameters(setting, target)
            return [key for key in taken if not all(parameter.read_only for parameter in taken[key])]

        def arguments(args: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
            values = own | {key: plain(value) for key, value in bind(args, named).items()}
            written = [values[key] for key in writable() if key in values]
            self._originals.before_call(
                array for array in own_arrays if any(x is array or aliases.overlap(x, array) for x in written)
            )
            return values

        return arguments

    def result(self, written: list[Any]) -> Any:
        self._originals.after_call()
        return super().result(written)

    # The check

    def _cases_of(self, options: CheckOptions) -> _Cases:
        if self._cases is None or self._cases.options is not options:
            self._cases = _Cases(options)
        return self._cases

    def values(self, setting: Setting, target: Target, options: CheckOptions) -> dict[str, Any]:
        return self._measured(self._cases_of(options), setting, target)

    def case(self, setting: Setting, target: Target, options: CheckOptions) -> Case:
        cases = self._cases_of(options)
        case = self._case(cases, setting, target)
        if cases.key is None:
            cases.key = next(self._first_cases(cases, target), case).key
        case.key = cases.key  # so that the store ranks the settings of one problem together
        return case

    def _measured(self, cases: _Cases, setting: Setting, target: Target) -> dict[str, Any]:
        values, given = self._values(setting, target), cases.options.inputs
        for name in given.keys() - values.keys():
            raise LabkitError(f"there is no argument {name!r}. {choices(name, values)}")
        for key, value in values.items():
            if key in given:
                values[key] = host_copy(plain(given[key]))
            elif key in self._made:
                values[key] = self._originals.of(value)
            else:
                if key not in cases.fixed:
                    cases.fixed[key] = self._originals.of(value)
                values[key] = cases.fixed[key]
        return values

    def _case(self, cases: _Cases, setting: Setting, target: Target) -> Case:
        # A knob that only sizes local memory changes nothing in the check.
        made = self._values(setting, target).keys() - cases.options.inputs.keys()
        chosen = _chosen(setting, self._knobs_judged.union(*(self._knobs_of[key] for key in made)))
        rounded = tuple(key for key, image in self._images(setting, target).items() if image.is_normalized)
        if (case := cases.by_knobs.pop((chosen, rounded), None)) is None:
            values = self._measured(cases, setting, target)
            rtol, atol = cases.options.rtol, cases.options.atol
            case = case_for(values, setting, self.expect, self.outputs, self.verify, rtol, atol, rounded)
        cases.by_knobs = dict([*cases.by_knobs.items(), ((chosen, rounded), case)][-_KEPT_SETTINGS:])
        return case

    def _first_cases(self, cases: _Cases, target: Target) -> Iterator[Case]:
        """At the default setting, then at the others in order."""
        ranges = [dict.fromkeys((knob.default, *knob.values)) for knob in self._knobs.values()]
        tried = 0
        for values in itertools.islice(itertools.product(*ranges), _MOST_SETTINGS_TRIED):
            setting = dict(zip(self._knobs, values, strict=True))
            with ignoring_refusals():
                if tried < _MOST_CASES_TRIED and self.allows(setting):
                    tried += 1
                    yield self._case(cases, setting, target)


class _Cases:
    """The cases of one `CheckOptions`. They share their key, and the copies of what does not depend on knobs."""

    def __init__(self, options: CheckOptions) -> None:
        self.options = options
        self.key: str | None = None
        self.fixed: dict[str, Any] = {}
        self.by_knobs: dict[tuple[_Chosen, tuple[str, ...]], Case] = {}  # and by the normalised images


def _make(name: str, function: Callable[..., Any], chosen: _Chosen) -> Any:
    setting = {knob: value for knob, _, value in chosen}
    return accepted(name, call_by_name(function, setting, name))
