"""Folds what follows or scales a layer into its weights."""

import numpy as np
import onnx_ir as ir

from htpflow.model.graph import attributes_of
from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import (
    Pattern,
    Replacement,
    Rule,
    any_node,
    attribute,
    constant,
    inputs,
    require,
)
from htpflow.model.tensors import Array


def _after(op_type: str) -> Pattern:
    return lambda op: op.BatchNormalization(
        getattr(op, op_type)(_allow_other_inputs=True), _allow_other_inputs=True
    )


class BatchNorm(Rule):
    """Folds BatchNormalization into the weights of the Conv, ConvTranspose or Gemm before it."""

    def patterns(self) -> list[Pattern]:
        return [_after(op_type) for op_type in ("Conv", "ConvTranspose", "Gemm")]

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        require(not attribute(node, "training_mode"))
        layer = inputs(node, 1)[0].producer()
        x, weight, bias = inputs(layer, 3)
        gamma, beta, mean, variance = (constant(each).astype(np.float64) for each in node.inputs[1:])
        gain = gamma / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        attributes = attributes_of(layer)
        offset = constant(bias) * attributes.pop("beta", 1) if bias else 0
        new_weight, new_bias = _scale_outputs(layer, constant(weight), gain), (offset - mean) * gain + beta
        weights = op.changed(weight, new_weight), op.changed(bias or inputs(node, 3)[2], new_bias)
        return [op.node(layer.op_type, x, *weights, name=layer.name, **attributes)]


def _scale_outputs(layer: ir.Node, weight: Array, gain: Array) -> Array:
    if layer.op_type == "ConvTranspose":  # [inputs, outputs of one group, ...]
        groups = attribute(layer, "group", 1)
        grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
        return np.reshape(grouped * gain.reshape(groups, 1, -1, 1), weight.shape)
    by_column = layer.op_type == "Gemm" and not attribute(layer, "transB")
    return np.asarray(weight * (gain if by_column else gain.reshape(-1, *[1] * (weight.ndim - 1))))


class GemmFactors(Rule):
    """Folds a Gemm's alpha and beta, which HTP lacks, into its weight and bias."""

    def patterns(self) -> list[Pattern]:
        return any_node("Gemm")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        operands = inputs(node, 3)
        factors = {1: attribute(node, "alpha", 1), 2: attribute(node, "beta", 1)}
        require(any(factor != 1 for factor in factors.values()))
        scaled = {i: constant(operands[i]) * by for i, by in factors.items() if by != 1 and operands[i]}
        for index, values in scaled.items():
            operands[index] = op.changed(operands[index], values)
        layout = {name: attribute(node, name, 0) for name in ("transA", "transB")}
        return [op.Gemm(*operands, **layout)]
