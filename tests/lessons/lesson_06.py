import labkit as lk


def try_a_race(reader):
    """In the first cell, change `.reduce_across("item", "local.x")` to `.bind(item="local.x")`, and read the
    refusal.
    """
    result = reader.change('.reduce_across("item", "local.x")', '.bind(item="local.x")').wait(120)
    assert result.status == "refused" and "would race" in result.error


def try_every_group(reader):
    """Try each value of `items`. Which is best on your device? In **Advice**, explain for `nvidia`: with 1 or
    8, most of each warp is idle.
    """
    for items in (1, 8, 32, 128):
        reader.right(reader.panels[0], items=items)
        found = lk.explain(reader.row_sum, "nvidia", knobs={"items": items}).findings
        assert ("small groups" in [finding.cause for finding in found]) == (items < 32)
    reader.look_at("advice", reader.row_sum, knobs={"items": 8}, target="nvidia")


def try_storing_the_mean(reader):
    """Tensors take numpy's syntax too. Open `lk.lab((x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True))`,
    and set `mean_fusion` to `store`. How many kernels are there now, and what does that cost?
    """
    panel = reader.run("lk.lab((x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True))")
    assert reader.right(panel).count("__kernel") == 1
    assert reader.right(panel, mean_fusion="store").count("__kernel") == 2


def says_a_lost_term_shows(reader):
    """so one lost term shows"""
    kernel = reader.panels[0].kernel
    loses_one = kernel.source.replace("rows[i] = rows_shared[0]", "rows[i] = rows_shared[0] - (i ? 0 : x[7])")
    assert kernel.edit(loses_one).measure().status == "wrong"


def says_partial_makes_two_kernels(reader):
    """`partial` makes a first kernel with one result for each group, and a second that adds those."""
    assert lk.source(reader.two_kernels).count("__kernel") == 2


def says_softmax_is_fused(reader):
    """The library computes them all inside the loop over rows, in one kernel."""
    assert len(lk.schedule(lk.ops.softmax(reader.x)).plan.stages) == 4
    assert reader.panels[1].source.count("__kernel") == 1
