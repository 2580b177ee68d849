"""Attention, as an ordinary expression: two products with a softmax between them."""

from __future__ import annotations

import math
from typing import Annotated, Any

import numpy as np

from labkit.arguments import Name, Takes, checked
from labkit.errors import LabkitError
from labkit.frontend.expressions import reductions, tensors
from labkit.frontend.expressions.formulas import Formula
from labkit.frontend.expressions.functions import rsqrt
from labkit.frontend.expressions.shapes import broadcast, matching, stretched
from labkit.frontend.expressions.tensors import Tensor
from labkit.frontend.values import Value, node_of, value_of, where
from labkit.ir.dtypes import dtype_info, is_float
from labkit.ops.arithmetic import softmax


def _is_scale(scale: Any) -> bool:
    if isinstance(scale, Value):
        return not node_of(scale).vars
    number = scale.item() if isinstance(scale, np.generic) else scale
    return scale is None or (type(number) in (int, float) and abs(number) < 2**63)


Scale = Annotated[Any, Takes("a finite number, an lk.scalar, or None", _is_scale)]


def _group(q: Tensor, x: Tensor) -> int:
    """How many heads of `q` share one of `x`, where broadcasting does not say."""
    ours, theirs = (t.shape[-3] if t.ndim > 2 else 1 for t in (q, x))
    known = isinstance(ours, int) and isinstance(theirs, int)
    return int(ours // theirs) if known and 1 < theirs < ours and ours % theirs == 0 else 1


@checked
def attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = False, scale: Scale = None, *, name: Name | None = None
) -> Tensor:
    """ONNX's `Attention`, on arrays of (..., length, depth): softmax(q kᵀ · scale) v.

    `scale` is 1 / sqrt(depth) unless given. With `causal`, query i sees the keys up to i. Batches broadcast, and
    runs of heads may share a head of `k` and `v`. 16-bit floats are scored in float32, and their weights are rounded.
    Its first stage is <name>_scores.
    """
    for x in (q, k, v):
        if x.ndim < 2 or not is_float(x.dtype) or x.dtype != q.dtype:
            raise LabkitError(
                f"attention needs floats of one type, with the axes (..., length, depth), but {x.name} is {x.dtype} "
                f"with shape {x.shape}{f', and {q.name} is {q.dtype}' * (x.dtype != q.dtype)}. Convert it with "
                ".astype, or add an axis with [None]."
            )
    refusal = f"attention cannot take the shapes {q.shape}, {k.shape} and {v.shape}:"
    fits = matching(
        q.shape[-1], k.shape[-1], f"{refusal} queries and keys must have one depth, on their last axis."
    )
    fits += matching(k.shape[-2], v.shape[-2], f"{refusal} keys and values must have one length.")
    batches = {x: (*x.shape[:-3], q.shape[-3]) if _group(q, x) > 1 else x.shape[:-2] for x in (q, k, v)}
    refusal += " their batches must broadcast, or the heads of the queries be a multiple of the others'."
    batch, batches_fit = broadcast(list(batches.values()), refusal)
    wide, depth = dtype_info(q.dtype).compute, q.shape[-1]
    if scale is None:
        scale = (
            1 / math.sqrt(max(depth, 1)) if isinstance(depth, int) else rsqrt(value_of(depth).astype(wide))
        )
    loops = [f"b{n}" if len(batch) > 1 else "b" for n in range(len(batch))]
    d, j = reductions.axis("d", depth), reductions.axis("j", k.shape[-2])

    def at(x: Tensor, outer: tuple[Value, ...], *inner: Value) -> Value:
        own = stretched(batches[x], outer)
        return x._at([*own[:-1], own[-1] // _group(q, x), *inner] if _group(q, x) > 1 else [*own, *inner])

    def score(*index: Value) -> Value:
        return reductions.dot([at(q, index[:-2], index[-2], d), at(k, index[:-2], index[-1], d)], [d], wide)

    def scores_with_numpy(array: Any) -> Any:
        made = _for_numpy(q, q, array) @ _for_numpy(q, k, array).swapaxes(-1, -2)
        return np.broadcast_to(made, (*map(array, batch), *made.shape[-2:]))

    shape = (*batch, q.shape[-2], k.shape[-2])
    first = Formula(
        "attention_scores", shape, score, [*loops, "i", "j"], scores_with_numpy, fits + batches_fit
    )
    scores = tensors.stage(first, name and f"{name}_scores")

    def logit(*index: Value) -> Value:
        scaled = scores._at(index) * value_of(scale).astype(wide)
        return where(index[-1] <= index[-2], scaled, -math.inf) if causal else scaled

    logits = tensors.stage(
        Formula("attention_logits", shape, logit, [*loops, "i", "j"]), name and f"{name}_logits"
    )
    weights = softmax(logits, name=name and f"{name}_softmax")

    def result(*index: Value) -> Value:
        weight = weights._at([*index[:-1], j]).astype(q.dtype)
        return reductions.dot([weight, at(v, index[:-2], j, index[-1])], [j])

    def with_numpy(array: Any) -> Any:
        return (array(weights) @ _for_numpy(q, v, array)).astype(q.dtype, copy=False)

    return tensors.stage(
        Formula("attention", (*shape[:-1], v.shape[-1]), result, [*loops, "i", "e"], with_numpy), name
    )


def _for_numpy(q: Tensor, x: Tensor, array: Any) -> Any:
    values = array(x).astype(dtype_info(x.dtype).compute, copy=False)
    return values.repeat(_group(q, x), -3) if _group(q, x) > 1 else values
