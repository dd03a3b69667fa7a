"""Ends an int64 output in a Reshape, since one that a Transpose writes comes out as int32.

That Transpose is the model's own, or the one that the compiler adds after an ArgMax that keeps its axis.
"""

import onnx_ir as ir

from htpflow.model.graph import attributes_of
from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import Pattern, Replacement, Rule, any_node, attribute, inputs, require, shape


class IndexOutput(Rule):
    def patterns(self) -> list[Pattern]:
        return any_node("ArgMax", "ArgMin", "Transpose")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        output = node.outputs[0]
        require(output.is_graph_output() and output.dtype == ir.DataType.INT64)
        if node.op_type == "Transpose":
            dims = shape(node.inputs[0])
            perm = attribute(node, "perm", range(len(dims))[::-1])
            require(len(dims) < 5)
            wider = op.reshape(inputs(node, 1)[0], (*dims, 1))
            return [op.reshape(op.Transpose(wider, perm=[*perm, len(dims)], name=node.name), shape(output))]
        require(attribute(node, "keepdims", 1) and len(shape(output)) > 2)
        attributes = attributes_of(node)
        attributes["keepdims"] = 0
        indices = op.node(node.op_type, node.inputs[0], name=node.name, **attributes)
        return [op.reshape(indices, shape(output))]


run = IndexOutput.run
