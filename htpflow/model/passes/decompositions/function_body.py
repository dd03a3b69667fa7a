"""Replaces an operator by the function body that ONNX defines for it, where the op table says so."""

from typing import Any, ClassVar

import onnx
import onnx_ir as ir

from htpflow.model.passes.decompositions.base import Decomposition, Emitter
from htpflow.model.passes.rule import Replacement, inputs, require
from htpflow.operators.table import OPS


def _inline_body(op: Emitter, node: ir.Node) -> Replacement:
    schema = onnx.defs.get_schema(node.op_type, op.opset)
    body = _body(schema, node, op.opset)
    defaults = {
        name: ir.serde.deserialize_attribute(each.default_value)
        for name, each in schema.attributes.items()
        if each.default_value.type
    }
    given = defaults | dict(node.attributes)
    for inner in body.graph.all_nodes():
        for reference in [each for each in inner.attributes.values() if each.is_ref()]:
            del inner.attributes[reference.name]
            if (found := given.get(str(reference.ref_attr_name))) is not None:
                inner.attributes.add(ir.Attr(reference.name, found.type, found.value))
    return op.inline(body.graph, dict(zip(body.inputs, inputs(node, len(body.inputs)), strict=True)))


def _body(schema: Any, node: ir.Node, opset: int) -> ir.Function:
    """The newest body that the model's opset can read. Some depend on the node's attributes and types."""
    if schema.has_context_dependent_function:
        version = max(each for each in schema.context_dependent_function_opset_versions if each <= opset)
        types = [ir.serde.serialize_value(value).type if value else onnx.TypeProto() for value in node.inputs]
        serialized = schema.get_context_dependent_function_with_opset_version(
            version,
            ir.serde.serialize_node(node).SerializeToString(),
            [each.SerializeToString() for each in types],
        )
    else:
        version = max(each for each in schema.function_opset_versions if each <= opset)
        serialized = schema.get_function_with_opset_version(version)
    require(serialized, "ONNX defines no function body for this form")
    body = onnx.FunctionProto.FromString(serialized)
    made = {name for inner in body.node for name in inner.output}
    for index, name in enumerate(body.output):
        if name not in made:  # An optional output that the node lacks. Any value can hold its place.
            body.output[index] = body.input[0]
    return ir.serde.deserialize_function(body)


class FunctionBody(Decomposition):
    functions: ClassVar = {
        name: _inline_body for name, row in OPS.items() if row.decomposition == "function_body"
    }
