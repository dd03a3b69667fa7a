"""Adds the axis's length to computed indices that count from the end, which HTP's kernels get wrong.

No sample can show that an index is never negative, so only the graph can spare a node this.
"""

import numpy as np
from onnx import TensorProto

from htpflow.model.proto import attributes
from htpflow.quantization.graph import Node, QuantGraph, TensorType, op_of, rewired

_ALONG_AXIS = ("Gather", "GatherElements", "ScatterElements")
# The result of these is never negative if no operand is.
_KEEP_SIGN = ("Add", "Cast", "Concat", "CumSum", "Div", "Max", "Min", "Mul", "ReduceSum", "ScatterElements")


def run(graph: QuantGraph) -> int:
    natural = _never_negative(graph)
    matches = [
        node
        for node in graph.nodes
        if node.op_type in (*_ALONG_AXIS, "ScatterND")
        if node.input[1] not in natural and node.input[1] not in graph.constants
    ]
    for node in matches:
        data, indices = node.input[:2]
        dims, dtype = (
            graph.shape(data),
            np.int32 if graph.types[indices].code == TensorProto.INT32 else np.int64,
        )
        is_tuple = node.op_type == "ScatterND"
        length = dims[: graph.shape(indices)[-1]] if is_tuple else dims[attributes(node).get("axis", 0)]
        zero, size = (graph.constant(f"{node.name}/bound", np.array(each, dtype)) for each in (0, length))
        flags, shifted, result = (graph.tensor(f"{node.name}/index", indices) for _ in range(3))
        graph.types[flags] = TensorType(TensorProto.BOOL, graph.shape(indices))
        nodes = [
            graph.node(node, "Less", [indices, zero], flags),
            graph.node(node, "Add", [indices, size], shifted),
            graph.node(node, "Where", [flags, shifted, indices], result),
            rewired(node, [data, result, *node.input[2:]], node.output),
        ]
        graph.replace(node, nodes)
    return len(matches)


def _never_negative(graph: QuantGraph) -> set[str]:
    known = {name for name, kind in graph.types.items() if kind.code in (TensorProto.BOOL, TensorProto.UINT8)}

    def holds(name: str) -> bool:
        is_integer_constant = name in graph.constants and not graph.is_float(name)
        return name in known or (is_integer_constant and graph.value(name).min(initial=0) >= 0)

    for node in graph.nodes:
        if node.op_type in ("ArgMax", "ArgMin", "TopK"):
            known.add(node.output[-1])
        elif graph.is_float(node.output[0]):
            continue
        elif (
            (op_of(node).moves_data and holds(node.input[0]))
            or (node.op_type in _KEEP_SIGN and all(map(holds, filter(None, node.input))))
            or _counts_from_the_start(graph, node)
        ):
            known.update(node.output)
    return known


def _counts_from_the_start(graph: QuantGraph, node: Node) -> bool:
    """Whether it is the Where that ends this very correction, as a decomposition writes it."""
    if node.op_type != "Where":
        return False
    test, shift = (graph.producers.get(name) for name in node.input[:2])
    if not (test and shift) or (test.op_type, shift.op_type) != ("Less", "Add"):
        return False
    is_zero = test.input[1] in graph.constants and not graph.value(test.input[1]).any()
    return bool(is_zero and test.input[0] == shift.input[0] == node.input[2])
