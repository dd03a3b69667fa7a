"""Drops each Relu or Clip that its result's encoding applies anyway by saturating, as QDQ exporters do."""

import numpy as np

from htpflow.operators.op import Tie
from htpflow.quantization.encoding import Span
from htpflow.quantization.graph import Node, QuantGraph, op_of
from htpflow.quantization.passes.clip_as_min_max import is_widened_clip


def run(graph: QuantGraph) -> int:
    matches = [node for node in graph.nodes if is_redundant_clamp(graph, node)]
    matches = [node for node in matches if not is_widened_clip(graph, node)]
    names: dict[str, str] = {}
    for node in reversed(matches):
        names[node.input[0]] = names.get(node.output[0], node.output[0])
        graph.replace(node, [])
    graph.rename(names)
    return len(matches)


def is_redundant_clamp(graph: QuantGraph, node: Node) -> bool:
    if op_of(node).tie is not Tie.CLAMPS:
        return False
    source, encoding = node.input[0], graph.encodings.get(node.output[0])
    if not encoding or encoding.is_float or graph.encodings.get(source) != encoding:
        return False
    if not (source in graph.producers and graph.only_reader(source) and (bounds := _bounds(graph, node))):
        return False
    return np.array_equal(encoding.quantize(np.array(bounds)), [0, encoding.steps])


def _bounds(graph: QuantGraph, node: Node) -> Span | None:
    bounds = [0.0 if node.op_type == "Relu" else -np.inf, np.inf]
    for end, name in enumerate(node.input[1:]):
        if name in graph.constants:
            bounds[end] = float(graph.value(name).item())
        elif name:
            return None
    return bounds[0], bounds[1]
