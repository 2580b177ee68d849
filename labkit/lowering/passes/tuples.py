"""Takes tuples apart: each member gets an array, a name and a statement of its own."""

import itertools
from collections import Counter
from dataclasses import replace

from labkit.ir import algebra as alg
from labkit.ir import effects, proofs
from labkit.ir import stmt as st
from labkit.ir.dtypes import is_tuple, members
from labkit.ir.expr import Buffer, Const, Expr, Load, Name, Op, is_op, loads, walk
from labkit.ir.symbol import Symbol, fresh, label_of
from labkit.ir.target import Target


def _names(name: Name) -> list[Name]:
    label = label_of(name.name)
    return [Name(Symbol(f"{label}_{n}", key=name.name), t) for n, t in enumerate(members(name.dtype))]


def _on_values(test: Expr) -> bool:
    """Such a test cannot be what keeps an index in range."""
    return bool(loads(test)) and not alg.compares_indices(test)


class _Splitter:
    def __init__(self, module: st.Module) -> None:
        self.taken = {at.buffer.name for at in effects.accesses(module.everything)}
        self.taken |= {a.buffer.name for a in module.arrays} | {param.name for param in module.params}
        self.split: dict[Buffer, list[Buffer]] = {}
        self.serial = itertools.count()

    def buffers(self, buffer: Buffer) -> list[Buffer]:
        if buffer not in self.split:
            self.split[buffer] = []
            for n, dtype in enumerate(members(buffer.dtype)):
                self.taken.add(name := fresh(f"{label_of(buffer.name)}_{n}", self.taken))
                self.split[buffer].append(buffer.but(name=name, dtype=dtype, swizzled=False))
        return self.split[buffer]

    def node(self, e: Expr) -> Expr:
        """Its operands are written-out tuples already."""
        if is_op(e, "member"):
            return alg.member(e.args[0], int(e.args[1].hi))
        if not is_tuple(e.dtype) or is_op(e, "tuple"):
            return e
        if isinstance(e, Load):
            return alg.tuple_of([Load(buffer, e.args) for buffer in self.buffers(e.buffer)])
        if isinstance(e, Name):
            return alg.tuple_of(_names(e))
        assert isinstance(e, Op)
        each = [arg.args if is_tuple(arg.dtype) else itertools.repeat(arg) for arg in e.args]
        return alg.tuple_of(
            [Op(e.op, tuple(args), t) for t, *args in zip(members(e.dtype), *each, strict=False)]
        )

    def expr(self, e: Expr) -> Expr:
        return alg.rewrite(e, self.node, simplify=False)

    def named(self, label: str, value: Expr, out: list[st.Stmt]) -> Name:
        name = Name(Symbol(label, key=("tuple", next(self.serial))), value.dtype)
        out.append(st.Let(name, value))
        return name

    def store(self, to: Expr, value: Expr, in_vector: bool) -> st.Block:
        """What several members share is worked out once, and all are worked out before any is stored."""
        out: list[st.Stmt] = []
        uses = Counter(node for part in value.args for node in walk(part))
        plain = proofs.guarded(value, lambda node: isinstance(node, Load) and node.buffer.scope == "global")
        for at in [
            at
            for at, conditions in plain
            if uses[at] > 1 and all(map(_on_values, conditions)) and not at.checks
        ]:
            assert isinstance(at, Load)
            value = alg.replace(value, {at: self.named(f"{label_of(at.buffer.name)}_value", at, out)}, False)
        tests = Counter(part.args[0] for part in value.args if is_op(part, "where"))
        for test in [test for test, count in tests.items() if count > 1 and test.reads and not in_vector]:
            value = alg.replace(value, {test: self.named("takes", test, out)}, False)
        stores = []
        for n, (at, part) in enumerate(zip(to.args, value.args, strict=True)):
            assert isinstance(at, Load)
            later = (node for other in value.args[n + 1 :] for node in walk(other))
            if any(isinstance(node, Load) and node.buffer is at.buffer for node in later):
                held = part if isinstance(part, Const | Name) else self.named(f"new_{n}", part, out)
                stores.append(st.Store(at, held))
            else:
                out.append(st.Store(at, part))
        return (*out, *stores)

    def block(self, block: st.Block, in_vector: bool = False) -> st.Block:
        out: list[st.Stmt] = []
        for stmt in block:
            if isinstance(stmt, st.Declare) and is_tuple(stmt.buffer.dtype):
                out += [replace(stmt, buffer=buffer) for buffer in self.buffers(stmt.buffer)]
            elif isinstance(stmt, st.Store) and is_tuple(stmt.to.dtype):
                out += self.store(self.expr(stmt.to), self.expr(stmt.value), in_vector)
            elif isinstance(stmt, st.Let) and is_tuple(stmt.name.dtype):
                out += map(st.Let, _names(stmt.name), self.expr(stmt.value).args)
            else:
                lanes = in_vector or (isinstance(stmt, st.For) and stmt.mode == "vector")
                out += st.map_own_exprs(st.map_children(stmt, self.block, lanes), self.expr)
        return tuple(out)


def run(module: st.Module, target: Target) -> st.Module:
    if not any(is_tuple(at.dtype) for at in effects.accesses(module.everything)):
        return module
    splitter = _Splitter(module)
    arrays: list[st.ArrayArgument] = []
    for array in module.arrays:
        parts = splitter.buffers(array.buffer) if is_tuple(array.dtype) else ()
        arrays += [replace(array, buffer=buffer, dtype=buffer.dtype) for buffer in parts] or [array]
    return replace(module.map_bodies(splitter.block), arrays=tuple(arrays))
