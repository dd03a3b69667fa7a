"""Copies a slice with a Gather before it is padded. The compiler would pad it with what the slice cut off."""

import numpy as np

from htpflow.model.proto import attributes
from htpflow.quantization.graph import Node, QuantGraph
from htpflow.quantization.passes.builder import Builder


def run(graph: QuantGraph) -> int:
    matches = [(node, axes) for node in graph.nodes if (axes := _cut_and_padded(graph, node))]
    for node, axes in matches:
        x = node.input[0]
        with Builder(graph, node) as op:
            places = op.constant("places", np.arange(graph.shape(x)[axes[-1]]))
            op.main([op.add("Gather", [x, places], axis=axes[-1]), *node.input[1:]])
    return len(matches)


def _cut_and_padded(graph: QuantGraph, node: Node) -> list[int]:
    """The axes that a constant Pad extends just after a slice has cut them."""
    if node.op_type != "Pad" or attributes(node).get("mode", "constant") != "constant" or any(node.input[3:]):
        return []
    x, sizes = node.input[:2]
    maker = graph.producers.get(x)
    if not (maker and maker.op_type in ("Slice", "Split") and sizes in graph.constants):
        return []
    cut = np.not_equal(graph.shape(maker.input[0]), graph.shape(x))
    return list(map(int, np.flatnonzero(cut & (graph.value(sizes).reshape(2, -1) > 0).any(axis=0))))
