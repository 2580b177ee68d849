"""A tensor expression, with a fixed schedule, the user's recipe, or the library's."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from labkit.analysis.work import flops, traffic
from labkit.checking.inputs import inputs_for
from labkit.checking.reference import check_for, time_numpy
from labkit.compiler import Compiled, compile_schedule
from labkit.errors import LabkitError, ignoring_refusals
from labkit.frontend.expressions.algorithm import Algorithm, algorithm_of
from labkit.frontend.expressions.tensors import Tensor
from labkit.ir.expr import Const, Expr, Load, Op, Param, Reduce, Sum, Var, walk
from labkit.ir.program import Program
from labkit.ir.target import Language, Target
from labkit.problems.base import Binder, CheckOptions, Problem, by_position
from labkit.recipes.library import recipe_for
from labkit.runtime.cases import Case
from labkit.schedules import Schedule, schedule
from labkit.scheduling.knobs import Knob, Setting, knobs_of, settle


def _label(node: Expr, hashed: Callable[[Expr], str]) -> object:
    match node:
        case Const():
            return node.value.tobytes() if hasattr(node.value, "tobytes") else node.value
        case Var():
            return node.name, hashed(node.extent)
        case Param():
            return node.name
        case Sum():
            return node.factors, node.offset
        case Load():
            return node.buffer.name
        case Reduce():
            return node.op, [hashed(axis) for axis in node.axes]
    return node.op if isinstance(node, Op) else None


@lru_cache(maxsize=64)
def fingerprint(algorithm: Algorithm) -> str:
    """The same for equal algorithms, in any process."""
    done: dict[Expr, str] = {}

    def hashed(root: Expr) -> str:
        for node in walk(root, lambda node: node not in done):
            parts = (type(node).__name__, node.dtype, _label(node, hashed), [done[arg] for arg in node.args])
            done[node] = hashlib.sha256(repr(parts).encode()).hexdigest()
        return done[root]

    inputs = [(b.name, b.dtype, [hashed(n) for n in b.shape]) for b in algorithm.inputs]
    stages = [(s.buffer.name, [hashed(e) for e in (*s.axes, s.body)]) for s in algorithm.stages]
    return hashlib.sha256(repr((sorted(inputs), stages, algorithm.output_names)).encode()).hexdigest()


class Expression(Problem):
    def __init__(self, x: Any) -> None:
        self._given = x
        self._listed = isinstance(x, list | tuple)
        self._recipes: dict[Target, Callable[..., Any]] = {}
        self._cases: dict[tuple[str, CheckOptions, Language], Case] = {}
        self._compile = lru_cache(maxsize=64)(self._compile_uncached)
        self._schedule = lru_cache(maxsize=64)(self._schedule_uncached)
        if callable(x):
            self.name = getattr(x, "__name__", "recipe")
        else:
            algorithm = x.plan.algorithm if isinstance(x, Schedule) else algorithm_of(x)
            self.name = ", ".join(algorithm.output_names)

    def _recipe(self, target: Target) -> Callable[..., Any]:
        x = self._given
        if target not in self._recipes:
            self._recipes[target] = (
                x if callable(x) else (lambda: x) if isinstance(x, Schedule) else recipe_for(x, target)
            )
        return self._recipes[target]

    def knobs(self, target: Target) -> dict[str, Knob]:
        return knobs_of(self._recipe(target))

    def _schedule_uncached(self, setting: tuple[tuple[str, Any], ...], target: Target) -> Schedule:
        made = self._recipe(target)(**dict(setting))
        # The knobs may choose an algorithm, which the library schedules.
        if isinstance(made, Tensor | list | tuple):
            made = recipe_for(made, target)()
        if not isinstance(made, Schedule):
            raise LabkitError(
                f"{self.name} returned {type(made).__name__}. A recipe must return lk.schedule(...) with "
                "its steps."
            )
        return made

    def schedule(self, setting: Setting, target: Target) -> Schedule:
        return self._schedule(tuple(setting.items()), target)

    def algorithm(self, setting: Setting, target: Target) -> Algorithm:
        fixed = not callable(self._given) and not isinstance(self._given, Schedule)
        return (schedule(self._given) if fixed else self.schedule(setting, target)).plan.algorithm

    def identity(self, target: Target) -> str:
        with ignoring_refusals():  # the default setting may be an impossible one
            return fingerprint(self.algorithm(settle(self.knobs(target)), target))
        return f"recipe {self.name}"

    def _compile_uncached(self, setting: tuple[tuple[str, Any], ...], target: Target, wide: bool) -> Compiled:
        return compile_schedule(self._schedule(setting, target), target, wide)

    def compiled(self, setting: Setting, target: Target) -> Compiled:
        return self._compile(tuple(setting.items()), target, False)

    def retargeted(self, setting: Setting, own: Target, other: Target) -> Compiled:
        if own == other:
            return self.compiled(setting, own)
        return compile_schedule(self.schedule(setting, own), other)

    def _program_on(self, setting: Setting, own: Target, other: Target) -> Program:
        return self.retargeted(setting, own, other).program

    def program(self, setting: Setting, target: Target, wide: bool = False) -> Program:
        return self._compile(tuple(setting.items()), target, wide).program

    def case(self, setting: Setting, target: Target, options: CheckOptions) -> Case:
        algorithm = self.algorithm(setting, target)
        key = fingerprint(algorithm), options, target.language
        if key not in self._cases:
            values = inputs_for(algorithm, options.inputs, target)
            self._cases = dict(list(self._cases.items())[-1:])
            check = partial(check_for, algorithm, values, options.inputs, target, options.rtol, options.atol)
            with_numpy = partial(time_numpy, algorithm, values)
            work = flops(algorithm, values), traffic(algorithm, values)
            self._cases[key] = Case(values, check, f"{key[0]} {options.salt}", with_numpy, *work)
        return self._cases[key]

    def binder(self, setting: Setting, target: Target) -> Binder:
        algorithm = self.algorithm(setting, target)
        known = {*algorithm.order, *algorithm.output_names, *(p.name for p in algorithm.params)}
        return by_position(algorithm.order, known)

    def result(self, written: list[Any]) -> Any:
        return tuple(written) if self._listed else super().result(written)
