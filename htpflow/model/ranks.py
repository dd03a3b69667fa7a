"""Tensor ranks that HTP refuses, runs slowly or computes wrongly."""

import onnx_ir as ir

from htpflow.model.evidence import Ranks
from htpflow.model.graph import highest_rank_shape, own_values, static_shape
from htpflow.model.opset import QDQ_OPS
from htpflow.model.topology import Shape
from htpflow.operators.table import OPS, PLAIN

MAX_RANK = PLAIN.max_rank
_MATMULS = ("MatMul", "Gemm")


def rank_limit(op_type: str) -> int:
    return OPS.get(op_type, PLAIN).max_rank


def rank_findings(graph: ir.Graph) -> Ranks:
    shapes = {str(value.name): static_shape(value) or () for value in own_values(graph)}
    too_high = {name: list(shape) for name, shape in shapes.items() if len(shape) > MAX_RANK}
    findings = Ranks(too_high=too_high, matmul={}, matmul_input={}, rms_norm={}, operator={})
    for node in graph:
        name, shape = str(node.name), highest_rank_shape(node)
        if node.op_type in _MATMULS:
            if len(shape) == MAX_RANK:
                findings["matmul"][name] = list(shape)
            if given := [each for each in map(_model_input_shape, node.inputs) if len(each) == MAX_RANK]:
                findings["matmul_input"][name] = list(given[0])
        elif node.op_type == "RMSNormalization" and len(shape) > 3:
            findings["rms_norm"][name] = list(shape)
        elif rank_limit(node.op_type) < len(shape) <= MAX_RANK:
            findings["operator"][name] = list(shape)
    return findings


def _model_input_shape(value: ir.Value | None) -> Shape:
    """The shape of the model input that the value is a view of. Empty if there is none."""
    while value and (node := value.producer()) and node.op_type in ("Reshape", "Flatten", *QDQ_OPS):
        value = node.inputs[0]
    return static_shape(value) or () if value and value.is_graph_input() else ()
