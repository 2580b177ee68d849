"""Runs each notebook, and then everything that it tells its reader to try. See `tests/lessons/reader.py`."""

import ast
import base64
import inspect
import os
import re
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import nbformat
import pytest
from lessons.reader import checks_of, module_of, plain
from nbclient import NotebookClient

import labkit as lk

TESTS = Path(__file__).parents[1]
NOTEBOOKS = sorted((TESTS.parent / "notebooks").glob("*.ipynb"))
each_lesson = pytest.mark.parametrize("path", NOTEBOOKS[1:], ids=lambda path: path.stem)

NOTE_PANELS = """
from labkit.ui.panel import Panel
opened = []
Panel.__init__ = lambda self, *a, open=Panel.__init__, **k: open(self, *a, **k) or opened.append(self)
import labkit as lk
compared = {}
def compare(named, inputs=None, compare=lk.compare):
    compared.update({label: (each, inputs) for label, each in named.items()})
    return compare(named, inputs=inputs)
lk.compare = compare
"""
# Waits for every panel, and fails on a verdict, a view or a bar that the notebook did not mean to show.
AUDIT = """
import sys
sys.path.append({tests!r})
from panels import shown

def audit(panel):
    result = panel.wait(120)
    assert panel.source and (result is None) == (not panel._model.subject.runs), panel
    assert result is None or result.status == "ok" or "reverse" in panel.source, panel
    view = shown(panel, "view")
    assert view.having("drawing")[0]["text"] and "could not be drawn" not in view, view.text

for each in opened:
    audit(each)
for label, (each, inputs) in compared.items():
    if "tensor cores" not in label or any("NVIDIA" in str(device) for device in lk.devices()):
        assert lk.build(each).measure(inputs, repeats=1).status == "ok", label
"""
WAIT_AFTER_EACH_CELL = """
get_ipython().events.register("post_run_cell", lambda _: [panel.wait(120) for panel in opened])
"""
READER = """
from lessons.reader import Reader
reader = Reader(get_ipython(), {cells!r}, opened, audit)
"""


def sources(path, kind):
    return [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == kind]


def python_cells(path):
    return [cell for cell in sources(path, "code") if not cell.startswith("%%")]


def calls(cell, names):
    """Of methods or attributes with one of these names."""
    found = (node for node in ast.walk(ast.parse(cell)) if isinstance(node, ast.Call))
    return [call for call in found if getattr(call.func, "attr", None) in names]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_does_what_it_says(path, tmp_path, home, request):
    notebook, number = nbformat.read(path, 4), path.name[:2]
    assert not any(cell.get("outputs") for cell in notebook.cells), "commit notebooks without outputs"
    before, after = NOTE_PANELS, [AUDIT.format(tests=str(TESTS))]
    if path != NOTEBOOKS[0]:
        for fixture in getattr(module_of(number), "NEEDS", ()):
            request.getfixturevalue(fixture)
        if getattr(module_of(number), "WAITS_FOR_PANELS", False):
            before += WAIT_AFTER_EACH_CELL
        after.append(READER.format(cells=sources(path, "code")))
        after += [f"reader.follow({number!r}, {name!r})" for name in checks_of(number, "says_", "try_")]
    notebook.cells = [
        nbformat.v4.new_code_cell(before),
        *notebook.cells,
        *map(nbformat.v4.new_code_cell, after),
    ]
    resources = {"metadata": {"path": tmp_path}}
    environment = os.environ | {"POCL_MAX_WORK_GROUP_SIZE": "256"}  # the limit of Apple's and AMD's GPUs
    NotebookClient(notebook, timeout=300, resources=resources, allow_errors=True).execute(env=environment)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    errors = [line for output in outputs for line in output.get("traceback", ())]
    if errors:
        pytest.fail(re.sub(r"\x1b\[[\d;]*m", "", "\n".join(errors)), pytrace=False)
    assert "Traceback" not in "".join(output.get("text", "") for output in outputs)


@each_lesson
def test_each_thing_to_try_has_a_check_in_its_own_words(path):
    sections = re.findall(r"^## Try\n(.*?)(?=\n\n|\Z)", "\n\n".join(sources(path, "markdown")), re.M | re.S)
    items = [plain(item) for section in sections for item in re.split(r"(?m)^- ", section) if item]
    assert items and items == [plain(check.__doc__) for check in checks_of(path.name[:2], "try_").values()]


@each_lesson
def test_what_a_check_quotes_is_still_in_the_prose(path):
    prose = plain(" ".join(sources(path, "markdown")))
    quotations = [plain(check.__doc__) for check in checks_of(path.name[:2], "says_").values()]
    assert [quotation for quotation in quotations if quotation not in prose] == []


@each_lesson
def test_a_schedule_has_one_step_to_a_line_and_says_why(path):
    methods = inspect.getmembers(type(lk.schedule(lk.ops.fill(1, 0))), inspect.isfunction)
    steps = {name for name, method in methods if method.__annotations__.get("return") == "Schedule"}
    assert {"split", "pipeline"} <= steps
    for cell in python_cells(path):
        for number, count in Counter(call.func.end_lineno for call in calls(cell, steps)).items():
            line = cell.split("\n")[number - 1]
            assert count == 1 and "  # " in line, line


@each_lesson
def test_every_knob_says_what_it_does(path):
    for cell in python_cells(path):
        for call in calls(cell, {"knob"}):
            helps = [keyword.value.value for keyword in call.keywords if keyword.arg == "help"]
            assert helps and 0 < len(helps[0].partition(". ")[0]) <= 40, ast.unparse(call)


def test_the_first_lesson_has_a_picture_of_groups_items_and_lanes():
    """It is a data URI, since JupyterLab does not show an SVG attachment."""
    (encoded,) = re.findall(r"data:image/svg\+xml;base64,(\S+)", "\n".join(sources(NOTEBOOKS[1], "markdown")))
    words = " ".join(ElementTree.fromstring(base64.b64decode(encoded)).itertext())
    assert all(word in words for word in ("work-groups", "work-items", "lanes", "prefers-color-scheme: dark"))


def test_the_index_lists_each_lesson_once_and_next_follows_its_path():
    links = r"\[[^]]+\]\(\d\d-[\w-]+\.ipynb\)"
    sections = re.split(r"(?m)^#+ ", "\n".join(sources(NOTEBOOKS[0], "markdown")))
    paths = [re.findall(rf"(?m)^\| \d+ \| ({links})", section) for section in sections]
    following = {link: path[n + 1 : n + 2] for path in paths for n, link in enumerate(path)}
    assert sum(map(len, paths)) == len(NOTEBOOKS) - 1
    for path in NOTEBOOKS[1:]:
        first, *_, last = sources(path, "markdown")
        title = first.partition("\n")[0].removeprefix("# ")
        assert re.findall(rf"Next: ({links})", last) == following[f"[{title}]({path.name})"], path.name
