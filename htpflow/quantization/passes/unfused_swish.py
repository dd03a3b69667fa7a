"""Keeps the compiler from fusing a 16-bit `x * Sigmoid(x)` whose height is 9 to 12.

At those heights its Swish kernel leaves rows unwritten and overwrites other tensors, or never returns.
The Mul gets `Max(s, s)` in place of the Sigmoid's `s`, which changes no value and hides the pattern.
"""

from htpflow.quantization.graph import Node, QuantGraph, rewired
from htpflow.quantization.op_rules import bitwidth, in_onnx_layout

_FAILING_HEIGHTS = range(9, 13)


def run(graph: QuantGraph) -> int:
    untransposed = {node.name for node in in_onnx_layout(graph)}
    matches = [
        (node, gate)
        for node in graph.nodes
        if (gate := _gate(graph, node))
        and _height(graph, node, node.name in untransposed) in _FAILING_HEIGHTS
    ]
    for node, gate in matches:
        copy = graph.tensor(f"{node.name}/gate", gate)
        product = rewired(node, [copy if name == gate else name for name in node.input], node.output)
        graph.replace(node, [graph.node(node, "Max", [gate, gate], copy), product])
    return len(matches)


def _gate(graph: QuantGraph, node: Node) -> str | None:
    """The input of a 16-bit Mul that is the Sigmoid of its other input."""
    if node.op_type != "Mul" or bitwidth(node, graph.encodings) != 16:
        return None
    for x, gate in (node.input, node.input[::-1]):
        maker = graph.producers.get(gate)
        if maker and maker.op_type == "Sigmoid" and maker.input[0] == x:
            return str(gate)
    return None


def _height(graph: QuantGraph, node: Node, is_untransposed: bool) -> int | None:
    """HTP takes axis 1 for the height. After a Conv, the provider has moved ONNX's axis 2 there."""
    shape = graph.shape(node.output[0])
    return shape[1 if is_untransposed else 2] if len(shape) == 4 else None
