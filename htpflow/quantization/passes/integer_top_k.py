"""Runs a quantized TopK on its input's steps as int32, since the provider would run it in fp16.

That keeps all 16 bits of the scores apart, and needs no fp16. GatherElements then fetches the values.
The int32 kernel is much slower for a small k, so a node under gates.allow_float stays as it is.
"""

from collections.abc import Collection

import numpy as np

from htpflow.model.proto import attributes, pb
from htpflow.quantization.encoding import affine
from htpflow.quantization.graph import QuantGraph, TensorType
from htpflow.quantization.op_rules import bitwidth
from htpflow.quantization.passes.builder import Builder


def run(graph: QuantGraph, allowed: Collection[str] = ()) -> int:
    sorts = (node for node in graph.nodes if node.op_type == "TopK" and node.name not in allowed)
    matches = [node for node in sorts if node.input[0] in graph.encodings and bitwidth(node, graph.encodings)]
    for node in matches:
        (x, k), encoding = node.input, graph.encodings[node.input[0]]
        factor = np.array([1 / encoding.scale], np.float32)
        with Builder(graph, node) as op:
            steps = op.add(
                "Mul", [x, op.constant("steps", factor, affine(encoding.bits, factor[0] / encoding.steps, 0))]
            )
            graph.encodings[steps] = affine(encoding.bits, 1, encoding.offset)
            keys = _as_int32(graph, op.add("Cast", [steps], to=pb.TensorProto.INT32))
            _as_int32(graph, op.main([keys, k]))
            axis = attributes(node).get("axis", -1) % len(graph.shape(x))
            op.add("GatherElements", [x, node.output[1]], graph.shape(node.output[0]), axis=axis)
    return len(matches)


def _as_int32(graph: QuantGraph, name: str) -> str:
    graph.types[name] = TensorType(pb.TensorProto.INT32, graph.shape(name))
    graph.encodings.pop(name, None)
    return name
