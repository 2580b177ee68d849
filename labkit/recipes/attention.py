"""A softmax between two contractions, in one kernel: a block of scores at a time, which is never stored."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from labkit.ir import algebra as alg
from labkit.ir.dtypes import is_half, itemsize
from labkit.ir.expr import Expr, Load, Var, find, is_op
from labkit.ir.matrices import BLOCK, INSTRUCTIONS
from labkit.ir.printer import show
from labkit.ir.reducers import Softmax, ends_by_data, guard_and_term
from labkit.ir.target import Target
from labkit.recipes import costs, layouts, reuse
from labkit.recipes.base import VECTOR_HELP, Pattern, StageSteps, knob_around, power_above
from labkit.recipes.tensor_cores import INSTRUCTION_HELP
from labkit.schedules import Schedule
from labkit.scheduling.knobs import knob
from labkit.scheduling.plan import Plan, Stage, main_axes, main_reductions, softmax_in

_DEEPEST = 256  # terms of a score whose operands are kept whole
_FEW_QUERIES = 16  # that leave most of a tile idle
_MANY_SCORES = 2**28

_QUERIES = "Rows of scores for each work-group"
_KEYS = "Scores of a row in each block. The sums are rescaled once for each."
_SLOTS = "Copies of the tiles of keys and values. With 1, loading and computing take turns."


@dataclass(frozen=True)
class Attention:
    """`row` and `key` are loops of the stage, and `own_row` and `own_key` the same loops in its `scores`.

    The results along `columns` share a row of scores. It `pays` unless four kernels would be quicker.
    """

    scores: str
    row: str
    key: str
    columns: list[str]
    own_row: str
    own_key: str
    pays: bool


def attention(plan: Plan, stage: Stage) -> Attention | None:
    joint = softmax_in(stage.definition.body)
    if (
        not joint
        or len(joint.axes) > 1
        or ends_by_data(joint)
        or not all(x.var.extent.hi for x in stage.loops)
    ):
        return None
    guard, term = guard_and_term(joint)
    (score, _, *values), (key,) = term.args, joint.axes
    reducing = (at for at in find(score, Load) if at.buffer.name in plan.stages and key in at.args)
    reads = [at for at in reducing if len(main_axes(plan.stages[at.buffer.name].definition.body)) == 1]
    if len(reads) != 1 or reads[0].buffer.name in plan.algorithm.output_names:
        return None
    at, scores = reads[0], plan.stages[reads[0].buffer.name]
    everywhere = [other for other in find(stage.definition.body, Load) if other.buffer is at.buffer]
    if everywhere != [at] or plan.readers[scores.name] != [stage] or reuse.is_irregular(scores):
        return None
    spatial = [axis for axis in stage.definition.axes if axis.hi]
    once = [axis for axis in (*spatial, key) if sum(axis.name in index.vars for index in at.args) == 1]
    rows = [x for x in once[:-1] if x in at.args and not any(x.name in value.vars for value in values)]
    if not rows or key not in once:
        return None
    row = max(reversed(rows), key=lambda axis: costs.points([axis.extent]))
    columns = [axis.name for axis in spatial if axis.name not in score.vars | guard.vars]
    own_row, own_key = (scores.definition.axes[at.args.index(axis)].name for axis in (row, key))
    widths = [
        main_axes(scores.definition.body)[0].extent,
        alg.product(stage.loops[x].var.extent for x in columns),
    ]
    regular = all(width.hi <= _DEEPEST for width in widths) and costs.points([row.extent]) >= _FEW_QUERIES
    pays = regular or costs.points(at.buffer.shape) >= _MANY_SCORES
    return Attention(scores.name, row.name, key.name, columns, own_row, own_key, pays)


class _Operands:
    """The reads of queries, keys and values that can have tiles, by the names that `cache_read` takes."""

    def __init__(self, s: Schedule, name: str, found: Attention) -> None:
        self.out, self.scores = StageSteps(s, name), StageSteps(s, found.scores)
        joint = softmax_in(self.out.stage.definition.body)
        assert joint and isinstance(joint.reducer, Softmax)
        self.joint, self.weights = joint, joint.reducer.weights
        self.terms = guard_and_term(joint)[1].args[2:]
        self.depth_axis = main_axes(self.scores.stage.definition.body)[0]
        products = [node.body for node in main_reductions(self.scores.stage.definition.body)]
        whole = self.depth_axis.extent.hi <= _DEEPEST
        self.queries = self.named(products, found.own_row, found.own_key) if whole else {}
        self.keys = self.named(products, found.own_key, found.own_row) if whole else {}
        self.values = self.named(self.terms, found.key, found.row)
        self.depth = self.scores.extent(self.depth_axis.name)
        self.width = self.out.extent(*found.columns)
        self.size = itemsize(joint.reducer.init.args[0].dtype)

    def named(self, terms: list[Expr] | tuple[Expr, ...], has: str, lacks: str) -> dict[str, Load]:
        reads = (at for term in terms for at in find(term, Load) if has in at.vars and lacks not in at.vars)
        bodies = (steps.stage.definition.body for steps in (self.out, self.scores))
        tensors = [at.buffer for body in bodies for at in find(body, Load)]
        plain = (at for at in reads if not any(index.reads for index in at.args))
        return {at.buffer.name if tensors.count(at.buffer) == 1 else show(at): at for at in plain}

    def on_tensor_cores(self, found: Attention, target: Target) -> bool:
        c = reuse.contraction(self.scores.stage)
        values = [term.args[0] for term in self.terms if is_op(term, "cast")]
        simple = len(self.queries) == len(self.keys) == len(self.terms) == len(found.columns) == 1
        halves = (
            is_half(self.weights)
            and values == [*self.values.values()] != []
            and values[0].dtype == self.weights
        )
        return bool(c and layouts.on_tensor_cores(c, target)) and simple and halves and not self.joint.ragged


def _lanes(at: Load, most: int) -> int:
    """Elements of a tile that can be copied at once."""
    address = alg.flat(at.args, at.buffer.shape)
    along = [var for var in find(at, Var) if alg.slope(address, var.name) == 1]
    rest = [alg.sub(address, var) for var in along[:1]] + [var.extent for var in along[:1]]
    return next(n for n in (most, 4, 2, 1) if n == 1 or (rest and all(alg.multiple_of(e, n) for e in rest)))


def _tiled(
    steps: StageSteps, found: Attention, queries: int, keys: int, width: int
) -> tuple[list[str], str, str, str, str]:
    """Gives the loops over groups, then those over a group's rows and columns, over blocks, and within one."""
    _innermost(steps, *found.columns, found.key)
    column = steps.fuse(found.columns, "column") if found.columns else steps.unit("column")
    batch = [loop for loop in steps.spatial if loop not in (found.row, column)]
    io, ii = steps.split(found.row, queries, "io", "ii")
    eo, ei = steps.split(column, width, "eo", "ei")
    jo, ji = steps.split(found.key, keys, "jo", "ji")
    steps.reorder(*batch, eo, io, jo, ii, ei, ji)
    return [*batch, eo, io], ii, ei, jo, ji


def _innermost(steps: StageSteps, *loops: str) -> None:
    steps.reorder(*(loop for loop in steps.stage.loops.names if loop not in loops), *loops)


def _bind_groups(steps: StageSteps, loops: list[str]) -> str:
    *outer, io = loops
    steps.bind({steps.fuse(outer, "batch"): "group.y", io: "group.x"})
    return io


def _in_panels(count: int) -> int:
    """The fewest columns that hold so many, and that a warpgroup can take."""
    return max(power_above(count), BLOCK) if count <= 64 else -(-count // 64) * 64


def _on_tensor_cores(found: Attention, operands: _Operands, target: Target) -> Pattern:
    depth, width = -(-operands.depth // BLOCK) * BLOCK, _in_panels(min(operands.width, _DEEPEST))

    def apply(
        steps: StageSteps,
        queries: int,
        keys: int,
        slots: int,
        instruction: str = "auto",
    ) -> None:
        wgmma = instruction == "wgmma" or (instruction == "auto" and target.wgmma and queries % 64 == 0)
        used = INSTRUCTIONS["wgmma" if wgmma else "mma"]
        rows = min(queries, used.rows * (2 if not wgmma and width <= 64 and queries > 64 else 1))
        groups, ii, ei, jo, ji = _tiled(steps, found, queries, keys, width)
        y, ii = steps.split(ii, rows, "y", "ii")
        steps.reorder(y, jo, ii)
        io = _bind_groups(steps, groups)
        steps.bind({y: "local.y"})
        steps.s = steps.s.tensor_core(steps.full(ii), steps.full(ei), steps.full(ji), used.name)
        steps.accumulate(y, "local" if operands.width % 8 == 0 else "private")
        with steps.of(found.scores) as inner:
            sides = zip(
                (found.own_row, found.own_key, operands.depth_axis.name), (rows, keys, depth), strict=True
            )
            _, marked = zip(*(inner.split(x, n, f"{x}o", f"{x}i") for x, n in sides), strict=True)
            _innermost(inner, *marked)
            i, j, k = map(inner.full, marked)
            inner.s = inner.s.tensor_core(i, j, k, used.name)
        steps.cache(found.scores, "private", jo, 1, computed=True)
        for tiles, at in ((operands.queries, io), (operands.keys | operands.values, jo)):
            for name, read in tiles.items():
                steps.cache(name, "local", at, _lanes(read, 8))
                steps.s = steps.s.swizzle_cache(name)
        if slots > 1:
            steps.s = steps.s.pipeline(steps.full(jo), slots)

    queries = min(128, max(power_above(operands.out.extent(found.row)), 64))
    longest = min(64, _in_panels(operands.out.extent(found.key)))
    shapes = [(queries, longest, 2), *((64, keys, 2) for keys in (longest, 32, BLOCK) if keys <= longest)]
    fitting = (
        x for x in shapes if 2 * (x[0] * depth + x[2] * x[1] * (depth + width)) <= target.most_local_bytes
    )
    queries, keys, slots = next(fitting, (64, BLOCK, 1))
    knobs: dict[str, Any] = {
        "queries": knob_around(queries, [64, 128, 192, 256], _QUERIES),
        "keys": knob_around(keys, [32, 64, 128], _KEYS),
        "slots": knob_around(slots, [1, 2, 3], _SLOTS),
    }
    if target.wgmma:
        knobs["instruction"] = knob("auto", *INSTRUCTIONS, help=INSTRUCTION_HELP)
    return Pattern(knobs, apply)


def _on_cores(found: Attention, operands: _Operands, target: Target) -> Pattern:
    """The items along a row share out its keys while they score them, and then its columns."""
    width = min(max(power_above(operands.width), 4), 128)
    team = min(width // 4, 16)

    def apply(steps: StageSteps, queries: int, keys: int, item_queries: int, slots: int) -> None:
        groups, ii, ei, jo, ji = _tiled(steps, found, queries, keys, width)
        y, ii = steps.split(ii, min(item_queries, queries), "y", "ii")
        eb, ei = steps.split(ei, 4 * team, "eb", "ei")
        x, ev = steps.split(ei, 4, "x", "ev")
        ji, ju = steps.split(ji, 4 if keys % 4 == 0 else 1, "ji", "ju")
        steps.reorder(y, x, jo, ji, ju, ii, eb, ev)
        io = _bind_groups(steps, groups)
        steps.bind({y: "local.y", x: "local.x"})
        steps.unroll(ju, ii, eb)
        steps.vectorize(ev)
        steps.accumulate(x)
        with steps.of(found.scores) as inner:
            do, di = inner.split(operands.depth_axis.name, 4 if operands.depth % 4 == 0 else 1, "do", "di")
            sides = zip(
                (found.own_row, found.own_key), (min(item_queries, queries), -(-keys // team)), strict=True
            )
            _, own = zip(*(inner.split(x, n, f"{x}o", f"{x}i") for x, n in sides), strict=True)
            _innermost(inner, do, di, *own)
            inner.unroll(di, *own)
        steps.cache(found.scores, "private", jo, 1, computed=True)
        for tiles, at in ((operands.queries, io), (operands.keys | operands.values, jo)):
            for name, read in tiles.items():
                steps.cache(name, "local", at, _lanes(read, 4))
                steps.s = steps.s.pad_cache(name, 4) if name in operands.keys else steps.s
        if slots > 1 and operands.keys | operands.values:
            steps.s = steps.s.pipeline(steps.full(jo), slots)

    def nbytes(queries: int, keys: int) -> int:
        depth = operands.depth + 4 if operands.keys else 0
        scored = -(-keys // team) * team  # each item of a team scores as many
        tiles = depth * (queries * len(operands.queries) + scored * len(operands.keys))
        tiles += keys * width * len(operands.values)
        return operands.size * (
            tiles + queries * (scored + 4 + 2 * team * (not target.ptx))
        )  # and their totals

    each = 8 if operands.size == 4 else 4
    queries = min(
        256 // team * each, 128, target.max_items // team * each, power_above(operands.out.extent(found.row))
    )
    keys = max(min(64, power_above(operands.out.extent(found.key))), 4)
    while nbytes(queries, keys) > target.most_local_bytes and max(queries, keys) > 4:
        queries, keys = (queries // 2, keys) if queries > keys else (queries, keys // 2)
    each = max(min(each, queries * team // 128), 1)
    keys = min(keys, 8 * team)
    knobs = {
        "queries": knob_around(queries, [32, 64, 128, 256], _QUERIES),
        "keys": knob_around(keys, [16, 32, 64, 128], _KEYS),
        "item_queries": knob_around(each, [2, 4, 8, 16], "Rows that each item keeps in registers"),
        "slots": knob_around(1, [1, 2], _SLOTS),
    }
    return Pattern(knobs, apply)


def _on_a_cpu(found: Attention, operands: _Operands, target: Target) -> Pattern:
    """Each lane of a vector has a row to itself, so keys and values are read as they lie, and no lanes are combined."""
    lanes = min(max(target.vector_bytes // operands.size, 2), 16)
    width = min(operands.width, _DEEPEST)

    def apply(steps: StageSteps, vector: int, query_vectors: int, keys: int, block: int) -> None:
        groups, ii, ei, jo, ji = _tiled(steps, found, vector * query_vectors, keys, width)
        ib, iv = steps.split(ii, vector, "ib", "iv")
        eb, ei = steps.split(ei, min(block, width), "eb", "ei")
        steps.reorder(eb, ji, ei, ib, iv)
        io = _bind_groups(steps, groups)
        steps.unroll(ei, ib)
        steps.vectorize(iv)
        steps.accumulate(io)
        with steps.of(found.scores) as inner:
            own_io, own_ii = inner.split(found.own_row, vector * query_vectors, "io", "ii")
            own_ib, own_iv = inner.split(own_ii, vector, "ib", "iv")
            jb, own_ji = inner.split(found.own_key, min(block, keys), "jb", "ji")
            _innermost(inner, own_io, jb, operands.depth_axis.name, own_ji, own_ib, own_iv)
            inner.unroll(own_ji, own_ib)
            inner.vectorize(own_iv)
        steps.cache(found.scores, "private", jo, 1, computed=True)
        axes = [axis.name for axis in operands.scores.stage.definition.axes]
        if axes.index(found.own_row) < axes.index(found.own_key):
            steps.s = steps.s.transpose_cache(found.scores)
        for name, read in operands.queries.items():
            steps.cache(name, "private", io, 1)
            steps.s = steps.s if found.own_row in read.args[-1].vars else steps.s.transpose_cache(name)

    vectors = min(4 if target.vector_bytes >= 64 else 2, -(-operands.out.extent(found.row) // lanes))
    knobs = {
        "vector": knob_around(lanes, [4, 8, 16], VECTOR_HELP),
        "query_vectors": knob_around(vectors, [1, 2, 3, 4], "Rows of scores for a group, in vectors"),
        "keys": knob_around(min(64, power_above(operands.out.extent(found.key))), [32, 64, 128, 256], _KEYS),
        "block": knob_around(4, [2, 4, 6, 8], "Keys, or columns, in a register block"),
    }
    return Pattern(knobs, apply)


def pattern(s: Schedule, name: str, found: Attention, target: Target) -> Pattern:
    operands = _Operands(s, name, found)
    if not target.gpu:
        return _on_a_cpu(found, operands, target)
    return (_on_tensor_cores if operands.on_tensor_cores(found, target) else _on_cores)(
        found, operands, target
    )
