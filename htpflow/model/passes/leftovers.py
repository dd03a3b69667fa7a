"""Removes Dropout and redundant Casts, which training leaves in an export."""

import onnx_ir as ir

from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import Pattern, Replacement, Rule, any_node, inputs, require, scalar


class FloatCast(Rule):
    """Drops a Cast from float32 to float32. Mixed precision leaves these, and they hide other patterns."""

    def patterns(self) -> list[Pattern]:
        return any_node("Cast")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        [x], output = inputs(node, 1), node.outputs[0]
        require(x.dtype == output.dtype == ir.DataType.FLOAT)
        return [op.Identity(x) if output.is_graph_output() else x]


class Dropout(Rule):
    """Drops a Dropout, which does nothing outside training, and which HTP lacks."""

    def patterns(self) -> list[Pattern]:
        return any_node("Dropout")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        x, _, training = inputs(node, 3)
        require(training is None or not scalar(training))
        return [op.Identity(x) if node.outputs[0].is_graph_output() else x]
