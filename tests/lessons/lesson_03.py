from lessons.reader import waste

FLOATS_IN_A_SECTOR = 32 // 4


def says_one_side_is_scattered(reader):
    """A plain transpose cannot have that for both its read and its write."""
    assert (waste(reader.transpose, "x"), waste(reader.transpose, "y", "write")) == (FLOATS_IN_A_SECTOR, 1)


def try_staging(reader):
    """Turn `staged` on. The read of `x` is now coalesced, but a new fault appears. Local memory has 32
    *banks*, which each serve one word at a time, and a column of a 32-wide tile lies all in one.
    """
    reader.right(reader.panels[0], staged=True)
    assert (
        waste(reader.transpose, "x", staged=True) == waste(reader.transpose, "y", "write", staged=True) == 1
    )
    assert waste(reader.transpose, "x_local", staged=True) == 32


def try_padding(reader):
    """With `staged` on, set `pad` to 1: the column spreads over all 32 banks. With 2, it reaches only half of
    them. Why?
    """
    for pad, banks in ((1, 32), (2, 16)):
        reader.right(reader.panels[0], staged=True, pad=pad)
        assert waste(reader.transpose, "x_local", staged=True, pad=pad) == 32 / banks
