"""Decides how each vector reaches memory, and so how each local array must be aligned."""

from dataclasses import replace

from labkit.ir import algebra as alg
from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.dtypes import itemsize
from labkit.ir.expr import Buffer, Load, MovedAs
from labkit.ir.matrices import LINE_BYTES, PATTERN_BYTES
from labkit.ir.target import Target


def is_aligned(at: Load) -> bool:
    """Whether a vector in an array of scalars starts on a multiple of its own size."""
    position = at.args[0] if at.buffer.scope == "global" else alg.flat(at.args, at.buffer.shape)
    return alg.multiple_of(position, at.lanes)


def _moved_as(at: Load, target: Target) -> MovedAs:
    """NVIDIA splits every vload into scalars. PoCL does so for narrow types, and may make a call of the rest."""
    size = itemsize(at.dtype)
    if at.lanes <= at.buffer.lanes or at.buffer.scope == "texture":
        return "elements"
    if not target.gpu:
        return "unaligned vector" if size < 4 or target.pocl else "elements"
    if at.buffer.scope == "private" or not is_aligned(at):
        return "elements"
    # Narrow lanes travel as whole words, or NVIDIA's compiler takes them apart and packs them again.
    return "words" if size < 4 <= size * at.lanes else "vector"


def _align(body: st.Block, module: st.Module, target: Target) -> st.Block:
    def moved(at: Load) -> Load:
        way: MovedAs = "elements" if module.is_constant(at.buffer) else _moved_as(at, target)
        return at if way == at.moved_as else Load(at.buffer, at.args, at.lanes, way)

    body = st.map_accesses(body, moved, False)
    needs: dict[Buffer, int] = {}
    for stmt in st.statements(body):
        for _, at in effects.of(stmt):
            if isinstance(stmt, st.Intrinsic):
                # cp.async fills a whole line at once only if the tile starts on one.
                need = LINE_BYTES if stmt.name in ("copy_async", "copy_bulk", "describe_array") else 16
                need = (
                    PATTERN_BYTES
                    if at.buffer.swizzled and stmt.name in ("copy_bulk", "multiply_add")
                    else need
                )
            else:
                need = max(at.lanes * itemsize(at.dtype), 16) if at.lanes > 1 else 0
            if at.buffer.scope == "local" and need:
                needs[at.buffer] = max(need, needs.get(at.buffer, 0))

    def declared(stmt: st.Stmt) -> st.Block:
        if isinstance(stmt, st.Declare) and stmt.buffer in needs:
            return (replace(stmt, align=needs[stmt.buffer]),)
        return (stmt,)

    return st.transform(body, declared) if needs else body


def run(module: st.Module, target: Target) -> st.Module:
    return (
        module.map_bodies(lambda body: _align(body, module, target)) if target.language.pointers else module
    )
