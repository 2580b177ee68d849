import re

import numpy as np
from lessons.reader import accesses, findings

import labkit as lk


def kernels_of(source):
    return re.findall(r"__kernel void compute_(\w+)", source)


def says_what_three_rounds_do(reader):
    """start 3 1 4 1 5 9 2 6
    reach 1 3 4 5 5 6 14 11 8
    reach 2 3 4 8 9 11 19 17 22
    reach 4 3 4 8 9 14 23 25 31
    ```
    That is 17 additions, where a plain loop makes 7.
    """
    rows = [np.int32(line.split()[-8:]) for line in says_what_three_rounds_do.__doc__.splitlines()[:4]]
    for reach, before, after in zip((1, 2, 4), rows, rows[1:], strict=False):
        assert list(after) == [*before[:reach], *(before[reach:] + before[:-reach])]
    assert list(rows[-1]) == list(rows[0].cumsum())


def says_there_are_three_kernels(reader):
    """So there are three: `sums_partial` totals each part, `sums_carry` scans those few totals, and `sums` scans
    each part from its carry.
    """
    assert kernels_of(lk.source(reader.prefix_sum("many groups"))) == ["sums_partial", "sums_carry", "sums"]


def says_compaction_keeps_the_positives(reader):
    """The result is as long as `x`, because its size must be known before any kernel runs. `count` says how much
    of it to use.
    """
    assert list(reader.packed) == [3, 4, 9, 2, 0, 0, 0, 0] and reader.count == 4
    x = np.random.default_rng(0).standard_normal(1000, np.float32)
    packed, count = lk.build(reader.positives(lk.tensor("x", x.shape)))(x)
    np.testing.assert_array_equal(packed[:count], x[x > 0])


def try_each_kind_of_workers(reader):
    """Move `workers` through its values. **Advice** finds `too few groups` until the last. Which is fastest on
    your device?
    """
    for workers in ("one item", "one group", "many groups"):
        reader.right(reader.panels[0], workers=workers)
        assert ("too few groups" in findings(reader.prefix_sum(workers))) == (workers != "many groups")


def try_finding_the_reads(reader):
    """With `many groups`, open **Memory**. Find the two kernels that read `x`. How much does `sums_carry`,
    between them, have to read?
    """
    reader.look_at("memory", reader.prefix_sum, knobs={"workers": "many groups"}, target="nvidia")
    s = reader.prefix_sum("many groups")
    reads = {a.kernel: a.count for a in accesses(s, "x")}
    assert reads == {"compute_sums_partial": reader.n, "compute_sums": reader.n}
    assert [a.count for a in accesses(s, "sums_partial")] == [reader.n // 2048 - 1]


def try_binding_a_scan(reader):
    """Change `s.scan_across("item", "local.x")` to `s.bind(item="local.x")`, choose `one group`, and read the
    refusal.
    """
    panel = reader.change('s.scan_across("item", "local.x")', 's.bind(item="local.x")')
    panel.set(workers="one group")
    result = panel.wait(120)
    assert result.status == "refused" and "scan_across" in result.error


def try_a_running_maximum(reader):
    """Any associative operation can be scanned. Open `lk.lab(lk.ops.scan(lk.maximum, x, init=-np.inf))` for the
    highest value so far, and set `part` to 0. The three kernels become one.
    """
    panel = reader.run("lk.lab(lk.ops.scan(lk.maximum, x, init=-np.inf))")
    assert len(kernels_of(reader.right(panel))) == 3
    assert len(kernels_of(reader.right(panel, part=0))) == 1
    x = np.random.default_rng(0).standard_normal(reader.n, np.float32)
    np.testing.assert_array_equal(panel.kernel(x), np.maximum.accumulate(x))
