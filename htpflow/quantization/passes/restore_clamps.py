"""Puts back the Relu or Clip that a QDQ model folded into a range, once that range has been widened."""

import numpy as np

from htpflow.operators.op import Tie
from htpflow.quantization.graph import Node, QuantGraph, op_of
from htpflow.quantization.passes.builder import Builder


def run(graph: QuantGraph) -> int:
    matches = [node for node in graph.nodes if _lost_its_clamp(graph, node)]
    for node in matches:
        with Builder(graph, node) as op:
            span = graph.source_encodings[node.output[0]].span
            op.add(
                "Clip", [op.main(node.input), *(op.constant("bound", np.array(end, "f4")) for end in span)]
            )
    return len(matches)


def _lost_its_clamp(graph: QuantGraph, node: Node) -> bool:
    """Whether the node's range stood for a Relu or Clip, and has been widened.

    Such a range starts at zero.
    """
    before, after = graph.source_encodings.get(node.output[0]), graph.encodings.get(node.output[0])
    if not (before and after) or before.offset or op_of(node).moves_data or op_of(node).tie is Tie.CLAMPS:
        return False
    return bool(after.is_float or after.offset or after.span[1] > before.span[1] + float(before.scale) / 2)
