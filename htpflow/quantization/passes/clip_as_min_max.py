"""Writes a quantized Clip whose bounds exclude zero as a Max and a Min.

The compiler fuses a Clip into the Conv before it, and then clamps only to the encoding, which holds zero.
"""

import numpy as np

from htpflow.quantization.graph import Node, QuantGraph
from htpflow.quantization.op_rules import bitwidth
from htpflow.quantization.passes.builder import Builder


def run(graph: QuantGraph) -> int:
    matches = [node for node in graph.nodes if node.op_type == "Clip" and _excludes_zero(graph, node)]
    for node in matches:
        x, encoding = node.input[0], graph.encodings[node.output[0]]
        *first, last = (
            (kind, name) for kind, name in zip(("Max", "Min"), node.input[1:], strict=False) if name
        )
        with Builder(graph, node) as op:
            for kind, name in first:
                x = op.add(kind, [x, op.constant("bound", graph.value(name), encoding)])
            op.main([x, op.constant("bound", graph.value(last[1]), encoding)], op=last[0])
    return len(matches)


def _excludes_zero(graph: QuantGraph, node: Node) -> bool:
    x, *bounds = node.input
    is_quantized = bitwidth(node, graph.encodings) and {x, node.output[0]} <= graph.encodings.keys()
    if not (is_quantized and x in graph.producers and all(n in graph.constants for n in bounds if n)):
        return False
    encoding = graph.encodings[node.output[0]]
    return any(
        name and sign * encoding.rounded(np.ravel(graph.value(name))).item() > 0
        for sign, name in zip((1, -1), bounds, strict=False)
    )
