import contextlib
import itertools
import os
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import random_attention
from hypothesis import assume, given
from hypothesis import strategies as st
from random_irregular import irregular
from random_programs import expression, scheduled

import labkit as lk
from labkit.recipes.defaults import complete
from labkit.recipes.library import LibraryRecipe
from labkit.runtime.devices import target_of
from labkit.schedules import Schedule, history

seeds = st.integers(0, 2**32)


def check(seed, device, with_recipe=False, longer=0.4, make=expression):
    rng = random.Random(seed)
    out, inputs, expected = make(rng, longer)
    s = out if with_recipe else scheduled(rng, out, device)
    np.testing.assert_array_equal(
        lk.build(s, device)(**inputs), expected, strict=True, err_msg=f"{out!r}\n{s}"
    )


@pytest.mark.parametrize("make", [expression, irregular])
@given(seeds)
def test_no_schedule_changes_a_result(device, make, seed):
    try:
        check(seed, device, make=make)
    except lk.LabkitError as error:
        assume("lavapipe stops a work-item's loops" not in str(error))  # a limit that only a call meets
        raise


def test_the_random_schedules_reach_every_step_and_long_loops():
    kept, longest = Counter(), []
    for seed in range(140):
        out, inputs, _ = (expression if seed < 100 else irregular)(rng := random.Random(seed))
        kept.update({step.method for step, _ in history(scheduled(rng, out, "nvidia"))[1:]})
        longest.append(max(n for array in inputs.values() for n in array.shape))
    for rng in map(random.Random, range(5)):  # tests/attention runs these
        s = random_attention.scheduled(rng, random_attention.attention(rng, longest=9)[0], "nvidia")
        kept.update({step.method for step, _ in history(s)[1:]})
    steps = [name for name in vars(Schedule) if name[0] != "_" and name not in ("plan", "loops", "nest")]
    least = {
        "compute_at": 20,
        "partial": 15,
        "tensor_core": 10,
        "reduce_across": 15,
        "pipeline": 15,
        "share_long": 2,
    }
    assert {name: kept[name] for name in steps if kept[name] < least.get(name, 5)} == {}, kept
    assert sum(n >= 64 for n in longest) >= 15 and max(longest) > 1024


def test_random_schedules_on_tensor_cores_give_numpys_result(nvidia):
    on_cores = (
        seed for seed in range(1000) if expression(random.Random(seed))[1].get("A", np.ones(1)).dtype == "f2"
    )
    for seed in itertools.islice(on_cores, 20):
        check(seed, nvidia)


@given(seeds)
def test_every_expression_gets_a_working_recipe(device, seed):
    check(seed, device, with_recipe=True, make=irregular if seed % 2 else expression)


@given(seeds)
def test_a_schedule_prints_as_python_that_rebuilds_it(seed):
    rng = random.Random(seed)
    out = (irregular if seed % 2 else expression)(rng)[0]
    s = scheduled(rng, out, "nvidia")
    assert lk.source(eval(str(s), {"lk": lk, "C": out}), "nvidia") == lk.source(s, "nvidia")


def assert_prints_as_it_was_built(x, out, device=None, knobs=None):
    kernel = lk.build(x, device, knobs=knobs)
    again = eval(str(kernel.schedule), {"lk": lk, out.name: out})
    assert lk.source(again, kernel.device) == kernel.source, kernel.schedule


@given(seeds, st.sampled_from([None, "nvidia"]), st.booleans())
def test_a_completed_schedule_prints_as_python_that_rebuilds_it(seed, name, textured):
    rng, target = random.Random(seed), target_of(name)
    out = expression(rng)[0]
    s = scheduled(rng, out, name)
    for stage in s.plan.stages if textured else ():
        with contextlib.suppress(lk.ScheduleError):
            lk.source(s.texture(stage), name)
            s = s.texture(stage)
    for x in (s, LibraryRecipe(out, target).schedule({})):
        printed = str(complete(x, target))
        assert lk.source(eval(printed, {"lk": lk, "C": out}), name) == lk.source(x, name), printed


def test_a_kernel_that_stages_a_texture_prints_its_schedule(device):
    x = lk.tensor("x", (1, 6, 5, 7))
    y = lk.compute("y", x.shape, lambda n, c, h, w: x[n, c, h, w] + 1)
    assert_prints_as_it_was_built(lk.schedule(y).texture("y").split("w", 2), y, device)
    assert_prints_as_it_was_built(y, y, device, {"storage": "texture"})


def test_a_loop_named_like_a_keyword_prints_as_python():
    y = lk.ops.fill(8, 1, name="y")
    s = lk.schedule(y).split("i", 2, into=("for", "in")).bind({"for": "group.x", "in": "local.x"})
    assert_prints_as_it_was_built(s, y)


def test_random_schedules_run_clean_under_oclgrind(oclgrind):
    command = [oclgrind, "--data-races", "--uniform-writes", sys.executable, __file__]
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    run = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": path})
    assert (run.returncode, run.stdout.strip()) == (0, "checked on Oclgrind Simulator"), run.stderr
    assert "Kernel:" not in run.stderr


if __name__ == "__main__":
    for number in range(60):
        make = expression if number < 35 else irregular
        check(number, "oclgrind", with_recipe=number % 5 == 0, longer=0.1, make=make)
    print("checked on", lk.build(lk.ops.fill(1, 0), "oclgrind").device.name)
