import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from random_programs import expression, scheduled

import labkit as lk

seeds = st.integers(0, 2**32)


def check(seed, device, with_recipe=False):
    rng = random.Random(seed)
    out, inputs, expected = expression(rng)
    s = out if with_recipe else scheduled(rng, out, device)
    np.testing.assert_array_equal(
        lk.build(s, device)(**inputs), expected, strict=True, err_msg=f"{out!r}\n{s}"
    )


@given(seeds)
def test_no_schedule_changes_a_result(device, seed):
    check(seed, device)


@given(seeds)
def test_every_expression_gets_a_working_recipe(device, seed):
    check(seed, device, with_recipe=True)


@given(seeds)
def test_a_schedule_prints_as_python_that_rebuilds_it(seed):
    rng = random.Random(seed)
    out = expression(rng)[0]
    s = scheduled(rng, out, "nvidia")
    assert lk.source(eval(str(s), {"lk": lk, "C": out}), "nvidia") == lk.source(s, "nvidia")


def test_random_schedules_run_clean_under_oclgrind(oclgrind):
    command = [oclgrind, "--data-races", "--uniform-writes", sys.executable, __file__]
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    run = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": path})
    assert (run.returncode, run.stdout.strip()) == (0, "checked on Oclgrind Simulator"), run.stderr
    assert "Kernel:" not in run.stderr


if __name__ == "__main__":
    for number in range(40):
        check(number, "oclgrind", with_recipe=number % 5 == 0)
    print("checked on", lk.build(lk.ops.fill(1, 0), "oclgrind").device.name)
