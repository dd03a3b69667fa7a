"""Writes a Gemm with block weights, which crashes the provider, as a 1x1 Conv that keeps its int32 bias."""

from dataclasses import replace

import numpy as np

from htpflow.model.proto import attributes
from htpflow.quantization.graph import Node, QuantGraph
from htpflow.quantization.passes.builder import Builder


def run(graph: QuantGraph) -> int:
    matches = [node for node in graph.nodes if _is_plain_block_gemm(graph, node)]
    for node in matches:
        x, weight, *biases = filter(None, node.input)
        (rows, depth), columns = graph.shape(x), graph.shape(node.output[0])[1]
        encoding = graph.encodings[weight]
        matrix = np.ascontiguousarray(np.moveaxis(graph.value(weight), encoding.axis or 0, 0))
        with Builder(graph, node) as op:
            operands = [
                graph.constant(f"{weight}/1x1", matrix[..., None, None], replace(encoding, axis=0)),
                *(op.constant("bias", np.broadcast_to(graph.value(b).ravel(), columns)) for b in biases),
            ]
            # The compiler cancels these Transposes against its own.
            image = op.transpose(op.reshape(x, (1, 1, rows, depth)), 0, 3, 1, 2)
            result = op.main([image, *operands], (1, columns, 1, rows), "Conv")
            op.reshape(op.transpose(result, 0, 2, 3, 1), (rows, columns))
    return len(matches)


def _is_plain_block_gemm(graph: QuantGraph, node: Node) -> bool:
    if node.op_type != "Gemm" or not ((weight := graph.encodings.get(node.input[1])) and weight.block_size):
        return False
    given, biases = attributes(node), filter(None, node.input[2:])
    per_column = all(name in graph.constants and graph.shape(name)[:-1] in ((), (1,)) for name in biases)
    return per_column and given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA")
