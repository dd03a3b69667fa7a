"""The cost of one inference, in multiplications. Budgets use it in place of time, so that runs repeat."""

import math

from htpflow.quantization.graph import QuantGraph, op_of

# What else takes time, each as the number of multiplications that take as long.
_PER_WEIGHT, _PER_ACTIVATION, _PER_NODE, _PER_SAMPLE = 16, 100, 2_000_000, 10_000_000


def multiplications(graph: QuantGraph) -> int:
    """The multiplications of the convolutions and matrix products, plus a cost for reading their weights."""
    total = 0
    for node in (node for node in graph.nodes if op_of(node).is_linear):
        left, right, result = (_shape(graph, name) for name in (*node.input[:2], node.output[0]))
        depth = math.prod(right[1:]) if node.op_type.startswith("Conv") else left[-1]
        total += math.prod(result) * depth + _PER_WEIGHT * math.prod(right)
    return total


def sample_cost(graph: QuantGraph) -> int:
    """The cost of one sample, with the overhead per node and activation, which dominates a small model."""
    elements = sum(math.prod(_shape(graph, name)) for name in (*graph.inputs, *graph.producers))
    return multiplications(graph) + _PER_ACTIVATION * elements + _PER_NODE * len(graph.nodes) + _PER_SAMPLE


def _shape(graph: QuantGraph, name: str) -> tuple[int, ...]:
    return (graph.shape(name) if name in graph.types else ()) or (1,)
