"""How the operands of a reduction lie in memory, and the copies that mend it where they lie badly."""

from __future__ import annotations

from labkit.ir import algebra as alg
from labkit.ir.dtypes import HALVES, itemsize
from labkit.ir.expr import Buffer, Load, Var, find, is_op, walk
from labkit.ir.matrices import PIECE_BYTES
from labkit.ir.target import Target
from labkit.lowering.ring import MOST_AXES
from labkit.recipes import costs, reuse
from labkit.recipes.base import StageSteps, stride_of
from labkit.recipes.reuse import Contraction, Operand
from labkit.schedules import Schedule
from labkit.scheduling.plan import Stage, main_axes, softmax_in

_NARROW = 8  # columns that fill no vector
_FEW_ENTRIES = 4
_LONG_SIDE = 3072
_MANY_READS = 1 << 18  # that pay for a launch


def lanes(steps: StageSteps, operand: Operand, most: int, aligned: bool) -> tuple[int, bool]:
    """How many elements of an operand can be read at once, and whether they lie along the reduction."""
    at = operand.reads[0]
    for loop in reversed(steps.stage.loops.names):
        if steps.stride(at, loop) == 1 and (steps.extent(loop) > 4 or loop in steps.spatial):
            whole = [steps.stage.loops[loop].var.extent] if aligned or len(at.vars) > 2 else []
            if aligned:
                whole.append(alg.substitute(alg.flat(at.args, at.buffer.shape), {loop: alg.index(0)}))
            widths = (n for n in (16, 8, 4, 2, 1) if n <= most and all(alg.multiple_of(e, n) for e in whole))
            return next(widths), loop in steps.reducing
    # No single loop is long and contiguous, but the reduction's loops together may be, as a filter's are.
    dense = at.vars >= set(steps.reducing) and len(at.vars - set(steps.reducing)) == 1
    along_k = bool(at.args) and at.args[-1].vars <= set(steps.reducing)
    return (most if dense and along_k and steps.extent(*steps.reducing) % most == 0 else 1), along_k


def vector_side(stage: Stage, c: Contraction) -> list[str]:
    """The side that a CPU runs its vectors along: the columns, unless they are too few."""
    rows, columns = (costs.points(stage.loops[x].var.extent for x in side) for side in (c.rows, c.columns))
    return c.rows if columns < min(_NARROW, rows) else c.columns


def panels(stage: Stage, c: Contraction) -> list[Operand]:
    """The operands that a CPU packs into panels."""
    return [operand for operand in c.along(vector_side(stage, c)) if not operand.indirect]


def on_tensor_cores(c: Contraction, target: Target) -> bool:
    if not target.ampere or len(c.terms) != 1 or len(c.along(c.rows)) != 1 or len(c.along(c.columns)) != 1:
        return False
    reads = [at for operand in c.operands for at in operand.reads]
    if len(reads) != 2 or reads[0].dtype != reads[1].dtype or reads[0].dtype not in HALVES:
        return False
    if any(index.reads for at in reads for index in at.args):
        return False
    a, b = (alg.cast(at, "float32") for at in reads)
    return c.terms[0] in (alg.apply("multiply", a, b), alg.apply("multiply", b, a))


def in_boxes(steps: StageSteps, c: Contraction, depth: int = 1) -> bool:
    """Whether each tile is a plain box of an array, whose rows start on 16 bytes, as a bulk copy needs."""
    sides = {*c.rows, *c.columns, *steps.reducing}

    def is_box(operand: Operand) -> bool:
        at, unit = operand.reads[0], PIECE_BYTES // itemsize(operand.buffer.dtype)
        moving = [(index, index.vars & sides) for index in at.args if index.vars & sides]
        plain = len(moving) == 2 and all(len(own) == 1 and alg.slope(x, min(own)) == 1 for x, own in moving)
        if not (plain and at.args[-1].vars & sides and len(at.args) <= MOST_AXES and len(operand.reads) == 1):
            return False
        terms = steps.stage.loops[k := steps.reducing[0]].var.extent
        ends = (alg.substitute(x, {k: terms}) is n for x, n in zip(at.args, at.buffer.shape, strict=True))
        return (
            (alg.multiple_of(terms, depth) or any(ends))  # the copy engine gives zeros only past the array
            and alg.multiple_of(at.buffer.shape[-1], unit)
            and lanes(steps, operand, unit, aligned=True)[0] == unit
        )

    simple = len(sides) == 3 and sides <= set(steps.stage.loops.values)
    return simple and not any(operand.indirect for operand in c.operands) and all(map(is_box, c.operands))


def suits_bulk_copies(steps: StageSteps, c: Contraction, target: Target) -> bool:
    """For a product of float32 that is so large that transposing an operand for the copy engine costs little."""
    if not (target.bulk_copies and target.large_local_bytes and len(c.operands) == 2 and len(c.terms) == 1):
        return False
    a, b = (operand.reads[0] for operand in c.operands)
    bare = c.terms[0] in (alg.apply("multiply", a, b), alg.apply("multiply", b, a)) and a.dtype == "float32"
    large = (
        min(steps.extent(*c.rows), steps.extent(*c.columns), 3 * steps.extent(*steps.reducing)) >= _LONG_SIDE
    )
    return bare and large and steps.is_fixed(*steps.stage.loops.names) and in_boxes(steps, c)


def _moved_last(s: Schedule, at: Load, var: Var) -> Schedule:
    """With the axis that `var` runs along made the last of the tensor, if nothing else reads that."""
    (reader, *others) = s.plan.readers[at.buffer.name]
    reads = [other for other in find(reader.definition.body, Load) if other.buffer is at.buffer]
    if others or reads != [at] or var not in at.args or stride_of(at, var.name) == 1:
        return s
    return s.repack(at.buffer.name, sorted(range(len(at.args)), key=lambda n: at.args[n] is var))


def _scatters(stage: Stage, table: Buffer) -> bool:
    """Whether work-items read a table at different places. Those of a filter walk it in step."""
    in_step = {axis.name for axis in main_axes(stage.definition.body)} if reuse.window(stage) else set()
    reads = (at for at in find(stage.definition.body, Load) if at.buffer is table)
    return any(index.reads or index.vars - in_step for at in reads for index in at.args)


def _out_of_constant_memory(s: Schedule) -> Schedule:
    """It serves a warp one address at a time, so a table that is read all over is first copied to a buffer."""
    for table in s.plan.algorithm.tables:
        readers = (stage for stage in s.plan.readers[table.name] if _scatters(stage, table))
        reads = sum(costs.points(loop.var.extent for loop in stage.loops) for stage in readers)
        if costs.points(table.shape) > _FEW_ENTRIES and reads >= _MANY_READS:
            s = s.repack(table.name, list(range(len(table.shape))))
    return s


def repacked(s: Schedule, target: Target) -> Schedule:
    s = _out_of_constant_memory(s) if target.gpu else s
    for stage in [stage for stage in s.plan.stages.values() if stage.definition.body.reduces]:
        steps = StageSteps(s, stage.name)
        reducing = [loop.var for loop in stage.loops if loop.reduces]
        c = reuse.contraction(steps.stage)
        if c and on_tensor_cores(c, target):
            # Windows rule out wide copies, unless the channels come last.
            reads = [operand.reads[0] for operand in c.operands]
            windowed = any(len(index.vars) > 1 for at in reads for index in at.args)
            whole = (
                k for k in reducing if alg.multiple_of(k.extent, 8) and all(k in at.args for at in reads)
            )
            if windowed and (channel := next(whole, None)):
                for at in reads:
                    s = _moved_last(s, at, channel)
        elif c and suits_bulk_copies(steps, c, target):
            sides = [
                (o.reads[0], stage.loops[side[0]].var) for side in (c.rows, c.columns) for o in c.along(side)
            ]
            for at, var in sides if all(alg.multiple_of(var.extent, 4) for _, var in sides) else ():
                s = _moved_last(s, at, var)
        elif not c and len(reducing) == 1 and not softmax_in(steps.stage.definition.body):
            # A few dot products with one long row: the small operands should lie as the large one does.
            k = reducing[0]
            reads = [at for at in find(steps.stage.definition.body, Load) if k.name in at.vars]
            sizes = {at: costs.points(at.buffer.shape) for at in reads}
            if reads and stride_of(large := max(reads, key=sizes.__getitem__), k.name) == 1:
                for at in reads:
                    s = _moved_last(s, at, k) if 64 * sizes[at] <= sizes[large] and k.hi >= 64 else s
    return s


def in_groups(s: Schedule, target: Target) -> Schedule:
    """Results that read at `c // 32` share their reads in runs of 32, as in a grouped convolution.

    Where splitting such a loop shows a contraction, the outer part becomes its batch.
    """
    least = 8 if target.gpu else 16  # a shorter run does not pay for filling a tile
    for stage in [stage for stage in s.plan.stages.values() if stage.definition.body.reduces]:
        for node in walk(stage.definition.body):
            if not (is_op(node, "floor_divide") and isinstance(axis := node.args[0], Var)):
                continue
            each = alg.fixed(node.args[1]) or 1
            if each >= least and axis in stage.definition.axes and alg.multiple_of(axis.extent, each):
                steps = StageSteps(s, stage.name)
                steps.split(axis.name, each, f"{axis.name}_group", f"{axis.name}_rest")
                if not reuse.contraction(stage) and reuse.contraction(steps.stage):
                    s = steps.s
                    break
    return s
