"""An edit's life, without a browser."""

import inspect
import json
from unittest import mock

import numpy as np
import pytest
from examples import doubled, vectorized
from hypothesis import given
from hypothesis import strategies as some
from IPython.core.interactiveshell import InteractiveShell
from panels import control, do, lines, press, regions, shown, type_in

import labkit as lk
from labkit.backends.opencl.build_log import messages_by_line
from labkit.ui import magic
from labkit.ui.controls import place_name

pytestmark = pytest.mark.usefixtures("home")
Y = doubled(1000)
RACY = """__kernel void reverse(__global int *y) {
    __local int tile[GROUP];
    tile[get_local_id(0)] = get_global_id(0);
    y[get_global_id(0)] = tile[GROUP - 1 - get_local_id(0)];
}"""


def widths(width=lk.knob(1, 2, 4)):
    return vectorized(Y, width)


def racy(source=RACY):
    return lk.opencl(source, {"y": np.zeros(8, "int32")}, 8, lambda GROUP: GROUP, {"GROUP": [4, 8]})


def tripled(panel):
    assert "2.0f" in panel.source
    return panel.source.replace("2.0f", "3.0f")


def test_unbuilt_text_never_stands_under_a_verdict():
    panel = lk.lab(widths)
    assert panel.wait().ok
    press(panel, "Edit")
    assert "Correct" in shown(panel, "verdict")
    type_in(panel, tripled(panel))
    assert "Not built" in shown(panel, "verdict") and not shown(panel, "verdict").having("good")
    press(panel, "Re-measure")
    assert panel.wait().status == "wrong"
    press(panel, "Back to generated")
    press(panel, "Edit")
    assert panel.draft == panel.source and panel.wait().ok


def test_an_edit_is_offered_by_the_next_panel_with_the_launch_that_it_began_with():
    first = lk.lab(widths, knobs={"width": 4})
    press(first, "Edit")
    type_in(first, text := f"// mine\n{first.source}")
    first.close()
    panel = lk.lab(widths)
    assert panel.draft == text and "// mine" in shown(panel, "kept") and "mine" not in panel.source
    assert lk.lab(doubled(999)).draft is None
    press(panel, "Restore")
    assert "at width=4" in shown(panel, "verdict") and control(panel, "width")["aria-valuetext"] == "4"
    press(panel, "Build")
    assert panel.wait().status == "ok" and "// mine" in panel.kernel.source


def test_a_new_edit_does_not_replace_an_older_one_and_only_delete_removes_one():
    panel = lk.lab(racy())
    for word in ("one", "two"):
        press(panel, "Edit")
        type_in(panel, f"{RACY} // {word}")
        press(panel, "Back to original")
    panel = lk.lab(racy())
    press(panel, "Delete")
    assert lk.lab(racy()).draft == f"{RACY} // one"
    press(panel, "Delete")
    assert lk.lab(racy()).draft is None


@given(
    some.lists(
        some.tuples(
            some.integers(0, 1),
            some.sampled_from(["type", "type", "Restore", "Back to original", "Delete", "reopen"]),
        ),
        min_size=12,
        max_size=30,
    )
)
def test_two_panels_on_one_kernel_never_destroy_each_others_edits(tmp_path_factory, steps):
    """A text may go only when its own editor, or one that restored it later, moves on; or when it is deleted."""
    with mock.patch.dict("os.environ", LABKIT_HOME=str(tmp_path_factory.mktemp("home"))):
        panels, owed = [lk.lab(racy(), "mali") for _ in range(2)], set()
        for count, (n, step) in enumerate(steps):
            panel = panels[n]
            if step == "reopen":
                panel.close()
                panels[n] = lk.lab(racy(), "mali")
            elif step == "type":
                do(panel, "edit")
                owed.discard(panel.draft)
                type_in(panel, f"{RACY} // {count}")
                owed.add(panel.draft)
            elif control(panel, step):
                owed -= {panel._model.snapshot().kept[0].text} if step == "Delete" else set()
                press(panel, step)
            open_texts = {draft.text for x in panels if (draft := x._model.snapshot().draft)}
            assert owed | open_texts <= {
                draft.text for draft in lk.lab(racy(), "mali")._model.snapshot().kept
            }


def test_text_that_arrives_after_the_editor_has_closed_is_kept():
    panel = lk.lab(widths)
    press(panel, "Edit")
    draft = regions(panel)["code"]["editor"]["draft"]
    panel.set(width=2)
    do(panel, "type", draft=draft | {"text": "late"})
    assert panel.draft == "late" and panel.source == lk.source(widths(2))


def test_an_edit_survives_a_device_that_cannot_run_it(vulkan):
    panel = lk.lab(widths, knobs={"width": 2})
    panel.wait()
    first = panel.kernel.device
    panel.edit(text := tripled(panel))
    press(panel, "Device", value=place_name(lk.build(Y, vulkan).device))
    assert "Choose an OpenCL device" in panel.wait().error and panel.draft == text
    press(panel, "Device", value=place_name(first))
    assert panel.wait().status == "wrong"
    press(panel, "Device", value=place_name(lk.build(Y, vulkan).device))
    press(panel, "Back to generated")
    assert (
        panel.wait().ok and "@compute" in panel.source and panel.knobs == {"width": 2} and panel.draft == text
    )


def test_history_returns_to_an_earlier_edit():
    panel = lk.lab(racy())
    for word in ("one", "two"):
        panel.edit(f"{RACY} // {word}")
        panel.wait()
    press(panel, "edit 1, GROUP=4")
    assert panel.draft.endswith("one") and panel.source.endswith("one") and panel.measurement


def test_the_listing_a_build_error_and_the_sanitizer_count_the_same_lines(oclgrind):
    panel = lk.lab(racy(), view="sanitize")
    panel.wait()
    assert lines(panel) == RACY.split("\n") and lines(panel, "faulty") == RACY.split("\n")[2:4]
    assert "Race at lines 3 and 4" in shown(panel, "view")
    assert "\n  kernel.cl:3: tile[get_local_id(0)]" in repr(lk.sanitize(racy()))
    panel.edit(RACY.replace("[GROUP]", "[GRUOP]"))
    assert "kernel.cl:2:" in panel.wait().error
    assert "GRUOP" in regions(panel)["code"]["editor"]["marks"][2] and "kernel.cl:2:" in shown(panel, "view")


def test_messages_are_found_in_each_drivers_form():
    log = "error: a.cl:3:5: one\na.cl:4:1: warning: two\nb.h:5:1: error: other\n"
    log += "error: a.cl:3:9 <Spelling=a.cl:1:2>: three"
    assert messages_by_line(log, "a.cl") == {3: "error: one\nerror: three", 4: "warning: two"}


@pytest.mark.parametrize("line", ["k **setup", "k, **setup", "k,args=setup['args'], global_size=8"])
def test_the_magics_variable_follows_the_edits_that_are_built(line):
    shell = InteractiveShell()
    magic.register(shell)
    shell.user_ns["setup"] = {"args": {"y": np.zeros(8, "int32")}, "global_size": 8}
    source = "__kernel void fill(__global int *y) { y[get_global_id(0)] = 1; }"
    panel = shell.run_cell_magic("opencl", line, source)
    panel.edit(source.replace("1", "7"))
    assert lk.build(shell.user_ns["k"])()[0] == 7
    press(panel, "Back to original")
    assert lk.build(shell.user_ns["k"])()[0] == 1
    shell.user_ns["k"] = "something else"
    panel.edit(source.replace("1", "8"))
    assert shell.user_ns["k"] == "something else"


def test_the_magic_takes_every_argument_of_lab():
    own = inspect.signature(lk.opencl).parameters
    assert {"x", *magic._FOR_THE_PANEL} == {
        name for name in inspect.signature(lk.lab).parameters if name not in own
    }


def test_format_1_of_a_kept_edit_opens_and_other_files_are_left_alone(home):
    (folder := home / "edits").mkdir(parents=True)
    identity = racy().identity(None)
    owner = {"name": "reverse", "identity": identity, "cell": "", "generated": False}
    kept = {"format": 1, "owner": owner, "id": "1", "text": "kept", "target": "", "knobs": {}, "made": 1.0}
    files = {
        "a": json.dumps(kept),
        "b": json.dumps(kept | {"format": 2, "id": "2", "made": 2.0, "text": ""}),
        "c": "{",
        "d": "[]",
    }
    for name, text in files.items():
        (folder / f"{name}.json").write_text(text)
    panel = lk.lab(racy())
    assert panel.draft == "kept"
    press(panel, "Delete")
    assert sorted(path.stem for path in folder.iterdir()) == ["b", "c", "d"]


def test_with_nowhere_to_save_an_edit_lasts_as_long_as_its_panel_and_that_is_said(home):
    home.mkdir()
    (home / "edits").touch()
    panel = lk.lab(racy())
    panel.edit(f"{RACY} ")
    press(panel, "Back to original")
    assert "Edits cannot be saved" in shown(panel, "verdict") and control(panel, "Restore")
