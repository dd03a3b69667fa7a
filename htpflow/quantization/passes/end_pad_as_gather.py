"""Fills the end of the innermost axis with a Gather, where a constant Pad extends only that end.

HTP stores that axis in tiles. To extend it, the compiler only uncovers the rest of a tile, and whatever lies
there becomes the padding, such as what a Slice cut off. Padding at the start is written out, so it is right.
"""

import numpy as np

from htpflow.model.proto import attributes
from htpflow.model.tensors import Array
from htpflow.quantization.graph import Node, QuantGraph, op_of
from htpflow.quantization.op_rules import in_onnx_layout
from htpflow.quantization.passes.builder import Builder


def run(graph: QuantGraph) -> int:
    plain = {node.name for node in in_onnx_layout(graph)}
    matches = []
    for node in graph.nodes:
        if (pads := _constant_pads(graph, node)) is not None:
            reader = graph.only_reader(node.output[0])
            is_nhwc = node.name not in plain or bool(reader and op_of(reader).layout == "nhwc")
            axis = 1 if is_nhwc and pads.shape[1] > 2 else pads.shape[1] - 1
            if pads[0, axis] == 0 < pads[1, axis]:
                matches.append((node, pads, axis))
    for node, pads, axis in matches:
        shape, size = graph.shape(node.output[0]), graph.shape(node.input[0])[axis]
        places = np.pad(np.arange(1, size + 1), (0, pads[1, axis]))
        pads[:, axis] = 1, 0
        with Builder(graph, node) as op:
            operands = [node.input[0], op.constant("pads", pads.ravel()), *node.input[2:]]
            padded = op.main(operands, (*shape[:axis], size + 1, *shape[axis + 1 :]))
            op.add("Gather", [padded, op.constant("places", places)], shape, axis=axis)
    return len(matches)


def _constant_pads(graph: QuantGraph, node: Node) -> Array | None:
    """The sizes before and after each axis, if the node is a Pad in constant mode."""
    if node.op_type != "Pad" or attributes(node).get("mode", "constant") != "constant" or any(node.input[3:]):
        return None
    return graph.value(node.input[1]).reshape(2, -1).copy() if node.input[1] in graph.constants else None
