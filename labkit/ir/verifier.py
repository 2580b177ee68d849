"""Checks that a module is well formed. A failure is a fault in the pass that made it."""

from __future__ import annotations

from labkit.ir import effects, operations
from labkit.ir import stmt as st
from labkit.ir.dtypes import INDEX
from labkit.ir.expr import Call, Expr, Load, Name, Op, Param, Reduce, Sum, Var, walk
from labkit.ir.printer import show
from labkit.ir.uniformity import unsafe_barrier

_MIXED_OPERANDS = ("checked", "checked_run", "lane", "shuffle_xor", "tuple", "member")


class MalformedIR(AssertionError):
    """It is no `LabkitError`, since the user has done nothing wrong."""


def _require(holds: object, rule: str, node: Expr | None = None) -> None:
    if not holds:
        raise MalformedIR(f"{rule}: {show(node)}" if node else rule)


def _same_type(*nodes: Expr) -> bool:
    return len({(node.dtype, node.lanes) for node in nodes}) <= 1


def _are_indices(nodes: tuple[Expr, ...]) -> bool:
    return all(node.dtype == INDEX for node in nodes)


def _expr(root: Expr, scope: set[object], functions: dict[str, st.Function]) -> None:
    for node in walk(root):
        match node:
            case Var():
                _require(node.name in scope, "a loop's variable is used outside it", node)
            case Name() | Param():
                _require(node in scope, "a name is not defined, or has another type", node)
            case Sum():
                _require(_are_indices(node.args), "a sum has a term that is no index", node)
            case Load(buffer=buffer):
                _require(buffer in scope, "a buffer is not declared", node)
                _require(_are_indices(node.args), "a subscript is no index", node)
                rank = len(buffer.shape) + (node.lanes < buffer.lanes)
                ranks = rank, {"global": 1, "texture": 3}.get(buffer.scope)  # before and after it is laid out
                _require(len(node.args) in ranks, "an access has the wrong number of subscripts", node)
            case Call():
                _require(node.function in functions, "a function is not defined", node)
                params = functions[node.function].params
                _require([a.dtype for a in node.args] == [p.dtype for p in params], "wrong arguments", node)
            case Op(op="where", args=(test, *sides)):
                _require(test.dtype == "bool" and _same_type(node, *sides), "a bad choice", node)
            case Op(op=op):
                _require(op in operations.ALL, "an unknown operation", node)
                _require(op in _MIXED_OPERANDS or _same_type(*node.args), "operands differ in type", node)
        _require(not isinstance(node, Reduce), "a reduction has no loop", node)


def _block(block: st.Block, scope: set[object], functions: dict[str, st.Function], in_loop: bool) -> None:
    for stmt in block:
        for e in st.own_exprs(stmt):
            _expr(e, scope, functions)
        match stmt:
            case st.Store(to=to) | st.Let(name=to):
                _require(_same_type(to, stmt.value), "a value is not of the type that it is given to", to)
                scope |= {to} if isinstance(to, Name) else set()
            case st.Atomic(to=to):
                fits = to.dtype in st.ATOMIC_TYPES and to.buffer.scope in ("global", "local")
                _require(fits and _same_type(to, stmt.value), "no atomic can update this", to)
                scope |= {stmt.old} if stmt.old else set()
            case st.Declare(buffer=buffer):
                is_own = buffer.scope in ("local", "private")
                _require(is_own, f"{buffer.name} is declared, but is an argument")
                scope.add(buffer)
            case st.Jump():
                _require(in_loop or stmt.kind == "return", f"a {stmt.kind} is outside any loop")
            case st.If():
                _require((stmt.test.dtype, stmt.test.lanes) == ("bool", 1), "a test is no bool", stmt.test)
                for side in (stmt.body, stmt.otherwise):
                    _block(side, set(scope), functions, in_loop)
            case st.For():
                _block(stmt.body, scope | {stmt.var.name}, functions, True)
            case st.Repeat():
                _block(stmt.body, set(scope), functions, True)
            case st.Section():
                _block(stmt.body, scope, functions, in_loop)


def barrier_fault(kernel: st.KernelFunction) -> str | None:
    """The whole group must reach each barrier. Arrive and wait alternate, with local memory left alone between."""
    if kernel.own_barriers:  # its author may use local memory between the halves, and loop with `while`
        unsafe = unsafe_barrier(kernel)
        return unsafe and f"one is {unsafe[1]}"
    if any(isinstance(stmt, st.Barrier) and stmt.items for stmt in st.statements(kernel.body)):
        return None  # they were verified before the producer was given a branch of its own
    varying: set[Expr] = set(st.work_items(kernel.grid))
    written = {buffer for buffer in effects.writes(kernel.body) if buffer.scope != "local"}

    def varies(stmt: st.Stmt) -> bool:
        nodes = (n for e in st.own_exprs(stmt) for n in walk(e))
        return any(n in varying or (isinstance(n, Load) and n.buffer in written) for n in nodes)

    def visit(block: st.Block, arrived: bool, together: bool) -> bool:
        for stmt in block:
            for buffer in (at.buffer for _, at in effects.of(stmt) if arrived):
                _require(buffer.scope != "local", f"{buffer.name} is used between arrive and wait")
            match stmt:
                case st.Barrier():
                    _require(together, "only some work-items reach one")
                    _require(arrived == (stmt.kind == "wait"), "arrive and wait do not alternate")
                    arrived = stmt.kind == "arrive"
                case st.Let() if varies(stmt):
                    _require(together or not effects.is_shuffle(stmt), "only some work-items reach a shuffle")
                    varying.add(stmt.name)
                case st.Atomic(old=Name() as old):
                    varying.add(old)
                case st.Section():
                    arrived = visit(stmt.body, arrived, together)
                case st.For() | st.If() | st.Repeat():
                    uniform = together and not isinstance(stmt, st.Repeat) and not varies(stmt)
                    for body in (stmt.body, stmt.otherwise if isinstance(stmt, st.If) else ()):
                        _require(visit(body, arrived, uniform) == arrived, "arrive and wait do not alternate")
        return arrived

    try:
        _require(not visit(kernel.body, False, True), "an arrive has no wait")
    except MalformedIR as fault:
        return str(fault)
    return None


def verify(module: st.Module, after: str, barriers: bool = True) -> None:
    """Until `barriers` are placed, an unsafe one may be the schedule's fault, which that pass refuses."""
    shared = {*(array.buffer for array in module.arrays), *module.params, effects.STATUS.buffer}
    shared |= effects.tables(module).keys()
    functions: dict[str, st.Function] = {}  # each may call only those before it
    try:
        for function in module.functions:
            params = {p.name if isinstance(p, Var) else p for p in function.params}
            _block(function.body, {*shared, *params}, functions, False)
            functions[function.name] = function
        for kernel in module.kernels:
            _block(kernel.body, {*shared, *(loop.var.name for loop in kernel.grid)}, functions, False)
            _require(not (fault := barriers and barrier_fault(kernel)), f"a barrier is unsafe: {fault}")
    except MalformedIR as fault:
        raise MalformedIR(f"after {after}, {fault}") from None
