"""Building blocks for attention and rotary embedding, in operators that HTP runs as integer kernels."""

import numpy as np
import onnx_ir as ir

from htpflow.model.masks import MASKED
from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import require, shape
from htpflow.model.tensors import Array
from htpflow.model.topology import Shape


def split_heads(op: Builder, x: ir.Value, dims: Shape, label: str) -> ir.Value:
    """Reshape to `dims`, [batch, length, heads, size], and transpose to [batch, heads, length, size]."""
    heads = op.Transpose(op.reshape(x, dims, f"{label}_split"), perm=[0, 2, 1, 3], label=f"{label}_heads")
    heads.shape = ir.Shape([dims[0], dims[2], dims[1], dims[3]])
    return heads


def append(op: Builder, past: ir.Value | None, new: ir.Value, label: str) -> ir.Value:
    if past is None:
        return new
    batch, heads, length, size = shape(new)
    joined = op.Concat(past, new, axis=2, label=label)
    joined.shape = ir.Shape([batch, heads, shape(past)[2] + length, size])
    return joined


def attend(
    op: Builder,
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    biases: list[ir.Value | None],
    *,
    scale: float | None,
    softcap: float = 0,
) -> ir.Value:
    """Compute attention, from [batch, heads, length, size] to [batch, length, heads * size].

    Query heads that share a key head are stacked along the length, so the keys are never copied.
    """
    batch, heads, length, size = shape(query)
    _, kv_heads, total, value_size = shape(value)
    stacked = (batch, kv_heads, heads // kv_heads * length)

    def regroup(x: ir.Value, dims: Shape, label: str) -> ir.Value:
        return x if heads == kv_heads else op.reshape(x, dims, label)

    query = op.Mul(query, (scale or size**-0.5) / (softcap or 1), label="query_scaled")
    key = op.Transpose(key, perm=[0, 1, 3, 2], label="key_transposed")
    scores = op.MatMul(regroup(query, (*stacked, size), "query_stacked"), key, label="scores")
    if softcap:
        scores = op.Mul(op.Tanh(scores), softcap, label="scores_capped")
    scores = regroup(scores, (batch, heads, length, total), "scores_by_head")
    for bias in biases:
        if bias is not None:
            scores = op.Add(scores, bias, label="scores_masked")
    weights = regroup(op.Softmax(scores, axis=-1), (*stacked, total), "weights_stacked")
    mixed = regroup(op.MatMul(weights, value, label="mixed"), (batch, heads, length, value_size), "by_head")
    return op.reshape(op.Transpose(mixed, perm=[0, 2, 1, 3]), (batch, length, heads * value_size))


def causal_bias(op: Builder, length: int, total: int, window: int = 0) -> ir.Value | None:
    """The additive causal mask for the last `length` of `total` slots, or None if it hides nothing.

    `window` counts the token itself.
    """
    distance: Array = np.arange(total - length, total)[:, None] - np.arange(total)
    hidden = (distance < 0) | (distance >= (window or total))
    bias = np.where(hidden, MASKED, 0.0)[None, None]
    return op.constant(bias, f"causal_{length}x{total}") if hidden.any() else None


def flag_bias(op: Builder, flags: ir.Value, dims: Shape) -> ir.Value:
    """An additive mask from integers, 1 to attend and 0 not to.

    It is a Gather, since a Cast needs a float kernel.
    """
    return op.reshape(op.Gather([MASKED, 0.0], flags, label="mask_lookup"), dims, "mask_bias")


def padding_bias(op: Builder, mask: ir.Value | None, batch: int, total: int) -> ir.Value | None:
    """An additive mask from flags by key, flags by query and key, or the length of each sequence."""
    if mask is None:
        return None
    dims = shape(mask)
    if dims == (batch,):
        lengths = op.Cast(op.reshape(mask, (batch, 1), "lengths"), to=ir.DataType.INT64, label="lengths_int")
        flags = op.Cast(op.Less(np.arange(total)[None], lengths), to=ir.DataType.INT32, label="flags")
        return flag_bias(op, flags, (batch, 1, 1, total))
    require(len(dims) in (2, 3) and dims[-1] == total, f"a mask of shape {list(dims)} is not supported")
    return flag_bias(op, mask, (dims[0], 1, dims[1] if len(dims) == 3 else 1, total))


def rotate(op: Builder, x: ir.Value, cos: ir.Value, sin: ir.Value, interleaved: bool, label: str) -> ir.Value:
    """Rotate pairs of `x`, of rank 4. `cos` and `sin` hold one angle for each pair, and broadcast."""
    *outer, size = shape(x)
    half = shape(cos)[-1]
    spans = [(0, 2 * half, 2), (1, 2 * half, 2)] if interleaved else [(0, half, 1), (half, 2 * half, 1)]
    a, b = (op.slice(x, start, end, step=step, label=f"{label}_half") for start, end, step in spans)

    def times(part: ir.Value, angle: ir.Value) -> ir.Value:
        return op.Mul(part, angle, label=f"{label}_product")

    parts = [
        op.Sub(times(a, cos), times(b, sin), label=f"{label}_real"),
        op.Add(times(b, cos), times(a, sin), label=f"{label}_imaginary"),
    ]
    if interleaved:
        columns = [op.reshape(part, (outer[0], outer[1] * outer[2], half, 1)) for part in parts]
        parts = [op.reshape(op.Concat(*columns, axis=-1), (*outer, 2 * half))]
    if 2 * half < size:
        parts.append(op.slice(x, 2 * half, size, label=f"{label}_rest"))
    rotated = op.Concat(*parts, axis=-1, label=f"{label}_rotated") if len(parts) > 1 else parts[0]
    rotated.shape = x.shape
    return rotated
