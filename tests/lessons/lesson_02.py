from lessons.reader import block_after, fetches

import labkit as lk


def try_a_large_block(reader):
    """In the first panel, make the block in registers as large as it goes: raise `rows` and `vectors` on a
    CPU, or `item_rows` and `item_columns` on a GPU. **Advice** warns that it spills to memory. What happens
    to the time?
    """
    panel = reader.panels[0]
    on_cpu, on_gpu = {"rows": 12, "vectors": 4}, {"item_rows": 16, "item_columns": 16}
    reader.right(panel, **(on_cpu if "vectors" in panel.knobs else on_gpu))
    for found in (lk.explain(panel.kernel), lk.explain(reader.C, "nvidia", knobs=on_gpu)):
        assert "spills" in [finding.cause for finding in found.findings]
    reader.look_at("advice", panel.kernel)


def try_a_larger_tile(reader):
    """In the second panel, double `tile`. Each element of `A` is now fetched half as often, as **Memory**
    shows. Why does `B` gain nothing?
    """
    reader.right(reader.panels[1], tile=16)
    assert [fetches(reader.tiled, "A", tile=tile) for tile in (8, 16)] == [640 / (8 * 4), 640 / (16 * 4)]
    assert [fetches(reader.tiled, "B", tile=tile) for tile in (8, 16)] == [512, 512]
    reader.look_at("memory", reader.tiled)


def try_a_ragged_size(reader):
    """Change `= 512` to `= 509`, and run the cells again. Any tile fits any size: in the second panel, see
    how the test for the edge is kept out of the loop over `ki`.
    """
    reader.right(reader.change("= 512", "= 509"))
    source = reader.right(reader.rerun("def tiled"))
    assert reader.C.shape[0] == 509 and "< 509" in source
    assert "509" not in block_after(source, "for (int ki") and "if" not in block_after(source, "for (int ki")


def says_the_naive_product_reads_twice(reader):
    """Every multiply-add costs two reads."""
    reads = [a.count for a in lk.explain(reader.naive, "nvidia").accesses if a.kind == "read"]
    assert sum(reads) == 2 * 512 * 640 * 384
