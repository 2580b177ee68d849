"""Further runs of a hand-written kernel, where the user's own inputs would let a fault pass."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from labkit.checking import untraced
from labkit.checking.doubts import magnitudes, typical, with_doubt
from labkit.checking.patterns import ends
from labkit.checking.stated import StatedResults
from labkit.ir.dtypes import is_float
from labkit.runtime.cases import Expected, InputSet
from labkit.runtime.comparison import is_uniform, poison, wrong_elements

_LOOKED_AT = 1 << 14


def _spoiled(values: Any) -> Any:
    """Contents that are wrong everywhere. Integers stay close, in case they are indices."""
    if values.dtype.kind in "biu":
        return values ^ values.dtype.type(1)
    return poison(values.shape, values.dtype, 1)


def against_prefilled(run: InputSet, values: Mapping[str, Any], outputs: Iterable[str]) -> list[InputSet]:
    """The run, doubted where an array holds its answer beforehand; then runs that may clear that.

    An array that is one value throughout, beside one that tells, is taken to be meant to stay: an error flag.
    """
    judged = [name for name in run.expected if name not in outputs and values[name].size]
    blind = [name for name in judged if not wrong_elements(values[name], run.expected[name]).any()]
    if len(blind) < len(run.expected):
        blind = [name for name in blind if not is_uniform(values[name])]
    doubt = (
        "{0} held the expected values before the kernel ran, and the kernel does not write them all when it holds "
        "others. Start {0} from other contents."
    )
    doubted = {name: replace(run.expected[name], doubt=doubt.format(name)) for name in blind}
    again = [
        InputSet(f"wrong values in {name}", {name: run.expected[name]}, {name: _spoiled(values[name])}, False)
        for name in blind
    ]
    return [replace(run, expected={**run.expected, **doubted}), *again]


def _sharpened(expected: Expected, inputs: Iterable[Any], dtype: Any) -> Expected | None:
    """A tolerance that tells each value from its neighbours and from the inputs; None if `expected`'s does."""
    values = expected.values
    if not is_float(values.dtype) or values.size < 2:
        return None
    tolerance, finite = np.broadcast_to(expected.tolerance, values.shape), values[np.isfinite(values)]
    if not finite.size or np.ptp(finite) < 64 * typical(tolerance):  # all one value, but for rounding
        return None
    at = np.unravel_index(np.random.default_rng(0).integers(0, values.size, _LOOKED_AT), values.shape)
    others = [values[(*at[:axis], at[axis] - 1, *at[axis + 1 :])] for axis in range(values.ndim)]
    others += [array.reshape(values.shape)[at] for array in inputs if array.size == values.size]
    steps = [magnitudes(other - values[at]) for other in others]

    def tells(share: float) -> bool:
        return all(8 * (step > 2 * share * tolerance[at]).sum() >= (step > 0).sum() for step in steps)

    share = next((4.0**-n for n in range(8) if tells(4.0**-n)), 0)
    rounding = magnitudes(np.spacing(values.astype(dtype))) / 2
    return None if share == 1 else Expected(values, np.fmax(share * tolerance, rounding))


def against_smooth(timed: InputSet, stated: StatedResults, outputs: Iterable[str]) -> list[InputSet]:
    """The timed run, doubted where a neighbour's value would pass or the answer is there; then runs to clear that."""
    inputs, values = stated.inputs.values(), stated.values
    sharp = {n: _sharpened(e, inputs, values[n].dtype) for n, e in timed.expected.items() if not e.doubt}
    smooth = {name: expected for name, expected in sharp.items() if expected}
    rest = {name: expected for name, expected in timed.expected.items() if name not in smooth}
    first, *again = against_prefilled(replace(timed, expected=rest), values, outputs)
    if not smooth:
        return [first, *again]
    doubt = (
        "{} meets the usual tolerance, but a neighbour's value, or an input's, would too; and it misses a finer "
        "one. Look for a wrong index. If there is none, use rougher data, or pass rtol= and atol=."
    )
    doubted = {name: replace(timed.expected[name], doubt=doubt.format(name)) for name in smooth}
    again += against_prefilled(InputSet("a finer tolerance", smooth, binding=False), values, outputs)
    rng = np.random.default_rng(0)
    mixed = {name: rng.permuted(untraced.coarsened(array)) for name, array in stated.inputs.items()}
    rough = {}
    for name, wanted in stated.on(mixed).items():
        if name in smooth:
            usual = Expected(wanted, untraced.near(wanted, values[name].dtype))
            expected = with_doubt(name, _sharpened(usual, (), values[name].dtype) or usual)
            if name in outputs or wrong_elements(mixed.get(name, values[name]), expected).any():
                rough[name] = expected
    again += [InputSet("your inputs rounded and shuffled", rough, mixed, False)] if rough else []
    return [replace(first, expected={**first.expected, **doubted}), *again]


def on_exact_inputs(stated: StatedResults) -> Iterator[InputSet]:
    """A long sum hides a lost term in its rounding, but not on a few round values.

    Rounding keeps zeros, signs, order and symmetry, on which a kernel may rely.
    """
    if sums := stated.long_sums():
        changes = {name: untraced.coarsened(array) for name, array in stated.inputs.items()}
        inputs, exact = list(changes.values()), {}
        for name, wanted in stated.on(changes).items():
            if name in sums and (step := untraced.exact_step(inputs, wanted, stated.values[name].dtype)):
                exact[name] = Expected(wanted, step / 2)
        if exact:
            yield InputSet("your inputs rounded so that sums are exact", exact, changes)


def _has_structure(array: Any) -> bool:
    """Whether it is sparse, a mask, sorted or symmetric. A kernel may then rely on that."""
    row = array.reshape(-1, array.shape[-1])[0]
    ordered = row.size > 8 and ((row[1:] >= row[:-1]).all() or (row[1:] <= row[:-1]).all())
    mirrored = any(np.array_equal(array, other) for other in (np.flip(array), *[array.T] * (array.ndim > 1)))
    return not is_uniform(array) and bool(ordered or mirrored or np.count_nonzero(array) < 0.99 * array.size)


def _hides_an_end(timed: InputSet, stated: StatedResults, name: str) -> bool:
    """Whether the first or last elements along some axis of an input could be lost unnoticed."""
    array = stated.inputs[name]
    for place in (*ends(array, 0), *ends(array, -1)):
        lost = array.copy()
        lost[place] = 0
        results = stated.on({name: lost})
        if any(not wrong_elements(found, timed.expected[n]).any() for n, found in results.items()):
            return True
    return False


def _ends_only(array: Any, scale: int, larger: int) -> Any:
    """Zeros, but for `scale` times a power of two at the `larger` end of each axis, and half that at the other."""
    made, top = np.zeros_like(array), scale * 2.0 ** math.floor(math.log2(typical(array) or 1))
    for end, value in ((-1 - larger, top / 2), (larger, top)):
        for place in ends(array, end):
            made[place] = value
    return made


def on_ends_alone(timed: InputSet, stated: StatedResults) -> Iterator[InputSet]:
    """Shows a reduction that starts late or stops short, where the user's inputs would not."""
    sums = stated.long_sums()
    terms = {n: array for n, array in stated.inputs.items() if n not in stated.wanted and array.size > 1}
    if not (sums and terms and stated.takes_everything()) or any(map(_has_structure, terms.values())):
        return
    if not _hides_an_end(timed, stated, max(terms, key=lambda name: terms[name].size)):
        return
    of_zeros = stated.on({name: np.zeros_like(array) for name, array in terms.items()})
    # Only where zeros add nothing, so that there is next to nothing to round.
    names = [n for n, w in of_zeros.items() if n in sums and (not w.any() or (w == stated.values[n]).all())]
    signs = [sign for sign in (1, -1) if names and all((sign * array > 0).any() for array in terms.values())]
    caveat = (
        "Your own inputs would hide a lost first or last element. If instead the kernel relies on something "
        "about them, give expect as arrays."
    )
    for sign, larger in itertools.product(signs, (-1, 0)):
        # Each at its own scale, or a difference would cancel them.
        changes = {name: _ends_only(terms[name], sign * (2 * n + 1), larger) for n, name in enumerate(terms)}
        found = {
            name: Expected(wanted, (magnitudes(wanted) + typical(wanted)) / 32)
            for name, wanted in stated.on(changes).items()
            if name in names and np.isfinite(wanted).all() and typical(wanted) > 2**-32 * typical(sums[name])
        }
        if found:
            yield InputSet("zeros in all but the ends of your inputs", found, changes, False, caveat=caveat)
