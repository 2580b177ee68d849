"""Makes the guards of ragged edges cost nothing in the interior.

A guard moves out of the loops that it does not depend on, and shortens a serial loop that it does.
One that depends on unrolled or vector loops is tested once for the whole tile, unless every group has an
edge: some of its work-items would then take the slow copy anyway.
"""

from dataclasses import replace
from operator import itemgetter

from labkit.ir import algebra as alg
from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.expr import FALSE, INF, TRUE, ZERO, Expr, Param, Var, find, is_op, walk
from labkit.ir.stmt import Block, For, If
from labkit.ir.target import Target


def _is_guard(test: Expr) -> bool:
    return alg.compares_indices(test) and not test.reads and alg.fixed(test.args[1]) is not None


def _own_guards(stmt: st.Stmt) -> list[tuple[bool, Expr]]:
    """Each with whether it is part of a choice."""
    tests = [(False, stmt.test)] if isinstance(stmt, If) and not stmt.otherwise else []
    for e in st.own_exprs(stmt):
        if e.chooses:
            tests += [(True, node.args[0]) for node in walk(e, _may_choose) if is_op(node, "where")]
    return [(kind, part) for kind, test in tests for part in alg.conjuncts(test) if _is_guard(part)]


_all_guards = st.gathering(_own_guards)


def _guards(block: Block) -> list[Expr]:
    """Those of statements come before those of choices."""
    return list(dict.fromkeys(map(itemgetter(1), sorted(_all_guards(block), key=itemgetter(0)))))


def _may_choose(node: Expr) -> bool:
    return node.depth > 1 and bool(node.vars)


def _assume(block: Block, table: dict[Expr, Expr]) -> Block:
    return st.map_exprs(block, lambda e: alg.replace(e, table)) if table else block


def _same_for_all_lanes(guard: Expr, lane: Var) -> bool:
    """Whether an edge falls between vectors, never inside one."""
    width, slope = int(lane.extent.hi), alg.slope(guard.args[0], lane.name)
    if slope not in (1, -1):
        return False
    least = alg.substitute(guard.args[0], {lane.name: alg.index(0 if slope == 1 else width - 1)})
    return alg.multiple_of(alg.sub(least, guard.args[1]), width)


def _hoist(stmt: st.Stmt) -> Block:
    if not isinstance(stmt, For):
        return (stmt,)
    name = stmt.var.name
    if stmt.mode == "vector":
        whole = [guard for guard in _guards(stmt.body) if _same_for_all_lanes(guard, stmt.var)]
        at_first_lane = {guard: alg.substitute(guard, {name: ZERO}) for guard in whole}
        stmt = replace(stmt, body=_assume(stmt.body, at_first_lane)) if whole else stmt
    if len(stmt.body) != 1 or not isinstance(inner := stmt.body[0], If) or inner.otherwise:
        return (stmt,)
    outer, kept, stop = [], [], stmt.stop or stmt.var.extent
    for test in alg.conjuncts(inner.test):
        slope = alg.slope(test.args[0], name) if _is_guard(test) else None
        if slope == 0:
            outer.append(test)
        elif slope and slope > 0 and stmt.mode == "serial":
            rest = alg.substitute(test.args[0], {name: ZERO})
            stop = alg.minimum(stop, alg.ceildiv(alg.sub(test.args[1], rest), slope))
        else:
            kept.append(test)
    body = st.when(alg.all_of(kept), inner.body)
    loop = replace(stmt, body=body, stop=None if stop is stmt.var.extent else stop)
    return st.when(alg.all_of(outer), (loop,))


def _for_whole_tile(guard: Expr, tile: set[str], serial: set[str]) -> Expr:
    """The condition that `guard` holds for every pass of the loops in `tile`."""
    terms, offset = alg.terms_of(guard.args[0])
    moving = alg.linear(((term, factor) for term, factor in terms.items() if term.vars & tile), offset)
    if guard.vars & serial or not moving.vars or not moving.vars <= tile or moving.hi == INF:
        return FALSE
    return alg.less(alg.add(alg.sub(guard.args[0], moving), int(moving.hi)), guard.args[1])


def _strongest(tests: list[Expr]) -> Expr:
    limits: dict[Expr, Expr] = {}
    for test in tests:
        if test is not TRUE:
            limits[test.args[0]] = alg.minimum(test.args[1], limits.get(test.args[0], test.args[1]))
    return alg.all_of(alg.less(left, limit) for left, limit in limits.items())


def _specialize(block: Block, failed: frozenset[Expr], items: frozenset[str]) -> Block:
    out: Block = ()
    for stmt in block:
        if not _all_guards((stmt,)):
            out += (stmt,)
            continue
        interior: dict[Expr, Expr] = {}
        if isinstance(stmt, For) and (guards := _guards(stmt.body)) and not effects.synchronizes(stmt.body):
            loops = st.loops_in((stmt,))
            lanes = {loop.var.name for loop in loops if loop.mode == "vector"}
            serial = {loop.var.name for loop in loops if loop.mode == "serial"}
            if tile := {loop.var.name for loop in loops} - serial:
                found = {g: _for_whole_tile(g, tile, serial) for g in guards if g not in failed}
                for guard, test in found.items():
                    in_every_group = test.vars and test.vars <= items and not any(find(test, Param))
                    if test is not FALSE and (guard.vars & lanes or not in_every_group):
                        interior[guard] = test
        if interior:
            fast = _specialize(_assume((stmt,), dict.fromkeys(interior, TRUE)), failed, items)
            slow = _specialize((stmt,), failed | interior.keys(), items)
            out += st.when(_strongest(list(interior.values())), fast, slow)
        else:
            out += (st.map_children(stmt, _specialize, failed, items),)
    return st.kept(block, out)


def _join(block: Block) -> Block:
    """Neighbours under one guard share it."""
    out: list[st.Stmt] = []
    for stmt in block:
        match out[-1:], stmt:
            case [If(test, first, ())], If(other, second, ()) if test is other and not test.reads:
                out[-1] = If(test, first + second)
            case _:
                out.append(stmt)
    return st.kept(block, [st.map_children(stmt, _join) for stmt in out])


def run(module: st.Module, target: Target) -> st.Module:
    def visit(kernel: st.KernelFunction) -> st.KernelFunction:
        hoisted = st.transform(kernel.body, _hoist)
        items = st.item_number(kernel.grid).vars
        return replace(kernel, body=_join(_specialize(hoisted, frozenset(), items)))

    return module.map_kernels(lambda kernel: visit(kernel) if _guards(kernel.body) else kernel)
