"""One form for the many ways to save the same graph. Nothing here changes what a node computes."""

from pathlib import Path

import numpy as np
import onnx
import onnx.inliner

from htpflow.errors import InputError
from htpflow.model.external_data import Spill, is_whole
from htpflow.model.proto import all_tensors, pb, read_model
from htpflow.model.tensors import from_array, to_array
from htpflow.model.topology import fed_inputs, fresh_name, replace_all, sort_nodes

_CONSTANT_DTYPES = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


def load(path: Path, label: str, spill: Spill) -> pb.ModelProto:
    """The model as one sorted graph of named nodes, whose large weights are all in files."""
    model = read_model(path, label)
    for opset in model.opset_import:
        opset.domain = "" if opset.domain == "ai.onnx" else opset.domain
    for node in (node for node in model.graph.node if node.domain == "ai.onnx"):
        node.domain = ""
    for entry in (entry for tensor in all_tensors(model.graph) for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = (path.parent / entry.value).as_posix()
    _spill_weights(model.graph, label, spill)
    # Protobuf frees nothing until the whole message goes.
    model = pb.ModelProto.FromString(model.SerializeToString())
    if model.functions:
        model = _inline(model, label)
    replace_all(model.graph.input, fed_inputs(model.graph))
    lift_constants(model.graph, spill)
    sort_nodes(model.graph, label)
    name_nodes(model.graph)
    model.graph.name = model.graph.name or "main"
    model.ir_version = max(4, onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True))
    return model


def _spill_weights(graph: pb.GraphProto, label: str, spill: Spill) -> None:
    graph.initializer.extend(_dense(sparse.values.name, sparse) for sparse in graph.sparse_initializer)
    del graph.sparse_initializer[:]
    for tensor in all_tensors(graph):
        if not is_whole(tensor):
            raise InputError(
                f"In {label}, the values of {tensor.name} do not fill its shape {list(tensor.dims)}. "
                "Export it again."
            )
        spill.place(tensor)


def _inline(model: pb.ModelProto, label: str) -> pb.ModelProto:
    try:
        return onnx.inliner.inline_local_functions(model, convert_version=True)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(f"The functions of {label} cannot be inlined: {error} Export it again.") from error


def lift_constants(graph: pb.GraphProto, spill: Spill) -> None:
    """Turn Constant nodes into initializers."""
    nodes = []
    for node in graph.node:
        if node.op_type == "Constant" and (tensor := _constant_value(node)):
            graph.initializer.append(spill.place(tensor))
        else:
            nodes.append(node)
    replace_all(graph.node, nodes)


def _constant_value(node: pb.NodeProto) -> pb.TensorProto | None:
    for attribute in node.attribute:
        if attribute.name == "value":
            attribute.t.name = node.output[0]
            return attribute.t
        if attribute.name == "sparse_value":
            return _dense(node.output[0], attribute.sparse_tensor)
        if dtype := _CONSTANT_DTYPES.get(attribute.name):
            return from_array(node.output[0], np.array(onnx.helper.get_attribute_value(attribute), dtype))
    return None


def _dense(name: str, sparse: pb.SparseTensorProto) -> pb.TensorProto:
    values, indices = to_array(sparse.values), to_array(sparse.indices)
    array = np.zeros(tuple(sparse.dims), values.dtype)
    array[tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, array.shape)] = values
    return from_array(name, array)


def name_nodes(graph: pb.GraphProto) -> None:
    """A new name comes from the node's output, so that edits elsewhere in the graph do not move it."""
    taken = {node.name for node in graph.node}
    seen = {""}
    for node in graph.node:
        if node.name in seen:
            output = next(filter(None, node.output), "")
            node.name = fresh_name(f"{node.name or node.op_type}_{output}", taken)
        seen.add(node.name)
