import re
from itertools import pairwise

import numpy as np
import pytest
from lessons.reader import block_after
from panels import shown

import labkit as lk

LENGTH = 1_000_003


def try_the_index(reader):
    """Set `width` to 4, as in the picture, and find the line that works out `i`. Then set `items` to 256.
    Which of its numbers changes?
    """
    for items in (64, 256):
        source = reader.right(reader.panel, width=4, items=items)
        assert f"i = group * {4 * items} + item * 4;" in source


def try_the_tail(reader):
    """Set `width` to 8. The length is no multiple of 8: find the lines that deal with the tail. How many
    elements do they write?
    """
    source = reader.right(reader.panel, width=8)
    tail = block_after(source, "} else {")
    marked = reader.panel.kernel.edit(source.replace(tail, tail.replace("+ 1.0f", "+ 5.0f")))
    y = marked(x=np.zeros(LENGTH, np.float32))
    assert np.flatnonzero(y == 5).tolist() == list(range(LENGTH - LENGTH % 8, LENGTH))


def try_every_width(reader):
    """Step `width` from 1 to 16, and watch GB/s. Does it level off? **Roofline** shows how much your device's
    memory can deliver.
    """
    for width in (1, 2, 4, 8, 16):
        reader.right(reader.panel, width=width)
        result = reader.panel.measurement
        assert result.gbps * 1e9 * result.seconds == pytest.approx(2 * 4 * LENGTH)
    reader.look_at("roofline", reader.scale)


def try_the_assembly(reader):
    """Open **Assembly** to see what the driver made of the source, and step `width` from 1 to 4. Does **Vector
    width** follow? A CPU's compiler may not wait to be asked: it can put neighbouring work-items in one
    vector. Click the line that writes `y` to find its instructions.
    """
    reader.look_at("assembly", reader.scale)
    panel, code = reader.panels[-1], {}
    for width in (1, 4):
        source = reader.right(panel, width=width).splitlines()
        drawn = shown(panel, "view")
        rows = drawn.having("instruction")
        code[width] = [row["text"] for row in rows]
        assert any("y" in source[int(row["data-line"]) - 1] for row in rows if "data-line" in row)
        vector = re.search(r"Vector width .*?(\d+)[ -]bit.* Multiply", drawn.text)
        assert (vector and int(vector[1]) >= 128) or width == 1
        assert bool(vector) == (width == 4) or panel.kernel.device.kind == "cpu"
    assert code[1] != code[4]


def try_the_steps(reader):
    """Open **Steps**, and click through the schedule. Each step changes the loops."""
    reader.look_at("steps", reader.scale)
    lines = str(reader.scale()).splitlines()[1:-1]
    nests = [
        eval("".join(lines[: n + 1]).strip(), {"lk": lk, "y": reader.y}).nest() for n in range(len(lines))
    ]
    assert len(nests) == 5 and all(before != after for before, after in pairwise(nests))


def says_how_an_item_knows_itself(reader):
    """`get_group_id` and `get_local_id` tell each *work-item* which one it is."""
    assert re.search(r"group = get_group_id.*item = get_local_id", reader.panel.source, re.S)


def says_the_kernel_is_at_hand(reader):
    """The kernel on show is at hand in Python"""
    assert reader.rerun("panel.kernel(").tolist() == [2 * n + 1 for n in range(5)]


def says_how_to_list_the_instructions(reader):
    """`print(panel.kernel.assembly)` lists its instructions"""
    assert re.search(r"(?m)^    (ret|EXIT)", reader.panel.kernel.assembly)
