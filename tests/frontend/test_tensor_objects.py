"""What whole-tensor syntax makes: its stages and their names, its refusals, and tensors as Python's objects."""

import numpy as np
import pytest

import labkit as lk
from labkit.frontend.expressions.algorithm import algorithm_of
from labkit.problems.expression import fingerprint

ops, n = lk.ops, lk.size("n")
x, w, free = lk.tensor("x", (4, 6)), lk.tensor("w", (5, 6)), lk.tensor("free", (n, 6))


def loops(out):
    s = lk.schedule(out)
    names = [stage.buffer.name for stage in s.plan.algorithm.stages]
    return {name: " ".join(loop.split(".")[-1] for loop in s.loops(name)) for name in names}


@pytest.mark.parametrize(
    ("out", "expected"),
    [
        (
            (x - x.mean(1, keepdims=True)) @ w.T,
            {"mean": "i j k", "sub": "i j", "transpose": "i j", "matmul": "i j k"},
        ),
        (
            x.reshape(2, 2, 6).var((0, 2)),
            {"reshape": "i0 i1 i2", "mean": "i k0 k2", "var": "i k0 k2"},
        ),
        (x[0] * 2 * x[:, None, 0], {"slice": "i", "mul": "i", "slice_2": "i j", "mul_2": "i j"}),
        (ops.einsum("ad,cd,ce->ae", x, w, w), {"einsum_part": "a c d", "einsum": "a e c"}),
        (ops.einsum("...d,cd", x, w, name="scores"), {"scores": "b0 c d"}),
        (lk.tensor("sum", 3).sum(), {"sum_2": "k"}),
    ],
)
def test_stages_and_loops_have_short_names_that_repr_shows(out, expected):
    assert loops(out) == expected
    assert [line.split(":")[0] for line in repr(out).splitlines() if line[0] != " "] == list(expected)


def test_names_and_fingerprints_do_not_depend_on_what_else_was_made():
    first = x * 2 + x * 3
    right, _, left = x * 3, x * 4, x * 2
    assert fingerprint(algorithm_of(left + right)) == fingerprint(algorithm_of(first))
    assert fingerprint(algorithm_of(right + left)) != fingerprint(algorithm_of(first))


def test_fingerprints_under_which_winners_are_stored_stay_the_same():
    x, w, total = lk.tensor("x", (2, 3, 8, 8), "float16"), lk.tensor("w", (8, n)), lk.tensor("total", ())
    stored = {
        "2e12d8c0ea5e0b41": ops.softmax(ops.matmul(ops.permute(x, (1, 0, 3, 2)), w)),
        "09be7f25bd26d4fd": ops.sum(ops.conv2d(x, x, pad=1), (0, 2), keepdims=True),
        "ce221ca041d23add": lk.compute("y", 8, lambda i: w[i, 0] / lk.sqrt(total) * lk.where(total, 1.0, 2)),
    }
    assert [fingerprint(algorithm_of(out))[:16] for out in stored.values()] == list(stored)


@pytest.mark.parametrize(
    ("out", "read"),
    [
        (free[1:, ::-2], "free[i + 1, 5 - j * 2]"),
        (free[-1, None], "free[n - 1, j]"),
        (free.reshape(-1, 2, 3), "free[i0, i1 * 3 + i2]"),
        (x.T, "x[j, i]"),
    ],
)
def test_a_view_has_affine_indices_and_no_test_of_them(out, read):
    assert lk.schedule(out).nest().endswith(f" = {read}")


def test_einsum_contracts_the_cheapest_pair_first():
    square, vector = lk.tensor("square", (64, 64)), lk.tensor("vector", 64)
    assert loops(ops.einsum("ij,jk,k", square, square, vector))["einsum_part"] == "j k"


def test_tensors_are_keys_and_items_by_identity():
    twin = lk.tensor("x", (4, 6))
    assert {x: 1, twin: 2}[twin] == 2
    assert [w, None, "x", 0, twin, x].index(x) == 5
    assert x != twin and x not in [twin, free]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: x + w, r"shape \(4, 6\) and w of shape \(5, 6\).*keepdims"),
        (lambda: (x == w).sum(), "cannot broadcast"),
        (lambda: x + free, "declare both alike"),
        (lambda: np.ones(6) * x, "lk.tensor"),
        (lambda: x @ w, "inner extents"),
        (lambda: x @ 2, r"Use `\*`"),
        (lambda: x.sum(2), "Use -2 to 1"),
        (lambda: x.mean((0, -2)), "List each once"),
        (lambda: x[:0].max(), "of no elements"),
        (lambda: x.transpose(0, 0), "each of x's 2 axes once"),
        (lambda: x.reshape(5, -1), "the same product"),
        (lambda: x.reshape(-1, -1), "what -1 stands for"),
        (lambda: x[4], "out of range"),
        (lambda: x[0, :, 0], "2 axes but got 3"),
        (lambda: x[..., ...], "all but one"),
        (lambda: x[::0], "other than 0"),
        (lambda: x[x > 0], "lk.where"),
        (lambda: x[[0, 1]], "lk.constant"),
        (lambda: x[w], "astype"),
        (lambda: x.__setitem__(0, 1), "Make a new tensor"),
        (lambda: max(x, 0), "lk.maximum"),
        (lambda: lk.sum(x, 1), r"x.sum\(axis\)"),
        (lambda: np.dot(x, x), "Use `@`"),
        (lambda: np.pad(x, 1), "Use lk.ops.pad"),
        (lambda: np.linalg.norm(x), "np.linalg.norm needs data"),
        (lambda: np.add.reduce(x), "Plain calls"),
        (lambda: lk.compute("y", 4, lambda i: x[i, :].sum()), "lk.axis and lk.sum"),
        (lambda: lk.compute("y", 4, lambda i: x[i, 0] + w), "Index it"),
        (lambda: ops.einsum("i1,jk", x, w), "cannot be read"),
        (lambda: ops.einsum("ij", x, w), "1 operand, but got 2"),
        (lambda: ops.einsum("ijk", x), "3 letters"),
        (lambda: ops.einsum("ij->k", x), "no operand has"),
        (lambda: ops.einsum("...j->j", x), "after `->` too"),
        (lambda: ops.einsum("ii", x), "square"),
        (lambda: ops.einsum("ij,jk", x, w), "one extent for j"),
    ],
)
def test_bad_syntax_is_refused_with_a_fix(make, message):
    with pytest.raises(lk.LabkitError, match=message):
        make()


@pytest.mark.parametrize("keepdims", [False, True])
def test_what_is_written_twice_is_one_stage(keepdims):
    x, values = lk.tensor("x", (5, 7)), np.arange(35, dtype="float32").reshape(5, 7) ** 2

    def standardized(x):
        return (x - x.mean(0, keepdims=keepdims)) / x.std(0, keepdims=keepdims) + x.mean(0, keepdims=keepdims)

    assert list(lk.schedule(standardized(x)).plan.stages) == ["mean", "sub", "std", "div", "add"]
    np.testing.assert_allclose(lk.build(standardized(x))(values), standardized(values), rtol=1e-5)
