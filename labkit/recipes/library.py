"""The library's recipe for any expression: fuse what is cheap to fuse, then give each stage its pattern."""

from __future__ import annotations

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from labkit.ir.target import Target
from labkit.recipes import contraction, elementwise, reduction
from labkit.recipes.base import Pattern, StageSteps
from labkit.recipes.fusion import fused
from labkit.schedules import Schedule
from labkit.scheduling.knobs import Knob, knob, strict
from labkit.scheduling.plan import main_reductions

_OFF_AT_ZERO = ("stages", "parts")  # knobs whose lists turn them off at 1
_STORAGE_HELP = "Keep the arrays in buffers, or in images. A texel holds four channels, and is read whole."


def _patterns(s: Schedule, target: Target) -> dict[str, Pattern]:
    patterns: dict[str, Pattern] = {}
    absorbed: set[str] = set()
    for name, stage in reversed(list(s.plan.stages.items())):
        if name in absorbed or any(extent.hi == 0 for extent in (loop.var.extent for loop in stage.loops)):
            continue
        if found := contraction.recognise(stage):
            patterns[name] = contraction.pattern(s, name, found, target)
            absorbed |= contraction.fusable(s, name, found, target)
        elif main_reductions(stage.definition.body):
            patterns[name] = reduction.pattern(s, name, target)
        elif members := reduction.row_members(s, name):
            patterns[name] = reduction.fused_rows(s, name, members, target)
            absorbed.update(members)
        else:
            patterns[name] = elementwise.pattern(s, name, target)
    return patterns


def _image_like(s: Schedule, target: Target) -> list[str]:
    """The arrays that the buffer/texture switch moves: activations of four or five axes."""
    plan = s.plan
    if not target.max_image[0] or any(stage.definition.body.reduces for stage in plan.stages.values()):
        return []
    floats = {name: b for name, b in plan.buffers.items() if b.dtype in ("float32", "float16")}
    return [name for name, b in floats.items() if len(b.shape) in (4, 5)]


def recipe_for(outputs: Any, target: Target) -> Callable[..., Schedule]:
    """A function from knobs to a schedule. The last stage's knobs have plain names; others carry their
    stage's.
    """
    start = fused(outputs)
    patterns = _patterns(start, target)
    labels: dict[str, dict[str, str]] = {}
    knobs: dict[str, Knob] = {}
    for n, (name, pattern) in enumerate(patterns.items()):
        prefix = "" if n == 0 else f"{name}_" if name.isidentifier() else f"stage{n}_"
        labels[name] = {own: prefix + own for own in pattern.knobs}
        knobs |= {prefix + own: strict(k, own in _OFF_AT_ZERO) for own, k in pattern.knobs.items()}
    if images := _image_like(start, target):
        knobs["storage"] = strict(knob("buffer", "texture", help=_STORAGE_HELP))

    def recipe(**chosen: Any) -> Schedule:
        setting, s = {name: chosen.get(name, k.default) for name, k in knobs.items()}, start
        if setting.get("storage") == "texture":
            for name in images:
                s = s.texture(name)
            return s
        for name, pattern in patterns.items():
            steps = StageSteps(s, name)
            pattern.apply(steps, **{own: setting[label] for own, label in labels[name].items()})
            s = steps.s
        return s

    parameters = [Parameter(name, Parameter.KEYWORD_ONLY, default=k) for name, k in knobs.items()]
    recipe.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return recipe
