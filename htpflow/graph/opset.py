"""Brings a model to the opset that has 16-bit and 4-bit QuantizeLinear."""

import onnx
import onnx.version_converter

from htpflow.errors import InputError
from htpflow.graph.proto import pb
from htpflow.graph.topology import all_graphs, replace_all

MIN_OPSET = 21
# From 21 to here, operators gained only types and optional attributes, so the number alone can change.
_RMS_NORM_OPSET = 23
CONTRIB = "com.microsoft"
QDQ_OPS = ("QuantizeLinear", "DequantizeLinear")
# ONNX Runtime registers these in ONNX's own domain, in opsets where ONNX has no such operator.
_SQUATTERS = ("SimplifiedLayerNormalization", "LayerNormalization")


def opset_of(model: pb.ModelProto) -> int:
    return next((each.version for each in model.opset_import if not each.domain), MIN_OPSET)


def is_standard(node: pb.NodeProto, opset: int) -> bool:
    return not node.domain and onnx.defs.has(node.op_type, opset)


def upgrade(model: pb.ModelProto, label: str) -> pb.ModelProto:
    """Also moves ONNX Runtime's own QuantizeLinear and DequantizeLinear to ONNX's, which now cover them."""
    version = opset_of(model)
    for node in model.graph.node:
        if not node.domain and node.op_type in _SQUATTERS and not is_standard(node, version):
            node.domain = CONTRIB
    declare_opsets(model, version)
    if version < MIN_OPSET:
        try:
            model = onnx.version_converter.convert_version(model, MIN_OPSET)
        except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as e:
            reason = str(e).rpartition("failed: ")[2].strip().rstrip(".")
            raise InputError(
                f"{label} cannot be converted from opset {version} to {MIN_OPSET}: {reason}. "
                f"Export it at opset {MIN_OPSET} or later."
            ) from e
    for node in model.graph.node:
        if node.domain == CONTRIB and node.op_type in (*QDQ_OPS, "LayerNormalization"):
            node.domain = ""
    declare_opsets(model, max(version, MIN_OPSET))
    return model


def declare_opsets(model: pb.ModelProto, version: int) -> None:
    """Import just the domains that are in use."""
    nodes = [node for graph in all_graphs(model.graph) for node in graph.node]
    if version >= MIN_OPSET and any(node.op_type == "RMSNormalization" for node in nodes):
        version = max(version, _RMS_NORM_OPSET)
    versions = {each.domain: each.version for each in model.opset_import} | {"": version}
    domains = sorted({"", *(node.domain for node in nodes)})
    replace_all(model.opset_import, (onnx.helper.make_opsetid(d, versions.get(d, 1)) for d in domains))
    model.ir_version = max(4, onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True))
