"""SimplifiedLayerNormalization to RMSNormalization, its name in ONNX."""

import onnx_ir as ir

from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import Pattern, Replacement, Rule, attribute, contrib_node


class SimplifiedLayerNorm(Rule):
    def patterns(self) -> list[Pattern]:
        return contrib_node("SimplifiedLayerNormalization")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        axis, epsilon = attribute(node, "axis", -1), attribute(node, "epsilon", 1e-5)
        return [op.RMSNormalization(*node.inputs, axis=axis, epsilon=epsilon)]


run = SimplifiedLayerNorm.run
