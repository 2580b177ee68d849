import re

import pytest

import labkit as lk


def says_a_texel_is_read_once(reader):
    """each texel is read once, as a `float4`"""
    source = reader.panels[0].source
    assert source.count("read_imagef") == 1 and "4 elements" in lk.source(reader.unpack, "adreno")


def try_a_buffer(reader):
    """Switch `storage` to `buffer`. What takes the place of `read_imagef`?"""
    source = reader.right(reader.panels[0], storage="buffer")
    assert "read_imagef" not in source and "__global const float *restrict x" in source


def try_cutting_across_texels(reader):
    """Turn `by_texel` off. The result is still right, but each read of the texture now fetches four channels
    to use one. Count the reads.
    """
    assert reader.right(reader.panels[0], by_texel=False).count("read_imagef") == 4
    assert "4 elements" in lk.source(reader.unpack, "adreno", knobs={"by_texel": False})


def try_the_fourth_lane(reader):
    """`bright` has three channels. What fills the fourth lane of each of its texels?"""
    written = lk.source(reader.both, "adreno").partition("write_imagef")[2]
    assert re.findall(r"\.s\d|0x0000", written) == [".s0", ".s1", ".s2", "0x0000"]


def try_another_packing(reader):
    """Change `channels = 64` to `channels = 512`, and read the refusal: the image is too tall. Then change
    `"activation"` to `"weight"`, and it fits.
    """
    with pytest.raises(lk.ScheduleError, match=f"filters is 3 x {512 * 512 // 4 * 3} texels"):
        reader.change("channels = 64", "channels = 512")
    reader.change('"activation"', '"weight"')
    assert reader.channels == 512 and "read_imagef(filters" in lk.source(reader.packed, "adreno")
