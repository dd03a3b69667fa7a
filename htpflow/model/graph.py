"""The few queries and edits on an onnx-ir graph that the library lacks."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import onnx
import onnx_ir as ir

from htpflow.model.topology import Shape, fresh_name, replace_all


def static_shape(value: ir.Value | None) -> Shape | None:
    """A value's shape, or None unless every dimension is known."""
    if value is None or value.shape is None or not value.shape.is_static():
        return None
    return value.shape.numpy()


def attributes_of(node: ir.Node, *, without: Collection[str] = ()) -> dict[str, Any]:
    """The values of a node's attributes, by name."""
    return {name: each.value for name, each in node.attributes.items() if name not in without}


def highest_rank_shape(node: ir.Node) -> Shape:
    return max((static_shape(value) or () for value in (*node.inputs, *node.outputs)), key=len, default=())


def has_attention(graph: ir.Graph) -> bool:
    """Whether a Softmax's output is multiplied with a computed matrix, directly or after a few nodes."""

    def weighs(value: ir.Value, depth: int) -> bool:
        for reader in value.consumers():
            if reader.op_type == "MatMul":
                if not any(each and each.is_initializer() for each in reader.inputs):
                    return True
            elif depth and weighs(reader.outputs[0], depth - 1):
                return True
        return False

    return any(node.op_type == "Softmax" and weighs(node.outputs[0], 4) for node in graph)


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [each.value for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the values that its subgraphs take from outside."""
    values = list(filter(None, node.inputs))
    for graph in subgraphs(node):
        values += [value for inner in graph for value in reads(inner) if value.graph is not graph]
    return list(dict.fromkeys(values))


def own_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """The values that the graph defines, without those of its subgraphs."""
    yield from (*graph.inputs, *graph.initializers.values())
    yield from (value for node in graph for value in node.outputs if value.name)


def value_names(*graphs: ir.Graph) -> set[str]:
    return {str(value.name) for graph in graphs for value in own_values(graph)}


def set_constant(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    value.const_value, value.type = tensor, ir.TensorType(tensor.dtype)
    value.shape = ir.Shape(tensor.shape.numpy())


def map_tensors(model: ir.Model, function: Callable[[ir.TensorProtocol], ir.TensorProtocol]) -> None:
    """Replace every initializer and tensor attribute, in subgraphs too."""
    for graph in model.graphs():
        for name, tensor in graph.initializers.tensor_items():
            set_constant(graph.initializers[name], function(tensor))
        for node in graph:
            for each in [each for each in node.attributes.values() if each.type == ir.AttributeType.TENSOR]:
                node.attributes.add(ir.AttrTensor(each.name, function(each.value)))


def name_nodes(graph: ir.Graph) -> None:
    """Name unnamed and repeated nodes after their output, so that edits elsewhere do not move the name."""
    taken = {node.name or "" for node in graph}
    seen: set[str | None] = {None, ""}
    for node in graph:
        if node.name in seen:
            output = next((value.name for value in node.outputs if value.name), "")
            node.name = fresh_name(f"{node.name or node.op_type}_{output}", taken)
        seen.add(node.name)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Serialize, without the value_info that onnx-ir repeats for each initializer."""
    proto = ir.serde.serialize_model(model)
    weights = model.graph.initializers
    replace_all(proto.graph.value_info, (each for each in proto.graph.value_info if each.name not in weights))
    return proto
