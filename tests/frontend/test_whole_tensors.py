"""One function is run on numpy's arrays and on tensors, and the two must agree."""

import itertools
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

EVALUATED = int(os.environ.get("LABKIT_EXAMPLES", 50))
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
        shape = [math.prod(x.shape[n] for n in order[a:b]) for a, b in itertools.pairwise(cuts)]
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


def evaluated(out, values):
    """From each stage's expression, with no kernel and none of numpy's own routines."""
    plan = ReferencePlan(algorithm_of(out), values, fuse=True)
    with quietly():
        return Evaluator(plan, values, Plain()).outputs({})[out].value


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
            with pytest.raises(lk.LabkitError, match="numpy has no"):
                function(*declared(arrays, run_time))
            continue
        out = function(*declared(arrays, run_time))
        yield out, {f"x{n}": a for n, a in enumerate(arrays)}, expected, f"seed {seed}\n{out!r}"


@pytest.mark.parametrize("run_time", [False, True], ids=["fixed", "run-time"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_expression_means_what_numpy_computes(family, run_time):
    for out, arrays, expected, context in cases(family, range(EVALUATED), run_time):
        values = arrays | {f"n{e}": e for e in range(7)}
        for ours in (evaluated(out, values), *with_numpy(algorithm_of(out), values)):
            assert_agrees(ours, expected, arrays.values(), context)


@pytest.mark.parametrize("run_time", [False, True], ids=["fixed", "run-time"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_kernel_computes_what_numpy_does(family, run_time):
    first = 1000 + 1000 * run_time
    for out, arrays, expected, context in cases(family, range(first, first + BUILT), run_time):
        assert_agrees(lk.build(out)(**arrays), expected, arrays.values(), context)


def test_a_slice_of_a_fixed_size_is_cut_short_as_numpys_is():
    ends = [None, -9, -5, -2, 0, 1, 5, 9]
    a, x = np.arange(5), lk.tensor("x", 5, "int64")
    for cut in itertools.starmap(slice, itertools.product(ends, ends, [None, 2, 7, -1, -3])):
        np.testing.assert_array_equal(evaluated(x[cut], {"x": a}), a[cut], str(cut))


def test_one_kernel_serves_every_size_that_fits_and_refuses_the_rest():
    def function(x):
        return (x[::2] - x[1::2])[:2].sum() * x.reshape(-1, 3)[::-1]

    kernel = lk.build(function(lk.tensor("x", lk.size("n"))))
    for length in (6, 12, 66):
        np.testing.assert_allclose(kernel(a := data(length)), function(a), atol=1e-6)
    for length, message in [(0, "not cut short"), (8, "cannot be reshaped"), (9, "broadcast")]:
        with pytest.raises(lk.LabkitError, match=message):
            kernel(data(length))


def test_a_graph_of_many_stages_is_right_and_passes_its_check(device):
    def function(x, w, rows):
        normal = (x - np.mean(x, axis=1, keepdims=True)) / x.std(-1)[:, None]
        return np.clip(normal[rows] @ np.transpose(w, axes=(1, 0)), a_min=-1, a_max=None) / x.size

    arrays = [data((6, 16)), data((5, 16), seed=1), np.array([5, -2, 0], "int32")]
    kernel = lk.build(function(*declared(arrays, run_time=False)), device)
    np.testing.assert_allclose(kernel(*arrays), function(*arrays), atol=1e-6)
    assert kernel.measure({"x2": arrays[2]}).status == "ok"


def test_elements_and_whole_tensors_mix():
    x, gain = lk.tensor("x", (3, 4)), lk.scalar("gain")
    scaled, norm = lk.where(x > x[0, 0], lk.exp(x), gain), lk.sqrt((x * x).sum())
    y = lk.compute("y", 4, lambda i: scaled[1, i] / norm + x.max())
    a = data((3, 4))
    expected = np.where(a > a[0, 0], np.exp(a), 3)[1] / np.sqrt((a * a).sum()) + a.max()
    np.testing.assert_allclose(lk.build(lk.maximum(y, 1))(a, 3), np.maximum(expected, 1), rtol=1e-5)


def test_float16_is_averaged_as_float32():
    a = np.linspace(900, 1100, 3000).astype("float16")  # its sum and its squares overflow float16
    x = lk.tensor("x", a.shape, a.dtype)
    np.testing.assert_allclose(evaluated(x.mean(), {"x": a}), a.mean(), rtol=1e-3)
    np.testing.assert_allclose(evaluated(x.std(), {"x": a}), a.astype("float32").std(), rtol=1e-3)


@pytest.mark.parametrize("limits", [(-5, 300), (-5, 100), (7, 300)])
def test_a_limit_beyond_an_integer_type_clips_nothing(limits):
    values = np.uint8([0, 9, 255])
    found = lk.build(lk.tensor("x", 3, "uint8").clip(*limits))(values)
    assert found.dtype == "uint8" and found.tolist() == np.clip(values.astype(int), *limits).tolist()
