"""How tensors read one another, and the names that they have in one graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from labkit.ir import algebra as alg
from labkit.ir.dtypes import INDEX
from labkit.ir.expr import Expr, Param, Reduce, find, walk
from labkit.ir.symbol import numbered

if TYPE_CHECKING:
    from labkit.frontend.expressions.tensors import Tensor


@dataclass(frozen=True, eq=False)
class Read(Expr):
    """An element of a tensor. It becomes a `Load` once every tensor has its final name.

    It is `derived` if labkit worked out its indices from shapes, so that they are in range by construction.
    """

    tensor: Tensor
    args: tuple[Expr, ...] = field()
    derived: bool = False

    def __post_init__(self) -> None:
        self._derive(dtype=self.tensor._dtype, reads=True)

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Read(self.tensor, args, self.derived)

    def unproved(self) -> list[tuple[int, Expr, Expr]]:
        """The position, value and extent of each index that might be out of range."""
        indices = enumerate(zip(self.args, self.tensor._extents, strict=True))
        return [(n, at, end) for n, (at, end) in indices if not self.derived or at.dtype != INDEX or at.reads]

    def __str__(self) -> str:
        return self.tensor.name


@dataclass(frozen=True, eq=False)
class DeclaredScalar(Param):
    """A scalar with the moment of its declaration, which is its place among positional arguments."""

    moment: int


def undeclared(root: Expr) -> Expr:
    """With plain parameters, so that two declarations of one scalar are one node."""
    plain: dict[Expr, Expr] = {node: Param(node.name, node.dtype) for node in find(root, DeclaredScalar)}
    return alg.replace(root, plain, simplify=False)


def tensors_behind(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Every tensor that the outputs need, producers first."""
    found: dict[Tensor, None] = {}
    stack = [(output, False) for output in reversed(outputs)]
    while stack:
        tensor, expanded = stack.pop()
        if expanded or tensor._body is None:
            found[tensor] = None
        elif tensor not in found:
            stack.append((tensor, True))
            stack += reversed([(read.tensor, False) for read in find(tensor._body, Read)])
    return list(found)


def params_of(tensors: Iterable[Tensor]) -> list[Param]:
    """Their sizes and scalars."""
    tensors = list(tensors)
    roots = [e for t in tensors for e in (*t._extents, *([t._body] if t._body else []))]
    roots += [axis.extent for root in roots for node in find(root, Reduce) for axis in node.axes]
    roots += [requirement.test for t in tensors for requirement in t._requirements]
    return list({node: None for root in roots for node in walk(root) if isinstance(node, Param)})


def names_of(tensors: Sequence[Tensor]) -> dict[Tensor, str]:
    """A stage that the user did not name takes the first free one of `sub`, `sub_2` and so on."""
    taken = {t.name for t in tensors if not t._renamable} | {param.name for param in params_of(tensors)}
    spare = {tensor.name: numbered(tensor.name) for tensor in tensors}
    names: dict[Tensor, str] = {}
    for tensor in tensors:
        free = (name for name in spare[tensor.name] if name not in taken)
        names[tensor] = next(free) if tensor._renamable else tensor.name
        taken.add(names[tensor])
    return names
