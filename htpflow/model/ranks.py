"""Tensor ranks that HTP refuses, runs slowly or computes wrongly."""

from collections.abc import Mapping, Sequence
from typing import Any

from htpflow.model.opset import QDQ_OPS
from htpflow.model.proto import pb
from htpflow.model.topology import Shape, shapes

MAX_RANK = 5
# The compiler refuses these at rank 5, MatMul only with a weight.
_LOWER_LIMITS = {"Gelu": 4, "LayerNormalization": 4, "MatMul": 4}
_MATMULS = ("MatMul", "Gemm")


def rank_limit(op_type: str) -> int:
    return _LOWER_LIMITS.get(op_type, MAX_RANK)


def rank_findings(graph: pb.GraphProto) -> dict[str, Any]:
    """Each entry maps names to the shape at fault: tensors in `too_high`, nodes in the others."""
    known = shapes(graph)
    before_reshape: dict[str, Shape] = {}
    too_high = {name: list(shape) for name, shape in known.items() if len(shape) > MAX_RANK}
    findings: dict[str, Any] = {"too_high": too_high, "near_matmul": {}, "rms_norm": {}, "operator": {}}
    for node in graph.node:
        widest = widest_shape(node, known)
        if node.op_type in ("Reshape", "Flatten"):
            before_reshape[node.output[0]] = known.get(node.input[0], ())
        elif node.op_type in QDQ_OPS and node.input[0] in before_reshape:
            before_reshape[node.output[0]] = before_reshape[node.input[0]]
        if node.op_type in _MATMULS:
            nearby = max([widest, *(before_reshape.get(name, ()) for name in node.input)], key=len)
            if len(nearby) == MAX_RANK:
                findings["near_matmul"][node.name] = list(nearby)
        elif node.op_type == "RMSNormalization" and len(widest) > 3:
            findings["rms_norm"][node.name] = list(widest)
        elif rank_limit(node.op_type) < len(widest) <= MAX_RANK:
            findings["operator"][node.name] = list(widest)
    return findings


def widest_shape(node: pb.NodeProto, known: Mapping[str, Shape]) -> Shape:
    names: Sequence[str] = (*node.input, *node.output)
    return max((known.get(name, ()) for name in names), key=len, default=())
