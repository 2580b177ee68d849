"""The views that explain a kernel from its IR. A view costs nothing until it is opened."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from labkit.analysis import tiles
from labkit.analysis.accesses import Access
from labkit.analysis.advice import Finding
from labkit.analysis.explanation import Explanation
from labkit.backends.opencl.target import NAMED
from labkit.backends.registry import BACKENDS
from labkit.compiler import Compiled
from labkit.errors import LabkitError, ignoring_refusals
from labkit.ir.printer import show, show_module
from labkit.ir.symbol import label_of
from labkit.lowering.order import PASSES
from labkit.schedules import history
from labkit.scheduling.knobs import describe
from labkit.ui import markup, plots
from labkit.ui.state import State

if TYPE_CHECKING:
    from labkit.ui.panel import Panel


def row(*children: Any) -> Any:
    return widgets.HBox(children).add_class("lk-row")


class View:
    """`draw` gives the markup for a state. It runs on the background thread."""

    measures = False  # whether it shows measurements, and so is drawn again when one arrives

    def __init__(self, panel: Panel) -> None:
        self.panel, self.pane = panel, markup.Pane(self.picked)
        self.controls = row(*self.make_controls())
        self.widget = widgets.VBox([self.controls, self.pane])

    def make_controls(self) -> list[Any]:
        return []

    def watched(self, control: Any) -> Any:
        control.observe(lambda _: self.panel._redraw(), "value")
        return control

    def picked(self, number: int) -> None:
        """Something in the markup was clicked."""

    def draw(self, state: State) -> str:
        raise NotImplementedError


class Explaining(View):
    """A view that can also explain the same schedule on a GPU that one does not have."""

    def make_controls(self) -> list[Any]:
        options = [("this device", ""), *((name, name) for name in NAMED)]
        self.other = self.watched(
            widgets.Dropdown(options=options, value=self.panel._explain_for, description="Explain for")
        )
        return [self.other]

    def compiled(self, state: State, **changes: Any) -> Compiled:
        setting, target = state.setting | changes, NAMED.get(self.other.value, state.target)
        return state.problem.retargeted(setting, state.target, target)


class Advice(Explaining):
    measures = True

    def _knob_to_try(self, state: State, found: Finding) -> str:
        for change in state.problem.nearby(state.setting, state.target):
            with ignoring_refusals():
                after = Explanation(self.compiled(state, **change)).findings
                if all(other.slowdown < found.slowdown / 1.2 for other in after):
                    return f" Try {describe(change)}."
        return ""

    def draw(self, state: State) -> str:
        measured = state.measurement.feedback if state.measurement and not self.other.value else None
        found = Explanation(self.compiled(state), measured).findings
        tips = [self._knob_to_try(state, found[0]), "", ""] if found else []
        boxes = ""
        for n, (f, tip) in enumerate(zip(found, tips, strict=False), 1):
            title = f"{n}. {f.cause.capitalize()}: an estimated {f.slowdown:.1f} × slower"
            boxes += markup.finding(title, f.evidence, f.advice + tip)
        return boxes or markup.paragraph(
            "Nothing stands out in this schedule. Tuning may still find a faster one."
        )


def _cost(a: Access, gpu: bool) -> str:
    if not gpu:
        return "" if a.stride is None else f"{a.stride:,} B"
    if a.scope == "local":
        return f"{a.waste:.0f}-way conflict" if a.waste > 1 else "no conflict"
    return "cached in 2-d" if a.scope == "texture" else f"{a.transactions} sectors, ideal {a.ideal}"


class Memory(Explaining):
    def draw(self, state: State) -> str:
        compiled = self.compiled(state)
        alike: dict[object, Access] = {}  # a pipeline makes the same access before its loop and in it
        for a in (a for a in Explanation(compiled).accesses if a.count):
            key = a.kernel, a.name, a.kind, a.lanes, a.transactions, a.ideal, a.exact
            earlier = alike.get(key)
            alike[key] = (
                replace(a, count=a.count + earlier.count, reuse=a.reuse + earlier.reuse) if earlier else a
            )
        accesses = list(alike.values())
        gpu, rows = compiled.target.gpu, []
        for a in accesses:
            count, width = f"{'' if a.exact else '≈ '}{a.count:,}", f"{a.lanes * a.element_bytes} B"
            reuse = f"{a.reuse:,.{0 if a.reuse >= 10 else 1}f} ×"
            rows.append((f"{a.kind} {a.name}", count, width, _cost(a, gpu), reuse))
        head = ("Access", "Elements", "Width", "A warp's request" if gpu else "Innermost step", "Reuse")
        drawn = markup.table(head, rows)
        if gpu and accesses:
            worst = sorted(accesses, key=lambda a: -a.waste)[:6]
            drawn += markup.picture(plots.addresses(worst), "Addresses that neighbouring work-items touch")
        note = "From the IR. ≈ marks an estimate; run-time sizes count as 1,024."
        return drawn + markup.paragraph(note, muted=True)


class Tiles(View):
    def make_controls(self) -> list[Any]:
        self.sliders = [self.watched(widgets.IntSlider(0, 0, 0, continuous_update=False)) for _ in range(3)]
        return self.sliders

    def draw(self, state: State) -> str:
        compiled = state.problem.compiled(state.setting, state.target)
        kernel = tiles.main_kernel(compiled)
        counts = list(tiles.group_counts(kernel).items()) if kernel else []
        for n, slider in enumerate(self.sliders):
            slider.layout.display = None if n < len(counts) and counts[n][1] > 1 else "none"
            if n < len(counts):
                slider.description, slider.max = label_of(counts[n][0]), max(counts[n][1] - 1, 0)
        group = {name: slider.value for (name, _), slider in zip(counts, self.sliders, strict=False)}
        if found := tiles.footprints(compiled, group):
            return markup.picture(plots.tiles(found[:6]), "The elements that one group touches")
        return markup.paragraph("This group touches nothing.")


class Steps(View):
    def make_controls(self) -> list[Any]:
        self.slider = self.watched(widgets.IntSlider(0, 0, 0, description="Step"))
        return [self.slider]

    def picked(self, number: int) -> None:
        self.slider.value = number

    def draw(self, state: State) -> str:
        compiled = state.problem.compiled(state.setting, state.target)
        chain = history(compiled.schedule) if compiled.schedule else []
        passes = [name for name in compiled.trace if name != "nest" or not chain]
        labels = [str(step or "the algorithm") for step, _ in chain] + [f"lowering: {x}" for x in passes]
        self.slider.max = len(labels) - 1

        def text(n: int) -> str:
            if n >= len(chain) - 1:
                return show_module(compiled.trace[passes[n - len(chain)] if n >= len(chain) else "nest"])
            try:
                return chain[n][1].nest()
            except LabkitError as error:
                return f"# Not yet a whole schedule: {error}"

        n = self.slider.value
        steps = [*(number - 1 if number else None for number in range(len(chain))), *[None] * len(passes)]
        now, before = text(n), text(n - 1) if n else ""
        hint = "Point at a step to light its source lines."
        if own := PASSES.get(passes[n - len(chain)] if n >= len(chain) else ""):
            hint = f"This pass runs {own.needs}."
        note = markup.paragraph("This changes nothing in the loops. " * (now == before) + hint, muted=True)
        return markup.step_list(labels, steps, n) + note + markup.code(now, "python", before)


class Arguments(View):
    def draw(self, state: State) -> str:
        program = state.problem.program(state.setting, state.target)
        total = (
            f"Scalars take {program.scalar_bytes} B. This target passes up to {state.target.direct_bytes} B "
            "directly."
        )
        launches = [
            (
                x.kernel or "the kernel",
                *(" × ".join(map(show, n or ())) or "any" for n in (x.global_size, x.local_size)),
            )
            for x in program.launches
        ]
        return (
            markup.table(("Name", "Type", "Offset", "Size", "Route"), program.argument_table())
            + (markup.paragraph(total, muted=True) if program.scalar_bytes else "")
            + markup.table(("Launch", "Global size", "Group"), launches)
        )


class OtherTarget(View):
    """The same schedule in the other language, or for another GPU, beside the panel's source."""

    def make_controls(self) -> list[Any]:
        options = ["the other language", *NAMED]
        self.other = self.watched(
            widgets.Dropdown(options=options, value=self.panel._explain_for or options[0], description="Show")
        )
        return [self.other]

    def draw(self, state: State) -> str:
        other = next(backend for backend in BACKENDS if backend.language != state.target.language)
        target = NAMED.get(self.other.value) or other.adapt(state.target)
        program = state.problem.retargeted(state.setting, state.target, target).program
        return markup.code(program.source, program.language.lexer)
