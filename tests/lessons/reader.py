"""Does what a lesson tells its reader to do, inside the notebook's own kernel, once its cells have run.

Notebook NN has its checks in `lesson_NN.py`, each a function that takes a `Reader`. The docstring of a `try_`
function is one item under "Try", word for word. That of a `says_` function is a quotation from the prose.
"""

import ast
import inspect
import re
from contextlib import contextmanager
from importlib import import_module

import labkit as lk


def plain(text):
    return " ".join(text.split())


def module_of(number):
    return import_module(f"lessons.lesson_{number}")


def checks_of(number, *prefixes):
    return {name: check for name, check in vars(module_of(number)).items() if name.startswith(prefixes)}


def accesses(x, name, kind="read", **knobs):
    """Those to one array, on an NVIDIA GPU."""
    found = [a for a in lk.explain(x, "nvidia", knobs=knobs).accesses if (a.name, a.kind) == (name, kind)]
    assert found, f"there is no {kind} of {name}"
    return found


def findings(x, inputs=None):
    """Those for an NVIDIA GPU, by their cause."""
    return {found.cause: found for found in lk.explain(x, "nvidia", inputs=inputs).findings}


def waste(x, name, kind="read", **knobs):
    """Sectors or bank cycles of the worst request, for each that is needed."""
    return max(a.transactions / a.ideal for a in accesses(x, name, kind, **knobs))


def fetches(x, name, **knobs):
    return sum(a.reuse for a in accesses(x, name, **knobs))


def block_after(source, opening):
    """The lines that are indented under the first that holds `opening`."""
    lines = source.splitlines()
    start = next(n for n, line in enumerate(lines) if opening in line)
    indents = [len(line) - len(line.lstrip()) for line in lines]
    end = next(n for n in range(start + 1, len(lines)) if indents[n] <= indents[start])
    return "\n".join(lines[start + 1 : end])


class Reader:
    """The notebook's variables are its attributes. `panels` are those opened so far, in order."""

    def __init__(self, shell, cells, panels, audit):
        self.panels = panels
        self._shell = shell
        self._cells = cells
        self._audit = audit
        self._told = ""

    def __getattr__(self, name):
        return self._shell.user_ns[name]

    def follow(self, number, name):
        check = checks_of(number, name)[name]
        self._told = plain(inspect.getdoc(check))
        with self._undone():
            check(self)

    @contextmanager
    def _undone(self):
        """Each item starts from the notebook as it was run."""
        names, cells = dict(self._shell.user_ns), list(self._cells)
        settings = [panel.knobs for panel in self.panels]
        try:
            yield
        finally:
            self._shell.user_ns.update(names)
            self._cells = cells
            while len(self.panels) > len(settings):
                self.panels.pop().close()
            for panel, setting in zip(self.panels, settings, strict=True):
                if panel.knobs != setting:
                    panel.set(**setting)

    def quoted(self, *pieces):
        """Code that a check types must be code that the lesson gives."""
        missing = [piece for piece in pieces if f"`{piece}`" not in self._told]
        assert not missing, f"the text does not quote {missing}"
        return pieces[-1]

    def _execute(self, code):
        code = self._shell.transform_cell(code) if code.startswith("%%") else code
        name = self._shell.compile.cache(code)  # a function object's source is looked up by this name
        *statements, last = ast.parse(code).body
        shows = isinstance(last, ast.Expr)
        module = ast.Module(statements if shows else [*statements, last], [])
        exec(compile(module, name, "exec"), self._shell.user_ns)
        return eval(compile(ast.Expression(last.value), name, "eval"), self._shell.user_ns) if shows else None

    def _cell_with(self, text):
        (found,) = (n for n, cell in enumerate(self._cells) if text in cell)
        return found

    def cell(self, text):
        """The source of the cell that holds `text`."""
        return self._cells[self._cell_with(text)]

    def run(self, code):
        """Types code into a new cell, and gives what that shows."""
        return self._execute(self.quoted(code))

    def rerun(self, text):
        """Runs the cell that holds `text` again."""
        return self._execute(self.cell(text))

    def change(self, old, new, beside=None):
        """Edits the one place that holds `old`, and runs its cell."""
        number = self._cell_with(beside or old)
        assert self._cells[number].count(old) == 1
        self._cells[number] = self._cells[number].replace(old, self.quoted(new))
        return self._execute(self._cells[number])

    def add_above(self, text, line):
        """Adds a line above the one that starts with `text`, indented as that is, and runs its cell."""
        number, line = self._cell_with(text), self.quoted(line)
        place = rf"(?m)^( *)(?={re.escape(text)})"
        self._cells[number] = re.sub(
            place, lambda found: f"{found[1]}{line}\n{found[1]}", self._cells[number]
        )
        return self._execute(self._cells[number])

    def delete_lines(self, text, beside=None):
        number = self._cell_with(beside or text)
        self.quoted(text)
        self._cells[number] = "\n".join(line for line in self._cells[number].split("\n") if text not in line)
        return self._execute(self._cells[number])

    def look_at(self, view, x, **options):
        """Opens a view, which must be drawn."""
        assert f"**{view.capitalize()}**" in self._told
        self._audit(lk.lab(x, view=view, **options))

    @staticmethod
    def right(panel, **knobs):
        """Moves knobs, requires the verdict "ok", and gives the source."""
        panel.set(**knobs)
        result = panel.wait(120)
        assert result.status == "ok", result
        return panel.source
