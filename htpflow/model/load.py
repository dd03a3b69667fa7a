"""Loads an export into onnx-ir, and normalizes the many ways to save the same graph."""

from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
from onnx_ir.passes import common

from htpflow.errors import InputError
from htpflow.model import topology
from htpflow.model.external_data import Spill, is_complete
from htpflow.model.graph import map_tensors, name_nodes, reads, to_proto
from htpflow.model.proto import all_tensors, read_model
from htpflow.model.tensors import from_array, to_array
from htpflow.text import listing

lift_constants = common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)


def load(path: Path, label: str, spill: Spill) -> ir.Model:
    """The model as one sorted graph of named nodes, whose large weights are all in files."""
    model = _read(path, label, spill)
    if model.functions:
        # ONNX's inliner and not onnx-ir's: it converts opsets, and users' overrides hold the names it gives.
        try:
            inlined = onnx.inliner.inline_local_functions(to_proto(model), convert_version=True)
        except (RuntimeError, onnx.checker.ValidationError) as error:
            message = f"The functions of {label} cannot be inlined: {error} Export it again."
            raise InputError(message) from error
        model = ir.serde.deserialize_model(inlined)
    lift_constants(model)
    common.RemoveInitializersFromInputsPass()(model)
    _sort(model.graph, label)
    name_nodes(model.graph)
    model.graph.name = model.graph.name or "main"
    return model


def _read(path: Path, label: str, spill: Spill) -> ir.Model:
    proto = read_model(path, label, mapped=True)
    for opset in proto.opset_import:
        opset.domain = "" if opset.domain == "ai.onnx" else opset.domain
    # onnx-ir refuses a link that leaves the tensor's base folder, and an Action's inputs are such links.
    # So the tensors get no base folder. Their locations were checked when the inputs were collected.
    for entry in (entry for tensor in all_tensors(proto.graph) for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = (path.parent / entry.value).as_posix()
    _densify(proto.graph)
    _require_one_definition(proto.graph, label)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(f"{label} cannot be read ({cause}). Export it again.") from error

    def place(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not is_complete(tensor):
            raise InputError(
                f"In {label}, the values of {tensor.name} do not fill its shape {list(tensor.shape)}. "
                "Export it again."
            )
        return spill.place(tensor)

    map_tensors(model, place)
    return model


def _densify(graph: onnx.GraphProto) -> None:
    """Replace sparse tensors, which onnx-ir does not read."""
    graph.initializer.extend(map(_dense, graph.sparse_initializer))
    for each in (each for node in graph.node for each in node.attribute if each.name == "sparse_value"):
        each.CopyFrom(onnx.helper.make_attribute("value", _dense(each.sparse_tensor)))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = to_array(sparse.values), to_array(sparse.indices)
    array = np.zeros(tuple(sparse.dims), values.dtype)
    array[tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, array.shape)] = values
    return from_array(sparse.values.name, array)


def _require_one_definition(graph: onnx.GraphProto, label: str) -> None:
    defined = {each.name for each in graph.input} | {each.name for each in graph.initializer}
    for name in (name for node in graph.node for name in node.output if name):
        if name in defined:
            raise InputError(f"{label} defines tensor {name} twice. Export it again.")
        defined.add(name)
    used = [name for node in graph.node for name in topology.reads(node)] + [v.name for v in graph.output]
    if missing := [name for name in dict.fromkeys(used) if name not in defined]:
        raise InputError(f"{label} uses {listing(missing)}, which nothing in it defines. Export it again.")


def _sort(graph: ir.Graph, label: str) -> None:
    producers = {node: filter(None, map(ir.Value.producer, reads(node))) for node in graph}
    try:
        TopologicalSorter(producers).prepare()  # Unlike onnx-ir's sort, this says where a cycle is.
    except CycleError as error:
        cycle = listing(node.name or node.op_type for node in error.args[1][1:])
        raise InputError(f"{label} has a cycle through {cycle}. Export it again.") from error
    graph.sort()
