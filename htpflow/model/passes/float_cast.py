"""Drops a Cast from float32 to float32. Mixed-precision sources leave them, and they hide other patterns."""

import onnx_ir as ir

from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import Pattern, Replacement, Rule, any_node, inputs, require


class FloatCast(Rule):
    def patterns(self) -> list[Pattern]:
        return any_node("Cast")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        [x], output = inputs(node, 1), node.outputs[0]
        require(x.dtype == output.dtype == ir.DataType.FLOAT)
        return [op.Identity(x) if output.is_graph_output() else x]


run = FloatCast.run
