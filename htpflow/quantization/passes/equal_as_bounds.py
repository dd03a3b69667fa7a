"""Writes a 16-bit `x == 0` that masks a Softmax as `x <= 0 and x >= 0`.

The compiler fuses `Softmax(Where(x == 0, constant, scores))`, and at 16 bits the fused kernel is wrong.
"""

from htpflow.quantization.graph import Node, QuantGraph
from htpflow.quantization.op_rules import bitwidth


def run(graph: QuantGraph) -> int:
    matches = [node for node in graph.nodes if _tests_for_zero(graph, node) and _masks_softmax(graph, node)]
    for node in matches:
        result = node.output[0]
        bounds = {op: graph.tensor(f"{result}/{op}", result) for op in ("LessOrEqual", "GreaterOrEqual")}
        tests = [graph.node(node, op, node.input, name) for op, name in bounds.items()]
        graph.replace(node, [*tests, graph.node(node, "And", list(bounds.values()), result)])
    return len(matches)


def _tests_for_zero(graph: QuantGraph, node: Node) -> bool:
    return (
        node.op_type == "Equal"
        and bitwidth(node, graph.encodings) == 16
        and any(name in graph.constants and not graph.value(name).any() for name in node.input)
    )


def _masks_softmax(graph: QuantGraph, node: Node) -> bool:
    """Whether the flags that the node writes, perhaps negated or reshaped, select the input of a Softmax."""
    readers = [use.node for use in graph.uses.get(node.output[0], ())]
    if graph.is_float(node.output[0]):
        return any(reader.op_type == "Softmax" for reader in readers)
    return any(_masks_softmax(graph, reader) for reader in readers)
