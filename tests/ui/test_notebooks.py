from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
NOTE_PANELS = """
from labkit.ui.panel import Panel
opened = []
Panel.__init__ = lambda self, *a, open=Panel.__init__, **k: open(self, *a, **k) or opened.append(self)
"""
# Waits for every panel, and fails on a verdict or a view that the notebook did not mean to show.
AUDIT = """
for panel in opened:
    result = panel.wait(120)
    assert panel.source and (result is None) == (panel._state.session is None), panel
    assert result is None or result.status == "ok" or "reverse" in panel.source, panel
    assert panel._view().pane.value and "could not be drawn" not in panel._view().pane.value, panel._view().pane.value
"""


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_its_panels_are_right(path, tmp_path, home):
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "commit notebooks without outputs"
    notebook.cells = [
        nbformat.v4.new_code_cell(NOTE_PANELS),
        *notebook.cells,
        nbformat.v4.new_code_cell(AUDIT),
    ]
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    assert "Traceback" not in printed


def test_the_index_links_every_notebook_in_order():
    index = NOTEBOOKS[0].read_text()
    places = [index.index(f"({path.name})") for path in NOTEBOOKS[1:]]
    assert len(places) > 1 and places == sorted(places)
