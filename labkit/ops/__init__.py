"""Operators as tensor expressions. Each takes and returns tensors, so they compose and fuse."""

from labkit.ops.arithmetic import blur, conv2d, matmul, max, min, softmax, sum
from labkit.ops.contractions import einsum
from labkit.ops.images import batch_to_space, col2im, depth_to_space, im2col, space_to_batch, space_to_depth
from labkit.ops.movement import fill, flatten, gather, pad, permute, strided_slice, tile

__all__ = [
    "batch_to_space",
    "blur",
    "col2im",
    "conv2d",
    "depth_to_space",
    "einsum",
    "fill",
    "flatten",
    "gather",
    "im2col",
    "matmul",
    "max",
    "min",
    "pad",
    "permute",
    "softmax",
    "space_to_batch",
    "space_to_depth",
    "strided_slice",
    "sum",
    "tile",
]
