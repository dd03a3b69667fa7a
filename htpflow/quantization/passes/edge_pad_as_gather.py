"""Repeats the edge of the last axis with a Gather, since an fp16 Pad in edge mode fills it with garbage."""

import numpy as np

from htpflow.model.proto import attributes
from htpflow.model.tensors import Array
from htpflow.quantization.graph import Node, QuantGraph
from htpflow.quantization.op_rules import bitwidth, in_onnx_layout
from htpflow.quantization.passes.builder import Builder


def run(graph: QuantGraph) -> int:
    matches = [(node, pads) for node in in_onnx_layout(graph) if (pads := _pads(graph, node)) is not None]
    for node, pads in matches:
        *outer, size = graph.shape(node.input[0])
        places = np.arange(-pads[0, -1], size + pads[1, -1]).clip(0, size - 1)
        pads[:, -1] = 0
        with Builder(graph, node) as op:
            operands = [node.input[0], op.constant("places", places)]
            if pads.any():
                wide = op.add("Gather", operands, (*outer, len(places)), axis=len(outer))
                op.main([wide, op.constant("pads", pads.ravel())])
            else:
                op.main(operands, op="Gather", axis=len(outer))
    return len(matches)


def _pads(graph: QuantGraph, node: Node) -> Array | None:
    """The sizes before and after each axis. None unless the node needs this pass."""
    if node.op_type != "Pad" or attributes(node).get("mode") != "edge" or bitwidth(node, graph.encodings):
        return None
    x, sizes, _, axes = (*node.input, "", "")[:4]
    if not all(name in graph.constants for name in (sizes, axes) if name):
        return None
    pads = np.zeros((2, len(graph.shape(x))), np.int64)
    pads[:, graph.value(axes) if axes else slice(None)] = graph.value(sizes).reshape(2, -1)
    return pads if pads[:, -1].max() > 0 else None
