"""Brings a model to an opset that has 16-bit and 4-bit QuantizeLinear, and that ONNX Runtime runs."""

import onnx
import onnx.version_converter
from onnx.helper import make_node

from htpflow.errors import InputError
from htpflow.model.proto import pb
from htpflow.model.topology import (
    all_graphs,
    fresh_name,
    int_attribute,
    reads,
    rename_tensors,
    replace_all,
    tensor_names,
)

MIN_OPSET = 21
# ONNX Runtime loads later ones but lacks their kernels, and onnx.helper uses the latest by default.
MAX_OPSET = 26
# From 21 to here, operators gained only types and optional attributes, so the number alone can change.
_RMS_NORM_OPSET = 23
CONTRIB = "com.microsoft"
QDQ_OPS = ("QuantizeLinear", "DequantizeLinear")
# ONNX Runtime registers these in ONNX's own domain, in opsets where ONNX has no such operator.
_SQUATTERS = ("SimplifiedLayerNormalization", "LayerNormalization")
_GROUP_NORM_TENSORS = ("dims", "grouped", "normed", "shape")
_ADOPTED = (*QDQ_OPS, "LayerNormalization")


def opset_of(model: pb.ModelProto) -> int:
    return next((each.version for each in model.opset_import if not each.domain), MIN_OPSET)


def is_standard(node: pb.NodeProto, opset: int) -> bool:
    return not node.domain and onnx.defs.has(node.op_type, opset)


def claim_contrib_ops(model: pb.ModelProto) -> None:
    """Move ONNX Runtime's operators out of ONNX's domain, where the converter would trip over them."""
    for node in model.graph.node:
        if not node.domain and node.op_type in _SQUATTERS and not is_standard(node, opset_of(model)):
            node.domain = CONTRIB


def limit_opset(model: pb.ModelProto, label: str) -> None:
    if opset_of(model) > MAX_OPSET:
        model.CopyFrom(_convert(model, MAX_OPSET, label))
        declare_opsets(model, MAX_OPSET)


def replace_old_group_norms(model: pb.ModelProto) -> None:
    """Before opset 21 its weights are per group, which ONNX now rejects. InstanceNormalization has those."""
    if opset_of(model) >= MIN_OPSET:
        return
    taken, nodes = set(tensor_names(model.graph)), []
    for node in model.graph.node:
        if node.domain or node.op_type != "GroupNormalization":
            nodes.append(node)
            continue
        (x, *weights), y = node.input, node.output[0]
        dims, grouped, normed, shape = (fresh_name(f"{y}/{each}", taken) for each in _GROUP_NORM_TENSORS)
        norm = make_node("InstanceNormalization", [grouped, *weights], [normed], node.name)
        norm.attribute.extend(each for each in node.attribute if each.name == "epsilon")
        nodes += [
            make_node("Constant", [], [dims], value_ints=[0, int_attribute(node, "num_groups"), -1]),
            make_node("Reshape", [x, dims], [grouped]),
            norm,
            make_node("Shape", [x], [shape]),
            make_node("Reshape", [normed, shape], [y]),
        ]
    replace_all(model.graph.node, nodes)


def upgrade(model: pb.ModelProto, label: str) -> bool:
    """Returns whether the model changed. Contrib operators that ONNX has adopted by then move to ONNX."""
    old = opset_of(model) < MIN_OPSET
    if old:
        model.CopyFrom(_convert(model, MIN_OPSET, label))
    adopted = [node for node in model.graph.node if node.domain == CONTRIB and node.op_type in _ADOPTED]
    for node in adopted:
        node.domain = ""
    return old or bool(adopted)


def _convert(model: pb.ModelProto, version: int, label: str) -> pb.ModelProto:
    _drop_dropout_masks(model.graph)
    try:
        converted = onnx.version_converter.convert_version(model, version)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        reason = str(error).rpartition("failed: ")[2].strip().rstrip(".")
        raise InputError(
            f"{label} cannot be converted from opset {opset_of(model)} to {version}: {reason}. "
            f"Export it at opset {version}."
        ) from error
    _rename_new_tensors(converted.graph, set(tensor_names(model.graph)))
    return converted


def _drop_dropout_masks(graph: pb.GraphProto) -> None:
    """Old exports name this output without using it, and the converter fails on its change of type."""
    used = {name for node in graph.node for name in reads(node)} | {value.name for value in graph.output}
    for node in graph.node:
        if node.op_type == "Dropout" and used.isdisjoint(node.output[1:]):
            del node.output[1:]


def _rename_new_tensors(graph: pb.GraphProto, old: set[str]) -> None:
    """The converter numbers them through the whole graph. Named after their reader, they stay put."""
    names: dict[str, str] = {}
    taken = set(old)
    for node in reversed(graph.node):
        output = names.get(node.output[0], node.output[0])
        for index, name in enumerate(node.input):
            if name and name not in old and name not in names:
                names[name] = fresh_name(f"{output}/input_{index}", taken)
    rename_tensors(graph, names)


def declare_opsets(model: pb.ModelProto, version: int) -> None:
    """Import just the domains that are in use."""
    nodes = [node for graph in all_graphs(model.graph) for node in graph.node]
    if version >= MIN_OPSET and any(node.op_type == "RMSNormalization" for node in nodes):
        version = max(version, _RMS_NORM_OPSET)
    versions = {each.domain: each.version for each in model.opset_import} | {"": version}
    domains = sorted({"", *(node.domain for node in nodes)})
    replace_all(model.opset_import, (onnx.helper.make_opsetid(d, versions.get(d, 1)) for d in domains))
    model.ir_version = max(4, onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True))
