"""SkipLayerNormalization and its simplified form, which HTP refuses, to an Add and a norm."""

import onnx_ir as ir

from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import Pattern, Replacement, Rule, attribute, contrib_node, inputs


class SkipLayerNorm(Rule):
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


run = SkipLayerNorm.run
