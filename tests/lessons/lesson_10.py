import re

from lessons.reader import block_after

import labkit as lk


def try_counting_barriers(reader):
    """In the first panel, count the barriers in the loop over `ko`: there are two with one stage, and one
    with two. Which hazard has gone?
    """
    loops = [block_after(reader.right(reader.panels[0], stages=n), "for (int ko") for n in (1, 2)]
    assert [loop.count("barrier(") for loop in loops] == [2, 1]


def try_the_two_fetches(reader):
    """In the second panel, find the reads of `A` and `B` in that loop. They come before `barrier_wait`, as in
    the diagram. Set `fetch` to `auto`: NVIDIA now copies straight into local memory, and the copies follow
    the wait. Why must they?
    """
    panel = reader.panels[1]

    def reads_around_the_wait():
        halves = block_after(panel.source, "for (int ko").split("barrier_wait")
        return [re.findall(r"\b([AB])(?: \+|\[)", half) for half in halves]

    assert reads_around_the_wait() == [["A", "B"], []] and "copy_async" not in panel.source
    panel.set(fetch="auto")
    assert reads_around_the_wait() == [[], ["A", "B"]] and "copy_async" in panel.source


def try_other_targets(reader):
    """With a `split` barrier, show `intel` and `mali` in **Targets**. Only one of them has the two halves. Is
    a split barrier a gain on your device?
    """
    split = {"barrier": "split"}
    reader.right(reader.panels[0], **split)
    intel, mali = (lk.source(reader.overlapped, target, knobs=split) for target in ("intel", "mali"))
    assert "barrier_arrive" in intel and "barrier_wait" in intel and "arrive" not in mali
    reader.look_at("targets", reader.overlapped, knobs=split, target="intel")


def says_the_source_tells_of_a_full_wait(reader):
    """On a device with no split barrier the wait is a full one, and a comment in the source says so."""
    note = "has no split barrier"
    assert note in lk.source(reader.overlapped, "mali", knobs={"barrier": "split"})
    assert note not in reader.panels[1].source
