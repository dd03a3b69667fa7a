"""Brings a model to an opset that has 16-bit and 4-bit QuantizeLinear, and that ONNX Runtime runs."""

from copy import deepcopy

import onnx
import onnx.version_converter
import onnx_ir as ir

from htpflow.errors import InputError
from htpflow.model.graph import to_proto, value_names
from htpflow.model.topology import fresh_name

MIN_OPSET = 21
# ONNX Runtime loads later ones but lacks their kernels, and onnx.helper uses the latest by default.
MAX_OPSET = 26
# From 21 to here, operators gained only types and optional attributes, so the number alone can change.
_RMS_NORM_OPSET = 23
CONTRIB = "com.microsoft"
# A private domain for operators whose old meaning ONNX has withdrawn, until a pass replaces them.
WITHDRAWN = "ai.onnx.opset18"
QDQ_OPS = ("QuantizeLinear", "DequantizeLinear")
# ONNX Runtime registers these in ONNX's own domain, in opsets where ONNX has no such operator.
_UNOFFICIAL = ("SimplifiedLayerNormalization", "LayerNormalization")
_ADOPTED = (*QDQ_OPS, "LayerNormalization")


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", MIN_OPSET)


def is_standard(node: ir.Node, opset: int) -> bool:
    return not node.domain and onnx.defs.has(node.op_type, opset)


def nonstandard_nodes(model: ir.Model) -> dict[str, str]:
    """The full operator name of each node that is not standard ONNX."""
    nodes = (node for node in model.graph.all_nodes() if not is_standard(node, opset_of(model)))
    return {str(node.name): f"{node.domain or 'ai.onnx'}.{node.op_type}" for node in nodes}


def set_aside_unconvertible(model: ir.Model) -> None:
    """Move out of ONNX's domain the operators that its version converter would fail on."""
    for node in (node for node in model.graph if not node.domain):
        if node.op_type in _UNOFFICIAL and not is_standard(node, opset_of(model)):
            node.domain = CONTRIB
        elif node.op_type == "GroupNormalization" and opset_of(model) < MIN_OPSET:
            node.domain = WITHDRAWN


def spell_out_defaults(model: ir.Model) -> None:
    """Write out default attributes.

    ONNX's shape inference fails on a MeanVarianceNormalization that leaves its axes to their default.
    """
    for node in model.graph:
        if node.op_type == "MeanVarianceNormalization" and "axes" not in node.attributes:
            node.attributes.add(ir.AttrInt64s("axes", [0, 2, 3]))


def adopt_contrib_ops(model: ir.Model) -> None:
    """Move into ONNX's domain the operators of ONNX Runtime that are standard by MIN_OPSET."""
    for node in model.graph:
        if node.domain == CONTRIB and node.op_type in _ADOPTED:
            node.domain = ""


def runnable(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with the operators that were set aside back in the domain where ONNX Runtime has them."""
    copy = deepcopy(model)
    for node in copy.graph.node:
        if node.domain == CONTRIB and node.op_type in _UNOFFICIAL:
            node.domain = ""
    return copy


def convert(model: ir.Model, version: int, label: str) -> ir.Model:
    """The model at another opset."""
    try:
        proto = onnx.version_converter.convert_version(to_proto(model), version)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        reason = str(error).rpartition("failed: ")[2].strip().rstrip(".")
        raise InputError(
            f"{label} cannot be converted from opset {opset_of(model)} to {version}: {reason}. "
            f"Export it at opset {version}."
        ) from error
    converted, taken = ir.serde.deserialize_model(proto), value_names(model.graph)
    # The converter numbers its new tensors through the whole graph. Name them after their consumer instead,
    # so that edits elsewhere do not rename them.
    for node in reversed(converted.graph):
        for index, value in enumerate(node.inputs):
            if value and value.name not in taken:
                value.name = fresh_name(f"{node.outputs[0].name}/input_{index}", taken)
    declare_opsets(converted)
    return converted


def declare_opsets(model: ir.Model) -> None:
    """Import just the domains that are in use, and set the IR version that they need."""
    nodes = list(model.graph.all_nodes())
    versions = {**model.opset_imports, "": opset_of(model)}
    if versions[""] >= MIN_OPSET and any(node.op_type == "RMSNormalization" for node in nodes):
        versions[""] = max(versions[""], _RMS_NORM_OPSET)
    domains = sorted({"", *(node.domain for node in nodes)})
    model.opset_imports.clear()
    model.opset_imports.update({domain: versions.get(domain, 1) for domain in domains})
    imports = [onnx.helper.make_opsetid(*each) for each in model.opset_imports.items()]
    model.ir_version = max(4, onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True))
