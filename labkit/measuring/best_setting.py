"""Chooses the stored setting that `build` takes, and checks it again where its verdict no longer holds."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

from labkit.backends.driver import Device
from labkit.errors import LabkitError, ignoring_refusals
from labkit.measuring.archive import ProblemRecords, standing_fault
from labkit.measuring.session import Session
from labkit.measuring.store import Record
from labkit.measuring.verdicts import CHECK, is_remembered, is_verdict
from labkit.problems.base import DEFAULT_CHECK, CheckOptions, Problem
from labkit.problems.handwritten import Handwritten
from labkit.scheduling.knobs import Setting, describe, settle

_MOST_DOUBTFUL = 3  # after this many settings that the check cannot judge, no more are measured


def _checks_of(archive: ProblemRecords, setting: Setting, earlier: Record | None) -> list[Record]:
    """The checks of a setting, newest first, after one more if none of them speaks for today's kernel."""
    problem, checks = archive.problem, archive.checks(setting)
    # The check of a hand-written kernel is the user's, and it or the arguments may have changed since.
    user_checks = isinstance(problem, Handwritten) and bool(problem.expect is not None or problem.verify)
    if any(map(is_verdict, checks)) and not user_checks:
        return checks
    last = checks[0] if checks else earlier
    options = CheckOptions.of(None, last.rtol, last.atol) if last else DEFAULT_CHECK
    session = Session(problem, archive.device, options)
    # With no inputs of its own, or a failing `expect`, it stays unchecked.
    with ignoring_refusals():
        job = session.job(setting)
        if not any(found.key.inputs == job.key.inputs and is_remembered(found) for found in checks):
            session.measure(job.unranked("checked"))
    return archive.checks(setting)


def _best_not_wrong(
    archive: ProblemRecords, candidates: Iterable[tuple[Setting, Record | None]]
) -> Setting | None:
    """The first that is known to be right; else the first that is not known to be wrong."""
    doubtful: list[Setting] = []
    for setting, earlier in candidates:
        if len(doubtful) < _MOST_DOUBTFUL:
            checks = _checks_of(archive, setting, earlier)
        elif earlier and earlier.check == CHECK and earlier.status == "ok":
            checks = archive.checks(setting)
        else:
            continue
        if standing_fault(checks) or not archive.can_compile(setting):
            continue
        if any(found.status == "ok" for found in checks):
            return setting
        if "wrong" not in archive.old_faults(setting):
            doubtful.append(setting)
    return next(iter(doubtful), None)


def best_stored(problem: Problem, device: Device) -> Setting | None:
    """The best setting that is known to be right, and never a wrong one. None leaves it to the defaults."""
    archive = ProblemRecords(problem, device)
    if all(len(knob.values) == 1 for knob in archive.knobs.values()):
        return None
    if best := _best_not_wrong(archive, ((found.knobs, found) for found in archive.contenders())):
        return best
    default = settle(archive.knobs)
    if standing_fault(archive.checks(default)) or archive.old_faults(default):
        # The fault may have been that of a tolerance or an `expect` which is no longer asked for.
        with ignoring_refusals():
            session = Session(problem, device, DEFAULT_CHECK)
            session.recall_or_measure(session.job(default).unranked("checked"))
    checks = archive.checks(default)
    fault = standing_fault(checks)
    suspect = "wrong" in archive.old_faults(default) and not any(found.status == "ok" for found in checks)
    if not fault and not suspect:
        return None
    nearby = (default | change for change in problem.nearby(default, device._target))
    if best := _best_not_wrong(archive, ((setting, None) for setting in nearby)):
        return best
    for found in archive.contenders():
        # Everything failed once, and this has passed since: what a corrected `expect` with new data leaves.
        failure = standing_fault(archive.checks(found.knobs))
        if failure and found.status == "ok" and found.made > failure.made:
            warnings.warn(
                f"{problem.name}({describe(found.knobs)}) passed its latest check, but like every setting "
                f"tried it failed an earlier one, on other inputs: {failure.error}",
                stacklevel=4,
            )
            return found.knobs
    if not fault:
        return None
    raise LabkitError(
        f"every setting of {problem.name} that was tried is known to be wrong. With {describe(default)}: "
        f"{fault.error} Correct the kernel or its check, or pass knobs= to build a setting all the same."
    )
