"""Recipes for sums of products: matmul, batched matmul, convolution, and whatever else has their shape."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from labkit.ir import algebra as alg
from labkit.ir.dtypes import itemsize
from labkit.ir.expr import Load, find, is_op
from labkit.ir.target import Target
from labkit.recipes.base import VECTOR_HELP, Pattern, StageSteps, knob_around, power_below, typical_extent
from labkit.schedules import Schedule
from labkit.scheduling.knobs import knob
from labkit.scheduling.plan import BarrierKind, Fetch, Stage, main_reductions

_REGISTERS_A_GROUP = 65536

# The help of the knobs that both recipes for a GPU have.
_ROWS = "Rows of the result for each work-group"
_COLUMNS = "Columns of the result for each group"
_DEPTH = "Terms of the sum in each local tile. More take more local memory, and meet fewer barriers."
_STAGES = "Copies of each tile, for loading ahead. With 1, loading and computing take turns."
_BARRIER = "Stop at once, or arrive and wait later. Work that needs no local memory goes in between."
_PACK = "Inputs to lay out tile by tile first. An extra kernel does it, so that every load is wide."
_REGISTERS = "Most registers for an item; 0 is no cap. Fewer let more groups run at once, or spill."


@dataclass(frozen=True)
class Contraction:
    """Rows index only `a`, columns only `b`, and a batch both. The result's last axis is a column."""

    a: Load
    b: Load
    batch: list[str]
    rows: list[str]
    columns: list[str]
    dtype: str

    @property
    def cacheable(self) -> bool:
        """Not if both operands are one array: one cache could not hold both tiles."""
        return self.a.buffer is not self.b.buffer


@dataclass(frozen=True)
class _Tiling:
    """The knobs for a group's tiles on a GPU. A recipe that does not offer one leaves it at its default."""

    rows: int
    columns: int
    depth: int
    stages: int
    barrier: BarrierKind
    unroll: bool = True
    fetch: Fetch = "auto"
    pack: str = "none"
    registers: int = 0


def recognise(stage: Stage) -> Contraction | None:
    found = main_reductions(stage.definition.body)
    if len(found) != 1 or found[0].op != "add":
        return None
    product = found[0].body.args[0] if is_op(found[0].body, "cast") else found[0].body
    reads = [list(find(factor, Load)) for factor in product.args] if is_op(product, "multiply") else []
    if [len(loads) for loads in reads] != [1, 1]:
        return None
    (a,), (b,) = reads
    spatial = {loop.name: loop.var.extent for loop in stage.loops if not loop.reduces}
    own = [loop for loop in spatial if (loop in a.vars) != (loop in b.vars)]
    a, b = (b, a) if own and own[-1] in a.vars else (a, b)
    rows, columns = ([loop for loop in own if loop in operand.vars] for operand in (a, b))
    sides = (typical_extent(alg.product(spatial[loop] for loop in side)) for side in (rows, columns))
    if min(sides) < 4 or product.dtype == "bool":
        return None
    return Contraction(a, b, [loop for loop in spatial if loop not in own], rows, columns, found[0].dtype)


def _as_matrices(steps: StageSteps, c: Contraction) -> tuple[list[str], str, str, str]:
    reducing = steps.reducing
    steps.reorder(*c.batch, *c.rows, *c.columns, *reducing)
    batch = [steps.fuse(c.batch, "batch")] if c.batch else []
    return batch, steps.fuse(c.rows, "row"), steps.fuse(c.columns, "column"), steps.fuse(reducing, "k")


def _lanes(steps: StageSteps, at: Load, most: int, aligned: bool) -> tuple[int, bool]:
    """How many elements of an operand can be read at once, and whether they lie along the reduction."""
    for loop in reversed(steps.stage.loops.names):
        if steps.stride(at, loop) == 1 and (steps.extent(loop) > 4 or loop in steps.spatial):
            whole = [steps.stage.loops[loop].var.extent] if aligned or len(at.vars) > 2 else []
            if aligned:
                whole.append(alg.substitute(alg.flat(at.args, at.buffer.shape), {loop: alg.index(0)}))
            widths = (n for n in (16, 8, 4, 2, 1) if n <= most and all(alg.multiple_of(e, n) for e in whole))
            return next(widths), loop in steps.reducing
    # No single loop is long and contiguous, but the reduction's loops together may be, as a filter's are.
    dense = at.vars >= set(steps.reducing) and len(at.vars - set(steps.reducing)) == 1
    along_k = bool(at.args) and not at.args[-1].vars & set(steps.spatial)
    return (most if dense and along_k and steps.extent(*steps.reducing) % most == 0 else 1), along_k


def _on_cpu(steps: StageSteps, c: Contraction, target: Target, fused: set[str]) -> Pattern:
    """A panel of `b` is packed once, and stays in the L2 cache while blocks of registers pass down it."""
    lanes = min(max(target.vector_bytes // itemsize(c.dtype), 2), 16)
    columns = min(4 if target.vector_bytes >= 64 else 2, -(-steps.extent(*c.columns) // lanes))
    room = min(max(target.local_bytes // 2, 128 << 10), target.private_bytes // 2)
    deepest = power_below(room // (columns * lanes * itemsize(c.b.dtype)))
    fill = _lanes(steps, c.b, 16, aligned=False)[0]
    height = steps.extent(*c.rows)

    def apply(steps: StageSteps, rows: int, vectors: int, vector: int, depth: int, unroll: int) -> None:
        batch, i, j, k = _as_matrices(steps, c)
        jo, ji = steps.split(j, vectors * vector, "jo", "ji")
        ji, jv = steps.split(ji, vector, "ji", "jv")
        io, ii = steps.split(i, rows, "io", "ii")
        strips = min(-(-4 * target.compute_units // steps.extent(*batch, jo)), max(steps.extent(io) // 16, 1))
        each = -(-steps.extent(io) // strips) if steps.is_fixed(io) else 128
        strip, io = steps.split(io, each, "strip", "io")
        passes = -(-steps.extent(k) // depth)
        depth = -(-steps.extent(k) // passes) if steps.is_fixed(k) else min(depth, 512)
        ko, ki = steps.split(k, depth, "ko", "ki")
        ki, ku = steps.split(ki, unroll if steps.extent(ki) % unroll == 0 else 1, "ki", "ku")
        one_panel = steps.extent(ko) == 1 and steps.is_fixed(ko)
        outer, packed_at = ([io, ko], strip) if one_panel else ([ko, io], ko)
        steps.reorder(*batch, jo, strip, *outer, ki, ku, ii, ji, jv)
        steps.bind({jo: "group.y", strip: "group.x", **dict.fromkeys(batch, "group.z")})
        steps.unroll(ku, ii, ji)
        steps.vectorize(jv)
        steps.accumulate(io)
        if c.cacheable:
            steps.cache(c.b.buffer.name, "private", packed_at, min(fill, vector), c.b.buffer.name in fused)

    knobs = {
        "rows": knob_around(
            6 if height % 6 == 0 or height > 128 else 4,
            [1, 2, 4, 6, 8, 12],
            "Height of the register block, in rows",
        ),
        "vectors": knob_around(columns, [1, 2, 3, 4], "Width of the register block, in vectors"),
        "vector": knob_around(lanes, [4, 8, 16], VECTOR_HELP),
        "depth": knob_around(
            deepest,
            [128, 256, 512, 1024],
            "Terms of the sum in each packed panel. It should fit the L2 cache.",
        ),
        "unroll": knob_around(2, [1, 4], "Terms of the sum in one pass of the loop"),
    }
    return Pattern(knobs, apply)


def _tile(steps: StageSteps, c: Contraction, target: Target, sizes: list[tuple[int, int]]) -> tuple[int, int]:
    """The largest of `sizes` that still gives nearly every compute unit a group."""
    m, n = steps.extent(*c.rows), steps.extent(*c.columns)
    for rows, columns in sizes:
        groups = steps.extent(*c.batch) * -(-m // rows) * -(-n // columns)
        wanted = (4 if rows > 64 or columns > 64 else 0.9) * target.compute_units * 0.95
        if rows < 2 * m and columns < 2 * n and groups >= wanted:
            return rows, columns
    return sizes[-1]


def _pack(steps: StageSteps, at: Load, order: list[str], vector: int) -> None:
    """An earlier kernel lays an operand out tile by tile, with zeros past its edges."""
    read = next(own for own in steps.accesses()[1:] if own.buffer is at.buffer)
    axes = [loop.name for loop in steps.loops if loop.var.name in read.vars and loop.var.extent.hi != 1]
    steps.s = steps.s.cache_read(at.buffer.name, "global", vector=vector)
    steps.s = steps.s.transpose_cache(at.buffer.name, [axes.index(loop) for loop in order if loop in axes])


def _bind_tiles(steps: StageSteps, batch: list[str], io: str, jo: str, band: int) -> list[str]:
    """Groups that run together cover a band of rows, so they share operands in the L2 cache. Gives the row
    loops.
    """
    if band == 1 or batch or not steps.is_fixed(io) or steps.extent(io) % band:
        steps.bind({**dict.fromkeys(batch, "group.z"), io: "group.y", jo: "group.x"})
        return [io]
    outer, inner = steps.split(io, band, "band", "io")
    steps.bind({outer: "group.z", jo: "group.y", inner: "group.x"})
    return [outer, inner]


def _overlap(steps: StageSteps, ko: str, tiling: _Tiling, registers: int) -> None:
    if tiling.stages > 1:
        steps.s = steps.s.pipeline(
            steps.full(ko), tiling.stages, tiling.barrier, tiling.fetch, unroll=tiling.unroll
        )
    if registers:
        steps.s = steps.s.limit_registers(registers)


def _packable(c: Contraction, fused: set[str]) -> bool:
    return c.cacheable and not fused and not any(index.reads for at in (c.a, c.b) for index in at.args)


def _on_gpu(steps: StageSteps, c: Contraction, target: Target, fused: set[str]) -> Pattern:
    """Tiles of both operands pass through local memory, and each item holds blocks of 4 x 4 results."""
    wide = itemsize(c.dtype) > 4 or target.max_items < 256
    sizes = [(64, 128), (128, 64), (64, 64), (32, 32)][2 * wide :]
    tile = _tile(steps, c, target, sizes)
    a_lanes, a_along_k = _lanes(steps, c.a, 4, aligned=True)
    b_lanes, b_along_k = _lanes(steps, c.b, 4, aligned=True)

    def apply(steps: StageSteps, item_rows: int, item_columns: int, **shared: Any) -> None:
        tiling = _Tiling(**shared)
        batch, i, j, k = _as_matrices(steps, c)
        io, ii = steps.split(i, tiling.rows, "io", "ii")
        ib, ii = steps.split(ii, max(tiling.rows * 4 // item_rows, 4), "ib", "ii")
        y, ii = steps.split(ii, 4, "y", "ii")
        jo, ji = steps.split(j, tiling.columns, "jo", "ji")
        jb, ji = steps.split(ji, max(tiling.columns * 4 // item_columns, 4), "jb", "ji")
        x, jv = steps.split(ji, 4, "x", "jv")
        z, x = steps.split(x, min(8, steps.extent(x)), "z", "x")  # a warp of 8 x 4 items reads the least
        ko, ki = steps.split(k, tiling.depth, "ko", "ki")
        steps.reorder(*batch, io, jo, z, y, x, ko, ki, ib, ii, jb, jv)
        _bind_tiles(steps, batch, io, jo, 1)
        steps.bind({z: "local.z", y: "local.y", x: "local.x"})
        steps.unroll(*[ki] * c.cacheable, ib, ii, jb)  # uncached, every pass has guards
        steps.vectorize(jv)
        steps.accumulate(x)
        for at, lanes, along_k in ((c.a, a_lanes, a_along_k), (c.b, b_lanes, b_along_k)):
            if tiling.pack == "both" or (tiling.pack == "a" and at is c.a):
                _pack(steps, at, [*batch, io, jo, ko, ki, ib, jb, z, y, x, ii, jv], 4)
                lanes, along_k = 4, False
            if not c.cacheable:
                return
            steps.cache(at.buffer.name, "local", ko, lanes, computed=at.buffer.name in fused)
            if along_k:
                steps.s = steps.s.transpose_cache(at.buffer.name).pad_cache(at.buffer.name, 4)
        for at in (c.a, c.b):
            steps.cache(at.buffer.name, "private", ki, 4)
        most = max(_REGISTERS_A_GROUP // steps.extent(z, y, x) // 8 * 8, 16)
        _overlap(steps, ko, tiling, min(tiling.registers, most))

    step_bytes = 2 * (sum(tile) + 8) * max(itemsize(c.a.dtype), itemsize(c.b.dtype), 4)  # two padded stages
    each = 8 if max(tile) > 64 else 4
    knobs = {
        "rows": knob_around(tile[0], [32, 64, 128, 256], _ROWS),
        "columns": knob_around(tile[1], [32, 64, 128, 256], _COLUMNS),
        "depth": knob_around(min(16, power_below(target.local_bytes / step_bytes)), [8, 16, 32], _DEPTH),
        "item_rows": knob_around(
            8 if tile[0] >= 64 and not wide else 4, [4, 8, 16], "Rows that each item keeps in registers"
        ),
        "item_columns": knob_around(each, [4, 8, 16], "Columns each item keeps in registers"),
        "stages": knob_around(2, [1, 3, 4], _STAGES),
        "unroll": knob(
            False, True, help="Unroll the loop over a tile's copies. Their addresses become constants."
        ),
        "barrier": knob("full", "split", help=_BARRIER),
    }
    if _packable(c, fused):
        large = min(steps.extent(*c.rows), steps.extent(*c.columns)) >= 1000
        packs = large and min(a_lanes, b_lanes) < 4
        knobs["pack"] = knob("none", "a", "both", default="both" if packs else "none", help=_PACK)
    if target.ptx:  # with no cap, ptxas saves registers by putting off the fetch of the next tile
        knobs["registers"] = knob_around(
            168 if max(tile) >= 64 and not wide else 0, [0, 96, 128, 168, 255], _REGISTERS
        )
    return Pattern(knobs, apply)


def _on_tensor_cores(steps: StageSteps, c: Contraction, target: Target, fused: set[str]) -> Pattern:
    tile = _tile(steps, c, target, [(128, 128), (128, 64), (64, 64)])
    lanes = {at: _lanes(steps, at, 8, aligned=True)[0] for at in (c.a, c.b)}

    def apply(steps: StageSteps, warp_rows: int, warp_columns: int, band: int, **shared: Any) -> None:
        tiling = _Tiling(**shared)
        batch, i, j, k = _as_matrices(steps, c)
        io, ii = steps.split(i, tiling.rows, "io", "ii")
        z, ii = steps.split(ii, min(warp_rows, tiling.rows), "z", "ii")
        jo, ji = steps.split(j, tiling.columns, "jo", "ji")
        y, ji = steps.split(ji, min(warp_columns, tiling.columns), "y", "ji")
        ko, ki = steps.split(k, tiling.depth, "ko", "ki")
        steps.reorder(*batch, io, jo, z, y, ko, ii, ji, ki)
        rows_of_tiles = _bind_tiles(steps, batch, io, jo, band)
        steps.bind({z: "local.z", y: "local.y"})
        steps.accumulate(y)
        for at in (c.a, c.b):
            packs = tiling.pack == "both" or (tiling.pack == "a" and at is c.a)
            if packs:
                within = [z, ii, ki] if at is c.a else [ki, y, ji]
                _pack(steps, at, [*batch, *rows_of_tiles, jo, ko, *within], 8)
            steps.cache(at.buffer.name, "local", ko, 8 if packs else lanes[at], at.buffer.name in fused)
            steps.s = steps.s.swizzle_cache(at.buffer.name)
        steps.s = steps.s.tensor_core(*map(steps.full, (ii, ji, ki)))
        _overlap(steps, ko, tiling, tiling.registers)

    knobs = {
        "rows": knob_around(tile[0], [64, 128, 256], _ROWS),
        "columns": knob_around(tile[1], [64, 128, 256], _COLUMNS),
        "depth": knob_around(32, [16, 64], _DEPTH),
        "warp_rows": knob_around(tile[0] // 2, [32, 64, 128], "Rows of the result for each warp"),
        "warp_columns": knob_around(tile[1] // 2, [32, 64, 128], "Columns of the result for each warp"),
        "stages": knob_around(3, [1, 2, 4, 5], _STAGES),
        "barrier": knob("full", "split", help=_BARRIER),
        "band": knob_around(8, [1, 4, 16], "Rows of tiles that run side by side. They share the L2 cache."),
        "fetch": knob("auto", "registers", help="How a later tile reaches local memory. auto uses cp.async."),
        "registers": knob_around(0, [128, 168, 255], _REGISTERS),
    }
    if _packable(c, fused):
        knobs["pack"] = knob(
            "none", "a", "both", default="both" if min(lanes.values()) < 8 else "none", help=_PACK
        )
    return Pattern(knobs, apply)


def fusable(s: Schedule, name: str, c: Contraction, target: Target) -> set[str]:
    """The operands that are computed as their tiles are loaded, and so are never stored."""
    plan, found = s.plan, set()
    for at in (c.a, c.b) if target.gpu else (c.b,):
        stage = plan.stages.get(at.buffer.name)
        only_reader = [other.name for other in plan.readers[at.buffer.name]] == [name]
        reads = (other for other in find(plan.stages[name].definition.body, Load) if other is not at)
        in_epilogue = any(other.buffer is at.buffer for other in reads)
        # A window reads each element many times, and a padded copy is cheaper than as many tests.
        windowed = any(len(index.vars) > 1 for index in at.args)
        if stage and only_reader and not (windowed or in_epilogue or main_reductions(stage.definition.body)):
            found.add(stage.name)
    return found - set(plan.algorithm.output_names) if c.cacheable else set()


def pattern(s: Schedule, name: str, c: Contraction, target: Target) -> Pattern:
    steps, fused = StageSteps(s, name), fusable(s, name, c, target)
    if not target.gpu:
        return _on_cpu(steps, c, target, fused)
    factors = set(main_reductions(steps.stage.definition.body)[0].body.args)
    plain = factors == {alg.cast(at, "float32") for at in (c.a, c.b)}
    halves = plain and c.a.dtype == c.b.dtype == "float16" and c.cacheable
    return (_on_tensor_cores if halves and target.ampere else _on_gpu)(steps, c, target, fused)
