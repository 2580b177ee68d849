"""A Python function object, run over a range."""

from __future__ import annotations

import hashlib
import inspect
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from numbers import Integral
from typing import Any, get_args

import numpy as np

from labkit.checking.accuracy import ROUGH_IN_WGSL
from labkit.checking.python_meaning import PythonMeaning
from labkit.compiler import Compiled, compile_module
from labkit.errors import LabkitError, choices, listed, whole
from labkit.frontend.python import capture
from labkit.frontend.python.capture import Captures, Path
from labkit.frontend.python.ints import unguarded
from labkit.frontend.python.leftovers import functions_called
from labkit.frontend.python.objects import routine_at
from labkit.frontend.python.translate import Unit, call_routine
from labkit.frontend.values import Value, node_of
from labkit.ir import algebra as alg
from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.dtypes import INDEX, is_float
from labkit.ir.expr import Buffer, Expr, Param, Var, is_op, walk
from labkit.ir.printer import show_module
from labkit.ir.program import Program
from labkit.ir.symbol import Symbol
from labkit.ir.target import Target
from labkit.problems.base import Binder, Problem, Trying
from labkit.problems.originals import Originals
from labkit.runtime.cases import Case
from labkit.runtime.comparison import poison
from labkit.scheduling.knobs import Knob, Setting, knob

_TRANSLATIONS: list[Translation] = []


@dataclass(frozen=True, eq=False)
class Translation:
    """The IR of one kind of function object. It holds none of the object's values."""

    key: tuple[int, str, str]
    name: str
    kinds: dict[Path, object]
    parts: dict[Path, Buffer | Param]
    fields: dict[str, Path]
    ranges: tuple[Var, ...]
    range_names: tuple[str, ...]
    call: Expr
    module: st.Module

    @cached_property
    def written(self) -> dict[str, bool]:
        """For each array that the body writes, whether it never reads it."""
        read = effects.reads(self.module.everything)
        return {a.buffer.name: a.buffer not in read for a in self.module.arrays if a.role == "inout"}


def _translate(body: Any, key: tuple[int, str, str], replaced: Mapping[Path, Any]) -> Translation:
    rank, captures = key[0], Captures(body, *key[1:], replaced)
    entry = routine_at(captures, ())
    if entry is None:
        raise LabkitError(f"the body must be a Python function or an object with __call__, not {body!r}.")
    names = list(inspect.signature(captures.values[entry]).parameters)[:rank]
    if len(names) < rank:
        raise LabkitError(f"the range has {rank} dimensions, so the body must take {rank} indices.")
    sizes = tuple(captures.unique(f"{name}_range") for name in names)
    ranges = tuple(Var(name, Param(size, INDEX)) for name, size in zip(names, sizes, strict=True))
    unit = Unit(captures, ranges)
    made, value = call_routine(unit, entry, [Value(var) for var in ranges], {}, True)
    if not made.writes:
        raise LabkitError(
            "the body writes no array, so the kernel would do nothing. Assign to an element, as in y[i] = ..."
        )
    call = node_of(value)
    functions = functions_called(call, unit.functions)
    written = effects.writes(tuple(stmt for function in functions for stmt in function.body))
    buffers = [part for part in dict.fromkeys(captures.parts.values()) if isinstance(part, Buffer)]
    scalars = [
        *captures.parts.values(),
        *(size for b in buffers for size in b.shape),
        *(var.extent for var in ranges),
    ]
    name = body.__name__.strip("<>") if capture.is_routine(body) else type(body).__name__
    module = st.Module(
        tuple(st.ArrayArgument(b, "inout" if b in written else "input", b.dtype) for b in buffers),
        tuple(st.ScalarArgument(param, param.dtype) for param in scalars if isinstance(param, Param)),
        (),
        functions,
        captures.struct(name if name[0].isupper() else f"{name.capitalize()}Closure"),
        requirements=tuple(itertools.starmap(st.Requirement, unit.requirements.items())),
    )
    return Translation(
        key, name, captures.kinds, captures.parts, captures.names(), ranges, sizes, call, module
    )


def _look_up(
    body: Any, rank: int, target: Target, replaced: Mapping[Path, Any]
) -> tuple[Translation, dict[Path, Any]]:
    python_float = "float64" if target.float64 and target.language.float64_math else "float32"
    key = (rank, "int64" if target.int64 else "int32", python_float)
    for position, known in enumerate(_TRANSLATIONS):
        if known.key == key and (found := capture.read_fields(body, known.kinds, replaced)):
            if position:
                _TRANSLATIONS[:] = [known, *(other for other in _TRANSLATIONS if other is not known)]
            return known, found
    _TRANSLATIONS[:] = [made := _translate(body, key, replaced), *_TRANSLATIONS[:63]]
    return made, capture.read_fields(body, made.kinds, replaced) or {}


@lru_cache(maxsize=128)
def _compile(
    made: Translation, group: int, per_item: int, route: st.Route, target: Target, wide: bool
) -> Compiled:
    *outer, last = made.ranges
    group, per_item = whole(group, "group", 1), whole(per_item, "per_item", 1)
    block = Var(Symbol("group"), alg.ceildiv(last.extent, group * per_item))
    turn, item = Var(Symbol("turn"), alg.index(per_item)), Var(Symbol("item"), alg.index(group))
    at = alg.flat([block, turn, item], [block.extent, turn.extent, item.extent])
    call = st.Evaluate(alg.substitute(made.call, {last.name: at}))
    grid = [
        *(st.GridLoop(var, axis) for var, axis in zip(outer[::-1], st.GROUP_AXES[1:], strict=False)),
        st.GridLoop(block, "group.x"),
    ]
    body = (st.For(turn, st.when(alg.less(at, last.extent), (call,))),)
    comment = f"Each item calls {made.name} {'once' if per_item == 1 else f'{per_item} times'}."
    kernel = st.KernelFunction(
        f"run_{made.name}", (*grid, st.GridLoop(item, "local.x")), body, ((last.name, at),), comment
    )
    return compile_module(replace(made.module, kernels=(kernel,), route=route, wide=wide), target)


class FunctionObject(Problem):
    def __init__(self, shape: Any, body: Any, originals: Originals | None = None) -> None:
        extents = listed(shape)
        if not 1 <= len(extents) <= 3:
            raise LabkitError(f"a range has 1 to 3 dimensions, not {len(extents)}.")
        self.shape = tuple(whole(extent, "the range", 0) for extent in extents)
        self.body = body
        self._originals = originals or Originals()
        self.name = getattr(body, "__name__", type(body).__name__)
        self._of_call: Translation | None = None  # if the last call's replaced fields made another kernel
        self._case: tuple[Trying, Translation, Case] | None = None

    def _translation(self, target: Target) -> Translation:
        return _look_up(self.body, len(self.shape), target, {})[0]

    def _with_replaced(self, target: Target, named: Mapping[str, Any]) -> tuple[Translation, dict[Path, Any]]:
        """The object as it would be with these fields replaced, which may part or join its arrays."""
        made, found = _look_up(self.body, len(self.shape), target, {})
        if not named:
            return made, found
        for name in named.keys() - made.fields.keys():
            raise LabkitError(f"{self.name} has no field {name!r}. {choices(name, made.fields)}")
        given = {capture.variable_at(found, made.fields[name]): x for name, x in named.items()}
        variables = {path: capture.variable_at(found, path) for path in made.parts}
        replaced = {path: given[variable] for path, variable in variables.items() if variable in given}
        arrays = {path: x for path, x in replaced.items() if capture.is_array(found[path])}
        for path, x in arrays.items():
            old = found[path]
            if not capture.is_array(x) or (x.dtype.name, x.ndim) != (old.dtype.name, old.ndim):
                name = next(name for name in named if named[name] is x)
                raise LabkitError(
                    f"{name} must be a {old.dtype} array of {old.ndim} dimension(s), as it is now."
                )
        # The size of a Python int decides whether its arithmetic is guarded.
        ints = {p: int(x) for p, x in replaced.items() if type(found[p]) is int and isinstance(x, Integral)}
        made, found = _look_up(self.body, len(self.shape), target, arrays | ints)
        return made, found | replaced

    def knobs(self, target: Target) -> dict[str, Knob]:
        return _knobs(target)

    def identity(self, target: Target) -> str:
        # Guards are left out: they hold line numbers, which change when a cell is edited elsewhere.
        made = self._translation(target)
        module = made.module.map_bodies(lambda body: st.map_exprs(body, lambda e: alg.rewrite(e, unguarded)))
        own = {function.name: function for function in module.functions}
        module = replace(module, functions=functions_called(made.call, own))
        return hashlib.sha256(show_module(module).encode()).hexdigest()

    def _compiled(self, setting: Setting, target: Target, wide: bool) -> Compiled:
        self.revision = made = self._of_call or self._translation(target)
        return _compile(made, setting["group"], setting["per_item"], setting["route"], target, wide)

    def compiled(self, setting: Setting, target: Target) -> Compiled:
        return self._compiled(setting, target, False)

    def program(self, setting: Setting, target: Target, wide: bool = False) -> Program:
        return self._compiled(setting, target, wide).program

    def _values(self, made: Translation, found: Mapping[Path, Any]) -> dict[str, Any]:
        values = {part.name: found[path] for path, part in made.parts.items()}
        hosted = [array for array in made.module.arrays if isinstance(values[array.buffer.name], np.ndarray)]
        for a, b in itertools.combinations(hosted, 2):
            x, y = values[a.buffer.name], values[b.buffer.name]
            if "inout" in (a.role, b.role) and np.may_share_memory(x, y) and np.shares_memory(x, y):
                raise LabkitError(
                    f"{a.buffer.name} and {b.buffer.name} are different views of the same memory, and one "
                    "is written. "
                    "Capture the whole array and index it, or pass a copy."
                )
        return values | dict(zip(made.range_names, self.shape, strict=True))

    def binder(self, setting: Setting, target: Target) -> Binder:
        def bind(args: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
            if args:
                raise LabkitError(
                    "this kernel runs its function object again. Replace fields by name, or call "
                    "parallel_for."
                )
            made, found = self._with_replaced(target, named)
            self.revision = made
            self._of_call = made if named and made is not self._translation(target) else None
            values = self._values(made, found)
            # The check of an array that is updated starts from what it held before. Looking at one on the
            # device would hold every call up.
            updated = (values[name] for name, only_written in made.written.items() if not only_written)
            self._originals.before_call(array for array in updated if isinstance(array, np.ndarray))
            return values

        return bind

    def result(self, written: list[Any]) -> Any:
        self._originals.after_call()
        return super().result(written)

    def afresh(self) -> Problem:
        return FunctionObject(self.shape, self.body, self._originals)

    def case(self, setting: Setting, target: Target, trying: Trying) -> Case:
        made, found = self._with_replaced(target, trying.inputs)
        if made is not self._translation(target):
            raise LabkitError(
                "inputs= changes which fields hold one array, and that makes another kernel. Set the fields instead."
            )
        if self._case is None or self._case[:2] != (trying, made):
            values = {name: self._originals.of(value) for name, value in self._values(made, found).items()}
            # An array that is only written may still hold an earlier run's results, which would pass for these.
            for name in filter(made.written.get, made.written):
                values[name] = poison(values[name].shape, values[name].dtype, 1).copy()
            coarse = made.key[2] == "float32" or any(part.dtype == "float32" for part in made.parts.values())
            exprs = () if target.language.strict_floats else st.exprs(made.module.everything)
            in_wgsl = [node for e in exprs for node in walk(e)]
            rough = any(is_op(node, *ROUGH_IN_WGSL) for node in in_wgsl)
            meaning = PythonMeaning(
                self.name,
                self.shape,
                lambda held: capture.with_fields(
                    found, {path: held[p.name] for path, p in made.parts.items()}
                ),
                values,
                made.written,
                "float32" if coarse else "float64",
                32 if rough else 1,
                any(is_op(node, "multiply", "divide") and is_float(node.dtype) for node in in_wgsl),
                trying.rtol,
                trying.atol,
            )
            nbytes = sum(values[a.buffer.name].nbytes * (1 + (a.role == "inout")) for a in made.module.arrays)
            self._case = (
                trying,
                made,
                Case(values, meaning.check, self.identity(target) + trying.salt, nbytes=nbytes),
            )
        return self._case[2]


@lru_cache(maxsize=16)
def _knobs(target: Target) -> dict[str, Knob]:
    groups = [n for n in (1, 16, 32, 64, 128, 256, 512, 1024) if n <= target.max_items]
    return {
        "group": knob(groups, default=min(256, groups[-1]) if target.gpu else 1),
        "per_item": knob(1, 2, 4, 8, 16, 64, 256, 1024, default=1 if target.gpu else 256),
        "route": knob(get_args(st.Route)),
    }
