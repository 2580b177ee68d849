import re

import numpy as np
import pytest

import labkit as lk


def says_zooming_needs_no_build(reader):
    """New values and new sizes give the same source"""
    assert reader.zoomed.source == reader.kernel.source


def says_a_closure_works(reader):
    """A closure works too"""
    np.testing.assert_allclose(reader.roots(5), np.sqrt(np.arange(5)), rtol=1e-6)


def try_sharing_out_the_points(reader):
    """Points inside the set take 100 passes, and most others fewer than 10, so work is uneven. Move `group`
    and `per_item`, which share the points out. Which values cope best on your device?
    """
    outside = reader.counts[reader.counts < 100]
    assert reader.counts.max() == 100 and np.median(outside) < 10
    panel = reader.panels[0]
    first = panel.source
    assert len({first, reader.right(panel, group=64), reader.right(panel, per_item=16)}) == 3


def try_what_a_kernel_cannot_do(reader):
    """In `__call__`, change `n + 1` to `print(n)`, and then to the list `[n, 1]`. A kernel cannot do all that
    Python can: each refusal points at the line.
    """
    for old, new in (("n + 1", "print(n)"), ("print(n)", "[n, 1]")):
        with pytest.raises(lk.LabkitError, match=re.escape(f"+ im, {new}")):
            reader.change(old, new)
