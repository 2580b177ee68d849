"""What a schedule has decided so far, as plain records that cannot be changed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from keyword import iskeyword
from types import MappingProxyType
from typing import Any, Literal

from labkit.errors import ScheduleError, choices
from labkit.frontend.expressions.algorithm import Algorithm, Definition
from labkit.ir import algebra as alg
from labkit.ir import proofs
from labkit.ir.expr import Buffer, Expr, Load, Reduce, Scope, Var, find, is_op, walk
from labkit.ir.proofs import guards_reads
from labkit.ir.reducers import Scan, Scatter, Softmax, guard_and_term
from labkit.ir.stmt import LOCAL_AXES, Route
from labkit.ir.texture import Packing
from labkit.scheduling.loops import Loops

BarrierKind = Literal["full", "split"]
Fetch = Literal["auto", "registers", "bulk"]
MOST_TERMS_WRITTEN_OUT = 8


@dataclass(frozen=True)
class Step:
    method: str
    args: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]

    def __str__(self) -> str:
        parts = list(map(repr, self.args))
        for name, value in self.options:
            is_plain = name.isidentifier() and name.isascii() and not iskeyword(name)
            parts.append(f"{name}={value!r}" if is_plain else f"**{{{name!r}: {value!r}}}")
        return f".{self.method}({', '.join(parts)})"


@dataclass(frozen=True)
class Stage:
    definition: Definition = field(repr=False)
    loops: Loops

    @staticmethod
    def of(definition: Definition) -> Stage:
        """A scatter's loops run over its values, not over its results."""
        body = definition.body
        loops = Loops.over(body.axes if isinstance(body, Scatter) else definition.axes, main_axes(body))
        for name in scan.position.vars if (scan := scan_in(body)) else ():
            loops = loops.changed(name, {"scans": True})
        return Stage(definition, loops)

    @property
    def keeps_order(self) -> bool:
        """Whether its terms must be combined from first to last."""
        body = self.definition.body
        return bool(scan_in(body)) or not all(node.reducer.commutes for node in main_reductions(body))

    @property
    def name(self) -> str:
        return self.definition.buffer.name

    @cached_property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(at.buffer.name for at in find(self.definition.body, Load)))


@dataclass(frozen=True)
class Cache:
    """A tile of `tensor`, held in `scope` during each pass of the loop `at` of `stage`.

    A tile of the kind "compute" is computed in place, and never stored whole. With an `access`, it serves only the
    reads that this names.
    """

    kind: Literal["read", "write", "compute"]
    tensor: str
    scope: Scope | None  # None leaves it to `Plan.scope_of`
    stage: str
    at: str | None
    steps: tuple[int, ...]
    vector: int = 1
    pad: int = 0
    order: tuple[int, ...] | None = None  # () reverses the axes
    swizzle: bool = False
    access: str | None = None

    @property
    def name(self) -> str:
        suffix = "packed" if self.scope == "global" else self.scope
        return self.tensor if self.kind == "compute" else f"{self.tensor}_{suffix}"


@dataclass(frozen=True)
class Pipeline:
    stage: str
    loop: str
    stages: int
    barrier: BarrierKind
    fetch: Fetch
    unroll: bool
    steps: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    algorithm: Algorithm = field(repr=False)
    stages: Mapping[str, Stage]  # producers first
    caches: tuple[Cache, ...] = ()
    pipelines: tuple[Pipeline, ...] = ()
    textures: Mapping[str, Packing] = field(default_factory=dict)
    constants: frozenset[str] = frozenset()  # the inputs that are read through constant memory
    registers: int | None = None
    route: Route = "auto"

    def __post_init__(self) -> None:
        for name in ("stages", "textures"):
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))

    @cached_property
    def buffers(self) -> Mapping[str, Buffer]:
        stages = [stage.definition.buffer for stage in self.stages.values()]
        given = (*self.algorithm.inputs, *self.algorithm.tables)
        return MappingProxyType({buffer.name: buffer for buffer in (*given, *stages)})

    def is_constant(self, name: str) -> bool:
        return name in self.constants or self.buffers[name] in self.algorithm.tables

    @cached_property
    def position(self) -> Mapping[str, int]:
        """Of each buffer, producers first."""
        return {name: n for n, name in enumerate(self.buffers)}

    @cached_property
    def readers(self) -> Mapping[str, list[Stage]]:
        """Of each buffer."""
        found: dict[str, list[Stage]] = {name: [] for name in self.buffers}
        for stage in self.stages.values():
            for name in stage.reads:
                found[name].append(stage)
        return found

    @cached_property
    def attached(self) -> frozenset[str]:
        """The stages that are computed inside another."""
        return frozenset(cache.tensor for cache in self.caches if cache.kind == "compute")

    @property
    def roots(self) -> list[Stage]:
        """The stages that become kernels."""
        return [stage for name, stage in self.stages.items() if name not in self.attached]

    def caches_in(self, stage: str) -> list[Cache]:
        return [cache for cache in self.caches if cache.stage == stage]

    def inside(self, stage: str) -> list[str]:
        """The stage, and those that are computed inside it, at any depth."""
        found = [stage]
        for name in found:
            found += dict.fromkeys(c.tensor for c in self.caches_in(name) if c.kind == "compute")
        return found

    def scope_of(self, cache: Cache) -> Scope:
        """Unless the step says, a tile is local if the group's work-items lie inside its loop, or share it out."""
        if cache.scope:
            return cache.scope
        loops = self.stages[cache.stage].loops
        if self.stages[cache.tensor].loops.instruction:
            return "private"
        inside = loops.loops[loops.names.index(str(cache.at)) + 1 :]
        shared = any(loop.axis in LOCAL_AXES or loop.mode == "tensor_core" for loop in inside)
        bound = [loop for loop in self.stages[cache.tensor].loops if loop.axis]
        return "local" if (not all(loop.reduces for loop in bound) if bound else shared) else "private"

    def loop_names(self, stage: str) -> list[str]:
        """In the form that steps take."""
        prefix = "" if self.algorithm.output_names == (stage,) else f"{stage}."
        return [prefix + loop for loop in self.stages[stage].loops.names]

    def find_loop(self, text: str) -> tuple[Stage, str]:
        """The loop that a step's argument means: "loop" of an output, or "stage.loop"."""
        prefixes = (text[:n] for n in reversed(range(len(text))) if text[n] == ".")
        prefix = next((name for name in prefixes if name in self.stages), None)
        names = self.algorithm.output_names
        outputs = [self.stages[name] for name in names] if prefix is None or len(names) == 1 else []
        owners = [stage for stage in outputs if text in stage.loops.names]
        if len(owners) > 1:
            raise ScheduleError(f"several outputs have a loop {text}. Say which: '{owners[0].name}.{text}'.")
        if owners:
            return owners[0], text
        if prefix is not None:
            return self.stages[prefix], self.stages[prefix].loops[text[len(prefix) + 1 :]].name
        known = [name for stage in reversed(list(self.stages)) for name in self.loop_names(stage)]
        gone = " any more: it was split or fused" if any(text in s.loops.values for s in outputs) else ""
        sums = (node for stage in self.stages.values() for node in find(stage.definition.body, Reduce))
        if not gone and any(axis.name == text for node in sums for axis in node.axes):
            hidden = all(text not in stage.loops.values for stage in self.stages.values())
            gone = " that steps can move, as for any reduction under lk.where" * hidden
        raise ScheduleError(f"there is no loop {text!r}{gone}. {choices(text, known)}")

    def with_loops(self, stage: Stage, loops: Loops, moved: Mapping[str, str] | None = None) -> Plan:
        """What sat at a loop in `moved` follows it."""
        name = stage.name
        new = {(name, old): to for old, to in (moved or {}).items()}
        caches = (replace(c, at=new.get((c.stage, c.at), c.at)) if c.at else c for c in self.caches)
        pipelines = (replace(p, loop=new.get((p.stage, p.loop), p.loop)) for p in self.pipelines)
        stages = {**self.stages, name: Stage(stage.definition, loops)}
        return replace(self, stages=stages, caches=tuple(caches), pipelines=tuple(pipelines))


def main_reductions(body: Expr) -> list[Reduce]:
    """The reductions whose axes are loops of the stage: the outermost, unconditional ones.

    Any other runs as a serial loop where its value is needed.
    """
    found: list[Reduce] = []
    seen, stack = set(), [body]
    while stack:
        node = stack.pop()
        if node in seen or not node.reduces:
            continue
        seen.add(node)
        if isinstance(node, Reduce):
            found.append(node)
        elif not isinstance(node, Scan | Scatter):
            stack += reversed(node.args[:1] if is_op(node, "where") and guards_reads(node) else node.args)
    ends = [(node.axes, node.ragged and guard_and_term(node)[0]) for node in found]
    return [node for node, own in zip(found, ends, strict=True) if own == ends[0]]


def softmax_in(body: Expr) -> Reduce | None:
    return next((node for node in main_reductions(body) if isinstance(node.reducer, Softmax)), None)


def scans_in(body: Expr) -> list[Scan]:
    return [node for node in walk(body, lambda node: node.spans) if isinstance(node, Scan)]


def scan_in(body: Expr) -> Scan | None:
    return next(iter(scans_in(body)), None) if body.spans else None


def is_plain_scan(definition: Definition) -> bool:
    """Whether it has one scan, always needed, which runs along one of its axes: what loops can do in one sweep."""
    scan, *others = scans_in(definition.body)
    _, conditions = next(proofs.guarded(definition.body, lambda node: node is scan))
    rest = alg.replace(definition.body, {scan: scan.start})
    along = scan.position in definition.axes and not scan.position.vars & scan.term.vars
    return along and not (others or conditions or rest.reduces or rest.spans)


def is_short(node: Reduce) -> bool:
    """Whether it has so few terms that it counts as plain arithmetic."""
    return 0 < (alg.fixed(alg.product(axis.extent for axis in node.axes)) or 0) <= MOST_TERMS_WRITTEN_OUT


def main_axes(body: Expr) -> tuple[Var, ...]:
    return next((node.axes for node in main_reductions(body)), ())
