"""What Hopper's engines need around barriers: a work-item of its own for bulk copies, and a fence for wgmma."""

from dataclasses import replace

from labkit.errors import ScheduleError
from labkit.ir import algebra as alg
from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.expr import ONE, Var
from labkit.ir.stmt import LOCAL_AXES, Barrier, Block, GridLoop, Intrinsic, Section
from labkit.ir.symbol import Symbol
from labkit.ir.target import Target

_PRODUCING: tuple[st.IntrinsicName, ...] = (
    "describe_array",
    "publish_map",
    "await_empty",
    "expect_bytes",
    "copy_bulk",
)


def _fenced(kernel: st.KernelFunction) -> st.KernelFunction:
    """wgmma sees what work-items have stored in local memory only if each says so before the barrier."""
    read = {at.buffer for call in st.calls(kernel.body, "multiply_add") for _, at in call.places}
    stored = {stmt.to.buffer for stmt in st.statements(kernel.body) if isinstance(stmt, st.Store)}
    if not any(buffer.scope == "local" for buffer in read & stored):
        return kernel

    def visit(stmt: st.Stmt) -> Block:
        return (
            (Intrinsic("publish_tiles"), stmt)
            if isinstance(stmt, Barrier) and stmt.kind != "wait"
            else (stmt,)
        )

    return replace(kernel, body=st.transform(kernel.body, visit))


def _producing(block: Block) -> Block:
    return tuple(st.map_children(stmt, _producing) for stmt in block if st.calls((stmt,), *_PRODUCING))


def _consuming(block: Block, items: int) -> Block:
    def visit(stmt: st.Stmt) -> Block:
        if isinstance(stmt, Barrier):
            if stmt.kind != "full":
                raise ScheduleError(
                    "a kernel with fetch='bulk' cannot have split barriers. Use barrier='full'."
                )
            return (replace(stmt, items=items),)
        gone = stmt.name in _PRODUCING if isinstance(stmt, Intrinsic) else isinstance(stmt, Section | st.For)
        return () if gone and not st.children(stmt) else (stmt,)

    return st.transform(block, visit)


def _with_producer(kernel: st.KernelFunction) -> st.KernelFunction:
    """The group grows by one along its slowest axis. Of those items, the first is the producer."""
    if not st.calls(kernel.body, "copy_bulk"):
        return kernel
    bound = {loop.axis: loop for loop in kernel.grid}
    axis = LOCAL_AXES[2 if kernel.group_shape[2] > 1 else 1]
    old = bound.get(axis) or GridLoop(Var(Symbol("role"), ONE), axis)
    new = replace(old, var=Var(old.var.name, alg.add(old.var.extent, 1)))
    grid = tuple({**bound, axis: new}.values())
    others = st.item_number(loop for loop in grid if loop is not new)
    cut = next(n for n, stmt in enumerate(kernel.body) if isinstance(stmt, Barrier)) + 1
    start, rest = kernel.body[:cut], kernel.body[cut:]
    start = st.map_exprs(start, lambda e: alg.less(st.item_number(grid), 1) if e.dtype == "bool" else e)
    declared = tuple(x for x in st.declarations(rest, "local") if x.own_order)
    rest = st.transform(rest, lambda stmt: () if stmt in declared else (stmt,))
    produce = Section(
        "The producer: one item keeps the ring full.", st.when(alg.less(others, 1), _producing(rest))
    )
    consume = _consuming(rest, kernel.items)
    assert not effects.synchronizes(produce.body)
    branch = st.If(alg.negate(alg.less(new.var, old.var.extent)), (produce,), consume)
    return replace(kernel, grid=grid, body=(*declared, *start, branch))


def run(module: st.Module, target: Target) -> st.Module:
    if not (target.wgmma or target.bulk_copies):
        return module
    return module.map_kernels(lambda kernel: _with_producer(_fenced(kernel)))
