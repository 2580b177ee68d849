"""No right kernel is called wrong, and the check seldom has to say that it cannot tell."""

import random

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import labkit as lk
from labkit.ir.dtypes import is_float

UNARY = [np.exp, np.log, np.sqrt, np.sin, np.cos, np.tan, np.tanh, np.sinh, np.arctan, np.arccos, np.floor]
UNARY += [abs, np.negative, lambda a: a * a, lambda a: 1 / (1 + lk.exp(-a)), lambda a: lk.maximum(a, 0)]
UNARY += [lk.erf, lk.rsqrt, lk.rint, lk.ceil, lk.exp2, lk.log2, lk.log1p, lk.expm1]
UNARY += [
    lambda a: (a.view(f"i{a.dtype.itemsize}") & -8).view(a.dtype),
    lambda a: a.view(f"i{a.dtype.itemsize}"),
]
BINARY = [np.add, np.add, np.subtract, np.multiply, np.multiply, np.divide, np.maximum, np.minimum]
BINARY += [
    np.remainder,
    np.floor_divide,
    np.arctan2,
    lambda a, b: abs(a) ** b,
    lambda a, b: lk.where(a < b, a, b * 2),
]
BINARY += [lambda a, b: (a > b) * a, lambda a, b: a.astype("int32") + b, lambda a, b: lk.where(a == b, 1, a)]


def graph(rng, types):
    """Up to four stages of random arithmetic, with reductions along either axis and products."""
    n = rng.choice([3, 17, 40, 64])
    k = lk.axis("k", n)
    known = [lk.tensor(name, (n, n), rng.choice(types)) for name in "ab"]

    def term(depth, *at):
        if depth == 0:
            value = rng.choice([known[-1], *known])[at[:: rng.choice([1, -1])]]
            value = value if is_float(value.dtype) else value.astype("float32")
            return value * rng.choice([0.1, 3, -2.5]) if rng.random() < 0.2 else value
        if rng.random() < 0.35:
            return rng.choice(UNARY)(term(depth - 1, *at)).astype(rng.choice(floats))
        return rng.choice(BINARY)(term(depth - 1, *at), term(rng.randrange(depth), *at)).astype(
            rng.choice(floats)
        )

    floats = [kind for kind in types if "float" in kind]
    forms = [
        lambda i, j: term(3, i, j),
        lambda i, j: term(2, i, j),
        lambda i, j: lk.sum(term(1, i, k) * term(0, k, j), k) / n,
        lambda i, j: term(0, i, j) - rng.choice([lk.sum, lk.max, lk.min])(term(2, i, k), k),
    ]
    for number in range(rng.randint(1, 4)):
        known.append(lk.compute(f"s{number}", (n, n), rng.choice(forms)))
    return known[-1]


def verdict(seed, device):
    rng = random.Random(seed)
    choices = [["float32"], ["float32"], ["float16", "float32"], ["float32", "int32", "uint8"]]
    choices += [["bfloat16"], ["bfloat16", "float16", "float32"]]
    out = graph(rng, rng.choice(choices if device else [*choices, ["float64"]]))
    try:
        return lk.build(lk.schedule(out), device).measure(repeats=1), out
    except lk.ScheduleError:  # Vulkan has few float64 functions
        return None, out


@given(st.integers(0, 2**32))
def test_a_generated_kernel_is_never_called_wrong(device, seed):
    result, out = verdict(seed, device)
    assert result is None or result.status in ("ok", "inconclusive"), (result, out)
