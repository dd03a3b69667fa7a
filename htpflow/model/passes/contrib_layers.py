"""Replaces ONNX Runtime's fused norms, activations and quantized MatMul with standard operators."""

import numpy as np
import onnx_ir as ir

from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import (
    Pattern,
    Replacement,
    Rule,
    attribute,
    constant,
    contrib_node,
    inputs,
    require,
)
from htpflow.model.tensors import Array


class SkipLayerNorm(Rule):
    """SkipLayerNormalization and its simplified form, which HTP refuses, to an Add and a norm."""

    def patterns(self) -> list[Pattern]:
        return contrib_node("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        if node.op_type == "SkipLayerNormalization":
            norm, (x, skip, *weights, bias) = "LayerNormalization", inputs(node, 5)
        else:
            norm, (x, skip, *weights, bias) = "RMSNormalization", inputs(node, 4)
        total = op.Add(op.Add(x, bias, label="biased") if bias else x, skip, label="sum")
        y = op.node(norm, total, *weights, axis=-1, epsilon=attribute(node, "epsilon", 1e-12))
        return [y, None, None, total]


class SimplifiedLayerNorm(Rule):
    """SimplifiedLayerNormalization to RMSNormalization, its name in ONNX."""

    def patterns(self) -> list[Pattern]:
        return contrib_node("SimplifiedLayerNormalization")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        axis, epsilon = attribute(node, "axis", -1), attribute(node, "epsilon", 1e-5)
        return [op.RMSNormalization(*node.inputs, axis=axis, epsilon=epsilon)]


class GeluVariants(Rule):
    """ONNX Runtime's Gelu, BiasGelu, FastGelu and QuickGelu to standard operators."""

    def patterns(self) -> list[Pattern]:
        return contrib_node("Gelu", "BiasGelu", "FastGelu", "QuickGelu")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        x, bias = inputs(node, 2)
        if node.op_type == "QuickGelu":
            alpha = attribute(node, "alpha", 1.702)
            return [op.Mul(x, op.Sigmoid(x if alpha == 1 else op.Mul(x, alpha, label="scaled")))]
        approximate = "tanh" if node.op_type == "FastGelu" else "none"
        return [op.Gelu(op.Add(x, bias) if bias else x, approximate=approximate)]


class MatMulNBits(Rule):
    """MatMulNBits to MatMul with float weights, which the encodings then quantize as the spec asks."""

    def patterns(self) -> list[Pattern]:
        return contrib_node("MatMulNBits")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        x, packed, scales, zero_points, group_index, bias = inputs(node, 6)
        rows, columns, block = (attribute(node, name) for name in ("K", "N", "block_size"))
        bits = attribute(node, "bits", 4)
        require(bits in (2, 4, 8), f"{bits}-bit weights are not supported")
        groups = np.arange(rows) // block if group_index is None else constant(group_index)[:rows]
        zeros: Array | int = 1 << (bits - 1)
        if zero_points is not None:
            given = constant(zero_points).reshape(columns, -1)
            zeros = (_unpack(given, bits) if given.dtype == np.uint8 else given)[:, groups]
        levels = _unpack(constant(packed).reshape(columns, -1), bits)[:, :rows].astype(np.float32)
        weight = (levels - zeros) * constant(scales).reshape(columns, -1)[:, groups]
        y = op.MatMul(x, op.changed(packed, weight.T), name=node.name)
        return [y if bias is None else op.Add(y, bias)]


def _unpack(packed: Array, bits: int) -> Array:
    """Unpack sub-byte integers. The low bits of each byte come first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    levels: Array = (packed[..., None] >> shifts) & ((1 << bits) - 1)
    return levels.reshape(len(packed), -1)
