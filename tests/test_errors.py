"""A fault in labkit is never reported as a refusal of the user's kernel."""

import numpy as np
import pytest
from examples import doubled, vectorized

import labkit as lk
from labkit.lowering.passes import vectorize
from labkit.measuring import archive

Y = doubled(64)


def widths(width=lk.knob(1, 4)):
    return vectorized(Y, width)


@pytest.fixture
def bug(monkeypatch):
    """Vectorizing four lanes now fails inside labkit."""
    monkeypatch.setattr(vectorize, "LANEWISE", None)


def test_the_panel_shows_an_internal_error_with_its_traceback(bug, home):
    found = lk.lab(widths, knobs={"width": 4}).wait()
    assert found.status == "internal error" and "fault in labkit" in found.error
    assert "vectorize.py" in found.output


def test_a_study_goes_on_past_an_internal_error_and_says_so(bug, home):
    with pytest.warns(UserWarning, match="fault in labkit"):
        study = lk.tune(widths, repeats=1)
    assert ([m.knobs for m in study.trials], [m.status for m in study.dropped]) == (
        [{"width": 1}],
        ["internal error"],
    )
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="fault in labkit"):
        lk.tune(lambda width=lk.knob(4, 8): widths(width))


def test_looking_for_a_stored_setting_does_not_hide_an_internal_error(home, monkeypatch):
    lk.tune(widths, repeats=1)
    monkeypatch.setattr(archive, "program_key", None)
    with pytest.raises(TypeError, match="not callable"):
        lk.build(widths)


@pytest.mark.parametrize(
    "recipe",
    [
        lambda n=lk.knob(0): vectorized(Y, 4 // n),
        lambda n=lk.knob(3): vectorized(Y, np.arange(8).reshape(n, -1).size),
        lambda n=lk.knob(0): lk.compute("y", 8, lambda i: i + 1 // n),
    ],
    ids=["its own line", "inside numpy", "in a function that labkit calls"],
)
def test_an_error_in_the_users_recipe_is_a_refusal(recipe):
    found = lk.lab(recipe).wait()
    assert found.status == "refused" and "Error: " in found.error
