import pytest
from lessons.reader import fetches

import labkit as lk

TAPS = 2 * 3 + 1


def try_the_three_ways(reader):
    """In **Memory**, compare how often each pixel of `picture` is read in the three ways: 7 times, 49 times,
    and in between. Which way needs two kernels?
    """
    ways = ("stored", "inline", "compute_at")
    stored, inline, by_tile = (fetches(reader.blur, "picture", first_stage=way) for way in ways)
    assert (stored, inline) == (TAPS, TAPS**2) and stored < by_tile < inline
    assert [reader.right(reader.panel, first_stage=way).count("__kernel") for way in ways] == [2, 1, 1]


def try_taller_tiles(reader):
    """With `compute_at`, go from 4 `rows` to 8. Each pixel is read less often, since a tile needs 6 extra
    rows whatever its height.
    """
    for rows in (4, 8):
        reader.right(reader.panel, first_stage="compute_at", rows=rows)
        found = fetches(reader.blur, "picture", first_stage="compute_at", rows=rows)
        assert found == pytest.approx(TAPS * (rows + 6) / rows, rel=0.01)  # a little less at the edges


def try_a_relu(reader):
    """Add a ReLU, with `relu = lk.compute("relu", direct.shape, lambda n, c, h, w: lk.maximum(direct[n, c, h,
    w], 0))`. It costs no extra kernel: compare `lk.source(relu).count("__kernel")` with the count for
    `direct`.
    """
    reader.run(
        'relu = lk.compute("relu", direct.shape, lambda n, c, h, w: lk.maximum(direct[n, c, h, w], 0))'
    )
    assert reader.run('lk.source(relu).count("__kernel")') == lk.source(reader.direct).count("__kernel")
    assert lk.source(reader.relu, "nvidia").count("__kernel") == lk.source(reader.direct, "nvidia").count(
        "__kernel"
    )
