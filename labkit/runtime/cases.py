"""What a kernel is checked against, as data that a worker can be sent."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from labkit.runtime.measurement import Measurement
from labkit.runtime.stopping import Stopped, stopping_when

Review = Callable[[Measurement, dict[str, Any]], Measurement]


@dataclass(frozen=True)
class Expected:
    """`tolerance` is the largest error of each element: infinite where anything goes, None for the same bits.

    For an array of structs it has the same fields. `at` gives the indices along each axis that `values`
    covers, if they are a sample. `doubt` says why agreeing with these values proves little, if so.
    """

    values: Any
    tolerance: Any = None
    at: tuple[Any, ...] | None = None
    doubt: str = ""


@dataclass(frozen=True)
class InputSet:
    """One run of a check. `changes` replace arguments of the case, each by a value or a function that makes it.

    A set that is not `binding` can clear a doubt, but cannot make a kernel wrong. `caveat` says how a failure may
    be the inputs' fault; with one, such a set raises a doubt if it fails. A set that is `resized` has arrays of
    other shapes, and is left out if they are refused.
    """

    label: str
    expected: Mapping[str, Expected]
    changes: Mapping[str, Any] = field(default_factory=dict)
    binding: bool = True
    resized: bool = False
    caveat: str = ""


@dataclass(frozen=True)
class Check:
    """The first of `sets` has the inputs that are timed.

    Of the arrays that a kernel is free to write, it must write all of `outputs`, and leave `inputs` as they
    are. A change to one of `unjudged` leaves the verdict in doubt. `review` sees the verdict and every array
    after a run, in the caller's process, and has the last word.
    """

    sets: tuple[InputSet, ...] = (InputSet("", {}),)
    outputs: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    unjudged: tuple[str, ...] = ()
    review: Review | None = None
    reviewed: Mapping[str, Expected] = field(default_factory=dict)  # what `review` expects, for an export
    review_with: Mapping[str, Any] = field(default_factory=dict)  # other arguments for the run that it sees


@dataclass(eq=False)
class Case:
    """One problem's inputs, and how to work out its check."""

    values: dict[str, Any]
    reference: Callable[[], Check] = field(default=Check, repr=False)
    salt: str = ""  # whatever else decides the verdict: the algorithm, the tolerances
    baseline: Callable[[], float | None] | None = (
        None  # times the same work in numpy, unless that takes too long
    )
    flops: float | None = None
    nbytes: float | None = None

    def __post_init__(self) -> None:
        self._check: Check | None = None
        self._working = threading.Lock()

    @property
    def check(self) -> Check:
        with self._working:
            if self._check is None:
                self._check = self.reference()
            return self._check

    def prepare(self, stopped: Callable[[], bool] = bool) -> None:
        """Works the check out, if that is not done yet. Gives up, quietly, once `stopped()`."""
        with suppress(Stopped), stopping_when(stopped):
            _ = self.check

    @cached_property
    def variant(self) -> str:
        """Names the data, and what is expected of it."""
        return digest(self.values, self.salt)

    @cached_property
    def key(self) -> str:
        """Names the inputs in the store. Settings whose data differ only through their knobs are given one."""
        return self.variant

    def portable(self) -> Case:
        """A copy that can be sent to another machine."""
        made = replace(self, reference=Check, baseline=None)
        made._check = self.check
        made.key = self.key
        made.variant = self.variant
        return made

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_working"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _working=threading.Lock())


def digest(values: Mapping[str, Any], salt: str = "") -> str:
    hashed = hashlib.sha256(salt.encode())
    for name in sorted(values):
        data = np.asarray(values[name], order="C")
        hashed.update(f"{name!r} {data.dtype} {data.shape}".encode())
        hashed.update(data.reshape(-1).view("uint8").data if data.dtype != object else repr(data).encode())
    return hashed.hexdigest()
