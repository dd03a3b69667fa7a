"""RMSNormalization of rank 4 or more to rank 3.

Devices compute the rank-4 form wrongly while the emulator gets it right, so no numeric gate would see it.
"""

import math

import onnx_ir as ir

from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import Pattern, Replacement, Rule, any_node, attribute, inputs, require, shape


class RmsNormRank(Rule):
    def patterns(self) -> list[Pattern]:
        return any_node("RMSNormalization")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        x, scale = inputs(node, 2)
        dims = shape(node.outputs[0])
        require(len(dims) > 3 and attribute(node, "axis", -1) in (-1, len(dims) - 1))
        require(scale.shape is None or len(scale.shape) <= 1)
        rows = op.reshape(x, (dims[0], math.prod(dims[1:-1]), dims[-1]))
        y = op.RMSNormalization(
            rows, scale, axis=-1, epsilon=attribute(node, "epsilon", 1e-5), name=node.name
        )
        return [op.reshape(y, dims)]


run = RmsNormRank.run
