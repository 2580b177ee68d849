"""What a setting that was made for one target means on another."""

from labkit.ir.target import Target
from labkit.problems.base import Problem
from labkit.scheduling.knobs import Setting


def carried_over(problem: Problem, setting: Setting, own: Target, other: Target) -> Setting:
    """A knob that was left at its default takes the other target's. So do all, if that has other knobs."""
    old, new = problem.knobs(own), problem.knobs(other)
    moved = {name: value for name, value in setting.items() if value != old[name].default}
    return {name: knob.default for name, knob in new.items()} | (moved if old.keys() == new.keys() else {})
