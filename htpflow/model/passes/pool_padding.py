"""Spells an AveragePool's ceil_mode as padding. HTP would count what lies past the edge into the mean."""

import onnx_ir as ir

from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import Pattern, Replacement, Rule, any_node, attribute, require, shape


class PoolPadding(Rule):
    def patterns(self) -> list[Pattern]:
        return any_node("AveragePool")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        require(attribute(node, "ceil_mode") and attribute(node, "auto_pad", "NOTSET") == "NOTSET")
        before, after = shape(node.inputs[0])[2:], shape(node.outputs[0])[2:]
        rank = len(before)
        pads = list(attribute(node, "pads", [0] * 2 * rank))
        require(not (attribute(node, "count_include_pad") and any(pads)))
        require(all(each == 1 for each in attribute(node, "dilations", ())))
        kernel, strides = attribute(node, "kernel_shape"), attribute(node, "strides", [1] * rank)
        for axis in range(rank):
            reach = (after[axis] - 1) * strides[axis] + kernel[axis]
            pads[rank + axis] = max(reach - before[axis] - pads[axis], 0)
        return [op.AveragePool(node.inputs[0], kernel_shape=kernel, strides=strides, pads=pads)]


run = PoolPadding.run
