"""Turns the three loops of a product into matrix instructions, and the copies that bring them their operands."""

from labkit.ir import algebra as alg
from labkit.ir import stmt as st
from labkit.ir.dtypes import HALVES, itemsize
from labkit.ir.expr import ONE, ZERO, Buffer, Expr, Load, Op, Var, is_op, load
from labkit.ir.matrices import BLOCK, PIECE_BYTES, panel_width
from labkit.ir.stmt import Block, Declare, For, Intrinsic, MatrixProduct, Section, TileCopy
from labkit.ir.symbol import Symbol, label_of
from labkit.lowering.fragments import Fragments, blocks, refuse, unrolled


def pin(buffer: Buffer) -> Intrinsic:
    return Intrinsic("pin", (("update", load(buffer, *[ZERO] * len(buffer.shape))),))


def _factors(k: For) -> tuple[Load, list[Expr]]:
    """Where the sum is kept, and its two 16-bit factors."""
    match k.body:
        case (st.Store(to=to, value=Op(op="accumulate", args=(_, Op(op="multiply") as product))),):
            factors = [arg.args[0] if is_op(arg, "cast") else arg for arg in product.args]
        case (st.If(),):
            refuse(
                "it takes whole blocks of terms, so the last needs zeros past its end. Put both operands in local "
                "caches with cache_read, or split the reduction by a factor of its extent."
            )
        case _:
            refuse(
                "the loops must hold one sum of exact products, as lk.ops.matmul does. In your own "
                "expression, convert each float16 factor with .astype('float32') before multiplying."
            )
    if to.dtype != "float32" or factors[0].dtype != factors[1].dtype or factors[0].dtype not in HALVES:
        refuse(
            f"it multiplies float16 or bfloat16 and adds in float32, but this is {factors[0].dtype} by "
            f"{factors[1].dtype} into {to.dtype}. Precision is never lowered for you: declare the inputs as float16."
        )
    return to, factors


class Product:
    def __init__(self, fragments: Fragments, i: For, j: For, k: For) -> None:
        self.fragments, self.instruction = fragments, fragments.instruction
        self.i, self.j, self.k, self.steps = i.var, j.var, k.var, k.steps
        self.depth = blocks(k.var, BLOCK)
        self.total, factors = _factors(k)
        self.dtype = factors[0].dtype
        a, b = factors if self.i.name in factors[0].vars else factors[::-1]
        if self.j.name in a.vars or self.i.name in b.vars:
            row, column = label_of(self.i.name), label_of(self.j.name)
            refuse(f"one operand must depend on {row} and not {column}, and the other the reverse.")
        unrounded = a.args[0] if is_op(a, "cast") else a
        a = unrounded if isinstance(unrounded, Load) and unrounded.buffer in fragments.held else a
        if not (
            isinstance(a, Load)
            and isinstance(b, Load)
            and (a.buffer.scope == "local" or a.buffer in fragments.held)
            and b.buffer.scope == "local"
            and self.total.buffer in fragments.held
        ):
            refuse(
                "it needs both operands in local caches (cache_read) and a private accumulator (cache_write)."
            )
        self.a, self.b = a, b

    def registers(self, name: str, *shape: Expr) -> Buffer:
        return Buffer(Symbol(name, key=self.total.buffer.name), (*shape, alg.index(4)), "uint32", "private")

    def loaded(self, to: Load, source: Load, own: Var) -> Block:
        """Loads the 16 x 16 blocks of an operand. Each lane gives the address of one row of 8 elements."""
        lane, block = self.fragments.lane, blocks(own, BLOCK)
        low, high = alg.mod(alg.floordiv(lane, 8), 2), alg.floordiv(lane, 16)
        along_k = alg.slope(source.args[-1], self.k.name) == 1
        own_at, k_at = (alg.mul(part, 8) for part in ((low, high) if own is self.i else (high, low)))
        row = alg.mod(lane, 8)
        values = {
            own.name: alg.add(alg.mul(block, BLOCK), own_at, row if along_k else 0),
            self.k.name: alg.add(alg.mul(self.depth, BLOCK), k_at, 0 if along_k else row),
        }
        at = load(source.buffer, *(alg.substitute(index, values) for index in source.args))
        adjacent = along_k or alg.slope(source.args[-1], own.name) == 1
        if not adjacent or not alg.multiple_of(alg.flat(at.args, at.buffer.shape), 8):
            refuse(
                f"rows of {source.buffer.name} must start on 16 bytes. Pad it by a multiple of 8, or swizzle it."
            )
        places: tuple[tuple[st.Use, Load], ...] = (
            ("write", load(to.buffer, *to.args, block, ZERO)),
            ("read", at),
        )
        return unrolled(
            [block],
            (TileCopy("load_matrices" if along_k else "load_matrices_transposed", places, shape=(8,)),),
        )

    def rounded(self) -> tuple[Load, Block]:
        """Two blocks of a result, side by side, are laid out as one block of a first operand."""
        rows = self.fragments.rows(self.i)
        to = load(self.registers("a_fragment", rows.extent, self.depth.extent), rows, self.depth, ZERO)
        source = self.fragments.block(self.a, self.i, self.k, alg.mul(self.depth, 2))
        copy = TileCopy("round_matrix", (("write", to), ("read", source)), (alg.zero(self.dtype),), (8,))
        return to, (Declare(to.buffer), *unrolled([rows, self.depth], (copy,)))

    def described(self, source: Load, own: Var, first: Expr, count: int) -> tuple[Load, bool]:
        """The first element of a block that wgmma reads from a tile, and whether its terms run down the rows."""
        tile, names = source.buffer, {own.name, self.k.name}
        slopes = [[alg.slope(at, var.name) for var in (own, self.k)] for at in source.args[-2:]]
        values = {own.name: first, self.k.name: alg.mul(self.depth, BLOCK)}
        at = load(tile, *(alg.substitute(index, values) for index in source.args))
        transposed = slopes == [[0, 1], [1, 0]]
        plain = transposed or slopes == [[1, 0], [0, 1]]
        if plain and tile.swizzled and not any(names & index.vars for index in source.args[:-2]):
            width, side = panel_width(tile), count if transposed else BLOCK
            in_panels = (side % width == 0 or width % side == 0) and alg.multiple_of(
                at.args[-1], min(side, width)
            )
            in_eights = alg.multiple_of(at.args[-2], 8) and alg.multiple_of(tile.shape[-2], 8)
            if in_panels and in_eights and width * itemsize(tile.dtype) > PIECE_BYTES:
                return at, transposed
        refuse(
            f"wgmma reads blocks from a swizzled tile of rows and terms, which {tile.name} is not. Use swizzle_cache "
            "and no padding, and give each warpgroup 16 or 32 columns, or a multiple of 64."
        )

    def call(self, column_block: Expr, a: Load, b: Load, columns: int, *transposed: bool) -> MatrixProduct:
        total = self.fragments.block(self.total, self.i, self.j, column_block)
        return MatrixProduct(
            "multiply_add",
            (("update", total), ("read", a), ("read", b)),
            instruction=self.instruction,
            dtype=self.dtype,
            columns=columns,
            transposed=(transposed[0], transposed[1]),
        )

    def step(self, sets: list[Expr], held: list[Expr]) -> tuple[list[Buffer], Block, Block]:
        """For 16 terms of mma: its registers, in so many `sets`; the loads into one of them; and its products."""
        rows, columns = self.fragments.rows(self.i), blocks(self.j, 8)
        b = self.registers("b_fragment", *sets, blocks(self.j, BLOCK).extent)
        buffers, loads = [b], self.loaded(load(b, *held), self.b, self.j)
        if self.a.buffer.scope == "local":
            buffers.insert(0, self.registers("a_fragment", *sets, rows.extent))
            loads = self.loaded(load(buffers[0], *held), self.a, self.i) + loads
            a = load(buffers[0], *held, rows, ZERO)
        else:
            a = self.rounded()[0]
        half = load(b, *held, alg.floordiv(columns, 2), alg.mul(alg.mod(columns, 2), 2))
        return buffers, loads, unrolled([rows, columns], (self.call(columns, a, half, 8, False, False),))

    def from_registers(self) -> Block:
        buffers, loads, products = self.step([], [])
        before = () if self.a.buffer.scope == "local" else self.rounded()[1]
        return (*before, *unrolled([self.depth], (*map(Declare, buffers), *loads, *products)))

    @property
    def can_lag(self) -> bool:
        in_pairs = alg.multiple_of(self.depth.extent, 2) and not self.total.args[:-2]
        return not self.instruction.reads_local and self.a.buffer.scope == "local" and in_pairs

    def lagging(self) -> tuple[Block, Block, Block, Block]:
        """mma with each step's products after the next one's loads, which they hide, even across the loop around.

        Gives what comes before that loop, the first step and the rest of its body, and what comes after it.
        """
        name, two = self.depth.name, alg.index(2)
        buffers, loads, products = self.step([two], [alg.mod(self.depth, 2)])
        later = Var(Symbol("step", key=name), alg.sub(self.depth.extent, 1))
        last = st.assign(products, {name: later.extent})
        start: Block = tuple(map(Declare, buffers))
        for buffer in buffers:
            axes = [
                Var(Symbol(label, key="fragment"), n)
                for label, n in zip(("block", "word"), buffer.shape[1:], strict=True)
            ]
            start += unrolled(axes, (st.Store(load(buffer, ONE, *axes), alg.zero("uint32")),))
        first = (*st.assign(loads, {name: ZERO}), *last)
        rest = unrolled(
            [later], (*st.assign(loads, {name: alg.add(later, 1)}), *st.assign(products, {name: later}))
        )
        parts = {
            "tensor_core: products lag one step behind their loads, so the first are of zeros": start,
            "tensor_core: load this tile's first step, and multiply the last of the tile before": first,
            self.comment: rest,
            "tensor_core: the very last step": last,
        }
        before, head, body, after = (
            (Section(comment, block, self.steps),) for comment, block in parts.items()
        )
        return before, head, body, after

    def from_tiles(self, waits: bool) -> Block:
        rows, columns = self.fragments.rows(self.i), int(self.j.extent.hi)
        if columns > (most := self.instruction.most_columns):
            refuse(
                f"a warpgroup holds {most} columns at most, and {label_of(self.j.name)} has {columns}. Split it."
            )
        totals = pin(self.fragments.held[self.total.buffer])
        before: Block = ()
        if self.a.buffer.scope == "local":
            height = self.instruction.rows
            a, flips_a = self.described(self.a, self.i, alg.mul(rows, height), height)
        else:
            (a, before), flips_a = self.rounded(), False
            before += (pin(a.buffer),)
        b, flips_b = self.described(self.b, self.j, ZERO, columns)
        products = unrolled([self.depth, rows], (self.call(ZERO, a, b, columns, flips_a, flips_b),))
        after = (Intrinsic("wait_products", (), (ZERO,)), totals) if waits else ()
        return (*before, totals, Intrinsic("begin_products"), *products, Intrinsic("commit_products"), *after)

    @property
    def comment(self) -> str:
        used, columns = self.instruction, min(int(self.j.extent.hi), self.instruction.most_columns)
        return (
            f"tensor_core: the {used.team} multiplies blocks of {used.rows} x {BLOCK} by {BLOCK} x {columns}"
        )

    def statements(self, waits: bool) -> Block:
        """Unless it `waits`, later statements do."""
        body = self.from_tiles(waits) if self.instruction.reads_local else self.from_registers()
        return (Section(self.comment, body, self.steps),)
