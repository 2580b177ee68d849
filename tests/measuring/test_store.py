import sqlite3
import subprocess
import sys
from dataclasses import replace

import pytest
from examples import doubled, vectorized
from panels import shown

import labkit as lk
from labkit.api import problem_of
from labkit.measuring.session import Session
from labkit.measuring.store import Key, ResultStore, store
from labkit.problems.base import DEFAULT_CHECK
from labkit.runtime.measurement import Measurement

KEY, RESULT = (
    Key("problem", "inputs", "device", "program"),
    Measurement("ok", 0.5, 0.1, 5, knobs={"x'); DROP TABLE trials; --": 1}),
)
WRITER = """
import sys
from pathlib import Path
from labkit.runtime.measurement import Measurement
from labkit.measuring.store import Key, ResultStore
store = ResultStore(Path(sys.argv[1]))
for n in range(int(sys.argv[2])):
    store.add(Key("p", "i", "d", f"{sys.argv[3]} {n}"), "name", Measurement("ok", 1.0))
    print(n, flush=True)
assert store.trouble is None
"""
# A store as format 1 defines it. Every later release must open this.
FORMAT_1 = """
PRAGMA application_id = 1280002388;
PRAGMA user_version = 1;
CREATE TABLE trials (id INTEGER PRIMARY KEY, made REAL NOT NULL, name TEXT NOT NULL, problem TEXT NOT NULL,
    inputs TEXT NOT NULL, device TEXT NOT NULL, program TEXT NOT NULL, latest INTEGER NOT NULL, seconds REAL,
    measurement TEXT NOT NULL);
INSERT INTO trials VALUES (1, 1798000000.0, 'C', 'problem', 'inputs', 'device', 'program', 1, 0.25,
    '{"status": "ok", "seconds": 0.25, "spread": 0.01, "runs": 5, "error": null, "knobs": {"tile": 8},
      "device": "device", "flops": 10, "nbytes": 20, "transfer_seconds": 0.5,
      "feedback": {"k": {"registers": 32}}, "mismatch": null, "output": ""}');
"""


def test_format_1_opens_whole(tmp_path):
    sqlite3.connect(tmp_path / "s").executescript(FORMAT_1).connection.close()
    (found,) = ResultStore(tmp_path / "s").of_program("program", "device")
    expected = Measurement(
        "ok", 0.25, 0.01, 5, None, {"tile": 8}, "device", 10, 20, 0.5, {"k": {"registers": 32}}
    )
    assert vars(expected).items() <= vars(found).items()
    assert (found.key, found.name, found.made, found.check) == (KEY, "C", 1798000000.0, 1)


def test_the_latest_verdict_counts_and_every_measurement_is_kept(tmp_path):
    for result in (replace(RESULT, seconds=0.1), RESULT, Measurement("interrupted"), Measurement("timeout")):
        ResultStore(tmp_path / "s").add(KEY, "name", result)
    reopened = ResultStore(tmp_path / "s")
    (found,) = reopened.fastest("problem", "device", "inputs", 9)
    assert (found.key, found.seconds, found.knobs) == (KEY, 0.5, RESULT.knobs)
    assert len(reopened.everything()) == 4


@pytest.mark.parametrize("name", [["f", "g"], None, b"f", "\udcff", "a\0b"], ids=ascii)
def test_a_name_that_is_not_text_does_no_damage(tmp_path, name):
    (opened := ResultStore(tmp_path / "s")).add(KEY, name, RESULT)
    assert opened.trouble is None and len(ResultStore(tmp_path / "s").everything()) == 1


def test_a_value_that_cannot_be_stored_is_not_blamed_on_the_file(tmp_path):
    opened = ResultStore(tmp_path / "s")
    for key, result in ((replace(KEY, problem=["f"]), RESULT), (KEY, replace(RESULT, error=object()))):
        with pytest.raises((sqlite3.ProgrammingError, TypeError)):
            opened.add(key, "name", result)
    opened.add(KEY, "name", RESULT)
    assert opened.trouble is None and len(ResultStore(tmp_path / "s").everything()) == 1


def test_a_row_that_cannot_be_read_is_reported_as_damage(tmp_path):
    ResultStore(tmp_path / "s").add(KEY, "name", RESULT)
    sqlite3.connect(tmp_path / "s").executescript("UPDATE trials SET measurement = '{'").connection.close()
    with pytest.warns(UserWarning, match="damaged"):
        assert ResultStore(tmp_path / "s").everything() == []


def test_two_processes_write_at_once(tmp_path):
    writers = [
        subprocess.Popen(
            [sys.executable, "-c", WRITER, tmp_path / "s", "60", name], stdout=subprocess.DEVNULL
        )
        for name in "ab"
    ]
    assert [writer.wait() for writer in writers] == [0, 0] and len(
        ResultStore(tmp_path / "s").everything()
    ) == 120


def test_kill_9_loses_at_most_the_trial_in_flight(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", WRITER, tmp_path / "s", "1000000", "a"], stdout=subprocess.PIPE
    ) as writer:
        reported = [writer.stdout.readline() for _ in range(20)]
        writer.kill()
        reported += writer.stdout.readlines()
    assert len(ResultStore(tmp_path / "s").everything()) - len(reported) in (0, 1)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(b"not a database, but someone's file" * 40), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:4096] + b"\xff" * 16384), "damaged"),
        (
            lambda path: sqlite3.connect(path).execute("PRAGMA user_version = 2").connection.close(),
            "newer labkit",
        ),
    ],
    ids=["foreign", "corrupt", "newer"],
)
def test_an_unusable_store_is_reported_and_left_as_it_is(tmp_path, spoil, cause):
    ResultStore(path := tmp_path / "s").add(KEY, "name", RESULT)
    spoil(path)
    before, reopened = path.read_bytes(), ResultStore(path)
    with pytest.warns(UserWarning, match=cause):
        added = reopened.add(KEY, "name", RESULT)
    assert reopened.of_program("program", "device") == [added] and path.read_bytes() == before


@pytest.mark.parametrize("pragma", ["query_only = 1", "max_page_count = 1"], ids=["read-only", "full"])
def test_a_disk_that_takes_no_writes_loses_nothing_yet(tmp_path, pragma):
    (opened := ResultStore(tmp_path / "s")).add(KEY, "name", RESULT)
    opened._file.execute(f"PRAGMA {pragma}")
    with pytest.warns(UserWarning, match="cannot be saved"):
        opened.add(replace(KEY, program="other"), "name", replace(RESULT, output="x" * 9999))
    assert len(opened.everything()) == 2


def test_the_lab_goes_on_with_nowhere_to_save(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LABKIT_HOME", str(tmp_path / "file" / "home"))
    with pytest.warns(UserWarning, match="cannot be saved"):
        panel = lk.lab(doubled(8))
        assert panel.wait().ok
    assert "cannot be saved" in shown(panel, "verdict")


def test_an_edit_or_a_new_driver_inherits_no_time(home):
    y = doubled(64)

    def recipe(width=lk.knob(1, 4)):
        return vectorized(y, width)

    device = lk.build(recipe, knobs={"width": 4}).device
    assert lk.build(recipe, knobs={"width": 4}).measure().ok and len(store().everything()) == 1
    assert lk.build(recipe).knobs == {"width": 4}
    assert lk.build(recipe, replace(device, driver="newer")).knobs == {"width": 1}
    assert lk.build(lambda width=lk.knob(1, 4): vectorized(y, 2 * width)).knobs == {"width": 1}


def test_one_recipes_times_do_not_crowd_out_anothers(home):
    y = doubled(64)

    def recipe(width=lk.knob(1, 4)):
        return vectorized(y, width)

    kernel = lk.build(recipe, knobs={"width": 4})
    assert kernel.measure().ok
    library = Session(problem_of(y), kernel.device, DEFAULT_CHECK)
    job = library.job(lk.build(y).knobs)
    for n in range(50):
        library.record(replace(job, key=replace(job.key, program=str(n))), Measurement("ok", 1e-12))
    assert lk.build(recipe).knobs == {"width": 4}


@pytest.mark.filterwarnings("error")
def test_a_knob_or_a_tolerance_may_be_infinite(home):
    x = lk.tensor("x", 8)

    def clamped(most=lk.knob(float("inf"), 0.5)):
        return lk.schedule(lk.compute("y", 8, lambda i: lk.minimum(x[i], most)))

    assert [lk.build(clamped).measure(rtol=r).status for r in (None, float("inf"))] == ["ok", "inconclusive"]
    assert [m.status for m in lk.tune(clamped).trials] == ["ok", "ok"]
