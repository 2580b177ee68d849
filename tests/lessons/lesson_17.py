import numpy as np
from lessons.reader import fetches, findings
from panels import shown

import labkit as lk


def says_the_matrices_are_of_one_size(reader):
    """most rows are short, and a few are huge. This matrix has just as many terms as the first"""
    even, uneven = (np.diff(data["pointers"]) for data in (reader.even, reader.uneven))
    assert set(even) == {16} and uneven.sum() == even.sum()
    assert np.median(uneven) < 16 and uneven.max() > 4096


def says_it_is_a_product(reader):
    """Row `i` runs from `pointers[i]` to `pointers[i + 1]`"""
    rng, n = np.random.default_rng(0), reader.n
    columns = rng.integers(n, size=16 * n, dtype=np.int32)
    values, x = (rng.integers(4, size=size).astype(np.float32) for size in (16 * n, n))
    found = reader.panels[1].kernel(**reader.uneven, columns=columns, values=values, x=x)
    rows = np.repeat(np.arange(n), reader.lengths)
    np.testing.assert_array_equal(found, np.bincount(rows, values * x[columns], n))


def says_a_short_axis_is_a_mask(reader):
    """A mask turns the other weights to zero, and multiplies by them all the same. An axis of `i + 1` terms never
    visits them.
    """
    rng = np.random.default_rng(0)
    weights, v = (rng.integers(4, size=t.shape).astype(np.float32) for t in (reader.weights, reader.v))
    for each in reader.causal.values():
        np.testing.assert_array_equal(lk.build(each)(weights=weights, v=v), np.tril(weights) @ v)


def try_each_team(reader):
    """In the first panel, try each `team`. A larger one reads neighbouring `values`, which coalesces. But with 32,
    half of each team has no term to add. Which is best on your device?
    """
    for team in (1, 4, 8, 32):
        reader.right(reader.panels[0], team=team)
        found = findings(reader.teams(team), reader.even)
        assert ("divergence" in found) == (team == 32) and "imbalance" not in found


def try_large_teams(reader):
    """In the second, **Advice** finds `imbalance` and `divergence`. Raise `team` to 32. The longest loop is 32
    times shorter, but the `imbalance` stays.
    """
    reader.right(reader.panels[1], team=32)
    assert "Imbalance" in shown(reader.panels[1], "view")
    alone, together = (findings(reader.balanced(team, 0), reader.uneven) for team in (1, 32))
    longest = int(reader.lengths.max())
    assert "divergence" in alone and f" {longest:,} passes" in alone["imbalance"].evidence
    assert f" {-(-longest // 32):,} passes" in together["imbalance"].evidence


def try_sharing_long_rows(reader):
    """Set `team` to 8 and `long` to 64, and the `imbalance` goes. Why does it come back with a `long` of 4096?"""
    reader.right(reader.panels[1], team=8, long=64)
    for long in (64, 4096):
        assert ("imbalance" in findings(reader.balanced(8, long), reader.uneven)) == (long == 4096)


def try_counting_reads(reader):
    """Open `lk.lab(causal["skipped"], "nvidia")`, and look at **Memory**. It reads `v` a little over half
    as often as `causal["masked"]` does. Why not exactly half?
    """
    reader.quoted('lk.lab(causal["skipped"], "nvidia")')
    reader.look_at("memory", reader.causal["skipped"], device="nvidia")
    assert 0.5 < fetches(reader.causal["skipped"], "v") / fetches(reader.causal["masked"], "v") < 0.65
