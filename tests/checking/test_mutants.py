"""A seeded sample of the mutation test. `python tests/mutants.py 50` runs it in full."""

import random

import mutants


def test_mutants_that_differ_are_caught_and_right_kernels_pass():
    chosen = random.Random(0).sample(mutants.subjects(), 12)
    found = [outcome for subject in chosen for outcome in mutants.outcomes_of(*subject, 5)]
    differing = [outcome for outcome in found if outcome.differs]
    assert len(differing) >= 20 and {outcome.kind for outcome in differing} == set(mutants.CHANGES)
    assert all(outcome.status == "ok" for outcome in found if outcome.kind == "none")
    # A mutant that races, or reads what it has not set, goes wrong only by luck.
    assert len(mutants.surprises(found)) <= 1, mutants.surprises(found)
