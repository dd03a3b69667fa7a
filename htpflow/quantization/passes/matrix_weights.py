"""Drops the leading ones of a MatMul's weight with block scales, since the provider takes only a matrix."""

from dataclasses import replace

from htpflow.quantization.graph import Node, QuantGraph, op_of
from htpflow.quantization.passes.builder import Builder


def run(graph: QuantGraph) -> int:
    matches = [node for node in graph.nodes if _has_leading_ones(graph, node)]
    for node in matches:
        x, weight = node.input
        matrix = graph.value(weight).reshape(graph.shape(weight)[-2:])
        with Builder(graph, node) as op:
            flat = graph.constant(f"{weight}/matrix", matrix, replace(graph.encodings[weight], axis=1))
            product = op.main([x, flat], (*graph.shape(x)[:-1], matrix.shape[1]))
            op.reshape(product, graph.shape(node.output[0]))
    return len(matches)


def _has_leading_ones(graph: QuantGraph, node: Node) -> bool:
    encoding = graph.encodings.get(node.input[1]) if op_of(node).matrix_weight else None
    return bool(encoding and encoding.block_size and len(graph.shape(node.input[1])) > 2)
