"""What a schedule has decided so far, as plain records."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from keyword import iskeyword
from typing import Any

from labkit.frontend.expressions.algorithm import Algorithm, Definition
from labkit.ir.expr import Buffer, Expr, Load, Reduce, find, is_op
from labkit.ir.texture import Packing
from labkit.scheduling.loops import Loops


@dataclass(frozen=True)
class Step:
    method: str
    args: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]

    def __str__(self) -> str:
        def keyword(name: str, value: Any) -> str:
            return (
                f"{name}={value!r}"
                if name.isidentifier() and name.isascii() and not iskeyword(name)
                else f"**{{{name!r}: {value!r}}}"
            )

        return f".{self.method}({', '.join([*map(repr, self.args), *(keyword(*item) for item in self.options)])})"


@dataclass(frozen=True)
class Stage:
    definition: Definition
    loops: Loops

    @staticmethod
    def of(definition: Definition) -> Stage:
        found = main_reductions(definition.body)
        return Stage(definition, Loops.over(definition.axes, found[0].axes if found else ()))

    @property
    def name(self) -> str:
        return self.definition.buffer.name

    @cached_property
    def reads(self) -> list[str]:
        return list(dict.fromkeys(at.buffer.name for at in find(self.definition.body, Load)))


@dataclass(frozen=True)
class Cache:
    """A tile of `tensor`, held in `scope` during each pass of the loop `at` of `stage`.

    `kind` is read, write, or compute (the tile is computed in place, and never stored whole).
    """

    kind: str
    tensor: str
    scope: str | None
    stage: str
    at: str | None
    steps: tuple[int, ...]
    vector: int = 1
    pad: int = 0
    order: tuple[int, ...] | None = None  # () reverses the axes
    swizzle: bool = False

    @property
    def name(self) -> str:
        suffix = "packed" if self.scope == "global" else self.scope
        return self.tensor if self.kind == "compute" else f"{self.tensor}_{suffix}"


@dataclass(frozen=True)
class Pipeline:
    stage: str
    loop: str
    stages: int
    barrier: str
    fetch: str
    unroll: bool
    steps: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    algorithm: Algorithm
    stages: Mapping[str, Stage]  # producers first
    caches: tuple[Cache, ...] = ()
    pipelines: tuple[Pipeline, ...] = ()
    textures: Mapping[str, Packing] = field(default_factory=dict)
    registers: int | None = None
    route: str = "auto"

    @cached_property
    def buffers(self) -> dict[str, Buffer]:
        stages = [stage.definition.buffer for stage in self.stages.values()]
        return {buffer.name: buffer for buffer in (*self.algorithm.inputs, *stages)}

    @cached_property
    def position(self) -> dict[str, int]:
        """Of each buffer, producers first."""
        return {name: n for n, name in enumerate(self.buffers)}

    @cached_property
    def readers(self) -> dict[str, list[Stage]]:
        """Of each buffer."""
        found: dict[str, list[Stage]] = {name: [] for name in self.buffers}
        for stage in self.stages.values():
            for name in stage.reads:
                found[name].append(stage)
        return found

    @cached_property
    def attached(self) -> set[str]:
        return {cache.tensor for cache in self.caches if cache.kind == "compute"}

    @property
    def roots(self) -> list[Stage]:
        """The stages that become kernels."""
        return [stage for name, stage in self.stages.items() if name not in self.attached]

    def caches_in(self, stage: str) -> list[Cache]:
        return [cache for cache in self.caches if cache.stage == stage]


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
        else:
            stack += reversed(node.args[:1] if is_op(node, "where") and guards_reads(node) else node.args)
    return [node for node in found if node.axes == found[0].axes]


def guards_reads(choice: Expr) -> bool:
    """Whether a `where` may be what keeps the reads in its branches in range."""
    test = choice.args[0]
    on_floats = is_op(test, "less", "less_equal", "equal", "not_equal") and "float" in test.args[0].dtype
    return not (on_floats and test.reads) or choice.checks
