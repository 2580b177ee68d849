"""One function is run on numpy's arrays and on tensors, and the two must agree."""

import math
import operator
import os
import random
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
from examples import data

import labkit as lk
from labkit.checking.arithmetic import Plain
from labkit.checking.evaluation import Evaluator
from labkit.checking.plan import ReferencePlan
from labkit.checking.reference import with_numpy
from labkit.frontend.expressions.algorithm import algorithm_of

EVALUATED = int(os.environ.get("LABKIT_EXAMPLES", 60))
BUILT = int(os.environ.get("LABKIT_EXAMPLES", 2))
DTYPES = ["bool", "uint8", "int16", "int32", "int64", "float16", "float32", "float32", "float64"]
BINARY = [
    *(getattr(operator, name) for name in "add sub mul truediv floordiv mod and_ or_ xor".split()),
    *(getattr(operator, name) for name in "lt le gt ge eq ne".split()),
    np.maximum,
    np.minimum,
    lambda a, b: a ** abs(b),
    lambda a, b: np.where(a > b, a, b),
    lambda a, b: np.exp(a) - ~(b > 0),
    lambda a, b: -abs(a) * b,
]


def shape_of(rng, least=0, most=4):
    return tuple(rng.choice([1, 2, 3, 4, 5, 6]) for _ in range(rng.randint(least, most)))


def stretching_to(rng, shape):
    return tuple(1 if rng.random() < 0.3 else n for n in shape[rng.randint(0, len(shape)) :])


def array(rng, shape, dtypes=DTYPES):
    return data(shape, rng.choice(dtypes), rng.randrange(1000))


def operators(rng):
    shape, function = shape_of(rng), rng.choice(BINARY)
    arrays = [array(rng, shape), array(rng, stretching_to(rng, shape))]
    if rng.random() < 0.6:
        return function, rng.sample(arrays, 2)
    number = rng.choice([2, 0.5, True, np.float32(1.5), np.int16(3)])
    return rng.choice([lambda x: function(x, number), lambda x: function(number, x)]), arrays[:1]


def conversions(rng):
    shape, dtype = shape_of(rng), rng.choice(["bool", "int16", "int64", "float16", "float64"])
    x, limit = array(rng, shape), array(rng, stretching_to(rng, shape))
    low, high = rng.choice([(0, 2), (None, 0.5), (0.25, None), (3, 1)])
    return rng.choice(
        [
            (lambda x: x.astype(dtype), [x]),
            (lambda x: x.clip(low, high), [x]),
            (lambda x, limit: x.clip(limit, high), [x, limit]),
        ]
    )


def reductions(rng):
    shape, method = shape_of(rng, 1), rng.choice(["sum", "mean", "max", "min", "var", "std"])
    axes = [n - rng.choice([0, len(shape)]) for n in rng.sample(range(len(shape)), len(shape))]
    axis = rng.choice([None, axes[0], tuple(axes[: rng.randint(0, len(axes))])])
    options = {"keepdims": rng.random() < 0.5}
    if method in ("var", "std"):
        options["ddof"] = rng.randint(0, 1)
    return lambda x: getattr(x, method)(axis, **options), [array(rng, shape)]


def products(rng):
    batch, (m, n, depth) = shape_of(rng, 0, 2), shape_of(rng, 3, 3)
    left = rng.choice([(depth,), (*batch, m, depth), (*stretching_to(rng, batch), m, depth)])
    right = rng.choice([(depth,), (*batch, depth, n), (*stretching_to(rng, batch), depth, n)])
    return operator.matmul, [array(rng, left), array(rng, right)]


def reshapes(rng):
    x = array(rng, shape_of(rng))
    order = [n - rng.choice([0, x.ndim]) for n in rng.sample(range(x.ndim), x.ndim)]
    cuts = [0, *sorted(rng.choices(range(x.ndim + 1), k=rng.randint(0, 2))), x.ndim]
    free = rng.randrange(len(cuts))

    def regrouped(x):
        shape = [math.prod(x.shape[n] for n in order[a:b]) for a, b in zip(cuts, cuts[1:], strict=False)]
        return x.reshape([-1 if n == free else extent for n, extent in enumerate(shape)])

    divisor = rng.choice([n for n in range(1, 7) if x.size % n == 0])
    functions = [regrouped, regrouped, lambda x: x.reshape(-1, divisor), lambda x: x.reshape(divisor, -1, 1)]
    return rng.choice([*functions, lambda x: x.transpose(order), lambda x: x.T.ravel()]), [x]


def slice_within(rng, extent):
    """One that numpy does not cut short, so that it suits a run-time size too."""
    low, high = sorted(rng.choices(range(extent), k=2))
    ends = [rng.choice([None, n, n - extent]) for n in (low, high)]
    step = rng.choice([None, 1, 2, 3, -1, -2])
    return slice(*ends[:: -1 if (step or 1) < 0 else 1], step)


def indexing(rng):
    x, picked = array(rng, shape_of(rng, 1)), shape_of(rng, 1, 2)
    key, indices = [], {}
    for n, extent in enumerate(x.shape):
        key.append(rng.choice([slice_within(rng, extent)] * 3 + [rng.randrange(-extent, extent), f"by{n}"]))
        indices[f"by{n}"] = data(stretching_to(rng, picked) or 1, "int32", n) % (2 * extent) - extent
    first, last = sorted(rng.choices(range(x.ndim + 1), k=2))
    key[first:last] = [...] if last < x.ndim or first == last else []
    for _ in range(rng.randint(0, 2)):
        key.insert(rng.randint(0, len(key)), None)
    used = [item for item in key if isinstance(item, str)]

    def function(x, *by):
        return x[tuple(by[used.index(item)] if isinstance(item, str) else item for item in key)]

    return function, [x, *(indices[name] for name in used)]


def einsums(rng):
    extents, batch = dict(zip("ijkAb", shape_of(rng, 5, 5), strict=True)), shape_of(rng, 0, 2)
    dots = rng.random() < 0.4
    terms, arrays = [], []
    for _ in range(rng.randint(1, 4)):
        letters = rng.choices(list(extents), k=rng.randint(0, 3))
        shape = [extents[letter] for letter in letters]
        if dots:
            letters.insert(place := rng.randint(0, len(letters)), "...")
            shape[place:place] = stretching_to(rng, batch)
        terms.append("".join(letters))
        arrays.append(array(rng, shape, ["int16", "int32", "float32", "float32", "float64"]))
    letters = sorted(set("".join(terms)) - {"."})
    result = rng.sample(letters, rng.randint(0, len(letters))) + ["..."] * dots
    subscripts = ",".join(terms) + rng.choice(["", "->" + "".join(rng.sample(result, len(result)))])

    def function(*operands):
        return (np if isinstance(operands[0], np.ndarray) else lk.ops).einsum(subscripts, *operands)

    return function, arrays


FAMILIES = [operators, conversions, reductions, products, reshapes, indexing, einsums]


@contextmanager
def quietly():
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield


def declared(arrays, run_time):
    """With `run_time`, each extent but 1 is a size: n3 stands for 3."""
    return [
        lk.tensor(f"x{n}", [lk.size(f"n{e}") if run_time and e != 1 else e for e in a.shape], a.dtype)
        for n, a in enumerate(arrays)
    ]


def assert_agrees(ours, expected, arrays, context):
    assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype), context
    if expected.dtype.kind != "f":
        return np.testing.assert_array_equal(ours, expected, context)
    tolerance = 5e-3 if any(a.dtype == "float16" for a in (expected, *arrays)) else 1e-4
    np.testing.assert_allclose(ours, expected, tolerance, tolerance, err_msg=context)


def cases(family, seeds, run_time):
    """Each case's tensor, its arrays by name, and numpy's result. What numpy refuses must be refused."""
    for seed in seeds:
        function, arrays = family(random.Random(seed))
        try:
            with quietly():
                expected = np.asarray(function(*arrays))
        except TypeError:
            with pytest.raises((lk.LabkitError, TypeError)):
                function(*declared(arrays, run_time))
            continue
        out = function(*declared(arrays, run_time))
        yield out, {f"x{n}": a for n, a in enumerate(arrays)}, expected, f"seed {seed}\n{out!r}"


@pytest.mark.parametrize("run_time", [False, True], ids=["fixed", "run-time"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_expression_means_what_numpy_computes(family, run_time):
    for out, arrays, expected, context in cases(family, range(EVALUATED), run_time):
        algorithm, values = algorithm_of(out), arrays | {f"n{e}": e for e in range(7)}
        with quietly():
            made = Evaluator(ReferencePlan(algorithm, values, fuse=True), values, Plain()).outputs({})
        for ours in (made[out].value, *with_numpy(algorithm, values)):
            assert_agrees(ours, expected, arrays.values(), context)


@pytest.mark.parametrize("run_time", [False, True], ids=["fixed", "run-time"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_kernel_computes_what_numpy_does(family, run_time):
    first = 1000 + 1000 * run_time
    for out, arrays, expected, context in cases(family, range(first, first + BUILT), run_time):
        assert_agrees(lk.build(out)(**arrays), expected, arrays.values(), context)
