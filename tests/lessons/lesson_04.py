import pytest

import labkit as lk


def says_the_source_follows_only_the_size(reader):
    """Switch `dtype` between the three 4-byte types: the source stays the same."""
    sources = [reader.right(reader.panels[0], dtype=kind) for kind in ("float32", "int32", "uint32", "uint8")]
    assert sources[0] == sources[1] == sources[2] != sources[3] and "uint value" in sources[0]


def says_every_bit_survives(reader):
    """float16 and complex move on a device that has no arithmetic for them, and every bit survives"""
    assert reader.rerun("odd = ") == ["0x1", "0x80000000", "0x7fc01234"]
    assert "double" not in lk.source(reader.padded, "mali", knobs={"dtype": "complex128"})


def says_a_chain_is_fused(reader):
    """a chain of them becomes one kernel"""
    assert reader.panels[1].source.count("__kernel") == 1


def try_a_permutation(reader):
    """Change `lk.lab(chain)` to `lk.lab(lk.ops.permute(images, (0, 3, 1, 2)))`. This kernel loads a tile
    first, and the chain's did not. Why?
    """
    source = reader.right(reader.change("lk.lab(chain)", "lk.lab(lk.ops.permute(images, (0, 3, 1, 2)))"))
    assert "loads a tile" in source and "loads a tile" not in reader.panels[1].source


def try_a_bad_index(reader):
    """Change `[3, 0, -1]` to `[3, 0, 4]`. The kernel still builds, and it is the call that is refused. Why no
    sooner?
    """
    assert reader.rerun("[3, 0, -1]").tolist() == [[6, 7], [0, 1], [6, 7]]
    earlier = reader.take
    with pytest.raises(lk.LabkitError, match="index 4 is out of range"):
        reader.change("[3, 0, -1]", "[3, 0, 4]")
    assert reader.take is not earlier
