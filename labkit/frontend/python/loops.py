"""Translates `for ... in range(...)`."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence

from labkit.errors import LabkitError
from labkit.frontend.python import ints
from labkit.frontend.python.arithmetic import is_known_at_launch
from labkit.frontend.python.frame import Frame
from labkit.frontend.python.ints import Ranged, span_of
from labkit.frontend.python.objects import Captured
from labkit.frontend.python.operands import evaluated, numbers
from labkit.frontend.values import Value, node_of, value_of
from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.dtypes import INDEX
from labkit.ir.expr import Buffer, Param, Var, load
from labkit.ir.symbol import Symbol, fresh

Body = Callable[[], None]  # translates the body of the loop


def for_range(frame: Frame, node: ast.For, inside: Body) -> None:
    call = node.iter
    callee = evaluated(frame, call.func) if isinstance(call, ast.Call) else None
    is_range = isinstance(callee, Captured) and frame.captures.values[callee.path] is range
    if not isinstance(call, ast.Call) or not is_range:
        raise LabkitError("a `for` loop must run over range(...)")
    need = "range takes one to three integers, and gives one name"
    limits = [frame.python.integer(x, need) for x in numbers(frame, call.args)]
    if not isinstance(node.target, ast.Name) or not 1 <= len(limits) <= 3 or call.keywords:
        raise LabkitError(need)
    limits = [value_of(0), *limits, value_of(1)] if len(limits) == 1 else [*limits, value_of(1)]
    limits = list(map(frame.locals.pinned, limits, ("start", "stop", "step")))
    if span_of(limits[2]) == (0, 0):
        raise LabkitError("the step of a range must not be 0")
    name, constant = node.target.id, frame.locals.is_constant(node.target.id, [node])
    with frame.locals.repeated(node):
        if _fits_an_index(*limits):
            _count_passes(frame, node, name, constant, limits, inside)
        else:
            _count_wide(frame, name, constant, limits, inside)


def _count_wide(frame: Frame, name: str, constant: bool, limits: Sequence[Value], inside: Body) -> None:
    """A range whose limits, or the distance between them, may pass 32 bits."""
    dtype = frame.captures.python_int
    start, stop, step = (Value(frame.python.to(frame.python.to_int(x), dtype)) for x in limits)
    counter = load(Buffer(Symbol(f"next_{name}", key=next(frame.locals.serial)), (), dtype, "private"))
    at, (least, most) = Value(counter), span_of(limits[2])
    up, down = at < stop, at > stop
    goes_on = up if least > 0 else down if most < 0 else (step > 0) & up | (step < 0) & down
    with frame.branch() as body:
        body.append(st.If(alg.negate(node_of(goes_on)), (st.Jump("break"),)))
        frame.locals.bind(name, Ranged(counter, ints.joined(*map(span_of, limits[:2]))), constant)
        after = at + step
        if max(-least, most) <= 1:  # it goes no further than `stop`
            after = Value(alg.apply("in_range", node_of(after)))
        else:  # a step past the end of the type ends the range
            after = Value(alg.where(node_of((after < at) == (step < 0)), node_of(after), node_of(stop)))
        body.append(st.Store(counter, node_of(after)))
        inside()
    frame.out += [st.Declare(counter.buffer), st.Store(counter, node_of(start)), st.Repeat(tuple(body))]


def _count_passes(
    frame: Frame, node: ast.For, name: str, constant: bool, limits: Sequence[Value], inside: Body
) -> None:
    start, stop, step = (alg.cast(node_of(x), INDEX) for x in limits)
    from_zero = start is alg.index(0) and step is alg.index(1)
    if step.lo < 1:
        extent = alg.mul(alg.floordiv(alg.sub(start, stop), step), -1)
    else:
        extent = alg.ceildiv(alg.sub(stop, start), step)
    taken = {var.name for var in (*frame.loops, *frame.unit.ranges)} | frame.locals.constants.keys() - {name}
    # With the label of the name that it stands for, a counter is printed as that name.
    counter = Symbol(name, "", next(frame.locals.serial)) if constant and step is alg.index(1) else None
    label = fresh(name, taken) if from_zero and constant else counter or fresh(f"{name}_count", taken)
    var = Var(label, extent)
    leaves = any(isinstance(inner, ast.Break | ast.Continue | ast.Return) for inner in ast.walk(node))
    frame.loops.append(var)
    with frame.branch(always=not leaves and not extent.vars and not extent.reads) as body:
        span = ints.joined(*map(span_of, limits[:2]))
        span = (0, max(span[1] - 1, 0)) if from_zero else span
        at = alg.add(start, alg.mul(var, step))
        if not from_zero:
            frame.assume(alg.either(alg.less(step, 1), alg.less(at, stop)))
        frame.locals.bind(name, Ranged(at, span), constant)
        inside()
    frame.loops.pop()
    frame.out.append(st.For(var, tuple(body)))


def _fits_an_index(start: Value, stop: Value, step: Value) -> bool:
    spans = [span_of(x) for x in (start, stop, step)]
    if spans[0] == (0, 0) and spans[2] == (1, 1) and ints.inside(spans[1], ints.limits("int32")):
        return True
    sizes = [max(-low, high) for low, high in spans]
    nodes = [node_of(x) for x in (start, stop, step)]
    at_launch = all(isinstance(e, Param) or (e.dtype == INDEX and is_known_at_launch(e)) for e in nodes)
    return max(sizes) <= 2**32 if at_launch else sum(sizes) < 2**31
