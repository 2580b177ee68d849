"""Completes the inputs of a measurement with ordinary, seeded data, and finds which of them are indices."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from labkit.analysis.work import flops
from labkit.checking.plan import ReferencePlan
from labkit.errors import LabkitError, choices
from labkit.frontend.expressions.algorithm import Algorithm
from labkit.frontend.expressions.ragged import NEED_A_TERM
from labkit.ir import algebra as alg
from labkit.ir.dtypes import INDEX, is_integer, itemsize
from labkit.ir.evaluate import evaluate
from labkit.ir.expr import ONE, Buffer, Expr, Load, Op, Param, Reduce, Var, find, is_op, walk
from labkit.ir.program import Array
from labkit.ir.reducers import MOST_PASSES, ends_by_data, guard_and_term
from labkit.ir.target import Target
from labkit.lowering.limits import check_array
from labkit.runtime import binding

# A size that nothing tells is as large as these allow: in elements and bytes of an array, operations, and
# estimated seconds in numpy.
_DEFAULT_ELEMENTS, _DEFAULT_BYTES, _DEFAULT_FLOPS, _DEFAULT_SECONDS = 1 << 18, 8 << 20, 3e8, 0.1
_LEAST_SIZE, _LONG_ROW = 16, 20_001


def _told_sizes(algorithm: Algorithm, given: Mapping[str, Any]) -> dict[str, int | None]:
    """Each size, if it is given or can be read off the given arrays."""
    names = [param.name for param in algorithm.params if param.dtype == INDEX]
    arrays = [Array(buffer.name, buffer.dtype, buffer.shape, "input") for buffer in algorithm.inputs]
    found = binding.read_sizes(names, arrays, given)
    return {name: found.get(name) for name in names}


def _related(algorithm: Algorithm, sizes: dict[str, int], free: list[str]) -> dict[str, int]:
    """With free sizes made larger where a call needs that, as for an array that is read at `i + 1`."""
    for requirement in algorithm.to_schedule.requirements:
        larger = (sizes | {name: sizes[name] + (1 << bits)} for bits in range(24) for name in free)
        sizes = next((one for one in chain([sizes], larger) if evaluate(requirement.test, {}, one)), sizes)
    return sizes


def _sizes(algorithm: Algorithm, given: Mapping[str, Any]) -> dict[str, int]:
    """Those that nothing tells are chosen to make a moderate problem."""
    told = _told_sizes(algorithm, given)
    shapes = [b.shape for b in (*algorithm.inputs, *(stage.buffer for stage in algorithm.stages))]
    rank = max(sum(extent.lo != extent.hi for extent in shape) for shape in shapes)
    usual = round(_DEFAULT_ELEMENTS ** (1 / max(rank, 1)))

    def with_free(size: int) -> dict[str, int]:
        return {name: size if known is None else known for name, known in told.items()}

    @cache
    def burden(size: int) -> float:
        plan = ReferencePlan(algorithm, with_free(size), fuse=False)
        nbytes = max(map(plan.nbytes, algorithm.names))
        work = flops(algorithm, with_free(size))
        return max(nbytes / _DEFAULT_BYTES, work / _DEFAULT_FLOPS, plan.seconds({}) / _DEFAULT_SECONDS)

    # Halving stops where it no longer helps: the work is then in the sizes that are fixed.
    any_free = None in told.values()
    while any_free and usual >= 2 * _LEAST_SIZE and max(burden(usual // 2) / 0.9, 1) < burden(usual):
        usual //= 2
    return _related(algorithm, with_free(usual), [name for name, known in told.items() if known is None])


def awkward_sizes(algorithm: Algorithm, given: Mapping[str, Any], usual: Mapping[str, Any]) -> dict[str, int]:
    """Smaller, odd and unequal values for the sizes that nothing tells. The usual ones are round, and equal."""
    told = _told_sizes(algorithm, given)
    free = [name for name, known in told.items() if known is None]
    sizes = {name: int(usual[name]) for name in told}
    sizes |= {name: max(usual[name] // 16 * 4, 8) + 3 + 6 * number for number, name in enumerate(free)}
    return {name: size for name, size in _related(algorithm, sizes, free).items() if name in free}


def _random(name: str, shape: tuple[int, ...], dtype: str, positive: bool, below: int | None) -> Any:
    rng, kind = np.random.default_rng(zlib.crc32(name.encode())), np.dtype(dtype)
    if kind.kind == "b":
        return rng.integers(0, 2, shape, dtype=np.uint8).astype(bool)
    if kind.kind in "iu":
        limits = np.iinfo(kind)
        low, high = (0, max(below, 1) - 1) if below is not None else (1 if positive else -100, 100)
        return rng.integers(max(low, limits.min), min(high, limits.max), shape, dtype=kind, endpoint=True)
    if kind.kind == "c":
        return (rng.random(shape) + 1j * rng.random(shape)).astype(kind)
    unit = rng.random(shape, dtype=np.float64 if kind.itemsize == 8 else np.float32)
    unit *= 1 if positive else 2
    unit += 0.5 if positive else -1
    return unit.astype(kind, copy=False)


def _behind(algorithm: Algorithm, roots: Iterable[Expr], places: bool = True) -> set[str]:
    """The names of the arrays and scalars that some expressions depend on, through any stages.

    Without `places`, not those that only say where an array is read.
    """
    bodies = {stage.buffer.name: stage.body for stage in algorithm.stages}
    found, seen, stack = set[str](), set[Expr](), list(roots)
    while stack:
        if (node := stack.pop()) in seen:
            continue
        seen.add(node)
        if isinstance(node, Load | Param):
            found.add(name := node.buffer.name if isinstance(node, Load) else node.name)
            stack += [bodies[name]] if name in bodies else []
        if places or not isinstance(node, Load):
            stack += node.args
    return found


def _operations(algorithm: Algorithm, *ops: str) -> list[Expr]:
    return list({node: None for stage in algorithm.stages for node in walk(stage.body) if is_op(node, *ops)})


def _index_tests(algorithm: Algorithm) -> list[Expr]:
    """Each as a `checked` index, though a bin of a histogram may not be negative."""
    runs = (node.args for node in _operations(algorithm, "checked_run"))
    bins = ((start, length) for start, count, _, length in runs if count is ONE)
    return [*_operations(algorithm, "checked"), *(Op("checked", args, INDEX) for args in bins)]


class _Runs(NamedTuple):
    """Of a reduction that data ends: the bound on its extent, the indices that run with it, and the extent."""

    bound: Expr
    indices: list[Expr]
    extent: Expr
    least: int


def _runs(algorithm: Algorithm) -> Iterator[_Runs]:
    for node in (
        node for stage in algorithm.stages for node in find(stage.body, Reduce) if ends_by_data(node)
    ):
        guard, term = guard_and_term(node)
        axis = next((axis for axis in node.axes if axis.name in guard.vars), node.axes[0])
        indices = [at for read in find(term, Load) for at in read.args if alg.slope(at, axis.name) == 1]
        count = next(part for part in alg.terms_of(guard.args[0])[0] if part.reads)
        while is_op(count, "checked_run"):
            count = count.args[1]
        yield _Runs(axis.extent, indices, count, int(node.op in NEED_A_TERM))


def run_data(
    algorithm: Algorithm, sizes: Mapping[str, Any], below: Mapping[str, int], lopsided: bool = False
) -> dict[str, Any]:
    """Row pointers that rise through their array, and lengths and starts that keep a run inside it.

    `below` is from `index_limits`. If `lopsided`, just the pointers, with one long row.
    """
    found: dict[str, Any] = {}
    scalars = [Buffer(p.name, (), p.dtype, "global") for p in algorithm.params if p.dtype != INDEX]
    for bound, indices, count, least in _runs(algorithm):
        starts, room = _behind(algorithm, indices, False), int(evaluate(bound, {}, sizes))
        # A start may be computed, as a sum of lengths.
        computed = any(stage.buffer.name in starts for stage in algorithm.stages)
        names = starts | _behind(algorithm, [count], False)
        for buffer in (b for b in (*algorithm.inputs, *scalars) if b.name in names and is_integer(b.dtype)):
            shape = tuple(max(int(evaluate(extent, {}, sizes)), 0) for extent in buffer.shape)
            rng, size = np.random.default_rng(zlib.crc32(buffer.name.encode())), math.prod(shape)
            most = min(room if room < MOST_PASSES else 100, np.iinfo(buffer.dtype).max)
            most = max(min(most, below.get(buffer.name, MOST_PASSES) - 1), 0)
            if sum(at.buffer is buffer for at in find(count, Load)) > 1:
                spare = max(most - least * (size - 1), 0)
                long = min(spare * 7 // 8, _LONG_ROW) * lopsided
                spare -= long
                made = np.sort(np.r_[0, rng.integers(0, spare + 1, max(size - 2, 0)), spare])[:size]
                made[size // 2 :] += long
                made = np.minimum(made + least * np.arange(size), most).reshape(shape)
            elif lopsided:
                continue
            else:
                most //= max(size, 1) if computed else 2 if starts else 1
                made = rng.integers(least, max(most, least) + 1, shape)
            found.setdefault(buffer.name, np.asarray(made, buffer.dtype)[() if buffer in scalars else ...])
    return found


def _plain_index(checked: Expr) -> str | None:
    """The array whose element is this index, with no arithmetic in between."""
    at = checked.args[0]
    while is_op(at, "cast"):
        at = at.args[0]
    return at.buffer.name if isinstance(at, Load) else None


def index_limits(algorithm: Algorithm, sizes: Mapping[str, Any]) -> dict[str, int]:
    """For each array or scalar that goes into an index, the number that its values should stay below."""
    by_room: dict[int, list[Expr]] = {}
    for node in _index_tests(algorithm):
        last = {v.name: evaluate(v.extent, {}, sizes) - 1 for v in walk(node) if isinstance(v, Var)}
        room = int(evaluate(node.args[1], {}, sizes)) - max(int(evaluate(node.args[0], last, sizes)), 0)
        by_room.setdefault(room, []).append(node.args[0])
    rooms = sorted(by_room, reverse=True)
    return {name: room for room in rooms for name in _behind(algorithm, by_room[room], False)}


def computed_indices(algorithm: Algorithm) -> set[str]:
    """The inputs that arithmetic turns into indices. Our data may then give some that are out of range."""
    inputs = {buffer.name for buffer in algorithm.inputs}
    computed = (node.args[0] for node in _index_tests(algorithm) if _plain_index(node) not in inputs)
    return _behind(algorithm, computed, False) & inputs


def index_makers(algorithm: Algorithm) -> tuple[set[str], set[str]]:
    """The inputs that decide whether indices are in range; and among them, those that just are indices."""
    checks = _index_tests(algorithm)
    computed = [node for node in checks if _plain_index(node) is None]
    plain = {name for node in checks if (name := _plain_index(node))}
    inner = [at for node in checks if node not in computed for at in node.args[0].args]
    # What decides a branch may be what keeps a computed index in range.
    guards = [node.args[0] for node in _operations(algorithm, "where") if set(computed) & set(walk(node))]
    others = _behind(algorithm, [*(node.args[0] for node in computed), *guards])
    others |= _behind(algorithm, [stage.body for stage in algorithm.stages if stage.buffer.name in plain])
    others |= _behind(algorithm, [e for runs in _runs(algorithm) for e in (*runs.indices, runs.extent)])
    return others | plain | _behind(algorithm, inner), plain - others


def inputs_for(algorithm: Algorithm, given: Mapping[str, Any], target: Target) -> dict[str, Any]:
    """Every array, scalar and size. Data that is used as an index is in range, and under a root positive."""
    known = [*(buffer.name for buffer in algorithm.inputs), *(param.name for param in algorithm.params)]
    for name in given.keys() - set(known):
        raise LabkitError(f"inputs= names {name!r}, which is not an input. {choices(name, known)}")
    sizes = _sizes(algorithm, given)
    positive = _behind(
        algorithm, _operations(algorithm, "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "power")
    )
    below = index_limits(algorithm, sizes)
    values: dict[str, Any] = {**sizes, **run_data(algorithm, sizes, below), **given}
    for buffer in (*algorithm.inputs, *algorithm.output_buffers):
        shape = tuple(max(int(evaluate(extent, {}, sizes)), 0) for extent in buffer.shape)
        check_array(buffer.name, math.prod(shape) * itemsize(buffer.dtype), target)
        if buffer in algorithm.inputs and buffer.name not in values:
            data = _random(buffer.name, shape, buffer.dtype, buffer.name in positive, below.get(buffer.name))
            values[buffer.name] = np.asarray(data)
    for param in algorithm.params:
        if param.name not in values:
            values[param.name] = _random(param.name, (1,), param.dtype, True, below.get(param.name))[0]
    return values
