"""Writes a quantized Clip as a Max and a Min, where the compiler would lose its bounds.

The compiler fuses a Clip into the op before it, and then clamps only to the encoding. That holds zero, which
the bounds may not. Before a Concat it is the Concat's encoding, which may be wider.
"""

import numpy as np

from htpflow.quantization.graph import Node, QuantGraph
from htpflow.quantization.op_rules import bitwidth
from htpflow.quantization.passes.builder import Builder


def run(graph: QuantGraph) -> int:
    matches = [node for node in graph.nodes if _excludes_zero(graph, node) or is_widened_clip(graph, node)]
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


def is_widened_clip(graph: QuantGraph, node: Node) -> bool:
    """Whether it is a Clip that a Concat with another encoding reads. One that starts at zero is safe."""
    if not _is_quantized_clip(graph, node):
        return False
    low, result = node.input[1], node.output[0]
    if low and not graph.value(low).any():
        return False
    joined = (use.node.output[0] for use in graph.uses.get(result, ()) if use.node.op_type == "Concat")
    return any(graph.encodings.get(name) != graph.encodings[result] for name in joined)


def _is_quantized_clip(graph: QuantGraph, node: Node) -> bool:
    if node.op_type != "Clip" or not bitwidth(node, graph.encodings):
        return False
    x, bounds = node.input[0], [name for name in node.input[1:] if name]
    is_encoded = x in graph.producers and {x, node.output[0]} <= graph.encodings.keys()
    return is_encoded and bool(bounds) and all(name in graph.constants for name in bounds)


def _excludes_zero(graph: QuantGraph, node: Node) -> bool:
    if not _is_quantized_clip(graph, node):
        return False
    encoding = graph.encodings[node.output[0]]
    return any(
        name and sign * encoding.rounded(np.ravel(graph.value(name))).item() > 0
        for sign, name in zip((1, -1), node.input[1:], strict=False)
    )
