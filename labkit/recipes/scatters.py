"""The recipe for scatters: atomics, into a copy for each group if the result is small."""

from __future__ import annotations

from labkit.ir.dtypes import itemsize
from labkit.ir.expr import INF, Load, find
from labkit.ir.reducers import Scatter
from labkit.ir.target import Target
from labkit.recipes import costs
from labkit.recipes.base import ITEMS_HELP, VECTOR_HELP, Pattern, StageSteps, knob_around, power_above
from labkit.recipes.reduction import TYPICAL_ELEMENTS
from labkit.schedules import Schedule
from labkit.scheduling.knobs import knob

_COPY_HELP = "Give each group a copy of the result. It merges that into the result at its end."
_SHARE_HELP = "Values that each group takes. 0 gives all to one work-item, which needs no atomics."
_WORTH_A_COPY = 8  # values for each of its elements


def _streamed(steps: StageSteps, node: Scatter) -> set[str]:
    """The tensors that are read once, in the order of the values."""
    reads = [at for at in find(node, Load) if at.buffer.name not in steps.s.plan.attached]
    names = [at.buffer.name for at in reads]
    return {at.buffer.name for at in reads if at.args == node.axes and names.count(at.buffer.name) == 1}


def pattern(s: Schedule, name: str, target: Target) -> Pattern:
    steps = StageSteps(s, name)
    node, result = steps.stage.definition.body, steps.stage.definition.buffer
    assert isinstance(node, Scatter)
    count = steps.extent(*steps.spatial) if steps.is_fixed(*steps.spatial) else TYPICAL_ELEMENTS
    bins, columns = costs.points(result.shape), steps.spatial[len(node.axes) - len(node.at) + 1 :]
    fits = result.nbytes <= (target.local_bytes if target.gpu else target.private_bytes // 2) < INF
    copies = fits and count >= _WORTH_A_COPY * bins * (1 if target.gpu else target.compute_units)
    items = min(256, target.max_items) if target.gpu else 1
    widths = [itemsize(s.plan.buffers[tensor].dtype) for tensor in _streamed(steps, node)]
    vector = max(target.vector_bytes // max(widths, default=16), 1) if target.gpu else 1
    if target.gpu:
        spread = min(power_above(count / (8 * target.compute_units)), 32 * items * vector)
        share = max(spread, power_above(_WORTH_A_COPY * bins)) if copies else 0
        share = max(share, items * vector)
    else:  # an atomic costs a core as much as twenty plain updates
        share = max(power_above(count / (4 * target.compute_units)), 1 << 16) if copies else 0
    knobs = {
        "share": knob_around(
            share * (target.atomic64 or itemsize(result.dtype) < 8),
            [0, 256, 1024, 4096, 16384, 65536],
            _SHARE_HELP,
        )
    }
    if fits:
        knobs["copy"] = knob(False, True, default=copies, help=_COPY_HELP)
    if target.gpu:
        knobs["items"] = knob_around(items, [32, 64, 128, 256, 512], ITEMS_HELP)
        knobs["vector"] = knob_around(vector, [1, 2, 4, 8, 16], VECTOR_HELP)

    def alone(steps: StageSteps) -> None:
        """Columns never meet, so cores can still share those."""
        if columns and not target.gpu:
            width = max(power_above(steps.extent(columns[-1]) / target.compute_units), 16)
            group, lane = steps.split(columns[-1], min(width, 1024), "group", "lane")
            steps.vectorize(lane)
        else:
            group = steps.unit("group")
        steps.reorder(group, *(loop for loop in steps.spatial if loop != group))
        steps.bind({group: "group.x"})

    def apply(steps: StageSteps, share: int, copy: bool = False, items: int = 1, vector: int = 1) -> None:
        if not share:
            alone(steps)
            return
        turns = -(-share // (items * vector))
        group, turn = steps.split(steps.fuse(steps.spatial, "k"), turns * items * vector, "group", "turn")
        steps.bind({group: "group.x"})
        if target.gpu:
            turn, lane = steps.split(turn, vector, "turn", "lane")
            turn, item = steps.split(turn, items, "turn", "item")
            steps.bind({item: "local.x"})
            steps.unroll(lane)
            for tensor in sorted(_streamed(steps, node)) if vector > 1 else ():
                steps.cache(tensor, "private", turn, vector)
        if copy:
            steps.s = steps.s.cache_write(name, "local" if target.gpu else "private", at=steps.full(group))

    return Pattern(knobs, apply)
