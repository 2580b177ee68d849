"""A kernel whose OpenCL the user wrote."""

from __future__ import annotations

import copy
import hashlib
import inspect
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from labkit.arguments import is_function
from labkit.backends.opencl import declarations, signature
from labkit.backends.storage import is_native
from labkit.checking.expectation import case_for
from labkit.checking.verifying import call_by_name
from labkit.errors import LabkitError, ScheduleError, byte_size, choices, ignoring_refusals, listed, whole
from labkit.frontend.python.capture import is_array
from labkit.ir import dtypes
from labkit.ir.program import Array, Launch, Program, Scalar
from labkit.ir.target import Target
from labkit.lowering import limits
from labkit.problems import sources
from labkit.problems.base import Binder, CheckOptions, Problem, by_position
from labkit.problems.edited import Editable
from labkit.problems.options import read_options
from labkit.problems.originals import OriginalArrays, host_copy
from labkit.runtime import aliases
from labkit.runtime.cases import Case
from labkit.scheduling.knobs import Knob, Setting, describe

_KEPT_SETTINGS = 4  # of each argument that depends on knobs, and of the check
_MOST_SETTINGS_TRIED, _MOST_CASES_TRIED = 4096, 8  # in looking for the setting that names the inputs

# Knob values as the key of a cache. Each has its type with it, since 1, 1.0 and True are equal.
_Chosen = tuple[tuple[str, type, Any], ...]


def _plain(value: Any) -> Any:
    """pyopencl makes a single struct or vector as an array of no axes."""
    if isinstance(value, np.ndarray | np.void) and value.dtype.names is not None and not value.ndim:
        return host_copy(np.asarray(value))[()]
    return value


def _checked(name: str, value: Any) -> Any:
    if not (is_array(value) or isinstance(value, int | float | np.generic | cl.LocalMemory)):
        raise LabkitError(
            f"the argument {name} is a {type(value).__name__}. Pass a numpy array, a number, or LocalMemory."
        )
    dtype = getattr(value, "dtype", None)
    if dtype is not None and (dtype.hasobject or dtype.kind not in "biufcV" or not dtype.itemsize):
        raise LabkitError(f"the argument {name} has dtype {dtype}, which a kernel cannot read. Pass numbers.")
    if dtype is not None and hasattr(value, "base_data") and not is_native(dtype):
        raise LabkitError(f"the pyopencl array for {name} is not in the device's byte order. Convert it.")
    return _plain(value)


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
    ) -> None:
        if isinstance(source, str) and re.fullmatch(r"[^\n\0;{}]+\.cl", source):
            source = Path(source)
        if global_size is None:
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
        self.name = name or (found[1] if found else "kernel")
        self.kernel = name or ""
        self.global_size, self.local_size = global_size, local_size
        self._knobs = dict(knobs)
        self.args = {key: value if callable(value) else _checked(key, value) for key, value in args.items()}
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

    def _parameters(self, setting: Setting, target: Target) -> dict[str, declarations.Parameter]:
        """By argument, as far as the source can be read. What is wrong with it is reported after its build."""
        source = self._source(setting, target)
        kernels = declarations.kernels_in(source, tuple(self.options.flags), _macros(target))
        return signature.paired(list(self.args), kernels.get(self.kernel or next(iter(kernels), ""), ()))

    def _arguments(self, setting: Setting, target: Target) -> dict[str, Any]:
        """Every argument at this setting."""
        made = {key: make(_chosen(setting, self._knobs_of[key])) for key, make in self._made.items()}
        if numbers := [key for key, value in made.items() if isinstance(value, int | np.integer)]:
            parameters = self._parameters(setting, target)
            for key in numbers:
                if key in parameters and parameters[key].space == "local":
                    made[key] = cl.LocalMemory(whole(made[key], f"the bytes of {key}", 1, ScheduleError))
        return self.args | made

    def _check_outputs(self, arguments: Mapping[str, Any]) -> None:
        arrays = [key for key, value in arguments.items() if is_array(value) or callable(value)]
        for name in self.outputs:
            if name not in arrays:
                raise LabkitError(
                    f"outputs names {name!r}, which is not an array argument. {choices(name, arrays)}"
                )

    def _launch(self, setting: Setting, target: Target, local_bytes: int) -> Launch:
        size = _size(self.global_size, setting, "global_size")
        if math.prod(size) >= 1 << 63:
            raise ScheduleError(f"global_size {size} has more work-items than a device can count. Use fewer.")
        group = None if self.local_size is None else _size(self.local_size, setting, "local_size")
        if group:
            if len(group) != len(size) or any(n % items for n, items in zip(size, group, strict=False)):
                raise ScheduleError(
                    f"global_size {size} is not a multiple of local_size {group}. Round it up, and test the "
                    "index in the kernel."
                )
            limits.check_group(group, target)
        if local_bytes > target.local_bytes:
            raise ScheduleError(
                f"the __local arguments take {byte_size(local_bytes)}, and {target.name} has "
                f"{byte_size(target.local_bytes)}."
            )
        return Launch(self.kernel, tuple(self.args), size, group, tuple(self.outputs), local_bytes)

    def program(self, setting: Setting, target: Target, wide: bool = False) -> Program:
        self._check_language(target)
        if not self.allows(setting):
            raise ScheduleError(f"{describe(setting)} breaks a constraint.")
        arguments = self._arguments(setting, target)
        self._check_outputs(arguments)
        arrays, scalars, local_bytes = [], [], 0
        for key, value in arguments.items():
            if is_array(value):
                dtype = value.dtype.str if dtypes.kind_of(value.dtype) == "V" else dtypes.named(value.dtype)
                arrays.append(Array(key, dtype, value.shape, "inout"))
            elif isinstance(value, cl.LocalMemory):
                size = whole(value.size, f"the bytes of {key}", 1, ScheduleError)
                arrays.append(Array(key, "uint8", (size,), "local"))
                local_bytes += size
            else:  # its type stands until the parameter's is known
                kind = np.dtype(getattr(value, "dtype", "float32" if isinstance(value, float) else "int32"))
                name = kind.str if dtypes.kind_of(kind) == "V" else kind.name
                scalars.append(Scalar(key, name, name, 0, kind.itemsize))
        return Program(
            target.language,
            self._source(setting, target),
            tuple(arrays),
            tuple(scalars),
            (self._launch(setting, target, local_bytes),),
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
            return [key for key, found in self._parameters(setting, target).items() if not found.read_only]

        def arguments(args: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
            values = own | {key: _plain(value) for key, value in bind(args, named).items()}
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
                values[key] = host_copy(_plain(given[key]))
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
        if (case := cases.by_knobs.pop(chosen, None)) is None:
            values = self._measured(cases, setting, target)
            rtol, atol = cases.options.rtol, cases.options.atol
            case = case_for(values, setting, self.expect, self.outputs, self.verify, rtol, atol)
        cases.by_knobs = dict([*cases.by_knobs.items(), (chosen, case)][-_KEPT_SETTINGS:])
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
        self.by_knobs: dict[_Chosen, Case] = {}


def _make(name: str, function: Callable[..., Any], chosen: _Chosen) -> Any:
    setting = {knob: value for knob, _, value in chosen}
    return _checked(name, call_by_name(function, setting, name))


def _size(given: Any, setting: Setting, what: str) -> tuple[int, ...]:
    parts = listed(call_by_name(given, setting, what) if callable(given) else given)
    if not 1 <= len(parts) <= 3:
        raise LabkitError(f"{what} has 1 to 3 dimensions, not {len(parts)}.")
    extents = (call_by_name(n, setting, what) if is_function(n) else n for n in parts)
    return tuple(whole(n, what, 1, ScheduleError) for n in extents)
