"""A kernel whose OpenCL the user wrote, or edited from a generated one."""

from __future__ import annotations

import copy
import hashlib
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from labkit.checking.expectation import call_by_name, case_for
from labkit.codegen import limits
from labkit.codegen.program import Array, Launch, Program, Scalar
from labkit.errors import LabkitError, ScheduleError, byte_size, choices, listed, whole
from labkit.frontend.capture import is_array
from labkit.ir import dtypes
from labkit.ir.target import Target
from labkit.problems import sources
from labkit.problems.base import Binder, Problem, Trying, by_position, snapshot
from labkit.runtime.checking import Case
from labkit.scheduling.knobs import Knob, Setting, describe, knob


class Editable(Problem):
    """A problem with source text that the panel can edit."""

    text: str
    filename = "kernel.cl"

    def with_text(self, text: str) -> Editable:
        edited = copy.copy(self)
        edited.text = sources.tidy(text)
        return edited

    def _check_language(self, target: Target) -> None:
        if target.language != "opencl":
            raise LabkitError(
                f"this kernel is OpenCL C, and {target.name} runs WGSL. Choose an OpenCL device."
            )


class Handwritten(Editable):
    def __init__(
        self,
        source: str | Path,
        args: Mapping[str, Any],
        global_size: Any,
        local_size: Any,
        knobs: Mapping[str, Any],
        expect: Any,
        options: str | Sequence[str],
        name: str | None,
        constraints: Any,
        outputs: str | Sequence[str],
        verify: Callable[..., Any] | None,
    ) -> None:
        self.outputs = [outputs] if isinstance(outputs, str) else list(outputs)
        self.verify = verify
        if isinstance(source, str) and re.fullmatch(r"[^\n;{}]+\.cl", source):
            source = Path(source)
        if (
            not isinstance(source, str | Path)
            or not isinstance(args, Mapping)
            or not isinstance(knobs, Mapping)
        ):
            raise LabkitError(
                "lk.opencl takes source text or a Path, then args= and knobs= as dicts by name."
            )
        if global_size is None:
            raise LabkitError("lk.opencl needs global_size=: a tuple, or a function of knobs that gives one.")
        self.text = sources.read(source) if isinstance(source, Path) else sources.tidy(source)
        self.filename = source.name if isinstance(source, Path) else self.filename
        words = (
            shlex.split(options)
            if isinstance(options, str)
            else [w for o in options for w in ([o] if o.startswith("-I") else o.split())]
        )
        self.folders = [source.resolve().parent if isinstance(source, Path) else Path.cwd()]
        self.options: list[str] = []
        for before, word in zip(["", *words], words, strict=False):
            if before == "-I" or word.startswith("-I"):
                self.folders += [
                    Path(folder).resolve() for folder in [word.removeprefix("-I").strip()] if folder
                ]
            else:
                self.options.append(word)
        for macro in knobs:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(macro)):
                raise LabkitError(f"the knob {macro!r} is a macro, so its name must be a C identifier.")
        self._knobs = {
            macro: values if isinstance(values, Knob) else knob(values) for macro, values in knobs.items()
        }
        self.args, self.sizes, self.expect, self.kernel = (
            {key: _as_bytes(value) for key, value in args.items()},
            (global_size, local_size),
            expect,
            name or "",
        )
        self.constraints = [constraints] if callable(constraints) else list(constraints or ())
        if not all(map(callable, self.constraints)):
            raise LabkitError(
                "each constraint is a function of knobs by name, as in lambda TILE, VEC: TILE % VEC == 0."
            )
        found = re.search(r"kernel\s+void\s+(\w+)", self.text)
        self.name = name or (found[1] if found else "kernel")
        self._case: tuple[Trying, Case] | None = None
        for key, value in self.args.items():
            if not (
                is_array(value)
                or callable(value)
                or isinstance(value, int | float | np.generic | cl.LocalMemory)
            ):
                raise LabkitError(
                    f"the argument {key} is a {type(value).__name__}. Pass a numpy array, a number, or "
                    "LocalMemory."
                )

    def knobs(self, target: Target) -> dict[str, Knob]:
        return self._knobs

    def identity(self, target: Target) -> str:
        return hashlib.sha256(f"{self.name} {self.options} {self.text}".encode()).hexdigest()

    def allows(self, setting: Setting) -> bool:
        return all(call_by_name(test, setting, "a constraint") for test in self.constraints)

    def _size(self, given: Any, setting: Setting, what: str) -> tuple[int, ...]:
        size = call_by_name(given, setting, what) if callable(given) else given
        parts = listed(size)
        if not 1 <= len(parts) <= 3:
            raise LabkitError(f"{what} has 1 to 3 dimensions, not {len(parts)}.")
        return tuple(
            whole(call_by_name(n, setting, what) if callable(n) else n, what, 1, ScheduleError) for n in parts
        )

    def _launch(self, setting: Setting, target: Target, local_bytes: int) -> Launch:
        size = self._size(self.sizes[0], setting, "global_size")
        group = None if self.sizes[1] is None else self._size(self.sizes[1], setting, "local_size")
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
        return Launch(self.kernel, tuple(self.args), size, group, local_bytes=local_bytes)

    def program(self, setting: Setting, target: Target, wide: bool = False) -> Program:
        self._check_language(target)
        if not self.allows(setting):
            raise ScheduleError(f"{describe(setting)} breaks a constraint.")
        arrays, scalars, local_bytes = [], [], 0
        for key, value in self.args.items():
            if is_array(value):
                structured = value.dtype.kind == "V"
                arrays.append(
                    Array(
                        key,
                        value.dtype.str if structured else dtypes.named(value.dtype),
                        value.shape,
                        "inout",
                    )
                )
            elif callable(value) or isinstance(value, cl.LocalMemory):
                made = call_by_name(value, setting, key) if callable(value) else value
                size = whole(
                    made.size if isinstance(made, cl.LocalMemory) else made,
                    f"the bytes of {key}",
                    1,
                    ScheduleError,
                )
                arrays.append(Array(key, "uint8", (size,), "local"))
                local_bytes += size
            else:
                kind = (
                    value.dtype
                    if isinstance(value, np.generic)
                    else np.dtype("float32" if isinstance(value, float) else "int32")
                )
                name = kind.str if kind.kind == "V" else kind.name
                scalars.append(Scalar(key, "", name, name, 0, kind.itemsize))
        text = sources.with_knobs(
            sources.with_includes(self.text, self.filename, self.folders), self.filename, setting
        )
        launch = self._launch(setting, target, local_bytes)
        options = (*self.options, "-cl-kernel-arg-info")
        return Program(
            "opencl",
            text,
            tuple(arrays),
            tuple(scalars),
            (launch,),
            options,
            handwritten=True,
            by_signature=True,
        )

    def _values(self, named: Mapping[str, Any]) -> dict[str, Any]:
        values = {
            key: value
            for key, value in self.args.items()
            if not callable(value) and not isinstance(value, cl.LocalMemory)
        }
        for name in named.keys() - values.keys():
            raise LabkitError(f"there is no argument {name!r}. {choices(name, values)}")
        return {key: _as_bytes(value) for key, value in (values | dict(named)).items()}

    def binder(self, setting: Setting, target: Target) -> Binder:
        order = list(self._values({}))
        bind = by_position(order, set(order))
        return lambda args, named: self._values(bind(args, named))

    def afresh(self) -> Problem:
        fresh = copy.copy(self)
        fresh._case = None
        return fresh

    def case(self, setting: Setting, target: Target, trying: Trying) -> Case:
        if self._case is None or self._case[0] is not trying:
            values = {name: snapshot(value) for name, value in self._values(trying.inputs).items()}
            self._case = (
                trying,
                case_for(values, setting, self.expect, self.outputs, self.verify, trying.rtol, trying.atol),
            )
        return self._case[1]


def _as_bytes(value: Any) -> Any:
    """Structs and vector types travel as plain bytes. pyopencl makes a single one as an array of no axes."""
    if not isinstance(value, np.ndarray | np.void) or not value.dtype.fields:
        return value
    return np.asarray(value).view(value.dtype.str)[()]


class Edited(Editable):
    """A generated kernel, open to edits. It keeps its launch, its arguments and its check."""

    def __init__(self, original: Problem, setting: Setting, target: Target) -> None:
        self._check_language(target)
        self.original, self.setting, self.target = original, setting, target
        self.generated = original.program(setting, target)
        self.text, self.name = self.generated.source, f"{original.name}, edited"

    def knobs(self, target: Target) -> dict[str, Knob]:
        return {}

    def identity(self, target: Target) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    def program(self, setting: Setting, target: Target, wide: bool = False) -> Program:
        self._check_language(target)
        text = sources.with_knobs(self.text, self.filename, {})
        return replace(self.generated, source=text, line_steps=(), handwritten=True)

    def case(self, setting: Setting, target: Target, trying: Trying) -> Case:
        return self.original.case(self.setting, self.target, trying)

    def binder(self, setting: Setting, target: Target) -> Binder:
        return self.original.binder(self.setting, self.target)

    def result(self, written: list[Any]) -> Any:
        return self.original.result(written)
