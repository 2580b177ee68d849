"""A seeded sample of the mutation test. `python tests/mutants.py` runs it in full."""

import random

import mutants


def test_mutants_that_differ_are_caught_and_right_kernels_pass():
    rng = random.Random(0)
    subjects = [*rng.sample(mutants.operators(), 8), *rng.sample(mutants.lessons(), 4)]
    found = list(mutants.outcomes(subjects, 5, threads=2))
    assert {o.status for o in found if o.kind == "none"} == {"ok"}
    differing = [o for o in found if o.differs]
    assert len(differing) >= 20 and {o.kind for o in differing} == set(mutants.CHANGES)
    assert [o for o in differing if o.status != "wrong"] == []
    assert [o for o in found if o.differs is False and o.status == "wrong"] == []
