"""Footprints, against the elements that numpy's slices name."""

import numpy as np
from examples import doubled, matmul, tiled, vectorized
from explained import blur, compiled_for, in_tiles
from hypothesis import given
from hypothesis import strategies as st

import labkit as lk
from labkit.analysis.tiles import ACCESS, GROUP, ITEM, footprints, group_counts, kernels
from labkit.problems.function_object import FunctionObject


def by_name(x, group, kernel=0, sizes=None):
    return {tile.name: tile for tile in footprints(compiled_for(x), kernel, group, sizes)}


def marked(tile, level):
    rows, columns = np.nonzero(tile.cells >= level)
    pairs = [(tile.rows[row], tile.columns[column]) for row, column in zip(rows, columns, strict=True)]
    return set(pairs if len(tile.axes) == 2 else map(sum, pairs))


def test_tiles_show_a_ragged_edge():
    found = by_name(tiled(matmul(20, 70, 16)), [2, 2])
    assert [len(marked(found["C"], level)) for level in (GROUP, ITEM, ACCESS)] == [4 * 6, 4, 4]
    assert found["C"].ranges[GROUP] == (range(16, 20), range(64, 70))
    assert marked(found["B"], GROUP) == {(k, j) for k in range(16) for j in range(64, 70)}
    assert [found[name].kinds for name in "ABC"] == [("read",), ("read",), ("write",)]


def test_a_halo_is_larger_than_the_output_and_one_access_is_one_element():
    found = by_name(blur("inline"), [2, 3])
    assert found["blur"].ranges[GROUP] == (range(32, 48), range(96, 128))
    assert found["picture"].ranges[GROUP] == (range(32 - 3, 48 + 3), range(96 - 3, 128 + 3))
    assert [len(marked(found["picture"], level)) for level in (GROUP, ITEM, ACCESS)] == [22 * 38, 7 * 7, 1]


def test_every_kernel_has_its_own_tiles():
    compiled = compiled_for(blur("stored"))
    assert kernels(compiled) == ["compute_blur_x", "compute_blur"]
    assert group_counts(compiled, 1) == [("io", 768 // 16), ("jo", 768 // 32)]
    assert [[tile.name for tile in footprints(compiled, n, [])] for n in (0, 1)] == [
        ["picture", "blur_x"],
        ["blur_x", "blur"],
    ]


def test_tiles_are_at_the_size_that_was_timed():
    s, sizes = vectorized(doubled(lk.size("n")), 4), {"n": 5000}
    ((_, groups),) = group_counts(compiled_for(s), 0, sizes)
    assert groups == 5
    for group in (4, 99):
        tile = by_name(s, [group], sizes=sizes)["y"]
        assert tile.shape == (5000,) and marked(tile, GROUP) == set(range(4096, 5000))
        assert marked(tile, ACCESS) == set(range(4096, 4100))


@given(*[st.integers(1, 12)] * 2, *[st.integers(1, 3)] * 2, st.integers(0, 99), st.integers(0, 99))
def test_a_strided_tile_has_the_elements_of_the_slice(rows, columns, down, across, y, x):
    numbers = np.arange(90 * 75).reshape(90, 75)
    source, view = lk.tensor("x", numbers.shape), numbers[::down, ::-across].T
    s = in_tiles(lk.compute("y", view.shape, lambda i, j: source[j * down, 74 - i * across]), rows, columns)
    y, x = y % -(-view.shape[0] // rows), x % -(-view.shape[1] // columns)
    wanted = view[y * rows : (y + 1) * rows, x * columns : (x + 1) * columns]
    tile = by_name(s, [y, x])["x"]
    indices = np.unravel_index(wanted.ravel(), numbers.shape)
    assert tile.ranges[GROUP] == tuple(range(at.min(), at.max() + 1) for at in indices)
    drawn = [indices[axis].tolist() for axis in tile.axes]
    assert marked(tile, GROUP) == set(zip(*drawn, strict=True) if drawn[1:] else drawn[0])
    assert (GROUP in tile.whole) == (wanted.size == np.prod([len(span) for span in tile.ranges[GROUP]]))


def test_a_long_axis_keeps_its_ends_and_has_no_false_holes():
    tile = by_name(tiled(matmul(64, 64, 3_000_001)), [1, 1])["B"]
    assert tile.ranges[GROUP] == (range(3_000_001), range(32, 64))
    assert (tile.rows[0], tile.rows[-1]) == (0, 3_000_000) and len(tile.rows) < 70
    assert marked(tile, GROUP) == {(k, j) for k in tile.rows for j in range(32, 64)}


def test_what_data_decides_is_not_drawn():
    found = by_name(lk.schedule(lk.ops.gather(lk.tensor("table", 99), lk.tensor("at", 500, "int32"))), [1])
    assert found["table"].scattered and not found["table"].ranges
    assert not found["at"].scattered and found["at"].ranges[GROUP] == (range(256, 500),)


def test_a_function_object_has_the_tiles_of_its_own_arrays():
    x, y, shift = np.zeros((30, 40), "float32"), np.zeros((40, 30), "float32"), 3

    def body(i, j):
        y[i, j] = x[j, i - shift]

    problem = FunctionObject(y.shape, body)
    found = by_name(problem, [1, 0], sizes=problem.arguments(compiled_for(problem).target))
    assert found["x"].shape == x.shape and found["x"].ranges[GROUP] == (range(30), range(38, 39))
    assert found["y"].ranges[GROUP] == (range(1, 2), range(30))
