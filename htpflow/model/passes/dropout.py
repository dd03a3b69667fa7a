"""Drops a Dropout, which does nothing outside training, and which HTP lacks."""

import onnx_ir as ir

from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import Pattern, Replacement, Rule, any_node, inputs, require, scalar


class Dropout(Rule):
    def patterns(self) -> list[Pattern]:
        return any_node("Dropout")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        x, _, training = inputs(node, 3)
        require(training is None or not scalar(training))
        return [op.Identity(x) if node.outputs[0].is_graph_output() else x]


run = Dropout.run
