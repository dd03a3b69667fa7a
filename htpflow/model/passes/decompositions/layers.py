"""The forms of Conv, ConvTranspose and Gemm that HTP refuses, and the standard RotaryEmbedding."""

from typing import ClassVar

import numpy as np
import onnx_ir as ir

from htpflow.model.passes.attention import rotate
from htpflow.model.passes.decompositions.base import Decomposition, Emitter, is_static
from htpflow.model.passes.rule import attribute, constant, inputs, require, shape


def _conv(op: Emitter, node: ir.Node) -> ir.Value:
    x, weight, bias = inputs(node, 3)
    dilations = attribute(node, "dilations", ())
    # A Conv can be dilated along its last two axes, and a ConvTranspose along none.
    if any(each != 1 for each in (dilations[:-2] if node.op_type == "Conv" else dilations)):
        dense = constant(weight)
        kernel = [(size - 1) * each + 1 for size, each in zip(dense.shape[2:], dilations, strict=True)]
        spread = np.zeros((*dense.shape[:2], *kernel))
        spread[:, :, *(slice(None, None, each) for each in dilations)] = dense
        return op.again(node, x, op.changed(weight, spread), bias, dilations=None, kernel_shape=None)
    strides, sizes = attribute(node, "strides", ()), shape(weight)[2:]
    skips = any(stride > size > 1 for stride, size in zip(strides, sizes, strict=False))
    is_grouped = node.op_type == "Conv" and attribute(node, "group", 1) > 1
    if skips and is_grouped and any(attribute(node, "pads", ())):
        op.keep_at("fp16", "8-bit")  # The 16-bit depthwise kernel can fail as it runs.
        rank, every = len(sizes), op.again(node, x, weight, bias, strides=None)
        return op.Slice(every, [0] * rank, shape(every)[2:], list(range(2, 2 + rank)), strides)
    require(not is_static(bias))
    op.keep_at("fp16")
    return op.Add(op.again(node, x, weight), op.reshape(bias, (*shape(bias), *[1] * (len(shape(x)) - 2))))


def _gemm(op: Emitter, node: ir.Node) -> ir.Value:
    """Decompose a Gemm whose alpha or beta cannot be folded, or whose bias is computed or has rows."""
    a, b, bias = inputs(node, 3)
    alpha, beta = attribute(node, "alpha", 1), attribute(node, "beta", 1)
    if alpha == beta == 1:
        require(bias is not None and not (is_static(bias) and shape(bias)[:-1] in ((), (1,))))
        op.keep_at("fp16")
    else:
        require(not (is_static(b) and is_static(bias)))
    product = op.scaled(op.again(node, a, b, alpha=None, beta=None), alpha)
    return product if bias is None else op.Add(product, op.scaled(bias, beta))


def _rotary_embedding(op: Emitter, node: ir.Node) -> ir.Value:
    """Decompose RotaryEmbedding directly, since ONNX's function body has tensors of rank 5."""
    x, *tables, positions = inputs(node, 4)
    dims, heads = shape(x), attribute(node, "num_heads")
    if len(dims) == 3:
        x = op.reshape(x, (*dims[:2], heads, dims[2] // heads))
    half = (attribute(node, "rotary_embedding_dim") or shape(x)[3]) // 2
    angles = []
    for table in tables:
        rows = op.span(table if positions is None else op.Gather(table, positions), 2, 0, half)
        angles.append(op.Unsqueeze(rows, [2 if len(dims) == 3 else 1]))
    return op.reshape(rotate(op, x, angles[0], angles[1], bool(attribute(node, "interleaved")), "pair"), dims)


class Layers(Decomposition):
    functions: ClassVar = {
        "Conv": _conv,
        "ConvTranspose": _conv,
        "Gemm": _gemm,
        "RotaryEmbedding": _rotary_embedding,
    }
