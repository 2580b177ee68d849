"""The `%%opencl` and `%%exercise` cell magics."""

from __future__ import annotations

import re
from importlib import import_module
from typing import TYPE_CHECKING, Any

from labkit.api import opencl
from labkit.course import Exercise, exercise
from labkit.errors import LabkitError

if TYPE_CHECKING:
    from labkit.ui.model import Model

_FOR_THE_PANEL = ("device", "inputs", "rtol", "atol", "view", "target", "timeout")


def _follow(model: Model, variables: dict[str, Any], name: str) -> None:
    """Until the notebook gives the variable another value."""
    given = held = variables[name]

    def update() -> None:
        nonlocal held
        if variables.get(name) is held:
            shown = model.subject.problem
            variables[name] = held = given if shown is model.original else shown

    model.listeners.append(update)


def register(shell: Any) -> None:
    def run(line: str, cell: str) -> Any:
        """%%opencl [variable] args=..., global_size=..., ...

        The cell is OpenCL C, and the line holds the arguments of `lk.opencl` and `lk.lab`. It opens a
        panel, and stores the kernel in `variable` for `lk.tune` and `lk.build`. The variable follows
        the edits that are built in the panel.
        """
        named = re.match(r"\s*(\w+)(?:\s*,|\s+(?=[\w*])|\s*$)", line)
        try:
            options = eval(f"dict({line[named.end() if named else 0 :]}\n)", {**shell.user_ns, "dict": dict})
        except SyntaxError:
            raise LabkitError(
                "write the line as: %%opencl name args={...}, global_size=(n,), local_size=(64,)"
            ) from None
        for_panel = {key: options.pop(key) for key in _FOR_THE_PANEL if key in options}
        kernel = opencl(f"\n{cell}", **options)  # the magic's own line is line 1 of the cell
        if named:
            shell.user_ns[named[1]] = kernel
        panel = import_module("labkit").lab(kernel, **for_panel)
        if named:
            _follow(panel._model, shell.user_ns, named[1])
        return panel

    def judge(line: str, cell: str) -> Any:
        """%%exercise name

        The cell is OpenCL C, and is judged as an answer. The name is that of a variable that holds an
        `lk.Exercise`, or else of a puzzle of the course.
        """
        name = line.strip().strip("'\"")
        task = held if isinstance(held := shell.user_ns.get(name), Exercise) else exercise(name)
        if not isinstance(task.start, str):
            raise LabkitError(
                f"the answer to {name} is Python, not OpenCL C. Pass it to the exercise's check()."
            )
        return task.check(f"\n{cell}")  # the magic's own line is line 1 of the cell

    shell.register_magic_function(run, "cell", "opencl")
    shell.register_magic_function(judge, "cell", "exercise")
