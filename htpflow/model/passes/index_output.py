"""Gives an ArgMax or ArgMin that leaves the graph its kept axis by a Reshape.

Otherwise the compiler's layout Transpose ends up last, and the output comes out as int32.
"""

import onnx_ir as ir

from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import Pattern, Replacement, Rule, any_node, attribute, require, shape


class IndexOutput(Rule):
    def patterns(self) -> list[Pattern]:
        return any_node("ArgMax", "ArgMin")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        output = node.outputs[0]
        require(output.is_graph_output() and attribute(node, "keepdims", 1) and len(shape(output)) > 2)
        attributes = {name: each.value for name, each in node.attributes.items()}
        attributes["keepdims"] = 0
        indices = op.node(node.op_type, node.inputs[0], name=node.name, **attributes)
        return [op.reshape(indices, shape(output))]


run = IndexOutput.run
