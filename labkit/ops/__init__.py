"""Operators as tensor expressions. Each takes and returns tensors, so they compose and fuse."""

from labkit.ops.arithmetic import blur, matmul, max, min, softmax, sum
from labkit.ops.attending import attention
from labkit.ops.contractions import einsum
from labkit.ops.images import batch_to_space, col2im, depth_to_space, im2col, space_to_batch, space_to_depth
from labkit.ops.irregular import argmax, argmin, bincount, cumsum, scan, scatter_add, scatter_max, scatter_min
from labkit.ops.movement import fill, flatten, gather, pad, permute, strided_slice, tile
from labkit.ops.networks import conv2d, layer_norm, max_pool

__all__ = [
    "argmax",
    "argmin",
    "attention",
    "batch_to_space",
    "bincount",
    "blur",
    "col2im",
    "conv2d",
    "cumsum",
    "depth_to_space",
    "einsum",
    "fill",
    "flatten",
    "gather",
    "im2col",
    "layer_norm",
    "matmul",
    "max",
    "max_pool",
    "min",
    "pad",
    "permute",
    "scan",
    "scatter_add",
    "scatter_max",
    "scatter_min",
    "softmax",
    "space_to_batch",
    "space_to_depth",
    "strided_slice",
    "sum",
    "tile",
]
