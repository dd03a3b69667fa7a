"""Moves the channels of a 16-bit PRelu to the last axis, the only one along which its kernel takes slopes."""

import math

from htpflow.quantization.graph import Node, QuantGraph
from htpflow.quantization.op_rules import bitwidth, in_onnx_layout
from htpflow.quantization.passes.builder import Builder


def run(graph: QuantGraph) -> int:
    matches = [(node, axis) for node in in_onnx_layout(graph) if (axis := _slope_axis(graph, node))]
    for node, axis in matches:
        (x, slope), shape = node.input, graph.shape(node.input[0])
        before, channels, after = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis:][1:])
        with Builder(graph, node) as op:
            flat = op.constant("slope", graph.value(slope).ravel(), graph.encodings[slope])
            # The Reshapes keep the provider from cancelling the two Transposes.
            rows = (before * after, channels)
            last = op.transpose(op.reshape(x, (before, channels, after)), 0, 2, 1)
            result = op.reshape(op.main([op.reshape(last, rows), flat], rows), (before, after, channels))
            op.reshape(op.transpose(result, 0, 2, 1), shape)
    return len(matches)


def _slope_axis(graph: QuantGraph, node: Node) -> int | None:
    """Counted from the end. None unless the node needs this pass."""
    if node.op_type != "PRelu" or not all(name in graph.encodings for name in (*node.input, *node.output)):
        return None
    slope = node.input[1]
    axes = [-axis for axis, size in enumerate(graph.shape(slope)[::-1], 1) if size > 1]
    fits = bitwidth(node, graph.encodings) == 16 and slope in graph.constants and len(axes) == 1
    return axes[0] if fits and axes[0] != -1 and graph.encodings[slope].per_tensor else None
