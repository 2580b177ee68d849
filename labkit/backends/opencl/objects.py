"""Makes images and samplers, and copies images. An export carries this source, so it needs only pyopencl."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pyopencl as cl


def new_image(context: Any, extents: Sequence[int], kind: str, order: str, channel_type: str) -> Any:
    """`extents` are in numpy's order, with the width last."""
    texel = cl.ImageFormat(getattr(cl.channel_order, order), getattr(cl.channel_type, channel_type))
    size = tuple(max(n, 1) for n in reversed(extents))[: 1 if kind == "image1d_t" else 3]
    return cl.create_image(context, cl.mem_flags.READ_WRITE, texel, size, is_array="array" in kind)


def new_sampler(context: Any, packed: bytes) -> Any:
    """From three uints: whether coordinates are normalised, the addressing mode and the filter mode."""
    normalized, addressing, filtering = memoryview(packed).cast("I")
    return cl.Sampler(context, bool(normalized), addressing, filtering)


def copy_image(queue: Any, to: Any, source: Any, offset: int = 0) -> None:
    """Copies a whole image to or from another, the host, or a buffer at `offset`."""
    image, kinds = to if isinstance(to, cl.Image) else source, cl.mem_object_type
    others: dict[int, list[str]] = {
        kinds.IMAGE1D: [],
        kinds.IMAGE2D: ["height"],
        kinds.IMAGE2D_ARRAY: ["height", "array_size"],
        kinds.IMAGE3D: ["height", "depth"],
    }
    origin, region = (0,), tuple(getattr(image, axis) for axis in ["width", *others[image.type]])
    calls: Any = cl._cl  # enqueue_copy takes no 1-d image
    if isinstance(to, cl.Image) and isinstance(source, cl.Image):
        calls._enqueue_copy_image(queue, source, to, origin, origin, region)
    elif isinstance(source, cl.Buffer):
        calls._enqueue_copy_buffer_to_image(queue, source, to, offset, origin, region)
    elif isinstance(to, cl.Buffer):
        calls._enqueue_copy_image_to_buffer(queue, source, to, origin, region, offset)
    elif image is to:
        calls._enqueue_write_image(queue, to, origin, region, source, is_blocking=True)
    else:
        calls._enqueue_read_image(queue, source, origin, region, to, is_blocking=True)
