"""`Program`: everything that is needed to run a kernel, as plain data."""

from __future__ import annotations

from dataclasses import dataclass

from labkit.ir import effects
from labkit.ir.expr import Expr
from labkit.ir.printer import show
from labkit.ir.reducers import MOST_PASSES
from labkit.ir.stmt import Requirement, Role, Route
from labkit.ir.target import Language

Extent = int | Expr  # an expression of the scalars, if it is known only at a call


@dataclass(frozen=True)
class Image:
    """Four neighbours along `axis` share a texel of an image of `height` x `width`."""

    axis: int
    height: Extent
    width: Extent

    @property
    def extents(self) -> tuple[Extent, ...]:
        return self.height, self.width


@dataclass(frozen=True)
class PlainImage:
    """A hand-written kernel's image, whose texels lie as they do in its array. The names are OpenCL's.

    `extents` are (height, width) or (depth, height, width). Layers count as the first, and a 1-d image is one row.
    """

    type: str
    extents: tuple[int, ...]
    order: str
    channel_type: str

    @property
    def is_normalized(self) -> bool:
        """Whether the kernel sees its integers as floats of up to 1."""
        return "NORM" in self.channel_type

    def __str__(self) -> str:
        return f"{self.type} ({self.order}, {self.channel_type})"


@dataclass(frozen=True)
class Array:
    """With the role "local", it is the bytes of a hand-written kernel's __local argument."""

    name: str
    dtype: str
    shape: tuple[Extent, ...]
    role: Role
    image: Image | PlainImage | None = None


@dataclass(frozen=True)
class Scalar:
    """`dtype` is the caller's type, and `stored` what the kernel gets, `size` bytes at `offset`."""

    name: str
    dtype: str
    stored: str
    offset: int
    size: int
    is_size: bool = False
    bits: str | None = None  # hexadecimal, if the value is fixed
    same_as: str = ""  # the scalar whose value it has, where kernels take one value as several types

    @property
    def given_as(self) -> str:
        """The name under which a call has its value."""
        return self.same_as or self.name


@dataclass(frozen=True)
class Launch:
    """`args` names arrays and direct scalars, in order. SCALARS stands for the buffer of scalars.

    Until a program `by_signature` is matched, a launch may have `parameters`. `args` are then for those alone, and
    each other parameter takes the argument of its own name.
    """

    kernel: str
    args: tuple[str, ...]
    global_size: tuple[Extent, ...]
    local_size: tuple[int, ...] | None
    writes: tuple[str, ...] = ()
    local_bytes: int = 0
    parameters: tuple[str, ...] | None = None


SCALARS = "#scalars"
STATUS = effects.STATUS.buffer.name
# A report is a flag, a bad index and its axis's length. For another fault it is a flag, a number and one of these.
TOO_LARGE, RAISES, LOOPS_CUT, NO_ELEMENTS = -1, -2, -3, -4


def status_message(at: int, extent: int) -> str:
    index = "an index of 32 bits or more" if abs(int(at)) >= 2**31 - 1 else f"the index {at}"
    from_the_end = " A bin, or the start of a run, does not count from the end." if -extent <= at < 0 else ""
    return {
        TOO_LARGE: f"line {at}: a Python int grew past the integers of the device, which have at most 64 bits. "
        "Take a remainder sooner, or compute in np.uint64 or in floats.",
        RAISES: f"line {at}: Python would raise an error here. A value has a type that the line cannot take, or "
        "constants divide by zero. Give each value one type on every path, and test a divisor first.",
        LOOPS_CUT: f"lavapipe stops a work-item's loops after {at:,} passes in all, and this kernel needs more. "
        "Share the work among more work-items, or use an OpenCL device.",
        NO_ELEMENTS: "a max, min, argmax or argmin ran over an axis of 0 elements, so it has no value. Guard "
        "it with lk.where, or use lk.reduce, which has an init.",
        MOST_PASSES: "the data gives an axis 10**9 passes or more. Correct the data, or clamp it with minimum.",
    }.get(
        extent,
        f"{index} is out of range for an axis of {extent} elements.{from_the_end} Nothing was touched out of "
        "bounds. Correct the indices, or clamp them with minimum and maximum.",
    )


@dataclass(frozen=True, eq=False)
class Program:
    """Scalars travel directly, or in one buffer of `scalar_bytes`. Programs compare by identity, which is quick."""

    language: Language
    source: str
    arrays: tuple[Array, ...]
    scalars: tuple[Scalar, ...]
    launches: tuple[Launch, ...]
    options: tuple[str, ...] = ()
    route: Route = "direct"
    scalar_bytes: int = 0
    requirements: tuple[Requirement, ...] = ()
    line_steps: tuple[tuple[int, ...], ...] = ()  # for each line of source, the steps that made it
    tables: tuple[bytes, ...] = ()  # that the source does not hold, so the driver binds them after the arrays
    handwritten: bool = False  # guard bands go round its buffers
    by_signature: bool = False  # its arguments are matched to the kernel's parameters once it is built

    @property
    def results(self) -> tuple[Array, ...]:
        return tuple(array for array in self.arrays if array.role in ("output", "inout"))

    @property
    def route_name(self) -> str:
        return self.language.routes[self.route == "buffer"]

    def argument_table(self) -> list[tuple[str, str, str, str, str]]:
        """Name, type, offset, size and route of everything that reaches the kernel."""
        rows = []
        for array in self.arrays:
            kind = "image" if array.image else "local memory" if array.role == "local" else "buffer"
            kind = str(array.image) if isinstance(array.image, PlainImage) else kind
            shape = ", ".join(map(show, array.shape))
            name = "status" if array.name == STATUS else array.name
            rows.append((name, f"{array.dtype}[{shape}]", "", "", f"{kind}, {array.role}"))
        for s in self.scalars:
            dtype = s.dtype if s.stored == s.dtype else f"{s.dtype} as {s.stored}"
            rows.append((s.name, dtype, str(s.offset), str(s.size), self.route_name))
        return rows


@dataclass(frozen=True)
class Binding:
    """The concrete sizes of one call."""

    sizes: dict[str, int]
    shapes: dict[str, tuple[int, ...]]
    images: dict[str, tuple[int, ...]]
    global_sizes: tuple[tuple[int, ...], ...]
