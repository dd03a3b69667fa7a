"""Decides whether any rule could fire, before paying seconds to import the rewriter."""

from collections.abc import Collection, Mapping

from htpflow.model.external_data import Spill
from htpflow.model.opset import CONTRIB
from htpflow.model.passes.outcome import Outcome
from htpflow.model.passes.table import REWRITES
from htpflow.model.proto import pb
from htpflow.model.ranks import rank_limit, widest_shape
from htpflow.model.topology import Shape, int_attribute, shapes

# What a classifier's last Softmax reads, with no mask in between.
_PLAIN_SCORES = ("Conv", "Gemm", "MatMul", "DequantizeLinear", "")


def rewrite(model: pb.ModelProto, names: Collection[str], spill: Spill) -> Outcome:
    """Apply the named rules to a static model, in place. Its shapes must be inferred again afterwards."""
    if not _could_fire(model.graph, names):
        return Outcome()
    from htpflow.model.passes.driver import run_rules

    return run_rules(model, [each for each in REWRITES if each.name in names], spill)


def _could_fire(graph: pb.GraphProto, names: Collection[str]) -> bool:
    known = shapes(graph)
    if "high_rank" in names and any(len(widest_shape(n, known)) > rank_limit(n.op_type) for n in graph.node):
        return True
    ops = {op for each in REWRITES if each.name in names for op in each.ops}
    makers = {name: node.op_type for node in graph.node for name in node.output}
    values = (*graph.input, *graph.value_info)
    floats = {value.name for value in values if value.type.tensor_type.elem_type == pb.TensorProto.FLOAT}
    return any(node.op_type in ops and _suspect(node, known, makers, floats) for node in graph.node)


def _suspect(
    node: pb.NodeProto, known: Mapping[str, Shape], makers: Mapping[str, str], floats: Collection[str]
) -> bool:
    """Narrows down the operators that are common in models with nothing to rewrite."""
    match node.op_type:
        case "Attention" | "Gelu" | "RotaryEmbedding":
            return node.domain == CONTRIB
        case "Cast":
            return node.input[0] in floats and node.output[0] in floats
        case "ArgMax" | "ArgMin":
            return bool(int_attribute(node, "keepdims", 1)) and len(known.get(node.output[0], ())) > 2
        case "AveragePool":
            return bool(int_attribute(node, "ceil_mode", 0))
        case "Gemm":
            return any(each.name in ("alpha", "beta") and each.f != 1 for each in node.attribute)
        case "Softmax":
            return makers.get(node.input[0], "") not in _PLAIN_SCORES
        case "LayerNormalization" | "RMSNormalization":
            shape = known.get(node.input[0], ())
            plain = int_attribute(node, "axis", -1) in (-1, len(shape) - 1) and all(
                known.get(name) == shape[-1:] for name in node.input[1:] if name
            )
            return not plain or (node.op_type == "RMSNormalization" and len(shape) > 3)
    return True
