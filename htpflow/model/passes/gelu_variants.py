"""ONNX Runtime's Gelu, BiasGelu, FastGelu and QuickGelu to standard operators."""

import onnx_ir as ir

from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import Pattern, Replacement, Rule, attribute, contrib_node, inputs


class GeluVariants(Rule):
    def patterns(self) -> list[Pattern]:
        return contrib_node("Gelu", "BiasGelu", "FastGelu", "QuickGelu")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        x, bias = inputs(node, 2)
        if node.op_type == "QuickGelu":
            alpha = attribute(node, "alpha", 1.702)
            return [op.Mul(x, op.Sigmoid(x if alpha == 1 else op.Mul(x, alpha, label="scaled")))]
        approximate = "tanh" if node.op_type == "FastGelu" else "none"
        return [op.Gelu(op.Add(x, bias) if bias else x, approximate=approximate)]


run = GeluVariants.run
