"""The image that an array is for a kernel's parameters, and whether a device has such images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pyopencl as cl

from labkit.backends.opencl.declarations import Parameter
from labkit.backends.opencl.opaque import OpaqueParameter
from labkit.errors import LabkitError, ScheduleError
from labkit.ir.dtypes import kind_of
from labkit.ir.program import Array, PlainImage
from labkit.ir.target import Target

# For each type: its axes, the slowest first, and the device's limit on each.
AXES = {
    "image1d_t": {"width": "image2d_max_width"},
    "image2d_t": {"height": "image2d_max_height", "width": "image2d_max_width"},
    "image2d_array_t": {
        "layers": "image_max_array_size", "height": "image2d_max_height", "width": "image2d_max_width",
    },
    "image3d_t": {"depth": "image3d_max_depth", "height": "image3d_max_height", "width": "image3d_max_width"},
}  # fmt: skip
_ORDERS = {1: "R", 2: "RG", 4: "RGBA"}
_FLOATS = {
    "float32": "FLOAT", "float16": "HALF_FLOAT",
    "uint8": "UNORM_INT8", "uint16": "UNORM_INT16", "int8": "SNORM_INT8", "int16": "SNORM_INT16",
}  # fmt: skip
# By the ending of read_image and write_image: the channel type that it takes each dtype as.
_CHANNEL_TYPES = {
    "ui": {"uint32": "UNSIGNED_INT32", "uint16": "UNSIGNED_INT16", "uint8": "UNSIGNED_INT8"},
    "i": {"int32": "SIGNED_INT32", "int16": "SIGNED_INT16", "int8": "SIGNED_INT8"},
    "f": _FLOATS,
    "h": _FLOATS,
}


def is_image(parameter: Parameter) -> bool:
    return isinstance(parameter, OpaqueParameter) and parameter.type in AXES


def _padding(name: str, channels: int) -> str:
    if channels == 1:
        return f"np.pad({name}[..., None], [(0, 0)] * {name}.ndim + [(0, 3)])"
    return f"np.pad({name}, [(0, 0)] * ({name}.ndim - 1) + [(0, {4 - channels})])"


def _channel_type(array: Array, accesses: Sequence[str]) -> str:
    """An image that nothing reads or writes may have any type that fits."""
    tables = [_CHANNEL_TYPES[access.partition("_image")[2]] for access in accesses]
    if any(table != tables[0] for table in tables):
        raise LabkitError(
            f"the image {array.name} is used with {' and '.join(accesses)}, and no channel type suits them all. "
            "Use one ending for each image: f, i or ui."
        )
    tables = tables or [_FLOATS, *_CHANNEL_TYPES.values()]
    for table in tables:
        if array.dtype in table:
            return table[array.dtype]
    dtypes = list(dict.fromkeys(dtype for table in tables for dtype in table))
    needs = f"{accesses[0]} needs an image" if accesses else "an image is made"
    if kind_of(array.dtype) == "V":
        raise LabkitError(
            f"{needs} of plain numbers, but {array.name} has vectors or structs. Give the channels an axis: "
            f"{array.name}[..., None].view({array.name}.dtype[0])."
        )
    raise LabkitError(
        f"{needs} of {', '.join(dtypes[:-1])} or {dtypes[-1]}, but {array.name} is {array.dtype}. Pass it with "
        f".astype('{dtypes[0]}')."
    )


def image_for(array: Array, parameters: Sequence[Parameter]) -> PlainImage | None:
    """None if no parameter that takes the array is an image. Refuses an array that one would misread."""
    images = [x for x in parameters if isinstance(x, OpaqueParameter) and is_image(x)]
    if not images:
        return None
    first, name = images[0], array.name
    for other in parameters:
        if other not in images or getattr(other, "type", "") != first.type:
            raise LabkitError(
                f"{name} is passed for both `{first}` and `{other}`, but an image is memory of its own kind. "
                "Declare the two alike, or pass two arrays and copy in a kernel."
            )
    channel_type = _channel_type(array, sorted({access for x in images for access in x.accesses}))
    axes, shape = list(AXES[first.type]), tuple(n for n in array.shape if isinstance(n, int))
    size, channels = shape[: len(axes)], shape[len(axes) :] or (1,)
    if len(size) < len(axes) or len(channels) > 1 or channels[0] not in _ORDERS or not all(size):
        fix = f"Add a fourth channel: {_padding(name, 3)}" if channels == (3,) else "Pass such an array"
        raise LabkitError(
            f"the parameter `{first}` needs the shape ({', '.join(axes)}), none of them 0, or that and an axis of "
            f"1, 2 or 4 channels, but {name} has {shape}. {fix}."
        )
    return PlainImage(first.type, (1,) * (len(size) == 1) + size, _ORDERS[channels[0]], channel_type)


def packed_format(dtype: str) -> tuple[str, str, str]:
    """Of a generated kernel's texture."""
    return "image2d_t", "RGBA", _FLOATS[dtype]


def image_format(array: Array) -> tuple[str, str, str]:
    """The arguments of `new_image` that follow the extents."""
    if isinstance(image := array.image, PlainImage):
        return image.type, image.order, image.channel_type
    return packed_format(array.dtype)


def check_support(array: Array, context: Any, device: Any, target: Target) -> None:
    """Refuses an image whose size or format the device lacks."""
    image, name = array.image, array.name
    assert isinstance(image, PlainImage)
    if not device.image_support:
        raise LabkitError(f"{device.name} has no images. Take {name} as a __global pointer.")
    for (axis, limit), extent in zip(reversed(AXES[image.type].items()), image.extents[::-1], strict=False):
        if extent > (most := getattr(device, limit)):
            raise ScheduleError(
                f"the image {name} has {axis} {extent:,}, and an {image.type} on {device.name} may have {most:,}. "
                "Work on it in parts, or take it as a __global pointer."
            )
    kind = getattr(cl.mem_object_type, image.type.removesuffix("_t").upper())
    formats = cl.get_supported_image_formats(context, cl.mem_flags.READ_WRITE, kind)
    orders = [
        x.channel_order
        for x in formats
        if x.channel_data_type == getattr(cl.channel_type, image.channel_type)
    ]
    # PoCL lists this format, but reads and writes garbage.
    broken = target.pocl and (image.order, image.channel_type) == ("R", "HALF_FLOAT")
    if broken or getattr(cl.channel_order, image.order) not in orders:
        fix = f"Take {name} as a __global pointer"
        if cl.channel_order.RGBA in orders:
            has_axis = len(array.shape) > len(AXES[image.type])
            plain = f"{name}[..., 0]" if has_axis and image.order == "R" else name
            fix = f"Give it four channels: {_padding(plain, len(image.order))}"
        raise LabkitError(
            f"{device.name} has no working {image.type} of CL_{image.order} and CL_{image.channel_type}, "
            f"as {name} would be. {fix}."
        )
