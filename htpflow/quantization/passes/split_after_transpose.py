"""Keeps the compiler from merging an fp16 Transpose with a split of its last axis into narrow pieces.

At some shapes the merged kernel gives wrong values or never returns, as in EfficientViT's attention, which
transposes [1, 8, 48, 64] and takes three pieces of 16. `Max(t, t)` between them changes no value.
"""

from htpflow.model.proto import attributes
from htpflow.quantization.graph import Node, QuantGraph
from htpflow.quantization.op_rules import bitwidth
from htpflow.quantization.passes.builder import Builder

# HTP stores the last axis in blocks of this many values. Pieces of whole blocks are right.
_BLOCK = 32


def run(graph: QuantGraph) -> int:
    matches = [node for node in graph.nodes if _moves_last_axis(graph, node) and _is_split(graph, node)]
    for node in matches:
        with Builder(graph, node) as op:
            transposed = op.main(node.input)
            op.add("Max", [transposed, transposed])
    return len(matches)


def _moves_last_axis(graph: QuantGraph, node: Node) -> bool:
    if node.op_type != "Transpose" or not graph.is_float(node.output[0]) or bitwidth(node, graph.encodings):
        return False
    return bool(attributes(node).get("perm", [0])[-1] != len(graph.shape(node.output[0])) - 1)


def _is_split(graph: QuantGraph, node: Node) -> bool:
    """The compiler also takes several Slices of one tensor for a split."""
    width = graph.shape(node.output[0])[-1]
    readers = (use.node for use in graph.uses.get(node.output[0], ()))
    pieces = (name for reader in readers if reader.op_type in ("Slice", "Split") for name in reader.output)
    widths = [each for name in pieces if (each := graph.shape(name)[-1]) != width]
    return len(widths) > 1 and any(each % _BLOCK for each in widths)
