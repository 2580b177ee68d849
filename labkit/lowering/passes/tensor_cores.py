"""Replaces the loops marked `tensor_core` with ldmatrix and mma.sync (m16n8k16).

The PTX manual fixes which lane of a warp holds which element; the index maps here follow it.
"""

from dataclasses import replace
from typing import NoReturn

from labkit.errors import ScheduleError
from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.expr import ZERO, Buffer, Expr, Load, Op, Var, is_op, load
from labkit.ir.stmt import Block, Declare, For, Intrinsic, Section
from labkit.ir.symbol import Symbol, label_of
from labkit.ir.target import Target


def _refuse(reason: str) -> NoReturn:
    raise ScheduleError(f"tensor_core cannot apply: {reason}")


def _unrolled(loops: list[Var], body: Block) -> Block:
    for var in reversed(loops):
        body = (For(var, body, "unroll"),) if var.hi else st.assign(body, {var.name: ZERO})
    return body


def _blocks(loop: For, size: int) -> Var:
    return Var(Symbol(f"{label_of(loop.var.name)}{size}"), alg.floordiv(loop.var.extent, size))


def _operands(k: For) -> tuple[Load, list[Load]]:
    match k.body:
        case (st.Store(to=to, value=Op(op="accumulate", args=(_, Op(op="multiply") as product))),):
            factors = [arg.args[0] if is_op(arg, "cast") else arg for arg in product.args]
        case (st.If(),):
            _refuse("edge tiles need zeros past the edge. Put both operands in local caches with cache_read.")
        case _:
            _refuse(
                "the loops must hold one sum of exact products, as lk.ops.matmul does. In your own "
                "expression, convert each float16 factor with .astype('float32') before multiplying."
            )
    if to.dtype != "float32" or any(factor.dtype != "float16" for factor in factors):
        _refuse(
            f"it multiplies float16 and adds in float32, but this is {factors[0].dtype} by {factors[1].dtype} "
            f"into {to.dtype}. Precision is never lowered for you: declare the inputs as float16."
        )
    loads = [factor for factor in factors if isinstance(factor, Load) and factor.buffer.scope == "local"]
    if len(loads) < 2 or to.buffer.scope != "private":
        _refuse(
            "it needs both operands in local caches (cache_read) and a private accumulator (cache_write)."
        )
    return to, loads


def _fragments(name: str, source: Load, own: For, k: For, lane: Var, is_a: bool) -> tuple[Buffer, Block]:
    """Loads the 16 x 16 blocks of an operand. Each lane gives the address of one row of 8 elements."""
    block, low, high = _blocks(own, 16), alg.mod(alg.floordiv(lane, 8), 2), alg.floordiv(lane, 16)
    along_k = alg.slope(source.args[-1], k.var.name) == 1
    own_at, k_at = (alg.mul(part, 8) for part in ((low, high) if is_a else (high, low)))
    row = alg.mod(lane, 8)
    values = {
        own.var.name: alg.add(alg.mul(block, 16), own_at, row if along_k else 0),
        k.var.name: alg.add(alg.mul(_blocks(k, 16), 16), k_at, 0 if along_k else row),
    }
    at = load(source.buffer, *(alg.substitute(index, values) for index in source.args))
    adjacent = along_k or alg.slope(source.args[-1], own.var.name) == 1
    if not adjacent or not alg.multiple_of(alg.flat(at.args, at.buffer.shape), 8):
        _refuse(
            f"rows of {source.buffer.name} must start on 16 bytes. Pad it by a multiple of 8, or swizzle it."
        )
    held = Buffer(name, (block.extent, alg.index(4)), "uint32", "private")
    places: tuple[tuple[st.Use, Load], ...] = (("write", load(held, block, ZERO)), ("read", at))
    call = Intrinsic("load_matrices" if along_k else "load_matrices_transposed", places)
    return held, (Declare(held), *_unrolled([block], (call,)))


def _multiply(i: For, j: For, k: For, lane: Var) -> Block:
    to, operands = _operands(k)
    a, b = operands if i.var.name in operands[0].vars else operands[::-1]
    if j.var.name in a.vars or i.var.name in b.vars:
        _refuse(f"one operand must depend on {i.var.name} and not {j.var.name}, and the other the reverse.")
    a_held, a_loads = _fragments(Symbol("a_fragment"), a, i, k, lane, True)
    b_held, b_loads = _fragments(Symbol("b_fragment"), b, j, k, lane, False)
    rows, columns = _blocks(i, 16), _blocks(j, 8)
    total = load(to.buffer, *to.args[:-2], alg.mul(rows, 16), alg.mul(columns, 8))
    b_half = load(b_held, alg.floordiv(columns, 2), alg.mul(alg.mod(columns, 2), 2))
    a_block = load(a_held, rows, ZERO)
    call = Intrinsic("multiply_add", (("update", total), ("read", a_block), ("read", b_half)))
    product = _unrolled([rows, columns], (call,))
    body = _unrolled([_blocks(k, 16)], (*a_loads, *b_loads, *product))
    return (Section("tensor_core: the warp multiplies blocks of 16 x 16 by 16 x 8", body, k.steps),)


def _own_elements(i: For, j: For, lane: Var, values: dict[str, Expr]) -> Block:
    """The loops over a tile, cut down to the elements that one lane holds. `values` learns what i and j become."""
    rows, columns = _blocks(i, 16), _blocks(j, 8)
    half, pair = Var(Symbol("lower"), alg.index(2)), Var(Symbol("pair"), alg.index(2))
    values[i.var.name] = alg.add(alg.mul(rows, 16), alg.mul(half, 8), alg.floordiv(lane, 4))
    values[j.var.name] = alg.add(alg.mul(columns, 8), alg.mul(alg.mod(lane, 4), 2), pair)
    return _unrolled([rows, columns, half], (For(pair, st.assign(j.body, values), "vector"),))


def _marked(block: Block) -> For | None:
    only = block[0] if len(block) == 1 else None
    return only if isinstance(only, For) and only.mode == "tensor_core" else None


def _lower(kernel: st.KernelFunction, target: Target) -> st.KernelFunction:
    if not any(_marked((stmt,)) for stmt in st.statements(kernel.body)):
        return kernel
    if not target.ampere:
        generation = f" (sm_{target.ptx})" if target.ptx else ""
        raise ScheduleError(  # it names no step, since the schedule may be the library's
            "this schedule reaches tensor cores by inline PTX, which works only in OpenCL C on an NVIDIA GPU of "
            f"sm_80 or later, and this would be {target.language.name} on {target.name}{generation}. "
            "Use a schedule without tensor cores here, such as the library's for float32 inputs."
        )
    lane = next(bound.var for bound in kernel.grid if bound.axis == "local.x")
    held: dict[Buffer, Buffer] = {}
    values: dict[str, Expr] = {}

    def visit(block: Block) -> Block:
        out: Block = ()
        for stmt in block:
            if not (i := _marked((stmt,))):
                out += (st.map_children(stmt, visit),)
            elif not (j := _marked(i.body)):
                _refuse(
                    "its three loops must stay innermost. Reorder before this step, and vectorize nothing."
                )
            elif k := _marked(j.body):
                out += _multiply(i, j, k, lane)
                old = _operands(k)[0].buffer
                shape = (*old.shape[:-2], _blocks(i, 16).extent, _blocks(j, 8).extent, alg.index(4))
                held[old] = old.but(shape=shape)
            else:
                out += _own_elements(i, j, lane, values)
        return out

    def slot(at: Load) -> Expr:
        i, j = at.args[-2:]
        inner = alg.add(alg.mul(alg.floordiv(alg.mod(i, 16), 8), 2), alg.mod(j, 2))
        return load(held[at.buffer], *at.args[:-2], alg.floordiv(i, 16), alg.floordiv(j, 8), inner)

    body = visit(kernel.body)
    hints = tuple((name, alg.substitute(e, values)) for name, e in kernel.hints)
    return replace(kernel, body=st.map_buffers(body, held, slot), hints=hints)


def run(module: st.Module, target: Target) -> st.Module:
    return module.map_kernels(lambda kernel: _lower(kernel, target))
