import re

import numpy as np
import pytest
from lessons.reader import fetches

import labkit as lk


def says_each_group_sorts(reader):
    """Each group sorts its own 64 keys"""
    rng = np.random.default_rng(0)
    rng.random((2, 128, 128), np.float32)
    given = rng.integers(100, size=256, dtype=np.int32)
    np.testing.assert_array_equal(reader.keys.reshape(-1, 64), np.sort(given.reshape(-1, 64)))


def says_it_is_a_product(reader):
    """In this product, a group copies a tile of each matrix once"""
    np.testing.assert_allclose(reader.c, reader.a @ reader.b, rtol=1e-5)


def try_smaller_tiles(reader):
    """Move `tile`, and open **Memory**. Each halving doubles how often an element of `a` is fetched."""
    assert [fetches(reader.tiled, "a", tile=tile) for tile in (16, 8, 4)] == [8, 16, 32]
    reader.look_at("memory", reader.tiled)


def try_without_a_barrier(reader):
    """Delete the line with `# the tiles are free`. The verdict names two work-items and two lines. Which of them
    is too early?
    """
    result = reader.delete_lines("# the tiles are free").wait(120)
    assert result.status == "wrong"
    assert len(set(re.findall(r"work-item at (\(.*?\))", result.error))) == 2
    assert len(set(re.findall(r"line (\d+)", result.error))) == 2


def try_a_barrier_that_only_some_reach(reader):
    """Change `gap //= 2` to `gap //= 2 + t % 2`. Some work-items would now leave the loop before the others, so
    its barrier is refused.
    """
    with pytest.raises(lk.LabkitError, match=r"the last step is done`: only some work-items"):
        reader.change("gap //= 2", "gap //= 2 + t % 2")


def try_printing(reader):
    """Above `run *= 2`, add `if i == 0: print(run, held[:8])`. The kernel leaves it out, but the check shows the
    runs as they grow.
    """
    result = reader.add_above("run *= 2", "if i == 0: print(run, held[:8])")
    assert result.status == "ok" and "print" not in reader.sorting.source
    assert re.findall(r"(?m)^(\d+) \[", result.output) == ["2", "4", "8", "16", "32", "64"]
