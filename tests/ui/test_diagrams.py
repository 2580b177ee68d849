"""The pictures of tiles and addresses are well-formed, to scale, and agree with the table beside them."""

import re
from xml.etree import ElementTree

import pytest
from examples import matmul, tiled, transpose
from explained import blur, compiled_for, in_tiles, unpack

import labkit as lk
from labkit.analysis.accesses import summary
from labkit.analysis.tiles import footprints
from labkit.ui import diagrams

SVG = "{http://www.w3.org/2000/svg}"


def tiles_of(x, *group):
    return ElementTree.fromstring(diagrams.tiles(footprints(compiled_for(x), 0, group)))


def addresses_of(x):
    return ElementTree.fromstring(diagrams.addresses(summary(compiled_for(x))))


def picture(page, label):
    (found,) = (svg for svg in page.iter(f"{SVG}svg") if svg.get("aria-label").startswith(label))
    return found


def words(element):
    return "".join(element.itertext())


def test_a_halo_is_drawn_to_the_scale_of_the_output_with_a_line_round_each_element():
    page = tiles_of(blur("inline"), 2, 3)
    assert "[29:51, 93:131], 22 × 38" in words(page) and "[32:48, 96:128], 16 × 32" in words(page)
    cells = set()
    for name, shape in {"picture": (22, 38), "blur": (16, 32)}.items():
        svg = picture(page, f"{name}:")
        rects = list(svg.iter(f"{SVG}rect"))
        (cell,) = {float(rect.get("height")) for rect in rects}
        touched = sum(float(r.get("width")) for r in rects if r.get("fill") != rects[0].get("fill"))
        assert touched == shape[0] * shape[1] * cell
        grid = svg.find(f"{SVG}path").get("d")
        assert (grid.count("h"), grid.count("v")) == tuple(n + 2 + 1 for n in shape)  # with a margin
        cells.add(cell)
    assert len(cells) == 1 and min(cells) >= 4


def test_a_long_tile_shows_where_its_middle_is_left_out():
    page = tiles_of(tiled(matmul(64, 64, 4096)), 1, 1)
    assert "[8:16, 0:4096]" in words(page) and "within [8:13, 0:4081]" in words(page)
    assert "⋯" in words(picture(page, "A:")) and "4095" in words(picture(page, "A:"))
    assert "⋮" in words(picture(page, "B:")) and not {"⋯", "⋮"} & set(words(picture(page, "C:")))


@pytest.mark.parametrize("offset", [0, 1, 7, 8])
def test_there_is_a_box_for_each_sector(offset):
    x = lk.tensor("x", 4096)
    page = addresses_of(lk.schedule(lk.compute("y", 2048, lambda i: x[i + offset])))
    sectors = len({4 * (item + offset) // 32 for item in range(32)})
    boxes = [rect for rect in picture(page, "read x").iter(f"{SVG}rect") if rect.get("class") == "sector"]
    assert len(boxes) == sectors and f"read x: {sectors} sectors" in words(page)


@pytest.mark.parametrize("pad", [0, 1, 2, 8])
def test_the_tallest_bank_is_the_conflict(pad):
    banks = [item * (32 + pad) % 32 for item in range(32)]
    svg = picture(addresses_of(transpose(256, 256, pad=pad)), "read x_local")
    columns = [rect.get("x") for rect in svg.iter(f"{SVG}rect")]
    assert max(map(columns.count, columns)) - 1 == max(map(banks.count, banks))  # one is the bank itself


def test_what_has_no_pattern_is_not_drawn():
    gather = lk.schedule(lk.ops.gather(lk.tensor("table", 99), lk.tensor("at", 500, "int32")))
    for page in (tiles_of(gather, 0), addresses_of(gather)):
        assert "ata decides" in words(page)
        assert not [svg for svg in page.iter(f"{SVG}svg") if "table" in svg.get("aria-label")]
    assert "read x" not in words(addresses_of(unpack())) and diagrams.addresses([]) == ""


def test_pages_stand_alone_fit_the_box_and_take_any_name():
    name = '<b>"x"&'
    x, scale = lk.tensor(name, (4096, 4096)), lk.tensor("scale", ())
    s = in_tiles(lk.compute("y", x.shape, lambda i, j: x[j, i] * scale[()]), 8, 64)
    for page in (tiles_of(s, 500, 60), addresses_of(s)):
        assert name in words(page)
        assert not re.search(r"<(\w+:)?(script|style)| id=|href", ElementTree.tostring(page, "unicode"))
        for svg in page.iter(f"{SVG}svg"):
            assert svg.get("role") == "img" and svg.get("aria-label") and int(svg.get("font-size")) >= 10
            assert float(svg.get("width")) <= 400
            assert all(text.get("fill") == "currentColor" for text in svg.iter(f"{SVG}text"))
