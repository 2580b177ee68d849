"""Moves the tests of indices that depend on sizes alone out of the kernel, to before its launch.

With `x` of size n and `y` of size m, `x[i + 4]` is in range exactly if m + 4 <= n. Tested once, the read can be
tiled and vectorized like any other.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import is_not

from labkit.ir import algebra as alg
from labkit.ir import proofs
from labkit.ir.dtypes import INDEX
from labkit.ir.expr import Expr, Load, Reduce, Var, find, is_op, walk
from labkit.ir.printer import show
from labkit.ir.stmt import Requirement


def _least_extent(at: Expr, extent: Expr) -> Expr | None:
    """The length that an axis needs for every value of `at`, if sizes tell it exactly."""
    if at.reads or any(node.dtype != INDEX for node in walk(at)):
        return None
    if proofs.within(at, extent, [alg.less(0, extent)]):
        return alg.index(1)
    plain = all(isinstance(term, Var) or not term.vars for term in alg.terms_of(at)[0])
    if plain and proofs.never_negative(at):
        return alg.sub(1, proofs.lowest(alg.mul(at, -1)))
    return None


def _loops_around(body: Expr, node: Expr) -> list[Var]:
    """The axes of the reductions that hold every use of `node`."""
    holding = (one for one in find(body, Reduce) if node not in walk(body, partial(is_not, one)))
    return [axis for one in holding for axis in one.axes]


def moved_out(name: str, axes: Sequence[Var], body: Expr) -> tuple[Expr, list[Requirement]]:
    """The body without those tests, and what a call must meet instead. Reads under a `where` keep theirs."""
    plain: dict[Expr, Expr] = {}
    requirements = []
    reads = proofs.guarded(body, lambda node: isinstance(node, Load)) if body.checks else ()
    for read in (read for read, facts in reads if not facts):
        assert isinstance(read, Load)
        for position, index in enumerate(read.args):
            if not is_op(index, "checked") or (least := _least_extent(*index.args)) is None:
                continue
            plain[index], extent = index.args
            loops = dict.fromkeys([*axes, *find(index, Var), *_loops_around(body, index)])
            idle = alg.negate(alg.all_of([alg.less(0, loop.extent) for loop in loops]))
            error = (
                f"{name} reads axis {position} of {read.buffer.name} at `{show(index.args[0])}`, which is out of "
                f"range with these sizes. Pass arrays for which `{show(extent)}` is at least `{show(least)}`."
            )
            requirements.append(Requirement(alg.either(idle, alg.negate(alg.less(extent, least))), error))
    return alg.replace(body, plain) if plain else body, requirements
