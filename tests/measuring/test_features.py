"""What a GPU can do beyond what it reports is tried once, and only what works is used."""

import json
from dataclasses import replace

import pytest

import labkit as lk
from labkit.measuring import features
from labkit.runtime.devices import NAMED, pick


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("LABKIT_HOME", str(tmp_path))
    monkeypatch.setattr(features, "_known", {})
    return tmp_path


def test_a_device_that_fails_every_trial_keeps_its_target_and_is_tried_once(home, monkeypatch):
    cpu = next(device for device in lk.devices() if device.kind == "cpu" and device.api == "OpenCL")
    posing = replace(cpu, _target=replace(NAMED["nvidia"], ptx=90))
    assert features.tried_out(posing)._target == posing._target
    assert list(json.loads((home / "features.json").read_text()).values()) == [{}]
    features._known.clear()
    monkeypatch.setattr(features, "_try_out", pytest.fail)
    assert features.tried_out(posing)._target == posing._target


@pytest.mark.parametrize("text", ["", "[1]", '{"other": 1', '{"other": {"wgmma": true}}'])
def test_a_record_that_is_damaged_or_another_devices_is_not_believed(home, monkeypatch, text):
    (home / "features.json").write_text(text)
    monkeypatch.setattr(features, "_try_out", lambda device: ({"bulk_copies": True}, True))
    target = features.tried_out(replace(pick(), _target=replace(NAMED["nvidia"], ptx=90)))._target
    assert (target.wgmma, target.bulk_copies) == (False, True)


def test_an_outcome_that_a_busy_device_may_have_caused_is_not_written_down(home, monkeypatch):
    monkeypatch.setattr(features, "_try_out", lambda device: ({}, False))
    features.tried_out(replace(pick(), _target=NAMED["nvidia"]))
    assert not (home / "features.json").exists()


def test_a_hopper_gpu_passes_every_trial(home, hopper):
    target = lk.build(lk.ops.fill(1, 0), hopper).device._target
    assert (target.wgmma, target.bulk_copies, target.most_local_bytes) == (True, True, 224 * 1024)
