"""Recipes for stages with no reduction: arithmetic on elements, and data movement."""

from __future__ import annotations

import math

from labkit.ir import algebra as alg
from labkit.ir.dtypes import itemsize
from labkit.ir.expr import Load, Var, is_op, load, walk
from labkit.ir.target import Target
from labkit.recipes import reuse
from labkit.recipes.base import (
    ITEMS_HELP,
    VECTOR_HELP,
    Pattern,
    StageSteps,
    knob_around,
    power_above,
    power_below,
)
from labkit.schedules import Schedule

_SHORT = 8  # a loop this short is unrolled rather than tiled
_LINE_BYTES = 128
_CPU_BYTES_A_GROUP = 1 << 16


def _straighten(steps: StageSteps) -> None:
    """Splits each loop where an index divides it, which leaves the indices linear."""
    axis_of: dict[str, str] = {}
    for letter in "abcdefghijkl":
        divisions = [
            (node.args[0], divisor)
            for at in steps.accesses()
            for node in walk(at)
            if is_op(node, "floor_divide", "remainder") and (divisor := alg.fixed(node.args[1]))
            if isinstance(node.args[0], Var) and node.args[0].extent.hi % divisor == 0
        ]
        if not divisions:
            return
        var, divisor = max(divisions, key=lambda found: found[1])
        axis = axis_of.get(var.name, var.name)  # its parts are j_a, j_b, ..., and j_rest
        axis_of |= dict.fromkeys(steps.split(var.name, divisor, f"{axis}_{letter}", f"{axis}_rest"), axis)


def _tested(steps: StageSteps) -> set[str]:
    """The loops that a `where` depends on."""
    tests = [node for node in walk(steps.stage.definition.body) if alg.compares_indices(node)]
    return {name for test in tests for name in alg.substitute(test, steps.stage.loops.values).vars}


def _merge(steps: StageSteps) -> None:
    """Fuses neighbouring loops that every access walks as one."""
    tested = _tested(steps)

    def continues(run: list[str], loop: str) -> bool:
        strides = [(steps.stride(at, run[-1]), steps.stride(at, loop)) for at in steps.accesses()]
        dense = all(inner is not None and outer == inner * steps.extent(loop) for outer, inner in strides)
        return (dense and not {loop, run[-1]} & tested) or 1 in (steps.extent(loop), steps.extent(*run))

    runs: list[list[str]] = []
    for loop in steps.spatial:
        if runs and continues(runs[-1], loop):
            runs[-1].append(loop)
        else:
            runs.append([loop])
    for run in runs:
        steps.fuse(run, "_".join(run) if len(run) < 4 else run[-1])


def _tidy(steps: StageSteps) -> StageSteps:
    _straighten(steps)
    _merge(steps)
    return steps


def _main_read(steps: StageSteps) -> Load | None:
    """The one that brings in the most. Of equals, one that runs across the result's rows."""
    reads = [at for at in steps.accesses()[1:] if at.vars]

    def weight(at: Load) -> tuple[int, bool, int]:
        return len(at.vars), steps.stride(at, steps.spatial[-1]) not in (None, 0, 1, -1), itemsize(at.dtype)

    return max(reads, key=weight, default=None)


def _turned(steps: StageSteps, along: str) -> list[str]:
    """The plain reads that run along a loop other than the last, by the names that `cache_read` takes."""
    values, found = steps.stage.loops.values, []
    for operand in reuse.operands(steps.stage, [steps.stage.definition.body]):
        reads = [
            load(at.buffer, *(alg.substitute(index, values) for index in at.args)) for at in operand.reads
        ]
        moves = steps.stride(reads[0], along) in (1, -1) and steps.stride(reads[0], steps.spatial[-1]) != 0
        if moves and len(reads) == 1 and not operand.indirect:
            found.append(operand.name)
    return found


def _aligned_lanes(steps: StageSteps, loop: str, most: int) -> int:
    """The widest vector along `loop` that starts on a multiple of its size in every array."""
    along = [at for at in steps.accesses() if steps.stride(at, loop) == 1]
    starts = [alg.substitute(alg.flat(at.args, at.buffer.shape), {loop: alg.index(0)}) for at in along]
    if steps.spatial[1:]:
        starts.append(steps.stage.loops[loop].var.extent)
    lanes = most
    while lanes > 1 and not all(alg.multiple_of(start, lanes) for start in starts):
        lanes //= 2
    return lanes


def _transposing(
    steps: StageSteps, target: Target, names: list[str], along: str, across: list[str], width: int
) -> Pattern:
    """The source runs along one loop and the result across others, so a tile is turned in fast memory."""
    aligned = steps.extent(along) % 4 == steps.extent(*across) % 4 == 0

    def tiles(steps: StageSteps, rows: int, columns: int) -> tuple[str, str, str]:
        last = steps.fuse(across, "across")
        outer = [loop for loop in steps.spatial if loop not in (along, last)]
        row_tile, row = steps.split(along, rows, f"{along}o", f"{along}i")
        column_tile, column = steps.split(last, columns, f"{last}o", f"{last}i")
        steps.reorder(*outer, row_tile, column_tile, row, column)
        tile = steps.fuse([*outer, row_tile, column_tile], "tile")
        steps.bind({tile: "group.x"})
        return tile, row, column

    def fit(tile: int) -> tuple[int, int]:
        """Rows and columns. A short side is taken whole, and the other grows to keep the tile's area."""
        rows, columns = steps.extent(along), steps.extent(*across)
        if min(rows, columns) >= tile:
            return tile, tile
        other = min(power_below(tile * tile / min(rows, columns)), 256)
        return (rows, min(other, columns)) if rows < columns else (min(other, rows), columns)

    def on_gpu(steps: StageSteps, tile: int, vector: int, items: int, pad: int) -> None:
        at, row, column = tiles(_tidy(steps), *fit(tile))
        x, lane = steps.split(column, min(vector, steps.extent(column)), "x", "lane")
        turn, y = steps.split(row, min(max(items // steps.extent(x), 1), steps.extent(row)), "turn", "y")
        steps.bind({x: "local.x", y: "local.y"})
        steps.unroll(turn)
        steps.vectorize(lane)
        for name in names:
            steps.cache(name, "local", at, vector)
            steps.s = steps.s.pad_cache(name, pad * max(4 // width, 1) * (fit(tile)[0] % 2 == 0))

    def on_cpu(steps: StageSteps, tile: int, vector: int, pad: int) -> None:
        at, _, column = tiles(_tidy(steps), *fit(tile))
        steps.vectorize(steps.split(column, min(vector, steps.extent(column)), "x", "lane")[1])
        for name in names:
            steps.cache(name, "private", at, vector)
            steps.s = steps.s.pad_cache(name, pad * max(16 // width, 1))

    if not target.gpu:
        knobs = {
            "tile": knob_around(
                128 if width <= 8 else 64, [16, 32, 64, 256], "Side of the tile turned in the cache"
            ),
            "vector": knob_around(16, [1, 4, 8], VECTOR_HELP),
            "pad": knob_around(
                1, [0, 4], "Gap after each tile row, in 16 bytes. It spreads a column over the cache."
            ),
        }
        return Pattern(knobs, on_cpu)
    tile = 64 if 65 * 64 * max(width, 4) * len(names) <= target.local_bytes else 32
    knobs = {
        "tile": knob_around(tile, [16, 32, 64, 128], "Side of the tile turned in local memory"),
        "vector": knob_around(max(4 // width, 1) if aligned else 1, [1, 2, 4, 8], VECTOR_HELP),
        "items": knob_around(min(512 if width >= 4 else 128, target.max_items), [128, 256, 512], ITEMS_HELP),
        "pad": knob_around(1, [0], "Gap after each row of the tile. It spreads a column over the banks."),
    }
    return Pattern(knobs, on_gpu)


def _repeating_loop(steps: StageSteps, loops: list[str]) -> str | None:
    """An outer loop that every access steps through evenly, so that one index serves many of its passes."""
    tested = _tested(steps)
    for n, loop in enumerate(loops[:-1]):
        even = loop not in tested and all(steps.stride(at, loop) is not None for at in steps.accesses())
        if even and steps.extent(loop) >= 16 and steps.extent(*loops[n + 1 :]) >= 256:
            return loop
    return None


def _on_gpu(steps: StageSteps, target: Target, near: list[str], width: int) -> Pattern:
    """Walks the result in order. `near` are short loops that reread the same memory, kept in one work-item."""
    loops = [loop for loop in steps.spatial if loop not in near]
    last, widest = loops[-1], min(max(target.vector_bytes // width, 1), 16)
    contiguous = {steps.stride(at, last) for at in steps.accesses()} <= {0, 1}
    lanes = _aligned_lanes(steps, last, widest) if contiguous else 1
    # Without wide vectors, an item needs several elements on their way at once, and cheap indices for them.
    narrow = lanes * width < 16
    repeating = _repeating_loop(steps, loops) if narrow else None
    by_rows = narrow and len(loops) > 1 and not repeating and steps.extent(last) >= 64

    def apply(steps: StageSteps, vector: int, unroll: int, items: int) -> None:
        _tidy(steps).reorder(*loops, *near)
        if repeating:
            cut = loops.index(repeating)
            outer, turn = steps.split(repeating, unroll, "strip", "turn")
            piece, lane = steps.split(steps.fuse(loops[cut + 1 :], "flat"), vector, "piece", "lane")
            rest, item = steps.split(piece, min(items, power_above(steps.extent(piece))), "rest", "item")
            steps.reorder(rest, item, turn)
            steps.bind({steps.fuse([*loops[:cut], outer, rest], "group"): "group.x", item: "local.x"})
        elif by_rows:
            piece, lane = steps.split(last, vector, "piece", "lane")
            pieces = steps.extent(piece)
            unroll = -(-pieces // (32 * -(-pieces // (32 * unroll)))) if steps.is_fixed(piece) else unroll
            rest, x = steps.split(piece, 32, "rest", "x")
            chunk, turn = steps.split(rest, unroll, "chunk", "turn")
            strip = steps.fuse([*loops[:-1], chunk], "strip")
            group, y = steps.split(strip, max(items // 32, 1), "group", "y")
            steps.bind({group: "group.x", y: "local.y", x: "local.x"})
        else:
            piece, lane = steps.split(steps.fuse(loops, "flat"), vector, "piece", "lane")
            rest, item = steps.split(piece, min(items, power_above(steps.extent(piece))), "rest", "item")
            group, turn = steps.split(rest, min(unroll, steps.extent(rest)), "group", "turn")
            steps.bind({group: "group.x", item: "local.x"})
        steps.unroll(turn, *near)
        steps.vectorize(lane)

    vector = lanes if lanes * width >= 4 or by_rows else max(4 // width, 1)
    if repeating and (steps.extent(*loops[loops.index(repeating) + 1 :]) % vector or _tested(steps)):
        vector = 1
    deep = len(loops) > 3
    in_flight = 32 if deep or (width < 4 and vector > 1) else 16  # bytes; more where indices are dear
    unroll = max(min(in_flight // (vector * width * steps.extent(*near)), 16), 1) if narrow or deep else 1
    knobs = {
        "vector": knob_around(vector, [1, 2, 4, 8, 16], VECTOR_HELP),
        "unroll": knob_around(unroll, [1, 2, 4, 8, 16, 32], "Vectors that each work-item handles"),
        "items": knob_around(min(256, target.max_items), [64, 128, 512], ITEMS_HELP),
    }
    return Pattern(knobs, apply)


def _on_cpu(steps: StageSteps, target: Target, near: list[str], width: int) -> Pattern:
    """Each group of one item runs plain nested loops over a chunk of the result."""
    last = [loop for loop in steps.spatial if loop not in near][-1]

    def apply(steps: StageSteps, vector: int, chunk: int) -> None:
        loops = [loop for loop in _tidy(steps).spatial if loop not in near]
        short: list[str] = []
        while loops[1:] and steps.is_fixed(loops[-1]):
            if steps.extent(loops[-1]) >= _SHORT or steps.extent(loops[-1], *short, *near) > 2 * _SHORT:
                break
            short.insert(0, loops.pop())
        steps.reorder(*loops, *near, *short)
        nested, each = [loops.pop()], steps.extent(*near, *short)
        while loops[1:] and steps.is_fixed(loops[-1], *nested):
            if steps.extent(loops[-1], *nested) * each > chunk:
                break
            nested.insert(0, loops.pop())
        if not loops or steps.extent(*nested) * each > chunk or not steps.is_fixed(*nested):
            longest = power_above(steps.extent(*nested)) if steps.is_fixed(*nested) else chunk
            length = min(max(chunk // each, vector), longest)
            outer, nested[0] = steps.split(nested[0], length, f"{nested[0]}o", f"{nested[0]}i")
            loops.append(outer)
        steps.chunk_per_group(loops, min(chunk // (steps.extent(*nested) * each), steps.extent(*loops)))
        steps.unroll(*near, *short)
        if vector > 1 and not short:
            row = nested[-1]
            # A short row is not split: it becomes a few vectors of falling width, with no guard.
            if not steps.is_fixed(row) or steps.extent(row) > 16 * vector:
                _, row = steps.split(row, min(vector, steps.extent(row)), "piece", "lane")
            steps.vectorize(row)

    total = math.prod(steps.extent(loop) for loop in steps.spatial)
    chunk = max(min(_CPU_BYTES_A_GROUP // width, power_below(total // (4 * target.compute_units))), 1024)
    contiguous = {steps.stride(at, last) for at in steps.accesses()} <= {0, 1, -1}
    widest = min(max(target.vector_bytes // width, 1), 16, power_below(steps.extent(last)))
    knobs = {
        "vector": knob_around(widest if contiguous else 1, [1, 2, 4, 8, 16], VECTOR_HELP),
        "chunk": knob_around(chunk, [1024, 4096, 16384, 65536], "Elements that a core takes at a time"),
    }
    return Pattern(knobs, apply)


def pattern(s: Schedule, name: str, target: Target) -> Pattern:
    steps = _tidy(StageSteps(s, name))
    if not steps.spatial:
        return Pattern({}, lambda steps: None)
    *outer, last = steps.spatial
    moving = [at for at in steps.accesses() if steps.stride(at, last) != 0 or at.buffer.name == name]
    width = max(itemsize(at.dtype) for at in moving)
    streaming, source = _on_gpu if target.gpu else _on_cpu, _main_read(steps)
    if source is None:
        return streaming(steps, target, [], width)
    strides = {
        loop: abs(stride) for loop in steps.spatial if (stride := steps.stride(source, loop)) is not None
    }
    along = next((loop for loop in reversed(steps.spatial) if strides.get(loop) == 1), last)
    across: list[str] = []
    for loop in reversed(steps.spatial[steps.spatial.index(along) + 1 :]):
        across = [loop, *across] if steps.extent(*across) < 32 else across
    if min(steps.extent(along), steps.extent(*across)) > _SHORT and (turned := _turned(steps, along)):
        return _transposing(steps, target, turned, along, across, width)
    near: list[str] = []
    for n, loop in enumerate(outer):
        far = 0 if target.gpu and not strides.get(loop) else 4096
        far_in_result = steps.extent(*steps.spatial[n + 1 :]) * width > far
        close_in_source = strides.get(loop, _LINE_BYTES) * width < _LINE_BYTES
        if far_in_result and close_in_source and steps.is_fixed(loop) and steps.extent(loop, *near) <= _SHORT:
            near.append(loop)
    return streaming(steps, target, near, width)
