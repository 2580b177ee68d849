"""Turns vector loops into operations on the target's vector types.

What has no vector form (a strided read, a division) is done lane by lane and packed.
"""

from labkit.ir import algebra as alg
from labkit.ir import effects
from labkit.ir import stmt as st
from labkit.ir.dtypes import HALVES, INDEX, itemsize
from labkit.ir.expr import ZERO, Expr, Load, Name, Op, Var, const, is_op, walk
from labkit.ir.operations import COMPARISONS, LANEWISE
from labkit.ir.stmt import Block, For, Store
from labkit.ir.symbol import Symbol, label_of
from labkit.ir.target import Target
from labkit.lowering.passes.alignment import is_aligned

_MOST_UNROLLED = 16


def lane_of(vector: Expr, lane: Expr) -> Expr:
    return Op("lane", (vector, lane), vector.dtype)


class _Widener:
    """Gives the vector form of expressions over the lanes of one loop."""

    def __init__(self, lane: Var, target: Target) -> None:
        self.name, self.lanes, self.target = lane.name, int(lane.extent.hi), target
        self.lane = lane
        self.native: dict[Expr, Expr] = {}
        self.mask_bytes: dict[Expr, int] = {}

    def at(self, e: Expr, lane: int) -> Expr:
        return alg.substitute(e, {self.name: alg.index(lane)})

    def vector(self, e: Expr) -> Expr:
        if self.name not in e.vars:
            return Op("broadcast", (e,), e.dtype, self.lanes)
        lanes = (self.at(e, n) for n in range(self.lanes))
        return self.native.get(e) or Op("pack", tuple(lanes), e.dtype, self.lanes)

    def access(self, at: Load, direction: int = 1) -> Load | None:
        if not at.args or any(self.name in index.vars for index in at.args[:-1]):
            return None
        splits_texel = at.buffer.scope == "texture" and self.lanes != 4
        if splits_texel or alg.slope(at.args[-1], self.name) != direction:
            return None
        first = self.at(at.args[-1], 0 if direction > 0 else self.lanes - 1)
        return Load(at.buffer, (*at.args[:-1], first), self.lanes)

    def every_other(self, at: Load) -> Expr | None:
        """A CPU is far quicker to shuffle two vectors than to gather lanes. They overlap, so as not to overrun."""
        if self.target.gpu or at.buffer.scope == "texture" or not (low := self.access(at, 2)):
            return None
        high = Load(at.buffer, (*low.args[:-1], alg.add(low.args[-1], self.lanes - 1)), self.lanes)
        return Op("every_other", (low, high), at.dtype, self.lanes)

    def widen(self, root: Expr) -> Expr:
        for node in walk(root, lambda node: self.name in node.vars and node.dtype != INDEX):
            if made := self.one(node):
                self.native[node] = made
        return self.vector(root)

    def one(self, node: Expr) -> Expr | None:
        if node.dtype == "complex128":
            return None
        if isinstance(node, Load):
            if backwards := self.access(node, -1):
                lanes = tuple(lane_of(backwards, const(n)) for n in reversed(range(self.lanes)))
                return Op("pack", lanes, node.dtype, self.lanes)
            return self.access(node) or self.every_other(node)
        if not isinstance(node, Op):
            return None
        if node.op == "where":
            return self.choice(node)
        kinds = {arg.dtype for arg in node.args}
        if node.dtype == "bool":
            is_logic = node.op in ("bitwise_and", "bitwise_or", "invert")
            sizes = {self.mask_bytes.get(arg) for arg in node.args}
            if node.op in COMPARISONS and not kinds & {"bool", INDEX} and node.reads:
                self.mask_bytes[node] = itemsize(node.args[0].dtype)
            elif is_logic and len(sizes) == 1 and (size := sizes.pop()):
                self.mask_bytes[node] = size
            else:
                return None
        elif node.op not in LANEWISE or kinds & {"bool", INDEX}:
            return None
        return Op(node.op, tuple(map(self.vector, node.args)), node.dtype, self.lanes)

    def choice(self, node: Op) -> Expr | None:
        test, a, b = node.args
        if node.dtype == "bool":
            return None
        if self.name in test.vars:
            # A vector choice evaluates both sides, which is safe only if the test guards no index.
            fits = self.mask_bytes.get(test) == itemsize(node.dtype)
            if not fits or node.checks:
                return None
            test = self.native[test]
        return Op("where", (test, self.vector(a), self.vector(b)), node.dtype, self.lanes)

    def block(self, block: Block) -> Block | None:
        """None if the loop is better left as it is."""
        out: Block = ()
        for n, stmt in enumerate(block):
            if isinstance(stmt, st.Let):
                return None if (rest := self.let(stmt, block[n + 1 :])) is None else out + rest
            if isinstance(stmt, st.If) and self.name not in stmt.test.vars and not stmt.otherwise:
                body = self.block(stmt.body)
                made = None if body is None else st.when(stmt.test, body)
            else:
                made = self.store(stmt) if isinstance(stmt, Store) else None
            if made is None:
                return None
            out += made
        return out

    def let(self, stmt: st.Let, after: Block) -> Block | None:
        if stmt.name.dtype in ("complex128", "bool", INDEX):
            return None
        held = Name(stmt.name.name, stmt.name.dtype, self.lanes)
        named = st.Let(held, self.widen(stmt.value))
        self.native[own := lane_of(held, self.lane)] = held
        rest = self.block(st.map_exprs(after, lambda e: alg.replace(e, {stmt.name: own})))
        return None if rest is None else (named, *rest)

    def store(self, stmt: Store) -> Block | None:
        if stmt.to.dtype in ("complex128", "bool"):
            return None
        to, value = self.access(stmt.to), self.widen(stmt.value)
        by_lane = is_op(value, "pack") and stmt.value not in self.native
        if to and not (by_lane and is_op(stmt.value, "where") and to.buffer.scope != "texture"):
            return (Store(to, value, stmt.asynchronous),)
        if by_lane or is_op(value, "broadcast"):
            return None
        held = Name(Symbol(f"{label_of(stmt.to.buffer.name)}_lanes"), value.dtype, self.lanes)
        places = [Load(stmt.to.buffer, self.at(stmt.to, n).args) for n in range(self.lanes)]
        return (st.Let(held, value), *(Store(at, lane_of(held, const(n))) for n, at in enumerate(places)))


def _lane_by_lane(loop: For) -> Block:
    # It has its own variable: the axis is named at lane 0.
    lane = Var(Symbol(loop.var.name, key="one lane"), loop.var.extent)
    mode: st.Mode = "unroll" if lane.hi < 4 * _MOST_UNROLLED else "serial"
    return (For(lane, st.assign(loop.body, {loop.var.name: lane}), mode, loop.steps),)


def _width(loop: For, target: Target) -> int:
    """The lanes of one vector. A GPU works lane by lane, so there 16-bit floats count at their size in memory."""
    values = (node for e in st.exprs(loop.body) for node in walk(e, lambda node: node.dtype != INDEX))
    widest = max((itemsize(node.dtype) for node in values), default=4)
    if target.gpu and widest == 4:
        stepping = (at for at in effects.accesses(loop.body) if loop.var.name in at.vars)
        moved = [at for at in stepping if at.buffer.scope != "private"]
        if moved and all(at.dtype in HALVES for at in moved):
            first = {loop.var.name: ZERO}
            starts = (tuple(alg.substitute(index, first) for index in at.args) for at in moved)
            whole = (
                Load(at.buffer, start, target.vector_bytes // 2)
                for at, start in zip(moved, starts, strict=True)
            )
            widest = 2 if all(map(is_aligned, whole)) else 4
    return min(target.language.max_lanes, max(target.vector_bytes // widest, 4))


def _lower(loop: For, target: Target) -> Block:
    var, start, out = loop.var, 0, list[st.Stmt]()
    total = int(var.extent.hi)
    width = _width(loop, target)
    while start < total:
        count = (total - start) // width
        if count:
            piece = lane = var
            body = loop.body
            if width != total:
                piece = Var(Symbol("vec", key=var.name), alg.index(count))
                lane = Var(var.name, alg.index(width))
                body = st.assign(body, {var.name: alg.add(alg.mul(piece, width), lane, start)})
            made = _Widener(lane, target).block(body) if width > 1 else st.assign(body, {var.name: ZERO})
            if made is None:
                return _lane_by_lane(loop)
            mode: st.Mode = "unroll" if count <= _MOST_UNROLLED else "serial"
            out += (For(piece, made, mode),) if count > 1 else made
        start, width = start + count * width, width // 2
    return (st.Section("", tuple(out), loop.steps),)


def _whole_texels(at: Load) -> Expr:
    if at.buffer.scope != "texture" or at.lanes == 4:
        return at
    return lane_of(Load(at.buffer, (*at.args[:2], ZERO), 4), at.args[2])


def run(module: st.Module, target: Target) -> st.Module:
    def visit(stmt: st.Stmt) -> Block:
        return _lower(stmt, target) if isinstance(stmt, For) and stmt.mode == "vector" else (stmt,)

    module = module.transform(visit)
    if any(array.packing for array in module.arrays):
        module = module.map_bodies(lambda body: st.map_accesses(body, _whole_texels))
    return module
