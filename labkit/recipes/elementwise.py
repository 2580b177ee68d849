"""Recipes for stages with no reduction: arithmetic on elements, and data movement."""

from __future__ import annotations

import math

from labkit.ir import algebra as alg
from labkit.ir.dtypes import itemsize
from labkit.ir.expr import Load, Var, is_op, walk
from labkit.ir.target import Target
from labkit.recipes.base import Pattern, Steps, choose, power_above, power_below
from labkit.scheduling.schedule import Schedule

_SHORT = 8  # a loop this short is unrolled rather than tiled
_CPU_BYTES_A_GROUP = 1 << 16


def _straighten(steps: Steps) -> None:
    """Splits each loop where an index divides it, which leaves the indices linear."""
    for _ in range(12):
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
        steps.split(var.name, divisor, f"{var.name}o", f"{var.name}i")


def _merge(steps: Steps) -> None:
    """Fuses neighbouring loops that every access walks as one."""
    tests = [node for node in walk(steps.stage.definition.body) if alg.compares_indices(node)]
    tested = {name for test in tests for name in alg.substitute(test, steps.stage.loops.values).vars}
    runs: list[list[str]] = []
    for loop in steps.spatial:
        last = runs[-1][-1] if runs else ""
        if runs and not {loop, last} & tested and all(
            (inner := steps.stride(at, loop)) is not None and steps.stride(at, last) == inner * steps.extent(loop)
            for at in steps.accesses()
        ) or runs and 1 in (steps.extent(loop), steps.extent(*runs[-1])):  # fmt: skip
            runs[-1].append(loop)
        else:
            runs.append([loop])
    for run in runs:
        steps.fuse(run, "_".join(run) if len(run) < 4 else run[-1])


def _tidy(steps: Steps) -> Steps:
    _straighten(steps)
    _merge(steps)
    return steps


def _main_read(steps: Steps) -> Load | None:
    reads = [at for at in steps.accesses()[1:] if at.vars]
    return max(reads, key=lambda at: (len(at.vars), itemsize(at.dtype)), default=None)


def _aligned_lanes(steps: Steps, loop: str, most: int) -> int:
    """The widest vector along `loop` that starts on a multiple of its size in every array."""
    extent = steps.stage.loops[loop].var.extent
    starts = [alg.substitute(alg.flat(at.args, at.buffer.shape), {loop: alg.index(0)}) for at in steps.accesses() if steps.stride(at, loop) == 1]
    lanes = most
    while lanes > 1 and not all(alg.multiple_of(e, lanes) for e in (*starts, *([extent] if steps.spatial[1:] else []))):
        lanes //= 2
    return lanes


def _transposing(steps: Steps, target: Target, source: Load, along: str, across: list[str], width: int) -> Pattern:
    """The source runs along one loop and the result across others, so a tile is turned in fast memory."""
    name = source.buffer.name
    aligned = steps.extent(along) % 4 == steps.extent(*across) % 4 == 0

    def tiles(steps: Steps, rows: int, columns: int) -> tuple[str, str, str]:
        last = steps.fuse(across, "across")
        outer = [loop for loop in steps.spatial if loop not in (along, last)]
        row_tile, row = steps.split(along, rows, f"{along}o", f"{along}i")
        column_tile, column = steps.split(last, columns, f"{last}o", f"{last}i")
        steps.reorder(*outer, row_tile, column_tile, row, column)
        tile = steps.fuse([*outer, row_tile, column_tile], "tile")
        steps.bind({tile: "group.x"})
        return tile, row, column

    def fit(tile: int, *loops: str) -> int:
        return min(tile, power_above(steps.extent(*loops)))

    def on_gpu(steps: Steps, tile: int, vector: int, items: int, pad: int) -> None:
        columns = fit(tile, *across)
        at, row, column = tiles(_tidy(steps), fit(tile, along), columns)
        x, lane = steps.split(column, min(vector, columns), "x", "lane")
        turn, y = steps.split(row, min(max(items // steps.extent(x), 1), steps.extent(row)), "turn", "y")
        steps.bind({x: "local.x", y: "local.y"})
        steps.unroll(turn)
        steps.vectorize(lane)
        steps.cache(name, "local", at, vector)
        steps.s = steps.s.pad_cache(name, pad * (vector if width < 4 else 1))

    def on_cpu(steps: Steps, tile: int, vector: int, pad: int) -> None:
        at, _, column = tiles(_tidy(steps), fit(tile, along), fit(tile, *across))
        steps.vectorize(steps.split(column, min(vector, steps.extent(column)), "x", "lane")[1])
        steps.cache(name, "private", at, vector)
        steps.s = steps.s.pad_cache(name, pad * max(16 // width, 1))

    if not target.gpu:
        knobs = {"tile": choose(128 if width <= 8 else 64, 16, 32, 64, 256), "vector": choose(16, 1, 4, 8), "pad": choose(1, 0, 4)}
        return Pattern(knobs, on_cpu)
    tile = 128 if width == 1 and aligned else 64 if 65 * 64 * max(width, 4) <= target.local_bytes else 32
    knobs = {
        "tile": choose(tile if target.language == "opencl" else min(tile, 64), 16, 32, 64, 128),
        "vector": choose(max(4 // width, 1) if aligned else 1, 1, 2, 4, 8),
        "items": choose(min(256, target.max_items), 128, 512),
        "pad": choose(1, 0),
    }
    return Pattern(knobs, on_gpu)


def _streaming(steps: Steps, target: Target, near: list[str], width: int) -> Pattern:
    """Walks the result in order. `near` are short loops that the source runs along, kept in one work-item."""
    last = [loop for loop in steps.spatial if loop not in near][-1]
    length, widest = steps.extent(last), max(target.vector_bytes // width, 1)
    strides = {steps.stride(at, last) for at in steps.accesses()}
    lanes = _aligned_lanes(steps, last, min(widest, 16))
    # Long rows that vectors do not suit are dealt out an element at a time, with one row to an item.
    by_rows = length >= 64 and len(steps.spatial) > 1 and lanes * width < 4 * (1 + (width >= 4))

    def on_gpu(steps: Steps, vector: int, unroll: int, items: int) -> None:
        loops = [loop for loop in _tidy(steps).spatial if loop not in near]
        steps.reorder(*loops, *near)
        if by_rows:
            piece, lane = steps.split(last, vector, "piece", "lane")
            pieces = steps.extent(piece)
            unroll = -(-pieces // (32 * -(-pieces // (32 * unroll)))) if steps.is_fixed(piece) else unroll
            rest, x = steps.split(piece, 32, "rest", "x")
            chunk, turn = steps.split(rest, unroll, "chunk", "turn")
            group, y = steps.split(steps.fuse([*loops[:-1], chunk], "strip"), max(items // 32, 1), "group", "y")
            steps.bind({group: "group.x", y: "local.y", x: "local.x"})
        else:
            piece, lane = steps.split(steps.fuse(loops, "flat"), vector, "piece", "lane")
            rest, item = steps.split(piece, min(items, power_above(steps.extent(piece))), "rest", "item")
            group, turn = steps.split(rest, min(unroll, steps.extent(rest)), "group", "turn")
            steps.bind({group: "group.x", item: "local.x"})
        steps.unroll(turn, *near)
        steps.vectorize(lane)

    def on_cpu(steps: Steps, vector: int, chunk: int) -> None:
        loops = [loop for loop in _tidy(steps).spatial if loop not in near]
        short: list[str] = []
        while len(loops) > 1 and steps.is_fixed(loops[-1]) and steps.extent(loops[-1], *short, *near) <= 2 * _SHORT and steps.extent(loops[-1]) < max(vector, _SHORT):
            short.insert(0, loops.pop())
        steps.reorder(*loops, *near, *short)
        inner = loops.pop()
        each = steps.extent(*near, *short)
        if not loops or steps.extent(inner) * each > chunk or not steps.is_fixed(inner):
            outer, inner = steps.split(inner, min(max(chunk // each, vector), power_above(steps.extent(inner)) if steps.is_fixed(inner) else chunk), f"{inner}o", f"{inner}i")
            loops.append(outer)
        steps.deal(loops, chunk // (steps.extent(inner) * each))
        steps.unroll(*near, *short)
        if vector > 1 and not short:
            steps.vectorize(steps.split(inner, min(vector, steps.extent(inner)), "piece", "lane")[1])

    if target.gpu:
        vector = 1 if by_rows else lanes if lanes * width >= 4 and strides <= {0, 1} else min(widest, 4 if width < 4 else 1 + 3 * (strides <= {0, 1}))
        unroll = max(min(32 // (vector * width * steps.extent(*near)), 8), 1) if vector * width < 16 else 1
        knobs = {"vector": choose(vector, 1, 2, 4, 8, 16), "unroll": choose(unroll, 1, 2, 4, 8, 16), "items": choose(min(256, target.max_items), 64, 128, 512)}
        return Pattern(knobs, on_gpu)
    total = math.prod(steps.extent(loop) for loop in steps.spatial)
    chunk = max(min(_CPU_BYTES_A_GROUP // width, power_below(total // (4 * target.compute_units))), 1024)
    vector = min(widest, 64, power_below(length)) if strides <= {0, 1, -1} else 1
    return Pattern({"vector": choose(vector, 1, 2, 4, 8, 16), "chunk": choose(chunk, 1024, 4096, 16384, 65536)}, on_cpu)


def pattern(s: Schedule, name: str, target: Target) -> Pattern:
    steps = _tidy(Steps(s, name))
    if not steps.spatial:
        return Pattern({}, lambda steps: None)
    width = max(itemsize(at.dtype) for at in steps.accesses() if steps.stride(at, steps.spatial[-1]) != 0 or at.buffer.name == name)
    source = _main_read(steps)
    along = next((loop for loop in reversed(steps.spatial) if source and steps.stride(source, loop) in (1, -1)), None)
    if source is None or along is None or along == steps.spatial[-1]:
        return _streaming(steps, target, [], width)
    if steps.extent(along) <= _SHORT and steps.is_fixed(along):
        return _streaming(steps, target, [along], width)
    across: list[str] = []
    for loop in reversed(steps.spatial[steps.spatial.index(along) + 1 :]):
        across = [loop, *across] if steps.extent(*across) < 32 else across
    plain = sum(at.buffer is source.buffer for at in steps.accesses()) == 1 and not any(at.reads for at in source.args)
    if steps.extent(*across) <= _SHORT or not plain:
        return _streaming(steps, target, [], width)
    return _transposing(steps, target, source, along, across, width)
